"""Block FP8 and fused experts, against the same weights stored plainly."""

import json

import numpy as np
import pytest
from helpers import (
    GPT_OSS,
    PROMPT,
    QWEN3_MOE,
    QWEN35_FP8,
    Outcome,
    arrays_of,
    copy_model,
    overwrite,
    rewrite_shards,
)

from k3tui import Budget, Model
from k3tui.catalog.shard_writer import write_shard
from k3tui.checkpoint.shards import INDEX
from k3tui.engine.native import kernel_sets
from k3tui.errors import ModelError, ReadError


def all_arrays(folder):
    shards = folder.glob("*.safetensors")
    return {name: array for shard in shards for name, array in arrays_of(shard).items()}


def bits(folder, **options):
    with Model(folder, **options) as model:
        return Outcome(model, PROMPT, 2).bits


def widened(array):
    return (array.astype(np.uint32) << 16).view(np.float32)


def dequantised(codes, scales):
    exponent, mantissa = codes >> 3 & 15, codes & 7
    sizes = np.where(exponent, (8 + mantissa) * 2.0 ** (exponent - 10), mantissa * 2.0**-9)
    by_weight = scales.repeat(128, 0).repeat(128, 1)[: len(codes), : codes.shape[1]]
    return (np.where(codes < 0, -sizes, sizes) * by_weight).astype(np.float32)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_fp8_is_its_codes_times_its_scales_to_the_bit(dtype, tmp_path):
    coded = copy_model(QWEN35_FP8, tmp_path / "coded")
    rewrite_shards(
        coded, lambda name, a: (widened(a) * 1.01).astype(dtype) if "scale_inv" in name else a
    )
    arrays = all_arrays(coded)

    def plain(name, array):
        if array.dtype == np.int8:
            return dequantised(array, arrays[f"{name}_scale_inv"])
        return None if "scale_inv" in name else array

    rewrite_shards(copy_model(coded, tmp_path / "plain"), plain)
    expected = bits(tmp_path / "plain")
    for kernels in kernel_sets():
        assert bits(coded, kernels=kernels, budget=Budget(trunk=0, cache=0)) == expected


@pytest.mark.parametrize("name", ["in_proj_z.weight", "experts.3.up_proj.weight"])
def test_fp8_without_its_scales_is_refused(name, tmp_path):
    folder = copy_model(QWEN35_FP8, tmp_path / "model")
    rewrite_shards(folder, lambda found, a: None if found.endswith(f"{name}_scale_inv") else a)
    with pytest.raises(ModelError, match=f"{name}_scale_inv"):
        Model(folder)


def test_fp8_whose_blocks_the_config_does_not_give_is_refused(tmp_path):
    config = json.loads((QWEN35_FP8 / "config.json").read_text())
    del config["quantization_config"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ModelError, match="is F8_E4M3, not BF16"):
        Model(QWEN35_FP8, config=tmp_path / "config.json")


@pytest.mark.parametrize(
    ("source", "name", "fill", "message"),
    [
        (QWEN35_FP8, "2.linear_attn.out_proj.weight", b"\x01\xff", "layers.2 .* not finite"),
        (QWEN35_FP8, "out_proj.weight_scale_inv", b"\0", "out_proj.weight_scale_inv .* zeros"),
        (QWEN35_FP8, "up_proj.weight_scale_inv", b"\0", "up_proj.weight_scale_inv .* zeros"),
        (
            GPT_OSS,
            "1.mlp.experts.down_proj_scales",
            b"\xff",
            "1.mlp.experts.down_proj_scales .*NaN",
        ),
        (GPT_OSS, "2.mlp.experts.gate_up_proj_blocks", b"\0", "gate_up_proj_blocks .* zeros"),
    ],
)
def test_damage_is_named(source, name, fill, message, tmp_path):
    folder = copy_model(source, tmp_path / "model")
    overwrite(folder, name, fill)
    with pytest.raises(ReadError, match=message):
        bits(folder)


def test_biases_and_zero_centred_norms_may_be_zeros(tmp_path):
    for source, name in (GPT_OSS, "bias"), (QWEN35_FP8, "layernorm.weight"):
        folder = copy_model(source, tmp_path / source.name)
        overwrite(folder, name, b"\0")
        assert bits(folder) != bits(source)


def test_experts_give_the_same_bits_when_they_are_fused(tmp_path):
    folder = copy_model(QWEN3_MOE, tmp_path / "model")
    arrays = all_arrays(QWEN3_MOE)
    for layer in range(3):
        prefix = f"model.layers.{layer}.mlp.experts."
        gate, up, down = (
            np.stack([arrays.pop(f"{prefix}{n}.{name}_proj.weight") for n in range(16)])
            for name in ("gate", "up", "down")
        )
        arrays |= {f"{prefix}gate_up_proj": np.hstack([gate, up]), f"{prefix}down_proj": down}
    for path in [*folder.glob("*.safetensors"), folder / INDEX]:
        path.unlink()
    write_shard(folder / "model.safetensors", arrays)
    assert bits(folder) == bits(QWEN3_MOE)
