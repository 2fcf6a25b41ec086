"""The engine against the oracle, and against a reference for shapes that the oracle lacks."""

import itertools
import random

import numpy as np
import pytest
from helpers import (
    GPT_OSS,
    K3,
    K31,
    LINEAR,
    LING,
    LLAMA,
    PROMPT,
    QWEN3,
    QWEN3_MOE,
    QWEN35,
    QWEN35_FP8,
    QWEN35_MOE,
    Outcome,
    cases,
    edit_config,
    rewrite_shards,
)
from reference import Reference, reference_for

from k3tui import Model
from k3tui.catalog.shapes import LING_TINY
from k3tui.catalog.synthetic import synthesise
from k3tui.engine.native import kernel_sets
from k3tui.storage.pack import pack

TOLERANCE = 2e-4
WITH_REFERENCE = (K3, K31, LINEAR, LING, LLAMA, QWEN3)
FOLDERS = (*WITH_REFERENCE, GPT_OSS, QWEN3_MOE, QWEN35, QWEN35_MOE, QWEN35_FP8)
ORACLE = [pytest.param(f, *c, id=f"{f.name}-{len(c[0])}") for f in FOLDERS for c in cases(f)]


def error(found, expected):
    assert found.shape == expected.shape
    return np.abs(found - expected).max()


@pytest.mark.parametrize("chunk", [None, 1], ids=["whole", "token-by-token"])
@pytest.mark.parametrize(("folder", "prompt", "greedy", "logits"), ORACLE)
def test_oracle(folder, prompt, greedy, logits, chunk):
    with Model(folder) as model:
        run = Outcome(model, prompt, 16, chunk=chunk)
    assert run.ids == greedy
    assert error(run.logits, logits) < TOLERANCE


@pytest.mark.parametrize(("folder", "prompt", "greedy", "logits"), ORACLE)
def test_oracle_split_over_turns(folder, prompt, greedy, logits):
    cut = len(prompt) // 2 + 1
    with Model(folder) as model:
        state = model.new_state()
        turns = [(prompt[:cut], 0), (prompt[cut:], 5), (greedy[5:8], 8)]
        runs = [Outcome(model, ids, count, state=state) for ids, count in turns]
    assert state.ids == prompt + greedy
    assert sum(run.positions for run in runs) == len(logits)
    assert error(np.vstack([run.logits for run in runs]), logits) < TOLERANCE


@pytest.mark.parametrize("folder", WITH_REFERENCE)
def test_the_reference_agrees_with_the_oracle(folder):
    prompt, greedy, logits = cases(folder)[1]
    assert error(reference_for(folder).logits(prompt + greedy[:-1]), logits) < TOLERANCE


def random_shape(seed):
    pick = random.Random(seed).choice
    unit = 16 if seed % 4 else 3  # every fourth has sizes that no vector fits
    mxfp4, latent = seed % 4 and pick([True, False]), pick([True, False])

    def size(unit=unit):
        return unit * pick([1, 2, 3, 5, 7])

    kinds = pick([[1, 2], [2], [1, 3]])
    description = {
        "num_hidden_layers": 3,
        "hidden_size": size(32 if mxfp4 and not latent else unit),
        "vocab_size": pick([241, 250, 1027]),
        "rms_norm_eps": pick([1e-5, 1e-3]),
        "attn_res_block_size": pick([None, 1, 2, 5]),
        "hidden_act": pick(["situ", "silu"]),
        "activation_situ_beta": 2.0,
        "activation_situ_linear_beta": 3.0,
        "linear_attn_config": {
            "kda_layers": kinds,
            "full_attn_layers": [n for n in (1, 2, 3) if n not in kinds],
            "num_heads": pick([1, 3, 5]),
            "head_dim": size(),
            "short_conv_kernel_size": pick([1, 2, 4]),
            "gate_lower_bound": pick([None, -5.0]),
            "use_full_rank_gate": pick([True, False]),
        },
        "num_attention_heads": pick([1, 7, 26]),
        "q_lora_rank": pick([None, size()]),
        "kv_lora_rank": size(),
        "qk_nope_head_dim": size(),
        "qk_rope_head_dim": pick([0, size()]),
        "v_head_dim": size(),
        "mla_use_output_gate": pick([True, False]),
        "first_k_dense_replace": pick([0, 1]),
        "intermediate_size": pick([size(), 2160]),
        "num_experts": pick([3, 7, 41]),
        "num_experts_per_token": pick([1, 3]),
        "num_shared_experts": pick([0, 1, 3]),
        "moe_intermediate_size": size(32 if mxfp4 else unit),
        "routed_expert_hidden_size": size(32 if mxfp4 else unit) if latent else None,
        "latent_moe_use_norm": pick([True, False]),
        "moe_renormalize": pick([True, False]),
        "routed_scaling_factor": pick([1.0, 2.446]),
    }
    return description, bool(mxfp4)


def random_dense_shape(seed):
    pick = random.Random(seed).choice
    unit, kv_heads = 16 if seed % 4 else 6, pick([1, 2, 5])
    ropes = [
        {"rope_type": "default"},
        {"rope_type": "yarn", "beta_fast": 4, "beta_slow": 0.5, "attention_factor": 0.8},
        {"rope_type": "llama3", "low_freq_factor": 0.5, "high_freq_factor": 3},
    ]
    stretch = {"rope_theta": pick([50, 1e6]), "factor": 3, "original_max_position_embeddings": 40}
    description = {
        "model_type": pick(["llama", "qwen3"]),
        "num_hidden_layers": 2,
        "hidden_size": unit * pick([2, 3, 6]),
        "intermediate_size": unit * pick([3, 40]),
        "vocab_size": pick([241, 1027]),
        "rms_norm_eps": pick([1e-6, 1e-3]),
        "hidden_act": "silu",
        "num_attention_heads": kv_heads * [3, 8, 1, 7, 4, 13][seed],
        "num_key_value_heads": kv_heads,
        "head_dim": unit * [1, 4, 8, 3, 4, 5][seed],
        "tie_word_embeddings": seed % 2 == 1,
        "rope_parameters": ropes[seed % 3] | stretch,
    }
    return description, False


def random_ling_shape(seed):
    """Unlike the oracle: layers after the last whole group, a wider shared expert, one choice."""
    pick = random.Random(seed).choice
    unit = 16 if seed % 4 else 6
    sizes = ("hidden_size", "head_dim", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim")
    description = LING_TINY | {key: unit * pick([1, 2, 3]) for key in (*sizes, "v_head_dim")}
    return description | {
        "num_hidden_layers": 5,
        "layer_group_size": [3, 2, 3, 6][seed],
        "vocab_size": 250,
        "num_attention_heads": pick([1, 3]),
        "q_lora_rank": [None, unit][seed % 2],
        "intermediate_size": 3 * unit,
        "num_experts": 12,
        "num_experts_per_tok": [4, 1, 3, 2][seed],
        "n_group": [6, 2, 3, 1][seed],
        "topk_group": [2, 1, 2, 1][seed],
        "moe_intermediate_size": [unit, 300][seed % 2],
        "num_shared_experts": [2, 1, None, 1][seed],
        "moe_shared_expert_intermediate_size": 5 * unit,
        "expert_swiglu_limit_list": [0.5, 0, 0.3],
        "share_expert_swiglu_limit_list": [None, [0, 0.4, 0, 1, 0.2, 9]][seed % 2],
    }, False


SHAPES = {random_shape: 12, random_dense_shape: 6, random_ling_shape: 4}


@pytest.mark.parametrize(("shape", "seed"), [(s, n) for s in SHAPES for n in range(SHAPES[s])])
@pytest.mark.slow
def test_other_shapes(shape, seed, tmp_path):
    description, mxfp4 = shape(seed)
    folder = synthesise(tmp_path / "model", description, seed=seed, mxfp4=mxfp4)
    prompt = PROMPT * 9 if seed < 3 else PROMPT  # longer than one block of positions
    with Model(folder, budget="ultra", threads=3) as model:
        run = Outcome(model, prompt, 3)
        pack(model.checkpoint, tmp_path / "pack", lambda *_: None)
    assert error(run.logits, reference_for(folder).logits(prompt + run.ids[:-1])) < TOLERANCE
    fast = itertools.product(kernel_sets()[:-1], (2, 5, 7, 11, None))
    for kernels, chunk in (("scalar", 5), *fast):
        with Model(folder, kernels=kernels, pack=tmp_path / "pack") as model:
            assert Outcome(model, prompt, 3, chunk=chunk).bits == run.bits


def test_each_layer_may_have_its_own_count_of_experts(tmp_path):
    description, mxfp4 = random_shape(1)
    folder = synthesise(tmp_path / "model", description, mxfp4=mxfp4, experts=[9, 4, 13])
    with Model(folder) as model:
        assert error(Outcome(model, tokens=0).logits, Reference(folder).logits(PROMPT)) < TOLERANCE


def widened(array):
    return (array.astype(np.uint32) << 16).view(np.float32)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_f16_and_f32_tensors(dtype, tmp_path):
    folder = synthesise(tmp_path / "model", random_shape(1)[0], mxfp4=False)
    rewrite_shards(folder, lambda _, a: (widened(a) if a.dtype == np.uint16 else a).astype(dtype))
    with Model(folder, kernels="scalar") as model:
        run = Outcome(model, tokens=2)
    for kernels in kernel_sets()[:-1]:
        with Model(folder, kernels=kernels) as model:
            assert Outcome(model, tokens=2).bits == run.bits
    assert error(run.logits, Reference(folder).logits(PROMPT + run.ids[:1])) < TOLERANCE


def test_the_epsilon_under_kda_queries_and_keys(folder):
    """The oracle's queries and keys are too long for the epsilon to matter, so these shrink."""
    small = ("q_conv1d.weight", "k_conv1d.weight")
    rewrite_shards(folder, lambda name, a: a * np.float32(1e-3) if name.endswith(small) else a)
    with Model(folder) as model:
        logits = Outcome(model, tokens=0).logits
    assert error(logits, Reference(folder).logits(PROMPT)) < TOLERANCE
    assert error(logits, Reference(folder, unit_eps=1e-5).logits(PROMPT)) > 100 * TOLERANCE


def test_the_routed_scaling_factor_under_a_latent_norm(folder, baseline):
    """The norm hides the factor, unless the sum is scaled down to the size of its epsilon."""
    edit_config(folder, routed_scaling_factor=0.002)
    with Model(folder) as model:
        logits = Outcome(model, tokens=0).logits
    assert error(logits, Reference(folder).logits(PROMPT)) < TOLERANCE
    assert error(logits, baseline.logits[: len(PROMPT)]) > 100 * TOLERANCE
