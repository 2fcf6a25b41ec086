"""Starts, stores and publishes the pending replies of sessions, with or without a window."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

from k3tui.config import Settings
from k3tui.errors import K3Error, UsageError
from k3tui.generation.events import Finished, Notice, Started, Sweep, Token
from k3tui.model import Model
from k3tui.running import APP, Registration
from k3tui.scheduler.checkpoints import Checkpoints
from k3tui.scheduler.scheduler import Scheduler
from k3tui.scheduler.state_cache import StateCache
from k3tui.scheduler.worker import Failed, JobEvent, Worker
from k3tui.sessions.conversation import Conversation
from k3tui.sessions.deadline import format_deadline
from k3tui.sessions.processes import PUBLISH_SECONDS, OwnProcess, Task
from k3tui.sessions.replies import Reply
from k3tui.sessions.session import Session
from k3tui.sessions.store import SessionStore
from k3tui.sessions.turns import Turn
from k3tui.units import format_time

# What becomes of pending work when a runner closes: it is cancelled, it waits for the next
# window, or a detached process finishes it.
OnExit = Literal["stop", "pause", "detach"]

_NO_MODEL = "No model is open. Press F6 to choose one."


@dataclass(frozen=True)
class TokenStored:
    """A token of one of the session's replies has been committed, and may be shown."""

    session: Session


@dataclass(frozen=True)
class ReplyFinished:
    """The last of a session's running replies has ended, after so many seconds."""

    session: Session
    seconds: float
    interrupted: bool


@dataclass(frozen=True)
class ReplyFailed:
    """A session's work has failed. It stays pending until it is started again or cancelled."""

    session: Session
    error: str


SessionEvent = TokenStored | ReplyFinished | ReplyFailed


def explain(failure: Exception) -> str:
    """The message for the user about any exception."""
    if isinstance(failure, K3Error):
        return str(failure)
    return f"k3tui failed unexpectedly: {failure!r}. Please report this."


@dataclass(eq=False)
class OpenSession:
    """A session that a SessionRunner has claimed, and the state of its work."""

    session: Session
    conversation: Conversation | None = None  # made when it is first needed with a model
    replies: list[Reply] = field(default_factory=list)  # replaced whole, for other threads' sake
    error: str = ""  # why its work failed
    queue_held: bool = False  # so no queued prompt starts

    @property
    def title(self) -> str:
        session = self.session
        if session.title or not session.queue:
            return session.title
        return session.queue[0].text[:60]

    @property
    def pending(self) -> bool:
        return self.session.pending or bool(self.replies)

    @property
    def busy(self) -> bool:
        """Like `pending`, but False for work that has failed and waits for the user."""
        return (self.session.pending and not self.error) or bool(self.replies)

    def reply_to(self, turn: Turn) -> Reply | None:
        return next((reply for reply in self.replies if reply.turn is turn), None)

    @property
    def status(self) -> str:
        """Its progress in a few words, or nothing if no work is pending."""
        replies = self.replies
        if len(replies) > 1:
            return f"x{len(replies)} {_slowest(replies)}"
        if replies:
            return str(replies[0])
        if self.busy:
            return "waiting"
        return "failed" if self.pending else ""

    def task(self) -> Task:
        """Its entry in the work record."""
        replies, queued = self.replies, len(self.session.queue)
        if not replies:
            return Task(self.session.id, self.title, queued=queued)
        progress = _slowest(replies).progress
        status = f"{self.status}, {format_time(progress.seconds_per_token)} a token"
        deadline = self.session.deadline
        if deadline:
            status += f", to answer by {format_deadline(deadline)}"
        return Task(
            self.session.id, self.title, status, time.time() + progress.seconds_left, queued
        )


def _slowest(replies: list[Reply]) -> Reply:
    return max(replies, key=lambda reply: reply.progress.seconds_left)


class SessionRunner:
    """Runs the replies of any number of sessions on one Worker, so that they share sweeps.

    It calls `listener` from the Worker's thread. `process` is an inherited work record: without
    one, it makes its own when it first has work to publish.
    """

    def __init__(self, settings: Settings, process: OwnProcess | None = None) -> None:
        self.settings = settings  # the defaults of its sessions
        self.listener: Callable[[SessionEvent | Sweep | Notice], None] = lambda _: None
        self.model_listener: Callable[[], None] = lambda: None  # when `model` has changed
        self.model: Model | None = None
        # How another process would open the model, which may not be open here yet.
        self.model_name = settings.model
        self.model_options: dict[str, Any] = {}
        self.registration: Registration | None = None  # while a model is open
        self.on_exit: OnExit | None = None  # set once it has begun to close
        self.detached_sessions = 0  # how many another process took over when it closed

        self._sessions: dict[int, OpenSession] = {}
        self._worker: Worker | None = None
        self._lock = threading.RLock()  # over changes to what is pending and what is running
        self._process = process
        self._ended_tasks: list[Task] = []
        self._published_at = 0.0

    # ---- The model ----

    def use_model(self, model: Model) -> None:
        """Starts a Worker for an open model, which it now owns."""
        # The Scheduler's cache is for the clients of a server. Other jobs bring their session's.
        cache = StateCache.for_server(model, self.settings.state_cap_bytes)
        worker = Worker(Scheduler(model, cache=cache, checkpoints=Checkpoints.in_cache(cache)))
        worker.listeners.append(lambda event: self.listener(event))
        self._worker = worker
        self.model = model
        self.model_name = model.name
        self.registration = Registration(APP, model.name)
        for notice in self.registration.notices:
            self.listener(Notice(notice))
        self.model_listener()

    @property
    def worker(self) -> Worker | None:
        """The open model's, on which a server may run its clients' jobs too."""
        return self._worker

    def need_model(self) -> Model:
        model = self.model
        if not model:
            raise UsageError(_NO_MODEL)
        return model

    def close_worker(self) -> None:
        """Waits until every reply has stopped and saved its State. They stay pending."""
        if self._worker:
            self._worker.close()

    def close_model(self) -> None:
        with self._lock:  # so that a reply which ends now starts no other
            if self._worker:
                self._worker.stop()
            model = self.model
            self.model = None
        self.model_listener()
        self.close_worker()
        self._worker = None
        for opened in self.sessions:
            opened.conversation = None
            opened.error = ""
        if model:
            model.close()
        if self.registration:
            self.registration.close()
            self.registration = None

    # ---- Sessions ----

    @property
    def sessions(self) -> list[OpenSession]:
        return list(self._sessions.values())

    @property
    def replies(self) -> list[Reply]:
        """The running replies of all of its sessions."""
        return [reply for opened in self.sessions for reply in opened.replies]

    @property
    def working(self) -> bool:
        """Whether any session has pending work."""
        return any(opened.pending for opened in self.sessions)

    def add(self, session: Session) -> OpenSession:
        """Takes a session that has been claimed. Its pending work waits for `start`."""
        return self._sessions.setdefault(session.id, OpenSession(session))

    def release(self, opened: OpenSession) -> None:
        """Lets other processes claim a session that has no running reply."""
        self._sessions.pop(opened.session.id, None)
        opened.session.release()

    def conversation(self, opened: OpenSession) -> Conversation:
        """The session with the open model, under the present settings."""
        model, conversation = self.need_model(), opened.conversation
        if not conversation or conversation.model is not model:
            conversation = Conversation(opened.session, model, self.settings.state_cap_bytes)
        conversation.use_defaults(self.settings)
        opened.conversation = conversation
        return conversation

    # ---- Starting and cancelling ----

    def start(self, opened: OpenSession) -> None:
        """Starts a session's pending replies, or else the next prompt of its queue."""
        with self._lock:
            worker = self._worker
            if self.on_exit or (worker and worker.stopping):
                return
            conversation = self.conversation(opened)
            assert worker
            opened.error = ""
            try:
                self._submit(opened, conversation, worker)
            except Exception as failure:
                opened.error = explain(failure)
                raise

    def _submit(self, opened: OpenSession, conversation: Conversation, worker: Worker) -> None:
        session = opened.session
        while session.queue and not (
            session.pending_replies or opened.replies or opened.queue_held
        ):
            conversation.request_queued()
        replies = [
            Reply(session, turn, conversation.job_for(turn), worker.scheduler)
            for turn in list(session.pending_replies)
            if not opened.reply_to(turn)
        ]
        if worker.submit({reply.job: partial(self._on_event, opened, reply) for reply in replies}):
            opened.replies = opened.replies + replies

    def cancel(self, opened: OpenSession) -> None:
        """Stops a session's replies, and moves its queue back into its draft."""
        with self._lock:
            for reply in opened.replies:
                self._cancel_job(reply)
            opened.session.cancel_all()
            opened.error = ""

    def cancel_reply(self, reply: Reply) -> None:
        """Stops one reply, and leaves the others of its session."""
        with self._lock:
            self._cancel_job(reply)
            reply.session.cancel_reply(reply.turn)

    def _cancel_job(self, reply: Reply) -> None:
        if self._worker:
            self._worker.scheduler.cancel(reply.job)

    def answer_now(self, opened: OpenSession) -> None:
        """Closes the reasoning of the head's pending reply, here and after a restart."""
        session = opened.session
        head = session.path[-1]
        request, reply = session.pending_replies.get(head), opened.reply_to(head)
        if request:
            session.request_reply(head, replace(request, thinking_budget=0))
        if reply:
            reply.answer_now()

    @contextmanager
    def holding_queue(self, opened: OpenSession) -> Iterator[None]:
        """No queued prompt starts inside it, nor afterwards until `start`."""
        with self._lock:
            opened.queue_held = True
        try:
            yield
        finally:
            opened.queue_held = False

    # ---- In the Worker's thread ----

    def _on_event(self, opened: OpenSession, reply: Reply, event: JobEvent) -> None:
        match event:
            case Started():
                notice = reply.replay_notice()
                if notice:
                    self.listener(Notice(notice))
            case Token() | Finished():
                if reply.record(event):
                    self.listener(TokenStored(opened.session))
                if isinstance(event, Finished):
                    self._finish(opened, reply, event)
                else:
                    reply.meet_deadline()
            case Failed():
                self._fail(opened, reply, event.error)

    def _finish(self, opened: OpenSession, reply: Reply, event: Finished) -> None:
        with self._lock:
            opened.replies = [other for other in opened.replies if other is not reply]
            if opened.replies or opened.error:
                return
            try:
                self.start(opened)
            except Exception as failure:
                self.listener(ReplyFailed(opened.session, explain(failure)))
                return
        interrupted = event.reason == "interrupted"
        self.listener(ReplyFinished(opened.session, reply.progress.elapsed, interrupted))

    def _fail(self, opened: OpenSession, reply: Reply, failure: Exception) -> None:
        with self._lock:
            reported = bool(opened.error)
            opened.error = opened.error or explain(failure)
            opened.replies = [other for other in opened.replies if other is not reply]
        if not reported:
            self.listener(ReplyFailed(opened.session, explain(failure)))

    # ---- The work record ----

    def publish(self) -> None:
        """Updates the record that `k3tui status` shows, and that a window takes over after a kill.

        It is cheap enough to call often: it writes once a second, or when the sessions change.
        """
        published = self._process.record.tasks if self._process else []
        pending = {opened.session.id for opened in self._stored_work()}
        changed = pending != {task.session for task in published if not task.ended}
        if changed or (pending and time.monotonic() > self._published_at + PUBLISH_SECONDS):
            self._published_at = time.monotonic()
            with suppress(K3Error):  # the work matters more than its record
                self._own_process().publish(self._tasks())

    def record_ended(self, task: Task) -> None:
        """Keeps a task that has ended in the record, for the next window to tell the user."""
        self._ended_tasks.append(task)

    def forget_deleted(self, store: SessionStore) -> None:
        """Drops the ended tasks of sessions that have been deleted, since each has its title."""
        self._ended_tasks = [task for task in self._ended_tasks if store.exists(task.session)]

    def _stored_work(self) -> list[OpenSession]:
        """The sessions with pending work that another process could find on the disk."""
        return [opened for opened in self.sessions if opened.pending and opened.session.folder]

    def _tasks(self) -> list[Task]:
        return [*self._ended_tasks, *(opened.task() for opened in self._stored_work())]

    def _own_process(self) -> OwnProcess:
        self._process = self._process or OwnProcess.create()
        record = self._process.record
        record.model = self.model_name
        record.options = self.model_options
        record.preset = self.settings.preset_for(self.model_name)
        return self._process

    # ---- Closing ----

    def begin_closing(self, on_exit: OnExit) -> None:
        """Has the States saved, and does not wait for that. Only the first call counts."""
        if not self.on_exit:
            self.on_exit = on_exit
            if self._worker:
                self._worker.stop()

    def close(self) -> None:
        """Closes the model, releases every session, and treats pending work as `on_exit` says."""
        self.begin_closing("pause")
        detaching = False
        if self.on_exit == "detach" and self._stored_work():
            with suppress(K3Error):  # so that a window that opens now waits, and makes no copies
                self._own_process().announce_detaching(self._tasks())
                detaching = True
        self.close_model()
        if self.on_exit == "stop":
            for opened in self.sessions:
                with suppress(K3Error):
                    self.cancel(opened)
        tasks = self._tasks()
        for opened in self.sessions:
            self.release(opened)
        if self._process and self._process.close(tasks, detach=detaching):
            self.detached_sessions = len(tasks)
