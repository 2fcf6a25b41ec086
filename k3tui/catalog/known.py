"""Remembers the model folders that have been opened or downloaded, and their self-tests."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec

from k3tui.catalog.find import DEMO, weight_files
from k3tui.checkpoint.file_sums import Stamp, short_hash
from k3tui.errors import K3Error
from k3tui.files import data_dir
from k3tui.json_files import read_record, write_record


class _KnownFolder(msgspec.Struct, omit_defaults=True):
    version: Literal[1]
    folder: str
    passed: bool | None = None  # its last self-test
    stamps: str = ""  # a hash of its shards' stamps at that time


def record_path(folder: Path) -> Path:
    return data_dir() / "known" / f"{short_hash(os.path.realpath(folder))}.json"


def _read(path: Path) -> _KnownFolder | None:
    with suppress(K3Error):
        return read_record(path, _KnownFolder)
    return None


def _write(record: _KnownFolder) -> None:
    """A failure is ignored, since it only leaves something out of the list of models."""
    with suppress(K3Error, OSError):
        data_dir().mkdir(0o700, parents=True, exist_ok=True)
        write_record(record_path(Path(record.folder)), record)


def _stamps(folder: Path) -> str:
    with suppress(K3Error, OSError):
        return short_hash([Stamp.of(path) for path in weight_files(folder)])
    return ""


def remember_folder(name: str) -> None:
    """Keeps a model in the list of models, given its absolute folder. The demo needs no record."""
    if name != DEMO and not _read(record_path(Path(name))):
        _write(_KnownFolder(1, name))


def remembered_folders() -> list[Path]:
    """The remembered folders, of which some may be gone or on a drive that is unplugged."""
    records = map(_read, data_dir().glob("known/*.json"))
    return sorted(Path(record.folder) for record in records if record)


def remember_selftest(folder: Path, passed: bool) -> None:
    _write(_KnownFolder(1, str(folder.absolute()), passed, _stamps(folder)))


def passed_selftest(folder: Path) -> bool | None:
    """Whether a model passed its last self-test, or None if its present shards have had none."""
    record = _read(record_path(folder))
    return record.passed if record and record.stamps == _stamps(folder) else None
