"""Translates a request of the Responses API into the body of a chat completion."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from k3tui.errors import UsageError
from k3tui.server.bodies import Flag, Json
from k3tui.server.responses.tools import ResponseTools, function_name
from k3tui.server.translation import Objects, Text, Translation, function_call, other_fields
from k3tui.validation import checked

_TRANSLATED = ("input", "instructions", "previous_response_id", "text", "tool_choice", "tools")
# These cannot change the answer. A prompt that is too long is refused, whatever `truncation` says.
_IGNORED = (
    *("client_metadata", "include", "max_tool_calls", "prompt_cache_options"),
    *("prompt_cache_retention", "stream_options", "truncation"),
)
_REFUSED = {
    "background": "Stream the response, or wait for it.",
    "conversation": "Use previous_response_id, or send the whole input.",
    "messages": "Give them as input.",
    "prompt": "Give the text as instructions and input.",
}
_ECHOED = ("instructions", "max_output_tokens", "previous_response_id", "temperature", "top_p")

_Input = Annotated[str | list[Json] | None, "a string or a list of items"]
_Include = Annotated[list[str] | None, "a list of strings"]
_Short = Annotated[str, Meta(max_length=512)]
_Metadata = Annotated[
    Annotated[dict[_Short, _Short], Meta(max_length=16)] | None, "up to 16 short strings, by name"
]


class _TextOptions(msgspec.Struct, forbid_unknown_fields=True):
    format: Json | None = None
    verbosity: str | None = None


@dataclass(frozen=True)
class ResponseSettings:
    """What a reply needs to know of its request."""

    tools: ResponseTools
    echoed: Json  # the request's fields that a Response repeats
    store: bool


def stored_ids(body: Json) -> list[str]:
    """The ids of the earlier response and the items that a request refers to, with any repeats."""
    previous = checked("previous_response_id", body.get("previous_response_id"), Text)
    return list(filter(None, [previous, *map(_reference, _own_items(body))]))


def input_items(body: Json, stored: Mapping[str, list[Json]]) -> list[Json]:
    """The whole conversation. `stored` has the items that each of `stored_ids` stands for."""
    items = list(stored.get(body.get("previous_response_id") or "", []))
    for item in _own_items(body):
        reference = _reference(item)
        items += stored[reference] if reference else [item]
    if not items:
        raise UsageError("Give input: a string, or a list of items.")
    return items


def _own_items(body: Json) -> list[Json]:
    given = checked("input", body.get("input"), _Input)
    return [{"role": "user", "content": given}] if isinstance(given, str) else given or []


def _reference(item: Json) -> str | None:
    is_reference = item.get("type") in ("item_reference", None) and "role" not in item
    return item["id"] if is_reference and isinstance(item.get("id"), str) else None


def translate_response(body: Json, items: list[Json]) -> tuple[Translation, ResponseSettings]:
    for name, cure in _REFUSED.items():
        if body.get(name):
            raise UsageError(f"{name} is not supported. {cure}")
    if "message.output_text.logprobs" in (checked("include", body.get("include"), _Include) or []):
        raise UsageError("Log-probabilities are not supported here. Use /v1/chat/completions.")
    chat = other_fields(body, (*_TRANSLATED, *_IGNORED, *_REFUSED))

    instructions = checked("instructions", body.get("instructions"), Text)
    system = [{"role": "system", "content": instructions}] if instructions else []
    chat["messages"] = system + _messages(items)

    tools = ResponseTools(body.get("tools"))
    chat["tools"] = tools.functions
    chat["tool_choice"] = tools.chat_choice(body.get("tool_choice"))

    hint = Annotated[_TextOptions | None, "an object with format"]
    text = checked("text", body.get("text"), hint) or _TextOptions()
    if text.format:
        chat["response_format"] = text.format
    if text.verbosity:
        chat["verbosity"] = text.verbosity

    echoed = {name: body.get(name) for name in _ECHOED} | {
        "metadata": checked("metadata", body.get("metadata"), _Metadata) or {},
        "parallel_tool_calls": body.get("parallel_tool_calls") is not False,
        "text": {"format": text.format or {"type": "text"}},
        "tool_choice": body.get("tool_choice") or "auto",
    }
    store = checked("store", body.get("store"), Flag) is not False
    return Translation(chat, tools.left_out), ResponseSettings(tools, echoed, store)


def _messages(items: Iterable[Json]) -> list[Json]:
    """A chat's messages. A reply's reasoning, text and calls are items, and become one message."""
    messages: list[Json] = []
    for number, item in enumerate(items, 1):
        match {"type": "message"} | item:
            case {"type": "message", "role": "assistant", "content": str() | list() as content}:
                parts = [content] if isinstance(content, str) else content
                _reply(messages)["content"] += parts
            case {"type": "message", "role": role, "content": content}:
                messages.append({"role": role, "content": content})
            case {"type": "reasoning"}:
                if reasoning := _reasoning(item):
                    _reply(messages)["reasoning"].append(reasoning)
            case {"type": "function_call", "call_id": str(), "name": str(), "arguments": arguments}:
                _add_call(messages, item, arguments)
            case {"type": "custom_tool_call", "call_id": str(), "name": str(), "input": text}:
                _add_call(messages, item, {"input": text})
            case {"type": "function_call_output" | "custom_tool_call_output", "output": output}:
                id_ = item.get("call_id")
                messages.append({"role": "tool", "tool_call_id": id_, "content": output})
            case {"type": kind}:
                raise UsageError(
                    f"Item {number} of input, of type {str(kind)[:40]!r}, is not supported or "
                    "lacks a field. Send messages, reasoning, function calls and their outputs."
                )
    for message in messages:
        if "reasoning" in message:
            message["reasoning"] = "".join(message["reasoning"])
    return messages


def _reply(messages: list[Json], *, for_call: bool = False) -> Json:
    """The assistant's message that an item belongs to. Its text ends it, unless calls follow."""
    last = messages[-1] if messages else {}
    if "tool_calls" not in last or (last["content"] and not (for_call or last["tool_calls"])):
        messages.append({"role": "assistant", "reasoning": [], "content": [], "tool_calls": []})
    return messages[-1]


def _add_call(messages: list[Json], item: Json, arguments: Any) -> None:
    call = function_call(item["call_id"], function_name(item), arguments)
    _reply(messages, for_call=True)["tool_calls"].append(call)


def _reasoning(item: Json) -> str:
    parts = checked("A reasoning item", item.get("content") or item.get("summary"), Objects)
    return "".join(checked("Its text", part.get("text"), Text) or "" for part in parts or [])
