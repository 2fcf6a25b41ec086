"""The child process of a task. It reads the task from standard input, and writes its updates.

It ends as for Ctrl-C when it is terminated, and at once when nobody reads the updates.
"""

import json
import os
import signal
import sys
import threading
from contextlib import suppress

import msgspec

from k3tui.errors import INTERRUPTED, BudgetError, K3Error
from k3tui.library.predictions import predict, recent_speeds
from k3tui.library.tasks import (
    AnyTask,
    DownloadTask,
    PackTask,
    PredictTask,
    SelfTestTask,
    TaskUpdate,
)
from k3tui.model import Budget
from k3tui.reporter import Reporter
from k3tui.storage.opening import open_checkpoint
from k3tui.storage.pack import pack, pack_folder
from k3tui.units import plural

_UPDATE_SECONDS = 0.25


def _download(task: DownloadTask, reporter: Reporter) -> TaskUpdate:
    from k3tui.catalog.download.downloader import download  # slow, and only this task needs it

    download(task.entry.repository, [task.entry.folder], task.layers, None, reporter)
    if task.layers:
        layers = plural(task.layers, "layer")
        return TaskUpdate(outcome=f"Its first {layers} are here.", hint="In F6, T tests them.")
    return TaskUpdate(outcome="Downloaded.", hint="F6 opens, packs or tests it.")


def _pack(task: PackTask, reporter: Reporter) -> TaskUpdate:
    checkpoint = open_checkpoint(task.entry.model, reporter)
    ratio = pack(checkpoint, pack_folder(checkpoint), reporter.progress)
    return TaskUpdate(
        outcome=f"Packed. Its trunk is {1 - ratio:.0%} smaller when it is next opened."
    )


def _selftest(task: SelfTestTask, reporter: Reporter) -> TaskUpdate:
    from k3tui.diagnostics.selftest import Verdict, run_selftest  # likewise
    from k3tui.diagnostics.selftest_report import format_report

    try:
        budget = Budget(task.memory)
        test = run_selftest(task.entry.model, reporter, threading.Event(), budget=budget)
    except BudgetError as error:
        raise K3Error(error.problem, "It gets half of the memory budget, which F2 sets.") from None
    verdicts = {Verdict.PASSED: "passed", Verdict.FAILED: "FAILED"}
    verdict = verdicts.get(test.verdict, "was inconclusive")
    hint = "In F6, T shows its report."
    return TaskUpdate(outcome=f"The self-test {verdict}.", hint=hint, report=format_report(test))


def _run(task: AnyTask, reporter: Reporter) -> TaskUpdate:
    """Does a task, and returns its last update."""
    try:
        match task:
            case DownloadTask():
                return _download(task, reporter)
            case PackTask():
                return _pack(task, reporter)
            case SelfTestTask():
                return _selftest(task, reporter)
            case PredictTask():
                predictions = predict(task.entries, recent_speeds(), task.memory)
                return TaskUpdate(outcome="Predicted.", predictions=predictions)
    except OSError as error:
        return TaskUpdate(outcome=f"{error}.", failed=True)
    except Exception as error:
        from k3tui.sessions.runner import explain  # likewise

        return TaskUpdate(outcome=explain(error), failed=True)


def _write(update: TaskUpdate) -> None:
    try:
        print(json.dumps(msgspec.to_builtins(update)), flush=True)
    except OSError:  # the app was killed
        os._exit(INTERRUPTED)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    task = msgspec.convert(json.load(sys.stdin), AnyTask)
    update = TaskUpdate()
    ended = threading.Event()

    def progress(step: str, fraction: float) -> None:
        if step == update.step and fraction > update.fraction:
            update.notice = ""
        update.step, update.fraction = step, float(fraction)

    def notice(text: str) -> None:
        update.notice = text

    def keep_writing() -> None:
        while not ended.wait(_UPDATE_SECONDS):
            _write(update)

    writer = threading.Thread(target=keep_writing, daemon=True)
    writer.start()
    with suppress(KeyboardInterrupt):
        last = _run(task, Reporter(progress, on_notice=notice))
        ended.set()
        writer.join()
        _write(last)


if __name__ == "__main__":
    main()
