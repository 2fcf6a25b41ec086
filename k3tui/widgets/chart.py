"""The staircase: seconds a token against memory, a step for each preset."""

from collections.abc import Sequence
from typing import NamedTuple

from textual.content import Content
from textual.widget import Widget

from k3tui.units import format_size, format_time

PREDICTED, MEASURED = "━", "●"
_AXIS = 9  # columns
_LABEL_ROWS = 5


class Step(NamedTuple):
    name: str
    memory: int
    predicted: float
    measured: float | None
    current: bool
    fits: bool


class Chart(Widget):
    def __init__(self) -> None:
        super().__init__()
        self._steps: list[Step] = []

    def show(self, steps: Sequence[Step]) -> None:
        self._steps = sorted(steps, key=lambda step: step.memory)
        self.refresh()

    def render(self) -> Content:
        steps = self._steps
        if not steps:
            return Content()
        rows = max(self.size.height - _LABEL_ROWS, 2)
        wide = max((self.size.width - _AXIS - 1) // len(steps), 3)
        top = max(max(step.predicted, step.measured or 0) for step in steps)

        def level(seconds: float | None) -> int:
            return -1 if seconds is None else round(seconds / top * (rows - 1))

        def cell(step: Step, row: int) -> Content:
            colour = "$text-primary" if step.fits else "$foreground-muted"
            line = (PREDICTED if step.fits else "╌") if level(step.predicted) == row else " "
            mark = (
                (MEASURED, "bold $text-warning") if level(step.measured) == row else (line, colour)
            )
            half = (wide - 1) // 2
            return Content.assemble((line * half, colour), mark, (line * (wide - 1 - half), colour))

        def labels(title: str, texts: list[str]) -> Content:
            cells = [
                (t[: wide - 1].center(wide), "bold" * s.current)
                for t, s in zip(texts, steps, strict=True)
            ]
            return Content.assemble((title.ljust(_AXIS + 1), "$foreground-muted"), *cells)

        lines = []
        for row in reversed(range(rows)):
            ticked = row in (rows - 1, rows // 2, 0)
            tick = (format_time(top * row / (rows - 1)) if row else "0") if ticked else ""
            axis = f"{tick:>{_AXIS - 1}} {'┤' if ticked else '│'}"
            lines.append(Content.assemble(axis, *(cell(step, row) for step in steps)))
        return Content("\n").join(
            [
                *lines,
                Content(f"{'':{_AXIS}}└{'─' * wide * len(steps)}"),
                labels("Memory", [format_size(step.memory) for step in steps]),
                labels("Preset", [f"{'▶' * step.current}{step.name}" for step in steps]),
                labels("Predicted", [format_time(step.predicted) for step in steps]),
                labels("Measured", [format_time(s.measured) if s.measured else "-" for s in steps]),
            ]
        )
