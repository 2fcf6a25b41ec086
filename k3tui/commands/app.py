"""`k3tui [MODEL]`: opens the app."""

import gc
import sys
from argparse import Namespace
from contextlib import closing
from dataclasses import replace

from k3tui.app import K3App
from k3tui.commands.opening import model_options
from k3tui.conversation.desk import Desk
from k3tui.conversation.settings import load_settings
from k3tui.errors import UsageError
from k3tui.models.find import DEMO, find_folder


def main(args: Namespace) -> int:
    settings, options = load_settings(), model_options(args)
    name = args.model and (DEMO if args.model == DEMO else str(find_folder(args.model).absolute()))
    if not (sys.stdin.isatty() and sys.stderr.isatty()):
        raise UsageError("The app needs a terminal. In a script, use `k3tui run`.")
    with closing(
        Desk(replace(settings, mode="chat") if args.chat else settings, **options)
    ) as desk:
        if args.session is not None:
            desk.open_session(desk.library.find(args.session).id)
        elif args.resume:
            summaries = [s for s in desk.library.summaries() if name in (None, s.model)]
            if summaries:
                desk.open_session(summaries[0].id)
            else:
                desk.notices.append("There is no session to continue, so this is a new one.")
        app = K3App(desk, name or desk.wanted_model() or settings.model)
        gc.freeze()  # a full collection over all that is loaded by now would stall a keystroke
        app.run()
    return app.return_code or 0
