"""Cuts a text into short pieces that can be laid out alone, so a new token redraws only the last.

A cut depends only on what comes before it and just after, so it stays put as the text grows.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

from k3tui.widgets.transcript.dialect import make_parser

MAX_PIECE_LENGTH = 3000  # characters; laying out more at every token would make typing lag

_BLOCKS = make_parser().disable("inline")
_OPENING_LINES = {"fence": 1, "list_item_open": 1, "math_open": 1, "table_open": 2}
_BEFORE_LAST_WORD = re.compile(r".* (?=[^\W\d_])")  # a sign or a number could start a list


class TextPiece(NamedTuple):
    """A slice of a text, and the offset at which it starts."""

    text: str
    offset: int
    opener: str = ""  # the opening lines of any Markdown blocks that it starts inside


def plain_pieces(text: str) -> Iterator[TextPiece]:
    """Cuts plain text into pieces, at the ends of lines where it can."""
    start = 0
    while len(text) - start > MAX_PIECE_LENGTH:
        piece = _whole_lines(text[start : start + MAX_PIECE_LENGTH])
        yield TextPiece(piece.removesuffix("\n").removesuffix("\r"), start)
        start += len(piece)
    yield TextPiece(text[start:], start)


def markdown_pieces(text: str) -> Iterator[TextPiece]:
    """Yields a piece for each block and the blank lines before it, or several for a long block."""
    start = 0
    opener = ""
    while start < len(text):
        last = len(text) - start <= MAX_PIECE_LENGTH
        pieces, opener = _cut(opener, text[start : start + MAX_PIECE_LENGTH], last)
        yield from (piece._replace(offset=start + piece.offset) for piece in pieces)
        start += pieces[-1].offset + len(pieces[-1].text)


def _whole_lines(window: str) -> str:
    """Returns `window` up to its last newline, or else its last word, or else all of it."""
    if "\n" in window:
        return window[: window.rfind("\n") + 1]
    words = _BEFORE_LAST_WORD.match(window)
    return words[0] if words else window[: window.rfind(" ") + 1 or len(window)]


@lru_cache(512)
def _cut(opener: str, window: str, last: bool) -> tuple[list[TextPiece], str]:
    """Returns the pieces that are sure to end within `window`, and the next piece's opener."""
    window = window.replace("\r\n", " \n").replace("\r", "␍").replace("\0", "␀")  # same lengths
    if not last:
        window = _whole_lines(window)
    lines = (opener + window).split("\n")
    row_offsets = list(accumulate((len(line) + 1 for line in lines), initial=-len(opener)))
    blocks = [(t, t.map[0], t.map[1]) for t in _BLOCKS.parse(opener + window) if t.map]

    def blank_lines_before(row: int) -> int:
        while row and not lines[row - 1].strip():
            row -= 1
        return row

    starts = (
        row_offsets[blank_lines_before(first)] for token, first, _ in blocks if not token.level
    )
    cuts = [0, *(start for start in starts if start > 0)]
    open_rows: list[int] = []
    if last:
        cuts.append(len(window))
    elif len(cuts) == 1:
        # A blank line is the least likely place to be inside a string or a comment.
        gap = window.rfind("\n\n", len(window) // 2)
        cuts.append(gap + 1 or len(window))
        row = (opener + window[: cuts[1]]).count("\n")
        for token, first, end in blocks:
            if first < row <= end:
                open_rows += range(first, first + _OPENING_LINES.get(token.type, 0))
    pieces = [TextPiece(window[a:b], a, "" if a else opener) for a, b in pairwise(cuts)]
    return pieces, "".join(f"{lines[row][:MAX_PIECE_LENGTH]}\n" for row in sorted(set(open_rows)))
