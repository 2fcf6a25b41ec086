"""Random-weight checkpoints of any shape, in the released layout. They compute nonsense."""

import json
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from k3tui.catalog.shapes import KIMI_K3, kimi_layers
from k3tui.catalog.shard_writer import Noise, write_shard
from k3tui.checkpoint import layout
from k3tui.checkpoint.config import Config, read_config
from k3tui.checkpoint.experts import MXFP4, Storage, tensors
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
    report: Report = ignore_progress,
) -> Path:
    """Writes a checkpoint for a config.json: a shard a layer, and one for embedding and head.

    `experts` gives each layer its own number of experts, in place of the config's.
    """
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(description, indent=1))
        config = read_config(folder / "config.json")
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
        for weight in layout.head_weights(config):
            yield weight.name, _values(weight.name, weight.shape, noise)
        return
    for weight in layout.layer_weights(config, layer, experts):
        yield weight.name, _values(weight.name, weight.shape, noise)
    if not config.moe_at(layer):
        return
    for part in tensors(config, Storage(MXFP4 if mxfp4 else "BF16"), layer, experts):
        yield part.name, _values(part.name, part.shape, noise)


def _values(name: str, shape: tuple[int, ...], noise: Noise) -> NDArray[Any]:
    """Values that keep activations near 1 through every layer."""
    if name.endswith("weight_packed"):
        return np.frombuffer(noise.random.bytes(math.prod(shape)), np.uint8).reshape(shape)
    if name.endswith("weight_scale"):
        middle = 124 - round(math.log2(shape[1]) / 2 + 1)
        return noise.random.integers(middle - 1, middle + 2, shape, np.uint8)
    if len(shape) == 2:
        return noise.bf16(shape, shape[1] ** -0.5)
    ranges = {
        "norm.weight": (0.7, 1.3),
        "dt_bias": (-6, 0),
        "A_log": (-1, 1),
        "conv1d.weight": (-1, 1),
    }
    low, high = next((r for end, r in ranges.items() if name.endswith(end)), (-0.03, 0.03))
    return noise.random.uniform(low, high, shape).astype(np.float32)
