"""`k3tui [MODEL]`: opens the app."""

import gc
import signal
import sys
from argparse import Namespace
from contextlib import closing
from dataclasses import replace

from k3tui.app import K3App
from k3tui.catalog.names import full_name
from k3tui.commands.shared.opening import model_options
from k3tui.config import load_settings
from k3tui.errors import UsageError
from k3tui.screens.controller import Controller
from k3tui.server.address import listen
from k3tui.sessions.processes import work_processes
from k3tui.system import STOP_WORK, has_terminal
from k3tui.text import printable
from k3tui.units import plural


def main(args: Namespace) -> int:
    settings, options = load_settings(), model_options(args)
    name = args.model and full_name(args.model)
    if not (has_terminal() and sys.stderr.isatty()):
        raise UsageError("The app needs a terminal. In a script, use `k3tui run`.")
    signal.signal(STOP_WORK, signal.SIG_IGN)  # until the app can act on it
    if args.chat:
        settings = replace(settings, mode="chat")
    with closing(Controller(settings, **options)) as controller:
        if args.serve:
            _serve(controller, args)
        app = K3App(controller, _open(controller, args, name))
        gc.freeze()  # a full collection over all that is loaded by now would stall a keystroke
        sys.setswitchinterval(0.0005)  # or each step of a key waits 5 ms for a busy Python thread
        app.run()
    for farewell in controller.tasks.farewells:
        print(printable(farewell))
    detached = controller.runner.detached_sessions
    if detached:
        print(
            f"Still generating in {plural(detached, 'session')}. `k3tui status` follows "
            "that, `k3tui stop` stops it, and `k3tui` takes it back."
        )
    return 1 if app.return_code is None else app.return_code  # None: it ended by no way of ours


def _serve(controller: Controller, args: Namespace) -> None:
    from k3tui.server.access import Access  # Starlette is loaded only by an app that serves

    access = Access.from_options(args.api_key, args.host, *args.allow_host)
    controller.serve(listen(args.host, args.port, bool(access.key or args.no_api_key)), access)


def _open(controller: Controller, args: Namespace, name: str | None) -> str:
    """Takes over earlier work, and shows the session to begin with. Returns the model to open."""
    wanted = None
    if args.session is not None:
        wanted = controller.store.find(args.session)[0]
    elif args.resume:
        wanted = next((s for s in controller.store.summaries() if name in (None, s.model)), None)
        if not wanted:
            controller.notices.append("There is no session to continue, so this is a new one.")
    if any(process.alive and not process.in_window for process in work_processes()):
        print("Taking over the work in the background, once its States are saved…", file=sys.stderr)
    controller.take_over_all(name or (wanted.model if wanted else None))
    unfinished = [opened.session for opened in controller.runner.sessions if opened.pending]
    if wanted:
        controller.open_session(wanted.id)
    elif unfinished and not args.chat:
        controller.open_session(unfinished[-1].id)
    at_work = unfinished[-1].model if unfinished else None
    return name or at_work or controller.wanted_model() or controller.settings.model
