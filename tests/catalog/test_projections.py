"""Projections for models that are not here, and the advice on drives that rests on them."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import IDS, K3, copy_model, spawn

from k3tui import machine
from k3tui.catalog import speeds
from k3tui.catalog.projection import Projection, Rates, ReleaseCheckpoint, drafts_for
from k3tui.catalog.releases import RELEASES
from k3tui.diagnostics import drives
from k3tui.storage.placement import Disk, Placement, PlacementSolver
from k3tui.system import split_command
from k3tui.units import GB, MB, TB

RATES = Rates(disk=7 * GB, latency=1e-4, memory=50 * GB, arithmetic=1e12)
KIMI_K3 = ReleaseCheckpoint("kimi-k3")


@pytest.fixture(autouse=True)
def no_test_files(monkeypatch):
    monkeypatch.setattr(speeds, "measure_test_file", lambda *_: 7 * GB)


def token(budget, context=0, packed=False, drafts=None, **rates):
    return Projection(KIMI_K3, replace(RATES, **rates), packed, drafts).predict_token(
        budget, context
    )


# Qwen3.5 and 3.6 also store a vision encoder. test_full_shapes.py has their sizes.
@pytest.mark.parametrize("name", [name for name in RELEASES if not name.startswith("qwen3.")])
def test_a_release_s_shape_gives_its_published_size(name):
    checkpoint = ReleaseCheckpoint(name)
    spare_head = (
        2 * checkpoint.config.vocabulary * checkpoint.config.hidden
    )  # some store a tied one
    unused = RELEASES[name].shape.get("num_nextn_predict_layers", 0) / checkpoint.config.layers
    assert (
        0.98
        <= RELEASES[name].size / checkpoint.size - unused
        <= 1.02 + spare_head / checkpoint.size
    )


def test_a_streamed_token_takes_its_bytes_over_the_disk_s_speed():
    assert token(1.1 * GB).seconds == pytest.approx(137 / 7, rel=0.01)
    assert token(1.1 * GB, packed=True).seconds == pytest.approx(110 / 7, rel=0.01)


def test_prefetch_overlaps_the_experts_reads_with_a_pinned_trunk():
    disk, trunk = 25.8 / 7, 111 / 50
    assert (
        token(120 * GB, prefetch_accuracy=0).seconds
        > disk + trunk / 2
        > token(120 * GB).seconds
        > disk
    )


def test_a_long_context_adds_its_attention_though_the_disk_is_the_limit():
    short, long = token(32 * GB), token(32 * GB, 131_072)
    assert 7.25 * GB < long.trunk_bytes - short.trunk_bytes < 8 * GB  # the State's room
    assert long.seconds - short.seconds > 1.5 * 7.25 / 7


def test_an_indexer_leaves_only_its_scan_to_grow_with_the_context():
    def added(checkpoint):
        token = Projection(checkpoint, RATES, packed=False).predict_token
        return token(32 * GB, 131_072).compute_seconds - token(32 * GB, 2048).compute_seconds

    sparse = ReleaseCheckpoint("kimi-k3.1")
    assert sparse.size - KIMI_K3.size == 357_052_416
    assert added(sparse) == pytest.approx(added(KIMI_K3) * 4096 / 104_448, rel=0.1)


def test_drafts_are_counted_only_where_they_pay():
    drafts = drafts_for("kimi-k3")
    assert 1.25 < token(8 * GB).seconds / token(8 * GB, drafts=drafts).seconds < 1.6
    assert token(128 * GB, drafts=drafts, disk=GB) == token(128 * GB, disk=GB)


def test_a_prompt_reads_nearly_every_expert_once_a_chunk():
    """1,000 tokens in a row choose 96.8% of the 1,447 GB of experts."""
    projection = Projection(KIMI_K3, replace(RATES, arithmetic=1e14), packed=False)
    assert projection.prefill_seconds(8 * GB, 1000) == pytest.approx((111 + 1400) / 7, rel=0.01)
    assert projection.prefill_seconds(2 * GB, 1000) > 1.5 * (111 + 1400) / 7


def advice(*disks, present=None, budget=8 * GB):
    disks = [Disk(Path(str(n)), room, room, speed * GB) for n, (room, speed) in enumerate(disks)]
    return PlacementSolver(KIMI_K3, disks, RATES, present, 0 if present else 1.56 * TB).best(budget)


def test_a_small_fast_drive_gets_the_pack_and_a_crawling_one_nothing():
    best = advice((1.6 * TB, 3), (90 * GB, 7), (4 * TB, 0.05))
    assert best.shards == {0: 1} and best.pack == 1 and 2 not in best.mirrors


def test_shards_are_spread_when_no_drive_holds_them_and_stay_when_they_are_there():
    assert advice((TB, 3), (TB, 3)).shards == {0: 0.5, 1: 0.5}
    assert advice((TB, 3), (0.5 * TB, 3)) is None
    best = advice((TB, 3), (2 * TB, 3), present=Placement({0: 1.0}), budget=128 * GB)
    assert best.shards == {0: 1} and best.mirrors[1] > TB


def test_info_needs_no_download(cli):
    status, out, _ = cli("info", "kimi-k3", "--memory", "8GB", "--context", "100000")
    assert status == 0 and "137 GB: trunk 109 GB" in out and "projections" in out
    assert re.search(r"^ultra +2 GB +does not fit", out, re.MULTILINE)
    assert re.search(r"^--memory +8 GB +\d", out, re.MULTILINE)
    assert "should be 0 to 8,192" in cli("info", "smollm2", "--context", "9000").err


def test_the_doctor_s_commands_make_what_it_advises(cli, folder, tmp_path, monkeypatch):
    (usb := tmp_path / "usb").mkdir()
    monkeypatch.setattr(drives, "drive_of", lambda path: path.is_relative_to(usb))
    monkeypatch.setattr(drives, "measure_files", lambda *_: MB)
    monkeypatch.setattr(drives, "reserved_for_states", lambda _: 0)
    plan = Projection.plan  # the model is tiny, so it streams only in its smallest budget
    monkeypatch.setattr(Projection, "plan", lambda self, *_: plan(self, self.min_budget()))
    monkeypatch.setattr(machine, "available_memory", lambda: GB)

    def commands():
        lines = cli("doctor", folder, usb).out.split("Next:\n")[1].splitlines()
        return [split_command(line)[1:] for line in lines[:-1]]

    first = commands()
    assert ["mirror", str(folder), str(usb)] in first
    assert all(cli(*command).status == 0 for command in first)
    assert commands() == []
    assert "There is no folder" in cli("doctor", folder, "nowhere").err


@pytest.mark.parametrize(("hard", "enough"), [(1024, True), (150, False)])
def test_a_low_limit_on_open_files_is_raised_or_costs_a_notice(tmp_path, hard, enough):
    resource = pytest.importorskip("resource", reason="Windows has no such limit")
    mirror = copy_model(K3, tmp_path / "usb")
    process = spawn(
        *("run", K3, "--ids", IDS, "--gen", "1", "--mirror", mirror),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (24, hard)),
    )
    _, err = process.communicate()
    assert process.returncode == 0 and ("ulimit -Hn" not in err) == enough
