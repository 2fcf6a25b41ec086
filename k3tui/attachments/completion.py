"""Finds the paths that a few typed letters may stand for."""

import heapq
import os
import threading
import time
from contextlib import suppress
from pathlib import Path

from k3tui.attachments.folders import walk
from k3tui.attachments.sources import expand
from k3tui.text import printable

MAX_INDEXED = 100_000  # paths below one folder
_MAX_INDEXING_SECONDS = 3  # a cold disk or a network share may be far slower
_NAME_BONUS = 15  # to a score out of 100, if the letters are all in a path's last name


class PathFinder:
    """Completes paths. It lists a folder's tree once, so make a new one to see later changes."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._folder: Path | None = None
        self._tree: list[str] = []
        self.is_partial = False  # the tree was too large to list in full

    def find(self, typed: str, count: int) -> list[str]:
        """The best `count` paths that have the typed letters in order. A folder's ends in `/`.

        A leading folder that exists is where the search begins. What is hidden or ignored is
        offered only from that folder itself.
        """
        folder, slash, letters = typed.replace(os.sep, "/").rpartition("/")
        while slash and not os.path.isdir(expand(folder + slash)):  # noqa: PTH112
            folder, slash, name = folder.rpartition("/")
            letters = f"{name}/{letters}"
        root = expand(folder + slash)
        names = _names_in(root, hidden=letters.startswith("."))
        if letters:
            found = _best_matches(letters, [*names, *self._tree_below(root)], count)
        else:
            found = heapq.nsmallest(count, names, key=str.lower)
        paths = [folder + slash + path for path in found if _can_be_typed(path)]
        return [f"{path}/" if os.path.isdir(expand(path)) else path for path in paths]  # noqa: PTH112

    def _tree_below(self, folder: Path) -> list[str]:
        with self._lock:
            if folder != self._folder:
                self._folder, self._tree, self.is_partial = folder, [], False
                deadline = time.monotonic() + _MAX_INDEXING_SECONDS
                for path in walk(folder):
                    if len(self._tree) == MAX_INDEXED or time.monotonic() > deadline:
                        self.is_partial = True
                        break
                    if "/" in path:
                        self._tree.append(path)
            return self._tree


def _names_in(folder: Path, *, hidden: bool) -> list[str]:
    with suppress(OSError, ValueError), os.scandir(folder) as entries:
        return [entry.name for entry in entries if hidden or not entry.name.startswith(".")]
    return []


def _can_be_typed(path: str) -> bool:
    return path == printable(path) and not set(path) & set('"\n\t')


def _best_matches(letters: str, paths: list[str], count: int) -> list[str]:
    from rapidfuzz import fuzz, process  # it takes a few MB, which most sessions never need
    from rapidfuzz.distance import LCSseq

    wanted = letters.lower()

    *folders, last = wanted.split("/")

    def rank(path: str) -> tuple[float | str, ...]:
        lower = path.lower()
        parent, _, name = lower.rpartition("/")
        is_in_name = LCSseq.similarity(last, name) == len(last)
        return (
            not path.startswith(letters) or "/" in path[len(letters) :],  # as a shell would go on
            not all(folder in parent for folder in folders),
            not name.startswith(last),
            last not in name,
            -fuzz.partial_ratio(wanted, lower) - (_NAME_BONUS if is_in_name else 0),
            len(path),
            path,
        )

    matches = process.extract_iter(
        letters, paths, scorer=LCSseq.similarity, processor=str.lower, score_cutoff=len(wanted)
    )
    return heapq.nsmallest(count, (match[0] for match in matches), key=rank)
