"""`k3tui mirror`: makes, lists and forgets the copies of a model on other drives."""

import os
from argparse import Namespace
from pathlib import Path

from k3tui.checkpoint.checkpoint import Checkpoint
from k3tui.commands.shared.console import Console, print_table
from k3tui.commands.shared.stopping import stopping
from k3tui.diagnostics.drives import reserved_for_states
from k3tui.errors import INTERRUPTED, UsageError
from k3tui.reporter import Reporter
from k3tui.storage.mirror_records import forget_mirror, managed_folder
from k3tui.storage.mirror_writer import MirrorUsage, list_mirrors, make_mirror
from k3tui.storage.opening import open_checkpoint
from k3tui.system import quote
from k3tui.text import printable
from k3tui.units import format_size


def main(args: Namespace) -> int:
    folder = args.folder
    if not folder and (args.forget or args.size is not None):
        raise UsageError("Name the model and the mirror's folder: `k3tui mirror MODEL DIR`.")
    with Console() as console, stopping():
        reporter = Reporter(console.report, on_notice=console.note)
        checkpoint = open_checkpoint(args.model, reporter, layers=args.layers)
        if args.forget:
            _forget(checkpoint, folder)
            return 0
        try:
            if folder:
                make_mirror(checkpoint, folder, args.size, reserved_for_states(folder), reporter)
            mirrors = list_mirrors(checkpoint, reporter)
        except KeyboardInterrupt:
            console.note("Stopped. Run the same command to go on.")
            return INTERRUPTED
    if mirrors:
        _print_mirrors(mirrors, has_experts=any(checkpoint.expert_counts))
    else:
        print(printable(f"It has no mirror. `k3tui mirror {quote(args.model)} DIR` makes one."))
    return 0


def _forget(checkpoint: Checkpoint, folder: Path) -> None:
    forget_mirror(checkpoint, folder)
    managed = managed_folder(checkpoint, folder)
    advice = f" Delete {managed} to have its room back." if os.path.lexists(managed) else ""
    print(printable(f"{folder} is no longer used.{advice}"))


def _print_mirrors(mirrors: list[MirrorUsage], has_experts: bool) -> None:
    rows = [("Mirror", "Holds", "Of the trunk", "Of the experts")]
    for mirror in mirrors:
        shares = f"{mirror.trunk_share:.0%}", f"{mirror.expert_share:.0%}"
        rows.append((str(mirror.folder), format_size(mirror.size), *shares))
    print_table(rows if has_experts else [row[:-1] for row in rows])
    print("\nMirrors are used from now on, and give the same logits. --no-mirrors leaves them out.")
