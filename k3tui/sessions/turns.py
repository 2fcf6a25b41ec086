"""What a conversation is made of. Its turns form a tree, of which one path is shown."""

import io
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime
from typing import Any, NamedTuple, Self

from k3tui.catalog.names import short_name
from k3tui.chat.messages import Chat
from k3tui.chat.parser import Channel
from k3tui.generation.logprobs import Score
from k3tui.images.image import Image
from k3tui.sampling import Sampling
from k3tui.units import format_time, plural


@dataclass(frozen=True)
class Setup:
    """All that shapes the start of a prompt, so that a change forces a full recompute."""

    chat: bool = False
    system: str = ""
    thinking: str | None = "max"  # an effort, "off", or None to think with the effort unsaid
    date: datetime | None = None  # that of the chat's first prompt, if its format writes one

    @property
    def mode(self) -> str:
        return "chat" if self.chat else "continuation"

    @property
    def chat_options(self) -> Chat | None:
        """The `chat` of a Request."""
        if not self.chat:
            return None
        return Chat(False, None) if self.thinking == "off" else Chat(True, self.thinking)

    def as_json(self) -> dict[str, Any]:
        stored = asdict(self)
        date = stored.pop("date")
        return stored | {"date": date.isoformat()} if date else stored

    @classmethod
    def from_chat(cls, chat: Chat | None, system: str) -> Self:
        return cls(True, system, chat.effort if chat.thinking else "off") if chat else cls()


class StoredToken(NamedTuple):
    """A token of a reply."""

    id: int
    text: str
    channel: Channel
    score: Score | None = None


class ModelUsage(NamedTuple):
    """The tokens that one model generated for a reply, and how fast."""

    model: str
    tokens: int = 0
    timed: int = 0  # the tokens that `seconds` covers: not one that ended a prefill
    seconds: float = 0

    @property
    def seconds_per_token(self) -> float | None:
        return self.seconds / self.timed if self.timed else None

    def plus_token(self, seconds: float | None) -> "ModelUsage":
        if seconds is None:
            return self._replace(tokens=self.tokens + 1)
        return ModelUsage(self.model, self.tokens + 1, self.timed + 1, self.seconds + seconds)

    def __str__(self) -> str:
        parts = [short_name(self.model), plural(self.tokens, "token")]
        if self.seconds_per_token is not None:
            parts.append(f"{format_time(self.seconds_per_token)} a token")
        return " · ".join(parts)


class Queued(NamedTuple):
    """A prompt that was sent, and waits for the reply before it."""

    id: int
    text: str  # as it was typed; with none, the last reply goes on
    attached: str  # the files that it names, as they were then
    images: Sequence[Image] = ()  # the images that it names, as they were then
    refusal: str = ""  # why it could not be sent when its turn came

    @property
    def summary(self) -> str:
        return self.text[:200] or "(go on with the reply)"


@dataclass(eq=False)
class Turn:
    """What the user typed, and the reply to it."""

    parent: int | None
    prompt: str
    prompt_ids: list[int]  # in a chat, with the markup before and after
    setup: Setup
    vocabulary: str  # the digest of the tokenizer whose ids these are
    seed: int
    tokens: Sequence[StoredToken] = ()
    finish: str = ""  # why the reply last ended; empty if it was cut off
    id: int = 0
    # How many ids of the turns before it still stand in front of `prompt_ids`. None is all of
    # them; it is fewer where a chat template rewrites earlier turns. It is 0 where they were
    # encoded again, for another model or without the oldest: `prompt_ids` then has all of that.
    kept: int | None = None
    # How its tokens were drawn, each from a place in the reply on. Earlier releases kept none.
    samplings: Sequence[tuple[int, Sampling]] = ()
    attached: int = 0  # the characters of `prompt` that are files, in front of what was typed
    images: Sequence[Image] = ()  # they stand in front of `prompt`
    fingerprint: str = ""  # of the model that it was encoded for, whose chat markup it has
    dropped: int = 0  # how many of the oldest turns its prompt leaves out
    usage: Sequence[ModelUsage] = ()  # more than one if another model went on with the reply
    siblings: list[int] = field(default_factory=list)  # the turns with its parent, and itself
    # These are cached in memory, since a stored turn's `tokens` stay on the disk.
    token_ids: list[int] = field(init=False, default_factory=list)
    answer: str = field(init=False, default="")
    reasoning: str = field(init=False, default="")

    def __post_init__(self) -> None:
        self.extend_text(self.tokens)

    def extend_text(self, tokens: Iterable[StoredToken]) -> None:
        """Adds to `token_ids`, `answer` and `reasoning` for tokens that have been appended."""
        texts = {"answer": io.StringIO(), "reasoning": io.StringIO()}
        shared: dict[int, int] = {}  # an int of its own for each would take five times the memory
        for token in tokens:
            self.token_ids.append(shared.setdefault(token.id, token.id))
            if token.channel in texts:
                texts[token.channel].write(token.text)
        self.answer += texts["answer"].getvalue()
        self.reasoning += texts["reasoning"].getvalue()

    def cut(self, place: int) -> "Turn":
        """An unfinished copy that has only the first `place` tokens of the reply."""
        samplings = [(start, sampling) for start, sampling in self.samplings if start < place]
        usage, left = [], place
        for part in self.usage:
            if left > 0:
                usage.append(part._replace(tokens=min(part.tokens, left)))
            left -= part.tokens
        tokens = self.tokens[:place]
        return replace(self, tokens=tokens, finish="", samplings=samplings, usage=usage)

    @property
    def model(self) -> str:
        """The model that generated the end of the reply, or nothing if none is known to have."""
        return self.usage[-1].model if self.usage else ""

    @property
    def byline(self) -> str:
        """The reply's model, tokens and speed, and any turns that the model did not see."""
        line = ", then ".join(map(str, self.usage))
        if line and self.dropped:
            line += f" · without the first {plural(self.dropped, 'turn')}"
        return line

    @property
    def typed(self) -> str:
        return self.prompt[self.attached :]

    @property
    def shown_prompt(self) -> str:
        """The prompt, after a line that names each image."""
        lines = ["[{}, {}x{}]\n".format(image.name, *image.size) for image in self.images]
        return "".join([*lines, self.prompt])

    @property
    def files(self) -> str:
        return self.prompt[: self.attached].removesuffix("\n\n")

    @property
    def can_continue(self) -> bool:
        return self.finish != "stop" or not self.setup.chat

    @property
    def thinking(self) -> bool:
        """Whether the reply has yet to come to its answer."""
        return bool(self.reasoning) and not self.answer and self.finish != "stop"

    @property
    def branch(self) -> str:
        """Its place among its siblings, like "2/3", or nothing if it has none."""
        count = len(self.siblings)
        return f"{self.siblings.index(self.id) + 1}/{count}" if count > 1 else ""


def context_length(path: Iterable[Turn]) -> int:
    """The number of ids in a path."""
    length = 0
    for turn in path:
        before = length if turn.kept is None else turn.kept
        length = before + len(turn.prompt_ids) + len(turn.tokens)
    return length
