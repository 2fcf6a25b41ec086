"""Measures this machine's speeds without a model, as a projection needs them."""

import os
from pathlib import Path

from k3tui import machine
from k3tui.engine.perf import probes
from k3tui.engine.perf.rates import ARITHMETIC_SHARE, MEMORY_SHARE, Rates
from k3tui.errors import OutputError
from k3tui.files import nearest_existing, probe_file
from k3tui.system import avoid_caching
from k3tui.units import GB

DISK_SECONDS = 1.0  # how long each drive is read for
TEST_FILE_BLOCKS = 64  # of 4 MiB
LATENCY = 1e-4  # seconds, of an NVMe drive


def measure_processor(kernels: str, threads: int) -> Rates:
    """The speeds of memory and arithmetic. The caller fills in `disk`, which is left at 0."""
    size = min(machine.available_memory() // 4, GB // 2)
    memory = probes.memory_speed(kernels, threads, size, 0.2) or GB
    arithmetic = probes.arithmetic_speed(kernels, threads, 0.05) or GB
    return Rates(0, LATENCY, MEMORY_SHARE * memory, ARITHMETIC_SHARE * arithmetic)


def measure_files(paths: list[Path]) -> float:
    """The bytes a second of direct reads from the first few of these files."""
    return probes.disk_speed(probes.blocks_of(paths[:8]), DISK_SECONDS)


def measure_drive(folder: Path) -> float:
    """The bytes a second of direct reads from a folder's drive, which must be writable."""
    speed = measure_test_file(folder, DISK_SECONDS)
    if not speed:
        raise OutputError(
            f"The drive of {folder} cannot be timed, since a test file of 268 MB cannot be "
            "written there. Make room, or name another folder to `k3tui doctor`."
        )
    return speed


def measure_test_file(folder: Path, seconds: float) -> float | None:
    """The bytes a second of direct reads from a test file, or None if none can be written."""
    block = os.urandom(4 << 20)
    try:
        with probe_file(nearest_existing(folder)) as path, path.open("wb") as file:
            avoid_caching(file.fileno())
            for _ in range(TEST_FILE_BLOCKS):
                file.write(block)
            file.flush()
            os.fsync(file.fileno())
            return probes.disk_speed(probes.blocks_of([path]), seconds)
    except OSError:
        return None
