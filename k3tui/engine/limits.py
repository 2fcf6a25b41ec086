"""Measures what the machine can do at best: direct reads, memory and arithmetic."""

import mmap
import os
import statistics
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from k3tui.engine.native import ALIGNMENT, kernel_sets, lib

_READERS = 4
_BLOCK = 4 << 20

Place = tuple[Path, int, int]  # a file, an offset and a size


def memory_speed(kernels: str, threads: int, size: int, seconds: float) -> float:
    return float(lib.k3_memory_speed(kernel_sets().index(kernels), threads, size, seconds))


def arithmetic_speed(kernels: str, threads: int, seconds: float) -> float:
    return float(lib.k3_arithmetic_speed(kernel_sets().index(kernels), threads, seconds))


def blocks_of(paths: Iterable[Path]) -> list[Place]:
    """Whole files, as places to read."""
    return [(path, at, _BLOCK) for path in paths for at in range(0, path.stat().st_size, _BLOCK)]


def disk_speed(places: Sequence[Place], seconds: float) -> float:
    """Bytes a second of plain direct reads, a few at a time, until the places or the time end."""
    waiting, start = iter(places), time.monotonic()

    def read_some(_: int) -> int:
        done = 0
        with mmap.mmap(-1, _BLOCK, flags=mmap.MAP_PRIVATE | mmap.MAP_ANON) as buffer:
            if hasattr(mmap, "MADV_HUGEPAGE"):
                buffer.madvise(mmap.MADV_HUGEPAGE)
            for place in waiting:
                done += _read_uncached(place, buffer)
                if time.monotonic() - start > seconds:
                    break
        return done

    with ThreadPoolExecutor(_READERS) as readers:
        return sum(readers.map(read_some, range(_READERS))) / (time.monotonic() - start)


def disk_latency(places: Sequence[Place]) -> float:
    """The seconds that one small read takes."""
    times = []
    with mmap.mmap(-1, ALIGNMENT) as buffer:
        for path, offset, _ in places:
            start = time.monotonic()
            _read_uncached((path, offset, ALIGNMENT), buffer)
            times.append(time.monotonic() - start)
    return statistics.median(times)


def _read_uncached(place: Place, buffer: mmap.mmap) -> int:
    path, offset, size = place
    offset, size = offset - offset % ALIGNMENT, min(size + -size % ALIGNMENT, len(buffer))
    try:
        return _read(path, getattr(os, "O_DIRECT", 0), offset, size, buffer)
    except OSError:
        return _read(path, 0, offset, size, buffer)


def _read(path: Path, direct: int, offset: int, size: int, buffer: mmap.mmap) -> int:
    descriptor = os.open(path, os.O_RDONLY | direct)

    def drop_cached_pages() -> None:
        if not direct and hasattr(os, "posix_fadvise"):
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
            os.posix_fadvise(descriptor, offset, size, os.POSIX_FADV_DONTNEED)

    try:
        drop_cached_pages()
        with memoryview(buffer) as whole, whole[:size] as part:
            return os.preadv(descriptor, [part], offset)
    finally:
        drop_cached_pages()
        os.close(descriptor)
