"""The one description of a network that the engine runs, whatever family it comes from."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from k3tui.checkpoint.rotation import Rotation
from k3tui.errors import UsageError


@dataclass(frozen=True)
class Kda:
    """Kimi Delta Attention: a recurrent state of one size, which cannot be rewound."""

    heads: int
    dim: int
    taps: int
    gate_lower_bound: float | None
    full_rank_gate: bool
    full_rank_decay: bool = False

    position_floats = pair_operations = 0

    @property
    def state_floats(self) -> int:
        return self.heads * self.dim * (self.dim + 3 * (self.taps - 1))


@dataclass(frozen=True, kw_only=True)
class DeltaNet(Kda):
    """The gated delta net: KDA with one decay a head, shared keys, and silu on its output."""

    key_heads: int  # each serves consecutive heads with its query and key
    gate_lower_bound: None = None
    full_rank_gate: bool = True
    full_rank_decay: bool = True


@dataclass(frozen=True)
class Indexer:
    """Sparse attention's indexer. It caches a key a position, and picks those to attend to."""

    heads: int
    dim: int
    picks: int

    @property
    def pair_operations(self) -> int:
        return 2 * self.heads * (self.dim + 1)


@dataclass(frozen=True)
class Mla:
    """Multi-head latent attention: it caches one latent a position, then its indexer's key."""

    heads: int
    q_rank: int | None
    kv_rank: int
    nope_dim: int
    rope_dim: int
    value_dim: int
    head_gates: int  # on a head's output: none, one, or one for each value
    rotation: Rotation | None = None  # of neighbouring pairs of the rope_dim values
    indexer: Indexer | None = None

    state_floats = 0

    @property
    def position_floats(self) -> int:
        return self.kv_rank + self.rope_dim + (self.indexer.dim if self.indexer else 0)

    @property
    def pair_operations(self) -> int:
        """The operations for one position to attend to one other."""
        return 2 * self.heads * (2 * self.kv_rank + self.rope_dim)


@dataclass(frozen=True)
class Gqa:
    """Grouped-query attention: it caches a position's rotated keys, then its values."""

    heads: int
    kv_heads: int
    dim: int
    norms: bool  # of each head's query and key
    rotation: Rotation  # of the first values of each head, or of all
    score_scale: float | None = None  # in place of 1 / sqrt(dim)
    window: int | None = None  # the positions that one sees, with its own. All are still cached
    sinks: bool = False  # each head's softmax has one more score, which brings no value
    biases: bool = False
    gated: bool = False  # each head's query comes with a gate on its output

    state_floats = 0

    @property
    def position_floats(self) -> int:
        return 2 * self.kv_heads * self.dim

    @property
    def pair_operations(self) -> int:
        return 4 * self.heads * self.dim


Attention = Kda | Mla | Gqa


@dataclass(frozen=True)
class Moe:
    first_layer: int  # those before it have a dense MLP
    experts: int  # the maximum in a layer; each layer's own count is its router's
    chosen: int
    width: int
    shared_width: int = 0  # of all the shared experts together
    shared_gate: bool = False  # whether a sigmoid weighs them
    latent: int | None = None
    latent_norm: bool = False
    softmax: bool = False  # of the chosen scores gives their weights, in place of their sigmoids
    renormalise: bool = False  # the sigmoids
    scale: float = 1.0  # of the sigmoids
    biases: bool = False  # in the router's product and in the experts'
    interleaved: bool = False  # an expert's gate and up rows alternate
    groups: int = 1  # of consecutive experts, which are chosen from the best `kept_groups`
    kept_groups: int = 1
    limits: tuple[float, ...] = ()  # on both factors of the activation, by layer; 0 for none
    shared_limits: tuple[float, ...] = ()


@dataclass(frozen=True)
class Names:
    """Where families differ in naming their tensors."""

    root: str = "model."  # of all but the head
    embedding: str = "model.embed_tokens.weight"
    attention: str = "self_attn"
    mla_output: str = "o_proj"
    moe: str = "block_sparse_moe"
    router: str = "gate"
    shared: str = "shared_experts"
    expert_bias: str = "e_score_correction_bias"
    # Experts have tensors of their own (gate, up, down), or are slices of two (gate and up, down).
    expert_matrices: tuple[str, str, str] | None = ("w1", "w3", "w2")
    fused_experts: tuple[str, str] | None = None


@dataclass(frozen=True)
class Config:
    family: str
    attention: tuple[Attention, ...]  # for each layer; those of one kind differ only in window
    hidden: int
    vocabulary: int
    eps: float
    dense_width: int
    context: int
    # What else bears on the logits, as its family spells it out. Users' States and packs are
    # known by a hash of this, so a later field joins only where it is not at its default.
    fingerprinted: tuple[object, ...]

    moe: Moe | None = None
    block_size: int | None = None  # the layers in a block of attention residuals
    situ: tuple[float, float] | None = None  # its two betas; None for silu
    clamped_swiglu: bool = False  # in place of silu, within the experts' limits
    zero_centred_norms: bool = False  # they multiply by 1 + their weights, except KDA's own
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # of what each step adds to the running sum
    logit_divisor: float = 1.0
    block_fp8: bool = False  # any matrix but the embedding may be FP8, with scales beside it
    tied: bool = False  # the head is the embedding
    names: Names = Names()
    prefix: str = ""  # of every tensor's name
    stop_ids: frozenset[int] = frozenset()
    joins_parts: bool = False  # a chat message's parts of text are encoded as one
    synthetic: bool = False

    @property
    def layers(self) -> int:
        return len(self.attention)

    @property
    def blocks(self) -> int:
        return math.ceil(self.layers / self.block_size) if self.block_size else 0

    @cached_property
    def kda(self) -> Kda | None:
        return next((layer for layer in self.attention if isinstance(layer, Kda)), None)

    @property
    def gqa(self) -> Gqa:
        """The attention of the first layer that has GQA, for a model that is known to have one."""
        return next(layer for layer in self.attention if isinstance(layer, Gqa))

    @cached_property
    def indexer(self) -> Indexer | None:
        """The indexer of the MLA layers, which is the same in all of them, or None."""
        return next((layer.indexer for layer in self.attention if isinstance(layer, Mla)), None)

    @cached_property
    def state_floats(self) -> int:
        """The floats of all the layers' recurrent states, whatever the sequence's length."""
        return sum(layer.state_floats for layer in self.attention)

    @cached_property
    def position_floats(self) -> int:
        """The floats that all the layers cache for each position."""
        return sum(layer.position_floats for layer in self.attention)

    @cached_property
    def max_cache_floats(self) -> int:
        return max(layer.position_floats for layer in self.attention)

    @property
    def routes_shape(self) -> tuple[int, int, int]:
        """The shape of a position's routing: by layer and choice, an expert and its weight."""
        return self.layers, self.moe.chosen if self.moe else 0, 2

    def moe_at(self, layer: int) -> Moe | None:
        return self.moe if self.moe and layer >= self.moe.first_layer else None

    def expert_shape(self) -> tuple[int, int]:
        """The rows and columns of an expert's first matrix."""
        return (self.moe.width, self.moe.latent or self.hidden) if self.moe else (0, 0)

    def arithmetic(self) -> list[object]:
        """All that a fingerprint covers of the config."""
        return [[isinstance(layer, Kda) for layer in self.attention], *self.fingerprinted]

    def first_layers(self, count: int | None) -> "Config":
        if count is not None and not 1 <= count <= self.layers:
            raise UsageError(f"--layers is {count}, but this model has 1 to {self.layers}.")
        return replace(self, attention=self.attention[:count])
