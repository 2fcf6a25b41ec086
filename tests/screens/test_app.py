import os
from contextlib import nullcontext
from pathlib import Path

import pytest
from driving import Gate, drive, idle, new_app, on_screen, sees, send, until
from helpers import DEMO, PATIENCE, Outcome, copy_model
from stored import store_session
from textual import events
from vision_models import PLAIN

from k3tui.config import load_settings
from k3tui.screens.dialogs import ErrorDialog
from k3tui.sessions.store import SessionStore
from k3tui.sessions.turns import StoredToken

HOSTILE = "[/INST] [@click=app.quit]x[/] \x1b[2J \x9b1m \u202e &#x202e;"
HARMLESS = "[/INST] [@click=app.quit]x[/] ␛[2J <U+009B>1m <U+202E> &#x202e;"


def ids_of(turn):
    return [token.id for token in turn.tokens]


def expected_ids(main, tokens):
    turn, model = main.controller.session.path[-1], main.controller.model
    sampling = main.controller.settings.build_request(model).sampling
    return Outcome(model, turn.prompt_ids, tokens, sampling=sampling).ids


def test_escape_keeps_the_text_and_enter_goes_on_from_it(monkeypatch):
    gate = Gate(monkeypatch, after=4)

    async def script(pilot, main):
        await pilot.press(*"Once", "enter")
        await until(pilot, lambda: gate.reached)
        await pilot.press(*"next", "enter")
        await sees(pilot, "Queued 1 next")
        await pilot.press("escape")
        await idle(pilot)
        (turn,) = main.controller.session.path
        kept = len(turn.tokens)
        assert turn.answer.strip() in on_screen(pilot.app) and main.prompt.value == "next"
        gate.opened.set()
        await send(pilot, "")
        assert kept >= 4 and ids_of(turn) == expected_ids(main, kept + 12)

    drive(script)


def test_newlines_pastes_history_and_the_cost_of_a_draft():
    async def script(pilot, main):
        await pilot.press("a", "ctrl+j", "b")
        pilot.app.post_message(events.Paste("\nc\nd"))
        await pilot.pause()
        await pilot.press("enter")
        await idle(pilot)
        assert [turn.prompt for turn in main.controller.session.path] == ["a\nb\nc\nd"]
        await pilot.press("x", "up")
        assert main.prompt.value == "a\nb\nc\nd"
        await pilot.press("down")
        await sees(pilot, f"2 new tokens, {main.controller.context - 1} reused, about ")
        assert SessionStore().read(main.controller.session.id).draft == "x"

    drive(script)


def test_an_image_is_priced_sent_and_shown_and_a_damaged_one_comes_back(vision_demo):
    Path("a.png").write_bytes(PLAIN.read_bytes())
    Path("b.png").write_bytes(PLAIN.read_bytes()[:-99])

    async def script(pilot, main):
        await pilot.press(*"@a.png")
        await sees(pilot, "with a.png as 6 tokens")
        await pilot.press("enter")
        await sees(pilot, "[a.png, 75x45]")
        await idle(pilot)
        await pilot.press(*"@b.png", "enter")
        await sees(pilot, "b.png is damaged")
        assert main.prompt.value == "@b.png" and len(main.controller.session.path) == 1

    drive(script, new_app(model=str(vision_demo)))


def test_an_unsent_draft_is_there_next_time():
    async def first(pilot, _):
        await pilot.press(*"hm", "ctrl+q")

    async def second(_, main):
        assert main.prompt.value == "hm"

    drive(first)
    drive(second)


def test_retry_edit_alternatives_and_moving_between_branches():
    async def script(pilot, main):
        session = main.controller.session
        await send(pilot, "Once")
        first = session.path[0]
        await pilot.press("ctrl+r")
        await idle(pilot)
        await pilot.press("ctrl+t", "e", "!", "enter")
        await idle(pilot)
        assert (session.path[0].prompt, session.path[0].branch) == ("Once!", "3/3")
        await pilot.press(
            "ctrl+t", "right", "escape", "ctrl+l", "home", "right", "end", "home", "down", "enter"
        )
        await idle(pilot)
        assert session.path[0].tokens[0].id == first.tokens[0].score.alternatives[1][0]
        assert (len(session.path[0].tokens), session.path[0].branch) == (13, "4/4")

    drive(script)


def test_the_session_list(tmp_path):
    async def script(pilot, main):
        for text in ("The fox", "The king"):
            await send(pilot, text)
            await pilot.press("ctrl+n")
        await pilot.press("f4", *"e fox", "ctrl+r", "F", "enter", "ctrl+e", "enter", "enter")
        await until(pilot, lambda: main.controller.session.path)
        assert (main.controller.session.title, main.controller.session.path[0].prompt) == (
            "F",
            "The fox",
        )
        assert (tmp_path / "session-1.md").read_text(encoding="utf-8").startswith("# F\n\nThe fox")
        await pilot.press("f4", *"e fox", "ctrl+d", "enter", "escape")
        assert [summary.title for summary in SessionStore().summaries()] == ["The king"]
        assert not main.controller.session.path

    drive(script)


def test_an_engine_error_is_a_dialog_with_a_retry(tmp_path):
    folder = copy_model(DEMO, tmp_path / "model")
    shard = folder / "model-00007-of-000014.safetensors"

    async def script(pilot, main):
        whole = shard.read_bytes()
        os.truncate(shard, 99)
        await send(pilot, "Once")
        assert isinstance(pilot.app.screen, ErrorDialog) and shard.name in pilot.app.screen.message
        shard.write_bytes(whole)
        await pilot.press("enter")
        await idle(pilot)
        assert ids_of(main.controller.session.path[0]) == expected_ids(main, 12)

    drive(script, new_app(folder))


def test_everyone_s_text_stays_text(tmp_path):
    folder = copy_model(DEMO, tmp_path / HOSTILE.replace("/", "|"))

    async def script(pilot, main):
        def harmless(words=HARMLESS):
            shown = on_screen(pilot.app)
            return words in shown and not set(shown) & set("\x1b\x9b\u202e")

        main.prompt.set_value(HOSTILE)
        await pilot.pause()
        assert harmless("[/INST] [@click=app.quit]x[/] ␛[2J \ufffd1m \ufffd")
        await send(pilot, HOSTILE)
        session = main.controller.session
        session.append(StoredToken(1, f"\n{HOSTILE}\n```{HOSTILE[:7]}\n{HOSTILE}", "answer"), "")
        main.redraw()
        await pilot.pause()
        assert harmless() and main.transcript.text.count(HARMLESS) == 3
        assert SessionStore().read(session.id).path[0].prompt == HOSTILE
        for key in ("f4", "f6", "ctrl+t", "ctrl+l", "f7"):
            await pilot.press(key)
            assert harmless("&#x202e;" if key == "f6" else "[@click=app.quit]")
            await pilot.press("escape")
        main.controller.notices.append(HOSTILE)
        main.switcher.load(f"/{HOSTILE}")
        await idle(pilot)
        assert HOSTILE in pilot.app.screen.message and harmless("[/INST] [@click=app.quit]x[/]")

    drive(script, new_app(folder, mode="chat"), size=(160, 50))


def test_copying_a_reply_or_its_code():
    async def script(pilot, main):
        await send(pilot, "Once")
        main.controller.session.append(StoredToken(1, "\n```sh\nls\n```", "answer"), "")
        await pilot.press("f7", "down", "enter")
        assert pilot.app.clipboard == "ls"
        await pilot.press("f7", "enter")
        assert pilot.app.clipboard == main.controller.session.path[0].answer

    drive(script)


def test_a_damaged_session_is_explained_and_can_be_deleted():
    store_session("Damaged")
    SessionStore()._database.query("UPDATE turns SET setup = '{'")

    async def script(pilot, _):
        await pilot.press("f4", "enter")
        await sees(pilot, "is damaged")
        await pilot.press("escape", "f4", "ctrl+d", "enter")
        assert not SessionStore().summaries()

    drive(script)


@pytest.mark.parametrize(
    ("editor", "text"), [("sed -i s/a/b/", "b"), ("false", "a"), ("nosuch", "a")]
)
def test_the_editor(editor, text, monkeypatch):
    monkeypatch.setenv("EDITOR", editor)

    async def script(pilot, main):
        monkeypatch.setattr(pilot.app, "suspend", nullcontext)
        await pilot.press("a", "ctrl+g")
        assert main.prompt.value == text
        assert isinstance(pilot.app.screen, ErrorDialog) == (editor == "nosuch")

    drive(script)


def test_a_long_reply_rings_and_sets_the_title(monkeypatch):
    async def script(pilot, _):
        heard = []
        monkeypatch.setattr(pilot.app, "bell", lambda: heard.append("bell"))
        monkeypatch.setattr(pilot.app, "_to_terminal", heard.append)
        monkeypatch.setattr("k3tui.screens.main.LONG_SECONDS", PATIENCE)
        await send(pilot, "Once")
        assert "bell" not in heard
        monkeypatch.setattr("k3tui.screens.main.LONG_SECONDS", 0)
        await send(pilot, "")
        assert "bell" in heard and "k3tui: done" in "".join(heard)
        assert "“Once” is done\x07" in heard[-1]

    drive(script)


def test_the_palette_has_the_commands_and_a_theme_is_remembered():
    async def script(pilot, _):
        await pilot.press("ctrl+p", *"dial")
        await sees(pilot, "Change the memory")
        await pilot.press("enter")
        await sees(pilot, "a token, predicted")
        pilot.app.theme = "nord"
        await until(pilot, lambda: load_settings().theme == "nord")

    drive(script)


def test_with_nowhere_to_save_the_app_says_so_and_works(home):
    (home / "data").parent.mkdir()
    (home / "data").write_text("a file in the way")

    async def script(pilot, main):
        await sees(pilot, "Nothing in this window will be saved")
        await send(pilot, "Once")
        assert len(main.controller.session.path[0].tokens) == 12

    drive(script)
