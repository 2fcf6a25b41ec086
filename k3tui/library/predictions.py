"""Predicts each model's speed on this machine. The trials that this rests on are cached."""

import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal

import msgspec
import psutil

from k3tui import machine
from k3tui.catalog.demo import widened_folder
from k3tui.catalog.find import DEMO
from k3tui.catalog.pack_location import find_pack
from k3tui.catalog.projection import Projection, Rates, ReleaseCheckpoint
from k3tui.catalog.releases import release_name
from k3tui.catalog.speeds import DISK_SECONDS, measure_files, measure_processor, measure_test_file
from k3tui.checkpoint.checkpoint import Checkpoint
from k3tui.engine.packs import open_pack
from k3tui.errors import K3Error
from k3tui.files import cache_dir, drive_of
from k3tui.json_files import read_record, write_record
from k3tui.library.entries import LibraryEntry
from k3tui.model import choose_kernels

_MAX_AGE = 7 * 86400  # seconds for which trials are reused
_MAX_AGE_IF_BUSY = 300
_BUSY_PERCENT = 40  # of the processor, taken by other work


class MachineSpeeds(msgspec.Struct):
    """The trials of this machine's processor, and of each drive that has been asked about."""

    version: Literal[1]
    measured: float  # as a Unix time
    kernels: str
    threads: int
    busy: bool  # whether other work was running, which makes the speeds come out low
    latency: float
    memory: float
    arithmetic: float
    drives: dict[str, float] = {}  # bytes a second, by `drive_of`; 0 if it could not be timed

    @property
    def rates(self) -> Rates:
        """The processor's rates, with `disk` at 0."""
        return Rates(0, self.latency, self.memory, self.arithmetic)

    def disk_at(self, folder: Path) -> float:
        """The speed of a folder's drive, from a test file. It is 0 if none can be written."""
        drive = str(drive_of(folder))
        if drive not in self.drives:
            self.drives[drive] = measure_test_file(folder, DISK_SECONDS) or 0
        return self.drives[drive]

    def disk_of(self, shards: Iterable[Path]) -> float:
        """The speed of all the drives that some shards are on."""
        groups: dict[str, list[Path]] = {}
        for path in shards:
            groups.setdefault(str(drive_of(path)), []).append(path)
        for drive, paths in groups.items():
            if not self.drives.get(drive):
                self.drives[drive] = measure_files(paths)
        return sum(self.drives[drive] for drive in groups)

    def save(self) -> None:
        """Caches the trials that succeeded. A failure only costs running them again."""
        timed = {drive: speed for drive, speed in self.drives.items() if speed}
        with suppress(K3Error):
            write_record(_cache_path(), msgspec.structs.replace(self, drives=timed))


def _cache_path() -> Path:
    return cache_dir() / "speeds.json"


def measure_machine() -> MachineSpeeds:
    kernels, threads = choose_kernels(None), machine.usable_cores()
    busy = psutil.cpu_percent(0.1) > _BUSY_PERCENT
    rates = measure_processor(kernels, threads)
    return MachineSpeeds(
        1, time.time(), kernels, threads, busy, rates.latency, rates.memory, rates.arithmetic
    )


def recent_speeds() -> MachineSpeeds:
    """The cached trials if they still hold, or else new ones."""
    with suppress(K3Error):
        speeds = read_record(_cache_path(), MachineSpeeds)
        if speeds and (speeds.kernels, speeds.threads) == (
            choose_kernels(None),
            machine.usable_cores(),
        ):
            max_age = _MAX_AGE_IF_BUSY if speeds.busy else _MAX_AGE
            if 0 <= time.time() - speeds.measured < max_age:
                return speeds
    return measure_machine()


class ModelPrediction(msgspec.Struct):
    """What the cost model says of one model, and what opening its checkpoint showed."""

    seconds: float | None = None  # to decode a token; None if it cannot be predicted
    fits: bool = True  # whether it runs in the memory, and has room for the context
    packed: bool = False
    pack_size: int = 0  # 0 if packing would gain nothing
    problem: str = ""  # why its checkpoint does not open


class Predictions(msgspec.Struct):
    memory: int  # the budget that they assume
    busy: bool  # whether the machine was busy while it was timed
    models: dict[str, ModelPrediction]  # by `LibraryEntry.model`


def predict(
    entries: Iterable[LibraryEntry], speeds: MachineSpeeds, memory: int, context: int = 0
) -> Predictions:
    """Opens each local checkpoint, and projects the others from their published shapes."""
    models = {entry.model: _predict_one(entry, speeds, memory, context) for entry in entries}
    speeds.save()
    return Predictions(memory, speeds.busy, models)


def _predict_one(
    entry: LibraryEntry, speeds: MachineSpeeds, memory: int, context: int
) -> ModelPrediction:
    release = release_name(entry.repository)
    folder = widened_folder() if entry.model == DEMO else entry.folder
    packed = False
    if entry.complete and folder.exists():
        try:
            checkpoint = Checkpoint(folder)
        except K3Error as error:
            return ModelPrediction(problem=str(error))
        disk = speeds.disk_of(checkpoint.paths)
        packed = _has_pack(checkpoint)
    elif release:
        checkpoint = ReleaseCheckpoint(release)
        disk = speeds.disk_at(folder)
    else:
        return ModelPrediction()
    if not disk:
        return ModelPrediction()

    projection = Projection(checkpoint, replace(speeds.rates, disk=disk), packed)
    if not projection.fits(memory, context):
        return ModelPrediction(fits=False, packed=packed)
    gains = packed or projection.pack_bytes < projection.trunk_bytes
    seconds = float(projection.predict_token(memory, context).seconds)
    return ModelPrediction(seconds, packed=packed, pack_size=projection.pack_bytes if gains else 0)


def _has_pack(checkpoint: Checkpoint) -> bool:
    folder = find_pack(checkpoint)
    with suppress(K3Error):  # it is unfinished, or its drive is unplugged
        return folder is not None and open_pack(checkpoint, folder) is not None
    return False
