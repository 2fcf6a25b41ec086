"""Attachments in the app: completing their paths, and their folded lines."""

import pytest
from driving import Gate, drive, idle, new_app, on_screen, sees, send, until
from pdfs import pdf_of
from pytest_textual_snapshot import SVGImageExtension
from staging import Stage

from k3tui.sessions.mentions import attached
from k3tui.sessions.turns import Setup, StoredToken, Turn
from k3tui.widgets.transcript.marks import prefill_offset
from k3tui.widgets.transcript.passages import View, parts_of, split_prompt

FILES = {
    "src/.env": "TOKEN=1",
    "src/ferry.py": "def sail():\n    return 'at nine'\n",
    "src/fares/prices.csv": "adult,4\nchild,2\n",
    "src/logo.png": "\0",
    "notes/ferry times.txt": "Out at 9.\nBack at 5.\n",
}
REPLY = r"""**Fares:** 2*4 + 3*2 = 14, from `prices.csv` and __init__.py in C:\Users\ann\.cache.

$$
\hat{y}_{i}
- x
$$

| Command | Does |
|---|---|
| `ls | wc -l` | counts files |"""


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / "work" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "work" / name).write_text(text)
    monkeypatch.chdir(tmp_path / "work")


def test_completions_are_listed_as_one_types_and_never_change_what_enter_sends():
    async def script(pilot, main):
        box, listed = main.prompt, main.prompt.completion_list
        await pilot.press(*"See @fer")
        await sees(pilot, "notes/ferry times.txt")
        await pilot.press("down", "enter")
        assert box.value == 'See @"notes/ferry times.txt" '
        await pilot.press(*"@prcs", "tab")
        assert box.value.endswith('" @src/fares/prices.csv ')
        await until(pilot, lambda: not listed.display)

        await pilot.press("x", "left", "left", "left")  # back into a mention
        assert not listed.display

        box.set_value("")
        await pilot.press(*"Hi @fer")
        await until(pilot, lambda: listed.display)
        await pilot.press("escape")
        assert not listed.display
        await pilot.press("r")
        await until(pilot, lambda: listed.display)
        await pilot.press("enter")
        await until(pilot, lambda: main.controller.session.path and not main.busy)
        assert main.controller.session.path[0].prompt == "Hi @ferr"
        await pilot.press("up")
        assert box.value == "Hi @ferr" and not listed.display

    drive(script, new_app(max_tokens=1))


def test_esc_closes_the_list_before_it_stops_a_reply(monkeypatch):
    gate = Gate(monkeypatch, after=0)

    async def script(pilot, main):
        await pilot.press("a", "enter", "@")
        await until(pilot, lambda: gate.reached and main.prompt.completion_list.display)
        await pilot.press("escape")
        assert not main.prompt.completion_list.display
        gate.opened.set()
        await idle(pilot)
        assert main.controller.session.path[0].finish == "length"

    drive(script, new_app(max_tokens=1))


@pytest.mark.parametrize("mode", [pytest.param("continuation", marks=pytest.mark.slow), "chat"])
def test_an_attachment_is_one_line_until_it_is_clicked_or_searched(mode):
    async def script(pilot, main):
        transcript = main.transcript
        await send(pilot, "Read @src and @notes/*.txt")
        await sees(pilot, "▸ src/ (2 files) · left out: .env (secret)")
        assert "▸ notes/*.txt (1 file)" in transcript.text and "sail" not in transcript.text
        for is_open in (True, False):
            await pilot.click(transcript.pane, (5, 0))
            assert ("def sail" in transcript.text) == is_open

        await pilot.press("ctrl+f", *"at ")
        await sees(pilot, "Back at 5")
        assert "at nine" in transcript.text
        await pilot.press(*"nine", "escape")
        assert "at nine" in on_screen(pilot.app) and "Back at 5" not in transcript.text

    drive(script, new_app(mode=mode, max_tokens=1))


def test_prefill_crosses_a_folded_line_in_the_time_that_its_text_takes():
    files = f"log.txt:\n```\n{'x' * 9990}\n```\n\n"
    turn = Turn(None, f"{files}What next?", [0] * 100, Setup(), "", 0, attached=len(files))
    parts = parts_of([turn], View(), {turn: split_prompt(turn)})
    assert prefill_offset(parts, 50) == len("log.txt (1 line)") // 2


def test_pictures(snapshot, monkeypatch):
    Stage(monkeypatch)
    pdf_of("Ferry at 9", "Back at 5").write("timetable.pdf")
    taken = {}

    async def take(pilot, name):
        main = pilot.app.main
        for width, height in [(140, 45), (80, 24)]:
            await pilot.resize_terminal(width, height)
            await until(pilot, lambda: main.prompt.size.width < width == main.size.width)  # noqa: B023
            await until(pilot, lambda: not main.app.workers)
            await until(pilot, lambda: main._cost == main.cost_of(main.prompt.value))
            await until(pilot, lambda: main.controller.model.engine.status().idle)
            main.tick()
            await pilot.pause()
            taken[f"{name}-{width}x{height}"] = pilot.app.export_screenshot(simplify=True)

    async def script(pilot, main):
        text = "Check @timetable.pdf against @src and @src/ferry.py:2"
        controller = main.controller
        controller.conversation.say(text, controller.setup, files=attached(text))
        controller.session.append(StoredToken(1, REPLY, "answer"), "stop")
        main.redraw(to_end=True)
        await take(pilot, "folded")
        await pilot.press("ctrl+f", *"child")
        await take(pilot, "found")
        await pilot.press("escape", "ctrl+o", *"And @fer")
        await sees(pilot, "notes/ferry times.txt")
        await sees(pilot, "new tokens")
        await take(pilot, "completing")

    drive(script, new_app("demo", mode="chat", preset="laptop"))
    stored = snapshot.use_extension(SVGImageExtension)
    assert not [picture for picture, svg in taken.items() if stored(name=picture) != svg]
