"""Runs the library's long work in the background of the app, each task in a child process.

So a task takes none of the app's memory or its GIL, and stops at once even in a stalled read.
All that a download or a pack has done is in its files, and resuming is running it again.
"""

import json
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, ClassVar, Generic, TypeVar

import msgspec

from k3tui.catalog.names import short_name
from k3tui.errors import BudgetError, K3Error, UsageError
from k3tui.library.entries import LibraryEntry
from k3tui.library.predictions import Predictions
from k3tui.model import Budget, Model
from k3tui.text import one_line
from k3tui.units import format_size, format_time

_PACE_UPDATES = 60  # over which the pace is averaged. There are four a second
_MIN_PACE_SECONDS = 2


class DownloadTask(msgspec.Struct, tag=True):
    noun: ClassVar[str] = "download"
    entry: LibraryEntry
    layers: int | None = None


class PackTask(msgspec.Struct, tag=True):
    noun: ClassVar[str] = "pack"
    entry: LibraryEntry


class SelfTestTask(msgspec.Struct, tag=True):
    noun: ClassVar[str] = "self-test"
    entry: LibraryEntry
    memory: int | None = None  # its budget; None is auto


class PredictTask(msgspec.Struct, tag=True):
    entries: list[LibraryEntry]
    memory: int


ModelTask = DownloadTask | PackTask | SelfTestTask
AnyTask = ModelTask | PredictTask
T = TypeVar("T", bound=AnyTask)


class TaskUpdate(msgspec.Struct, omit_defaults=True):
    """All that is known of a task. Its process writes one as a line of JSON, again and again."""

    step: str = "Starting"
    fraction: float = 0
    notice: str = ""  # the latest, until there is more progress
    outcome: str = ""  # a sentence, once it has ended
    hint: str = ""  # what to do next, for a user who is not in the library
    failed: bool = False
    report: str = ""  # a self-test's
    predictions: Predictions | None = None


class TaskProcess(Generic[T]):
    """A child process that runs a task, and the thread that follows it.

    It starts once `after` has ended, and runs inside the context `holding`.
    """

    def __init__(
        self,
        task: T,
        on_end: Callable[[TaskUpdate], None],
        after: "TaskProcess[Any] | None" = None,
        holding: AbstractContextManager[None] | None = None,
    ) -> None:
        self.task = task
        self.update = TaskUpdate()
        self.stopped = False
        self._history: deque[tuple[float, float]] = deque(maxlen=_PACE_UPDATES)
        self._child: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()  # so that a stop cannot miss a child that is starting
        self._thread = threading.Thread(
            target=self._run, args=[on_end, after, holding or nullcontext()], daemon=True
        )
        self._thread.start()

    def _run(
        self,
        on_end: Callable[[TaskUpdate], None],
        after: "TaskProcess[Any] | None",
        holding: AbstractContextManager[None],
    ) -> None:
        if after:
            after.wait()
        cause = "Its process ended unexpectedly. Try again."
        try:
            with holding:
                self._follow_child()
        except (K3Error, OSError) as error:
            cause = str(error)
        if not self.update.outcome and not self.stopped:
            self.update = TaskUpdate(outcome=cause, failed=True)
        if self.update.outcome:
            on_end(self.update)

    def _follow_child(self) -> None:
        command = [sys.executable, "-P", "-m", "k3tui.library.task_runner"]
        with self._lock:
            if self.stopped:
                return
            self._child = child = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
            )
        with child:
            assert child.stdin and child.stdout
            with child.stdin:
                child.stdin.write(json.dumps(msgspec.to_builtins(self.task)).encode())
            for line in child.stdout:
                with suppress(ValueError):  # a kill may cut the last line short
                    update = msgspec.convert(json.loads(line), TaskUpdate)
                    if update.step != self.update.step:
                        self._history.clear()
                    self._history.append((time.monotonic(), update.fraction))
                    self.update = update

    @property
    def running(self) -> bool:
        return not self.stopped and not self.update.outcome

    @property
    def pace(self) -> float:
        """The recent fraction of its step a second, or 0 if it is too early to tell."""
        history = list(self._history)
        if not history or history[-1][0] - history[0][0] < _MIN_PACE_SECONDS:
            return 0
        (began, first), (now, last) = history[0], history[-1]
        return (last - first) / (now - began)

    @property
    def progress(self) -> str:
        """Like "Downloading 43% · 12 MB/s · 2 min left"."""
        update, pace = self.update, self.pace
        parts = [f"{update.step} {update.fraction:.0%}" if update.fraction else f"{update.step}…"]
        if pace > 0:
            if (
                isinstance(self.task, DownloadTask)
                and not self.task.layers
                and self.task.entry.size
            ):
                parts.append(f"{format_size(pace * self.task.entry.size)}/s")
            parts.append(f"{format_time(max((1 - update.fraction) / pace, 1))} left")
        elif update.notice:
            parts.append(update.notice)
        return " · ".join(parts)

    def stop(self) -> None:
        with self._lock:
            self.stopped = True
            if self._child:
                self._child.terminate()

    def wait(self) -> None:
        self._thread.join()


class Tasks:
    """A window's background work: at most one task for each model, and the table's predictions."""

    def __init__(self) -> None:
        # Each model's last task, which may have ended, by `LibraryEntry.model`.
        self.latest: dict[str, TaskProcess[ModelTask]] = {}
        self.outcomes: dict[str, str] = {}  # likewise by model, for the screen to show and remove
        self.farewells: list[str] = []  # a sentence on each task that `close` paused
        self.predictions: Predictions | None = None
        self.prediction_error = ""
        self._predictor: TaskProcess[PredictTask] | None = None

    @property
    def running(self) -> dict[str, TaskProcess[ModelTask]]:
        return {model: process for model, process in self.latest.items() if process.running}

    def start(self, task: ModelTask, holding: AbstractContextManager[None] | None = None) -> None:
        model = task.entry.model
        name = short_name(model)
        if model in self.running:
            raise UsageError(f"{name} is busy.", "Wait for that, or pause it with Space.")

        def ended(update: TaskUpdate) -> None:
            if not isinstance(task, SelfTestTask):
                self._drop_prediction(model)
            lead = f"The {task.noun} of {name} failed. " if update.failed else f"{name}: "
            self.outcomes[model] = f"{lead}{update.outcome} {update.hint}".strip()

        self.latest[model] = TaskProcess(task, ended, self.latest.pop(model, None), holding)

    def start_selftest(self, entry: LibraryEntry, open_model: Model | None) -> None:
        """Tests a model in half of the open model's budget, which unpins weights to make room."""
        if any(isinstance(process.task, SelfTestTask) for process in self.running.values()):
            raise UsageError("Another self-test is running.", "Wait for it.")
        if not open_model:
            self.start(SelfTestTask(entry))
            return
        engine = open_model.engine
        half = min(engine.account.cap(engine.budget), engine.account.cap(Budget())) // 2
        try:
            open_model.check_spare(half)
        except BudgetError:
            raise UsageError(
                f"The self-test takes half of the memory budget, and {short_name(open_model.name)} "
                f"cannot run in the other {format_size(half)}.",
                "Raise the budget with F2, or open the demo first.",
            ) from None
        self.start(SelfTestTask(entry, half), engine.reserving(half))

    def forget(self, model: str) -> None:
        """Stops a model's task, waits until its files are closed, and drops what is known."""
        process = self.latest.get(model)
        if process:
            process.stop()
            process.wait()
            self.latest.pop(model, None)
        self._drop_prediction(model)

    def _drop_prediction(self, model: str) -> None:
        """For a model whose files have changed."""
        if self.predictions:
            self.predictions.models.pop(model, None)

    def predict(self, entries: list[LibraryEntry], memory: int) -> None:
        """Begins to replace `predictions`."""

        def ended(update: TaskUpdate) -> None:
            self.predictions = update.predictions
            self.prediction_error = update.outcome if update.failed else ""

        self.stop_predicting()
        self._predictor = TaskProcess(PredictTask(entries, memory), ended, self._predictor)

    def stop_predicting(self) -> None:
        if self._predictor:
            self._predictor.stop()

    def close(self) -> None:
        """Stops every task, and waits until each has saved its work."""
        self.farewells += [
            f"The {process.task.noun} of {one_line(short_name(model))} is paused. F6 resumes it."
            for model, process in self.running.items()
            if not isinstance(process.task, SelfTestTask)
        ]
        processes: list[TaskProcess[Any]] = [*self.latest.values()]
        processes += filter(None, [self._predictor])
        for process in processes:
            process.stop()
        for process in processes:
            process.wait()
