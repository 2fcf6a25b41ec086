"""Which of the user's k3tui processes have a model open, and how far their work is.

Each keeps a record, and holds a lock beside it for as long as it lives.
"""

import os
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec

from k3tui.errors import K3Error
from k3tui.files import data_dir
from k3tui.json_files import RecordError, read_record, write_record
from k3tui.locks import FileLock, is_locked

APP = "app"  # the command of a window, and of the process that finishes its work
_PUBLISH_SECONDS = 1.0


class RunningProcess(msgspec.Struct, kw_only=True):
    version: Literal[1] = 1
    pid: int
    command: str
    model: str  # the demo's name, or a folder
    progress: str = ""

    def has_model(self, model: str) -> bool:
        return os.path.realpath(self.model) == os.path.realpath(model)

    def __str__(self) -> str:
        name = "The app" if self.command == APP else f"`k3tui {self.command}`"
        return f"{name} (process {self.pid})"


def running_processes() -> list[RunningProcess]:
    """Oldest first. It deletes the records of those that were killed."""
    found = []
    for path in sorted(_folder().glob("*.json")):
        if not is_locked(path.with_suffix(".lock")):
            remove_record(path)
            continue
        with suppress(RecordError):
            if record := read_record(path, RunningProcess):
                found.append(record)
    return found


class Registration:
    """This process's record, until it is closed. If it cannot be written, the work goes on."""

    def __init__(self, command: str, model: str) -> None:
        others = [
            other
            for other in running_processes()
            if other.has_model(model) and other.pid != os.getpid()
        ]
        self.notices = [
            f"{other} has this model open too. While both work, they share the disk and the "
            "cores, and each is slower."
            for other in others[:1]
        ]
        self._record = RunningProcess(pid=os.getpid(), command=command, model=model)
        self._path = new_record_path(_folder())
        self._lock: FileLock | None = None
        self._published_at = 0.0
        with suppress(K3Error, OSError):
            self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
            self._lock = FileLock.acquire(self._path.with_suffix(".lock"))
        self._write()

    @property
    def needs_update(self) -> bool:
        """Whether it is time for `publish`."""
        return time.monotonic() > self._published_at + _PUBLISH_SECONDS

    def publish(self, progress: str) -> None:
        self._published_at = time.monotonic()
        if progress != self._record.progress:
            self._record.progress = progress
            self._write()

    def _write(self) -> None:
        if self._lock:
            with suppress(K3Error):
                write_record(self._path, self._record, durable=False)

    def close(self) -> None:
        lock, self._lock = self._lock, None
        if lock:
            lock.release()
            remove_record(self._path)


def _folder() -> Path:
    return data_dir() / "running"


def new_record_path(folder: Path) -> Path:
    """An unused path for a process's record. Such paths sort by age."""
    return folder / f"{time.time():.0f}-{uuid.uuid4().hex[:8]}.json"


def remove_record(record: Path) -> None:
    """Deletes a process's record, its lock file, and any record that a kill left half written."""
    for suffix in (".json", ".lock", ".new"):
        with suppress(OSError):
            record.with_suffix(suffix).unlink()
