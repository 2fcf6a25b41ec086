"""`k3tui bench`: the machine's limits, then the engine's speed at several budgets."""

import json
from argparse import Namespace
from dataclasses import asdict

from k3tui import __version__
from k3tui.catalog.find import DEMO
from k3tui.catalog.releases import release_name
from k3tui.commands.shared.console import Console, print_table
from k3tui.diagnostics.bench import (
    TEST_MODEL_SIZE,
    Benchmark,
    run_benchmark,
    write_stand_in,
    write_test_model,
)
from k3tui.errors import K3Error, UsageError
from k3tui.model import Model
from k3tui.reporter import Reporter
from k3tui.units import GB, format_size, format_time


def main(args: Namespace) -> int:
    if args.gen < 1 or args.prompt_tokens < 1:
        raise UsageError("--gen and --prompt-tokens should be 1 or more.")
    with Console() as console, _open(args, console) as model:
        console.register(args.command, model.name)
        for notice in model.take_notices():
            console.warn(notice)
        benchmark = run_benchmark(model, args.prompt_tokens, args.gen, console.report)
    if args.json:
        _print_json(model, benchmark)
    else:
        _print_tables(benchmark)
    if not benchmark.same_logits:
        raise K3Error("The budgets gave different logits. Test this machine's memory and its disk.")
    return 0


def _open(args: Namespace, console: Console) -> Model:
    reporter = Reporter(console.report, on_notice=console.note)
    if args.synthesise and args.model:
        name = release_name(args.model)
        if not name:
            raise UsageError(
                "With --synthesise DIR, MODEL is a name that `k3tui models` lists, or is left out."
            )
        write_stand_in(args.synthesise, name, args.layers, reporter)
    elif args.synthesise:
        write_test_model(args.synthesise, reporter)
    elif not args.model:
        console.note(
            f"Measuring the demo. --synthesise DIR writes {TEST_MODEL_SIZE} of K3's width instead."
        )
    return Model(
        args.synthesise or args.model or DEMO,
        pack=not args.no_pack,
        layers=args.layers,
        allow_zeros=args.allow_zeros,
        threads=args.threads,
        report=console.report,
    )


def _print_json(model: Model, benchmark: Benchmark) -> None:
    result = {
        "version": __version__,
        "model": model.name,
        "fingerprint": model.fingerprint,
        "kernels": model.kernels,
        "threads": model.threads,
        "limits": asdict(benchmark.limits),
        "rungs": [asdict(timing) for timing in benchmark.timings],
        "same_logits": benchmark.same_logits,
    }
    print(json.dumps(result))


def _print_tables(benchmark: Benchmark) -> None:
    limits = benchmark.limits
    print(
        f"Limits: direct reads {format_size(limits.disk_bytes_per_second)}/s, "
        f"memory {format_size(limits.memory_bytes_per_second)}/s, "
        f"arithmetic {limits.operations_per_second / GB:.0f} GFLOP/s\n"
    )
    decode = [("Pinned", "RSS", "Read", "A token", "Of its limit", "Disk wait", "Barriers")]
    prefill = [("Pinned", "Prefill", "Of its limit", "Disk wait")]
    for timing in benchmark.timings:
        decode.append(
            (
                timing.pinned,
                format_size(timing.rss_bytes),
                format_size(timing.bytes_read_per_token),
                format_time(timing.seconds_per_token),
                f"{timing.decode_share:.0%} {timing.decode_limit}",
                f"{timing.decode_disk_wait:.0%}",
                f"{timing.barriers_per_token:,}",
            )
        )
        prefill.append(
            (
                timing.pinned,
                f"{timing.prompt_tokens_per_second:.3g} tokens/s",
                f"{timing.prompt_share:.0%} {timing.prompt_limit}",
                f"{timing.prompt_disk_wait:.0%}",
            )
        )
    print_table(decode)
    print()
    print_table(prefill)
    if benchmark.same_logits:
        print(f"\nEvery budget gave the same logits ({benchmark.timings[0].logits_hash[:16]}).")
