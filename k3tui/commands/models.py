"""`k3tui models`: the table of models, and deleting one."""

import sys
from argparse import Namespace
from collections.abc import Iterable

from k3tui import machine
from k3tui.catalog.find import DEMO
from k3tui.catalog.projection import check_context
from k3tui.commands.shared.console import Console, print_next, print_table
from k3tui.errors import INTERRUPTED
from k3tui.library.deletion import Deletion
from k3tui.library.entries import list_entries
from k3tui.library.predictions import predict, recent_speeds
from k3tui.library.table import HEADINGS, STAR, ModelRow, ModelTable
from k3tui.system import quote
from k3tui.text import printable


def main(args: Namespace) -> int:
    if args.action == "delete":
        return _delete(args.name, args.yes)
    check_context(args.context)
    entries = list_entries()
    memory = args.memory or machine.available_memory()
    table = ModelTable(entries, predict(entries, recent_speeds(), memory, args.context))
    print_models(table, table.rows)
    print("Verified says what k3tui has run: the real weights, or a stand-in with random ones.")
    print("`k3tui info NAME` has the times for each preset, with a pack, and for prefill.")
    print_next(*next_commands(table))
    return 0


def print_models(table: ModelTable, rows: Iterable[ModelRow]) -> None:
    lines = [(*row.cells, STAR if row is table.recommended else "") for row in rows]
    print_table([(*HEADINGS, ""), *lines])
    print(f"\n{table.assumptions}")
    if table.recommended:
        print(f"{STAR} is recommended for it: {table.reason}.")


def next_commands(table: ModelTable) -> list[str]:
    """The commands that open the best local model, and download the recommended one."""
    usable = [
        row.entry
        for row in table.rows
        if row.entry.complete and not row.problem and row.entry.model != DEMO
    ]
    recommended = table.recommended.entry if table.recommended else None
    commands = []
    if usable:
        best = max(usable, key=lambda entry: (entry == recommended, entry.size))
        commands.append(f"k3tui {quote(best.name)}")
    if recommended and not recommended.complete:
        commands.append(f"k3tui download {quote(*recommended.download_arguments)}")
    return commands or ["k3tui    # the demo"]


def _delete(name: str, confirmed: bool) -> int:
    deletion = Deletion(name)
    deletion.check_unused()
    console = Console()
    console.note(deletion.summary)
    if not confirmed and sys.stdin and sys.stdin.isatty() and sys.stderr.isatty():
        console.write("Delete it? [y/N] ", sys.stderr)
        if not sys.stdin.readline().strip().lower().startswith("y"):
            return INTERRUPTED
    print(printable(deletion.run()))
    return 0
