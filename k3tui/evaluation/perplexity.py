"""Scores a text's windows in shared sweeps, and keeps what is done through any kill."""

import hashlib
import math
import threading
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from k3tui.checkpoint.archive import Archive, Arrays, write_archive
from k3tui.checkpoint.headers import DamagedError
from k3tui.errors import UsageError
from k3tui.evaluation.logits_file import LogitsReader, LogitsWriter, report_of
from k3tui.evaluation.report import PerplexityReport, Source, Subject, read_finished
from k3tui.evaluation.routing import Routing, Trace, is_finished_routing, uses_per_position
from k3tui.evaluation.shards import Shard
from k3tui.evaluation.totals import Measurement, Totals, measure
from k3tui.evaluation.windows import Windows, scored_in
from k3tui.generation.events import Event
from k3tui.generation.hooks import Hooks
from k3tui.generation.job import Job
from k3tui.generation.logprobs import log_probabilities
from k3tui.model import Floats, Model, Sameness
from k3tui.request.request import Request
from k3tui.scheduler.checkpoints import Checkpoints
from k3tui.scheduler.progress import JobProgress
from k3tui.scheduler.queue import MAX_JOBS
from k3tui.scheduler.scheduler import Scheduler

VERSION = 1
MIN_SWEEP_POSITIONS = 1024  # a save follows each sweep, and is slow beside a small model
MIN_RELATIVE_SPEED = 0.97  # a sweep takes no more windows once it is this near the best speed


@dataclass(frozen=True)
class Extras:
    """What is compared and written besides the perplexity."""

    against: LogitsReader | None = None
    logits: LogitsWriter | None = None
    routing: Routing | None = None
    trace: Trace | None = None  # which needs `routing`


class Evaluation:
    """One perplexity run. Call `resume`, pull `run`, and once the report is finished, `finish`.

    Its files begin with `name`, a digest of all that was asked, so only the same run resumes them.
    Windows are added to the totals in order, once they are complete. Until then each keeps its own
    measurements by position, so a position that is computed twice is counted once.
    """

    _folder: Path
    _scheduler: Scheduler
    _trace: Trace  # among the unfinished work, so that an earlier trace stays until `finish`

    def __init__(self, model: Model, windows: Windows, shard: Shard, extras: Extras) -> None:
        self.model = model
        self.windows = windows
        self.extras = extras
        against = extras.against.first_row_digest() if extras.against else None
        subject = Subject(model.fingerprint, windows.context, len(windows), windows.digest, against)
        against_file = extras.against.sha256() if extras.against else None
        self.report = PerplexityReport(subject, shard, Totals(), model.identity(), against_file)
        if extras.routing:
            extras.routing.ids_sha256 = windows.digest
        written = [str(file.path.resolve()) for file in (extras.logits, extras.trace) if file]
        asked = msgspec.json.encode([subject, shard, bool(extras.routing), written])
        self.name = f"perplexity-{hashlib.sha256(asked).hexdigest()[:24]}"
        self._to_prefill = 0

    # ---- A run that has finished before ----

    def finished_result(self, out: Path | None, routing: Path | None) -> dict[str, Any] | None:
        """The result of this same run, if it has finished and its files are all as it left them."""
        if self.extras.logits:
            stored = report_of(self.extras.logits.path)
            same = stored and self.report.is_same_run(stored, self.model)
            result = stored.as_json() if stored and same else None
        else:
            result = read_finished(out, self.report, self.model) if out else None
        return result if result and self._has_finished_routing(routing) else None

    def _has_finished_routing(self, path: Path | None) -> bool:
        positions = len(self.report.numbers) * (self.windows.context - 1)
        trace = self.extras.trace
        if trace and trace.uses != positions * uses_per_position(self.model):
            return False
        if not path:
            return True
        if not is_finished_routing(path):
            return False
        stored = Routing.load(path)
        return (
            stored.fingerprint == self.model.fingerprint
            and stored.ids_sha256 == self.windows.digest
            and stored.shard == self.report.shard
            and stored.positions == positions
            and self.model.compare_identity(stored.identity) is Sameness.SAME
            and (not trace or trace.begins_with(stored))
        )

    # ---- Saving and resuming ----

    def path_of(self, suffix: str) -> Path:
        """One of its files of unfinished work."""
        return self._folder / f"{self.name}.{suffix}"

    def check_folder(self, folder: Path) -> None:
        """Refuses a folder in which other weights, or other saved logits, left this run's files."""
        totals = folder / f"{self.name}.totals"
        source = Source.read(totals) if totals.exists() else None
        if source and not self.report.is_same_run(source.report, self.model):
            raise UsageError(
                f"{folder} holds unfinished work from other weights or another --against, or "
                "those files have changed since. Name another --out, or delete that folder."
            )

    def resume(self, folder: Path) -> None:
        """Loads what an earlier run left in the folder, or else begins the output files."""
        self._folder = folder
        self._scheduler = Scheduler(self.model, drafts=0, checkpoints=Checkpoints(folder))
        self._trace = Trace(self.path_of("trace"))
        extras = self.extras
        if not self._load_totals():
            self._remove_files("*")
            if extras.logits and not extras.logits.holds(self._own_windows(), 0):
                extras.logits.begin(self._own_windows())
        Source(1, self.report).write(self.path_of("totals"), mode=0o600)
        if extras.trace and extras.routing:
            self._trace.truncate(extras.routing.uses)
        self._save_totals()
        self._to_prefill = self.report.left * (self.windows.context - 1)

    def _own_windows(self) -> Iterator[list[int]]:
        return (self.windows[number] for number in self.report.numbers)

    def finish(self) -> None:
        """Puts the trace and the logits in their places, and deletes the unfinished work."""
        if self.extras.trace:
            self.extras.trace.copy_from(self._trace)
        if self.extras.logits:
            self.extras.logits.finish(self.report)
        self._remove_files("*")

    def save(self, suffix: str, metadata: object, arrays: Arrays) -> None:
        """Writes one of its files, once the logits that it accounts for are on the disk."""
        if self.extras.logits:
            self.extras.logits.sync()
        write_archive(self.path_of(suffix), "evaluation", VERSION, metadata, arrays)

    def _save_totals(self) -> None:
        routing = self.extras.routing
        if self.extras.trace:
            self._trace.sync()
        self.save("totals", self.report.totals, routing.arrays if routing else {})

    def _load_totals(self) -> bool:
        extras = self.extras
        path = self.path_of("totals")
        if not path.exists():
            return False
        try:
            archive = Archive(path, "evaluation", VERSION)
            totals = archive.metadata(Totals)
            arrays = {name: archive.read(name) for name in archive}
            archive.finish()
        except DamagedError as error:
            self.model.notices.append(f"Starting afresh, since {path} {error.reason}.")
            return False
        done = totals.positions // len(scored_in(self.windows.context))
        intact = not extras.logits or extras.logits.holds(self._own_windows(), done)
        earlier = None
        if extras.routing:
            earlier = Routing.of(self.model, self.report.shard)
            earlier.counts = arrays["counts"]
            earlier.weights = arrays["weights"]
            earlier.positions = done * (self.windows.context - 1)
        if not intact or (earlier and not self._has_trace_of(earlier)):
            notice = "Starting afresh, since an unfinished output is gone or was overwritten."
            self.model.notices.append(notice)
            return False
        self.report.totals = totals
        if extras.routing and earlier:
            extras.routing.add(earlier)
        return True

    def _has_trace_of(self, earlier: Routing) -> bool:
        """Whether the trace, if one is wanted, goes as far as the routing of an earlier run."""
        output = self.extras.trace
        if not output or self._trace.begins_with(earlier):
            return True
        if not output.begins_with(earlier):  # 4e25f54 wrote an unfinished trace there
            return False
        self._trace.copy_from(output)
        return True

    def _remove_files(self, pattern: str) -> None:
        for path in self._folder.glob(f"{self.name}.{pattern}"):
            path.unlink()

    # ---- Running ----

    def predict_seconds(self) -> float:
        """For the windows that are left."""
        return self.report.left * self._seconds_per_window(self._windows_per_sweep())

    def progress(self) -> JobProgress:
        """Through the windows that were left when it was resumed."""
        return self._scheduler.total_progress(to_prefill=self._to_prefill)

    def run(self, stop: threading.Event) -> Generator[Event, None, None]:
        """Yields the Scheduler's events, and adds windows to the report a sweep at a time."""
        while self.report.left and not stop.is_set():
            numbers = self.report.numbers[self.report.done :][: self._windows_per_sweep()]
            windows = [_Window(self, number) for number in numbers]
            self._scheduler.submit(*(window.job for window in windows))
            with closing(self._scheduler.run(stop)) as events:
                yield from events
            complete = list(takewhile(lambda window: not window.job.unfinished, windows))
            for window in complete:
                self._add(window)
            self._save_totals()
            for window in complete:
                self._remove_files(f"{window.number}.*")

    def _seconds_per_window(self, windows: int) -> float:
        """In a sweep of so many windows."""
        positions = windows * self.windows.context
        cost = self.model.cost_model.predict(self.model.engine.plan, positions, 0, windows)
        return cost.seconds / windows

    def _windows_per_sweep(self) -> int:
        """The fewest that are nearly as fast as any number that fits the budget."""
        context = self.windows.context
        limit = self.model.states_that_fit(context, MAX_JOBS, context, len(scored_in(context))) or 1
        counts = range(min(math.ceil(MIN_SWEEP_POSITIONS / context), limit), limit + 1)
        seconds = {count: self._seconds_per_window(count) for count in counts}
        best = min(seconds.values())
        return min(count for count in counts if MIN_RELATIVE_SPEED * seconds[count] <= best)

    def _add(self, window: "_Window") -> None:
        self.report.totals.count(map(Measurement._make, window.measurements.tolist()))
        if self.extras.routing:
            self.extras.routing.count(window.routes)
        if self.extras.trace:
            self._trace.append(window.routes)


class _Window:
    """The job that prefills all but the last id of a window, and what has been measured of it."""

    def __init__(self, evaluation: Evaluation, number: int) -> None:
        model = evaluation.model
        self.number = number
        self._evaluation = evaluation
        self._ids = evaluation.windows[number]
        if model.tokenizer and model.tokenizer.bos_ids:
            self._ids[0] = model.tokenizer.bos_ids[0]
        self._scored = scored_in(len(self._ids))

        routed = len(self._ids) - 1 if evaluation.extras.routing else 0
        model.check_spare(4 * routed * math.prod(model.config.routes_shape))
        self.routes = np.full((routed, *model.config.routes_shape), -1, np.float32)
        self.measurements = np.zeros((len(self._scored), len(Measurement._fields)))

        checkpoint = evaluation.path_of(f"{number}.state")
        if not self._load():
            checkpoint.unlink(missing_ok=True)  # it is of no use without its measurements
        hooks = Hooks(
            logits=self._measure,
            routes=self._record_routes if routed else None,
            first_logits=self._scored.start,
            before_checkpoint=self._save,
        )
        request = Request(prompt=self._ids[:-1], max_tokens=0)
        self.job = Job.from_request(model, request, key=checkpoint.name, hooks=hooks)

    def _measure(self, first_position: int, rows: Floats) -> None:
        extras = self._evaluation.extras
        number_in_shard = self.number - self._evaluation.report.numbers.start
        for position, logits in enumerate(rows, first_position):
            row = position - self._scored.start
            logprobs = log_probabilities(logits)
            saved = extras.against.logprobs(self.number, row) if extras.against else None
            self.measurements[row] = measure(logprobs, self._ids[position + 1], saved)
            if extras.logits:
                extras.logits.write(number_in_shard, row, logprobs)

    def _record_routes(self, position: int, routes: Floats) -> None:
        self.routes[position : position + len(routes)] = routes

    def _save(self) -> None:
        """Saves the measurements before each checkpoint, so they are never older than its State."""
        arrays: Arrays = {"measured": self.measurements, "routes": self.routes}
        self._evaluation.save(f"{self.number}.measured", None, arrays)

    def _load(self) -> bool:
        """Loads the measurements that an earlier run saved. False if they are absent or damaged."""
        path = self._evaluation.path_of(f"{self.number}.measured")
        try:
            archive = Archive(path, "evaluation", VERSION)
            archive.read("measured", into=self.measurements)
            archive.read("routes", into=self.routes)
            archive.finish()
        except DamagedError:
            return False
        return True
