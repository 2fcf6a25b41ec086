"""Opens the files that a Model reads, from the names that a user gives."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from k3tui.catalog.demo import open_demo
from k3tui.catalog.find import DEMO, find_folder
from k3tui.catalog.pack_check import check_pack
from k3tui.catalog.pack_location import find_pack
from k3tui.catalog.sums import identity_of
from k3tui.checkpoint.adapters import refuse_lone_adapter
from k3tui.checkpoint.checkpoint import Checkpoint
from k3tui.checkpoint.draft_model import DraftCheckpoint
from k3tui.checkpoint.identity import Identity
from k3tui.checkpoint.shards import file_names
from k3tui.engine.drives import Copy
from k3tui.engine.packs import open_pack
from k3tui.engine.state_file import read_state_header
from k3tui.engine.trunk import Trunk, cut_trunk
from k3tui.errors import DraftModelError, ModelError, ReadError, StateError
from k3tui.files import data_dir
from k3tui.reporter import Reporter
from k3tui.storage.mirrors import verified_copies
from k3tui.system import wsl
from k3tui.validation import checked_path, wrong

AnyPath = str | os.PathLike[str]


def model_folder(name: AnyPath, reporter: Reporter, configured: bool = False) -> Path:
    """The folder of a named model. With `configured`, its config.json is given separately."""
    folder = open_demo(reporter) if name == DEMO else find_folder(os.fspath(name))
    if not configured and not os.path.lexists(folder / "config.json"):
        refuse_lone_adapter(folder, file_names(folder))
        raise ModelError(
            f"{folder} holds no model: it has no config.json. "
            "Check the path, or fetch a model with `k3tui download`."
        )
    return folder


def open_checkpoint(
    name: AnyPath, reporter: Reporter, config: AnyPath | None = None, layers: int | None = None
) -> Checkpoint:
    """A named model's checkpoint. Its notices go to the reporter."""
    folder = model_folder(name, reporter, configured=bool(config))
    checkpoint = Checkpoint(folder, Path(config) if config else None, layers)
    for notice in checkpoint.notices:
        reporter.notice(notice)
    if any(map(wsl.on_windows_drive, checkpoint.paths)):
        reporter.notice(
            f"{folder} is on a drive of Windows, which WSL reads slowly, through a file server. "
            "Run k3tui on Windows itself, or move the model to Linux's own disk."
        )
    return checkpoint


def identify(checkpoint: Checkpoint, reporter: Reporter) -> Identity:
    """A model's identity. Files that have moved are hashed if a session's State depends on it."""
    identity = identity_of(checkpoint, reporter.progress)
    for path in data_dir().glob(f"states/[0-9]*/*-{checkpoint.fingerprint[:16]}-*.state"):
        if identity.complete:
            break
        with suppress(StateError):
            header = read_state_header(path, checkpoint.fingerprint, checkpoint.config)
            identity.hash_to_compare(header.identity or "", reporter.progress)
    return identity


def open_checked_pack(
    checkpoint: Checkpoint, identity: Identity, folder: Path, reporter: Reporter
) -> Trunk:
    """A pack that is known to hold the model's weights."""
    trunk = open_pack(checkpoint, folder)
    check_pack(checkpoint, identity, trunk, reporter.progress)
    return trunk


def open_trunk(
    checkpoint: Checkpoint, identity: Identity, pack: AnyPath | bool, reporter: Reporter
) -> Trunk:
    """The trunk from a named pack, from the model's own if `pack` is True, or from the shards."""
    if not isinstance(pack, bool):
        return open_checked_pack(checkpoint, identity, Path(pack), reporter)
    found = find_pack(checkpoint) if pack else None
    if found:
        try:
            return open_checked_pack(checkpoint, identity, found, reporter)
        except (ModelError, ReadError) as error:
            reporter.notice(f"Reading the shards instead of the pack. {error}")
    return cut_trunk(checkpoint)


def open_mirrors(
    checkpoint: Checkpoint,
    trunk: Trunk,
    mirrors: Sequence[AnyPath] | bool,
    reporter: Reporter,
) -> list[Copy]:
    """The verified copies in the recorded mirrors and the named ones. False gives none."""
    if not isinstance(mirrors, list | tuple | bool):
        raise wrong("mirrors", mirrors, "a list of folders, or False")
    if mirrors is False:
        return []
    named = [] if mirrors is True else [checked_path("mirrors", path) for path in mirrors]
    return verified_copies(checkpoint, trunk, named, reporter)


def open_draft_model(name: AnyPath, target: Checkpoint) -> DraftCheckpoint:
    """A named draft model, checked against the model that it is to draft for."""
    checked_path("draft", name)
    try:
        draft_model = DraftCheckpoint(model_folder(name, Reporter()))
    except ModelError as error:  # so that nobody takes it for a fault of the model itself
        raise DraftModelError(f"--draft: {error}") from None
    draft_model.config.check_target(target.config, draft_model.folder)
    return draft_model
