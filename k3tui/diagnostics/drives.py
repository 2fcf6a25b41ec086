"""Measures a user's drives, and advises where a model's shards, pack and mirrors should go."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from k3tui import machine
from k3tui.catalog.find import missing_release
from k3tui.catalog.pack_location import PACK_FOLDER, find_pack
from k3tui.catalog.projection import Rates, ReleaseCheckpoint, check_context
from k3tui.catalog.releases import RELEASES
from k3tui.catalog.speeds import measure_drive, measure_files
from k3tui.checkpoint.checkpoint import Checkpoint
from k3tui.config import load_settings
from k3tui.errors import OutputError, UsageError
from k3tui.files import can_write, data_dir, drive_of, free_space
from k3tui.reporter import Reporter
from k3tui.storage.mirror_writer import list_mirrors, usable_space
from k3tui.storage.opening import model_folder
from k3tui.storage.placement import Disk, Placement, PlacementSolver
from k3tui.units import format_size

_FULL_ENOUGH = 0.95  # of its advised size, for a mirror to be left as it is


@dataclass(frozen=True)
class PlacementAdvice:
    """The best placement of a model on some drives, and how it is placed now."""

    model: str  # its name. If it is not `present`, that is a release's short name
    disks: list[Disk]
    solver: PlacementSolver
    budget: int  # the memory that the advice assumes
    present: Placement | None  # None for a model that is yet to be downloaded
    best: Placement

    @property
    def adds_pack(self) -> bool:
        has_pack = self.present is not None and self.present.pack is not None
        return self.best.pack is not None and not has_pack

    def commands(self) -> list[list[str]]:
        """The arguments of the k3tui commands that make the best placement and open the model."""
        commands = []
        model = self.model
        if not self.present:
            folders = [str(self.disks[disk].folder / self.model) for disk in self.best.shards]
            commands.append(["download", self.model, *folders])
            model = folders[0]
        if self.adds_pack and self.best.pack is not None:
            folder = self.disks[self.best.pack].folder
            if not self.present:
                folder /= self.model
            commands.append(["pack", model, str(folder / PACK_FOLDER)])
        for disk, size in self.best.mirrors.items():
            mirrored = self.present.mirrors.get(disk, 0) if self.present else 0
            if mirrored < _FULL_ENOUGH * size:
                commands.append(["mirror", model, str(self.disks[disk].folder)])
        return [*commands, [model]]


def advise_placement(
    name: str,
    folders: Sequence[Path],
    layers: int | None,
    context: int,
    rates: Rates,
    reporter: Reporter,
) -> PlacementAdvice:
    """Times the drives of `folders`, and finds the fastest placement of a model on them.

    If `name` is a folder with no model, it counts as one more drive, and the advice is for the
    largest release that has room.
    """
    release = missing_release(name)
    is_drive = _is_folder_without_model(Path(name))
    if is_drive:
        folders = [Path(name), *folders]
    for folder in folders:
        if not folder.is_dir():
            raise UsageError(f"There is no folder {folder}. Mount its drive, or make the folder.")

    survey = _DriveSurvey(reporter)
    checkpoint: Checkpoint
    if release or is_drive:
        present = None
        survey.add_named(folders)
        name = release or _largest_release(survey.room)
        checkpoint = ReleaseCheckpoint(name, layers)
        size = checkpoint.size if layers else RELEASES[name].size
    else:
        checkpoint = Checkpoint(model_folder(name, reporter), layers=layers)
        present = survey.add_model(checkpoint)
        survey.add_named(folders)
        size = 0
    check_context(context, checkpoint.config)

    solver = PlacementSolver(checkpoint, survey.disks, rates, present, size)
    budget = machine.available_memory()
    best = solver.best(budget, context)
    if not best:
        raise OutputError(
            f"{name} takes {format_size(size)}, and these drives have room for "
            f"{format_size(survey.room)}. Name more folders, or another model: `k3tui models` "
            "lists them."
        )
    return PlacementAdvice(name, survey.disks, solver, budget, present, best)


def reserved_for_states(folder: Path) -> int:
    """The bytes that saved States may need on a folder's drive."""
    return load_settings().state_cap_bytes if drive_of(folder) == drive_of(data_dir()) else 0


def _is_folder_without_model(path: Path) -> bool:
    has_model = os.path.lexists(path / "config.json") or os.path.lexists(path / "snapshots")
    return path.is_dir() and not has_model


def _largest_release(room: int) -> str:
    """The largest release that fits in so many bytes, or the smallest if none does."""
    sizes = {name: release.size for name, release in RELEASES.items()}
    fitting = [name for name, size in sizes.items() if size <= room]
    if fitting:
        return max(fitting, key=sizes.__getitem__)
    return min(sizes, key=sizes.__getitem__)


class _DriveSurvey:
    """Collects the distinct drives that folders are on, and measures each once."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._indexes: dict[int, int] = {}  # into `disks`, by drive
        self.disks: list[Disk] = []

    @property
    def room(self) -> int:
        return sum(disk.room for disk in self.disks)

    def add_named(self, folders: Sequence[Path]) -> None:
        """Adds the drives of the folders that the user named."""
        for folder in folders:
            first = self.disks[self._add(folder)].folder
            if not first.samefile(folder):
                self._reporter.notice(
                    f"{folder} is on the same drive as {first}, and adds nothing."
                )

    def add_model(self, checkpoint: Checkpoint) -> Placement:
        """Adds the drives of a model's shards, mirrors and pack, and returns its placement."""
        drives: dict[int, list[Path]] = {}
        for path in checkpoint.paths:
            drives.setdefault(drive_of(path), []).append(path)
        sizes = {}
        for drive, paths in drives.items():
            is_first = drive == drive_of(checkpoint.folder)
            folder = checkpoint.folder if is_first else paths[0].resolve().parent
            sizes[self._add(folder, paths)] = sum(path.stat().st_size for path in paths)
        shards = {disk: size / sum(sizes.values()) for disk, size in sizes.items()}

        mirrors = {}
        for mirror in list_mirrors(checkpoint, self._reporter.without_notices()):
            if mirror.size:
                mirrors[self._add(mirror.folder, mirrored=mirror.size)] = float(mirror.size)
        pack = find_pack(checkpoint)
        return Placement(shards, self._add(pack) if pack else None, mirrors)

    def _add(self, folder: Path, files: list[Path] | None = None, mirrored: int = 0) -> int:
        """The index of a folder's drive. A new one is timed on `files`, or else on a test file.

        `mirrored` is the size of a mirror there, whose room a new mirror could take.
        """
        drive = drive_of(folder)
        if drive not in self._indexes:
            self._reporter.progress("Timing the drives", 0)
            speed = measure_files(files) if files else measure_drive(folder)
            room = mirror_room = 0
            if can_write(folder):
                reserved = reserved_for_states(folder)
                room = max(free_space(folder) - reserved, 0)
                mirror_room = max(usable_space(folder) + mirrored - reserved, 0)
            self._indexes[drive] = len(self.disks)
            self.disks.append(Disk(folder, room, mirror_room, speed))
        return self._indexes[drive]
