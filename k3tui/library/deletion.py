"""Deletes a model that k3tui downloaded, file by file, so that nothing else can go with it."""

import os
from contextlib import suppress
from pathlib import Path

from k3tui.catalog import known, pack_location
from k3tui.catalog.find import DEMO, could_download, download_folder, find_folder, weight_files
from k3tui.catalog.pack_location import PACK_FOLDER, find_pack
from k3tui.catalog.sums import RECORD, WORKING_FOLDER, DownloadRecord, identity_of
from k3tui.checkpoint.checkpoint import Checkpoint
from k3tui.checkpoint.config import read_config
from k3tui.checkpoint.links import LINKS, locate
from k3tui.config import load_settings, remember
from k3tui.engine.packs import MANIFEST, TILES, read_manifest
from k3tui.errors import K3Error, ModelError, OutputError, UsageError
from k3tui.files import data_dir
from k3tui.library.entries import list_entries
from k3tui.locks import is_locked
from k3tui.model import Sameness, compare_identities
from k3tui.reporter import ignore_progress
from k3tui.running import running_processes
from k3tui.sessions.processes import work_processes
from k3tui.storage.mirror_records import forget_mirror, known_mirrors, managed_folder
from k3tui.system import reader_of
from k3tui.units import format_size

_LOCK = "lock"


class Deletion:
    """Finds a downloaded model's files: those in its record, its packs and its mirrors.

    Making one deletes nothing. It raises UsageError for a model that k3tui did not download.
    """

    def __init__(self, name: str) -> None:
        if name == DEMO:
            raise UsageError("The demo is part of k3tui, and cannot be deleted.")
        self.folder = folder = _folder_of(name).absolute()
        record = DownloadRecord.read(folder)
        if not record:
            in_hub_cache = folder.parent.name == "snapshots"
            cure = "Use `hf cache rm`." if in_hub_cache else "Delete it yourself, if you mean to."
            raise UsageError(f"k3tui did not download {folder}, so it will not delete it.", cure)
        self._places = [folder, *map(Path, record.folders)]
        self._others = [
            entry.folder
            for entry in list_entries()
            if entry.local and entry.model != DEMO and not entry.folder.samefile(folder)
        ]
        self._checkpoint = self._open_if_unshared()
        self._mirrors = list(known_mirrors(self._checkpoint)) if self._checkpoint else []
        found = [*self._derived_files(), *self._downloaded_files(record)]
        # The record goes last, so that a deletion which was interrupted can be run again.
        self._files = [path for path in dict.fromkeys(found) if os.path.lexists(path)]
        self._files += [folder / LINKS, folder / "config.json", folder / RECORD]
        self.size = sum(path.lstat().st_size for path in self._files if os.path.lexists(path))

    def _open_if_unshared(self) -> Checkpoint | None:
        """Its checkpoint, unless that is incomplete, or another model would read the same pack."""
        try:
            checkpoint = Checkpoint(self.folder)
        except K3Error:
            return None
        for other in self._others:
            with suppress(K3Error):
                # The config is compared first, since a large model's index takes much memory.
                alike = read_config(other / "config.json").layers == checkpoint.config.layers
                if alike and Checkpoint(other).fingerprint == checkpoint.fingerprint:
                    return None
        return checkpoint

    def _downloaded_files(self, record: DownloadRecord) -> list[Path]:
        files: list[Path] = []
        for place in self._places:
            files += place.glob(f"{WORKING_FOLDER}/{record.revision}-*")
            files.append(place / WORKING_FOLDER / _LOCK)
        for name in record.sha256:
            path = self.folder / name
            within = path.parent.resolve().is_relative_to(self.folder.resolve())
            if name == "config.json" or not within:
                continue
            spread = [place / name for place in self._places[1:]]
            files += [
                shard for shard in spread if shard.resolve() == locate(self.folder, name).resolve()
            ]
            files.append(path)
        return files

    def _derived_files(self) -> list[Path]:
        """The files of its packs and mirrors."""
        packs = [self.folder / PACK_FOLDER]
        files: list[Path] = []
        checkpoint = self._checkpoint
        if checkpoint:
            candidates = [
                find_pack(checkpoint),
                data_dir() / "packs" / checkpoint.fingerprint,
                *(place / PACK_FOLDER for place in self._places[1:]),
            ]
            packs += [pack for pack in candidates if pack and _is_pack_of(checkpoint, pack)]
            files.append(pack_location.record_path(checkpoint))
            for mirror in self._mirrors:
                files += filter(Path.is_file, managed_folder(checkpoint, mirror).rglob("*"))
        return [*(pack / name for pack in packs for name in (TILES, MANIFEST, _LOCK)), *files]

    @property
    def summary(self) -> str:
        """Says how much is to go, and from which folders."""
        folders = {path.parent for path in self._files if path.parent != data_dir() / "packs"}
        outermost = [f for f in sorted(folders) if not folders.intersection(f.parents)]
        lines = [f"This deletes {format_size(self.size)} from:", *(f"  {f}" for f in outermost)]
        lines += [
            f"{place} is not mounted, so its part stays."
            for place in [*self._places, *self._mirrors]
            if not place.exists()
        ]
        return "\n".join([*lines, "Its sessions are kept, and can go on with another model."])

    def check_unused(self) -> None:
        """Raises UsageError if a process, unfinished work or another model needs the files."""
        real = {os.path.realpath(path) for path in self._files if not path.is_symlink()}
        users = [str(each) for each in running_processes() if each.has_model(str(self.folder))]
        user = users[0] if users else reader_of(real)
        if user:
            raise UsageError(
                f"{user} is using {self.folder}.", "Close that, or open another model in it."
            )
        if any(is_locked(path) for path in self._files if path.name == _LOCK):
            raise UsageError(f"Another k3tui is writing {self.folder}.", "Stop that first.")
        if any(p.unfinished and self._is_model(p.record.model) for p in work_processes()):
            raise UsageError(
                f"{self.folder} has unfinished replies.",
                "`k3tui stop` ends them, and keeps the text.",
            )
        for other in self._others:
            if real.intersection(map(os.path.realpath, weight_files(other))):
                raise UsageError(
                    f"{other} has links to the shards of {self.folder}.",
                    "Remove that folder first.",
                )

    def _is_model(self, name: str) -> bool:
        with suppress(K3Error):
            return name != DEMO and find_folder(name).samefile(self.folder)
        return False

    def run(self) -> str:
        """Deletes the files, and the folders that this empties. Returns a sentence on that."""
        self.check_unused()
        with suppress(K3Error):  # or the next launch would begin with an error
            if self._is_model(load_settings().model):
                remember({"model": None})
        if self._checkpoint:
            for mirror in self._mirrors:
                forget_mirror(self._checkpoint, mirror)
        for path in [*self._files, known.record_path(self.folder)]:
            try:
                path.unlink(missing_ok=True)
            except OSError as error:
                raise OutputError(
                    f"Cannot delete {path}: {error.strerror}.", "Mend that, and delete it again."
                ) from None
        for folder in sorted({path.parent for path in self._files}, reverse=True):
            with suppress(OSError):
                folder.rmdir()
        kept = f" Other files in {self.folder} were left." if any(self.folder.glob("*")) else ""
        return f"Deleted {format_size(self.size)}.{kept}"


def _folder_of(name: str) -> Path:
    if could_download(name) and (download_folder(name) / RECORD).exists():
        return download_folder(name)  # it has no config yet, or none any more
    try:
        return find_folder(name)
    except ModelError:
        raise UsageError(f"There is no local model {name}.", "`k3tui models` lists them.") from None


def _is_pack_of(checkpoint: Checkpoint, folder: Path) -> bool:
    """Whether a pack is of these very weights: a fine-tune can have the same fingerprint."""
    with suppress(K3Error):
        packed_from = read_manifest(checkpoint, folder).packed_from
        identity = identity_of(checkpoint, ignore_progress)
        return compare_identities(packed_from, str(identity)) is Sameness.SAME
    return False
