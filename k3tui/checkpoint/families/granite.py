"""Granite 3.1's mixtures: Llama with four constants, and routed experts in place of its MLP."""

from dataclasses import replace

from msgspec.structs import astuple

from k3tui.checkpoint.families import llama
from k3tui.checkpoint.families.fields import Fields, Positive, Routed, read
from k3tui.checkpoint.network import Config, Moe, Names

_NAMES = Names(
    router="router.layer",
    expert_matrices=None,
    fused_experts=("input_linear.weight", "output_linear.weight"),
)


class _Granite(Routed, kw_only=True):
    embedding_multiplier: Positive
    attention_multiplier: Positive
    residual_multiplier: Positive
    logits_scaling: Positive


def describe(fields: Fields) -> Config:
    c = read(fields, _Granite)
    dense = llama.describe(fields, "Granite MoE")
    attention = replace(dense.gqa, score_scale=c.attention_multiplier)
    return replace(
        dense,
        attention=(attention,) * dense.layers,
        fingerprinted=("granitemoe", *dense.fingerprinted, astuple(c)),
        moe=Moe(0, c.num_local_experts, c.num_experts_per_tok, dense.dense_width, softmax=True),
        embedding_scale=c.embedding_multiplier,
        residual_scale=c.residual_multiplier,
        logit_divisor=c.logits_scaling,
        names=_NAMES,
    )
