"""Links from a model's folder to shards on other drives.

They are symbolic links where those can be made. exFAT has none, and Windows allows them only in
Developer Mode, so there a file in the folder lists the shards' paths instead.
"""

import os
import threading
from pathlib import Path
from typing import Literal

import msgspec

from k3tui.json_files import read_record, write_record

LINKS = "k3tui-links.json"
_updating = threading.Lock()


class _LinkRecord(msgspec.Struct):
    version: Literal[1]
    paths: dict[str, str]  # by the names that the files have in the model


def listed_links(folder: Path) -> dict[str, Path]:
    """The path of each of a model's files that its folder lists, and does not hold itself."""
    record = read_record(folder / LINKS, _LinkRecord)
    paths = record.paths if record else {}
    return {name: Path(path) for name, path in paths.items() if not os.path.lexists(folder / name)}


def locate(folder: Path, name: str) -> Path:
    """The path of one of a model's files, which may be missing."""
    path = folder / name
    return path if os.path.lexists(path) else listed_links(folder).get(name, path)


def link(folder: Path, name: str, target: Path) -> None:
    """Makes `target` the model's file of this name, in place of any other. May raise OSError."""
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    try:
        path.symlink_to(target)
        if path.is_symlink():  # Wine reports success, and makes nothing
            return
    except OSError:
        pass
    with _updating:
        paths = listed_links(folder) | {name: target}
        write_record(folder / LINKS, _LinkRecord(1, {n: str(p) for n, p in paths.items()}))
