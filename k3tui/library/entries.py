"""Lists the models on this machine and those of the catalog. It reads no weights and no index."""

import os
from contextlib import suppress
from pathlib import Path

import msgspec

from k3tui.catalog.demo import WIDENED_BYTES
from k3tui.catalog.find import (
    DEMO,
    download_folder,
    find_folder,
    holds_draft_model,
    known_models,
    origin_of,
    weight_files,
)
from k3tui.catalog.known import passed_selftest, remembered_folders
from k3tui.catalog.releases import RELEASES, Release, release_name, repository_of
from k3tui.catalog.sums import RECORD, WORKING_FOLDER, DownloadRecord
from k3tui.errors import K3Error
from k3tui.files import data_dir, free_space


class LibraryEntry(msgspec.Struct, frozen=True):
    """A model that is on this machine, whole or in part, or that could be downloaded."""

    name: str  # the shortest that commands take: a release's, a repository id, or a folder
    model: str  # "demo", or the absolute folder where it is or would be downloaded
    repository: str = ""  # where it comes from, if that is known
    size: float = 0  # of the whole; 0 if that is unknown
    present: int = 0  # the bytes of its weights that are here
    complete: bool = False
    ours: bool = False  # whether k3tui downloaded it
    passed: bool | None = None  # its last self-test

    @property
    def folder(self) -> Path:
        return Path(self.model)

    @property
    def local(self) -> bool:
        """Whether any of it is here."""
        return self.complete or self.ours or self.present > 0

    @property
    def release(self) -> Release | None:
        return RELEASES.get(release_name(self.repository) or "")

    @property
    def download_arguments(self) -> list[str]:
        """Those of the `k3tui download` that would fetch it, or the rest of it."""
        name = release_name(self.repository) or self.repository
        return [name] if self.folder == download_folder(name).absolute() else [name, self.model]

    def shortfall(self) -> float:
        """The bytes that its drive lacks for the rest of its download, or 0 if that fits."""
        return 0 if self.complete else max(self.size - self.present - free_space(self.folder), 0)


def list_entries() -> list[LibraryEntry]:
    """The demo, the local models, and then the releases to download, smallest first."""
    downloads = [record.parent for record in sorted(data_dir().glob(f"models/*/{RECORD}"))]
    local: dict[str, LibraryEntry] = {}
    for folder in [*downloads, *known_models(), *remembered_folders()]:
        with suppress(K3Error, OSError):  # it is gone, or unreadable
            if not holds_draft_model(folder):
                local.setdefault(os.path.realpath(folder), _local_entry(folder.absolute()))
    remote = [e for e in map(remote_entry, RELEASES) if os.path.realpath(e.model) not in local]
    demo = LibraryEntry(DEMO, DEMO, size=WIDENED_BYTES, complete=True)
    return [demo, *local.values(), *sorted(remote, key=lambda entry: entry.size)]


def remote_entry(name: str, parent: str = "") -> LibraryEntry:
    """A release or a repository that is to be downloaded, into a new folder under `parent`."""
    folder = download_folder(name)
    if parent:
        folder = Path(os.path.expanduser(parent), folder.name)  # noqa: PTH111 (it never raises)
    release = release_name(name)
    size = RELEASES[release].size if release else 0
    return LibraryEntry(release or name, str(folder.absolute()), repository_of(name), size)


def _local_entry(folder: Path) -> LibraryEntry:
    record = DownloadRecord.read(folder)
    origin = origin_of(folder)
    repository = origin.repository if origin else ""
    unfinished = record is not None and (folder / WORKING_FOLDER).exists()
    files = weight_files(folder)
    if record:
        for place in (folder, *map(Path, record.folders)):
            files += place.glob(f"{WORKING_FOLDER}/*.safetensors")
    present = sum(path.stat().st_size for path in files if path.exists())
    return LibraryEntry(
        name=_shortest_name(folder, repository),
        model=str(folder),
        repository=repository,
        size=remote_entry(repository).size if unfinished else present,
        present=present,
        complete=not unfinished,
        ours=record is not None,
        passed=passed_selftest(folder),
    )


def _shortest_name(folder: Path, repository: str) -> str:
    name = release_name(repository) or repository
    with suppress(K3Error):
        if name and find_folder(name).samefile(folder):
            return name
    return str(folder)
