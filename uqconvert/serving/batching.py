"""The one thread that reads requests and runs the model. Requests that wait together share their batches."""

import queue
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple

from uqconvert.serving.answering import Answerer, Job
from uqconvert.serving.reading import Reader
from uqconvert.serving.uploads import Upload

# Clients that were just answered are waited for, for this share of their round and at most this many seconds.
_SHARE_WAITED, _LONGEST_WAIT = 0.1, 0.02


class _Request(NamedTuple):
    uploads: Sequence[Upload]
    wants_maps: bool
    result: Future[list[Job]]


class Batcher:
    """With one reader, only one file at a time is unpacked. A lone client never waits for others."""

    def __init__(self, reader: Reader, answerer: Answerer) -> None:
        self._reader, self._answerer = reader, answerer
        self._waiting: queue.SimpleQueue[_Request | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="uqconvert", daemon=True)
        self._expected, self._deadline = 0, 0.0

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """It first answers all that was submitted."""
        self._waiting.put(None)
        self._thread.join()

    def submit(self, uploads: Sequence[Upload], wants_maps: bool = False) -> Future[list[Job]]:
        self._waiting.put(request := _Request(uploads, wants_maps, Future()))
        return request.result

    def _work(self) -> None:
        while self._round():
            pass

    def _round(self) -> bool:
        """Whether to go on. Nothing of a request outlives its round."""
        taken: list[tuple[Future[list[Job]], list[Job]]] = []
        jobs: list[Job] = []
        goes_on = True
        while len(jobs) < self._answerer.batch_size:
            patience = max(self._deadline - time.monotonic(), 0) if len(taken) < self._expected else 0
            try:
                request = self._waiting.get(timeout=patience if taken else None)
            except queue.Empty:
                break
            if request is None:
                goes_on = False
                break
            if own := self._jobs_of(request):
                taken.append((request.result, own))
                jobs += own
            del request
        started = time.monotonic()
        try:
            self._answerer.answer(jobs)
        except Exception as error:  # The thread must outlive it, or every later client would wait for ever.
            for result, _ in taken:
                result.set_exception(error)
            return goes_on
        self._expected, now = len(taken) + self._waiting.qsize(), time.monotonic()
        self._deadline = now + min(_SHARE_WAITED * (now - started), _LONGEST_WAIT)
        for result, own in taken:
            result.set_result(own)
        return goes_on

    def _jobs_of(self, request: _Request) -> list[Job]:
        """None at all for a request that is cancelled or refused."""
        if not request.result.set_running_or_notify_cancel():
            return []
        try:
            return [Job(each, request.wants_maps) for each in self._reader.read(request.uploads)]
        except Exception as error:
            request.result.set_exception(error)
            return []
