"""Rotary position embeddings (RoPE): the frequency of each pair of a head's values.

The arithmetic is decimal. Its `exp` and `ln` are correctly rounded, and so the same on every
machine, where the C library's are not.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Context, Decimal, localcontext

_EXACT = Context(prec=34)
_TURN = Decimal("6.283185307179586476925286766559006")


@dataclass(frozen=True)
class Rotation:
    rates: tuple[float, ...]  # turns a position, for each pair
    scale: float = 1.0  # of both values


def plain(dim: int, theta: float) -> Rotation:
    with localcontext(_EXACT):
        return Rotation(tuple(map(float, _rates(dim, theta))))


def llama3(dim: int, theta: float, factor: float, span: int, low: float, high: float) -> Rotation:
    """Llama 3's scaling, of pairs that turn under `high` times in `span` positions.

    Those that turn under `low` times are slowed by the whole `factor`.
    """
    with localcontext(_EXACT):
        start, end = Decimal(high), Decimal(low)
        rates = _slowed(dim, theta, factor, lambda _, rate: (span * rate - start) / (end - start))
        return Rotation(rates)


def yarn(
    dim: int,
    theta: float,
    factor: float,
    span: int,
    low: float,
    high: float,
    scale: float | None,
    truncate: bool,
) -> Rotation:
    """YaRN's scaling: as `llama3`, but the slowing is linear by pair, and values are scaled.

    With `truncate`, the ramp is widened to whole pairs.
    """
    with localcontext(_EXACT):

        def pair_that_turns(times: float) -> Decimal:
            return dim * (span / (_TURN * Decimal(times))).ln() / (2 * Decimal(theta).ln())

        first, last = pair_that_turns(high), pair_that_turns(low)
        if truncate:
            first, last = Decimal(math.floor(first)), Decimal(math.ceil(last))
        first = max(first, Decimal(0))
        length = min(last, Decimal(dim - 1)) - first or Decimal("0.001")
        rates = _slowed(dim, theta, factor, lambda pair, _: (pair - first) / length)
        return Rotation(rates, scale or float(1 + Decimal(factor).ln() / 10))


def _rates(dim: int, theta: float) -> list[Decimal]:
    return [(Decimal(theta).ln() * -2 * pair / dim).exp() / _TURN for pair in range(dim // 2)]


def _slowed(
    dim: int, theta: float, factor: float, ramp: Callable[[int, Decimal], Decimal]
) -> tuple[float, ...]:
    """The rates, each `factor` times slower where the ramp reaches 1, and unchanged up to 0."""
    rates = []
    for pair, rate in enumerate(_rates(dim, theta)):
        share = min(max(ramp(pair, rate), Decimal(0)), Decimal(1))
        rates.append(float(rate * (1 - share + share / Decimal(factor))))
    return tuple(rates)
