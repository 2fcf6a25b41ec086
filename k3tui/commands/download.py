"""`k3tui download`: fetches a model from the Hugging Face Hub."""

import sys
from argparse import Namespace
from contextlib import suppress
from pathlib import Path

from k3tui.catalog.download.downloader import download
from k3tui.catalog.find import find_folder, has_shards, holds_draft_model
from k3tui.catalog.projection import ReleaseCheckpoint
from k3tui.catalog.releases import RELEASES, draft_release_of, release_name
from k3tui.checkpoint.config import read_config
from k3tui.commands.selftest import print_selftest
from k3tui.commands.shared.console import Console
from k3tui.commands.shared.stopping import stopping
from k3tui.diagnostics.known_answers import early_check_layers
from k3tui.errors import INTERRUPTED, K3Error
from k3tui.reporter import Reporter
from k3tui.system import quote
from k3tui.text import printable
from k3tui.units import format_size


def main(args: Namespace) -> int:
    draft = draft_release_of(args.name)
    console = Console()
    if draft and not draft.licensed:
        console.note(f"The card of {draft.repository} names no licence for its weights.")
    try:
        layers = _offer_early_check(args, console)
        if layers:
            status = print_selftest(str(_download(args, layers, vision=False)), layers)
            if status:
                console.note("The rest was not fetched. To skip the check, rerun and answer no.")
                return status
        folder = _download(args, args.layers, args.vision)
    except KeyboardInterrupt:
        console.note("Stopped. Run the same command to go on from here.")
        return INTERRUPTED
    _print_next_steps(args, folder)
    return 0


def _download(args: Namespace, layers: int | None, vision: bool) -> Path:
    with Console() as console, stopping():
        reporter = Reporter(console.report, on_notice=console.note)
        return download(args.name, args.folders, layers, args.revision, reporter, vision)


def _model_name(args: Namespace) -> str:
    """What the model opens by, once it is downloaded."""
    return str(args.folders[0] if args.folders else args.name)


def _offer_early_check(args: Namespace, console: Console) -> int | None:
    """Offers to fetch and test a model's first layers before the rest. Returns how many, if so.

    With no terminal to ask on, it only says how that is done.
    """
    name = release_name(args.name)
    layers = early_check_layers(args.name)
    if not name or not layers or args.layers or args.revision or _has_layers(args, layers + 1):
        return None
    part = format_size(ReleaseCheckpoint(name, layers).size)
    console.note(
        f"{name} takes {format_size(RELEASES[name].size)}. Its first {layers} layers ({part}) are "
        "enough to check k3tui against known answers on this machine, and are not fetched twice."
    )
    if not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()):
        console.note(f"To check first, add --layers {layers}, and then run `k3tui selftest`.")
        return None
    console.write("Check first, and go on to the rest only if that passes? [Y/n] ", sys.stderr)
    return None if sys.stdin.readline().strip().lower().startswith("n") else layers


def _has_layers(args: Namespace, layers: int) -> bool:
    with suppress(K3Error):
        folder = find_folder(_model_name(args))
        return has_shards(folder, read_config(folder / "config.json").first_layers(layers))
    return False


def _print_next_steps(args: Namespace, folder: Path) -> None:
    model = quote(_model_name(args))
    if holds_draft_model(folder):
        draft = draft_release_of(args.name)
        print(printable(f"{folder} is complete. It is a draft model, and cannot chat. Next:"))
        print(printable(f"  k3tui {draft.target if draft else 'MODEL'} --draft {model}"))
        return
    if args.layers:
        model += f" --layers {args.layers}"
    print(printable(f"{folder} is complete. Its weights have their own licence. Next:"))
    if not args.layers or early_check_layers(args.name):
        print(printable(f"  k3tui selftest {model}    # checks its output on this machine"))
    print(printable(f"  k3tui {model}"))
    print(printable(f"  k3tui doctor {model}    # its speed with each preset"))
