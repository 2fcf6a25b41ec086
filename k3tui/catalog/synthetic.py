"""Random-weight checkpoints of any shape, in the released layout. They compute nonsense."""

import json
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from k3tui.catalog.dtypes import StoredTensor, expert_storage, trunk_tensors
from k3tui.catalog.shapes import KIMI_K3, kimi_layers
from k3tui.catalog.shard_writer import FP8_SPREAD, Noise, to_bf16, write_shard
from k3tui.checkpoint import layout
from k3tui.checkpoint.config import Config, read_config
from k3tui.checkpoint.experts import tensors
from k3tui.checkpoint.shards import INDEX
from k3tui.files import writing
from k3tui.reporter import Report, ignore_progress

# K3's first four layers at their real widths, with fewer experts and a shorter vocabulary.
REAL_WIDTH_BYTES = 9_400_000_000
REAL_WIDTH = KIMI_K3 | {
    "num_hidden_layers": 4,
    "vocab_size": 8192,
    "linear_attn_config": KIMI_K3["linear_attn_config"] | kimi_layers(4),
    "num_experts": 64,
}


def synthesise(
    folder: Path,
    description: dict[str, Any],
    *,
    seed: int = 0,
    mxfp4: bool = True,
    experts: Sequence[int] | None = None,
    layers: int | None = None,
    report: Report = ignore_progress,
) -> Path:
    """Writes a checkpoint for a config.json: a shard a layer, and one for embedding and head.

    `experts` gives each layer its own number of experts, in place of the config's. With `layers`,
    it writes only enough to run with --layers.
    """
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(description, indent=1))
        config = read_config(folder / "config.json").first_layers(layers)
        weight_map: dict[str, str] = {}
        noise = Noise(seed, min(1 << 22, 256 * config.hidden**2 // 16))
        for layer in range(config.layers + 1):
            report("Writing a test model", layer / (config.layers + 1))
            moe = config.moe_at(layer)
            count = moe.experts if moe else 0
            if experts:
                count = experts[layer % config.layers]
            arrays = {
                config.prefix + name: a for name, a in _shard(config, layer, count, mxfp4, noise)
            }
            name = f"model-{layer + 1:05}-of-{config.layers + 1:06}.safetensors"
            write_shard(folder / name, arrays)
            weight_map |= dict.fromkeys(arrays, name)
            del arrays
        (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    return folder


def _shard(
    config: Config, layer: int, experts: int, mxfp4: bool, noise: Noise
) -> Iterable[tuple[str, NDArray[Any]]]:
    if layer == config.layers:
        if not config.tied:
            yield config.names.embedding, noise.bf16((config.vocabulary, config.hidden), 1)
        stored = list(trunk_tensors(config, layout.head_weights(config)))
    else:
        stored = list(trunk_tensors(config, layout.layer_weights(config, layer, experts)))
        if config.moe_at(layer):
            parts = tensors(config, expert_storage(config, mxfp4), layer, experts)
            stored += [StoredTensor(part.name, part.dtype, part.shape) for part in parts]
    for tensor in stored:
        yield tensor.name, _values(config, tensor, noise)


def _values(config: Config, tensor: StoredTensor, noise: Noise) -> NDArray[Any]:
    """Values that keep activations near 1 through every layer. Vectors are F32."""
    name, dtype, shape = tensor
    if name.endswith(("weight_packed", "_blocks")):
        return np.frombuffer(noise.random.bytes(math.prod(shape)), np.uint8).reshape(shape)
    if dtype == "U8":  # MXFP4's scales
        middle = 124 - round(math.log2(shape[-1]) / 2 + 1)
        return noise.random.integers(middle - 1, middle + 2, shape, np.uint8)
    if dtype == layout.FP8:
        return noise.fp8(shape)
    if name.endswith("_scale_inv"):
        scale = (shape[-1] * layout.FP8_BLOCK) ** -0.5 / FP8_SPREAD
        scales = noise.random.uniform(0.8 * scale, 1.2 * scale, shape)
        return to_bf16(scales) if dtype == "BF16" else scales.astype(np.float32)
    if len(shape) > 1:
        return noise.bf16(shape, shape[-1] ** -0.5)
    ranges = {
        "linear_attn.norm.weight": (0.7, 1.3),
        "norm.weight": (-0.3, 0.3) if config.zero_centred_norms else (0.7, 1.3),
        "dt_bias": (-6, 0),
        "A_log": (-1, 1),
        "conv1d.weight": (-1, 1),
    }
    low, high = next((r for end, r in ranges.items() if name.endswith(end)), (-0.03, 0.03))
    return noise.random.uniform(low, high, shape).astype(np.float32)
