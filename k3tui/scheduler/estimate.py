"""Estimates the work that jobs have left, and how long it takes in shared sweeps."""

import heapq
import statistics
import time
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import islice
from typing import NamedTuple
from weakref import WeakKeyDictionary

from k3tui.engine.sweeps import Sweep
from k3tui.generation.job import Job
from k3tui.generation.slot import Slot
from k3tui.model import Model
from k3tui.request.footprint import LONG_REPLY
from k3tui.scheduler.prefixes import CommonPrefix, find_prefixes
from k3tui.scheduler.progress import predict_encoding
from k3tui.scheduler.queue import MAX_JOBS, best_capacity
from k3tui.scheduler.states import StateManager

_SHORT_REPLY = 500  # tokens, of a chat's answer with no reasoning before it


class _Work(NamedTuple):
    """What one job has left."""

    reused: int  # positions that are computed already, or will be by another job
    prefill: int
    decode: int
    encoder_seconds: float


class _Lookup(NamedTuple):
    """What is known of a slot before it is compared with others."""

    computed: int
    shares: bool  # whether it may share a prefix
    decode: int
    guessed: bool  # whether `decode` is only a typical length


class Estimate:
    """The positions that some jobs would reuse, prefill and decode, and the seconds for all of it.

    `guessed` is True if the length of some reply is only a guess.
    """

    def __init__(
        self, model: Model, lookups: dict[Slot, _Lookup], slowdown: float, states: StateManager
    ) -> None:
        self._model = model
        self._states = states
        self._lookups = lookups
        self._slowdown = slowdown
        works = list(self._works(lookups))
        self.reused = sum(work.reused for work in works)
        self.prefill = sum(work.prefill for work in works)
        self.decode = sum(work.decode for work in works)
        self.guessed = any(lookup.guessed for lookup in lookups.values())

        context = (self.reused + self.prefill + self.decode // 2) // len(works)
        self._capacity = best_capacity(model, len(works), context)
        self._decode_seconds = cache(partial(model.predict_decoding, context=context))
        self._prefill_seconds = cache(model.predict_seconds)
        self.seconds = self._simulate(works)

    def seconds_for(self, jobs: Iterable[Job]) -> float:
        """The time if only these of its jobs were run."""
        return self._simulate(self._works([job.slot for job in jobs]))

    def check_room(self) -> None:
        """Raises the BudgetError that a run would, if the budget cannot hold the longest job."""
        slot = max(self._lookups, key=lambda slot: len(slot.ids))
        state = slot.state
        if not state:
            state = self._model.new_state()
            state.ids = slot.ids
            state.image_features.images = dict(slot.prompt.images)
        self._model.check_room(state, 0)

    def _works(self, slots: Collection[Slot]) -> Iterator[_Work]:
        """In the order in which they would start. The first slot under a prefix computes it."""
        for slot in slots:
            if not self._lookups[slot].shares:
                yield self._work(slot, 0)
        computed: set[CommonPrefix] = set()
        sharing = [slot for slot in slots if self._lookups[slot].shares]
        for group, block in self._states.sharing_groups(sharing):
            for slot, chain in find_prefixes(group, block):
                yield self._work(slot, max((p.length for p in chain if p in computed), default=0))
                computed.update(chain)

    def _work(self, slot: Slot, shared: int) -> _Work:
        lookup = self._lookups[slot]
        length, computed = _length(slot, lookup.computed), max(lookup.computed, shared)
        prefill = length - computed if computed < len(slot.prompt) else 0
        encoding = sum(predict_encoding(self._model, slot.prompt, computed).values())
        return _Work(length - prefill, prefill, lookup.decode, encoding)

    def _simulate(self, works: Iterable[_Work]) -> float:
        """Plays the Scheduler through: as one job ends, the next takes its place in the sweeps."""
        waiting = iter(works)
        seconds = 0.0
        sweeps = 0
        ends: list[int] = []  # for each job that runs, the count of sweeps at which it is done
        while True:
            joining = list(islice(waiting, self._capacity - len(ends)))
            if not joining and not ends:
                return seconds
            seconds += self._prefill(joining) + sum(work.encoder_seconds for work in joining)
            for work in joining:  # a prefill's sweep gives the first token
                heapq.heappush(ends, sweeps + max(work.decode - (1 if work.prefill else 0), 0))
            seconds += (ends[0] - sweeps) * self._decode_seconds(len(ends)) * self._slowdown
            sweeps = ends[0]
            while ends and ends[0] == sweeps:
                heapq.heappop(ends)

    def _prefill(self, joining: Sequence[_Work]) -> float:
        """Prompts share the reading of weights, but do not attend to each other as one would."""
        works = [work for work in joining if work.prefill]
        if not works:
            return 0
        apart = sum(self._prefill_seconds(_rough(w.prefill), _rough(w.reused)) for w in works)
        positions = sum(work.prefill for work in works)
        context = max(work.reused for work in works)
        return min(apart, self._prefill_seconds(_rough(positions), _rough(context)))


class Estimator:
    """Makes Estimates, and learns how long replies are and how far off the cost model is."""

    def __init__(self, model: Model, states: StateManager) -> None:
        self._model = model
        self._states = states
        self._lengths: deque[int] = deque(maxlen=MAX_JOBS)
        self._reusable: WeakKeyDictionary[Slot, int] = WeakKeyDictionary()  # of idle slots
        self._slowdown = 1.0  # the time that a token takes, over its prediction
        self._swept_at = 0.0
        self._decoded: deque[tuple[float, int, int, int]] = deque(maxlen=1000)

    def estimate(self, slots: Iterable[Slot], search_cache: bool) -> Estimate:
        self._learn_slowdown()
        lookups = {slot: self._look_up(slot, search_cache) for slot in slots}
        return Estimate(self._model, lookups, self._slowdown, self._states)

    def record_reply(self, tokens: int, finish_reason: object) -> None:
        """A reply that was cut off says only that replies can be long."""
        self._lengths.append(max(tokens, LONG_REPLY) if finish_reason == "length" else tokens)

    def started(self, slot: Slot) -> None:
        self._reusable.pop(slot, None)

    def observe(self, sweep: Sweep, slots: Collection[Slot]) -> None:
        """Notes the time from sweep to sweep, which unlike a prediction includes sampling."""
        earlier, self._swept_at = self._swept_at, time.monotonic()
        if sweep.decoding and sweep.steady and sweep.tokens:
            seconds = min(self._swept_at - earlier, 2 * sweep.seconds)  # less saves and sleep
            context = sum(len(slot.ids) for slot in slots)
            self._decoded.append((seconds, sweep.tokens, len(slots), context))

    def _learn_slowdown(self) -> None:
        sweeps = list(self._decoded)
        self._decoded.clear()
        if sweeps:
            seconds, tokens, slots, context = map(sum, zip(*sweeps, strict=True))
            at_once = round(slots / len(sweeps))
            predicted = self._model.predict_decoding(at_once, context // slots) / at_once
            self._slowdown += (seconds / tokens / predicted - self._slowdown) / 2

    def _look_up(self, slot: Slot, search_cache: bool) -> _Lookup:
        computed = self._reusable.get(slot)
        if computed is None:
            computed = int(self._states.reusable(slot, search_cache=search_cache))
            if not slot.state:
                self._reusable[slot] = computed
        decode, guessed = self._reply_length(slot, _length(slot, computed) - len(slot.prompt))
        return _Lookup(computed, self._states.can_share_prefix(slot), decode, guessed)

    def _reply_length(self, slot: Slot, generated: int) -> tuple[int, bool]:
        """The tokens that are likely to follow so many, and whether that is only a guess."""
        request, output = slot.request, slot.output
        limit = output.tokens_left + output.generated - generated
        if not (request.stop_ids or request.stop) or not (request.chat or self._lengths):
            return limit, False
        lengths = self._lengths or [LONG_REPLY if output.text.thinking else _SHORT_REPLY]
        longer = [length - generated for length in lengths if length > generated]
        likely = statistics.median_high(longer or [generated])
        return min(likely, limit), not self._lengths and likely < limit


def _length(slot: Slot, computed: int) -> int:
    """A slot's ids, with those that its checkpoint would add."""
    return max(len(slot.ids), computed + 1 if computed > len(slot.prompt) else computed)


def _rough(count: int) -> int:
    """To two figures, so that few predictions serve many jobs."""
    return round(count, 2 - len(str(count)))
