"""The text models of Qwen3.5 and 3.6, dense or with experts: delta nets and gated attention."""

from dataclasses import replace
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, ValidationError

from k3tui.checkpoint.families import llama, qwen3_moe
from k3tui.checkpoint.families.fields import Ends, Few, Fields, Size, read, refuse_unsupported
from k3tui.checkpoint.network import Config, DeltaNet, Moe

_ROOT = "model.language_model."
_NAMES = replace(qwen3_moe.NAMES, root=_ROOT, embedding=f"{_ROOT}embed_tokens.weight")
_OUTER = ("quantization_config", "tie_word_embeddings", "synthetic")  # beside `text_config`
_TURN_END, _END_OF_TEXT = 248046, 248044  # configs name only the second, but either ends a reply


class _Wrapper(Ends):
    """The outer config, which holds those of the text model and the vision encoder."""

    text_config: Fields


class _Text(msgspec.Struct, kw_only=True):
    num_hidden_layers: Few
    layer_types: list[Literal["linear_attention", "full_attention"]] | None = None
    full_attention_interval: Few = 4
    head_dim: Few
    rope_parameters: Fields

    linear_num_key_heads: Few
    linear_num_value_heads: Few
    linear_key_head_dim: Few
    linear_value_head_dim: Few
    linear_conv_kernel_dim: Few

    def __post_init__(self) -> None:
        if self.layer_types is not None and len(self.layer_types) < self.num_hidden_layers:
            raise ValueError("`layer_types` should have an item for each of `num_hidden_layers`")
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("`linear_num_key_heads` should divide `linear_num_value_heads`")


class _Partial(msgspec.Struct):
    partial_rotary_factor: Annotated[float, Meta(gt=0, le=1)]


class _Shared(msgspec.Struct):
    shared_expert_intermediate_size: Size


def describe(fields: Fields) -> Config:
    wrapper = read(fields, _Wrapper)
    text = wrapper.text_config | {key: fields[key] for key in _OUTER if key in fields}
    c = read(text, _Text)
    refuse_unsupported(
        text,
        attn_output_gate=((True,), "attention with no gate"),
        output_gate_type=(("swish", "silu"), "another gate on the delta net's output"),
        linear_value_head_dim=((c.linear_key_head_dim,), "keys and values of unequal widths"),
    )
    moe = _moe(text) if fields["model_type"] == "qwen3_5_moe" else None
    dense = _as_llama(text | {"intermediate_size": moe.width} if moe else text, c)
    gated = replace(dense.gqa, gated=True)
    delta_net = DeltaNet(
        heads=c.linear_num_value_heads,
        key_heads=c.linear_num_key_heads,
        dim=c.linear_key_head_dim,
        taps=c.linear_conv_kernel_dim,
    )
    stop_ids = wrapper.stop_ids | dense.stop_ids
    return replace(
        dense,
        family="Qwen3.5 MoE" if moe else "Qwen3.5",
        attention=tuple(gated if _is_full(c, n) else delta_net for n in range(dense.layers)),
        fingerprinted=(
            *("qwen3_5", *dense.fingerprinted, moe.chosen if moe else 0),
            (delta_net.heads, delta_net.key_heads, delta_net.dim, delta_net.taps),
        ),
        moe=moe,
        zero_centred_norms=True,
        names=_NAMES,
        stop_ids=stop_ids | ({_TURN_END} if _END_OF_TEXT in stop_ids else set()),
    )


def _as_llama(text: Fields, c: _Text) -> Config:
    """The network as if it had only attention and dense MLPs.

    For text, multimodal RoPE gives every coordinate the same position, so it is plain RoPE.
    """
    rotated = int(c.head_dim * read(text | c.rope_parameters, _Partial).partial_rotary_factor)
    if rotated % 2 or not rotated:
        raise ValidationError("`partial_rotary_factor` should leave an even part of `head_dim`")
    rope = c.rope_parameters | {"partial_rotary_factor": None}
    return llama.describe(
        text | {"rope_parameters": rope, "partial_rotary_factor": None}, norms=True, rotated=rotated
    )


def _moe(text: Fields) -> Moe:
    width = read(text, _Shared).shared_expert_intermediate_size
    return replace(qwen3_moe.routed_experts(text), shared_width=width, shared_gate=True)


def _is_full(c: _Text, layer: int) -> bool:
    if c.layer_types is None:
        return (layer + 1) % c.full_attention_interval == 0
    return c.layer_types[layer] == "full_attention"
