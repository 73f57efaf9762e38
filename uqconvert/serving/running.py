"""The socket, and the server that answers on it."""

import ipaddress
import socket

import uvicorn

from uqconvert.errors import UQError
from uqconvert.messages import warn
from uqconvert.model.uncertain import UncertainModel
from uqconvert.serving.app import app_for
from uqconvert.serving.limits import Limits


def listen(host: str, port: int) -> socket.socket:
    """With port 0 the system chooses a free one."""
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except (OSError, OverflowError, TypeError) as error:
        raise UQError(
            f"Cannot listen on {host}, port {port}: {getattr(error, 'strerror', None) or error}.",
            "Choose another --port or --host.",
        ) from error
    # Connections inherit it. Without it, a reply's body waits 40 ms for the client to acknowledge its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        warn("The server has no authentication or encryption, and other machines can reach this address.")
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def server_for(model: UncertainModel, limits: Limits) -> uvicorn.Server:
    """It logs failures, and no requests. Once told to stop, it answers those that it holds and takes no more."""
    return uvicorn.Server(
        uvicorn.Config(app_for(model, limits), log_config=None, access_log=False, ws="none")
    )
