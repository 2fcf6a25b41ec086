"""Wrapped lines of styled text that keep each character's offset in the conversation.

With the offsets, search matches, tints and prefill's progress are drawn without wrapping again.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

from k3tui.text import printable

PROSE_WIDTH = 88  # columns; the eye loses its place in longer lines
_TAB_WIDTH = 4
_RUNS = re.compile(r"\r?\n|\t|[^\r\n\t]+|\r")
_CONSOLE = Console()  # Rich needs one to wrap text; nothing is written to it


class Span(NamedTuple):
    """A run of text in one style, and the offset in the conversation at which it starts."""

    text: str
    style: str = ""
    offset: int | None = None  # None for text that the layout adds, such as a bullet

    def part(self, start: int, end: int) -> "Span":
        offset = None if self.offset is None else self.offset + start
        return Span(self.text[start:end], self.style, offset)


class Line(NamedTuple):
    """One row of the transcript on the screen."""

    spans: tuple[Span, ...] = ()
    margin: tuple[Span, ...] = ()  # drawn before the spans, and left out when copying
    background: str = ""  # a style for all that follows the margin
    continues: bool = False  # it was wrapped, and the next line continues it
    action: str = ""  # the transcript's action that a click runs

    @property
    def text(self) -> str:
        return "".join(span.text for span in self.spans)

    @property
    def indent(self) -> str:
        return "".join(span.text for span in self.margin)

    @property
    def start(self) -> int:
        """The offset of the line's first character, or -1 if none of its spans has one."""
        return min((span.offset for span in self.spans if span.offset is not None), default=-1)

    @property
    def end(self) -> int:
        """The offset after the line's last character, or -1 if none of its spans has one."""
        return max((s.offset + len(s.text) for s in self.spans if s.offset is not None), default=-1)

    def with_margin(self, margin: Span) -> "Line":
        return self._replace(margin=(margin, *self.margin))


def wrap(spans: Iterable[Span], width: int) -> Iterator[Line]:
    """Breaks spans into lines of at most `width` cells, and replaces control characters.

    All of the transcript's text passes through here.
    """
    row: list[Span] = []
    for text, style, offset in spans:
        for run in _RUNS.finditer(text):
            run_offset = None if offset is None else offset + run.start()
            if run[0].endswith("\n"):
                yield from _wrap_row(row, width)
                row = []
            elif run[0] == "\t":
                column = sum(cell_len(span.text) for span in row)
                row.append(Span(" " * (_TAB_WIDTH - column % _TAB_WIDTH), style))
            else:
                row += _escape_controls(Span(run[0], style, run_offset))
    yield from _wrap_row(row, width)


def truncate(spans: Iterable[Span], width: int) -> Line:
    """Returns spans that hold no newline as one line, with an ellipsis if they do not all fit."""
    row = [shown for span in spans for shown in _escape_controls(span)]
    text = "".join(span.text for span in row)
    if cell_len(text) <= width:
        return Line(tuple(row))
    count = len(set_cell_size(text, width - 1).rstrip())
    return Line((*_take(row[::-1], count), Span("…", row[-1].style)))


def _escape_controls(span: Span) -> list[Span]:
    """Replaces control characters, splitting the span if that would shift later offsets."""
    shown = printable(span.text)
    if len(shown) == len(span.text):
        return [span._replace(text=shown)]
    singles = (span.part(n, n + 1) for n in range(len(span.text)))
    return [single._replace(text=printable(single.text)) for single in singles]


def _wrap_row(row: Sequence[Span], width: int) -> Iterator[Line]:
    """Wraps spans that hold no newline, at word boundaries where it can."""
    text = "".join(span.text for span in row)
    if cell_len(text) <= width:
        yield Line(tuple(row))
        return
    starts = []
    end = 0
    for line in Text(text).wrap(_CONSOLE, max(width, 2), overflow="fold"):
        starts.append(max(text.find(line.plain, end), end))
        end = starts[-1] + len(line.plain)
    left = list(reversed(row))
    for start, end in zip(starts, [*starts[1:], len(text)], strict=True):
        yield Line(tuple(_take(left, end - start)), continues=end < len(text))


def _take(stack: list[Span], count: int) -> Iterator[Span]:
    """Pops `count` characters off a stack of spans, and splits the last span if need be."""
    while count > 0 and stack:
        span = stack.pop()
        if len(span.text) > count:
            stack.append(span.part(count, len(span.text)))
        yield span.part(0, count)
        count -= len(span.text)
