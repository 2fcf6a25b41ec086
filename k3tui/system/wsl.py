"""What Linux cannot see of the Windows beneath it, under WSL 2."""

import os
import re
import shutil
import subprocess
from contextlib import suppress
from functools import cache
from pathlib import Path

ROOT = Path("/")

_DISTRIBUTIONS = r"HKCU\Software\Microsoft\Windows\CurrentVersion\Lxss"
_QUERY_SECONDS = 5


def is_wsl() -> bool:
    with suppress(OSError):
        return b"microsoft" in (ROOT / "proc/sys/kernel/osrelease").read_bytes().lower()
    return False


@cache
def _windows_drives() -> dict[str, Path]:
    """Where each of Windows' drives is mounted, by its letter."""
    if not is_wsl():
        return {}
    mounts = (ROOT / "proc/mounts").read_text(encoding="utf-8", errors="replace")
    drives: dict[str, Path] = {}
    for line in mounts.splitlines():
        source, place, _kind, options, *_ = line.split()
        letter = re.match(r"(\w):", source) or re.search(r"aname=drvfs;path=(\w):", options)
        if letter:
            drives.setdefault(letter[1].upper(), ROOT / place.lstrip("/"))
    return drives


@cache
def _image_drive() -> str:
    """The letter of the drive that holds this distribution's disk image. By default it is C."""
    command = ["reg.exe", "query", _DISTRIBUTIONS, "/s"]
    with suppress(OSError, subprocess.SubprocessError):  # running Windows' programs can be off
        listing = subprocess.check_output(
            command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, timeout=_QUERY_SECONDS
        )
        for key in listing.decode(errors="replace").split("HKEY_CURRENT_USER"):
            values = dict(re.findall(r"(\w+) +REG_SZ +([^\r\n]*)", key))
            letter = re.search(r"(\w):", values.get("BasePath", ""))
            if letter and values.get("DistributionName") == os.environ.get("WSL_DISTRO_NAME"):
                return letter[1].upper()
    return "C"


def free_space_beneath(path: Path) -> int | None:
    """For a path in the disk image, which grows on demand, the bytes free on the real drive."""
    drives = _windows_drives()
    if not drives or on_windows_drive(path) or path.stat().st_dev != ROOT.stat().st_dev:
        return None
    mounted = drives.get(_image_drive())
    return shutil.disk_usage(mounted).free if mounted else None


def on_windows_drive(path: Path) -> bool:
    """Whether a path, such as one under /mnt/c, is read through Windows' file server."""
    return any(path.resolve().is_relative_to(place) for place in _windows_drives().values())
