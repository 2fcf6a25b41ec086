"""The transcript's scrolling view. It styles only visible lines, so a long text costs no more."""

from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise

from rich.segment import Segment
from rich.style import Style as RichStyle
from textual import events
from textual.geometry import Size
from textual.scroll_view import ScrollView
from textual.selection import Selection
from textual.strip import Strip
from textual.style import Style

from k3tui.widgets.transcript.lines import Line, Span
from k3tui.widgets.transcript.marks import Mark
from k3tui.widgets.transcript.passages import Passage

_SELECTED = "on $primary 45%"
_LIT = "on $warning 12%"


class Pane(ScrollView, can_focus=False):
    """Lays out and scrolls passages. `marks` gives the styles to draw between two offsets."""

    ALLOW_SELECT = True
    DEFAULT_CSS = """
    Pane {
        height: 1fr;
        overflow: hidden scroll;
        scrollbar-size-vertical: 1;
        background: $background;
    }
    """

    def __init__(self, marks: Callable[[int, int], Iterable[Mark]]) -> None:
        super().__init__()
        self._marks = marks
        self._passages: list[Passage] = []
        self._laid_out: dict[Passage, list[Line]] = {}
        self._width = 0
        self._styles: dict[tuple[str, ...], RichStyle] = {}
        self.lines: list[Line] = []
        self.lit = range(0)  # the lines that have any of these offsets are highlighted
        self.following = True  # it scrolls with new text, until the user scrolls away

    def show(self, passages: list[Passage]) -> None:
        """Shows `passages`, and lays out only those that are new at this width."""
        width = self.size.width - 2  # the scrollbar, and a gap
        if (passages, width) == (self._passages, self._width):
            return
        self._passages = passages
        if width < 4:
            return
        cached = self._laid_out if width == self._width else {}
        self._laid_out = {p: cached[p] if p in cached else p.lines(width) for p in passages}
        self._width = width
        self.lines = [line for passage in passages for line in self._laid_out[passage]]
        following = self.following
        self.virtual_size = Size(width, len(self.lines))
        self.following = following
        self.refresh()

    def _row_of(self, offset: int) -> int:
        return next((y for y, line in enumerate(self.lines) if line.end > offset), len(self.lines))

    def refresh_between(self, start: int, end: int) -> None:
        first = self._row_of(start)
        self.refresh_lines(first, self._row_of(end) - first + 1)

    def go_to(self, offset: int | None) -> None:
        """Scrolls `offset` to the middle of the pane, or scrolls to the end if it is None."""
        row = len(self.lines) if offset is None else self._row_of(offset)
        following = self.following
        self.scroll_to(y=row - self.size.height // 2, animate=False, immediate=True)
        self.following = following

    def watch_scroll_y(self, old_value: float, new_value: float) -> None:
        super().watch_scroll_y(old_value, new_value)
        self.following = new_value >= self.max_scroll_y

    def on_resize(self) -> None:
        self.show(self._passages)
        if self.following:
            self.go_to(None)

    def notify_style_update(self) -> None:
        super().notify_style_update()
        self._styles = {}

    async def on_click(self, event: events.Click) -> None:
        row = event.y + self.scroll_offset.y
        if row < len(self.lines) and self.lines[row].action:
            await self.app.run_action(self.lines[row].action, self.parent)

    # ---- Drawing ----

    def render_line(self, y: int) -> Strip:
        y += self.scroll_offset.y
        line = self.lines[y] if y < len(self.lines) else Line()
        if self.lit and self.lit.start < line.end and line.start < self.lit.stop:
            line = line._replace(background=_LIT)
        segments = [Segment(span.text, self._style(span.style)) for span in line.margin]
        start, end = self._selected(y) or (0, 0)
        for span in line.spans:
            segments += self._segments(span, line.background, Mark(start, end, _SELECTED))
            start, end = start - len(span.text), end - len(span.text)
        strip = Strip(segments).adjust_cell_length(self._width, self._style(line.background))
        return strip.apply_offsets(0, y).adjust_cell_length(self.size.width, self._style())

    def _segments(self, span: Span, background: str, selected: Mark) -> Iterator[Segment]:
        """Splits a span where marks and the selection begin or end, and styles each segment."""
        text, style, offset = span
        over = []  # marks, counted from the start of the span
        if offset is not None:
            for mark in self._marks(offset, offset + len(text)):
                over.append(Mark(mark.start - offset, mark.end - offset, mark.style))
        over.append(selected)
        edges = {edge for mark in over for edge in (mark.start, mark.end) if 0 < edge < len(text)}
        for start, end in pairwise([0, *sorted(edges), len(text)]):
            styles = (mark.style for mark in over if mark.start <= start < mark.end)
            yield Segment(text[start:end], self._style(background, style, *styles))

    def _style(self, *layers: str) -> RichStyle:
        if layers not in self._styles:
            parsed = map(Style.parse, filter(None, layers))
            self._styles[layers] = sum(parsed, self.visual_style).rich_style
        return self._styles[layers]

    # ---- Selecting ----

    def _selected(self, y: int) -> tuple[int, int] | None:
        """Returns the selected range of row `y`'s text, not counting its margin."""
        span = self.text_selection and self.text_selection.get_span(y)
        if not span or y >= len(self.lines):
            return None
        line = self.lines[y]
        start, end = span
        indent = len(line.indent)
        return max(start - indent, 0), len(line.text) if end < 0 else max(end - indent, 0)

    def get_selection(self, selection: Selection) -> tuple[str, str]:
        """Returns the selected text, without margins and with wrapped lines joined again."""
        copied = []
        for y, line in enumerate(self.lines):
            span = self._selected(y)
            if span:
                copied.append(line.text[slice(*span)])
                if not line.continues:
                    copied.append("\n")
        return "".join(copied).removesuffix("\n"), "\n"

    def selection_updated(self, selection: Selection | None) -> None:
        self.refresh()
