"""Applies the cost model to a model that is not open, or not even downloaded."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np

from k3tui.catalog.dtypes import StoredTensor, expert_storage, trunk_tensors
from k3tui.catalog.releases import DRAFT_RELEASES, RELEASES
from k3tui.checkpoint import experts
from k3tui.checkpoint.checkpoint import Checkpoint
from k3tui.checkpoint.config import FAMILIES, Config
from k3tui.checkpoint.headers import ITEM_BYTES, Tensor
from k3tui.engine.acceptance import CHAT
from k3tui.engine.memory import largest_fitting
from k3tui.engine.packs import expected_sizes
from k3tui.engine.perf.cost_model import CostModel, Drafts, Prediction
from k3tui.engine.perf.rates import Rates
from k3tui.engine.plan import Plan, Planner
from k3tui.engine.state import residual_floats, state_bytes
from k3tui.engine.trunk import cut_trunk
from k3tui.errors import UsageError
from k3tui.units import MB

__all__ = ["Projection", "Rates", "ReleaseCheckpoint", "check_context", "drafts_for"]

_MAX_CONTEXT = 1 << 20  # of any release
_OVERHEAD = 300 * MB  # Python, a large tokenizer, the small vectors and the budget's margin
_WORKSPACE_ROWS = 26  # for each position of a sweep, each as wide as the hidden state


class ReleaseCheckpoint(Checkpoint):
    """A release's checkpoint as shapes and sizes alone, with no file behind it."""

    def __init__(self, name: str, layers: int | None = None) -> None:
        release = RELEASES[name]
        config = FAMILIES[release.shape.get("model_type")](release.shape).first_layers(layers)
        self.config = config
        self.folder = Path(name)
        self.paths = [self.folder]
        self.notices = []

        storage = expert_storage(config, release.mxfp4)
        moes = [config.moe_at(layer) for layer in range(config.layers)]
        self.expert_counts = [moe.experts if moe else 0 for moe in moes]
        self.expert_storage = [storage if moe else None for moe in moes]
        spans = [(0, 0, size) for size in experts.span_sizes(config, storage)]
        self.experts = [np.broadcast_to(spans, (n, len(spans), 3)) for n in self.expert_counts]

        stored = list(trunk_tensors(config, (weight for _, weight in self.weights())))
        stored.append(
            StoredTensor(config.names.embedding, "BF16", (config.vocabulary, config.hidden))
        )
        self.tensors = {
            name: Tensor(0, 0, math.prod(shape) * ITEM_BYTES[dtype], dtype, shape)
            for name, dtype, shape in stored
        }


def check_context(context: int, config: Config | None = None) -> None:
    """Refuses a --context that is negative, or longer than the model's."""
    max_context = config.context if config else _MAX_CONTEXT
    if not 0 <= context <= max_context:
        raise UsageError(f"--context is {context:,}, but should be 0 to {max_context:,}.")


def drafts_for(name: str) -> Drafts | None:
    """A release's draft model for the cost model, at the acceptance rate published for chat."""
    for release in DRAFT_RELEASES.values():
        if release.target == name:
            return Drafts(lambda: CHAT, release.size)
    return None


class Projection:
    """The memory plan and the cost model of a checkpoint, on a machine with the given rates."""

    def __init__(
        self, checkpoint: Checkpoint, rates: Rates, packed: bool, drafts: Drafts | None = None
    ) -> None:
        self.config = checkpoint.config
        trunk = cut_trunk(checkpoint)
        packed_sizes = expected_sizes(trunk)
        self.pack_bytes = int(packed_sizes.sum())
        if packed:
            trunk = replace(trunk, spans=np.outer(packed_sizes, (0, 0, 1)))
        self.trunk_bytes = trunk.size  # with the head
        self._planner = Planner(checkpoint, trunk, [0] * len(trunk.paths))
        self.cost_model = CostModel(checkpoint, trunk, rates, self._planner)
        self.cost_model.drafts = drafts

    def _beside_weights(self, context: int, positions: int) -> int:
        """The memory that all but the weights take, in a sweep of so many positions."""
        position = 4 * (residual_floats(self.config) + _WORKSPACE_ROWS * self.config.hidden)
        return _OVERHEAD + state_bytes(self.config, context + positions) + positions * position

    def min_budget(self, context: int = 0, positions: int = 1) -> int:
        return self._beside_weights(context, positions) + self._planner.floor

    def fits(self, budget: float, context: int = 0) -> bool:
        """Whether a token can be decoded in the budget, after `context` others."""
        return context <= self.config.context and self.min_budget(context) <= budget

    def plan(self, budget: float, context: int = 0, positions: int = 1) -> Plan:
        return self._planner.plan(budget - self._beside_weights(context, positions))

    def predict_token(self, budget: float, context: int = 0) -> Prediction:
        plan = self.plan(budget, context)
        drafts = self.cost_model.drafts
        if drafts:  # its weights would come before cached experts
            plan = replace(plan, draft_model_share=min(plan.cache_bytes / drafts.size, 1))
        return self.cost_model.predict_token(plan, context)

    def prefill_seconds(self, budget: float, positions: int, context: int = 0) -> float:
        end = context + positions
        chunk = largest_fitting(positions, lambda n: self.min_budget(end - n, n) <= budget) or 1
        plan = self.plan(budget, end - chunk, chunk)
        return self.cost_model.predict_prompt(plan, positions, chunk, context)
