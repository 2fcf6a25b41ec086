"""Changing models, refusals and deadlines. Look at what `--snapshot-update` draws."""

from datetime import datetime
from itertools import count
from types import SimpleNamespace

import pytest
from driving import Gate, drive, new_app, sees, send, until
from helpers import edit_config
from parrot import write_parrot
from pytest_textual_snapshot import SVGImageExtension
from staging import Stage
from test_snapshots import SIZES, Actor

from k3tui import Model

pytestmark = pytest.mark.slow

EVENING = datetime(2026, 1, 5, 22)


class Evening(datetime):
    @classmethod
    def now(cls, *_):
        return EVENING


class Scenes(Actor):
    """Each scene takes its pictures with `shoot`."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.taken = {}

    async def shoot(self, name, draft="", keys=(), shown=""):
        for width, height in SIZES:
            await self.resize(width, height)
            self.main.prompt.set_value(draft)
            await self.pilot.press(*keys)
            await sees(self.pilot, shown)
            await self.settle()
            self.pilot.app.screen.refresh()  # `sees` may have drawn it with nothing behind
            self.taken[f"{name}-{width}x{height}"] = self.pilot.app.export_screenshot(simplify=True)
            if keys:
                await self.pilot.press("escape")
            await until(self.pilot, lambda: not self.pilot.app.workers)

    async def models(self):
        await send(self.pilot, "Tell me a tale about a fox.")
        await self.shoot("change", "/model quick", ["enter"], "Go on here")
        await self.shoot("retry-with", "/retry-with quick", ["enter"], "Retry with quick")
        self.main.switcher.load("quick")
        await until(self.pilot, lambda: not self.pilot.app.workers)
        await send(self.pilot, "Was it a fox?")
        await self.shoot("bylines")

    async def limits(self):
        self.main.switcher.load("quick")
        await until(self.pilot, lambda: not self.pilot.app.workers)
        for text in ("Was it a fox?", "Are you sure of that?", "Quite sure?"):
            await send(self.pilot, text)
        await self.shoot("full", "And what became of it? " * 5, ["enter"], "A full context")
        gate = Gate(self.monkeypatch, after=0)
        for text in ("The fox ran. " * 99, "Why?", "And then?"):
            self.controller.session.enqueue(text, "")
        self.main.start_all_pending()
        await until(self.pilot, lambda: gate.reached)
        await self.shoot("refused", shown="Not sent")
        await self.shoot("refused-list", keys=["ctrl+u"], shown="Not sent.")
        await self.shoot("busy", "/model demo", ["enter"], "One model at a time")

    async def price(self):
        self.monkeypatch.setattr(Model, "predict_decoding", lambda *_: 15)
        self.controller.change_session_settings(max_tokens=4096)
        await self.shoot("price", "Prove it.", ["enter"], "This reply may take")
        await self.shoot("answer-by", keys=["f10"], shown="The reasoning ends in time")


@pytest.mark.parametrize("name", ["models", "limits", "price"])
def test_scene(name, snapshot, monkeypatch):
    stage, taken = Stage(monkeypatch), {}
    clock = SimpleNamespace(time=EVENING.timestamp)
    monkeypatch.setattr("k3tui.units.datetime", Evening)
    monkeypatch.setattr("k3tui.sessions.composer.new_seed", count(1).__next__)
    for module in ("sessions.deadline", "screens.price"):
        monkeypatch.setattr(f"k3tui.{module}.time", clock)
    quick = write_parrot("quick", ["Yes,", " a red", " fox.", "<|im_end|>"])
    edit_config(quick, max_position_embeddings=256)

    async def script(pilot, _):
        scenes = Scenes(pilot, stage, monkeypatch)
        await getattr(scenes, name)()
        taken.update(scenes.taken)

    thinking = "off" if name == "models" else "default"
    drive(script, new_app("demo", preset="laptop", mode="chat", thinking=thinking))
    stored = snapshot.use_extension(SVGImageExtension)
    assert not [picture for picture, svg in taken.items() if stored(name=picture) != svg]
