"""A chat's messages and its thinking options, whatever the model's format."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated

from k3tui.chat.tool_use import Json, check_tools
from k3tui.chat.tools import ToolCall
from k3tui.errors import UsageError
from k3tui.images.image import Image
from k3tui.units import suggest
from k3tui.validation import check_fields

ROLES = ("system", "developer", "user", "assistant", "tool")
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")

_ONLY_FROM = {"tool_calls": "assistant", "tool_call_id": "tool", "tools": "system"}
_Text = Annotated[str, "a string"]


@dataclass(frozen=True)
class Message:
    """One message of a chat. K3 and Kimi-Linear encode content of several strings one by one."""

    role: _Text
    content: Annotated[str | Sequence[str | Image], "a string, or a list of strings and Images"]
    reasoning: _Text = ""
    name: _Text = ""
    tool_calls: Annotated[tuple[ToolCall, ...], "a list of (name, arguments, id)"] = ()
    tool_call_id: _Text = ""  # of the call that a `tool` message answers
    tools: Annotated[tuple[Json, ...], "a list of tools"] = ()  # added from this message on

    def __post_init__(self) -> None:
        check_fields(self)
        if self.role not in ROLES:
            raise UsageError(f"{self.role!r} is not a role. {suggest(self.role, ROLES)}")
        for field, speaker in _ONLY_FROM.items():
            if getattr(self, field) and self.speaker != speaker:
                raise UsageError(f"Only the role {speaker!r} has {field}. Take that out.")
        if self.images and self.role == "assistant":
            raise UsageError("The assistant's messages have no images. Put them in the user's.")
        object.__setattr__(self, "tool_calls", tuple(ToolCall(*call) for call in self.tool_calls))
        if not all(call.name for call in self.tool_calls):
            raise UsageError("A tool call has no name. Give it its function's.")
        check_tools(self.tools)

    @property
    def body(self) -> Sequence[str | Image]:
        """The content as a list of strings and images."""
        return [self.content] if isinstance(self.content, str) else self.content

    @property
    def parts(self) -> list[str]:
        """The strings of the content."""
        return [part for part in self.body if isinstance(part, str)]

    @property
    def images(self) -> list[Image]:
        return [part for part in self.body if isinstance(part, Image)]

    @property
    def text(self) -> str:
        return "".join(self.parts)

    @property
    def texts(self) -> list[str]:
        """Every string of the message that may go into a prompt, except those of `tools`."""
        calls = [text for call in self.tool_calls for text in call]
        return [*self.parts, self.reasoning, self.name, self.tool_call_id, *calls]

    def joined(self, separator: str = "") -> "Message":
        """A copy of the message in which neighbouring strings of the content are joined."""
        body: list[str | Image] = []
        for part in self.body:
            last = body[-1] if body else None
            if isinstance(part, str) and isinstance(last, str):
                body[-1] = separator.join(filter(None, [last, part]))
            else:
                body.append(part)
        return replace(self, content=body)

    @property
    def uses_tools(self) -> bool:
        return self.role == "tool" or bool(self.tool_calls or self.tools)

    @property
    def speaker(self) -> str:
        """The role as models know it: none was trained with a `developer`."""
        return "system" if self.role == "developer" else self.role


class _DefaultEffort(str):
    """The effort of a Chat that was given none. It equals "max", which is K3's default."""


@dataclass(frozen=True)
class Chat:
    """How the model is to think, if it can.

    Without an `effort`, the model has its own default. With None, K3 is told no effort at all.
    The effort "none" turns thinking off.
    """

    thinking: Annotated[bool, "true or false"] = True
    effort: Annotated[str | None, "a string"] = _DefaultEffort("max")

    def __post_init__(self) -> None:
        check_fields(self)
        if self.effort is not None and self.effort not in EFFORTS:
            raise UsageError(f"{self.effort!r} is not a thinking effort. Use {', '.join(EFFORTS)}.")
        if self.effort == "none":
            object.__setattr__(self, "thinking", False)
            object.__setattr__(self, "effort", None)

    def with_default_effort(self, effort: str) -> "Chat":
        """A copy that has this effort, if it was given none."""
        return replace(self, effort=effort) if isinstance(self.effort, _DefaultEffort) else self


def nearest_effort(effort: str, available: Sequence[str]) -> str:
    """The available effort that is nearest to this one. Of two equally near, it is the higher."""
    wanted = EFFORTS.index(effort)
    ranks = sorted(map(EFFORTS.index, available), reverse=True)
    return EFFORTS[min(ranks, key=lambda rank: abs(rank - wanted))]
