"""Runs uvicorn beside the threads that a process has already."""

import asyncio
import socket
import threading

import uvicorn
from starlette.types import ASGIApp

from k3tui.system import new_event_loop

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
        self._thread = threading.Thread(target=self._run, args=[[listener]], name="k3tui-http")
        self._thread.start()

    def _run(self, listeners: list[socket.socket]) -> None:
        with asyncio.Runner(loop_factory=new_event_loop) as runner:
            runner.run(self._web.serve(listeners))

    def close(self) -> None:
        self._web.should_exit = True
        self._thread.join()
