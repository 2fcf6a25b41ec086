"""The dial's chart of seconds per token against the memory budget."""

from collections.abc import Sequence
from typing import NamedTuple

from textual.content import Content
from textual.widget import Widget

from k3tui.units import format_size, format_time
from k3tui.widgets.gauges import MUTED, column, round_top

MEASURED = "●"
_POINTER = "▲"
_AXIS_WIDTH = 8
_LABEL_WIDTH = 9
_BEYOND = "beyond this machine"
_GREY = "$foreground 30%"


class ChartPoint(NamedTuple):
    """A memory budget, its speed, and whether this machine can hold it."""

    memory: int  # bytes
    predicted: float  # seconds per token
    measured: float | None
    fits: bool


class Chart(Widget):
    """A bar for each budget's predicted time, with a dot where the time has been measured."""

    ALLOW_SELECT = False
    DEFAULT_CSS = "Chart { text-wrap: nowrap; text-overflow: clip; }"

    def __init__(self) -> None:
        super().__init__()
        self._points: Sequence[ChartPoint] = ()
        self._chosen = 0

    def show(self, points: Sequence[ChartPoint], chosen: int) -> None:
        self._points = points
        self._chosen = chosen
        self.refresh()

    def render(self) -> Content:
        points = self._points
        width = self.size.width - _AXIS_WIDTH
        rows = self.size.height - 2
        if not points or rows < 2 or width < _LABEL_WIDTH:
            return Content()
        top = round_top(max(max(point.predicted, point.measured or 0) for point in points))
        indices = [x * len(points) // width for x in range(width)]  # the point in each column
        chosen = min(indices, key=lambda n: abs(n - self._chosen))
        is_first = [x == 0 or indices[x - 1] != n for x, n in enumerate(indices)]
        columns = [
            self._column(points[n], top, rows, n == chosen, first)
            for n, first in zip(indices, is_first, strict=True)
        ]
        _label_beyond(columns, sum(points[n].fits for n in indices))
        lines = []
        for row in range(rows):
            tick = format_time(top * (rows - row) / rows) if row in (0, rows // 2) else ""
            axis = (f"{tick:>{_AXIS_WIDTH - 2}} {'┤' if tick else '│'}", MUTED)
            lines.append(Content.assemble(axis, *(cells[row] for cells in columns)))
        base = [("─" if points[n].fits else "╌", MUTED) for n in indices]
        base[indices.index(chosen)] = (_POINTER, "$text-warning")
        starts = range(0, width - _LABEL_WIDTH + 2, _LABEL_WIDTH)
        sizes = "".join(format_size(points[indices[x]].memory).ljust(_LABEL_WIDTH) for x in starts)
        below = Content.styled(" " * _AXIS_WIDTH + sizes, MUTED)
        return Content("\n").join(
            [*lines, Content.assemble((f"{'└':>{_AXIS_WIDTH}}", MUTED), *base), below]
        )

    def _column(
        self, point: ChartPoint, top: float, rows: int, chosen: bool, first: bool
    ) -> list[tuple[str, str]]:
        """Returns a column's characters and styles, top down. A bar's `first` one has the dot."""
        colour = "$text-warning" if chosen else "$text-primary 70%" if point.fits else _GREY
        cells = [(block, colour) for block in column(point.predicted / top, rows)]
        if point.measured and first:
            row = min(int(rows * (1 - point.measured / top)), rows - 1)
            inside = cells[row][0] in "▅▆▇█"
            cells[row] = (MEASURED, f"$background on {colour}" if inside else "$foreground")
        return cells


def _label_beyond(columns: list[list[tuple[str, str]]], fitting: int) -> None:
    """Writes a label over the columns after the first `fitting`, if their top row has room."""
    under = columns[-len(_BEYOND) :]
    if len(columns) - fitting >= len(_BEYOND) and all(cells[0][0] == " " for cells in under):
        for cells, letter in zip(under, _BEYOND, strict=True):
            cells[0] = (letter, MUTED)
