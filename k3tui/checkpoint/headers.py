"""The header of a safetensors file, checked. The library gives no offsets, so we parse it."""

import math
import os
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec

from k3tui.errors import ModelError
from k3tui.files import open_to_read
from k3tui.system import avoid_read_ahead
from k3tui.units import format_size

MAX_HEADER_BYTES = 32 << 20  # K3's are under 1 MB each

ITEM_BYTES = {"U8": 1, "F8_E4M3": 1, "BF16": 2, "F16": 2, "F32": 4, "I32": 4, "I64": 8}
_LFS_POINTER = b"version https://git-lfs"
_OTHER_FORMATS = {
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

    def __init__(self, path: Path, reason: str, cure: str = "Fetch it again") -> None:
        super().__init__(f"{path} {reason}.", f"{cure}, or run `k3tui download` on that folder.")
        self.path, self.reason = path, reason


_Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 60)]


class _Entry(msgspec.Struct, gc=False):
    """One tensor of a header. The defaults let the `__metadata__` entry parse as one too."""

    dtype: str = ""
    shape: Annotated[tuple[_Count, ...], msgspec.Meta(max_length=8)] = ()
    data_offsets: tuple[_Count, _Count] = (1, 0)


class _Metadata(msgspec.Struct):
    values: dict[str, Any] | None = msgspec.field(name="__metadata__", default=None)


def read_header(path: Path, file: int = 0) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors of the file, each marked as in `file`, and its metadata."""
    text, length = _read_json(path)
    try:
        entries = msgspec.json.decode(text, type=dict[str, _Entry | None])
        has_metadata = entries.pop("__metadata__", None)
        metadata = msgspec.json.decode(text, type=_Metadata).values if has_metadata else None
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise DamagedError(path, f"has a header that is not a list of tensors ({error})") from None

    tensors = {}
    base = 8 + len(text)
    for name, entry in entries.items():
        start, end = entry.data_offsets if entry else (1, 0)
        if (
            not entry
            or end < start
            or _size_of(entry.dtype, entry.shape) not in (None, end - start)
        ):
            raise DamagedError(path, f"gives {name[:120]} a dtype, shape and offsets that disagree")
        tensors[name] = Tensor(file, base + start, end - start, entry.dtype, entry.shape)

    end = base
    previous = ""
    for tensor, name in sorted(zip(tensors.values(), tensors, strict=True)):
        if tensor.offset < end:
            raise DamagedError(path, f"has {previous[:120]} overlapping {name[:120]}")
        end = tensor.offset + tensor.size
        previous = name
    if end > length:
        raise DamagedError(path, f"is {format_size(end - length)} short")
    return tensors, metadata or {}


@lru_cache(256)
def _size_of(dtype: str, shape: tuple[int, ...]) -> int | None:
    """The bytes of a tensor, or None for a dtype that no supported weight has."""
    return math.prod(shape) * ITEM_BYTES[dtype] if dtype in ITEM_BYTES else None


def _read_json(path: Path) -> tuple[bytes, int]:
    if not path.exists():
        dangling = path.is_symlink()
        raise DamagedError(path, "is a link whose target is gone" if dangling else "is missing")
    if not path.is_file():
        raise DamagedError(path, "is not a file")
    try:
        with open_to_read(path) as stream:
            avoid_read_ahead(stream.fileno())
            length = os.fstat(stream.fileno()).st_size
            start = stream.read(32)
            size = int.from_bytes(start[:8], "little")
            if start.startswith(_LFS_POINTER):
                raise DamagedError(
                    path, "is a Git LFS pointer, not the weights", "Run `git lfs pull`"
                )
            for magic, what in _OTHER_FORMATS.items():
                if start.lower().startswith(magic.lower()):
                    raise DamagedError(path, f"is {what}")
            if size == 0:
                raise DamagedError(path, "starts with zeros" if start else "is empty")
            if size > MAX_HEADER_BYTES:
                raise DamagedError(path, f"claims a header of over {format_size(MAX_HEADER_BYTES)}")
            if 8 + size > length:
                raise DamagedError(path, "is short: it ends inside its header")
            stream.seek(8)
            return stream.read(size), length
    except OSError as error:
        raise DamagedError(path, f"cannot be read: {error.strerror}") from None
