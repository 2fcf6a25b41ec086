"""Llama, and the many models that share its config: grouped-query attention and a dense MLP."""

from typing import Annotated

import msgspec
from msgspec import Meta, ValidationError

from k3tui.checkpoint import rotation
from k3tui.checkpoint.families.fields import (
    MAX_CONTEXT,
    Few,
    Fields,
    Positive,
    Size,
    Transformer,
    UnsupportedError,
    read,
    refuse_unsupported,
)
from k3tui.checkpoint.layout import FP8_BLOCK
from k3tui.checkpoint.network import Config, Gqa

_Factor = Annotated[float, Meta(ge=1, lt=1e30)]


class _Llama(Transformer, kw_only=True):
    num_key_value_heads: Few | None = None
    head_dim: Few | None = None
    tie_word_embeddings: bool | None = None
    rope_scaling: Fields | None = None  # before transformers 5
    rope_parameters: Fields | None = None


class _Plain(msgspec.Struct, kw_only=True):
    rope_theta: Annotated[float, Meta(gt=1, lt=1e30)] = 10_000.0


class _Llama3(_Plain, kw_only=True):
    factor: _Factor
    original_max_position_embeddings: Size
    low_freq_factor: Positive
    high_freq_factor: Positive

    def __post_init__(self) -> None:
        if self.high_freq_factor <= self.low_freq_factor:
            raise ValueError("`high_freq_factor` should be over `low_freq_factor`")


class _Yarn(_Plain, kw_only=True):
    factor: _Factor
    original_max_position_embeddings: Size
    beta_slow: Positive | None = None
    beta_fast: Positive | None = None
    attention_factor: Positive | None = None
    truncate: bool = True


class _Quantisation(msgspec.Struct):
    quant_method: str | None = None
    fmt: str = "e4m3"
    weight_block_size: list[int] | None = None


class _Quantised(msgspec.Struct):
    quantization_config: _Quantisation | None = None


def describe(
    fields: Fields, family: str = "Llama", norms: bool = False, rotated: int | None = None
) -> Config:
    """The Config of Llama, or the one that another family amends.

    `norms` are those of each head's query and key, and `rotated` is how many of their values RoPE
    turns, if not all.
    """
    refuse_unsupported(
        fields,
        hidden_act=(("silu",), "an activation other than silu"),
        attention_bias=((False, None), "biases in attention"),
        mlp_bias=((False, None), "biases in the MLP"),
        sliding_window=((None,), "a sliding window"),
        rope_interleaved=((False, None), "interleaved rotary positions"),
        rope_traditional=((False, None), "interleaved rotary positions"),  # MLX's name for them
    )
    c = read(fields, _Llama)
    heads = c.num_attention_heads
    kv_heads = c.num_key_value_heads or heads
    dim = c.head_dim or c.hidden_size // heads
    tied = bool(c.tie_word_embeddings)
    if heads % kv_heads:
        raise ValidationError("`num_attention_heads` should be a multiple of `num_key_value_heads`")
    if dim % 2 or not 0 < dim <= 1 << 12:
        raise ValidationError(f"`head_dim` comes to {dim}, but should be even and 2 to 4,096")
    turning, stretched = _rotation(fields, c, rotated or dim)
    context = max(c.max_position_embeddings or MAX_CONTEXT, stretched)
    return Config(
        family=family,
        attention=(Gqa(heads, kv_heads, dim, norms, turning),) * c.num_hidden_layers,
        hidden=c.hidden_size,
        vocabulary=c.vocab_size,
        eps=c.rms_norm_eps,
        dense_width=c.intermediate_size,
        context=min(context, MAX_CONTEXT),
        fingerprinted=(
            *(c.rms_norm_eps, c.hidden_size, c.vocab_size, c.intermediate_size, tied),
            (heads, kv_heads, dim, norms, turning.rates, turning.scale),
        ),
        block_fp8=_is_block_fp8(fields),
        tied=tied,
        stop_ids=c.stop_ids,
        synthetic=bool(c.synthetic),
    )


def _is_block_fp8(fields: Fields) -> bool:
    """Whether the weights are quantised, which is refused unless they are block FP8."""
    quantisation = read(fields, _Quantised).quantization_config
    if quantisation not in (None, _Quantisation("fp8", "e4m3", [FP8_BLOCK, FP8_BLOCK])):
        meaning = f"weights quantised otherwise than to FP8 in blocks of {FP8_BLOCK}"
        raise UnsupportedError("quantization_config", fields["quantization_config"], meaning)
    return quantisation is not None


def _rotation(fields: Fields, c: _Llama, dim: int) -> tuple[rotation.Rotation, int]:
    """The RoPE rates, and the context that YaRN extends to, or 0.

    Some of RoPE's fields may be at the top level of the config.
    """
    span = {"original_max_position_embeddings": c.max_position_embeddings}
    rope = span | fields | (c.rope_scaling or c.rope_parameters or {})
    rope["rope_type"] = kind = rope.get("rope_type", rope.get("type", "default"))
    refuse_unsupported(
        rope,
        rope_type=(("default", "llama3", "yarn"), "rotary positions of another kind"),
        full_attention=((None,), "rotary positions by kind of layer"),
        partial_rotary_factor=((1, None), "that only part of a head turns"),
        mscale_all_dim=((0, None), "YaRN as DeepSeek scales it"),
    )
    if kind == "llama3":
        r = read(rope, _Llama3)
        span_and_ramp = r.original_max_position_embeddings, r.low_freq_factor, r.high_freq_factor
        return rotation.llama3(dim, r.rope_theta, r.factor, *span_and_ramp), 0
    if kind == "yarn":
        y = read(rope, _Yarn)
        span_and_ramp = y.original_max_position_embeddings, y.beta_slow or 1, y.beta_fast or 32
        turning = rotation.yarn(
            dim, y.rope_theta, y.factor, *span_and_ramp, y.attention_factor, y.truncate
        )
        return turning, int(y.factor * y.original_max_position_embeddings)
    return rotation.plain(dim, read(rope, _Plain).rope_theta), 0
