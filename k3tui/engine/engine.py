"""The Engine: it runs sweeps (forward passes) and draft passes within a memory budget."""

import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from typing import Any, TypeVar

import numpy as np

from k3tui import machine
from k3tui.checkpoint.checkpoint import Checkpoint
from k3tui.checkpoint.draft_model import DraftCheckpoint
from k3tui.checkpoint.identity import Identity, Sameness, compare_identities
from k3tui.engine.draft_context import BACKLOG, MAX_WAITING, DraftContext
from k3tui.engine.draft_model import DraftBlock, DraftModel, DraftPass
from k3tui.engine.drives import Copy, Drive, Drives
from k3tui.engine.failures import BUFFERED, SCALAR, draft_failure, lost_mirror, raise_for_status
from k3tui.engine.handle import Handle
from k3tui.engine.memory import MARGIN, BatchShape, MemoryAccount, largest_fitting
from k3tui.engine.native import (
    Floats,
    choose_kernels,
    ffi,
    floats,
    kernel_sets,
    lib,
    temporary_floats,
)
from k3tui.engine.plan import Plan, Planner
from k3tui.engine.presets import Budget, preset_budget
from k3tui.engine.state import State, last_step
from k3tui.engine.sweeps import (
    Counters,
    Progress,
    Run,
    Sweep,
    batch_shape_of,
    fresh_positions,
    fresh_snapshots,
    pairs,
)
from k3tui.engine.tables import Tables
from k3tui.engine.trunk import Trunk
from k3tui.engine.usage import load_usage, save_usage
from k3tui.engine.zeros import WHOLE_FILE, AllowedZeros
from k3tui.errors import BudgetError, K3Error, StateError, UsageError
from k3tui.system import trim_heap
from k3tui.units import MB

MAX_THREADS = 1024
_MEASURE_SECONDS = 0.1  # between readings of RSS, while sweeps are quick and alike
_SMALL_RESERVATION = MARGIN // 8  # fits in the margin, so it needs no new plan
_PRELOAD_BYTES = 32 * MB  # at a time, which a new job may have to wait for
POLL_SECONDS = 0.05

T = TypeVar("T")
_COUNTED = attrgetter(*Counters._fields)


@dataclass(frozen=True)
class Status:
    """A reading of the engine at one moment. Every figure but `ceiling` is measured."""

    budget: Budget
    ceiling: int  # the RSS that the budget allows
    rss: int
    plan: Plan
    waiting: bool  # the running sweep needs more than the budget, which applies once it ends
    progress: Progress | None
    counters: Counters
    drives: tuple[Drive, ...]
    filled: tuple[float, ...]  # of each layer and then the head: the share that is pinned and read
    pinned_bytes: int
    cached_bytes: int
    state_bytes: int
    idle: bool  # no job is running, though weights may be preloading


class Engine:
    """Drives the C engine for one model, under a budget that may change at any time.

    `trunk` holds the model's own tiles, and `tiles` holds those followed by the draft model's.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        identity: Identity,
        trunk: Trunk,
        zeros: AllowedZeros,
        budget: Budget | str = "auto",
        threads: int | None = None,
        kernels: str | None = None,
        copies: Sequence[Copy] = (),
        draft_checkpoint: DraftCheckpoint | None = None,
    ) -> None:
        self.checkpoint = checkpoint
        self.identity = identity
        self.config = checkpoint.config
        self.trunk = trunk
        self.kernels = choose_kernels(kernels)
        self.threads = machine.usable_cores() if threads is None else threads
        if not 1 <= self.threads <= MAX_THREADS:
            raise UsageError(f"--threads is {threads}, but should be 1 to {MAX_THREADS}.")
        self.draft_model = DraftModel(draft_checkpoint) if draft_checkpoint else None
        tiles = trunk.followed_by(self.draft_model.tiles) if self.draft_model else trunk
        self.tiles = tiles
        if trunk.crcs is not None:  # which tell a tile of zeros from a damaged one
            zeros = replace(zeros, ranges={**zeros.ranges, trunk.paths[-1]: WHOLE_FILE})
        self.drives = Drives(tiles.paths, zeros, copies)
        tables = Tables(checkpoint, tiles, self.drives, zeros, draft_checkpoint)
        identity.check_unchanged()  # so the stamps and the vectors just read are of these weights
        trim_heap()
        self.planner = Planner(checkpoint, tiles, self.drives.file_drives)
        workspace = partial(_workspace, tables, self.threads, self.draft_model)
        self.account = MemoryAccount(self.config, self.planner, workspace, self.draft_model)

        self._size = BatchShape()  # of the running sweep, or else of a single token
        self._workspace = floats(0)
        self._filled = False  # whether a sweep has read all that the plan pins
        self.budget = self.check_budget(budget)
        self.plan, self._peak = self.account.plan(self.budget, self._size)
        self._planned_cap = 0
        self._applied = False  # the C engine has all of `plan`
        self._needs: object = None  # what the last sweep's plan was made for
        self._measured_at = 0.0
        self._replans = 0

        self._sweeping = threading.Lock()
        self._started: float | None = None  # when the running sweep began
        self._pausing = False  # the caller has asked to suspend the running sweep
        self._drafted = False  # a draft pass has run since the last sweep
        self._preloaded: Plan | None = None  # the plan that is being filled while idle, or has been
        self._usage_changed = False  # since it was saved
        self._draft_failures: list[str] = []
        self._told: set[str] = set()  # the notices that have been taken

        opened = ffi.new("k3_engine **")
        index = kernel_sets().index(self.kernels)
        raise_for_status(lib.k3_open(tables.model, index, self.threads, opened), checkpoint, trunk)
        self._handle = Handle(opened[0], tables)
        load_usage(checkpoint.fingerprint, self._expert_usage())
        self._handle.call(self._replan).result()

    def close(self) -> None:
        self._preloaded = None
        self._handle.close()
        self._workspace = floats(0)

    # ---- Budgets ----

    def resolve(self, budget: Budget | str) -> Budget:
        """The Budget that a preset's name stands for, or the Budget itself."""
        if isinstance(budget, Budget):
            return budget
        if not isinstance(budget, str):
            raise UsageError(
                f"A budget is a preset's name or a Budget, and {repr(budget)[:40]} is neither. "
                "Write 1 GB as Budget(1_000_000_000)."
            )
        return preset_budget(budget, self.planner.trunk_bytes, self.planner.expert_bytes)

    def check_budget(self, budget: Budget | str) -> Budget:
        """Resolves a budget, and raises BudgetError unless it can decode a token here."""
        budget = self.resolve(budget)
        token = BatchShape(context=self._size.context)
        self.account.check(budget, token, -self.account.held_by_sweeps())
        self.account.check_machine(budget, token)
        return budget

    def preview(self, budget: Budget | str, runs: int = 1, context: int = 0) -> tuple[Plan, int]:
        """The plan and ceiling for decoding under a budget, perhaps of several States."""
        budget = self.resolve(budget)
        growth = -self.account.held_by_sweeps()
        if context:
            growth = self.account.in_place_of_states(runs, context)
        size = BatchShape(runs, runs, max(context, self._size.context), runs)
        plan, peak = self.account.plan(budget, size, growth)
        return plan, self.account.ceiling(budget, peak)

    def set_budget(self, budget: Budget | str) -> None:
        """Changes the budget, from any thread. A running sweep adopts it at its next step."""
        self.budget = self.check_budget(budget)
        lib.k3_pause(self._handle.pointer, True)
        self._handle.call(self._replan)

    def review(self) -> None:
        """Plans again if the memory that the machine can spare has changed the budget's cap."""
        if self.account.cap(self.budget) != self._planned_cap:
            self._planned_cap = self.account.cap(self.budget)
            with suppress(K3Error, RuntimeError):  # closed meanwhile
                lib.k3_pause(self._handle.pointer, True)
                self._handle.call(self._replan)

    @contextmanager
    def reserving(self, size: int) -> Iterator[None]:
        """Unpins weights until the caller can allocate `size` bytes within the budget.

        Any thread may call it. It waits for a running sweep's next steps, or for the sweep's end if
        there is no room beside it.
        """
        account = self.account
        account.check(self.budget, BatchShape(), size - account.held_by_sweeps())
        account.reservations.append(size)
        try:
            if size > _SMALL_RESERVATION:
                begun = self._replans + 1
                call = self._handle.call(self._replan)
                while not wait([call], _MEASURE_SECONDS).done:
                    if self._replans > begun and self._peak <= account.cap(self.budget):
                        break
                    if self._replans <= begun:  # the first may have been under way already
                        lib.k3_pause(self._handle.pointer, True)
            yield
        finally:
            account.reservations.remove(size)

    def _replan(self, growth: int = 0) -> None:
        """Measures the process, and gives the C engine the plan and workspace that now fit."""
        budget, account = self.budget, self.account
        account.measure_overhead(self.plan.size + account.held_by_states() + self._workspace.nbytes)
        self._planned_cap = account.cap(budget)
        self._needs = None
        self._measured_at = time.perf_counter()
        plan, self._peak = account.plan(budget, self._size, growth)
        if plan != self.plan or not self._applied:
            self._apply(plan)
        needed = account.workspace_bytes(self._size)
        if (
            not needed
            <= self._workspace.nbytes
            <= max(needed, account.default_workspace(self._size))
        ):
            self._workspace = floats(0)  # frees the old one first
            self._workspace = floats(needed // 4, huge=True)
        self._replans += 1

    def _apply(self, plan: Plan) -> None:
        pinned = ffi.new("int[]", plan.pinned_tiles)
        fields = pinned, plan.ring_bytes, plan.cached_experts, plan.experts_in_flight
        native = ffi.new("k3_plan *", fields)
        self._filled &= plan.pinned_bytes <= self.plan.pinned_bytes + plan.ring_bytes // 4
        self._applied = False  # if this fails, no sweep may start before another plan
        raise_for_status(lib.k3_set_plan(self._handle.pointer, native), self.checkpoint, self.trunk)
        self.plan = plan
        self._applied = True

    # ---- While idle ----

    def preload(self) -> None:
        """Starts reading what the plan pins, and then the most used experts, until the next sweep.

        It also saves which experts those are, for the next start. It returns at once, and does
        nothing if it has been called since the last sweep or plan.
        """
        if self._preloaded == self.plan:
            return
        self._preloaded = self.plan
        if self._usage_changed and self.config.moe:
            save_usage(self.checkpoint.fingerprint, self._expert_usage().copy())
        self._usage_changed = False
        self._preload_more(self.plan)

    def _preload_more(self, plan: Plan) -> None:
        """Queues one piece at a time, so that other calls get their turn."""

        def read_piece() -> None:
            wanted = self._preloaded is plan and self._applied
            if wanted and lib.k3_preload(self._handle.pointer, _PRELOAD_BYTES):
                self._preload_more(plan)

        with suppress(K3Error, RuntimeError):  # closed meanwhile
            self._handle.call(read_piece)

    def _expert_usage(self) -> Floats:
        """A view of the C engine's own array."""
        size = 4 * sum(self.checkpoint.expert_counts)
        return np.frombuffer(
            ffi.buffer(lib.k3_expert_usage(self._handle.pointer), size), np.float32
        )

    # ---- Room for States and sweeps ----

    def new_state(self, context: int = 0, suspended: int = 0, extra: int = 0) -> State:
        """An empty State, with room in the budget for what will be loaded into it.

        That is `context` positions, `suspended` of them in an unfinished sweep, and `extra` bytes.
        """
        self.identity.check_unchanged()  # sweeps see a change only in the files that they read
        state = State(self.config, self.checkpoint.fingerprint, str(self.identity))
        state.draft = DraftContext(self.draft_model.checkpoint) if self.draft_model else None
        growth = self.account.growth(suspended, context - suspended) + extra
        self.account.track(state)
        try:
            self.account.check(self.budget, BatchShape(1, suspended or 1, context or 1), growth)
        except BudgetError:
            self.account.untrack(state)
            raise
        self._handle.call(self._replan, growth).result()
        return state

    def check_room(self, state: State, extra: int) -> None:
        """Raises BudgetError unless the budget holds all of a State's ids, and `extra` bytes."""
        account = self.account
        context = len(state.ids)
        growth = max(account.state_bytes(context) - account.held_by(state), 0)
        account.check(
            self.budget, BatchShape(context=context), growth + extra - account.held_by_sweeps()
        )

    def fits(self, runs: list[Run]) -> bool:
        """Whether the budget holds one sweep over these runs."""
        return self.account.fits(self.budget, batch_shape_of(runs), self._growth(runs))

    def _growth(self, runs: list[Run]) -> int:
        return self.account.growth(fresh_positions(runs), fresh_snapshots(runs))

    def largest_chunk(self, positions: int) -> int:
        """About how many of a prompt's positions one sweep could take."""

        def fits(count: int) -> bool:
            size = BatchShape(1, count, self._size.context + count)
            return self.account.fits(self.budget, size, self.account.growth(count) - held)

        held = self.account.held_by_sweeps()
        return max(largest_fitting(positions, fits), 1)

    def _make_room(self, runs: list[Run], size: BatchShape) -> None:
        """Plans memory for a sweep. Decoding keeps the last plan while its needs stay the same."""
        budget, account = self.budget, self.account
        growth = self._growth(runs)
        for run in runs:
            account.track(run.state)
        needs = budget, account.cap(budget), size.rounded(), growth, account.held_by_states()
        self._size = size
        if needs != self._needs or time.perf_counter() > self._measured_at + _MEASURE_SECONDS:
            account.check(budget, size, growth)
            self._replan(growth)
            self._needs = needs

    def copy_state(self, source: State) -> State:
        with source.locked():
            state = self.new_state(
                source.begun, source.begun - source.computed, source.image_features.nbytes
            )
            state.copy_from(source)
        return state

    def check_state(self, state: State, identity: str | None = None) -> None:
        """Raises StateError unless a State is of these weights, or else of the given identity."""
        if compare_identities(state.identity, identity or str(self.identity)) is not Sameness.SAME:
            raise StateError("That State belongs to another model. Make a new one with this one.")

    # ---- Sweeps ----

    def sweep(
        self, runs: list[Run], stopping: Callable[[], bool], pausing: Callable[[], bool]
    ) -> Generator[Progress, None, Sweep]:
        """Runs one forward pass over the runs, and yields its progress.

        `stopping` drops the current step, and `pausing` suspends the sweep after it. However the
        sweep ends, even by an error or by being closed, each State can resume.
        """
        return (yield from self._watch(self._sweep, runs, stopping, pausing))

    def _watch(
        self,
        work: Callable[[list[Run]], T],
        runs: list[Run],
        stopping: Callable[[], bool],
        pausing: Callable[[], bool],
    ) -> Generator[Progress, None, T]:
        """Runs `work` on the engine's thread, with the runs' States marked as sweeping."""
        for run in runs:
            self.check_state(run.state)
        native = self._handle.pointer
        if not self._sweeping.acquire(blocking=False):
            raise UsageError("This model is already generating. Finish or close that first.")

        def suspending() -> bool:
            self._pausing = pausing() or self._pausing
            return self._pausing

        self._pausing = False
        lib.k3_stop(native, False)
        _mark_sweeping(runs, True)
        try:
            call = self._handle.call(work, runs)
            return (yield from self.poll(native, call, stopping, suspending, self._progress))
        finally:
            _mark_sweeping(runs, False)
            self._sweeping.release()

    def poll(
        self,
        native: Any,
        call: Future[T],
        stopping: Callable[[], bool],
        pausing: Callable[[], bool],
        progress: Callable[[], Progress | None],
    ) -> Generator[Progress, None, T]:
        """Yields the progress of a call on the C engine `native`, and returns its result.

        Stops and pauses are passed on to it. Closing the generator stops the call and waits for it.
        """
        self._preloaded = None
        try:
            while not _ends_within(call, POLL_SECONDS):
                if stopping():
                    lib.k3_stop(native, True)
                elif pausing():
                    lib.k3_pause(native, True)
                self.review()
                if reached := progress():
                    yield reached
        finally:
            if not call.done():
                lib.k3_stop(native, True)
                call.exception()
        return call.result()

    def _sweep(self, runs: list[Run]) -> Sweep:
        size = batch_shape_of(runs)
        start = time.perf_counter()
        before = self.counters()
        lib.k3_pause(self._handle.pointer, False)
        # A draft pass is expected after this sweep if one came before it.
        lib.k3_expect_drafts(self._handle.pointer, self._drafted)
        self._drafted = False
        self._usage_changed = True
        earlier = self._size
        seen = [pairs(self.config, run.positions, run.state.computed) for run in runs]
        try:
            self._make_room(runs, size)
            for run in runs:
                run.begin(self.draft_model)
            resumed = any(run.state.suspended and run.state.suspended.step for run in runs)
            steady = self._filled and not resumed
            self._started = start
            steady &= self._run_steps(runs, size)
        finally:
            # The context of a sweep that was refused must not count in later plans.
            context = size.context if self._started else earlier.context
            self._started = None
            self._size = BatchShape(context=context)
        whole = runs[0].logits is not None
        counted = self.counters().since(before)
        filling = counted.cached_experts * self.planner.slot > self.trunk.size / 16  # new memory
        self._filled |= whole and size.logit_rows > 0
        return Sweep.counted(
            counted,
            positions=size.positions if whole else 0,
            seconds=time.perf_counter() - start,
            drafted=size.drafts if whole else 0,
            steady=steady and whole and not filling,
            attended=sum(each.attended for each in seen),
            scanned=sum(each.scanned for each in seen),
        )

    def _run_steps(self, runs: list[Run], size: BatchShape) -> bool:
        """Runs the sweep's steps, replanning at each pause. True if the plan never changed."""
        vocabulary = self.config.vocabulary
        plan = self.plan
        steady = True
        logits = temporary_floats(size.logit_rows * vocabulary).reshape(-1, vocabulary)
        native_runs = ffi.new("k3_run[]", [run.describe() for run in runs])
        head = last_step(self.config)
        try:
            while self._run_until_paused(native_runs, logits) and not self._pausing:
                lib.k3_pause(self._handle.pointer, False)
                self._replan()
                steady &= self.plan == plan
            if all(run.step > head for run in native_runs) and not self._catch_up(runs):
                # Left unfinished, the sweep still accounts for a long chunk's hidden states.
                for run in native_runs:
                    run.step = head
            return steady
        finally:
            for index, run in enumerate(runs):
                run.native = ffi.new("k3_run *", native_runs[index])
                run.end(logits[: run.logit_rows])
                logits = logits[run.logit_rows :]

    def _run_until_paused(self, native_runs: Any, logits: Floats) -> bool:
        scratch = ffi.from_buffer(self._workspace)
        out = ffi.from_buffer("float[]", logits)
        result = lib.k3_sweep(self._handle.pointer, native_runs, len(native_runs), scratch, out)
        raise_for_status(
            result, self.checkpoint, self.trunk, lib.k3_count(self._handle.pointer).step
        )
        return bool(result.status == lib.K3_PAUSED)

    def accept(self, run: Run, count: int) -> None:
        """Makes the first `count` drafts of a finished run part of its State."""
        assert run.logits is not None
        if count:
            with run.state.locked():
                if not run.state.rewinds:
                    self._handle.call(
                        lib.k3_accept, self._handle.pointer, run.native, count
                    ).result()
                run.state.ids += run.drafts[:count]
                run.state.computed += count
                run.state.logits = run.logits[count - len(run.drafts) - 1].copy()
        run.kept = None

    # ---- The draft model ----

    def draft(
        self, runs: list[Run], stopping: Callable[[], bool]
    ) -> Generator[Progress, None, tuple[list[DraftBlock], Sweep]]:
        """Runs the draft model for runs of one position. Returns a block for each, and the cost.

        There are no blocks if it is stopped, or if the draft model fails.
        """
        return (yield from self._watch(self._draft, runs, stopping, lambda: False))

    def _draft(self, runs: list[Run]) -> tuple[list[DraftBlock], Sweep]:
        assert self.draft_model
        size = batch_shape_of(runs)
        start = time.perf_counter()
        before = self.counters()
        # The last sweep's plan mostly has room, and a new one would only be undone by the next.
        if not self._applied or self._workspace.nbytes < self.account.workspace_bytes(size):
            self._make_room(runs, size)
            self._size = BatchShape(context=size.context)
        draft_tiles = self.tiles.layer_tiles[-1]
        filled = lib.k3_count_filled(self._handle.pointer, draft_tiles.start, draft_tiles.stop)
        steady = filled == self.plan.pinned_tiles[-1]
        blocks = self._pass(self.draft_model, [run.state for run in runs], drafting=True) or []
        self._drafted = bool(blocks)
        counted = self.counters().since(before)
        seconds = time.perf_counter() - start
        return blocks, Sweep.counted(counted, positions=len(blocks), seconds=seconds, steady=steady)

    def _catch_up(self, runs: list[Run]) -> bool:
        """Moves waiting hidden states into the draft model's caches, once too many wait.

        Returns False if that was stopped.
        """
        states = [run.state for run in runs]
        while self.draft_model and any(map(_has_backlog, states)):
            if self._pass(self.draft_model, states, drafting=False) is None:
                return False
        for run in runs:
            if run.state.draft:
                run.state.draft.trim(run.state.computed + run.positions)
        return True

    def _pass(
        self, draft_model: DraftModel, states: list[State], drafting: bool
    ) -> list[DraftBlock] | None:
        """One pass of the draft model. Returns its blocks, or None if it was stopped.

        A draft model that fails is dropped, since that costs only speed.
        """
        work = DraftPass(draft_model, states, self._workspace, drafting)
        result = lib.k3_draft(self._handle.pointer, *work.arguments)
        if result.status == lib.K3_OK:
            return work.finish()
        if result.status == lib.K3_STOPPED:
            return None
        self.draft_model = None
        self._draft_failures.append(draft_failure(result, draft_model.checkpoint, self.tiles))
        for state in states:
            state.draft = None
        return []

    # ---- Watching, from any thread ----

    def spare_core(self, seconds: float) -> None:
        """Computes with one thread fewer for a while, so that an interface has a core to itself."""
        with suppress(K3Error):  # closed meanwhile
            lib.k3_spare_core(self._handle.pointer, seconds)

    def counters(self) -> Counters:
        return Counters(*_COUNTED(lib.k3_count(self._handle.pointer)))

    def take_notices(self) -> list[str]:
        """New messages about faults that cost speed. Each is returned only once."""
        drives = self.drives.count(self._handle.pointer)
        notices = self._draft_failures + [lost_mirror(drive.name) for drive in drives if drive.lost]
        if self.counters().buffered_files:
            notices.append(BUFFERED)
        if kernel_sets() == ["scalar"]:
            notices.append(SCALAR)
        new = [notice for notice in notices if notice not in self._told]
        self._told.update(new)
        return new

    def _progress(self) -> Progress | None:
        started, size = self._started, self._size
        counted = self.counters()
        if started is None:
            return None
        tiles = len(self.trunk.spans) if size.logit_rows else self.trunk.layer_tiles[-1].start
        layer = max(counted.step - 1, 0) // 2
        fraction = min(counted.tile / tiles, 1)
        return Progress(size.positions, layer, fraction, time.perf_counter() - started)

    def status(self) -> Status:
        ceiling = self.account.ceiling(self.budget, self._peak)
        progress = self._progress()
        waiting = progress is not None and self._peak > ceiling
        native = self._handle.pointer
        counters = self.counters()
        filled = [lib.k3_count_filled(native, s.start, s.stop) for s in self.tiles.layer_tiles]
        return Status(
            budget=self.budget,
            ceiling=ceiling,
            rss=machine.rss(),
            plan=self.plan,
            waiting=waiting,
            progress=progress,
            counters=counters,
            drives=self.drives.count(native),
            filled=self.planner.shares(filled),
            pinned_bytes=sum(self.planner.sizes(filled)),
            cached_bytes=counters.cached_experts * self.planner.slot,
            state_bytes=self.account.written_by_states(progress.layer if progress else 0),
            idle=self._preloaded is not None,
        )


def _ends_within(call: Future[T], seconds: float) -> bool:
    with suppress(TimeoutError):
        call.exception(seconds)
    return call.done()


def _has_backlog(state: State) -> bool:
    return state.draft is not None and state.begun - state.draft.cached_until > BACKLOG


def _mark_sweeping(runs: list[Run], sweeping: bool) -> None:
    for run in runs:
        for state in (run.state, *run.snapshots):
            with state.lock:
                state.sweeping = sweeping


def _workspace(
    tables: Tables, threads: int, draft_model: DraftModel | None, size: BatchShape
) -> int:
    """The bytes of scratch memory, which sweeps and draft passes use in turn."""
    runs, positions, context = size[:3]
    sweep = int(lib.k3_workspace_bytes(tables.model, threads, runs, positions, context))
    if not draft_model:
        return sweep
    scratch = lib.k3_draft_workspace_bytes(tables.model, threads, runs, runs * MAX_WAITING, context)
    return max(sweep, int(scratch) + 4 * draft_model.block_floats(runs))
