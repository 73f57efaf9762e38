"""`uqconvert serve`"""

from contextlib import suppress
from typing import Annotated, Any

import typer

from uqconvert.cli import flags as shared
from uqconvert.cli.loading import load_converted
from uqconvert.options import require_extra
from uqconvert.serving.limits import Limits


def serve(
    file: shared.File,
    host: Annotated[
        str, typer.Option(help="The address to listen on. There is no authentication.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="With 0, any free port.")] = 8000,
    text: shared.Text = None,
    arch: shared.Arch = None,
    device: shared.Device = "auto",
    **flags: Any,
) -> None:
    """Answer POST /predict with the rows of `predict --json`, and GET /health with the drift of the latest inputs.

    Example: uqconvert serve resnet50.source.safetensors --port 8000
    """
    # Without imagecodecs, tifffile unpacks a strip to whatever size it has, and not to the one that its header states.
    require_extra(
        "serve", "Serving", "fastapi", "fastapi_offline", "python_multipart", "uvicorn", "imagecodecs"
    )
    from uqconvert.serving.running import listen, server_for, url_of

    limits = Limits(**shared.given(Limits, flags))
    with listen(host, port) as listener:
        server = server_for(load_converted(file, arch, device, text), limits)
        print(f"Serving on {url_of(listener)}. Its page is /docs, and Ctrl+C stops it.", flush=True)
        with suppress(KeyboardInterrupt):  # uvicorn raises it again once it has stopped.
            server.run([listener])


shared.with_flags(serve, list(shared.parameters_for(Limits)))
