"""The one loop that runs jobs, with continuous batching. Every front end is a client of it."""

import gc
import math
import threading
import time
from collections import deque
from collections.abc import Collection, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from typing import Annotated

from msgspec import Meta

from k3tui.engine.draft_context import MAX_DRAFTS
from k3tui.errors import BudgetError, UsageError
from k3tui.generation.events import (
    Event,
    Finished,
    Notice,
    Progress,
    Prompted,
    Resting,
    Started,
    Sweep,
    Token,
)
from k3tui.generation.job import Job
from k3tui.generation.output import TokenOutput
from k3tui.generation.slot import Slot, SlotStatus
from k3tui.model import Model
from k3tui.sampling import Natural
from k3tui.scheduler.batching import Batcher
from k3tui.scheduler.checkpoints import Checkpoints
from k3tui.scheduler.estimate import Estimate, Estimator
from k3tui.scheduler.progress import JobProgress, ProgressTracker
from k3tui.scheduler.queue import SlotQueue
from k3tui.scheduler.speculative import Speculator
from k3tui.scheduler.state_cache import StateCache
from k3tui.scheduler.states import StateManager
from k3tui.scheduler.sweep import encode_image, first_unencoded_image, sweep_batch
from k3tui.validation import checked, wrong

CHECKPOINT_SECONDS = 600.0  # the most work that a kill may cost, where States are saved
_IDLE_SECONDS = 0.1

_Chunk = Annotated[Annotated[int, Meta(ge=1)] | None, "1 or more"]
_Drafts = Annotated[Natural, "0 or more"]


def check_sweep_limits(chunk: int | None, drafts: int) -> tuple[int | None, int]:
    return checked("--chunk", chunk, _Chunk), checked("--spec", drafts, _Drafts)


class Scheduler:
    """Runs jobs together, so that they share each read of the weights.

    It does nothing until `run` is pulled. Jobs are submitted and cancelled from any thread, and
    each gets the bits that it would get alone. `chunk` caps the positions in a sweep, and `drafts`
    the speculative ones of each job. Every `rest_every` seconds it saves unfinished jobs to the
    `cache` and the `checkpoints`, and yields `Resting`.
    """

    def __init__(
        self,
        model: Model,
        *,
        chunk: int | None = None,
        drafts: int = MAX_DRAFTS,
        rest_every: float | None = None,
        cache: StateCache | None = None,
        checkpoints: Checkpoints | None = None,
    ) -> None:
        if not isinstance(model, Model):
            raise wrong("model", model, "a Model")
        if cache is not None and getattr(cache, "model", None) is not model:
            raise wrong("cache", cache, "a StateCache of the same model")
        if rest_every is None:
            rest_every = CHECKPOINT_SECONDS if cache or checkpoints else math.inf
        self._interval = checked("rest_every", rest_every, Annotated[float, "seconds"])
        chunk, drafts = check_sweep_limits(chunk, drafts)
        chunk = chunk or model.config.context

        self.checkpoints = checkpoints
        self._model = model
        self._states = StateManager(model, cache, checkpoints)
        self._queue = SlotQueue(model, self._states)
        self._batcher = Batcher(model, self._states, chunk)
        self._speculator = Speculator(model, min(drafts, MAX_DRAFTS), chunk)
        self._progress = ProgressTracker(model, self._states.reusable)
        self._estimator = Estimator(model, self._states)
        self._running: dict[Slot, None] = {}  # in the order in which they started
        self._unannounced: deque[Slot] = deque()  # those of them that are yet to be sent Started
        self._checkpoint_at = math.inf
        self._pulled = threading.Lock()

        self._changes = threading.Condition()  # guards the rest
        self._jobs: dict[Slot, Job] = {}  # submitted, and yet to be sent Finished
        self._arrivals: list[Slot] = []
        self._cancelled: set[Slot] = set()
        self._preempted: set[Slot] = set()  # those of `_cancelled` whose States are to be freed

    def __len__(self) -> int:
        """The jobs that are waiting or running."""
        return len(self._jobs)

    def submit(self, *jobs: Job) -> None:
        """They join at the next step. A prefix of those that come together is computed once."""
        for job in jobs:
            if not isinstance(job, Job):
                raise wrong("A job", job, "a Job")
        with self._changes:
            slots = [*self._jobs, *(job.slot for job in jobs)]
            states = [id(state) for slot in slots if (state := slot.state)]
            shared = len(set(states)) < len(states) or len(set(slots)) < len(slots)
            if shared or any(job.model is not self._model for job in jobs):
                raise UsageError(
                    "Jobs that run together need the same model, and each its own State."
                )
            for job in jobs:
                if job.slot.status is not SlotStatus.FINISHED:
                    job.slot.status = SlotStatus.WAITING
                    self._progress.submitted(job.slot)
                    self._jobs[job.slot] = job
                    self._arrivals.append(job.slot)
            self._changes.notify()

    def cancel(self, job: Job) -> None:
        """It ends as `interrupted` within half a second, and goes on if it is submitted again."""
        with self._changes:
            if job.slot in self._jobs:
                self._cancelled.add(job.slot)

    def preempt(self, job: Job) -> None:
        """Cancels a job, and also moves its State out of memory: to its checkpoint, or to swap."""
        with self._changes:
            if job.slot in self._jobs:
                self._cancelled.add(job.slot)
                self._preempted.add(job.slot)

    def run(
        self, stop: threading.Event | None = None, *, wait: bool = False
    ) -> Generator[Event, None, None]:
        """Yields what happens, until no job is left or, with `wait`, until `stop` is set.

        Setting `stop` cancels every job. After an error, or if this is closed, they stay, and
        those that have checkpoints are saved.
        """
        if stop is not None and not hasattr(stop, "is_set"):
            raise wrong("stop", stop, "a threading.Event")
        if not self._pulled.acquire(blocking=False):
            raise UsageError("This Scheduler is already running. Finish or close that first.")
        try:
            yield from self._loop(stop or threading.Event(), wait)
        except GeneratorExit:
            if self.checkpoints:
                self._save_unfinished()
            raise
        except Exception:
            self._save_unfinished()
            raise
        finally:
            self._pulled.release()

    def abandon(self) -> list[Job]:
        """After `run` has raised: drops and returns the jobs that caused the error.

        If none did, as when a weight cannot be read, it drops all that it was working on. There is
        at least one if it has any, so that running it again gets further.
        """
        with self._changes:
            failed = [slot for slot in self._all_slots() if slot.at_fault]
            failed = failed or [*self._running] or [*self._queue.waiting][:1] or [*self._jobs]
            failed += [slot for slot in self._queue.waiting if set(slot.prefixes()) & set(failed)]
            jobs = [self._jobs[slot] for slot in failed if slot in self._jobs]
            self._arrivals = [slot for slot in self._arrivals if slot not in failed]
            self._leave(failed)
        for slot in failed:
            if slot.is_prefix or not slot.keep_state:  # the others may need its memory at once
                slot.detach()
        return jobs

    def _all_slots(self) -> set[Slot]:
        slots = {*self._running, *self._queue.waiting}
        return slots | {prefix for slot in slots for prefix in slot.prefixes()}

    def _clear_faults(self) -> None:
        for slot in self._all_slots():
            slot.at_fault = False

    def _save_unfinished(self) -> None:
        running = [slot for slot in self._running if slot.owns_state]
        self._states.checkpoint([*running, *self._queue.idle_with_work()])

    # ---- Progress and estimates ----

    def progress(self, job: Job) -> JobProgress:
        """From any thread: a job's phase, fraction, pace and time left, since it was submitted."""
        return self._progress.of_slot(job.slot)

    def total_progress(self, *, to_prefill: int = 0, to_decode: int | None = None) -> JobProgress:
        """The same for all of its work so far, which will come to so many positions or tokens."""
        return self._progress.total(to_prefill, to_decode)

    def estimate(self, jobs: Iterable[Job], *, search_cache: bool = True) -> Estimate:
        """The work that these jobs have left if they run here, whether or not they are submitted.

        It loads no State and writes nothing. Call it from the thread that pulls `run`.
        """
        return self._estimator.estimate([job.slot for job in jobs], search_cache)

    def record_reply(self, tokens: int, finish_reason: object) -> None:
        """Tells estimates of a reply from an earlier run. They learn from its own by themselves."""
        self._estimator.record_reply(tokens, finish_reason)

    # ---- The loop ----

    def _loop(self, stop: threading.Event, wait: bool) -> Iterator[Event]:
        self._clear_faults()
        self._checkpoint_at = time.monotonic() + self._interval
        while self._jobs or (wait and not stop.is_set()):
            yield from self._take_changes()
            if not (stop.is_set() and self._running):
                yield from self._admit()
            if stop.is_set():
                yield from self._interrupt(set(self._jobs))
                return
            if self._running:
                yield from self._step(stop)
            else:
                self._model.engine.review()
                self._model.engine.preload()
            if time.monotonic() > self._checkpoint_at and not stop.is_set():
                slots = [*self._running, *self._queue.idle_with_work()]
                self._states.checkpoint(slots)
                yield from self._resting(slots)
                self._checkpoint_at = time.monotonic() + self._interval

    def _take_changes(self) -> Iterator[Event]:
        with self._changes:
            self._changes.wait_for(lambda: self._jobs, _IDLE_SECONDS)
            arrivals, self._arrivals = self._arrivals, []
        self._running |= dict.fromkeys(slot for slot in arrivals if slot.done)  # to send the rest
        waiting = [slot for slot in arrivals if not slot.done]
        if waiting:
            self._queue.add(waiting, self._running)
        if self._cancelled:
            yield from self._send_outputs()
            yield from self._interrupt(set(self._cancelled))

    def _admit(self) -> Iterator[Event]:
        while True:
            started = False
            for slot in self._queue.admit(self._running):
                self._running[slot] = None
                with slot.own_work():
                    self._start(slot)
                self._unannounced.append(slot)
                started = True
            yield from self._notices()
            yield from self._send_outputs()
            if not started:
                return

    def _start(self, slot: Slot) -> None:
        slot.status = SlotStatus.RUNNING
        state = slot.need_state()
        self._progress.started(slot)
        self._estimator.started(slot)
        if not slot.prefilled:
            rows = [] if state.logits is None else [state.logits]
            slot.output.score_prompt(rows, state.computed)
        elif slot.output.generated:
            slot.output.finish_if_over()

    def _leave(self, slots: Collection[Slot]) -> None:
        self._queue.remove(slots)
        with self._changes:
            for slot in slots:
                self._running.pop(slot, None)
                self._jobs.pop(slot, None)
                self._cancelled.discard(slot)
                self._preempted.discard(slot)

    def _interrupt(self, slots: set[Slot]) -> Iterator[Event]:
        """Saves and stops these slots, along with the prefixes that only they need."""
        # Any others have only just been submitted, and are left for the next turn of the loop.
        stopped = [slot for slot in (*self._running, *self._queue.waiting) if slot in slots]
        needed = {
            prefix
            for slot in self._queue.waiting
            if slot not in slots
            for prefix in slot.prefixes()
        }
        to_save = [
            slot
            for slot in (*self._running, *self._queue.idle_with_work())
            if slot in slots or (slot.is_prefix and slot not in needed)
        ]
        saved = self._states.checkpoint(to_save)
        yield from self._resting(to_save)
        jobs = [self._jobs[slot] for slot in stopped]
        for slot in stopped:
            slot.status = SlotStatus.INTERRUPTED
            if slot in self._preempted and slot.state:
                if slot in saved:
                    slot.detach()
                else:
                    self._states.swap_out(slot)
        self._leave({*stopped, *to_save})
        if stopped and not self._jobs:
            self._states.keep_warm(stopped[-1])
        yield from (Finished(job, "interrupted") for job in jobs)

    def _resting(self, slots: list[Slot]) -> Iterator[Event]:
        yield from self._notices()
        if slots:
            yield Resting(tuple(self._jobs[slot] for slot in slots if not slot.is_prefix))

    def _notices(self) -> Iterator[Event]:
        return map(Notice, self._model.take_notices())

    # ---- A sweep ----

    def _step(self, stop: threading.Event) -> Iterator[Event]:
        try:
            yield from self._sweep(stop)
            return
        except BudgetError:
            preempted = self._queue.make_room(self._running)
            if preempted is None:
                if not any(slot.at_fault for slot in self._running):
                    max(self._running, key=lambda slot: len(slot.ids)).at_fault = True
                raise
        self._clear_faults()
        for slot in preempted:
            del self._running[slot]
        gc.collect()  # the error's traceback is a cycle, and holds the States that were let go

    def _sweep(self, stop: threading.Event) -> Iterator[Event]:
        def stopping() -> bool:
            return stop.is_set() or bool(self._cancelled)

        def pausing() -> bool:
            now = time.monotonic()
            turn_is_over = self._batcher.turn_is_over(now - started, bool(self._arrivals))
            return turn_is_over or now > self._checkpoint_at

        batch = self._batcher.choose(self._running)
        yield from self._speculator.add_drafts(batch, stopping)
        started = time.monotonic()

        if image := first_unencoded_image(batch):
            slot, image_id = image
            self._progress.begin_sweep({slot: batch[slot]}, self._queue.waiting)
            sweep = yield from self._track(encode_image(slot, image_id, stopping, pausing))
            self._progress.end_sweep(0, complete=False)
            self._batcher.observe(sweep)
            return

        self._progress.begin_sweep(batch, self._queue.waiting)
        sweep = yield from self._track(
            sweep_batch(self._model, batch, self._speculator, stopping, pausing)
        )
        self._progress.end_sweep(sweep.seconds, complete=sweep.positions > 0)
        self._batcher.observe(sweep)
        for slot, run in batch.items():
            if run.logits is not None and not slot.prefilled and not run.state.suspended:
                self._states.cache_prefill(slot)
        yield from self._draw_first_tokens()
        sweep = replace(sweep, tokens=sum(slot.output.unsent_tokens for slot in batch))
        self._estimator.observe(sweep, batch)
        yield sweep
        yield from self._send_outputs()

    def _track(self, steps: Generator[Progress, None, Sweep]) -> Generator[Progress, None, Sweep]:
        """Passes on a sweep's Progress events, once `progress` reflects each."""
        with closing(steps):
            while True:
                try:
                    step = next(steps)
                except StopIteration as end:
                    sweep: Sweep = end.value
                    return sweep
                self._progress.observe(step)
                yield step

    def _draw_first_tokens(self) -> Iterator[Event]:
        """Advances each slot whose State has computed all of its ids, as after a prefill."""
        for slot in list(self._running):
            with slot.own_work():
                if slot.done or slot.need_state().pending:
                    continue
            if slot.is_prefix:
                slot.status = SlotStatus.FINISHED
                continue
            if not slot.prefilled:
                slot.prefilled = True
                yield Prompted(self._jobs[slot])
            with slot.own_work():
                state = slot.need_state()
                assert state.logits is not None
                state.ids += slot.output.advance(state.logits)
        self._progress.count_tokens(self._running)

    def _send_outputs(self) -> Iterator[Event]:
        """Yields the slots' starts and what they have generated. What is not taken stays."""
        while self._unannounced:
            slot = self._unannounced.popleft()
            if slot in self._jobs:
                yield Started(self._jobs[slot])
        yield from self._draw_first_tokens()
        for slot in list(self._running):
            unsent = slot.output.unsent
            while unsent and isinstance(token := unsent[0], TokenOutput):
                unsent.popleft()
                yield Token(self._jobs[slot], *token)
            if slot.done:
                yield from self._finish(slot)

    def _finish(self, slot: Slot) -> Iterator[Event]:
        self._states.cache_finished(slot)
        yield from self._notices()
        job = self._jobs.get(slot)
        slot.status = SlotStatus.FINISHED
        self._leave([slot])
        if not job:  # a prefix
            return
        final = slot.output.unsent.popleft()
        assert not isinstance(final, TokenOutput)
        self._estimator.record_reply(slot.output.generated, final.reason)
        if not self._jobs:
            self._states.keep_warm(slot)
        yield Finished(job, *final)
        if not slot.keep_state:
            slot.detach()
