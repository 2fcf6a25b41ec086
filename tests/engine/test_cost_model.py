"""The cost model's predictions follow from the rates. No clock is read here."""

from dataclasses import replace
from itertools import pairwise
from random import Random

import numpy as np
import pytest
from helpers import K31, LINEAR, LLAMA, PROMPT, Outcome

from k3tui import Model, Sweep
from k3tui.catalog.projection import ReleaseCheckpoint
from k3tui.engine.memory import largest_fitting
from k3tui.engine.perf.bandwidth import DriveBandwidth, bandwidth_of
from k3tui.engine.perf.cost_model import CostModel, Drafts
from k3tui.engine.perf.rates import Rates
from k3tui.engine.plan import Planner
from k3tui.engine.sweeps import pairs
from k3tui.engine.trunk import cut_trunk


@pytest.fixture(params=[LINEAR, LLAMA], ids=lambda folder: folder.name)
def model(request):
    with Model(request.param) as model:
        model.cost_model.rates = Rates(disk=1e9, latency=0, memory=1e10, arithmetic=1e11)
        yield model


def test_attention_grows_with_the_square_of_a_prompt(model):
    assert 30 < model.predict_seconds(16_000) / model.predict_seconds(2000) < 64


def test_a_long_context_slows_a_prompt_and_a_token(model):
    assert model.predict_seconds(100, 16_000) > 5 * model.predict_seconds(100)
    assert model.predict_decoding(2, 16_000) > 5 * model.predict_decoding(2, 0)


def test_chunks_add_up_to_the_whole_prompt(model, monkeypatch):
    whole = model.predict_seconds(16_000, 500)
    monkeypatch.setattr(model.engine, "largest_chunk", lambda _: 3000)
    assert model.predict_seconds(16_000, 500) == pytest.approx(whole, rel=0.01)


def test_a_long_sweep_corrects_attention_and_leaves_the_other_rates(model):
    short = model.predict_seconds(4)
    seen = pairs(model.config, 16_000, 0)
    model.cost_model.observe(Sweep(16_000, 40.0, 0, 0, steady=True, attended=seen.attended))
    assert model.predict_seconds(16_000) == pytest.approx(40, rel=0.1)
    assert model.predict_seconds(4) == pytest.approx(short, rel=0.2)


def test_sweeps_count_what_they_attend_to(k3):
    assert [sweep.attended for sweep in Outcome(k3, PROMPT, 3).sweeps] == [78, 13, 14]
    with Model(K31) as model:  # it picks 8
        seen = [(sweep.attended, sweep.scanned) for sweep in Outcome(model, PROMPT, 2).sweeps]
    assert seen == [(36 + 4 * 8, 9 + 10 + 11 + 12), (8, 13)]


def test_preset_estimates_follow_the_context_and_refuse_one_that_does_not_fit(model):
    short, long = model.estimate_presets(0), model.estimate_presets(16_000)
    assert all(
        b.prediction.seconds > a.prediction.seconds for a, b in zip(short, long, strict=True)
    )
    assert not short[0].refusal and "context" in model.estimate_presets(10**8)[0].refusal


@pytest.mark.parametrize(
    ("layers", "near", "far"),
    [
        ([{0b01: 1}, {0b01: 1}], 0.75, 0.75),  # the slow drive holds nothing
        ([{0b11: 1}, {0b11: 1}], 1, 1),  # a whole mirror
        ([{0b01: 9, 0b11: 1}], 0.75 / 0.9, 0.75 / 0.9),  # one that is too small to keep busy
        ([{0b01: 3}, {0b10: 1}], 0.5, 1),  # layers take turns
    ],
)
def test_drives_add_up_as_far_as_they_hold_what_is_wanted(layers, near, far):
    assert bandwidth_of([3, 1], layers, layers) == pytest.approx((near, far, near))


def random_rates(random):
    """Any machine, even one whose memory seemed faster while it read, as under a changing load."""
    memory = 10 ** random.uniform(9.5, 11)
    disk = memory * 10 ** random.uniform(-1.5, 0.3)
    near = random.choice([1, random.uniform(0.3, 1)])
    return Rates(
        disk=disk,
        latency=random.choice([0, 1e-4, 2e-3]),
        memory=memory,
        arithmetic=memory * random.uniform(2, 30),
        memory_while_reading=memory * random.choice([0, 0.4, 0.9, 2]),
        expert_disk=disk * random.choice([0, 0.3, 1]),
        prefetch_accuracy=random.uniform(0, 1.5),
        bandwidth=DriveBandwidth(near, random.uniform(near, 1), near),
    )


def rooms_around_changes(planner, random):
    """Rooms at random, with the bytes on either side of each change of the ring among them."""
    whole = planner.floor + planner.trunk_bytes
    rooms = [random.randint(planner.floor, whole) for _ in range(12)]
    rooms += [whole - int(planner.trunk_bytes * random.random() ** 3) for _ in range(12)]
    rooms += [whole + int(planner.expert_bytes * random.random() ** 3) for _ in range(8)]
    rooms = sorted({*rooms, planner.floor, whole, whole + planner.expert_bytes})
    for low, high in list(pairwise(rooms)):
        ring = planner.plan(low).ring_bytes
        if planner.plan(high).ring_bytes != ring:
            same = largest_fitting(high - low, lambda n: planner.plan(low + n).ring_bytes == ring)  # noqa: B023
            rooms += [low + same, low + same + 1]
    return sorted(rooms)


@pytest.mark.parametrize(
    ("name", "drives", "drafting"),
    [
        ("smollm2-1.7b", 1, False),
        ("qwen3-8b", 1, False),
        ("qwen3-8b", 2, True),
        ("granite", 1, False),
        ("gpt-oss-20b", 1, False),
        ("kimi-linear", 1, True),
        ("kimi-k3", 1, False),
        ("kimi-k3", 2, True),
    ],
)
def test_on_any_machine_more_memory_is_never_predicted_slower(name, drives, drafting, rounds):
    random = Random(f"{name} {drives}")
    checkpoint = ReleaseCheckpoint(name, 13 if drafting else None)
    tiles = trunk = cut_trunk(checkpoint)
    if drafting:  # its first layer stands in for a draft model
        layer = trunk.layer_tiles[0]
        cut = {key: getattr(trunk, key)[: layer.stop] for key in ("spans", "packed")}
        matrices = [matrix for matrix in trunk.matrices if matrix.layer == 0]
        tiles = trunk.followed_by(replace(trunk, matrices=matrices, **cut))
    spread = tiles.spans.copy()
    spread[:, 0] = np.arange(len(spread)) % drives
    planner = Planner(checkpoint, replace(tiles, spans=spread), range(drives))
    plans = [planner.plan(room) for room in rooms_around_changes(planner, random)]
    assert all(a.pinned_bytes <= b.pinned_bytes for a, b in pairwise(plans))

    for _ in range(rounds(3)):
        cost_model = CostModel(checkpoint, trunk, random_rates(random), planner)
        if drafting:
            cost_model.drafts = Drafts(lambda: [0.8, 0.5], tiles.size - trunk.size)
        context = random.choice([0, 4000])
        times = [cost_model.predict_token(plan, context).seconds for plan in plans]
        assert all(later <= earlier * (1 + 1e-9) for earlier, later in pairwise(times))
        assert times[-1] < times[0] or cost_model.rates.disk > cost_model.rates.memory / 4


def test_a_rate_from_a_busy_time_gives_way_to_a_newer_one(model):
    cost_model = model.cost_model
    for _ in range(20):
        cost_model.observe(Sweep(1, 1.0, 0, 0, steady=True))
    for _ in range(40):
        cost_model.observe(Sweep(1, 0.01, 0, cost_model.token_bytes, 0.001, steady=True))
    assert model.estimate_preset("max").prediction.seconds < 0.02


def test_an_estimator_s_figures_do_not_move_with_later_sweeps(model):
    before = model.estimate_preset("max")
    estimator = model.estimator()
    model.cost_model.observe(Sweep(1, 1.0, 0, 0, steady=True))
    assert estimator.estimate("max").prediction == before.prediction
    assert model.estimate_preset("max").prediction.seconds > 0.5
