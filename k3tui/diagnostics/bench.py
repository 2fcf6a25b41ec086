"""Times prefill and decode at several budgets, against the limits that the hardware sets."""

import statistics
from dataclasses import astuple, dataclass
from pathlib import Path

from k3tui import machine
from k3tui.catalog.projection import ReleaseCheckpoint
from k3tui.catalog.releases import RELEASES
from k3tui.catalog.synthetic import REAL_WIDTH, REAL_WIDTH_BYTES, synthesise
from k3tui.checkpoint.families.fields import Fields
from k3tui.checkpoint.shards import INDEX
from k3tui.errors import OutputError, UsageError
from k3tui.files import free_space, read_model_json
from k3tui.generation.events import Progress, Sweep
from k3tui.generation.job import Job
from k3tui.model import Budget, Limits, Model
from k3tui.reporter import Report, Reporter
from k3tui.scheduler.generate import generate
from k3tui.units import format_size

TEST_MODEL_SIZE = format_size(REAL_WIDTH_BYTES)
_PINNED_SHARES = (0, 0.25, 0.5, 0.75, 1)  # of the trunk and head


@dataclass(frozen=True)
class BudgetTiming:
    """The speed at one budget. The fields are the keys in `k3tui bench --json`.

    A `limit` is the resource that allows the least speed, and a `share` is the time that it alone
    would take over the time taken. If both the share and the disk wait are low, the reads
    themselves are slowing the cores.
    """

    pinned: str  # the budget's name
    rss_bytes: int
    bytes_read_per_token: int
    seconds_per_token: float
    decode_limit: str
    decode_share: float
    decode_disk_wait: float  # a share of the time
    barriers_per_token: int
    prompt_tokens_per_second: float
    prompt_limit: str
    prompt_share: float
    prompt_disk_wait: float
    logits_hash: str


@dataclass(frozen=True)
class Benchmark:
    """The machine's limits, and the engine's speed at each budget."""

    limits: Limits
    timings: list[BudgetTiming]

    @property
    def same_logits(self) -> bool:
        return len({timing.logits_hash for timing in self.timings}) == 1


@dataclass(frozen=True)
class _Measurement:
    """A timed job at one budget, before it is compared with the machine's limits."""

    name: str
    rss: int
    needed_bytes: float  # from disk for a token, not counting prefetched experts that go unused
    job: Job
    sweeps: list[Sweep]


def run_benchmark(model: Model, prompt_tokens: int, tokens: int, report: Report) -> Benchmark:
    """Times a prompt and `tokens` of decoding at each budget. It changes the model's budget."""
    prompt = [(7919 * n + 1) % model.config.vocabulary for n in range(prompt_tokens)]
    all_limits = []
    measurements = []
    for name, budget in _budgets(model).items():
        report("Measuring the machine", 0)
        all_limits.append(astuple(model.measure_limits()))
        model.set_budget(budget)
        measurements.append(_measure(model, name, prompt, tokens, report))
    limits = Limits(*map(max, zip(*all_limits, strict=True)))  # the best, since machines drift
    return Benchmark(limits, [_timing(model, measured, limits) for measured in measurements])


def write_test_model(folder: Path, reporter: Reporter) -> None:
    """Writes random weights of K3's width, unless the folder already has a whole model."""
    if (folder / INDEX).exists():
        return
    _check_folder(folder, REAL_WIDTH, REAL_WIDTH_BYTES)
    reporter.notice(
        f"Writing {TEST_MODEL_SIZE} to {folder}: four layers of K3's width, with random weights."
    )
    synthesise(folder, REAL_WIDTH, report=reporter.progress)


def write_stand_in(folder: Path, name: str, layers: int | None, reporter: Reporter) -> None:
    """Writes random weights of a release's shape, unless the folder already has them."""
    release = RELEASES[name]
    if (folder / INDEX).exists() and read_model_json(folder / "config.json") == release.shape:
        return
    size = ReleaseCheckpoint(name, layers).size
    _check_folder(folder, release.shape, size)
    reporter.notice(f"Writing {format_size(size)} to {folder}: random weights of {name}'s shape.")
    synthesise(folder, release.shape, mxfp4=release.mxfp4, layers=layers, report=reporter.progress)


def _check_folder(folder: Path, description: Fields, size: int) -> None:
    """It must have room, and be new or empty, or hold an earlier attempt that was interrupted."""
    config = folder / "config.json"
    own_prefixes = ("model-0", "config.json", ".")
    if folder.is_dir() and not all(path.name.startswith(own_prefixes) for path in folder.iterdir()):
        raise UsageError(f"{folder} already holds other files. Name a new folder.")
    if config.exists() and read_model_json(config) != description:
        raise UsageError(f"{folder} already holds another model. Name a new folder.")
    if free_space(folder) < size:
        raise OutputError(
            f"The test model takes {format_size(size)}, and {folder} has no room for it."
        )


def _budgets(model: Model) -> dict[str, Budget]:
    """Each share of pinned weights that fits this machine, and last all that it can spare."""
    sizes = model.sizes()
    budgets = {}
    for share in _PINNED_SHARES:
        pinned = int(share * sizes.pinnable)
        if pinned <= sizes.spare:
            budgets[f"{share:.0%}"] = Budget(None, pinned, 0)
    if sizes.spare <= sizes.pinnable:
        budgets[f"{sizes.spare / sizes.pinnable:.0%}, auto"] = Budget()
    elif model.config.moe:
        budgets["100% + experts"] = Budget()
    return budgets


def _measure(
    model: Model, name: str, prompt: list[int], tokens: int, report: Report
) -> _Measurement:
    """Runs a warm-up that fills the budget, and then the timed job, with no speculation."""

    def run(max_tokens: int) -> tuple[Job, list[Sweep]]:
        job = Job(model, prompt, max_tokens=max_tokens, stop_ids=())
        sweeps = []
        for event in generate(job, drafts=0):
            if isinstance(event, Sweep):
                sweeps.append(event)
            elif isinstance(event, Progress):
                report(f"Pinning {name}", len(job.generated_ids) / (tokens + 1))
        return job, sweeps

    run(0)
    job, sweeps = run(tokens + 1)  # the first token comes from prefill
    prediction = model.predict_token()
    needed_bytes = prediction.trunk_bytes + prediction.expert_bytes
    return _Measurement(name, machine.rss(), needed_bytes, job, sweeps)


def _timing(model: Model, measured: _Measurement, limits: Limits) -> BudgetTiming:
    memory_seconds = model.cost_model.token_bytes / limits.memory_bytes_per_second

    decode = [sweep for sweep in measured.sweeps if sweep.decoding]
    token_seconds = statistics.median(sweep.seconds for sweep in decode)
    token_bytes = int(statistics.median(sweep.bytes_read for sweep in decode))
    min_token_seconds, decode_limit = max(
        (min(token_bytes, measured.needed_bytes) / limits.disk_bytes_per_second, "disk"),
        (memory_seconds, "memory"),
    )

    prefill = [sweep for sweep in measured.sweeps if not sweep.decoding]
    prompt_tokens = len(measured.job.prompt_ids)
    prefill_seconds = sum(sweep.seconds for sweep in prefill)
    min_prefill_seconds, prefill_limit = max(
        (sum(sweep.bytes_read for sweep in prefill) / limits.disk_bytes_per_second, "disk"),
        (prompt_tokens * model.cost_model.operations / limits.operations_per_second, "arithmetic"),
        (memory_seconds, "memory"),
    )

    return BudgetTiming(
        pinned=measured.name,
        rss_bytes=measured.rss,
        bytes_read_per_token=token_bytes,
        seconds_per_token=token_seconds,
        decode_limit=decode_limit,
        decode_share=min_token_seconds / token_seconds,
        decode_disk_wait=_disk_wait_share(decode),
        barriers_per_token=statistics.median_low(sweep.barriers for sweep in decode),
        prompt_tokens_per_second=prompt_tokens / prefill_seconds,
        prompt_limit=prefill_limit,
        prompt_share=min_prefill_seconds / prefill_seconds,
        prompt_disk_wait=_disk_wait_share(prefill),
        logits_hash=measured.job.logits_hash,
    )


def _disk_wait_share(sweeps: list[Sweep]) -> float:
    return sum(s.disk_wait_seconds for s in sweeps) / sum(s.seconds for s in sweeps)
