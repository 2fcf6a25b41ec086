"""The file lock: whom it excludes, and for how long."""

import sys
from pathlib import Path

import pytest
from helpers import wait_until

from k3tui import locks
from k3tui.errors import UsageError
from k3tui.locks import FileLock, is_locked, locked
from k3tui.system import lock_descriptor, start_detached


def test_shared_locks_exclude_only_an_exclusive_one(tmp_path):
    path = tmp_path / "lock"
    with FileLock.acquire(path, shared=True), FileLock.acquire(path, shared=True):
        assert FileLock.try_acquire(path) is None and not is_locked(path)
    with FileLock.acquire(path):
        assert FileLock.try_acquire(path, shared=True) is None and is_locked(path)
    assert not is_locked(path)


def test_locking_neither_changes_a_file_nor_makes_one_unasked(tmp_path):
    path = tmp_path / "results"
    with pytest.raises(FileNotFoundError):
        FileLock.acquire(path, create=False)
    assert not is_locked(path) and not path.exists()
    path.write_text("kept")
    FileLock.acquire(path).release()
    assert path.read_text() == "kept"


def test_the_flock_of_an_earlier_release_is_respected_and_kept_out(tmp_path):
    fcntl = pytest.importorskip("fcntl", reason="no earlier release ran on Windows")
    with (tmp_path / "lock").open("wb") as theirs:
        with locked(tmp_path, "packing"), pytest.raises(BlockingIOError):
            fcntl.flock(theirs, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(theirs, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with pytest.raises(UsageError, match="k3tui is packing"), locked(tmp_path, "packing"):
            pass


def test_a_lock_file_deleted_by_its_last_holder_is_made_again(tmp_path, monkeypatch):
    path = tmp_path / "lock"

    def delete_then_lock(descriptor, **options):
        monkeypatch.setattr(locks, "lock_descriptor", lock_descriptor)
        path.unlink()
        return lock_descriptor(descriptor, **options)

    monkeypatch.setattr(locks, "lock_descriptor", delete_then_lock)
    with FileLock.acquire(path):
        assert is_locked(path)


def test_a_detached_process_keeps_the_lock_that_it_inherits(tmp_path):
    path = tmp_path / "lock"
    program = """
import os, time
from k3tui.locks import FileLock
lock = FileLock.inherit()
os.mkdir("inherited")
while os.path.exists("inherited"): time.sleep(0.01)
"""
    with FileLock.acquire(path) as lock:
        heir = start_detached([sys.executable, "-c", program], lock.descriptor)
    with heir:
        try:
            assert is_locked(path) and not Path("inherited").exists()
            heir.stdin.close()
            wait_until(Path("inherited").exists)
            assert FileLock.try_acquire(path) is None
        finally:
            heir.kill()
    wait_until(lambda: not is_locked(path))
