"""Builds the k3_model that the engine runs from: shapes, tiles, experts and small vectors."""

from collections.abc import Iterator
from functools import reduce
from typing import Any

import numpy as np

from k3tui.checkpoint.checkpoint import Checkpoint, TensorFiles
from k3tui.checkpoint.draft_model import MARKOV_ROWS, DraftCheckpoint
from k3tui.checkpoint.experts import Storage
from k3tui.checkpoint.floats import widen
from k3tui.checkpoint.headers import Tensor
from k3tui.checkpoint.layout import FP8, Weight, fp8_scales
from k3tui.checkpoint.network import Attention, Config, DeltaNet, Gqa, Kda, Mla
from k3tui.checkpoint.rotation import Rotation
from k3tui.engine.drives import Drives
from k3tui.engine.native import Floats, KeepAlive, ffi, lib
from k3tui.engine.trunk import Matrix, Trunk, aligned_sizes
from k3tui.engine.zeros import AllowedZeros, only_zeros


class Tables:
    """Owns the k3_model, `model`, and everything that it points to."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        tiles: Trunk,
        drives: Drives,
        zeros: AllowedZeros,
        draft_model: DraftCheckpoint | None,
    ) -> None:
        self._kept = KeepAlive()
        self._zeros = zeros
        config = checkpoint.config
        fields = {
            "shape": self._shape(config),
            "layers": self._kept.new("k3_layer[]", config.layers),
            "embedding": _table(checkpoint.tensors[config.names.embedding]),
            "tied": config.tied,
            "tiles": self._kept.pointer("k3_span", tiles.spans),
            "packed": self._kept.pointer("bool", tiles.packed),
            "crcs": ffi.NULL if tiles.crcs is None else self._kept.pointer("uint32_t", tiles.crcs),
            "tile_count": len(tiles.spans),
            "files": self._kept.keep(drives).files,
            "file_count": len(drives.files),
            "drive_count": len(drives.folders),
            "expert_slot_bytes": expert_slot_bytes(checkpoint),
        }
        self.model: Any = ffi.new("k3_model *", fields)

        matrices = iter(tiles.matrices)
        self._place_weights(self.model, checkpoint, config, matrices)
        for layer, storage in enumerate(checkpoint.expert_storage):
            _finish_attention(self.model.layers[layer], config.attention[layer])
            if storage:
                self._place_experts(checkpoint, layer, storage)
        if draft_model:
            self.model.draft_model = self._draft_model(draft_model, len(tiles.paths) - 1)
            self._place_weights(
                self.model.draft_model, draft_model, draft_model.config.network, matrices
            )

    def _place_experts(self, checkpoint: Checkpoint, layer: int, storage: Storage) -> None:
        described = checkpoint.config.moe
        assert described
        moe = self.model.layers[layer].moe
        moe.experts = self._kept.pointer("k3_span", checkpoint.experts[layer])
        moe.expert_spans = checkpoint.experts[layer].shape[1]
        moe.format = c_format(storage.format)
        moe.vector_format = c_format(storage.vector_dtype)
        if described.limits:
            moe.limit = described.limits[layer]
        if described.shared_limits:
            moe.shared.limit = described.shared_limits[layer]

    def _draft_model(self, checkpoint: DraftCheckpoint, file: int) -> Any:
        config = checkpoint.config
        fields = {
            "shape": self._shape(config.network) | {"sees_ahead": True},
            "block": config.block,
            "target_layers": self._kept.new("int[]", config.target_layer_ids),
            "target_layer_count": len(config.target_layer_ids),
            "layers": self._kept.new("k3_layer[]", config.network.layers),
            "markov_w1": _table(checkpoint.tensors[MARKOV_ROWS]._replace(file=file)),
        }
        return self._kept.new("k3_draft_model *", fields)

    def _place_weights(
        self, network: Any, files: TensorFiles, config: Config, matrices: Iterator[Matrix]
    ) -> None:
        """Fills the weights of a k3_model or k3_draft_model, taking its tiles from `matrices`."""
        first_tiles: dict[int, int] = {}
        for layer, weight in files.weights():
            if weight.is_matrix:
                _, _, dtype, tile_rows, tiles = next(matrices)
                first_tiles.setdefault(layer, tiles.start)
                scales = self._scales(files, weight) if dtype == FP8 else ffi.NULL
                value = (c_format(dtype), *weight.shape, tiles.start, tile_rows, ffi.NULL, scales)
            else:
                value = self._kept.pointer("float", self._vector(files, config, layer, weight))
            *path, last = weight.field.split(".")
            root = network.layers[layer] if layer < config.layers else network
            setattr(reduce(getattr, path, root), last, value)
        for layer in range(config.layers):
            network.layers[layer].first_tile = first_tiles[layer]

    def _scales(self, files: TensorFiles, weight: Weight) -> Any:
        name, _ = fp8_scales(weight.name, weight.shape)
        return self._kept.pointer("float", self._read(files, name, may_be_zeros=False))

    def _vector(self, files: TensorFiles, config: Config, layer: int, weight: Weight) -> Floats:
        is_norm = weight.field.endswith("norm")
        if is_norm and config.zero_centred_norms and weight.field != "kda.o_norm":
            return self._read(files, weight.name, may_be_zeros=True) + np.float32(1)
        unused = (layer, weight.field) == (0, "attention.res_norm")  # it has nothing to mix
        values = self._read(files, weight.name, may_be_zeros=unused or not is_norm)
        if config.kda and weight.field.endswith("conv1d"):
            return values.reshape(-1, config.kda.dim, config.kda.taps).transpose(0, 2, 1)
        return values

    def _read(self, files: TensorFiles, name: str, may_be_zeros: bool) -> Floats:
        file, offset, size, dtype, _ = files.tensors[name]
        values = widen(files.read(name), dtype)
        if not (may_be_zeros or values.any() or self._zeros.cover(files.paths[file], offset, size)):
            raise only_zeros(files.prefix + name, files.paths[file])
        return values

    def _shape(self, c: Config) -> dict[str, object]:
        """The fields of k3_shape. Those of parts that the model lacks stay zero."""
        fields: dict[str, object] = {
            "layers": c.layers,
            "hidden": c.hidden,
            "vocabulary": c.vocabulary,
            "block_size": c.block_size or 0,
            "eps": c.eps,
            "embedding_scale": c.embedding_scale,
            "residual_scale": c.residual_scale,
            "logit_divisor": c.logit_divisor,
            "activation": lib.K3_CLAMPED_SWIGLU if c.clamped_swiglu else lib.K3_SILU,
        }
        if c.situ:
            beta, linear_beta = c.situ
            fields |= {
                "activation": lib.K3_SITU,
                "situ_beta": beta,
                "situ_linear_beta": linear_beta,
            }
        if c.moe:
            fields |= {
                "chosen": c.moe.chosen,
                "expert_inputs": c.moe.latent or c.hidden,
                "expert_width": c.moe.width,
                "expert_groups": c.moe.groups,
                "kept_groups": c.moe.kept_groups,
                "softmax_router": c.moe.softmax,
                "renormalise": c.moe.renormalise,
                "interleaved": c.moe.interleaved,
                "routed_scale": c.moe.scale,
            }
        if c.indexer:
            i = c.indexer
            fields |= {"index_heads": i.heads, "index_dim": i.dim, "index_picks": i.picks}
        for attention in set(c.attention):
            fields |= self._attention(attention)
        return fields

    def _attention(self, a: Attention) -> dict[str, object]:
        match a:
            case Kda():
                return {
                    "kda_heads": a.heads,
                    "kda_dim": a.dim,
                    "conv_taps": a.taps,
                    "kda_key_heads": a.key_heads if isinstance(a, DeltaNet) else a.heads,
                    "silu_output": isinstance(a, DeltaNet),
                    "bounded_gate": a.gate_lower_bound is not None,
                    "gate_lower_bound": a.gate_lower_bound or 0,
                }
            case Mla():
                return {
                    "mla_heads": a.heads,
                    "nope_dim": a.nope_dim,
                    "rope_dim": a.rope_dim,
                    "value_dim": a.value_dim,
                    "kv_rank": a.kv_rank,
                    **self._rotation(a.rotation),
                }
            case Gqa():
                return {
                    "gqa_heads": a.heads,
                    "kv_heads": a.kv_heads,
                    "gqa_dim": a.dim,
                    "score_scale": a.score_scale or 1 / np.sqrt(np.float32(a.dim)),
                    "gated": a.gated,
                    **self._rotation(a.rotation),
                }

    def _rotation(self, rotation: Rotation | None) -> dict[str, object]:
        if not rotation:
            return {}
        rates = self._kept.pointer("double", np.array(rotation.rates))
        return {
            "rope_rates": rates,
            "rope_pairs": len(rotation.rates),
            "rope_scale": rotation.scale,
        }


def _finish_attention(layer: Any, attention: Attention) -> None:
    """Fills in what a k3_layer's attention has beside its tensors."""
    if isinstance(attention, Gqa):
        layer.gqa.window = attention.window or 0
    elif isinstance(attention, DeltaNet):  # one tensor has the taps of all three convolutions
        taps = attention.key_heads * attention.dim * attention.taps
        layer.kda.k_conv1d = layer.kda.q_conv1d + taps
        layer.kda.v_conv1d = layer.kda.q_conv1d + 2 * taps


def expert_slot_bytes(checkpoint: Checkpoint) -> int:
    return max(int(aligned_sizes(layer).sum(axis=1).max(initial=0)) for layer in checkpoint.experts)


def _table(tensor: Tensor) -> tuple[object, ...]:
    return tensor[:3], c_format(tensor.dtype), *tensor.shape


def c_format(dtype: str) -> int:
    """The k3_format of a dtype's name."""
    return int(lib.K3_FP8 if dtype == FP8 else getattr(lib, f"K3_{dtype}"))
