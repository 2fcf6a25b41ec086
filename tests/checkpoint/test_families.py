"""Configs as people have them, and those that ask for what is not supported."""

import json
import shutil

import pytest
from helpers import (
    DATA,
    GPT_OSS,
    K3,
    K31,
    LINEAR,
    LING,
    LLAMA,
    QWEN3,
    QWEN3_MOE,
    QWEN35,
    QWEN35_FP8,
    QWEN35_MOE,
    Outcome,
    copy_model,
    edit_config,
)

from k3tui import Model
from k3tui.checkpoint.checkpoint import Checkpoint
from k3tui.checkpoint.config import read_config
from k3tui.errors import ModelError

DSA = json.loads((K31 / "config.json").read_text())["text_config"]["dsa_config"]
LLAMA3 = json.loads((LLAMA / "config.json").read_text())["rope_scaling"]
YARN = {"factor": 4.0, "original_max_position_embeddings": 64}


def edited(source, folder, **changes):
    shutil.copyfile(source / "config.json", folder / "config.json")
    edit_config(folder, **changes)
    return folder / "config.json"


@pytest.mark.parametrize(
    ("source", "changes"),
    [
        (K3, {"hidden_size": 96.0, "num_experts": 12.0, "routed_scaling_factor": 1}),
        (LLAMA, {"head_dim": ..., "num_hidden_layers": 3.0, "partial_rotary_factor": 1.0}),
        (
            LLAMA,
            {
                "rope_scaling": ...,
                "rope_theta": ...,
                "rope_parameters": LLAMA3 | {"rope_theta": 500},
            },
        ),
        (
            QWEN3,
            {"rope_parameters": ..., "rope_theta": 1000, "rope_scaling": YARN | {"type": "yarn"}},
        ),
        (LING, {"rope_theta": ..., "rope_parameters": {"rope_type": "default", "rope_theta": 6e6}}),
        (LING, {"hidden_act": ..., "num_shared_experts": ..., "kda_lower_bound": -5.0}),
        (QWEN3, {"sliding_window": 4096, "layer_types": ...}),
        (QWEN3_MOE, {"num_experts": ..., "num_local_experts": 16, "intermediate_size": ...}),
        (QWEN35, {"layer_types": ..., "output_gate_type": "swish"}),
        (GPT_OSS, {"hidden_act": ..., "swiglu_alpha": 1.702}),
    ],
)
def test_another_spelling_is_the_same_model(source, changes, tmp_path):
    config = edited(source, tmp_path, **changes)
    assert read_config(config) == read_config(source / "config.json")
    assert Checkpoint(source, config).fingerprint == Checkpoint(source).fingerprint


def test_kimi_linear_as_the_class_in_transformers_saves_it():
    with Model(LINEAR, config=DATA / "oracle/kimi-linear-native.json") as model:
        assert Outcome(model, [211], 8).ids == [228, 148, 191, 174, 2, 37, 249, 88]
        assert model.fingerprint == Checkpoint(LINEAR).fingerprint


@pytest.mark.parametrize(
    ("source", "fingerprint"),
    [
        (LING, "91546531c9d66e3562dc72cd65fb0910"),
        (LLAMA, "d72d0b1ed3d191778272382605c72e9e"),
        (QWEN3, "59f0c398ee878321f8c90f4936452055"),
        (GPT_OSS, "9335968c4f2f27dfa138e7fee53f78ce"),
        (QWEN3_MOE, "d55d168fb86d432b981a982f1453bd82"),
        (QWEN35_MOE, "b6feb695afd576a79b4f721b39238da0"),
        (QWEN35_FP8, "ef2ee4aab42a4976779a46d3f32eaf4f"),
    ],
)
def test_fingerprints_never_change(source, fingerprint):
    assert Checkpoint(source).fingerprint == fingerprint


@pytest.mark.parametrize(
    ("source", "field", "value"),
    [
        (LLAMA, "rope_theta", 501),
        (LING, "rope_theta", 501),
        (LING, "topk_group", 3),
        (LING, "expert_swiglu_limit_list", None),
        (GPT_OSS, "sliding_window", 9),
        (GPT_OSS, "layer_types", ["full_attention", "sliding_attention"] * 2),
        (GPT_OSS, "swiglu_limit", 7),
        (QWEN3_MOE, "num_experts_per_tok", 3),
        (QWEN35, "rope_parameters", {"partial_rotary_factor": 0.5, "rope_theta": 1e7}),
    ],
)
def test_the_fingerprint_covers_arithmetic_that_no_shape_shows(source, field, value, tmp_path):
    config = edited(source, tmp_path, **{field: value})
    assert Checkpoint(source, config).fingerprint != Checkpoint(source).fingerprint


def test_ling_also_stops_at_the_end_of_a_text(tmp_path):
    assert read_config(edited(LING, tmp_path, eos_token_id=156895)).stop_ids == {156892, 156895}


def test_qwen35_also_stops_at_the_end_of_a_turn(tmp_path):
    assert read_config(edited(QWEN35, tmp_path, eos_token_id=248044)).stop_ids == {248044, 248046}


@pytest.mark.parametrize(("given", "ids"), [([254, 174], {254, 174}), (7, {254, 7}), (None, {254})])
def test_the_generation_config_adds_stop_ids(given, ids, tmp_path):
    folder = copy_model(LINEAR, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": given}))
    with Model(folder) as model:
        assert model.stop_ids == ids
    (folder / "generation_config.json").write_text('{"eos_token_id": "end"}')
    with pytest.raises(ModelError, match=r"generation_config\.json .*eos_token_id"):
        Model(folder)


BAD = {
    K3: [
        *((field, ...) for field in ("hidden_size", "kv_lora_rank", "q_lora_rank", "num_experts")),
        *((field, ...) for field in ("rms_norm_eps", "hidden_act", "activation_situ_beta")),
        ("hidden_size", 96.5),
        ("vocab_size", 1 << 40),
        ("num_hidden_layers", 0),
        ("hidden_act", "gelu"),
        ("num_expert_group", 8),
        ("moe_router_activation_func", "softmax"),
        ("mla_use_nope", False),
        ("moe_layer_freq", 2),
        ("tie_word_embeddings", True),
        ("model_type", "llama"),
        ("quantization", {"bits": 4}),
        ("quantization_config", {"format": "nvfp4-pack-quantized"}),
    ],
    K31: [("dsa_config", ...), ("q_lora_rank", None), ("indexer_use_fp8", True)],
    LLAMA: [
        ("model_type", "mistral"),
        ("model_type", ["llama"]),
        ("hidden_act", "gelu"),
        ("attention_bias", True),
        ("mlp_bias", True),
        ("sliding_window", 128),
        ("rope_interleaved", True),
        ("partial_rotary_factor", 0.5),
        ("quantization_config", {"quant_method": "awq"}),
        ("num_key_value_heads", 4),
        ("head_dim", 15),
        ("rope_theta", 0),
    ],
    LING: [
        *((field, False) for field in ("rope_interleave", "no_kda_lora", "kda_safe_gate")),
        *((field, True) for field in ("use_mla_nope", "use_bias", "use_qkv_bias", "use_nGPT")),
        *((field, True) for field in ("value_norm", "up_proj_norm", "scale_router_input")),
        *(("n_group", count) for count in (3, 16)),
        *(("topk_group", count) for count in (0, 5)),
        ("architectures", ["BailingMoeV2_5ForCausalLM"]),
        ("model_type", "bailing_moe_v3_vl"),
        ("rope_scaling", YARN),
        ("rope_parameters", 5),
        ("norm_topk_prob", False),
        ("gated_attention_proj_granularity_type", "element_wise"),
        ("score_function", "softmax"),
        ("quantization_config", {"quant_method": "fp8"}),
        ("num_experts_per_tok", 9),
        ("qk_rope_head_dim", 15),
        ("expert_swiglu_limit_list", [-1]),
    ],
    QWEN3: [("use_sliding_window", True), ("layer_types", ["sliding_attention"] * 3)],
    QWEN3_MOE: [
        ("mlp_only_layers", [0]),
        ("decoder_sparse_step", 2),
        ("norm_topk_prob", False),
        ("norm_topk_prob", ...),
        ("attention_bias", True),
        ("num_experts_per_tok", 17),
        ("quantization_config", {"quant_method": "fp8"}),
        ("quantization_config", {"quant_method": "fp8", "weight_block_size": [64, 64]}),
    ],
    QWEN35_MOE: [
        ("attn_output_gate", False),
        ("output_gate_type", "sigmoid"),
        ("linear_value_head_dim", 16),
        ("linear_num_key_heads", 3),
        ("layer_types", ["sliding_attention"] * 4),
        ("layer_types", ["full_attention"]),
        ("mlp_only_layers", [1]),
        ("shared_expert_intermediate_size", ...),
    ],
    GPT_OSS: [
        ("attention_bias", False),
        ("tie_word_embeddings", True),
        ("swiglu_alpha", 1.0),
        ("layer_types", ["chunked_attention"] * 4),
        ("layer_types", ["full_attention"]),
        ("sliding_window", ...),
    ],
}


@pytest.mark.parametrize(("source", "field", "value"), [(s, *c) for s in BAD for c in BAD[s]])
def test_a_bad_or_unsupported_field_is_named(source, field, value, tmp_path):
    with pytest.raises(ModelError, match=field) as caught:
        Model(source, config=edited(source, tmp_path, **{field: value}))
    assert str(tmp_path / "config.json") in str(caught.value)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *((field, ...) for field in ("dsa_layers", "index_topk", "index_k_norm_type")),
        *((field, 0) for field in ("index_topk", "index_num_heads", "index_head_dim")),
        ("dsa_layers", [3, 7, 8]),
        ("index_k_norm_type", "rmsnorm"),
        ("index_rope_dim", 16),
        ("index_topk_freq", 4),
        ("index_topk_pattern", "FSS"),
        ("indexer_use_fp8", True),
    ],
)
def test_an_indexer_that_is_not_supported_is_named(field, value, tmp_path):
    dsa = {key: given for key, given in (DSA | {field: value}).items() if given is not ...}
    with pytest.raises(ModelError, match=field):
        read_config(edited(K31, tmp_path, dsa_config=dsa))


@pytest.mark.parametrize(
    ("changes", "field"),
    [({"quantization_config": ...}, "quant_method"), ({"rope_scaling": None}, "rope_type")],
)
def test_a_gpt_oss_that_was_converted_is_refused(changes, field, tmp_path):
    with pytest.raises(ModelError, match=field):
        read_config(edited(GPT_OSS, tmp_path, **changes))


def test_the_count_of_picks_is_in_the_fingerprint(tmp_path):
    config = edited(K31, tmp_path, dsa_config=DSA | {"index_topk": 9})
    with Model(K31, config=config) as model:
        assert model.fingerprint != Checkpoint(K31).fingerprint


@pytest.mark.parametrize(
    ("rope", "field"),
    [
        ({"type": "dynamic", "factor": 2}, "rope_type"),
        ({"rope_type": "yarn"}, "factor"),
        ({"rope_type": "yarn", **YARN, "mscale": 1, "mscale_all_dim": 1}, "mscale_all_dim"),
        ({"rope_type": "default", "partial_rotary_factor": 0.25}, "partial_rotary_factor"),
        (LLAMA3 | {"high_freq_factor": 1}, "high_freq_factor"),
    ],
)
def test_a_rotation_that_is_not_supported_is_named(rope, field, tmp_path):
    with pytest.raises(ModelError, match=field):
        read_config(edited(LLAMA, tmp_path, rope_scaling=rope))
