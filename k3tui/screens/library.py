"""The model library: open, download, pack, test and delete models."""

import asyncio
from collections.abc import Iterable

from textual import work
from textual.binding import Binding
from textual.content import Content
from textual.widget import Widget
from textual.widgets import Input, OptionList, Static

from k3tui import machine
from k3tui.catalog.find import DEMO, could_download
from k3tui.catalog.known import remember_folder
from k3tui.catalog.names import short_name
from k3tui.catalog.releases import release_name, repository_of
from k3tui.diagnostics.known_answers import early_check_layers
from k3tui.errors import UsageError
from k3tui.files import free_space
from k3tui.library.deletion import Deletion
from k3tui.library.entries import LibraryEntry, list_entries, remote_entry
from k3tui.library.table import HEADINGS, STAR, ModelRow, ModelTable
from k3tui.library.tasks import DownloadTask, ModelTask, PackTask, SelfTestTask, TaskProcess
from k3tui.screens.controller import Controller
from k3tui.screens.dialogs import (
    ChoiceDialog,
    ConfirmDialog,
    Dialog,
    InputDialog,
    ask,
    plain,
    showing_errors,
)
from k3tui.text import one_line, printable
from k3tui.units import format_size
from k3tui.widgets.fields import LineField
from k3tui.widgets.gauges import MUTED, bar
from k3tui.widgets.notices import Notices

_REFRESH_SECONDS = 0.5
_COLUMNS = "{:>7}  {:<15}  {:>7}  {:<16}"  # those after the name
_BESIDE_NAME = len(_COLUMNS.format(*"    ")) + 6  # with the mark, the gaps and the scrollbar
_ABOUT_SELFTEST = (
    "It checks the model's output on this machine: known answers, the perplexity of a passage, "
    "and the same bits at two budgets.\n\nIt takes half of the memory budget while it runs. You "
    "can go on chatting, more slowly."
)
_FIELD_KEYS = "Enter open or download · Tab table · Esc close"


class _ReportDialog(ConfirmDialog):
    """A ConfirmDialog for a message that is longer than the screen."""

    BINDINGS = [("up", "scroll(-1)"), ("down", "scroll(1)")]
    keys = "↑↓ scroll · Enter choose · Tab move · Esc close"

    def action_scroll(self, lines: int) -> None:
        self.query_one("#message").scroll_relative(y=lines, animate=False)


class _DeleteDialog(ConfirmDialog):
    """Enter alone cancels, since a download may have taken days."""

    AUTO_FOCUS = "Button:last-child"


class LibraryScreen(Dialog[str]):
    """The table of models. Its result is the name or folder of the one to open."""

    CSS_PATH = ["dialogs.tcss", "library.tcss"]
    BINDINGS = [
        Binding("tab", "app.focus_next", priority=True),  # or fast typing would reach the table
        Binding("space", "pause"),
        Binding("p", "pack"),
        Binding("t", "selftest"),
        Binding("d,delete", "delete"),
    ]

    def __init__(self, controller: Controller, heading: str = "Models") -> None:
        super().__init__(classes="large")
        self.heading = heading
        self._controller = controller
        self._tasks = controller.tasks
        self._current = controller.model.name if controller.model else ""
        self._headings = Static(classes="columns")
        self._list = OptionList(classes="tall")
        self._detail = Static(id="detail")
        self._notices = Notices()
        self._field = LineField(
            placeholder="A folder, or a Hugging Face id like owner/name", compact=True
        )
        self._entries: list[LibraryEntry] = []
        self._table = ModelTable([], None)
        self._running_models: set[str] = set()  # those with a task, when the entries were listed

    def body(self) -> Iterable[Widget]:
        return self._headings, self._list, self._detail, self._notices, self._field

    def on_mount(self) -> None:
        for name in [self._current or DEMO, *self._controller.store.models()]:
            remember_folder(name)  # earlier releases recorded them in sessions alone
        self._read()
        recommended = self._table.recommended
        paused = [entry for entry in self._entries if entry.local and not entry.complete]
        if self._tasks.latest:
            self._highlight(list(self._tasks.latest)[-1])
        elif paused:
            self._highlight(paused[0].model)
        elif recommended and self._current in (DEMO, ""):
            self._highlight(recommended.entry.model)
        else:
            self._highlight(self._current)
        self.set_interval(_REFRESH_SECONDS, self._tick)

    def on_unmount(self) -> None:
        self._tasks.stop_predicting()

    # ---- Drawing ----

    def _read(self, *, predict: bool = True) -> None:
        """Lists the models again. With `predict`, their speeds follow in a few seconds."""
        self._running_models = set(self._tasks.running)
        entries = list_entries()
        for process in self._tasks.latest.values():
            begun = process.task.entry
            if not begun.local and all(entry.model != begun.model for entry in entries):
                entries = [e for e in entries if e.local or e.repository != begun.repository]
                entries.append(begun)  # a download that has no file yet
        self._entries = entries
        if predict:
            self._tasks.predict(entries, machine.available_memory() + machine.rss())
        self._draw()

    def _tick(self) -> None:
        if self._running_models != set(self._tasks.running):
            self._read()
        else:
            self._draw()
        chosen = self._chosen()
        while self._tasks.outcomes and self.is_active:
            model, outcome = self._tasks.outcomes.popitem()
            if not chosen or chosen.entry.model != model:  # or else the detail has it
                self._notices.add(outcome)

    def on_resize(self) -> None:
        self.call_after_refresh(self._draw)

    def on_descendant_focus(self) -> None:
        self._draw_detail()

    def on_option_list_option_highlighted(self) -> None:
        self._draw_detail()

    def _draw(self) -> None:
        chosen = self._chosen()
        before = [row.entry.model for row in self._table.rows]
        self._table = table = ModelTable(self._entries, self._tasks.predictions)
        self._headings.update(self._line(" ", *HEADINGS), layout=False)
        lines = [self._row_line(row) for row in table.rows]
        if before == [row.entry.model for row in table.rows]:
            for index, line in enumerate(lines):
                if not line.is_same(self._list.get_option_at_index(index).prompt):  # type: ignore[arg-type]
                    self._list.replace_option_prompt_at_index(index, line)
        else:
            self._list.set_options(lines)
            self._highlight(chosen.entry.model if chosen else DEMO)
        self._draw_detail()

    def _line(self, mark: str, name: str, *cells: str) -> Content:
        width = max(self._list.outer_size.width - _BESIDE_NAME, 10)
        fitted = Content(_last(name, width)).truncate(width, ellipsis=True, pad=True)
        return Content.assemble(f"{mark} ", fitted, "  ", _COLUMNS.format(*cells))

    def _row_line(self, row: ModelRow) -> Content:
        name, size, disk, speed, verified = row.cells
        name = release_name(row.entry.repository) or name  # the detail has its folder
        process = self._tasks.running.get(row.entry.model)
        if process:
            disk = f"{process.task.noun} {process.update.fraction:.0%}"
        recommended = row is self._table.recommended
        mark = "▶" if row.entry.model == self._current else STAR if recommended else " "
        line = self._line(mark, name, size, disk, speed, verified)
        if row.entry.local or recommended or process:
            return line.stylize("bold")
        return line.stylize("dim") if row.entry.shortfall() else line

    def _draw_detail(self) -> None:
        row = self._chosen()
        if not row:
            return
        entry = row.entry
        process = self._tasks.latest.get(entry.model)
        if process and process.running:
            progress = plain(f" {one_line(process.progress, 400)}")
            state = bar(process.update.fraction, 10, "$text-primary") + progress
        elif process and process.update.outcome:
            failed = process.update.failed
            state = plain(process.update.outcome, "$text-error" if failed else "$text-success")
        elif process and isinstance(process.task, PackTask):
            state = plain("Its pack is paused. Space resumes it.")
        elif row.problem and not entry.ours:
            state = plain(row.problem, "$text-error")
        else:
            state = plain(self._table.describe(row))
        place = entry.model if entry.local else f"huggingface.co/{entry.repository}"
        notes = [self._tasks.prediction_error or self._table.assumptions]
        if entry.model != DEMO:
            notes.insert(0, _last(place, self._detail.size.width))
        self._detail.update(state + plain("\n" + "\n".join(notes), MUTED), layout=False)
        keys = _FIELD_KEYS if self._field.has_focus else self._keys_for(row, process)
        self.query_one("#keys", Static).update(plain(keys), layout=False)

    def _keys_for(self, row: ModelRow, process: TaskProcess[ModelTask] | None) -> str:
        """The keys that do something for a row."""
        entry = row.entry
        running = process is not None and process.running
        keys = []
        if entry.complete:
            keys.append("Enter open")
        elif not running:
            keys.append("Enter resume" if entry.local else "Enter download")
        if process and running:
            keys.append("Space stop" if isinstance(process.task, SelfTestTask) else "Space pause")
        elif entry.complete or row.problem:
            keys += ["P pack"] if row.worth_packing else []
            keys.append("T report" if process and process.update.report else "T self-test")
        if entry.ours and entry.model != self._current:
            keys.append("D delete")
        return " · ".join([*keys, "Tab path", "Esc close"])

    def _chosen(self) -> ModelRow | None:
        index = self._list.highlighted
        return None if index is None else self._table.rows[index]

    def _highlight(self, model: str) -> None:
        models = [row.entry.model for row in self._table.rows]
        self._list.highlighted = models.index(model) if model in models else 0

    # ---- Opening and downloading ----

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self._use(self._table.rows[event.option_index].entry)

    def _use(self, entry: LibraryEntry) -> None:
        """Opens a model, or else downloads what it lacks."""
        if entry.complete:
            self.dismiss(entry.model)
        elif entry.model not in self._tasks.running:
            self._highlight(entry.model)
            self.action_pause()

    def on_input_submitted(self, event: Input.Submitted) -> None:
        name = event.value.strip()
        repository = repository_of(name)
        here = [entry for entry in self._entries if entry.local and entry.repository == repository]
        if could_download(name) and here:  # in a folder of the user's choice
            self._use(here[0])
        elif could_download(name):
            self._download(remote_entry(name))
        else:
            self.dismiss(name or None)

    def action_pause(self) -> None:
        """Pauses the highlighted model's task, or else begins or resumes it."""
        row = self._chosen()
        if not row:
            return
        process = self._tasks.latest.get(row.entry.model)
        if process and process.running:
            process.stop()
            self._read(predict=False)
        elif process and process.stopped and isinstance(process.task, DownloadTask | PackTask):
            self._start(process.task)
        elif not row.entry.complete:
            self._download(row.entry)

    def _start(self, task: DownloadTask | PackTask) -> None:
        self._tasks.start(task)
        self._read(predict=all(entry.model != task.entry.model for entry in self._entries))
        self._highlight(task.entry.model)
        self._field.clear()
        self._list.focus()

    @work
    async def _download(self, entry: LibraryEntry) -> None:
        with showing_errors(self.app):
            layers = None
            if not entry.local:
                heading = f"Download {entry.name}"
                parent = str(entry.folder.parent)
                answer = await ask(self.app, InputDialog(heading, _offer(entry), parent))
                if not answer:
                    return
                entry = remote_entry(entry.name, answer)
                layers = early_check_layers(entry.name)
            if layers:
                first = f"The first {layers} layers, to run the self-test before fetching the rest"
                choice = await ask(self.app, ChoiceDialog(heading, [first, "All of it"]))
                if choice is None:
                    return
                layers = None if choice else layers
            if entry.shortfall() and not layers:
                raise UsageError(
                    f"The drive of {entry.folder} is {format_size(entry.shortfall())} short.",
                    "Make room, or name a folder on a larger drive. In a shell, `k3tui download "
                    "NAME DIR DIR...` spreads a model over several.",
                )
            self._start(DownloadTask(entry, layers))

    # ---- The pack, the self-test and deleting ----

    @work
    async def action_pack(self) -> None:
        row = self._chosen()
        if not (row and row.prediction and row.worth_packing):
            return
        message = (
            "A pack is a lossless copy of the trunk that is up to a quarter less to read. It helps "
            "most when the model does not fit in memory, and never changes the output.\n\n"
            f"It takes about {format_size(row.prediction.pack_size)} more on the disk."
        )
        with showing_errors(self.app):
            if await ask(self.app, ConfirmDialog(f"Pack {_title(row)}", message, "Pack")):
                self._start(PackTask(row.entry))

    @work
    async def action_selftest(self) -> None:
        row = self._chosen()
        if not row or not (row.entry.complete or row.problem):
            return
        process = self._tasks.latest.get(row.entry.model)
        heading = f"Self-test of {_title(row)}"
        report = process.update.report if process else ""
        if report:
            copy = await ask(self.app, _ReportDialog(heading, report, "Copy", "Run again"))
            if copy:
                self.app.copy_to_clipboard(printable(report))
                self._notices.add("Copied, if this terminal lets programs set the clipboard.")
            if copy is not False:
                return
        elif not await ask(self.app, ConfirmDialog(heading, _ABOUT_SELFTEST, "Run")):
            return
        with showing_errors(self.app):
            self._tasks.start_selftest(row.entry, self._controller.model)
            self._read(predict=False)

    @work
    async def action_delete(self) -> None:
        row = self._chosen()
        if not (row and row.entry.local):
            return
        model = row.entry.model
        with showing_errors(self.app):
            if model == self._current != DEMO:
                raise UsageError(f"{_title(row)} is open.", "Open another model first.")
            summary = (await asyncio.to_thread(Deletion, model)).summary
            if await ask(self.app, _DeleteDialog(f"Delete {_title(row)}", summary, "Delete")):
                outcome = await asyncio.to_thread(self._delete, model)
                self._notices.add(outcome)
                self._read()

    def _delete(self, model: str) -> str:
        self._tasks.forget(model)
        return Deletion(model).run()  # made anew, since a task may have added files


def _last(text: str, width: int) -> str:
    """One line of at most `width` characters, from the end, which in a path says the most."""
    line = one_line(text, 4096)
    return line if len(line) <= width else f"…{line[1 - width :]}"


def _title(row: ModelRow) -> str:
    return one_line(short_name(row.entry.model), 40)


def _offer(entry: LibraryEntry) -> str:
    """What to know before a download, leading to the field for its folder."""
    size = f" takes {format_size(entry.size)}" if entry.size else " is on the Hugging Face Hub"
    free = format_size(free_space(entry.folder))
    advice = ", so name one on a larger drive" if entry.shortfall() else ""
    return (
        f"{entry.repository}{size}. Its weights have their own licence. You can chat while it "
        f"downloads, and if you quit, it is paused.\n\nIt goes under this folder, which has {free} "
        f"free{advice}:"
    )
