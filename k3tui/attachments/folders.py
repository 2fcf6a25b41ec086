"""Which files of a folder or a glob are attached, and which are left out."""

import os
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

import rignore

from k3tui.attachments.sources import AttachmentSource
from k3tui.errors import UsageError
from k3tui.text import one_line

MAX_FILES = 1000  # that one folder or glob attaches
MAX_ENTRIES = 50_000  # that are looked through to find them

_ALWAYS_IGNORED = ["!__pycache__/", "!node_modules/", "!venv/"]  # even with no .gitignore
_SECRET_NAME = re.compile(
    r"""\.env(\..*)? | \.envrc | \.(netrc|npmrc|pgpass|pypirc|git-credentials)
    | id_(dsa|ecdsa|ed25519|rsa) | .*\.(env|key|p12|pem|pfx|tfstate|tfvars)
    | (.*[-_.])? (credentials|secrets?) (\.(ini|json|toml|txt|ya?ml))?
    """,
    re.VERBOSE | re.IGNORECASE,
)
_PRIVATE_KEY = re.compile(r"PRIVATE KEY(?: BLOCK)?-----(?:\n|\\n)")
_NAMES_SHOWN = 3  # for each reason


class LeftOut:
    """The names that were left out, by reason. As text, it has a few names for each."""

    def __init__(self) -> None:
        self._names: dict[str, list[str]] = {}

    def add(self, reason: str, name: str) -> None:
        self._names.setdefault(reason, []).append(name)

    @property
    def has_files(self) -> bool:
        return any(not name.endswith("/") for names in self._names.values() for name in names)

    def __bool__(self) -> bool:
        return bool(self._names)

    def __str__(self) -> str:
        clauses = []
        for reason in sorted(self._names, key=lambda reason: (reason != "secret", reason)):
            names = sorted(self._names[reason], key=lambda name: (name.count("/"), name))
            shown = ", ".join(one_line(name, 60) for name in names[:_NAMES_SHOWN])
            more = len(names) - _NAMES_SHOWN
            clauses.append(
                f"{shown} and {more:,} more ({reason})" if more > 0 else f"{shown} ({reason})"
            )
        return "; ".join(clauses)


class Listing(NamedTuple):
    files: list[str]  # relative to the folder, with forward slashes, in the order of their names
    left_out: LeftOut


def has_private_key(text: str) -> bool:
    return bool(_PRIVATE_KEY.search(text))


def walk(folder: Path, max_depth: int | None = None) -> Iterator[str]:
    """The relative paths below a folder that are neither hidden nor ignored by git.

    It follows no link, and stays on one filesystem.
    """
    try:
        folder = folder.resolve()
    except OSError:  # the current folder has been deleted
        return
    in_repository = any(os.path.lexists(place / ".git") for place in (folder, *folder.parents))
    walker = rignore.walk(
        folder,
        max_depth=max_depth,
        overrides=_ALWAYS_IGNORED,
        read_parents_ignores=in_repository,
        require_git=in_repository,
        same_file_system=True,
    )
    start = len(str(folder / "x")) - 1
    while True:
        try:
            path = next(walker, None)
        except (OSError, ValueError):  # a folder that cannot be read, or a name that is not UTF-8
            continue
        if path is None:
            return
        if path != folder:
            yield path.as_posix()[start:]


def list_folder(source: AttachmentSource) -> Listing:
    """Lists the files of a folder or a glob, without opening any.

    Secrets and links are always left out. So are hidden files, ignored files and PDFs, unless
    the last part of a glob asks for them, as `.*rc`, `*.log` and `*.pdf` do.
    """
    glob = _expand_double_stars(source.glob) or ("**", "*")
    visible = set()
    for path in walk(source.path, None if "**" in glob else len(glob)):
        visible.add(path)
        if len(visible) > MAX_ENTRIES:
            raise _too_many(source, MAX_ENTRIES, "to look through")
    listing = Listing([], LeftOut())
    folders = [""]
    while folders:
        folder = folders.pop()
        try:
            entries = list(os.scandir(source.path / folder))
        except OSError:
            listing.left_out.add("unreadable", folder or "./")
            continue
        for entry in entries:
            path = folder + entry.name
            is_folder = os.path.isdir(entry)  # noqa: PTH112 (a link that loops is no error)
            if not _matches(path.split("/"), glob, partly=is_folder):
                continue
            reason = _reason_to_leave_out(entry, path in visible, glob[-1])
            if reason:
                listing.left_out.add(reason, f"{path}/" if is_folder else path)
            elif is_folder:
                folders.append(f"{path}/")
            else:
                listing.files.append(path)
        if len(listing.files) > MAX_FILES:
            raise _too_many(source, MAX_FILES, "to attach")
    listing.files.sort(key=lambda path: path.split("/"))
    return listing


def _too_many(source: AttachmentSource, limit: int, purpose: str) -> UsageError:
    name = one_line(source.name)
    return UsageError(f"{name} has over {limit:,} files, too many {purpose}. Name a part of it.")


def _expand_double_stars(glob: Sequence[str]) -> tuple[str, ...]:
    """Spells out `src/**` as `src/**/*`, and `**.py` as `**/*.py`."""
    if glob and glob[-1].startswith("**"):
        return (*glob[:-1], "**", glob[-1][1:])
    return tuple(glob)


def _matches(parts: Sequence[str], glob: Sequence[str], *, partly: bool) -> bool:
    """Whether a path matches a glob. With `partly`, whether a path below it could."""
    if not parts:
        return bool(glob) == partly
    if not glob:
        return False
    if glob[0] == "**":
        return partly or any(
            _matches(parts[skipped:], glob[1:], partly=False) for skipped in range(len(parts))
        )
    return fnmatch(parts[0], glob[0]) and _matches(parts[1:], glob[1:], partly=partly)


def _reason_to_leave_out(entry: os.DirEntry[str], is_visible: bool, pattern: str) -> str:
    """Returns why an entry is left out, or "". `pattern` is the one that a file's name matched."""
    is_file = entry.is_file(follow_symlinks=False)
    asked_for = is_file and pattern not in ("*", "*.*")
    if _SECRET_NAME.fullmatch(entry.name):
        return "secret"
    if entry.is_symlink():
        return "link"
    if not is_file and not entry.is_dir():
        return "not a file"
    if entry.name.startswith("."):
        return "" if asked_for and pattern.startswith(".") else "hidden"
    if asked_for:
        return ""
    if not is_visible:
        return "ignored"
    return "PDF" if is_file and entry.name.lower().endswith(".pdf") else ""
