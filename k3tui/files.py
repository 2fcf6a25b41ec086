"""Where k3tui keeps its files, and how it reads and writes them safely."""

import io
import json
import os
import shutil
import stat
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

import platformdirs

from k3tui.errors import ModelError, OutputError, UsageError
from k3tui.system import (
    PARTIAL_FOLDER_MODE,
    allocated_bytes,
    allow_holes,
    copy_permissions,
    is_descriptor_path,
    open_descriptor,
    replace_file,
    wsl,
)
from k3tui.system import sync as sync

_MAX_JSON_BYTES = 128 << 20  # K3's index is half that
_BLOCK_CHARS = 1 << 16  # decoded at once. A tokenizer.json can have millions of lines
_ABANDONED_SECONDS = 3600  # far longer than any save takes


def _folder(kind: str, default: Path) -> Path:
    home = os.environ.get("K3TUI_HOME")
    return Path(home).expanduser() / kind if home else default


def cache_dir() -> Path:
    return _folder("cache", platformdirs.user_cache_path("k3tui"))


def config_dir() -> Path:
    return _folder("config", platformdirs.user_config_path("k3tui"))


def data_dir() -> Path:
    return _folder("data", platformdirs.user_data_path("k3tui"))


def open_to_read(path: Path) -> io.BufferedReader:
    """Opens a file, and leaves others free to rename or delete it."""
    return open(path, "rb", opener=open_descriptor)


def _decode(
    stream: BinaryIO, source: object, limit: int, max_chars: int, *, by_line: bool
) -> Iterator[str]:
    """A text in UTF-8, -16 or -32, with any byte-order mark and any line ending, in pieces."""
    buffered = io.BufferedReader(stream)  # type: ignore[type-var]
    text = io.TextIOWrapper(buffered, json.detect_encoding(buffered.peek(4)))
    read = text.readline if by_line else text.read
    size = 0
    try:
        while piece := read(min(limit, max_chars)):
            size += len(piece.encode())
            if size >= limit:
                raise UsageError(f"{source} is over the limit of {limit // 10**6} MB. Shorten it.")
            if "\0" in piece:
                raise UsageError(f"{source} holds NUL bytes, so it is not text. Save it as UTF-8.")
            yield piece
    except UnicodeDecodeError as error:
        wrong = error.object[error.start : error.end].hex()
        raise UsageError(
            f"{source} is not {error.encoding.upper()} text: it has 0x{wrong}. Save it as UTF-8."
        ) from None
    finally:
        text.detach().detach()


def decode_text(data: bytes, source: object) -> str:
    """The text in a file's bytes, with its line endings as newlines. Errors name `source`."""
    return "".join(_decode(io.BytesIO(data), source, sys.maxsize, _BLOCK_CHARS, by_line=False))


def read_lines(path: Path, limit: int = sys.maxsize, max_chars: int = sys.maxsize) -> Iterator[str]:
    """The lines of a user's text file of at most `limit` bytes. `-` is standard input.

    A line of more than `max_chars` characters comes in pieces.
    """
    is_stdin = str(path) == "-"
    source = "Standard input" if is_stdin else path
    try:
        with nullcontext(sys.stdin.buffer) if is_stdin else open_to_read(path) as stream:
            yield from _decode(stream, source, limit + 1, max_chars, by_line=True)
    except OSError as error:
        raise UsageError(f"Cannot read {source}: {error.strerror}. Check the path.") from None


def read_text(path: Path, limit: int) -> str:
    """A user's text file of at most `limit` bytes. `-` is standard input."""
    text = io.StringIO(newline="")
    text.writelines(read_lines(path, limit))
    return text.getvalue()


def refuse_lfs_pointer(data: bytes, source: object) -> None:
    if data.startswith(b"version https://git-lfs"):
        raise ModelError(f"{source} is a Git LFS pointer, not the file. Run `git lfs pull`.")


def read_model_json(path: Path, source: object = None) -> dict[str, Any]:
    """The JSON object in one of a checkpoint's small files. Errors name `source`, if given."""
    source = source or path
    try:
        if path.is_symlink() and not path.exists():
            raise ModelError(f"{source} is a link whose target is gone. Fetch it again.")
        if path.stat().st_size > _MAX_JSON_BYTES or not path.is_file():
            raise ModelError(f"{source} is not a JSON file of a plausible size. Fetch it again.")
        data = path.read_bytes()
        refuse_lfs_pointer(data, source)
        value = json.loads(decode_text(data, source))
    except OSError as error:
        raise ModelError(f"Cannot read {source}: {error.strerror}. Fetch it again.") from None
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{source} is not valid JSON ({error}). Fetch it again.") from None
    if not isinstance(value, dict):
        raise ModelError(f"{source} should hold a JSON object. Fetch it again.")
    return value


def nearest_existing(path: Path) -> Path:
    """The path itself, or else the nearest of its parents that exists."""
    path = path.absolute()
    return next(place for place in (path, *path.parents) if os.path.exists(place))  # noqa: PTH110


def free_space(path: Path) -> int:
    """The bytes free on the drive where `path` is, or would be."""
    place = nearest_existing(path)
    free = shutil.disk_usage(place).free
    beneath = wsl.free_space_beneath(place)
    return free if beneath is None else min(free, beneath)


def drive_of(path: Path) -> int:
    """A number that identifies the drive where `path` is, or would be."""
    return nearest_existing(path).stat().st_dev


def is_stream(path: Path) -> bool:
    """Whether `path` can only be added to: `-`, a pipe, a device, or a file that a shell opened."""
    if _standard_stream(path) or is_descriptor_path(path):
        return True
    return path.exists() and not path.is_file()


def _standard_stream(path: Path) -> BinaryIO | None:
    """Standard output or standard error, flushed, if `path` names one of them."""
    for descriptor, stream in ((1, sys.stdout), (2, sys.stderr)):
        with suppress(OSError):
            if str(path) == "-" or _is_open_as(path, descriptor):
                stream.flush()
                return stream.buffer
    return None


def _is_open_as(path: Path, descriptor: int) -> bool:
    found = path.stat()
    has_inode = found.st_ino != 0  # on Windows, pipes and devices have none
    return has_inode and os.path.samestat(found, os.fstat(descriptor))


@contextmanager
def appending(path: Path) -> Iterator[BinaryIO]:
    """Opens a file or a stream to be added to. `-` is standard output."""
    stream = _standard_stream(path)
    with writing(path), nullcontext(stream) if stream else path.open("ab") as file:
        yield file
        file.flush()


def check_writable(path: Path) -> None:
    """Finds out now, and without changing it, whether `path` can be replaced later."""
    with writing(path):
        if path.is_dir():
            raise IsADirectoryError(0, "it is a folder")
        if path.exists() and not os.access(path, os.W_OK):
            raise PermissionError(0, "Permission denied")
        if not is_stream(path):
            with probe_file(path.resolve().parent) as probe:
                probe.write_bytes(b"\0")


@contextmanager
def probe_file(folder: Path) -> Iterator[Path]:
    """An empty file, with which to try a folder's drive. May raise OSError.

    `tempfile` would try new names for ever in a folder that Windows does not let it write to.
    """
    path = folder / f".k3tui-{uuid.uuid4().hex}"
    path.touch(0o600, exist_ok=False)
    try:
        yield path
    finally:
        with suppress(OSError):
            path.unlink()


def can_write(folder: Path) -> bool:
    """Whether files can be made in a folder. On Windows, `os.access` always says that they can."""
    with suppress(OSError), probe_file(folder):
        return True
    return False


def supports_sparse_files(folder: Path) -> bool:
    """Whether a file's holes take no room there. On exFAT and HFS+ they do take it."""
    hole = 32 << 20
    with probe_file(folder) as probe:
        with probe.open("r+b") as file:
            allow_holes(file.fileno())
            file.seek(hole)
            file.write(b"\1")
        return allocated_bytes(probe) < hole // 2


@contextmanager
def writing(path: object) -> Iterator[None]:
    """Turns an OSError in its block into an OutputError that names `path`."""
    try:
        yield
    except OSError as error:
        raise OutputError(
            f"Cannot write {path}: {error.strerror or error}. "
            "Check that its folder exists, is writable and has room."
        ) from None


def mode_of(*paths: Path | None) -> int | None:
    """The mode for a file that is made from these: it lets in nobody whom one of them keeps out.

    It is None if none of them is a file.
    """
    mode = None
    for path in paths:
        if path and os.path.isfile(path) and not is_stream(path):  # noqa: PTH113 (it never raises)
            mode = path.stat().st_mode & (0o666 if mode is None else mode)
    return None if mode is None else mode | stat.S_IRUSR | stat.S_IWUSR


def set_mode(path: Path, mode: int | None) -> None:
    """Gives a file this mode, or a folder the one that lets in the same users."""
    if mode is None:
        return
    if path.is_dir():
        mode |= (mode & 0o444) >> 2 | path.stat().st_mode & stat.S_ISGID
    with suppress(OSError):  # some filesystems have no modes
        path.chmod(mode)


@contextmanager
def replacing(path: Path, *, make_folder: bool = False, mode: int | None = None) -> Iterator[Path]:
    """A temporary path that replaces `path` atomically. A failure leaves the old file as it was.

    A file keeps its mode unless `mode` is given, a link is followed, and a stream is added to.
    """
    with writing(path):
        if is_stream(path):
            with tempfile.TemporaryDirectory() as folder:
                partial = Path(folder, "file")
                yield partial
                with partial.open("rb") as whole, appending(path) as stream:
                    shutil.copyfileobj(whole, stream)
            return
        target = path.resolve()
        remove_partials(target.parent, _ABANDONED_SECONDS)
        # A folder, since safetensors puts a temporary file of its own beside the one it is given.
        partial = target.with_name(f".{uuid.uuid4().hex}.partial") / "file"
        partial.parent.mkdir(PARTIAL_FOLDER_MODE, parents=make_folder)
        try:
            yield partial
            sync(partial)
            with suppress(OSError):
                copy_permissions(target, partial)
            set_mode(partial, mode)
            replace_file(partial, target)
            with suppress(OSError):  # some filesystems cannot sync a folder
                sync(target.parent)
        finally:
            shutil.rmtree(partial.parent, ignore_errors=True)


def write_file(path: Path, parts: Iterable[bytes], *, mode: int | None = None) -> None:
    with replacing(path, mode=mode) as partial, partial.open("wb") as file:
        file.writelines(parts)


def partial_paths(path: Path) -> Iterator[Path]:
    """The names for unfinished results beside `a.json`: `a.partial.json`, `a.partial-2.json`..."""
    for number in count(1):
        infix = "partial" if number == 1 else f"partial-{number}"
        yield path.with_name(f"{path.stem}.{infix}{path.suffix}")


def write_result(
    path: Path,
    write: Callable[[Path], None],
    is_finished: Callable[[Path], bool | None],
    *,
    finished: bool,
) -> Path:
    """Has `write` write a result, and returns where it went.

    An unfinished result never replaces a finished one, but goes beside it until the work is done.
    `is_finished` tells which kind a file holds, or gives None if it holds no result.
    """
    if is_stream(path) or not is_finished(path):
        write(path)
        return path
    free = (p for p in partial_paths(path) if not os.path.lexists(p) or is_finished(p) is False)
    beside = next(free)
    if finished:
        write(path)
        with suppress(OSError):
            beside.unlink()
        return path
    with replacing(beside, mode=mode_of(path)) as partial:
        write(partial)
    return beside


def remove_partials(folder: Path, age: float | None = None) -> None:
    """Deletes the temporary files of killed writes that are more than `age` seconds old.

    With no `age` it deletes them all, so the caller must be the only writer in the folder.
    """
    for leftover in folder.glob(f".{'[0-9a-f]' * 32}.partial"):
        with suppress(OSError):
            if age is None or time.time() - leftover.stat().st_mtime > age:
                shutil.rmtree(leftover)
