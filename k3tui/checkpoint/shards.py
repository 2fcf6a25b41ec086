"""Which files of a folder hold the text model or its vision encoder, and the tensors in them."""

import json
import re
import sys
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath
from typing import TypeVar

import msgspec

from k3tui.checkpoint.adapters import ADAPTER_FILES, adapter_notices, refuse_lone_adapter
from k3tui.checkpoint.headers import DamagedError, Tensor, read_header
from k3tui.checkpoint.links import listed_links, locate
from k3tui.checkpoint.network import Config, Gqa
from k3tui.errors import ModelError
from k3tui.files import read_model_json

INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
VISION = ("vision_tower.", "mm_projector.")  # prefixes of the vision encoder's tensors
_VISION_ENTRY = re.compile(rb'"(?:vision_tower|mm_projector)\.[^"]*"\s*:\s*("[^"]*")')
_MAX_ENTRY_BYTES = 1000
_NUMBERED = re.compile(r"model-(\d+)-of-(\d{1,6})\.safetensors")

T = TypeVar("T")


@dataclass(frozen=True)
class WeightFiles:
    """Which of the files in a folder or a repository are the model's weights."""

    index: Path | None  # the index that names them, if one is followed
    names: list[str]  # or else the files themselves
    notices: list[str]  # about other weights that were passed over

    def text_shards(self, config: Config) -> list[str]:
        """The files that the config's layers, the embedding and the head need."""
        if not self.index:
            return self.names
        return _indexed_files(self.index, config, config.layers)


def choose_weights(names: Collection[str], index: Path, config: Config) -> WeightFiles:
    """Chooses among the files called `names`. `index` is where their index is, if they have one.

    Saving a model over another can leave both a single file and shards, or an index whose shards
    are gone. The shards are taken if they are all there, and otherwise the single file.
    """
    weights = sorted(
        name
        for name in names
        if re.fullmatch(r"[^./][^/]*\.safetensors", name) and name not in ADAPTER_FILES
    )
    numbered = [name for name in weights if _NUMBERED.fullmatch(name)]
    if INDEX in names:
        sharded = WeightFiles(index, [], [])
    else:
        sharded = WeightFiles(None, numbered or weights, [])
    if SINGLE_FILE not in names:
        return sharded
    if INDEX not in names and not numbered:
        return WeightFiles(None, [SINGLE_FILE], [])

    if INDEX in names:
        try:
            shards = _indexed_files(index, config, sys.maxsize)  # --layers must not sway the choice
        except ModelError:
            shards = []
        if SINGLE_FILE in shards:
            return sharded
    else:
        shards = numbered + absent_shards(numbered)
    if shards and set(shards) <= set(names):
        notice = (
            f"There are two sets of weights: the shards are used, and {SINGLE_FILE} is not, "
            "though transformers would take it. To run it, put it in a folder without them."
        )
        return replace(sharded, notices=[notice])
    leftover = INDEX if INDEX in names else numbered[0]
    notice = f"{SINGLE_FILE} is used, since {leftover} is not part of a complete set of shards."
    return WeightFiles(None, [SINGLE_FILE], [notice])


def file_names(folder: Path) -> list[str]:
    """The names in a folder, with those of links whose targets are gone."""
    return [*(path.name for path in folder.glob("*")), *listed_links(folder)]


def find_weights(folder: Path, config: Config) -> WeightFiles:
    """The model's weights in a folder. Raises ModelError if it has none."""
    names = file_names(folder)
    refuse_lone_adapter(folder, names)
    found = choose_weights(names, folder / INDEX, config)
    if not found.index and not found.names:
        raise ModelError(f"{folder} has no .safetensors files. Run `k3tui download` to fetch them.")
    return replace(found, notices=found.notices + adapter_notices(names))


def list_shards(folder: Path, config: Config) -> list[str]:
    """The text model's files in a folder."""
    return find_weights(folder, config).text_shards(config)


def _indexed_files(index: Path, config: Config, layers: int) -> list[str]:
    """The files that the index names for the first `layers`, the embedding and the head."""
    try:
        weight_map = msgspec.convert(read_model_json(index).get("weight_map"), dict[str, str])
    except msgspec.ValidationError:
        raise ModelError(
            f"{index} has no weight_map from tensors to files. Fetch it again."
        ) from None
    prefix, root = config.prefix, config.names.root
    ours = re.compile(rf"{re.escape(prefix)}(?:{re.escape(root)}(?:layers\.(\d{{1,9}}))?|lm_head)")
    length = len(f"{prefix}{root}layers.000000")  # few names differ within it
    starts = {(name[:length], file) for name, file in _full_names(weight_map, config).items()}
    files = set()
    for name, file in starts:
        match = ours.match(name)
        if match and int(match[1] or 0) < layers:
            files.add(file)
    return _within_folder(files, index)


def _full_names(by_name: dict[str, T], config: Config) -> dict[str, T]:
    """Puts `model.` before tensors' names, if they were saved from the network without its head."""
    if config.prefix or any(name.startswith("model.") for name in by_name):
        return by_name
    return {
        name if name.startswith("lm_head.") else f"model.{name}": value
        for name, value in by_name.items()
    }


def vision_files(index: Path) -> list[str]:
    """The files that the index names for the vision encoder.

    K3's index is 60 MB, so it is searched and not parsed.
    """
    files: set[str] = set()
    text = b""
    try:
        with index.open("rb") as stream:
            while block := stream.read(1 << 20):
                text = text[-_MAX_ENTRY_BYTES:] + block
                files.update(map(json.loads, _VISION_ENTRY.findall(text)))
    except (OSError, ValueError):
        raise DamagedError(index, "cannot be read") from None
    return _within_folder(files, index)


def _within_folder(files: set[str], index: Path) -> list[str]:
    for file in files:
        path = PureWindowsPath(file)  # which knows both separators, and drives
        if path.anchor or ".." in path.parts or not file.isprintable():
            raise ModelError(f"{index} names {file!r}, which is not in its folder. Fetch it again.")
    return sorted(files)


def vision_shards(folder: Path, config: Config) -> list[str]:
    weights = find_weights(folder, config)
    if weights.index:
        return vision_files(weights.index)
    tensors = {name: read_header(locate(folder, name))[0] for name in weights.names}
    return [name for name in tensors if any(n.startswith(VISION) for n in tensors[name])]


def absent_shards(names: Iterable[str]) -> list[str]:
    """The files that the numbering of these ones calls for, and that are not among them."""
    names = set(names)
    match = next(filter(None, map(_NUMBERED.fullmatch, sorted(names))), None)
    if not match:
        return []
    pattern = f"model-{{:0{len(match[1])}}}-of-{match[2]}.safetensors"
    expected = [pattern.format(n + 1) for n in range(int(match[2]))]
    return [name for name in expected if name not in names]


def read_model_tensors(folder: Path, names: list[str], config: Config) -> dict[str, Tensor]:
    """The tensors in a text model's files, under the names that its release gives them."""
    # MLX rearranges the weights of experts and of other kinds of attention.
    allow_mlx = not config.moe and all(isinstance(layer, Gqa) for layer in config.attention)
    return _full_names(read_shards(folder, names, allow_mlx), config)


def read_shards(folder: Path, names: list[str], allow_mlx: bool = False) -> dict[str, Tensor]:
    """The tensors in some files. With `allow_mlx`, MLX may have saved them, if not quantised."""
    tensors: dict[str, Tensor] = {}
    for file, name in enumerate(names):
        path = locate(folder, name)
        found, metadata = read_header(path, file)
        if metadata.get("format") == "mlx":
            quantised = any(tensor.endswith(".scales") for tensor in found)
            if quantised or not allow_mlx:
                kind = "a quantised MLX conversion" if quantised else "an MLX conversion"
                raise ModelError(f"{path} is {kind}. k3tui needs the released files.")
        repeated = found.keys() & tensors.keys()
        if repeated:
            other = names[tensors[min(repeated)].file]
            reason = f"and {other} both hold {min(repeated)}, so one is a duplicate to delete"
            raise DamagedError(path, reason)
        tensors |= found
    return tensors
