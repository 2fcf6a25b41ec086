"""A file for the State of a preempted job."""

import os
import shutil
import uuid
import weakref
from collections.abc import Callable
from pathlib import Path

from k3tui.files import cache_dir, open_to_read, replacing, writing
from k3tui.system import keep_until_closed


class SwapFile:
    """It goes with this object, or with the process however that ends.

    `save` writes the State to the path that it is given.
    """

    def __init__(self, save: Callable[[Path], None]) -> None:
        path = cache_dir() / "swap" / f"{uuid.uuid4().hex}.state"
        with writing(cache_dir()):
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            save(path)
            descriptor, self._path = keep_until_closed(path)
        weakref.finalize(self, os.close, descriptor)

    @property
    def path(self) -> Path:
        """A path for one reading of the file, with `open_to_read`. Ask again for the next."""
        return self._path()

    def copy_to(self, path: Path) -> None:
        with (
            replacing(path) as partial,
            open_to_read(self.path) as source,
            partial.open("wb") as target,
        ):
            shutil.copyfileobj(source, target)
