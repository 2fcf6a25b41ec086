"""The dialog for a session's settings: sampling, where a reply ends, and how a chat begins."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec
from textual import events
from textual.binding import Binding
from textual.containers import Grid
from textual.widget import Widget
from textual.widgets import Collapsible, Label, Select, Static

from k3tui.chat.formats import can_think
from k3tui.config import DEFAULT_TOKENS, MODES, THINKING, Settings
from k3tui.errors import UsageError
from k3tui.model import Model
from k3tui.sampling import DEFAULT_SAMPLING
from k3tui.screens.controller import Controller
from k3tui.screens.dialogs import Dialog, plain
from k3tui.sessions.conversation import resolve_thinking
from k3tui.units import parse_integer, parse_number
from k3tui.widgets.fields import LineField, TextField


def _parse_stops(text: str) -> list[str]:
    try:
        return msgspec.json.decode(f"[{text}]", type=list[str])
    except msgspec.DecodeError:
        raise UsageError("put each in double quotes, with commas between them.") from None


def _show_stops(stops: list[str] | str) -> str:
    return json.dumps(stops, ensure_ascii=False).removeprefix("[").removesuffix("]")


def _parse_biases(text: str) -> dict[str, float]:
    biases = {}
    for pair in text.replace(",", " ").split():
        id_, equals, amount = pair.partition("=")
        if not equals:
            raise UsageError(f"{pair[:40]!r} is not a bias. Write it like 1234=-5.")
        biases[str(parse_integer(id_))] = parse_number(amount)
    return biases


def _show_biases(biases: Mapping[str, float]) -> str:
    return ", ".join(f"{id_}={amount:g}" for id_, amount in biases.items())


class _Field(NamedTuple):
    label: str
    meaning: str
    parse: Callable[[str], Any] = parse_number
    show: Callable[[Any], str] = str


# By the setting's name, in the order of their grids.
_BASIC = {
    "temperature": _Field("Temperature", "0 takes the likeliest token. Higher is more random."),
    "max_tokens": _Field("Tokens a reply", "Enter continues past the limit.", parse_integer),
    "thinking": _Field("Thinking", "How hard the model reasons. It takes the nearest that it has."),
    "thinking_budget": _Field(
        "Thinking budget", "The reasoning is closed after so many tokens.", parse_integer
    ),
    "system": _Field("System prompt", "What a chat begins with. /system keeps named ones."),
}
_ADVANCED = {
    "logit_bias": _Field(
        "Logit bias", "Token ids, and what to add to each: 13=-5, 99=2", _parse_biases, _show_biases
    ),
    "top_p": _Field("Top-p", "Draws from the likeliest tokens that together hold this share."),
    "repetition_penalty": _Field(
        "Repetition penalty", "Above 1, it discourages tokens that are anywhere in the context."
    ),
    "top_k": _Field("Top-k", "Draws from this many tokens. 0 is no limit.", parse_integer),
    "presence_penalty": _Field(
        "Presence penalty", "From -2 to 2: taken from the logit of a token that this reply has."
    ),
    "min_p": _Field("Min-p", "Leaves out tokens below this share of the likeliest one's chance."),
    "frequency_penalty": _Field(
        "Frequency penalty", "From -2 to 2: taken from a logit for each use in this reply."
    ),
    "seed": _Field("Seed", "The same seed gives the same text.", parse_integer),
    "n": _Field("Samples", "Generates so many replies to each prompt, as branches.", parse_integer),
    "stop": _Field(
        "Stop strings", r'The answer ends before any of: "\n\n", "User:"', _parse_stops, _show_stops
    ),
    "allow_control": _Field(
        "Control tokens", "Whether typed text like <|open|> becomes the control token it spells."
    ),
    "mode": _Field("Mode", "A change of mode starts a new session."),
    "drop_oldest": _Field("Full context", "Whether the oldest turns are left out without asking."),
    "image_tokens": _Field(
        "Image tokens",
        "An image is shrunk to take at most so many. Each is 28 x 28 pixels.",
        parse_integer,
    ),
}
_FIELDS = _BASIC | _ADVANCED
_CHOICES: dict[str, Mapping[str, object]] = {
    "allow_control": {"stay text": False, "allowed": True},
    "drop_oldest": {"ask": False, "drop oldest": True},
    "mode": {mode: mode for mode in MODES},
    "thinking": {effort: effort for effort in THINKING},
}


def _inapplicable(model: Model | None, chat: bool) -> set[str]:
    """The settings that would do nothing with this model, in this mode."""
    if not chat:
        return {"system", "thinking", "thinking_budget", "image_tokens"}
    keys = set()
    if model and not (model.tokenizer and can_think(model.tokenizer)):
        keys |= {"thinking", "thinking_budget"}
    if model and not model.vision.supported:
        keys.add("image_tokens")
    return keys


class SettingsScreen(Dialog[dict[str, Any]]):
    """Edits the shown session's settings. Its result is those that the user changed."""

    CSS_PATH = ["dialogs.tcss", "settings.tcss"]
    BINDINGS = [Binding("ctrl+s", "save"), Binding("ctrl+n", "save(True)")]
    heading = "Settings of this session"
    keys = "Tab move · Enter or ^S save · ^N for new sessions too · Esc cancel"

    def __init__(self, controller: Controller) -> None:
        super().__init__()
        self._controller = controller
        setup = controller.setup
        model = controller.model
        self._settings = replace(controller.session_settings, mode=setup.mode)
        if setup.chat:
            thinking = self._settings.thinking
            if resolve_thinking(thinking, model) != setup.thinking:
                thinking = setup.thinking or "default"
            self._settings = replace(self._settings, system=setup.system, thinking=thinking)
        self._placeholders = vars(model.default_sampling if model else DEFAULT_SAMPLING) | {
            "seed": "random",
            "n": 1,
            "max_tokens": DEFAULT_TOKENS[setup.mode],
            "thinking_budget": "no limit",
            "image_tokens": "full size",
        }
        # A setting that the user has made is never hidden, since it may be what refuses a prompt.
        defaults = Settings(mode=setup.mode)
        self._set = {key for key in _FIELDS if self._settings.get(key) != defaults.get(key)}
        hidden = _inapplicable(model, setup.chat) - self._set
        self._editors = {key: self._editor(key) for key in _FIELDS if key not in hidden}
        self._first_values: dict[str, object] = {}

    def _editor(self, key: str) -> Select[object] | TextField | LineField:
        value = self._settings.get(key)
        placeholder = self._placeholders.get(key)
        if key in _CHOICES:
            return Select(
                _CHOICES[key].items(), allow_blank=False, value=value, id=key, compact=True
            )
        if key == "system":
            return TextField(value, id=key, compact=True)
        text = "" if value is None else _FIELDS[key].show(value)
        return LineField(
            text, "none" if placeholder is None else str(placeholder), id=key, compact=True
        )

    def body(self) -> Iterable[Widget]:
        yield self._grid(_BASIC)
        unused = self._set.isdisjoint(_ADVANCED)
        yield Collapsible(self._grid(_ADVANCED), title="Advanced", collapsed=unused)
        yield Static(id="detail")

    def _grid(self, fields: Mapping[str, _Field]) -> Grid:
        shown = [key for key in fields if key in self._editors]
        pairs = ((Label(fields[key].label), self._editors[key]) for key in shown)
        return Grid(*(cell for pair in pairs for cell in pair))

    def on_mount(self) -> None:
        self._first_values = {key: editor.value for key, editor in self._editors.items()}

    def on_descendant_focus(self, event: events.DescendantFocus) -> None:
        field = _FIELDS.get(event.widget.id or "")
        meaning = field.meaning if field else "Enter shows or hides the rarer settings."
        self.query_one("#detail", Static).update(plain(meaning))

    def on_input_submitted(self) -> None:
        self.action_save()

    def action_save(self, as_defaults: bool = False) -> None:
        edited = [k for k, editor in self._editors.items() if editor.value != self._first_values[k]]
        try:
            changes = {key: self._read(key) for key in edited}
            chosen = self._settings.changed(changes).for_session()
        except UsageError as error:
            self.query_one("#detail", Static).update(plain(error, "$text-error"))
            return
        if as_defaults:  # the mode stays the model's choice, unless it was chosen here
            defaults = self._controller.settings.for_session()
            keys = (key for key in chosen if key != "mode" or key in changes)
            self._controller.change(**{k: chosen[k] for k in keys if chosen[k] != defaults[k]})
        self.dismiss(changes)

    def _read(self, key: str) -> Any:
        editor, field = self._editors[key], _FIELDS[key]
        if not isinstance(editor, LineField):
            return editor.value
        try:
            return field.parse(editor.value.strip()) if editor.value.strip() else None
        except UsageError as error:
            raise UsageError(f"{field.label}: {error}") from None
