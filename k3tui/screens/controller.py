"""What one window of the app has open: its settings, its tabs and its choice of model."""

import socket
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from k3tui.config import Settings, budget_of, open_model, remember
from k3tui.errors import K3Error, OutputError, UsageError
from k3tui.generation.events import Notice, Sweep
from k3tui.model import PRESETS, Model, Sameness
from k3tui.reporter import Report
from k3tui.sessions.conversation import Conversation, current_setup
from k3tui.sessions.mentions import attached, attached_images
from k3tui.sessions.processes import WorkProcess, delete_session, work_processes
from k3tui.sessions.replies import Reply
from k3tui.sessions.runner import OnExit, OpenSession, SessionEvent, SessionRunner
from k3tui.sessions.session import Session
from k3tui.sessions.store import SessionStore
from k3tui.sessions.tabs import Tabs
from k3tui.sessions.turns import Setup, context_length
from k3tui.widgets.readings import Monitor

if TYPE_CHECKING:
    from k3tui.server.access import Access
    from k3tui.server.embedded import EmbeddedServer

AWAITING = "This session has another model, which opens once the other work has ended."
_OF_ANY_MODEL = {"budget", "threads"}  # other options belong to the model they were given with
_OPTIONAL = {*_OF_ANY_MODEL, "mirrors", "draft"}  # a model opens the same without these


class Controller:
    """The app without its screens. Its `runner` generates the replies in the background.

    `load`, `close` and taking over may take long. All else is quick.
    """

    def __init__(self, settings: Settings, **model_options: Any) -> None:
        self.runner = SessionRunner(settings)
        self.runner.model_options = model_options
        self.runner.listener = self._on_event
        self.runner.model_listener = self._on_model_changed
        self.notices: list[str] = []  # for the screen to show and remove
        self.listener: Callable[[SessionEvent], None] = lambda _: None  # called from any thread
        self.monitor: Monitor | None = None
        self.server: EmbeddedServer | None = None
        self.awaited: str | None = None  # the shown session's model, while another is at work
        self._closing = threading.Lock()
        self._closed = False
        try:
            self.store = SessionStore()
            session = self.store.blank(settings.model)
        except OutputError as error:
            self.notices.append(f"Nothing in this window will be saved. {error}")
            self.store = SessionStore(persistent=False)
            session = self.store.blank(settings.model)
        self.tabs = Tabs(self.runner, session)

    def _on_event(self, event: SessionEvent | Sweep | Notice) -> None:
        monitor = self.monitor
        if isinstance(event, Notice):
            self.notices.append(event.text)
        elif not isinstance(event, Sweep):
            self.listener(event)
        elif monitor:
            monitor.observe(event)

    # ---- The session that is shown ----

    @property
    def shown(self) -> OpenSession:
        assert self.tabs.shown.opened
        return self.tabs.shown.opened

    @property
    def session(self) -> Session:
        return self.shown.session

    @property
    def conversation(self) -> Conversation:
        if self.awaited:
            raise UsageError(AWAITING)
        return self.runner.conversation(self.shown)

    @property
    def setup(self) -> Setup:
        return current_setup(self.session, self.session_settings, self.model)

    @property
    def context(self) -> int:
        return context_length(self.session.path)

    @property
    def busy(self) -> bool:
        return self.shown.busy

    @property
    def reply(self) -> Reply | None:
        """The reply to the last turn, while it is being generated."""
        path = self.session.path
        return self.shown.reply_to(path[-1]) if path else None

    def send(self, text: str) -> None:
        """Queues a prompt, with the files that it names. It waits for the runner's `start`."""
        if self.awaited:
            raise UsageError(AWAITING)
        session, settings = self.session, self.session_settings
        files = attached(text)
        images = attached_images(text, settings.image_tokens)
        if self.model:
            for image in images:
                self.model.vision.ids(image)  # so that a bad one is refused now, not in its turn
        with session.transaction():
            if not session.path:
                session.use_model(self.runner.model_name, "", "")
            session.keep_settings(settings.for_session())
            session.enqueue(text, files, images=images)

    def holding_queue(self) -> AbstractContextManager[None]:
        return self.runner.holding_queue(self.shown)

    def keep_draft(self, draft: str) -> None:
        with suppress(K3Error):  # it is still on the screen, and sending it will say what is wrong
            if not self.runner.on_exit:  # from then on, it may hold prompts that were queued
                self.session.keep_draft(draft)

    # ---- Settings ----

    @property
    def settings(self) -> Settings:
        return self.runner.settings

    @property
    def session_settings(self) -> Settings:
        return self.settings.of_session(self.session.settings)

    def change(self, **changes: Any) -> None:
        """Changes settings, and remembers them if it can. Sessions keep those that they have."""
        self.runner.settings = self.settings.changed(changes)
        try:
            if changes:
                remember(changes)
        except K3Error as error:
            self.notices.append(f"That choice will not be remembered. {error}")

    def change_session_settings(self, **changes: Any) -> None:
        self.session.keep_settings(self.session.settings | changes)

    def set_preset(self, preset: str) -> None:
        """Sets the memory budget to a preset's name, or a size."""
        if self.model:
            self.model.set_budget(budget_of(preset))
        self.runner.model_options.pop("budget", None)
        self.change(preset=preset)

    # ---- Sessions ----

    def new_session(self, mode: str | None = None) -> None:
        session = self.session
        if session.path or session.title or session.queue:
            self._show(self.store.create(self.runner.model_name))
        own = {key: value for key, value in self.session.settings.items() if key != "mode"}
        self.session.keep_settings(own | {"mode": mode} if mode else own)

    def open_session(self, id_: int) -> None:
        tab = self.tabs.get(id_)
        self._show(tab.opened.session if tab and tab.opened else self.store.open(id_))
        if id_ != self.session.id:
            self.notices.append("That session is open in another k3tui, so this is a copy of it.")

    def rename_session(self, id_: int, title: str) -> None:
        tab = self.tabs.get(id_)
        session = tab.opened.session if tab and tab.opened else self.store.unloaded(id_)
        session.rename(title)
        if tab:
            tab.last_title = session.title

    def delete_session(self, id_: int) -> None:
        tab = self.tabs.get(id_)
        if tab and tab.pending:
            raise UsageError("That session has a reply in progress. Open it and press Esc first.")
        if id_ == self.session.id:
            self._show(self.store.create(self.runner.model_name))
        if tab:
            self.tabs.release(tab)
        delete_session(self.store, id_)
        self.tabs.remove(id_)

    def _show(self, session: Session) -> None:
        self.tabs.show(session)
        self.awaited = None

    def tick(self) -> None:
        """Releases sessions whose work has ended, and publishes the rest. Call it often."""
        if self._closing.acquire(blocking=False):
            try:
                if not self._closed:
                    self.tabs.release_finished()
                    self.runner.publish()
                    self._publish_server()
            finally:
                self._closing.release()

    # ---- The model ----

    @property
    def model(self) -> Model | None:
        return self.runner.model

    def forget_options(self) -> None:
        """Drops the command line's options that were meant for one model, before another opens."""
        options = self.runner.model_options
        self.runner.model_options = {key: options[key] for key in options.keys() & _OF_ANY_MODEL}

    def wanted_model(self) -> str | None:
        """The shown session's model, if that is not the one that is open."""
        session, model = self.session, self.model
        if not (session.path or session.queue) or (model and model.name == session.model):
            return None
        weights = session.compare_weights(model) if model else Sameness.DIFFERENT
        moved = weights is Sameness.UNKNOWN and not Path(session.model).exists()
        return None if weights is Sameness.SAME or moved else session.model

    def await_model(self) -> str | None:
        """The model to open for the shown session, unless other work is using the open one."""
        self.awaited = self.wanted_model() if self.model else None
        return None if self.runner.replies else self.wanted_model()

    def load(self, name: str, report: Report) -> None:
        """Opens a model. The old one is closed first, since the budget does not hold two."""
        runner = self.runner
        runner.model_name = name
        self.awaited = None
        self.monitor = None
        runner.close_model()
        given = runner.model_options
        model = open_model(name, self.settings, given, report)
        if model.name != self.settings.model and not given.keys() - _OPTIONAL:
            self.change(model=model.name)
        if given.get("budget") in PRESETS:
            self.change(preset=given["budget"])
        _ = model.default_sampling  # so that a fault in its file is among these notices
        self.notices += model.take_notices()
        self.monitor = Monitor(model)
        runner.use_model(model)

    # ---- Serving HTTP ----

    def serve(self, listener: socket.socket, access: "Access") -> None:
        """Serves the open model, or else the first that opens, until `stop_serving` or `close`."""
        from k3tui.server.embedded import EmbeddedServer  # uvicorn is slow to load

        self.server = EmbeddedServer(listener, access)
        self.server.follow(self.model, self.runner.worker)
        self.notices.append(f"Serving at {self.server.url} until this window closes.")

    def stop_serving(self) -> None:
        server, self.server = self.server, None
        if server:
            server.close()

    def _on_model_changed(self) -> None:
        server = self.server
        if not server:
            return
        server.follow(self.model, self.runner.worker)
        if self.model and server.paused:
            self.notices.append(
                f"The server is paused until {server.name} is open again, and its clients are "
                "told so. The command Serve gives them this model instead."
            )

    def _publish_server(self) -> None:
        registration = self.runner.registration
        if registration and registration.needs_update:
            registration.publish(str(self.server or ""))

    # ---- Work that outlives a window ----

    def take_over_all(self, model: str | None) -> None:
        """Takes the work that closed windows left, for this model or else for the first one's."""
        for process in work_processes():
            if process.in_window:
                continue
            if process.runs_elsewhere():
                self.notices.append(process.whereabouts)
                continue
            if process.unfinished and not model:
                model = process.record.model
            if process.unfinished and process.record.model != model:
                self.notices.append("Another model has unfinished work. `k3tui status` lists it.")
            else:
                self._take_over(process)

    def take_over_session(self, id_: int) -> None:
        """Takes the work of a detached process that has this session, to open it without a copy."""
        for process in work_processes():
            has_it = any(task.session == id_ for task in process.unfinished)
            fits = process.record.model == self.runner.model_name or not self.runner.working
            if has_it and fits and not process.in_window and not process.runs_elsewhere():
                self._take_over(process)

    def _take_over(self, process: WorkProcess) -> None:
        """Ends a process and gives its sessions tabs. Their work waits for the runner's `start`."""
        process.terminate()
        runner, record = self.runner, process.record
        if process.unfinished:
            if record.model != runner.model_name and self.model:
                self.forget_options()
            runner.model_name = record.model
            runner.model_options = record.model_options | runner.model_options
        for task in record.tasks:
            with suppress(UsageError):  # deleted since, or damaged
                session = self.store.claim(task.session)
                if session:
                    self.tabs.add(session)
                    if task.error:  # it is for the user to try again
                        session.cancel_all()
                    if task.ended:
                        self.notices.append(task.outcome)
        process.remove()
        runner.publish()

    @property
    def can_detach(self) -> bool:
        return self.settings.keep_working and self.session.folder is not None

    def begin_closing(self, on_exit: OnExit) -> None:
        """Has States saved while the terminal is restored. Only the first call counts."""
        self.runner.begin_closing(on_exit if self.can_detach else "stop")

    def close(self) -> None:
        """Waits until replies have stopped and saved their States."""
        self.begin_closing("pause")
        with self._closing:
            if not self._closed:
                self._closed = True
                self.monitor = None
                self.runner.close()
                self.stop_serving()  # after its clients have been told that their jobs were saved
                self.store.close()
