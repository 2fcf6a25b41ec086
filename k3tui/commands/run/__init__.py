"""`k3tui run`: generated text goes to standard output, and everything else to standard error."""

import time
from argparse import Namespace

from k3tui.commands import info
from k3tui.commands.run import batch, single
from k3tui.commands.run.inputs import has_unread_input, input_paths, layer_from_flags
from k3tui.commands.run.samples import has_several_samples
from k3tui.commands.shared.console import Console
from k3tui.commands.shared.opening import budget_of, open_model
from k3tui.commands.shared.outputs import check_outputs
from k3tui.commands.shared.stopping import stopping, time_limit
from k3tui.scheduler.scheduler import check_sweep_limits
from k3tui.units import format_moment, format_time


def main(args: Namespace) -> int:
    start = time.monotonic()
    with Console(quiet=args.quiet) as console, stopping(time_limit(args)) as stop:
        budget_of(args)
        if args.list_presets:
            with open_model(args, console, budget="auto") as model:
                info.print_presets(model)
            return 0
        layer = layer_from_flags(args, console)
        check_sweep_limits(args.chunk, args.spec)
        several_states = bool(args.batch) or has_several_samples(layer)
        check_outputs(args, input_paths(args), several_states=several_states)
        if has_unread_input(args):
            console.warn("Standard input is not read. To make it the prompt, use --prompt-file -.")
        if args.until and stop.limit and not args.dry_run:
            left = stop.limit.seconds_left
            console.note(f"Running until {format_moment(left)}, {format_time(left)} from now.")
        if args.batch:
            return batch.run(args, layer, console, stop)
        return single.run(args, layer, console, stop, start)
