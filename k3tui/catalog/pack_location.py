"""Where a checkpoint's pack is: beside its shards, or in a folder that is recorded."""

from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec

from k3tui.checkpoint.checkpoint import Checkpoint
from k3tui.files import data_dir, writing
from k3tui.json_files import RecordError, read_record, write_record

PACK_FOLDER = "k3tui-pack"


class _PackRecord(msgspec.Struct):
    version: Literal[1]
    folder: str


def record_path(checkpoint: Checkpoint) -> Path:
    return data_dir() / "packs" / f"{checkpoint.fingerprint}.json"


def find_pack(checkpoint: Checkpoint) -> Path | None:
    """The folder that the checkpoint was last packed into. Its drive may be unplugged."""
    with suppress(RecordError):
        record = read_record(record_path(checkpoint), _PackRecord)
        if record:
            return Path(record.folder)
    beside = checkpoint.folder / PACK_FOLDER
    return beside if beside.is_dir() else None


def remember_pack(checkpoint: Checkpoint, folder: Path) -> None:
    """Records a pack's folder. One beside the shards has no record, so that it moves with them."""
    path = record_path(checkpoint)
    if folder.resolve() == (checkpoint.folder / PACK_FOLDER).resolve():
        with writing(path):
            path.unlink(missing_ok=True)
    else:
        write_record(path, _PackRecord(1, str(folder.absolute())))
