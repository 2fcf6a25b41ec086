"""The tensors that a config calls for: their names, their shapes and their order of use."""

from collections.abc import Iterator
from typing import NamedTuple

from k3tui.checkpoint.network import Config, DeltaNet, Gqa, Indexer, Kda, Mla, Moe

HEAD = "lm_head.weight"
HELD_WHOLE = "mla.kv_b_proj"  # used twice, once transposed: one tile, and never packed
MARKOV = "markov_w2"  # a draft model's, used once for each draft: one tile

FP8 = "F8_E4M3"
FP8_BLOCK = 128  # the rows and the columns that share a scale


class Weight(NamedTuple):
    """A tensor that a config calls for. A matrix is tiled; a vector stays in memory as float32."""

    field: str  # its place in k3_layer, or in k3_model
    name: str
    shape: tuple[int, ...]

    @property
    def is_matrix(self) -> bool:
        return len(self.shape) == 2


def _weight(field: str, *shape: int, name: str = "") -> Weight:
    return Weight(field, f"{name or field}.weight", shape)


def _linear(field: str, rows: int, cols: int, biased: bool, name: str = "") -> Iterator[Weight]:
    yield _weight(field, rows, cols, name=name)
    if biased:
        yield Weight(f"{field}.bias", f"{name or field}.bias", (rows,))


def _under(field: str, name: str, weights: Iterator[Weight]) -> Iterator[Weight]:
    return (Weight(f"{field}{w.field}", f"{name}{w.name}", w.shape) for w in weights)


def _pre_norm(c: Config, field: str, mix: str, norm: str) -> Iterator[Weight]:
    if c.block_size:
        yield _weight(f"{field}.res_norm", c.hidden, name=f"{mix}_res_norm")
        yield _weight(f"{field}.res_proj", c.hidden, name=f"{mix}_res_proj")
    yield _weight(f"{field}.norm", c.hidden, name=norm)


def _kda_gate(c: Config, k: Kda, x: str, full_rank: bool) -> Iterator[Weight]:
    if full_rank:
        yield _weight(f"{x}_proj", k.heads * k.dim, c.hidden)
    else:
        yield _weight(f"{x}_a_proj", k.dim, c.hidden)
        yield _weight(f"{x}_proj", k.heads * k.dim, k.dim, name=f"{x}_b_proj")


def _kda(c: Config, k: Kda) -> Iterator[Weight]:
    dim, width = k.dim, k.heads * k.dim
    for x in "qkv":
        yield _weight(f"{x}_proj", width, c.hidden)
        yield _weight(f"{x}_conv1d", width * k.taps)
    yield from _kda_gate(c, k, "f", k.full_rank_decay)
    yield _weight("b_proj", k.heads, c.hidden)
    yield from _kda_gate(c, k, "g", k.full_rank_gate)
    yield Weight("A_log", "A_log", (k.heads,))
    yield Weight("dt_bias", "dt_bias", (width,))
    yield _weight("o_norm", dim)
    yield _weight("o_proj", c.hidden, width)


def _delta_net(c: Config, d: DeltaNet) -> Iterator[Weight]:
    values = d.heads * d.dim
    convolved = 2 * d.key_heads * d.dim + values
    yield _weight("q_proj", convolved, c.hidden, name="in_proj_qkv")
    yield _weight("q_conv1d", convolved * d.taps, name="conv1d")
    yield _weight("f_proj", d.heads, c.hidden, name="in_proj_a")
    yield _weight("b_proj", d.heads, c.hidden, name="in_proj_b")
    yield _weight("g_proj", values, c.hidden, name="in_proj_z")
    yield Weight("A_log", "A_log", (d.heads,))
    yield Weight("dt_bias", "dt_bias", (d.heads,))
    yield _weight("o_norm", d.dim, name="norm")
    yield _weight("o_proj", c.hidden, values, name="out_proj")


def _indexer(c: Config, i: Indexer, q_rank: int) -> Iterator[Weight]:
    yield _weight("wq_b", i.heads * i.dim, q_rank)
    yield _weight("wk", i.dim, c.hidden)
    yield _weight("k_norm", i.dim)
    yield Weight("k_bias", "k_norm.bias", (i.dim,))
    yield _weight("weights_proj", i.heads, c.hidden)


def _mla(c: Config, m: Mla) -> Iterator[Weight]:
    queries, values = m.heads * (m.nope_dim + m.rope_dim), m.heads * m.value_dim
    if m.q_rank:
        yield _weight("q_a_proj", m.q_rank, c.hidden)
        yield _weight("q_a_norm", m.q_rank, name="q_a_layernorm")
        yield _weight("q_proj", queries, m.q_rank, name="q_b_proj")
    else:
        yield _weight("q_proj", queries, c.hidden)
    yield _weight("kv_a_proj", m.kv_rank + m.rope_dim, c.hidden, name="kv_a_proj_with_mqa")
    yield _weight("kv_a_norm", m.kv_rank, name="kv_a_layernorm")
    if m.head_gates:
        yield _weight("g_proj", m.heads * m.head_gates, c.hidden)
    if m.indexer and m.q_rank:
        yield from _under("indexer.", "indexer.", _indexer(c, m.indexer, m.q_rank))
    yield _weight("kv_b_proj", m.heads * m.nope_dim + values, m.kv_rank)
    yield _weight("o_proj", c.hidden, values, name=c.names.mla_output)


def _gqa(c: Config, g: Gqa) -> Iterator[Weight]:
    queries, keys = g.heads * g.dim, g.kv_heads * g.dim
    yield from _linear("q_proj", 2 * queries if g.gated else queries, c.hidden, g.biases)
    yield from _linear("k_proj", keys, c.hidden, g.biases)
    yield from _linear("v_proj", keys, c.hidden, g.biases)
    if g.norms:
        yield _weight("q_norm", g.dim)
        yield _weight("k_norm", g.dim)
    if g.sinks:
        yield Weight("sinks", "sinks", (g.heads,))
    yield from _linear("o_proj", c.hidden, queries, g.biases)


def _mlp(c: Config, width: int) -> Iterator[Weight]:
    yield _weight("gate_proj", width, c.hidden)
    yield _weight("up_proj", width, c.hidden)
    yield _weight("down_proj", c.hidden, width)


def _moe(c: Config, moe: Moe, experts: int) -> Iterator[Weight]:
    yield from _linear("router", experts, c.hidden, moe.biases, name=c.names.router)
    if not moe.softmax:
        yield Weight("bias", f"{c.names.router}.{c.names.expert_bias}", (experts,))
    if moe.shared_gate:
        yield _weight("shared_gate", 1, c.hidden, name=f"{c.names.shared}_gate")
    if moe.shared_width:
        yield from _under("shared.", f"{c.names.shared}.", _mlp(c, moe.shared_width))
    if moe.latent:
        yield _weight("down_proj", moe.latent, c.hidden, name="routed_expert_down_proj")
        if moe.latent_norm:
            yield _weight("norm", moe.latent, name="routed_expert_norm")
        yield _weight("up_proj", c.hidden, moe.latent, name="routed_expert_up_proj")


def _layer(c: Config, layer: int, experts: int) -> Iterator[Weight]:
    yield from _pre_norm(c, "attention", "self_attention", "input_layernorm")
    match c.attention[layer]:
        case DeltaNet() as delta_net:
            yield from _under("kda.", "linear_attn.", _delta_net(c, delta_net))
        case Kda() as kda:
            yield from _under("kda.", f"{c.names.attention}.", _kda(c, kda))
        case Mla() as mla:
            yield from _under("mla.", f"{c.names.attention}.", _mla(c, mla))
        case Gqa() as gqa:
            yield from _under("gqa.", f"{c.names.attention}.", _gqa(c, gqa))
    yield from _pre_norm(c, "feed_forward", "mlp", "post_attention_layernorm")
    if moe := c.moe_at(layer):
        yield from _under("moe.", f"{c.names.moe}.", _moe(c, moe, experts))
    else:
        yield from _under("mlp.", "mlp.", _mlp(c, c.dense_width))


def layer_weights(c: Config, layer: int, experts: int) -> Iterator[Weight]:
    """The weights of a layer's trunk, in order of use. Names leave out the config's prefix."""
    return _under("", f"{c.names.root}layers.{layer}.", _layer(c, layer, experts))


def head_weights(c: Config) -> Iterator[Weight]:
    yield from _pre_norm(c, "output", f"{c.names.root}output_attn", f"{c.names.root}norm")
    name = c.names.embedding if c.tied else HEAD
    yield Weight("head", name, (c.vocabulary, c.hidden))


def moe_prefix(c: Config, layer: int) -> str:
    return f"{c.names.root}layers.{layer}.{c.names.moe}."


def router_name(c: Config, layer: int) -> str:
    return f"{moe_prefix(c, layer)}{c.names.router}.weight"


def fp8_scales(name: str, shape: tuple[int, ...]) -> tuple[str, tuple[int, ...]]:
    """The name and shape of an FP8 matrix's scales. Despite that name, they multiply."""
    return f"{name}_scale_inv", tuple(-(-size // FP8_BLOCK) for size in shape)
