"""`k3tui sessions`"""

import sys
from argparse import Namespace
from contextlib import closing

from k3tui.commands.shared.console import Console, print_table
from k3tui.errors import UsageError
from k3tui.sessions.export import export, export_to, format_for
from k3tui.sessions.processes import delete_session
from k3tui.sessions.store import SessionStore, Summary
from k3tui.units import format_time


def main(args: Namespace) -> int:
    with closing(SessionStore()) as store, Console() as console:
        if args.action in (None, "list", "search"):
            _print_list(store.summaries(" ".join(getattr(args, "words", []))), console)
            return 0
        found = store.find(args.session)
        if args.action == "rename":
            store.unloaded(found[0].id).rename(args.title)
        elif args.action == "delete":
            doomed = _only(found)
            delete_session(store, doomed.id)
            console.note(f"Deleted session {doomed.id}: {doomed.title}")
        elif args.out:
            export_to(args.out, store.read(found[0].id), args.format or format_for(args.out.name))
        else:
            for piece in export(store.read(found[0].id), args.format or "text"):
                console.write(piece, sys.stdout)
    return 0


def _only(found: list[Summary]) -> Summary:
    if len(found) > 1:
        names = ", ".join(f"number:{summary.id}" for summary in found)
        raise UsageError(f"{len(found)} sessions have that title. Say which you mean: {names}.")
    return found[0]


def _print_list(summaries: list[Summary], console: Console) -> None:
    if not summaries:
        console.note("No sessions found.")
        return
    rows = [
        (s.id, s.when, s.turns, s.branches, s.tokens, s.model_names, _speeds(s), s.title)
        for s in summaries
    ]
    heading = ("Number", "Updated", "Turns", "Branches", "Tokens", "Model", "A token", "Title")
    print_table([heading, *rows])


def _speeds(summary: Summary) -> str:
    """The mean time of a token for each of its models, or a dash where that was not measured."""
    times = {part.model: part.seconds_per_token for part in summary.usage}
    seconds = map(times.get, summary.models)
    return ", ".join("-" if each is None else format_time(each) for each in seconds)
