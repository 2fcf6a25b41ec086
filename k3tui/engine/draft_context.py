"""A draft model's KV cache for one State, and the hidden states that wait to enter it."""

from typing import NamedTuple

from k3tui.checkpoint.draft_model import DraftCheckpoint
from k3tui.engine.native import Floats, floats

MAX_DRAFTS = 7
BACKLOG = 48  # positions that may wait uncached, so that an idle draft model is seldom read
MAX_WAITING = BACKLOG + 2 * (MAX_DRAFTS + 1)  # with the drafts of this sweep and the next


class Coverage(NamedTuple):
    """Which positions a DraftContext holds. State files store it as a list, in this order."""

    fingerprint: str  # the draft model's
    first: int
    cached_until: int


class DraftContext:
    """What a draft model knows of a State's positions, from `first` on.

    Those before `cached_until` are in the draft model's caches. The rest wait as the hidden states
    that their sweep left.

    Hidden states come only from a sweep, so positions that were computed without the draft model
    stay unknown to it. Its attention sees only distances, so it takes the text to begin at `first`.
    """

    def __init__(self, checkpoint: DraftCheckpoint, first: int = 0) -> None:
        self.checkpoint = checkpoint
        self._hidden_floats = checkpoint.config.hidden_floats
        self._cache_floats = checkpoint.config.network.max_cache_floats
        self._restart(first)

    def _restart(self, first: int) -> None:
        self.first = self.cached_until = self._hidden_start = first
        self.caches = [floats(0) for _ in range(self.checkpoint.config.network.layers)]
        self._hidden = floats(0)

    @property
    def cached(self) -> int:
        return self.cached_until - self.first

    @property
    def cache_bytes(self) -> int:
        """The bytes that the cached positions take."""
        return 4 * self.cached * self._cache_floats * len(self.caches)

    def coverage(self, end: int) -> Coverage:
        """What it holds of the positions before `end`."""
        return Coverage(
            self.checkpoint.fingerprint, min(self.first, end), min(self.cached_until, end)
        )

    def hidden_states(self, start: int, end: int) -> Floats:
        """The waiting hidden states of these positions. Empty if they are cached already."""
        count = max(end - start, 0) if start >= self.cached_until else 0
        offset = (start - self._hidden_start) * self._hidden_floats
        return self._hidden[offset:][: count * self._hidden_floats]

    def reserve(self, end: int, written: int) -> None:
        """Makes room for positions up to `end` and one block, keeping those up to `written`."""
        if (end - self._hidden_start) * self._hidden_floats > len(self._hidden):
            self._move_hidden(end, written)
        needed = (end - self.first + self.checkpoint.config.block) * self._cache_floats
        if needed > len(self.caches[-1]):
            self._move_caches(2 * needed)

    def trim(self, end: int) -> None:
        """Frees the hidden states of a long chunk once they are cached."""
        if len(self._hidden) > MAX_WAITING * self._hidden_floats:
            self._move_hidden(end, end)

    def _move_hidden(self, end: int, written: int) -> None:
        kept = self.hidden_states(self.cached_until, written)
        self._hidden = floats(max(end - self.cached_until, MAX_WAITING) * self._hidden_floats)
        self._hidden[: len(kept)] = kept
        self._hidden_start = self.cached_until

    def _move_caches(self, size: int) -> None:
        used = self.cached * self._cache_floats
        for layer, cache in enumerate(self.caches):
            moved = floats(size)
            moved[:used] = cache[:used]
            self.caches[layer] = moved

    def rewind(self, count: int) -> None:
        """Keeps the first `count` positions."""
        if count <= self.first:
            self._restart(count)
        else:
            self.cached_until = min(self.cached_until, count)
            self._move_hidden(count, count)

    def shrink(self) -> None:
        """Frees the memory of positions that have been cut."""
        self._move_caches(len(self.caches[-1]))

    def arrays(self, end: int) -> dict[str, Floats]:
        """Views of all that it holds of the positions before `end`."""
        _, first, cached_until = self.coverage(end)
        size = (cached_until - first) * self._cache_floats
        arrays = {f"drafter.layers.{n}.keys_values": c[:size] for n, c in enumerate(self.caches)}
        arrays["drafter.taps"] = self.hidden_states(cached_until, end)
        return {name: values for name, values in arrays.items() if len(values)}

    def shape_like(self, other: Coverage | None, end: int) -> None:
        """Sizes `arrays` to be filled from `other`, or starts empty if that is another model's."""
        if other and other.fingerprint == self.checkpoint.fingerprint:
            self._restart(other.first)
            self._move_caches(2 * (end - other.first) * self._cache_floats)
            self.cached_until = other.cached_until
            self._move_hidden(end, other.cached_until)
        else:
            self._restart(end)

    def take(self, source: "DraftContext | None", end: int) -> None:
        """Becomes a copy of the positions that `source` holds before `end`."""
        self.shape_like(source.coverage(end) if source else None, end)
        theirs = source.arrays(end) if source else {}
        for name, values in self.arrays(end).items():
            values[:] = theirs[name]
