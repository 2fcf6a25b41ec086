"""Whether this machine has room for a model, its pack and saved States, and what to download."""

from dataclasses import dataclass, replace
from pathlib import Path

from k3tui.catalog.find import DEMO
from k3tui.catalog.projection import Projection, Rates, ReleaseCheckpoint
from k3tui.catalog.releases import LAPTOP_MODEL, RELEASES, STARTER_MODEL
from k3tui.catalog.speeds import DISK_SECONDS, measure_test_file
from k3tui.engine.packs import expected_sizes
from k3tui.engine.trunk import cut_trunk
from k3tui.files import data_dir, drive_of, free_space
from k3tui.model import Model
from k3tui.storage.mirror_records import known_mirrors
from k3tui.storage.pack import default_pack_folder

RECOMMENDED = {
    STARTER_MODEL: "a real model, for a quick first try",
    LAPTOP_MODEL: "a reasoning model, for a laptop",
}


@dataclass(frozen=True)
class FolderCheck:
    """How each release would fare if it were downloaded to a folder."""

    free: int
    disk_speed: float  # 0 if the folder is not writable, so that it could not be measured
    projections: dict[str, Projection]  # by short name

    def shortfall(self, name: str) -> float:
        """The bytes that the folder lacks for a release and its pack, or 0 if they fit."""
        needed = RELEASES[name].size + self.projections[name].pack_bytes
        return max(needed - self.free, 0)

    def downloads(self, wanted: str | None) -> list[str]:
        """What to download there: the `wanted` release, or else those recommended, if they fit."""
        if not self.disk_speed or self.shortfall(wanted or STARTER_MODEL):
            return []
        if wanted:
            return [wanted]
        return [name for name in RECOMMENDED if not self.shortfall(name)]


def check_folder(folder: Path, rates: Rates) -> FolderCheck:
    """Measures a folder's drive, and projects every release on it at the processor's `rates`."""
    free = free_space(folder)
    rates = replace(rates, disk=measure_test_file(folder, DISK_SECONDS) or 0)
    projections = {
        name: Projection(ReleaseCheckpoint(name), rates, packed=False) for name in RELEASES
    }
    return FolderCheck(free, rates.disk, projections)


@dataclass(frozen=True)
class ModelCheck:
    """The drives of a model that is open."""

    free: int  # beside the shards
    disk_speed: float
    mirrors: list[Path]
    pack_size: float  # what a pack would take, or 0 if the model has one
    has_room: bool  # for that pack and for saved States
    worth_packing: bool


def check_model(model: Model, state_cap: int) -> ModelCheck:
    """Measures a model's drives. Saved States may take up to `state_cap` bytes."""
    checkpoint = model.checkpoint
    packed = model.pack_folder is not None
    pack_size = 0 if packed else int(expected_sizes(cut_trunk(checkpoint)).sum())
    pack_folder = default_pack_folder(checkpoint)
    needed_for_data: float = state_cap
    if drive_of(pack_folder) == drive_of(data_dir()):
        needed_for_data += pack_size
    has_room = pack_size <= free_space(pack_folder) and needed_for_data <= free_space(data_dir())
    is_real = model.name != DEMO and not model.config.synthetic
    return ModelCheck(
        free=free_space(checkpoint.folder),
        disk_speed=model.measure_disk(DISK_SECONDS),
        mirrors=list(known_mirrors(checkpoint)),
        pack_size=pack_size,
        has_room=has_room,
        worth_packing=is_real and has_room and not packed,
    )
