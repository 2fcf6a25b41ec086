"""The panel's figures, against what the engine did."""

import ctypes
import mmap
import os
import sys
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from driving import drive, new_app, on_screen, sees, send
from helpers import K3, LLAMA, Outcome, copy_model, wait_until

from k3tui import Model, Progress, Sweep
from k3tui.app import K3App
from k3tui.config import Settings
from k3tui.engine.engine import Engine
from k3tui.engine.native import lib
from k3tui.screens.controller import Controller
from k3tui.widgets.load import CpuSeconds, LoadMeter
from k3tui.widgets.readings import DriveReading, Monitor


@pytest.fixture(autouse=True)
def short_samples(monkeypatch):
    monkeypatch.setattr("k3tui.widgets.readings._MIN_SAMPLE_SECONDS", 1e-6)


def test_nothing_is_shown_before_it_is_measured(k3):
    r = Monitor(k3).read()
    assert r.seconds_per_token is r.read_speed is r.disk_wait is r.expert_hits is None
    assert not (r.limit or r.token_times or r.read_speeds or any(r.filled)) and all(r.planned)


def test_the_figures_add_up_to_the_sweeps_and_to_the_memory_in_use():
    with Model(K3, budget="laptop") as model:
        monitor = Monitor(model)
        sweeps = [event for event in Outcome(model).events if isinstance(event, Sweep)]
        for sweep in sweeps:
            monitor.observe(sweep)
        r, seconds = monitor.read(), sum(sweep.seconds for sweep in sweeps)
        counters = model.engine.status().counters  # reading ahead goes on between sweeps, and after
        least, most = (
            sum(s.bytes_read for s in sweeps),
            counters.trunk_bytes + counters.expert_bytes,
        )
        assert 0 < least <= round(r.read_speed * seconds) <= most
        assert r.disk_wait == round(sum(s.disk_wait_seconds for s in sweeps) / seconds, 2)
        assert r.token_times == tuple(s.seconds / s.tokens for s in sweeps[1:])
        assert sum(r.memory) == r.rss and r.memory[0] == model.engine.plan.pinned_bytes > 0
        assert monitor.read().read_speeds == r.read_speeds  # nothing has run since


@pytest.mark.parametrize(
    ("wait", "said"),
    [(0.8, "The disk is the limit"), (0.2, "Disk and compute both"), (0.01, "Compute is the")],
)
def test_the_limit_is_named_from_the_disk_wait(wait, said):
    with Model(K3, budget="ultra") as model:
        monitor = Monitor(model)
        Outcome(model)
        monitor.observe(Sweep(1, model.engine.status().counters.disk_wait_ns / 1e9 / wait, 0, 0))
        assert monitor.read().limit.startswith(said)


@pytest.mark.parametrize(
    ("budget", "awaited"),
    [("ultra", "streamed layers"), ("laptop", "streamed layers"), ("max", "layers to be")],
)
def test_what_compute_waits_for_agrees_with_the_plan(budget, awaited, monkeypatch):
    with Model(LLAMA, budget=budget) as model:
        monitor = Monitor(model)
        status = model.engine.status()
        counters = status.counters._replace(trunk_bytes=1000, disk_wait_ns=10**9)
        waiting = replace(status, counters=counters, progress=Progress(1, 0, 0, 1.0))
        monkeypatch.setattr(model.engine, "status", lambda: waiting)
        assert monitor.read().limit.startswith(
            f"The disk is the limit: compute waits for {awaited}"
        )


def test_a_limit_does_not_outlast_its_plan_or_its_work():
    with Model(K3, budget="ultra") as model:
        monitor = Monitor(model)
        monitor.observe(Outcome(model).sweeps[0])
        assert monitor.read().limit
        model.set_budget("max")
        wait_until(lambda: not model.engine.plan.streamed_layers)
        r = monitor.read()
        assert (r.limit, r.disk_wait, r.expert_hits) == ("", None, None)

        monitor.observe(Outcome(model).sweeps[0])
        assert monitor.read().limit
        model.engine.preload()  # as an idle Scheduler does
        r = monitor.read()
        assert (r.limit, r.disk_wait, r.read_speed) == ("", None, 0) and len(r.disk_waits) == 2


def resident_bytes(array):
    pages = np.zeros(-(-array.nbytes // mmap.PAGESIZE), np.uint8)
    address, found = (ctypes.c_void_p(each.ctypes.data) for each in (array, pages))
    assert ctypes.CDLL(None).mincore(address, ctypes.c_size_t(array.nbytes), found) == 0
    return mmap.PAGESIZE * int((pages & 1).sum())


@pytest.mark.skipif(sys.platform != "linux", reason="it asks Linux which pages are resident")
@pytest.mark.parametrize("folder", [K3, LLAMA], ids=lambda folder: folder.name)
def test_states_are_the_pages_that_a_prefill_has_written_so_far(folder, monkeypatch):
    real_run = Engine._run_until_paused
    seen = []

    def run_one_step(engine, runs, logits):
        lib.k3_pause(engine._handle.pointer, True)
        paused = real_run(engine, runs, logits)
        (state,) = engine.account._live()
        seen.append((engine.status().state_bytes, sum(map(resident_bytes, state.memory))))
        return paused

    monkeypatch.setattr(Engine, "_run_until_paused", run_one_step)
    with Model(folder) as model:
        Outcome(model, range(200), 1)
        layers = model.config.layers
    shown = [size for size, _ in seen]
    assert shown == sorted(shown) and shown[0] == 0 and len(set(shown)) > layers
    one_layer = max(b - a for a, b in pairwise(shown))
    for size, resident in seen:
        assert 0 <= resident - size <= one_layer + layers * mmap.PAGESIZE
    assert seen[-1][1] - seen[-1][0] < layers * mmap.PAGESIZE


def test_the_machine_is_busy_while_others_take_a_third_and_until_they_take_under_a_quarter():
    meter = LoadMeter()
    others = np.cumsum([0] + [0.3] * 4 + [0.9] * 4 + [0.3] * 4 + [0.1] * 4)
    shares = []
    for second, taken in enumerate(others):
        meter.add(CpuSeconds(second, taken))
        shares.append(meter.share)
    assert shares[4::4] == pytest.approx([0, 0.9, 0.3, 0])


def test_a_dense_model_in_memory_shows_no_experts_and_no_disk_graphs():
    async def script(pilot, main):
        await sees(pilot, "Nothing is streamed")
        screen = on_screen(pilot.app)
        assert f"0 of {main.controller.model.config.context:,}" in screen and "RSS" in screen
        assert not any(word in screen for word in ("Experts", "Disk wait", "Tokens a sweep"))
        main.controller.set_preset("ultra")
        await sees(pilot, "100%┤")
        assert "Experts" not in on_screen(pilot.app)

    drive(script, new_app(LLAMA))


def test_each_drive_has_a_row_and_a_lost_one_says_so(tmp_path):
    home, mirror = (copy_model(K3, tmp_path / drive / "k3") for drive in ("ssd", "usb"))

    async def script(pilot, main):
        await send(pilot, "1 2 3")
        await sees(pilot, "usb/k3")
        assert "lost" not in on_screen(pilot.app)
        for shard in mirror.glob("*.safetensors"):
            os.truncate(shard, 0)
        await send(pilot, "4")
        await sees(pilot, " lost │")

    with Model(home, budget="ultra", mirrors=[mirror]) as model:
        monitor = Monitor(model)
        monitor.observe(Outcome(model).sweeps[0])
        assert [drive.speed > 0 for drive in monitor.read().drives] == [True, True]
    settings = Settings(preset="ultra", max_tokens=3)
    drive(script, K3App(Controller(settings, mirrors=[mirror]), str(home)))


@pytest.mark.parametrize("size", [(80, 24), (114, 30)])
def test_93_layers_have_a_cell_each_and_six_drives_fit(size):
    async def script(pilot, main):
        filled = (1,) * 30 + (0.5,) + (0,) * 63
        drives = tuple(DriveReading(f"drive{n}", 1e9, 0.5, False) for n in range(6))
        r = replace(main.controller.monitor.read(), filled=filled, planned=filled, drives=drives)
        main.panel.show(replace(r, layer=40, expert_hits=0.5), 0)
        lines, (width, height) = main.panel.lines, main.panel.size
        cells = "".join(c for line in lines for c in line.plain if c in "■◧□▶")
        assert cells.startswith("■" * 30 + "◧" + "□" * 9 + "▶" + "□" * 53)
        assert len(lines) <= height and max(line.cell_length for line in lines) == width

    drive(script, new_app(), size)
