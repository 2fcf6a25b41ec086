"""Turns the engine's statuses into exceptions that name the file and the tensor."""

from typing import Any

from k3tui.checkpoint.checkpoint import Checkpoint, TensorFiles, unreadable
from k3tui.checkpoint.draft_model import DraftCheckpoint
from k3tui.checkpoint.identity import file_changed
from k3tui.engine.native import ffi, lib, out_of_memory
from k3tui.engine.trunk import Trunk
from k3tui.engine.zeros import only_zeros
from k3tui.errors import K3Error, ReadError
from k3tui.system import quote

BUFFERED = (
    "This filesystem refuses direct I/O or ignores it, so weights are read through the page cache "
    "and dropped from it at once. That is slower, and the output is the same."
)
SCALAR = (
    "This processor has neither AVX2 with FMA nor NEON, so the engine uses its scalar kernels. "
    "That is far slower, and the output is the same. A virtual machine or an emulator may be "
    "hiding those instructions."
)


def raise_for_status(result: Any, files: TensorFiles, tiles: Trunk, step: int = 0) -> None:
    """Raises the error for a k3_result, unless its call finished, stopped or paused.

    `files` and `tiles` are what the call read, and `step` is the one that it had reached.
    """
    if result.status not in (lib.K3_OK, lib.K3_STOPPED, lib.K3_PAUSED):
        raise _error(result, files, tiles, step)


def _error(result: Any, files: TensorFiles, tiles: Trunk, step: int) -> K3Error:
    if result.status == lib.K3_NO_MEMORY:
        return out_of_memory()
    if result.status == lib.K3_NOT_FINITE:
        if isinstance(files, Checkpoint):
            return _not_finite(files, tiles, step)
        return ReadError(
            "The vision encoder gave values that are not finite, so a weight in "
            f"{' or '.join(map(str, files.paths))} is damaged. Fetch that again."
        )

    path = tiles.paths[result.file]
    if result.status == lib.K3_FILE_CHANGED:
        return file_changed(path)
    matrix = tiles.matrix_at(result.file, result.offset)
    if matrix:
        name = files.prefix + matrix.weight.name
    else:
        name = files.name_at(result.file, result.offset)
    in_pack = path not in files.paths
    if result.status == lib.K3_WRONG_CRC or (result.status == lib.K3_ONLY_ZEROS and in_pack):
        return ReadError(
            f"The pack {path} is damaged, in its copy of {name}. "
            "Delete that file and run `k3tui pack` again, or pass --no-pack."
        )
    if result.status == lib.K3_ONLY_ZEROS:
        return only_zeros(name, path)
    if result.status == lib.K3_NAN_SCALE:
        return ReadError(
            f"{name} in {path} has a scale of 255, which means NaN, so the file is damaged. "
            "Delete it and fetch it again."
        )
    return unreadable(name, path, _message(result))


def _message(result: Any) -> str:
    return str(ffi.string(result.message).decode(errors="replace"))


def lost_mirror(folder: str) -> str:
    return (
        f"The mirror in {folder} failed or changed, so it is read no more. That is slower, and the "
        "output is the same. It is tried again when the model is next opened."
    )


def draft_failure(result: Any, draft_model: DraftCheckpoint, tiles: Trunk) -> str:
    """The notice for a failed draft pass.

    If the fault is in the model's own head or embedding, its next sweep raises a fuller error.
    """
    if result.status == lib.K3_NOT_FINITE:
        cause = f"The weights in {draft_model.paths[0]} gave values that are not finite"
    else:
        why = _message(result) or "it is damaged"
        cause = f"Cannot read {tiles.paths[result.file]}: {why}"
    return (
        f"Going on without the draft model, which changes only the speed. {cause}. "
        f"Run `k3tui verify --deep {quote(draft_model.folder)}`."
    )


def _not_finite(checkpoint: Checkpoint, trunk: Trunk, step: int) -> ReadError:
    layer = (step - 1) // 2
    part = "attention" if step % 2 else "feed-forward"
    where = f"The {part} of {checkpoint.config.names.root}layers.{layer} gave values that are"
    if layer == checkpoint.config.layers:
        where = "The logits are"
    vectors = [w.name for at, w in checkpoint.weights() if at == layer and not w.is_matrix]
    embedding = [checkpoint.config.names.embedding] if step == 1 else []
    places = {checkpoint.tensors[name].file for name in vectors + embedding}
    places |= set(trunk.spans[trunk.layer_tiles[layer], 0].tolist())
    files = sorted(str(trunk.paths[file]) for file in places)
    return ReadError(
        f"{where} not finite, so a weight in {' or '.join(files)} is damaged. "
        "Run `k3tui verify --deep`, and fetch what it names."
    )
