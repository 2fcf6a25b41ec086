"""The box in which prompts are typed."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import PurePath

from textual import events
from textual.message import Message
from textual.widgets.text_area import Selection

from k3tui.sessions.mentions import completions
from k3tui.widgets.fields import TextField

# Editing keys and their actions. In an empty box they would do nothing, so the screen gets them.
FREE_WHEN_EMPTY = {
    "ctrl+e": "cursor_line_end",
    "ctrl+u": "delete_to_start_of_line",
    "ctrl+x": "cut",
}


class PromptBox(TextField):
    """Enter sends, Ctrl+J adds a line, Tab completes a path, and arrows recall earlier prompts."""

    @dataclass
    class Sent(Message):
        text: str

    def __init__(self, value: str = "") -> None:
        super().__init__(value)
        self.sent_prompts: list[str] = []
        self.completions: list[str] = []
        # Given a whole draft that starts with a slash, it returns the drafts that it may become.
        self.slash_completer: Callable[[str], list[str]] = lambda draft: []
        self._steps_back = 0
        self._unsent = ""  # what was typed before the user went back through `sent_prompts`

    @property
    def draft(self) -> str:
        """The unsent text. A prompt that was recalled and not edited does not count."""
        value = self.value
        recalled = self._steps_back and value == self.sent_prompts[-self._steps_back]
        return self._unsent if recalled else value

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return bool(self.text) or action not in FREE_WHEN_EMPTY.values()

    def _complete(self) -> None:
        """Completes the `@path` at the cursor, and lists any further choices in `completions`."""
        drafts = self.slash_completer(self.value) if self.text.startswith("/") else []
        if drafts:
            self.set_value(drafts[0])
            self.completions = drafts[1:]
            return
        row, column = self.cursor_location
        start, paths = completions(self.document[row][:column])
        prefix = os.path.commonprefix(paths)  # noqa: RUF071
        if paths and len(prefix) >= column - start:
            self.selection = Selection((row, start), (row, column))
            is_one_file = len(paths) == 1 and not prefix.endswith("/")
            self._type_text(f"{prefix} " if is_one_file else prefix)
        if len(paths) > 1:
            self.completions = [_last_name(path) for path in paths]

    async def on_key(self, event: events.Key) -> None:
        """Handles the box's own keys in the order typed. As bindings they could overtake others."""
        self.completions = []
        if event.key == "tab":
            self._complete()
        elif event.key == "enter":
            text = self.value
            self.post_message(self.Sent(text))
            self.set_value(self._unsent if self._steps_back else "")
            if text and text not in self.sent_prompts[-1:]:
                self.sent_prompts.append(text)
            self._steps_back = 0
        elif event.key in ("ctrl+j", "shift+enter"):
            self._type_text("\n")
        elif event.key == "up" and self.navigator.is_first_wrapped_line(self.cursor_location):
            self._recall(1)
        elif event.key == "down" and self.navigator.is_last_wrapped_line(self.cursor_location):
            self._recall(-1)
        else:
            return
        event.stop()
        event.prevent_default()

    def _recall(self, steps: int) -> None:
        """Shows the prompt that was sent `steps` earlier than the one shown, or later if < 0."""
        if 0 <= self._steps_back + steps <= len(self.sent_prompts):
            self._unsent = self.draft
            self._steps_back += steps
            self.set_value(
                self.sent_prompts[-self._steps_back] if self._steps_back else self._unsent
            )


def _last_name(mention: str) -> str:
    """Returns the last name in an `@path`, with a slash after it if it is a folder's."""
    name = PurePath(mention.lstrip("@").strip('"')).name
    return f"{name}/" if mention.endswith("/") else name
