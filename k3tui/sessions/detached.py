"""The process that finishes pending work once the app has closed: a SessionRunner with no window.

On SIGTERM it saves its States and exits, and the work stays pending.
"""

import signal
import sys
import threading
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from k3tui.config import load_settings, open_model
from k3tui.errors import K3Error
from k3tui.sessions.processes import PUBLISH_SECONDS, OwnProcess, Task
from k3tui.sessions.runner import SessionRunner, explain
from k3tui.sessions.store import SessionStore
from k3tui.system import prepare_terminal, stop_signals


def main(process: OwnProcess) -> None:
    record = process.record
    tasks = record.tasks
    process.publish(tasks)  # with its pid, so that others can terminate it
    try:
        settings = replace(load_settings(), preset=record.preset)
        store = SessionStore()
        model = open_model(record.model, settings, record.model_options, lambda *_: None)
    except Exception as failure:
        process.close([task.as_ended(explain(failure)) for task in tasks])
        return

    # Until now there was nothing to save, and the signal ended the process at once. The handler
    # sets the event from a new thread, since this one may be holding the event's lock.
    terminated = threading.Event()
    for number in stop_signals():
        signal.signal(number, lambda *_: threading.Thread(target=terminated.set).start())
    prepare_terminal()  # so that Windows' shutting down is a signal too
    with closing(store), closing(SessionRunner(settings, process)) as runner:
        runner.model_options = record.model_options
        runner.use_model(model)
        for task in tasks:
            _start(runner, store, task)
        while runner.sessions and not terminated.wait(PUBLISH_SECONDS):
            _release_ended(runner, store)
            runner.publish()
        runner.close_worker()
        _release_ended(runner, store)


def _start(runner: SessionRunner, store: SessionStore, task: Task) -> None:
    try:
        session = store.claim(task.session)
    except K3Error as error:
        runner.record_ended(task.as_ended(str(error)))
        return
    if not session:  # a window has opened it meanwhile, and goes on with it
        return
    opened = runner.add(session)
    try:
        runner.start(opened)
    except Exception as failure:
        opened.error = explain(failure)


def _release_ended(runner: SessionRunner, store: SessionStore) -> None:
    for opened in runner.sessions:
        if not opened.busy:
            runner.record_ended(opened.task().as_ended(opened.error))
            runner.release(opened)
    runner.forget_deleted(store)


if __name__ == "__main__":
    inherited = OwnProcess.inherit(Path(sys.argv[1]))
    if inherited:
        main(inherited)
