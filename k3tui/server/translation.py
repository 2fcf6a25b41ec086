"""The parts of a chat completion's body, for the APIs that are translated into one."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Annotated, Any

from k3tui.errors import UsageError
from k3tui.server.bodies import Json

Objects = Annotated[list[Json] | None, "a list of objects"]
Text = Annotated[str | None, "a string"]

_ONE_REPLY = {"n": (1,), "logprobs": (False,), "top_logprobs": (0,)}


@dataclass(frozen=True)
class Translation:
    chat: Json  # the body of the chat completion that asks for the same
    left_out: Collection[str]  # the types of the tools that only the API's own vendor can run


def other_fields(body: Json, known: Collection[str]) -> Json:
    """The fields that are not among the API's `known` ones. They mean what they do in a chat."""
    for name, off in _ONE_REPLY.items():
        if body.get(name) not in (None, *off):
            raise UsageError(f"{name} is not supported here. Use /v1/chat/completions for it.")
    return {name: value for name, value in body.items() if name not in (*known, *_ONE_REPLY)}


def function_tool(name: Any, **fields: Any) -> Json:
    """An item of `tools`, or a `tool_choice`. A prompt spells the fields in the order given."""
    given = {key: value for key, value in fields.items() if value is not None}
    return {"type": "function", "function": {"name": name, **given}}


def function_call(id_: str, name: str, arguments: str | Json) -> Json:
    """An item of an assistant's `tool_calls`."""
    return {"id": id_, "function": {"name": name, "arguments": arguments}}


def paragraphs(*texts: str | None) -> str | None:
    """The texts that are not None, with blank lines between them. None if there are none."""
    given = [text for text in texts if text is not None]
    return "\n\n".join(filter(None, given)) if given else None
