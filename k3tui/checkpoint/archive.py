"""The container of our own files: safetensors, atomic, with a kind, a version and a checksum."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, TensorSpec, serialize_file

from k3tui.checkpoint.headers import DamagedError, read_header
from k3tui.files import open_to_read, replacing

Arrays = Mapping[str, NDArray[Any]]
T = TypeVar("T")

DTYPES = {
    "U8": np.uint8,
    "F8_E4M3": np.int8,
    "BF16": np.uint16,
    "I32": np.int32,
    "I64": np.int64,
    "F32": np.float32,
    "F64": np.float64,
}
_LACKED_BY_NUMPY = {"int8": "float8_e4m3fn", "uint16": "bfloat16"}  # and what stands for each
_METADATA = "notes"  # the name of the tensor that holds an archive's JSON
_PIECE_BYTES = 1 << 20


def _checksum(sizes: Mapping[str, int], pieces: Callable[[str], Iterable[NDArray[Any]]]) -> str:
    digest = hashlib.sha256()
    for name in sorted(sizes):
        digest.update(f"{name}:{sizes[name]}:".encode())
        for piece in pieces(name):
            digest.update(piece.reshape(-1).data)
    return digest.hexdigest()


def write_safetensors(path: Path, arrays: Arrays, metadata: dict[str, str] | None = None) -> None:
    """Writes contiguous arrays without copying them: uint16 as BF16, and int8 as FP8."""
    specs = {
        name: TensorSpec(
            dtype=_LACKED_BY_NUMPY.get(array.dtype.name, array.dtype.name),
            shape=list(array.shape),
            data_ptr=array.ctypes.data,
            data_len=array.nbytes,
        )
        for name, array in arrays.items()
    }
    with replacing(path) as partial:
        try:
            serialize_file(specs, partial, metadata)
        except SafetensorError as error:
            raise OSError(str(error).rpartition(": ")[2]) from None


def write_archive(path: Path, kind: str, version: int, metadata: Any, arrays: Arrays) -> None:
    """Writes arrays and JSON metadata to an archive, atomically."""
    text = json.dumps(msgspec.to_builtins(metadata))  # msgspec would write null for an infinity
    arrays = {**arrays, _METADATA: np.frombuffer(text.encode(), np.uint8)}
    checksum = _checksum({name: a.nbytes for name, a in arrays.items()}, lambda n: [arrays[n]])
    header = {"format": f"k3tui {kind}", "version": str(version), "sha256": checksum}
    write_safetensors(path, arrays, header)


class NewerVersionError(DamagedError):
    """An archive has a format version that this k3tui does not know. It must be left alone."""


class Archive:
    """An archive being read, of `version` or an earlier one.

    Trust nothing from it until `finish` has returned.
    """

    def __init__(self, path: Path, kind: str, version: int) -> None:
        self.path = path
        self._tensors, self._header = read_header(path)
        self._arrays: dict[str, NDArray[Any]] = {}
        if self._header.get("format") != f"k3tui {kind}":
            raise DamagedError(path, f"is not a k3tui {kind}")
        found = self._header.get("version")
        if found not in [str(n + 1) for n in range(version)]:
            raise NewerVersionError(path, f"has format version {found}, which needs a newer k3tui")

    def metadata(self, kind: type[T]) -> T:
        """The archive's JSON metadata, converted to `kind`."""
        try:
            return msgspec.convert(json.loads(self.read(_METADATA).tobytes()), kind)
        except (ValueError, RecursionError, msgspec.ValidationError):
            raise DamagedError(self.path, "is damaged: its metadata cannot be read") from None

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def nbytes(self, names: Iterable[str]) -> int:
        """The size of these tensors together."""
        return sum(self._tensors[name].size for name in names)

    def read(self, name: str, into: NDArray[Any] | None = None) -> NDArray[Any]:
        tensor = self._tensors.get(name)
        if not tensor or tensor.dtype not in DTYPES:
            raise DamagedError(self.path, f"is damaged: it lacks {name}")
        array = np.empty(tensor.shape, DTYPES[tensor.dtype]) if into is None else into
        if array.nbytes != tensor.size or array.dtype != DTYPES[tensor.dtype]:
            raise DamagedError(self.path, f"is damaged: {name} has the wrong size")
        self._arrays[name] = self._fill(array, tensor.offset)
        return array

    def _fill(self, array: NDArray[Any], offset: int) -> NDArray[Any]:
        try:
            with open_to_read(self.path) as stream:
                stream.seek(offset)
                stream.readinto(array.reshape(-1).data)
        except OSError as error:
            raise DamagedError(self.path, f"cannot be read: {error.strerror}") from None
        return array

    def _pieces(self, name: str) -> Iterator[NDArray[Any]]:
        """A tensor's data for the checksum. One that was never read comes a piece at a time."""
        if name in self._arrays:
            yield self._arrays[name]
            return
        _, offset, size, _, _ = self._tensors[name]
        for done in range(0, size, _PIECE_BYTES):
            yield self._fill(np.empty(min(size - done, _PIECE_BYTES), np.uint8), offset + done)

    def finish(self) -> None:
        """Verifies the checksum. Raises DamagedError if it does not match."""
        sizes = {name: tensor.size for name, tensor in self._tensors.items()}
        if _checksum(sizes, self._pieces) != self._header.get("sha256"):
            raise DamagedError(self.path, "is damaged: its checksum does not match")
