"""A reply as a list of blocks of reasoning, text and tool calls, as Responses and Messages have it.

Text is passed on as it comes. Calls wait for the reply's end, since an agent runs any call that it
is sent, even one that the token limit has cut short.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from k3tui.chat.tools import ToolCall
from k3tui.generation.events import Finished
from k3tui.server.relay import JobStream

BlockKind = Literal["reasoning", "answer", "call"]


@dataclass
class Block:
    index: int
    kind: BlockKind
    call: ToolCall | None = None
    pieces: list[str] = field(default_factory=list)
    cut_short: bool = False  # the reply reached a limit inside it

    @property
    def text(self) -> str:
        """Its text so far. That of a call is its arguments."""
        return "".join(self.pieces)


class BlockEvent(NamedTuple):
    action: Literal["start", "delta", "stop"]
    block: Block
    text: str = ""  # of a delta


class ReplyBlocks:
    """Sorts a job's events into blocks. A finished reply has at least one."""

    def __init__(self, stream: JobStream) -> None:
        self._stream = stream
        self.blocks: list[Block] = []
        self.current: Block | None = None  # the last block, until it stops

    def read(self, places: range) -> Iterator[BlockEvent]:
        """What the job's events at these places do to the blocks."""
        for event in self._stream.log.events[places.start : places.stop]:
            if isinstance(event, Finished):
                yield from self._finish(event)
            elif event.text and event.channel != "markup":
                yield from self.add(event.channel, event.text)

    def read_all(self) -> list[Block]:
        """The blocks of a finished job, for a response that is not streamed."""
        for _ in self.read(range(len(self._stream.log))):
            pass
        return self.blocks

    def add(self, kind: BlockKind, text: str, call: ToolCall | None = None) -> Iterator[BlockEvent]:
        """Appends text to the current block, or to a new one for a call or another kind."""
        if call or not self.current or self.current.kind != kind:
            yield from self._stop()
            self.current = Block(len(self.blocks), kind, call)
            self.blocks.append(self.current)
            yield BlockEvent("start", self.current)
        if text:
            self.current.pieces.append(text)
        yield BlockEvent("delta", self.current, text)

    def _finish(self, event: Finished) -> Iterator[BlockEvent]:
        calls = event.job.tool_calls
        if event.text or not (self.blocks or calls):
            yield from self.add("answer", event.text)
        if self.current and not calls:
            self.current.cut_short = event.reason != "stop"
        for call in calls:
            yield from self.add("call", call.arguments, call)
        yield from self._stop()

    def _stop(self) -> Iterator[BlockEvent]:
        if self.current:
            yield BlockEvent("stop", self.current)
            self.current = None
