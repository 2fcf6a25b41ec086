"""The shapes of the Messages API's replies, events and errors."""

import time
import uuid
from collections.abc import Iterable, Iterator

import msgspec
from starlette.responses import Response

from k3tui.server.blocks import Block, BlockEvent, BlockKind, ReplyBlocks
from k3tui.server.bodies import Json, json_pieces, json_response, typed_event
from k3tui.server.errors import message_of, status_of
from k3tui.server.relay import Completion, Update

PING_SECONDS = 120.0  # for so long, pings alone keep a stream alive

_SIGNATURE = "azN0dWk="  # clients send thinking back only if it has one. It is never checked
_STOP_REASONS = {
    "stop": "end_turn",
    "tool_calls": "tool_use",
    "length": "max_tokens",
    "context": "model_context_window_exceeded",
    "schema": "schema_enforcement_failed",
}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


def anthropic_error(error: Exception) -> Response:
    return json_response(_error_body(error), status_of(error), getattr(error, "headers", None))


def _error_body(error: Exception) -> Json:
    status = status_of(error)
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": message_of(error)}}


class MessagesFormat:
    """The WireFormat of the Messages API."""

    def __init__(self, model_name: str, completion: Completion) -> None:
        (stream,) = completion.streams
        self._completion = completion
        self._job = stream.job
        self._reply = ReplyBlocks(stream)
        self._began = time.monotonic()
        self._header = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": model_name,
        }

    def stream_start(self) -> Iterator[bytes]:
        usage = {"input_tokens": len(self._job.prompt), "output_tokens": 0}
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return typed_event("message_start", message=self._header | empty)

    def stream_update(self, update: Update) -> Iterator[bytes]:
        return _events(self._reply.read(update[0]))

    def stream_keep_alive(self) -> Iterator[bytes]:
        """An empty delta where there can be one, since Claude Code does not count pings."""
        kind = self._reply.current.kind if self._reply.current else self._first_kind()
        return _events(self._reply.add(kind, "")) if kind else typed_event("ping")

    def _first_kind(self) -> BlockKind | None:
        """The kind of block to start before the reply does, once the wait has grown long."""
        if time.monotonic() - self._began < PING_SECONDS:
            return None
        form = self._job.prompt.format
        if form and form.thinking:
            return "reasoning"
        # A program that forces a call expects to find it in the first block.
        return "answer" if self._job.request.tool_choice in ("auto", "none") else None

    def stream_end(self) -> Iterator[bytes]:
        yield from typed_event("message_delta", delta=self._ending(), usage=self._usage())
        yield from typed_event("message_stop")

    def stream_error(self, error: Exception) -> Iterator[bytes]:
        return typed_event("error", error=_error_body(error)["error"])

    def body(self) -> Iterator[bytes]:
        content = map(_content_block, self._reply.read_all())
        return json_pieces(
            {**self._header, "content": content, **self._ending(), "usage": self._usage()}
        )

    def error_response(self, error: Exception) -> Response:
        return anthropic_error(error)

    def _ending(self) -> Json:
        job = self._job
        if job.finish_reason == "stop" and job.stop_string:
            return {"stop_reason": "stop_sequence", "stop_sequence": job.stop_string}
        return {"stop_reason": _STOP_REASONS[job.finish_reason], "stop_sequence": None}

    def _usage(self) -> Json:
        usage = self._completion.usage()
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        }


def _events(events: Iterable[BlockEvent]) -> Iterator[bytes]:
    for action, block, text in events:
        index = block.index
        if action == "start":
            yield from typed_event(
                "content_block_start", index=index, content_block=_content_block(block)
            )
        elif action == "delta":
            yield from typed_event("content_block_delta", index=index, delta=_delta(block, text))
        else:
            if block.kind == "reasoning":
                signature = {"type": "signature_delta", "signature": _SIGNATURE}
                yield from typed_event("content_block_delta", index=index, delta=signature)
            yield from typed_event("content_block_stop", index=index)


def _content_block(block: Block) -> Json:
    if block.call:
        arguments = _tool_input(block.text or "{}")
        return {
            "type": "tool_use",
            "id": block.call.id,
            "name": block.call.name,
            "input": arguments,
        }
    if block.kind == "reasoning":
        signature = _SIGNATURE if block.pieces else ""
        return {"type": "thinking", "thinking": block.text, "signature": signature}
    return {"type": "text", "text": block.text}


def _delta(block: Block, text: str) -> Json:
    if block.call:
        partial_json = msgspec.json.encode(_tool_input(text)).decode()
        return {"type": "input_json_delta", "partial_json": partial_json}
    if block.kind == "reasoning":
        return {"type": "thinking_delta", "thinking": text}
    return {"type": "text_delta", "text": text}


def _tool_input(arguments: str) -> Json:
    """A call's arguments as the object that the API requires, whatever the model wrote."""
    try:
        return msgspec.json.decode(arguments, type=Json)
    except (msgspec.DecodeError, RecursionError):
        return {"INVALID_JSON": arguments}
