"""Other programs for a benchmark to run beside: one that holds memory, and busy loops."""

import mmap
import multiprocessing
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.synchronize import Event
from pathlib import Path

import psutil

from k3tui import machine
from k3tui.units import MB

_MAX_PIECE = 512 * MB
_CLOSE_ENOUGH = 16 * MB
_PROCESSES = multiprocessing.get_context("spawn")


def _hold(available: int, ready: Event) -> None:
    Path("/proc/self/oom_score_adj").write_text("1000")  # if memory runs out, this is killed first
    flags = mmap.MAP_PRIVATE | mmap.MAP_POPULATE
    held = []
    while (excess := psutil.virtual_memory().available - available) > _CLOSE_ENOUGH:
        held.append(mmap.mmap(-1, min(excess, _MAX_PIECE), flags))
    ready.set()
    signal.pause()


def _spin(ready: Event) -> None:
    ready.set()
    while True:
        pass


@contextmanager
def _beside(count: int, target: Callable[..., None], *arguments: object) -> Iterator[None]:
    processes = []
    try:
        for _ in range(count):
            ready = _PROCESSES.Event()
            processes.append(_PROCESSES.Process(target=target, args=(*arguments, ready)))
            processes[-1].start()
            while processes[-1].is_alive() and not ready.wait(0.1):
                pass
        yield
        if not all(process.is_alive() for process in processes):
            raise SystemExit("A process that should have run throughout ended, so nothing counts.")
    finally:
        for process in processes:
            process.kill()
            process.join()


@contextmanager
def scarce_memory(available: int) -> Iterator[None]:
    """Holds all but so many bytes of what Linux says is available."""
    if psutil.swap_memory().total:
        raise SystemExit("Held memory would be swapped out. Run `swapoff -a` first.")
    with _beside(1, _hold, available):
        yield


@contextmanager
def busy_cores() -> Iterator[None]:
    """Runs a busy loop for each core."""
    with _beside(machine.usable_cores(), _spin):
        yield
