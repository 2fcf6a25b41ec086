"""Runs a self-test's requests one at a time, under one bar of progress for them all."""

from contextlib import closing
from dataclasses import dataclass, field
from functools import partial

from k3tui.diagnostics.expectations import Observation
from k3tui.generation.events import Notice, Sweep
from k3tui.generation.hooks import NO_HOOKS, Hooks
from k3tui.generation.job import Job
from k3tui.model import Budget, Floats, Model
from k3tui.reporter import Reporter
from k3tui.request.prompt import encode
from k3tui.request.request import Request
from k3tui.scheduler.progress import JobProgress, Phase
from k3tui.scheduler.scheduler import Scheduler
from k3tui.units import format_time


@dataclass
class Trial:
    """A job under a budget, with the seconds predicted for it, and what it has computed."""

    job: Job
    budget: Budget
    prefill_seconds: float
    decode_seconds: float
    observed: Observation
    sweeps: list[Sweep] = field(default_factory=list)

    def seconds_done(self, progress: JobProgress) -> float:
        """How much of its predicted time some progress stands for."""
        if progress.phase is Phase.DECODE:
            return self.prefill_seconds + self.decode_seconds * progress.fraction
        return self.prefill_seconds * progress.fraction


class TrialQueue:
    """Add every trial, `announce` them, and then `run` each. None uses cached States or drafts."""

    def __init__(self, model: Model, reporter: Reporter) -> None:
        self._model = model
        self._reporter = reporter
        self._budget = model.engine.budget
        self._task = ""
        self._total_seconds = 0.0
        self._done_seconds = 0.0

    def add(self, request: Request, *, observe: bool = False, streamed: bool = False) -> Trial:
        """With `observe` its logits and routes are kept. With `streamed` it pins no weight."""
        model = self._model
        request = request.checked()
        prompt = encode(model, request)
        observed = Observation()
        hooks = NO_HOOKS
        if observe:
            hooks = Hooks(
                logits=partial(_keep_logits, observed, len(prompt)),
                routes=lambda _, rows: observed.routes.extend(rows.copy()),
            )
        budget = Budget(self._budget.total, trunk=0, cache=0) if streamed else self._budget
        plan = model.estimate_preset(budget).plan
        prefill = model.cost_model.predict_prompt(plan, len(prompt), len(prompt), 0)
        decode_sweeps = max((request.max_tokens or 0) - 1, 0)
        decode = decode_sweeps * model.cost_model.predict_token(plan, len(prompt)).seconds
        self._total_seconds += prefill + decode
        job = Job.from_request(model, request, prompt, hooks=hooks)
        return Trial(job, budget, prefill, decode, observed)

    def announce(self, task: str) -> None:
        self._task = task
        self._reporter.notice(f"{task} should take about {format_time(self._total_seconds)}.")

    def run(self, trial: Trial) -> Trial:
        """Runs a trial, unless it has run already."""
        job = trial.job
        if not job.unfinished:
            return trial
        self._model.set_budget(trial.budget)
        scheduler = Scheduler(self._model, drafts=0)
        scheduler.submit(job)
        with closing(scheduler.run()) as events:
            for event in events:
                if isinstance(event, Sweep):
                    trial.sweeps.append(event)
                elif isinstance(event, Notice):
                    self._reporter.notice(event.text)
                done = self._done_seconds + trial.seconds_done(scheduler.progress(job))
                self._reporter.progress(self._task, min(done / self._total_seconds, 1))
        self._done_seconds += trial.prefill_seconds + trial.decode_seconds
        trial.observed.ids = job.generated_ids
        trial.observed.text = job.text
        return trial


def _keep_logits(observed: Observation, prompt_length: int, first: int, rows: Floats) -> None:
    for row in rows[: max(prompt_length - first, 0)]:
        observed.mean_logits.append(float(row.mean()))
        observed.last_logits = row.copy()
