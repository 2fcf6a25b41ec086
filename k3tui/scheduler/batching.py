"""Chooses what each sweep takes: whose positions, and how many."""

from collections.abc import Callable, Collection, Iterable

from k3tui.engine.draft_context import MAX_DRAFTS
from k3tui.engine.memory import largest_fitting
from k3tui.engine.sweeps import Run, Sweep
from k3tui.generation.slot import Slot
from k3tui.model import Model
from k3tui.scheduler.states import StateManager

TURN_SECONDS = 1.0  # the shortest turn that a long prefill gets while others wait
_SHORT_PREFILL = 2 * MAX_DRAFTS  # positions that never count as a long prefill
_FAR_SHORTER = 4  # a prefill with so many times fewer positions left does not wait for another

Batch = dict[Slot, Run]


class Batcher:
    """A long prefill keeps its large chunks, since small ones read the same experts many times.

    So that it holds up no reply, its sweep pauses at a step and takes turns with the others.
    It also gives every second turn to prefills that are far shorter.
    """

    def __init__(self, model: Model, states: StateManager, chunk: int) -> None:
        self._model = model
        self._states = states
        self._chunk = chunk
        self._long = False  # whether the latest batch is a long prefill
        self._contested = False  # whether long prefills and other slots are both running
        self._uneven = False  # whether some long prefills are far shorter than another
        self._shorter_next = True
        self._owed = 0.0  # seconds that the others get before a long prefill goes on
        self._turn = TURN_SECONDS

    def choose(self, running: Collection[Slot]) -> Batch:
        long = [slot for slot in running if self._is_long(slot)]
        short = [slot for slot in running if slot not in long]
        self._long = bool(long) and (not short or self._owed <= 0)
        self._contested = bool(long and short)
        slots = self._whose_turn(long) if self._long else short
        suspended = [slot for slot in slots if slot.need_state().suspended]
        return self._resume(suspended) if suspended else self._begin(slots)

    def _whose_turn(self, long: list[Slot]) -> list[Slot]:
        """Prefills share a sweep if they can begin it together, and else alternate by length."""
        longest = max(slot.need_state().pending for slot in long)
        shorter = [slot for slot in long if slot.need_state().pending * _FAR_SHORTER <= longest]
        self._uneven = bool(shorter) and any(slot.need_state().suspended for slot in long)
        if not self._uneven:
            self._shorter_next = True
            return long
        turn = shorter if self._shorter_next else [slot for slot in long if slot not in shorter]
        self._shorter_next = not self._shorter_next
        return turn

    def turn_is_over(self, seconds: float, arrivals: bool) -> bool:
        """Whether the latest batch should pause, after so many seconds of its sweep."""
        return self._long and (self._contested or self._uneven or arrivals) and seconds > self._turn

    def observe(self, sweep: Sweep) -> None:
        if self._long:
            self._owed = min(sweep.seconds, self._turn) if self._contested else 0
        elif self._contested:
            self._owed -= sweep.seconds
            self._turn = max(sweep.seconds, TURN_SECONDS)

    def _is_long(self, slot: Slot) -> bool:
        state = slot.need_state()
        if state.pending <= _SHORT_PREFILL or state.suspended:
            return state.begun - state.computed > _SHORT_PREFILL
        limit = max(TURN_SECONDS, 2 * self._model.predict_seconds(1))
        return self._model.predict_seconds(state.pending, state.computed) > limit

    def _fits(self, *runs: Run) -> bool:
        return self._model.engine.fits(list(runs))

    def _resume(self, slots: Iterable[Slot]) -> Batch:
        batch: Batch = {}
        for slot in slots:
            state = slot.need_state()
            run = _run(slot, state.begun - state.computed)
            if not batch or self._fits(*batch.values(), run):
                batch[slot] = run
        return batch

    def _begin(self, slots: Iterable[Slot]) -> Batch:
        """Decode goes ahead of prefill, and each slot takes as many positions as still fit."""
        room = self._chunk
        ordered = sorted(slots, key=lambda slot: slot.need_state().pending)
        for slot in ordered:
            slot.snapshots = []
        if ordered[-1].decoding:  # as most sweeps are, so it is planned with one check
            batch = {slot: _run(slot, 1) for slot in ordered[:room]}
            if len(batch) == 1 or self._fits(*batch.values()):
                return batch
        batch = {}
        for slot in ordered:

            def fits(count: int, slot: Slot = slot) -> bool:
                return self._fits(*batch.values(), _run(slot, count))

            count = largest_fitting(min(slot.need_state().pending, room), fits)
            if not count and not batch:
                count = 1  # the engine will say what budget it needs
            count = self._add_snapshots(slot, count, fits)
            if count:
                batch[slot] = _run(slot, count)
                room -= count
        return batch

    def _add_snapshots(self, slot: Slot, count: int, fits: Callable[[int], bool]) -> int:
        """Returns the chunk's length, which ends at a cache point that no snapshot fits for."""
        computed = slot.need_state().computed
        for point in self._states.cache_points_before(slot, computed + count):
            snapshot = self._states.new_snapshot(slot, point)
            if not snapshot:
                return point - computed
            slot.snapshots.append(snapshot)
            if not fits(count):
                slot.snapshots.pop()
                return point - computed
        return count


def _run(slot: Slot, count: int) -> Run:
    state = slot.need_state()
    logit_rows = 1 if count == state.pending else 0
    if slot.needs_all_logits:
        logit_rows = max(state.computed + count - max(slot.scored, state.computed), logit_rows)
    deferred = slot.needs_all_logits and not slot.prefilled
    return Run(state, count, logit_rows, snapshots=slot.snapshots, deferred=deferred)
