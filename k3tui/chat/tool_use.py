"""A request's tools, tool choice and response format, as JSON in OpenAI's shapes."""

import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct

from k3tui.chat.schemas import unwrapped
from k3tui.errors import UsageError
from k3tui.tokenizer import check_unicode
from k3tui.units import suggest
from k3tui.validation import checked, wrong

_MAX_JSON_DEPTH = 100  # levels of objects and lists

Json = dict[str, Any]


class _Function(Struct):
    name: Annotated[str, Meta(min_length=1)]
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class _Tool(Struct):
    type: Literal["function"]
    function: _Function
    strict: bool | None = None  # where some clients put it


class _AllowedTools(Struct):
    tools: Annotated[list[_Tool], Meta(min_length=1)]
    mode: Literal["auto", "required"] = "auto"


class _AllowedChoice(Struct):
    allowed_tools: _AllowedTools


class _TextFormat(Struct, tag="text"):
    pass


class _ObjectFormat(Struct, tag="json_object", forbid_unknown_fields=True):
    pass


class _JsonSchema(Struct):
    schema: Json | None = None


class _SchemaFormat(Struct, tag="json_schema", forbid_unknown_fields=True):
    json_schema: _JsonSchema


_FUNCTION = Annotated[_Tool, 'like {"type": "function", "function": {"name": "get_time"}}']
_ALLOWED = Annotated[
    _AllowedChoice,
    'like {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": '
    '[{"type": "function", "function": {"name": "get_time"}}]}}',
]
_FORMAT = Annotated[
    _TextFormat | _ObjectFormat | _SchemaFormat,
    '{"type": "text"}, {"type": "json_object"} or '
    '{"type": "json_schema", "json_schema": {"schema": {...}}}',
]


class ToolUse(NamedTuple):
    """OpenAI's `tools`, `tool_choice`, `parallel_tool_calls` and `response_format`."""

    tools: Sequence[Json] = ()
    choice: str | Json = "auto"
    parallel: bool = True
    response_format: Json | None = None

    @property
    def names(self) -> list[str]:
        return [tool["function"]["name"] for tool in self.tools]

    @property
    def may_call(self) -> bool:
        return bool(self.tools) and self.choice != "none"

    @property
    def must_call(self) -> bool:
        match self.choice:
            case {"type": "allowed_tools", "allowed_tools": dict(allowed)}:
                return allowed.get("mode") == "required"
        return self.choice not in ("auto", "none")

    @property
    def names_one_call(self) -> bool:
        """Whether the choice is a single call of a function that it names."""
        return isinstance(self.choice, dict) and self.choice.get("type") != "allowed_tools"

    @property
    def allowed(self) -> list[str] | None:
        """The names of the functions that the choice limits calls to, if it does."""
        if isinstance(self.choice, str):
            return None
        if self.names_one_call:
            return [checked("tool_choice", self.choice, _FUNCTION).function.name]
        tools = checked("tool_choice", self.choice, _ALLOWED).allowed_tools.tools
        return [tool.function.name for tool in tools]

    @property
    def schema(self) -> Json | None:
        """The schema that the answer must fit, if any. For `json_object`, any object does."""
        if self.response_format is None:
            return None
        return unwrapped(self.response_format.get("json_schema", {"type": "object"}))

    @property
    def strict_schema(self) -> bool:
        """Whether the response format asks that nothing in its schema be passed over."""
        return bool((self.response_format or {}).get("json_schema", {}).get("strict"))

    def check(self) -> None:
        check_tools(self.tools)
        if self.choice not in ("auto", "none") and not self.tools:
            raise UsageError("tool_choice asks for a call, but there are no tools. Declare some.")
        declared = set(self.names)
        for name in self.allowed or ():
            if name not in declared:
                raise UsageError(
                    f"tool_choice names {name[:40]!r}, which is not in tools. "
                    f"{suggest(name, self.names)}"
                )
        if self.response_format is not None:
            check_json("response_format", self.response_format)
            checked("response_format", self.response_format, _FORMAT)


NO_TOOLS = ToolUse()


def nested_format(response_format: Json | None) -> Json | None:
    """A response format in the shape of OpenAI's chats, if it has `schema` beside its `type`."""
    match response_format:
        case {"type": "json_schema" | "json_object", "schema": dict(schema), **others}:
            if "json_schema" not in others:
                return {"type": "json_schema", "json_schema": others | {"schema": schema}}
    return response_format


def is_strict(tool: Json) -> bool:
    """Whether a tool asks that its calls always fit its schema."""
    return bool(tool.get("strict") or tool["function"].get("strict"))


def check_tools(tools: Sequence[Json]) -> None:
    names = set()
    for number, tool in enumerate(tools, 1):
        check_json(f"Tool {number}", tool)
        name = checked(f"Tool {number}", tool, _FUNCTION).function.name
        if name in names:
            raise UsageError(f"Two tools are named {name[:40]!r}. Rename one.")
        names.add(name)


def json_type(value: Any) -> str:
    """The name of a value's type in JSON Schema."""
    types = {str: "string", bool: "boolean", list: "array", dict: "object", type(None): "null"}
    return types.get(type(value), "number")


def check_json(name: str, value: Any) -> None:
    """Refuses a value that cannot be written into a prompt or saved as JSON."""
    level = [value]
    for _ in range(_MAX_JSON_DEPTH):
        inner = (item.values() if isinstance(item, dict) else item for item in level)
        level = [x for items in inner for x in items if isinstance(x, dict | list | tuple)]
        if not level:
            break
    else:
        raise UsageError(f"{name} nests more than {_MAX_JSON_DEPTH} levels deep. Flatten it.")
    try:
        check_unicode(json.dumps(value, ensure_ascii=False, allow_nan=False, sort_keys=True))
    except (TypeError, ValueError):
        raise wrong(name, value, "nothing but JSON") from None
