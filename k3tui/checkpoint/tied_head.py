"""Tells whether a model whose config says `tie_word_embeddings` has a head of its own after all.

Some releases store a copy of the embedding as `lm_head`, and some fine-tunes train that tensor and
leave the config as it was. Training may change only a few rows, so the two are compared whole.
"""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec

from k3tui.checkpoint.file_sums import Stamp, short_hash
from k3tui.checkpoint.floats import widen
from k3tui.checkpoint.headers import ITEM_BYTES, DamagedError, Tensor
from k3tui.checkpoint.layout import HEAD
from k3tui.checkpoint.links import locate
from k3tui.checkpoint.network import Config
from k3tui.checkpoint.shards import list_shards, read_model_tensors
from k3tui.checkpoint.tensor_checks import FLOATS
from k3tui.errors import K3Error
from k3tui.files import cache_dir
from k3tui.json_files import read_record, write_record

_WORTH_CACHING = 8 << 20  # bytes of a head, from which the result of a comparison is cached
_PIECE_VALUES = 1 << 16

_Located = tuple[Path, Tensor]


class _Comparison(msgspec.Struct):
    version: Literal[1]
    stamp: str
    equal: bool


def has_own_head(folder: Path, config: Config) -> bool:
    """Whether the shards have both the embedding and an `lm_head` with other values."""
    files = list_shards(folder, config)
    tensors = read_model_tensors(folder, files, config)
    head, embedding = tensors.get(HEAD), tensors.get(config.names.embedding)
    if not head or not embedding:
        return False
    if head.shape != embedding.shape or not {head.dtype, embedding.dtype} <= set(FLOATS):
        return True  # so that checking it as a head says what is wrong
    pair = [(locate(folder, files[tensor.file]), tensor) for tensor in (head, embedding)]
    equal = _equal(*pair) if head.size < _WORTH_CACHING else _cached_equal(folder, pair)
    return not equal


def _cached_equal(folder: Path, pair: list[_Located]) -> bool:
    """Compares two tensors, unless that has been done since their files last changed."""
    path = cache_dir() / "heads" / f"{short_hash(str(folder.resolve()))}.json"
    stamp = short_hash([(Stamp.of(shard), tensor.offset) for shard, tensor in pair])
    with suppress(K3Error):
        earlier = read_record(path, _Comparison)
        if earlier and earlier.stamp == stamp:
            return earlier.equal
    equal = _equal(*pair)
    with suppress(K3Error):
        write_record(path, _Comparison(1, stamp, equal))
    return equal


def _equal(first: _Located, second: _Located) -> bool:
    return all(a == b for a, b in zip(_pieces(*first), _pieces(*second), strict=True))


def _pieces(path: Path, tensor: Tensor) -> Iterator[bytes]:
    """A tensor's values in float32, so that a copy in a wider dtype compares equal."""
    piece_bytes = _PIECE_VALUES * ITEM_BYTES[tensor.dtype]
    try:
        with path.open("rb") as shard:
            shard.seek(tensor.offset)
            for done in range(0, tensor.size, piece_bytes):
                data = shard.read(min(piece_bytes, tensor.size - done))
                yield widen(data, tensor.dtype).tobytes()
    except OSError as error:
        raise DamagedError(path, f"cannot be read: {error.strerror}") from None
