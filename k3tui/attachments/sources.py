"""What a name such as `a.py:10-20`, `src` or `docs/*.md` stands for, and the limits on it."""

import os
import re
from pathlib import Path
from typing import NamedTuple, Self

from k3tui.errors import UsageError
from k3tui.units import MB, plural

MAX_ATTACHMENT_BYTES = 2 * MB  # of text: about half of K3's context

_RANGE = re.compile(r"(.+)(?::|#L)([0-9]{1,9})(?:([-\u2013])L?([0-9]{1,9})?)?")
_WILDCARD = re.compile(r"[*?]|\[.+\]")


class Range(NamedTuple):
    """Lines or pages, counted from 1, with both ends included. No `last` means up to the end."""

    first: int = 1
    last: int | None = None

    def check(self, name: str, unit: str) -> None:
        if self.first < 1 or (self.last is not None and self.last < self.first):
            raise UsageError(
                f"{name} has no {unit}s {self.first} to {self.last or 'the end'}. Count from 1, "
                f"and put the first one first, as in {name}:10-20."
            )

    def past_the_end(self, name: str, unit: str, count: int) -> UsageError:
        return UsageError(f"{name} has {plural(count, unit)}, so none is number {self.first}.")

    def describe(self, unit: str, count: int) -> str:
        """Says which of them were taken, given that there were `count`."""
        if count == 1:
            return f"{unit} {self.first}"
        return f"{unit}s {self.first}-{self.first + count - 1}"


class AttachmentSource(NamedTuple):
    """A file with any range in it, or a folder with any glob below it."""

    name: str  # as it was typed, less the range
    path: Path
    range: Range | None = None
    glob: tuple[str, ...] = ()  # a pattern for each level below `path`

    @classmethod
    def parse(cls, name: str) -> Self:
        """A path that exists is taken as it is, whatever characters it has."""
        path = expand(name)
        if os.path.lexists(path):
            return cls(name, path)
        ranged = _RANGE.fullmatch(name)
        if ranged and os.path.lexists(expand(ranged[1])):
            file, first, dash, last = ranged.groups()
            if not dash:
                last = first
            return cls(file, expand(file), Range(int(first), int(last) if last else None))
        for depth, part in enumerate(path.parts):
            if _WILDCARD.search(part) and not os.path.lexists(Path(*path.parts[: depth + 1])):
                return cls(name, Path(*path.parts[:depth]), glob=path.parts[depth:])
        return cls(name, path)

    @property
    def is_folder(self) -> bool:
        return os.path.isdir(self.path)  # noqa: PTH112 (it never raises)

    @property
    def is_file(self) -> bool:
        return not self.glob and os.path.isfile(self.path)  # noqa: PTH113


def expand(name: str) -> Path:
    """The path of a name, in which `~` is the home folder."""
    return Path(os.path.expanduser(name))  # noqa: PTH111 (it never raises)
