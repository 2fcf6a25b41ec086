"""Encodes a request's text, ids or messages, after any history, as the ids of one sequence."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from k3tui.chat.base import ChatFormat, split_assistant_prefix
from k3tui.chat.clock import Clock
from k3tui.chat.detokenizer import Detokenizer
from k3tui.chat.formats import (
    built_in_format,
    chat_format,
    default_effort,
    thinks_by_default,
    turn_end_ids,
)
from k3tui.chat.images import image_ids
from k3tui.chat.messages import Chat, Message
from k3tui.chat.tools import compact
from k3tui.errors import UsageError
from k3tui.model import Model, check_ids, check_length
from k3tui.request.images import (
    Images,
    check_count,
    fill_placeholders,
    images_among,
    index_images,
    with_images,
)
from k3tui.request.messages import place_reasoning
from k3tui.request.request import Request
from k3tui.sequences import common_length
from k3tui.validation import wrong

MAX_TEXT_LENGTH = 8_000_000  # characters in one prompt

_notices_given: WeakKeyDictionary[Model, set[str]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Prompt:
    """Every id that comes before the first generated one."""

    ids: list[int]
    reply_start: int  # before the end, if the reply has begun: an assistant prefix, for example
    start: int = 0  # how many of the ids are kept from the history
    cache_points: Sequence[int] = ()  # positions where a later prompt is likely to diverge
    images: Images = field(default_factory=dict)
    chat: Chat | None = None
    format: ChatFormat | None = None  # of a chat
    messages: Sequence[Message] = ()  # those before the reply
    date: datetime | None = None  # the moment that a chat's format read, if it read one

    @property
    def uses_date(self) -> bool:
        return self.date is not None

    def __len__(self) -> int:
        return len(self.ids)

    def prefix(self, length: int) -> "Prompt":
        """Its first ids, as a plain prompt."""
        ids = self.ids[:length]
        points = [point for point in self.cache_points if point < length]
        return _with_images(Prompt(ids, length, cache_points=points), self.images)


@dataclass(frozen=True)
class History:
    """The sequence that a prompt continues: a State's, or the earlier turns of a session."""

    ids: list[int] = field(default_factory=list)
    reply_start: int | None = None  # of its last reply
    chat: Chat | None = None
    messages: Sequence[Message] = ()  # those before that reply
    images: Images = field(default_factory=dict)
    reply: Message | None = None  # that reply, which is otherwise parsed from its ids
    computed: int = 0  # so many of the ids cannot be taken back
    date: datetime | None = None  # that of its chat's first prompt


def encode(
    model: Model,
    request: Request,
    history: History | None = None,
    *,
    now: datetime | None = None,
    omit_date: bool = False,
    limit: int | None = None,
) -> Prompt:
    """The Prompt of a request. An empty one after a history continues the history's last reply.

    A chat's date is the request's, or else the history's, or else `now`. With none of those it is
    the present, or with `omit_date`, it is left out if the format allows that.
    A prompt that is only to be counted may have a `limit` on its ids, in place of the context.
    """
    check_count(request.images)
    history = history or History()
    max_ids = model.config.context if limit is None else limit
    items = _items(model, request, len(history.ids), max_ids)
    if items and all(isinstance(item, Message) for item in items):
        moment = request.moment or history.date or now
        clock = Clock(moment) if moment else Clock(omit_date=omit_date)
        messages = with_images(items, request.images)
        prompt = _encode_chat(model, request, messages, history, clock, max_ids)
    else:
        prompt = _encode_plain(model, request, check_ids(items, model.config), history)
    if request.tools and not prompt.chat:
        raise UsageError("Tools are for a chat. Give messages, or take out tools.")
    if limit is None:
        check_length(len(prompt), model.config)
    given = [*request.images, *(image for message in prompt.messages for image in message.images)]
    return _checked(model, prompt, index_images(model, given) | dict(history.images))


def restore_prompt(model: Model, request: Request, stored: Prompt) -> Prompt:
    """Checks a Prompt whose ids were encoded earlier, and gives it the request's chat format."""
    prompt = replace(stored, chat=request.chat, format=format_of(model, request, request.chat))
    check_length(len(prompt), model.config)
    return _checked(model, prompt, stored.images)


def format_of(model: Model, request: Request, chat: Chat | None) -> ChatFormat | None:
    return _format(model, request, chat) if chat else None


def resolve_chat(model: Model | None, chat: Chat | None) -> Chat:
    """A chat's thinking options, with the model's defaults for whatever is not stated."""
    if not model or not model.tokenizer:
        return (chat or Chat()).with_default_effort(ChatFormat.default_effort)
    # Other families think whatever their template's default is, as their saved work expects.
    template_decides = model.config.family.startswith("Qwen3.5")
    if not chat and template_decides and not thinks_by_default(model.tokenizer):
        return Chat(False, None)
    return (chat or Chat()).with_default_effort(default_effort(model.tokenizer))


def default_stop_ids(model: Model, chat: Chat | None) -> frozenset[int]:
    """The model's stop ids, and in a chat the token that ends a turn if they lack it.

    A fine-tune often keeps its base model's stop ids, and would go on to write the user's turn.
    """
    stop_ids, tokenizer = model.stop_ids, model.tokenizer
    if not tokenizer:
        return stop_ids
    turn_ends = turn_end_ids(tokenizer) if chat else []
    if stop_ids.isdisjoint(turn_ends):
        stop_ids |= {id_ for id_ in turn_ends[:1] if id_ < model.config.vocabulary}
    return (built_in_format(tokenizer) or ChatFormat).stop_ids(tokenizer, stop_ids)


def encode_text(
    model: Model, text: str, position: int, allow_control: bool, limit: int | None = None
) -> list[int]:
    """The ids of plain text that begins at `position`, after BOS if that is 0."""
    if not text:
        return []
    tokenizer = model.need_tokenizer()
    room = (model.config.context if limit is None else limit) - position
    ids = tokenizer.encode(text, allow_control=allow_control, limit=room)
    if position or ids[: len(tokenizer.bos_ids)] == tokenizer.bos_ids:
        return ids
    return tokenizer.bos_ids + ids


def check_text(characters: int) -> None:
    if characters > MAX_TEXT_LENGTH:
        raise UsageError(
            f"The prompt is over the limit of {MAX_TEXT_LENGTH:,} characters. Shorten it."
        )


def _items(model: Model, request: Request, position: int, limit: int) -> list[Any]:
    """The request's prompt as a list of ids or of Messages, which is yet to be checked."""
    prompt = request.prompt
    if isinstance(prompt, str):
        check_text(len(prompt))
        if request.chat and (prompt or request.images):
            return [Message("user", prompt)]
        return encode_text(model, prompt, position, request.allow_control, limit)
    if not isinstance(prompt, Iterable):
        raise wrong("The prompt", prompt, "text, token ids or Messages")
    return list(prompt)


def _encode_plain(model: Model, request: Request, new: list[int], history: History) -> Prompt:
    if isinstance(request.prompt, str):
        new = [id_ for image in request.images for id_ in image_ids(model, image)] + new
    elif request.images:
        new = fill_placeholders(model, new, request.images)
    ids = history.ids + new
    if not ids:
        raise UsageError("The prompt is empty. Give the model something to continue.")
    if new or history.reply_start is None:
        prompt = Prompt(ids, len(ids), chat=request.chat and resolve_chat(model, request.chat))
    else:
        prompt = Prompt(
            ids,
            history.reply_start,
            chat=history.chat,
            messages=history.messages,
            date=history.date,
        )
    return replace(prompt, start=len(history.ids), format=format_of(model, request, prompt.chat))


def _encode_chat(
    model: Model,
    request: Request,
    messages: list[Message],
    history: History,
    clock: Clock,
    limit: int,
) -> Prompt:
    chat = resolve_chat(model, request.chat or history.chat)
    form = _format(model, request, chat, clock)
    messages = place_reasoning(messages, form.tokenizer)
    _check_messages(model, request, form, messages)
    if model.config.joins_parts:
        messages = [message.joined() for message in messages]
    earlier: list[Message] = []
    kept = history.ids
    if not kept:
        encoded = form.encode_chat(messages, limit=limit)
    elif history.chat != chat or history.reply_start is None:
        was = "with another way of thinking" if history.chat else "as plain text, not as a chat"
        raise UsageError(f"That state was begun {was}. Go on in the same way, or start afresh.")
    else:
        reply = history.reply or _parse_reply(model, request, chat, kept, history.reply_start)
        kept = _without_end_token(model, chat, history)
        earlier = [*history.messages, reply]
        encoded = form.encode_follow_up(kept, history.reply_start, earlier, messages, limit=limit)
    return Prompt(
        encoded.ids,
        encoded.reply_start,
        start=common_length(kept, encoded.ids),
        cache_points=encoded.cache_points,
        chat=chat,
        format=form,
        messages=[*earlier, *split_assistant_prefix(messages)[0]],
        date=clock.now if clock.was_read else None,
    )


def _without_end_token(model: Model, chat: Chat, history: History) -> list[int]:
    """A history's ids before the end token that was drawn, since the format writes its own.

    One of the model's stop ids stays once it is computed. An end of turn that they lack is the
    format's own, so it is written again in the same place.
    """
    ids = history.ids
    if ids[-1] in model.stop_ids and len(ids) <= history.computed:
        return ids
    return ids[:-1] if ids[-1] in default_stop_ids(model, chat) else ids


def _check_messages(
    model: Model, request: Request, form: ChatFormat, messages: Sequence[Message]
) -> None:
    added_tools = [tool for message in messages for tool in message.tools]
    if added_tools and not request.tools:
        raise UsageError("A message's tools add to the request's. Put at least one in its tools.")
    texts = [text for message in messages for text in message.texts]
    texts += map(compact, [*request.tools, *added_tools])
    check_text(sum(map(len, texts)))
    images = [image for message in messages for image in message.images]
    check_count(images)
    # `config` comes first, so that a model with no vision encoder is refused for that.
    if images and model.vision.config and not form.supports_images:
        raise UsageError("This model's chat format has no place for images. Take them out.")


def _format(model: Model, request: Request, chat: Chat, clock: Clock | None = None) -> ChatFormat:
    return chat_format(
        model.need_tokenizer(),
        chat,
        allow_control=request.allow_control,
        tool_use=request.tool_use,
        encode_image=partial(image_ids, model),
        clock=clock,
        preserve_thinking=request.preserve_thinking,
        on_notice=partial(_notify_once, model),
    )


def _notify_once(model: Model, notice: str) -> None:
    """Every line of a batch and every turn of a chat would otherwise repeat a format's notice."""
    given = _notices_given.setdefault(model, set())
    if notice not in given:
        given.add(notice)
        model.notices.append(notice)


def _parse_reply(model: Model, request: Request, chat: Chat, ids: list[int], start: int) -> Message:
    """The earlier reply in `ids`, which may have called a tool even if the next one must not."""
    form = _format(model, replace(request, tool_choice="auto"), chat)
    reply = Detokenizer(form.parser(ids[:start]), default_stop_ids(model, chat))
    for id_ in ids[start:]:
        reply.push(id_)
    return Message("assistant", reply.answer, reply.reasoning, tool_calls=tuple(reply.calls))


def _checked(model: Model, prompt: Prompt, known: Images) -> Prompt:
    prompt = _with_images(prompt, known)
    check_ids((id_ for id_ in prompt.ids if id_ not in prompt.images), model.config)
    return prompt


def _with_images(prompt: Prompt, known: Images) -> Prompt:
    """Adds its images, and a cache point after the last, for another question about them."""
    images = images_among(prompt.ids, known)
    if not images:
        return prompt
    after_last = max(position for position, id_ in enumerate(prompt.ids, 1) if id_ < 0)
    return replace(prompt, images=images, cache_points=sorted({*prompt.cache_points, after_last}))
