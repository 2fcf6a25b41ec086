"""Checks a folder's shards against its config, and finds every weight's place in them."""

import hashlib
import json
import math
import re
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from k3tui.checkpoint import experts, layout
from k3tui.checkpoint.headers import DamagedError, Tensor
from k3tui.checkpoint.links import locate
from k3tui.checkpoint.network import Config
from k3tui.checkpoint.shards import INDEX, absent_shards, list_shards, read_model_tensors
from k3tui.checkpoint.tensor_checks import FLOATS, mismatch
from k3tui.errors import ModelError
from k3tui.system import avoid_read_ahead

_SAMPLE_BYTES = 256
_MAX_WEIGHTS = 1 << 34  # in one matrix


class TensorIndex:
    def __init__(self, folder: Path, config: Config) -> None:
        self._folder = folder
        self._config = config
        self.files = list_shards(folder, config)
        self._unclaimed = read_model_tensors(folder, self.files, config)
        if config.tied and layout.HEAD in self._unclaimed:  # tied weights may have either name
            self._unclaimed.setdefault(config.names.embedding, self._unclaimed[layout.HEAD])
        self.tensors: dict[str, Tensor] = {}  # all but the routed experts
        self.expert_counts: list[int] = []
        self.expert_storage: list[experts.Storage | None] = []
        self._spans = [np.zeros((0, experts.span_count(config), 3), np.int64)]

        for layer in range(config.layers):
            self._claim_layer(layer)
        for weight in layout.head_weights(config):
            self._claim_weight(weight)
        if not config.tied:
            shape = (config.vocabulary, config.hidden)
            self._claim_weight(layout.Weight("", config.names.embedding, shape))
        self._refuse_leftovers()
        # For all layers: [expert][span](file, offset, size)
        self.experts: NDArray[np.int64] = np.concatenate(self._spans)

    def _find(self, name: str) -> Tensor:
        name = self._config.prefix + name
        if name in self._unclaimed:
            return self._unclaimed[name]
        absent = absent_shards(self.files)
        if absent and not (self._folder / INDEX).exists():
            raise DamagedError(
                self._folder / absent[0], f"is missing, and no other file has {name}"
            )
        raise ModelError(
            f"No shard in {self._folder} has {name}, which config.json calls for. "
            "Check that the config and the shards come from the same model."
        )

    def _claim(self, name: str, dtypes: tuple[str, ...], shape: tuple[int, ...]) -> Tensor:
        tensor = self._unclaimed.pop(self._config.prefix + name, None) or self._find(name)
        if tensor.shape == shape and tensor.dtype in dtypes:  # half a million times for K3
            return tensor
        if wrong := mismatch(name, tensor, dtypes, shape):
            raise self._tensor_error(name, tensor, wrong)
        return tensor

    def _tensor_error(self, name: str, tensor: Tensor, wrong: str) -> ModelError:
        return ModelError(
            f"{self._config.prefix}{name} in {self._folder / self.files[tensor.file]} {wrong}. "
            "Check that the config and the shards are the released ones of the same model."
        )

    def _claim_weight(self, weight: layout.Weight) -> None:
        config = self._config
        may_be_fp8 = config.block_fp8 and weight.is_matrix and weight.name != config.names.embedding
        dtypes = (*FLOATS, layout.FP8) if may_be_fp8 else FLOATS
        tensor = self.tensors[weight.name] = self._claim(weight.name, dtypes, weight.shape)
        if tensor.dtype == layout.FP8:
            name, shape = layout.fp8_scales(weight.name, weight.shape)
            self.tensors[name] = self._claim(name, FLOATS, shape)
        if math.prod(weight.shape) > _MAX_WEIGHTS or max(weight.shape) >= 1 << 28:
            raise self._tensor_error(weight.name, tensor, "is larger than k3tui can multiply")

    def _claim_layer(self, layer: int) -> None:
        count = 0
        if moe := self._config.moe_at(layer):
            name = layout.router_name(self._config, layer)
            router = self._find(name)
            count = router.shape[0] if router.shape else 0
            if count < moe.chosen:
                wrong = f"has {count} experts, fewer than num_experts_per_token"
                raise self._tensor_error(name, router, wrong)
            if moe.groups > 1:  # pruning would shift the groups, so it is refused
                count = moe.experts
        for weight in layout.layer_weights(self._config, layer, count):
            self._claim_weight(weight)
        self.expert_counts.append(count)
        self.expert_storage.append(self._claim_experts(layer, count) if count else None)

    def _claim_experts(self, layer: int, count: int) -> experts.Storage:
        config = self._config
        storage = experts.find_storage(config, layer, self._unclaimed)
        wanted = list(experts.tensors(config, storage, layer, count))
        ragged = any(size % experts.MXFP4_GROUP for size in config.expert_shape())
        if storage.format == experts.MXFP4 and ragged:
            wrong = "is MXFP4, which needs widths that are multiples of 32"
            raise self._tensor_error(wanted[0].name, self._find(wanted[0].name), wrong)
        claimed = [self._claim(name, (dtype,), shape)[:3] for name, dtype, shape, _ in wanted]

        parts = experts.parts(config, storage)
        places = np.array(claimed, np.int64).reshape(-1, len(parts), 3)  # one row, if fused
        slices = np.arange(count) if storage.fused else 0
        sizes = experts.span_sizes(config, storage)
        spans = np.zeros((count, len(sizes), 3), np.int64)
        for index, part in enumerate(parts):
            for share, span in enumerate(part.spans):
                before = (slices * len(part.spans) + share) * sizes[span]
                spans[:, span, 0] = places[:, index, 0]
                spans[:, span, 1] = places[:, index, 1] + before
                spans[:, span, 2] = sizes[span]
        self._spans.append(spans)
        return storage

    def _refuse_leftovers(self) -> None:
        """Refuses a layer's tensor that would be ignored, since the logits would be wrong."""
        prefix, root = map(re.escape, (self._config.prefix, self._config.names.root))
        ours = re.compile(rf"{prefix}({root}layers\.(\d{{1,9}})\..*)")
        for name, tensor in self._unclaimed.items():
            match = ours.match(name)
            if match and int(match[2]) < self._config.layers and "rotary_emb" not in name:
                raise self._tensor_error(
                    match[1], tensor, "has no place in the model of config.json"
                )

    def fingerprint(self) -> str:
        """A hash of the config, the headers, and samples of the trunk and of the experts."""
        formats = [storage.format if storage else "" for storage in self.expert_storage]
        described = [self._config.arithmetic(), sorted(self.tensors.items()), formats]
        digest = hashlib.sha256(json.dumps(described).encode() + self.experts.tobytes())
        spans = [list(tensor[:3]) for tensor in self.tensors.values()]
        for file, name in enumerate(self.files):
            gates = self.experts[self.experts[:, 0, 0] == file, 0]
            sampled = gates[:: max(len(gates) // 8, 1)].tolist()
            places = sorted(span for span in spans + sampled if span[0] == file)
            path = locate(self._folder, name)
            try:
                with path.open("rb", buffering=0) as shard:
                    avoid_read_ahead(shard.fileno())
                    for _, offset, size in places:
                        length = min(size, _SAMPLE_BYTES)
                        shard.seek(offset + (size - length) // 2)
                        digest.update(shard.read(length))
            except OSError as error:
                raise DamagedError(path, f"cannot be read: {error.strerror}") from None
        return digest.hexdigest()[:32]
