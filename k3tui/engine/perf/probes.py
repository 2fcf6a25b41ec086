"""Measures what the machine can do at best: direct reads, memory and arithmetic."""

import os
import statistics
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from k3tui.engine.native import ALIGNMENT, Floats, floats, kernel_sets, lib
from k3tui.system import (
    DIRECT_READS,
    avoid_caching,
    drop_cached_pages,
    evict_cached_pages,
    open_descriptor,
    read_at,
)

_READERS = 32  # as many as reader.c gives a drive
_BLOCK = 4 << 20
SMALL_READ = 128 << 10  # as in reader.c

Place = tuple[Path, int, int]  # a file, an offset and a size


def memory_speed(kernels: str, threads: int, size: int, seconds: float) -> float:
    return float(lib.k3_memory_speed(kernel_sets().index(kernels), threads, size, seconds))


def arithmetic_speed(kernels: str, threads: int, seconds: float) -> float:
    return float(lib.k3_arithmetic_speed(kernel_sets().index(kernels), threads, seconds))


def blocks_of(paths: Iterable[Path]) -> list[Place]:
    """Whole files, as places to read."""
    return [(path, at, _BLOCK) for path in paths for at in range(0, path.stat().st_size, _BLOCK)]


def disk_speed(places: Sequence[Place], seconds: float, readers: int = _READERS) -> float:
    """Bytes a second of plain direct reads, many at a time, until the places or the time end."""
    waiting = iter(places)
    room = max(min(size, _BLOCK) for _, _, size in places) + ALIGNMENT
    buffers = [floats(room // 4, huge=True) for _ in range(min(readers, len(places)))]
    for buffer in buffers:
        buffer.fill(0)  # page faults are no part of a disk's speed
    start = time.perf_counter()

    def read_some(buffer: Floats) -> tuple[int, float]:
        done = 0
        began = time.perf_counter()
        for place in waiting:
            done += read_uncached(place, buffer)
            if time.perf_counter() - start > seconds:
                break
        return done, time.perf_counter() - began

    with ThreadPoolExecutor(len(buffers)) as pool:
        counts, times = zip(*pool.map(read_some, buffers), strict=True)
    return float(sum(counts) / max(times))


def disk_latency(places: Sequence[Place]) -> float:
    """The seconds that one small read takes."""
    times = []
    buffer = floats(ALIGNMENT // 4)
    for path, offset, _ in places:
        start = time.perf_counter()
        read_uncached((path, offset, ALIGNMENT), buffer)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def read_uncached(place: Place, buffer: Floats) -> int:
    """Reads a place from its drive, past the page cache. Returns the bytes read."""
    path, offset, size = place
    offset -= offset % ALIGNMENT
    size = min(size + -size % ALIGNMENT, _BLOCK)
    try:
        return _read(path, DIRECT_READS, offset, buffer[: size // 4])
    except OSError:
        return _read(path, 0, offset, buffer[: size // 4])


def _read(path: Path, direct: int, offset: int, buffer: Floats) -> int:
    """Reads into the buffer, evicting the range first unless it is a small direct read.

    Some filesystems accept O_DIRECT and buffer anyway.
    """
    descriptor = open_descriptor(path, os.O_RDONLY | direct)
    size = buffer.nbytes
    trusted = direct and size < SMALL_READ
    try:
        if not trusted:
            avoid_caching(descriptor)
            evict_cached_pages(descriptor, offset, size)
        return read_at(descriptor, buffer.data, offset)
    finally:
        if not trusted:
            drop_cached_pages(descriptor, offset, size)
        os.close(descriptor)
