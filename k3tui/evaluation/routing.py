"""How often each expert is chosen, with what weight, and in what order."""

import os
import shutil
from pathlib import Path
from typing import Self

import msgspec
import numpy as np

from k3tui.checkpoint.archive import Archive, Arrays, write_archive
from k3tui.checkpoint.headers import DamagedError
from k3tui.errors import UsageError
from k3tui.evaluation.parts import check_complete, check_one_model
from k3tui.evaluation.shards import Shard
from k3tui.files import mode_of, replacing, sync, writing
from k3tui.model import Floats, Model

VERSION = 2
TRACE = "expert_trace.bin"
_STEPS = 1 << 24  # a weight is rounded to one of so many, so that sums are exact in any order
_USE = np.dtype("<i4, <i4")  # a layer and an expert
_USES_AT_A_TIME = 1 << 17


class _Metadata(msgspec.Struct):
    fingerprint: str
    positions: int
    # Version 1 lacks the rest.
    identity: str | None = None
    interrupted: bool = False
    ids_sha256: str | None = None
    shard: Shard | None = None


class Routing:
    """Each expert's count and summed weight, in tables with a row for each layer."""

    def __init__(self, fingerprint: str, identity: str | None, shape: tuple[int, ...]) -> None:
        self.fingerprint = fingerprint
        self.identity = identity
        self.finished = True
        self.ids_sha256: str | None = None  # of the windows, if perplexity counted it
        self.shard: Shard | None = None  # None in a file that does not say
        self.positions = 0
        self.counts = np.zeros(shape, np.int64)
        self.weights = np.zeros(shape, np.float64)

    @classmethod
    def of(cls, model: Model, shard: Shard) -> Self:
        experts = max(model.checkpoint.expert_counts)
        if not experts:
            raise UsageError(
                "This model has no experts, so there is no routing. "
                "Leave out --routing and --dump-cache-trace."
            )
        routing = cls(model.fingerprint, model.identity(), (model.config.layers, experts))
        routing.shard = shard
        return routing

    def count(self, routes: Floats) -> None:
        """Adds some positions, whose `routes` are as a routes hook receives them."""
        layers, experts, weights = _uses(routes)
        np.add.at(self.counts, (layers, experts), 1)
        np.add.at(self.weights, (layers, experts), np.rint(weights * _STEPS) / _STEPS)
        self.positions += len(routes)

    def add(self, other: "Routing") -> None:
        self.counts += other.counts
        self.weights += other.weights
        self.positions += other.positions

    @property
    def uses(self) -> int:
        return int(self.counts.sum())

    @property
    def arrays(self) -> Arrays:
        return {"counts": self.counts, "weights": self.weights}

    def save(self, path: Path) -> None:
        metadata = _Metadata(
            self.fingerprint,
            self.positions,
            self.identity,
            not self.finished,
            self.ids_sha256,
            self.shard,
        )
        write_archive(path, "routing", VERSION, metadata, self.arrays)

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            archive = Archive(path, "routing", VERSION)
            metadata = archive.metadata(_Metadata)
            counts = archive.read("counts")
            weights = archive.read("weights")
            archive.finish()
        except DamagedError as error:
            raise UsageError(f"{path} {error.reason}. Name another file.") from None
        routing = cls(metadata.fingerprint, metadata.identity, counts.shape)
        routing.finished = not metadata.interrupted
        routing.ids_sha256 = metadata.ids_sha256
        routing.shard = metadata.shard
        routing.counts = counts
        routing.weights = weights
        routing.positions = metadata.positions
        return routing


def is_finished_routing(path: Path) -> bool | None:
    """None if the file holds no routing."""
    try:
        return Routing.load(path).finished if path.is_file() else None
    except UsageError:
        return None


def merge_routing(paths: list[Path]) -> Routing:
    """The sum of some files. If one is a shard's, the other shards' must be there too."""
    whole = Routing.load(paths[0])
    models: dict[tuple[str, str | None], Path] = {}
    runs: dict[str | None, dict[Path, Shard]] = {}
    all_say_their_shard = True
    for path in paths:
        part = Routing.load(path)
        models.setdefault((part.fingerprint, part.identity), path)
        check_one_model(models)
        if not part.finished:
            raise UsageError(f"{path} was interrupted. Run its part to the end.")
        if not part.shard:
            all_say_their_shard = False
        elif part.shard.among > 1:
            runs.setdefault(part.ids_sha256, {})[path] = part.shard
        if part.ids_sha256 != whole.ids_sha256:
            whole.ids_sha256 = None
        if path != paths[0]:
            whole.add(part)
    if all_say_their_shard:
        for shards in runs.values():
            check_complete(shards)
    whole.shard = Shard() if all_say_their_shard else None
    return whole


def uses_per_position(model: Model) -> int:
    moe = model.config.moe
    layers = model.checkpoint.expert_counts[: model.config.layers]
    return moe.chosen * sum(experts > 0 for experts in layers) if moe else 0


def _uses(routes: Floats) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The layer, expert and weight of each use of an expert."""
    chosen = routes[..., 0] >= 0
    experts, weights = routes[chosen].astype(np.float64).T
    return np.nonzero(chosen)[1], experts.astype(np.intp), weights


class Trace:
    """Each use of an expert: by position, then by layer, with the router's first choice first."""

    def __init__(self, path: Path, routing_file: Path | None = None) -> None:
        """A new trace takes the mode of the `routing_file`, if that exists."""
        self.path = path
        self._mode = mode_of(routing_file) or 0o666

    @property
    def uses(self) -> int:
        return self.path.stat().st_size // _USE.itemsize if self.path.exists() else 0

    def begins_with(self, routing: Routing) -> bool:
        """Whether its first uses are those that `routing` has counted."""
        if self.uses < routing.uses:
            return False
        counts = np.zeros_like(routing.counts)
        for start in range(0, routing.uses, _USES_AT_A_TIME):
            size = min(routing.uses - start, _USES_AT_A_TIME)
            uses = np.fromfile(self.path, _USE, size, offset=start * _USE.itemsize)
            try:
                np.add.at(counts, (uses["f0"], uses["f1"]), 1)
            except IndexError:  # another model's
                return False
        return bool((counts == routing.counts).all())

    def truncate(self, uses: int) -> None:
        """Begins the file, or cuts off what a run wrote after its last save."""
        with writing(self.path):
            self.path.parent.mkdir(exist_ok=True)
            self.path.touch(self._mode)
            os.truncate(self.path, uses * _USE.itemsize)

    def append(self, routes: Floats) -> None:
        with writing(self.path), self.path.open("ab") as file:
            file.write(np.rec.fromarrays(_uses(routes)[:2], _USE).tobytes())

    def copy_from(self, other: "Trace") -> None:
        """Replaces the file at once with another's uses."""
        with writing(self.path):
            self.path.parent.mkdir(exist_ok=True)
            self.path.touch(self._mode)
        with replacing(self.path) as partial:
            shutil.copyfile(other.path, partial)

    def sync(self) -> None:
        with writing(self.path):
            sync(self.path)
