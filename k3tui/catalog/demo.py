"""The demo: a small trained network, widened on first use so that memory makes a difference.

Widening adds units to the shared experts and the dense MLP, with random rows in `gate_proj` and
`up_proj` and zero columns in `down_proj`. The engine reads and multiplies them, and they add zero.
"""

import json
import shutil
from contextlib import suppress
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from k3tui.catalog.shard_writer import Noise, write_shard
from k3tui.checkpoint.archive import DTYPES
from k3tui.checkpoint.checkpoint import Checkpoint
from k3tui.checkpoint.headers import read_header
from k3tui.errors import K3Error, OutputError
from k3tui.files import cache_dir, free_space, read_model_json
from k3tui.locks import FileLock
from k3tui.reporter import Report, Reporter
from k3tui.units import MB, format_size

ABOUT = (
    "The demo is not Kimi K3. It is a 7-million-weight network of the same architecture, trained "
    "on fairy tales and padded with weights that add zero, so that memory makes a difference."
)
WIDENED_BYTES = 400 * MB


def small_demo() -> Path:
    """The folder of the demo as it ships, before it is widened."""
    return Path(str(resources.files("k3tui.assets") / "demo"))


def widened_folder() -> Path:
    """Where the widened demo is, once it has been opened."""
    return cache_dir() / "demo" / Checkpoint(small_demo()).fingerprint


def open_demo(reporter: Reporter) -> Path:
    """The widened demo's folder, or else the small one's with a notice of why."""
    folder = widened_folder()
    if _is_complete(folder):
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock.acquire(folder.parent / "lock"):
            if not _is_complete(folder):
                _write_widened(Checkpoint(small_demo()), folder, reporter.progress)
    except (OSError, OutputError) as error:
        cause = getattr(error, "strerror", None) or "the write failed"
        reporter.notice(
            f"The demo could not be widened in {folder.parent} ({cause}), so it runs at its own "
            "size: the text is the same, but presets will differ little."
        )
        return small_demo()
    return folder


def _is_complete(folder: Path) -> bool:
    with suppress(K3Error, OSError):
        Checkpoint(folder)
        return all((folder / file.name).exists() for file in small_demo().iterdir())
    return False


def _write_widened(small: Checkpoint, folder: Path, report: Report) -> None:
    for stale in folder.parent.glob("*/"):
        shutil.rmtree(stale, ignore_errors=True)
    if free_space(folder) < 1.5 * WIDENED_BYTES:
        raise OSError(0, f"it needs {format_size(1.5 * WIDENED_BYTES)} free")
    partial = folder.with_suffix(".partial")
    try:
        widen(small, partial, WIDENED_BYTES, report)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def widen(small: Checkpoint, folder: Path, size: int, report: Report) -> None:
    """Writes a copy of the demo that computes the same, and takes about `size` bytes."""
    config = small.config
    noise = Noise(0)
    assert config.moe
    shared = size // (config.layers * 3 * config.hidden * 2 * config.moe.width)
    units = shared * config.moe.width
    folder.mkdir()
    for file in small.folder.iterdir():
        if file not in small.paths:
            shutil.copyfile(file, folder / file.name)
    description = read_model_json(folder / "config.json")
    description["text_config"] |= {"num_shared_experts": shared, "intermediate_size": units}
    (folder / "config.json").write_text(json.dumps(description, indent=1))

    def widened(name: str, array: NDArray[Any]) -> NDArray[Any]:
        if ".mlp." not in name and ".shared_experts." not in name:
            return array
        if name.endswith("down_proj.weight"):
            return np.pad(array, ((0, 0), (0, units - array.shape[1])))
        return np.vstack([array, noise.bf16((units - len(array), config.hidden), 0.05)])

    for done, path in enumerate(small.paths):
        report("Widening the demo", done / len(small.paths))
        data = path.read_bytes()
        arrays = {
            name: np.ndarray(tensor.shape, DTYPES[tensor.dtype], data, tensor.offset)
            for name, tensor in read_header(path)[0].items()
        }
        write_shard(folder / path.name, {name: widened(name, a) for name, a in arrays.items()})
    report("Widening the demo", 1)
