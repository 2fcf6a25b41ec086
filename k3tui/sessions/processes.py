"""The processes that have pending work: windows of the app, and the detached ones they start.

Each keeps a work record up to date, and holds a lock beside it for as long as it lives. The work
itself is in sessions.db, so a record that is lost loses nothing.
"""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, Literal, Self

import msgspec

from k3tui.errors import K3Error, UsageError
from k3tui.files import data_dir, writing
from k3tui.json_files import RecordError, read_record, write_record
from k3tui.locks import FileLock, is_locked
from k3tui.model import Budget
from k3tui.running import new_record_path, remove_record
from k3tui.sessions.store import SessionStore
from k3tui.system import (
    KILL_COMMAND,
    STOP_WORK,
    accept_signals,
    holds_lock,
    send_signal,
    start_detached,
)

PUBLISH_SECONDS = 1.0
_TIMEOUT_SECONDS = 120  # for another process to save its States
_EXIT_SECONDS = 1  # for a process that is exiting to let go of its lock


class Task(msgspec.Struct, frozen=True):
    """What one session has pending, or how that ended."""

    session: int
    title: str
    progress: str = "starting"
    ends: float | None = None  # when it reaches its token limit, as a Unix time
    queued: int = 0
    ended: float | None = None
    error: str = ""

    def as_ended(self, error: str) -> "Task":
        return Task(self.session, self.title, ended=time.time(), error=error)

    @property
    def outcome(self) -> str:
        """A sentence that says when and how it ended."""
        when = time.strftime("%H:%M on %A", time.localtime(self.ended))
        if self.error:
            return f"“{self.title}” failed at {when}. {self.error}"
        return f"“{self.title}” was finished at {when}."


class WorkRecord(msgspec.Struct, kw_only=True):
    version: Literal[1] = 1
    pid: int = 0  # 0 while the work passes from a window to a detached process
    host: str = ""  # where `pid` has its meaning. 4e25f54 recorded none
    detached: bool = False
    model: str = ""
    preset: str = "auto"
    options: dict[str, Any] = {}  # the arguments of Model, as JSON
    tasks: list[Task] = []

    @property
    def model_options(self) -> dict[str, Any]:
        options = dict(self.options)
        if isinstance(options.get("budget"), dict):
            options["budget"] = Budget(**options["budget"])
        return options


class WorkProcess:
    """A process with a work record, as any other process sees it."""

    def __init__(self, path: Path, record: WorkRecord) -> None:
        self.path = path
        self.record = record
        self._lock_path = path.with_suffix(".lock")

    @property
    def alive(self) -> bool:
        return is_locked(self._lock_path)

    @property
    def unfinished(self) -> list[Task]:
        return [task for task in self.record.tasks if not task.ended]

    @property
    def in_window(self) -> bool:
        return not self.record.detached and self.alive

    def runs_elsewhere(self) -> bool:
        """Whether it lives on another machine or in a container, where `pid` is another process."""
        deadline = time.monotonic() + _EXIT_SECONDS
        while self.alive and self.record.pid and not self._is_here():
            if time.monotonic() > deadline:
                return True
            time.sleep(0.05)
            self._reload()
        return False

    @property
    def whereabouts(self) -> str:
        """A message for the user about a process that `runs_elsewhere`."""
        host = f" ({self.record.host})" if self.record.host else ""
        return (
            f"{Path(self.record.model).name} is working as process {self.record.pid} of another "
            f"machine or container{host} that shares this data folder. Run k3tui there to take "
            "that over or stop it."
        )

    def terminate(self) -> None:
        """Waits until it has saved and exited. Its work stays pending, for anyone to claim."""
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        signalled = 0
        self._reload()
        while self.alive:
            # The pid is 0 until a new process has published its own.
            if self.record.pid != signalled and self._send(signal.SIGTERM):
                signalled = self.record.pid
            self._wait(deadline)
        self._reload()

    def stop(self) -> None:
        """Cancels its work, as Esc would. A window stays open."""
        if self.in_window:
            deadline = time.monotonic() + _TIMEOUT_SECONDS
            while self.alive and self.unfinished:
                self._send(STOP_WORK)  # each time, since a window that is still opening ignores it
                self._wait(deadline)
            return
        self.terminate()
        with closing(SessionStore()) as store:
            for task in self.unfinished:
                with suppress(UsageError):  # deleted since, or damaged
                    session = store.claim(task.session)
                    if session:
                        session.cancel_all()
                        session.release()
        self.remove()

    def remove(self) -> None:
        """Deletes its record and its lock file."""
        remove_record(self.path)

    def _wait(self, deadline: float) -> None:
        if self.runs_elsewhere():
            raise K3Error(self.whereabouts)
        if time.monotonic() > deadline:
            pid = self.record.pid
            raise K3Error(
                f"Process {pid} does not stop. `{KILL_COMMAND} {pid}` ends it, and keeps the text."
            )
        time.sleep(0.05)
        self._reload()

    def _reload(self) -> None:
        self.record = _read(self.path) or self.record

    def _is_here(self) -> bool:
        return self.record.pid > 0 and holds_lock(self.record.pid, self._lock_path)

    def _send(self, number: signal.Signals) -> bool:
        """Signals the process that holds the lock, and no other that has the same pid."""
        if not self._is_here():
            return False
        send_signal(self.record.pid, self._lock_path, number)
        return True


def _read(path: Path) -> WorkRecord | None:
    """The record, or None if it is gone, torn or from a newer k3tui."""
    try:
        return read_record(path, WorkRecord)
    except RecordError:
        return None


def work_processes() -> list[WorkProcess]:
    """Those that have tasks, oldest first. One that has exited stays until it is taken over."""
    found = []
    for path in sorted(data_dir().glob("work/*.json")):
        record = _read(path)
        if not record:
            continue
        process = WorkProcess(path, record)
        if record.tasks:
            found.append(process)
        elif not process.alive:
            process.remove()
    return found


def delete_session(store: SessionStore, id_: int) -> None:
    """Deletes a session, and its title from the records of processes that have exited.

    A process that is alive drops it by itself, the next time that it publishes.
    """
    try:
        store.delete(store.unloaded(id_))
    finally:
        for process in work_processes():
            record = process.record
            tasks = [task for task in record.tasks if store.exists(task.session)]
            if tasks != record.tasks and not process.alive:
                record.tasks = tasks
                if tasks:
                    write_record(process.path, record, durable=False)
                else:
                    process.remove()


class OwnProcess(WorkProcess):
    """This process, which writes its record and holds the lock."""

    def __init__(self, path: Path, record: WorkRecord, lock: FileLock) -> None:
        super().__init__(path, record)
        self._lock = lock
        self._heir: subprocess.Popen[bytes] | None = None
        accept_signals(self._lock_path)
        record.pid = os.getpid()
        record.host = socket.gethostname()

    @classmethod
    def create(cls) -> Self:
        path = new_record_path(data_dir() / "work")
        with writing(path):
            path.parent.mkdir(0o700, exist_ok=True)
            return cls(path, WorkRecord(), FileLock.acquire(path.with_suffix(".lock")))

    @classmethod
    def inherit(cls, path: Path) -> Self | None:
        """Takes over a window's record and lock once it has saved. None if it left no work."""
        lock = FileLock.inherit()
        record = read_record(path, WorkRecord)
        return cls(path, record, lock) if record else None

    def publish(self, tasks: Iterable[Task]) -> None:
        """Writes the record. It does not wait for the disk, since this is done every second."""
        self.record.tasks = list(tasks)
        write_record(
            self.path, self.record, durable=False, enc_hook=lambda path: str(path.absolute())
        )

    def announce_detaching(self, tasks: Iterable[Task]) -> None:
        """Starts the detached process, which takes the work once this one closes or is killed.

        Call it before saving, since Windows kills a process five seconds after its window closes.
        """
        command = [sys.executable, "-P", "-m", "k3tui.sessions.detached", str(self.path)]
        self.record.pid = 0
        self.record.detached = True
        self.publish(tasks)
        with writing(self.path):
            self._heir = start_detached(command, self._lock.descriptor)

    def close(self, tasks: list[Task], *, detach: bool = False) -> bool:
        """Leaves a record of these tasks, and says whether a detached process has taken them."""
        with suppress(K3Error, OSError), self._lock:
            self.publish(tasks)
            if not tasks:
                self.remove()
        if self._heir and self._heir.stdin:
            self._heir.stdin.close()
        return detach and bool(tasks)
