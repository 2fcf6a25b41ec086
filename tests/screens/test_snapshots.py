"""Every screen, in a small terminal and a large one. Look at what `--snapshot-update` draws."""

from typing import NamedTuple

import pytest
from driving import Gate, drive, idle, new_app, sees, send, until
from pytest_textual_snapshot import SVGImageExtension
from staging import Stage, write_deep_model

from k3tui import Progress
from k3tui.screens.dialogs import ErrorDialog
from k3tui.sessions.turns import StoredToken

SIZES = [(140, 45), (80, 24)]
REPLY = """

## Three foxes

1. A **red** one, who is *quick*
2. A grey one, in `den.py`

| Fox | Tails |
|---|--:|
| Kitsune | 9 |

```python
def tails(fox: str) -> int:
    return len(fox) + 2  # still open"""


@pytest.fixture(scope="module")
def deep_model(tmp_path_factory):
    return write_deep_model(tmp_path_factory.mktemp("models") / "deep")


class Actor:
    """Its methods bring the app to a scene."""

    def __init__(self, pilot, stage, monkeypatch):
        self.pilot, self.stage, self.monkeypatch = pilot, stage, monkeypatch
        self.main, self.controller = pilot.app.main, pilot.app.controller

    async def _hold(self, text, sweeps, *keys):
        self.gate = gate = Gate(self.monkeypatch, after=sweeps)
        self.main.prompt.set_value(text)
        await self.pilot.press(*keys or ["enter"])
        await until(self.pilot, lambda: gate.reached)

    async def _midway(self, positions, seconds):
        progress = Progress(positions, self.controller.model.config.layers * 2 // 5, 0.4, seconds)
        self.stage.progress = progress
        self.stage.seconds += seconds
        self.gate.progress = progress
        await until(self.pilot, lambda: not self.gate.progress)

    async def welcome(self):
        pass

    async def continued(self):
        await send(self.pilot, "Once upon a time")
        await self.settle()
        await send(self.pilot, " The wolf")
        self.main.prompt.set_value(" So the")

    async def tinted(self):
        await self.continued()
        await self.pilot.press("ctrl+s")

    async def prefilling(self):
        await self._hold("There was a king who had three sons. " * 112, 0)
        await self._midway(self.controller.context, 4000)

    async def decoding(self):
        await self._hold("Once", 10)
        await self._midway(1, 0)

    async def several(self):
        await self.decoding()
        await self.pilot.press("ctrl+n", *"Fox", "enter", "shift+tab")
        await until(self.pilot, lambda: self.controller.session.title == "Once")
        self.main.prompt.set_value(" And then the king")
        await self.pilot.press("enter")

    async def chat(self):
        self.controller.change_session_settings(mode="chat", system="Be brief.", max_tokens=40)
        await send(self.pilot, "Tell me a tale about a fox.")
        self.controller.session.append(StoredToken(1, REPLY, "answer"), "length")

    async def variants(self):
        await send(self.pilot, "Once upon a time")
        await self.settle()  # the panel's samples depend on whether it has seen the model idle
        await self.pilot.press("ctrl+x")
        await until(self.pilot, lambda: len(self.controller.session.path[0].siblings) == 5)
        await idle(self.pilot)
        await sees(self.pilot, "4 · 12 tokens")

    async def failed(self):
        self.main.switcher.load("/no/such/model")
        await idle(self.pilot)

    async def serving(self):
        await self.chat()
        url = "http://127.0.0.1:8080/v1"
        self.monkeypatch.setattr("k3tui.server.embedded.url_of", lambda _: url)
        self.controller.change(system_prompts={"brief": "Be brief.", "poet": "Answer in rhyme."})
        await self.main.run_action("serve('0')")
        await sees(self.pilot, "Serving at")

    async def settle(self):
        main = self.main
        await self.pilot.pause()
        await until(self.pilot, lambda: not any(w.group == "estimate" for w in main.app.workers))
        main.redraw()
        draft = main.prompt.value
        cost = "" if main._names_command(draft) else main.cost_of(draft)
        await until(self.pilot, lambda: main.busy or main._cost == cost)
        model = self.controller.model
        await until(self.pilot, lambda: main.busy or not model or model.engine.status().idle)
        main.tick()
        await self.pilot.pause()

    async def resize(self, width, height):
        """With no dialog open: the pilot does not wait for the layout of a screen behind one."""
        if had_failed := isinstance(self.pilot.app.screen, ErrorDialog):
            await self.pilot.press("escape")
        await self.pilot.resize_terminal(width, height)
        await until(self.pilot, lambda: self.main._heading.size.width == width)
        await self.settle()
        if had_failed:
            await self.failed()
            await self.settle()

    async def picture(self, keys):
        draft = self.main.prompt.value
        if keys:
            await self.pilot.press(*keys)
            await self.settle()
        for field in self.pilot.app.screen.query("CommandInput"):  # the palette's
            field.cursor_blink = False
            await sees(self.pilot, "Answer now")
            await until(self.pilot, lambda: not self.pilot.app.workers)
        svg = self.pilot.app.export_screenshot(simplify=True)
        if keys:
            await self.pilot.press("escape")
            if self.main.prompt.value != draft:
                self.main.prompt.set_value(draft)
            await self.settle()
        return svg


class Scene(NamedTuple):
    """Each picture is of the scene after some keys, and Esc then leads back to the scene."""

    act: object
    pictures: dict
    deep: bool = False
    theme: str = ""


SCENES = {
    "welcome": Scene(
        Actor.welcome,
        {"empty": "", "help": "f1", "settings": "f5", "models": "f6", "palette": "ctrl+p"},
    ),
    "continued": Scene(
        Actor.continued,
        {"sessions": "f4", "turns": "ctrl+t", "edit": "ctrl+t e", "alternatives": "ctrl+l left"},
    ),
    "chat": Scene(Actor.chat, {"reply": "", "copy": "f7"}),
    "serving": Scene(
        Actor.serving,
        {
            "commands": "/ s",
            "system": "/ s y s t e m enter",
            "settings": "f5",
            "match": "f4 f o x e s",
        },
    ),
    "light": Scene(Actor.tinted, {"search": "ctrl+f ctrl+u h e"}, theme="k3-light"),
    "several": Scene(Actor.several, {"sidebar": "", "queue": "ctrl+u"}),
    "variants": Scene(Actor.variants, {"four": ""}),
    "failed": Scene(Actor.failed, {"error": ""}),
    "93_prefill": Scene(Actor.prefilling, {"prompt": ""}, deep=True),
    "93_decode": Scene(Actor.decoding, {"dial": "f2", "refusal": "f2 1 M B"}, deep=True),
    "93_no_color": Scene(Actor.decoding, {"panel": ""}, deep=True),
}


@pytest.mark.parametrize("name", SCENES)
def test_scene(name, snapshot, monkeypatch, request):
    scene, stage, taken = SCENES[name], Stage(monkeypatch), {}
    if name.endswith("no_color"):
        monkeypatch.setenv("NO_COLOR", "1")

    async def script(pilot, main):
        actor = Actor(pilot, stage, monkeypatch)
        await scene.act(actor)
        assert isinstance(pilot.app.screen, ErrorDialog) == (name == "failed")
        for width, height in SIZES:
            await actor.resize(width, height)
            for picture, keys in scene.pictures.items():
                taken[f"{picture}-{width}x{height}"] = await actor.picture(keys.split())

    model = request.getfixturevalue("deep_model") if scene.deep else "demo"
    drive(script, new_app(model, preset="laptop", theme=scene.theme), SIZES[0])
    stored = snapshot.use_extension(SVGImageExtension)
    assert not [picture for picture, svg in taken.items() if stored(name=picture) != svg]
