"""Turns a conversation into a page of passages: short texts that are laid out separately."""

import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from k3tui.sessions.turns import Turn
from k3tui.units import plural
from k3tui.widgets.transcript.lines import PROSE_WIDTH, Line, Span, wrap
from k3tui.widgets.transcript.markdown import markdown_lines
from k3tui.widgets.transcript.pieces import TextPiece, markdown_pieces, plain_pieces

PAGE_LENGTH = 20_000  # characters; laid-out text takes about 50 times its own size in memory
_NO_END = sys.maxsize

# For each kind of plain text: its margin, its style and its background.
_STYLES = {
    "system": (Span("▎ ", "$foreground-muted on $surface"), "$foreground-muted", "on $surface"),
    "prompt": (Span("▎ ", "$primary on $primary 12%"), "", "on $primary 12%"),
    "reasoning": (Span("┊ ", "$foreground 30%"), "italic $foreground-muted", ""),
    "answer": (Span(""), "", ""),
    "note": (Span(""), "italic $foreground-muted", ""),
}


class TurnPart(NamedTuple):
    """One of a turn's texts. Its offset counts the characters of all the parts before it."""

    turn: Turn
    kind: str  # system, prompt, reasoning or answer
    text: str
    offset: int

    @property
    def end(self) -> int:
        return self.offset + len(self.text)


def parts_of(path: Sequence[Turn], hidden: Sequence[str] = ()) -> list[TurnPart]:
    """Returns four parts for each turn. Those of a `hidden` kind are listed with no text."""
    parts: list[TurnPart] = []
    for turn in path:
        system = "" if parts else turn.setup.system
        texts = {
            "system": system,
            "prompt": turn.shown_prompt,
            "reasoning": turn.reasoning,
            "answer": turn.answer,
        }
        for kind, text in texts.items():
            parts.append(TurnPart(turn, kind, "" if kind in hidden else text, _length(parts)))
    return parts


def _length(parts: Sequence[TurnPart]) -> int:
    return parts[-1].end if parts else 0


class Page(NamedTuple):
    """The range of offsets that is shown. The last page grows with the conversation."""

    start: int = 0
    end: int = _NO_END

    @staticmethod
    def beginning(start: int, length: int) -> "Page":
        """Returns the page from `start`, which is the last if under two pages of text remain."""
        return Page(start, start + PAGE_LENGTH if start + 2 * PAGE_LENGTH <= length else _NO_END)

    @staticmethod
    def around(offset: int, length: int) -> "Page":
        """Returns a page that holds `offset`, aligned to half pages so that it seldom changes."""
        half = PAGE_LENGTH // 2
        return Page.beginning(max(min(offset, length - half) // half - 1, 0) * half, length)

    @property
    def is_last(self) -> bool:
        return self.end == _NO_END

    def earlier(self) -> "Page":
        return Page(max(self.start - PAGE_LENGTH, 0), self.start)

    def cut(self, part: TurnPart) -> str:
        """Returns as much of a part's text as is on this page."""
        return part.text[max(self.start - part.offset, 0) : max(self.end - part.offset, 0)]


class Passage(NamedTuple):
    """A piece of text and how to show it. The pane caches each passage's lines."""

    kind: str  # markdown, or one of _STYLES
    piece: TextPiece
    action: str = ""  # the screen's action that a click runs

    def lines(self, width: int) -> list[Line]:
        if self.kind == "markdown":
            return markdown_lines(self.piece, width)
        margin, style, background = _STYLES[self.kind]
        span = Span(self.piece.text, style, None if self.kind == "note" else self.piece.offset)
        lines = wrap([span], min(width, PROSE_WIDTH) - len(margin.text))
        return [
            Line(line.spans, (margin,), background, line.continues, self.action) for line in lines
        ]


def note(text: str = "", action: str = "") -> Passage:
    """Returns a line of the app's own words, or a blank line."""
    return Passage("note", TextPiece(text, 0), action)


def markdown_passages(text: str, offset: int = 0) -> Iterator[Passage]:
    """Yields the passages of a Markdown text that starts at `offset`."""
    for piece in markdown_pieces(text):
        yield Passage("markdown", piece._replace(offset=offset + piece.offset))


def passages_of(parts: Sequence[TurnPart], page: Page, *, raw: bool, busy: bool) -> list[Passage]:
    """Returns all that a page shows. `raw` leaves Markdown unrendered; `busy` omits the ending."""
    shown = [part for part in parts if part.end >= page.start and part.offset < page.end]
    if parts[0].turn.setup.chat:
        passages = [passage for part in shown for passage in _chat_passages(part, page, raw)]
        if passages[:1] == [note()]:  # a page needs no blank line at its top
            del passages[0]
    else:  # prompts and replies form one continuous text
        passages = list(_plain_passages("answer", "".join(map(page.cut, shown)), page.start))
    if not page.is_last:
        passages.append(note("▼ Later text: PgDn", "page(1)"))
    elif not busy:
        ending = _ending(parts[-1].turn)
        if ending:
            passages += [note(), note(ending)]
    if page.start:
        passages.insert(0, note("▲ Earlier text: PgUp", "page(-1)"))
    return passages


def _plain_passages(kind: str, text: str, offset: int) -> Iterator[Passage]:
    for piece in plain_pieces(text):
        yield Passage(kind, TextPiece(piece.text, offset + piece.offset))


def _chat_passages(part: TurnPart, page: Page, raw: bool) -> Iterator[Passage]:
    """Yields a chat part's heading and text, as far as they are on the page."""
    turn = part.turn
    is_reasoning = part.kind == "reasoning" and bool(turn.reasoning)
    if part.offset >= page.start and (part.text or is_reasoning):
        yield note()
        if is_reasoning:
            size = plural(len(turn.reasoning.split()), "word")
            yield note(f"{'▾' if part.text else '▸'} Reasoning, {size}", "fold")
        elif part.kind == "system":
            yield note("System")
        elif part.kind == "prompt" and turn.branch:
            yield note(f"Branch {turn.branch}", "turns")
    if part.kind == "answer" and not raw:
        for passage in markdown_passages(part.text, part.offset):
            if passage.piece.offset >= page.end:
                break
            if passage.piece.offset >= page.start:
                yield passage
    else:
        text = page.cut(part)
        if text:
            yield from _plain_passages(part.kind, text, max(part.offset, page.start))


def _ending(turn: Turn) -> str:
    """Returns the note that says why a reply ended, and which keys go on from there."""
    if turn.finish == "stop":
        return "" if turn.setup.chat else "The model ended its text here."
    if turn.finish == "context":
        return "The context is full. Ctrl+N starts a new session."
    why = {"length": "Reached the token limit.", "interrupted": "Stopped."}.get(turn.finish, "")
    keys = "Enter continues, and F9 answers now." if turn.thinking else "Enter continues."
    return f"{why} {keys}".lstrip()
