"""The dial and the panel for a model far larger than the machine, at two sizes of terminal."""

import pytest
from driving import drive, sees, until
from full_shapes import Published
from pytest_textual_snapshot import SVGImageExtension
from staging import Stage

from k3tui.app import K3App
from k3tui.catalog.releases import RELEASES
from k3tui.config import Settings
from k3tui.engine.engine import Engine
from k3tui.engine.perf.rates import Rates
from k3tui.screens.controller import Controller
from k3tui.units import GB
from k3tui.widgets.load import LoadMeter


@pytest.mark.slow
def test_a_busy_machine_and_a_preset_beyond_it(snapshot, monkeypatch, tmp_path):
    Stage(monkeypatch)
    monkeypatch.setattr("k3tui.model.try_machine", lambda *_: Rates(3 * GB, 1e-4, 30 * GB, 3e11))
    monkeypatch.setattr(Engine, "_preload_more", lambda *_: None)
    monkeypatch.setattr(LoadMeter, "busy_share", lambda _: 0.8)
    folder = Published(RELEASES["gpt-oss-120b"].shape).write_sparse(tmp_path / "gpt-oss-120b")
    taken = {}

    async def script(pilot, main):
        await until(pilot, lambda: main.controller.model.engine.status().idle)
        for width, height in (140, 45), (80, 24):
            await pilot.resize_terminal(width, height)
            await until(pilot, lambda width=width: main.panel.region.right == width)
            await pilot.pause()
            main.redraw()
            await pilot.pause()
            await pilot.press("f2")
            for name, key, words in ("beyond", "down", "▶ desktop"), ("auto", "up", "▶ auto"):
                await pilot.press(key)
                await sees(pilot, words)
                taken[f"{name}-{width}x{height}"] = pilot.app.export_screenshot(simplify=True)
            await pilot.press("escape")

    drive(script, K3App(Controller(Settings(), allow_zeros=True), str(folder)), (140, 45))
    stored = snapshot.use_extension(SVGImageExtension)
    assert not [name for name, svg in taken.items() if stored(name=name) != svg]
