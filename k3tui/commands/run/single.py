"""A run of one prompt, whose text is printed as it comes."""

import json
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import Any

from k3tui.batch.dry_run import DryRun
from k3tui.batch.results import holds_result_of
from k3tui.commands import info
from k3tui.commands.run.recording import recording, routing_recorder, write_routing
from k3tui.commands.run.samples import SavedSamples, has_several_samples
from k3tui.commands.shared.caching import state_cap
from k3tui.commands.shared.console import Console
from k3tui.commands.shared.hashing import hashing_in_background
from k3tui.commands.shared.opening import open_for_work
from k3tui.commands.shared.outputs import flag_of, protect_model
from k3tui.commands.shared.results import report_place, save_json
from k3tui.commands.shared.stopping import CLOSED_PIPE, Stop
from k3tui.errors import INTERRUPTED, K3Error, OutputError, UsageError
from k3tui.evaluation.logits_dump import LogitsDump, positions_done
from k3tui.evaluation.routing_recorder import RoutingRecorder
from k3tui.files import write_file
from k3tui.generation.events import (
    Event,
    Finished,
    Notice,
    Prompted,
    Started,
    Sweep,
    Token,
)
from k3tui.generation.hooks import NO_HOOKS, Hooks
from k3tui.generation.job import Job
from k3tui.generation.metadata import history_of, saved_job
from k3tui.generation.result import job_result, run_result, seconds_per_token
from k3tui.model import Model
from k3tui.request.footprint import reserving_jobs
from k3tui.request.images import image_cost
from k3tui.request.layers import Layer, build_request, count_prompts, resumed_request
from k3tui.request.prompt import encode
from k3tui.scheduler.checkpoints import Checkpoints, digest
from k3tui.scheduler.scheduler import Scheduler
from k3tui.scheduler.state_cache import StateCache
from k3tui.system import is_closed_pipe, peak_rss
from k3tui.text import printable
from k3tui.units import format_size, format_time, plural

_FOR_ONE_SAMPLE = ("load_state", "dump_all_logits", "session")


def run(args: Namespace, layer: Layer, console: Console, stop: Stop, start: float) -> int:
    if not count_prompts(layer) and not args.load_state:
        raise UsageError("Give a prompt with --prompt, --prompt-file, --ids or --messages.")
    if args.shard:
        raise UsageError("--shard splits a batch. Add --batch, or leave it out.")
    for name in _FOR_ONE_SAMPLE:
        if getattr(args, name) is not None and has_several_samples(layer):
            raise UsageError(f"{flag_of(name)} is for one sample. Leave out --n, or use a batch.")
    with open_for_work(args, console) as model:
        protect_model(args, model)
        single = _SingleRun(args, model, layer, console, stop, start)
        return single.dry_run() if args.dry_run else single.run()


def _make_jobs(
    args: Namespace, model: Model, layer: Layer, hooks: Callable[[int], Hooks], now: datetime | None
) -> list[Job]:
    """A job for each sample, or the one job that goes on from --load-state.

    `hooks` gives those of the sample with an index. `now` is the date for a chat template.
    """
    options: dict[str, Any] = {"hooks": hooks(0), "key": args.save_state and args.save_state.name}
    if args.session is not None:
        from k3tui.sessions.importing import ALTERNATIVES  # the database is slow to load

        options["alternatives"] = ALTERNATIVES
    if args.load_state:
        state = model.load_state(args.load_state)
        saved = saved_job(state)
        chat = history_of(state).chat
        request = resumed_request(saved.request if saved else None, layer, model, chat)
        job = Job.resume(model, state, request, **options) if request else None
        if not job:
            request = build_request(layer, model=model, earlier_chat=chat)
            job = Job.from_request(model, request, state=state, **options)
        return [job]
    request = build_request(layer, model=model)
    prompt = encode(model, request, now=now)
    with reserving_jobs(model, request, prompt):
        first, *others = request.samples()
        jobs = [Job.from_request(model, first, prompt, keep_state=not others, **options)]
        for index, other in enumerate(others, 1):
            jobs.append(
                Job.from_request(model, other, prompt, hooks=hooks(index), cache_reply=False)
            )
    return jobs


class _SingleRun:
    """Prints the first sample as it is generated, and any others after it."""

    def __init__(
        self,
        args: Namespace,
        model: Model,
        layer: Layer,
        console: Console,
        stop: Stop,
        start: float,
    ) -> None:
        self._args = args
        self._model = model
        self._console = console
        self._stop = stop
        self._start = start
        self._started = False
        self._sweeps: list[Sweep] = []
        self._failures: list[K3Error] = []

        self._dump = LogitsDump(args.dump_all_logits) if args.dump_all_logits else None
        self._routing = routing_recorder(args, model)
        self._samples = None
        if args.save_state and has_several_samples(layer):
            self._samples = SavedSamples(args.save_state)
        now = self._samples.date if self._samples else None
        self._jobs = _make_jobs(args, model, layer, self._hooks, now)
        self._job = self._jobs[0]
        if self._samples:
            self._samples.adopt(self._jobs)
        if args.dump_logits and self._job.generated:
            raise UsageError("The saved job is past its prompt. Leave out --dump-logits.")
        if args.session is not None:
            from k3tui.sessions.importing import check_storable

            check_storable(self._job.request, self._job.prompt)
        self._state_cap = state_cap(args, console)

    def _hooks(self, sample: int) -> Hooks:
        hooks = self._routing.hooks(str(sample), sample) if self._routing else NO_HOOKS
        dump = self._dump
        if not dump:
            return hooks

        def before_checkpoint() -> None:
            if hooks.before_checkpoint:
                hooks.before_checkpoint()
            dump.save()

        return replace(hooks, logits=dump.append, before_checkpoint=before_checkpoint)

    def dry_run(self) -> int:
        cache = None  # a new session's is empty
        if self._args.session is None:
            cache = StateCache(self._model, self._state_cap)
        estimate = self._new_scheduler(cache).estimate(self._jobs)
        estimate.check_room()
        dry_run = DryRun(self._stop.limit)
        dry_run.add(self._jobs, estimate, deadline_policy=False)
        print(printable(self._heading()), dry_run, sep="\n")
        return 0

    def run(self) -> int:
        """Returns the exit status. If one output fails, the others are still written."""
        args, job = self._args, self._job
        self._stop.patient = True
        with ExitStack() as stack:
            self._open_outputs(stack)
            if args.save_state:
                stack.enter_context(hashing_in_background(self._model))
            scheduler, events = self._submit(stack)
            self._attempt(partial(self._follow, scheduler, events))
            self._print_rest()
            # These come first, since no later run goes on with a job that is saved finished.
            if self._dump:
                self._attempt(self._write_dump)
            if self._routing:
                self._attempt(self._write_routing)
            if args.save_state and not self._samples and job.state:
                self._attempt(partial(job.save, args.save_state))
            if args.out:
                self._attempt(self._write_result)
            for saved in (self._routing, self._samples):
                if saved and self._succeeded:
                    saved.discard()
        for failure in self._failures[1:]:
            self._console.warn(failure)
        if self._failures:
            raise self._failures[0]
        self._summarise()
        return 0 if self._finished else INTERRUPTED

    @property
    def _finished(self) -> bool:
        return not any(sample.unfinished for sample in self._jobs)

    @property
    def _succeeded(self) -> bool:
        return self._finished and not self._failures

    # ---- Starting ----

    def _open_outputs(self, stack: ExitStack) -> None:
        if self._samples:
            stack.enter_context(self._samples.holding(self._args.out))
        if self._routing:
            self._begin_routing(self._routing, stack)
        if self._dump:
            stack.enter_context(self._dump.open(self._job))
            if positions_done(self._job) > 0 and not self._dump.rows:
                path = self._dump.path
                self._console.warn(f"{path} gets only the rows that are computed from now on.")

    def _begin_routing(self, routing: RoutingRecorder, stack: ExitStack) -> None:
        args, job = self._args, self._job
        resumable = bool(args.save_state or args.load_state)
        stack.enter_context(recording(args, routing, resumable=resumable))
        done = self._samples.positions_done() if self._samples else positions_done(job)
        if done > 0 and job.prompt.start:
            done += 1  # a follow-up also computes the last token of the turn before it
        if routing.begin(digest(job.prompt.ids, job.prompt.start), done) < positions_done(job):
            self._console.warn("The routing lacks positions that were computed without it.")

    def _new_scheduler(self, cache: StateCache | None) -> Scheduler:
        args = self._args
        checkpoints = None
        if self._samples:
            checkpoints = self._samples.checkpoints
        elif args.save_state:
            checkpoints = Checkpoints(args.save_state.parent, resume=False)
        return Scheduler(
            self._model, chunk=args.chunk, drafts=args.spec, cache=cache, checkpoints=checkpoints
        )

    def _submit(self, stack: ExitStack) -> tuple[Scheduler, Generator[Event, None, None]]:
        if self._args.session is None:
            scheduler = self._new_scheduler(StateCache(self._model, self._state_cap))
            events = scheduler.run(self._stop)
        else:
            from k3tui.sessions.importing import importing

            session = stack.enter_context(importing(self._job, self._args.session, self._state_cap))
            scheduler = self._new_scheduler(session.cache)
            events = session.record(scheduler.run(self._stop))
        scheduler.submit(*self._jobs)
        if len(self._jobs) > 1:  # samples start only after the prefill that they share
            self._announce(scheduler)
        return scheduler, events

    def _heading(self) -> str:
        """The model, and the cost of each image that is yet to be prefilled."""
        job = self._job
        pending = job.ids[job.state.begun if job.state else 0 :]
        images = [image for id_, image in job.prompt.images.items() if id_ in pending]
        lines = [info.headline(self._model), *(image_cost(self._model, each) for each in images)]
        if images:
            lines.append("--image-tokens N shrinks images.")
        return "\n".join(lines)

    def _announce(self, scheduler: Scheduler) -> None:
        progress = scheduler.progress(self._job)
        reused = min(progress.cached, len(self._job.prompt))
        line = f"Reusing {plural(reused, 'token')}. " if reused else ""
        line += f"Estimate: about {format_time(progress.prefill_seconds)}"
        line += f" for {plural(progress.to_prefill, 'new token')}"
        if progress.to_decode != 0:
            line += f", then {format_time(progress.seconds_per_token)} a token"
        if progress.to_decode:
            line += f": {format_time(scheduler.estimate(self._jobs).seconds)} in all"
        self._console.note(f"{self._heading()}\n{line}.")

    # ---- Following ----

    def _follow(self, scheduler: Scheduler, events: Generator[Event, None, None]) -> None:
        with closing(events):
            for event in events:
                if isinstance(event, Finished) and not event.job.unfinished:
                    self._keep(event.job)
                if getattr(event, "job", self._job) is self._job:
                    self._report(scheduler, event)
                if self._console.needs_update and not isinstance(event, Finished):
                    shown = next((job for job in self._jobs if job.unfinished), self._job)
                    progress = scheduler.progress(shown)
                    self._console.show(progress, progress.fraction)

    def _keep(self, finished: Job) -> None:
        if self._routing:
            self._routing.finish(str(self._jobs.index(finished)), finished)
        if self._samples and not self._finished:
            self._attempt(partial(self._samples.checkpoints.keep, finished))

    def _report(self, scheduler: Scheduler, event: Event) -> None:
        job = self._job
        match event:
            case Token():
                self._print(event.text, event.channel)
            case Finished():
                self._print(event.text, "answer")
            case Sweep():
                self._sweeps.append(event)
            case Notice():
                self._console.warn(event.text)
            case Started() if not self._started:  # it comes again after a preemption
                self._started = True
                if len(self._jobs) == 1:
                    self._announce(scheduler)
                self._print_text(job)
            case Prompted() if self._args.dump_logits:
                assert job.state and job.state.logits is not None
                write_file(self._args.dump_logits, [job.state.logits.tobytes()])

    def _print_rest(self) -> None:
        """The first sample's tool calls, and the other samples."""
        self._print_calls(self._job)
        for number, sample in enumerate(self._jobs[1:], 2):
            self._print("\n", "answer")
            self._console.note(f"Sample {number}:")
            self._print_text(sample)
            self._print_calls(sample)
        if self._job.generated and (not self._model.tokenizer or str(self._args.out) == "-"):
            self._print("\n", "answer")

    def _print_text(self, job: Job) -> None:
        self._print(job.reasoning, "reasoning")
        self._print(job.text, "answer")

    def _print_calls(self, job: Job) -> None:
        lines = [f"{json.dumps(call.as_json())}\n" for call in job.tool_calls]
        if lines and job.text and not job.text.endswith("\n"):
            self._print("\n", "answer")
        self._print("".join(lines), "answer")

    def _print(self, text: str, channel: str) -> None:
        try:
            self._console.write(text, sys.stderr if channel == "reasoning" else sys.stdout)
        except OSError as error:
            if is_closed_pipe(error) or self._stop.is_set():
                self._stop.request(CLOSED_PIPE)
            else:
                self._stop.request("an error")
                self._failures.append(
                    OutputError(f"Cannot write the text: {error.strerror}. Make room.")
                )

    # ---- Ending ----

    def _attempt(self, step: Callable[[], None]) -> None:
        try:
            step()
        except K3Error as error:
            self._failures.append(error)

    def _write_dump(self) -> None:
        assert self._dump
        if self._succeeded:
            self._dump.finish()
        else:
            self._dump.save()
        report_place(self._dump.path, self._dump.written, self._console)

    def _write_routing(self) -> None:
        assert self._routing
        write_routing(self._args, self._routing, self._console, finished=self._succeeded)

    def _write_result(self) -> None:
        seconds = time.monotonic() - self._start
        result = job_result(self._job) | run_result(self._model, self._sweeps, seconds)
        if len(self._jobs) > 1:
            result["samples"] = map(job_result, self._jobs)
        overwrite = self._finished or not holds_result_of(self._args.out, self._job)
        save_json(self._args.out, result, self._console, overwrite=overwrite)

    def _summarise(self) -> None:
        if self._stop.reason == CLOSED_PIPE:
            return
        job = self._job
        tokens = sum(sample.generated for sample in self._jobs)
        line = f"{plural(tokens, 'token')} in {format_time(time.monotonic() - self._start)}"
        if pace := seconds_per_token(self._sweeps):
            line += f", {format_time(pace)} a token"
        line += f", peak RSS {format_size(peak_rss())}."
        if job.perplexity is not None:
            line += f" The prompt's perplexity is {job.perplexity:.4g}."
        if not self._finished:
            line += f" Stopped by {self._stop.reason}."
            if self._samples:
                line += " Run the same command to go on."
            elif self._args.save_state:
                line += f" --load-state {self._args.save_state} finishes the job."
        elif job.finish_reason == "context":
            line += f" Reached the context limit of {plural(self._model.config.context, 'token')}."
        elif job.finish_reason == "length" and job.request.max_tokens:
            line += f" Reached the limit of --gen {job.request.max_tokens}."
        self._console.note(line)
