"""Fetches what a model needs, checking all that can be checked before the weights."""

import shutil
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, contextmanager
from itertools import product
from pathlib import Path
from typing import NamedTuple

from k3tui.awake import keep_awake
from k3tui.catalog.download.folders import assign_shards, other_folders
from k3tui.catalog.download.hub import NoRevisionError, RemoteFile, Repository
from k3tui.catalog.download.retries import Retries
from k3tui.catalog.find import cached_snapshot, download_folder, holds_draft_model
from k3tui.catalog.known import remember_folder
from k3tui.catalog.releases import (
    DRAFT_RELEASES,
    RELEASES,
    draft_release_of,
    pinned_revision,
    repository_of,
)
from k3tui.catalog.sums import WORKING_FOLDER, Advance, DownloadRecord, checked_sha256, hub_sum
from k3tui.checkpoint.adapters import adapter_notices, refuse_lone_adapter
from k3tui.checkpoint.checkpoint import Checkpoint, TensorFiles
from k3tui.checkpoint.config import read_config
from k3tui.checkpoint.draft_model import DraftCheckpoint, is_draft_model, read_draft_config
from k3tui.checkpoint.file_sums import Stamp, remember_sum
from k3tui.checkpoint.links import link, locate
from k3tui.checkpoint.shards import INDEX, SINGLE_FILE, choose_weights, vision_files
from k3tui.checkpoint.vision_encoder import PREPROCESSOR, has_vision_encoder, open_vision_encoder
from k3tui.errors import K3Error, ModelError, UsageError
from k3tui.files import read_model_json, remove_partials, sync, writing
from k3tui.locks import locked
from k3tui.reporter import Reporter
from k3tui.system import replace_file
from k3tui.tokenizer import vocabulary_file
from k3tui.units import format_size, plural, suggest

_TRANSFERS = 4
_VOCABULARIES = ("tiktoken.model", "tokenizer.json")  # only the first that exists is fetched
_COMPANIONS = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
    "generation_config.json",
    "LICENSE",
    "USAGE_POLICY",
)


class _Selection(NamedTuple):
    """The part of a model that is to be downloaded."""

    layers: int | None
    vision: bool  # whether the vision encoder is included


@keep_awake()
def download(
    name: str,
    folders: Sequence[Path],
    layers: int | None,
    revision: str | None,
    reporter: Reporter,
    vision: bool = False,
) -> Path:
    """Downloads a model and returns its folder. One that is already here needs no network."""
    repository = repository_of(name)
    if "/" not in repository:
        hint = suggest(name, [*RELEASES, *DRAFT_RELEASES])
        raise UsageError(f"{name!r} is neither a model's name nor owner/name. {hint}")
    target = folders[0] if folders else download_folder(name)
    record = DownloadRecord.read(target)
    if record and record.repository != repository:
        raise UsageError(f"{target} holds {record.repository}. Name another folder.")
    selection = _Selection(layers, vision or bool(record and PREPROCESSOR in record.sha256))
    if record and revision in (None, record.revision) and _is_finished(target, record, selection):
        return target

    others = other_folders(target, folders[1:], record)
    draft = draft_release_of(repository)
    if not revision and record:
        revision = record.revision
    elif not revision and draft:
        revision = draft.revision
    # A folder that another program filled is most likely at main, and must not be set back.
    pinned = None if revision or (target / "config.json").exists() else pinned_revision(repository)
    retries = Retries(reporter, resuming=record is not None)
    # What is on this machine already is not fetched again for the sake of the pinned revision.
    snapshot = _complete_snapshot(repository, revision, selection)
    if pinned and not snapshot:
        snapshot = _complete_snapshot(repository, pinned, selection)
    source: Repository | _Snapshot
    if snapshot:
        if not folders and not record and snapshot == cached_snapshot(repository):
            return snapshot  # the model's name already resolves to it
        source = _Snapshot(repository, snapshot)
    elif pinned:
        source = _pinned_repository(repository, pinned, retries, reporter)
    else:
        source = Repository(repository, revision, retries)
    if record and record.revision != source.commit:
        raise UsageError(f"{target} holds revision {record.revision}. Name another folder.")

    with ExitStack() as stack:
        for folder in (target, *others):
            stack.enter_context(_working_in(folder))
        remember_folder(str(target.absolute()))
        record = record or DownloadRecord.new(repository, source.commit)
        _Download(source, [target, *others], record, retries, reporter).run(selection)
    return target


def _complete_snapshot(repository: str, revision: str | None, selection: _Selection) -> Path | None:
    """The folder of a revision in the Hugging Face cache, if it has all that is needed."""
    snapshot = cached_snapshot(repository, revision)
    if snapshot and _opens(snapshot, selection) and _has_tokenizer_if_needed(snapshot):
        return snapshot
    return None


def _pinned_repository(name: str, pinned: str, retries: Retries, reporter: Reporter) -> Repository:
    """A repository at its pinned revision, or at main on a mirror that keeps no history."""
    try:
        return Repository(name, pinned, retries)
    except NoRevisionError:
        reporter.notice(f"{name} lacks the pinned revision {pinned[:12]}, so main is fetched.")
        return Repository(name, None, retries)


def _is_finished(folder: Path, record: DownloadRecord, selection: _Selection) -> bool:
    small = [name for name in record.sha256 if not name.endswith(".safetensors")]
    try:
        intact = all(checked_sha256(folder / name, record.sha256[name]) for name in small)
    except OSError:
        return False
    return intact and not (folder / WORKING_FOLDER).exists() and _opens(folder, selection)


def _open(folder: Path, selection: _Selection) -> TensorFiles:
    if holds_draft_model(folder):
        return DraftCheckpoint(folder)
    checkpoint = Checkpoint(folder, layers=selection.layers)
    return open_vision_encoder(checkpoint) if selection.vision else checkpoint


def _opens(folder: Path, selection: _Selection) -> bool:
    try:
        _open(folder, selection)
    except K3Error:
        return False
    return True


def _has_tokenizer_if_needed(folder: Path) -> bool:
    """Whether a cached snapshot has its tokenizer. Other programs fetch only what they use."""
    has_tokenizer = bool(vocabulary_file(folder)) and (folder / "tokenizer_config.json").exists()
    return has_tokenizer or holds_draft_model(folder)


@contextmanager
def _working_in(folder: Path) -> Iterator[None]:
    """The working folder holds the lock and the partial files, until the download is finished."""
    working = folder / WORKING_FOLDER
    with locked(working, f"downloading into {folder}") as lock:
        remove_partials(folder)
        yield
        shutil.rmtree(working, ignore_errors=True)
        lock.release_and_remove(working / "lock")  # Windows may have kept it while it was open


class _Snapshot:
    """A source like a Repository that copies its files from the Hugging Face cache."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name = name
        self.commit = folder.name
        self.origin = str(folder)
        self._folder = folder
        self.names = [p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.is_file()]

    def describe(self, name: str) -> RemoteFile:
        path = self._folder / name
        return RemoteFile(name, path.stat().st_size, hub_sum(path))

    def complete(self, file: RemoteFile, partial: Path, advance: Advance) -> None:
        with (self._folder / file.name).open("rb") as source, partial.open("ab") as target:
            source.seek(target.tell())
            while target.write(source.read(1 << 20)):
                advance(target.tell())


class _Download:
    """Brings the missing files from a source into the folders, several at a time."""

    def __init__(
        self,
        source: Repository | _Snapshot,
        folders: list[Path],
        record: DownloadRecord,
        retries: Retries,
        reporter: Reporter,
    ) -> None:
        self._source = source
        self._folders = folders
        self._folder = folders[0]  # the one that the model opens from
        self._record = record
        self._retries = retries
        self._reporter = reporter
        self._shard_folders: dict[str, Path] = {}
        self._arrived: dict[str, int] = {}  # the bytes so far of each file being fetched

    def run(self, selection: _Selection) -> None:
        names = self._source.names
        refuse_lone_adapter(self._source.name, names)
        if not any(name.endswith(".safetensors") for name in names) or "config.json" not in names:
            kind = "GGUF files" if any(name.endswith(".gguf") for name in names) else "no model"
            raise ModelError(
                f"{self._source.name} has {kind}. k3tui needs config.json and safetensors."
            )
        others = self._folders[1:]
        self._check_config(selection)
        vocabulary = [name for name in _VOCABULARIES if name in names][:1]
        companions = [*_COMPANIONS, PREPROCESSOR] if selection.vision else _COMPANIONS
        small = [name for name in ("config.json", INDEX, *vocabulary, *companions) if name in names]
        missing = self._missing(list(map(self._source.describe, small)))
        self._fetch_all(missing, "Fetching the config and the tokenizer")

        every_shard = list(map(self._source.describe, self._shards(selection)))
        shards = self._missing(every_shard)
        size = self._place(shards)
        if others:
            self._record.folders = list(map(str, others))
            self._record.save(self._folder)
        count = plural(len(shards), "shard")
        self._reporter.notice(f"{count} to go: {format_size(size)} from {self._source.origin}.")
        done = sum(file.size for file in every_shard if file not in shards)
        self._fetch_all(shards, "Downloading", done)
        _open(self._folder, selection)

    def _check_config(self, selection: _Selection) -> None:
        """Refuses a model that cannot run, or a folder with another, before adding any file."""
        file = self._source.describe("config.json")
        present = self._folder / "config.json"
        partial = self._partial(file)
        self._complete(file)
        source = f"{self._source.name}'s config"
        fields = read_model_json(partial, source)
        if selection.vision and not has_vision_encoder(partial):
            raise UsageError(f"{self._source.name} takes no images. Leave out --vision.")
        if not is_draft_model(fields):
            read_config(partial, source).first_layers(selection.layers)
        elif read_draft_config(partial, source) and selection.layers:
            raise UsageError("A draft model runs only whole. Leave out --layers.")
        if not self._record.sha256 and present.exists() and read_model_json(present) != fields:
            raise UsageError(f"{self._folder} already holds another model. Name another folder.")

    def _shards(self, selection: _Selection) -> list[str]:
        """The files of weights that a run would take, if it had the whole repository."""
        names = self._source.names
        if holds_draft_model(self._folder) and SINGLE_FILE in names:
            return [SINGLE_FILE]
        config = read_config(self._folder / "config.json").first_layers(selection.layers)
        weights = choose_weights(names, self._folder / INDEX, config)
        for notice in weights.notices + adapter_notices(names):
            self._reporter.notice(notice)
        needed = weights.text_shards(config)
        if selection.vision and weights.index:
            needed = sorted({*needed, *vision_files(weights.index)})
        for name in needed:
            if name not in names:
                raise ModelError(f"{self._source.name} lacks {name}, which its index names.")
        return needed

    def _place(self, shards: list[RemoteFile]) -> int:
        """Gives each shard a folder, and returns the bytes that are still to come."""
        for file, folder in product(shards, self._folders):
            path = folder / file.name
            if self._partial(file, folder).exists() or (path.exists() and not path.is_symlink()):
                self._shard_folders.setdefault(file.name, folder)
        for file in shards:
            if not self._has_size(file):
                self._check_ours(file)
        sizes = {file.name: file.size - self._bytes_here(file) for file in shards}
        self._shard_folders |= {
            file.name: self._folder_of(file) for file in shards if self._bytes_here(file)
        }
        self._shard_folders = assign_shards(
            self._source.name, sizes, self._shard_folders, self._folders
        )
        return sum(sizes.values())

    def _check_ours(self, file: RemoteFile) -> None:
        """Refuses to replace a file in a further folder, unless this download put it there."""
        folder = self._folder_of(file)
        fetched = file.name in self._record.sha256 and str(folder) in self._record.folders
        if folder != self._folder and (folder / file.name).exists() and not fetched:
            raise UsageError(f"{folder / file.name} is not this model's. Name another folder.")

    def _folder_of(self, file: RemoteFile) -> Path:
        return self._shard_folders.get(file.name, self._folder)

    def _partial(self, file: RemoteFile, folder: Path | None = None) -> Path:
        name = f"{self._source.commit}-{file.name}".replace("/", "-")
        return (folder or self._folder_of(file)) / WORKING_FOLDER / name

    def _has_size(self, file: RemoteFile) -> bool:
        path = locate(self._folder_of(file), file.name)
        return path.is_file() and path.stat().st_size == file.size

    def _bytes_here(self, file: RemoteFile) -> int:
        if self._has_size(file):
            return file.size
        return self._partial(file).stat().st_size if self._partial(file).exists() else 0

    def _missing(self, files: list[RemoteFile]) -> list[RemoteFile]:
        return [f for f in files if f.name not in self._record.sha256 or not self._has_size(f)]

    def _fetch_all(self, files: list[RemoteFile], task: str, done: int = 0) -> None:
        """Fetches some files. The progress counts `done` bytes of others, which are here."""
        waiting = files[::-1]
        total = done + sum(file.size for file in files) or 1
        self._arrived = {file.name: self._bytes_here(file) for file in files}
        running: dict[Future[str], RemoteFile] = {}
        try:
            while waiting or running:
                while waiting and len(running) < _TRANSFERS:
                    file = waiting.pop()
                    running[self._start(file)] = file
                fraction = min((done + sum(self._arrived.values())) / total, 1)
                self._reporter.progress(task if fraction < 1 else "Checking the sums", fraction)
                for future in wait(running, 0.2, FIRST_COMPLETED).done:
                    self._add_to_record(running.pop(future), future.result())
        finally:
            if running:
                self._retries.stop.set()
                for future in wait(running, 1).done:
                    if not future.exception():
                        self._add_to_record(running[future], future.result())

    def _add_to_record(self, file: RemoteFile, digest: str) -> None:
        self._record.sha256[file.name] = digest
        self._record.save(self._folder)

    def _start(self, file: RemoteFile) -> Future[str]:
        """Fetches a file in a daemon thread, since a stalled read cannot be interrupted."""
        future: Future[str] = Future()

        def work() -> None:
            try:
                future.set_result(self._fetch(file))
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=work, daemon=True).start()
        return future

    def _fetch(self, file: RemoteFile) -> str:
        """Puts a file in place and returns its SHA-256. One already there stays if it matches."""
        path = self._folder_of(file) / file.name
        with writing(path):
            digest = checked_sha256(path, file.sum) if self._has_size(file) and file.sum else None
            if not digest:
                self._check_ours(file)
                digest = self._complete(file)
                path.parent.mkdir(parents=True, exist_ok=True)
                replace_file(self._partial(file), path)
            remember_sum(Stamp.of(path).key, digest)  # after the rename, which changes the stamp
        if self._folder_of(file) != self._folder:
            with writing(self._folder / file.name):
                link(self._folder, file.name, path)
        return digest

    def _complete(self, file: RemoteFile) -> str:
        """Makes the partial file whole, checks it, and returns its SHA-256."""
        partial = self._partial(file)
        with writing(partial):
            for _ in range(2):
                self._source.complete(file, partial, lambda n: self._arrived.update({file.name: n}))
                sync(partial)
                digest = checked_sha256(partial, file.sum, lambda _: self._retries.check())
                if digest and partial.stat().st_size == file.size:
                    return digest
                partial.unlink()
        raise K3Error(
            f"{file.name} came twice from {self._source.origin} with the wrong sum or length. "
            "Check any proxy, and this machine's disk and memory, then run the same command."
        )
