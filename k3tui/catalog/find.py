"""Finds a model's folder from the name that a user gives."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from k3tui.catalog.releases import release_name, repository_of
from k3tui.catalog.sums import DownloadRecord
from k3tui.checkpoint.config import Config, is_draft_model, read_config
from k3tui.checkpoint.links import listed_links, locate
from k3tui.checkpoint.shards import list_shards
from k3tui.errors import K3Error, ModelError
from k3tui.files import data_dir, read_model_json

DEMO = "demo"
_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def download_folder(name: str) -> Path:
    """Where `k3tui download NAME` puts a model by default."""
    return data_dir() / "models" / repository_of(name).replace("/", "--")


def find_folder(name: str) -> Path:
    """The folder that a name means: a path, a download by k3tui, or one in the Hub's cache."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (pathlib raises on an unknown user)
    try:
        repository = repository_of(name)
        if not path.exists() and _REPOSITORY.fullmatch(repository):
            path = _downloaded(repository) or path
        return _check_is_model_folder(_newest_snapshot(path), name)
    except OSError as error:
        raise ModelError(f"Cannot open {name}: {error.strerror}. Check the path.") from None


def missing_release(name: str) -> str | None:
    """If `name` means a known release that has not been downloaded, its short name."""
    return release_name(name) if could_download(name) else None


def could_download(name: str) -> bool:
    """Whether `name` is a short name or a repository id, and means nothing on this machine."""
    repository = repository_of(name)
    is_id = _REPOSITORY.fullmatch(repository) is not None
    return is_id and not os.path.lexists(name) and not _downloaded(repository)


def _downloaded(repository: str) -> Path | None:
    own = download_folder(repository)
    return own if (own / "config.json").exists() else cached_snapshot(repository)


def cached_snapshot(repository: str, revision: str | None = None) -> Path | None:
    """A repository's folder in the Hugging Face cache. It has a config, but may lack weights."""
    folder = _hub_cache() / f"models--{repository.replace('/', '--')}"
    snapshot = _snapshot(folder, revision) if revision else _newest_snapshot(folder)
    return snapshot if os.path.exists(snapshot / "config.json") else None  # noqa: PTH110


def _hub_cache() -> Path:
    from huggingface_hub.constants import HF_HUB_CACHE  # too slow to import for every model

    return Path(HF_HUB_CACHE)


def _snapshot(folder: Path, revision: str) -> Path:
    with suppress(OSError, ValueError):
        revision = (folder / "refs" / revision).read_text().strip()
    return folder / "snapshots" / revision


def _newest_snapshot(path: Path) -> Path:
    """For a repository in the Hub's cache, its main or newest snapshot. Otherwise `path`."""
    main = _snapshot(path, "main")
    if main.is_dir():
        return main
    snapshots = [config.parent for config in path.glob("snapshots/*/config.json")]
    return max(snapshots, key=lambda snapshot: snapshot.stat().st_mtime, default=path)


def _check_is_model_folder(path: Path, name: str) -> Path:
    if path.suffix == ".gguf" or (any(path.glob("*.gguf")) and not any(path.glob("*.safetensors"))):
        raise ModelError(
            f"{path} is GGUF, which k3tui does not run: it needs the released safetensors. "
            "`k3tui models` lists models to download."
        )
    if path.is_file():
        raise ModelError(
            f"{path} is a file. Name the folder that holds config.json and the shards."
        )
    if not path.is_dir():
        fetchable = _REPOSITORY.fullmatch(repository_of(name))
        cure = f"Check the path, or run `k3tui download {name if fetchable else '--help'}`."
        raise ModelError(f"There is no folder {name}, and no downloaded model of that name. {cure}")
    return path


def known_models() -> dict[Path, str]:
    """The runnable models in the data folder and the Hub's cache, each with its repository."""
    found = {}
    with suppress(OSError):
        for home in sorted([*(data_dir() / "models").glob("*"), *_hub_cache().glob("models--*")]):
            with suppress(K3Error):
                folder = _newest_snapshot(home)
                read_config(folder / "config.json")
                if weight_files(folder) and not holds_draft_model(folder):
                    found[folder] = repository_in(home)
    return found


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files in a folder, with those that it links to. Some may be missing."""
    return [*sorted(folder.glob("*.safetensors")), *listed_links(folder).values()]


def holds_draft_model(folder: Path) -> bool:
    return is_draft_model(read_model_json(folder / "config.json"))


def repository_in(home: Path) -> str:
    """The repository that a folder is named after, in the data folder or the Hub's cache."""
    return home.name.removeprefix("models--").replace("--", "/", 1)


class Origin(NamedTuple):
    repository: str
    revision: str


def origin_of(folder: Path) -> Origin | None:
    """Where a model came from, if k3tui downloaded it or it lies in the Hub's cache."""
    record = DownloadRecord.read(folder)
    if record:
        return Origin(record.repository, record.revision)
    folder = folder.absolute()
    if folder.parent.name == "snapshots":
        return Origin(repository_in(folder.parents[1]), folder.name)
    return None


def has_shards(folder: Path, config: Config) -> bool:
    """Whether a folder has every file of weights that the config's layers need."""
    with suppress(K3Error):
        return all(locate(folder, name).exists() for name in list_shards(folder, config))
    return False
