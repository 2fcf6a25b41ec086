"""Writes a pack: the trunk and the head in three quarters of the bytes, with nothing lost."""

import time
import zlib
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from k3tui import machine
from k3tui.awake import keep_awake
from k3tui.catalog.pack_check import StalePackError, check_pack
from k3tui.catalog.pack_location import PACK_FOLDER, find_pack, remember_pack
from k3tui.catalog.sums import DownloadRecord, identity_of
from k3tui.catalog.zeros import allowed_zeros
from k3tui.checkpoint.archive import write_archive
from k3tui.checkpoint.checkpoint import Checkpoint, read_span
from k3tui.engine.native import ALIGNMENT, ffi, lib
from k3tui.engine.packs import (
    MANIFEST,
    TILES,
    VERSION,
    ForeignPackError,
    PackMetadata,
    can_pack,
    decode_tile,
    expected_sizes,
    read_manifest,
    unpacked,
)
from k3tui.engine.trunk import Matrix, Trunk, cut_trunk
from k3tui.engine.zeros import AllowedZeros, only_zeros
from k3tui.errors import K3Error, ModelError, OutputError, UsageError
from k3tui.files import can_write, data_dir, free_space, writing
from k3tui.locks import locked
from k3tui.reporter import Report
from k3tui.system import drop_cached_pages, sync_descriptor
from k3tui.tokenizer import Tokenizer
from k3tui.units import format_size

_COMMIT_SECONDS = 5  # of work that an interruption can cost
_MAX_WORKERS = 8


def default_pack_folder(checkpoint: Checkpoint) -> Path:
    """Where a new pack goes: beside the shards, unless that is read-only or in the Hub's cache.

    For a download on several drives, it is where a pack was begun, or else where most is free.
    """
    record = DownloadRecord.read(checkpoint.folder)
    folders = [checkpoint.folder]
    if record:
        folders += map(Path, record.folders)
    folder = max(
        filter(Path.is_dir, folders), key=lambda f: ((f / PACK_FOLDER).exists(), free_space(f))
    )
    if folder.parent.name != "snapshots" and can_write(folder):
        return folder / PACK_FOLDER
    return data_dir() / "packs" / checkpoint.fingerprint


def pack_folder(checkpoint: Checkpoint) -> Path:
    """Where `k3tui pack` writes unless it is told: the last pack's folder, or else the default."""
    known = find_pack(checkpoint)
    return known if known and known.is_dir() else default_pack_folder(checkpoint)


def encode_tile(weights: bytes) -> bytes:
    """BF16 weights packed, or as they are where packing does not pay. Checked by decoding."""
    count = len(weights) // 2
    packed = ffi.from_buffer("uint8_t[]", bytearray(len(weights)))
    size = lib.k3_pack(weights, count, packed)
    if not size:
        return weights
    tile = bytes(ffi.buffer(packed, size))
    if decode_tile(tile, count) != weights:
        raise K3Error("A packed tile did not decode to its weights. Test this machine's memory.")
    return tile


@keep_awake()
def pack(checkpoint: Checkpoint, folder: Path, report: Report, allow_zeros: bool = False) -> float:
    """Packs what is not yet packed, and returns the pack's size over that of the weights.

    It first hashes any shard whose sum is not known, so that the pack and the model's saved States
    are still recognised after the files have moved.
    """
    with locked(folder, f"packing into {folder}"), writing(folder):
        ratio = _Packer(checkpoint, folder, report).run(allow_zeros)
    remember_pack(checkpoint, folder)
    return ratio


class _Packer:
    """Appends tiles to a pack, and commits its manifest every few seconds."""

    def __init__(self, checkpoint: Checkpoint, folder: Path, report: Report) -> None:
        self._checkpoint = checkpoint
        self._folder = folder
        self._report = report
        self._identity = identity_of(checkpoint, report)
        self._trunk, self._places = self._earlier_work()

    def _earlier_work(self) -> tuple[Trunk, list[list[int]]]:
        """The trunk, and the offset, size and CRC-32 of each tile that is already packed."""
        checkpoint = self._checkpoint
        tiles = self._folder / TILES
        try:
            begun = read_manifest(checkpoint, self._folder)
            length = tiles.stat().st_size if tiles.exists() else 0
            begun = replace(begun, spans=begun.spans[begun.spans[:, 1:].sum(axis=1) <= length])
            if len(begun.spans):
                check_pack(checkpoint, self._identity, begun, self._report)
        except ModelError as error:
            # Anywhere but beside the shards, a stale pack may be what another fine-tune reads.
            beside = self._folder.resolve() == (checkpoint.folder / PACK_FOLDER).resolve()
            stale = isinstance(error, StalePackError)
            if isinstance(error, ForeignPackError) or (stale and not beside):
                raise UsageError(
                    f"{self._folder} holds a pack of another model, or from a newer k3tui. "
                    "Upgrade k3tui, delete that pack, or name another folder."
                ) from None
            (self._folder / MANIFEST).unlink(missing_ok=True)
            return cut_trunk(checkpoint), []
        assert begun.crcs is not None
        places = np.column_stack([begun.spans[:, 1:], begun.crcs[: len(begun.spans)]])
        return unpacked(checkpoint, begun), places.tolist()

    def run(self, allow_zeros: bool) -> float:
        checkpoint = self._checkpoint
        remaining = expected_sizes(self._trunk)[len(self._places) :]
        self._check_space(int(remaining.sum()))
        self._identity.hash_all(self._report)
        if len(remaining):
            tokenizer = None
            with suppress(K3Error):  # it only tells which rows of the head are padding
                tokenizer = Tokenizer(checkpoint.folder)
            self._append(allowed_zeros(checkpoint, tokenizer, allow_zeros, self._identity))
        else:  # the tiles are left untouched, since a running model would take that for a change
            self._write_manifest()
        return self._end() / self._trunk.size

    def _end(self) -> int:
        return sum(self._places[-1][:2]) if self._places else 0

    def _append(self, zeros: AllowedZeros) -> None:
        sizes = np.cumsum(self._trunk.spans[:, 2])
        (self._folder / TILES).touch()
        with (self._folder / TILES).open("r+b") as file:
            file.truncate(self._end())
            file.seek(self._end())
            committed = time.monotonic()
            try:
                for tile in self._encoded(zeros):
                    file.write(bytes(-file.tell() % ALIGNMENT))
                    offset = file.tell()
                    file.write(tile)
                    self._places.append([offset, len(tile), zlib.crc32(tile)])
                    self._report("Packing", sizes[len(self._places) - 1] / sizes[-1])
                    if time.monotonic() > committed + _COMMIT_SECONDS:
                        file.flush()
                        self._commit(file.fileno())
                        committed = time.monotonic()
            finally:
                file.flush()
                self._commit(file.fileno())

    def _check_space(self, needed: int) -> None:
        free = free_space(self._folder)
        if needed > free:
            raise OutputError(
                f"The pack needs about {format_size(needed)} more in {self._folder}, which has "
                f"{format_size(free)} free. Make room, or name a folder on another drive."
            )

    def _commit(self, descriptor: int) -> None:
        """Syncs the tiles and then writes the manifest, so it lists only what is on the disk."""
        sync_descriptor(descriptor)
        drop_cached_pages(descriptor)
        self._write_manifest()

    def _write_manifest(self) -> None:
        self._identity.check_unchanged()
        arrays = {
            "tile_rows": np.array([matrix.tile_rows for matrix in self._trunk.matrices], np.int64),
            "tiles": np.array(self._places, np.int64).reshape(-1, 3),
        }
        metadata = PackMetadata(self._checkpoint.fingerprint, str(self._identity))
        write_archive(self._folder / MANIFEST, "pack", VERSION, metadata, arrays)

    def _encoded(self, zeros: AllowedZeros) -> Iterator[bytes]:
        """The remaining tiles in order, with only a few in memory at a time."""
        done = len(self._places)
        workers = min(machine.usable_cores() + 1, _MAX_WORKERS)
        pending: deque[Future[bytes]] = deque()
        with ThreadPoolExecutor(workers) as pool:
            for matrix in self._trunk.matrices:
                for tile in range(max(matrix.tiles.start, done), matrix.tiles.stop):
                    pending.append(pool.submit(self._encode, matrix, tile, zeros))
                    if len(pending) > workers:
                        yield pending.popleft().result()
            yield from (future.result() for future in pending)

    def _encode(self, matrix: Matrix, tile: int, zeros: AllowedZeros) -> bytes:
        file, offset, size = self._trunk.spans[tile].tolist()
        path = self._trunk.paths[file]
        name = self._checkpoint.config.prefix + matrix.weight.name
        weights = read_span(path, offset, size, name, keep=False)
        if not zeros.cover(path, offset, size) and not np.frombuffer(weights, np.uint8).any():
            raise only_zeros(name, path)
        return encode_tile(weights) if can_pack(matrix) else weights
