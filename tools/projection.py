"""Prints the projections in README.md and the docs: for the real K3, and decode for each model."""

from collections.abc import Callable

from k3tui.catalog.projection import Projection, Rates, ReleaseCheckpoint, drafts_for
from k3tui.catalog.releases import RELEASES
from k3tui.catalog.speeds import LATENCY
from k3tui.units import GB, format_size, format_time

BUDGETS = (2, 8, 32, 64, 96, 128, 256)  # GB
DISKS = (0.5, 3.5, 7, 14)  # GB a second
PROCESSORS = (100, 400, 1000, 4000)  # GFLOP a second

# The defaults, for a table that does not vary them.
MEMORY = 50  # GB a second
DISK = 7
PROCESSOR = 1000
LAPTOP_DISK = 3.5
SHORTLIST = (  # the models in README.md
    "granite",
    "gpt-oss-20b",
    "qwen3-coder-30b-fp8",
    "qwen3.6-35b-fp8",
    "gpt-oss-120b",
    "qwen3.5-122b-fp8",
    "kimi-k3",
)
K3 = ReleaseCheckpoint("kimi-k3")


def rates(disk: float, processor: float = PROCESSOR) -> Rates:
    return Rates(disk * GB, LATENCY, MEMORY * GB, processor * 1e9)


def project(
    disk: float = DISK, processor: float = PROCESSOR, packed: bool = True, drafted: bool = False
) -> Projection:
    drafts = drafts_for("kimi-k3") if drafted else None
    return Projection(K3, rates(disk, processor), packed, drafts)


def token(budget: float, context: int, *projections: Projection) -> str:
    if projections[0].min_budget(context) > budget:
        return "does not fit"
    return " / ".join(f"{p.predict_token(budget, context).seconds:.1f}" for p in projections)


def table(title: str, columns: dict[str, Callable[[float], str]]) -> None:
    print(f"{title}\n\n| Budget | {' | '.join(columns)} |\n{'|---' * (1 + len(columns))}|")
    for budget in BUDGETS:
        print(f"| {budget} GB | {' | '.join(cell(budget * GB) for cell in columns.values())} |")
    print()


def by_disk(disk: float) -> Callable[[float], str]:
    ways = project(disk, packed=False), project(disk), project(disk, drafted=True)
    return lambda budget: token(budget, 0, *ways)


def by_context(context: int) -> Callable[[float], str]:
    return lambda budget: token(budget, context, project())


def by_processor(processor: float, tokens: int, times: int = 1) -> Callable[[float], str]:
    projection = project(processor=processor)
    return lambda budget: format_time(times * projection.prefill_seconds(budget, tokens))


def shortlist() -> None:
    print("| Name | Download | In 8 GB | In 16 GB | In 32 GB |")
    print("|---" * 5 + "|")
    for name in SHORTLIST:
        projection = Projection(ReleaseCheckpoint(name), rates(DISK), packed=True)
        times = (projection.predict_token(budget * GB).seconds for budget in (8, 16, 32))
        speeds = (f"{1 / seconds:.2g}" for seconds in times)
        print(f"| `{name}` | {format_size(RELEASES[name].size)} | {' | '.join(speeds)} |")
    print()


def every_model() -> None:
    print("| Name | On disk | A token reads | Min memory | In 6 GB | In 28 GB |")
    print("|---" * 6 + "|")
    for name, release in RELEASES.items():
        projection = Projection(ReleaseCheckpoint(name), rates(LAPTOP_DISK), packed=False)
        sizes = release.size, projection.cost_model.token_bytes, projection.min_budget()
        times = (projection.predict_token(budget * GB).seconds for budget in (6, 28))
        cells = f"`{name}`", *map(format_size, sizes), *map(format_time, times)
        print(f"| {' | '.join(cells)} |")


def main() -> None:
    print(f"Unless a table varies it: a pack, a disk of {DISK} GB/s, memory of {MEMORY} GB/s,")
    print(f"and {PROCESSOR:,} GFLOP/s.\n")
    print("Tokens a second\n")
    shortlist()
    table(
        "Seconds a token: raw / packed / packed and speculative, in chat",
        {f"{disk} GB/s": by_disk(disk) for disk in DISKS},
    )
    table(
        "Seconds a token, by context",
        {f"{context:,} tokens": by_context(context) for context in (0, 8192, 32768, 131072)},
    )
    table(
        "Prefill of 1,000 tokens",
        {f"{processor:,} GFLOP/s": by_processor(processor, 1000) for processor in PROCESSORS},
    )
    table(
        "The perplexity of 100 windows of 512 tokens, each four taken as one prompt",
        {f"{processor:,} GFLOP/s": by_processor(processor, 2048, 25) for processor in PROCESSORS},
    )
    print(f"A token of each model, raw, with a disk of {LAPTOP_DISK} GB/s\n")
    every_model()


if __name__ == "__main__":
    main()
