"""Sends a completion, streamed or whole, and keeps its connection alive however long it takes."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from contextlib import aclosing
from typing import Protocol

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from k3tui.server.completion import CompletionJobs
from k3tui.server.errors import DISCONNECTED, status_of
from k3tui.server.metrics import RequestStats
from k3tui.server.relay import Completion, JobRelay, Update

KEEP_ALIVE_SECONDS = 10.0
PADDING_DELAY_SECONDS = 60.0  # before spaces are sent ahead of JSON, which a few clients reject
_WRITE_BYTES = 1 << 16


class WireFormat(Protocol):
    """One Completion in the shapes of a wire protocol: server-sent events, or a whole body.

    The bytes come in pieces, since log-probabilities can take more than the budget as JSON.
    """

    def stream_start(self) -> Iterator[bytes]: ...
    def stream_update(self, update: Update) -> Iterator[bytes]: ...
    def stream_keep_alive(self) -> Iterator[bytes]: ...
    def stream_end(self) -> Iterator[bytes]: ...
    def stream_error(self, error: Exception) -> Iterator[bytes]: ...
    def body(self) -> Iterator[bytes]: ...
    def error_response(self, error: Exception) -> Response: ...


class CompletionResponse(Response):
    """Subscribes to jobs for as long as its client is connected, and then calls `record`."""

    def __init__(
        self,
        relay: JobRelay,
        jobs: CompletionJobs,
        make_format: Callable[[Completion], WireFormat],
        record: Callable[[RequestStats], None],
        *,
        stream: bool,
    ) -> None:
        super().__init__()
        self._relay = relay
        self._jobs = jobs
        self._make_format = make_format
        self._record = record
        self._stream = stream
        self._began = time.monotonic()
        self._status = DISCONNECTED  # until the jobs finish or fail
        self._first_token_seconds = 0.0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._relay.subscribe(self._jobs) as completion:
            completion.user_agent = Headers(scope=scope).get("user-agent", "")
            wire = self._make_format(completion)
            if self._stream:
                sending = self._send_stream(completion, wire, send)
            else:
                sending = self._send_whole(completion, wire, scope, receive, send)
            # The request's body has been read, so `receive` returns only at a disconnect.
            tasks = [asyncio.ensure_future(sending), asyncio.ensure_future(receive())]
            try:
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                for task in done:
                    task.result()
            finally:
                for task in tasks:
                    task.cancel()
                usage = completion.usage()
                self._record(
                    RequestStats(self._status, usage, self._elapsed(), self._first_token_seconds)
                )

    def _elapsed(self) -> float:
        return time.monotonic() - self._began

    async def _updates(self, completion: Completion) -> AsyncGenerator[Update, None]:
        """The completion's updates. It notes the time to the first token, and the final status."""
        try:
            async for update in completion.updates(KEEP_ALIVE_SECONDS):
                if update and not self._first_token_seconds:
                    self._first_token_seconds = self._elapsed()
                yield update
        except Exception as error:
            self._status = status_of(error)
            raise
        self._status = 200

    async def _send_stream(self, completion: Completion, wire: WireFormat, send: Send) -> None:
        await _send_headers(send, b"text/event-stream")
        await _send_bytes(send, wire.stream_start())
        last_sent = self._elapsed()
        try:
            async with aclosing(self._updates(completion)) as updates:
                async for update in updates:
                    sent = bool(update) and await _send_bytes(send, wire.stream_update(update))
                    # Tokens that a format holds back must not keep it silent.
                    if not sent and (
                        not update or self._elapsed() > last_sent + KEEP_ALIVE_SECONDS
                    ):
                        sent = await _send_bytes(send, wire.stream_keep_alive())
                    if sent:
                        last_sent = self._elapsed()
        except Exception as error:  # a stream that merely ends would pass for a success
            await _send_bytes(send, wire.stream_error(error), more=False)
        else:
            await _send_bytes(send, wire.stream_end(), more=False)

    async def _send_whole(
        self, completion: Completion, wire: WireFormat, scope: Scope, receive: Receive, send: Send
    ) -> None:
        padded = False
        pad_at = PADDING_DELAY_SECONDS
        try:
            async for _ in self._updates(completion):
                if self._elapsed() > pad_at:
                    if not padded:
                        await _send_headers(send, b"application/json")
                    await _send_bytes(send, [b" "])
                    padded = True
                    pad_at = self._elapsed() + KEEP_ALIVE_SECONDS / 2
        except Exception as error:
            # Once 200 is sent the connection is dropped, or the error would pass for an answer.
            if not padded:
                await wire.error_response(error)(scope, receive, send)
            return
        if not padded:
            await _send_headers(send, b"application/json")
        await _send_bytes(send, wire.body(), more=False)


async def _send_headers(send: Send, content_type: bytes) -> None:
    headers = [(b"content-type", content_type), (b"cache-control", b"no-cache")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})


async def _send_bytes(send: Send, pieces: Iterable[bytes], *, more: bool = True) -> bool:
    """Takes pieces only as fast as the client reads them, and returns whether there were any."""
    data = bytearray()
    any_pieces = False
    for piece in pieces:
        any_pieces = True
        data += piece
        if len(data) >= _WRITE_BYTES:
            await send({"type": "http.response.body", "body": bytes(data), "more_body": True})
            await asyncio.sleep(0)  # for other clients, since a send to a quick one never waits
            data.clear()
    await send({"type": "http.response.body", "body": bytes(data), "more_body": more})
    return any_pieces
