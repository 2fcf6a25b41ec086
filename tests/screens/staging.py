"""A machine that is always the same, for snapshots. The engine is real, and its clock is not."""

import json
import re
import shutil
import threading
import time
from dataclasses import replace
from itertools import count
from types import SimpleNamespace

from helpers import DEMO, arrays_of, edit_config

from k3tui import machine, model
from k3tui.catalog.shard_writer import write_shard
from k3tui.engine.engine import Engine
from k3tui.engine.perf.rates import Rates
from k3tui.scheduler.speculative import Speculator
from k3tui.sessions.store import Summary
from k3tui.units import GB, MB
from k3tui.widgets.readings import Monitor

DISK, MEMORY = 40 * MB, 400 * MB  # bytes a second


def write_deep_model(folder):
    """The demo with K3's 93 layers: its own first, and then its next four over and over."""
    folder.mkdir()
    for name in (
        "config.json",
        "generation_config.json",
        "tiktoken.model",
        "tokenizer_config.json",
    ):
        shutil.copyfile(DEMO / name, folder / name)
    sources, arrays = [0, *[1, 2, 3, 4] * 23], {}
    for shard in DEMO.glob("*.safetensors"):
        for name, array in arrays_of(shard).items():
            if layer := re.search(r"\.layers\.(\d+)\.", name):
                copies = (n for n, source in enumerate(sources) if source == int(layer[1]))
                arrays |= {name.replace(layer[0], f".layers.{n}."): array for n in copies}
            else:
                arrays[name] = array
    write_shard(folder / "model.safetensors", arrays)
    attention = json.loads((DEMO / "config.json").read_text())["text_config"]["linear_attn_config"]
    attention["kda_layers"] = [n for n in range(1, 94) if n % 4]
    attention["full_attn_layers"] = list(range(4, 94, 4))
    edit_config(folder, num_hidden_layers=93, attn_res_block_size=12, linear_attn_config=attention)
    return folder


class Stage:
    """Each sweep takes the time that its plan would at fixed rates. `progress` is a sweep's."""

    def __init__(self, monkeypatch):
        self.seconds = self._read = self._waited = 0
        self.progress = None
        self._fix_machine(monkeypatch)
        self._fix_engine(monkeypatch)
        self._sample_every_sweep(monkeypatch)

    def _fix_machine(self, monkeypatch):
        facts = {"available_memory": 7 * GB, "total_memory": 8 * GB, "rss": 90 * MB}
        for name, fact in (facts | {"usable_cores": 2}).items():
            monkeypatch.setattr(machine, name, lambda fact=fact: fact)
        rates = Rates(DISK, 1e-4, MEMORY, GB)
        monkeypatch.setattr(model, "try_machine", lambda *_: rates)
        monkeypatch.setattr("k3tui.storage.opening.open_demo", lambda *_: DEMO)
        for learning in ("observe", "observe_routing"):
            monkeypatch.setattr(model.CostModel, learning, lambda *_: None)
        monkeypatch.setattr("k3tui.library.entries.known_models", dict)
        monkeypatch.setattr("k3tui.library.entries.free_space", lambda _: 100 * GB)
        monkeypatch.setattr("k3tui.library.tasks.Tasks.predict", lambda *_: None)
        monkeypatch.setattr("k3tui.widgets.load.LoadMeter.busy_share", lambda _: 0)
        monkeypatch.setattr(Summary, "when", "2026-01-01 09:00")
        monkeypatch.setattr("k3tui.sessions.conversation.new_seed", count(2).__next__)
        monkeypatch.setattr("k3tui.widgets.notices.Notices._count_down", lambda _: None)
        clock = SimpleNamespace(
            monotonic=lambda: self.seconds,
            time=lambda: 9 * 3600 + self.seconds,
            localtime=time.gmtime,
            strftime=time.strftime,
        )
        for module in ("scheduler.progress", "sessions.replies", "widgets.transcript.transcript"):
            monkeypatch.setattr(f"k3tui.{module}.time", clock)

    def _fix_engine(self, monkeypatch):
        real_sweep, real_status = Engine.sweep, Engine.status

        def sweep(engine, runs, *rest):
            swept = yield from real_sweep(engine, runs, *rest)
            uneven = 1 + len(runs[0].state.ids) * 7 % 5 / 20
            read = engine.trunk.size - engine.plan.pinned_bytes
            compute = engine.trunk.size / MEMORY
            waited = max(uneven * read / DISK - compute, 0)
            self.seconds += compute + waited
            self._read += read
            self._waited += waited
            counts = {"bytes_read": read, "expert_hits": 1, "expert_misses": 3, "steady": True}
            return replace(swept, seconds=compute + waited, disk_wait_seconds=waited, **counts)

        def status(engine):
            real, counts = real_status(engine), (self._read, 0, int(self._waited * 1e9))
            names = ("trunk_bytes", "expert_bytes", "disk_wait_ns")
            counters = real.counters._replace(**dict(zip(names, counts, strict=True)))
            cached = engine.plan.cache_bytes * bool(self.seconds)
            return replace(real, counters=counters, cached_bytes=cached, progress=self.progress)

        monkeypatch.setattr(Engine, "sweep", sweep)
        monkeypatch.setattr(Engine, "status", status)
        monkeypatch.setattr(Engine, "_progress", lambda _: None)
        monkeypatch.setattr(Engine, "_preload_more", lambda *_: None)  # it reads at its own pace
        monkeypatch.setattr(Speculator, "add_drafts", lambda *_: ())

    def _sample_every_sweep(self, monkeypatch):
        """And not whenever the screen happens to look."""
        real_observe, real_read, lock = Monitor.observe, Monitor.read, threading.Lock()

        def observe(monitor, event):
            with lock:
                real_observe(monitor, event)
                real_read(monitor)

        def read(monitor):
            with lock:
                return real_read(monitor)

        monkeypatch.setattr(Monitor, "observe", observe)
        monkeypatch.setattr(Monitor, "read", read)
