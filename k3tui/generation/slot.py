"""The Scheduler's record of one sequence: a job's, or a prefix that several jobs share."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import TYPE_CHECKING

from k3tui.errors import StateError, UsageError
from k3tui.generation.hooks import NO_HOOKS, Hooks
from k3tui.generation.metadata import SavedJob, holding_job, saved_job, write_metadata
from k3tui.generation.output import OutputProcessor
from k3tui.generation.swap import SwapFile
from k3tui.model import Model, State
from k3tui.request.footprint import job_bytes
from k3tui.request.prompt import Prompt
from k3tui.request.request import Request

if TYPE_CHECKING:
    from k3tui.scheduler.state_cache import StateCache


class SlotStatus(Enum):
    WAITING = auto()  # to start, or to go on after it was preempted
    RUNNING = auto()
    INTERRUPTED = auto()  # until it is submitted again
    FINISHED = auto()


@dataclass(eq=False)
class Slot:
    """It belongs to its Job and not to a Scheduler, so another Scheduler can go on with it.

    It does not refer to that Job, so a job that is dropped frees its State at once.
    """

    model: Model
    request: Request
    prompt: Prompt
    output: OutputProcessor

    # See Job.from_request.
    key: str | None = None
    hooks: Hooks = NO_HOOKS
    cache: "StateCache | None" = None
    cache_reply: bool = True
    keep_state: bool = False

    status: SlotStatus = SlotStatus.WAITING
    state: State | None = None
    swap: SwapFile | None = None
    snapshots: list[State] = field(default_factory=list)  # that its next sweep fills for the cache
    branch_points: list[int] = field(default_factory=list)  # where it diverges from a saved prompt
    prefilled: bool = False
    scored: int = 0  # the positions whose logits have been scored and passed to hooks
    cached_tokens: int = 0  # the positions that were already computed when it started
    at_fault: bool = False  # it caused the error that the Scheduler last raised

    prefix: "Slot | None" = None  # whose State it will start from
    is_prefix: bool = False
    refcount: int = 0  # of a prefix: the slots that have yet to start from it

    def __post_init__(self) -> None:
        self.model.engine.account.track_job(self, job_bytes(self.prompt))

    @property
    def ids(self) -> list[int]:
        return self.output.ids

    @property
    def decoding(self) -> bool:
        """Whether all that its State has yet to compute is the token that was drawn last."""
        return self.prefilled and self.need_state().pending == 1

    @property
    def done(self) -> bool:
        """Whether it needs no more sweeps. It may still have events to send."""
        return bool(self.output.finish_reason) or self.status is SlotStatus.FINISHED

    @property
    def has_hooks(self) -> bool:
        return bool(self.hooks.logits or self.hooks.routes)

    @property
    def needs_all_logits(self) -> bool:
        """Whether it wants those of every position, and not only of the last."""
        return bool(self.hooks.logits) or (self.request.scores_prompt and not self.output.generated)

    def prefixes(self) -> Iterator["Slot"]:
        """The shared prefixes that it has yet to start from, longest first."""
        prefix = self.prefix
        while prefix:
            yield prefix
            prefix = prefix.prefix

    @contextmanager
    def own_work(self) -> Iterator[None]:
        """A block that works for this slot alone, so that an error in it need fail no other."""
        try:
            yield
        except Exception:
            self.at_fault = True
            raise

    # ---- Its State ----

    def attach(self, state: State) -> None:
        """Takes a State whose computed positions are a prefix of this slot's ids."""
        self.state, self.snapshots, self.swap = state, [], None
        state.ids = list(self.ids)
        state.seed = self.output.seed
        state.image_features.images = dict(self.prompt.images)
        state.image_features.keep_for(state.ids, state.computed)
        write_metadata(state, self.prompt)

    def detach(self) -> None:
        self.state, self.snapshots = None, []

    @property
    def owns_state(self) -> bool:
        """False if it has no State, or if that has been given to another job since."""
        return self.state is not None and self.state.ids == self.ids

    def need_state(self) -> State:
        if not self.state:
            raise UsageError("This job has no State to save. Give it one, or run it alone.")
        if not self.output.finish_reason and not self.owns_state:
            raise StateError(
                "This job's State has been given to another job since. "
                "Finish one job before making the next, or give each a State of its own."
            )
        return self.state

    def save(self, path: Path) -> None:
        """Saves its State, along with all that `restore` needs if it is unfinished."""
        if self.output.finish_reason:
            self.model.save_state(self.need_state(), path)
        else:
            self.checkpoint(path)

    def checkpoint(self, path: Path) -> None:
        """Saves its State and all that `restore` needs, whether or not it has finished."""
        if self.swap:
            self.swap.copy_to(path)
            return
        output = self.output
        request = self.request.seeded(output.seed)
        # A job that is restored with no tokens hashes its prompt's logits again.
        logits_hash = output.logits_hash if output.generated else ""
        job = SavedJob(request, self.prompt, output.scores, logits_hash, self.scored)
        with holding_job(self.need_state(), job):
            self.model.save_state(self.need_state(), path)

    def restore(self, state: State) -> None:
        """Takes a checkpoint's State, and the output in it if this slot has none yet."""
        saved = saved_job(state)
        if self.output.generated:
            matches = state.ids == self.ids[: len(state.ids)]
        else:
            matches = state.ids[: len(self.ids)] == self.ids
        if not saved or not matches:
            raise StateError("That state does not hold this job.")
        if not self.output.generated:
            self.output.restore(state.ids[len(self.prompt) :], saved.scores, saved.logits_hash)
            if self.request.sampling.seed is None:
                self.output.seed = state.seed
            self.scored = saved.scored
            self.prefilled = self.output.generated > 0
        self.attach(state)
