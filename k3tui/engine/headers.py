"""The header of a safetensors file, checked. The library gives no offsets, so we parse it."""

import json
import math
import os
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from k3tui.errors import ModelError
from k3tui.files import avoid_read_ahead
from k3tui.units import format_size

LARGEST_HEADER = 32 << 20  # K3's are under 1 MB each

_ITEM_BYTES = {"U8": 1, "BF16": 2, "F16": 2, "F32": 4, "I32": 4, "I64": 8}
_IMPOSTORS = {
    b"version https://git-lfs": "a Git LFS pointer, not the weights",
    b"GGUF": "a GGUF file, which k3tui does not run",
    b"<!doctype": "a web page, not the weights",
    b"<html": "a web page, not the weights",
}


class Tensor(NamedTuple):
    file: int
    offset: int
    size: int
    dtype: str
    shape: tuple[int, ...]


class DamagedError(ModelError):
    """A file is unusable. `reason` completes a sentence that starts with its name."""

    def __init__(self, path: Path, reason: str) -> None:
        cure = "Run `git lfs pull`" if "LFS" in reason else "Fetch it again"
        super().__init__(f"{path} {reason}. {cure}, or run `k3tui download` on that folder.")
        self.path, self.reason = path, reason


def read_header(path: Path, file: int = 0) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors of the file, each marked as in `file`, and its metadata."""
    text, length = _read_json(path)
    try:
        entries = json.loads(text)
        metadata = dict(entries.pop("__metadata__", None) or {})
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise DamagedError(path, "has a header that is not a JSON object") from None

    tensors = {}
    shapes: dict[tuple[int, ...], int] = {}  # few are distinct, so each is checked once
    for name, entry in entries.items():
        try:
            tensors[name] = _tensor(entry, file, 8 + len(text), shapes)
        except (ValueError, TypeError, KeyError):
            reason = f"gives {name[:120]} a dtype, shape and offsets that disagree"
            raise DamagedError(path, reason) from None

    in_order = sorted((t.offset, t.offset + t.size, name) for name, t in tensors.items())
    for (_, end, first), (start, _, second) in pairwise(in_order):
        if start < end:
            raise DamagedError(path, f"has {first[:120]} overlapping {second[:120]}")
    if in_order and in_order[-1][1] > length:
        raise DamagedError(path, f"is {format_size(in_order[-1][1] - length)} short")
    return tensors, metadata


def _read_json(path: Path) -> tuple[bytes, int]:
    if not path.exists():
        dangling = path.is_symlink()
        raise DamagedError(path, "is a link whose target is gone" if dangling else "is missing")
    if not path.is_file():
        raise DamagedError(path, "is not a file")
    try:
        with path.open("rb") as stream:
            avoid_read_ahead(stream.fileno())
            length, start = os.fstat(stream.fileno()).st_size, stream.read(32)
            size = int.from_bytes(start[:8], "little")
            for mark, what in _IMPOSTORS.items():
                if start.lower().startswith(mark.lower()):
                    raise DamagedError(path, f"is {what}")
            if size == 0:
                raise DamagedError(path, "starts with zeros" if start else "is empty")
            if size > LARGEST_HEADER:
                raise DamagedError(path, f"claims a header of over {format_size(LARGEST_HEADER)}")
            if 8 + size > length:
                raise DamagedError(path, "is short: it ends inside its header")
            stream.seek(8)
            return stream.read(size), length
    except OSError as error:
        raise DamagedError(path, f"cannot be read: {error.strerror}") from None


def _tensor(entry: Any, file: int, base: int, counts: dict[tuple[int, ...], int]) -> Tensor:
    dtype, shape, (start, end) = entry["dtype"], tuple(entry["shape"]), entry["data_offsets"]
    if shape not in counts:
        if len(shape) > 8 or any(type(n) is not int or not 0 <= n < 1 << 48 for n in shape):
            raise ValueError
        counts[shape] = math.prod(shape)
    if type(start) is not int or type(end) is not int or not 0 <= start <= end < 1 << 60:
        raise ValueError
    if dtype in _ITEM_BYTES and counts[shape] * _ITEM_BYTES[dtype] != end - start:
        raise ValueError
    return Tensor(file, base + start, end - start, dtype, shape)
