"""The shapes of the Responses API's replies and events."""

import secrets
import time
from collections.abc import Iterator
from itertools import count
from typing import Any

from starlette.responses import Response

from k3tui.generation.events import STUCK
from k3tui.server.blocks import Block, ReplyBlocks
from k3tui.server.bodies import Json, json_pieces, typed_event
from k3tui.server.errors import message_of, status_of
from k3tui.server.protocol import openai_error
from k3tui.server.relay import Completion, Update
from k3tui.server.responses.request import ResponseSettings
from k3tui.server.responses.store import ResponseStore

_ID_PREFIXES = {"reasoning": "rs", "answer": "msg", "call": "fc"}
_CUT_SHORT = ("length", "context", "schema")


def new_id(prefix: str) -> str:
    """An id that cannot be guessed, since it gives access to what is stored under it."""
    return f"{prefix}_{secrets.token_hex(16)}"


class ResponsesFormat:
    """The WireFormat of the Responses API. Any `store` has the output before the client does."""

    def __init__(
        self,
        model_name: str,
        response_id: str,
        settings: ResponseSettings,
        store: ResponseStore | None,
        completion: Completion,
    ) -> None:
        (stream,) = completion.streams
        self._completion = completion
        self._id = response_id
        self._job = stream.job
        self._reply = ReplyBlocks(stream)
        self._tools = settings.tools
        self._store = store
        self._item_ids: dict[int, str] = {}
        self._sequence = count()
        self._header = {
            "id": response_id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model_name,
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "store": settings.store,
            "tools": settings.tools.as_json(),
            **settings.echoed,
        }

    def stream_start(self) -> Iterator[bytes]:
        yield from self._event("created", response=self._header)
        yield from self._event("in_progress", response=self._header)

    def stream_update(self, update: Update) -> Iterator[bytes]:
        for action, block, text in self._reply.read(update[0]):
            if action == "start":
                yield from self._start(block)
            elif action == "delta":
                yield from self._text_event(block, "delta", text)
            else:
                yield from self._stop(block)

    def stream_keep_alive(self) -> Iterator[bytes]:
        """An event and not a comment, since Codex counts only events."""
        processed, total = self._completion.prompt_progress()
        progress = {"total": total, "processed": processed}
        return self._event("in_progress", response=self._header, prompt_progress=progress)

    def stream_end(self) -> Iterator[bytes]:
        response = self._finished(self._reply.blocks)
        return self._event(response["status"], response=response)

    def stream_error(self, error: Exception) -> Iterator[bytes]:
        code = "invalid_prompt" if status_of(error) == 400 else "server_error"
        failure = {"status": "failed", "error": {"code": code, "message": message_of(error)}}
        return self._event("failed", response=self._header | failure)

    def body(self) -> Iterator[bytes]:
        return json_pieces(self._finished(self._reply.read_all()))

    def error_response(self, error: Exception) -> Response:
        return openai_error(error)

    # ---- Events ----

    def _event(self, name: str, **fields: Any) -> Iterator[bytes]:
        return typed_event(f"response.{name}", sequence_number=next(self._sequence), **fields)

    def _item_event(self, name: str, block: Block, **fields: Any) -> Iterator[bytes]:
        return self._event(name, item_id=self._item_id(block), output_index=block.index, **fields)

    def _start(self, block: Block) -> Iterator[bytes]:
        item = self._item(block, "in_progress")
        yield from self._event("output_item.added", output_index=block.index, item=item)
        if block.kind == "answer":
            yield from self._item_event(
                "content_part.added", block, content_index=0, part=_part(block)
            )

    def _text_event(self, block: Block, stage: str, text: str) -> Iterator[bytes]:
        """The event with a `delta` of a block's text, or with all of it once it is `done`."""
        fields: Json = {"content_index": 0}
        name, key = "reasoning_text", "text"
        if block.call:
            call = self._tools.call_fields(block.call, text)
            key = "input" if "input" in call else "arguments"
            name, text, fields = f"{call['type']}_{key}", call[key], {}
        elif block.kind == "answer":
            name = "output_text"
            fields["logprobs"] = []
        fields["delta" if stage == "delta" else key] = text
        return self._item_event(f"{name}.{stage}", block, **fields)

    def _stop(self, block: Block) -> Iterator[bytes]:
        yield from self._text_event(block, "done", block.text)
        if block.kind == "answer":
            yield from self._item_event(
                "content_part.done", block, content_index=0, part=_part(block)
            )
        item = self._item(block, _status(block))
        yield from self._event("output_item.done", output_index=block.index, item=item)

    # ---- Objects ----

    def _item_id(self, block: Block) -> str:
        if block.index not in self._item_ids:
            self._item_ids[block.index] = new_id(_ID_PREFIXES[block.kind])
        return self._item_ids[block.index]

    def _item(self, block: Block, status: str) -> Json:
        item: Json = {"id": self._item_id(block), "status": status}
        if block.call:
            return item | self._tools.call_fields(block.call, block.text)
        content = [] if status == "in_progress" else [_part(block)]
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": content}
        return item | {"type": "message", "role": "assistant", "content": content}

    def _finished(self, blocks: list[Block]) -> Json:
        output = [self._item(block, _status(block)) for block in blocks]
        if self._store:
            self._store.keep_output(self._id, output)
        response = self._header | {"status": "completed", "output": output, "usage": self._usage()}
        reason = self._job.finish_reason
        if reason in _CUT_SHORT:  # clients accept only OpenAI's reasons
            response["status"] = "incomplete"
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        if reason == "schema":
            response["error"] = {"code": "server_error", "message": STUCK}
        return response

    def _usage(self) -> Json:
        usage = self._completion.usage()
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }


def _status(block: Block) -> str:
    return "incomplete" if block.cut_short else "completed"


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
