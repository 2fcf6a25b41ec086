"""Translates a request of the Messages API into the body of a chat completion."""

import re
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec

from k3tui.chat.tools import json_text
from k3tui.errors import UsageError
from k3tui.server.bodies import Json
from k3tui.server.translation import (
    Objects,
    Translation,
    function_call,
    function_tool,
    other_fields,
    paragraphs,
)
from k3tui.validation import checked, wrong

_TRANSLATED = ("mcp_servers", "output_config", "output_format", "system", "tool_choice", "tools")
# These cannot change the answer.
_IGNORED = ("cache_control", "container", "inference_geo", "speed")

# Claude Code's first line, which differs in every session and would defeat the prefix cache.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}

_Content = Annotated[str | list[Json] | None, "a string or a list of blocks"]


class _Tool(msgspec.Struct):
    name: str
    input_schema: Json
    description: str | None = None
    strict: bool | None = None
    input_examples: list[Any] | None = None


class _OutputConfig(msgspec.Struct, forbid_unknown_fields=True):
    effort: str | None = None
    format: Json | None = None


def translate_message(body: Json) -> Translation:
    chat = other_fields(body, (*_TRANSLATED, *_IGNORED))
    chat["messages"] = _messages(body)

    tools = checked("tools", body.get("tools"), Objects) or []
    own = [tool for tool in tools if tool.get("type") in (None, "custom")]
    left_out = [str(tool["type"]) for tool in tools if tool.get("type") not in (None, "custom")]
    if body.get("mcp_servers"):
        left_out.append("mcp_servers")
    chat["tools"] = [_tool(tool) for tool in own]
    if body.get("tool_choice") is not None:
        chat |= _tool_choice(body["tool_choice"])

    if body.get("output_format"):
        chat["response_format"] = body["output_format"]
    for holder in (body, *(body.get("messages") or [])):  # a message may change it from there on
        chat |= _output_fields(holder.get("output_config"))
    return Translation(chat, left_out)


def _output_fields(given: Any) -> Json:
    hint = Annotated[_OutputConfig | None, "an object with effort or format"]
    config = checked("output_config", given, hint) or _OutputConfig()
    fields = {"reasoning_effort": config.effort, "response_format": config.format}
    return {name: value for name, value in fields.items() if value is not None}


def _tool(fields: Json) -> Json:
    tool = checked("A tool", fields, Annotated[_Tool, "an object with name and input_schema"])
    examples = f"Example inputs: {json_text(tool.input_examples)}" if tool.input_examples else None
    description = paragraphs(tool.description, examples)
    return function_tool(
        tool.name, description=description, parameters=tool.input_schema, strict=tool.strict
    )


def _tool_choice(choice: Any) -> Json:
    match choice:
        case {"type": "tool", "name": str(name)}:
            fields: Json = {"tool_choice": function_tool(name)}
        case {"type": str(kind)} if kind in _CHOICES:
            fields = {"tool_choice": _CHOICES[kind]}
        case _:
            raise wrong("tool_choice", choice, "an object of type auto, any, none or tool")
    if choice.get("disable_parallel_tool_use"):
        fields["parallel_tool_calls"] = False
    return fields


def _messages(body: Json) -> list[Json]:
    given = checked("messages", body.get("messages"), Objects)
    if not given:
        return []
    messages: list[Json] = []
    for message in [{"role": "system", "content": body.get("system")}, *given]:
        blocks = _blocks(message.get("content"))
        if message.get("role") == "system":
            messages += _system(blocks)
        else:
            messages += _turn(message.get("role"), blocks)
    return messages


def _blocks(content: Any) -> list[Json]:
    content = checked("content", content, _Content)
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def _system(blocks: list[Json]) -> Iterator[Json]:
    texts = []
    for block in blocks:
        if not isinstance(block.get("text"), str):
            raise UsageError("A system message is made of text. Take out its other blocks.")
        texts.append(_BILLING_HEADER.sub("", block["text"]))
    if any(texts):
        yield {"role": "system", "content": list(filter(None, texts))}


def _turn(role: Any, blocks: list[Json]) -> Iterator[Json]:
    """A `tool` message for each result among the blocks, and then a message with the others."""
    content = []
    calls = []
    has_results = False
    for block in blocks:
        match block:
            case {"type": "tool_result", "tool_use_id": str(id_)}:
                has_results = True
                yield {"role": "tool", "tool_call_id": id_, "content": _result(block)}
            case {"type": "tool_use", "id": str(id_), "name": str(name), "input": dict(arguments)}:
                calls.append(function_call(id_, name, arguments))
            case {"type": "text", "text": ""} | {"type": "redacted_thinking"}:
                pass
            case {"type": "text" | "image" | "thinking"}:
                content.append(block)
            case _:
                raise UsageError(
                    f"A block of type {str(block.get('type'))[:40]!r} is not supported, or lacks a "
                    "field. Send text, image, thinking, tool_use and tool_result blocks."
                )
    if content or calls or not has_results:
        yield {"role": role, "content": content, "tool_calls": calls}


def _result(block: Json) -> list[Any]:
    """The content of a tool's result. No chat format has a flag for an error, so it is a word."""
    parts: list[Any] = [
        each.get("tool_name") if each.get("type") == "tool_reference" else each
        for each in _blocks(block.get("content"))
    ]
    return ["Error:", *parts] if block.get("is_error") else parts
