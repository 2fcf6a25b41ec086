"""The dial's rows, stops and advice, for a model of full size on a machine with 8 GB."""

from itertools import pairwise

import pytest
from full_shapes import Published

from k3tui import Budget, Model, machine
from k3tui.catalog.releases import RELEASES
from k3tui.engine.perf.rates import Rates
from k3tui.screens.budgets import BudgetChoices
from k3tui.units import GB, MB, format_time


@pytest.fixture(scope="module")
def choices(tmp_path_factory):
    """For the shape of gpt-oss-20b, which takes 13 GB."""
    home = tmp_path_factory.mktemp("budgets")
    folder = Published(RELEASES["gpt-oss-20b"].shape).write_sparse(home / "model")
    facts = {"total_memory": 8 * GB, "available_memory": 7 * GB, "rss": 100 * MB}
    rates = Rates(disk=2 * GB, latency=1e-4, memory=20 * GB, arithmetic=2e11)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("K3TUI_HOME", str(home))
        patch.setattr("k3tui.model.try_machine", lambda *_: rates)
        for name, size in facts.items():
            patch.setattr(machine, name, lambda size=size: size)
        with Model(folder, allow_zeros=True) as model:
            yield BudgetChoices(model, 100)


def test_presets_that_do_the_same_share_a_row_and_no_row_or_stop_is_slower_than_the_last(choices):
    assert [row.label for row in choices.rows] == ["ultra", "laptop", "auto", "desktop to max"]
    for estimates in ([row.estimate for row in choices.rows], choices.stops):
        times = [estimate.prediction.seconds for estimate in estimates]
        assert all(later <= earlier for earlier, later in pairwise(times))
        assert times[-1] < times[0] / 4


def test_a_size_has_one_estimate_by_whatever_name(choices):
    assert choices.estimate(Budget(6 * GB)).prediction == choices.estimate("laptop").prediction


def test_auto_keeps_its_estimate_when_free_memory_changes(choices, monkeypatch):
    monkeypatch.setattr("k3tui.engine.memory.MemoryAccount.cap", lambda *_: GB)
    assert choices.estimate("auto") in [row.estimate for row in choices.rows]


def test_the_stops_go_from_the_least_that_works_to_beyond_the_machine(choices):
    least, whole = choices.stops[0], choices.stops[-1]
    assert not least.refusal and not least.plan.pinned_layers
    assert whole.refusal and not whole.too_small and whole.plan == choices.estimate("max").plan
    assert choices.next_stop(least, -1) is choices.next_stop(whole, 1) is None
    assert choices.estimate(Budget(100 * MB)).too_small


def test_advice_names_only_what_would_be_faster(choices):
    ultra, auto, whole = choices.estimate("ultra"), choices.estimate("auto"), choices.stops[-1]
    time = format_time(auto.prediction.seconds)
    assert choices.advise(ultra, disk_bound=False) == [f"auto fits, and should take {time}."]
    assert "k3tui pack" in choices.advise(ultra, disk_bound=True)[1]
    time = format_time(whole.prediction.seconds)
    beyond = f"Beyond this machine, {whole.preset} would take {time}."
    assert choices.advise(auto, disk_bound=False) == [beyond]
    assert choices.advise(whole, disk_bound=True) == []
