"""The box in which prompts are typed."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from textual import events, work
from textual.message import Message
from textual.widget import Widget
from textual.widgets.text_area import Selection

from k3tui.attachments.completion import PathFinder
from k3tui.attachments.pdf import stop_reading
from k3tui.sessions.mentions import as_mention, unfinished_mention
from k3tui.widgets.completion_list import CompletionList, Suggestion
from k3tui.widgets.fields import TextField

_MAX_COMPLETIONS = 50
_PARTIAL = "not all was searched: type a folder"

# Editing keys and their actions. In an empty box they would do nothing, so the screen gets them.
FREE_WHEN_EMPTY = {
    "ctrl+e": "cursor_line_end",
    "ctrl+u": "delete_to_start_of_line",
    "ctrl+x": "cut",
}


class _Target(NamedTuple):
    """The text that a completion would replace."""

    selection: Selection
    typed: str
    is_path: bool  # or else it is a slash command


class PromptBox(TextField):
    """Enter sends, Ctrl+J adds a line, and arrows recall earlier prompts.

    While an `@path` or a slash command is being typed, its completions are listed above the box.
    """

    @dataclass
    class Sent(Message):
        text: str

    def __init__(self, value: str = "") -> None:
        super().__init__(value)
        self.sent_prompts: list[str] = []
        # Given a whole draft that starts with a slash, it returns the drafts that it may become.
        self.slash_completer: Callable[[str], list[str]] = lambda draft: []
        self.slash_meaning: Callable[[str], str] = lambda draft: ""  # shown beside each of those
        self.completion_list = CompletionList()
        self._finder = PathFinder()
        self._typing = False  # no list opens for a recalled text, or as the cursor moves
        self._listed: _Target | None = None  # what the list was made for
        self._steps_back = 0
        self._unsent = ""  # what was typed before the user went back through `sent_prompts`

    def on_mount(self) -> None:
        assert isinstance(self.parent, Widget)
        self.parent.mount(self.completion_list, before=self)

    def on_unmount(self) -> None:
        stop_reading()  # or quitting would wait for the cost of a draft that names a long PDF

    @property
    def draft(self) -> str:
        """The unsent text. A prompt that was recalled and not edited does not count."""
        value = self.value
        recalled = self._steps_back and value == self.sent_prompts[-self._steps_back]
        return self._unsent if recalled else value

    def set_value(self, value: str) -> None:
        super().set_value(value)
        self._close_list()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return bool(self.text) or action not in FREE_WHEN_EMPTY.values()

    def check_consume_key(self, key: str, character: str | None = None) -> bool:
        """Keeps Esc from the screen while the list is open, where it would stop a reply."""
        closes_list = key == "escape" and bool(self.completion_list.completions)
        return closes_list or super().check_consume_key(key, character)

    async def on_key(self, event: events.Key) -> None:
        """Handles the box's own keys in the order typed. As bindings they could overtake others."""
        listed = self.completion_list
        is_open = bool(listed.completions) and self._listed == self._target()
        if event.key == "tab" or (event.key == "enter" and is_open and listed.moved):
            await self._complete()
        elif event.key in ("up", "down") and is_open:
            listed.move(-1 if event.key == "up" else 1)
        elif event.key == "escape" and listed.completions:
            self._close_list()
        elif event.key == "enter":
            self._send()
        elif event.key in ("ctrl+j", "shift+enter"):
            self._type_text("\n")
        elif event.key == "up" and self.navigator.is_first_wrapped_line(self.cursor_location):
            self._recall(1)
        elif event.key == "down" and self.navigator.is_last_wrapped_line(self.cursor_location):
            self._recall(-1)
        else:
            self._typing = event.is_printable or event.key == "backspace"
            return
        event.stop()
        event.prevent_default()

    def _send(self) -> None:
        text = self.value
        self.post_message(self.Sent(text))
        self.set_value(self._unsent if self._steps_back else "")
        if text and text not in self.sent_prompts[-1:]:
            self.sent_prompts.append(text)
        self._steps_back = 0

    def _recall(self, steps: int) -> None:
        """Shows the prompt that was sent `steps` earlier than the one shown, or later if < 0."""
        if 0 <= self._steps_back + steps <= len(self.sent_prompts):
            self._unsent = self.draft
            self._steps_back += steps
            self.set_value(
                self.sent_prompts[-self._steps_back] if self._steps_back else self._unsent
            )

    # ---- Completions ----

    def _target(self) -> _Target | None:
        """Returns what could be completed now: the `@path` at the cursor, or a slash command."""
        row, column = self.cursor_location
        mention = unfinished_mention(self.document[row][:column])
        if mention:
            start, path = mention
            return _Target(Selection((row, start), (row, column)), path, is_path=True)
        if self.document[0].startswith("/"):
            return _Target(Selection((0, 0), self.document.end), self.value, is_path=False)
        return None

    async def _list(self, target: _Target) -> None:
        """Lists the completions of `target`, unless the user has typed on meanwhile."""
        note = ""
        if target.is_path:
            finder = self._finder
            paths = await asyncio.to_thread(finder.find, target.typed, _MAX_COMPLETIONS)
            completions = [Suggestion(as_mention(path), path) for path in paths]
            note = _PARTIAL if finder.is_partial else ""
        else:
            drafts = self.slash_completer(target.typed)
            completions = [Suggestion(draft, draft, self.slash_meaning(draft)) for draft in drafts]
        if self._typing and target == self._target() != self._listed:
            self._listed = target
            self.completion_list.show(completions, target.typed.rpartition("/")[2], note)

    @work(exclusive=True, group="completions")
    async def _list_in_background(self, target: _Target) -> None:
        await self._list(target)

    def _close_list(self) -> None:
        self._typing = False
        self._listed = None
        self._finder = PathFinder()  # which frees the old one's tree
        self.completion_list.show([])

    def _update_list(self) -> None:
        target = self._target() if self._typing else None
        if target:
            self._list_in_background(target)
        elif self._listed:
            typing = self._typing  # a key that is on its way may begin another mention
            self._close_list()
            self._typing = typing

    def on_text_area_changed(self) -> None:
        self._update_list()

    def on_text_area_selection_changed(self) -> None:
        self._update_list()

    def on_blur(self) -> None:
        self._close_list()

    def on_mouse_down(self) -> None:
        self._close_list()

    async def _complete(self) -> None:
        """Types the highlighted completion. If Tab came before the list, it waits for that."""
        target = self._target()
        self._typing = True
        if target and target != self._listed:
            await self._list(target)
        if target and target == self._listed and self.completion_list.completions:
            self.selection = target.selection
            self._type_text(self.completion_list.highlighted.text)
