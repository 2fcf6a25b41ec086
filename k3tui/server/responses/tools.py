"""The tools of the Responses API as plain functions, and their calls in both directions.

A function in a namespace is named `NAMESPACE__NAME`. A custom tool takes free text, so it becomes a
function whose one argument is `input`.
"""

from typing import Annotated, Any, NamedTuple

import msgspec

from k3tui.chat.tools import ToolCall
from k3tui.errors import UsageError
from k3tui.server.bodies import Json
from k3tui.server.translation import Objects, function_tool, paragraphs
from k3tui.validation import checked, wrong

_MAX_NAME_LENGTH = 256  # a namespace's is repeated for each of its functions
_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
    "additionalProperties": False,
}


class _Format(msgspec.Struct, omit_defaults=True):
    type: str
    syntax: str | None = None
    definition: str | None = None


class _Tool(msgspec.Struct, omit_defaults=True):
    type: str
    name: Annotated[str, msgspec.Meta(max_length=_MAX_NAME_LENGTH)]
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: _Format | None = None  # of a custom tool
    tools: "list[_Tool] | None" = None  # of a namespace


class _CustomArguments(msgspec.Struct):
    input: str


class _Origin(NamedTuple):
    """A function as the client knows it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


def function_name(fields: Json) -> str:
    """The name that the model sees for the tool that a call or a `tool_choice` names."""
    namespace = fields.get("namespace")
    return f"{namespace}__{fields['name']}" if namespace else str(fields["name"])


class ResponseTools:
    def __init__(self, tools: Any) -> None:
        self.left_out: set[str] = set()
        self._declared: list[_Tool] = []
        self._origins: dict[str, _Origin] = {}
        self.functions: list[Json] = []
        for number, fields in enumerate(checked("tools", tools, Objects) or [], 1):
            kind = checked(f"Tool {number}'s type", fields.get("type"), Annotated[str, "a string"])
            if kind in ("function", "custom", "namespace"):
                hint = Annotated[_Tool, 'like {"type": "function", "name": "a_short_name"}']
                self._declare(checked(f"Tool {number}", fields, hint))
            else:
                self.left_out.add(kind)

    def _declare(self, tool: _Tool) -> None:
        self._declared.append(tool)
        if tool.type != "namespace":
            self._add_function(tool)
            return
        introduction = tool.description  # said once, as every token of it must be read
        for member in tool.tools or []:
            self._add_function(member, tool.name, introduction)
            introduction = None

    def _add_function(
        self, tool: _Tool, namespace: str | None = None, introduction: str | None = None
    ) -> None:
        name = function_name({"name": tool.name, "namespace": namespace})
        is_custom = tool.type == "custom"
        self._origins[name] = _Origin(tool.name, namespace, is_custom)
        description = paragraphs(introduction, tool.description)
        if tool.format and tool.format.definition:
            rule = f"The input follows this {tool.format.syntax} grammar:\n{tool.format.definition}"
            description = paragraphs(description, rule)
        parameters = _CUSTOM_PARAMETERS if is_custom else tool.parameters
        self.functions.append(
            function_tool(name, description=description, parameters=parameters, strict=tool.strict)
        )

    def as_json(self) -> Any:
        """The tools that the model is given, in the API's shapes."""
        return msgspec.to_builtins(self._declared)

    def chat_choice(self, choice: Any) -> Any:
        """A `tool_choice` in the shape of a chat's."""
        match choice:
            case None | "auto" | "none" | "required":
                return choice
            case {"type": "function" | "custom", "name": str()}:
                return function_tool(function_name(choice))
            case {"type": "allowed_tools", "tools": list(listed)}:
                tools = [function_tool(name) for name in self._allowed_names(listed)]
                allowed = {"mode": choice.get("mode", "auto"), "tools": tools}
                return {"type": "allowed_tools", "allowed_tools": allowed}
            case {"type": str(kind)} if kind in self.left_out:
                raise UsageError(
                    f"tool_choice asks for {kind[:40]!r}, which only OpenAI can run. Take it out."
                )
        raise wrong("tool_choice", choice, "auto, none, required, a function or allowed_tools")

    def _allowed_names(self, allowed: list[Any]) -> list[str]:
        """The functions that the items of `allowed_tools` stand for."""
        names = []
        namespaces = set()
        for each in allowed:
            match each:
                case {"type": "function" | "custom", "name": str()}:
                    names.append(function_name(each))
                case {"type": "namespace", "name": str(namespace)}:
                    namespaces.add(namespace)
                case {"type": str(kind)} if kind in self.left_out:
                    pass
                case _:
                    raise wrong("An allowed tool", each, "the type and name of one of tools")
        return names + [
            name for name, each in self._origins.items() if each.namespace in namespaces
        ]

    def call_fields(self, call: ToolCall, arguments: str) -> Json:
        """The fields of a call's output item, with so much of its arguments."""
        origin = self._origins.get(call.name, _Origin(call.name))
        fields: Json = {"call_id": call.id, "name": origin.name}
        if origin.namespace:
            fields["namespace"] = origin.namespace
        if origin.is_custom:
            return fields | {"type": "custom_tool_call", "input": _custom_input(arguments)}
        return fields | {"type": "function_call", "arguments": arguments}


def _custom_input(arguments: str) -> str:
    """The text for a custom tool. Arguments of another shape are passed on for it to refuse."""
    try:
        return msgspec.json.decode(arguments, type=_CustomArguments).input
    except (msgspec.DecodeError, RecursionError):
        return arguments
