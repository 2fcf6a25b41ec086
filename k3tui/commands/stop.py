"""`k3tui stop`"""

from argparse import Namespace

from k3tui.errors import K3Error
from k3tui.running import APP, running_processes
from k3tui.sessions.processes import work_processes
from k3tui.text import printable


def main(_: Namespace) -> int:
    at_work = [process for process in work_processes() if process.unfinished]
    elsewhere = [process for process in at_work if process.runs_elsewhere()]
    for process in at_work:
        if process in elsewhere:
            continue
        tasks = process.unfinished
        process.stop()
        for task in tasks:
            goes_on = f"`k3tui --session number:{task.session}` opens it"
            print(printable(f"Stopped “{task.title}”. Its text is kept, and {goes_on}."))
    if elsewhere:
        raise K3Error("\n".join(process.whereabouts for process in elsewhere))
    others = [process for process in running_processes() if process.command != APP]
    for other in others:
        print(printable(f"{other} goes on. Ctrl+C in its terminal stops it."))
    if not at_work and not others:
        print("Nothing is running.")
    return 0
