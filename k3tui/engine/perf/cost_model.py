"""Predicts the time of a sweep under any plan, from rates measured on this machine."""

import copy
import math
import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple, Self

from k3tui.checkpoint.checkpoint import Checkpoint
from k3tui.checkpoint.network import Gqa
from k3tui.engine.draft_context import MAX_DRAFTS
from k3tui.engine.perf.locality import Locality
from k3tui.engine.perf.rates import Rates
from k3tui.engine.plan import Plan, Planner
from k3tui.engine.sweeps import Pairs, Sweep, pairs
from k3tui.engine.trunk import Trunk

_EMA_WEIGHT = 0.25  # the weight of the newest sweep
_SCORE_OPERATIONS = 100  # what the softmax of one score is worth
# Published for K3: the prefetch hit rate of the likeliest expert, and of all that are predicted.
_TOP_HIT_RATE = 0.92
_MEAN_HIT_RATE = 0.63
# Decode reads experts at this share of a disk's speed: its queue is short, and some are not used.
_EXPERT_DISK_SHARE = 0.8
# Misses vary from layer to layer, so reads and compute overlap only as a norm of this order says.
_OVERLAP_NORM = 3


class Drafts(NamedTuple):
    """What the cost model needs to know of a draft model."""

    acceptance: Callable[[], Sequence[float]]  # how often at least 1, 2... drafts are accepted
    size: float  # bytes of its own weights


class Prediction(NamedTuple):
    seconds: float
    compute_seconds: float
    trunk_bytes: float  # read from disk
    expert_bytes: float
    drafts: int = 0  # that each sweep would verify

    @property
    def disk_bound(self) -> bool:
        return self.seconds > 1.5 * self.compute_seconds


@dataclass
class _Ring:
    """Simulates the ring of tiles through a sweep. It fills while pinned weights are multiplied."""

    size: int
    tiles: float  # bytes a second, when reading tiles
    experts: float  # when reading experts
    together: float  # when reading both
    ahead: float = 0  # bytes in the ring
    seconds: float = 0

    def advance(self, computing: float, streamed: float = 0, urgent: float = 0) -> float:
        """Advances by `computing` seconds that use `streamed` tile bytes and `urgent` expert bytes.

        Returns the bytes of experts that the drives could have read besides.
        """
        unread = max(streamed - self.ahead, 0)
        spent = max(computing, unread / self.tiles, urgent / self.experts)
        spent = max(spent, (unread + urgent) / self.together)
        left = spent * self.together - urgent
        tiles = min(spent * self.tiles, left, self.size - self.ahead + streamed)
        self.ahead += tiles - streamed
        self.seconds += spent
        return min(spent * self.experts - urgent, left - tiles)


class CostModel:
    """Predicts the time of sweeps for one model, and learns from those that it observes."""

    def __init__(
        self, checkpoint: Checkpoint, trunk: Trunk, rates: Rates, planner: Planner
    ) -> None:
        self._planner = planner
        self._config = config = checkpoint.config
        self.rates = rates
        self.drafts: Drafts | None = None
        self._chosen = config.moe.chosen if config.moe else 0
        self._layer_bytes = [int(trunk.spans[s.start : s.stop, 2].sum()) for s in trunk.layer_tiles]
        self._median_layer_bytes = statistics.median(self._layer_bytes)
        self._experts = list(zip(checkpoint.expert_counts, checkpoint.expert_sizes, strict=True))
        self._all_experts = sum(checkpoint.expert_counts)
        moe_layers = sum(count > 0 for count in checkpoint.expert_counts)
        share = moe_layers * self._chosen / max(self._all_experts, 1)
        self.locality = Locality(share, trained=not config.synthetic)
        self._shared = [0] * config.layers  # multiplied while the experts are read
        weights = 0
        for layer, weight, _, _, tiles in trunk.matrices:
            if layer < config.layers:
                weights += math.prod(weight.shape)
            if weight.field.startswith(("moe.shared", "moe.down")):
                self._shared[layer] += int(trunk.spans[tiles.start : tiles.stop, 2].sum())
        self._expert_weights = 3 * math.prod(config.expert_shape())
        self.operations = 2 * (weights + moe_layers * self._chosen * self._expert_weights)
        self.token_bytes = sum(self._layer_bytes) + sum(self._chosen * s for _, s in self._experts)
        self._caching = {n: a for n, a in enumerate(config.attention) if a.position_floats}
        self._attending = Counter(self._caching.values())  # the layers of each kind
        indexers = [config.indexer for _ in self._caching if config.indexer]
        self._scan_operations = sum(indexer.pair_operations for indexer in indexers)
        self._scan_bytes = 4 * sum(indexer.dim for indexer in indexers)
        self._seen: Counter[str] = Counter()

    def frozen(self) -> Self:
        """A copy that later sweeps do not correct, so that its predictions can be compared."""
        frozen = copy.copy(self)
        frozen.rates = replace(self.rates)
        frozen.locality = copy.deepcopy(self.locality)
        if self.drafts:
            frozen.drafts = Drafts(list(self.drafts.acceptance()).copy, self.drafts.size)
        return frozen

    def _multiplied(self, size: int) -> float:
        """An expert's cost to multiply, in bytes loaded. MXFP4 costs more than its size."""
        return max(size, self._expert_weights) if size else 0

    def _loaded(self, used: float) -> float:
        """The bytes that a sweep loads, if it uses that share of the experts."""
        experts = sum(count * self._multiplied(size) for count, size in self._experts)
        return sum(self._layer_bytes) + used * experts

    def _loading_seconds(self, used: float, reading: bool) -> float:
        rate = self.rates.memory
        if reading and self.rates.memory_while_reading:
            rate = min(rate, self.rates.memory_while_reading)
        return self._loaded(used) / rate

    def _compute_seconds(self, positions: int, used: float, reading: bool) -> float:
        loading = self._loading_seconds(used, reading)
        return math.hypot(loading, (positions - 1) * self.operations / self.rates.arithmetic)

    def _attention_work(self, positions: int, seen: Pairs) -> tuple[int, int]:
        """The operations of all the layers' attention, and the bytes of cache that they cover."""
        operations = seen.scanned * self._scan_operations
        covered = (seen.scanned - seen.attended) * self._scan_bytes  # only scans read index keys
        for kind, layers in self._attending.items():
            attended = seen.attended
            if isinstance(kind, Gqa) and kind.window:
                attended = min(attended, positions * kind.window)
            operations += (
                layers * attended * (kind.pair_operations + _SCORE_OPERATIONS * kind.heads)
            )
            covered += layers * attended * 4 * kind.position_floats
        return operations, covered

    def _attention_seconds(self, positions: int, seen: Pairs) -> float:
        """Attention's time: memory-bound for one position, and compute-bound for many."""
        rate = self.rates.attention or self.rates.arithmetic / 2
        operations, covered = self._attention_work(positions, seen)
        return max(covered / positions / self.rates.memory, operations / rate)

    def _cached_share(self, plan: Plan) -> float:
        return plan.cached_experts / self._all_experts if self._all_experts else 1

    def predict(
        self, plan: Plan, positions: int = 1, context: int = 0, states: int = 1
    ) -> Prediction:
        """A sweep of `positions`, shared among so many States with `context` positions each."""
        rates = self.rates
        each = max(positions // states, 1)
        used = self.locality.used(each, states)
        missed = self.locality.missed(self._cached_share(plan), each, states)
        expert_bytes = missed * sum(count * size for count, size in self._experts)
        reading = plan.ring_bytes > 0 or self._is_much(expert_bytes)
        weights = self._compute_seconds(positions, used, reading)
        attention = states * self._attention_seconds(each, pairs(self._config, each, context))
        pace = weights / self._loaded(used)  # seconds a byte
        bandwidth = rates.bandwidth
        tiles = (
            bandwidth.far_tiles if plan.ring_bytes > self._median_layer_bytes else bandwidth.tiles
        )
        ring = _Ring(
            plan.ring_bytes, tiles * rates.disk, bandwidth.experts * rates.disk, rates.disk
        )
        for _ in range(2):  # the first round only finds how full the ring is when a sweep starts
            ring.seconds = rates.latency
            trunk_bytes = 0.0
            idle_before = 0.0  # what the drives could prefetch during the last layer's experts
            for layer, size in enumerate(self._layer_bytes):
                count, expert_size = self._experts[layer] if layer < len(self._experts) else (0, 0)
                late = self._shared[layer] if count else 0
                streamed = size * (1 - plan.pinned_shares[layer])
                early = max(streamed - late, 0)
                idle = ring.advance((size - late - early) * pace)
                idle += ring.advance(early * pace, early)
                if layer in self._caching:
                    idle += ring.advance(attention / len(self._caching))
                trunk_bytes += streamed
                if count:
                    read = missed * count * expert_size
                    spare = min(idle + idle_before, plan.experts_in_flight * expert_size)
                    hits = self._prefetch_hits(spare, read, used, pinned=not early)
                    multiplied = late + used * count * self._multiplied(expert_size)
                    waiting = rates.latency * ring.experts if read else 0
                    idle_before = ring.advance(
                        multiplied * pace, streamed - early, read - hits + waiting
                    )
        compute = weights + attention
        seconds = ring.seconds
        if used < _MEAN_HIT_RATE:
            seconds = max(seconds, self._overlapped(compute, expert_bytes))
        return Prediction(seconds, compute, trunk_bytes, expert_bytes)

    def _is_much(self, bytes_read: float) -> bool:
        """Whether a sweep that reads so much keeps the disk and its readers at work."""
        return bytes_read > self.token_bytes / 16

    def _overlapped(self, compute: float, expert_bytes: float) -> float:
        """The seconds of a sweep that reads experts as its routers choose them."""
        rates = self.rates
        speed = rates.expert_disk or _EXPERT_DISK_SHARE * rates.disk * rates.bandwidth.experts
        powers = compute**_OVERLAP_NORM + (expert_bytes / speed) ** _OVERLAP_NORM
        return float(powers ** (1 / _OVERLAP_NORM))

    def _prefetch_hits(self, spare: float, missed: float, used: float, pinned: bool) -> float:
        """How many of the `missed` bytes of experts are prefetched, given time to read `spare`.

        `used` is the share of the layer's experts that the sweep uses.
        """
        prefetched = min(spare, missed)
        if used > _MEAN_HIT_RATE:  # so many are used that prefetch needs no router
            return prefetched * used
        if not pinned or not prefetched:
            return 0
        rate = _TOP_HIT_RATE + prefetched / missed * (_MEAN_HIT_RATE - _TOP_HIT_RATE)
        return prefetched * min(rate * self.rates.prefetch_accuracy, 1)

    def predict_prompt(self, plan: Plan, positions: int, chunk: int, context: int = 0) -> float:
        """The seconds for so many positions, a chunk a sweep."""
        whole, rest = divmod(positions, chunk)
        middle = self.predict(plan, chunk, context + (whole - 1) * chunk // 2).seconds
        last = self.predict(plan, rest, context + whole * chunk).seconds if rest else 0
        return whole * middle + last

    def predict_pass(self, plan: Plan, blocks: int = 1) -> Prediction:
        """The cost of a draft pass for so many States, including the model's head."""
        assert self.drafts
        rates = self.rates
        own = self.drafts.size
        head = self._layer_bytes[-1]
        operations = (blocks * MAX_DRAFTS - 1) * (own + head)  # two a weight, of two bytes
        compute = math.hypot((own + head) / rates.memory, operations / rates.arithmetic)
        read = own * (1 - plan.draft_model_share) + head * (1 - plan.pinned_shares[-1])
        return Prediction(max(compute, read / rates.disk / rates.bandwidth.tiles), compute, read, 0)

    def predict_token(self, plan: Plan, context: int = 0) -> Prediction:
        """The cost of decoding one token, with the number of drafts that makes it fastest.

        It never rises with the planner's room. Each thing that a plan holds only saves time, since
        reading never speeds compute up. Where the planner trades read-ahead for pinned tiles, the
        trade is taken to lose nothing.
        """
        own = self._predict_token(plan, context)
        peaks = self._planner.earlier_peaks(plan)
        times = [self._predict_token(peak, context).seconds for peak in peaks]
        return own._replace(seconds=min([own.seconds, *times]))

    def _predict_token(self, plan: Plan, context: int) -> Prediction:
        best = self.predict(plan, 1, context)
        if not self.drafts:
            return best
        drafting = self.predict_pass(plan)[:4]
        for count, accepted in enumerate(accumulate(self.drafts.acceptance()), 1):
            sweep = self.predict(plan, 1 + count, context)
            seconds, *rest = (
                (a + b) / (1 + accepted) for a, b in zip(drafting, sweep, strict=False)
            )
            best = min(best, Prediction(seconds, rest[0], rest[1], rest[2], count))
        return best

    def observe_routing(self, sweep: Sweep, plan: Plan, cache_is_full: bool) -> None:
        """Learns the locality of routing from a whole sweep over the positions of one State."""
        used = sweep.expert_hits + sweep.expert_misses
        if not (sweep.steady and used):
            return
        if sweep.positions > 1:
            self.locality.observe_used(sweep.positions, used / self._all_experts)
        elif cache_is_full:
            self.locality.observe_missed(self._cached_share(plan), sweep.expert_misses / used)

    def observe(self, sweep: Sweep) -> None:
        """Moves the rates towards what a sweep showed."""
        compute = sweep.seconds - sweep.disk_wait_seconds
        if not sweep.steady or compute <= 0:  # filling memory takes time of its own
            return
        reading = self._is_much(sweep.bytes_read)
        if reading:
            self._learn_disk(sweep)
        if sweep.prefetches and sweep.positions == 1:
            shown = sweep.prefetch_hits / sweep.prefetches / _MEAN_HIT_RATE
            self.rates.prefetch_accuracy += _EMA_WEIGHT * (shown - self.rates.prefetch_accuracy)
        seen = Pairs(sweep.attended, sweep.scanned)
        attention = self._attention_seconds(sweep.positions, seen)
        used = (sweep.expert_hits + sweep.expert_misses) / max(self._all_experts, 1)
        share = attention / (attention + self._compute_seconds(sweep.positions, used, reading))
        if share > 0.5:  # the part that should be the larger is the one to correct
            operations, _ = self._attention_work(sweep.positions, seen)
            self._learn("attention", operations / (share * compute))
        else:
            self._learn_weights(sweep, used, (1 - share) * compute, reading)

    def _learn_disk(self, sweep: Sweep) -> None:
        rates = self.rates
        missed = sweep.expert_misses * max(size for _, size in self._experts)
        if sweep.positions == 1 and missed > sweep.bytes_read / 2:
            self._learn("expert_disk", missed / sweep.reading_seconds)
            rates.latency = min(rates.latency, sweep.disk_wait_seconds / self._config.layers)
            rates.disk = max(rates.disk, self._disk_speed(sweep))
        elif sweep.disk_wait_seconds > sweep.seconds / 4:
            self._learn("disk", self._disk_speed(sweep))
        else:  # the disk idled
            rates.disk = max(rates.disk, self._disk_speed(sweep))

    def _disk_speed(self, sweep: Sweep) -> float:
        """The drives' combined speed, as a sweep showed it, though some may have been idle."""
        bandwidth = self.rates.bandwidth
        size = max(size for _, size in self._experts)
        experts = min(sweep.expert_misses * size, sweep.bytes_read)
        tiles = (sweep.bytes_read - experts) / bandwidth.far_tiles
        return (tiles + experts / bandwidth.experts) / sweep.reading_seconds

    def _learn_weights(self, sweep: Sweep, used: float, compute: float, reading: bool) -> None:
        rates = self.rates
        # The two rates of memory may date from different loads, so the newer one bounds the other.
        if sweep.positions == 1 and reading:
            self._learn("memory_while_reading", self._loaded(used) / compute)
            rates.memory = max(rates.memory, rates.memory_while_reading)
        elif sweep.positions == 1:
            self._learn("memory", self._loaded(used) / compute)
            rates.memory_while_reading = min(rates.memory_while_reading, rates.memory)
        else:
            loading = min(self._loading_seconds(used, reading), 0.9 * compute)
            extra = math.sqrt(compute**2 - loading**2)
            self._learn("arithmetic", (sweep.positions - 1) * self.operations / extra)

    def _learn(self, name: str, rate: float) -> None:
        self._seen[name] += 1
        weight = max(1 / self._seen[name], _EMA_WEIGHT)
        known = getattr(self.rates, name) or rate
        setattr(self.rates, name, 1 / (weight / rate + (1 - weight) / known))
