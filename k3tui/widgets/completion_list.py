"""The list of completions above the prompt box."""

from collections.abc import Sequence
from typing import NamedTuple

from rich.cells import cell_len
from textual.content import Content
from textual.widget import Widget

from k3tui.text import one_line

_ROWS = 6
_KEYS = "↑↓ choose · Tab completes · Esc closes"


class Suggestion(NamedTuple):
    text: str  # what it types
    label: str
    meaning: str = ""


class CompletionList(Widget):
    """Shows completions with one highlighted. It takes no focus: the prompt box has its keys."""

    ALLOW_SELECT = False
    DEFAULT_CSS = """
    CompletionList {
        display: none;
        height: auto;
        padding: 0 1;
        background: $surface;
        text-wrap: nowrap;
        text-overflow: ellipsis;
    }
    """

    def __init__(self) -> None:
        super().__init__()
        self.completions: Sequence[Suggestion] = ()
        self.moved = False  # the user has chosen with the arrows
        self._index = 0
        self._letters = self._note = ""

    @property
    def highlighted(self) -> Suggestion:
        return self.completions[self._index]

    def show(self, completions: Sequence[Suggestion], letters: str = "", note: str = "") -> None:
        """Lists completions with the typed `letters` marked. With none, the list is hidden."""
        self.completions = completions
        self._letters, self._note = letters, note
        self._index = 0
        self.moved = False
        self.display = bool(completions)
        if completions:
            self.refresh(layout=True)

    def move(self, step: int) -> None:
        self._index = (self._index + step) % len(self.completions)
        self.moved = True
        self.refresh()

    def render(self) -> Content:
        width = self.size.width or self.screen.size.width
        first = max(self._index - _ROWS + 1, 0)
        shown = self.completions[first : first + _ROWS]
        column = max((cell_len(c.label) for c in self.completions), default=0) + 2
        rows = []
        for index, completion in enumerate(shown, first):
            is_highlighted = index == self._index
            label = _marked(one_line(completion.label, 4096), self._letters)
            if len(label) > width - 3:  # the end of a path says the most
                label = Content("…") + label[len(label) - width + 4 :]
            row = Content("▸ " if is_highlighted else "  ") + label
            if completion.meaning:
                gap = " " * (column - label.cell_length)
                row += Content.styled(gap + one_line(completion.meaning), "$foreground-muted")
            row = row.truncate(width, ellipsis=True, pad=True)
            rows.append(row.stylize_before("on $primary 25%") if is_highlighted else row)
        more = "more below" if first + _ROWS < len(self.completions) else ""
        hint = " · ".join(filter(None, [_KEYS, self._note or more]))
        return Content("\n").join([*rows, Content.styled(f"  {hint}", "$foreground-muted")])


def _marked(label: str, letters: str) -> Content:
    """Returns the label with the letters marked: in one run if it has that, and near its end."""
    content = Content(label)
    lower, letters = label.lower(), letters.lower()
    end = len(lower)
    for run in [letters] if letters in lower else reversed(letters):
        end = lower.rfind(run, 0, end)
        if end < 0:
            break
        content = content.stylize("bold $text-accent", end, end + len(run))
    return content
