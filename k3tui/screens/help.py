"""The help dialog, which lists the keys and explains the panel."""

from collections.abc import Iterable

from textual.containers import VerticalScroll
from textual.content import Content
from textual.widget import Widget
from textual.widgets import Static

from k3tui.screens.commands import AppCommand
from k3tui.screens.dialogs import Dialog, plain
from k3tui.widgets.panel import LEGEND

_TYPING = [
    ("Enter", "Send, or queue. With nothing typed, continue the reply"),
    ("Ctrl+J", "A new line"),
    ("@path, Tab", "Attach a file, PDF, folder, glob or image, and complete it"),
    ("/name, Tab", "In a chat, run a command by its name, and complete it"),
    ("Up, Down", "Earlier prompts"),
    ("PgUp, PgDn", "Scroll"),
]
_APP = [
    ("Ctrl+P", "Search the commands"),
]


class HelpScreen(Dialog[None]):
    heading = "Help"
    keys = "↑↓ scroll · Esc close"

    def __init__(self, commands: Iterable[AppCommand]) -> None:
        super().__init__()
        self._commands = list(commands)

    def body(self) -> Iterable[Widget]:
        commands = [(each.label, f"{each.usage:16} {each.meaning}") for each in self._commands]
        lines = [
            *(_line(*row, width=12) for row in [*_TYPING, *_APP, ("", ""), *commands, ("", "")]),
            *(_line(*row, width=16) for row in LEGEND),
        ]
        yield VerticalScroll(Static(Content("\n").join(lines)), id="message")


def _line(name: str, meaning: str, width: int) -> Content:
    return Content.assemble(plain(name.ljust(width), "bold"), plain(meaning))
