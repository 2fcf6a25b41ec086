"""What the settings do to a reply, chosen in the dialog or before the app opens."""

import json

import pytest
from driving import Gate, drive, idle, new_app, sees, send, until
from helpers import Outcome

from k3tui import Sampling
from k3tui.config import load_settings


def test_a_setting_that_forces_a_recompute_says_so_first():
    async def script(pilot, main):
        await send(pilot, "Tell me a tale about a fox.")
        for answer, thinking, setting in (("escape", "max", "default"), ("enter", "off", "off")):
            await pilot.press("f5")
            pilot.app.screen.query_one("#thinking").value = "off"
            await pilot.press("ctrl+s")
            await sees(pilot, "A full recompute")
            await pilot.press(answer)
            assert main.controller.setup.thinking == thinking
            assert main.controller.session_settings.thinking == setting

    drive(script, new_app(mode="chat"))


def test_settings_refuse_a_bad_number_and_remember_a_good_one():
    async def script(pilot, _):
        await pilot.press("f5", "x", "enter")
        await sees(pilot, "'x' is not a number")
        await pilot.press("backspace", "0", "ctrl+n")

    drive(script)
    assert load_settings().get("temperature") == 0


def test_each_setting_in_the_dialog_reaches_the_reply():
    typed = {
        "min_p": "0.05",
        "repetition_penalty": "1.3",
        "presence_penalty": "0.5",
        "frequency_penalty": "0.25",
        "logit_bias": "300=4, 44=-100",
    }

    async def set_fields(pilot, **fields):
        await pilot.press("f5")
        for key, value in fields.items():
            pilot.app.screen.query_one(f"#{key}").value = value
        await pilot.press("ctrl+s")

    async def script(pilot, main):
        await set_fields(pilot, **typed)
        await send(pilot, "Once")
        (turn,), model = main.controller.session.path, main.controller.model
        sampling = Sampling(0.6, 0.9, 0, 1, 0.05, 1.3, 0.5, 0.25, {300: 4, 44: -100})
        assert main.controller.session_settings.build_request(model).sampling == sampling
        assert turn.token_ids == Outcome(model, turn.prompt_ids, 12, sampling=sampling).ids
        stop = turn.answer[8:14]
        await set_fields(pilot, stop=f'"\\n\\n\\n", {json.dumps(stop)}', allow_control=True)
        await pilot.press("ctrl+t", "e", "enter")
        await idle(pilot)
        assert main.controller.session.path[0].answer == turn.answer.partition(stop)[0]
        await send(pilot, "<|open|>")
        assert main.controller.session.path[1].prompt_ids == [model.tokenizer.control("<|open|>")]
        await set_fields(pilot, logit_bias="300")
        await sees(pilot, "Logit bias: '300' is not")

    drive(script)


@pytest.mark.parametrize("how", ["while it decodes", "after a stop", "by a budget"])
def test_answering_now(how, monkeypatch):
    gate = Gate(monkeypatch, after=99 if how == "by a budget" else 3)

    async def script(pilot, main):
        main.prompt.set_value("Tell me a tale about a fox.")
        await pilot.press("enter")
        if how != "by a budget":
            await until(pilot, lambda: gate.reached)
            await sees(pilot, "F9 Answer now")
            if how == "after a stop":
                await pilot.press("escape")
                await idle(pilot)
            await pilot.press("f9")
            gate.opened.set()
        await idle(pilot)
        (turn,) = main.controller.session.path
        assert turn.answer and 3 <= [t.channel for t in turn.tokens].count("reasoning") <= 5

    budget = 3 if how == "by a budget" else None
    drive(script, new_app(mode="chat", max_tokens=20, thinking_budget=budget))


def test_samples_are_branches_that_share_their_prompt():
    async def script(pilot, main):
        await pilot.press(*"The fox", "enter")
        await until(pilot, lambda: main.controller.session.path)
        await idle(pilot)
        turns = main.controller.session.all_turns()
        assert [(turn.seed, len(turn.tokens)) for turn in turns] == [(5, 4), (6, 4), (7, 4)]
        assert not main.notices.texts  # such as one of replaying the prompt

    drive(script, new_app(n=3, seed=5, max_tokens=4))
