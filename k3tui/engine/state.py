"""A State is one sequence: its ids, and its KV caches and recurrent states."""

import math
import operator
import secrets
import threading
from array import array
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from k3tui.checkpoint.network import Config, DeltaNet, Gqa, Kda, Mla
from k3tui.engine.draft_context import Coverage, DraftContext
from k3tui.engine.image_features import ImageFeatures, steps_taken
from k3tui.engine.native import Floats, ffi, floats, temporary_floats
from k3tui.errors import ContextError, StateError, UsageError

_ARRAY_NAMES = {Kda: "kda", DeltaNet: "kda", Mla: "latents", Gqa: "keys_values"}


@dataclass
class Suspended:
    """A sweep over the next `count` ids, which has come as far as `step`."""

    count: int
    step: int
    residuals: Floats
    routes: Floats  # -1 for a layer that has no experts, or has not chosen

    @classmethod
    def blank(cls, config: Config, count: int, step: int = 0, drafts: int = 0) -> Self:
        residuals = temporary_floats((count + drafts) * residual_floats(config))
        routes = np.full((count + drafts, *config.routes_shape), -1, np.float32)
        return cls(count, step, residuals, routes)


@dataclass(frozen=True)
class StateHeader:
    """A State's ids and how far they are computed, without its caches."""

    config: Config
    ids: "array[int]"  # those that are computed, or in a suspended sweep
    computed: int
    step: int  # the next step of that sweep
    has_logits: bool
    encoder_steps: dict[int, int]  # by image id, the vision encoder's steps on later images
    identity: str | None  # None in a file of an earlier release
    verified: bool

    @property
    def begun(self) -> int:
        return len(self.ids)

    @property
    def progress(self) -> float:
        """How many positions are computed, counting a suspended sweep's in part."""
        return _progress(self.config, self.computed, self.begun - self.computed, self.step)


class State:
    """A sequence in progress. Make one with `Model.new_state`.

    The first `computed` of its `ids` have been through the network.
    """

    def __init__(self, config: Config, fingerprint: str, identity: str) -> None:
        self.config = config
        self.fingerprint = fingerprint
        self.identity = identity  # of the weights that it is computed with
        # False if it goes back to a file with no identity, which is only taken to be theirs.
        self.verified = True
        self.ids: list[int] = []
        self.computed = 0
        self.logits: Floats | None = None  # those that follow the last position computed
        self.seed = new_seed()
        self.suspended: Suspended | None = None
        self.draft: DraftContext | None = None  # it affects only drafts, never the output
        self.image_features = ImageFeatures()
        self.metadata: dict[str, Any] = {}  # JSON that is saved with it
        self.attachments: dict[str, bytearray] = {}  # saved too, but too bulky for JSON
        self.counted = 0  # positions that its caches take memory for, if more than are computed
        self.sweeping = False  # changed under the lock
        self.lock = threading.RLock()
        self._clear()

    def _clear(self) -> None:
        # For each layer: its recurrent state, or its cache.
        self.memory = [floats(layer.state_floats, huge=True) for layer in self.config.attention]
        self._capacity = 0
        self._point()

    def _point(self) -> None:
        """Makes `pointers`, the C array of pointers to `memory`."""
        self.pointers = ffi.new("float *[]", [ffi.from_buffer("float[]", m) for m in self.memory])

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Locks the State against sweeps. Raises StateError if one is running over it."""
        with self.lock:
            if self.sweeping:
                raise StateError(
                    "A sweep is running over this State, so it cannot be saved, copied or changed "
                    "now. Do that at any event but Progress, or stop the job first."
                )
            yield

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Marks the State as being written by the engine, as a sweep does."""
        with self.locked():
            self.sweeping = True
        try:
            yield
        finally:
            with self.lock:
                self.sweeping = False

    @property
    def rewinds(self) -> bool:
        """Whether it can be rewound to any position. One with a recurrent state cannot."""
        return not self.config.state_floats

    @property
    def pending(self) -> int:
        """How many of its ids are not yet computed."""
        return len(self.ids) - self.computed

    @property
    def begun(self) -> int:
        """How many of its ids are computed or in a suspended sweep."""
        return self.computed + (self.suspended.count if self.suspended else 0)

    @property
    def progress(self) -> float:
        """How many positions are computed, counting a suspended sweep's in part."""
        suspended = self.suspended
        if not suspended:
            return self.computed
        return _progress(self.config, self.computed, suspended.count, suspended.step)

    def header(self) -> StateHeader:
        step = self.suspended.step if self.suspended else 0
        ids = array("q", self.ids[: self.begun])
        steps = steps_taken(self.image_features.stages(), self.ids[self.begun :])
        has_logits = self.logits is not None
        return StateHeader(
            self.config, ids, self.computed, step, has_logits, steps, self.identity, self.verified
        )

    def discard_computed(self) -> None:
        """Keeps the ids, the images and the metadata, and nothing that came from weights."""
        ids = list(self.ids)
        self.rewind(0)
        self.ids = ids
        self.image_features.begun = {}
        self.verified = True

    def rewind(self, count: int) -> None:
        """Keeps the first `count` ids, and as much as it can of what was computed from them."""
        with self.locked():
            del self.ids[count:]
            kept = min(count, self.begun)
            if kept == self.begun > 0:
                return
            self.counted = max(self.counted, self.begun)
            if self.draft:
                self.draft.rewind(kept if self.rewinds else 0)
            if not self.rewinds or not kept:
                self.computed = self.counted = 0
                self.logits = self.suspended = None
                self._clear()
                return
            if kept < self.computed:
                self.computed = kept
                self.logits = None
            self.suspended = self._shortened(kept - self.computed)
            if 2 * kept < self.counted:  # or else too little is freed to pay for the copy
                self._move_caches(kept)
                if self.draft:
                    self.draft.shrink()
                self.counted = 0

    def _shortened(self, count: int) -> Suspended | None:
        if not count or not self.suspended:
            return None
        short = Suspended.blank(self.config, count, self.suspended.step)
        short.residuals[:] = self.suspended.residuals[: len(short.residuals)]
        short.routes[:] = self.suspended.routes[:count]
        return short

    def reserve(self, positions: int) -> None:
        """Makes the caches long enough. What is not yet written takes no memory."""
        if positions > self._capacity:
            self._move_caches(positions)

    def _move_caches(self, positions: int) -> None:
        capacity = max(2 * positions, 256)
        try:
            for index, layer in enumerate(self.config.attention):
                if layer.position_floats:
                    moved = floats(capacity * layer.position_floats)
                    used = self.memory[index][: self.begun * layer.position_floats]
                    moved[: len(used)] = used
                    self.memory[index] = moved
                    self._capacity = min(self._capacity, capacity)
            self._capacity = capacity
        finally:  # the system may refuse some layer's memory
            self._point()

    def take_caches(self, source: "State") -> None:
        """Completes a snapshot by copying the KV caches of the State that it was taken from."""
        count = len(self.ids)
        self.reserve(count)
        for layer, own, other in zip(
            self.config.attention, self.memory, source.memory, strict=True
        ):
            own[: count * layer.position_floats] = other[: count * layer.position_floats]
        self.computed = count
        self.identity = source.identity
        self.verified = source.verified
        if self.draft:
            self.draft.take(source.draft, count)

    def copy_from(self, source: "State") -> None:
        begun = source.suspended
        suspended = (begun.count, begun.step) if begun else None
        self.shape_like(source.computed, source.logits is not None, suspended, source.coverage)
        self.image_features.images = dict(source.image_features.images)
        self.image_features.shape_like(source.image_features.stages())
        self.ids = list(source.ids)
        self.seed = source.seed
        self.identity = source.identity
        self.verified = source.verified
        theirs = source.arrays()
        for name, values in self.arrays().items():
            values[:] = theirs[name]

    @property
    def coverage(self) -> Coverage | None:
        return self.draft.coverage(self.begun) if self.draft else None

    def arrays(self) -> dict[str, Floats]:
        """Views of everything that the engine has written."""
        arrays = {}
        for index, layer in enumerate(self.config.attention):
            size = layer.state_floats + self.begun * layer.position_floats
            arrays[f"layers.{index}.{_ARRAY_NAMES[type(layer)]}"] = self.memory[index][:size]
        if self.logits is not None:
            arrays["logits"] = self.logits
        if self.suspended:
            size = self.suspended.count * residual_floats(self.config)
            arrays["residuals"] = self.suspended.residuals[:size]
            if self.config.moe:
                arrays["routes"] = self.suspended.routes[: self.suspended.count]
        arrays |= self.image_features.arrays()
        if self.draft:
            arrays |= self.draft.arrays(self.begun)
        return arrays

    def shape_like(
        self,
        computed: int,
        logits: bool,
        suspended: tuple[int, int] | None,
        coverage: Coverage | None,
    ) -> None:
        """Sizes a new State's `arrays`, to be filled. `suspended` is a count and a step."""
        count, step = suspended or (0, 0)
        self.reserve(computed + count)
        self.computed = computed
        self.logits = floats(self.config.vocabulary) if logits else None
        if count:
            self.suspended = Suspended.blank(self.config, count, step)
        if self.draft:
            self.draft.shape_like(coverage, self.begun)


def new_seed() -> int:
    return secrets.randbits(31)


def check_ids(ids: Iterable[int], config: Config) -> list[int]:
    """The ids as a list of ints. Raises UsageError for one outside the vocabulary."""
    checked = []
    for id_ in ids:
        if (
            isinstance(id_, bool)
            or not hasattr(id_, "__index__")
            or not 0 <= id_ < config.vocabulary
        ):
            raise UsageError(
                f"{repr(id_)[:40]} is not a token id of this model. "
                f"Its ids run from 0 to {config.vocabulary - 1}."
            )
        checked.append(operator.index(id_))
    return checked


def check_length(length: int, config: Config) -> None:
    if length > config.context:
        raise ContextError(
            f"That makes {length:,} tokens, and this model's context holds {config.context:,}. "
            "Shorten the prompt, or start afresh."
        )


def last_step(c: Config) -> int:
    """The number of the head's step. The embedding is step 0, and each layer has two."""
    return 2 * c.layers + 1


def _progress(c: Config, computed: int, suspended: int, step: int) -> float:
    """Positions computed, plus those of a suspended sweep weighted by its share of steps."""
    return computed + suspended * step / (last_step(c) + 1)


def residual_floats(c: Config) -> int:
    return (c.blocks + 1) * c.hidden


def suspended_bytes(c: Config, positions: int) -> int:
    return 4 * positions * (residual_floats(c) + math.prod(c.routes_shape))


def journal_floats(c: Config) -> int:
    """The floats that one draft's KDA inputs take until it is accepted or rejected."""
    return c.layers * c.kda.heads * (4 * c.kda.dim + 1) if c.kda else 0


def state_bytes(c: Config, context: int) -> int:
    """The memory of a State of this length, with the old copy of a cache that is growing."""
    caches = (c.position_floats + c.max_cache_floats) * context
    return 4 * (c.state_floats + caches + c.vocabulary) + 48 * context
