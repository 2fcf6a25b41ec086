"""Commands by name, named system prompts, and what the window leaves out."""

from pathlib import Path

import pytest
from driving import drive, idle, new_app, on_screen, sees, send, until

from k3tui.config import load_settings
from k3tui.errors import UsageError
from k3tui.screens.commands import COMMANDS
from k3tui.screens.slash import complete_command, parse_command


@pytest.mark.parametrize(
    "draft", ["/usr/bin is what?", " /help", "// a comment", "/no_think Hi", "/tmp is full", "/"]
)
def test_a_message_may_begin_with_a_slash(draft):
    assert parse_command(draft) is None


@pytest.mark.parametrize(
    ("draft", "advice"),
    [("/modle", "/model"), ("/sys", "/system"), ("/exprot a.md", "/export"), ("/help me", "space")],
)
def test_a_mistyped_command_is_refused(draft, advice):
    with pytest.raises(UsageError, match=advice):
        parse_command(draft)


def test_commands_and_their_arguments_complete():
    assert len({command.slash for command in COMMANDS}) == len(COMMANDS)
    assert complete_command("/se", {}) == ["/sessions", "/settings", "/serve "]
    assert complete_command("/system RE", {"system": ["review", "poet"]}) == ["/system review"]


def test_a_chat_runs_commands_and_a_continuation_keeps_them_as_text():
    async def script(pilot, main):
        session = main.controller.session
        await send(pilot, "/exprot")
        await sees(pilot, "Did you mean /export?")
        assert main.prompt.value == "/exprot" and not session.path
        await send(pilot, "Tell me a tale about a fox.")
        await send(pilot, "/export my tale.md")
        await until(pilot, Path("my tale.md").exists)
        assert "a fox" in Path("my tale.md").read_text() and len(session.path) == 1
        await send(pilot, "/panel")
        await until(pilot, lambda: not main.panel.display)
        await send(pilot, "/mode")
        await until(pilot, lambda: not main.controller.setup.chat)
        await send(pilot, "/panel")
        assert main.controller.session.path[0].prompt == "/panel"
        assert not load_settings().panel
        await pilot.press("f12")
        assert main.panel.display

        titles = [command.title for command in pilot.app.get_system_commands(main)]
        assert titles == [command.name for command in COMMANDS]
        for command in COMMANDS:
            owner, _, action = command.action.rpartition(".")
            assert hasattr(pilot.app if owner else main, f"action_{action}")

    drive(script, new_app(mode="chat"))


def test_a_named_system_prompt_is_kept_for_later_windows():
    async def write(pilot, main):
        await send(pilot, "/system")
        await sees(pilot, "No system prompt")
        await pilot.press("ctrl+n")
        await sees(pilot, "Its name")
        await pilot.press(*"poet", "enter")
        await sees(pilot, "System prompt: poet")
        await pilot.press(*"Rhyme.", "ctrl+j", *"[b]", "enter")
        await sees(pilot, "Rhyme. [b]")
        await pilot.press("escape", "f12")

    async def use(pilot, main):
        await send(pilot, "/system peot")
        await sees(pilot, "Did you mean poet?")
        await pilot.press("escape")
        await send(pilot, "/system poet")
        await sees(pilot, "System prompt: Rhyme.")
        await send(pilot, "Hi")
        assert main.controller.session.path[0].setup.system == "Rhyme.\n[b]"

    drive(write, new_app(mode="chat"))
    assert load_settings().system_prompts == {"poet": "Rhyme.\n[b]"}
    drive(use, new_app(mode="chat"))


def test_a_notice_covers_no_text_and_a_search_shows_its_line():
    async def script(pilot, main):
        await send(pilot, "First line\nWe took the Straße to the ferry\nLast line")
        await idle(pilot)
        last_words = main.controller.session.path[0].answer.split()[-1]
        main.notify("[bold]A long notice. " * 8)
        await sees(pilot, "[bold]A long notice.")
        assert not main.notices.region.overlaps(main.transcript.region)
        assert last_words in on_screen(pilot.app)
        await pilot.press("ctrl+n", "f4", *"STRASSE")
        await sees(pilot, "  We took the Straße to the ferry")

    drive(script, size=(80, 24))


def test_settings_leave_out_what_does_not_apply():
    async def script(pilot, _):
        await pilot.press("f5")
        await sees(pilot, "Advanced")
        assert "Top-k" not in on_screen(pilot.app) and "Thinking" not in on_screen(pilot.app)
        await pilot.press("tab", "tab", "enter")
        await sees(pilot, "Top-k")
        await pilot.press("escape", "f8", "f5")
        await sees(pilot, "Thinking budget")
        assert not pilot.app.screen.query("#image_tokens")

    drive(script, new_app(seed=None))
