"""The budgets that the dial offers, all estimated at one moment, and advice on them."""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from k3tui.config import budget_of
from k3tui.model import CAPS, Model, PresetEstimate
from k3tui.units import format_size, format_time

_STOPS = 32  # budgets, spaced geometrically from the minimum to the largest that helps
_MAX_TIME_SHARE = 0.9  # a budget is recommended if it takes under this share of the time


class PresetRow(NamedTuple):
    """Presets that do the same for a model, smallest first, and the estimate of the first."""

    names: tuple[str, ...]
    estimate: PresetEstimate

    @property
    def label(self) -> str:
        first, *others = self.names
        return f"{first} to {others[-1]}" if others else first


def held(estimate: PresetEstimate) -> int:
    """Returns the bytes of weights that a budget keeps in memory."""
    return estimate.plan.pinned_bytes + estimate.plan.cache_bytes


class BudgetChoices:
    """The presets, and the `stops` that the dial turns through, after `context` tokens.

    The stops go on to the size that holds every weight, whether or not this machine has it.
    """

    def __init__(self, model: Model, context: int) -> None:
        self._model = model
        estimator = model.estimator(context)
        self.estimate = estimator.estimate
        sizes = _round_sizes(estimator.min_budget, estimator.max_budget)
        self.stops = [self.estimate(budget_of(size)) for size in sizes]
        capped = [self.estimate(name) for name in CAPS]
        auto = self.estimate("auto")
        self.presets = [*capped, auto]
        # Auto keeps its own row, since what it does follows the memory that is free.
        rows = [*_fold(capped), PresetRow((auto.preset,), auto)]
        self.rows = sorted(rows, key=lambda row: _rank(row.estimate))

    def next_stop(self, estimate: PresetEstimate, step: int) -> PresetEstimate | None:
        """Returns the stop above `estimate` if `step` is 1, or below it if -1, if there is one."""
        return _next(self.stops, estimate, step)

    def next_preset(self, estimate: PresetEstimate, step: int) -> PresetEstimate | None:
        """Returns the row after `estimate` if `step` is 1, or before it if -1, if there is one."""
        for index, row in enumerate(self.rows):
            if estimate.preset in row.names:
                is_inside = 0 <= index + step < len(self.rows)
                return self.rows[index + step].estimate if is_inside else None
        return _next([row.estimate for row in self.rows], estimate, step)

    def nearest_stop(self, estimate: PresetEstimate) -> int:
        """Returns the index of the stop that holds the closest amount of weights to `estimate`."""
        gaps = [
            (abs(held(stop) - held(estimate)), abs(stop.ceiling - estimate.ceiling))
            for stop in self.stops
        ]
        return gaps.index(min(gaps))

    def advise(self, estimate: PresetEstimate, disk_bound: bool) -> list[str]:
        """Returns a sentence for each kind of change that would beat `estimate`, if any would.

        `disk_bound` is whether the disk is measured to be the limit now.
        """
        advice = [self._advise_memory(estimate)]
        if disk_bound and estimate.prediction.disk_bound:
            if estimate.prediction.trunk_bytes and not self._model.packed:
                advice.append("`k3tui pack` takes a quarter off the trunk's reads.")
            else:
                advice.append("A copy on a second drive would share the reads: `k3tui mirror`.")
        return [sentence for sentence in advice if sentence]

    def _advise_memory(self, estimate: PresetEstimate) -> str:
        target = _MAX_TIME_SHARE * estimate.prediction.seconds
        faster = [row.estimate for row in self.rows if row.estimate.prediction.seconds < target]
        fitting = [preset for preset in faster if not preset.refusal]
        if fitting:
            return f"{fitting[-1].preset} fits, and should take {_time(fitting[-1])}."
        whole = self.stops[-1]
        if not whole.refusal or whole.prediction.seconds >= target:
            return ""
        gains = f"{format_size(whole.ceiling)} would take {_time(whole)}"
        if faster and held(faster[0]) < held(whole):
            gains = f"{format_size(faster[0].ceiling)} would take {_time(faster[0])}, and "
            gains += f"{format_size(whole.ceiling)} {_time(whole)}"
        return f"Beyond this machine, {gains}."


def _time(estimate: PresetEstimate) -> str:
    return format_time(estimate.prediction.seconds)


def _rank(estimate: PresetEstimate) -> tuple[int, int]:
    """Orders budgets by the weights they hold, since a small model's presets cap only those."""
    return held(estimate), estimate.ceiling


def _next(
    ordered: Sequence[PresetEstimate], estimate: PresetEstimate, step: int
) -> PresetEstimate | None:
    if step > 0:
        return next((other for other in ordered if _rank(other) > _rank(estimate)), None)
    return next((other for other in reversed(ordered) if _rank(other) < _rank(estimate)), None)


def _fold(presets: Sequence[PresetEstimate]) -> list[PresetRow]:
    """Gives one row to each run of presets that have the same plan."""
    rows = []
    for _, run in groupby(presets, lambda preset: (preset.plan, bool(preset.refusal))):
        same = list(run)
        rows.append(PresetRow(tuple(preset.preset for preset in same), same[0]))
    return rows


def _round_sizes(low: int, high: int) -> list[str]:
    """Returns sizes from `low` to `high` in even ratios, each rounded up to a few digits."""
    high = max(high, low)
    digits = 2 if high > 4 * low else 3
    sizes = []
    for index in range(_STOPS):
        size = round(low * (high / low) ** (index / (_STOPS - 1)))
        unit = 10 ** (len(str(size)) - digits)
        sizes.append(format_size(math.ceil(size / unit) * unit))
    return list(dict.fromkeys(sizes))
