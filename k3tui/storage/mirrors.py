"""Finds the copies of a model's files on other drives, and compares each before it is trusted."""

import hashlib
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from k3tui.awake import keep_awake
from k3tui.catalog.pack_location import PACK_FOLDER
from k3tui.checkpoint.checkpoint import Checkpoint
from k3tui.checkpoint.file_sums import Stamp
from k3tui.engine.drives import Copy
from k3tui.engine.native import ALIGNMENT, Floats, floats
from k3tui.engine.perf import probes
from k3tui.engine.perf.bandwidth import held
from k3tui.engine.trunk import Trunk
from k3tui.errors import K3Error, OutputError, UsageError
from k3tui.reporter import Reporter
from k3tui.storage.mirror_records import (
    Comparison,
    Mirror,
    known_mirrors,
    managed_folder,
    read_contents,
)
from k3tui.storage.ranges import Ranges, blocks, length, merged, without
from k3tui.system import spare_descriptors
from k3tui.units import plural

_COMMIT_SECONDS = 5  # of work that a kill can cost
_READERS = 4
BLOCK_BYTES = 2 << 20  # two buffers a reader stay within the margin of the smallest budget
BLOCKS_PER_REPORT = 16  # for each reader


class Original(NamedTuple):
    """A shard or a pack that sweeps read."""

    file: int  # its index in the trunk's paths
    path: Path
    name: str  # what a copy of it is called, relative to a mirror


class Candidate(NamedTuple):
    """A file in a mirror that has an original's name, and may or may not equal it."""

    original: Original
    path: Path
    ranges: Ranges
    stamp: Stamp
    comparison: Comparison

    @property
    def unchecked(self) -> Ranges:
        """The ranges that are still to be compared. None are, once a difference is found."""
        end = 1 << 62 if self.comparison.differs else self.comparison.reached
        return without(self.ranges, merged([0, end]))


def originals(checkpoint: Checkpoint, trunk: Trunk) -> list[Original]:
    """The shards and the pack that hold a tile or an expert."""
    spans = np.concatenate([trunk.spans, np.concatenate(checkpoint.experts).reshape(-1, 3)])
    used = set(np.unique(spans[spans[:, 2] > 0, 0]).tolist())
    names = dict(zip(checkpoint.paths, checkpoint.files, strict=True))
    return [
        Original(file, path, names.get(path, path.name))
        for file, path in enumerate(trunk.paths)
        if file in used
    ]


def verified_copies(
    checkpoint: Checkpoint, trunk: Trunk, named: Sequence[Path], reporter: Reporter
) -> list[Copy]:
    """The files that equal their originals, in the recorded mirrors and the `named` ones.

    The named mirrors are recorded from now on.
    """
    mirrors = known_mirrors(checkpoint, reporter)
    copies = []
    new = [f for f in dict.fromkeys(path.resolve() for path in named) if f not in mirrors]
    mirrors |= {folder: Mirror.new(checkpoint, folder) for folder in new}
    for folder, mirror in mirrors.items():
        found = candidates(checkpoint, trunk, mirror, reporter)
        if not found and folder in new:
            raise UsageError(
                f"{folder} holds no copy of the shards or the pack that this model reads. "
                "Check the path, or make one there with `k3tui mirror`."
            )
        if not found and folder != checkpoint.folder.resolve():
            reporter.notice(
                f"The mirror {folder} is away, or holds nothing that is read now. "
                "`k3tui mirror --forget` forgets it."
            )
        same = compare(mirror, found, reporter)
        copies += [Copy(c.original.file, c.path, folder, c.ranges, c.stamp) for c in same]
        differing = [c for c in found if c.comparison.differs]
        if differing:
            reporter.notice(_difference_notice(differing))
    return _within_file_limit(trunk, copies, reporter)


def _within_file_limit(trunk: Trunk, copies: list[Copy], reporter: Reporter) -> list[Copy]:
    """As many copies as the engine can keep open. Those of a pack, the most read, come first."""
    max_copies = max(spare_descriptors(len(trunk.paths) + len(copies)) - len(trunk.paths), 0)
    if max_copies < len(copies):
        skipped = plural(len(copies) - max_copies, "file")
        reporter.notice(
            f"This process may open too few files, so {skipped} in the mirrors will not be read. "
            "Raise the hard limit, `ulimit -Hn`."
        )
    return sorted(copies, key=lambda copy: -copy.file)[:max_copies]


def shares_held(copies: Sequence[Copy], groups: Sequence[NDArray[np.int64]]) -> list[float]:
    """For each group of (file, offset, size) rows, the share of its bytes that the copies hold."""
    shares = []
    for group in groups:
        spans = group.reshape(-1, 3)
        sizes = spans[:, 2]
        shares.append(float(sizes[held(copies, spans)].sum() / max(sizes.sum(), 1)))
    return shares


def _difference_notice(differing: list[Candidate]) -> str:
    first = differing[0]
    more = len(differing) - 1
    others = f" The same goes for {plural(more, 'more file')} there." if more else ""
    return (
        f"{first.path} differs from {first.original.path}, so it is not used.{others} "
        "`k3tui verify --deep` checks the original; if that is sound, make the copy again."
    )


def candidates(
    checkpoint: Checkpoint, trunk: Trunk, mirror: Mirror, reporter: Reporter
) -> list[Candidate]:
    """The files that `k3tui mirror` wrote in a mirror, and any with an original's name."""
    folder = Path(mirror.folder)
    found = []
    managed = managed_folder(checkpoint, folder)
    try:
        written = read_contents(managed)
    except K3Error as error:
        reporter.notice(str(error))
        written = {}
    for original in originals(checkpoint, trunk):
        places: dict[Path, Ranges | None] = {
            place / original.name: None for place in (folder, folder / PACK_FOLDER)
        }
        if original.name in written:
            places[managed / original.name] = written[original.name]
        for path, ranges in places.items():
            with suppress(OSError):
                if path.is_file() and not path.samefile(original.path):
                    found.append(_candidate(mirror, original, path, ranges))
    return [candidate for candidate in found if len(candidate.ranges)]


def _candidate(mirror: Mirror, original: Original, path: Path, ranges: Ranges | None) -> Candidate:
    source, copy = Stamp.of(original.path), Stamp.of(path)
    if ranges is None:  # a `cp` that was cut short still serves as far as it goes
        short = copy.size % ALIGNMENT if copy.size < source.size else 0
        ranges = merged([0, copy.size - short])
    # Unlike the time of modification, the time of change cannot be set back.
    stats = [(file.size, file.modified_ns, file.changed_ns) for file in (source, copy)]
    stamp = hashlib.sha256(repr(stats).encode() + ranges.tobytes()).hexdigest()[:32]
    name = path.relative_to(mirror.folder).as_posix()
    if name not in mirror.files or mirror.files[name].stamp != stamp:
        mirror.files[name] = Comparison(stamp)
    return Candidate(original, path, ranges, copy, mirror.files[name])


@keep_awake()
def compare(mirror: Mirror, found: list[Candidate], reporter: Reporter) -> list[Candidate]:
    """The candidates that equal their originals. It reads only what was not compared before."""
    total = sum(length(candidate.unchecked) for candidate in found)
    if total:
        saved = time.monotonic()
        try:
            for done in _compare_blocks(found, reporter):
                reporter.progress(f"Comparing the mirror {mirror.folder}", done / total)
                if time.monotonic() > saved + _COMMIT_SECONDS:
                    with suppress(OutputError):
                        mirror.save()
                    saved = time.monotonic()
        finally:
            try:
                mirror.save()
            except OutputError as error:
                reporter.notice(f"The mirror {mirror.folder} could not be remembered. {error}")
    return [c for c in found if not c.comparison.differs and not len(c.unchecked)]


def _compare_blocks(found: list[Candidate], reporter: Reporter) -> Iterator[int]:
    """Advances each candidate's comparison, and yields the bytes that are done so far."""
    buffers = floats(_READERS * 2 * BLOCK_BYTES // 4).reshape(_READERS, 2, -1)
    done = 0
    with ThreadPoolExecutor(_READERS) as pool:
        for candidate in found:
            comparison = candidate.comparison
            waiting = blocks(candidate.unchecked, BLOCK_BYTES)
            while not comparison.differs:
                batch = list(islice(waiting, _READERS * BLOCKS_PER_REPORT))
                if not batch:
                    break
                yield done
                shares = [batch[reader::_READERS] for reader in range(_READERS)]
                try:
                    same = list(pool.map(_blocks_equal, [candidate] * _READERS, shares, buffers))
                except OSError as error:
                    reporter.notice(
                        f"The mirror {candidate.path} could not be compared ({error.strerror}), "
                        "so it is not used. Check both drives."
                    )
                    return
                comparison.differs = not all(same)
                comparison.reached = sum(batch[-1])
                done += sum(size for _, size in batch)
    yield done


def _blocks_equal(candidate: Candidate, places: list[tuple[int, int]], buffers: Floats) -> bool:
    original, copy = buffers.view(np.uint8)
    return all(
        probes.read_uncached((candidate.original.path, offset, size), buffers[0]) >= size
        and probes.read_uncached((candidate.path, offset, size), buffers[1]) >= size
        and np.array_equal(original[:size], copy[:size])
        for offset, size in places
    )
