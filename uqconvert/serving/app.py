"""The HTTP side: two routes, their limits, and their description."""

import asyncio
import json
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any

from fastapi import FastAPI, Query, Request, Response
from fastapi.responses import RedirectResponse
from fastapi_offline import FastAPIOffline
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect

from uqconvert.errors import UQError, brief, printable
from uqconvert.model.uncertain import UncertainModel
from uqconvert.serving.answering import Answerer, Job, ModelFailure
from uqconvert.serving.batching import Batcher
from uqconvert.serving.limits import Limits
from uqconvert.serving.reading import Reader, TooManyInputs
from uqconvert.serving.uploads import Upload
from uqconvert.version import __version__

_FORM = "multipart/form-data"
_HOW_TO_SEND = "Send each file's content, as `curl -F file=@NAME` does, or one file as the whole body."
_STATUSES = {
    200: "A row for each input, as `uqconvert predict --json` prints it.",
    207: "A row for each input. Those that failed have `error` in place of an answer.",
    408: "The upload took too long.",
    413: "The upload is too large.",
    422: "No input could be read. `detail` gives the cause and the remedy.",
    500: "The model failed on the inputs.",
    503: "The queue is full.",
}
_MAPS_HELP = "For a model of masks: add `maps`, the .npz file of `predict --maps` in Base64."


class _Refusal(UQError):
    def __init__(self, status: int, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)
        self.status = status


def app_for(model: UncertainModel, limits: Limits) -> FastAPI:
    reader = Reader(model, limits)
    answerer = Answerer(model, reader.preprocessing, limits.drift_window)
    batcher, counts, task = Batcher(reader, answerer), Counter[str](), model.task

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        batcher.start()
        try:
            yield
        finally:
            batcher.stop()

    # Its page takes Swagger UI from this server, where FastAPI's own would load it from another.
    app = FastAPIOffline(title="uqconvert", version=__version__, lifespan=lifespan, redoc_url=None)
    app.add_exception_handler(UQError, _refused)

    @app.post(
        "/predict",
        description=f"The body is {reader.takes}. A form may hold several such files.",
        responses={status: {"description": text} for status, text in _STATUSES.items()},
        openapi_extra={"requestBody": _body_schema(reader)},
    )
    async def predict(
        request: Request, maps: Annotated[bool, Query(description=_MAPS_HELP)] = False
    ) -> Response:
        if maps and not task.has_masks:
            raise UQError(f"maps is for models of masks, and this is a {task.name} model.", "Leave it out.")
        # An upload counts from its first byte, since that is when it starts to take memory.
        if counts["queued"] >= limits.max_queue:
            raise _Refusal(
                503, f"The server holds {limits.max_queue} requests already.", "Try again in a moment."
            )
        counts["queued"] += 1
        try:
            jobs = await _answered(request, batcher, await _uploads_in(request, limits), maps)
        finally:
            counts["queued"] -= 1
        counts.update("failed" if job.record is None else "answered" for job in jobs)
        return _reply_to(jobs)

    @app.get("/health")
    def health() -> dict[str, Any]:
        """What is served, the counts of requests in the queue and of inputs so far, and the drift of the latest inputs."""
        return {
            "status": "ok",
            "method": model.title,
            "task": task.name,
            "takes": reader.takes,
            **{name: counts[name] for name in ("queued", "answered", "failed")},
            "drift": answerer.recent and answerer.recent.report(),
        }

    @app.get("/", include_in_schema=False)
    def page() -> RedirectResponse:
        return RedirectResponse("docs")

    return app


async def _answered(request: Request, batcher: Batcher, uploads: list[Upload], maps: bool) -> list[Job]:
    """A request is dropped if its client leaves while it waits, or else clients that give up would keep the queue full."""

    async def drop_when_left() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        if result.cancel():
            uploads.clear()

    result = batcher.submit(uploads, maps)
    answer, watch = asyncio.wrap_future(result), asyncio.create_task(drop_when_left())
    try:
        await asyncio.wait([answer])
    finally:
        watch.cancel()
    if answer.cancelled():
        raise _Refusal(408, "The client left before its turn.", "Wait longer for the reply.")
    return answer.result()


async def _uploads_in(request: Request, limits: Limits) -> list[Upload]:
    """Any body but a form's is one file, whatever type it claims, since curl calls every body URL-encoded."""
    chunks = _chunks_within(request, limits.max_megabytes)
    try:
        async with asyncio.timeout(limits.max_upload_seconds):
            if request.headers.get("content-type", "").lower().startswith(_FORM):
                return await _files_in(MultiPartParser(request.headers, chunks), limits)
            return [Upload("body", b"".join([chunk async for chunk in chunks]))]
    except (TimeoutError, ClientDisconnect) as error:
        raise _Refusal(
            408,
            f"The upload did not end within {limits.max_upload_seconds:g} seconds.",
            "Send it again, or start the server with a larger --max-upload-seconds.",
        ) from error


async def _chunks_within(request: Request, megabytes: float) -> AsyncGenerator[bytes, None]:
    """A client need not say how long its upload is."""

    def check(size: int) -> None:
        if size > megabytes * 1e6:
            raise _Refusal(
                413,
                f"The upload is over the limit of {megabytes:g} MB.",
                "Send less, or start the server with a larger --max-megabytes.",
            )

    check(int(request.headers.get("content-length", 0)))
    size = 0
    async for chunk in request.stream():
        check(size := size + len(chunk))
        yield chunk


async def _files_in(parser: MultiPartParser, limits: Limits) -> list[Upload]:
    parser.max_files = max(parser.max_files, limits.max_inputs)
    try:
        form = await parser.parse()
    except (MultiPartException, ValueError) as error:
        raise UQError(f"The form cannot be read: {brief(error)}.", _HOW_TO_SEND) from error
    try:
        uploads = []
        for name, part in form.multi_items():
            if not isinstance(part, UploadFile):
                raise UQError(f"The form's field {name!r:.60} holds text, and not a file.", _HOW_TO_SEND)
            uploads.append(Upload(printable(part.filename or name), await part.read()))
    finally:
        await form.close()
    if not uploads:
        raise UQError("The form holds no file.", _HOW_TO_SEND)
    if len(uploads) > limits.max_inputs:
        raise TooManyInputs(limits.max_inputs)
    return uploads


def _reply_to(jobs: list[Job]) -> Response:
    rows, errors = [job.row() for job in jobs], [job.input.error for job in jobs if job.input.error]
    if len(errors) < len(jobs):
        return _json(rows, 207 if errors else 200)
    status = 500 if isinstance(errors[0], ModelFailure) else 422
    return _json({"detail": str(errors[0])} | ({"rows": rows} if len(rows) > 1 else {}), status)


async def _refused(request: Request, error: Exception) -> Response:
    status = error.status if isinstance(error, _Refusal) else 422
    return _json({"detail": str(error)}, status, {"Retry-After": "1"} if status == 503 else None)


def _json(content: Any, status: int, headers: dict[str, str] | None = None) -> Response:
    """In ASCII, as `predict --json` prints it. UTF-8 could not carry half of a surrogate pair back."""
    return Response(json.dumps(content, allow_nan=False), status, headers, "application/json")


def _body_schema(reader: Reader) -> dict[str, Any]:
    file = {"type": "string", "format": "binary"}
    files = {"type": "object", "properties": {"file": {"type": "array", "items": file}}}
    content: dict[str, Any] = {"application/octet-stream": {"schema": file}, _FORM: {"schema": files}}
    if reader.takes_json:
        items = {"type": "array", "items": {}, "minItems": 1, "maxItems": reader.limits.max_inputs}
        content = {"application/json": {"schema": items, "example": reader.example}} | content
    return {"required": True, "content": content}
