"""Reads the trunk from a pack: ours, or one made by kimi-k3-in-c. docs/formats.md has both."""

from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from k3tui.checkpoint.archive import Archive, NewerVersionError
from k3tui.checkpoint.checkpoint import Checkpoint
from k3tui.checkpoint.headers import DamagedError
from k3tui.checkpoint.layout import HELD_WHOLE
from k3tui.engine.native import ffi, lib
from k3tui.engine.trunk import Matrix, Trunk, cut_trunk
from k3tui.errors import ModelError
from k3tui.files import read_model_json
from k3tui.units import format_size

MANIFEST = "pack.safetensors"
TILES = "pack.bin"
VERSION = 2
PACK_RATIO = 0.76  # a packed tile's size over that of the weights in it


class ForeignPackError(ModelError):
    """A pack is another model's, or from a newer k3tui, so it must not be written over."""


class PackMetadata(msgspec.Struct):
    fingerprint: str
    identity: str | None = None  # version 1 has none


class _TheirTensor(msgspec.Struct):
    off: int
    nbytes: int


class _TheirLayer(msgspec.Struct):
    layer: int
    file_off: int
    tensors: dict[str, _TheirTensor]


def open_pack(checkpoint: Checkpoint, folder: Path) -> Trunk:
    """A pack that fits the model's shape. Whether it holds its weights is checked separately."""
    if (folder / MANIFEST).exists():
        return _open_ours(checkpoint, folder)
    if (folder / "trunk.json").exists():
        return _open_theirs(checkpoint, folder)
    raise ModelError(
        f"{folder} holds no pack: it has neither {MANIFEST} nor trunk.json. "
        "Run `k3tui pack`, or leave out --trunk: no pack is needed."
    )


def can_pack(matrix: Matrix) -> bool:
    weight = matrix.weight
    return matrix.dtype == "BF16" and weight.shape[1] % 32 == 0 and weight.field != HELD_WHOLE


def expected_sizes(trunk: Trunk) -> NDArray[np.int64]:
    """About how many bytes each of the shards' tiles would take in a pack."""
    sizes = trunk.spans[:, 2].copy()
    for matrix in filter(can_pack, trunk.matrices):
        sizes[matrix.tiles] = sizes[matrix.tiles] * PACK_RATIO
    return sizes


def decode_tile(tile: bytes, count: int) -> bytes | None:
    """The `count` BF16 weights in a packed tile, or None if it is malformed."""
    weights = bytearray(2 * count)
    whole = lib.k3_unpack(tile, len(tile), count, ffi.from_buffer("uint8_t[]", weights))
    return bytes(weights) if whole else None


def unpacked(checkpoint: Checkpoint, pack: Trunk) -> Trunk:
    """The same tiles as a pack has, in the shards."""
    return cut_trunk(checkpoint, [matrix.tile_rows for matrix in pack.matrices])


def read_manifest(checkpoint: Checkpoint, folder: Path) -> Trunk:
    """A pack of ours. If it is unfinished, there are spans only for the tiles that it has."""
    try:
        archive = Archive(folder / MANIFEST, "pack", VERSION)
        tile_rows = archive.read("tile_rows")
        places = archive.read("tiles")
        metadata = archive.metadata(PackMetadata)
        archive.finish()
    except NewerVersionError as error:
        raise ForeignPackError(error.problem, "Upgrade k3tui.") from None
    except DamagedError as error:
        raise _unusable(error.path, error.reason) from None
    if metadata.fingerprint != checkpoint.fingerprint:
        raise _foreign(folder, checkpoint, "its fingerprint differs")
    matrices = sum(weight.is_matrix for _, weight in checkpoint.weights())
    if tile_rows.shape != (matrices,) or not ((tile_rows > 0) & (tile_rows < 1 << 30)).all():
        raise _unusable(archive.path, "is damaged: its tiles do not fit the model")
    raw = cut_trunk(checkpoint, tile_rows.tolist())
    if places.shape[1:] != (3,) or not _fits(raw, places):
        raise _unusable(archive.path, "is damaged: its tiles do not fit the model")
    spans = np.column_stack([np.full(len(places), len(raw.paths)), places[:, :2]])
    return replace(
        raw,
        paths=[*raw.paths, folder / TILES],
        spans=spans,
        packed=spans[:, 2] < raw.spans[: len(spans), 2],
        crcs=places[:, 2].astype(np.uint32),
        packed_from=metadata.identity,
    )


def _fits(raw: Trunk, places: NDArray[np.int64]) -> bool:
    """Whether each tile of a manifest is as long as its rows need, which the engine assumes."""
    max_sizes = raw.spans[:, 2]
    min_sizes = max_sizes.copy()
    for matrix in raw.matrices:
        if can_pack(matrix):
            min_sizes[matrix.tiles] = np.minimum(
                max_sizes[matrix.tiles] // 4 * 3 + 16, max_sizes[matrix.tiles]
            )
        elif matrix.weight.field == HELD_WHOLE and len(matrix.tiles) != 1:
            return False
    count = len(places)
    offsets, sizes, _ = places.T
    return count <= len(max_sizes) and bool(
        ((min_sizes[:count] <= sizes) & (sizes <= max_sizes[:count]) & (offsets >> 60 == 0)).all()
    )


def _open_ours(checkpoint: Checkpoint, folder: Path) -> Trunk:
    trunk = read_manifest(checkpoint, folder)
    if len(trunk.spans) < trunk.matrices[-1].tiles.stop:
        raise _unusable(folder, "is an unfinished pack")
    return _long_enough(trunk)


def _open_theirs(checkpoint: Checkpoint, folder: Path) -> Trunk:
    """Opens a kimi-k3-in-c pack. It has the trunk's matrices as they are, and not the head."""
    path = folder / "trunk.bin"
    moved = {}
    places = _their_places(folder / "trunk.json")
    for layer, weight in checkpoint.weights():
        if layer == checkpoint.config.layers or not weight.is_matrix:
            continue
        ours = checkpoint.tensors[weight.name]
        offset, size = places.get(weight.name, (0, 0))
        if size != ours.size or not 0 <= offset < 1 << 60:
            raise _foreign(folder, checkpoint, f"it has no {weight.name} of the right size")
        moved[weight.name] = ours._replace(file=len(checkpoint.paths), offset=offset)
    trunk = cut_trunk(checkpoint, moved=moved)
    return _long_enough(replace(trunk, paths=[*checkpoint.paths, path]))


def _their_places(path: Path) -> dict[str, tuple[int, int]]:
    try:
        layers = msgspec.convert(
            read_model_json(path).get("layers"), list[_TheirLayer], strict=False
        )
    except msgspec.ValidationError:
        raise _unusable(path, "does not describe a trunk") from None
    places = {}
    for layer in layers:
        prefix = f"model.layers.{layer.layer}."
        for name, tensor in layer.tensors.items():
            places[prefix + name.rpartition(prefix)[2]] = layer.file_off + tensor.off, tensor.nbytes
    return places


def _long_enough(trunk: Trunk) -> Trunk:
    path = trunk.paths[-1]
    spans = trunk.spans[trunk.spans[:, 0] == len(trunk.paths) - 1]
    if not path.is_file():
        raise _unusable(path, "is missing")
    short = int((spans[:, 1] + spans[:, 2]).max()) - path.stat().st_size
    if short > 0:
        raise _unusable(path, f"is {format_size(short)} short")
    return trunk


def _unusable(path: Path, reason: str) -> ModelError:
    return ModelError(f"{path} {reason}. Run `k3tui pack` again.")


def _foreign(folder: Path, checkpoint: Checkpoint, evidence: str) -> ForeignPackError:
    return ForeignPackError(
        f"The trunk in {folder} was packed from another model than {checkpoint.folder}: "
        f"{evidence}. Leave out --trunk, or run `k3tui pack` on this model."
    )
