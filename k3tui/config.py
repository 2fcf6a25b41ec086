"""The app's settings, and the TOML file that remembers them."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Annotated, Any, Self

import tomlkit
from msgspec import Meta
from tomlkit.exceptions import TOMLKitError

from k3tui.catalog.find import DEMO
from k3tui.catalog.names import full_name
from k3tui.chat.formats import built_in_format
from k3tui.chat.messages import EFFORTS, Chat
from k3tui.errors import BudgetError, ModelError, UsageError
from k3tui.files import config_dir, read_text, replacing
from k3tui.model import PRESETS, Budget, Model
from k3tui.reporter import Report
from k3tui.request.layers import Layer, build_request
from k3tui.request.request import Request
from k3tui.sampling import DEFAULT_SAMPLING, Sampling, without_sentinels
from k3tui.units import MB, parse_size, suggest
from k3tui.validation import check_fields

VERSION = 2
MODES = ("continuation", "chat")
THINKING = ("default", "off", *EFFORTS[1:])  # the effort "none" is "off"
DEFAULT_TOKENS = {"continuation": 200, "chat": 4096}

# The settings that are passed to `build_request` as they are, and that it checks.
REQUEST_KEYS = (*Sampling.__dataclass_fields__, "stop", "thinking_budget", "allow_control")

_CHOICES = {"mode": MODES, "thinking": THINKING}
_MAX_DEMO_VOCABULARY = 10_000

_Text = Annotated[str, "text in quotes"]
_Flag = Annotated[bool, "true or false"]
_Count = Annotated[Annotated[int, Meta(ge=1)] | None, "a whole number, 1 or more"]


@dataclass(frozen=True)
class Settings:
    """What config.toml holds. None leaves the choice to the model, the mode or the machine."""

    model: _Text = DEMO
    preset: _Text = "auto"  # for a model that `presets` lacks
    threads: _Count = None
    state_cap: Annotated[str | float, 'a size, like "10 GB"'] = "10 GB"
    theme: _Text = ""
    bell: _Flag = True
    notify: _Flag = True
    keep_working: _Flag = True
    keep_awake: _Flag = True
    presets: Annotated[dict[str, str], "a table of texts"] = field(default_factory=dict)  # by model
    panel: _Flag = True
    system_prompts: Annotated[dict[str, str], "a table of texts"] = field(default_factory=dict)

    # The rest belong to a session, which takes them from here when something is first sent in it.
    mode: Annotated[str | None, "text in quotes"] = None
    system: _Text = ""
    thinking: _Text = "default"
    max_tokens: _Count = None
    n: _Count = None
    image_tokens: _Count = None
    drop_oldest: _Flag = False  # turns, when the context is full
    request: Layer = field(default_factory=dict)  # those of REQUEST_KEYS that are set

    def __post_init__(self) -> None:
        check_fields(self)
        if self.thinking == "none":
            object.__setattr__(self, "thinking", "off")
        for key, choices in _CHOICES.items():
            value = getattr(self, key)
            if value is not None and value not in choices:
                raise UsageError(f"{key} cannot be {value!r}. {suggest(value, choices)}")
        try:
            parse_size(str(self.state_cap))
        except UsageError as error:
            raise UsageError(f"state_cap: {error}") from None
        for preset in (self.preset, *self.presets.values()):
            budget_of(preset)

    def preset_for(self, model: str) -> str:
        """The budget that was last chosen for a model, or else the default."""
        return self.presets.get(_preset_key(model), self.preset)

    def get(self, key: str) -> Any:
        """A setting by its key in config.toml. One that is not set is None, or False for a flag."""
        if key not in REQUEST_KEYS:
            return getattr(self, key)
        unset = False if getattr(Request, key, None) is False else None
        return self.request.get(key, unset)

    def changed(self, changes: Mapping[str, Any]) -> Self:
        """A copy with new values, by their keys in config.toml. A bad one raises UsageError."""
        for key in changes:
            if key not in _KEYS:
                raise UsageError(f"there is no setting {key!r}. {suggest(key, _KEYS)}")
        settings = self.of_session(changes)
        settings.build_request(None, Chat())
        return settings

    def of_session(self, own: Mapping[str, Any]) -> Self:
        """A copy with a session's own values, which were checked when they were read or set."""
        request, others = dict(self.request), {}
        for key, value in own.items():
            if key not in REQUEST_KEYS:
                others[key] = value
            elif value is None:
                request.pop(key, None)
            else:
                request[key] = value
        return replace(self, request=request, **others)

    def for_session(self) -> dict[str, Any]:
        """The settings that a session stores."""
        return {key: self.get(key) for key in _KEYS[_KEYS.index("mode") :]}

    @property
    def state_cap_bytes(self) -> int:
        return parse_size(str(self.state_cap))

    @property
    def seed(self) -> int | None:
        """The seed of a new turn, or None for that of the turn before it, or a random one."""
        return Sampling(**without_sentinels({"seed": self.get("seed")})).seed

    def build_request(self, model: Model | None = None, chat: Chat | None = None) -> Request:
        """The Request for a reply in a chat, or else in a continuation. It has no prompt."""
        defaults = vars(model.default_sampling if model else DEFAULT_SAMPLING)
        max_tokens = self.max_tokens or DEFAULT_TOKENS["chat" if chat else "continuation"]
        own = {"chat": chat is not None, "gen": max_tokens, "n": self.n}
        return build_request(defaults, self.request, own, model=model, earlier_chat=chat)


_KEYS = [*(own.name for own in fields(Settings) if own.name != "request"), *REQUEST_KEYS]


def _preset_key(model: str) -> str:
    """A model's full name, if it is there to be found."""
    with suppress(ModelError):
        return full_name(model)
    return model


def is_demo(model: Model) -> bool:
    """Whether it is the demo or a copy, whose vocabulary is in Kimi's format but far smaller."""
    tokenizer = model.tokenizer
    return tokenizer is not None and tokenizer.is_kimi and len(tokenizer) < _MAX_DEMO_VOCABULARY


def is_tuned(model: Model) -> bool:
    """Whether it is tuned to chat: it has a template or a built-in format, and is not the demo."""
    tokenizer = model.tokenizer
    if not tokenizer or is_demo(model):
        return False
    return bool(tokenizer.chat_template or built_in_format(tokenizer))


def budget_of(preset: str) -> Budget | str:
    """The budget for a `preset` setting, which is a preset's name or a size."""
    try:
        return preset if preset in PRESETS else Budget(parse_size(preset))
    except UsageError:
        hint = suggest(preset, PRESETS)
        raise UsageError(
            f'preset cannot be {preset!r}. {hint} A size, like "8 GB", works too.'
        ) from None


def open_model(name: str, settings: Settings, given: Mapping[str, Any], report: Report) -> Model:
    """Opens a model. If no budget is `given`, and that of `settings` is too small, uses auto."""
    budget = budget_of(settings.preset_for(name))
    defaults: dict[str, Any] = {"budget": budget, "threads": settings.threads}
    try:
        return Model(name, report=report, **{**defaults, **given})
    except BudgetError as error:
        if "budget" in given:
            raise
        notice = f"Using auto instead. {error}"
    model = Model(name, report=report, **{**defaults, **given, "budget": "auto"})
    model.notices.append(notice)
    return model


def config_path() -> Path:
    return config_dir() / "config.toml"


def _read_document() -> tomlkit.TOMLDocument:
    path = config_path()
    try:
        return _migrated(tomlkit.parse(read_text(path, MB) if path.is_file() else ""))
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check its folder.") from None
    except (TOMLKitError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}. Mend or delete it.") from None


def _migrated(document: tomlkit.TOMLDocument) -> tomlkit.TOMLDocument:
    """Version 1 kept the last model's budget as `preset`, where it bound every model."""
    if document.get("version") == 1:
        document["version"] = VERSION
        if "preset" in document:
            model = _preset_key(str(document.get("model", DEMO)))
            document["presets"] = {model: document.pop("preset").unwrap()}
    return document


def load_settings() -> Settings:
    values = _read_document().unwrap()
    try:
        version = values.pop("version", VERSION)
        if version != VERSION:
            raise UsageError(f"version {version!r} needs a newer k3tui.")
        return Settings().changed(values)
    except UsageError as error:
        raise UsageError(f"In {config_path()}: {error}") from None


def remember(changes: dict[str, Any]) -> None:
    """Changes only these keys, keeping the user's comments and another window's choices."""
    document = _read_document()
    for key, value in changes.items():
        if value is None:
            document.pop(key, None)
        else:
            document[key] = value
    _write_document(document)


def remember_preset(model: str, preset: str) -> None:
    """Changes the budget of one model, keeping those that another window has chosen for others."""
    document = _read_document()
    document.setdefault("presets", {})[model] = preset
    _write_document(document)


def _write_document(document: tomlkit.TOMLDocument) -> None:
    document.setdefault("version", VERSION)
    with replacing(config_path(), make_folder=True) as partial:
        partial.write_text(tomlkit.dumps(document), encoding="utf-8", errors="replace", newline="")
