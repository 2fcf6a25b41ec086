"""The lines on the main screen that follow downloads, packs and self-tests."""

from textual.content import Content
from textual.widgets import Static

from k3tui.catalog.names import short_name
from k3tui.library.tasks import Tasks
from k3tui.text import one_line
from k3tui.widgets.gauges import bar

_REFRESH_SECONDS = 0.5
_BAR_WIDTH = 10


class TaskLine(Static):
    """A line for each running task, and none while there is no task. It announces their ends."""

    DEFAULT_CSS = """
    TaskLine {
        display: none;
        height: auto;
        max-height: 3;
        padding: 0 1;
        color: $text-primary;
        text-wrap: nowrap;
        text-overflow: ellipsis;
    }
    """

    def __init__(self, tasks: Tasks) -> None:
        super().__init__()
        self._tasks = tasks

    def on_mount(self) -> None:
        self.set_interval(_REFRESH_SECONDS, self.draw)

    def draw(self) -> None:
        lines = [
            bar(process.update.fraction, _BAR_WIDTH, "$text-primary")
            + Content(f" {one_line(short_name(model), 30)}: {one_line(process.progress)}")
            for model, process in self._tasks.running.items()
        ]
        self.display = bool(lines)
        if lines:
            self.update(Content("\n").join(lines))
        while self._tasks.outcomes and self.screen.is_active:
            self.notify(self._tasks.outcomes.popitem()[1])
