"""The live panel of layers, memory, speed and disk. A dash stands for a value not yet measured."""

import math
import textwrap
from collections.abc import Callable
from itertools import zip_longest

from textual.content import Content
from textual.geometry import Region, Size
from textual.strip import Strip
from textual.visual import Visual
from textual.widget import Widget

from k3tui.text import one_line
from k3tui.units import format_size, format_time
from k3tui.widgets.gauges import MUTED, bar, box, fact, graph, spread, stacked_bar
from k3tui.widgets.readings import IDLE_SPEED, DriveReading, Readings

# From this size of terminal up, the panel is a column beside the text.
WIDTHS = [(0, "-narrow"), (114, "-wide")]
HEIGHTS = [(0, "-short"), (30, "-tall")]

_PINNED, _PARTLY, _STREAMED, _CURRENT = "■", "◧", "□", "▶"
_IN_MEMORY, _ON_DISK, _COMPUTING = "$text-success", "$text-primary", "$text-warning"
_MEMORY = [
    ("Pinned", "█", _IN_MEMORY),
    ("Experts", "▓", "$text-secondary"),
    ("States", "▒", "$text-accent"),
    ("Other", "░", "$foreground 45%"),
]
_MAX_GRAPH_ROWS = 8
_MIN_BAR_WIDTH = 5
_NEARLY_FULL = 0.9  # of the context
_BUSY = "bold $text-error"
_GAUGE_WIDTH = 29  # columns for memory and context, in the three-line layout

LEGEND = [
    (f"{_PINNED} {_PARTLY} {_STREAMED}", "A layer in memory, partly so, or read for every token"),
    (_CURRENT, "The layer being computed. The last cell is the head"),
    ("RSS", "The memory that this process has resident"),
    ("States", "What the model remembers of the conversations"),
    ("Disk wait", "The share of time in which compute waited for a read"),
    ("Tokens a sweep", "Above 1 with accepted drafts, or several replies"),
]


def size_classes(size: Size) -> dict[str, bool]:
    """Returns whether a screen of this size has each CSS class of `WIDTHS` and `HEIGHTS`."""
    classes: dict[str, bool] = {}
    for points, length in ((WIDTHS, size.width), (HEIGHTS, size.height)):
        reached = max(start for start, _ in points if start <= length)
        classes |= {name: start == reached for start, name in points}
    return classes


def _layer_cells(r: Readings, max_cells: int) -> list[Content]:
    """Returns a cell for each layer and the head, grouped if they exceed `max_cells`.

    The cells that the running sweep has yet to reach are fainter.
    """
    step = math.ceil(len(r.filled) / max_cells)
    cells = []
    for first in range(0, len(r.filled), step):
        filled = r.filled[first : first + step]
        planned = r.planned[first : first + step]
        if min(filled) == 1:
            shape = _PINNED
        elif max(filled) > 0:
            shape = _PARTLY
        else:
            shape = _STREAMED
        colour = _IN_MEMORY if max(planned) else _ON_DISK
        if r.layer is not None and first <= r.layer < first + step:
            shape = _CURRENT
            colour = f"bold {_COMPUTING}"
        elif r.layer is not None and r.layer < first:
            colour += " 50%"
        cells.append(Content.styled(shape, colour))
    return cells


def _rows_of(cells: list[Content], per_row: int, gap: str) -> list[Content]:
    return [Content(gap).join(cells[at : at + per_row]) for at in range(0, len(cells), per_row)]


def _layer_counts(r: Readings) -> tuple[Content, Content]:
    """Returns the number of pinned layers and of streamed ones, each with its symbol."""
    filled, planned = r.filled[:-1].count(1), r.planned[:-1].count(1)
    pinned = f"{filled} of {planned}" if filled < planned else str(planned)
    streamed = len(r.planned) - 1 - planned
    return (
        Content.assemble((_PINNED, _IN_MEMORY), f" {pinned}", (" pinned", MUTED)),
        Content.assemble((_STREAMED, _ON_DISK), f" {streamed}", (" streamed", MUTED)),
    )


def _rss(r: Readings) -> str:
    return f"{format_size(r.rss)} of {format_size(r.ceiling)}"


def _context(r: Readings, context: int, width: int) -> Content:
    """Returns the context's length against the model's limit, with a bar if there is room."""
    figures = f" {context:,} of {r.max_context:,}"
    share = context / r.max_context
    room = width - len("Context ") - len(figures)
    colour = "$text-error" if share >= _NEARLY_FULL else _COMPUTING
    gauge = bar(share, room, colour) if room >= _MIN_BAR_WIDTH else ""
    return spread(
        Content.styled("Context", MUTED), Content.assemble(gauge, (figures, "bold")), width
    )


def _or_dash(value: float | None, form: Callable[[float], str]) -> str:
    return "-" if value is None else form(value)


def _percent(share: float) -> str:
    return f"{share:.0%}"


def _read_speed(size: float) -> str:
    return f"{format_size(size)}/s" if size else "idle"


def _drive(drive: DriveReading, width: int) -> Content:
    name = Content.styled(one_line(drive.name), MUTED)
    if drive.lost:
        return spread(name, Content.styled("lost", "bold $text-error"), width)
    speed = f"{_read_speed(drive.speed):>10}"
    return spread(name, Content.assemble(bar(drive.busy, 8, _ON_DISK), speed), width)


def _short_limit(r: Readings) -> Content:
    """Returns the budget's name and the limit, or in place of the name that the machine is busy."""
    first = ("Busy CPU", _BUSY) if r.busy_share else (r.preset, "bold")
    words = f" · {r.limit.partition(':')[0]}" if r.limit else ""
    return Content.assemble(first, (words, MUTED))


def _short_speeds(r: Readings) -> Content:
    """Returns those of the time per token and the disk's figures that are known and apply."""
    parts = []
    if r.seconds_per_token:
        parts.append(Content.styled(f"{format_time(r.seconds_per_token)} a token", "bold"))
    lost = sum(drive.lost for drive in r.drives)
    if lost:
        parts.append(Content.styled(f"{lost} lost", "bold $text-error"))
    if r.uses_disk:
        wait = "" if r.disk_wait is None else f", wait {_percent(r.disk_wait)}"
        parts.append(Content.styled(f"disk {_or_dash(r.read_speed, _read_speed)}{wait}", _ON_DISK))
    return Content.styled(" · ", MUTED).join(parts)


class Panel(Widget):
    """Shows Readings in a column beside the text, or in three lines above it if space is short."""

    ALLOW_SELECT = False
    DEFAULT_CSS = "Panel { text-wrap: nowrap; text-overflow: ellipsis; }"

    def __init__(self) -> None:
        super().__init__()
        self._shown: tuple[Readings | None, int] = (None, 0)
        self.lines: list[Content] = []

    def show(self, readings: Readings | None, context: int) -> None:
        if (readings, context) != self._shown:
            self._shown = (readings, context)
            self._draw()

    def on_resize(self) -> None:
        self._draw()

    def _draw(self) -> None:
        """Repaints only the lines that changed, since repainting all would delay typing."""
        if not self.display:  # it gets a Resize when it is shown again
            return
        before = self.lines
        self.lines = self._lay_out()
        for y, (old, new) in enumerate(zip_longest(before, self.lines, fillvalue=Content())):
            if not old.is_same(new):
                self.refresh(Region(0, y, self.size.width, 1))

    def render_line(self, y: int) -> Strip:
        line = self.lines[y] if y < len(self.lines) else Content(" ")
        return Visual.to_strips(self, line, self.size.width, 1, self.visual_style, pad=True)[0]

    def _lay_out(self) -> list[Content]:
        readings, context = self._shown
        width, height = self.size
        if not readings:
            return [Content.styled("No model is open.", MUTED)]
        if height <= 3:
            return self._three_lines(readings, context, max(width, 40))
        return self._column(readings, context, width - 4, height)

    def _memory_bar(self, r: Readings, width: int) -> Content:
        amounts = zip(r.memory, _MEMORY, strict=True)
        parts = [(size or 0, self._bar_char(char), colour) for size, (_, char, colour) in amounts]
        return stacked_bar(parts, r.ceiling, width)

    def _bar_char(self, shade: str) -> str:
        """Returns a solid block, or `shade` if the terminal shows no colours."""
        return shade if self.app.no_color else "▇"

    # ---- In three lines ----

    def _three_lines(self, r: Readings, context: int, width: int) -> list[Content]:
        room = width - _GAUGE_WIDTH - 2
        cells = _layer_cells(r, 2 * room)
        if len(cells) <= room:
            gap = " " if 2 * len(cells) <= room else ""
            (row,) = _rows_of(cells, room, gap)
            left = [row, Content("  ").join(_layer_counts(r))]
        else:
            left = _rows_of(cells, math.ceil(len(cells) / 2), "")
        label, used = Content.styled("RSS ", MUTED), Content.styled(f" {_rss(r)}", "bold")
        memory = label + self._memory_bar(r, _GAUGE_WIDTH - len(label) - len(used)) + used
        return [
            spread(left[0], memory, width),
            spread(left[1], _context(r, context, _GAUGE_WIDTH), width),
            spread(_short_limit(r), _short_speeds(r), width),
        ]

    # ---- As a column ----

    def _column(self, r: Readings, context: int, width: int, height: int) -> list[Content]:
        """Lays out the four boxes. Their graphs share the rows that are left over."""
        graphs = 3 if r.uses_disk else 1
        layers = self._layers_box(r, width, " ")
        memory = self._memory_box(r, context, width)
        height -= len(memory + self._speed_box(r, width, 0) + self._disk_box(r, width, 0))
        if height < len(layers) + graphs:
            layers = self._layers_box(r, width, "")
        rows, odd = divmod(min(max(height - len(layers), 0), graphs * _MAX_GRAPH_ROWS), graphs)
        speed = self._speed_box(r, width, rows + odd)
        disk = self._disk_box(r, width, rows)
        return [*layers, *memory, *speed, *disk]

    def _layers_box(self, r: Readings, width: int, gap: str) -> list[Content]:
        count = len(r.filled) - 1
        per_row = (width + len(gap)) // (1 + len(gap))
        where = str(count) if r.layer is None else f"{r.layer + 1} of {count}"
        rows = [
            *_rows_of(_layer_cells(r, 8 * per_row), per_row, gap),
            spread(*_layer_counts(r), width),
        ]
        return box("Layers", "the head" if r.layer == count else where, rows, _IN_MEMORY, width)

    def _memory_box(self, r: Readings, context: int, width: int) -> list[Content]:
        half = (width - 2) // 2
        parts = [part for part in zip(r.memory, _MEMORY, strict=True) if part[0] is not None]
        keys = [
            Content.styled(f"{self._bar_char(char)} ", colour)
            + fact(name, format_size(size) if size else "0", half - 2 + n % 2)
            for n, (size, (name, char, colour)) in enumerate(parts)
        ]
        rows = [
            fact("RSS", _rss(r), width),
            self._memory_bar(r, width),
            *_rows_of(keys, 2, " "),
            _context(r, context, width),
        ]
        return box("Memory", r.preset, rows, "$text-accent", width)

    def _speed_box(self, r: Readings, width: int, rows: int) -> list[Content]:
        words = [*textwrap.wrap(r.limit, width, max_lines=2, placeholder="…"), "", ""][:2]
        lines = [*graph(r.token_times, width, rows, _COMPUTING, format_time), *map(Content, words)]
        if r.busy_share:
            others = Content.styled(f"others use {_percent(r.busy_share)}", MUTED)
            lines.append(spread(Content.styled("The CPU is busy", _BUSY), others, width))
        if r.tokens_per_sweep and r.tokens_per_sweep > 1:
            lines.append(fact("Tokens a sweep", f"{r.tokens_per_sweep:.2f}", width))
        time = _or_dash(r.seconds_per_token, format_time)
        return box("A token", time, lines, _COMPUTING, width)

    def _disk_box(self, r: Readings, width: int, rows: int) -> list[Content]:
        drives = [_drive(drive, width) for drive in r.drives]
        if r.uses_disk:
            lines = [
                *graph(r.read_speeds, width, rows, _ON_DISK, _read_speed),
                *drives,
                fact("Disk wait", _or_dash(r.disk_wait, _percent), width),
                *graph(r.disk_waits, width, rows, "$text-error", _percent, top=1),
            ]
            if r.memory.experts is not None:
                lines.append(fact("Experts in memory", _or_dash(r.expert_hits, _percent), width))
        else:
            lines = [Content.styled("Nothing is streamed.", MUTED), *drives]
        speed = _or_dash(r.read_speed, _read_speed)
        if not r.uses_disk and (r.read_speed or 0) < IDLE_SPEED:
            speed = ""
        return box("Disk", speed, lines, _ON_DISK, width)
