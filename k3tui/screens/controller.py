"""What one window of the app has open: its settings, its tabs and its choice of model."""

import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from k3tui.catalog.known import remember_folder
from k3tui.catalog.names import short_name
from k3tui.config import Settings, budget_of, open_model, remember, remember_preset
from k3tui.errors import K3Error, OutputError, UsageError
from k3tui.generation.events import Notice, Sweep
from k3tui.library.tasks import Tasks
from k3tui.model import PRESETS, Model, Sameness, model_folder
from k3tui.reporter import Report, Reporter
from k3tui.sessions.conversation import Conversation, current_setup
from k3tui.sessions.mentions import attached, attached_images
from k3tui.sessions.processes import WorkProcess, delete_session, work_processes
from k3tui.sessions.replies import Reply
from k3tui.sessions.runner import OnExit, OpenSession, SessionEvent, SessionRunner
from k3tui.sessions.session import Session
from k3tui.sessions.store import SessionStore
from k3tui.sessions.tabs import Tabs
from k3tui.sessions.turns import Queued, Setup, context_length
from k3tui.system import share_one_heap
from k3tui.units import plural
from k3tui.widgets.readings import Monitor

if TYPE_CHECKING:
    from k3tui.server.access import Access
    from k3tui.server.embedded import EmbeddedServer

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
        self.tasks = Tasks()
        self._given_models: dict[int, str] = {}  # by session: those chosen in this window
        self._opened_with: dict[str, Any] | None = None  # the options of the last model to open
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
        wanted = self.wanted_model()
        if wanted and self.model:
            raise UsageError(f"{short_name(wanted)} is not open. Sending opens it.")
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

    def read_prompt(self, text: str, earlier: Queued | None = None) -> Queued:
        """A prompt with the files that it names, which may take long. It is not queued yet."""
        files = attached(text, earlier.attached if earlier else "")
        images = attached_images(text, self.session_settings.image_tokens, earlier)
        return Queued(earlier.id if earlier else 0, text, files, images)

    def enqueue(self, prompt: Queued) -> None:
        """Queues a prompt, in its old place if it had one. It waits for the runner's `start`."""
        session = self.session
        with session.transaction():
            if not session.path and not session.queue:
                session.use_model(self.runner.model_name, "", "")
            session.keep_settings(self.session_settings.for_session())
            instead_of = prompt if prompt.id else None
            session.enqueue(prompt.text, prompt.attached, instead_of, prompt.images)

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
        if changes:
            with self._remembering():
                remember(changes)

    @contextmanager
    def _remembering(self) -> Iterator[None]:
        try:
            yield
        except K3Error as error:
            self.notices.append(f"That choice will not be remembered. {error}")

    def change_session_settings(self, **changes: Any) -> None:
        self.session.keep_settings(self.session.settings | changes)

    def set_preset(self, preset: str) -> None:
        """Sets the open model's budget to a preset's name or a size, and remembers that."""
        if self.model:
            self.model.set_budget(budget_of(preset))
        self.runner.model_options.pop("budget", None)
        self._remember_preset(self.runner.model_name, preset)

    def _remember_preset(self, name: str, preset: str) -> None:
        presets = self.settings.presets | {name: preset}
        self.runner.settings = replace(self.settings, presets=presets)
        with self._remembering():
            remember_preset(name, preset)

    # ---- Sessions ----

    def new_session(self, mode: str | None = None) -> None:
        session = self.session
        if session.path or session.title or session.queue or session.refused:
            self.tabs.show(self.store.create(self.runner.model_name))
        own = {key: value for key, value in self.session.settings.items() if key != "mode"}
        self.session.keep_settings(own | {"mode": mode} if mode else own)

    def open_session(self, id_: int) -> None:
        tab = self.tabs.get(id_)
        self.tabs.show(tab.opened.session if tab and tab.opened else self.store.open(id_))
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
            self.tabs.show(self.store.create(self.runner.model_name))
        if tab:
            self.tabs.release(tab)
        delete_session(self.store, id_)
        self.tabs.remove(id_)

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

    @property
    def open_model(self) -> Model:
        return self.runner.need_model()

    @property
    def model_name(self) -> str:
        """The model of the shown session's next reply, which need not be open."""
        model = self.model
        return self.wanted_model() or (model.name if model else self.runner.model_name)

    def give_model(self, session: Session, name: str) -> None:
        """Has a model generate a session's next reply. An empty one takes whichever is open."""
        if session.path or session.queue:
            self._given_models[session.id] = name

    def wanted_model(self, session: Session | None = None) -> str | None:
        """The model of a session, by default the shown one, if that is not the one that is open."""
        session, model = session or self.session, self.model
        name = self._given_models.get(session.id, session.model)
        if not (session.path or session.queue) or (model and model.name == name):
            return None
        if not model or name != session.model:
            return name
        weights = session.compare_weights(model)
        moved = weights is Sameness.UNKNOWN and not Path(name).exists()
        return None if weights is Sameness.SAME or moved else name

    def startable(self) -> list[OpenSession]:
        """The open sessions whose work needs no other model than the open one."""
        return [opened for opened in self.runner.sessions if not self.wanted_model(opened.session)]

    def load(self, name: str, report: Report) -> None:
        """Opens a model in place of the open one, which stays or comes back if that fails.

        The old one is closed first, since the budget does not hold two.
        """
        runner, options = self.runner, self._opened_with
        previous = self.model.name if self.model else None
        if options is not None and name != runner.model_name:
            self._forget_options()
        try:
            if previous:  # so that a mistyped name unpins nothing
                model_folder(name, Reporter(report), configured="config" in runner.model_options)
            self._open(name, report)
        except Exception:
            if previous and options is not None:
                runner.model_name, runner.model_options = previous, options
                if not self.model and previous != name:
                    with suppress(K3Error):
                        self._open(previous, report)
            raise

    def _forget_options(self) -> None:
        """Drops the command line's options that were meant for one model, before another opens."""
        options = self.runner.model_options
        self.runner.model_options = {key: options[key] for key in options.keys() & _OF_ANY_MODEL}

    def _open(self, name: str, report: Report) -> None:
        runner = self.runner
        runner.model_name = name
        self.monitor = None
        runner.close_model()
        self._opened_with = given = runner.model_options
        model = open_model(name, self.settings, given, report)
        if model.name != self.settings.model and not given.keys() - _OPTIONAL:
            self.change(model=model.name)
        remember_folder(model.name)
        if given.get("budget") in PRESETS:
            self._remember_preset(model.name, given.pop("budget"))
        _ = model.default_sampling  # so that a fault in its file is among these notices
        self.notices += model.take_notices()
        self.monitor = Monitor(model)
        runner.use_model(model)

    # ---- Serving HTTP ----

    def serve(self, listener: socket.socket, access: "Access") -> None:
        """Serves the open model, or else the first that opens, until `stop_serving` or `close`."""
        from k3tui.server.embedded import EmbeddedServer  # uvicorn is slow to load

        share_one_heap()  # or what a large request took would count against the budget for good
        self.server = EmbeddedServer(listener, access)
        self.server.follow(self.model, self.runner.worker)
        self.notices.append(f"Serving at {self.server.url} until this window closes.")

    @property
    def clients(self) -> int:
        """The server's requests that are waiting or running."""
        return len(self.server.clients()) if self.server else 0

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
                self._forget_options()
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
                    if session.refused:
                        count = plural(len(session.refused), "queued prompt")
                        self.notices.append(f"“{task.title}” has {count} that could not be sent.")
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
        self.tasks.close()
        self.begin_closing("pause")
        with self._closing:
            if not self._closed:
                self._closed = True
                self.monitor = None
                self.runner.close()
                self.stop_serving()  # after its clients have been told that their jobs were saved
                self.store.close()
