"""The checksums of a model's files: those that k3tui records, and those that `hf` leaves.

The Hub names a large file by its SHA-256, and a small one by git's SHA-1. Their lengths tell them
apart.
"""

import hashlib
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Final, Literal, NamedTuple, Self

import msgspec

from k3tui.checkpoint.checkpoint import Checkpoint
from k3tui.checkpoint.file_sums import Stamp, known_sum, read_blocks, remember_sum
from k3tui.checkpoint.identity import Identity
from k3tui.checkpoint.links import locate
from k3tui.json_files import read_record, write_record
from k3tui.reporter import Report

RECORD = "k3tui-download.json"
WORKING_FOLDER = ".k3tui-download"  # has the lock and the partial files of an unfinished download
_VERSION: Final = 2
_SHA256_DIGITS = 64
_SUM = re.compile("[0-9a-f]{64}|[0-9a-f]{40}")

Advance = Callable[[int], None]  # is called with a count of bytes as work goes on


class DownloadRecord(msgspec.Struct, omit_defaults=True):
    """Stored beside a downloaded model: its source, and the sum of each file that is complete."""

    version: Literal[1, 2]  # version 1 has no `folders`
    repository: str
    revision: str
    sha256: dict[str, Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{64}$")]]
    folders: list[str] = []  # the other folders that its shards are spread over

    @classmethod
    def new(cls, repository: str, revision: str) -> Self:
        return cls(_VERSION, repository, revision, {})

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        return read_record(folder / RECORD, cls)

    def save(self, folder: Path) -> None:
        write_record(folder / RECORD, msgspec.structs.replace(self, version=_VERSION))


def as_sum(etag: str | None) -> str | None:
    """The SHA-256 or git SHA-1 that an etag states, or None for an etag of another kind."""
    text = (etag or "").removeprefix("W/").strip('"')
    return text if _SUM.fullmatch(text) else None


def stored_sums(folder: Path) -> dict[Path, str]:
    """The sum that each of a model's files should have, where one is known."""
    sums = {path: stated for path in folder.iterdir() if (stated := hub_sum(path))}
    record = DownloadRecord.read(folder)
    if record:
        sums |= {locate(folder, name): stated for name, stated in record.sha256.items()}
    return sums


class _HubDownload(NamedTuple):
    sum: str | None
    finished_ns: int


def hub_sum(path: Path) -> str | None:
    """The Hub's sum for a file that `hf download` fetched, into its cache or a --local-dir."""
    return _hub_download(path).sum


def _hub_download(path: Path) -> _HubDownload:
    with suppress(OSError):
        # The first link only: a second leads to Xet's store, whose names are hashes of its own.
        blob = path.readlink()
        if blob.parent.name == "blobs":
            return _HubDownload(as_sum(blob.name), path.lstat().st_mtime_ns)
    # The library's reader would write there, and would forget the sum of a file that has changed.
    with suppress(OSError, ValueError, OverflowError):
        metadata = path.parent / ".cache/huggingface/download" / f"{path.name}.metadata"
        _commit, etag, seconds = metadata.read_text().split()
        return _HubDownload(as_sum(etag), int(float(seconds) * 1e9))
    return _HubDownload(None, 0)


def identity_of(checkpoint: Checkpoint, report: Report) -> Identity:
    """A model's identity, with the Hub's sum for each shard that is as `hf download` left it."""
    for path in checkpoint.paths:
        stated, finished_ns = _hub_download(path)
        if stated and len(stated) == _SHA256_DIGITS:
            with suppress(OSError):
                stamp = Stamp.of(path)
                if stamp.changed_ns <= finished_ns and not known_sum(stamp.key):
                    remember_sum(stamp.key, stated)
    return Identity(checkpoint.fingerprint, checkpoint.paths, report)


def checked_sha256(path: Path, stated: str | None, advance: Advance = lambda _: None) -> str | None:
    """The file's SHA-256, or None if the file does not have the stated sum."""
    digests = [hashlib.sha256()]
    if stated and len(stated) != _SHA256_DIGITS:
        digests.append(hashlib.sha1(b"blob %d\0" % path.stat().st_size, usedforsecurity=False))
    for block in read_blocks(path):
        for digest in digests:
            digest.update(block)
        advance(len(block))
    return digests[0].hexdigest() if stated in (None, digests[-1].hexdigest()) else None


def file_sha256(path: Path, report: Report) -> str:
    """A file's SHA-256. It is remembered until the file changes."""
    stamp = Stamp.of(path)
    found = known_sum(stamp.key)
    if found:
        return found
    digest = hashlib.sha256()
    done = 0
    for block in read_blocks(path):
        digest.update(block)
        done += len(block)
        report(f"Hashing {path.name}", done / stamp.size)
    remember_sum(stamp.key, digest.hexdigest())
    return digest.hexdigest()
