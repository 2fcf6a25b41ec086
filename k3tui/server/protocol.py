"""OpenAI's chat and text completions: the shapes of their requests, replies and errors."""

import time
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Annotated, Any

import msgspec
from starlette.responses import Response

from k3tui.errors import ContextError, UsageError
from k3tui.model import Model
from k3tui.request.layers import chat_only_fields, count_prompts, is_chat
from k3tui.request.openai import layer_from_json
from k3tui.request.request import Request
from k3tui.server.bodies import Flag, Json, json_pieces, json_response
from k3tui.server.choices import ChatChoice, Choice, TextChoice
from k3tui.server.completion import build_server_request
from k3tui.server.errors import message_of, status_of
from k3tui.server.relay import Completion, Update
from k3tui.validation import checked

MAX_CHOICES = 128  # prompts times `n`
_DEFAULT_TOKENS = 16  # of a text completion, as at OpenAI
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}

# ---- Requests ----


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


@dataclass(frozen=True)
class CompletionRequest:
    """A body that was posted to /v1/chat/completions or /v1/completions."""

    requests: list[Request]  # one for each prompt
    chat: bool
    echo: bool
    stream: bool
    include_usage: bool


def parse_completion(
    body: Json, model: Model, *, chat: bool, allow_control: bool = False
) -> CompletionRequest:
    """`allow_control` is the default for plain prompts, which may be in the model's own format."""
    fields = dict(body)
    echo = False
    if chat:
        if not fields.get("messages"):
            raise UsageError('Give messages, as a list like [{"role": "user", "content": "Hi"}].')
        prompts = [fields.get("prompt")]
        defaults: Json = {"score_prompt": False}
    else:
        echo = bool(checked("echo", fields.pop("echo", None), Flag))
        prompts = _split_prompts(fields.get("prompt"))
        defaults = {"score_prompt": echo, "gen": _DEFAULT_TOKENS, "allow_control": allow_control}

    requests = []
    for prompt in prompts:
        layer = layer_from_json(fields | {"prompt": prompt}, strict=False)
        if count_prompts(layer) != 1 or (chat_only_fields(layer) and not is_chat(layer)):
            raise UsageError("A chat has messages, and a completion only a prompt. Send just one.")
        request = build_server_request(model, defaults, layer)
        if len(prompts) * request.n > MAX_CHOICES:
            raise UsageError(f"The prompts times n are over the limit of {MAX_CHOICES}.")
        requests.append(request)

    stream = bool(checked("stream", fields.get("stream"), Flag))
    hint = Annotated[_StreamOptions | None, "an object"]
    options = checked("stream_options", fields.get("stream_options"), hint) or _StreamOptions()
    return CompletionRequest(requests, chat, echo, stream, bool(options.include_usage))


def _split_prompts(prompt: Any) -> list[Any]:
    """The prompts in a field that holds text or ids, or a list of either."""
    if prompt is None:
        raise UsageError("Give a prompt: text, token ids, or a list of either.")
    several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    return prompt if several else [prompt]


# ---- Errors ----


def openai_error(error: Exception) -> Response:
    return json_response(_error_body(error), status_of(error), getattr(error, "headers", None))


def _error_body(error: Exception) -> Json:
    status = status_of(error)
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    code = "context_length_exceeded" if isinstance(error, ContextError) else None
    return {"error": {"message": message_of(error), "type": kind, "param": None, "code": code}}


# ---- Responses ----


class OpenAIFormat:
    """The WireFormat of chat and text completions."""

    def __init__(self, model_name: str, request: CompletionRequest, completion: Completion) -> None:
        self._completion = completion
        self._include_usage = request.include_usage
        streams = completion.streams
        self._choices: list[Choice]
        if request.chat:
            self._choices = [ChatChoice(index, stream) for index, stream in enumerate(streams)]
            kind = "chat.completion.chunk" if request.stream else "chat.completion"
        else:
            self._choices = [TextChoice(n, each, request.echo) for n, each in enumerate(streams)]
            kind = "text_completion"
        self._header = {
            "id": f"{'chatcmpl' if request.chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": model_name,
            "system_fingerprint": streams[0].job.model.fingerprint,
        }

    def stream_start(self) -> Iterator[bytes]:
        for choice in self._choices:
            yield from self._chunk([choice.delta(range(0))])

    def stream_update(self, update: Update) -> Iterator[bytes]:
        for index, places in update.items():
            yield from self._chunk([self._choices[index].delta(places)])

    def stream_keep_alive(self) -> Iterator[bytes]:
        """An empty delta and not a comment, since some clients break on those, or ignore them."""
        streams = self._completion.streams
        unfinished = next(index for index, stream in enumerate(streams) if not stream.finished)
        processed, total = self._completion.prompt_progress()
        progress = {"total": total, "processed": processed}
        return self._chunk([self._choices[unfinished].delta(range(0))], prompt_progress=progress)

    def stream_end(self) -> Iterator[bytes]:
        if self._include_usage:
            yield from self._chunk([], usage=self._usage())
        yield from _event([b"[DONE]"])

    def stream_error(self, error: Exception) -> Iterator[bytes]:
        return _event(json_pieces(_error_body(error)))

    def body(self) -> Iterator[bytes]:
        choices = (choice.whole() for choice in self._choices)
        return json_pieces(self._header | {"choices": choices, "usage": self._usage()})

    def error_response(self, error: Exception) -> Response:
        return openai_error(error)

    def _chunk(self, choices: list[Json], **extra: Json) -> Iterator[bytes]:
        return _event(json_pieces({**self._header, "choices": iter(choices), **extra}))

    def _usage(self) -> Json:
        usage = self._completion.usage()
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }


def _event(data: Iterable[bytes]) -> Iterator[bytes]:
    return chain([b"data: "], data, [b"\n\n"])
