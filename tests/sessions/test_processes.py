"""What becomes of pending work when a window closes."""

import json
import subprocess
import sys
import time
from contextlib import closing

from helpers import DEMO, copy_model
from stored import store_session

from k3tui.config import Settings
from k3tui.errors import OutputError
from k3tui.locks import FileLock
from k3tui.screens.controller import Controller
from k3tui.sessions.database import Database
from k3tui.sessions.processes import OwnProcess, Task, work_processes
from k3tui.sessions.runner import SessionRunner
from k3tui.sessions.store import SessionStore


def leave_work(how, model=DEMO, before_closing=lambda: None):
    with closing(Controller(Settings(max_tokens=4))) as controller:
        controller.load(str(model), lambda *_: None)
        controller.enqueue(controller.read_prompt("Once"))
        controller.enqueue(controller.read_prompt(" Then"))
        controller.tick()
        before_closing()
        controller.begin_closing(how)
    deadline = time.monotonic() + 60
    while any(process.alive for process in work_processes()):
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_its_own_process_finishes_the_queue_and_the_next_window_says_so(cli):
    leave_work("detach")
    path = SessionStore().read(1).path
    assert [(turn.prompt, len(turn.tokens)) for turn in path] == [("Once", 4), (" Then", 4)]
    assert "“Once” was finished at" in cli("status").out
    with closing(Controller(Settings())) as controller:
        controller.take_over_all(None)
        assert "was finished" in controller.notices[0] and not controller.runner.working
    assert cli("status").out == "Nothing is running.\n"


def test_a_failure_there_is_reported_and_the_prompts_are_given_back(cli, tmp_path):
    folder = copy_model(DEMO, tmp_path / "model")
    leave_work("detach", folder, (folder / "config.json").unlink)
    status = cli("status").out
    assert "failed at" in status and "config.json" in status
    with closing(Controller(Settings())) as controller:
        controller.take_over_all(None)
        assert "config.json" in controller.notices[0] and not controller.runner.working
    assert SessionStore().read(1).draft == "Once\n Then"


def test_paused_work_waits_for_its_own_model_and_can_be_given_up(cli):
    leave_work("pause")
    with closing(Controller(Settings())) as controller:
        controller.take_over_all("another")
        assert not controller.runner.working
    assert "paused; then 2 queued prompts" in cli("status").out
    assert "Stopped" in cli("stop").out and not work_processes()
    assert SessionStore().read(1).draft == "Once\n Then"


def test_a_process_that_only_has_the_record_s_pid_is_not_signalled(cli, monkeypatch):
    """As when the lock's holder is in a container, or on another machine."""
    monkeypatch.setattr("k3tui.sessions.processes._EXIT_SECONDS", 0)
    leave_work("pause")
    (process,) = work_processes()
    waiting = [sys.executable, "-c", "input()"]
    with (
        subprocess.Popen(waiting, stdin=subprocess.PIPE) as stranger,
        FileLock.acquire(process.path.with_suffix(".lock")),
    ):
        for detached in (False, True):
            changes = {"pid": stranger.pid, "host": "attic", "detached": detached}
            process.path.write_text(json.dumps(json.loads(process.path.read_text()) | changes))
            ended = cli("stop")
            assert ended.status == 1 and "another machine or container (attic)" in ended.err
        assert "(attic)" in cli("status").out
        with closing(Controller(Settings())) as controller:
            controller.take_over_all(None)
            assert "(attic)" in controller.notices[0] and not controller.runner.working
        stranger.communicate(b"\n")
    assert stranger.returncode == 0 and len(SessionStore().read(1).queue) == 2


def test_a_deleted_session_leaves_its_text_in_no_file(cli, home):
    def holders():
        files = (path for path in home.rglob("*") if path.is_file())
        return {path.suffix for path in files if b"Once" in path.read_bytes()}

    with closing(Controller(Settings())):  # an open window keeps the write-ahead log alive
        leave_work("detach")
        assert holders() >= {".json", ".db-wal"}
        assert cli("sessions", "delete", "Once").status == 0
        assert not holders() and not list(home.rglob("*.state"))
    assert cli("status").out == "Nothing is running.\n"


def test_a_deletion_with_no_room_to_erase_says_so(cli, monkeypatch):
    def query(database, sql, *values, query=Database.query):
        if sql == "VACUUM":
            raise OutputError("database or disk is full")
        return query(database, sql, *values)

    leave_work("detach")
    monkeypatch.setattr(Database, "query", query)
    ended = cli("sessions", "delete", "Once")
    assert ended.status == 3 and "may still be there" in ended.err
    assert not SessionStore().exists(1)


def test_a_process_that_is_alive_drops_the_title_of_a_deleted_session(cli):
    number = store_session("Secret")
    process = OwnProcess.create()
    with closing(SessionStore()) as store, closing(SessionRunner(Settings(), process)) as runner:
        runner.record_ended(Task(number, "Secret").as_ended(""))
        assert cli("sessions", "delete", "Secret").status == 0
        runner.forget_deleted(store)
    assert not process.path.exists()


def test_the_detached_process_does_not_import_textual():
    code = "import sys, k3tui.sessions.detached; print('textual' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
