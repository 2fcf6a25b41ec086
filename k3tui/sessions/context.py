"""Fits a turn into the model's context and the budget, without the oldest turns if need be."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from k3tui.catalog.names import short_name
from k3tui.errors import BudgetError, ContextError
from k3tui.model import Model
from k3tui.sessions.composer import Composer
from k3tui.sessions.turns import Turn
from k3tui.units import format_size

_REPLY_ROOM = 256  # tokens. With less left for the reply, a context counts as full
_MAX_COUNTED = 200_000  # characters. The tokens of a longer text are extrapolated

# Encodes a turn without so many of the oldest, or with None, without those that are out already.
Compose = Callable[[int | None], Turn]


class ContextFullError(ContextError):
    """A prompt fits only without the oldest turns."""

    def __init__(self, tokens: int, model: Model) -> None:
        size = f"about {tokens:,} tokens, of {model.config.context:,} that fit"
        super().__init__(f"The context is full: {size}, leave no room for a reply.")
        self.summary = f"Context full: {size}. Enter offers to drop turns"


def max_prompt(model: Model) -> int:
    """The length of the longest prompt that leaves room for a reply."""
    context = model.config.context
    return context - min(_REPLY_ROOM, context // 8)


def count_tokens(model: Model, text: str) -> int:
    """The tokens of a text that may be past any limit. For a very long one it is an estimate."""
    if not model.tokenizer:
        return len(text.replace(",", " ").split())
    start = text[:_MAX_COUNTED]
    return round(len(model.tokenizer.encode(start)) * len(text) / max(len(start), 1))


def round_count(tokens: float) -> int:
    """An estimate, to two figures."""
    return int(float(f"{tokens:.2g}"))


def fit_turn(
    composer: Composer, path: Sequence[Turn], text: str, compose: Compose, *, drop_oldest: bool
) -> Turn:
    """The turn with this text that follows `path`, or a ContextError with the numbers.

    If it drops turns, it frees half of what they could take, since each drop costs a full prefill.
    """
    model = composer.model

    def attempt(dropped: int | None) -> tuple[Turn | None, float]:
        with suppress(ContextError):
            turn = compose(dropped)
            return turn, len(composer.ids([*path, turn]))
        return None, math.inf

    turn, length = attempt(None)
    if length > max_prompt(model):
        out_already = composer.dropped(path)
        shortest = attempt(len(path))[1] if out_already < len(path) else length
        if shortest >= model.config.context:
            raise too_long(model, text)
        if out_already < len(path):
            if not drop_oldest:
                needed = length if turn else shortest + _history_tokens(composer, path)
                raise ContextFullError(max(int(needed), max_prompt(model)), model)
            target = min((model.config.context + shortest) / 2, max_prompt(model))
            counts = range(out_already + 1, len(path))
            more = bisect_left(counts, True, key=lambda count: attempt(count)[1] <= target)
            turn, length = attempt(counts.start + more)
    assert turn
    _check_budget(model, int(length))
    return turn


def _history_tokens(composer: Composer, path: Sequence[Turn]) -> int:
    if composer.is_own(path[-1]):
        return len(composer.ids(path))
    return count_tokens(composer.model, _text_of(path[composer.dropped(path) :]))


def _text_of(turns: Iterable[Turn]) -> str:
    return " ".join(f"{turn.prompt} {turn.answer}" for turn in turns)


def too_long(model: Model, text: str) -> ContextError:
    """The error for a text that would not fit even with nothing before it."""
    context, tokens = model.config.context, count_tokens(model, text)
    size = f"{tokens:,} tokens"
    if len(text) > _MAX_COUNTED:
        size = f"roughly {round_count(tokens):,} tokens"
    elif tokens < context:
        size += " and what goes with them"
    return ContextError(
        f"Too long: {size}, of {context:,} that fit in {short_name(model.name)}.",
        cure="Send less, or choose another model with F6.",
    )


def _check_budget(model: Model, length: int) -> None:
    try:
        model.check_spare(model.engine.account.in_place_of_states(1, length))
    except BudgetError as error:
        raise ContextError(
            f"Too long for the memory: {length:,} tokens need {format_size(error.min_budget)}.",
            cure="Send less, or raise the budget with F2.",
        ) from None
