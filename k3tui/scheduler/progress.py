"""How far work has come, at what pace, and how long it has to go."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum, auto
from weakref import WeakKeyDictionary

from k3tui.engine.sweeps import Progress
from k3tui.generation.slot import Slot, SlotStatus
from k3tui.model import Model, State
from k3tui.request.prompt import Prompt
from k3tui.scheduler.batching import Batch
from k3tui.units import format_time, plural

_PACE_SWEEPS = 8  # over which the pace of decoding is taken
_MIN_MEASURED = 0.05  # of a chunk, before its own pace replaces the prediction


class Phase(Enum):
    ENCODE = auto()  # an image is in the vision encoder
    PREFILL = auto()
    DECODE = auto()


@dataclass(frozen=True)
class JobProgress:
    """A reading of one job since it was submitted, or of all of a Scheduler's work.

    Its times are measured once there is something to measure, and predicted until then.
    """

    phase: Phase
    waiting: bool  # for memory, or for its turn
    elapsed: float  # seconds
    cached: int  # positions that needed no prefill
    to_prefill: int
    prefilled: float  # of those, with a sweep's counted by its fraction
    prefill_seconds: float  # still to go, with the time to encode images
    to_decode: int | None  # None without a limit
    decoded: int
    seconds_per_token: float
    step: Progress | None  # of the running sweep, or of the vision encoder
    layers: int

    @property
    def fraction(self) -> float:
        """Of the prefill, then of the tokens, or without a limit, of the running sweep."""
        if self.phase is not Phase.DECODE:
            return min(self.prefilled / self.to_prefill, 1) if self.to_prefill else 0
        if self.to_decode:
            return min((self.decoded + self._step_fraction) / self.to_decode, 1)
        return self._step_fraction

    @property
    def decode_seconds(self) -> float:
        """The time that decoding has to go if it reaches its limit, and 0 without one."""
        running = self._step_fraction if self.phase is Phase.DECODE else 0
        return max((self.to_decode or 0) - self.decoded - running, 0) * self.seconds_per_token

    @property
    def seconds_left(self) -> float:
        """Until it reaches its token limit, or without one, until its first token."""
        return self.prefill_seconds + self.decode_seconds

    @property
    def _step_fraction(self) -> float:
        return self.step.fraction if self.step else 0

    @property
    def status_before_decode(self) -> str:
        """Its status in a few words while it waits or prefills, and nothing once it decodes."""
        if self.waiting:
            return "waiting"
        return "" if self.phase is Phase.DECODE else f"prefill {self.fraction:.0%}"

    def __str__(self) -> str:
        """A status line."""
        if self.phase is Phase.ENCODE:
            parts = ["Encoding an image", f"{self._step_fraction:.0%}"]
        elif self.phase is Phase.PREFILL:
            parts = [f"Prefilling {plural(self.to_prefill, 'token')}", f"{self.fraction:.0%}"]
        elif self.to_decode:
            parts = [f"Token {min(self.decoded + 1, self.to_decode):,} of {self.to_decode:,}"]
        else:
            parts = [f"Token {self.decoded + 1:,}"]
        if self.step and self.phase is not Phase.ENCODE:
            layer = self.step.layer
            parts.append(f"layer {layer + 1} of {self.layers}" if layer < self.layers else "head")
        if self.phase is not Phase.DECODE:
            parts.append(f"about {format_time(self.prefill_seconds)} left")
        elif self.to_decode:
            parts.append(f"at most {format_time(self.decode_seconds)} left")
        return " · ".join(parts)


def predict_prefill(model: Model, positions: float, context: int) -> float:
    """The seconds for so many positions after `context` others, of which some may be half done."""
    whole = max(round(positions), 1)
    return model.predict_seconds(whole, context) * positions / whole


def predict_encoding(model: Model, prompt: Prompt, start: int) -> dict[int, float]:
    """The seconds in the vision encoder, by image id, for a prompt's images from `start` on."""
    if not prompt.images:
        return {}
    image_ids = prompt.images.keys() & prompt.ids[start:]
    return {id_: model.vision.predict_seconds(prompt.images[id_]) for id_ in image_ids}


class _Meter:
    """Counts the positions and tokens of some work, and measures their pace."""

    def __init__(self) -> None:
        self.began = time.monotonic()
        self.step: Progress | None = None
        self.prefilled = 0.0
        self.decoded = 0
        self._before_sweep = 0.0  # `prefilled`, without the share of the running sweep
        self._chunk = 0  # the positions that the running sweep prefills
        self._measured = 0.0  # positions, over `_seconds` of sweeps that have ended
        self._seconds = 0.0
        self._token_times: deque[tuple[float, int]] = deque(maxlen=_PACE_SWEEPS)

    def begin_sweep(self, chunk: int, resumed: float) -> None:
        """`resumed` of the chunk's positions were done before the sweep was suspended."""
        self._chunk = chunk
        self._before_sweep = self.prefilled - resumed

    def advance(self, fraction: float) -> None:
        gained = self._before_sweep + fraction * self._chunk - self.prefilled
        if gained > 0:
            self.prefilled += gained
            self._measured += gained

    def end_sweep(self, seconds: float) -> None:
        self.step = None
        if self._chunk:
            self._seconds += seconds

    def add_tokens(self, count: int) -> None:
        if count:
            self.decoded += count
            self._token_times.append((time.monotonic(), self.decoded))

    def prefill_seconds(self, positions: float) -> float | None:
        """For so many more, at the pace so far. None until there is one."""
        step = self.step
        if self._measured <= _MIN_MEASURED * self._chunk:
            return None
        seconds = self._seconds + (step.seconds if step and not step.image else 0)
        return positions * seconds / self._measured

    def seconds_per_token(self) -> float | None:
        """By the clock, so that it includes the turns of other work."""
        times = list(self._token_times)
        if len(times) < 2:
            return None
        (start, first), (end, last) = times[0], times[-1]
        return (end - start) / (last - first)


class _SlotMeter(_Meter):
    def __init__(self, slot: Slot) -> None:
        super().__init__()
        self.end = len(slot.ids)  # where its prefill ends and its decoding begins
        self.cached: int | None = None  # a guess, until it has `begun`
        self.begun = False
        self.encoded: dict[int, float] = {}  # the fraction of each image, by its id

    def begin(self, state: State) -> None:
        """With the first State that works for it: its own, or a prefix's."""
        if not self.begun:
            self.cached = state.computed
            self.prefilled = state.progress - state.computed
            self.begun = True


class ProgressTracker:
    """Follows a Scheduler's sweeps. The thread that pulls it updates this, and any may read it."""

    def __init__(self, model: Model, reusable: Callable[[Slot], float]) -> None:
        self._model = model
        self._reusable = reusable
        self._total = _Meter()
        self._meters: WeakKeyDictionary[Slot, _SlotMeter] = WeakKeyDictionary()
        self._sweeping: list[_SlotMeter] = []
        self._chunk = 1  # the positions of the latest prefill

    # ---- Updating ----

    def submitted(self, slot: Slot) -> None:
        self._meters[slot] = _SlotMeter(slot)

    def started(self, slot: Slot) -> None:
        if meter := self._meters.get(slot):
            meter.begin(slot.need_state())
            meter.end = len(slot.ids) - meter.decoded  # a checkpoint may have brought tokens

    def begin_sweep(self, batch: Batch, waiting: Iterable[Slot]) -> None:
        """A slot that waits for a prefix in the batch follows that prefix's run."""
        leaders = {slot: slot for slot in batch if not slot.is_prefix}
        if len(leaders) < len(batch):
            for slot in waiting:
                for prefix in slot.prefixes():
                    if prefix in batch:
                        leaders[slot] = prefix
        chunks = {slot: 0 if slot.decoding else run.count for slot, run in batch.items()}
        resumed = {slot: run.state.progress - run.state.computed for slot, run in batch.items()}
        self._sweeping = [self._meters[slot] for slot in leaders]
        for meter, leader in zip(self._sweeping, leaders.values(), strict=True):
            meter.begin(batch[leader].state)
            meter.begin_sweep(chunks[leader], resumed[leader] if chunks[leader] else 0)
        prefills = [slot for slot in batch if chunks[slot]]
        self._total.begin_sweep(sum(chunks.values()), sum(resumed[slot] for slot in prefills))
        self._chunk = sum(chunks.values()) or self._chunk

    def observe(self, step: Progress) -> None:
        for meter in (self._total, *self._sweeping):
            meter.step = step
            if not step.image:
                meter.advance(step.fraction)
        if step.image:
            for meter in self._sweeping:
                meter.encoded[step.image] = step.fraction

    def end_sweep(self, seconds: float, complete: bool) -> None:
        for meter in (self._total, *self._sweeping):
            if complete:
                meter.advance(1)
            meter.end_sweep(seconds)
        self._sweeping = []

    def count_tokens(self, slots: Iterable[Slot]) -> None:
        total = 0
        for slot in slots:
            if meter := self._meters.get(slot):
                new = len(slot.ids) - meter.end - meter.decoded
                meter.add_tokens(new)
                total += new
        self._total.add_tokens(total)

    # ---- Reading ----

    def of_slot(self, slot: Slot) -> JobProgress:
        model, meter = self._model, self._meters.get(slot) or _SlotMeter(slot)
        if meter.cached is None:
            reusable = min(int(self._reusable(slot)), meter.end)
            if not meter.begun:
                meter.cached = reusable
        cached, decoded, step = meter.cached or 0, meter.decoded, meter.step
        to_prefill = meter.end - cached
        prefilling = not (decoded or slot.done)
        prefilled = min(meter.prefilled, to_prefill) if prefilling else to_prefill

        seconds = meter.prefill_seconds(to_prefill - prefilled)
        if seconds is None:
            seconds = predict_prefill(model, to_prefill - prefilled, cached) if prefilling else 0
        if prefilling:
            for image_id, whole in predict_encoding(model, slot.prompt, cached).items():
                seconds += whole * (1 - meter.encoded.get(image_id, 0))

        limit = slot.request.max_tokens
        tokens_left = slot.output.tokens_left
        midway = len(slot.ids) + (0 if limit is None else tokens_left // 2)
        return JobProgress(
            phase=_phase(step, prefilling and to_prefill > 1),
            waiting=slot.status is SlotStatus.WAITING and (not meter.begun or bool(slot.swap)),
            elapsed=time.monotonic() - meter.began,
            cached=cached,
            to_prefill=to_prefill,
            prefilled=prefilled,
            prefill_seconds=seconds,
            to_decode=None if limit is None else len(slot.ids) + tokens_left - meter.end,
            decoded=decoded,
            seconds_per_token=meter.seconds_per_token() or model.predict_token(midway).seconds,
            step=step,
            layers=model.config.layers,
        )

    def total(self, to_prefill: int, to_decode: int | None) -> JobProgress:
        model, meter = self._model, self._total
        prefilled = min(meter.prefilled, to_prefill)
        seconds = meter.prefill_seconds(to_prefill - prefilled)
        if seconds is None:
            seconds = (to_prefill - prefilled) * model.predict_seconds(self._chunk) / self._chunk
        return JobProgress(
            phase=_phase(meter.step, to_prefill > 0),
            waiting=False,
            elapsed=time.monotonic() - meter.began,
            cached=0,
            to_prefill=to_prefill,
            prefilled=prefilled,
            prefill_seconds=seconds,
            to_decode=to_decode,
            decoded=meter.decoded,
            seconds_per_token=meter.seconds_per_token() or model.predict_token().seconds,
            step=meter.step,
            layers=model.config.layers,
        )


def _phase(step: Progress | None, prefilling: bool) -> Phase:
    if step and step.image and step.fraction < 1:
        return Phase.ENCODE
    return Phase.PREFILL if prefilling else Phase.DECODE
