"""Times an open model's drives, and checks their room for its pack and saved States."""

from dataclasses import dataclass
from pathlib import Path

from k3tui.catalog.find import DEMO
from k3tui.catalog.speeds import DISK_SECONDS
from k3tui.engine.packs import expected_sizes
from k3tui.engine.trunk import cut_trunk
from k3tui.files import data_dir, drive_of, free_space
from k3tui.model import Model
from k3tui.storage.mirror_records import known_mirrors
from k3tui.storage.pack import default_pack_folder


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
