"""Prefetch: experts that are read before their router has chosen."""

import json
import statistics

from helpers import DEMO, K3, Outcome, rewrite_shards

from k3tui import Budget, Model
from k3tui.catalog.synthetic import synthesise

EXPERTS_STREAMED = Budget(cache=0)


def test_a_trained_router_is_mostly_predicted_and_the_bits_stay(demo):
    with Model(DEMO, budget=EXPERTS_STREAMED) as model:
        prefetched = Outcome(model, "Once upon a time", 12)
    decoding = prefetched.sweeps[1:]
    assert all(sweep.prefetches == sweep.expert_misses > 0 for sweep in decoding)
    assert sum(s.prefetch_hits for s in decoding) > 0.6 * sum(s.prefetches for s in decoding)
    assert prefetched.bits == Outcome(demo, "Once upon a time", 12).bits


def test_routers_are_not_tried_early_once_no_expert_is_missed(k3):
    cold, *_, warm = (Outcome(k3, [7], 1).sweeps[0] for _ in range(50))
    assert cold.prefetches and not warm.prefetches and not warm.expert_misses


def test_a_prompt_starts_on_its_experts_though_the_router_is_on_disk():
    with Model(K3, budget=Budget(trunk=0, cache=0)) as model:
        prompt, *decoding = Outcome(model).sweeps
    assert prompt.prefetch_hits > 0.8 * prompt.expert_misses
    assert not any(sweep.prefetches for sweep in decoding)


def test_prefetch_stops_where_it_does_not_pay(tmp_path):
    """Attention drowns the residual here, so a router tried before it does no better than luck."""
    config = json.loads((K3 / "config.json").read_text())
    config["text_config"] |= {"num_experts": 64, "attn_res_block_size": None}
    synthesise(tmp_path / "model", config)

    def louder(name, array):
        doublings = 4 * (int(name.split(".")[3]) + 1) if name.endswith("o_proj.weight") else 0
        return array + (doublings << 7) if doublings else array  # BF16's exponent

    rewrite_shards(tmp_path / "model", louder)
    with Model(tmp_path / "model", budget=EXPERTS_STREAMED) as model:
        _, first, *rest = Outcome(model, [1], 64).sweeps
    assert statistics.mean(sweep.prefetches for sweep in rest[32:]) < first.prefetches / 3
