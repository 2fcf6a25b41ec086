"""Accounts for all of the process's memory, so that a budget holds as a cap on its RSS."""

import bisect
import gc
import math
import threading
import time
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple
from weakref import WeakSet, finalize

from k3tui import machine
from k3tui.checkpoint.network import Config
from k3tui.engine.draft_context import MAX_DRAFTS
from k3tui.engine.draft_model import DraftModel
from k3tui.engine.plan import Plan, Planner
from k3tui.engine.presets import Budget
from k3tui.engine.state import State, journal_floats, state_bytes, suspended_bytes
from k3tui.errors import BudgetError
from k3tui.system import trim_heap
from k3tui.units import GB, MB, format_size, plural

_FEW = MAX_DRAFTS + 1  # the positions of a decoding sweep with all of its drafts
MARGIN = 40 * MB  # for stacks, the tails of huge pages, and what Python takes between plans

# Needs are rounded up to these, so that the plan stays the same from one token to the next.
_CONTEXT_STEP = 256
_OVERHEAD_STEP = 16 * MB
_SMALL_SWEEP = 32 * MB  # what a sweep may take when the budget caps only weights
_MIN_SPARE = 250 * MB  # what a budget with no total leaves to the rest of the machine
_REVIEW_SECONDS = 2


class BatchShape(NamedTuple):
    """All that decides how much memory a sweep takes."""

    runs: int = 1
    positions: int = 1
    context: int = 1
    logit_rows: int = 1
    drafts: int = 0

    def rounded(self) -> "BatchShape":
        runs, positions, context, logit_rows, drafts = self
        return BatchShape(runs, positions, _round_up(context, _CONTEXT_STEP), logit_rows, drafts)


class Needs(NamedTuple):
    """The bytes that the process needs apart from weights."""

    sweep: int  # for one sweep
    kept: int  # what a plan leaves free: enough for that sweep, and for a short turn or drafts


class MemoryAccount:
    """Adds up Python's overhead, jobs, States and a sweep's needs. The rest goes to weights."""

    def __init__(
        self,
        config: Config,
        planner: Planner,
        workspace: Callable[[BatchShape], int],
        draft_model: DraftModel | None,
    ) -> None:
        self._draft_model = draft_model
        self._config = config
        self._planner = planner
        self._workspace = lru_cache(64)(workspace)
        self._states: WeakSet[State] = WeakSet()
        self._lock = threading.Lock()
        self._min_overhead = self._overhead = machine.rss()
        self._engine_bytes = 0  # of weights and workspace, when the overhead was last measured
        self._jobs: dict[int, int] = {}  # their bytes, by their `id`
        self._safe = 0  # the RSS that the machine can spare
        self._reviewed = -math.inf  # when that was last measured
        self.reservations: list[int] = []  # bytes that plans leave free, for work outside a sweep

    # ---- What is needed ----

    def measure_overhead(self, accounted: int) -> None:
        """Python's own memory is whatever is resident beyond what we have `accounted` for."""
        self._engine_bytes = accounted - self.held_by_states()
        if not self.reservations:  # or else an unknown part of them is resident, and only for now
            self._overhead = max(self._min_overhead, self._unaccounted())

    def _unaccounted(self) -> int:
        return machine.rss() - self._engine_bytes - self.held_by_states() - self.held_by_jobs()

    def _measure_freed(self) -> None:
        """Lowers the overhead by what Python has let go of since it was measured."""
        gc.collect()
        trim_heap()
        self._overhead = min(self._overhead, max(self._min_overhead, self._unaccounted()))

    @property
    def overhead_gained(self) -> int:
        """How much Python's overhead has grown since the model was opened."""
        return self._overhead - self._min_overhead

    def track_job(self, job: object, size: int) -> None:
        """Counts a job's own bytes for as long as it lives.

        The RSS does not show them while the plan's weights are yet to be read.
        """
        self._jobs[id(job)] = size
        finalize(job, self._jobs.pop, id(job))

    def held_by_jobs(self) -> int:
        """In whole megabytes, so that small jobs leave the plan as it is."""
        return sum(list(self._jobs.values())) // MB * MB

    def state_bytes(self, context: int) -> int:
        return self._state_bytes(_round_up(context, _CONTEXT_STEP))

    def _state_bytes(self, context: int) -> int:
        drafting = self._draft_model.context_bytes(context) if self._draft_model else 0
        return state_bytes(self._config, context) + drafting

    def held_by(self, state: State) -> int:
        return (
            self.state_bytes(max(state.computed, state.counted) + _FEW)
            + state.image_features.nbytes
        )

    def held_by_states(self) -> int:
        """The bytes of all live States, or of one new State if there is none."""
        return self.held_by_live_states() or self.state_bytes(1)

    def held_by_live_states(self) -> int:
        return sum(map(self.held_by, self._live())) + self.held_by_sweeps()

    def in_place_of_states(self, count: int, context: int) -> int:
        """The growth if so many States of this length took the place of those that there are."""
        return count * self.state_bytes(context) - self.held_by_states()

    def held_by_sweeps(self) -> int:
        """The bytes that live States hold for their suspended sweeps."""
        return self.growth(sum(state.begun - state.computed for state in self._live()))

    def _live(self) -> list[State]:
        with self._lock:
            return list(self._states)

    def track(self, state: State) -> None:
        """Counts the State for as long as it lives."""
        with self._lock:
            self._states.add(state)

    def untrack(self, state: State) -> None:
        with self._lock:
            self._states.discard(state)

    def workspace_bytes(self, size: BatchShape) -> int:
        return self._workspace(size.rounded())

    def sweep_bytes(self, size: BatchShape) -> int:
        """A sweep's workspace, logits and journal. Its residuals count with its States."""
        logits = self._config.vocabulary
        journal = journal_floats(self._config)
        return self.workspace_bytes(size) + 4 * (size.logit_rows * logits + size.drafts * journal)

    def growth(self, positions: int, copied: int = 0) -> int:
        """The bytes that States gain for so many new positions, and `copied` ones in snapshots."""
        caches = self._state_bytes(positions + copied) - self._state_bytes(0)
        hidden_states = self._draft_model.hidden_bytes(positions) if self._draft_model else 0
        return caches + hidden_states + suspended_bytes(self._config, positions)

    def default_workspace(self, size: BatchShape) -> int:
        return self.workspace_bytes(_default_shape(size))

    def beside_weights(self, size: BatchShape, growth: int = 0) -> int:
        """All the memory that the process needs for a sweep, apart from weights."""
        overhead = _round_up(self._overhead, _OVERHEAD_STEP) + MARGIN + self.held_by_jobs()
        return overhead + self.held_by_states() + growth + self.sweep_bytes(size)

    def needs(self, size: BatchShape, growth: int = 0) -> Needs:
        beside = self.beside_weights(size, growth)
        spare = max(self.growth(_FEW) - self.held_by_sweeps(), growth)
        kept = max(beside, self.beside_weights(_default_shape(size), spare))
        reserved = sum(self.reservations)
        return Needs(beside + reserved, kept + reserved)

    # ---- What is resident ----

    def written_by_states(self, layer: int) -> int:
        """The bytes that live States have had written to them, while a sweep is at `layer`.

        Their other pages are not resident. A sweep's residuals are working memory, and left out.
        """
        return sum(_written_bytes(state, layer) for state in self._live())

    # ---- What is allowed ----

    def cap(self, budget: Budget) -> int:
        """The budget's total, or else what the machine can spare, measured every few seconds."""
        if budget.total is not None:
            return budget.total
        if time.monotonic() > self._reviewed + _REVIEW_SECONDS:
            self._reviewed = time.monotonic()
            free = attainable()
            margin = min(max(machine.total_memory() // 10, GB), max(free // 5, _MIN_SPARE))
            safe = free - margin
            if not self._safe - margin // 4 < safe < self._safe + margin // 2:
                self._safe = safe
        return max(self._safe, 1)

    def fits(self, budget: Budget, size: BatchShape, growth: int) -> bool:
        if budget.total is None and budget.preset not in ("", "auto"):
            decoding = self.sweep_bytes(BatchShape(context=size.context))
            if self.sweep_bytes(size) + growth > decoding + _SMALL_SWEEP:
                return False
        return self.beside_weights(size, growth) + self._planner.floor <= self.cap(budget)

    def plan(self, budget: Budget, size: BatchShape, growth: int = 0) -> tuple[Plan, int]:
        """The plan for a sweep, and the RSS that it can reach, which may be over the budget."""
        return self.plan_beside(budget, self.needs(size, growth))

    def plan_beside(self, budget: Budget, needs: Needs) -> tuple[Plan, int]:
        """The plan for what `needs` leave of a budget, and the RSS that it can reach."""
        plan = self._planner.plan(self.cap(budget) - needs.kept, budget.trunk, budget.cache)
        return plan, plan.size + needs.sweep

    def ceiling(self, budget: Budget, peak: int) -> int:
        """The RSS to show as the budget, given a plan's peak."""
        if budget.total is None and (budget.trunk is not None or budget.cache is not None):
            return _round_up(peak + _SMALL_SWEEP, 10 * MB)
        return self.cap(budget)

    def min_budget(self, size: BatchShape, growth: int = 0) -> int:
        """The minimum budget for a sweep, with slack for another process's larger overhead."""
        needed = self.beside_weights(size, growth) + self._planner.floor
        return _round_up(needed + _OVERHEAD_STEP, 10 * MB)

    def _holds(self, budget: Budget, size: BatchShape, growth: int) -> bool:
        needed = self.beside_weights(size, growth) + self._planner.floor
        return needed <= self.cap(budget) or (budget.total is None and needed <= attainable())

    def fits_alone(self, budget: Budget, context: int, extra: int) -> bool:
        """Whether one State and `extra` bytes would fit, in place of all States and jobs."""
        return self._holds(budget, BatchShape(context=context), self._alone(context) + extra)

    def check_alone(self, budget: Budget, context: int, extra: int) -> None:
        """Raises BudgetError unless `fits_alone`."""
        self.check(budget, BatchShape(context=context), self._alone(context) + extra)

    def _alone(self, context: int) -> int:
        return self.in_place_of_states(1, context) - self.held_by_jobs()

    def check(self, budget: Budget, size: BatchShape, growth: int = 0) -> None:
        """Raises BudgetError unless both the budget and the machine hold the sweep."""
        if self._holds(budget, size, growth):
            return
        # Nothing is refused for memory that an earlier request has given back.
        if self._holds(budget, size, growth - _round_up(self.overhead_gained, _OVERHEAD_STEP)):
            self._measure_freed()
            if self._holds(budget, size, growth):
                return
        minimum = self.min_budget(size, growth)
        job = "this model"
        if size.positions > size.runs:
            job = f"a sweep of {plural(size.positions, 'position')} that has already begun"
        elif size.context > _CONTEXT_STEP:
            job = f"a context of {plural(size.context, 'token')}"
        if budget.total is None:
            have = f"The {format_size(attainable())} that is free"
            cure = "Close other programs."
        else:
            have = f"A budget of {format_size(budget.total)}"
            cure = f"Use --memory {minimum / GB:g}GB or a larger preset."
        raise BudgetError(
            f"{have} is too small for {job}: the least that works is {minimum / GB:g} GB.",
            minimum,
            cure,
        )

    def check_machine(self, budget: Budget, size: BatchShape) -> None:
        """Raises BudgetError if the budget's plan needs more memory than the machine has free."""
        peak = self.plan(budget, size)[1]
        if budget.total is not None and peak > attainable():
            raise BudgetError(
                f"{budget.name} would take {format_size(peak)}, and this machine has "
                f"{format_size(attainable())} free.",
                self.beside_weights(size) + self._planner.floor,
                cure="Choose a smaller preset, or auto.",
            )


def largest_fitting(limit: int, fits: Callable[[int], bool]) -> int:
    """The largest count up to `limit` that fits, or 0."""
    if limit and fits(limit):
        return limit
    return bisect.bisect_left(range(1, limit), True, key=lambda count: not fits(count))


def _written_bytes(state: State, running_layer: int) -> int:
    suspended = state.suspended
    passed = max(running_layer if state.sweeping else 0, suspended.step // 2 if suspended else 0)
    # A rewind leaves its pages resident, but a snapshot is counted before it is written.
    kept = max(state.computed, state.counted) if state.computed else 0
    floats = 0 if state.logits is None else state.config.vocabulary
    for index, layer in enumerate(state.config.attention):
        if index < passed:
            floats += layer.state_floats + max(kept, state.begun) * layer.position_floats
        elif kept:
            floats += layer.state_floats + kept * layer.position_floats
    draft = state.draft
    return 4 * floats + state.image_features.nbytes + (draft.cache_bytes if draft else 0)


def _default_shape(size: BatchShape) -> BatchShape:
    """The shape that every plan leaves room for, so that short turns and drafts unpin nothing."""
    return BatchShape(1, _FEW, size.context, _FEW, MAX_DRAFTS)


def attainable() -> int:
    """The RSS at which this process would have taken all of the free memory."""
    return machine.rss() + machine.available_memory()


def _round_up(value: int, step: int) -> int:
    return -(-value // step) * step
