"""Spreads a model's shards over folders on several drives. The first holds links to the rest."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from k3tui.catalog.sums import DownloadRecord
from k3tui.errors import OutputError, UsageError
from k3tui.files import drive_of, free_space
from k3tui.units import format_size


def other_folders(first: Path, named: Sequence[Path], record: DownloadRecord | None) -> list[Path]:
    """A download's folders after the first: the `named` ones, or else those in its record."""
    earlier = [Path(folder) for folder in record.folders] if record else []
    others = [f for f in dict.fromkeys(path.resolve() for path in named) if f != first.resolve()]
    for folder in others or earlier:
        if folder in earlier and not folder.is_dir():
            raise UsageError(
                f"{folder} holds part of the model in {first}, and is missing. "
                "Mount its drive, or name another folder in its place."
            )
        if os.path.lexists(folder / "config.json"):
            raise UsageError(f"A model opens from {folder}. Name it first, or name another folder.")
    return others or earlier


def assign_shards(
    name: str, sizes: dict[str, int], begun: dict[str, Path], folders: Sequence[Path]
) -> dict[str, Path]:
    """A folder for each shard, given the bytes that each still needs. One that has `begun` stays.

    Folders take turns by their room, so neighbouring layers lie on different drives. Shards that
    are far larger than the rest go first, since they would be the hardest to fit.
    """
    drives = {folder: drive_of(folder) for folder in folders}
    free = {drive: free_space(folder) for folder, drive in drives.items()}
    left = dict(free)
    taken: Counter[Path] = Counter()
    mean = sum(sizes.values()) / max(len(sizes), 1)
    early = {shard for shard, size in sizes.items() if shard in begun or size > 1.5 * mean}
    assigned = {}
    for shard in sorted(sizes, key=lambda shard: (shard not in begun, shard not in early)):
        size = sizes[shard]
        choices = [begun[shard]] if shard in begun else folders
        fitting = [folder for folder in choices if size <= left[drives[folder]]]
        if not fitting:
            raise _no_room(name, sum(sizes.values()), sum(free.values()), folders)
        emptiest = min(fitting, key=lambda f: (taken[f] + size) / (taken[f] + left[drives[f]] + 1))
        assigned[shard] = emptiest
        if shard not in early:
            taken[emptiest] += size
        left[drives[emptiest]] -= size
    return assigned


def _no_room(name: str, needed: int, free: int, folders: Sequence[Path]) -> OutputError:
    have = f"{' and '.join(map(str, folders))} {'has' if len(folders) == 1 else 'have'}"
    return OutputError(
        f"{name} needs {format_size(needed)} more{'' if needed > free else ', in whole shards'}, "
        f"and {have} {format_size(free)} free. Make room, name more folders on other drives, "
        "or try a part of it with --layers."
    )
