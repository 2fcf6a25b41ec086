"""`k3tui doctor`: what this machine can do with a model, and the next command to run."""

import os
from argparse import Namespace
from pathlib import Path

from k3tui import machine
from k3tui.catalog.find import DEMO, missing_release
from k3tui.catalog.projection import check_context
from k3tui.catalog.releases import RECOMMENDED, RELEASES, STARTER_MODEL
from k3tui.catalog.verify import verify
from k3tui.commands.drives import print_placement_advice
from k3tui.commands.info import Rows, print_presets
from k3tui.commands.models import next_commands, print_models
from k3tui.commands.shared.console import Console, print_next, print_table
from k3tui.config import load_settings
from k3tui.diagnostics.doctor import ModelCheck, check_model
from k3tui.errors import BudgetError, K3Error, ModelError
from k3tui.files import data_dir, free_space
from k3tui.library.entries import list_entries, remote_entry
from k3tui.library.predictions import MachineSpeeds, measure_machine, predict
from k3tui.library.table import ModelTable
from k3tui.model import Model, kernel_sets
from k3tui.reporter import ignore_progress
from k3tui.system import quote, wsl
from k3tui.units import format_size, plural

_LARGEST = "kimi-k3"
_WSL_LIMITS = (
    "by default it gets half of the memory and a disk of at most 1 TB; on Windows itself, k3tui "
    "has neither limit"
)


def main(args: Namespace) -> int:
    check_context(args.context)
    speeds = measure_machine()
    rows = _machine_rows(speeds)
    if args.folders:
        print_table(rows)
        print_placement_advice(args, speeds.rates)
    elif args.model is None:
        _print_without_model(rows, data_dir(), None, speeds, args.context)
    else:
        with _open(args, rows, speeds) as model:
            _print_with_model(rows, model, args)
    return 0


def _machine_rows(speeds: MachineSpeeds) -> Rows:
    cores = plural(machine.usable_cores(), "usable core")
    processor = f"{cores}; kernels: {', '.join(kernel_sets())}"
    if speeds.kernels == "scalar":
        processor += " (without AVX2 and FMA, the engine is very slow)"
    free = format_size(machine.available_memory())
    total = format_size(machine.total_memory())
    rows: Rows = [
        ("Processor", processor),
        ("Memory", f"{free} free of {total}, multiplied at {format_size(speeds.memory)}/s"),
    ]
    if wsl.is_wsl():
        rows.append(("WSL", _WSL_LIMITS))
    return rows


def _open(args: Namespace, rows: Rows, speeds: MachineSpeeds) -> Model:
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
            _print_without_model(rows, data_dir() if wanted else path, wanted, speeds, args.context)
        else:
            print_table(rows)
            if not isinstance(error, BudgetError):
                print_next(f"k3tui verify {quote(args.model)}")
        raise


def _print_without_model(
    rows: Rows, folder: Path, wanted: str | None, speeds: MachineSpeeds, context: int
) -> None:
    """Prints the local models and a few of the others, as if downloaded under `folder`."""
    disk_speed = speeds.disk_at(folder)
    speed = "not writable, so not measured"
    if disk_speed:
        speed = f"direct reads at {format_size(disk_speed)}/s"
    states = format_size(load_settings().state_cap_bytes)
    disk = f"{format_size(free_space(folder))} free at {folder}; {speed}"
    print_table([*rows, ("Disk", disk), ("States", f"saved ones take up to {states}")])
    print()

    parent = "" if folder == data_dir() else str(folder)
    shown = {*RECOMMENDED, _LARGEST, wanted}
    entries = [
        entry if entry.local else remote_entry(entry.name, parent)
        for entry in list_entries()
        if entry.local or entry.name in shown
    ]
    table = ModelTable(entries, predict(entries, speeds, machine.available_memory(), context))
    print_models(table, table.rows)
    print(f"`k3tui models` lists all {len(RELEASES)} that k3tui can download by name.")
    to_fetch = remote_entry(wanted or STARTER_MODEL)
    elsewhere = f"k3tui doctor {to_fetch.name} DIR...    # for folders on other drives"
    if not disk_speed or (wanted and to_fetch.shortfall()):
        print_next("k3tui    # the demo", elsewhere)
    elif wanted:
        print_next(f"k3tui download {wanted}")
    else:
        print_next(*next_commands(table))


def _print_with_model(rows: Rows, model: Model, args: Namespace) -> None:
    check_context(args.context, model.config)
    state_cap = load_settings().state_cap_bytes
    check = check_model(model, state_cap)
    print_table(rows + _model_rows(model, check, state_cap))
    print()
    print_presets(model, args.context)

    name = quote(args.model)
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
        commands.append("k3tui models    # the real models, and which suits this machine")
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
