"""Plans, budgets, and the limits of the machine."""

import gc
import itertools
import json
import math
import re
import shutil
import tempfile
from pathlib import Path

import psutil
import pytest
from helpers import DEMO, IDS, K3, LINEAR, PROMPT, QWEN3, Outcome, spawn
from platforms import skip_without_holes

from k3tui import Budget, Job, Model, Token, generate, machine
from k3tui.checkpoint import layout
from k3tui.checkpoint.config import read_config
from k3tui.engine import memory
from k3tui.engine.memory import BatchShape
from k3tui.engine.plan import spread
from k3tui.engine.presets import PRESETS
from k3tui.errors import BudgetError, UsageError
from k3tui.units import GB, MB


def test_a_larger_budget_only_adds_to_what_is_pinned(k3):
    planner = k3.engine.planner
    rooms = range(planner.floor, planner.floor + planner.trunk_bytes + planner.expert_bytes, 99_991)
    plans = [planner.plan(room) for room in rooms]
    for room, plan, larger in zip(rooms, plans, plans[1:], strict=False):
        assert plan.size <= room
        assert all(a <= b for a, b in zip(plan.pinned_tiles, larger.pinned_tiles, strict=True))
        assert sum(0 < share < 1 for share in plan.pinned_shares) <= 1
        assert not plan.cache_bytes or not plan.streamed_layers
    assert (plans[0].pinned_bytes, plans[-1].streamed_layers) == (0, 0)


@pytest.mark.parametrize("count", [4, 12, 31, 47])
def test_pinned_layers_are_spread_through_the_depth(count):
    assert sorted(spread(94)) == list(range(94))
    pinned = sorted(spread(94)[:count])
    assert max(b - a for a, b in itertools.pairwise([*pinned, 94])) <= 2 * 94 / count


def test_shards_on_two_drives_get_a_ring_that_reaches_both(folder, baseline, monkeypatch):
    monkeypatch.setattr("k3tui.engine.plan.RING_TILES", 8)
    if not Path("/dev/shm").is_dir() or Path("/dev/shm").stat().st_dev == folder.stat().st_dev:
        pytest.skip("needs /dev/shm as a second drive")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as drive:
        for shard in sorted(folder.glob("*.safetensors"))[::2]:
            shard.symlink_to(shutil.move(shard, drive))
        with Model(folder, budget="ultra") as spread_out, Model(K3, budget="ultra") as together:
            assert Outcome(spread_out).bits == baseline.bits
            rings = [model.engine.plan.ring_bytes for model in (together, spread_out)]
            assert rings[0] < together.engine.planner.trunk_bytes / 13 < rings[1]


def test_a_small_model_has_scaled_presets(k3):
    estimates = k3.estimate_presets()
    trunk = k3.sizes().pinnable
    shares = [each.plan.pinned_bytes / trunk for each in estimates]
    assert shares[:6] == pytest.approx([0, 0.25, 0.5, 0.75, 1, 1], abs=0.01)
    assert [bool(each.plan.cache_bytes) for each in estimates] == [False] * 5 + [True] * 2
    assert not any(each.refusal for each in estimates)


def test_only_a_cached_expert_is_a_hit():
    counts = {}
    for preset in ("server", "max"):
        with Model(K3, budget=preset) as model:
            Outcome(model)
            sweeps = Outcome(model).sweeps
            counts[preset] = [
                sum(s.expert_hits for s in sweeps),
                sum(s.expert_misses for s in sweeps),
            ]
    assert counts["server"] == counts["max"][::-1]
    assert counts["server"][0] == 0 < counts["server"][1]


def test_a_hundred_alternatives_for_each_token_stay_in_the_budget(tmp_path):
    ids = ",".join([IDS] * 300)
    flags = ("--gen", 0, "--logprobs", 100, "--out", tmp_path / "out", "--memory", "150MB")
    process = spawn("run", LINEAR, "--ids", ids, *flags)
    said = process.stderr.read()
    assert process.wait() == 0 and (tmp_path / "out").stat().st_size > 15 * MB
    assert float(re.search(r"peak RSS ([\d.]+) MB", said)[1]) < 150


def test_the_minimum_budget_that_is_named_works_and_holds(tmp_path):
    """The prompt is long enough that it must be cut into chunks to fit."""
    refused = spawn("run", K3, "--ids", IDS, "--memory", "20MB")
    minimum = re.search(r"least that works is ([\d.]+) GB", refused.communicate()[1])[1]
    assert refused.returncode == 2
    ids = ",".join([IDS] * 400)
    process = spawn("run", K3, "--ids", ids, "--memory", minimum, "--out", tmp_path / "out")
    assert process.wait() == 0, process.stderr.read()
    result = json.loads((tmp_path / "out").read_text())
    assert result["peak_rss_bytes"] <= float(minimum) * GB
    assert sum(sweep["positions"] > 8 for sweep in result["sweeps"]) > 1


def test_a_growing_context_unpins_layers_and_then_stops_with_its_work_kept(monkeypatch):
    monkeypatch.setattr(machine, "rss", lambda: 50 * MB)
    with Model(DEMO) as model:
        engine = model.engine
        need = engine.account.beside_weights(BatchShape()) + engine.planner.floor
        model.set_budget(Budget(need + 3 * MB))
        state, pinned = model.new_state(), []
        with pytest.raises(BudgetError, match=r"context of [\d,]+ tokens: the least that works"):
            for _ in range(40):
                Outcome(model, PROMPT * 20, 1, state=state, chunk=16)
                pinned.append(engine.plan.pinned_bytes)
        assert pinned[0] > pinned[-1] == 0
        computed, waiting = state.computed, state.pending
        model.set_budget("auto")
        assert Outcome(model, [], 1, state=state).positions == waiting
        assert computed > 500


def test_auto_gives_memory_back_when_the_machine_runs_short(monkeypatch, baseline):
    monkeypatch.setattr(memory, "_REVIEW_SECONDS", 0)
    with Model(K3) as model:
        pinned = []

        def squeeze(event):
            if isinstance(event, Token):
                pinned.append(model.engine.status().plan.pinned_layers)
                monkeypatch.setattr(machine, "available_memory", lambda: 200 * MB)

        assert Outcome(model, on_event=squeeze).bits == baseline.bits
    assert (pinned[0], pinned[-1]) == (13, 0)


@pytest.mark.parametrize(("total", "free", "cap"), [(24, 2, 1.6), (8, 6, 5), (64, 60, 53.6)])
def test_auto_takes_most_of_what_is_free_however_little_that_is(total, free, cap, monkeypatch):
    monkeypatch.setattr(machine, "total_memory", lambda: total * GB)
    monkeypatch.setattr(memory, "attainable", lambda: free * GB)
    with Model(K3) as model:
        assert model.engine.status().ceiling == pytest.approx(cap * GB)


def test_a_budget_of_the_wrong_type_says_how_to_write_one(k3):
    for attempt in (
        lambda: Budget("1GB"),
        lambda: Budget(cache=-1),
        lambda: Model(K3, budget=300_000_000),
        lambda: k3.set_budget(None),
    ):
        with pytest.raises(UsageError, match=r"Write 1 GB as Budget"):
            attempt()


def test_qwen3_32b_streams_on_a_laptop(tmp_path):
    """The checkpoint's 65 GB are holes in a sparse file."""
    skip_without_holes(tmp_path)
    config = json.loads((QWEN3 / "config.json").read_text()) | {
        "num_hidden_layers": 64,
        "hidden_size": 5120,
        "intermediate_size": 25600,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "vocab_size": 151936,
        "max_position_embeddings": 40960,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    c, header, end = read_config(tmp_path / "config.json"), {}, 0
    weights = [w for layer in range(64) for w in layout.layer_weights(c, layer, 0)]
    embedding = layout.Weight("", c.names.embedding, (c.vocabulary, c.hidden))
    for _, name, shape in [*weights, *layout.head_weights(c), embedding]:
        offsets = [end, end := end + 2 * math.prod(shape)]
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": offsets}
    with (tmp_path / "model.safetensors").open("wb") as file:
        text = json.dumps(header).encode()
        file.truncate(file.write(len(text).to_bytes(8, "little") + text) + end)

    with Model(tmp_path, budget="ultra", allow_zeros=True) as model:
        assert model.checkpoint.size == pytest.approx(65.5 * GB, rel=0.01)
        short, long = (model.engine.preview("laptop", 1, n)[0] for n in (1, 4096))
        assert 6 * GB > short.pinned_bytes + machine.rss() > 5.5 * GB
        assert short.pinned_bytes - long.pinned_bytes == pytest.approx(2 * GB, rel=0.1)
        assert model.engine.largest_chunk(4096) > 500


def test_a_budget_that_the_machine_cannot_hold_is_refused(k3, monkeypatch):
    monkeypatch.setattr(machine, "available_memory", lambda: MB)
    with pytest.raises(BudgetError, match=r"8 GB would take .* this machine has"):
        k3.set_budget(Budget(8 * GB))
    assert k3.engine.status().budget.name == "auto"


def test_a_cut_below_what_the_running_sweep_needs_waits_for_its_end(k3, lockstep, monkeypatch):
    monkeypatch.setattr(machine, "rss", lambda: 50 * MB)
    waited, prompt = [], PROMPT * 150
    with Model(K3) as model:
        needed = model.engine.account.beside_weights(BatchShape(context=2048))
        cut = Budget(needed + model.engine.planner.floor + 3 * MB)

        def on_event(event):
            if getattr(event, "layer", 0) >= 1 and event.positions > 1:
                model.set_budget(cut)
                waited.append(model.engine.status().waiting)

        run = Outcome(model, prompt, 2, on_event=on_event)
        assert any(waited) and not model.engine.status().waiting
    assert run.bits == Outcome(k3, prompt, 2).bits


def test_switching_presets_leaks_no_files_or_threads():
    def census():
        gc.collect()
        return psutil.Process().num_fds(), psutil.Process().num_threads()

    before = census()
    with Model(K3) as model:
        presets, counts = itertools.cycle(PRESETS), []
        for event in generate(Job(model, PROMPT, max_tokens=30, stop_ids=())):
            if isinstance(event, Token):
                model.set_budget(next(presets))
                counts.append(psutil.Process().num_fds())
    assert min(counts[-10:]) == min(counts[:10])  # a replan has a file of /proc open for a moment
    assert all(now <= then for now, then in zip(census(), before, strict=True))


CGROUPS = {
    "version 2, on a parent": {
        "proc/self/cgroup": "0::/a/b",
        "sys/fs/cgroup/a/b/memory.max": "max",
        "sys/fs/cgroup/a/b/cpu.max": "max 100000",
        "sys/fs/cgroup/a/memory.max": "900000000",
        "sys/fs/cgroup/a/memory.current": "500000000",
        "sys/fs/cgroup/a/memory.stat": "anon 400000000\ninactive_file 100000000",
        "sys/fs/cgroup/a/cpu.max": "50000 100000",
    },
    "version 1, in a container": {
        "proc/self/cgroup": "4:memory:/docker/x\n3:cpu,cpuacct:/docker/x",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": "900000000",
        "sys/fs/cgroup/memory/memory.usage_in_bytes": "500000000",
        "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 100000000",
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "100000",
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
    },
}


@pytest.mark.parametrize("files", CGROUPS.values(), ids=CGROUPS)
def test_cgroup_limits(files, tmp_path, monkeypatch):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(machine, "ROOT", tmp_path)
    assert (machine.total_memory(), machine.available_memory()) == (900 * MB, 500 * MB)
    assert machine.usable_cores() == 1
