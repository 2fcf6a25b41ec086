"""The model picker, which also says how to download a model."""

from collections.abc import Iterable

from textual.widget import Widget
from textual.widgets import Input, OptionList, Static

from k3tui.catalog.find import DEMO, known_models
from k3tui.screens.dialogs import Dialog, plain
from k3tui.text import one_line
from k3tui.widgets.fields import LineField

GETTING_A_MODEL = """\
For a real model, run one of these in a shell:
  k3tui download granite      2.7 GB: try this one first
  k3tui download gpt-oss-20b  14 GB, for a laptop; tested on stand-ins only
  k3tui download kimi-k3      1.56 TB; tested on stand-ins only
  k3tui doctor                more models, what fits here, and how fast"""


class ModelScreen(Dialog[str]):
    """Lists the known models. Its result is the name or folder of the one to open."""

    heading = "Models"
    keys = "Enter open · Tab move · Esc close"

    def __init__(self, current: str | None, used_before: Iterable[str]) -> None:
        super().__init__()
        self._labels = {str(folder): label for folder, label in known_models().items()}
        self._labels[DEMO] = "demo: a tiny stand-in, trained on fairy tales"
        names = [DEMO, *filter(None, [current]), *self._labels, *used_before]
        self._current = current
        self._names = list(dict.fromkeys(names))

    def body(self) -> Iterable[Widget]:
        yield OptionList(*(plain(self._row(name)) for name in self._names))
        yield LineField(placeholder="Or a folder, or the id of a model in the Hugging Face cache")
        yield Static(plain(GETTING_A_MODEL), id="detail")

    def _row(self, name: str) -> str:
        shown = one_line(self._labels.get(name, name), 4096)
        mark = "▶" if name == self._current else " "
        return f"{mark} {shown}" if len(shown) < 66 else f"{mark} …{shown[-64:]}"

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self.dismiss(self._names[event.option_index])

    def on_input_submitted(self, event: Input.Submitted) -> None:
        self.dismiss(event.value.strip() or None)
