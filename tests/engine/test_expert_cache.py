"""The cache of experts: what it keeps, what is loaded while idle, and the model of its hits."""

import os
import random
from contextlib import closing

import psutil
import pytest
from helpers import DEMO, QWEN3_MOE, Outcome, copy_model, overwrite, wait_until

from k3tui import Budget, Model, Scheduler
from k3tui.engine.perf.locality import Locality
from k3tui.errors import ReadError
from k3tui.scheduler.worker import Worker

CHOSEN = 3 * 4  # for a token, in all the layers of QWEN3_MOE


@pytest.fixture
def few_in_flight(monkeypatch):
    """Or else the slots for reads would hold most of a tiny model."""
    monkeypatch.setattr("k3tui.engine.plan.MAX_EXPERTS_IN_FLIGHT", 2)


def caching(model, experts):
    model.set_budget(Budget(cache=experts * model.engine.planner.slot))


def misses(model, token):
    """A first token always chooses the same experts."""
    return Outcome(model, [token], 1).sweeps[0].expert_misses


def test_a_long_prompt_leaves_the_experts_that_decoding_has_chosen(few_in_flight):
    with Model(QWEN3_MOE) as model:
        caching(model, CHOSEN + 4)
        assert [misses(model, 7) for _ in range(30)] == [CHOSEN] + [0] * 29
        (prefill,) = Outcome(model, list(range(200)), 0).sweeps
        assert prefill.expert_misses > 2 * CHOSEN
        assert misses(model, 7) == 0


def test_a_smaller_budget_evicts_the_least_chosen(few_in_flight):
    with Model(QWEN3_MOE) as model:
        for token in [7] * 20 + list(range(8, 12)):
            misses(model, token)
        assert model.engine.counters().cached_experts > 2 * CHOSEN
        caching(model, CHOSEN)
        assert misses(model, 7) == 0
        assert model.engine.counters().cached_experts == CHOSEN


@pytest.mark.parametrize("in_flight", [2, 3, 5, 32])
def test_any_cache_gives_the_same_bits(in_flight, monkeypatch):
    monkeypatch.setattr("k3tui.engine.plan.MAX_EXPERTS_IN_FLIGHT", in_flight)
    dice = random.Random(in_flight)
    with Model(QWEN3_MOE) as model:
        prompts = [[dice.randrange(250) for _ in range(length)] for length in (1, 3, 40)]
        expected = [Outcome(model, prompt, 4).bits for prompt in prompts]
        for _ in range(12):
            caching(model, dice.choice([0, 1, 2, 5, 13, 30]))
            n = dice.randrange(3)
            assert Outcome(model, prompts[n], 4).bits == expected[n]


def idle_until(model, condition):
    with closing(Worker(Scheduler(model))):
        wait_until(lambda: condition(model.engine.status()))


def idle_until_saved(model, home):
    idle_until(model, lambda _: list(home.glob(f"**/usage/{model.fingerprint}")))
    return next(home.glob(f"**/usage/{model.fingerprint}"))


def test_an_idle_worker_loads_the_trunk_and_the_experts_that_were_used_last_time(home):
    with Model(QWEN3_MOE) as model:
        cold = Outcome(model, [7], 1)
        for token in [7] * 5 + [8]:
            misses(model, token)
        idle_until_saved(model, home)
    with Model(QWEN3_MOE) as model:
        caching(model, CHOSEN)
        idle_until(model, lambda s: min(s.filled) == 1 and s.counters.cached_experts == CHOSEN)
        before = model.engine.counters()
        warm = Outcome(model, [7], 1)
        read = model.engine.counters().since(before)
    assert warm.bits == cold.bits
    assert read.expert_misses == 0
    assert read.trunk_bytes == 2 * model.config.hidden  # its row of the embedding


def test_damage_that_is_met_while_idle_is_reported_by_the_next_sweep(tmp_path):
    folder = copy_model(QWEN3_MOE, tmp_path / "model")
    shard = overwrite(folder, "layers.1.self_attn.q_proj.weight", b"\0")
    with Model(folder) as model:
        idle_until(model, lambda status: status.filled[0] == 1)
        with pytest.raises(ReadError, match=f"q_proj.weight in {shard} reads as zeros"):
            Outcome(model)


def test_a_damaged_record_of_usage_is_passed_over(home):
    with Model(QWEN3_MOE) as model:
        expected = Outcome(model).bits
        record = idle_until_saved(model, home)
    record.write_bytes(record.read_bytes()[:-9] + bytes([255] * 9))
    with Model(QWEN3_MOE) as model:
        assert Outcome(model).bits == expected


def test_compute_threads_keep_their_priority():
    """With a lower one, any busy program would starve them."""
    with Model(DEMO, threads=3) as model:
        Outcome(model, "Once upon a time")
        if psutil.LINUX:
            threads = psutil.Process().threads()
            assert len({os.getpriority(os.PRIO_PROCESS, thread.id) for thread in threads}) == 1


def test_locality_fits_the_published_traces_of_k3():
    locality = Locality(16 / 896, trained=True)
    for tokens, worth in {2: 1.66, 3: 2.23, 4: 2.76, 6: 3.75, 8: 4.72}.items():
        assert locality.used(tokens) / locality.used(1) == pytest.approx(worth, rel=0.03)
    for cached, lru_hits in {48: 0.54, 97: 0.65, 200: 0.77}.items():
        hits = 1 - locality.missed(cached / 896, 1) / locality.used(1)
        assert lru_hits <= hits < lru_hits + 0.1


@pytest.mark.parametrize("cached", [0, 0.1, 0.5, 1])
def test_random_routing_hits_as_often_as_experts_are_cached(cached):
    locality = Locality(0.25, trained=False)
    assert locality.missed(cached, 3, 2) == pytest.approx((1 - cached) * (1 - 0.75**6))


def test_locality_is_learnt_from_sweeps():
    locality = Locality(0.25, trained=False)
    for _ in range(100):
        locality.observe_used(4, 0.5)
        locality.observe_missed(0.5, 0.2)
    assert locality.used(4) == pytest.approx(0.5, rel=0.03)
    assert locality.missed(0.5, 1) == pytest.approx(0.25 * 0.2, rel=0.1)
