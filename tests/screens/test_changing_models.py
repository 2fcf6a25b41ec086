"""Changing the model within a conversation, and the prompts that the app refuses or asks about."""

import threading
import time
from pathlib import Path

import pytest
from driving import Gate, drive, idle, new_app, on_screen, sees, send, until
from helpers import K3, PATIENCE, edit_config
from parrot import write_parrot

from k3tui import Model
from k3tui.config import config_path, load_settings
from k3tui.sessions.store import SessionStore


@pytest.fixture
def models():
    """Two that each have one answer, and a vocabulary of their own."""
    replies = {"quick": ["I am quick."], "wise": ["I am", " wise."]}
    return [write_parrot(name, [*reply, "<|im_end|>"]) for name, reply in replies.items()]


async def command(pilot, text, shown):
    pilot.app.main.prompt.set_value(text)
    await pilot.press("enter")
    await sees(pilot, shown)


async def press(pilot, *keys):
    """And waits for all that the keys set off, though it has no dialog."""
    await pilot.press(*keys)
    await until(pilot, lambda: not pilot.app.workers)
    await idle(pilot)


def answers(main):
    return [turn.answer for turn in main.controller.session.path]


def test_changing_and_retrying_with_another_model_and_reading_an_old_session(models):
    quick, wise = models

    async def script(pilot, main):
        controller = main.controller
        await send(pilot, "Who?")
        await command(pilot, f"/model {wise}", "wise must first read the conversation: ")
        await press(pilot, "escape")
        assert controller.model.name == str(quick) and not controller.wanted_model()
        await command(pilot, f"/model {wise}", "Go on here")
        await press(pilot, "enter")
        await send(pilot, "And you?")
        assert answers(main) == ["I am quick.", "I am wise."]
        await sees(pilot, "wise · 3 tokens · ")
        assert "quick · 2 tokens · " in on_screen(pilot.app)
        await command(pilot, "/retry-with quick", "Retry with quick")
        await press(pilot, "enter")
        assert answers(main) == ["I am quick."] * 2 and controller.session.path[1].branch == "2/2"

        await press(pilot, "ctrl+n")
        await command(pilot, "/model wise", "k3tui  wise · chat")
        await press(pilot)
        await press(pilot, "f4", "enter")
        await sees(pilot, "Sending opens quick")
        assert controller.model.name == str(wise) and "quick (not open)" in on_screen(pilot.app)
        await send(pilot, "Still there?")
        await press(pilot)
        assert answers(main) == ["I am quick."] * 3

    drive(script, new_app(quick))


def test_a_model_that_fails_to_open_leaves_the_present_one_and_its_budget(models):
    quick, wise = models
    (wise / "model.safetensors").write_bytes(b"cut short")

    async def script(pilot, main):
        controller = main.controller
        await send(pilot, "Who?")
        controller.set_preset("ultra")
        session, model = controller.session, controller.model
        await command(pilot, "/model /no/such", "There is no folder /no/such")
        await press(pilot, "escape")
        assert controller.model is model
        await command(pilot, f"/model {wise}", "quick is still open")
        await press(pilot, "escape")
        assert controller.session is session and controller.model.engine.budget.preset == "ultra"
        await send(pilot, "Still?")
        assert answers(main) == ["I am quick."] * 2

        await command(pilot, f"/model {K3}", "k3 cannot go on with this conversation")
        await press(pilot, "enter")
        assert not controller.session.path and controller.model.engine.budget.preset == "auto"

    drive(script, new_app(quick))
    settings = load_settings()
    assert (settings.preset_for(str(quick)), settings.preset_for(str(K3))) == ("ultra", "auto")


def test_a_release_s_budget_stays_with_the_model_that_it_was_chosen_for():
    config_path().parent.mkdir(parents=True)
    config_path().write_text(f"version = 1\npreset = '3 GB' # mine\nmodel = '{K3}'\n")
    settings = load_settings()
    assert (settings.preset_for(str(K3)), settings.preset_for("demo")) == ("3 GB", "auto")


def test_another_session_s_reply_is_named_and_stopped_only_if_the_user_agrees(models, monkeypatch):
    quick, wise = models
    gate = Gate(monkeypatch, after=0)

    async def script(pilot, main):
        await pilot.press(*"Story", "enter")
        await until(pilot, lambda: gate.reached)
        await pilot.press("ctrl+n")
        await command(pilot, f"/model {wise}", "quick is still generating for “Story”")
        await press(pilot, "escape")
        assert main.controller.runner.replies
        await command(pilot, f"/model {wise}", "Stop it")
        await press(pilot, "tab", "enter")
        assert main.controller.model.name == str(wise) and not main.controller.runner.working
        assert pilot.app.screen is main

    drive(script, new_app(quick))


def test_a_bad_prompt_never_ends_the_queue_and_a_full_context_asks_first(models, monkeypatch):
    quick, _ = models
    edit_config(quick, max_position_embeddings=200)
    Path("huge.md").write_text("fox " * 100)
    gate = Gate(monkeypatch, after=0)

    async def script(pilot, main):
        session = main.controller.session
        await pilot.press("A", "enter")
        main.prompt.set_value("Summarise @huge.md")
        await sees(pilot, "tokens, of 200 that fit")
        assert "Enter queues it" not in on_screen(pilot.app)
        await pilot.press("enter")
        await sees(pilot, "That did not work")
        await pilot.press("escape")
        assert main.prompt.value == "Summarise @huge.md" and not session.queue
        main.prompt.set_value("")
        await command(pilot, "B", "Queued 1 B")
        for text in ("fox " * 100, "C"):  # unchecked, as an earlier release left them
            session.enqueue(text, "")
        gate.opened.set()
        await idle(pilot)
        assert [turn.prompt for turn in session.path] == ["A", "B", "C"]
        await sees(pilot, "Not sent fox fox")
        await press(pilot, "ctrl+u", "d")
        assert not session.refused

        await command(pilot, "D" * 100, "The model can go on without the first")
        await press(pilot, "escape")
        assert main.prompt.value == "D" * 100 and len(session.path) == 3
        await pilot.press("enter")
        await sees(pilot, "A full context")
        await press(pilot, "enter")
        assert answers(main) == ["I am quick."] * 4 and session.path[-1].dropped

    drive(script, new_app(quick))


def test_escape_gives_back_a_prompt_whose_attachments_are_still_being_read(models, monkeypatch):
    read = threading.Event()
    monkeypatch.setattr("k3tui.screens.controller.attached", lambda *_: read.wait(PATIENCE) and "")

    async def script(pilot, main):
        await command(pilot, "See @book.pdf", "Reading the prompt and its attachments")
        await pilot.press("B", "enter")
        await until(pilot, lambda: len(main.sender.held) == 2)
        await press(pilot, "escape")
        read.set()
        assert main.prompt.value == "See @book.pdf\nB" and not main.controller.session.pending

    drive(script, new_app(models[0]))


def test_a_long_reply_shows_its_worst_case_and_takes_a_deadline(monkeypatch):
    monkeypatch.setattr(Model, "predict_decoding", lambda *_: 45)
    gate = Gate(monkeypatch, after=0)

    async def script(pilot, main):
        session = main.controller.session
        main.prompt.set_value("Why?")
        await sees(pilot, "the reply at most 50 h 0 min")
        await pilot.press("enter")
        await sees(pilot, "This reply may take 50 h 0 min")
        await press(pilot, "escape")
        assert main.prompt.value == "Why?" and not session.path
        await pilot.press("enter")
        await sees(pilot, "Answer by 07:00")
        await pilot.press("down", "enter")
        await until(pilot, lambda: gate.reached)
        assert time.localtime(SessionStore().read(session.id).deadline)[3:5] == (7, 0)
        await command(pilot, "/by 7", "is not a time")
        await pilot.press("escape")
        await command(pilot, "/by 18:30", "Answer by 18:30")

    drive(script, new_app(mode="chat", max_tokens=4000))


def test_a_reply_that_is_taken_over_counts_on_from_its_last_token(monkeypatch):
    async def begin(pilot, main):
        gate = Gate(monkeypatch, after=5)
        await pilot.press("a", "enter")
        await until(pilot, lambda: gate.reached)

    async def resume(pilot, main):
        count = len(SessionStore().read(1).path[0].tokens)
        await pilot.press("f4", "enter")
        await sees(pilot, f"Token {count + 1} of 3,000")
        assert count >= 5

    drive(begin, new_app(max_tokens=3000))
    drive(resume, new_app())
