"""A checked checkpoint: where each weight lies. The index of its tensors is cached."""

import gc
import hashlib
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from k3tui import __version__
from k3tui.checkpoint import experts, layout
from k3tui.checkpoint.archive import Archive, write_archive
from k3tui.checkpoint.config import Config, is_draft_model, read_config, with_generation_config
from k3tui.checkpoint.headers import Tensor
from k3tui.checkpoint.links import listed_links, locate
from k3tui.checkpoint.shards import INDEX, find_weights
from k3tui.checkpoint.tensor_index import TensorIndex
from k3tui.checkpoint.tied_head import has_own_head
from k3tui.errors import K3Error, ModelError, ReadError
from k3tui.files import cache_dir, read_model_json
from k3tui.system import avoid_read_ahead, drop_cached_pages, file_stamp, trim_heap

_WORTH_CACHING = 1000  # experts, from which the index is cached
_INDEX_VERSION = 2


class _IndexSummary(msgspec.Struct):
    """What a TensorIndex found, apart from the places of the experts."""

    stamp: str
    fingerprint: str
    files: list[str]
    tensors: dict[str, Tensor]
    expert_counts: list[int]
    expert_storage: list[experts.Storage | None]


class TensorFiles(ABC):
    """Weights in safetensors files: a model's, a draft model's or a vision encoder's."""

    folder: Path
    paths: list[Path]
    tensors: dict[str, Tensor]
    prefix = ""  # what the files put before each name in `tensors`

    @abstractmethod
    def weights(self) -> Iterator[tuple[int, layout.Weight]]:
        """The weights in order of use, each with its layer."""

    def read(self, name: str) -> bytes:
        """The whole of a small tensor."""
        file, offset, size, _, _ = self.tensors[name]
        return read_span(self.paths[file], offset, size, name)

    def name_at(self, file: int, offset: int) -> str:
        """The name of the tensor that holds a byte of a file, for an error message."""
        for name, tensor in self.tensors.items():
            if tensor.file == file and 0 <= offset - tensor.offset < tensor.size:
                return self.prefix + name
        return "the weights"


class Checkpoint(TensorFiles):
    """A model's config and the location of each of its tensors, checked against each other.

    `notices` tell the user which weights were taken, where the folder left room for doubt.
    """

    def __init__(self, folder: Path, config: Path | None = None, layers: int | None = None) -> None:
        self.folder = folder
        config = config or folder / "config.json"
        if is_draft_model(read_model_json(config)):
            raise ModelError(
                f"{folder} holds a draft model, which cannot run alone. "
                "Name the model that it drafts for, and pass this one with --draft."
            )
        described = read_config(config).first_layers(layers)
        self.notices = find_weights(folder, described).notices
        if described.tied and has_own_head(folder, described):
            described = read_config(config, untie=True).first_layers(layers)
            self.notices.append(
                f"{config.name} says tie_word_embeddings, but {layout.HEAD} differs from the "
                "embedding. It is used as the head, as in transformers."
            )
        self.config = with_generation_config(described, folder)
        self.prefix = self.config.prefix
        summary, spans = _cached_index(folder, self.config)
        self.files = summary.files
        self.paths = [locate(folder, name) for name in self.files]
        self.fingerprint = summary.fingerprint
        self.tensors = summary.tensors
        self.expert_storage = summary.expert_storage
        self.expert_counts = summary.expert_counts
        # For each layer: [expert][span](file, offset, size), as k3_moe has them.
        self.experts = np.split(spans, np.cumsum(self.expert_counts)[:-1])

    @property
    def size(self) -> int:
        routed = sum(int(layer[..., 2].sum()) for layer in self.experts)
        return routed + sum(tensor.size for tensor in self.tensors.values())

    @cached_property
    def expert_sizes(self) -> list[int]:
        """The bytes of one expert in each layer."""
        return [int(layer[:1, :, 2].sum()) for layer in self.experts]

    def weights(self) -> Iterator[tuple[int, layout.Weight]]:
        """The trunk and then the head, in order of use. The head counts as one more layer."""
        for layer, count in enumerate(self.expert_counts):
            yield from ((layer, w) for w in layout.layer_weights(self.config, layer, count))
        yield from ((self.config.layers, w) for w in layout.head_weights(self.config))

    def name_at(self, file: int, offset: int) -> str:
        """The name of the tensor that holds a byte of a shard, which may be an expert's."""
        for layer, storage in enumerate(self.expert_storage):
            spans = self.experts[layer]
            within = offset - spans[..., 1]
            found = (spans[..., 0] == file) & (within >= 0) & (within < spans[..., 2])
            if storage and found.any():
                expert, span = np.argwhere(found)[0].tolist()
                part = next(p for p in experts.parts(self.config, storage) if span in p.spans)
                return self.prefix + experts.prefix(self.config, storage, layer, expert) + part.name
        return super().name_at(file, offset)


def read_span(path: Path, offset: int, size: int, name: str, *, keep: bool = True) -> bytes:
    """Reads part of the tensor `name`, with no read-ahead. Unless `keep`, it is not cached."""
    try:
        with path.open("rb") as stream:
            avoid_read_ahead(stream.fileno())
            stream.seek(offset)
            data = stream.read(size)
            if not keep:
                drop_cached_pages(stream.fileno(), offset, size)
    except OSError as error:
        raise unreadable(name, path, str(error.strerror)) from None
    if len(data) < size:
        raise unreadable(name, path, "the file ends too early")
    return data


def unreadable(name: str, path: Path, cause: str) -> ReadError:
    return ReadError(
        f"Cannot read {name} from {path}: {cause}. "
        "Check the drive and try again; `k3tui verify` names any file to fetch again."
    )


def _stamp(folder: Path, config: Config) -> str:
    """A hash of the config and the shards' file stats, which changes whenever the index might."""
    stats = []
    for path in sorted(
        [*folder.glob("*.safetensors"), *listed_links(folder).values(), folder / INDEX]
    ):
        with suppress(OSError):
            stats.append((path.name, *file_stamp(path)))
    described = [__version__, config.arithmetic(), config.prefix, config.block_fp8, stats]
    return hashlib.sha256(json.dumps(described).encode()).hexdigest()


def _cached_index(folder: Path, config: Config) -> tuple[_IndexSummary, NDArray[np.int64]]:
    place = hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()[:32]
    path = cache_dir() / "surveys" / f"{place}-{config.layers}"
    stamp = _stamp(folder, config)
    with suppress(K3Error, OSError):
        archive = Archive(path, "survey", _INDEX_VERSION)
        summary = archive.metadata(_IndexSummary)
        spans = archive.read("experts")
        archive.finish()
        if summary.stamp == stamp:
            return summary, spans

    # As text, the result holds on to none of the memory that half a million tensors took.
    text, spans = _index(folder, config, stamp)
    trim_heap()
    summary = msgspec.convert(json.loads(text), _IndexSummary)
    if len(spans) >= _WORTH_CACHING and not any("/" in name for name in summary.files):
        with suppress(K3Error, OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_archive(path, "survey", _INDEX_VERSION, summary, {"experts": spans})
    return summary, spans


def _index(folder: Path, config: Config, stamp: str) -> tuple[str, NDArray[np.int64]]:
    collecting = gc.isenabled()
    gc.disable()  # millions of objects and no cycles: collecting would double the time
    try:
        index = TensorIndex(folder, config)
        found = index.files, index.tensors, index.expert_counts, index.expert_storage
        summary = _IndexSummary(stamp, index.fingerprint(), *found)
        return json.dumps(msgspec.to_builtins(summary)), index.experts
    finally:
        if collecting:
            gc.enable()
