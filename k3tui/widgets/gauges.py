"""Bars, graphs and boxes, drawn in characters."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

from textual.content import Content

MUTED = "$foreground-muted"
FAINT = "$foreground 18%"
_EIGHTHS = " ▁▂▃▄▅▆▇█"
_ROUND_TOPS = (1, 1.5, 2, 3, 4, 6, 8, 10)  # times a power of ten
_SCALE_WIDTH = 8


def bar(fraction: float, width: int, style: str = "$text-warning") -> Content:
    done = round(width * min(fraction, 1))
    return Content.assemble(("━" * done, style), ("─" * (width - done), FAINT))


def stacked_bar(parts: Sequence[tuple[float, str, str]], whole: float, width: int) -> Content:
    """Draws `parts` end to end as shares of `whole`. Each is (amount, character, style)."""
    totals = accumulate((amount for amount, *_ in parts), initial=0.0)
    edges = [min(round(width * total / whole), width) for total in totals]
    runs = zip(pairwise(edges), parts, strict=True)
    drawn = ((char * (end - start), style) for (start, end), (_, char, style) in runs)
    return Content.assemble(*drawn, ("·" * (width - edges[-1]), FAINT))


def column(share: float, rows: int) -> str:
    """Returns a vertical bar's characters, top down. A share of 0 still draws a baseline."""
    eighths = max(round(share * rows * 8), 1)
    return "".join(_EIGHTHS[min(max(eighths - 8 * row, 0), 8)] for row in reversed(range(rows)))


def round_top(value: float) -> float:
    """Returns the top of a scale that holds `value`: a round number, so that it seldom moves."""
    power = 10.0 ** math.floor(math.log10(value))
    return next(top * power for top in _ROUND_TOPS if top * power >= value)


def graph(
    values: Sequence[float],
    width: int,
    rows: int,
    colour: str,
    label: Callable[[float], str],
    top: float = 0,
) -> list[Content]:
    """Draws a history, newest on the right, with a scale from 0 to `top` or to fit its values."""
    width -= _SCALE_WIDTH + 1
    values = values[-width:]
    if not top and any(values):
        top = round_top(max(values))
    columns = [column(value / (top or 1), rows) for value in values]
    ticks = {rows - 1: "0", 0: label(top)} if top else {}
    return [
        Content.assemble(
            (f"{ticks.get(row, ''):>{_SCALE_WIDTH}}{'┤' if row in ticks else '│'}", MUTED),
            (("▁" if row == rows - 1 else " ") * (width - len(values)), FAINT),
            ("".join(c[row] for c in columns), f"{colour} {100 - 50 * row // rows}%"),
        )
        for row in range(rows)
    ]


def spread(left: Content, right: Content, width: int) -> Content:
    """Aligns two texts to the two ends of a line, and truncates the left one if need be."""
    room = max(width - right.cell_length, 1)
    gap = 1 if right else 0
    return left.truncate(room - gap, ellipsis=True, pad=True).pad_right(gap) + right


def fact(label: str, value: str, width: int) -> Content:
    """Returns a line with a muted label on the left and its value on the right."""
    return spread(Content.styled(label, MUTED), Content.styled(value, "bold"), width)


def box(title: str, value: str, rows: Sequence[Content], colour: str, width: int) -> list[Content]:
    """Draws a frame around `rows`, which are `width` wide, with `title` and `value` on top."""
    edge = f"{colour} 45%"
    if value:
        value = f" {value} "
    gap = "─" * (width - len(title) - len(value) - 2)
    top = [("╭─", edge), (f" {title} ", f"bold {colour}"), (gap, edge), (value, "bold")]
    sides = (
        Content.assemble(("│ ", edge), r.truncate(width, pad=True), (" │", edge)) for r in rows
    )
    bottom = Content.styled(f"╰{'─' * (width + 2)}╯", edge)
    return [Content.assemble(*top, ("─╮", edge)), *sides, bottom]
