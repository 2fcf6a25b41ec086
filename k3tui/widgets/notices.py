"""Notices that take lines of their own, where a toast would cover text."""

from dataclasses import dataclass

from textual.content import Content
from textual.notifications import SeverityLevel
from textual.widgets import Static

from k3tui.text import printable

_MAX_SHOWN = 2  # the others wait for their turn
_MIN_SECONDS = 5.0
_CHARACTERS_A_SECOND = 12  # of reading
_TICK_SECONDS = 1.0
_STYLES = {"information": "$text-accent", "warning": "$text-warning", "error": "$text-error"}


@dataclass
class _Notice:
    text: str
    severity: SeverityLevel
    seconds_left: float


class Notices(Static):
    """Shows each notice for long enough to read it, not counting time behind a dialog."""

    DEFAULT_CSS = "Notices { display: none; height: auto; padding: 0 1; }"

    def __init__(self) -> None:
        super().__init__()
        self._notices: list[_Notice] = []

    @property
    def texts(self) -> list[str]:
        """Those that are shown or waiting, oldest first."""
        return [notice.text for notice in self._notices]

    def on_mount(self) -> None:
        self.set_interval(_TICK_SECONDS, self._count_down)

    def add(self, text: str, severity: SeverityLevel = "information") -> None:
        text = printable(text)
        if text not in self.texts:
            seconds = _MIN_SECONDS + len(text) / _CHARACTERS_A_SECOND
            self._notices.append(_Notice(text, severity, seconds))
            self._draw()

    def on_click(self) -> None:
        del self._notices[:_MAX_SHOWN]
        self._draw()

    def _count_down(self) -> None:
        if not self._notices or self.app.screen is not self.screen:
            return
        for notice in self._notices[:_MAX_SHOWN]:
            notice.seconds_left -= _TICK_SECONDS
        if any(notice.seconds_left <= 0 for notice in self._notices):
            self._notices = [notice for notice in self._notices if notice.seconds_left > 0]
            self._draw()

    def _draw(self) -> None:
        shown = self._notices[:_MAX_SHOWN]
        self.display = bool(shown)
        self.update(Content("\n").join(Content.styled(n.text, _STYLES[n.severity]) for n in shown))
