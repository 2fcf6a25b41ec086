"""Named system prompts, which config.toml keeps, and the dialog that lists them."""

from collections.abc import Iterable

from textual import work
from textual.binding import Binding
from textual.content import Content
from textual.widget import Widget
from textual.widgets import OptionList, Static

from k3tui.config import load_settings
from k3tui.errors import UsageError
from k3tui.screens.controller import Controller
from k3tui.screens.dialogs import ConfirmDialog, Dialog, InputDialog, ask, plain, showing_errors
from k3tui.screens.turns import EditScreen
from k3tui.text import one_line
from k3tui.units import suggest

_NONE = "No system prompt"
_PRESENT = "This session's"


def resolve_system_prompt(argument: str, named: dict[str, str]) -> str:
    """The prompt of that name, or else the argument itself if it has more than one word."""
    if argument in named:
        return named[argument]
    if len(argument.split()) > 1:
        return argument
    hint = suggest(argument, named) if named else "/system and then Ctrl+N makes one."
    raise UsageError(f"There is no system prompt named {argument!r}. {hint}")


class SystemPromptScreen(Dialog[str]):
    """Lists, adds, edits and deletes named prompts. Its result is the text of the one to use."""

    BINDINGS = [Binding("ctrl+n", "new"), Binding("ctrl+e", "edit"), Binding("ctrl+d", "delete")]
    heading = "System prompts"
    keys = "Enter use · ^N new · ^E edit · ^D delete · Esc close"

    def __init__(self, controller: Controller) -> None:
        super().__init__()
        self._controller = controller
        self._present = controller.setup.system
        self._rows: list[tuple[str | None, str]] = []  # a name, if it has one, and a text

    def body(self) -> Iterable[Widget]:
        yield OptionList()
        yield Static(id="detail")

    def on_mount(self) -> None:
        self._list(self._present)

    def _list(self, highlighted: str) -> None:
        self._rows = [(None, ""), *self._controller.settings.system_prompts.items()]
        if all(text != self._present for _, text in self._rows):
            self._rows.append((None, self._present))
        options = self.query_one(OptionList).set_options(self._row(*row) for row in self._rows)
        texts = [text for _, text in self._rows]
        options.highlighted = texts.index(highlighted) if highlighted in texts else 0

    def _row(self, name: str | None, text: str) -> Content:
        mark = "▶" if text == self._present else " "
        return plain(f"{mark} {one_line(name or (_PRESENT if text else _NONE), 60)}")

    def _chosen(self) -> tuple[str | None, str]:
        return self._rows[self.query_one(OptionList).highlighted or 0]

    def on_option_list_option_highlighted(self) -> None:
        text = one_line(self._chosen()[1], 280) or "The model uses its own default, if it has one."
        self.query_one("#detail", Static).update(plain(text, "$foreground-muted"))

    def on_option_list_option_selected(self) -> None:
        self.dismiss(self._chosen()[1])

    def action_new(self) -> None:
        self._edit(None, self._chosen()[1])

    def action_edit(self) -> None:
        self._edit(*self._chosen())

    @work
    async def _edit(self, name: str | None, text: str) -> None:
        with showing_errors(self.app):
            if not name:
                name = await ask(self.app, InputDialog("New system prompt", "Its name", ""))
                if name in self._controller.settings.system_prompts:
                    raise UsageError(f"There is one named {name!r} already. Ctrl+E edits it.")
            if not name:
                return
            dialog = EditScreen(f"System prompt: {one_line(name, 40)}", text, lambda _: "")
            dialog.keys = "Enter save · ^J new line · Esc cancel"
            edited = await ask(self.app, dialog)
            if edited:
                self._store(name, edited)

    @work
    async def action_delete(self) -> None:
        name, _ = self._chosen()
        if not name:
            return
        message = f"Delete “{name}”? Sessions that use it keep their copy."
        if await ask(self.app, ConfirmDialog("Delete", message, "Delete")):
            with showing_errors(self.app):
                self._store(name, "")

    def _store(self, name: str, text: str) -> None:
        """Sets a prompt, or deletes it if `text` is empty."""
        named = load_settings().system_prompts | {name: text}  # another window may have added some
        self._controller.change(system_prompts={key: own for key, own in named.items() if own})
        self._list(text)
