"""The log-probabilities that `llama-perplexity` reads. docs/formats.md has the form."""

import hashlib
import shutil
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from k3tui.checkpoint.network import Config
from k3tui.errors import OutputError, UsageError
from k3tui.evaluation.parts import check_one_model
from k3tui.evaluation.report import PerplexityReport, Source
from k3tui.evaluation.totals import RANGE
from k3tui.evaluation.windows import ID, MIN_CONTEXT, scored_in
from k3tui.files import free_space, is_stream, mode_of, replacing, set_mode, writing
from k3tui.generation.logprobs import Doubles
from k3tui.locks import FileLock
from k3tui.model import Floats, Model
from k3tui.system import allocated_bytes, allow_holes, replace_file, sync
from k3tui.units import format_size

MAGIC = b"_logits_"
_HEADER = struct.Struct("<8s3i")
_SCALE = struct.Struct("<2f")  # a row's step and floor
_LEVEL = np.dtype("<u2")
_STEPS = 65_535


class LogitsShape(NamedTuple):
    """The three counts in a file's header, from which every offset follows."""

    context: int
    vocabulary: int
    windows: int

    @property
    def header(self) -> bytes:
        return _HEADER.pack(MAGIC, *self)

    @property
    def row_bytes(self) -> int:
        return _SCALE.size + _LEVEL.itemsize * (self.vocabulary + self.vocabulary % 2)

    def offset(self, window: int, row: int = 0) -> int:
        rows = window * len(scored_in(self.context)) + row
        return _HEADER.size + ID.itemsize * self.windows * self.context + rows * self.row_bytes

    @property
    def size(self) -> int:
        return self.offset(self.windows)


def _quantised(logprobs: Doubles) -> bytes:
    floor = max(logprobs.min(), logprobs.max() - RANGE)
    step = (logprobs.max() - floor) / _STEPS
    levels: NDArray[np.uint16] = np.rint(np.maximum(logprobs - floor, 0) / (step or 1)).astype(
        _LEVEL
    )
    padding = bytes(len(levels) % 2 * _LEVEL.itemsize)
    return _SCALE.pack(step, floor) + levels.tobytes() + padding


def _check_room(path: Path, shape: LogitsShape, held: int = 0) -> None:
    room = free_space(path.resolve()) + held
    if room < shape.size:
        raise OutputError(
            f"{path} takes {format_size(shape.size)}, and its drive has room for "
            f"{format_size(room)}. Choose another drive, or fewer --chunks."
        )


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def report_of(path: Path) -> PerplexityReport | None:
    """That of the run which wrote a finished file of logits, if its Source is beside it."""
    source = Source.read(path)
    with suppress(OSError):
        if source and source.sha256 == _sha256(path):
            return source.report
    return None


class LogitsWriter:
    """Writes rows in any order, and over several runs. The file gets its name at `finish`."""

    def __init__(self, path: Path, shape: LogitsShape) -> None:
        self.path = path
        self.shape = shape
        target = path.resolve()
        self._partial = target.with_name(f"{target.name}.partial")

    @contextmanager
    def claim(self, report: PerplexityReport, model: Model) -> Iterator[None]:
        """Keeps the unfinished file for the run of this report, or refuses if it is another's."""
        with writing(self.path):
            beside_link = self.path.with_name(f"{self.path.name}.partial")  # as 4e25f54 had it
            if beside_link.is_file() and not self._partial.exists():
                shutil.move(beside_link, self._partial)
            held = allocated_bytes(self._partial) if self._partial.exists() else 0
            _check_room(self.path, self.shape, held)
            mode = mode_of(self.path)
            with suppress(FileExistsError):
                self._partial.touch(0o666 if mode is None else mode, exist_ok=False)
            lock = FileLock.try_acquire(self._partial)
        if lock is None:
            raise UsageError(f"Another k3tui is writing {self.path}. Wait for it.")
        with lock:
            source = Source.read(self._partial) if self._partial.stat().st_size else None
            if source and not report.is_same_run(source.report, model):
                raise UsageError(
                    f"{self._partial} holds the unfinished logits of another text, model or "
                    "setting. Finish that run, name another --save-logits, or delete that file."
                )
            set_mode(self._partial, mode)
            Source(1, report).write(self._partial, mode)
            yield

    def holds(self, windows: Iterable[list[int]], done: int) -> bool:
        """Whether the unfinished file has these windows' ids, and the rows of the first `done`."""
        try:
            reader = LogitsReader(self._partial)
            if reader.shape != self.shape:
                return False
            for window in range(done):
                reader.logprobs(window, len(scored_in(self.shape.context)) - 1)
            return all(a == b for a, b in zip(reader.windows(), windows, strict=True))
        except UsageError:
            return False

    def begin(self, windows: Iterable[list[int]]) -> None:
        with writing(self.path), self._partial.open("wb") as file:
            allow_holes(file.fileno())
            file.write(self.shape.header)
            file.writelines(np.array(ids, ID).data for ids in windows)
            file.seek(self.shape.size - 1)  # on Windows, `truncate` would write all the zeros
            file.write(b"\0")

    def write(self, window: int, row: int, logprobs: Doubles) -> None:
        with writing(self.path), self._partial.open("r+b") as file:
            file.seek(self.shape.offset(window, row))
            file.write(_quantised(logprobs))

    def sync(self) -> None:
        with writing(self.path):
            sync(self._partial)

    def finish(self, report: PerplexityReport) -> None:
        with writing(self.path):
            mode = mode_of(self.path) or mode_of(self._partial)
            Source(1, report, _sha256(self._partial)).write(self.path, mode)
            set_mode(self._partial, mode)
            replace_file(self._partial, self.path.resolve())
            Source.path_for(self._partial).unlink(missing_ok=True)


class LogitsReader:
    """Reads a file that LogitsWriter or llama-perplexity wrote."""

    def __init__(self, path: Path) -> None:
        self.path = path
        header = self._read(0, _HEADER.size).ljust(_HEADER.size, b"\0")
        magic, *counts = _HEADER.unpack(header)
        self.shape = shape = LogitsShape(*counts)
        if magic != MAGIC or min(shape) < 1 or shape.context < MIN_CONTEXT:
            raise UsageError(
                f"{path} is not a file of logits. Make one with --save-logits, or with "
                "llama-perplexity's --kl-divergence-base."
            )
        size = path.stat().st_size
        if size != shape.size:
            raise UsageError(
                f"{path} has {size:,} bytes, where its header promises {shape.size:,}. "
                "Let the run that writes it finish, or copy it again."
            )

    def check(self, context: int, config: Config) -> None:
        if self.shape.vocabulary != config.vocabulary:
            raise UsageError(
                f"{self.path} has a vocabulary of {self.shape.vocabulary:,}, and this model one of "
                f"{config.vocabulary:,}. Compare it with a model of its own family."
            )
        if self.shape.context != context:
            raise UsageError(
                f"{self.path} has windows of {self.shape.context:,} tokens. Leave out --context."
            )

    def _read(self, offset: int, size: int) -> bytes:
        try:
            with self.path.open("rb") as file:
                file.seek(offset)
                return file.read(size)
        except OSError as error:
            raise UsageError(f"Cannot read {self.path}: {error.strerror}. Check it.") from None

    def windows(self) -> Iterator[list[int]]:
        size = self.shape.context * ID.itemsize
        for number in range(self.shape.windows):
            yield np.frombuffer(self._read(_HEADER.size + number * size, size), ID).tolist()

    def first_row_digest(self) -> str:
        """A digest of its first row, which tells one model's file from another's."""
        return hashlib.sha256(self._read(self.shape.offset(0), self.shape.row_bytes)).hexdigest()

    def sha256(self) -> str:
        return _sha256(self.path)

    def logprobs(self, window: int, row: int) -> Floats:
        data = self._read(self.shape.offset(window, row), self.shape.row_bytes)
        step, floor = _SCALE.unpack_from(data.ljust(_SCALE.size, b"\0"))
        if len(data) < self.shape.row_bytes or not (0 <= step < 1 and -np.inf < floor < 0):
            raise UsageError(f"{self.path} is damaged in window {window + 1}. Make it again.")
        levels = np.frombuffer(data, _LEVEL, self.shape.vocabulary, _SCALE.size)
        return levels * np.float32(step) + np.float32(floor)

    def copy_rows(self, target: BinaryIO) -> None:
        with self.path.open("rb") as file:
            file.seek(self.shape.offset(0))
            shutil.copyfileobj(file, target)


def merge_logits(paths: list[Path], target: Path, mode: int | None) -> list[Path]:
    """Joins files, and returns those that could not be checked since they have no Source."""
    reports = {path: report for path in paths if (report := report_of(path))}
    check_one_model({report.weights: path for path, report in reports.items()})
    unchecked = [path for path in paths if path not in reports]
    whole = None
    if not unchecked and any(report.shard.among > 1 for report in reports.values()):
        whole = PerplexityReport.merged(reports)
        paths = sorted(paths, key=lambda path: reports[path].shard)

    parts = [LogitsReader(path) for path in paths]
    if len({part.shape[:2] for part in parts}) > 1:
        raise UsageError("The parts differ in context or vocabulary. Merge those of one run.")
    shape = parts[0].shape._replace(windows=sum(part.shape.windows for part in parts))
    _check_room(target, shape)
    with replacing(target, mode=mode) as partial:
        with partial.open("wb") as file:
            file.write(shape.header)
            for part in parts:
                file.writelines(np.array(ids, ID).data for ids in part.windows())
            for part in parts:
                part.copy_rows(file)
        if whole and not is_stream(target):
            Source(1, whole, _sha256(partial)).write(target, mode)
    return unchecked
