"""A DSpark draft model for speculative decoding: Qwen3 layers over a target's hidden states.

It has no embedding and no head, and uses those of its target model.
"""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta

from k3tui.checkpoint import layout
from k3tui.checkpoint.checkpoint import TensorFiles, read_span
from k3tui.checkpoint.config import explaining, is_draft_model
from k3tui.checkpoint.families import qwen3
from k3tui.checkpoint.families.fields import Count, Few, Fields, Size, read, refuse_unsupported
from k3tui.checkpoint.layout import Weight
from k3tui.checkpoint.links import locate
from k3tui.checkpoint.network import Config
from k3tui.checkpoint.shards import read_shards
from k3tui.checkpoint.tensor_checks import check_tensors
from k3tui.errors import DraftModelError
from k3tui.files import read_model_json

__all__ = ["DraftCheckpoint", "DraftConfig", "is_draft_model", "read_draft_config"]

FILE = "model.safetensors"
MARKOV_ROWS = "markov_head.markov_w1.weight"  # read a row at a time, as an embedding is
_BORROWED = {"embed_tokens.weight", "lm_head.weight"}  # some exports hold copies
_SAMPLE_BYTES = 256


class _DSpark(msgspec.Struct, kw_only=True):
    block_size: Annotated[int, Meta(ge=1, le=64)]
    mask_token_id: Count
    target_layer_ids: Annotated[list[Count], Meta(min_length=1, max_length=64)]
    num_target_layers: Few
    markov_rank: Size


@dataclass(frozen=True)
class DraftConfig:
    network: Config  # its own layers
    block: int  # the tokens that it drafts in one pass
    mask_id: int  # the input at each position that is yet to be drafted
    target_layer_ids: tuple[int, ...]  # the target model's layers whose outputs it reads
    target_layer_count: int
    markov_rank: int

    @property
    def hidden_floats(self) -> int:
        """The floats of the target model's hidden states that it reads for each position."""
        return len(self.target_layer_ids) * self.network.hidden

    def weights(self) -> Iterator[tuple[int, Weight]]:
        """Its weights in order of use, each with its layer. Those of no layer count as one more."""
        c = self.network
        rank = self.markov_rank
        yield c.layers, Weight("fc", "fc.weight", (c.hidden, self.hidden_floats))
        yield c.layers, Weight("hidden_norm", "hidden_norm.weight", (c.hidden,))
        for layer in range(c.layers):
            for weight in layout.layer_weights(c, layer, 0):
                yield layer, weight._replace(name=weight.name.removeprefix("model."))
        for weight in (
            Weight("output.norm", "norm.weight", (c.hidden,)),
            Weight(layout.MARKOV, "markov_head.markov_w2.weight", (c.vocabulary, rank)),
            Weight("confidence", "confidence_head.proj.weight", (c.hidden + rank,)),
            Weight("confidence_bias", "confidence_head.proj.bias", (1,)),
        ):
            yield c.layers, weight

    def check_target(self, model: Config, folder: Path) -> None:
        """Raises DraftModelError unless it was made for a model of this shape."""
        for key, own, needed in (
            ("hidden_size", self.network.hidden, model.hidden),
            ("vocab_size", self.network.vocabulary, model.vocabulary),
            ("num_target_layers", self.target_layer_count, model.layers),
        ):
            if own != needed:
                raise DraftModelError(
                    f"The draft model in {folder} was made for another model: its {key} is "
                    f"{own:,}, and this one has {needed:,}. Leave out --draft, or name this "
                    "model's own."
                )


def read_draft_config(path: Path, source: str = "") -> DraftConfig:
    """Reads a draft model's config.json. Errors name `source`, if given, in place of the path."""
    fields = read_model_json(path, source)
    if not is_draft_model(fields):
        raise DraftModelError(
            f"{path.parent} holds no draft model: its {path.name} has no dflash_config. "
            "Fetch Kimi K3's with `k3tui download kimi-k3-draft`."
        )
    supported = "k3tui drafts with DSpark as `k3tui download kimi-k3-draft` has it"
    with explaining(source or path, supported):
        return _describe(fields | read(fields["dflash_config"], Fields))


def _describe(fields: Fields) -> DraftConfig:
    refuse_unsupported(
        {"model_type": None} | fields,
        model_type=(("qwen3",), "a draft model of another family"),
        kv_lora_rank=((None,), "a draft model with latent attention"),
        markov_head_type=(("vanilla",), "another kind of Markov head"),
        is_causal=((False, None), "drafts that do not see the later ones"),
        sample_from_anchor=((True, None), "that the first row gives no draft"),
        enable_confidence_head=((True,), "drafts with no confidence"),
        confidence_head_with_markov=((True,), "a confidence that ignores the token before"),
    )
    c = read(fields, _DSpark)
    network = qwen3.describe(fields)
    if max(c.target_layer_ids) >= c.num_target_layers:
        raise msgspec.ValidationError("`target_layer_ids` should be under `num_target_layers`")
    if c.mask_token_id >= network.vocabulary:
        raise msgspec.ValidationError("`mask_token_id` should be under `vocab_size`")
    return DraftConfig(
        network=network,
        block=c.block_size,
        mask_id=c.mask_token_id,
        target_layer_ids=tuple(c.target_layer_ids),
        target_layer_count=c.num_target_layers,
        markov_rank=c.markov_rank,
    )


class DraftCheckpoint(TensorFiles):
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.paths = [locate(folder, FILE)]
        self.config = config = read_draft_config(folder / "config.json")
        found = read_shards(folder, [FILE])
        shapes = {weight.name: weight.shape for _, weight in config.weights()}
        shapes[MARKOV_ROWS] = config.network.vocabulary, config.markov_rank
        own = {name: tensor for name, tensor in found.items() if name not in _BORROWED}
        self.tensors = check_tensors(own, shapes, self._tensor_error)
        self.size = sum(tensor.size for tensor in self.tensors.values())
        self.fingerprint = self._fingerprint()

    def weights(self) -> Iterator[tuple[int, Weight]]:
        return self.config.weights()

    def _tensor_error(self, name: str, wrong: str) -> DraftModelError:
        return DraftModelError(
            f"{name} in {self.paths[0]} {wrong}. "
            "Check that the config and the weights are the released ones of the same draft model."
        )

    def _fingerprint(self) -> str:
        """A hash that tells whether a saved State's draft context is this draft model's."""
        described = [self.config.network.arithmetic(), self.config.target_layer_ids, self.tensors]
        digest = hashlib.sha256(json.dumps(described).encode())
        for name, (file, offset, size, _, _) in self.tensors.items():
            length = min(size, _SAMPLE_BYTES)
            digest.update(read_span(self.paths[file], offset + (size - length) // 2, length, name))
        return digest.hexdigest()[:32]
