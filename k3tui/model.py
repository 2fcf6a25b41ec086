"""An open model, and the engine's names that the layers above it may import."""

import math
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Self

from k3tui import machine
from k3tui.catalog.find import DEMO
from k3tui.catalog.zeros import allowed_zeros
from k3tui.checkpoint.identity import Sameness, compare_identities, has_vision, with_vision
from k3tui.engine import state_file
from k3tui.engine.engine import Engine, Status
from k3tui.engine.memory import BatchShape, largest_fitting
from k3tui.engine.native import Floats, choose_kernels, kernel_sets
from k3tui.engine.perf import probes
from k3tui.engine.perf.bandwidth import Sources
from k3tui.engine.perf.cost_model import CostModel, Drafts, Prediction
from k3tui.engine.perf.estimator import BudgetEstimator, PresetEstimate
from k3tui.engine.perf.rates import measure_drives, try_machine
from k3tui.engine.presets import CAPS, PRESETS, Budget, check_preset
from k3tui.engine.state import State, StateHeader, check_ids, check_length, new_seed, state_bytes
from k3tui.engine.sweeps import Progress, Run, Sweep
from k3tui.engine.vision import Vision
from k3tui.engine.zeros import AllowedZeros
from k3tui.errors import BudgetError, K3Error, ModelError, ReadError, StateError
from k3tui.reporter import Report, Reporter
from k3tui.sampling import Sampling, read_default_sampling
from k3tui.storage.opening import (
    AnyPath,
    identify,
    model_folder,
    open_checkpoint,
    open_draft_model,
    open_mirrors,
    open_trunk,
)
from k3tui.tokenizer import Tokenizer, loading_bytes, vocabulary_file
from k3tui.units import GB, MB, format_size
from k3tui.validation import checked, checked_path, wrong

__all__ = [
    "CAPS",
    "PRESETS",
    "AnyPath",
    "Budget",
    "Floats",
    "Limits",
    "Model",
    "OtherWeightsError",
    "PresetEstimate",
    "Progress",
    "Sameness",
    "State",
    "Status",
    "Sweep",
    "check_ids",
    "check_length",
    "check_preset",
    "choose_kernels",
    "compare_identities",
    "kernel_sets",
    "largest_fitting",
    "model_folder",
    "new_seed",
]

_Whole = Annotated[int | None, "a whole number"]

_STATE_SPEED = GB // 2  # bytes a second at which a saved State is read and its checksum verified
_RELEASED_ENDS = frozenset({163585, 163586})  # K3's two stop ids: its config names only one


class OtherWeightsError(StateError):
    """A sound state file has this model's fingerprint, but is not known to be of its weights."""


@dataclass(frozen=True)
class Sizes:
    """The sizes of a model's parts, in bytes as they are read or held."""

    trunk: int
    head: int
    state: int  # before any position
    min_budget: int
    pinnable: int  # the memory that the trunk and the head take when all is pinned
    spare: int  # the memory that this machine could give to weights


@dataclass(frozen=True)
class Limits:
    """The best that this machine's disk, memory and processor do in short trials."""

    disk_bytes_per_second: float
    memory_bytes_per_second: float
    operations_per_second: float


class Model:
    """Opens `name`: a folder, a model that has been downloaded, or "demo".

    `budget` is a preset's name or a Budget. `pack` is a folder to read the trunk from; by default
    the model's own pack is used if it has one, and False reads the shards alone. `mirrors` are
    folders with copies of its files, beside those that it remembers; False uses none. `draft` names
    a draft model, as `name` does the model. It changes the speed, and never the output.
    """

    def __init__(
        self,
        name: AnyPath = DEMO,
        *,
        budget: Budget | str = "auto",
        threads: int | None = None,
        kernels: str | None = None,
        pack: AnyPath | bool = True,
        tokenizer: AnyPath | None = None,
        config: AnyPath | None = None,
        layers: int | None = None,
        allow_zeros: bool = False,
        report: Report = lambda *_: None,
        mirrors: Sequence[AnyPath] | bool = (),
        draft: AnyPath | None = None,
    ) -> None:
        if isinstance(budget, str):
            check_preset(budget)
        checked_path("name", name)
        paths = {"pack": pack, "tokenizer": tokenizer or "", "config": config or ""}
        for key, path in paths.items():
            if not isinstance(path, bool):
                checked_path(key, path)
        threads = checked("threads", threads, _Whole)
        layers = checked("layers", layers, _Whole)
        checked("kernels", kernels, Annotated[str | None, "a name"])
        reporter = Reporter(report)
        self.notices = reporter.notices
        self.checkpoint = checkpoint = open_checkpoint(name, reporter, config, layers)
        self.name = DEMO if name == DEMO else str(checkpoint.folder.absolute())
        self.config = checkpoint.config
        self.fingerprint = checkpoint.fingerprint
        self._identity = identity = identify(checkpoint, reporter)
        self._report = report

        draft_checkpoint = None if draft is None else open_draft_model(draft, checkpoint)
        self._trunk = trunk = open_trunk(checkpoint, identity, pack, reporter)
        self.tokenizer: Tokenizer | None = None
        if tokenizer or vocabulary_file(checkpoint.folder):
            vocabulary = Path(tokenizer or checkpoint.folder)
            self._check_room(loading_bytes(vocabulary), budget, threads)
            self.tokenizer = Tokenizer(vocabulary)
        self.stop_ids = self._stop_ids()

        copies = open_mirrors(checkpoint, trunk, mirrors, reporter)
        zeros_in = partial(allowed_zeros, checkpoint, self.tokenizer, allow_zeros)
        zeros = zeros_in(identity)
        self.engine = Engine(
            checkpoint, identity, trunk, zeros, budget, threads, kernels, copies, draft_checkpoint
        )
        self.kernels = self.engine.kernels
        self.threads = self.engine.threads
        self.packed = bool(trunk.packed.any())
        self.pack_folder = trunk.paths[-1].parent if trunk.paths != checkpoint.paths else None
        self._sources = Sources(checkpoint, trunk, copies)
        rates = try_machine(self._sources, trunk.size, self.kernels, self.threads)
        self.cost_model = CostModel(checkpoint, trunk, rates, self.engine.planner)
        if self.engine.draft_model:
            self.cost_model.drafts = Drafts(
                self.engine.draft_model.acceptance.expected, self.engine.draft_model.tiles.size
            )
        described = Path(config or checkpoint.folder / "config.json")
        self.vision = Vision(self.engine, self.cost_model, described, zeros_in)

    def _check_room(self, loading: int, budget: Budget | str, threads: int | None) -> None:
        """Refuses a budget that loading the tokenizer would break, before it is loaded."""
        total = None if isinstance(budget, str) else budget.total
        if total is None or machine.rss() + loading <= total:
            return
        try:
            zeros = AllowedZeros(everywhere=True)
            Engine(self.checkpoint, self._identity, self._trunk, zeros, Budget(0), threads)
        except BudgetError as error:  # which says what the engine needs besides
            minimum = math.ceil((error.min_budget + loading) / (10 * MB)) * 10 * MB
            raise BudgetError(
                f"A budget of {format_size(total)} is too small for this model and its tokenizer: "
                f"{minimum / GB:g} GB works. Use --memory {minimum / GB:g}GB or a larger preset.",
                minimum,
            ) from None

    def _stop_ids(self) -> frozenset[int]:
        ids = self.config.stop_ids | (self.tokenizer.end_ids if self.tokenizer else frozenset())
        if ids & _RELEASED_ENDS:
            ids |= _RELEASED_ENDS
        return ids

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.engine.close()

    @cached_property
    def default_sampling(self) -> Sampling:
        """What the app and the server sample with, unless they are told otherwise."""
        return read_default_sampling(self.checkpoint.folder, self.notices)

    def need_tokenizer(self) -> Tokenizer:
        """The tokenizer. Raises ModelError if the model has none."""
        if not self.tokenizer:
            raise ModelError(
                f"{self.checkpoint.folder} has no tiktoken.model or tokenizer.json, so it cannot "
                "read text. Fetch it, name a folder that has it with --tok, or give token ids "
                "with --ids."
            )
        return self.tokenizer

    def take_notices(self) -> list[str]:
        """The messages for the user that have arisen since the last call."""
        notices = self.notices + self.engine.take_notices()
        self.notices = []
        return notices

    # ---- Which weights these are ----

    def identity(self, images: bool = False) -> str:
        """Text to store with a result, which covers every byte that could change it.

        With `images` that includes the vision encoder. The same weights can have more than one
        text, so compare it with `compare_identity`, and keep it out of keys.
        """
        text = str(self._identity)
        return with_vision(text, self.vision.identity) if images else text

    def files_changed(self) -> bool:
        """Whether a file of weights has changed since it was opened, so it must be opened again."""
        try:
            self._identity.check_unchanged()
        except ReadError:
            return True
        return False

    def hash_weights(self, report: Report | None = None) -> None:
        """Hashes the files whose sums are not known, so that `identity` holds on any machine.

        Any thread may call it. `report` gets its progress, in place of the Model's own.
        """
        self._identity.hash_all(report or self._report)

    def compare_identity(self, stored: str | None) -> Sameness:
        """Whether a stored identity is of these weights. Files are hashed if that would tell."""
        if not isinstance(stored, str):
            return Sameness.UNKNOWN
        self._identity.hash_to_compare(stored, self._report)
        return self._compare_known(stored)

    def _compare_known(self, stored: str) -> Sameness:
        with suppress(K3Error):  # the vision encoder may be gone
            return compare_identities(stored, self.identity(has_vision(stored)))
        return Sameness.UNKNOWN

    def check_state(self, state: State) -> None:
        """Raises StateError unless a State in memory is of these weights."""
        self.engine.check_state(state)
        self.engine.check_state(state, self.identity(has_vision(state.identity)))

    # ---- Memory ----

    @property
    def small(self) -> bool:
        """Whether the whole model fits the smallest preset, so that its presets are scaled down."""
        return self.engine.resolve("ultra").total is None

    def sizes(self) -> Sizes:
        trunk, account = self._trunk, self.engine.account
        head = int(trunk.spans[trunk.layer_tiles[-1].start :, 2].sum())
        min_budget = account.min_budget(BatchShape())
        return Sizes(
            trunk=trunk.size - head,
            head=head,
            state=account.state_bytes(0),
            min_budget=min_budget,
            pinnable=self.engine.planner.trunk_bytes,
            spare=max(account.cap(Budget()) - min_budget, 0),
        )

    def set_budget(self, budget: Budget | str) -> None:
        """Changes the budget, from any thread. It changes speed and RSS, and never the output."""
        self.engine.set_budget(budget)

    def check_spare(self, extra: int) -> None:
        """Raises BudgetError unless Python may take so many more bytes. Later plans count them."""
        account = self.engine.account
        account.check(self.engine.budget, BatchShape(), extra - account.held_by_sweeps())

    def states_that_fit(self, context: int, limit: int, positions: int = 1, rows: int = 1) -> int:
        """How many States of `context` positions, up to `limit`, could share a sweep.

        The sweep takes so many `positions` of each, and gives each so many `rows` of logits.
        """
        account = self.engine.account
        floor = self.engine.planner.floor

        def fits(count: int) -> bool:
            growth = account.in_place_of_states(count, context) + account.growth(count * positions)
            size = BatchShape(count, count * positions, context, count * rows)
            return account.beside_weights(size, growth) + floor <= account.cap(self.engine.budget)

        return largest_fitting(limit, fits)

    # ---- Speed ----

    def estimator(self, context: int = 0) -> BudgetEstimator:
        """Estimates budgets as things stand now, for a token that follows `context` others."""
        return BudgetEstimator(self.engine, self.cost_model, context)

    def estimate_presets(self, context: int = 0) -> list[PresetEstimate]:
        return list(map(self.estimator(context).estimate, PRESETS))

    def estimate_preset(self, budget: Budget | str, context: int = 0) -> PresetEstimate:
        """The plan and the cost of decoding a token under a budget, after `context` others."""
        return self.estimator(context).estimate(budget)

    def predict_token(self, context: int = 0) -> Prediction:
        """The cost of decoding a token under the present budget, after `context` others."""
        return self.cost_model.predict_token(self.engine.plan, context)

    def predict_seconds(self, positions: int, context: int = 0) -> float:
        """How long the prefill of so many positions would take under the present budget."""
        chunk = self.engine.largest_chunk(positions)
        return self.cost_model.predict_prompt(self.engine.plan, positions, chunk, context)

    def predict_decoding(self, states: int, context: int) -> float:
        """The seconds of a sweep that so many States share. Each takes memory from the weights."""
        plan, _ = self.engine.preview(self.engine.budget, states, context)
        together = self.cost_model.predict(plan, states, context, states).seconds
        # On a busy machine the trial of arithmetic comes out low, but sharing never loses.
        return min(together, states * self.cost_model.predict(plan, 1, context).seconds)

    def predict_loading(self, context: int) -> float:
        """The seconds that a saved State of this length takes to read and check."""
        return state_bytes(self.config, context) / _STATE_SPEED

    def measure_disk(self, seconds: float) -> float:
        """Measures the bytes a second of all its drives together, and updates the cost model."""
        measure_drives(self._sources, self.cost_model.rates, seconds)
        return self.cost_model.rates.disk

    def measure_limits(self) -> Limits:
        trunk = self._trunk
        seconds = min(trunk.size / GB, 1) / 2  # a small model gets a short trial
        size = min(trunk.size, machine.available_memory() // 4, 2 * GB)
        tiles = [(trunk.paths[file], *rest) for file, *rest in trunk.spans.tolist()]
        return Limits(
            probes.disk_speed(tiles, 2),
            probes.memory_speed(self.kernels, self.threads, size, seconds),
            probes.arithmetic_speed(self.kernels, self.threads, seconds),
        )

    # ---- States and sweeps ----

    @property
    def rewinds(self) -> bool:
        """Whether its States can be rewound to any position."""
        return not self.config.state_floats

    def new_state(self) -> State:
        return self.engine.new_state()

    def new_snapshot(self, ids: list[int]) -> State:
        """An empty State with these ids, which a Run fills as it passes their end."""
        snapshot = self.engine.new_state(len(ids))
        snapshot.ids = ids
        return snapshot

    def save_state(self, state: State, path: AnyPath) -> None:
        if not isinstance(state, State):
            raise wrong("state", state, "a State")
        state_file.save_state(state, checked_path("path", path))

    def load_state(self, path: AnyPath, *, recompute: bool = True) -> State:
        """Raises StateError for a State of other weights.

        One that may or may not be of these keeps only its ids, to be computed again. Without
        `recompute`, it is refused too.
        """
        path = checked_path("path", path)
        state, stored = state_file.load_state(path, self.fingerprint, self.engine.new_state)
        if stored is None:  # earlier releases stored none, and their States stay in use
            with suppress(K3Error):
                state.identity = self.identity(bool(state.image_features.images))
            return state
        sameness = self.compare_identity(stored)
        if sameness is Sameness.SAME:
            state.identity = self.identity(has_vision(stored))
        elif sameness is Sameness.UNKNOWN and recompute:
            state.discard_computed()
            problem = _other_weights(path, sameness).problem
            self.notices.append(f"{problem} Its ids are computed again.")
        else:
            raise _other_weights(path, sameness)
        return state

    def read_state_header(self, path: Path) -> StateHeader:
        """The header of a state file that `load_state` would take whole, with nothing hashed."""
        header = state_file.read_state_header(path, self.fingerprint, self.config)
        sameness = self._compare_known(header.identity) if header.identity else Sameness.SAME
        if sameness is not Sameness.SAME:
            raise _other_weights(path, sameness)
        return header

    def check_room(self, state: State, extra: int) -> None:
        """Raises BudgetError unless the budget holds a State, its images and `extra` bytes."""
        self.engine.check_room(state, extra)
        self.vision.check_room(state)

    def sweep(
        self, runs: list[Run], stopping: Callable[[], bool], pausing: Callable[[], bool]
    ) -> Generator[Progress, None, Sweep]:
        """Runs one forward pass, as `Engine.sweep` does, and lets the cost model learn from it."""
        sweep = yield from self.engine.sweep(runs, stopping, pausing)
        self.cost_model.observe(sweep)
        if len(runs) == 1:
            plan = self.engine.plan
            full = self.engine.counters().cached_experts == plan.cached_experts
            self.cost_model.observe_routing(sweep, plan, full)
        if not self.engine.draft_model:  # it may have failed
            self.cost_model.drafts = None
        return sweep


def _other_weights(path: Path, sameness: Sameness) -> OtherWeightsError:
    if sameness is Sameness.DIFFERENT:
        problem = f"{path} was saved with another model, of the same shape but other weights."
    else:
        problem = f"{path} was saved with files that are not known to equal this model's."
    return OtherWeightsError(problem, cure="Load it with that one, or start afresh.")
