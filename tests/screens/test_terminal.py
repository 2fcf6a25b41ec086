"""The real program on a real pseudo-terminal."""

import random
import re
import signal
import termios
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from helpers import DEMO, Outcome

from k3tui.config import load_settings, remember
from k3tui.sessions.processes import work_processes
from k3tui.sessions.store import SessionStore
from tools.terminal import Terminal

PANE = slice(1, 34), slice(0, 84)


@pytest.fixture
def start(faulty):
    remember({"seed": 1, "max_tokens": 100_000})  # a reply ends only when it is stopped
    terminals = []

    def start(*arguments, env=None, **options):
        """The slow disk keeps replies short, since tests compute them again."""
        terminals.append(Terminal(*arguments, env=env or faulty("slow", 300), **options))
        return terminals[-1]

    yield start
    for terminal in terminals:
        terminal.close()
    for process in work_processes():
        process.terminate()


def shown(terminal):
    text = "".join(line[PANE[1]] for line in terminal.lines[PANE[0]])
    return "".join(character for character in text if character.isascii() and character.isalnum())


def session():
    with closing(SessionStore()) as store:
        return store.read(1)


def stored():
    (turn,) = session().path
    return turn


def stored_text():
    return "".join(c for c in stored().prompt + stored().answer if c.isascii() and c.isalnum())


def begin(start, **options):
    terminal = start(DEMO, "--preset", "ultra", **options)
    terminal.wait_for("RSS")
    terminal.type("Once upon a time\r")
    terminal.wait_for("Token ")
    terminal.wait(lambda: len(stored().tokens) > 5 and "Enter" not in shown(terminal))
    return terminal


@pytest.mark.parametrize("how", ["ctrl+q", "SIGTERM", "lost"])
def test_leaving_in_mid_reply_saves_the_state_and_restores_the_terminal(how, start):
    remember({"keep_working": False})
    terminal = begin(start, owned=how != "lost")
    if how == "lost":
        terminal.hang_up()
        terminal.process.wait(30)
    else:
        terminal.type("\x11") if how == "ctrl+q" else terminal.process.send_signal(signal.SIGTERM)
        assert terminal.finish() == 0
        assert termios.tcgetattr(terminal.slave) == terminal.modes_at_start
        assert b"\x1b[?1049l" in terminal.received and b"Traceback" not in terminal.received
    assert not work_processes() and not session().pending
    turn, again = stored(), start("--continue")
    assert turn.finish == "interrupted"
    positions = len(turn.prompt_ids) + len(turn.tokens)
    again.wait(lambda: any(f"{n:,} reused" in again.lines[35] for n in (positions - 1, positions)))
    assert turn.answer.split()[0] in "".join(again.lines)
    assert any("Memory" in line and "ultra" in line for line in again.lines)


@pytest.mark.slow
def test_work_goes_on_after_a_hang_up_is_taken_back_and_can_be_stopped(start, cli, demo):
    def more_is_stored(terminal):
        count = len(stored().tokens)
        while len(stored().tokens) < count + 5:
            terminal.read(0.02) if terminal.process.poll() is None else time.sleep(0.02)
            assert time.monotonic() < deadline

    deadline, terminal = time.monotonic() + 90, begin(start)
    terminal.type("Then\r")
    terminal.wait_for("Queued 1 Then")
    terminal.hang_up()
    assert terminal.process.wait(30) == 0
    more_is_stored(terminal)
    status = cli("status").out
    assert "in the background" in status and "“Once upon a time”" in status
    assert "then 1 queued prompt" in status
    assert cli("run", DEMO, "--prompt", "Once", "--gen", 1).status == 0

    terminal = start()
    terminal.wait_for("Queued 1 Then")
    terminal.wait_for("Token ")
    more_is_stored(terminal)
    terminal.wait(lambda: re.search(r"(?s)in the app.*should end by", cli("status").out))
    terminal.type("\x11")
    assert terminal.finish() == 0 and b"Still generating in 1 session" in terminal.received

    assert "Stopped “Once upon a time”" in cli("stop").out
    assert cli("status").out == "Nothing is running.\n" and session().draft == "Then"
    turn, sampling = stored(), load_settings().build_request(demo).sampling
    assert turn.token_ids == Outcome(demo, turn.prompt_ids, len(turn.tokens), sampling=sampling).ids


def test_stop_leaves_a_window_open(start, cli):
    terminal = begin(start)
    terminal.wait(work_processes)
    with ThreadPoolExecutor() as shell:  # the app would stall if its terminal were not read
        stopping = shell.submit(cli, "stop")
        terminal.wait(stopping.done)
    assert "Stopped" in stopping.result().out
    terminal.wait_for("Stopped. Enter continues.")


# The letters of what the app itself may write in the pane's rows: a hint, and notices.
OWN_WORDS = [
    "Entercontinues",
    "ReplayingpositionsfromthenearestsavedstateatThetextisallhere",
    "ReplayingpositionsfromthestartThetextisallhere",
    "Quitorclosetheterminalandthisgoesonktuistatusfollowsit",
]


@pytest.mark.slow
def test_every_token_that_was_shown_survives_kills(start, demo, rounds):
    dice, terminal, counts = random.Random(0), begin(start), []
    kills = rounds(8)
    for kill in range(kills):
        deadline = time.monotonic() + dice.uniform(0, 0.25)
        while time.monotonic() < deadline:
            terminal.read(0.01)
        terminal.process.kill()
        terminal.finish()
        # The kill may tear the last frame, so each line is looked for alone.
        for line in terminal.lines[PANE[0]]:
            letters = "".join(c for c in line[PANE[1]].split("▌")[0] if c.isascii() and c.isalnum())
            is_ours = any("".join(filter(str.isalpha, letters)) in words for words in OWN_WORDS)
            assert letters in stored_text() or is_ours, line
        counts.append(len(stored().tokens))
        if kill < kills - 1:
            terminal = start("--continue")
            terminal.wait(lambda t=terminal: b"Opening" in t.received or b"RSS" in t.received)
            terminal.wait(lambda: len(stored().tokens) > counts[-1] + 1)
    turn = stored()
    whole = Outcome(
        demo, turn.prompt_ids, counts[-1], sampling=load_settings().build_request(demo).sampling
    )
    assert turn.token_ids == whole.ids


def test_a_paste_is_one_prompt_and_fast_typing_is_not_overtaken(start):
    remember({"max_tokens": 1})
    terminal = start(DEMO)
    terminal.wait_for("RSS")
    terminal.type("\x1b[200~one\rtwo\x1b[201~\nthree\rfour")
    terminal.type(b" caf\xe9 \x1b[0;;28783:22612:24456:39640:21834u")
    terminal.wait_for("Reached the token limit")
    terminal.wait(lambda: session().draft == "four caf\ufffd 灯塔很高啊")
    assert stored().prompt == "one\ntwo\nthree"


def test_a_crash_keeps_the_draft_and_does_not_exit_with_0(start):
    terminal = start(DEMO)
    terminal.wait_for("RSS")
    terminal.type("kept")
    terminal.wait_for("kept")
    terminal.type("\x1b[0;;99999999u")  # no character has that code, and Textual raises
    assert terminal.finish() == 1 and session().draft == "kept"


def test_run_draws_its_progress_on_a_terminal(start, disk, cli):
    arguments = ("run", DEMO, "--prompt", "Once", "--gen", 30, "--preset", "ultra", "--no-cache")
    beginning = cli(*arguments).out.strip()[:8]
    terminal = start(*arguments, env=disk.env)

    def begun():
        while terminal.read(0):
            pass
        return any(beginning in line for line in terminal.lines)

    disk.allow_until(begun)
    terminal.wait(lambda: b"of 30" in terminal.received)
    disk.open()
    assert terminal.finish() == 0
    assert "░" not in "".join(terminal.lines)
