"""`k3tui selftest`: checks a model's output on this machine, and prints a report."""

from argparse import Namespace
from typing import Any

from k3tui.catalog.find import missing_release
from k3tui.commands.shared.console import Console
from k3tui.commands.shared.stopping import stopping
from k3tui.diagnostics.known_answers import early_check_layers
from k3tui.diagnostics.selftest import Verdict, run_selftest
from k3tui.diagnostics.selftest_report import format_report
from k3tui.errors import INTERRUPTED, K3Error, ModelError
from k3tui.model import Budget
from k3tui.reporter import Reporter
from k3tui.text import printable

_EXIT_STATUSES = {
    Verdict.PASSED: 0,
    Verdict.FAILED: K3Error.exit_status,
    Verdict.INCONCLUSIVE: ModelError.exit_status,
    Verdict.STOPPED: INTERRUPTED,
}


def main(args: Namespace) -> int:
    missing = missing_release(args.model)
    layers = early_check_layers(args.model)
    if missing and layers:
        raise ModelError(
            f"{missing} has not been downloaded. "
            f"`k3tui download {missing} --layers {layers}` fetches enough to test it."
        )
    return print_selftest(
        args.model,
        args.layers,
        budget=Budget(args.memory) if args.preset is None else args.preset,
        threads=args.threads,
        pack=not args.no_pack,
        mirrors=not args.no_mirrors,
        allow_zeros=args.allow_zeros,
    )


def print_selftest(name: str, layers: int | None, **options: Any) -> int:
    """Runs the self-test with Model's `options`, prints its report, and returns an exit status."""
    with Console() as console, stopping() as stop:
        stop.patient = True
        reporter = Reporter(console.report, on_notice=console.note)
        test = run_selftest(name, reporter, stop, layers, **options)
    print(printable(format_report(test)), flush=True)
    return _EXIT_STATUSES[test.verdict]
