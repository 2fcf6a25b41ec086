"""The panel's figures, from the engine's counters and sweeps, and what they say limits speed."""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from k3tui.generation.events import Event, Sweep
from k3tui.model import Model, Status
from k3tui.units import MB
from k3tui.widgets.load import LoadMeter

HISTORY = 40  # sweeps, and samples of the disk
IDLE_SPEED = MB  # bytes a second, below which only rows of the embedding are being read
_RECENT = 8  # sweeps that an average covers
_RECENT_SECONDS = 2  # the time per token leaves out sweeps that ended longer ago
_RECENT_SAMPLES = 3  # that the disk's figures cover
_SAMPLES_PER_TOKEN = 8
_MIN_SAMPLE_SECONDS = 0.3
_MAX_SAMPLE_SECONDS = 3
_MANY_POSITIONS = 8  # from about here, multiplying weights takes longer than fetching them
# The shares of time spent waiting for the disk, from which it is the limit, or a part of it.
_DISK_BOUND_WAIT = 0.4
_SHARED_WAIT = 0.1


class DriveReading(NamedTuple):
    """One drive's recent read speed, in bytes a second, and how busy it was."""

    name: str
    speed: float
    busy: float  # a share of the time
    lost: bool


class MemoryParts(NamedTuple):
    """The bytes of the RSS, by use."""

    pinned: int
    experts: int | None  # None for a model that has none
    states: int
    other: int


@dataclass(frozen=True)
class Readings:
    """What the panel shows. All is measured but the limits and the plan. None is not known."""

    preset: str
    rss: int
    ceiling: int
    memory: MemoryParts
    filled: tuple[float, ...]  # the share that is in memory, of each layer and then of the head
    planned: tuple[float, ...]  # and the share that will be
    streams: bool  # the plan leaves some weights on the disk
    layer: int | None  # the one being computed
    max_context: int
    limit: str  # a sentence on what limits speed. The part before its colon can stand alone
    busy_share: float  # of the processor, that other programs take; 0 if that is little
    disk_wait: float | None  # a share of the time
    read_speed: float | None
    drives: tuple[DriveReading, ...]
    seconds_per_token: float | None
    tokens_per_sweep: float | None
    expert_hits: float | None  # a share of the experts used
    token_times: tuple[float, ...]
    read_speeds: tuple[float, ...]
    disk_waits: tuple[float, ...]

    @property
    def disk_bound(self) -> bool:
        return (self.disk_wait or 0) >= _DISK_BOUND_WAIT

    @property
    def uses_disk(self) -> bool:
        """Whether tokens read weights, or have waited for them lately."""
        return self.streams or max((*self.disk_waits, self.disk_wait or 0)) >= _SHARED_WAIT


class _Snapshot(NamedTuple):
    seconds: float
    status: Status


class _Sample(NamedTuple):
    """The bytes read and the time spent waiting for them, over `seconds`."""

    seconds: float
    waited: float
    trunk_bytes: float
    expert_bytes: float
    drives: tuple[tuple[float, float], ...]  # bytes, and busy seconds

    @staticmethod
    def between(earlier: _Snapshot, later: _Snapshot) -> "_Sample":
        start, then = earlier
        end, now = later
        counted = now.counters.since(then.counters)
        drives = tuple(
            (new.bytes_read - old.bytes_read, new.reading_seconds - old.reading_seconds)
            for old, new in zip(then.drives, now.drives, strict=True)
        )
        waited = counted.disk_wait_ns / 1e9
        return _Sample(end - start, waited, counted.trunk_bytes, counted.expert_bytes, drives)

    @property
    def speed(self) -> float:
        return (self.trunk_bytes + self.expert_bytes) / self.seconds

    @property
    def wait(self) -> float:
        """In whole percent, so that the limit is named from the figure that is shown."""
        return round(min(self.waited / self.seconds, 1), 2)


class Monitor:
    """Turns a model's sweeps into Readings. One thread may `observe` while one other reads."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._sweeps: tuple[Sweep, ...] = ()  # the latest decode sweeps
        self._by_budget: dict[str, tuple[Sweep, ...]] = {}
        # This clock runs only during sweeps, so that idle time does not lower the rates.
        self._swept_seconds = 0.0
        self._samples: deque[_Sample] = deque(maxlen=HISTORY)
        # These hold only the present work under the present plan, which the limit is named from.
        self._window = deque([_Snapshot(0, model.engine.status())], _RECENT_SAMPLES + 1)
        self._recent: tuple[Sweep, ...] = ()
        self._idle_window: deque[_Snapshot] = deque(maxlen=2)  # by the wall clock
        self._load = LoadMeter()

    def observe(self, event: Event) -> None:
        if not isinstance(event, Sweep):
            return
        self._swept_seconds += event.seconds
        if event.tokens and event.decoding:
            self._sweeps = (*self._sweeps, event)[-HISTORY:]
            self._recent = (*self._recent, event)[-_RECENT:]
            if event.steady and event.positions - event.drafted == 1:
                budget = self._model.engine.budget.name
                self._by_budget[budget] = (*self._by_budget.get(budget, ()), event)[-_RECENT:]

    def measured(self, budget: str) -> float | None:
        """Returns the seconds per token measured for a lone reply at the named budget, if any."""
        return _seconds_per_token(self._by_budget.get(budget, ()))

    def read(self) -> Readings:
        model = self._model
        swept = self._swept_seconds
        status = model.engine.status()
        sweeps = self._sweeps
        last = sweeps[-_RECENT:]
        ages = (sum(later.seconds for later in last[n + 1 :]) for n in range(len(last)))
        fresh = [sweep for sweep, age in zip(last, ages, strict=True) if age < _RECENT_SECONDS]
        idle = status.idle and not status.progress
        now = _Snapshot(swept + (status.progress.seconds if status.progress else 0), status)
        self._sample_work(now, idle, fresh[-1].seconds if fresh else 0)
        self._sample_idle(status, idle)
        work = _span(self._window)
        disk = work or _span(self._idle_window)
        hits = sum(s.expert_hits for s in self._recent)
        misses = sum(s.expert_misses for s in self._recent)
        plan = status.plan
        expert_bytes = model.engine.planner.expert_bytes
        streams = plan.ring_bytes > 0 or plan.cache_bytes < expert_bytes
        parts = status.pinned_bytes, status.cached_bytes, status.state_bytes
        return Readings(
            preset=status.budget.name,
            rss=status.rss,
            ceiling=status.ceiling,
            memory=MemoryParts(
                pinned=status.pinned_bytes,
                experts=status.cached_bytes if expert_bytes else None,
                states=status.state_bytes,
                other=max(status.rss - sum(parts), 0),
            ),
            filled=status.filled,
            planned=plan.pinned_shares,
            streams=streams,
            layer=status.progress.layer if status.progress else None,
            max_context=model.config.context,
            limit=_limit(status, work, streams),
            busy_share=self._load.busy_share(),
            disk_wait=work.wait if work else None,
            read_speed=disk.speed if disk else (0 if idle else None),
            drives=_drives(status, disk),
            seconds_per_token=_seconds_per_token(fresh),
            tokens_per_sweep=sum(s.tokens for s in last) / len(last) if last else None,
            expert_hits=hits / (hits + misses) if hits + misses else None,
            token_times=tuple(s.seconds / s.tokens for s in sweeps),
            read_speeds=tuple(sample.speed for sample in self._samples),
            disk_waits=tuple(sample.wait for sample in self._samples),
        )

    def _sample_work(self, now: _Snapshot, idle: bool, sweep_seconds: float) -> None:
        """Records the counters, several times within a slow token or once in a few fast ones."""
        before = self._window[-1]
        elapsed = now.seconds - before.seconds
        interval = min(
            max(sweep_seconds / _SAMPLES_PER_TOKEN, _MIN_SAMPLE_SECONDS), _MAX_SAMPLE_SECONDS
        )
        if elapsed >= interval and not idle:  # preloading reads, and takes no time on this clock
            self._samples.append(_Sample.between(before, now))
            self._window.append(now)
        uncounted = now.status.progress and elapsed < -_MIN_SAMPLE_SECONDS  # a sweep failed
        if idle or uncounted or now.status.plan != before.status.plan:
            self._window.clear()
            self._window.append(now)
            self._recent = ()

    def _sample_idle(self, status: Status, idle: bool) -> None:
        """Records the counters while no job runs, since weights are preloaded then."""
        window = self._idle_window
        if not idle:
            window.clear()
        elif not window or time.monotonic() >= window[-1].seconds + _MIN_SAMPLE_SECONDS:
            window.append(_Snapshot(time.monotonic(), status))


def _span(window: Sequence[_Snapshot]) -> _Sample | None:
    return _Sample.between(window[0], window[-1]) if len(window) > 1 else None


def _seconds_per_token(sweeps: Sequence[Sweep]) -> float | None:
    return sum(s.seconds for s in sweeps) / sum(s.tokens for s in sweeps) if sweeps else None


def _drives(status: Status, now: _Sample | None) -> tuple[DriveReading, ...]:
    """Returns a reading for each drive, or none if one drive's would repeat the totals."""
    if len(status.drives) < 2:
        return ()
    seconds = now.seconds if now else 1
    counted = now.drives if now else [(0, 0)] * len(status.drives)
    names = _short_names([drive.name for drive in status.drives])
    return tuple(
        DriveReading(name, read / seconds, min(busy / seconds, 1), drive.lost)
        for name, drive, (read, busy) in zip(names, status.drives, counted, strict=True)
    )


def _short_names(folders: Sequence[str]) -> list[str]:
    """Drops the leading folders that all paths share: /mnt/a/k3 and /mnt/b/k3 give a/k3, b/k3."""
    paths = [Path(folder).parts for folder in folders]
    levels = enumerate(zip(*paths, strict=False))
    shared = next((n for n, names in levels if len(set(names)) > 1), min(map(len, paths)) - 1)
    return ["/".join(path[shared:]) for path in paths]


def _limit(status: Status, work: _Sample | None, streams: bool) -> str:
    """Returns a sentence on what limits the present work, or nothing until that is measured."""
    if status.waiting:
        return "The new budget waits: this sweep needs the memory until it ends."
    if not work:
        return ""
    if work.wait >= _DISK_BOUND_WAIT:
        return f"The disk is the limit: compute waits for {_awaited(status, work)}."
    if work.wait >= _SHARED_WAIT:
        return "Disk and compute both limit: each waits at times."
    if status.progress and status.progress.positions > _MANY_POSITIONS:
        return f"Compute is the limit: {status.progress.positions:,} positions share this sweep."
    resident = not streams and work.speed < IDLE_SPEED
    return f"Compute is the limit: {'all is in memory' if resident else 'the disk keeps up'}."


def _awaited(status: Status, work: _Sample) -> str:
    """Names the weights that the disk is mostly reading."""
    plan = status.plan
    if work.expert_bytes > work.trunk_bytes:
        return "experts"
    unread = sum(plan.pinned_shares) - sum(status.filled)
    streamed = len(plan.pinned_shares) - sum(plan.pinned_shares)
    if not plan.ring_bytes or unread > streamed:
        return "layers to be pinned"
    if plan.streamed_layers:
        return "streamed layers"
    return "the output head" if streamed else "the draft model"
