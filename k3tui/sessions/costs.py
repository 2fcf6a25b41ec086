"""The time that a change to a conversation would cost, for the user to see beforehand."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from k3tui.catalog.names import short_name
from k3tui.chat.attachments import attach, omissions
from k3tui.images.image import Image
from k3tui.request.prompt import Prompt, format_of
from k3tui.scheduler.progress import predict_encoding, predict_prefill
from k3tui.sequences import common_length
from k3tui.sessions.context import ContextFullError, count_tokens, max_prompt, round_count, too_long
from k3tui.sessions.conversation import Conversation
from k3tui.sessions.mentions import attached, first_missing, mentioned
from k3tui.sessions.turns import Queued, Setup, Turn, context_length
from k3tui.units import format_time, plural

_SHORT_CONTEXT = 65_536  # tokens, which can all be encoded between two keys
_LONG_REPLY_SECONDS = 600  # a worst case is shown from here on
_MAX_ENCODED = 20_000  # characters of a text that is still being typed
_LAST_WORD = re.compile(r"\S{0,20}\s{0,4}\Z")
_FIRST_WORD = re.compile(r"\s{0,4}\S{0,20}")


class PrefillCost(NamedTuple):
    new: int  # positions
    reused: int
    seconds: float
    rough: bool = False  # `new` is extrapolated from the start of a long text
    dropped: int = 0  # the oldest turns that the prompt leaves out

    def __str__(self) -> str:
        tokens = f"{plural(self.new, 'new token')}, {self.reused:,} reused"
        cost = f"{tokens}, about {format_time(self.seconds)}"
        return f"Roughly {cost}" if self.rough else cost


class WorstCase(NamedTuple):
    """A reply that runs to its token limit."""

    prefill: PrefillCost
    tokens: int
    seconds_per_token: float
    reasons: bool  # whether it may begin with reasoning, which a deadline can end

    @property
    def seconds(self) -> float:
        return self.prefill.seconds + self.tokens * self.seconds_per_token


def worst_case(
    conversation: Conversation, prefill: PrefillCost, samples: int | None = None
) -> WorstCase:
    """The longest that the next reply can take after this prefill."""
    model, chat = conversation.model, conversation.setup.chat_options
    request = conversation.settings.build_request(model, chat)
    start = prefill.new + prefill.reused
    room = max(model.config.context - start, 0)
    tokens = min(request.max_tokens or room, room)
    seconds = model.predict_decoding(samples or request.n, start + tokens // 2)
    form = format_of(model, request, chat)
    return WorstCase(prefill, tokens, seconds, form is not None and form.thinking)


def message_cost(
    conversation: Conversation,
    text: str,
    setup: Setup,
    instead_of: Turn | None = None,
    images: Sequence[Image] = (),
    *,
    queued: bool = False,
    rough: bool = False,
) -> PrefillCost:
    """The cost of sending a text. If it is `queued`, a running reply computes the path first.

    If it may be `rough`, a long text is encoded whole only near the limit of a short context.
    """
    model = conversation.model
    if not text:
        return branch_cost(conversation, conversation.session.path[-1], None)
    path = conversation.path_before(instead_of)
    computed = conversation.composer.ids(path) if queued and not instead_of else None

    def cost_of(typed: str) -> PrefillCost:
        turn = conversation.compose(typed, setup, 0, instead_of, images)
        return _cost_of_path(conversation, [*path, turn], computed)

    if not rough or len(text) <= _MAX_ENCODED:
        return cost_of(text)
    start = text[:_MAX_ENCODED]
    sampled = count_tokens(model, start)
    rest = sampled * (len(text) / len(start) - 1)
    near_limit = 2 * (context_length(path) + sampled + rest) > model.config.context
    if near_limit and model.config.context <= _SHORT_CONTEXT:
        return cost_of(text)
    if sampled + rest > model.config.context:
        raise too_long(model, text)
    cost = cost_of(start)
    total = round(cost.reused + cost.new + rest)
    if total > max_prompt(model) and path and not conversation.settings.drop_oldest:
        raise ContextFullError(round_count(total), model)
    seconds = cost.seconds + predict_prefill(model, rest, cost.reused + cost.new)
    return cost._replace(new=round_count(cost.new + rest), seconds=seconds, rough=True)


def queued_cost(conversation: Conversation, prompt: Queued, ahead: Sequence[Queued]) -> PrefillCost:
    """The cost of a prompt that waits behind those `ahead`, and behind any pending reply."""
    model, session = conversation.model, conversation.session
    text = attach(prompt.text, [prompt.attached])
    queued = bool(session.pending_replies)
    cost = message_cost(conversation, text, conversation.setup, None, prompt.images, queued=queued)
    if ahead and not conversation.settings.drop_oldest:
        waiting = sum(count_tokens(model, each.attached + each.text) for each in ahead)
        if cost.reused + cost.new + waiting > max_prompt(model):
            raise ContextFullError(cost.reused + cost.new + waiting, model)
    return cost


def history_cost(conversation: Conversation) -> PrefillCost:
    """The cost of reading the conversation up to the next prompt, as far as it fits."""
    turn = conversation.dropping_oldest().compose("", conversation.setup, 0)
    return _cost_of_path(conversation, [*conversation.session.path, turn])


def reencode_cost(conversation: Conversation, setup: Setup) -> PrefillCost:
    """The cost of the whole path under another setup."""
    path = conversation.composer.reencode(conversation.session.path, setup)
    return _cost_of_path(conversation, path)


def branch_cost(conversation: Conversation, turn: Turn, place: int | None = 0) -> PrefillCost:
    """The cost of going on from so many tokens of a turn's reply, or with None, from its end."""
    start = conversation.continuable(turn, place)
    return _cost_of_path(conversation, [*conversation.path_before(turn), start])


def alternative_cost(conversation: Conversation, turn: Turn, reply: Sequence[int]) -> PrefillCost:
    """The cost of going on from a turn's prompt, with these ids as its reply so far."""
    ids = conversation.composer.ids([*conversation.path_before(turn), turn.cut(0)])
    return _cost_of_ids(conversation, [*ids, *reply])


def edit_cost(conversation: Conversation, turn: Turn, text: str) -> PrefillCost:
    """The cost of going on from `text` in place of a turn's reply."""
    edited = conversation.edited(turn, text)
    return _cost_of_path(conversation, [*conversation.path_before(turn), edited])


def _cost_of_path(
    conversation: Conversation, path: Sequence[Turn], computed: list[int] | None = None
) -> PrefillCost:
    """With the time for its images. `computed` ids stand in for what the cache holds now."""
    composer, model = conversation.composer, conversation.model
    ids = composer.ids(path)
    if computed is None:
        cost = _cost_of_ids(conversation, ids)
    else:
        reused = min(common_length(computed, ids), len(ids) - 1)
        new = len(ids) - reused
        cost = PrefillCost(new, reused, predict_prefill(model, new, reused))
    prompt = Prompt(ids, len(ids), images=composer.images(path, ids))
    encoding = sum(predict_encoding(model, prompt, cost.reused).values())
    return cost._replace(seconds=cost.seconds + encoding, dropped=path[-1].dropped)


def _cost_of_ids(conversation: Conversation, ids: list[int]) -> PrefillCost:
    match = conversation.cache.match_prefix(ids)
    new = len(ids) - match.computed
    seconds = predict_prefill(conversation.model, new or 1, match.computed)
    if new:  # a suspended sweep has done part of their work
        seconds *= (len(ids) - match.progress) / new
    return PrefillCost(new, match.computed, seconds)


def preview(
    conversation: Conversation, text: str, instead_of: Turn | None = None, *, queued: bool = False
) -> str:
    """A line that says what sending a text would cost, what it attaches, and how it joins on."""
    files = attached(text, instead_of.files if instead_of else "")
    images = conversation.images_in(text, instead_of)
    whole, setup = attach(text, [files]), conversation.setup
    cost = message_cost(conversation, whole, setup, instead_of, images, queued=queued, rough=True)
    facts = [str(cost)]
    names = mentioned(text)
    if names:
        fit = conversation.model.vision.fit
        sizes = {image.name: f" as {plural(fit(image).positions, 'token')}" for image in images}
        facts.append(f"with {', '.join(name + sizes.get(name, '') for name in names)}")
        facts += omissions(files)
        if images:
            facts.append("F5 shrinks images")
    elif text and conversation.session.path and not (files or instead_of or queued or setup.chat):
        facts.append(f"joins as “{_joined_words(conversation.session.path, text)}”")
    missing = first_missing(text)
    if missing:
        facts.append(f"@{missing} is no file")
    facts += _remarks(conversation, cost, conversation.path_before(instead_of))
    return " · ".join(facts).replace("\n", "↵")


def _remarks(conversation: Conversation, cost: PrefillCost, path: Sequence[Turn]) -> Iterator[str]:
    """The worst case if it is long, and why the history is read again if it is."""
    worst = worst_case(conversation, cost)
    bounded = worst.reasons and conversation.session.deadline
    if worst.seconds > _LONG_REPLY_SECONDS and not bounded:
        yield f"the reply at most {format_time(worst.seconds)}"
    if cost.dropped:
        yield f"without the first {plural(cost.dropped, 'turn')}"
    elif path and not conversation.composer.is_own(path[-1]):
        yield f"{short_name(conversation.model.name)} reads the history first"


def _joined_words(path: Sequence[Turn], text: str) -> str:
    """The last word of a continuation, as it runs into the first that is typed."""
    before = "".join(turn.prompt[-40:] + turn.answer[-40:] for turn in path[-2:])
    last, first = _LAST_WORD.search(before), _FIRST_WORD.match(text)
    assert last and first  # each matches the empty string
    return last[0] + first[0]
