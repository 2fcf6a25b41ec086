"""The lock on a file by which k3tui's processes keep out of each other's work."""

import os
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from k3tui.errors import UsageError
from k3tui.files import writing
from k3tui.system import awaits_heir, close_locked, lock_descriptor, open_descriptor


class FileLock:
    """A lock that is held, until it is released or collected, or the process ends.

    It belongs to its descriptor and to no thread. A process from `start_detached` takes it over
    with `FileLock.inherit`, and `is_locked` holds throughout.
    """

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._close = weakref.finalize(self, close_locked, descriptor)

    @classmethod
    def acquire(cls, path: Path, *, shared: bool = False, create: bool = True) -> Self:
        """Waits for the lock. With `create`, a missing file is made. May raise OSError."""
        lock = cls._acquire(path, shared, create, wait=True)
        assert lock
        return lock

    @classmethod
    def try_acquire(cls, path: Path, *, shared: bool = False, create: bool = True) -> Self | None:
        """Like `acquire`, but returns None at once if the lock is held elsewhere."""
        return cls._acquire(path, shared, create, wait=False)

    @classmethod
    def inherit(cls) -> Self:
        """In a process from `start_detached`: waits for its parent to close the pipe or to end."""
        sys.stdin.buffer.read()
        lock = cls(os.dup(sys.stdout.fileno()))
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        lock_descriptor(lock.descriptor, shared=False, wait=True)
        return lock

    @classmethod
    def _acquire(cls, path: Path, shared: bool, create: bool, wait: bool) -> Self | None:
        flags = os.O_WRONLY if create and not shared else os.O_RDONLY  # as NFS requires
        if create:
            flags |= os.O_CREAT
        while True:
            lock = cls(open_descriptor(path, flags))
            if not lock_descriptor(lock.descriptor, shared=shared, wait=wait):
                lock.release()
                return None
            # The last holder may have deleted the file, and a lock on that one excludes nobody.
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(lock.descriptor), path.stat()):
                    return lock
            lock.release()

    def release(self) -> None:
        """Lets go of the lock, and leaves the file. A second call does nothing."""
        self._close()

    def release_and_remove(self, path: Path) -> None:
        """Deletes the lock's file, lets go, and removes the file's folder if that is now empty."""
        with suppress(OSError):
            path.unlink()
        self.release()  # first, since on Windows a deleted file may stay listed while it is open
        with suppress(OSError):
            path.parent.rmdir()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


def is_locked(path: Path) -> bool:
    """Whether some process holds the exclusive lock. A file that cannot be opened is not held."""
    try:
        lock = FileLock.try_acquire(path, shared=True, create=False)
    except OSError:
        return False
    if lock is None:
        return True
    lock.release()
    return awaits_heir(path)


@contextmanager
def locked(folder: Path, activity: str, name: str = "lock") -> Iterator[FileLock]:
    """Makes a folder and holds the lock file in it, or says "Another k3tui is `activity`"."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock.try_acquire(folder / name)
    if lock is None:
        raise UsageError(f"Another k3tui is {activity}. Wait for it.")
    with lock:
        yield lock
