"""Runs one forward pass over a batch, and hands each slot its logits."""

import time
from collections.abc import Callable, Generator
from contextlib import ExitStack
from dataclasses import replace

from k3tui.awake import keep_awake
from k3tui.engine.sweeps import Progress, Run, Sweep
from k3tui.generation.slot import Slot
from k3tui.model import Model
from k3tui.scheduler.batching import Batch
from k3tui.scheduler.speculative import Speculator

_SCORED_ROWS = 16  # between checks for a stop
_REPORT_SECONDS = 0.05


def sweep_batch(
    model: Model,
    batch: Batch,
    speculator: Speculator,
    stopping: Callable[[], bool],
    pausing: Callable[[], bool],
) -> Generator[Progress, None, Sweep]:
    """Sweeps a batch. However that ends, its logits are used, or else will be computed again."""
    decoding = all(slot.prefilled for slot in batch)
    # Every slot gets its logits, even if an earlier one raises.
    with keep_awake(), ExitStack() as afterwards:
        for slot, run in reversed(batch.items()):
            afterwards.callback(_hand_over, model, slot, run, speculator)
        sweep = yield from model.sweep(list(batch.values()), stopping, pausing)
    sweep = speculator.observe(replace(sweep, decoding=decoding))

    # A deferred run counts as suspended before its head until all of its rows are scored.
    start = reported = time.perf_counter()
    for slot, run in batch.items():
        while run.deferred and run.logits is not None and run.state.suspended:
            if stopping():
                unscored = sum(run.positions for run in batch.values() if run.state.suspended)
                return replace(sweep, positions=sweep.positions - unscored)
            now = time.perf_counter()
            if now > reported + _REPORT_SECONDS:
                reported = now
                yield Progress(sweep.positions, model.config.layers, 1, sweep.seconds + now - start)
            with slot.own_work():
                _score_some_rows(slot, run)
    return sweep


def first_unencoded_image(batch: Batch) -> tuple[Slot, int] | None:
    """A slot and an image id whose features the batch needs. So only a chunk's are ever held."""
    for slot, run in batch.items():
        state = run.state
        if slot.prompt.images and not state.suspended:
            image_ids = state.image_features.unencoded(state.ids[state.computed :][: run.count])
            if image_ids:
                return slot, image_ids[0]
    return None


def encode_image(
    slot: Slot, image_id: int, stopping: Callable[[], bool], pausing: Callable[[], bool]
) -> Generator[Progress, None, Sweep]:
    """Runs the vision encoder in place of a sweep, whose batch is chosen again afterwards."""
    start = time.perf_counter()
    slot.snapshots = []
    with keep_awake(), slot.own_work():
        yield from slot.model.vision.encode(slot.need_state(), image_id, stopping, pausing)
    return Sweep(0, time.perf_counter() - start, 0, 0)


def _hand_over(model: Model, slot: Slot, run: Run, speculator: Speculator) -> None:
    """Gives a slot what the sweep computed for it, unless its run is deferred."""
    with slot.own_work():
        if run.logits is not None and slot.prefilled:
            speculator.record_outcome(slot, _decode(model, slot, run))
        elif not run.deferred:
            _send_routes(slot, run, run.count)


def _score_some_rows(slot: Slot, run: Run) -> None:
    """Scores the next few rows of a deferred run, and commits it after the last."""
    assert run.logits is not None
    first = run.state.begun - len(run.logits)
    position = max(slot.scored, first)
    rows = run.logits[position - first :][:_SCORED_ROWS]
    if len(rows):
        slot.output.score_prompt(rows, position + 1)
        if slot.hooks.logits:
            slot.hooks.logits(position, rows)
        slot.scored = position + len(rows)
    if position + len(rows) >= run.state.begun:
        run.commit()
        _send_routes(slot, run, run.count)


def _send_routes(slot: Slot, run: Run, positions: int) -> None:
    if slot.hooks.routes and run.routes is not None:
        slot.hooks.routes(run.state.computed - positions, run.routes[:positions])


def _decode(model: Model, slot: Slot, run: Run) -> list[int]:
    """Draws the run's tokens. A draft is accepted only if it is the one that its position draws."""
    assert run.logits is not None
    state, output = slot.need_state(), slot.output
    before = len(slot.ids)
    accepted = 0
    if not state.pending:
        for row in run.logits[-1 - len(run.drafts) :]:
            drawn = output.advance(row)
            if output.finish_reason or drawn != run.drafts[accepted : accepted + 1]:
                break
            accepted += 1
        if run.drafts:
            model.engine.accept(run, accepted)
        state.ids += slot.ids[len(state.ids) :]
    if slot.hooks.logits:
        rows = run.logits[: len(run.logits) - len(run.drafts) + accepted]
        slot.hooks.logits(state.computed - len(rows), rows)
        slot.scored = state.computed
    _send_routes(slot, run, run.count + accepted)
    return slot.ids[before:]
