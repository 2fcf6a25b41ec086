"""All that decides an answer. Every front end translates what it is given into a Request."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from datetime import date, datetime
from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import Meta

from k3tui.chat.messages import Chat, Message
from k3tui.chat.tool_use import ToolUse, nested_format
from k3tui.images.image import Image
from k3tui.sampling import SEEDS, Natural, Sampling
from k3tui.validation import check_fields, checked

DEFAULT_TOKENS = 8
MAX_SAMPLES = 1024
MAX_ALTERNATIVES = 100
MAX_STOPS = 64
MAX_STOP_LENGTH = 1000

PromptInput = str | Sequence[int] | Sequence[Message]
SampleCount = Annotated[int, Meta(ge=1, le=MAX_SAMPLES), f"a whole number from 1 to {MAX_SAMPLES}"]

_Count = Annotated[Natural | None, "a whole number, 0 or more"]
_Flag = Annotated[bool, "true or false"]
_Stop = Annotated[str, Meta(min_length=1, max_length=MAX_STOP_LENGTH)]

_DATE_WORDS = "a date like 2026-03-14"

_NOT_STORED = ("prompt", "images", "n")


@dataclass(frozen=True)
class Request:
    """A prompt, and how to continue it. Each field's annotation says what `checked` accepts.

    Without `max_tokens` it decodes until a stop, and without `stop_ids` it has the model's.
    """

    prompt: PromptInput = ()
    max_tokens: _Count = DEFAULT_TOKENS
    sampling: Annotated[Sampling, "a Sampling"] = field(default_factory=Sampling)
    chat: Annotated[Chat | None, "a Chat"] = None
    stop_ids: Annotated[frozenset[int] | None, "a list of token ids"] = None
    logprobs: Annotated[
        Annotated[int, Meta(ge=0, le=MAX_ALTERNATIVES)] | None, f"0 to {MAX_ALTERNATIVES}"
    ] = None
    stop: Annotated[
        tuple[_Stop, ...],
        Meta(max_length=MAX_STOPS),
        f"up to {MAX_STOPS} strings of 1 to {MAX_STOP_LENGTH:,} characters",
    ] = ()
    thinking_budget: _Count = None
    allow_control: _Flag = False
    score_prompt: _Flag = True  # with `logprobs`: the prompt is scored as well as the reply
    images: Annotated[tuple[Image, ...], "a list of Images"] = ()  # part of the prompt
    n: SampleCount = 1
    preserve_thinking: Annotated[bool | None, "true or false"] = None  # of a chat's earlier turns
    current_date: Annotated[str | None, _DATE_WORDS] = None  # for a chat whose prompt has one

    # These are JSON in OpenAI's shapes, since a prompt spells them as they were given.
    tools: Annotated[tuple[dict[str, Any], ...], "a list of tools"] = ()
    tool_choice: Annotated[
        Literal["auto", "none", "required"] | dict[str, Any],
        "auto, none, required, a function or allowed_tools",
    ] = "auto"
    parallel_tool_calls: _Flag = True
    response_format: Annotated[dict[str, Any] | None, "an object with a type"] = None

    def checked(self) -> Self:
        """A copy with each field converted to its type. A bad field raises UsageError."""
        request = replace(self, stop=[self.stop] if isinstance(self.stop, str) else self.stop)
        check_fields(request)
        request = replace(request, response_format=nested_format(request.response_format))
        request.tool_use.check()
        checked("current_date", request.current_date, Annotated[date | None, _DATE_WORDS])
        if request.response_format and request.response_format["type"] == "text":
            return replace(request, response_format=None)
        return request

    @property
    def tool_use(self) -> ToolUse:
        return ToolUse(self.tools, self.tool_choice, self.parallel_tool_calls, self.response_format)

    @property
    def moment(self) -> datetime | None:
        """The start of `current_date`."""
        return datetime.fromisoformat(self.current_date) if self.current_date else None

    @property
    def scores_prompt(self) -> bool:
        return self.logprobs is not None and self.score_prompt

    def seeded(self, seed: int | None) -> Self:
        return replace(self, sampling=replace(self.sampling, seed=seed))

    def samples(self) -> list[Self]:
        """A Request for each of its `n` samples. If it has a seed, theirs count up from that."""
        one, seed = replace(self, n=1), self.sampling.seed
        if seed is None:
            return [one] * self.n
        return [one.seeded((seed + number) % SEEDS) for number in range(self.n)]

    def as_json(self) -> dict[str, Any]:
        """The stored form, which has no prompt.

        Checkpoint files are named after it, so a field that is added appears only when it is set.
        """
        stored = {
            "max_tokens": self.max_tokens,
            "sampling": self.sampling.stated(),
            "chat": self.chat and asdict(self.chat),
            "stop_ids": sorted(self.stop_ids or ()),
            "logprobs": self.logprobs,
        }
        for name, value in vars(self).items():
            if name not in stored and name not in _NOT_STORED and value != getattr(Request, name):
                stored[name] = value
        return stored

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """Reads what `as_json` wrote, and ignores any other keys."""
        known = {name: stored[name] for name in cls.__dataclass_fields__ if name in stored}
        sampling = msgspec.convert(known.pop("sampling"), Sampling, str_keys=True)
        return cls(sampling=sampling, **known).checked()


# The keys that `as_json` can have.
STORED_FIELDS = tuple(name for name in Request.__dataclass_fields__ if name not in _NOT_STORED)
