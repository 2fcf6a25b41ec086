"""Places to type, which never let pasted control characters reach the terminal."""

from dataclasses import dataclass

from rich.text import Text
from textual import events
from textual.message import Message
from textual.widgets import Input, TextArea

from k3tui.text import printable, printable_in_place


class LineField(Input):
    def on_mount(self) -> None:
        self.cursor_blink = False

    def validate_value(self, value: str) -> str:
        return printable(value)


class TextField(TextArea):
    """Keeps its text as it came, and shows stand-ins."""

    def on_mount(self) -> None:
        self.cursor_blink = False  # a timer would take from the engine's cores
        self.highlight_cursor_line = False

    def get_line(self, line_index: int) -> Text:
        return Text(printable_in_place(self.document.get_line(line_index)), end="", no_wrap=True)

    def set_text(self, text: str) -> None:
        self.text = text
        self.move_cursor(self.document.end)


class PromptBox(TextField):
    """Enter sends, Ctrl+J makes a new line, and the arrows walk through `past` prompts."""

    @dataclass
    class Sent(Message):
        text: str

    def __init__(self, text: str = "", *, placeholder: str = "") -> None:
        super().__init__(text, placeholder=placeholder)
        self.past: list[str] = []
        self._steps_back = 0
        self._unsent = ""  # what was being typed before the walk began

    @property
    def draft(self) -> str:
        walking = self._steps_back and self.text == self.past[-self._steps_back]
        return self._unsent if walking else self.text

    def on_key(self, event: events.Key) -> None:
        """A binding would overtake fast typing. Here Enter waits its turn."""
        if event.key == "enter":
            text = self.text
            self.post_message(self.Sent(text))
            self.set_text(self._unsent if self._steps_back else "")
            self.past += [text] if text and [text] != self.past[-1:] else []
            self._steps_back = 0
        elif event.key in ("ctrl+j", "shift+enter"):
            self.replace("\n", *self.selection, maintain_selection_offset=False)
        elif event.key == "up" and self.navigator.is_first_wrapped_line(self.cursor_location):
            self._walk(1)
        elif event.key == "down" and self.navigator.is_last_wrapped_line(self.cursor_location):
            self._walk(-1)
        else:
            return
        event.stop()
        event.prevent_default()

    def _walk(self, steps: int) -> None:
        if 0 <= self._steps_back + steps <= len(self.past):
            self._unsent = self.draft
            self._steps_back += steps
            self.set_text(self.past[-self._steps_back] if self._steps_back else self._unsent)
