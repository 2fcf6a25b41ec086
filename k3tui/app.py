"""The Textual app: the terminal, its signals and its theme. The work is in `screens`."""

import asyncio
import os
import signal
import threading
from collections.abc import Iterable
from contextlib import suppress
from functools import partial

from textual import events
from textual.app import App, SystemCommand
from textual.binding import Binding
from textual.notifications import SeverityLevel
from textual.screen import Screen
from textual.theme import Theme

from k3tui.screens.commands import COMMANDS
from k3tui.screens.controller import Controller
from k3tui.screens.driver import TerminalDriver
from k3tui.screens.main import MainScreen
from k3tui.screens.themes import DARK, LIGHT
from k3tui.sessions.runner import OnExit
from k3tui.system import HANGUP, STOP_WORK, has_terminal
from k3tui.units import suggest
from k3tui.widgets.panel import HEIGHTS, WIDTHS

_SAVE_TITLE = "\x1b[22;0t"
_RESTORE_TITLE = "\x1b[23;0t"
_SET_TITLE = "\x1b]0;{}\x07"
_COMMAND_KEYS = {command.key for command in COMMANDS}
_TYPING_SECONDS = 0.5  # after a key, for which the engine leaves a core to the interface
_KEY_TIMEOUT_SECONDS = 1  # how long a command waits for the keys before it


class K3App(App[None]):
    TITLE = "k3tui"
    CSS_PATH = "screens/main.tcss"  # Textual loads no CSS for a default screen
    HORIZONTAL_BREAKPOINTS = WIDTHS
    VERTICAL_BREAKPOINTS = HEIGHTS
    BINDINGS = [Binding("ctrl+q", "quit", "Quit", priority=True)]

    def __init__(self, controller: Controller, model: str) -> None:
        super().__init__(driver_class=TerminalDriver)
        self.controller = controller
        self.main = MainScreen(controller, model)
        self.animation_level = "none"  # the cores belong to the engine
        self.register_theme(DARK)
        self.register_theme(LIGHT)
        self.theme = DARK.name

    def get_default_screen(self) -> Screen[None]:
        return self.main

    def on_mount(self) -> None:
        wanted = self.controller.settings.theme
        if wanted in self.available_themes:
            self.theme = wanted
        elif wanted:
            hint = suggest(wanted, self.available_themes)
            self.controller.notices.append(
                f"The config asks for an unknown theme, {wanted!r}. {hint}"
            )
        self.call_after_refresh(self.theme_changed_signal.subscribe, self, self._remember_theme)
        self._to_terminal(_SAVE_TITLE + _SET_TITLE.format(self.TITLE))
        if not self.is_headless:
            for number in (HANGUP, signal.SIGTERM, signal.SIGINT, STOP_WORK):
                signal.signal(number, partial(self._on_signal, asyncio.get_running_loop()))

    async def on_event(self, event: events.Event) -> None:
        """Holds a command's key back until the keys typed before it have been handled.

        A priority binding would overtake them, and could send a prompt to the wrong session.
        """
        if isinstance(event, events.Key) and (model := self.controller.model):
            model.engine.spare_core(_TYPING_SECONDS)
        if isinstance(event, events.Key) and event.key in _COMMAND_KEYS and not event.is_forwarded:
            for earlier in (self.main.prompt, self.main):
                caught_up = asyncio.Event()
                earlier.call_later(caught_up.set)
                with suppress(TimeoutError):
                    await asyncio.wait_for(caught_up.wait(), _KEY_TIMEOUT_SECONDS)
        await super().on_event(event)

    def _on_signal(self, loop: asyncio.AbstractEventLoop, number: int, _: object) -> None:
        if not has_terminal():
            threading.Thread(target=self._exit_without_terminal).start()
        elif loop.is_closed():
            return
        elif number == STOP_WORK:
            loop.call_soon_threadsafe(self.main.call_later, self.main.action_stop_all)
        else:  # whoever terminates a process wants no other in its place
            loop.call_soon_threadsafe(self._leave, "detach" if number == HANGUP else "pause")

    def _exit_without_terminal(self) -> None:
        """Saves, detaches and exits at once. Textual would block on writing to a lost terminal."""
        try:
            self.main.save_draft()
            self.controller.begin_closing("detach")
            self.controller.close()
        finally:
            os._exit(0)

    def _remember_theme(self, theme: Theme) -> None:
        self.controller.change(theme=theme.name)

    def _to_terminal(self, sequence: str) -> None:
        if self._driver:
            self._driver.write(sequence)

    def on_main_screen_activity_changed(self, event: MainScreen.ActivityChanged) -> None:
        title = f"k3tui: {event.activity}" if event.activity else "k3tui"
        self._to_terminal(_SET_TITLE.format(title))
        if event.notification and self.controller.settings.bell:
            self.bell()
        if event.notification and self.controller.settings.notify:
            self._to_terminal(_notification(event.notification))

    def get_system_commands(self, screen: Screen[object]) -> Iterable[SystemCommand]:
        for command in COMMANDS:
            if screen is self.main or command.action.startswith("app."):
                shortcuts = ", ".join(filter(None, [command.label, command.usage]))
                run = partial(self.main.run_action, command.action)
                yield SystemCommand(command.name, f"{command.meaning} ({shortcuts})", run)

    def notify(
        self,
        message: str,
        *,
        title: str = "",
        severity: SeverityLevel = "information",
        timeout: float | None = None,
        markup: bool = False,
    ) -> None:
        """From any thread: shows plain text in the main screen's `notices`, and not as a toast."""
        self.main.call_later(self.main.notices.add, message, severity)

    def _leave(self, on_exit: OnExit) -> None:
        self.main.save_draft()
        self.controller.begin_closing(on_exit)
        self._to_terminal(_RESTORE_TITLE)
        self.exit()

    async def action_quit(self) -> None:
        self._leave("detach")

    def action_stop_and_quit(self) -> None:
        self._leave("stop")


def _notification(text: str) -> str:
    """Returns the escape sequence that shows `text` as a desktop notification."""
    # Only one of OSC 9 and OSC 777 is sent, since some terminals know both and would show two.
    rxvt = "rxvt" in os.environ.get("TERM", "")
    if rxvt or "VTE_VERSION" in os.environ or "KONSOLE_VERSION" in os.environ:
        osc = "777;notify;k3tui;"
    else:
        osc = "9;k3tui: "
    sequence = f"\x1b]{osc}{text.replace(';', ',')}\x07"
    return f"\x1bPtmux;\x1b{sequence}\x1b\\" if "TMUX" in os.environ else sequence
