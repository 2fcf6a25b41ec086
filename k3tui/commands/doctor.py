"""`k3tui doctor`: what this machine can do with a model, and the next command to run."""

import os
import shlex
from argparse import Namespace
from pathlib import Path

from k3tui import machine
from k3tui.catalog.find import DEMO, missing_release
from k3tui.catalog.projection import Rates, check_context
from k3tui.catalog.releases import RELEASES, STARTER_MODEL
from k3tui.catalog.speeds import measure_processor
from k3tui.catalog.verify import verify
from k3tui.commands.drives import print_placement_advice
from k3tui.commands.info import Rows, print_presets
from k3tui.commands.shared.console import Console, print_next, print_table
from k3tui.commands.shared.projections import token_time
from k3tui.config import load_settings
from k3tui.diagnostics.doctor import RECOMMENDED, FolderCheck, ModelCheck, check_folder, check_model
from k3tui.errors import BudgetError, K3Error, ModelError
from k3tui.files import data_dir
from k3tui.model import CAPS, Model, choose_kernels, kernel_sets
from k3tui.reporter import ignore_progress
from k3tui.units import format_size, plural


def main(args: Namespace) -> int:
    check_context(args.context)
    kernels = choose_kernels(None)
    rates = measure_processor(kernels, machine.usable_cores())
    rows = _machine_rows(kernels, rates)
    if args.folders:
        print_table(rows)
        print_placement_advice(args, rates)
    elif args.model is None:
        _print_without_model(rows, data_dir(), None, rates, args.context)
    else:
        with _open(args, rows, rates) as model:
            _print_with_model(rows, model, args)
    return 0


def _machine_rows(kernels: str, rates: Rates) -> Rows:
    cores = plural(machine.usable_cores(), "usable core")
    processor = f"{cores}; kernels: {', '.join(kernel_sets())}"
    if kernels == "scalar":
        processor += " (without AVX2 and FMA, the engine is very slow)"
    free = format_size(machine.available_memory())
    total = format_size(machine.total_memory())
    return [
        ("Processor", processor),
        ("Memory", f"{free} free of {total}, multiplied at {format_size(rates.memory)}/s"),
    ]


def _open(args: Namespace, rows: Rows, rates: Rates) -> Model:
    """Opens the model. If that fails, it prints what is known and what to try, and then raises."""
    try:
        with Console() as console:
            return Model(
                args.model, layers=args.layers, allow_zeros=args.allow_zeros, report=console.report
            )
    except K3Error as error:
        path = Path(args.model)
        if isinstance(error, ModelError) and not os.path.lexists(path / "config.json"):
            wanted = missing_release(args.model)
            _print_without_model(rows, data_dir() if wanted else path, wanted, rates, args.context)
        else:
            print_table(rows)
            if not isinstance(error, BudgetError):
                print_next(f"k3tui verify {shlex.quote(args.model)}")
        raise


def _print_without_model(
    rows: Rows, folder: Path, wanted: str | None, rates: Rates, context: int
) -> None:
    check = check_folder(folder, rates)
    if check.disk_speed:
        speed = f"direct reads at {format_size(check.disk_speed)}/s"
    else:
        speed = "not writable, so not measured"
    disk = f"{format_size(check.free)} free at {folder}; {speed}"
    print_table([*rows, ("Disk", disk), ("Model", "none")])
    print()
    _print_releases(check, context)
    names = check.downloads(wanted)
    if names:
        print_next(*(_download_command(name, folder) for name in names))
    else:
        print_next(
            "k3tui    # the demo",
            f"k3tui doctor {wanted or STARTER_MODEL} DIR...    # for folders on other drives",
        )


def _download_command(name: str, folder: Path | None = None) -> str:
    command = f"k3tui download {name}"
    if folder and folder != data_dir():
        command += f" {shlex.quote(str(folder / name))}"
    if name in RECOMMENDED:
        command += f"    # {RECOMMENDED[name]}"
    return command


def _print_releases(check: FolderCheck, context: int) -> None:
    budgets = sorted({CAPS["ultra"], machine.available_memory()}) if check.disk_speed else []
    table = [("Model", "Size", "Room with a pack", *(f"In {format_size(b)}" for b in budgets))]
    for name, projection in check.projections.items():
        shortfall = check.shortfall(name)
        room = f"{format_size(shortfall)} short" if shortfall else "enough"
        times = (token_time(projection, budget, context) for budget in budgets)
        table.append((name, format_size(RELEASES[name].size), room, *times))
    print_table(table)
    print()
    if budgets:
        print("Times are for a token, projected from published sizes and this machine's speeds.")
        print("`k3tui info NAME` has them for each preset, with a pack, and for prefill.")
    print(f"Saved states take up to {format_size(load_settings().state_cap_bytes)} more.")
    verified = ", ".join(name for name, release in RELEASES.items() if release.verified)
    print(f"Run on published weights: {verified}. The others have run only on stand-ins.")


def _print_with_model(rows: Rows, model: Model, args: Namespace) -> None:
    check_context(args.context, model.config)
    state_cap = load_settings().state_cap_bytes
    check = check_model(model, state_cap)
    print_table(rows + _model_rows(model, check, state_cap))
    print()
    print_presets(model, args.context)

    name = shlex.quote(args.model)
    if args.layers:
        name += f" --layers {args.layers}"
    findings = verify(
        model.checkpoint.folder,
        deep=False,
        layers=args.layers,
        allow_zeros=args.allow_zeros,
        report=ignore_progress,
    )
    if findings.bad_files:
        print_next(f"k3tui verify {name}")
        raise ModelError(
            f"{plural(len(findings.bad_files), 'file')} of this model must be fetched again."
        )

    print("\nReady." if model.tokenizer else "\nReady for token ids; text needs a tokenizer.")
    commands = []
    if check.worth_packing:
        commands.append(f"k3tui pack {name}    # optional: up to a quarter less to read")
    commands.append(f"k3tui {name}" if model.tokenizer else f"k3tui run {name} --ids 1,2,3")
    if model.name == DEMO:
        commands += map(_download_command, RECOMMENDED)
    print_next(*commands)


def _model_rows(model: Model, check: ModelCheck, state_cap: int) -> Rows:
    kind = f"{model.config.family} architecture, {format_size(model.checkpoint.size)}"
    to_store = f"{format_size(state_cap)} of saved states"
    if model.pack_folder:
        pack = f"in {model.pack_folder}"
    else:
        pack = f"none; it would take {format_size(check.pack_size)}"
        to_store = f"the pack and {to_store}"
    speed = format_size(check.disk_speed)
    return [
        ("Disk", f"{format_size(check.free)} free; direct reads at {speed}/s"),
        ("Model", f"{model.name}: {kind}"),
        ("Pack", pack),
        *(("Mirror", str(folder)) for folder in check.mirrors),
        ("Room", f"{'enough' if check.has_room else 'NOT enough'} for {to_store}"),
        *(("Note", notice) for notice in model.take_notices()),
    ]
