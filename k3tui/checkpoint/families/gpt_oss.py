"""OpenAI's gpt-oss: Llama with biases, attention sinks, sliding windows and MXFP4 experts."""

from dataclasses import replace
from typing import Literal

from msgspec import ValidationError

from k3tui.checkpoint.families import llama
from k3tui.checkpoint.families.fields import (
    Fields,
    Positive,
    Routed,
    Size,
    read,
    refuse_unsupported,
)
from k3tui.checkpoint.network import Config, Moe, Names

_NAMES = Names(
    moe="mlp",
    router="router",
    expert_matrices=None,
    fused_experts=("experts.gate_up_proj", "experts.down_proj"),
)
# What llama.describe would refuse, and this module sees to. `hidden_act` is not what runs.
_AS_LLAMA = {
    "attention_bias": False,
    "sliding_window": None,
    "quantization_config": None,
    "hidden_act": "silu",
}


class _GptOss(Routed, kw_only=True):
    layer_types: list[Literal["sliding_attention", "full_attention"]]
    sliding_window: Size
    swiglu_limit: Positive = 7.0
    quantization_config: Fields | None = None
    rope_scaling: Fields | None = None  # before transformers 5
    rope_parameters: Fields | None = None


def describe(fields: Fields) -> Config:
    c = read(fields, _GptOss)
    _refuse_unsupported(fields, c)
    dense = llama.describe(fields | _AS_LLAMA, "gpt-oss")
    if len(c.layer_types) < dense.layers:
        raise ValidationError("`layer_types` should have an item for each of `num_hidden_layers`")
    full = replace(dense.gqa, sinks=True, biases=True)
    kinds = {"full_attention": full, "sliding_attention": replace(full, window=c.sliding_window)}
    attention = tuple(kinds[kind] for kind in c.layer_types[: dense.layers])
    moe = Moe(
        first_layer=0,
        experts=c.num_local_experts,
        chosen=c.num_experts_per_tok,
        width=dense.dense_width,
        softmax=True,
        biases=True,
        interleaved=True,
        limits=(c.swiglu_limit,) * dense.layers,
    )
    windows = [layer.window for layer in attention]
    return replace(
        dense,
        attention=attention,
        fingerprinted=("gpt_oss", *dense.fingerprinted, moe.chosen, c.swiglu_limit, windows),
        moe=moe,
        clamped_swiglu=True,
        names=_NAMES,
    )


def _refuse_unsupported(fields: Fields, c: _GptOss) -> None:
    refuse_unsupported(
        {
            "quant_method": (c.quantization_config or {}).get("quant_method"),
            "rope_type": (c.rope_scaling or c.rope_parameters or {}).get("rope_type"),
        }
        | fields,
        quant_method=(("mxfp4",), "experts that are not the released MXFP4"),
        rope_type=(("yarn",), "a gpt-oss with other rotary positions than YaRN"),
        attention_bias=((True,), "a gpt-oss without biases in attention"),
        tie_word_embeddings=((False, None), "a gpt-oss with tied embeddings"),
        swiglu_alpha=((1.702,), "another slope in the experts' activation"),
    )
