"""Collects the answer, reasoning and tool calls of a reply as its ids arrive."""

from collections.abc import Container, Sequence

from k3tui.chat.parser import MARKUP, Channel, Piece, ReplyParser
from k3tui.chat.stop_matcher import StopMatcher
from k3tui.chat.tools import CallDelta, ToolCall


class Detokenizer:
    """Runs a reply's ids through a parser, and ends its answer at the first of the `stops`.

    The `hidden` ids are those that end a reply: they have no text, and finish any open call.
    `earlier` are ids with which the reply has already begun, such as an assistant prefix: they
    are parsed, but their text and finished calls are not collected.
    """

    def __init__(
        self,
        parser: ReplyParser,
        hidden: Container[int],
        stops: Sequence[str] = (),
        earlier: Sequence[int] = (),
    ) -> None:
        self._parser = parser
        self._hidden = hidden
        self._stop_matcher = StopMatcher(stops)
        self._texts: dict[Channel, list[str]] = {"answer": [], "reasoning": [], "markup": []}
        self.reasoning_tokens = 0
        self.has_answer = False  # whether the answer has any text, that of `earlier` included
        for id_ in earlier:
            piece = self._parse(id_)
            if piece.channel == "answer":
                self._stop_matcher.add_context(piece.text)
        parser.calls.drop_finished()

    @property
    def stopped(self) -> bool:
        """Whether the reply has met a stop string, or finished the only call that it may make."""
        return bool(self.stop_string) or self._parser.calls.at_limit

    @property
    def stop_string(self) -> str:
        """The one of the `stops` that ended the answer, or "" if none has."""
        return self._stop_matcher.matched

    @property
    def held(self) -> str:
        """The end of the answer that is held back, since it may be the start of a stop string."""
        return self._stop_matcher.held

    @property
    def calls(self) -> list[ToolCall]:
        """The tool calls that are finished."""
        return self._parser.calls.finished

    @property
    def answer(self) -> str:
        return "".join(self._texts["answer"])

    @property
    def reasoning(self) -> str:
        return "".join(self._texts["reasoning"])

    @property
    def thinking(self) -> bool:
        """Whether the reply is inside its reasoning."""
        return self._parser.channel == "reasoning"

    def push(self, id_: int) -> Piece:
        """Takes the reply's next id, and returns the text that can now be shown."""
        parsed = self._parse(id_)
        piece = self._collect(parsed)
        marker = self._parser.marker(id_)
        if parsed.text.endswith(marker) or self._parser.in_call or id_ in self._hidden:
            return piece
        # A control token that is not shown can still be part of a stop string.
        released = self._stop_matcher.push_hidden(marker) if piece.channel != "reasoning" else ""
        if not released:
            return piece
        self._texts["answer"].append(released)
        return Piece(piece.text + released, "answer")

    def take_deltas(self) -> tuple[CallDelta, ...]:
        """What the tool calls have gained since this was last called."""
        return self._parser.calls.take_deltas()

    def finish(self) -> str:
        """Ends the reply, and returns the end of the answer that was still held back."""
        piece = self._parser.end() if self._stop_matcher.matched else self._parser.flush()
        # All that reasoning can have held back is the line breaks that end it, which are markup.
        text = self._stop_matcher.push(piece.text) if piece.channel == "answer" else ""
        text += self._stop_matcher.flush()
        self._texts["answer"].append(text)
        return text

    def _parse(self, id_: int) -> Piece:
        if id_ in self._hidden:
            piece = self._parser.end()
            return piece if piece.text else MARKUP
        piece = self._parser.push(id_)
        if piece.channel == "reasoning":
            self.reasoning_tokens += 1
        elif piece.text:
            self.has_answer = True
        return piece

    def _collect(self, piece: Piece) -> Piece:
        if piece.channel == "answer":
            piece = Piece(self._stop_matcher.push(piece.text), "answer")
        self._texts[piece.channel].append(piece.text)
        return piece
