"""The socket on which the server listens."""

import errno
import ipaddress
import socket

from k3tui.errors import UsageError

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 8080


def url_of(listener: socket.socket) -> str:
    """The base URL that an OpenAI client needs."""
    host, port = listener.getsockname()[:2]
    address = f"[{host}]" if ":" in host else host
    return f"http://{address}:{port}/v1"


def listen(host: str, port: int, public: bool) -> socket.socket:
    """Binds the socket. Call it before opening the model, so that a port in use fails at once."""
    if not 0 <= port < 1 << 16:
        raise UsageError(f"The port is {port}, but should be 0 to 65535.")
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
            f"Cannot listen on {host}:{port}: {_reason(error)}. Choose another host or port."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # connections inherit it
    return listener


def _reason(error: OSError | UnicodeError) -> str:
    """The system's message for an error, without the address that `create_server` adds."""
    if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
        return "Address already in use"  # Windows' own words for this are obscure
    if isinstance(error, OSError) and error.strerror:
        return error.strerror.partition(" (while ")[0].rstrip(".")
    return str(error)
