"""The base class of all dialogs, and the small general ones."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from textual.app import App, ComposeResult
from textual.containers import Horizontal, Vertical, VerticalScroll
from textual.content import Content
from textual.screen import ModalScreen
from textual.widget import Widget
from textual.widgets import Button, Input, OptionList, Static

from k3tui.errors import K3Error
from k3tui.text import one_line, printable
from k3tui.widgets.fields import LineField
from k3tui.widgets.panel import size_classes

T = TypeVar("T")


def plain(text: object, style: str = "") -> Content:
    """Returns `text` as Content in which neither markup nor escape sequences take effect."""
    return Content.styled(printable(text), style) if style else Content(printable(text))


class Dialog(ModalScreen[T | None]):
    """A titled box with a line of its keys. Esc closes it with no result.

    It neither dims nor covers the panel.
    """

    CSS_PATH = ["dialogs.tcss"]
    BINDINGS = [("escape", "close", "Close")]
    heading = ""
    keys = "Esc close"

    def compose(self) -> ComposeResult:
        # Textual would add the classes of its breakpoints only after drawing one frame.
        self.update_classes(size_classes(self.app.size))
        with Vertical(id="frame") as frame:
            frame.border_title = plain(self.heading)
            yield from self.body()
            yield Static(plain(self.keys), id="keys")

    def on_resize(self) -> None:
        """Fits the screens that show behind it, which Textual leaves as they were."""
        for screen in self.app.screen_stack:
            screen.update_classes(size_classes(self.app.size))

    def body(self) -> Iterable[Widget]:
        return ()

    def action_close(self) -> None:
        self.dismiss(None)


class ConfirmDialog(Dialog[bool]):
    """Shows a message. Its result is True if the user presses the optional `accept` button."""

    AUTO_FOCUS = "Button"
    BINDINGS = [("left", "app.focus_previous"), ("right", "app.focus_next")]
    keys = "Enter choose · Tab move · Esc close"

    def __init__(self, heading: str, message: object, accept: str = "", decline: str = "Cancel"):
        super().__init__()
        self.heading = heading
        self.message = str(message)
        self._accept = accept
        self._decline = decline

    def body(self) -> Iterable[Widget]:
        yield VerticalScroll(Static(plain(self.message)), id="message", can_focus=False)
        buttons = []
        if self._accept:
            buttons.append(Button(self._accept, "primary", id="accept", compact=True))
        buttons.append(Button(self._decline, compact=True))
        yield Horizontal(*buttons, classes="buttons")

    def on_button_pressed(self, event: Button.Pressed) -> None:
        self.dismiss(event.button.id == "accept")


class ErrorDialog(ConfirmDialog):
    """Shows an error. Its result is True if the user chooses to retry."""

    def __init__(self, error: object, *, retry: bool = False) -> None:
        super().__init__("That did not work", error, "Retry" if retry else "", "Close")


class InputDialog(Dialog[str]):
    """Asks for one line of text."""

    keys = "Enter accept · Esc cancel"

    def __init__(self, heading: str, question: str, answer: str) -> None:
        super().__init__()
        self.heading = heading
        self._question = question
        self._answer = answer

    def body(self) -> Iterable[Widget]:
        yield Static(plain(self._question))
        yield LineField(printable(self._answer))

    def on_input_submitted(self, event: Input.Submitted) -> None:
        self.dismiss(event.value.strip() or None)


class ChoiceDialog(Dialog[int]):
    """Shows a list. Its result is the index of the chosen item."""

    keys = "Enter choose · Esc cancel"

    def __init__(self, heading: str, choices: Sequence[str]) -> None:
        super().__init__()
        self.heading = heading
        self._choices = choices

    def body(self) -> Iterable[Widget]:
        yield OptionList(*(plain(one_line(choice, 68)) for choice in self._choices))

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self.dismiss(event.option_index)


async def ask(app: App[Any], dialog: Dialog[T]) -> T | None:
    """Shows a dialog and waits for its result, which is None if the user closes it."""
    return await app.push_screen_wait(dialog)


@contextmanager
def showing_errors(app: App[Any]) -> Iterator[None]:
    """Catches a K3Error, and shows it in an ErrorDialog."""
    try:
        yield
    except K3Error as error:
        app.push_screen(ErrorDialog(error))
