"""`k3tui serve`: runs a Worker and the HTTP server, each in a thread, until a signal comes."""

import time
from argparse import Namespace
from contextlib import closing
from pathlib import Path

from k3tui.commands import info
from k3tui.commands.shared.caching import state_cap
from k3tui.commands.shared.console import Console
from k3tui.commands.shared.opening import open_for_work
from k3tui.commands.shared.stopping import stopping
from k3tui.generation.events import Notice, Sweep
from k3tui.scheduler.checkpoints import Checkpoints
from k3tui.scheduler.scheduler import Scheduler
from k3tui.scheduler.state_cache import StateCache
from k3tui.scheduler.worker import Worker
from k3tui.server.access import Access
from k3tui.server.address import listen, url_of
from k3tui.server.clients import describe_server
from k3tui.server.http_thread import HttpThread
from k3tui.server.routes import Server
from k3tui.system import share_one_heap

_POLL_SECONDS = 0.05


def main(args: Namespace) -> int:
    share_one_heap()  # or what a large request took would count against the budget for good
    access = Access.from_options(args.api_key, args.host, *args.allow_host)
    with (
        Console() as console,
        stopping() as stop,
        listen(args.host, args.port, bool(access.key or args.no_api_key)) as listener,
        open_for_work(args, console) as model,
    ):

        def log(line: str) -> None:
            console.note(f"[{time.strftime('%H:%M:%S')}] {line}")

        def log_notice(event: Sweep | Notice) -> None:
            if isinstance(event, Notice):
                log(event.text)

        _ = model.default_sampling  # so that a fault in its file is among these notices
        for notice in model.take_notices():
            log(notice)

        name = Path(args.model).absolute().name if Path(args.model).is_dir() else args.model
        cache = StateCache.for_server(model, state_cap(args, console))
        checkpoints = Checkpoints.in_cache(cache)
        stop.patient = True
        with closing(Worker(Scheduler(model, cache=cache, checkpoints=checkpoints))) as worker:
            worker.listeners.append(log_notice)
            server = Server(
                model,
                worker,
                checkpoints,
                name=name,
                access=access,
                log=log,
                allow_control=args.allow_control,
            )
            with closing(HttpThread(server.app, listener)):
                url = url_of(listener)
                console.note(f"{info.headline(model)}\nServing {name} at {url}")
                while not stop.is_set():  # `wait` takes a lock that the signal handler needs
                    if console.needs_publishing:
                        console.publish(describe_server(url, server.clients()))
                    time.sleep(_POLL_SECONDS)
                worker.close()  # while clients can still be told that their jobs were saved
        console.note(f"Stopped by {stop.reason}.")
    return 0
