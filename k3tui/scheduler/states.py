"""Where each slot's State comes from, and when it is saved: in the cache, a checkpoint or swap."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from weakref import WeakSet

from k3tui.errors import BudgetError, OutputError, StateError
from k3tui.generation.slot import Slot
from k3tui.generation.swap import SwapFile
from k3tui.model import Model, State
from k3tui.scheduler.checkpoints import Checkpoints
from k3tui.scheduler.state_cache import StateCache

_RECOMPUTED = "A job's positions must be computed again."


class StateManager:
    """Holds the one rule of what a slot reuses, which both `allocate` and estimates follow."""

    def __init__(
        self, model: Model, cache: StateCache | None, checkpoints: Checkpoints | None
    ) -> None:
        self._model = model
        self._cache = cache
        self._checkpoints = checkpoints
        self._started: WeakSet[Slot] = WeakSet()
        self._charged: WeakSet[Slot] = WeakSet()  # prefixes that a job has counted as its own work
        self._warm_cache: StateCache | None = None  # the one that may have a State in memory

    def _cache_of(self, slot: Slot) -> StateCache | None:
        return slot.cache or self._cache

    # ---- What a slot reuses ----

    def _cache_to_search(self, slot: Slot) -> StateCache | None:
        """A slot that wants something from every position skips none."""
        return None if slot.needs_all_logits or slot.has_hooks else self._cache_of(slot)

    def _starts_over(self, slot: Slot) -> bool:
        """Whether its prompt changes earlier ids of a State that could not be rewound to them."""
        return bool(slot.state and slot.prompt.start and not slot.state.begun)

    def has_checkpoint(self, slot: Slot) -> bool:
        return bool(self._checkpoints and self._checkpoints.find(slot))

    def can_share_prefix(self, slot: Slot) -> bool:
        begun = slot.state or slot.swap or slot.output.generated or self.has_checkpoint(slot)
        return not (begun or slot.has_hooks)

    def sharing_groups(self, slots: Collection[Slot]) -> list[tuple[list[Slot], int]]:
        """The groups within which slots may share prefixes, each with its block of ids.

        A session's job brings its own cache, and shares nothing with a server's clients.
        """
        of_sessions = [slot for slot in slots if slot.cache]
        others = [slot for slot in slots if not slot.cache]
        return [(of_sessions, 1), (others, self._cache.block if self._cache else 1)]

    def reusable(self, slot: Slot, *, search_cache: bool = True) -> float:
        """The positions that a slot would start with, apart from a prefix. It loads no State."""
        if slot.state and not self._starts_over(slot):
            return slot.state.header().progress
        path = slot.swap.path if slot.swap else self._checkpoints and self._checkpoints.find(slot)
        if path:
            with suppress(StateError):  # the run will say so, when it comes to this job
                return self._model.read_state_header(path).progress
        cache = self._cache_to_search(slot)
        return cache.match_prefix(slot.ids).progress if cache and search_cache else 0

    def allocate(self, slot: Slot) -> None:
        """Gives a slot the State that has come furthest. A BudgetError changes nothing."""
        if self._warm_cache and self._warm_cache is not slot.cache:
            self._warm_cache.warm = None  # the budget may not hold both
        prefix, from_prefix = slot.prefix, None
        if not slot.state:
            self._restore(slot)
        if not slot.state:
            state = self._from_cache(slot)
            if not state:
                state = from_prefix = self._from_prefix(slot)
            slot.attach(state or self._model.new_state())
        elif self._starts_over(slot) and (cached := self._from_cache(slot)):
            slot.state.copy_from(cached)  # the caller holds this State, so it is not replaced
            slot.attach(slot.state)
        if slot not in self._started:
            self._started.add(slot)
            self._compare_with_cache(slot)
            slot.cached_tokens = min(slot.need_state().computed, len(slot.prompt))
            if prefix and from_prefix and prefix not in self._charged:
                self._charged.add(prefix)
                slot.cached_tokens = prefix.cached_tokens
        if prefix:
            prefix.refcount -= 1
            slot.prefix = None

    def _compare_with_cache(self, slot: Slot) -> None:
        """Finds a new slot's branch points, and keeps its opening's entries from eviction."""
        state, cache, prompt = slot.need_state(), self._cache_of(slot), slot.prompt
        if cache and slot.cache_reply and not state.rewinds:
            cache.refresh_opening(prompt.ids, prompt.cache_points)
            slot.branch_points = cache.branch_points(prompt.ids, state.begun)

    def _restore(self, slot: Slot) -> None:
        try:
            if slot.swap:
                slot.restore(self._model.load_state(slot.swap.path))
            elif self._checkpoints and (state := self._checkpoints.load(slot)):
                slot.restore(state)
        except StateError as error:
            self._model.notices.append(f"{_RECOMPUTED} {error}")

    def _from_cache(self, slot: Slot) -> State | None:
        cache = self._cache_to_search(slot)
        return (
            cache.take(slot.ids, len(slot.prefix.prompt) if slot.prefix else 0) if cache else None
        )

    def _from_prefix(self, slot: Slot) -> State | None:
        """A copy of its prefix's State, or for the last slot that needs it, that State itself."""
        prefix = slot.prefix
        if not prefix or not prefix.state:
            return None
        state = prefix.state
        if prefix.refcount > 1:
            state = self._model.engine.copy_state(state)
        else:
            prefix.detach()
        slot.output.scores.data[:] = prefix.output.scores.data
        return state

    # ---- Freeing ----

    def swap_out(self, slot: Slot) -> None:
        """Frees a slot's State. It keeps its ids, so at worst they are computed again."""
        try:
            slot.swap = SwapFile(slot.save)
        except OutputError as error:
            self._model.notices.append(f"{_RECOMPUTED} {error}")
        slot.detach()

    def keep_warm(self, slot: Slot) -> None:
        """Leaves the State of a session's job in its cache's memory, for the next turn."""
        if slot.cache and slot.state and not slot.keep_state:
            self._warm_cache = slot.cache
            slot.cache.warm = slot.state
            slot.detach()

    # ---- Saving ----

    def cache_points_before(self, slot: Slot, end: int) -> list[int]:
        """Where the cache wants a State, if that cannot be had by rewinding a later one."""
        state, cache = slot.need_state(), self._cache_of(slot)
        if not cache or state.rewinds:
            return []
        points: list[int] = []
        for point in sorted({*slot.prompt.cache_points, *slot.branch_points}):
            previous = points[-1] if points else 0
            if state.begun < point < end and (
                point in slot.branch_points or cache.worth_saving(slot.ids[:point], previous)
            ):
                points.append(point)
        return points

    def new_snapshot(self, slot: Slot, position: int) -> State | None:
        """An empty State for a sweep to fill as it passes a position, if the budget holds one."""
        with suppress(BudgetError):
            return self._model.new_snapshot(slot.ids[:position])
        return None

    def cache_prefill(self, slot: Slot) -> None:
        """After a chunk of prefill, caches the States at the cache points that it passed."""
        state, prompt = slot.need_state(), slot.prompt
        passed, slot.snapshots = slot.snapshots, []
        cache = self._cache_of(slot)
        if not cache or state.rewinds:
            return
        continues_reply = prompt.reply_start <= slot.cached_tokens == len(prompt) - 1
        at_end = not state.pending and slot.cache_reply and not continues_reply
        if at_end or state.computed in (*prompt.cache_points, *slot.branch_points):
            passed = [*passed, state]
        for each in passed:
            cache.save(each, branch=each.computed in slot.branch_points)

    def cache_finished(self, slot: Slot) -> None:
        cache = self._cache_of(slot)
        if cache and slot.cache_reply and slot.state:
            cache.save(slot.state)

    def checkpoint(self, slots: Iterable[Slot]) -> set[Slot]:
        """Saves unfinished slots, and returns those that now have a checkpoint file."""
        saved = set()
        for slot in slots:
            try:
                if slot.hooks.before_checkpoint and (slot.state or slot.swap):
                    with slot.own_work():
                        slot.hooks.before_checkpoint()
                if self._checkpoints and self._checkpoints.save(slot):
                    saved.add(slot)
            except OutputError as error:
                slot.at_fault = False
                self._model.notices.append(f"An unfinished job was not saved. {error}")
            # From the middle of a reply, only the job itself is likely to go on.
            only_own_file = slot in saved and slot.output.generated
            cache = self._cache_of(slot)
            if cache and slot.state and slot.cache_reply and not only_own_file:
                cache.save(slot.state, interim=not slot.done)
        return saved
