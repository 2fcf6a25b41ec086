"""Qwen3's mixtures: dense Qwen3, with routed experts in place of its MLP."""

from dataclasses import replace

from k3tui.checkpoint.families import qwen3
from k3tui.checkpoint.families.fields import Fields, Routed, Size, read, refuse_unsupported
from k3tui.checkpoint.network import Config, Moe, Names

NAMES = Names(
    moe="mlp",
    shared="shared_expert",
    expert_matrices=("gate_proj", "up_proj", "down_proj"),
    fused_experts=("experts.gate_up_proj", "experts.down_proj"),
)


class _Experts(Routed, kw_only=True):
    moe_intermediate_size: Size


def describe(fields: Fields) -> Config:
    moe = routed_experts({"norm_topk_prob": False} | fields)
    dense = qwen3.describe(fields | {"intermediate_size": moe.width})
    return replace(
        dense,
        family="Qwen3 MoE",
        fingerprinted=("qwen3_moe", *dense.fingerprinted, moe.chosen),
        moe=moe,
        names=NAMES,
    )


def routed_experts(fields: Fields) -> Moe:
    mixed = "dense layers among those with experts"
    refuse_unsupported(
        fields,
        mlp_only_layers=(([], None), mixed),
        decoder_sparse_step=((1,), mixed),
        norm_topk_prob=((True,), "that the chosen experts' weights are not renormalised"),
    )
    if "num_experts" in fields:  # transformers 5 saves it under the other name
        fields = fields | {"num_local_experts": fields["num_experts"]}
    c = read(fields, _Experts)
    return Moe(0, c.num_local_experts, c.num_experts_per_tok, c.moe_intermediate_size, softmax=True)
