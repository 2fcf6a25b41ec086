"""The dial: a dialog that changes the memory budget, even in the middle of a token."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from functools import partial

from textual import work
from textual.binding import Binding
from textual.containers import Horizontal
from textual.content import Content
from textual.timer import Timer
from textual.widget import Widget
from textual.widgets import Static

from k3tui.config import budget_of
from k3tui.errors import K3Error
from k3tui.model import Budget, PresetEstimate
from k3tui.screens.budgets import BudgetChoices, PresetRow, held
from k3tui.screens.controller import Controller
from k3tui.screens.dialogs import Dialog, plain, showing_errors
from k3tui.units import format_size, format_time
from k3tui.widgets.chart import MEASURED, Chart, ChartPoint
from k3tui.widgets.fields import LineField
from k3tui.widgets.gauges import MUTED
from k3tui.widgets.readings import Readings

_DEBOUNCE_SECONDS = 0.3  # before a budget applies, so that passing over a small one unpins nothing
_PREDICT_SECONDS = 3  # between predictions, whose rates every sweep corrects
_FULL_SHARE = 0.95  # of the weights that a budget holds, from which its prediction applies
_BUSY_HEADING = "The dial: other programs are busy, which lengthens these times"


class DialScreen(Dialog[None]):
    """Charts speed against memory. Arrows change the budget at once, and a typed size on Enter."""

    CSS_PATH = ["dialogs.tcss", "dial.tcss"]
    BINDINGS = [
        Binding("left", "turn(-1)", priority=True),
        Binding("right", "turn(1)", priority=True),
        Binding("up", "preset(-1)", priority=True),
        Binding("down", "preset(1)", priority=True),
    ]
    heading = "The dial: more memory is faster, and the text stays the same"
    keys = "←→ turn · ↑↓ presets · or type a size · Enter keep · Esc go back"

    def __init__(self, controller: Controller) -> None:
        super().__init__()
        self._controller = controller
        self._model = controller.open_model
        self._before = self._model.engine.budget
        self._field = LineField(self._before.name, compact=True)
        self._debounce: Timer | None = None
        self._choices = BudgetChoices(self._model, controller.context)
        self._selected = self._choices.estimate(self._before)

    def body(self) -> Iterable[Widget]:
        yield Horizontal(Static("Memory", id="label"), self._field, Static(id="time"), id="dial")
        yield Horizontal(Static(id="presets"), Chart(), id="speeds")
        yield Static(id="detail")

    def on_mount(self) -> None:
        self._make_room(True)
        self._draw()
        self.set_interval(_PREDICT_SECONDS, self._predict_again)

    @work(exclusive=True)
    async def _predict_again(self) -> None:
        """Replaces all the estimates at once. They are made in a thread, since K3's are slow."""
        context = self._controller.context
        self._choices = await asyncio.to_thread(BudgetChoices, self._model, context)
        self._read_field()

    # ---- Choosing ----

    def action_turn(self, step: int) -> None:
        self._move_to(self._choices.next_stop(self._selected, step))

    def action_preset(self, step: int) -> None:
        self._move_to(self._choices.next_preset(self._selected, step))

    def _move_to(self, estimate: PresetEstimate | None) -> None:
        if not estimate:  # the end of the range
            return
        self._selected = estimate
        self._field.value = estimate.preset
        self._field.select_all()  # so that typing replaces it
        if self._debounce:
            self._debounce.stop()
        if not estimate.refusal:
            self._debounce = self.set_timer(
                _DEBOUNCE_SECONDS, partial(self._try_out, budget_of(estimate.preset))
            )

    def _try_out(self, budget: Budget | str) -> None:
        self._apply(budget)
        self._read_field()  # to show how much of it is filled

    def _apply(self, budget: Budget | str) -> None:
        with showing_errors(self.app):
            self._model.set_budget(budget)

    def on_input_changed(self) -> None:
        self._read_field()

    def _read_field(self) -> bool:
        """Selects the budget that is typed in the field, and returns whether it can be used."""
        text = self._field.value.strip()
        try:
            budget = self._before if text == self._before.name else budget_of(text)
            self._selected = self._choices.estimate(budget)
        except K3Error:
            self._draw("Type a size, such as 12 GB, or a preset's name.")
            return False
        self._draw()
        return not self._selected.refusal

    def on_input_submitted(self) -> None:
        text = self._field.value.strip()
        if not self._read_field():
            self.app.bell()
        elif text == self._before.name:
            self.action_close()
        else:
            self._leave()
            with showing_errors(self.app):
                self._controller.set_preset(text)

    def action_close(self) -> None:
        self._leave()
        if self._model.engine.budget != self._before:
            self._apply(self._before)

    def _leave(self) -> None:
        if self._debounce:
            self._debounce.stop()
        self._make_room(False)
        self.dismiss(None)

    def _make_room(self, wanted: bool) -> None:
        """Moves the end of the transcript above the dial, or back, in the frame that shows that."""
        main = self.app.screen_stack[0]
        main.set_class(wanted, "-dialling")
        main.refresh(layout=True)  # the prompt box's own request could come a frame late

    # ---- Drawing ----

    def _measured(self, estimate: PresetEstimate) -> float | None:
        monitor = self._controller.monitor
        return monitor.measured(estimate.preset) if monitor else None

    def _draw(self, error: str = "") -> None:
        monitor = self._controller.monitor
        readings = None
        with suppress(K3Error):  # the model is being closed
            readings = monitor.read() if monitor else None
        busy = readings and readings.busy_share
        self.query_one("#frame").border_title = _BUSY_HEADING if busy else self.heading
        self._draw_chart()
        self.query_one("#presets", Static).update(self._table())
        has_time = not (error or self._selected.too_small)
        self.query_one("#time", Static).update(self._time() if has_time else "", layout=False)
        if has_time:
            detail = self._detail(readings)
        else:
            detail = plain(error or self._selected.refusal, "$text-warning")
        self.query_one("#detail", Static).update(detail, layout=False)

    def _draw_chart(self) -> None:
        choices = self._choices
        measured = {}  # by the index of a stop
        for estimate in (*choices.stops, *choices.presets, self._selected):
            seconds = self._measured(estimate)
            if seconds:
                measured[choices.nearest_stop(estimate)] = seconds
        points = [
            ChartPoint(stop.ceiling, stop.prediction.seconds, measured.get(n), not stop.refusal)
            for n, stop in enumerate(choices.stops)
        ]
        self.query_one(Chart).show(points, choices.nearest_stop(self._selected))

    def _time(self) -> Content:
        predicted = (format_time(self._selected.prediction.seconds), "bold $text-warning")
        measured = self._measured(self._selected)
        time = Content.assemble(predicted, (" a token, predicted", MUTED))
        if measured:
            label = (f"  {MEASURED} measured ", MUTED)
            time += Content.assemble(label, (format_time(measured), "bold"))
        return time

    def _table(self) -> Content:
        rows = self._choices.rows
        name_width = max(len(row.label) for row in rows)
        size_width = max(len(self._cap(row)) for row in rows)
        lines = []
        for row in rows:
            estimate = row.estimate
            time = "no room" if estimate.too_small else format_time(estimate.prediction.seconds)
            line = f"{row.label:{name_width}} {self._cap(row):>{size_width}} {time:>7}"
            if self._selected.preset in row.names:
                lines.append(Content.styled(f"▶ {line}", "bold $text-warning"))
            else:
                lines.append(Content.styled(f"  {line}", MUTED if estimate.refusal else ""))
        return Content("\n").join(lines)

    def _cap(self, row: PresetRow) -> str:
        """Returns what a preset caps: the whole process, or only the weights of a small model."""
        if self._model.small:
            weights = held(row.estimate)
            return f"holds {format_size(weights) if weights else 'none':>7}"
        return format_size(row.estimate.ceiling)

    def _detail(self, readings: Readings | None) -> Content:
        """Returns what the selected budget holds, and why it is refused or what would be faster."""
        selected = self._selected
        plan, prediction = selected.plan, selected.prediction
        layers = f"{plan.pinned_layers} of {plan.pinned_layers + plan.streamed_layers} layers"
        experts = f" and {format_size(plan.cache_bytes)} of experts" if plan.cache_bytes else ""
        read = prediction.trunk_bytes + prediction.expert_bytes
        reads = format_size(read) if read else "nothing"
        if selected.refusal:
            summary = f"Would hold {layers}{experts}, and read {reads} a token.\n"
            return Content(summary) + plain(selected.refusal, "$text-warning")
        lines = self._choices.advise(selected, bool(readings and readings.disk_bound))
        if readings and readings.preset == selected.preset:
            filled = readings.memory.pinned + (readings.memory.experts or 0)
            if filled < _FULL_SHARE * held(selected):
                share = f"{filled / held(selected):.0%}"
                lines.insert(0, f"That is {share} filled, and tokens are slower until it is full.")
        summary = f"Holds {layers}{experts}, and reads {reads} a token.\n"
        return Content(summary) + plain("\n".join(lines), MUTED)
