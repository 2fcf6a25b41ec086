"""The system calls of Linux and macOS."""

import ctypes
import fcntl
import mmap
import os
import resource
import shlex
import shutil
import signal
import subprocess
import sys
import termios
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

assert sys.platform != "win32"

# ---- Files ----

DIRECT_READS = getattr(os, "O_DIRECT", 0)  # for `open_descriptor`. On macOS, see `avoid_caching`
PARTIAL_FOLDER_MODE = 0o700  # of the folder in which a file is written before it gets its name
_DESCRIPTOR_FOLDER = Path("/dev/fd")
_RESERVED_DESCRIPTORS = 128  # for States, databases and a server's clients


def open_descriptor(path: str | os.PathLike[str], flags: int) -> int:
    """Opens a file as `os.open` does. Others may still rename or delete it."""
    return os.open(path, flags, 0o666)


def keep_until_closed(path: Path) -> tuple[int, Callable[[], Path]]:
    """Opens a file, which is deleted when the descriptor closes, however the process ends.

    The function that is returned with it gives a path for one reading with `open_descriptor`.
    """
    descriptor = os.open(path, os.O_RDONLY)
    path.unlink()

    def rewound() -> Path:
        os.lseek(descriptor, 0, os.SEEK_SET)  # on macOS, opening that path shares this offset
        return _DESCRIPTOR_FOLDER / str(descriptor)

    return descriptor, rewound


def replace_file(source: Path, target: Path) -> None:
    """Renames a file atomically, in place of any that has that name."""
    source.replace(target)


def copy_permissions(source: Path, target: Path) -> None:
    shutil.copymode(source, target)


def file_stamp(path: Path) -> tuple[int, int, int, int]:
    """A file's inode, its size, and its times of modification and of change in nanoseconds."""
    stat = path.stat()
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def read_at(descriptor: int, buffer: memoryview, offset: int) -> int:
    """Reads into the buffer with one call, and returns the count of bytes."""
    return os.preadv(descriptor, [buffer], offset)


def sync_descriptor(descriptor: int) -> None:
    """Waits until what was written to an open file would survive a power cut."""
    if hasattr(fcntl, "F_FULLFSYNC"):  # on macOS, fsync stops at the drive's cache
        with suppress(OSError):  # not every filesystem there can go further
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def sync(path: Path) -> None:
    """Waits until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        sync_descriptor(descriptor)
    finally:
        os.close(descriptor)


def reader_of(paths: set[str]) -> str | None:
    """Names a process that may be k3tui, and has one of these files open. The paths are real."""
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            is_python = "python" in Path(process.exe()).name.lower()
            if is_python and any(file.path in paths for file in process.open_files()):
                return f"Process {process.pid}"
    return None


def is_descriptor_path(path: Path) -> bool:
    """Whether a path names an open descriptor, as a shell's `>(command)` does."""
    return path.absolute().parent.resolve() == _DESCRIPTOR_FOLDER.resolve()


def spare_descriptors(wanted: int) -> int:
    """How many more files may stay open, up to `wanted`. Raises the soft limit, 256 on macOS."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return wanted
    taken = psutil.Process().num_fds() + _RESERVED_DESCRIPTORS
    limit = taken + wanted if hard == resource.RLIM_INFINITY else min(taken + wanted, hard)
    if limit > soft:
        with suppress(OSError, ValueError):  # macOS has a further limit of its own
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    return min(wanted, resource.getrlimit(resource.RLIMIT_NOFILE)[0] - taken)


def allow_holes(descriptor: int) -> None:
    """Lets the unwritten parts of an open file take no room, if its filesystem can do that."""


def allocated_bytes(path: Path) -> int:
    """The room that a file takes, which leaves out its holes."""
    return path.stat().st_blocks * 512


# ---- Locks ----


def lock_descriptor(descriptor: int, *, shared: bool, wait: bool) -> bool:
    """Locks an open file until its last descriptor closes. Returns False if it is held already."""
    operation = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    try:
        fcntl.flock(descriptor, operation if wait else operation | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def close_locked(descriptor: int) -> None:
    """Closes a descriptor that may hold a lock."""
    os.close(descriptor)


def awaits_heir(path: Path) -> bool:
    """Whether a file's lock is free only until a process from `start_detached` takes it over."""
    return False  # an inherited descriptor holds the lock itself


# ---- The page cache ----

_MS_INVALIDATE = 2  # a flag of msync


def avoid_read_ahead(descriptor: int) -> None:
    """Tells the system to read no more of an open file than is asked for."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)


def avoid_caching(descriptor: int) -> None:
    """Turns off read-ahead for an open file, and on macOS the page cache too."""
    avoid_read_ahead(descriptor)
    if hasattr(fcntl, "F_NOCACHE"):
        fcntl.fcntl(descriptor, fcntl.F_NOCACHE, 1)


def drop_cached_pages(descriptor: int, offset: int = 0, size: int = 0) -> None:
    """Hints that a range, or the whole file, should not crowd others out of the page cache."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, offset, size, os.POSIX_FADV_DONTNEED)


def evict_cached_pages(descriptor: int, offset: int, size: int) -> None:
    """Removes a range from the page cache, so that the next read of it reaches the drive."""
    drop_cached_pages(descriptor, offset, size)
    start = offset - offset % mmap.PAGESIZE
    end = min(offset + size, os.fstat(descriptor).st_size)
    if hasattr(fcntl, "F_NOCACHE") and start < end:
        # macOS serves cached pages even with F_NOCACHE, and drops them only through a mapping.
        import numpy as np  # it is slow to load, and most commands need none of it

        with mmap.mmap(descriptor, end - start, prot=mmap.PROT_READ, offset=start) as pages:
            address = ctypes.c_void_p(np.frombuffer(pages, np.uint8).ctypes.data)
            ctypes.CDLL(None).msync(address, ctypes.c_size_t(len(pages)), _MS_INVALIDATE)


# ---- Memory and processors ----

# The fields of macOS's rusage_info_v4, as an array of 64-bit words.
_RUSAGE_VERSION, _RUSAGE_WORDS, _FOOTPRINT, _PEAK_FOOTPRINT = 4, 37, 9, 30


def anonymous_pages(size: int, *, huge: bool = False) -> mmap.mmap:
    """Zeroed pages that become resident as they are touched."""
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANON)
    if sys.platform == "linux":
        with suppress(OSError):  # the kernel has no huge pages
            pages.madvise(mmap.MADV_HUGEPAGE if huge else mmap.MADV_NOHUGEPAGE)
    return pages


def system_memory() -> tuple[int, int]:
    """The machine's memory, and how much more of it programs can take, in bytes."""
    memory = psutil.virtual_memory()
    return memory.total, memory.available


def _footprint(field: int) -> int:
    """On macOS, a count of bytes that includes the pages that were compressed or swapped out."""
    usage = (ctypes.c_uint64 * _RUSAGE_WORDS)()
    if sys.platform == "darwin":
        ctypes.CDLL(None).proc_pid_rusage(os.getpid(), _RUSAGE_VERSION, usage)
    return int(usage[field])


def rss() -> int:
    """The bytes of memory that this process takes."""
    return max(psutil.Process().memory_info().rss, _footprint(_FOOTPRINT))


def peak_rss() -> int:
    """The most that `rss` has been."""
    with suppress(OSError):
        # Unlike getrusage, VmHWM does not count the process that started this one.
        status = Path("/proc/self/status").read_text().split()
        if "VmHWM:" in status:
            return int(status[status.index("VmHWM:") + 1]) * 1024
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    return max(peak, _footprint(_PEAK_FOOTPRINT))


def trim_heap() -> None:
    """Returns freed memory to the system, where the C library would rather keep it."""
    with suppress(AttributeError, OSError):
        ctypes.CDLL(None).malloc_trim(0)


def share_one_heap() -> None:
    """Makes later threads allocate from the main heap, the only one that `trim_heap` can shrink."""
    m_arena_max = -8
    with suppress(AttributeError, OSError):
        ctypes.CDLL(None).mallopt(m_arena_max, 1)


def cpu_affinity() -> set[int] | None:
    """The logical CPUs that this process may run on, or None if the system has no affinity."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None


# ---- The terminal and the shell ----

DEFAULT_EDITOR = "vi"
KILL_COMMAND = "kill -9"  # followed by a process's number


def prepare_terminal() -> None:
    """Makes the terminal obey escape sequences, and send HANGUP when it closes."""


def has_terminal() -> bool:
    """Whether standard input is a terminal that has not closed."""
    return os.isatty(0)


def stdin_bytes_waiting() -> int:
    """How many bytes standard input holds now. None is consumed. May raise OSError."""
    return int.from_bytes(fcntl.ioctl(0, termios.FIONREAD, bytes(4)), sys.byteorder)


def is_closed_pipe(error: OSError) -> bool:
    """Whether a write to standard output failed because its reader has gone."""
    return isinstance(error, BrokenPipeError)


def quote(*arguments: object) -> str:
    """The arguments of a command as they are typed at the shell's prompt."""
    return shlex.join(map(str, arguments))


def expand_wildcards(arguments: Sequence[Path]) -> list[Path]:
    """The files that some arguments name. The shell has expanded them already."""
    return list(arguments)


def split_command(command: str) -> list[str]:
    """The program and the arguments in a command line. May raise ValueError."""
    return shlex.split(command)


# ---- Signals and processes ----

HANGUP = signal.SIGHUP  # the terminal has closed
STOP_WORK = signal.SIGUSR1  # asks a window of the app to stop its work, and to stay open


def stop_signals() -> list[signal.Signals]:
    """The signals that ask this process to end. Under nohup, a hangup is not one of them."""
    if signal.getsignal(HANGUP) == signal.SIG_IGN:
        return [signal.SIGINT, signal.SIGTERM]
    return [signal.SIGINT, signal.SIGTERM, HANGUP]


def accept_signals(lock: Path) -> None:
    """Lets other processes reach this one, which holds the lock on a file, with `send_signal`."""


def holds_lock(pid: int, lock: Path) -> bool:
    """Whether the process with this number here is this user's, and the one that locked a file."""
    try:
        return any(Path(file.path) == lock.resolve() for file in psutil.Process(pid).open_files())
    except psutil.Error:
        return False


def send_signal(pid: int, lock: Path, number: signal.Signals) -> None:
    """Sends SIGTERM or STOP_WORK to the process that `holds_lock`, unless it has exited."""
    with suppress(ProcessLookupError):
        os.kill(pid, number)


def start_detached(command: Sequence[str | Path], lock: int) -> "subprocess.Popen[bytes]":
    """Starts a process that has no terminal and outlives this one.

    Its standard input is a pipe from this one, and its standard output is the locked descriptor.
    """
    return subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=lock,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )


def new_event_loop() -> "AbstractEventLoop":
    """An event loop for a server."""
    import asyncio  # it is slow to load, and most commands need none of it

    return asyncio.new_event_loop()
