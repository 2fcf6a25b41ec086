"""The cores and the memory that this process may really use."""

import math
from collections.abc import Iterator
from pathlib import Path

import psutil

from k3tui.system import cpu_affinity, system_memory
from k3tui.system import rss as rss

ROOT = Path("/")

# The files that hold a cgroup's limit and usage, and the keys of its reclaimable page cache.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ("active_file", "inactive_file")),
    ("memory.high", "memory.current", ("active_file", "inactive_file")),
    (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
)


def _words(path: Path) -> list[str]:
    try:
        return path.read_text(encoding="utf-8", errors="surrogateescape").split()
    except OSError:
        return []


def _number(path: Path) -> int | None:
    words = _words(path)
    return int(words[0]) if words and words[0].isdigit() else None


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of its ancestors, in version 1 or 2."""
    for line in _words(ROOT / "proc/self/cgroup"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            for group in (own, *own.parents):
                yield ROOT / "sys/fs/cgroup" / controllers / group


def _memory_limits() -> Iterator[tuple[int, int]]:
    """Each limit on this process's memory, and how much of it is free, in bytes."""
    total, available = system_memory()
    yield total, available
    for group in _cgroups("memory"):
        for limit_file, usage_file, cache_keys in _MEMORY_FILES:
            limit = _number(group / limit_file)
            if limit and limit < total:
                words = _words(group / "memory.stat")
                stat = dict(zip(words[::2], words[1::2], strict=False))
                cache = sum(int(stat.get(key, 0)) for key in cache_keys)
                usage = _number(group / usage_file) or 0
                yield limit, max(limit - usage + cache, 0)


def total_memory() -> int:
    return min(limit for limit, _ in _memory_limits())


def available_memory() -> int:
    return min(free for _, free in _memory_limits())


def _core_of(cpu: int) -> str:
    """A name that the logical CPUs of one physical core share."""
    siblings = ROOT / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"
    return "".join(_words(siblings)) or str(cpu)


def usable_cores() -> int:
    """The physical cores that affinity and the cgroup allow."""
    cores = psutil.cpu_count(logical=False) or 1
    allowed = cpu_affinity()
    if allowed:
        cores = len({_core_of(cpu) for cpu in allowed})
    for group in _cgroups("cpu"):
        quota = _words(group / "cpu.max") or (
            _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        )
        if len(quota) == 2 and quota[0].isdigit():
            cores = min(cores, math.ceil(int(quota[0]) / int(quota[1])))
    return max(cores, 1)
