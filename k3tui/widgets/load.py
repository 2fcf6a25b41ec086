"""Measures how much of the processor other programs are using."""

import time
from collections import deque
from typing import NamedTuple

import psutil

from k3tui.system import cpu_affinity

_SAMPLE_SECONDS = 1
_SAMPLES = 4  # that a reading covers, so that a short burst does not count
# The machine becomes busy at one share and quiet at a lower one, so that the notice is steady.
_BUSY_SHARE = 0.35
_QUIET_SHARE = 0.25


class CpuSeconds(NamedTuple):
    """Running totals, on the logical CPUs that this process may use."""

    available: float
    others: float  # taken by other processes, or by a hypervisor


def cpu_seconds() -> CpuSeconds:
    allowed = cpu_affinity()
    cpus = [cpu for n, cpu in enumerate(psutil.cpu_times(True)) if not allowed or n in allowed]
    used = sum(cpu.user + cpu.system + getattr(cpu, "steal", 0) for cpu in cpus)
    return CpuSeconds(len(cpus) * time.monotonic(), used - time.process_time())


class LoadMeter:
    """Follows the share of the processor that other programs took in the last few seconds."""

    def __init__(self) -> None:
        self._samples: deque[CpuSeconds] = deque(maxlen=_SAMPLES + 1)
        self._next_sample = 0.0
        self.share = 0.0

    def busy_share(self) -> float:
        """Returns that share if it is enough to slow the engine, or else 0. Call it often."""
        if time.monotonic() >= self._next_sample:
            self._next_sample = time.monotonic() + _SAMPLE_SECONDS
            self.add(cpu_seconds())
        return self.share

    def add(self, sample: CpuSeconds) -> None:
        self._samples.append(sample)
        first = self._samples[0]
        if len(self._samples) > _SAMPLES // 2:
            share = min((sample.others - first.others) / (sample.available - first.available), 1)
            threshold = _QUIET_SHARE if self.share else _BUSY_SHARE
            self.share = share if share >= threshold else 0
