"""Text inputs that never let a pasted control character reach the terminal."""

import regex
from rich.text import Text
from textual import events
from textual.widgets import Input, TextArea
from textual.widgets.text_area import (
    Document,
    DocumentNavigator,
    Edit,
    EditResult,
    Location,
)

from k3tui.text import printable, printable_in_place
from k3tui.units import plural

MAX_PASTE = 2_000_000  # characters; a few copies of this many fit in the budget's margin
_MAX_UNFOLDED = 10_000  # characters; a key costs more the more text the editor shows
_MIN_FOLDED = 200  # characters; a shorter paste is always shown in full
_MAX_LINE_LENGTH = 4096

_LABEL = regex.compile(r"\[Text \d+: [\d,]+ lines?, [\d,]+ characters\]")
_GRAPHEME = regex.compile(r"\X")
_UNIT = regex.compile(rf"{_LABEL.pattern}|{_GRAPHEME.pattern}")  # to the cursor, one character


class LineField(Input):
    """A one-line input that replaces control characters, and deletes by whole graphemes."""

    def on_mount(self) -> None:
        self.cursor_blink = False
        self.max_length = _MAX_LINE_LENGTH

    def validate_value(self, value: str) -> str:
        return printable(value)

    def action_delete_left(self) -> None:
        end = self.cursor_position
        if self.selection.is_empty and end:
            self.delete(end - len(_GRAPHEME.findall(self.value[:end])[-1]), end)
        else:
            super().action_delete_left()


class _Lines(str):
    """A string that splits into lines at newlines only.

    `str.splitlines` also splits at a form feed, U+2028 and six others, which would then be lost.
    """

    def splitlines(self, keepends: bool = False) -> list[str]:
        return self.removesuffix("\n").split("\n") if self else []


class _ExactDocument(Document):
    """A Textual document that keeps every character that is inserted into it."""

    def replace_range(self, start: Location, end: Location, text: str) -> EditResult:
        return super().replace_range(start, end, _Lines(text))


class TextField(TextArea):
    """A multi-line input whose `value` is exactly what was typed or pasted.

    On screen, control characters are replaced, and a long paste is folded into a short label.
    """

    def __init__(self, value: str = "", *, compact: bool = False, id: str | None = None) -> None:
        super().__init__(compact=compact, id=id)
        self._first_value = value
        self._folded: dict[str, str] = {}  # the text behind each label

    def on_mount(self) -> None:
        self.cursor_blink = False  # a timer would take CPU time from the engine
        self.highlight_cursor_line = False
        self.set_value(self._first_value)

    def get_line(self, line_index: int) -> Text:
        return Text(printable_in_place(self.document.get_line(line_index)), end="", no_wrap=True)

    @property
    def value(self) -> str:
        """The text, with every folded paste expanded."""
        return _LABEL.sub(lambda label: self._folded.get(label[0], label[0]), self.text)

    def set_value(self, value: str) -> None:
        self._folded = {}
        self.load_text("")
        self.document = self.wrapped_document.document = _ExactDocument("")
        self.navigator = DocumentNavigator(self.wrapped_document)
        self._type_text(self._fold(value))
        self.history.clear()

    async def on_key(self, event: events.Key) -> None:
        """Runs key bindings in the order typed. Textual would let later keys overtake them."""
        if event.is_printable:
            return
        if (event.character or "") >= "\xa0":  # Textual would drop a joiner or a wide space
            self._type_text(event.character or "")
        elif not await self._run_binding(event.key):
            return
        event.stop()
        event.prevent_default()

    async def _run_binding(self, key: str) -> bool:
        """Runs this widget's own binding for `key`, and returns whether one handled it."""
        bound = self.screen.active_bindings.get(key)
        if bound and bound.node is self:
            return await self.app.run_action(bound.binding.action, self)
        return False

    def _type_text(self, text: str) -> None:
        """Puts `text` in place of the selection, as typing it would."""
        self.replace(text, *self.selection, maintain_selection_offset=False)

    # ---- Folding long pastes ----

    def on_paste(self, event: events.Paste) -> None:
        event.stop()
        event.prevent_default()
        if len(self.value) + len(event.text) > MAX_PASTE:
            self.notify(
                f"Nothing was pasted: the app takes {MAX_PASTE:,} characters at most. Put the "
                "text in a file, and use `k3tui run --prompt-file FILE --session NAME`.",
                severity="warning",
            )
            return
        text = event.text.replace("\r\n", "\n").replace("\r", "\n")  # as terminals send new lines
        self._type_text(self._fold(text))

    def _fold(self, text: str) -> str:
        """Returns `text` if it is short enough to show, or else a new label that stands for it."""
        if len(text) < max(_MAX_UNFOLDED - len(self.text), _MIN_FOLDED):
            return text
        for label in self._folded:
            if label not in self.text:  # it was deleted: free its text, and forbid undoing
                self._folded[label] = ""
                self.history.clear()
        lines = plural(text.removesuffix("\n").count("\n") + 1, "line")
        label = f"[Text {len(self._folded) + 1}: {lines}, {len(text):,} characters]"
        self._folded[label] = text
        return label

    # ---- The cursor and edits treat a grapheme or a label as one character ----

    def _unit_around(self, location: Location) -> tuple[Location, Location]:
        """Returns the ends of the grapheme or label that `location` is inside, or it twice."""
        row, column = location
        line = self.document[row] if row < self.document.line_count else ""
        if line.isascii() and "[" not in line:  # every unit is one character
            return location, location
        for unit in _UNIT.finditer(line):
            if unit.start() < column < unit.end():
                return (row, unit.start()), (row, unit.end())
        return location, location

    def get_cursor_left_location(self) -> Location:
        return self._unit_around(super().get_cursor_left_location())[0]

    def get_cursor_right_location(self) -> Location:
        return self._unit_around(super().get_cursor_right_location())[1]

    def edit(self, edit: Edit) -> EditResult:
        end = self._unit_around(edit.bottom)[1]
        start = end if edit.top == edit.bottom else self._unit_around(edit.top)[0]
        return super().edit(Edit(edit.text, start, end, edit.maintain_selection_offset))
