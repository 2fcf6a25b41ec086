"""The two names of a model: the full one that is stored, and the short one that is shown."""

from pathlib import Path

from k3tui.catalog.find import DEMO, find_folder, repository_in
from k3tui.catalog.releases import release_name


def full_name(name: str) -> str:
    """The `name` that a Model would have. Raises ModelError if there is no such model."""
    return DEMO if name == DEMO else str(find_folder(name).absolute())


def short_name(name: str) -> str:
    """A release's short name, or else that of the repository or the folder. It reads no file."""
    folder = Path(name)
    if folder.parent.name == "snapshots":  # in the Hugging Face cache
        folder = folder.parents[1]
    repository = repository_in(folder)
    return release_name(repository) or repository.rpartition("/")[2] or name
