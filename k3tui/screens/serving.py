"""The command that starts, shows and stops the app's HTTP server."""

import asyncio
from typing import Any

from textual.app import App

from k3tui.errors import UsageError
from k3tui.screens.controller import Controller
from k3tui.screens.dialogs import ChoiceDialog, ConfirmDialog, ask
from k3tui.server.address import DEFAULT_HOST, DEFAULT_PORT, listen
from k3tui.units import parse_integer, plural


async def manage_server(app: App[Any], controller: Controller, port: str) -> None:
    """Starts serving on loopback, or if that has begun, shows the log and offers to stop."""
    server = controller.server
    if not server:
        from k3tui.server.access import Access  # Starlette is loaded only by an app that serves

        listener = listen(DEFAULT_HOST, parse_integer(port) if port else DEFAULT_PORT, public=False)
        controller.serve(listener, Access.from_options())
        return
    if port:
        raise UsageError(f"The app is serving at {server.url} already. /serve can stop that.")
    model = controller.model
    if server.paused and model:
        choices = [f"Serve the open model in place of {server.name}", "Stop serving"]
        choice = await ask(app, ChoiceDialog("The server is paused", choices))
        if choice == 0:
            server.model_name = model.name
            server.follow(model, controller.runner.worker)
        stop = choice == 1
    else:
        lines = [f"Serving {server.name} at {server.url}", "", *(server.log or ["No request yet."])]
        if clients := server.clients():
            lines += ["", f"Stopping interrupts {plural(len(clients), 'request')}."]
        stop = bool(await ask(app, ConfirmDialog("Server", "\n".join(lines), "Stop", "Close")))
    if stop:
        await asyncio.to_thread(controller.stop_serving)
