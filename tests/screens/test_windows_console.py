"""The real program in a hidden console of Windows."""

import subprocess
from contextlib import closing
from pathlib import Path

import pytest
from helpers import DEMO, PATIENCE, WINDOWS, Outcome, spawn, wait_until

from k3tui.config import load_settings, remember
from k3tui.files import write_file
from k3tui.running import running_processes
from k3tui.sessions.processes import work_processes
from k3tui.sessions.store import SessionStore

pytestmark = pytest.mark.skipif(not WINDOWS, reason="test_terminal.py covers Linux and macOS")


@pytest.fixture
def window():
    remember({"seed": 1, "max_tokens": 100_000})  # a reply ends only when it is stopped
    options = {"stdout": None, "stderr": None, "creationflags": subprocess.CREATE_NO_WINDOW}
    process = spawn(DEMO, "--preset", "ultra", prelude="windows.obey_user()", **options)
    yield process
    process.kill()
    for other in work_processes():
        other.terminate()


def type_keys(text):
    write_file(Path("keys"), [text.encode()])
    wait_until(lambda: not Path("keys").exists())


def turn():
    with closing(SessionStore()) as store:
        return store.read(1).path[0]


def more_is_stored():
    count = len(turn().tokens)
    wait_until(lambda: len(turn().tokens) > count + 2, interval=0.1)


def test_work_can_be_stopped_in_its_window_and_goes_on_once_that_closes(window, cli, demo):
    from windows import CLOSE

    wait_until(running_processes, interval=0.1)
    type_keys("Bjørn said\r")
    wait_until(lambda: "in the app" in cli("status").out, interval=0.1)
    wait_until(lambda: turn().tokens, interval=0.1)
    assert "Stopped “Bjørn said”" in cli("stop").out and window.poll() is None

    type_keys("\r")
    more_is_stored()
    type_keys(CLOSE)
    assert window.wait(PATIENCE) == 0 and "in the background" in cli("status").out
    more_is_stored()
    assert "Stopped" in cli("stop").out and not work_processes()
    stored, sampling = turn(), load_settings().build_request(demo).sampling
    whole = Outcome(demo, stored.prompt_ids, len(stored.tokens), sampling=sampling)
    assert stored.token_ids == whole.ids


def test_run_saves_its_work_when_its_console_closes(demo):
    from windows import CLOSE

    flags = "--prompt", "Once", "--gen", 100_000, "--ignore-eos", "--save-state", "state"
    process = spawn("run", DEMO, *flags, prelude="windows.obey_user()")
    process.stdout.read(1)
    type_keys(CLOSE)
    process.communicate()
    assert process.returncode == 5 and demo.load_state("state").computed
