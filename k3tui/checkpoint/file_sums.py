"""The SHA-256 of files that have been hashed, each remembered for as long as it is unchanged."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple, Self

import msgspec

from k3tui.errors import K3Error
from k3tui.files import data_dir
from k3tui.json_files import read_record, write_record
from k3tui.system import drop_cached_pages, file_stamp

_BLOCK_BYTES = 2 << 20


class Stamp(NamedTuple):
    """What the filesystem says of a file. Any write changes it, and no program can set it back."""

    inode: int
    size: int
    modified_ns: int
    changed_ns: int

    @classmethod
    def of(cls, path: Path) -> Self:
        return cls(*file_stamp(path))

    @property
    def key(self) -> str:
        return short_hash(self)


class _SumRecord(msgspec.Struct):
    version: Literal[1]
    sha256: str


def short_hash(value: object) -> str:
    """128 bits of the SHA-256 of a value's JSON, in hexadecimal."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def _record_path(key: str) -> Path:
    return data_dir() / "sums" / f"{key}.json"


def known_sum(key: str) -> str | None:
    """The sum that was remembered under a hash of one or more files' stamps."""
    with suppress(K3Error):
        record = read_record(_record_path(key), _SumRecord)
        return record.sha256 if record else None
    return None


def remember_sum(key: str, sha256: str) -> None:
    """Stores a sum for `known_sum`. A failure is ignored, since it only costs hashing again."""
    if known_sum(key) != sha256:
        path = _record_path(key)
        with suppress(K3Error, OSError):
            data_dir().mkdir(0o700, parents=True, exist_ok=True)
            path.parent.mkdir(exist_ok=True)
            write_record(path, _SumRecord(1, sha256), durable=False)


def read_blocks(path: Path, *, keep: bool = False) -> Iterator[bytes]:
    """A file's bytes, a block at a time. Unless `keep`, they are dropped from the page cache."""
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            if not keep:
                drop_cached_pages(file.fileno(), file.tell() - len(block), len(block))
            yield block
