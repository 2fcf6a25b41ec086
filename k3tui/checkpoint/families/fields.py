"""What the families share: the kinds of value in a config, and refusing unsupported ones."""

import json
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta

MAX_CONTEXT = 1 << 20

Fields = dict[str, Any]
Size = Annotated[int, Meta(ge=1, le=1 << 22)]
Count = Annotated[int, Meta(ge=0, le=1 << 22)]
Few = Annotated[int, Meta(ge=1, le=1 << 12)]  # layers, heads, values in a head, or kernel size
Positive = Annotated[float, Meta(gt=0, lt=1e30)]

T = TypeVar("T")


def read(fields: Fields, kind: type[T]) -> T:
    """Converts fields to `kind`. It is not strict, since data frames write 6.0 for 6."""
    return msgspec.convert(fields, kind, strict=False)


class Ends(msgspec.Struct, kw_only=True):
    eos_token_id: int | list[int] | None = None

    @property
    def stop_ids(self) -> frozenset[int]:
        ids = self.eos_token_id
        return frozenset([ids] if isinstance(ids, int) else ids or ())


class Transformer(Ends, kw_only=True):
    """The fields that every family has."""

    num_hidden_layers: Few
    num_attention_heads: Few
    hidden_size: Size
    intermediate_size: Size
    vocab_size: Size
    rms_norm_eps: Positive
    hidden_act: str
    max_position_embeddings: Annotated[int, Meta(ge=1)] | None = None
    synthetic: bool | None = None  # its weights are random, and may be zeros


class Routed(msgspec.Struct, kw_only=True):
    """The fields of a softmax router."""

    num_local_experts: Size
    num_experts_per_tok: Few

    def __post_init__(self) -> None:
        if self.num_experts_per_tok > self.num_local_experts:
            raise ValueError("`num_experts_per_tok` should not be over the number of experts")


class UnsupportedError(Exception):
    """A field asks for arithmetic that the engine does not have."""

    def __init__(self, key: str, value: object, meaning: str) -> None:
        self.key = key
        self.found = json.dumps(value)[:60]
        self.meaning = meaning


def refuse_unsupported(fields: Fields, **supported: tuple[tuple[object, ...], str]) -> None:
    """Raises UnsupportedError for a field whose value the engine cannot compute exactly.

    Each keyword gives a field's supported values, and what any other value means.
    """
    for key, (values, meaning) in supported.items():
        if key in fields and fields[key] not in values:
            raise UnsupportedError(key, fields[key], meaning)
