"""The list of sessions: search, open, rename, export and delete."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import regex
from textual import work
from textual.app import App
from textual.binding import Binding
from textual.content import Content
from textual.widget import Widget
from textual.widgets import OptionList

from k3tui.screens.controller import Controller
from k3tui.screens.dialogs import ConfirmDialog, Dialog, InputDialog, ask, plain, showing_errors
from k3tui.sessions.export import export_to, format_for
from k3tui.sessions.store import Summary
from k3tui.text import one_line
from k3tui.units import plural
from k3tui.widgets.fields import LineField
from k3tui.widgets.notices import Notices

_EXCERPT = 70  # columns of a matching line
_EXCERPT_BEFORE = 24  # of those, before the match


async def export_session(
    app: App[Any], controller: Controller, id_: int, name: str = ""
) -> Path | None:
    """Writes a session to the named file, or asks for one. Returns None if the user declines."""
    question = InputDialog("Export", "A file ending in .txt, .md or .json", f"session-{id_}.md")
    name = name.strip("\"'") or await ask(app, question) or ""
    if not name:
        return None
    path = Path(os.path.expanduser(name)).absolute()  # noqa: PTH111
    confirm = ConfirmDialog("Export", f"{path} exists already.", "Replace it")
    if os.path.lexists(path) and not await ask(app, confirm):
        return None
    export_to(path, controller.store.read(id_), format_for(name))
    return path


def _excerpt(line: str, search: str) -> Content:
    """The part of a line around the words that were searched for, with those marked."""
    match = regex.search(regex.escape(search), line, regex.IGNORECASE | regex.FULLCASE)
    start, end = match.span() if match else (0, 0)
    before = line[:start].lstrip()
    if len(before) > _EXCERPT_BEFORE:
        before = f"…{before[-_EXCERPT_BEFORE:]}"
    found = plain(line[start:end], "bold underline")
    excerpt = plain(before) + found + plain(line[end : end + _EXCERPT])
    return excerpt.truncate(_EXCERPT, ellipsis=True)


class SessionScreen(Dialog[int]):
    """Lists the stored sessions. Its result is the id of the one to open."""

    BINDINGS = [
        Binding("up", "move(-1)"),
        Binding("down", "move(1)"),
        Binding("ctrl+r", "rename"),
        Binding("ctrl+e", "export", priority=True),
        Binding("ctrl+d", "delete", priority=True),
    ]
    heading = "Sessions"
    keys = "Enter open · ^R rename · ^E export · ^D delete · Esc close"

    def __init__(self, controller: Controller) -> None:
        super().__init__(classes="large")
        self._controller = controller
        self._found: list[Summary] = []

    def body(self) -> Iterable[Widget]:
        yield LineField(placeholder="Search titles, prompts and replies")
        yield OptionList(classes="tall")
        yield Notices()

    def on_mount(self) -> None:
        self.query_one(OptionList).can_focus = False
        self._list()

    def on_input_changed(self) -> None:
        self._list()

    def _list(self) -> None:
        with showing_errors(self.app):
            self._found = self._controller.store.summaries(self.query_one(LineField).value)
        options = self.query_one(OptionList).set_options(map(self._row, self._found))
        options.highlighted = 0 if self._found else None

    def _row(self, summary: Summary) -> Content:
        mark = "▶ " if summary.id == self._controller.session.id else "  "
        model = one_line(summary.model_names, 30)
        facts = f"{summary.when} · {model} · {summary.size}"
        title = plain(f"{mark}{one_line(summary.title or 'An unsent draft', 66)}", "bold")
        tab = self._controller.tabs.get(summary.id)
        size = (tab and tab.progress) or plural(summary.tokens, "token")
        row = title + plain(f"\n  {facts} · {size}", "dim")
        search = self.query_one(LineField).value
        line = self._controller.store.matching_line(summary.id, search) if search.strip() else ""
        return row + "\n  " + _excerpt(line, search) if line else row

    def _chosen(self) -> Summary | None:
        index = self.query_one(OptionList).highlighted
        return None if index is None else self._found[index]

    def action_move(self, rows: int) -> None:
        options = self.query_one(OptionList)
        if rows > 0:
            options.action_cursor_down()
        else:
            options.action_cursor_up()

    def on_input_submitted(self) -> None:
        self.query_one(OptionList).action_select()

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self.dismiss(self._found[event.option_index].id)

    @work
    async def action_rename(self) -> None:
        with showing_errors(self.app):
            session = self._chosen()
            if not session:
                return
            title = await ask(self.app, InputDialog("Rename", "Title", session.title))
            if title:
                self._controller.rename_session(session.id, title)
                self._list()

    @work
    async def action_export(self) -> None:
        with showing_errors(self.app):
            session = self._chosen()
            if not session:
                return
            path = await export_session(self.app, self._controller, session.id)
            if path:
                self.query_one(Notices).add(f"Wrote {path}")

    @work
    async def action_delete(self) -> None:
        with showing_errors(self.app):
            session = self._chosen()
            if not session:
                return
            message = f"Delete “{session.title}”, with all of its branches? This cannot be undone."
            if await ask(self.app, ConfirmDialog("Delete", message, "Delete")):
                self._controller.delete_session(session.id)
                self._list()
