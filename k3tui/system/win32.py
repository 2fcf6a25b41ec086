"""The declarations of the Windows API that `windows.py` calls, under their own names."""

import ctypes
import sys
from collections.abc import Callable
from ctypes import c_int, c_int64, c_uint64
from ctypes.wintypes import BOOL, DWORD, FILETIME, HANDLE, LPCWSTR, LPVOID
from typing import Any

assert sys.platform == "win32"

GENERIC_READ = 0x80000000
GENERIC_WRITE = 0x40000000
FILE_READ_ATTRIBUTES = 0x80
FILE_SHARE_READ = 1
FILE_SHARE_WRITE = 2
FILE_SHARE_DELETE = 4
OPEN_EXISTING = 3
OPEN_ALWAYS = 4
FILE_FLAG_NO_BUFFERING = 0x20000000
FILE_FLAG_DELETE_ON_CLOSE = 0x04000000
FILE_FLAG_BACKUP_SEMANTICS = 0x02000000
LOCKFILE_FAIL_IMMEDIATELY = 1
LOCKFILE_EXCLUSIVE_LOCK = 2
FILE_BASIC_INFO_CLASS = 0
FILE_STANDARD_INFO_CLASS = 1
FSCTL_SET_SPARSE = 0x900C4
DACL_SECURITY_INFORMATION = 4
EVENT_MODIFY_STATE = 2
INFINITE = 0xFFFFFFFF
ENABLE_VIRTUAL_TERMINAL_PROCESSING = 4
CTRL_CLOSE_EVENT = 2

ERROR_ACCESS_DENIED = 5
ERROR_SHARING_VIOLATION = 32
ERROR_LOCK_VIOLATION = 33
ERROR_HANDLE_EOF = 38
ERROR_NETNAME_DELETED = 64
ERROR_CONNECTION_ABORTED = 1236

_INVALID_HANDLE_VALUE = HANDLE(-1).value


class Overlapped(ctypes.Structure):
    _fields_ = [
        ("Internal", LPVOID),
        ("InternalHigh", LPVOID),
        ("Offset", c_uint64),
        ("hEvent", HANDLE),
    ]


class FileBasicInfo(ctypes.Structure):
    _fields_ = [
        ("CreationTime", c_int64),
        ("LastAccessTime", c_int64),
        ("LastWriteTime", c_int64),
        ("ChangeTime", c_int64),
        ("FileAttributes", DWORD),
    ]


class FileStandardInfo(ctypes.Structure):
    _fields_ = [
        ("AllocationSize", c_int64),
        ("EndOfFile", c_int64),
        ("NumberOfLinks", DWORD),
        ("DeletePending", ctypes.c_bool),
        ("Directory", ctypes.c_bool),
    ]


class ByHandleFileInformation(ctypes.Structure):
    _fields_ = [
        ("dwFileAttributes", DWORD),
        ("ftCreationTime", FILETIME),
        ("ftLastAccessTime", FILETIME),
        ("ftLastWriteTime", FILETIME),
        ("dwVolumeSerialNumber", DWORD),
        ("nFileSizeHigh", DWORD),
        ("nFileSizeLow", DWORD),
        ("nNumberOfLinks", DWORD),
        ("nFileIndexHigh", DWORD),
        ("nFileIndexLow", DWORD),
    ]


class MemoryStatusEx(ctypes.Structure):
    _fields_ = [
        ("dwLength", DWORD),
        ("dwMemoryLoad", DWORD),
        ("ullTotalPhys", c_uint64),
        ("ullAvailPhys", c_uint64),
        ("ullTotalPageFile", c_uint64),
        ("ullAvailPageFile", c_uint64),
        ("ullTotalVirtual", c_uint64),
        ("ullAvailVirtual", c_uint64),
        ("ullAvailExtendedVirtual", c_uint64),
    ]


HandlerRoutine = ctypes.WINFUNCTYPE(BOOL, DWORD)

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
_advapi32 = ctypes.WinDLL("advapi32", use_last_error=True)


def _raise_on_failure(result: Any, *_: object) -> Any:
    if not result or result == _INVALID_HANDLE_VALUE:
        raise ctypes.WinError(ctypes.get_last_error())
    return result


def _checked(function: Any, result: Any, *arguments: Any) -> Callable[..., Any]:
    """Declares a function, and makes it raise OSError where it would return a failure."""
    function.restype = result
    function.argtypes = arguments
    function.errcheck = _raise_on_failure
    return function  # type: ignore[no-any-return]


CloseHandle = _checked(_kernel32.CloseHandle, BOOL, HANDLE)
CreateFileW = _checked(
    _kernel32.CreateFileW, HANDLE, LPCWSTR, DWORD, DWORD, LPVOID, DWORD, DWORD, HANDLE
)
ReadFile = _checked(_kernel32.ReadFile, BOOL, HANDLE, LPVOID, DWORD, LPVOID, LPVOID)
FlushFileBuffers = _checked(_kernel32.FlushFileBuffers, BOOL, HANDLE)
LockFileEx = _checked(_kernel32.LockFileEx, BOOL, HANDLE, DWORD, DWORD, DWORD, DWORD, LPVOID)
UnlockFileEx = _checked(_kernel32.UnlockFileEx, BOOL, HANDLE, DWORD, DWORD, DWORD, LPVOID)
GetFileInformationByHandle = _checked(_kernel32.GetFileInformationByHandle, BOOL, HANDLE, LPVOID)
GetFileInformationByHandleEx = _checked(
    _kernel32.GetFileInformationByHandleEx, BOOL, HANDLE, c_int, LPVOID, DWORD
)
DeviceIoControl = _checked(
    _kernel32.DeviceIoControl, BOOL, HANDLE, DWORD, LPVOID, DWORD, LPVOID, DWORD, LPVOID, LPVOID
)
GetFileSecurityW = _checked(_advapi32.GetFileSecurityW, BOOL, LPCWSTR, DWORD, LPVOID, DWORD, LPVOID)
SetFileSecurityW = _checked(_advapi32.SetFileSecurityW, BOOL, LPCWSTR, DWORD, LPVOID)
PeekNamedPipe = _checked(
    _kernel32.PeekNamedPipe, BOOL, HANDLE, LPVOID, DWORD, LPVOID, LPVOID, LPVOID
)
GlobalMemoryStatusEx = _checked(_kernel32.GlobalMemoryStatusEx, BOOL, LPVOID)
GetProcessHeap = _checked(_kernel32.GetProcessHeap, HANDLE)
HeapCompact = _checked(_kernel32.HeapCompact, ctypes.c_size_t, HANDLE, DWORD)
GetConsoleMode = _checked(_kernel32.GetConsoleMode, BOOL, HANDLE, LPVOID)
SetConsoleMode = _checked(_kernel32.SetConsoleMode, BOOL, HANDLE, DWORD)
SetConsoleCtrlHandler = _checked(_kernel32.SetConsoleCtrlHandler, BOOL, HandlerRoutine, BOOL)
CreateEventW = _checked(_kernel32.CreateEventW, HANDLE, LPVOID, BOOL, BOOL, LPCWSTR)
OpenEventW = _checked(_kernel32.OpenEventW, HANDLE, DWORD, BOOL, LPCWSTR)
SetEvent = _checked(_kernel32.SetEvent, BOOL, HANDLE)

WaitForSingleObject = _kernel32.WaitForSingleObject  # for which 0 is success
WaitForSingleObject.restype = DWORD
WaitForSingleObject.argtypes = [HANDLE, DWORD]
