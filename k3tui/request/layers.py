"""Merges layers of request fields, such as defaults, flags and JSON, into one checked Request.

A layer is a flat mapping with the names of `k3tui run`'s flags. None means that it has no value.
Every field of Request and of Sampling is accepted under its own name, with no code here.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any

from k3tui.chat.messages import Chat, Message
from k3tui.errors import UsageError
from k3tui.images.image import Image, Tokens
from k3tui.model import Model, check_ids
from k3tui.request.image_files import ImageFiles
from k3tui.request.messages import parse_images, parse_messages, parse_system
from k3tui.request.prompt import default_stop_ids, resolve_chat
from k3tui.request.request import DEFAULT_TOKENS, PromptInput, Request
from k3tui.sampling import Sampling, without_sentinels
from k3tui.validation import checked

Layer = Mapping[str, Any]

_Text = Annotated[str, "a string"]
_Flag = Annotated[bool, "true or false"]
_Ids = Annotated[list[int], "a list of token ids"]

# The names that are translated on the way to a Request. Those with no type have their own parser.
_TRANSLATED: dict[str, Any] = {
    "prompt": _Text,
    "ids": _Ids,
    "messages": None,
    "system": None,
    "images": None,
    "image_tokens": Tokens,
    "gen": Annotated[int, "a whole number"],
    "stop_ids": _Ids,
    "ignore_eos": _Flag,
    "greedy": _Flag,
    "chat": _Flag,
    "no_think": _Flag,
    "thinking_effort": _Text,
}
_SAMPLING = tuple(Sampling.__dataclass_fields__)
_PASSED_ON = tuple(
    name
    for name in Request.__dataclass_fields__
    if name not in (*_TRANSLATED, "max_tokens", "sampling")
)
FIELDS = (*_TRANSLATED, *_SAMPLING, *_PASSED_ON)

_RANDOM = ("temperature", "top_p", "top_k", "min_p")  # any of these ends greedy decoding
_CHAT_ONLY = (
    "system",
    "no_think",
    "thinking_effort",
    "thinking_budget",
    "preserve_thinking",
    "current_date",
)
# What an unfinished job takes a new value of. Any other field must stay as it was.
_AMENDABLE = (*_SAMPLING, "greedy", "stop", "stop_ids", "ignore_eos", "thinking_budget")


def build_request(
    *layers: Layer, model: Model | None = None, earlier_chat: Chat | None = None
) -> Request:
    """The Request that these layers ask for. A later layer wins over an earlier one.

    Without a model, it has no stop ids and reads no image files. `earlier_chat` is that of a State
    which it will continue.
    """
    fields = _typed(merge(*layers))
    chat = _chat(fields, model, earlier_chat)
    passed_on = _given(fields, *_PASSED_ON)
    if not chat:
        passed_on = {name: value for name, value in passed_on.items() if name not in _CHAT_ONLY}
    prompt = _prompt(fields)
    stop_ids = None
    if model:
        # An empty prompt continues the State's last reply, which may be a chat's.
        end_ids = default_stop_ids(model, chat if prompt else chat or earlier_chat)
        stop_ids = _stop_ids(fields, model, end_ids, end_ids)
    return Request(
        prompt=prompt,
        images=_images(fields, model),
        max_tokens=fields.get("gen", None if chat else DEFAULT_TOKENS),
        sampling=_sampling(fields, Sampling()),
        chat=chat,
        stop_ids=stop_ids,
        **passed_on,
    ).checked()


def amend_request(saved: Request, layer: Layer, model: Model) -> Request:
    """An unfinished job's Request, with the layer's sampling, stops and thinking budget.

    Any other field is refused, unless it has the value that the job was begun with.
    """
    fields = _typed(merge(layer))
    asked = replace(saved, **_given(fields, *_PASSED_ON)).checked()
    for name in fields:
        unchanged = name in _PASSED_ON and getattr(asked, name) == getattr(saved, name)
        if name not in _AMENDABLE and not unchanged:
            flag = "--json-schema" if name == "response_format" else f"--{name.replace('_', '-')}"
            raise UsageError(
                f"The saved job has begun, so its {flag} cannot change now. "
                "Leave that out, or start afresh."
            )
    end_ids = default_stop_ids(model, saved.chat)
    return replace(
        saved,
        sampling=_sampling(fields, saved.sampling),
        stop_ids=_stop_ids(fields, model, saved.stop_ids or frozenset(), end_ids),
        stop=fields.get("stop") or saved.stop,
        **_given(fields, "thinking_budget"),
    ).checked()


def resumed_request(
    saved: Request | None, layer: Layer, model: Model, earlier_chat: Chat | None
) -> Request | None:
    """The Request under which a State's unfinished job goes on, or None if a new job is asked for.

    A prompt asks for a new job, and so does another number of tokens.
    """
    if count_prompts(layer):
        return None
    fields = _typed(merge(layer))
    if _chat(fields, model, earlier_chat) not in (None, earlier_chat) or "system" in fields:
        raise UsageError("That reply has begun, so how it was asked for cannot change now.")
    if saved and fields.get("gen") in (None, saved.max_tokens):
        unchanged = dict.fromkeys(["gen", "chat", "no_think", "thinking_effort"])
        return amend_request(saved, fields | unchanged, model)
    return None


def merge(*layers: Layer) -> dict[str, Any]:
    """One layer with no None in it. A choice of sampling or thinking overrides its opposite."""
    merged: dict[str, Any] = {}
    for layer in layers:
        if _given(layer, *_RANDOM):
            merged.pop("greedy", None)
        if layer.get("thinking_effort"):
            merged.pop("no_think", None)
        merged |= _given(layer, *layer)
    return merged


def count_prompts(layer: Layer) -> int:
    """How many of `prompt`, `ids` and `messages` it gives. Images alone count as one."""
    return len(_given(layer, "prompt", "ids", "messages")) or int(bool(layer.get("images")))


def is_chat(layer: Layer) -> bool:
    return bool(layer.get("chat")) or layer.get("messages") is not None


def chat_only_fields(layer: Layer) -> list[str]:
    """The names that it gives which mean something only in a chat."""
    return [name for name, value in _given(layer, *_CHAT_ONLY).items() if value is not False]


def chooses_sampling(layer: Layer) -> bool:
    """Whether it says to decode greedily, or how to sample."""
    return bool(_given(layer, "greedy", *_RANDOM))


def _given(layer: Layer, *names: str) -> dict[str, Any]:
    return {name: layer[name] for name in names if layer.get(name) is not None}


def _typed(fields: Layer) -> dict[str, Any]:
    typed = dict(fields)
    for name, value in fields.items():
        if hint := _TRANSLATED.get(name):
            typed[name] = checked(name, value, hint)
    return typed


def _images(fields: Layer, model: Model | None) -> tuple[Image, ...]:
    given = fields.get("images") or []
    if isinstance(given, ImageFiles):
        given = given.read(model) if model else []
    return tuple(image.within(fields.get("image_tokens")) for image in parse_images(given))


def _stop_ids(
    fields: Layer, model: Model, default: frozenset[int], end_ids: frozenset[int]
) -> frozenset[int]:
    added = frozenset(check_ids(fields.get("stop_ids", ()), model.config))
    return added | (default - end_ids if fields.get("ignore_eos") else default)


def _sampling(fields: Layer, default: Sampling) -> Sampling:
    greedy = {name: getattr(Sampling, name) for name in _RANDOM}
    given = without_sentinels(_given(fields, *_SAMPLING))
    if _given(fields, *_RANDOM):
        given = greedy | {"temperature": 1.0} | given
    sampling = replace(default, **given)
    return replace(sampling, **greedy) if fields.get("greedy") else sampling


def _chat(fields: Layer, model: Model | None, earlier: Chat | None) -> Chat | None:
    if not is_chat(fields):
        return None
    chat = earlier
    if "thinking_effort" in fields:
        chat = Chat(effort=fields["thinking_effort"])
    if fields.get("no_think"):
        chat = Chat(thinking=False, effort=None)
    elif "no_think" in fields and not chat:
        chat = Chat()  # thinking is asked for, which is not every model's default
    return resolve_chat(model, chat)


def _prompt(fields: Layer) -> PromptInput:
    if not is_chat(fields):
        prompt: PromptInput = fields.get("ids", fields.get("prompt", ""))
        return prompt
    if "ids" in fields:
        raise UsageError("A chat is made of text. Give a prompt or messages, not ids.")
    system = [parse_system(fields["system"])] if "system" in fields else []
    if "messages" in fields:
        messages = system + parse_messages(fields["messages"])
        return [_shrink_images(message, fields.get("image_tokens")) for message in messages]
    if not count_prompts(fields):
        return []
    return [*system, Message("user", fields.get("prompt", ""))]


def _shrink_images(message: Message, max_tokens: int | None) -> Message:
    if not message.images:
        return message
    body = [part if isinstance(part, str) else part.within(max_tokens) for part in message.body]
    return replace(message, content=body)
