"""Turns a conversation into a page of passages: short texts that are laid out separately."""

import sys
from collections.abc import Container, Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

from k3tui.chat.attachments import Attachment, attach, split_attachments
from k3tui.sessions.turns import Turn
from k3tui.units import plural
from k3tui.widgets.transcript.lines import PROSE_WIDTH, Line, Span, truncate, wrap
from k3tui.widgets.transcript.markdown import markdown_lines
from k3tui.widgets.transcript.pieces import TextPiece, markdown_pieces, plain_pieces

PAGE_LENGTH = 20_000  # characters; laid-out text takes about 50 times its own size in memory
_NO_END = sys.maxsize
_FOLDED, _UNFOLDED = "▸ ", "▾ "

# For each kind of plain text: its margin, its style and its background.
_STYLES = {
    "system": (Span("▎ ", "$foreground-muted on $surface"), "$foreground-muted", "on $surface"),
    "prompt": (Span("▎ ", "$primary on $primary 12%"), "", "on $primary 12%"),
    "label": (Span("▎ ", "$primary on $primary 12%"), "$text-secondary", "on $primary 12%"),
    "attached": (Span("▎ ", "$primary on $surface"), "$foreground-muted", "on $surface"),
    "reasoning": (Span("┊ ", "$foreground 30%"), "italic $foreground-muted", ""),
    "answer": (Span(""), "", ""),
    "byline": (Span(""), "$foreground 45%", ""),
    "note": (Span(""), "italic $foreground-muted", ""),
}


FoldKey = tuple[int, int]  # a turn's id, and the number of one of its attachments or _REASONING
_REASONING = -1
_MIN_FOLDED_LINES = 30  # of a block that is not known to be an attachment


class TurnPart(NamedTuple):
    """One of a turn's texts. Its offset counts the characters of all the parts before it."""

    turn: Turn
    kind: str  # system, label, attached, prompt, reasoning or answer
    text: str
    offset: int
    key: FoldKey | None = None  # if it can be folded
    folded: str = ""  # the text that it stands for and does not show
    leads: bool = True  # it is not after another part of the same prompt

    @property
    def end(self) -> int:
        return self.offset + len(self.text)

    @property
    def is_sent(self) -> bool:
        """Whether it is the user's text, and not the model's."""
        return self.kind not in ("reasoning", "answer")


class View(NamedTuple):
    """How a conversation is shown."""

    raw: bool = False  # Markdown is not rendered, and attachments are not folded
    reasoning_folded: bool = False
    replies_only: bool = False
    unfolded: Container[FoldKey] = ()


class SplitPrompt(NamedTuple):
    attachments: list[Attachment]
    typed: str


def split_prompt(turn: Turn) -> SplitPrompt:
    """Splits a turn's prompt. `run --session` does not mark its files, so long blocks count too."""
    if turn.attached:
        return SplitPrompt(split_attachments(turn.files), turn.typed)
    attachments = split_attachments(turn.prompt)
    files = attach("", [attachment.block for attachment in attachments])
    if files.count("\n") < _MIN_FOLDED_LINES:
        return SplitPrompt([], turn.prompt)
    return SplitPrompt(attachments, turn.prompt[len(files) :].removeprefix("\n\n"))


def parts_of(
    path: Sequence[Turn], view: View, prompts: Mapping[Turn, SplitPrompt]
) -> list[TurnPart]:
    """Returns the parts of each turn. One that is hidden is listed with no text."""
    parts: list[TurnPart] = []

    def add(kind: str, text: str, key: FoldKey | None = None, folded: str = "") -> None:
        leads = not parts or parts[-1].kind not in ("label", "attached")
        parts.append(TurnPart(turn, kind, text, _length(parts), key, folded, leads))

    for turn in path:
        if not view.replies_only:
            add("system", "" if parts else turn.setup.system)
            for image in turn.images:
                add("label", "[{}, {}x{}]".format(image.name, *image.size))
            attachments, typed = prompts[turn]
            for number, attachment in enumerate(attachments):
                key = (turn.id, number)
                is_open = view.raw or key in view.unfolded
                add("label", attachment.summary, key, "" if is_open else attachment.text)
                add("attached", attachment.text if is_open else "", key)
            add("prompt", typed)
        key = (turn.id, _REASONING)
        if view.reasoning_folded and key not in view.unfolded:
            add("reasoning", "", key, turn.reasoning)
        else:
            add("reasoning", turn.reasoning, key)
        add("answer", turn.answer)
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
    action: str = ""  # the transcript's action that a click runs
    marker: str = ""  # says whether it is folded

    def lines(self, width: int) -> list[Line]:
        if self.kind == "markdown":
            return markdown_lines(self.piece, width)
        margin, style, background = _STYLES[self.kind]
        if self.kind not in ("label", "attached"):
            width = min(width, PROSE_WIDTH)
        width -= len(margin.text)
        offset = None if self.kind in ("note", "byline") else self.piece.offset
        spans = [Span(self.marker, style), Span(self.piece.text, style, offset)]
        lines = [truncate(spans, width)] if self.marker == _FOLDED else wrap(spans, width)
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
    last = parts[-1].turn
    passages: list[Passage] = []
    if last.setup.chat:
        for part in shown:
            passages += _chat_passages(part, page, raw)
            if part.kind == "answer" and part.turn is not last and part.end < page.end:
                passages += _byline(part.turn)
        if passages[:1] == [note()]:  # a page needs no blank line at its top
            del passages[0]
    else:
        passages += _continuation_passages(shown, page)
    if not page.is_last:
        passages.append(note("▼ Later text: PgDn", "page(1)"))
    elif not busy:
        passages += _byline(last)
        ending = _ending(last)
        if ending:
            passages += [note(), note(ending)]
    if page.start:
        passages.insert(0, note("▲ Earlier text: PgUp", "page(-1)"))
    return passages


def _plain_passages(kind: str, text: str, offset: int) -> Iterator[Passage]:
    for piece in plain_pieces(text):
        yield Passage(kind, TextPiece(piece.text, offset + piece.offset))


def _byline(turn: Turn) -> list[Passage]:
    return [Passage("byline", TextPiece(turn.byline, 0))] if turn.byline else []


def _part_passages(part: TurnPart, page: Page) -> Iterator[Passage]:
    """Yields as much of a part as is on the page, as plain text."""
    if part.kind != "label":
        text = page.cut(part)
        if text:
            yield from _plain_passages(part.kind, text, max(part.offset, page.start))
    elif part.offset >= page.start:
        label = Passage("label", TextPiece(part.text, part.offset))
        if part.key:
            marker = _FOLDED if part.folded else _UNFOLDED
            label = label._replace(action=f"fold_attachment{part.key}", marker=marker)
        yield label


def _continuation_passages(parts: Sequence[TurnPart], page: Page) -> Iterator[Passage]:
    """Yields prompts and replies as one continuous text, which only attachments interrupt."""
    for is_attachment, group in groupby(parts, lambda part: part.kind in ("label", "attached")):
        run = list(group)
        if is_attachment:
            for part in run:
                yield from _part_passages(part, page)
        else:
            text = "".join(map(page.cut, run))
            if text:
                yield from _plain_passages("answer", text, max(run[0].offset, page.start))


def _chat_passages(part: TurnPart, page: Page, raw: bool) -> Iterator[Passage]:
    """Yields a chat part's heading and text, as far as they are on the page."""
    turn = part.turn
    is_reasoning = part.kind == "reasoning" and bool(turn.reasoning)
    if part.offset >= page.start and part.leads and (part.text or is_reasoning):
        yield note()
        if is_reasoning:
            size = plural(len(turn.reasoning.split()), "word")
            yield note(f"{_UNFOLDED if part.text else _FOLDED}Reasoning, {size}", "fold")
        elif part.kind == "system":
            yield note("System")
        elif part.is_sent and turn.branch:
            yield note(f"Branch {turn.branch}", "screen.turns")
    if part.kind == "answer" and not raw:
        for passage in markdown_passages(part.text, part.offset):
            if passage.piece.offset >= page.end:
                break
            if passage.piece.offset >= page.start:
                yield passage
    else:
        yield from _part_passages(part, page)


def _ending(turn: Turn) -> str:
    """Returns the note that says why a reply ended, and which keys go on from there."""
    if turn.finish == "stop":
        return "" if turn.setup.chat else "The model ended its text here."
    if turn.finish == "context":
        return "The context is full. Enter offers to go on without the oldest turns."
    why = {"length": "Reached the token limit.", "interrupted": "Stopped."}.get(turn.finish, "")
    keys = "Enter continues, and F9 answers now." if turn.thinking else "Enter continues."
    return f"{why} {keys}".lstrip()
