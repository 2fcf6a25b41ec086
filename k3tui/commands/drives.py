"""`k3tui doctor MODEL DIR...`: where the shards, a pack and mirrors should go."""

from argparse import Namespace

from k3tui.catalog.projection import Rates
from k3tui.commands.shared.console import Console, print_next, print_table
from k3tui.commands.shared.projections import PREFILL_HEADING, prefill_time, token_time
from k3tui.diagnostics.drives import PlacementAdvice, advise_placement
from k3tui.reporter import Reporter
from k3tui.storage.placement import Placement
from k3tui.system import quote
from k3tui.units import format_size


def print_placement_advice(args: Namespace, rates: Rates) -> None:
    with Console() as console:
        reporter = Reporter(console.report, on_notice=console.note)
        advice = advise_placement(
            args.model, args.folders, args.layers, args.context, rates, reporter
        )
    _print_drives(advice)
    _print_times(advice, args.context)
    layers = ["--layers", str(args.layers)] if args.layers else []
    print_next(*(quote("k3tui", *command, *layers) for command in advice.commands()))


def _print_drives(advice: PlacementAdvice) -> None:
    best = advice.best
    rows = [("Drive", "Room", "Direct reads", f"For {advice.model}")]
    for index, disk in enumerate(advice.disks):
        parts = []
        share = best.shards.get(index)
        if share:
            parts.append("the shards" if share == 1 else f"{share:.0%} of the shards")
        if best.pack == index:
            parts.append(f"the pack ({format_size(advice.solver.pack_size)})")
        if index in best.mirrors:
            parts.append(f"a mirror ({format_size(best.mirrors[index])})")
        use = ", ".join(parts) or "nothing: it would not help"
        rows.append((str(disk.folder), format_size(disk.room), f"{format_size(disk.speed)}/s", use))
    print()
    print_table(rows)


def _print_times(advice: PlacementAdvice, context: int) -> None:
    best = advice.best
    if advice.present:
        stages = {"As it is": advice.present}
    else:
        stages = {"The shards alone": Placement(best.shards)}
    if advice.adds_pack:
        stages["With the pack"] = best._replace(mirrors={})
    if best.mirrors:
        stages["With mirrors"] = best
    rows = [(f"In {format_size(advice.budget)}", "A token", PREFILL_HEADING)]
    for title, placement in stages.items():
        projection = advice.solver.projection(placement)
        token = token_time(projection, advice.budget, context)
        rows.append((title, token, prefill_time(projection, advice.budget, context)))
    print()
    print_table(rows)
    print("\nThese are projections, for drives that keep their speeds while all are read at once.")
