"""Makes a mirror of as much of a model as fits on a drive, the most-read bytes first."""

import shutil
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from k3tui.awake import keep_awake
from k3tui.catalog.pack_location import find_pack
from k3tui.catalog.sums import identity_of
from k3tui.checkpoint.checkpoint import Checkpoint, read_span
from k3tui.engine.memory import largest_fitting
from k3tui.engine.native import ALIGNMENT
from k3tui.engine.plan import spread
from k3tui.engine.trunk import Trunk, aligned_sizes, cut_trunk
from k3tui.errors import OutputError, UsageError
from k3tui.files import (
    drive_of,
    free_space,
    nearest_existing,
    remove_partials,
    supports_sparse_files,
    writing,
)
from k3tui.locks import locked
from k3tui.reporter import Report, Reporter
from k3tui.storage.mirror_records import (
    Mirror,
    known_mirrors,
    managed_folder,
    read_contents,
    write_contents,
)
from k3tui.storage.mirrors import (
    Original,
    candidates,
    compare,
    originals,
    shares_held,
    verified_copies,
)
from k3tui.storage.opening import open_checked_pack
from k3tui.storage.ranges import Ranges, blocks, length, merged, without
from k3tui.system import allow_holes, drop_cached_pages, sync_descriptor
from k3tui.units import format_size

_BLOCK = 8 << 20
_BATCH = 32  # blocks: all that is ever in the page cache, and all that a stop can cost
_LEFT_FREE = 0.05  # of the drive: a full one is slow, and other programs need room too
_NOTHING = merged([])

Spans = NDArray[np.int64]  # rows of (file, offset, size)
RangesByFile = dict[Original, Ranges]


class MirrorUsage(NamedTuple):
    """How much of a model a mirror holds, counting only what equals the originals."""

    folder: Path
    size: int
    trunk_share: float
    expert_share: float


def list_mirrors(checkpoint: Checkpoint, reporter: Reporter) -> list[MirrorUsage]:
    """What each recorded mirror holds. Any comparison that is unfinished is finished first."""
    trunk = _default_trunk(checkpoint, reporter)
    copies = verified_copies(checkpoint, trunk, [], reporter)
    usages = []
    for folder in known_mirrors(checkpoint):
        there = [copy for copy in copies if copy.mirror == folder]
        shares = shares_held(there, [trunk.spans, np.concatenate(checkpoint.experts)])
        usages.append(MirrorUsage(folder, sum(length(copy.ranges) for copy in there), *shares))
    return usages


def _default_trunk(checkpoint: Checkpoint, reporter: Reporter) -> Trunk:
    """The trunk from the model's pack, or from its shards if it has never been packed.

    A pack on an unplugged drive is an error, or else its copy would be deleted as unused.
    """
    pack = find_pack(checkpoint)
    if not pack:
        return cut_trunk(checkpoint)
    return open_checked_pack(checkpoint, identity_of(checkpoint, reporter.progress), pack, reporter)


def usable_space(folder: Path) -> int:
    """The bytes that a mirror in this folder may take by default."""
    total = shutil.disk_usage(nearest_existing(folder)).total
    return max(free_space(folder) - int(_LEFT_FREE * total), 0)


@keep_awake()
def make_mirror(
    checkpoint: Checkpoint, folder: Path, size: int | None, reserved: int, reporter: Reporter
) -> None:
    """Grows or shrinks a mirror to `size`, or else to all that fits with `reserved` bytes free."""
    trunk = _default_trunk(checkpoint, reporter)
    on_drive = _originals_on_drive(checkpoint, trunk, folder, reporter)
    reporter = reporter.without_notices()  # `list_mirrors` gives those that still hold afterwards
    mirror = known_mirrors(checkpoint).get(folder.resolve()) or Mirror.new(checkpoint, folder)
    managed = managed_folder(checkpoint, Path(mirror.folder))
    with locked(managed, f"writing the mirror {folder}"), writing(managed):
        remove_partials(managed)
        read_contents(managed)  # raises for a mirror from a newer k3tui, which must stay as it is
        for _ in range(2):  # a copy that turns out to differ is written once more
            found = candidates(checkpoint, trunk, mirror, reporter)
            own = [c for c in found if c.path.is_relative_to(managed) and not c.comparison.differs]
            others = [c for c in found if not c.path.is_relative_to(managed)]
            user_copies = {c.original: c.ranges for c in compare(mirror, others, reporter)}
            writer = _Writer(managed, {c.original: c.ranges for c in own})
            if size is None:
                room = writer.size + max(usable_space(folder) - reserved, 0)
            else:
                room = min(size, writer.size + free_space(folder))
            sparse = supports_sparse_files(managed)
            wanted = _choose(checkpoint, trunk, user_copies | on_drive, room, sparse)
            if not wanted and not user_copies:
                raise OutputError(
                    f"A mirror in {folder} could take only {format_size(room)}, which is less "
                    "than a tile. Make room there, or give a larger --size."
                )
            mirror.save()
            writer.write(wanted, _by_file(_aligned(trunk, trunk.spans)), reporter.progress)
            found = candidates(checkpoint, trunk, mirror, reporter)
            compare(mirror, found, reporter)
            if not any(c.comparison.differs for c in found if c.path.is_relative_to(managed)):
                return
    raise OutputError(f"Twice, {managed} did not read back as it was written. Check that drive.")


def _originals_on_drive(
    checkpoint: Checkpoint, trunk: Trunk, folder: Path, reporter: Reporter
) -> RangesByFile:
    """The files that a mirror can skip, since they are on its drive. If all are, it skips none."""
    files = originals(checkpoint, trunk)
    on_drive = [original for original in files if drive_of(original.path) == drive_of(folder)]
    if len(on_drive) < len(files):
        return {original: merged([0, original.path.stat().st_size]) for original in on_drive}
    if folder.resolve() == checkpoint.folder.resolve():
        raise UsageError(f"{folder} is the model's own folder. Name one on another drive.")
    reporter.notice(f"{folder} is on the model's own drive, where a mirror gains nothing.")
    return {}


def _choose(
    checkpoint: Checkpoint, trunk: Trunk, present: RangesByFile, room: int, sparse: bool
) -> RangesByFile:
    """The most-read ranges that fit in `room`, leaving out those `present` on that drive.

    Without `sparse` files, a copy takes room up to its last byte, so each is a prefix.
    """
    files = {original.file: original for original in originals(checkpoint, trunk)}
    spans = _aligned(trunk, np.concatenate(list(_by_priority(checkpoint, trunk))))
    if not sparse:  # the pack, and then the same share of the start of each shard
        depths = spans[:, 1] / _sizes(trunk)[spans[:, 0]]
        spans = spans[np.lexsort((depths, spans[:, 0] < len(checkpoint.paths)))]

    def first(count: int) -> RangesByFile:
        chosen = {}
        for file, ranges in _by_file(spans[:count]).items():
            missing = without(ranges, present.get(files[file], _NOTHING))
            if len(missing):
                chosen[files[file]] = missing if sparse else merged([0, ranges.max()])
        return chosen

    return first(largest_fitting(len(spans), lambda count: _total_bytes(first(count)) <= room))


def _total_bytes(files: RangesByFile) -> int:
    return sum(map(length, files.values()))


def _by_priority(checkpoint: Checkpoint, trunk: Trunk) -> Iterator[Spans]:
    """The trunk's tiles and then the experts, in the order that a mirror should take them.

    Every prefix of that order is spread evenly over the layers, so both drives always have work.
    """
    yield trunk.spans[spread(len(trunk.spans))]
    layers = [layer for layer in checkpoint.experts if len(layer)]
    if layers:
        # A layer's experts go in the order of their file, so that the ranges are few and long.
        experts = [layer[np.lexsort((layer[:, 0, 1], layer[:, 0, 0]))] for layer in layers]
        shares = np.concatenate([np.arange(len(layer)) / len(layer) for layer in layers])
        yield np.concatenate(experts)[np.argsort(shares, kind="stable")].reshape(-1, 3)


def _sizes(trunk: Trunk) -> NDArray[np.int64]:
    return np.array([path.stat().st_size for path in trunk.paths])


def _aligned(trunk: Trunk, spans: Spans) -> Spans:
    """The spans widened to whole aligned blocks, as the engine's direct reads are."""
    spans = spans[spans[:, 2] > 0]
    files = spans[:, 0]
    starts = spans[:, 1] // ALIGNMENT * ALIGNMENT
    return np.column_stack(
        [files, starts, np.minimum(aligned_sizes(spans), _sizes(trunk)[files] - starts)]
    )


def _by_file(spans: Spans) -> dict[int, Ranges]:
    spans = spans[np.argsort(spans[:, 0])]
    files, starts = np.unique(spans[:, 0], return_index=True)
    parts = np.split(np.cumsum(spans[:, 1:], axis=1), starts[1:])
    return {file: merged(part) for file, part in zip(files.tolist(), parts, strict=False)}


class _Writer:
    """Writes a mirror's managed folder. Its contents list only bytes that are on the disk."""

    def __init__(self, folder: Path, held: RangesByFile) -> None:
        self._folder = folder
        self._keep_only(held)

    @property
    def size(self) -> int:
        return _total_bytes(self._held)

    def _save_contents(self) -> None:
        write_contents(self._folder, {o.name: ranges for o, ranges in self._held.items()})

    def _keep_only(self, held: RangesByFile) -> None:
        """Records that the folder holds just these ranges, and deletes every other copy in it."""
        self._held = held
        kept = {self._folder / original.name for original in held}
        self._save_contents()
        for path in {*self._folder.rglob("*.safetensors"), *self._folder.glob("*.bin")} - kept:
            path.unlink()

    def write(self, wanted: RangesByFile, first: dict[int, Ranges], report: Report) -> None:
        """Makes the folder hold just `wanted`, copying what is in `first` before the rest."""
        # A file cannot give bytes back, so one that holds too many is written again.
        reusable = {
            original: ranges
            for original, ranges in self._held.items()
            if not len(without(ranges, wanted.get(original, _NOTHING)))
        }
        self._keep_only(reusable)

        sooner, later = {}, {}
        for original, ranges in wanted.items():
            missing = without(ranges, self._held.get(original, _NOTHING))
            later[original] = without(missing, first.get(original.file, _NOTHING))
            sooner[original] = without(missing, later[original])

        total = _total_bytes(sooner) + _total_bytes(later)
        done = 0
        for original, ranges in [*sooner.items(), *later.items()]:
            waiting = blocks(ranges, _BLOCK)
            while batch := list(islice(waiting, _BATCH)):
                report(f"Copying {format_size(total)}", done / total)
                self._copy(original, batch)
                done += sum(size for _, size in batch)

    def _copy(self, original: Original, batch: list[tuple[int, int]]) -> None:
        path = self._folder / original.name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        with path.open("r+b") as copy:
            allow_holes(copy.fileno())
            for offset, size in batch:
                copy.seek(offset)
                copy.write(read_span(original.path, offset, size, "the weights", keep=False))
            copy.flush()
            sync_descriptor(copy.fileno())
            drop_cached_pages(copy.fileno())
        written = np.cumsum(batch, axis=1)
        self._held[original] = merged(np.vstack([self._held.get(original, _NOTHING), written]))
        self._save_contents()
