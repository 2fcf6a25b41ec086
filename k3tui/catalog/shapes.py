"""The fields of each release's `config.json` that decide its sizes, for before it is downloaded."""

from k3tui.checkpoint.families.fields import Fields

SMOLLM2: Fields = {
    "model_type": "llama",
    "num_hidden_layers": 30,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49152,
    "tie_word_embeddings": True,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "hidden_act": "silu",
}

SMOLLM2_LARGE = SMOLLM2 | {
    "num_hidden_layers": 24,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
}


def qwen3(layers: int, hidden: int, width: int, heads: int) -> Fields:
    return SMOLLM2 | {
        "model_type": "qwen3",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "vocab_size": 151936,
        "tie_word_embeddings": hidden < 4096,
        "max_position_embeddings": 40960,
    }


def qwen3_moe(layers: int, hidden: int, width: int, heads: int) -> Fields:
    return qwen3(layers, hidden, width, heads) | {
        "model_type": "qwen3_moe",
        "num_key_value_heads": 4,
        "tie_word_embeddings": False,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": width,
        "norm_topk_prob": True,
    }


QWEN3_30B = qwen3_moe(48, 2048, 768, 32)
QWEN3_30B_LONG = QWEN3_30B | {"max_position_embeddings": 262144}  # the 2507 and Coder releases
QWEN3_235B = qwen3_moe(94, 4096, 1536, 64)


def _qwen35(layers: int, hidden: int, heads: int, value_heads: int, rest: Fields) -> Fields:
    text = {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "vocab_size": 248320,
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-6,
        "hidden_act": "silu",
        "full_attention_interval": 4,
        "num_attention_heads": heads,
        "head_dim": 256,
        "rope_parameters": {"rope_theta": 10_000_000, "partial_rotary_factor": 0.25},
        "linear_num_key_heads": 16,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
    }
    model_type = "qwen3_5_moe" if "num_experts" in rest else "qwen3_5"
    return {"model_type": model_type, "tie_word_embeddings": False, "text_config": text | rest}


def _qwen35_experts(count: int, chosen: int, width: int) -> Fields:
    return {
        "num_key_value_heads": 2,
        "num_experts": count,
        "num_experts_per_tok": chosen,
        "moe_intermediate_size": width,
        "shared_expert_intermediate_size": width,
    }


# Qwen3.6 has the shapes of 3.5.
QWEN35_27B = _qwen35(64, 5120, 24, 48, {"num_key_value_heads": 4, "intermediate_size": 17408})
QWEN35_35B = _qwen35(40, 2048, 16, 32, _qwen35_experts(256, 8, 512))
QWEN35_122B = _qwen35(48, 3072, 32, 64, _qwen35_experts(256, 8, 1024))
QWEN35_397B = _qwen35(60, 4096, 32, 64, _qwen35_experts(512, 10, 1024))

BLOCK_FP8: Fields = {
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}
}

GRANITE = SMOLLM2 | {
    "model_type": "granitemoe",
    "num_hidden_layers": 24,
    "hidden_size": 1024,
    "intermediate_size": 512,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "vocab_size": 49155,
    "max_position_embeddings": 131072,
    "num_local_experts": 32,
    "num_experts_per_tok": 8,
    "embedding_multiplier": 12.0,
    "attention_multiplier": 0.015625,
    "residual_multiplier": 0.22,
    "logits_scaling": 6.0,
}


def gpt_oss(layers: int, experts: int) -> Fields:
    return {
        "model_type": "gpt_oss",
        "num_hidden_layers": layers,
        "layer_types": ["sliding_attention", "full_attention"] * (layers // 2),
        "sliding_window": 128,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "vocab_size": 201088,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "rope_theta": 150_000,
        "rope_scaling": {
            "rope_type": "yarn",
            "factor": 32.0,
            "original_max_position_embeddings": 4096,
            "truncate": False,
        },
        "num_local_experts": experts,
        "num_experts_per_tok": 4,
        "quantization_config": {"quant_method": "mxfp4"},
    }


def kimi_layers(count: int) -> Fields:
    """The config's lists of KDA and MLA layers, from 1. Every fourth and the last have MLA."""
    full = sorted({*range(4, count, 4), count})
    return {"kda_layers": [n for n in range(1, count) if n not in full], "full_attn_layers": full}


KIMI_K3: Fields = {
    "num_hidden_layers": 93,
    "hidden_size": 7168,
    "vocab_size": 163840,
    "rms_norm_eps": 1e-5,
    "attn_res_block_size": 12,
    "hidden_act": "situ",
    "activation_situ_beta": 4.0,
    "activation_situ_linear_beta": 25.0,
    "linear_attn_config": {
        **kimi_layers(93),
        "num_heads": 96,
        "head_dim": 128,
        "short_conv_kernel_size": 4,
        "gate_lower_bound": -5.0,
        "use_full_rank_gate": True,
    },
    "num_attention_heads": 96,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "mla_use_output_gate": True,
    "first_k_dense_replace": 1,
    "intermediate_size": 33792,
    "num_experts": 896,
    "num_experts_per_token": 16,
    "num_shared_experts": 2,
    "moe_intermediate_size": 3072,
    "routed_expert_hidden_size": 3584,
    "latent_moe_use_norm": True,
    "moe_renormalize": True,
    "routed_scaling_factor": 1.0,
}

KIMI_K31 = KIMI_K3 | {
    "dsa_config": {
        "dsa_layers": KIMI_K3["linear_attn_config"]["full_attn_layers"],
        "index_topk": 2048,
        "index_num_heads": 32,
        "index_head_dim": 128,
        "index_k_norm_type": "layernorm",
    }
}

KIMI_LINEAR = KIMI_K3 | {
    "num_hidden_layers": 27,
    "hidden_size": 2304,
    "attn_res_block_size": None,
    "hidden_act": "silu",
    "linear_attn_config": {
        **kimi_layers(27),
        "num_heads": 32,
        "head_dim": 128,
        "short_conv_kernel_size": 4,
    },
    "num_attention_heads": 32,
    "q_lora_rank": None,
    "mla_use_output_gate": False,
    "intermediate_size": 9216,
    "num_experts": 256,
    "num_experts_per_token": 8,
    "num_shared_experts": 1,
    "moe_intermediate_size": 1024,
    "routed_expert_hidden_size": None,
}

LING_TINY: Fields = {
    "model_type": "bailing_hybrid",
    "architectures": ["BailingMoeV3ForCausalLM"],
    "num_hidden_layers": 24,
    "layer_group_size": 4,
    "hidden_size": 1536,
    "vocab_size": 157184,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-6,
    "num_attention_heads": 16,
    "head_dim": 128,
    "short_conv_kernel_size": 4,
    "kda_lower_bound": -5,
    "q_lora_rank": 256,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "rope_theta": 6_000_000,
    "first_k_dense_replace": 1,
    "intermediate_size": 4608,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "moe_intermediate_size": 512,
    "moe_shared_expert_intermediate_size": 512,
    "routed_scaling_factor": 2.5,
}

LING_FLASH = LING_TINY | {
    "num_hidden_layers": 42,
    "num_nextn_predict_layers": 1,
    "layer_group_size": 6,
    "hidden_size": 2560,
    "max_position_embeddings": 262144,
    "num_attention_heads": 32,
    "q_lora_rank": None,
    "first_k_dense_replace": 2,
    "intermediate_size": 6144,
    "num_experts": 512,
    "moe_intermediate_size": 768,
    "moe_shared_expert_intermediate_size": 768,
}
