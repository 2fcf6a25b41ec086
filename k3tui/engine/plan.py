"""Shares out the memory for weights: pinned layers, then a draft model, then cached experts."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from k3tui.checkpoint.checkpoint import Checkpoint
from k3tui.engine.tables import expert_slot_bytes
from k3tui.engine.trunk import Trunk
from k3tui.units import MB

RING_TILES = 32
MAX_RING_FACTOR = 8  # how many times wider than RING_TILES the ring may grow, on one drive
_STREAMED_RINGS = 4  # a wide ring holds at most one part in so many of what is streamed
EXPERT_BYTES_IN_FLIGHT = 160 * MB
MAX_EXPERTS_IN_FLIGHT = 32


@dataclass(frozen=True)
class Plan:
    """What stays in memory. Tuples have an item for each layer, and one for the head."""

    pinned_tiles: tuple[int, ...]  # with one more item for a draft model
    pinned_shares: tuple[float, ...]
    draft_model_share: float
    cached_experts: int  # of all layers together
    experts_in_flight: int
    pinned_bytes: int
    cache_bytes: int
    ring_bytes: int
    size: int

    @property
    def pinned_layers(self) -> int:
        return self.pinned_shares[:-1].count(1)

    @property
    def streamed_layers(self) -> int:
        return len(self.pinned_shares) - 1 - self.pinned_layers


class Planner:
    """Makes a model's Plan for any amount of memory. `floor` is the minimum that works."""

    def __init__(self, checkpoint: Checkpoint, trunk: Trunk, file_drives: Sequence[int]) -> None:
        self._filled = [
            np.cumsum(trunk.tile_memory[tiles.start : tiles.stop]) for tiles in trunk.layer_tiles
        ]
        self._own = own = checkpoint.config.layers + 1  # the layers and the head
        self._order = [*spread(own), *range(own, len(self._filled))]
        own_tiles = trunk.layer_tiles[own - 1].stop
        self.slot = max(expert_slot_bytes(checkpoint), 1)
        self._ring = max(RING_TILES * trunk.tile_bytes, 2 * int(trunk.tile_memory.max()))
        # A layer lies on one drive, so the others can work only if the ring reaches their layers.
        drives = {file_drives[file] for file in set(trunk.spans[:own_tiles, 0].tolist())}
        layer = int(np.median([filled[-1] for filled in self._filled[:own]]))
        self._ring_for_drives = len(drives) * layer if len(drives) > 1 else 0
        self.in_flight = min(max(EXPERT_BYTES_IN_FLIGHT // self.slot, 2), MAX_EXPERTS_IN_FLIGHT)
        chosen = checkpoint.config.moe.chosen if checkpoint.config.moe else 0
        self._prefetch_slots = max(chosen * 3 // 2 - self.in_flight, 0)  # extra, for prefetch

        self._own_bytes = int(trunk.tile_memory[:own_tiles].sum())
        self.trunk_bytes = int(trunk.tile_memory.sum())
        self.expert_bytes = sum(checkpoint.expert_counts) * self.slot
        self.floor = self.in_flight * self.slot + min(self._ring, self.trunk_bytes)

    def plan(self, room: float, trunk: int | None = None, cache: int | None = None) -> Plan:
        """The best use of `room`, at least the floor, with caps on the trunk and the cache."""
        room = max(room, self.floor) - self.in_flight * self.slot
        reserved = min(cache or 0, self.expert_bytes, room - min(self._ring, self.trunk_bytes))
        allowed = self.trunk_bytes if trunk is None else trunk
        if self.trunk_bytes <= min(room - reserved, allowed):
            ring = 0
            tiles = self._pin(self.trunk_bytes)
        else:
            ring = self._ring_for(room - reserved, allowed)
            free = room - reserved - ring
            if free > self._own_bytes:  # prefetched experts come before a draft model
                free = max(free - self._prefetch_slots * self.slot, self._own_bytes)
            tiles = self._pin(min(free, allowed))
        pinned = self.sizes(tiles)
        left = room - ring - sum(pinned)
        cacheable = left if cache is None else min(left, cache)
        disk_idles = sum(pinned) >= self._own_bytes and cacheable < self.expert_bytes
        prefetch_slots = 0
        if disk_idles:
            prefetch_slots = int(min((left - reserved) // self.slot, self._prefetch_slots))
        in_flight = self.in_flight + prefetch_slots
        left -= prefetch_slots * self.slot
        if cache is not None:
            left = min(left, cache)
        elif ring and trunk is None:  # less than a tile is left, and the trunk comes first
            left = 0
        cached = max(int(min(left, self.expert_bytes) // self.slot), 0)
        return Plan(
            pinned_tiles=tiles,
            pinned_shares=self.shares(tiles),
            draft_model_share=sum(pinned[self._own :]) / max(self.trunk_bytes - self._own_bytes, 1),
            cached_experts=cached,
            experts_in_flight=in_flight,
            pinned_bytes=sum(pinned),
            cache_bytes=cached * self.slot,
            ring_bytes=ring,
            size=ring + sum(pinned) + (cached + in_flight) * self.slot,
        )

    def earlier_peaks(self, plan: Plan) -> list[Plan]:
        """The smaller plans that read further ahead than `plan` does.

        More room never unpins a tile or drops an expert. But as the last of the trunk is pinned,
        the ring narrows, and a draft model takes the slots of prefetched experts.
        """
        return [
            peak
            for peak in self._peaks
            if peak.pinned_bytes <= plan.pinned_bytes
            and (
                peak.ring_bytes > plan.ring_bytes > 0
                or peak.experts_in_flight > plan.experts_in_flight
            )
        ]

    @cached_property
    def _peaks(self) -> list[Plan]:
        """The last plan before each narrowing of the ring, and the last that has a ring."""
        whole = self.trunk_bytes + self.in_flight * self.slot
        streamed = [_STREAMED_RINGS * width * self._ring for width in range(2, MAX_RING_FACTOR + 1)]
        return [self.plan(whole - size) for size in (*streamed, 1) if whole - size > self.floor]

    def sizes(self, tiles: Sequence[int]) -> list[int]:
        """The memory that so many leading tiles of each layer take."""
        return [int(f[n - 1]) if n else 0 for f, n in zip(self._filled, tiles, strict=True)]

    def shares(self, tiles: Sequence[int]) -> tuple[float, ...]:
        """The share of each layer, and of the head, that so many leading tiles are."""
        sizes = zip(self.sizes(tiles), self._filled, strict=True)
        return tuple(pinned / int(filled[-1]) for pinned, filled in sizes)[: self._own]

    def _ring_for(self, room: float, allowed: int) -> int:
        """The ring's bytes: enough to keep every drive busy, even while pinned layers compute."""
        pinned = min(room, allowed)
        streamed = self.trunk_bytes - pinned
        for_runs = min(pinned / streamed, MAX_RING_FACTOR) * self._ring
        for_runs = min(for_runs, streamed / _STREAMED_RINGS)
        wide = int(min(max(self._ring_for_drives, for_runs), room / 2))
        widths = range(2, wide // self._ring + 1)
        # It widens only by the memory gained since a width fell due, so more memory unpins nothing.
        gained = [(width - 1) * self._ring + room - self._room_for(width) for width in widths]
        return int(min((len(widths) + 1) * self._ring, self.trunk_bytes, *gained))

    def _room_for(self, width: int) -> float:
        """The least room in which `_ring_for` wants a ring that is `width` times the narrowest."""
        ring = width * self._ring
        for_runs = 0 if ring <= self._ring_for_drives else self.trunk_bytes * width / (width + 1)
        return max(for_runs, 2 * ring)

    def _pin(self, room: float) -> tuple[int, ...]:
        tiles = [0] * len(self._filled)
        for layer in self._order:
            if room <= 0:
                break
            tiles[layer] = int(np.searchsorted(self._filled[layer], room, side="right"))
            room -= int(self._filled[layer][-1])
        return tuple(tiles)


def spread(count: int) -> list[int]:
    """An order of 0..count-1 whose every prefix is spread evenly: by the bit-reversed index.

    So the disk works while pinned layers compute, and a new budget changes only the difference.
    """
    bits = count.bit_length()
    fractions = (int(f"{n:0{bits}b}"[::-1], 2) for n in range(1 << bits))
    return list(dict.fromkeys(fraction * count >> bits for fraction in fractions))
