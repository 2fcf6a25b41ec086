"""The server inside the app, whose clients share sweeps with the sessions.

It serves one model. While the app has another open, clients get 503 and are told why.
"""

import socket
import time
from collections import deque

from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from k3tui.catalog.names import short_name
from k3tui.model import Model
from k3tui.scheduler.worker import Worker
from k3tui.server.access import Access, AccessMiddleware
from k3tui.server.address import url_of
from k3tui.server.clients import Client, describe_server
from k3tui.server.http_thread import HttpThread
from k3tui.server.routes import Server, error_response

_MAX_LOG_LINES = 8


class EmbeddedServer:
    """Answers on `listener` from now on. It serves the first model that it `follow`s."""

    def __init__(self, listener: socket.socket, access: Access) -> None:
        self.url = url_of(listener)
        self.model_name = ""
        self.log: deque[str] = deque(maxlen=_MAX_LOG_LINES)
        self._access = access
        self._server: Server | None = None
        self._refusal = AccessMiddleware(self._refuse, access, error_response)
        self._http = HttpThread(self, listener)

    @property
    def name(self) -> str:
        """The model's name for clients."""
        return short_name(self.model_name)

    @property
    def paused(self) -> bool:
        """Whether its model is not the one that is open."""
        return self._server is None

    def follow(self, model: Model | None, worker: Worker | None) -> None:
        """Call it whenever the app has opened a model, or is about to close one."""
        if self._server:
            self._server.close()
        self._server = None
        if not model or not worker or self.model_name not in ("", model.name):
            return
        self.model_name = model.name
        checkpoints = worker.scheduler.checkpoints
        assert checkpoints
        self._server = Server(
            model, worker, checkpoints, name=self.name, access=self._access, log=self._log
        )

    def clients(self) -> list[Client]:
        server = self._server
        return server.clients() if server else []

    def __str__(self) -> str:
        """A line for `k3tui status`."""
        if self.paused:
            return f"Its server at {self.url} is paused until {self.name} is open again"
        return describe_server(self.url, self.clients())

    def close(self) -> None:
        """Stops listening. Requests that are still running are saved, and their clients dropped."""
        self._http.close()

    def _log(self, line: str) -> None:
        self.log.append(f"[{time.strftime('%H:%M:%S')}] {line}")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        server = self._server
        await (server.app if server else self._refusal)(scope, receive, send)

    async def _refuse(self, scope: Scope, receive: Receive, send: Send) -> None:
        message = (
            f"This server is part of the k3tui app, which does not have {self.name or 'a model'} "
            "open now. Try again once it has."
        )
        self._log(f"{scope['path'][:40]!r} 503: the model is not open")
        await error_response(scope["path"], HTTPException(503, message))(scope, receive, send)
