"""`k3tui status`"""

import time
from argparse import Namespace

from k3tui.catalog.names import short_name
from k3tui.running import APP, RunningProcess, running_processes
from k3tui.sessions.processes import Task, WorkProcess, work_processes
from k3tui.text import printable
from k3tui.units import format_moment, format_time, plural


def main(_: Namespace) -> int:
    found = work_processes()
    lines = [line for process in found for line in _describe(process)]
    # The app's sessions have records of their own, so its progress here is only that of its server.
    others = [each for each in running_processes() if each.command != APP or each.progress]
    lines += [line for other in others for line in _describe_other(other)]
    if not others and not any(process.alive for process in found):
        lines.insert(0, "Nothing is running.")
    print(printable("\n".join(lines)))
    return 0


def _describe(process: WorkProcess) -> list[str]:
    record, alive = process.record, process.alive
    model = short_name(record.model)
    pid = f" (process {record.pid})" if record.pid else ""
    if not process.unfinished:
        heading = f"{model} has ended its work. `k3tui` opens it."
    elif not alive:
        heading = f"{model} has unfinished work. `k3tui` goes on with it; `k3tui stop` gives it up."
    elif process.runs_elsewhere():
        heading = process.whereabouts
    elif record.detached:
        heading = f"{model} is working in the background{pid}. `k3tui` takes that over."
    else:
        heading = f"{model} is working in the app{pid}."
    return [heading, *(f"  Session {task.session}: {_task(task, alive)}" for task in record.tasks)]


def _describe_other(process: RunningProcess) -> list[str]:
    heading = f"{process} has {short_name(process.model)} open."
    return [heading, f"  {process.progress or 'Starting'}"]


def _task(task: Task, alive: bool) -> str:
    if task.ended:
        return task.outcome
    facts = [task.progress if alive else "paused"]
    if task.ends and alive:
        left = max(task.ends - time.time(), 0)
        facts.append(f"should end by {format_moment(left)}, in at most {format_time(left)}")
    if task.queued:
        facts.append(f"then {plural(task.queued, 'queued prompt')}")
    return f"“{task.title}”\n    {'; '.join(facts)}"
