"""The server's socket, and the thread that answers on it."""

import ipaddress
import os
import socket
import threading

import uvicorn
from starlette.types import ASGIApp

from k3tui.errors import UsageError

_MAX_CONNECTIONS = 512
_IDLE_SECONDS = 75  # longer than clients keep a connection, or one is closed just as they reuse it


class HttpThread:
    """Runs an ASGI application on a bound socket, until it is closed."""

    def __init__(self, app: ASGIApp, listener: socket.socket) -> None:
        config = uvicorn.Config(
            app,
            lifespan="off",
            ws="none",
            log_level="error",
            limit_concurrency=_MAX_CONNECTIONS,
            timeout_keep_alive=_IDLE_SECONDS,
            timeout_graceful_shutdown=2,
        )
        self._web = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._web.run, args=[[listener]], name="k3tui-http")
        self._thread.start()

    def close(self) -> None:
        self._web.should_exit = True
        self._thread.join()


def url_of(listener: socket.socket) -> str:
    """The base URL that an OpenAI client needs."""
    host, port = listener.getsockname()[:2]
    address = f"[{host}]" if ":" in host else host
    return f"http://{address}:{port}/v1"


def listen(host: str, port: int, public: bool) -> socket.socket:
    """Binds the socket. Call it before opening the model, so that a port in use fails at once."""
    if not 0 <= port < 1 << 16:
        raise UsageError(f"--port is {port}, but should be 0 to 65535.")
    try:
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        if not public and not ipaddress.ip_address(address[0]).is_loopback:
            raise UsageError(
                f"Other machines can reach {host}. Give --api-key KEY, or --no-api-key to let "
                "anyone use the model."
            )
        listener = socket.create_server(address[:2], family=family)
    except (OSError, UnicodeError) as error:
        raise UsageError(
            f"Cannot listen on {host}:{port}: {_reason(error)}. Choose another --host or --port."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # connections inherit it
    return listener


def _reason(error: OSError | UnicodeError) -> str:
    """The system's message for an error, without the address that `create_server` adds."""
    if isinstance(error, socket.gaierror):
        return str(error.strerror)
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno)
    return str(error)
