"""Opens models in the background, and changes the model of the session that is shown."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING

from k3tui.catalog.find import known_models, missing_release
from k3tui.catalog.names import full_name, short_name
from k3tui.config import is_tuned
from k3tui.errors import K3Error, UsageError
from k3tui.screens.dialogs import ConfirmDialog, ErrorDialog, ask
from k3tui.screens.library import LibraryScreen
from k3tui.sessions.costs import history_cost
from k3tui.sessions.runner import explain
from k3tui.text import one_line
from k3tui.units import plural

if TYPE_CHECKING:
    from k3tui.screens.main import MainScreen


class ModelSwitcher:
    """The main screen's dealings with models. Only one is open at a time."""

    def __init__(self, screen: "MainScreen") -> None:
        self._screen = screen
        self._controller = screen.controller
        self.loading: tuple[str, float] | None = None  # the task, and the fraction that is done
        self.opening = ""  # the model's name, while it is loading

    # ---- Opening ----

    def load(self, name: str) -> None:
        """Opens a model for the shown session, and does not wait for that."""
        self._screen.run_worker(self._finish_opening(name, self._start_opening(name)))

    async def open(self, name: str) -> bool:
        """Opens a model for the shown session. False if that fails, or other work is to go on."""
        if not await self.make_way(name):
            return False
        return await self._finish_opening(name, self._start_opening(name))

    async def open_wanted(self) -> bool:
        """Opens the shown session's model if need be. False unless that session then has it."""
        controller = self._controller
        session, name = controller.session, controller.wanted_model()
        return not name or (await self.open(name) and controller.session is session)

    def resume(self) -> None:
        """Starts all pending work, or opens the model for the shown session's once it can."""
        controller = self._controller
        if self.loading:
            return
        name = controller.wanted_model() if controller.session.pending else None
        if name and not controller.runner.replies:
            self.load(name)
        else:
            self._screen.start_all_pending()

    async def make_way(self, name: str) -> bool:
        """Offers to stop the work that needs the open model. Returns whether that may close."""
        controller = self._controller
        if self.loading:
            raise UsageError(f"{short_name(self.opening)} is still opening. Try again once it has.")
        working = [opened for opened in controller.startable() if opened.pending]
        users = [f"“{one_line(opened.title, 60)}”" for opened in working]
        after = "The text is kept, and Enter there goes on with it." if working else ""
        if controller.clients:
            users.append(plural(controller.clients, "HTTP request"))
            after += " Clients are told to try again, and their work is saved."
        if not users or not controller.model:
            return True
        message = (
            f"{short_name(controller.model.name)} is still generating for {' and '.join(users)}. "
            f"Stop that, to open {short_name(name)}? {after.strip()}"
        )
        dialog = ConfirmDialog("One model at a time", message, "Let it finish", "Stop it")
        if await ask(self._screen.app, dialog) is not False:  # Esc lets it finish too
            return False
        self._screen.stop(*working)
        return True

    def _start_opening(self, name: str) -> "Future[str]":
        """The future's result is why the model did not open, or nothing."""
        opened: Future[str] = Future()
        opened.set_running_or_notify_cancel()
        session = self._controller.session

        def report(task: str, fraction: float) -> None:
            self.loading = (task, fraction)

        def run() -> None:
            try:
                self._controller.load(name, report)
                self._controller.give_model(session, self._controller.open_model.name)
                opened.set_result("")
            except Exception as failure:
                opened.set_result(explain(failure))

        self.opening = name
        report(one_line(f"Opening {short_name(name)}", 60), 0)
        # On quitting, Textual would wait for one of its own workers before restoring the terminal.
        threading.Thread(target=run, name="k3tui-loader", daemon=True).start()
        self._screen.redraw(to_end=True)
        return opened

    async def _finish_opening(self, name: str, opening: "Future[str]") -> bool:
        screen, controller = self._screen, self._controller
        while error := await asyncio.wrap_future(opening):
            self.loading, self.opening = None, ""
            screen.redraw()
            if controller.model:
                error += f"\n\n{short_name(controller.model.name)} is still open."
            elif controller.session.path:
                error += "\n\nThe conversation is safe."
            if not await ask(screen.app, ErrorDialog(error, retry=True)):
                for opened in controller.runner.sessions:
                    if not controller.model or controller.wanted_model(opened.session) == name:
                        screen.stop(opened)
                screen.start_all_pending()
                return False
            opening = self._start_opening(name)
        self.loading, self.opening = None, ""
        await screen.sender.review_unchecked()
        self.resume()
        return True

    # ---- Changing ----

    async def change(self, name: str) -> None:
        """Goes on with another model, once the user has seen what reading the history costs."""
        controller = self._controller
        before = controller.model.name if controller.model else ""
        tuned = controller.setup.chat or bool(controller.model and is_tuned(controller.model))
        await self.switch(name, "Models", partial(self._ask_where, before, from_base=not tuned))

    async def switch(self, name: str, heading: str, confirm: Callable[[], Awaitable[bool]]) -> None:
        """Gives the shown session a model, by default one that the user picks, and calls `confirm`.

        Unless that returns True, the model that was open comes back.
        """
        controller = self._controller
        picked = name or await ask(self._screen.app, LibraryScreen(controller, heading))
        if not picked:
            return
        name = self._resolve(picked)
        session, own = controller.session, controller.model_name
        previous = controller.model.name if controller.model else None
        if (name != previous or self.loading) and not await self.open(name):
            return
        if controller.session is not session:  # the user went elsewhere while it opened
            return
        controller.give_model(session, name)
        try:
            confirmed = await confirm()
        except K3Error as error:
            confirmed = False
            await ask(self._screen.app, ErrorDialog(error))
        if not confirmed and previous and previous != name:
            await self.open(previous)
        if not confirmed or controller.session is not session:
            controller.give_model(session, own)

    def known_names(self) -> dict[str, str]:
        """The full names of the models that are here or were used, by their short ones."""
        names = [*reversed(self._controller.store.models()), *map(str, known_models()), "demo"]
        return {short_name(name): name for name in names}

    def _resolve(self, name: str) -> str:
        try:
            return full_name(name)
        except K3Error:
            if name in self.known_names():
                return full_name(self.known_names()[name])
            if missing_release(name):
                raise UsageError(f"{name} is not downloaded. F6 downloads it.") from None
            raise

    async def _ask_where(self, before: str, *, from_base: bool) -> bool:
        """Asks whether the open model takes this session or a new one. False if it is to close.

        It took the place of the one called `before`, which may have been a base model.
        """
        screen, controller = self._screen, self._controller
        session, model = controller.session, controller.open_model
        if not session.path:
            if model.name != before and not session.queue:
                screen.start_session()  # in this model's own mode
            return True
        if model.name == session.model:
            return True
        name = short_name(model.name)
        heading, here, anew = f"Change to {name}", "Go on here", "New session"
        try:
            cost = await asyncio.to_thread(history_cost, controller.conversation)
        except K3Error as error:
            message = f"{name} cannot go on with this conversation. {error}"
            choices = [anew, "Go back"]
        else:
            message = f"To go on here, {name} must first read the conversation: {cost}."
            if cost.dropped:
                message += f" It has no room for the first {plural(cost.dropped, 'turn')}."
            wants_chat = from_base and is_tuned(model)
            choices = ["New chat", here] if wants_chat else [here, anew]
        dialog = ConfirmDialog(heading, message, *choices)
        dialog.keys = "Enter choose · Tab move · Esc go back"
        first = await ask(screen.app, dialog)
        choice = "Go back" if first is None else choices[0 if first else 1]
        if choice not in (here, "Go back"):
            screen.start_session()
        return choice != "Go back"
