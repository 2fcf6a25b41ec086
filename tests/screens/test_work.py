"""Several things at once: sessions, queued prompts and variants; and what a prompt can be."""

import json
from dataclasses import replace

from driving import Gate, drive, idle, new_app, on_screen, sees, send, until
from helpers import Outcome
from textual import events

from k3tui.config import load_settings
from k3tui.engine.engine import Engine
from k3tui.sessions.store import SessionStore


def as_if_alone(turn, model, before=()):
    sampling = replace(turn.samplings[0][1], seed=turn.seed)
    prompt = [*before, *turn.prompt_ids]
    return turn.token_ids == Outcome(model, prompt, len(turn.tokens), sampling=sampling).ids


def count_runs(monkeypatch):
    """How many sequences each sweep has."""
    counts, real = [], Engine.sweep

    def sweep(engine, runs, *rest):
        counts.append(len(runs))
        return real(engine, runs, *rest)

    monkeypatch.setattr(Engine, "sweep", sweep)
    return counts


def test_two_sessions_share_sweeps_and_the_sidebar_follows_both(monkeypatch):
    counts, gate = count_runs(monkeypatch), Gate(monkeypatch, after=2)

    async def script(pilot, main):
        for key in [*"One", "enter", "ctrl+n", *"Two", "enter", "x"]:  # in one burst
            pilot.app.post_message(events.Key(key, key if len(key) == 1 else None))
        await until(pilot, lambda: gate.reached)
        await until(
            pilot, lambda: all(opened.replies for opened in main.controller.runner.sessions)
        )
        await sees(pilot, "▶ Two")
        await sees(pilot, "of 12 tokens")
        gate.opened.set()
        await sees(pilot, "● done")
        await idle(pilot)
        await pilot.press("shift+tab")
        assert (main.controller.session.title, main.prompt.value) == ("One", "")
        await pilot.click(main.sidebar, offset=(3, 2))
        await until(pilot, lambda: main.prompt.value == "x")
        assert counts.count(2) > 3
        for id_ in (1, 2):
            (turn,) = SessionStore().read(id_).path
            assert len(turn.tokens) == 12 and as_if_alone(turn, main.controller.model)

    drive(script)


def test_queued_prompts_are_shown_edited_cancelled_and_then_sent_in_order(monkeypatch):
    gate = Gate(monkeypatch, after=1)

    async def script(pilot, main):
        await pilot.press("a", "enter", "b", "enter", "c", "enter", "d", "enter")
        await sees(pilot, "Queued 3 d")
        await pilot.press("ctrl+u", "up", "d", "up", "enter", "!", "enter")
        gate.opened.set()
        session = main.controller.session
        await until(pilot, lambda: session.path[0].finish)
        assert [queued.text for queued in session.queue] == ["b!", "d"]
        await pilot.press("escape")
        await idle(pilot)
        assert [turn.prompt for turn in session.path] == ["a", "b!", "d"]

    drive(script, new_app(max_tokens=3))


def test_four_variants_share_sweeps_and_one_is_taken(monkeypatch):
    counts = count_runs(monkeypatch)

    async def script(pilot, main):
        await send(pilot, "The fox")
        await pilot.press("ctrl+x")
        await idle(pilot)
        await sees(pilot, "4 · 6 tokens")
        _, *variants = main.controller.session.all_turns()
        assert len({turn.seed for turn in variants}) == 4 and 4 in counts
        for turn in variants:
            assert as_if_alone(turn, main.controller.model)
            assert turn.answer.split()[0] in on_screen(pilot.app)
        await pilot.press("escape", "ctrl+t", "v", "down", "enter")
        assert main.controller.session.path[-1].id == variants[2].id

    drive(script, new_app(max_tokens=6))


def test_taking_a_variant_stops_the_others(monkeypatch):
    async def script(pilot, main):
        await send(pilot, "The fox")
        gate = Gate(monkeypatch, after=1)
        await pilot.press("ctrl+x")
        await until(pilot, lambda: gate.reached)
        await pilot.press("right", "enter")
        await until(pilot, lambda: len(main.controller.shown.replies) == 1)
        gate.opened.set()
        await idle(pilot)
        finishes = [turn.finish for turn in main.controller.session.all_turns()]
        assert finishes == ["length", "interrupted", "length", "interrupted", "interrupted"]

    drive(script, new_app(max_tokens=20))


def test_a_file_is_completed_costed_and_attached(tmp_path):
    (tmp_path / "my notes").mkdir()
    for name, content in {"fox.txt": b"The fox ran. " * 9, "foe.bin": b"\0\xff\0"}.items():
        (tmp_path / "my notes" / name).write_bytes(content)

    async def script(pilot, main):
        await pilot.press(*"@m", "tab")
        await sees(pilot, "my notes/fox.txt")
        await pilot.press(*"foe", "tab", "enter")
        await sees(pilot, "foe.bin")
        await pilot.press("escape")
        assert main.prompt.value == '@"my notes/foe.bin" ' and not main.controller.session.path
        main.prompt.set_value("@no.txt")
        await sees(pilot, "@no.txt is no file")
        main.prompt.set_value(typed := 'Who ran in @"my notes/fox.txt"?')
        await sees(pilot, "with my notes/fox.txt")
        cost = str(main.status.content)
        await send(pilot, typed)
        (turn,) = main.controller.session.path
        assert turn.prompt == f"my notes/fox.txt:\n```\n{'The fox ran. ' * 9}\n```\n\n{typed}"
        assert cost.startswith(f"{len(turn.prompt_ids)} new tokens")
        assert SessionStore().history() == [typed]

    drive(script, new_app(max_tokens=1))


def test_an_edited_reply_goes_on_and_what_recomputes_says_its_cost_first():
    async def script(pilot, main):
        session, model = main.controller.session, main.controller.model
        await send(pilot, "Once")
        old = session.path[0]
        await pilot.press("x")
        await sees(pilot, f"joins as “{old.answer.split()[-1]}x”")
        await pilot.press("backspace", "ctrl+l")
        await sees(pilot, "Going on from it: ")
        await pilot.press("escape", "ctrl+e", *" and")
        await sees(pilot, "reused, about")
        await pilot.press("enter")
        await idle(pilot)
        new = session.path[0]
        assert new.answer.startswith(f"{old.answer} and") and new.branch == "2/2"
        ids, sampling = new.prompt_ids + new.token_ids, new.samplings[-1][1]
        assert ids[-12:] == Outcome(model, ids[:-12], 12, sampling=sampling).ids
        await send(pilot, " The king")
        for state in session.folder.glob("*.state"):
            state.unlink()
        await pilot.press("ctrl+r")
        await sees(pilot, "A recompute")

    drive(script)


def test_settings_belong_to_the_session_and_each_turn_s_are_exported(cli):
    async def script(pilot, main):
        await send(pilot, "Once")
        await pilot.press("f5", "0", "enter")
        await send(pilot, " more")
        await pilot.press("ctrl+n")
        assert main.controller.session_settings.get("temperature") is None
        await pilot.press("f4", "enter")
        await until(pilot, lambda: main.controller.session_settings.get("temperature") == 0)

    drive(script, new_app(max_tokens=2))
    turns = json.loads(cli("sessions", "export", "Once", "--format", "json").out)["turns"]
    assert [turn["sampling"]["temperature"] for turn in turns] == [0.6, 0]
    assert load_settings().get("temperature") is None


def test_the_footer_fits_the_moment_and_the_width():
    async def script(pilot, main):
        def footer():
            return on_screen(pilot.app).splitlines()[-1]

        assert "F8 Chat" in footer() and "Turns" not in footer()
        await send(pilot, "Once")
        await sees(pilot, "^T Turns  ^L Alternatives")
        assert footer().rstrip().endswith("F1 Help") and "Stop" not in footer()
        await pilot.click(main.footer, offset=(footer().index("Chat"), 0))
        await sees(pilot, "F8 Continuation")
        assert main.controller.setup.chat and load_settings().mode is None

    drive(script, new_app(max_tokens=1), size=(80, 24))
