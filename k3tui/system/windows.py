"""The system calls of Windows. `posix.py` says what each is for, and this how Windows differs."""

import ctypes
import errno
import glob
import mmap
import msvcrt
import os
import re
import shlex
import shutil
import signal
import stat
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from ctypes import byref, sizeof
from ctypes.wintypes import DWORD
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import psutil

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

assert sys.platform == "win32"

from k3tui.system import win32  # noqa: E402

T = TypeVar("T")

# ---- Files ----

DIRECT_READS = 1 << 30  # a bit that no flag of `os.open` has
PARTIAL_FOLDER_MODE = 0o777  # with 0o700, the file would keep that folder's private access list
_SHARE_ALL = win32.FILE_SHARE_READ | win32.FILE_SHARE_WRITE | win32.FILE_SHARE_DELETE
_RETRY_SECONDS = (0.001, 0.01, 0.05, 0.1, 0.2, 0.4, 0.8, 1.6)
_TICKS_TO_1970 = 116_444_736_000_000_000  # of 100 ns, from 1601
_MAX_SECURITY_BYTES = 1 << 17


def _retrying(call: Callable[[], T], path: str | os.PathLike[str], *busy: int) -> T:
    """Calls again while it fails with one of these errors. Virus scanners hold files briefly."""
    pauses = iter(_RETRY_SECONDS)
    while True:
        try:
            return call()
        except OSError as error:
            pause = next(pauses, None)
            if pause is None or error.winerror not in busy:
                cause = str(error.strerror).rstrip(".")
                raise OSError(error.errno, cause, os.fspath(path), error.winerror) from None
            time.sleep(pause)


def _create_file(path: str | os.PathLike[str], access: int, disposition: int, flags: int) -> int:
    arguments = os.fspath(path), access, _SHARE_ALL, None, disposition, flags, None
    return int(
        _retrying(partial(win32.CreateFileW, *arguments), path, win32.ERROR_SHARING_VIOLATION)
    )


@contextmanager
def _closing(handle: int) -> Iterator[int]:
    try:
        yield handle
    finally:
        win32.CloseHandle(handle)


def _open_existing(path: Path, access: int = win32.FILE_READ_ATTRIBUTES) -> int:
    flags = win32.FILE_FLAG_BACKUP_SEMANTICS  # which opens folders too
    return _create_file(path, access, win32.OPEN_EXISTING, flags)


def open_descriptor(path: str | os.PathLike[str], flags: int) -> int:
    """A file that Python opens by itself can be neither renamed nor deleted."""
    access = 0
    if not flags & os.O_WRONLY:
        access |= win32.GENERIC_READ
    if flags & (os.O_WRONLY | os.O_RDWR):
        access |= win32.GENERIC_WRITE
    options = 0
    if flags & DIRECT_READS:
        options |= win32.FILE_FLAG_NO_BUFFERING
    if flags & os.O_TEMPORARY:
        options |= win32.FILE_FLAG_DELETE_ON_CLOSE
    disposition = win32.OPEN_ALWAYS if flags & os.O_CREAT else win32.OPEN_EXISTING
    return msvcrt.open_osfhandle(_create_file(path, access, disposition, options), os.O_NOINHERIT)


def keep_until_closed(path: Path) -> tuple[int, Callable[[], Path]]:
    return open_descriptor(path, os.O_RDONLY | os.O_TEMPORARY), lambda: path


def replace_file(source: Path, target: Path) -> None:
    """It fails while anybody has the target open, so it waits a few seconds for that to end."""
    busy = win32.ERROR_SHARING_VIOLATION, win32.ERROR_ACCESS_DENIED
    _retrying(partial(source.replace, target), target, *busy)


def copy_permissions(source: Path, target: Path) -> None:
    part = win32.DACL_SECURITY_INFORMATION
    security = ctypes.create_string_buffer(_MAX_SECURITY_BYTES)
    win32.GetFileSecurityW(str(source), part, security, sizeof(security), byref(DWORD()))
    win32.SetFileSecurityW(str(target), part, security)


def file_stamp(path: Path) -> tuple[int, int, int, int]:
    """`st_ctime` is the time of creation here. The engine reads these same fields."""
    file, times = win32.ByHandleFileInformation(), win32.FileBasicInfo()
    with _closing(_open_existing(path)) as handle:
        win32.GetFileInformationByHandle(handle, byref(file))
        win32.GetFileInformationByHandleEx(
            handle, win32.FILE_BASIC_INFO_CLASS, byref(times), sizeof(times)
        )
    return (
        file.nFileIndexHigh << 32 | file.nFileIndexLow,
        file.nFileSizeHigh << 32 | file.nFileSizeLow,
        max(times.LastWriteTime - _TICKS_TO_1970, 0) * 100,
        max(times.ChangeTime - _TICKS_TO_1970, 0) * 100,  # FAT has none
    )


def read_at(descriptor: int, buffer: memoryview, offset: int) -> int:
    handle = msvcrt.get_osfhandle(descriptor)
    address = byref(ctypes.c_char.from_buffer(buffer))
    count, place = DWORD(), win32.Overlapped(Offset=offset)
    try:
        win32.ReadFile(handle, address, buffer.nbytes, byref(count), byref(place))
    except OSError as error:
        if error.winerror != win32.ERROR_HANDLE_EOF:
            raise
    return count.value


def sync_descriptor(descriptor: int) -> None:
    os.fsync(descriptor)


def sync(path: Path) -> None:
    """It must be open for writing."""
    with _closing(_open_existing(path, win32.GENERIC_WRITE)) as handle:
        win32.FlushFileBuffers(handle)


def _is_open_elsewhere(path: str | Path, sharing: int) -> bool:
    """Whether anybody has a file open in a way that `sharing` does not allow."""
    arguments = str(path), win32.GENERIC_READ, sharing, None, win32.OPEN_EXISTING, 0, None
    try:
        win32.CloseHandle(win32.CreateFileW(*arguments))
    except OSError as error:
        return error.winerror == win32.ERROR_SHARING_VIOLATION
    return False


def reader_of(paths: set[str]) -> str | None:
    """Listing another process's files can hang, so it finds only that there is one."""
    return "Another program" if any(_is_open_elsewhere(path, 0) for path in paths) else None


def is_descriptor_path(path: Path) -> bool:
    """Named pipes and devices, such as NUL, are the nearest thing."""
    return os.path.abspath(path).startswith("\\\\.\\")  # noqa: PTH100 (only it knows devices)


def spare_descriptors(wanted: int) -> int:
    """The engine holds handles, of which a process may have millions."""
    return wanted


def allow_holes(descriptor: int) -> None:
    handle = msvcrt.get_osfhandle(descriptor)
    with suppress(OSError):  # exFAT has none
        win32.DeviceIoControl(
            handle, win32.FSCTL_SET_SPARSE, None, 0, None, 0, byref(DWORD()), None
        )


def allocated_bytes(path: Path) -> int:
    sizes = win32.FileStandardInfo()
    with _closing(_open_existing(path)) as handle:
        win32.GetFileInformationByHandleEx(
            handle, win32.FILE_STANDARD_INFO_CLASS, byref(sizes), sizeof(sizes)
        )
    return int(sizes.AllocationSize)


# ---- Locks ----

_LOCKED_BYTE = 1 << 62  # past the end of any file, since a lock bars others from reading its range


def lock_descriptor(descriptor: int, *, shared: bool, wait: bool) -> bool:
    """The lock belongs to this process, and not to a child that inherits the descriptor."""
    flags = 0 if shared else win32.LOCKFILE_EXCLUSIVE_LOCK
    if not wait:
        flags |= win32.LOCKFILE_FAIL_IMMEDIATELY
    place = win32.Overlapped(Offset=_LOCKED_BYTE)
    try:
        win32.LockFileEx(msvcrt.get_osfhandle(descriptor), flags, 0, 1, 0, byref(place))
    except OSError as error:
        if error.winerror == win32.ERROR_LOCK_VIOLATION:
            return False
        raise
    return True


def close_locked(descriptor: int) -> None:
    """Closing alone would free the lock only when the system gets round to it."""
    place = win32.Overlapped(Offset=_LOCKED_BYTE)
    with suppress(OSError):  # it holds none
        win32.UnlockFileEx(msvcrt.get_osfhandle(descriptor), 0, 1, 0, byref(place))
    os.close(descriptor)


def awaits_heir(path: Path) -> bool:
    """The heir has the file open for writing from its start, as no mere observer does."""
    return _is_open_elsewhere(path, _SHARE_ALL & ~win32.FILE_SHARE_WRITE)


# ---- The page cache ----
#
# Windows takes no hints about an open file. An unbuffered read always reaches the drive, and cached
# pages count as available memory.


def avoid_read_ahead(descriptor: int) -> None:
    pass


def avoid_caching(descriptor: int) -> None:
    pass


def drop_cached_pages(descriptor: int, offset: int = 0, size: int = 0) -> None:
    pass


def evict_cached_pages(descriptor: int, offset: int, size: int) -> None:
    pass


# ---- Memory and processors ----


def anonymous_pages(size: int, *, huge: bool = False) -> mmap.mmap:
    """Large pages would need a privilege."""
    return mmap.mmap(-1, size)


def system_memory() -> tuple[int, int]:
    """Windows refuses memory past its commit limit, however much is physically free."""
    status = win32.MemoryStatusEx(dwLength=sizeof(win32.MemoryStatusEx))
    win32.GlobalMemoryStatusEx(byref(status))
    return status.ullTotalPhys, min(status.ullAvailPhys, status.ullAvailPageFile)


def rss() -> int:
    return psutil.Process().memory_info().rss


def peak_rss() -> int:
    return psutil.Process().memory_info().peak_wset


def trim_heap() -> None:
    with suppress(OSError):  # no block is free
        win32.HeapCompact(win32.GetProcessHeap(), 0)


def share_one_heap() -> None:
    """All threads do already."""


def cpu_affinity() -> set[int] | None:
    """None unless it is restricted, since the CPUs that share a core cannot be told here."""
    allowed = set(psutil.Process().cpu_affinity())
    return allowed if len(allowed) < (psutil.cpu_count(logical=False) or 0) else None


# ---- The terminal and the shell ----

DEFAULT_EDITOR = "notepad"
KILL_COMMAND = "taskkill /f /pid"
_PLAIN_ARGUMENT = re.compile(r"[\w./\\:=+~-]+")
_console_closed = threading.Event()


@win32.HandlerRoutine  # type: ignore[untyped-decorator]
def _on_console_event(event: int) -> bool:
    """Windows ends the process once this returns from a closing console, or after five seconds."""
    if event >= win32.CTRL_CLOSE_EVENT:  # the later ones are logging off and shutting down
        _console_closed.set()
        signal.raise_signal(HANGUP)
        threading.Event().wait()
    return False


@cache
def prepare_terminal() -> None:
    win32.SetConsoleCtrlHandler(_on_console_event, True)
    for descriptor in (1, 2):
        with suppress(OSError):  # it is no console
            handle, mode = msvcrt.get_osfhandle(descriptor), DWORD()
            win32.GetConsoleMode(handle, byref(mode))
            win32.SetConsoleMode(handle, mode.value | win32.ENABLE_VIRTUAL_TERMINAL_PROCESSING)


def has_terminal() -> bool:
    """`isatty` is true of NUL too."""
    try:
        win32.GetConsoleMode(msvcrt.get_osfhandle(0), byref(DWORD()))
    except OSError:
        return False
    return not _console_closed.is_set()


def stdin_bytes_waiting() -> int:
    found = os.fstat(0)
    if stat.S_ISREG(found.st_mode):
        return found.st_size - os.lseek(0, 0, os.SEEK_CUR)
    count = DWORD()
    win32.PeekNamedPipe(msvcrt.get_osfhandle(0), None, 0, None, byref(count), None)
    return count.value


def is_closed_pipe(error: OSError) -> bool:
    """The C library calls that an invalid argument."""
    return isinstance(error, BrokenPipeError) or (
        error.errno == errno.EINVAL and not error.filename
    )


def quote(*arguments: object) -> str:
    """Double quotes are the only ones that both cmd and PowerShell know."""
    return " ".join(map(_quote_one, map(str, arguments)))


def _quote_one(argument: str) -> str:
    if _PLAIN_ARGUMENT.fullmatch(argument):
        return argument
    quoted = subprocess.list2cmdline([f" {argument}"])  # the space makes it add quotes
    return f'"{quoted[2:]}'


def expand_wildcards(arguments: Sequence[Path]) -> list[Path]:
    """Its shells leave `*` and `?` to the program. Brackets are plain characters."""
    paths: list[Path] = []
    for argument in arguments:
        matches = glob.glob(str(argument).replace("[", "[[]"))  # noqa: PTH207 (it may be absolute)
        paths += map(Path, matches or [str(argument)])
    return paths


def split_command(command: str) -> list[str]:
    """Backslashes are plain characters, and a program may be a script such as code.cmd."""
    program, *arguments = (word.strip('"') for word in shlex.split(command, posix=False))
    return [shutil.which(program) or program, *arguments]


# ---- Signals and processes ----
#
# One process cannot signal another: `os.kill` ends it at once. So the receiver waits for a named
# event, and then raises the signal in itself, where Python's handlers get it as usual.

HANGUP = signal.SIGBREAK  # which Ctrl+Break sends too
STOP_WORK = signal.SIGABRT  # Windows has no signals for users, and this one is otherwise unhandled


def stop_signals() -> list[signal.Signals]:
    return [signal.SIGINT, signal.SIGTERM, HANGUP]


def _event_name(pid: int, lock: Path, number: signal.Signals) -> str:
    return f"Global\\k3tui-{lock.name}-{pid}-{number.name}"


def accept_signals(lock: Path) -> None:
    def relay(event: int, number: signal.Signals) -> None:
        while win32.WaitForSingleObject(event, win32.INFINITE) == 0:
            signal.raise_signal(number)

    for number in (STOP_WORK, signal.SIGTERM):
        event = win32.CreateEventW(None, False, False, _event_name(os.getpid(), lock, number))
        threading.Thread(target=relay, args=[event, number], daemon=True).start()


def _open_event(pid: int, lock: Path, number: signal.Signals) -> Any:
    name = _event_name(pid, lock, number)
    return _closing(win32.OpenEventW(win32.EVENT_MODIFY_STATE, False, name))


def holds_lock(pid: int, lock: Path) -> bool:
    with suppress(OSError), _open_event(pid, lock, signal.SIGTERM):
        return True
    return False


def send_signal(pid: int, lock: Path, number: signal.Signals) -> None:
    with suppress(OSError), _open_event(pid, lock, number) as event:
        win32.SetEvent(event)


def start_detached(command: Sequence[str | Path], lock: int) -> "subprocess.Popen[bytes]":
    """It gets a hidden console. With none, a venv's launcher would open a window for Python."""

    def start(flags: int) -> "subprocess.Popen[bytes]":
        return subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=lock,
            stderr=subprocess.DEVNULL,
            creationflags=flags,
        )

    flags = subprocess.CREATE_NO_WINDOW | subprocess.CREATE_NEW_PROCESS_GROUP
    try:  # an SSH server ends every process in its job
        return start(flags | subprocess.CREATE_BREAKAWAY_FROM_JOB)
    except PermissionError:  # this job lets none leave
        return start(flags)


def new_event_loop() -> "AbstractEventLoop":
    """asyncio's own would stop listening for good if a client left before it was accepted."""
    import asyncio  # it is slow to load, and most commands need none of it

    class Proactor(asyncio.IocpProactor):
        def accept(self, listener: Any) -> Any:
            return asyncio.ensure_future(self._accept_next(listener))

        async def _accept_next(self, listener: Any) -> Any:
            client_left = win32.ERROR_NETNAME_DELETED, win32.ERROR_CONNECTION_ABORTED
            while True:
                try:
                    return await super().accept(listener)
                except OSError as error:
                    if error.winerror not in client_left:
                        raise

    return asyncio.ProactorEventLoop(Proactor())
