"""The slots that wait for their turn, and how many can run at once."""

from collections import OrderedDict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from weakref import WeakSet

from k3tui.errors import BudgetError
from k3tui.generation.slot import Slot, SlotStatus
from k3tui.model import Model
from k3tui.request.footprint import LONG_REPLY
from k3tui.scheduler.prefixes import share_prefixes
from k3tui.scheduler.states import StateManager

MAX_JOBS = 64  # at once
_NEARLY_AS_FAST = 0.9  # no job is kept waiting for a smaller gain than this leaves


class SlotQueue:
    def __init__(self, model: Model, states: StateManager) -> None:
        self._model = model
        self._states = states
        self.waiting: OrderedDict[Slot, None] = OrderedDict()
        self._prefixes: WeakSet[Slot] = WeakSet()  # those that have started
        self._capacity = 1
        self._out_of_memory = False  # so none starts until one has left

    def add(self, slots: Sequence[Slot], running: Collection[Slot]) -> None:
        sharing = dict.fromkeys(
            slot for slot in slots if not slot.prefix and self._states.can_share_prefix(slot)
        )
        others = [slot for slot in slots if slot not in sharing]
        self.waiting.update(dict.fromkeys(others))
        for group, block in self._states.sharing_groups(sharing):
            self.waiting.update(dict.fromkeys(share_prefixes(group, block)))
        self._prefixes.update(
            prefix for slot in slots for prefix in slot.prefixes() if prefix.state
        )
        contexts = [_final_context(slot) for slot in (*running, *self.waiting)]
        self._capacity = best_capacity(self._model, len(contexts), sum(contexts) // len(contexts))

    def remove(self, slots: Collection[Slot]) -> None:
        """For slots that have finished or been cancelled, whether or not they were waiting."""
        for slot in slots:
            self.waiting.pop(slot, None)
        self._out_of_memory = False

    def idle_with_work(self) -> list[Slot]:
        """The slots that are not running, and yet have computed positions to lose."""
        return [*self._held_prefixes(), *(slot for slot in self.waiting if slot.swap)]

    def admit(self, running: Collection[Slot]) -> Iterator[Slot]:
        """Gives States to the slots that can start, or else to the prefixes that they wait for.

        The caller adds each to `running` before it takes the next.
        """
        if running and (self._out_of_memory or len(running) >= self._capacity):
            return
        room = self._capacity - len(running) - len(self._held_prefixes())
        for slot in list(islice(self.waiting, max(room, 0 if running else 1))):
            first = [slot, *(prefix for prefix in slot.prefixes() if not prefix.done)][-1]
            if first in running:
                continue
            with first.own_work():
                try:
                    self._start(first, alone=not running)
                except BudgetError:
                    if not running:
                        raise
                    self._out_of_memory = True
                    return
            if first.is_prefix:
                self._prefixes.add(first)
            self.waiting.pop(first, None)
            yield first

    def make_room(self, running: Collection[Slot]) -> list[Slot] | None:
        """Preempts the slot that started last, or else drops prefixes.

        Returns the slots that it preempted, or None if it could free nothing.
        """
        self._out_of_memory = True
        candidates = [slot for slot in running if not slot.keep_state]
        if len(running) > 1 and candidates:
            slot = candidates[-1]
            self._states.swap_out(slot)
            slot.status = SlotStatus.WAITING
            self.waiting[slot] = None
            self.waiting.move_to_end(slot, last=False)
            return [slot]
        return [] if self._drop_prefixes() else None

    def _held_prefixes(self) -> list[Slot]:
        return [prefix for prefix in self._prefixes if prefix.done and prefix.state]

    def _drop_prefixes(self) -> bool:
        """Frees their States, for a budget that holds only one. False if there were none."""
        held = self._held_prefixes()
        for prefix in held:
            prefix.detach()
        return bool(held)

    def _start(self, slot: Slot, alone: bool) -> None:
        if alone and self._held_prefixes():
            with suppress(BudgetError):
                self._states.allocate(slot)
            if not slot.state:
                self._drop_prefixes()
        self._states.allocate(slot)
        if alone:  # so that what cannot fit is refused now, and not after hours
            self._model.check_room(slot.need_state(), _score_bytes_to_come(slot))


def _score_bytes_to_come(slot: Slot) -> int:
    if slot.request.logprobs is None:
        return 0
    scores = slot.output.scores
    return max(len(slot.prompt) - slot.prompt.start - len(scores), 0) * scores.token_bytes


def _final_context(slot: Slot) -> int:
    return len(slot.ids) + min(slot.output.tokens_left, LONG_REPLY)


def best_capacity(model: Model, jobs: int, context: int) -> int:
    """How many jobs to run at once. Each State takes memory that could pin layers instead."""
    if jobs == 1:
        return 1
    limit = max(model.states_that_fit(context, MAX_JOBS), 1)
    counts = range(1, min(limit, jobs) + 1)
    speeds = {count: count / model.predict_decoding(count, context) for count in counts}
    best = max(count for count in counts if speeds[count] >= _NEARLY_AS_FAST * max(speeds.values()))
    return limit if best == jobs else best  # the surplus is room for prefixes
