"""The dial, turned on the real engine."""

import re

import pytest
from driving import Gate, drive, idle, new_app, on_screen, sees, send, until
from helpers import DEMO, Outcome

from k3tui import Sweep
from k3tui.config import load_settings
from k3tui.screens import dial
from k3tui.screens.dial import DialScreen
from k3tui.units import GB
from k3tui.widgets.load import LoadMeter


@pytest.fixture(autouse=True)
def quick_to_rest(monkeypatch):
    monkeypatch.setattr(dial, "_DEBOUNCE_SECONDS", 0.01)


def test_turning_it_during_a_reply_changes_the_plan_and_not_the_text(monkeypatch):
    gate = Gate(monkeypatch, after=4)

    async def script(pilot, main):
        model = main.controller.model
        await pilot.press(*"Once", "enter")
        await until(pilot, lambda: gate.reached)
        assert model.engine.plan.pinned_layers > 0
        await pilot.press("f2", *["up"] * 7)
        await until(pilot, lambda: model.engine.plan.pinned_layers == 0)
        await sees(pilot, "■ 0 pinned")  # in the panel, while the dial is still open
        await pilot.press("enter", *"ab")
        assert main.busy and main.prompt.value == "ab"
        gate.opened.set()
        await idle(pilot)
        (turn,) = main.controller.session.path
        sampling = main.controller.settings.build_request(model).sampling
        assert list(turn.token_ids) == Outcome(model, turn.prompt_ids, 12, sampling=sampling).ids

    drive(script)
    assert load_settings().preset_for(str(DEMO)) == "ultra"


def test_the_arrows_take_effect_as_they_go_and_escape_goes_back():
    async def script(pilot, main):
        model = main.controller.model
        await pilot.press("f2", "left")
        await until(pilot, lambda: model.engine.budget.total)
        first = model.engine.budget.total
        await pilot.press("left")
        await until(pilot, lambda: model.engine.budget.total < first)
        await pilot.press("escape")
        assert model.engine.budget.preset == "auto"

    drive(script)
    assert load_settings().preset_for(str(DEMO)) == "auto"


@pytest.mark.parametrize(("typed", "said"), [("1MB", "is too small"), ("lots", "Type a size")])
def test_a_size_that_will_not_do_is_explained_and_changes_nothing(typed, said):
    async def script(pilot, main):
        await pilot.press("f2", *typed, "enter")
        assert isinstance(pilot.app.screen, DialScreen) and said in on_screen(pilot.app)
        assert main.controller.model.engine.budget.preset == "auto"

    drive(script, size=(80, 24))


def test_it_shows_what_was_measured_beside_what_is_predicted():
    async def script(pilot, _):
        await pilot.press("f2")
        assert "a token, predicted" in on_screen(pilot.app)
        assert "slower until it is full" in on_screen(pilot.app)  # no expert is cached
        assert "measured" not in on_screen(pilot.app)
        await pilot.press("escape")
        await send(pilot, "Once")
        await pilot.press("f2")
        assert on_screen(pilot.app).count("●") == 2  # in words, and on the staircase

    drive(script, new_app(preset="max"))


def test_a_typed_size_waits_for_enter_and_is_remembered():
    async def script(pilot, main):
        await pilot.press("f2", *"3gb")
        assert main.controller.model.engine.budget.total is None
        await pilot.press("enter")
        await reopened(pilot, main)

    async def reopened(_, main):
        assert main.controller.model.engine.budget.total == 3 * GB

    drive(script)
    drive(reopened)


def test_the_headline_equals_its_row_while_the_rates_change_and_the_list_has_ends():
    async def script(pilot, main):
        model = main.controller.model
        await pilot.press("f2")
        for seconds in (3.0, 0.001):
            model.cost_model.observe(Sweep(1, seconds, 0, 0, steady=True))
            await pilot.press("up", "down", "down")
            screen = on_screen(pilot.app)
            headline = re.search(r"([\d.]+ m?s) a token, predicted", screen)[1]
            assert re.search(rf"▶ auto +holds +[\d.]+ MB +{headline}", screen)
            assert "should take" not in screen
        await pilot.press(*["up"] * 9)
        assert "▶ ultra" in on_screen(pilot.app)

    drive(script)


def test_at_80x24_the_reply_shows_above_it_and_it_says_that_the_machine_is_busy(monkeypatch):
    monkeypatch.setattr(LoadMeter, "busy_share", lambda _: 0.8)

    async def script(pilot, main):
        await send(pilot, "a\n" * 16 + "Quokka")
        await pilot.press("f2")
        await sees(pilot, "Quokka")
        screen = on_screen(pilot.app)
        assert "other programs are busy" in screen and "Busy CPU" in screen
        await pilot.resize_terminal(140, 45)
        await until(pilot, lambda: main.panel.region.width == 38)  # it unfolds behind the dial

    drive(script, new_app(max_tokens=1), size=(80, 24))


@pytest.mark.parametrize("size", [(140, 45), (80, 24)])
def test_dialogs_are_in_place_from_their_first_frame(size, monkeypatch):
    frames = set()

    def places(app):
        boxes = app.screen.query("#frame, PromptBox, Transcript, Chart")
        return tuple(box.region for box in boxes)

    def record(app, _, update):
        if update is not None and not app._batch_count:
            frames.add(places(app))

    async def script(pilot, main):
        app = pilot.app
        await send(pilot, "Once")
        monkeypatch.setattr(type(app), "_display", record)
        for key, words in (("f2", "The dial"), ("f1", "─ Help"), ("ctrl+x", "Variants: each")):
            frames.clear()
            closed = places(app)
            await pilot.press(key)
            await sees(pilot, words)
            opened = places(app)
            await pilot.press("escape")
            await until(pilot, lambda closed=closed: places(app) == closed)
            assert frames - {closed} == {opened}

    drive(script, new_app(max_tokens=2), size)
