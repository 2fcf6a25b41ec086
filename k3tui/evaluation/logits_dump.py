"""A .npy file with a row of logits for each position of a job, written as the rows come."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

from numpy.lib import format as npy

from k3tui.errors import UsageError
from k3tui.files import is_stream, mode_of, partial_paths, replacing, set_mode, writing
from k3tui.generation.job import Job
from k3tui.locks import FileLock
from k3tui.model import Floats
from k3tui.system import open_descriptor, replace_file, sync

_FLOAT_BYTES = 4


def positions_done(job: Job) -> int:
    """How many of a job's own positions an earlier run computed, before it was resumed."""
    return max(job.scored_positions, job.state.computed if job.state else 0) - job.prompt.start


class LogitsDump:
    """Give `append` to a job as its logits hook, and run the job inside `open`.

    An earlier dump at `path` stays until `finish`, and meanwhile the rows go into a file beside it.
    """

    _file: BinaryIO
    _width: int

    def __init__(self, path: Path) -> None:
        self.path = path
        self.written = path  # the file that has this job's rows
        self.rows = 0

    @contextmanager
    def open(self, job: Job) -> Iterator[None]:
        """A resumed job adds to the rows that it left. A stream gets them all on leaving."""
        self._width = job.model.config.vocabulary
        with writing(self.path), ExitStack() as stack:
            if is_stream(self.path):
                target = stack.enter_context(replacing(self.path))
            else:
                self._choose_file(job)
                target = self.written
            lock = FileLock.try_acquire(target)
            if lock is None:
                raise UsageError(f"Another k3tui is writing {self.path}. Wait for it.")
            stack.enter_context(lock)
            set_mode(target, mode_of(self.path))
            self._file = stack.enter_context(open(target, "r+b", opener=open_descriptor))
            self._write_header()
            yield
            self._write_header()

    def append(self, _position: int, rows: Floats) -> None:
        with writing(self.path):
            self._file.write(rows.data)
        self.rows += len(rows)

    def save(self) -> None:
        """Makes the rows so far outlast a kill. Call it before the job's State is saved."""
        if not is_stream(self.path):
            with writing(self.path):
                self._write_header()
                sync(self.written)

    def finish(self) -> None:
        """Saves the rows of a job that has finished, in place of any earlier dump."""
        self.save()
        if self.written != self.path:
            with writing(self.path):
                replace_file(self.written, self.path.resolve())
            self.written = self.path

    def _write_header(self) -> None:
        """Also drops what follows the last row. The header is padded, so its length is fixed."""
        self._file.seek(0)
        header = {"descr": "<f4", "fortran_order": False, "shape": (self.rows, self._width)}
        npy.write_array_header_1_0(self._file, header)
        self._file.seek(self.rows * self._width * _FLOAT_BYTES, os.SEEK_CUR)
        self._file.truncate()

    def _choose_file(self, job: Job) -> None:
        beside = next(partial_paths(self.path.resolve()))
        taken = self.path.exists() and self.path.stat().st_size > 0
        if positions_done(job) > 0:
            for path in (beside, self.path):
                self.rows = _rows_computed(job, path)
                if self.rows:
                    self.written = path
                    return
            if taken:
                raise UsageError(
                    f"{self.path} does not hold the rows that this job has computed so far, "
                    "and would be lost. Name a new file for the rest."
                )
        if taken:
            self.written = beside


def _rows_computed(job: Job, path: Path) -> int:
    """The count of a file's rows if they are those that a resumed job has computed, or else 0."""
    try:
        rows = npy.open_memmap(path, "r")
    except (FileNotFoundError, ValueError):
        return 0
    if rows.shape[1:] != (job.model.config.vocabulary,) or not len(rows):
        return 0
    # A follow-up also computes the last token of the turn before it.
    matches = len(rows) - positions_done(job) in (0, 1)
    state = job.state
    if matches and state and state.logits is not None and not state.suspended:
        matches = bool((rows[-1] == state.logits).all())
    return len(rows) if matches else 0
