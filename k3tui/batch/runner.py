"""Runs a batch's pending jobs on one Scheduler, and keeps each result as it comes."""

import hashlib
import json
import threading
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path

from k3tui.batch.deadline import DeadlinePolicy
from k3tui.batch.dry_run import DryRun
from k3tui.batch.input import BatchInput, Sample
from k3tui.batch.partials import PartialAnswers
from k3tui.batch.results import JobName, ResultWriter, check_same_weights, read_results
from k3tui.errors import K3Error, OutputError
from k3tui.evaluation.routing_recorder import RoutingRecorder
from k3tui.generation.events import Event, Finished, Notice, Resting, Token
from k3tui.generation.hooks import NO_HOOKS
from k3tui.generation.job import Job
from k3tui.model import Model
from k3tui.request.footprint import reserving_jobs
from k3tui.request.request import MAX_SAMPLES
from k3tui.scheduler.checkpoints import Checkpoints, digest
from k3tui.scheduler.progress import JobProgress
from k3tui.scheduler.queue import MAX_JOBS
from k3tui.scheduler.scheduler import Scheduler
from k3tui.scheduler.state_cache import StateCache
from k3tui.time_limit import TimeLimit

# A group is what is read ahead at one time. Only the jobs of one group share prefixes.
MAX_GROUP_JOBS = 1024
MAX_GROUP_IDS = 250_000

Importer = Callable[[Job], int]  # stores a finished job as a session, and returns its number


class BatchRunner:
    """Call `skip_done` first, and then `estimate`, `run`, or both.

    `out` is the file of results, or None if they go to a stream. Unfinished jobs are saved in
    `folder`, which other batches may share. `chunk` and `drafts` are the Scheduler's.
    """

    def __init__(
        self,
        model: Model,
        batch: BatchInput,
        *,
        out: Path | None,
        folder: Path | None,
        cache: StateCache,
        limit: TimeLimit | None,
        routing: RoutingRecorder | None,
        chunk: int | None,
        drafts: int,
    ) -> None:
        self.total = len(batch)
        self.skipped = 0  # the jobs that an earlier run finished
        self.skipped_without_session = 0
        self.finish_reasons = Counter[str]()  # of the jobs that this run finished
        self.tokens = 0
        self._out = out
        self.partials: PartialAnswers | None = None

        self._model = model
        self._batch = batch
        self._limit = limit
        self._routing = routing
        self._positions_done = 0  # by the jobs that have results, at most
        self._max_tokens: int | None = None
        self._checkpoints = None
        if folder:
            self._checkpoints = Checkpoints(folder, prefix_name=_prefix_name(batch.path))
        self._scheduler = Scheduler(
            model, chunk=chunk, drafts=drafts, cache=cache, checkpoints=self._checkpoints
        )

    @property
    def jobs_left(self) -> int:
        return self.total - self.skipped - self.finish_reasons.total()

    def progress(self) -> JobProgress:
        """Of all the tokens that the pending jobs may decode."""
        return self._scheduler.total_progress(to_decode=self._max_tokens)

    def skip_done(self, *, repair: bool) -> None:
        """Skips the jobs that already have results.

        Only with `repair`, which `run` needs, does it remove what a kill left half written.
        """
        if not self._out:
            return
        if repair:
            self.partials = PartialAnswers(self._out)
        vouched = set()
        for name, result, where in read_results(self._out, repair=repair):
            tokens = _length(result.get("generated_ids"))
            self._positions_done += _length(result.get("prompt_ids")) + max(tokens - 1, 0)
            if self._batch.mark_done(self._model, name, result, where):
                identity = result.get("identity")  # earlier releases wrote none
                if isinstance(identity, str) and identity not in vouched:
                    check_same_weights(self._model, identity, where)
                    vouched.add(identity)
                self.skipped += 1
                if "session" not in result:
                    self.skipped_without_session += 1
                self._scheduler.record_reply(tokens, result.get("finish_reason"))
            if self.partials:
                self.partials.remove(name)

    def estimate(self, report: Callable[[float], None], *, check_room: bool) -> DryRun:
        """The work that is left. With `check_room`, a job that cannot fit the budget raises."""
        dry_run = DryRun(self._limit)
        for jobs in self._groups():
            # The cache is small, so it is searched only for the first group.
            estimate = self._scheduler.estimate(jobs, search_cache=not dry_run.jobs)
            if check_room:
                estimate.check_room()
            dry_run.add(jobs, estimate)
            report(dry_run.jobs / self.jobs_left)
        return dry_run

    def begin_routing(self) -> None:
        """Call it after `skip_done` and before `run`, once the RoutingRecorder is open."""
        assert self._routing
        owner = self._out.name if self._out else ""
        positions = self._positions_done + self._checkpointed_positions()
        if not self._routing.begin(owner, positions) and positions:
            notice = "The routing gets only the positions that are computed from now on."
            self._model.notices.append(notice)

    def run(
        self, results: ResultWriter, stop: threading.Event, importer: Importer | None = None
    ) -> Generator[Event, None, None]:
        """Yields the Scheduler's events, each after what it brought has been written."""
        self._max_tokens = self._batch.max_tokens()
        policy = DeadlinePolicy(self._scheduler, self._limit)
        groups = self._groups()
        try:
            policy.add(next(groups, []))
            with closing(self._scheduler.run(stop)) as events:
                for event in events:
                    self._record(event, results, importer)
                    if not stop.is_set():
                        policy.observe(event)
                        if len(policy) < MAX_JOBS:
                            policy.add(next(groups, []))
                    yield from map(Notice, self._model.take_notices())
                    yield event
        finally:
            self._save_partials(policy.unfinished)
        yield from map(Notice, self._model.take_notices())

    def remove_prefixes(self) -> None:
        """Deletes the saved States of shared prefixes. Call it once no job is left."""
        if self._checkpoints:
            self._checkpoints.remove_prefixes()

    def _checkpointed_positions(self) -> int:
        if not self._checkpoints or not self._checkpoints.saved_keys():
            return 0
        samples = chain.from_iterable(self._batch.pending(self._model))
        return self._checkpoints.computed_positions(self._model, map(self._key, samples))

    # ---- Making jobs ----

    def _groups(self) -> Iterator[list[Job]]:
        """The pending jobs. It keeps none that it has yielded, so a finished job is freed."""
        alone = len(self._batch) == 1
        group: list[Job] = []
        ids = 0
        for samples in self._batch.pending(self._model):
            first = samples[0]
            with reserving_jobs(self._model, replace(first.request, n=len(samples)), first.prompt):
                group += [self._make_job(sample, alone) for sample in samples]
            ids += len(samples) * len(first.prompt)
            if len(group) >= MAX_GROUP_JOBS or ids >= MAX_GROUP_IDS:
                yield _taken(group)
                ids = 0
        if group:
            yield _taken(group)

    def _key(self, sample: Sample) -> str:
        """The name of a job's checkpoint."""
        name, request, prompt, _ = sample
        stored_name = name if name.sample else name.id  # a line keeps its file if `n` is raised
        key = digest(self._model.fingerprint, stored_name, prompt.ids, request.as_json())
        return f"job-{key}.state"

    def _make_job(self, sample: Sample, alone: bool) -> Job:
        """Of many jobs, only what they share is cached: their replies would evict all else."""
        name, request, prompt, line = sample
        if not alone:
            prompt = replace(prompt, cache_points=prompt.cache_points[:-1])
        hooks = NO_HOOKS
        if self._routing:
            hooks = self._routing.hooks(
                _journal_name(name), line * MAX_SAMPLES + (name.sample or 0)
            )
        return Job.from_request(
            self._model,
            request,
            prompt,
            name=name,
            key=self._key(sample),
            hooks=hooks,
            cache_reply=alone,
        )

    # ---- Keeping what comes ----

    def _record(self, event: Event, results: ResultWriter, importer: Importer | None) -> None:
        match event:
            case Token():
                self.tokens += 1
            case Finished(job=job) if not job.unfinished:
                self._write(job, results, importer)
                self.finish_reasons[event.reason] += 1
                if self._checkpoints:
                    self._checkpoints.remove(job)
                if self.partials:
                    self.partials.remove(job.name)
                if self._routing and self._out:
                    self._routing.compact(_journal_name(job.name))
            case Resting():
                self._save_partials(event.jobs)

    def _write(self, job: Job, results: ResultWriter, importer: Importer | None) -> None:
        """If a job's result cannot be written, the job is saved for the next run to write it."""
        try:
            if self._routing:
                self._routing.finish(_journal_name(job.name), job)
            session = self._import(job, importer) if importer else None
            results.add(job, session, self._batch.date)
        except OutputError:
            if self._checkpoints:
                with suppress(OutputError):
                    self._checkpoints.keep(job)
            raise

    def _import(self, job: Job, importer: Importer) -> int | None:
        """The answer is worth more than its session, so a failure here is only a notice."""
        try:
            return importer(job)
        except K3Error as error:
            self._model.notices.append(f"Job {job.name} was not stored as a conversation. {error}")
            return None

    def _save_partials(self, jobs: Iterable[Job]) -> None:
        if self.partials is None:
            return
        try:
            self.partials.update(jobs)
        except OutputError as error:
            self._model.notices.append(f"The partial answers were not written. {error}")


def _length(ids: object) -> int:
    """Of a field in a result, which its user may have edited."""
    return len(ids) if isinstance(ids, list) else 0


def _taken(jobs: list[Job]) -> list[Job]:
    """Empties the list, and returns what it held."""
    taken = jobs.copy()
    jobs.clear()
    return taken


def _journal_name(name: JobName) -> str:
    return json.dumps([name.id, name.sample or 0])


def _prefix_name(batch_file: Path) -> str:
    """A prefix may not come up again once some jobs are done, so its file is named by its batch."""
    path = json.dumps(str(batch_file.resolve()))
    return f"prefix-{hashlib.sha256(path.encode()).hexdigest()[:8]}"
