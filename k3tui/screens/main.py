"""The main screen: it draws the open session, and turns keys into calls on the Controller."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial, wraps
from typing import Any, Concatenate, ParamSpec

from textual import work
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Container, Horizontal
from textual.content import Content
from textual.message import Message
from textual.screen import Screen
from textual.widgets import OptionList, Static

from k3tui.catalog.names import short_name
from k3tui.errors import K3Error, UsageError
from k3tui.screens.branching import Brancher
from k3tui.screens.commands import COMMANDS, HELP_HINT, SEARCH_HINTS, key_hints
from k3tui.screens.controller import Controller
from k3tui.screens.dial import DialScreen
from k3tui.screens.dialogs import ChoiceDialog, ConfirmDialog, ErrorDialog, ask, showing_errors
from k3tui.screens.editor import edit_externally
from k3tui.screens.greeting import greeting
from k3tui.screens.help import HelpScreen
from k3tui.screens.price import ask_deadline, set_deadline
from k3tui.screens.queue import QueueScreen
from k3tui.screens.sending import Sender
from k3tui.screens.serving import manage_server
from k3tui.screens.sessions import SessionScreen, export_session
from k3tui.screens.settings import SettingsScreen
from k3tui.screens.slash import complete_command, describe_command, parse_command
from k3tui.screens.switching import ModelSwitcher
from k3tui.screens.system_prompts import SystemPromptScreen, resolve_system_prompt
from k3tui.screens.turns import TurnScreen
from k3tui.screens.variants import VARIANTS
from k3tui.sessions.context import ContextFullError
from k3tui.sessions.conversation import resolve_thinking
from k3tui.sessions.costs import branch_cost, preview, reencode_cost
from k3tui.sessions.deadline import format_deadline
from k3tui.sessions.replies import LONG_SECONDS
from k3tui.sessions.runner import (
    OpenSession,
    ReplyFailed,
    ReplyFinished,
    SessionEvent,
    TokenStored,
)
from k3tui.sessions.turns import Turn
from k3tui.text import one_line, printable
from k3tui.widgets.footer import Footer
from k3tui.widgets.gauges import MUTED
from k3tui.widgets.notices import Notices
from k3tui.widgets.panel import Panel
from k3tui.widgets.prompt_box import PromptBox
from k3tui.widgets.queue import QueuedPrompts
from k3tui.widgets.sidebar import Sidebar
from k3tui.widgets.status_line import StatusLine
from k3tui.widgets.task_line import TaskLine
from k3tui.widgets.transcript.fences import split_code
from k3tui.widgets.transcript.transcript import Transcript

_TICK_SECONDS = 0.4  # between updates of the panel and the status line
_REDRAW_SECONDS = 0.1  # between redraws of the transcript, however fast tokens come
_DRAFT_DELAY_SECONDS = 0.2  # from a key until the draft is saved and its cost estimated
_DRAFT_RATE = 250_000  # characters a second: a long draft is saved less often, to keep typing fast
_CAN_DETACH = "Quit or close the terminal, and this goes on. `k3tui status` follows it."
_CANNOT_DETACH = "Quitting or closing the terminal stops this, and keeps the text."

P = ParamSpec("P")


class _BusyError(Exception):
    """An action cannot run while a reply is being generated or a model is loading."""


def _dialog_action(
    action: Callable[Concatenate["MainScreen", P], Coroutine[Any, Any, None]],
) -> Callable[Concatenate["MainScreen", P], Coroutine[Any, Any, None]]:
    """Runs an action in a Textual worker so that it can await dialogs, and shows its errors."""

    @wraps(action)
    async def start(screen: "MainScreen", /, *args: P.args, **kwargs: P.kwargs) -> None:
        async def run() -> None:
            await screen.sender.settled()
            with showing_errors(screen.app):
                try:
                    await action(screen, *args, **kwargs)
                except _BusyError as error:
                    screen.notify(str(error))
            screen.redraw()

        screen.run_worker(run())
        await asyncio.sleep(0)  # so that it begins before any key that was typed after its own

    return start


class MainScreen(Screen[None]):
    """The transcript, the panel and the prompt box, with an action for each of `COMMANDS`."""

    AUTO_FOCUS = "PromptBox"
    BINDINGS = [
        *(command.binding for command in COMMANDS if command.key),
        Binding("ctrl+c", "interrupt", show=False),
        Binding("pageup", "page(-1)", show=False, priority=True),
        Binding("pagedown", "page(1)", show=False, priority=True),
    ]

    @dataclass
    class EventReceived(Message):
        """Carries an event of the SessionRunner from its thread to the screen's."""

        event: SessionEvent

    @dataclass
    class ActivityChanged(Message, bubble=True):
        """Carries a word for the terminal's title, and any text for a desktop notification."""

        activity: str
        notification: str = ""

    def __init__(self, controller: Controller, model: str) -> None:
        super().__init__()
        self.controller = controller
        self._heading = Static(id="heading")
        self.panel = Panel()
        self.sidebar = Sidebar()
        self.transcript = Transcript()
        self.notices = Notices()
        self._queued = QueuedPrompts()
        self.status = StatusLine()
        self.prompt = PromptBox()
        self.footer = Footer()
        self._first_model = model
        self.switcher = ModelSwitcher(self)
        self.sender = Sender(self)
        self.brancher = Brancher(self)
        self._cost = ""  # of sending the draft, or why that would fail
        self._sendable = True
        self._redraw_scheduled = False
        self._save_scheduled = False
        self._quitting_explained = False

    def compose(self) -> ComposeResult:
        yield self._heading
        with Container(id="middle"):
            yield self.panel
            with Horizontal(id="across"):
                yield self.sidebar
                yield self.transcript
            yield self.notices
            yield self._queued
            yield TaskLine(self.controller.tasks)
            yield self.status
            yield self.prompt
        yield self.footer

    def on_mount(self) -> None:
        self.controller.listener = self._relay_event
        with suppress(K3Error):
            self.prompt.sent_prompts = self.controller.store.history()
        self.prompt.slash_completer = self._complete_command
        self.prompt.slash_meaning = describe_command
        self.app.set_class(not self.controller.settings.panel, "-no-panel")
        self._restore_draft()
        self.switcher.load(self._first_model)
        self.set_interval(_TICK_SECONDS, self.tick)

    def on_unmount(self) -> None:
        if self._save_scheduled:  # so that even a crash keeps the last keys typed
            self.save_draft()

    @property
    def busy(self) -> bool:
        """Whether a model is loading, or the shown session has work in progress."""
        sending = self.sender.held or self.sender.reading
        return bool(self.switcher.loading or sending) or self.controller.busy

    def require_idle(self) -> None:
        """Ends the running action with a notice, if a model is opening or a reply is running."""
        if self.switcher.loading:
            raise _BusyError("That must wait until the model has opened.")
        if self.controller.busy:
            raise _BusyError("That must wait until this session's reply ends. Esc stops it.")

    async def require_model(self) -> None:
        """Opens the idle session's model, if it is not the one that is open."""
        self.require_idle()
        if not await self.switcher.open_wanted():
            raise _BusyError(f"That needs {short_name(self.controller.model_name)} to be open.")

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "stop":  # during a search, Esc closes the search
            return self.busy and not self.transcript.searching
        return True

    # ---- Drawing ----

    def redraw(self, *, to_end: bool = False) -> None:
        """Draws everything again. `to_end` also scrolls the transcript to its end."""
        chat = self.controller.setup.chat
        self.prompt.placeholder = "Send a message" if chat else "Type some text to continue"
        self._update_cost()
        self._draw_heading()
        self._draw_transcript(to_end)
        self.tick()

    def tick(self) -> None:
        """Draws the parts that change as work goes on."""
        controller = self.controller
        controller.tick()
        if self.busy and not self._redraw_scheduled:  # the transcript shows how far prefill is
            self._draw_transcript()
        monitor = controller.monitor
        with suppress(K3Error):  # the model is being closed
            self.panel.show(monitor.read() if monitor else None, controller.context)
            self._draw_status()
        self.sidebar.show(controller.tabs, controller.server)
        self._queued.show(controller.session, self._deadline_note(), self._note_above_status())
        self._draw_footer()
        while controller.notices:
            self.notices.add(controller.notices.pop(0))
        self._explain_quitting()

    def _draw_heading(self) -> None:
        controller = self.controller
        model = short_name(self.switcher.opening or controller.model_name)
        if not self.switcher.loading and (controller.wanted_model() or not controller.model):
            model += " (not open)"
        parts = [model, controller.setup.mode, controller.session.title]
        about = Content.styled(" · ", MUTED).join(Content(one_line(p)) for p in parts if p)
        badge = (" k3tui ", "bold $background on $primary")
        self._heading.update(Content.assemble(badge, " ", about), layout=False)

    def _draw_transcript(self, to_end: bool = False) -> None:
        self._redraw_scheduled = False
        controller = self.controller
        path, reply = controller.session.path, controller.reply
        if path:
            progress = reply.progress if reply else None
            self.transcript.show(path, busy=self.busy, progress=progress, to_end=to_end)
        else:
            self.transcript.greet(greeting(controller.model, controller.setup.chat))

    def _draw_status(self) -> None:
        controller = self.controller
        reply = controller.reply
        loading, wanted = self.switcher.loading, controller.wanted_model()
        if loading:
            task, fraction = loading
            if fraction:
                self.status.show(f"{task} {fraction:.0%}", fraction)
            else:
                self.status.show(f"{task}…")
        elif self.sender.reading:
            self.status.show("Reading the prompt and its attachments…")
        elif not reply and wanted and controller.session.pending:
            self.status.show(f"{short_name(wanted)} opens once the other work has ended")
        elif not reply and wanted:
            self.status.show(f"Sending opens {short_name(wanted)}. F6 chooses another model")
        elif not reply:
            asking = isinstance(self.app.screen, ConfirmDialog)  # which may give another cost
            self.status.show("" if self.busy or asking else self._cost)
        elif reply.progress.waiting and controller.clients:
            self.status.show("Waiting for its turn: the server's clients have the sweep")
        elif reply.progress.waiting and not all(
            r.progress.waiting for r in controller.runner.replies
        ):
            self.status.show("Waiting for its turn: other replies have the sweep, or the memory")
        else:
            progress = reply.shown_progress
            answer_next = reply.answer_requested and reply.turn.thinking
            suffix = " · the answer is next" if answer_next else ""
            self.status.show(f"{progress}{suffix}", progress.fraction)

    def _note_above_status(self) -> str:
        """Returns the cost of queueing the draft, or why it cannot be queued."""
        if self.busy and self.prompt.text and self._cost:
            return one_line(f"Enter queues it: {self._cost}" if self._sendable else self._cost)
        return ""

    def _deadline_note(self) -> str:
        deadline = self.controller.session.deadline
        return f"Answer by {format_deadline(deadline)}" if deadline else ""

    def _explain_quitting(self) -> None:
        """Says what quitting would do, at this window's first long reply."""
        controller = self.controller
        if not self._quitting_explained and any(each.long for each in controller.runner.replies):
            self._quitting_explained = True
            self.notices.add(_CAN_DETACH if controller.can_detach else _CANNOT_DETACH)

    def _draw_footer(self) -> None:
        if self.transcript.searching:
            hints = SEARCH_HINTS
        else:
            hints = key_hints(self.controller, busy=self.busy, typing=bool(self.prompt.text))
        self.footer.show([*hints, HELP_HINT])

    # ---- Ways to view the session ----

    def action_page(self, step: int) -> None:
        self.transcript.action_page(step)

    def action_fold(self) -> None:
        self.transcript.action_fold()

    def action_raw(self) -> None:
        self.transcript.action_raw()

    def action_tint(self) -> None:
        self.transcript.action_tint()

    def action_find(self) -> None:
        self.transcript.action_find()

    def action_help(self) -> None:
        self.app.push_screen(HelpScreen(COMMANDS))

    def action_panel(self) -> None:
        self.controller.change(panel=not self.controller.settings.panel)
        self.app.set_class(not self.controller.settings.panel, "-no-panel")

    # ---- Slash commands. In continuation a slash is text ----

    def _complete_command(self, draft: str) -> list[str]:
        if not self.controller.setup.chat:
            return []
        choices: dict[str, Iterable[str]] = {"system": self.controller.settings.system_prompts}
        if draft.startswith(("/model ", "/retry-with ")):  # only then, since this reads folders
            choices["models"] = choices["retry_with"] = self.switcher.known_names()
        return complete_command(draft, choices)

    def _names_command(self, draft: str) -> bool:
        """Whether Enter would treat the draft as a command, even as a mistyped one."""
        try:
            return self.controller.setup.chat and parse_command(draft) is not None
        except UsageError:
            return True

    def _run_command(self, draft: str) -> None:
        try:
            parsed = parse_command(draft)
        except UsageError as error:
            self.prompt.set_value(draft + self.prompt.value)
            self.notices.add(str(error), "warning")
            return
        assert parsed
        command, argument = parsed
        namespace, _, action = command.action.rpartition(".")
        arguments = (argument,) if argument else ()
        self.save_draft()
        self.call_next(self.app.run_action, (namespace, action, arguments), self)

    # ---- The draft: text that is typed and not yet sent ----

    def on_text_area_changed(self) -> None:
        if not self._save_scheduled:
            self._save_scheduled = True
            delay = max(_DRAFT_DELAY_SECONDS, len(self.controller.session.draft) / _DRAFT_RATE)
            self.set_timer(delay, self._draft_changed)

    def _draft_changed(self) -> None:
        self._save_scheduled = False
        self.save_draft()
        self._update_cost()

    def save_draft(self) -> None:
        self.controller.keep_draft("\n".join(filter(None, [*self.sender.held, self.prompt.draft])))

    def _restore_draft(self) -> None:
        self.prompt.set_value(self.controller.session.draft)

    def cost_of(self, text: str, instead_of: Turn | None = None) -> str:
        """Describes the tokens and time that sending `text` would take, or why it would fail."""
        return self._preview(text, instead_of)[0]

    def _preview(self, text: str, instead_of: Turn | None = None) -> tuple[str, bool]:
        """Returns that description, and whether the text can be sent as it is."""
        controller = self.controller
        path = controller.session.path
        can_continue = bool(path) and path[-1].can_continue
        if not controller.model or controller.wanted_model() or not (text or can_continue):
            return "", True
        try:
            queued = bool(controller.shown.replies)
            return preview(controller.conversation, text, instead_of, queued=queued), True
        except ContextFullError as error:
            return error.summary, False
        except K3Error as error:
            return str(error), False

    def _update_cost(self) -> None:
        if self.prompt.text or not self.busy:
            self._estimate_cost(self.prompt.value)

    @work(thread=True, exclusive=True, group="estimate")
    def _estimate_cost(self, text: str) -> None:
        """Estimates the draft's cost in a thread, since tokenizing a long paste is slow."""
        described = ("", True) if self._names_command(text) else self._preview(text)
        if text == self.prompt.value:
            self._cost, self._sendable = described

    @_dialog_action
    async def action_editor(self) -> None:
        self.save_draft()
        text = edit_externally(self.app, self.prompt.value)
        if text is not None:
            self.prompt.set_value(text)

    # ---- Starting and stopping replies ----

    def on_prompt_box_sent(self, event: PromptBox.Sent) -> None:
        if self._names_command(event.text):
            self._run_command(event.text)
        else:
            self.sender.send(event.text)

    def start_pending(self, opened: OpenSession | None = None) -> None:
        """Starts a session's pending replies, unless a model is loading. Default: the shown one."""
        opened = opened or self.controller.shown
        if opened.pending and not self.switcher.loading and opened in self.controller.startable():
            try:
                self.controller.runner.start(opened)
                self.post_message(self.ActivityChanged("generating"))
            except K3Error as error:
                self.stop(opened)
                self.app.push_screen(ErrorDialog(error))
        self._cost = ""
        self.redraw(to_end=opened is self.controller.shown)

    def start_all_pending(self) -> None:
        """Starts the pending replies of every open session that is not waiting for its model."""
        for opened in self.controller.startable():
            if opened.busy:
                self.start_pending(opened)
        self.redraw()

    def generate(self, samples: int | None = None) -> None:
        """Requests a reply to the last turn, and starts it."""
        self.controller.conversation.request_reply(samples=samples)
        self.start_pending()

    def stop(self, *sessions: OpenSession) -> None:
        """Stops these sessions' replies. Their queued prompts go back into their drafts."""
        self.save_draft()
        draft = self.controller.session.draft
        with showing_errors(self.app):
            for opened in sessions:
                self.controller.runner.cancel(opened)
        if self.controller.session.draft != draft:
            self._restore_draft()
        self.redraw()

    def action_stop(self) -> None:
        self.sender.cancel()
        self.stop(self.controller.shown)

    def action_stop_all(self) -> None:
        if self.controller.runner.working:
            self.stop(*self.controller.runner.sessions)

    def action_interrupt(self) -> None:
        """Handles Ctrl+C: copies the selection if there is one, or else stops the reply."""
        selected = self.get_selected_text()
        if selected:
            self.app.copy_to_clipboard(selected)
        elif self.busy:
            self.action_stop()
        else:
            self.notify("Ctrl+Q quits. Everything is kept.")

    @_dialog_action
    async def action_answer_now(self) -> None:
        turn = self._last_turn()
        if self.controller.reply and turn.setup.chat and not turn.answer:
            self.controller.runner.answer_now(self.controller.shown)
        elif turn.thinking:  # it was stopped, or reached the token limit
            await self.require_model()
            if not await self.sender.fit(partial(branch_cost, turn=turn, place=None)):
                return
            self.controller.conversation.request_reply()
            self.controller.runner.answer_now(self.controller.shown)
            self.start_pending()
        else:
            self.notify("The model is not reasoning.")

    @_dialog_action
    async def action_answer_by(self, time: str = "") -> None:
        """Sets the time by which this session's replies, present and to come, are answered."""
        if not self.controller.setup.chat:
            raise UsageError("Only a chat has reasoning to end in time. F8 starts one.")
        if time:
            set_deadline(self.controller.session, time)
        else:
            await ask_deadline(self.app, self.controller.session)

    @_dialog_action
    async def action_queue(self) -> None:
        session = self.controller.session
        with self.controller.holding_queue():
            if session.queue or session.refused:
                await ask(self.app, QueueScreen(session, self.cost_of, self.sender.replace))
            else:
                self.notify("Nothing is queued. What you send during a reply waits here.")
        self.switcher.resume()

    # ---- Events from other threads ----

    def _relay_event(self, event: SessionEvent) -> None:
        """Posts an event from the Worker's thread, unless it would only cause a needless redraw."""
        if isinstance(event, TokenStored):
            if event.session is not self.controller.session or self._redraw_scheduled:
                return
            self._redraw_scheduled = True
        self._post_from_thread(self.EventReceived(event))

    def _post_from_thread(self, message: Message) -> None:
        with suppress(RuntimeError):  # the app has exited
            self.post_message(message)

    def on_main_screen_event_received(self, message: EventReceived) -> None:
        match message.event:
            case TokenStored():
                self.set_timer(_REDRAW_SECONDS, self._draw_transcript)
            case ReplyFinished():
                self._reply_finished(message.event)
            case ReplyFailed():
                self._reply_failed(message.event)

    def _reply_failed(self, event: ReplyFailed) -> None:
        title = one_line(event.session.title, 60)
        self.post_message(self.ActivityChanged("failed", f"“{title}” has failed"))
        tab = self.controller.tabs.get(event.session.id)
        opened = tab.opened if tab else None
        error = event.error if opened is self.controller.shown else f"In “{title}”: {event.error}"
        if opened:
            retry = partial(self._restart_failed, opened)
            self._offer_retry(error, retry, partial(self.stop, opened))
        else:  # it was cancelled and released meanwhile, so there is nothing to retry
            self.app.push_screen(ErrorDialog(error))

    def _restart_failed(self, opened: OpenSession) -> None:
        model = self.controller.model
        if model and not self.switcher.loading and model.files_changed():
            self.switcher.load(model.name)
        else:
            self.start_pending(opened)

    def _reply_finished(self, event: ReplyFinished) -> None:
        controller = self.controller
        title = one_line(event.session.title, 60)
        activity = notification = ""
        if event.seconds > LONG_SECONDS and not event.interrupted:
            activity = "done"
            notification = f"“{title}” is done"
        if controller.runner.working:
            activity = "generating"
        self.post_message(self.ActivityChanged(activity, notification))
        self.redraw()
        if controller.session.pending and controller.wanted_model():
            self.switcher.resume()

    def _offer_retry(
        self, error: str, retry: Callable[[], None], give_up: Callable[[], None]
    ) -> None:
        """Shows an error, and then calls `retry` or `give_up`, as the user chooses."""
        if self.controller.session.path:
            error += "\n\nThe conversation is safe."
        dialog = ErrorDialog(error, retry=True)
        self.app.push_screen(dialog, lambda accepted: retry() if accepted else give_up())
        self.redraw()

    # ---- Branches: retrying, editing and comparing turns ----

    @_dialog_action
    async def action_retry(self) -> None:
        await self.brancher.retry(self._prepare_to_branch())

    @_dialog_action
    async def action_retry_with(self, name: str = "") -> None:
        await self.brancher.retry_with(self._last_turn(), name)

    @_dialog_action
    async def action_variants(self) -> None:
        """Generates several replies side by side, or shows those that are in progress."""
        replies = self.controller.shown.replies
        if len(replies) > 1:
            await self.brancher.compare([reply.turn for reply in replies])
        elif await self.brancher.retry(self._prepare_to_branch(), VARIANTS):
            await self.brancher.compare_branches(self._last_turn())

    @_dialog_action
    async def action_edit_reply(self) -> None:
        await self.brancher.edit_reply(self._prepare_to_branch())

    @_dialog_action
    async def action_alternatives(self) -> None:
        await self.brancher.branch_at_token(self._last_turn())

    @_dialog_action
    async def action_copy(self) -> None:
        await self._copy(self._last_turn())

    @_dialog_action
    async def action_turns(self) -> None:
        self._prepare_to_branch()
        actions: dict[str, Callable[[Turn], Awaitable[object]]] = {
            "retry": self.brancher.retry,
            "retry_with": self.brancher.retry_with,
            "edit": self.brancher.edit_prompt,
            "branch": self.brancher.branch_after,
            "alternatives": self.brancher.branch_at_token,
            "compare": self.brancher.compare_branches,
            "copy": self._copy,
        }
        choice = await ask(self.app, TurnScreen(self.controller.session))
        if choice:
            self.redraw()
            await actions[choice.action](choice.turn)

    def _last_turn(self) -> Turn:
        if not self.controller.session.path:
            raise UsageError("There is no reply yet. Type something and press Enter.")
        return self.controller.session.path[-1]

    def _prepare_to_branch(self) -> Turn:
        """Returns the last turn of a session that must be idle."""
        self.require_idle()
        return self._last_turn()

    async def _copy(self, turn: Turn) -> None:
        """Copies a turn's answer, or the block of code in it that the user chooses."""
        text = turn.answer
        code = [block for block in split_code(text) if block.language is not None]
        if code:
            names = [f"{block.language or 'Code'}: {block.text[:100]}" for block in code]
            index = await ask(self.app, ChoiceDialog("Copy", ["The whole reply", *names]))
            if index is None:
                return
            if index > 0:
                text = code[index - 1].text
        # A control character would take effect when pasted into a shell.
        self.app.copy_to_clipboard(printable(text))
        self.notify("Copied, if this terminal lets programs set the clipboard.")

    # ---- Sessions ----

    @_dialog_action
    async def action_new_session(self) -> None:
        controller = self.controller
        is_open = controller.model and not controller.wanted_model()
        mode = controller.setup.mode if is_open else None
        self._change_session(partial(controller.new_session, mode))

    @_dialog_action
    async def action_switch_mode(self) -> None:
        self.start_session("continuation" if self.controller.setup.chat else "chat")

    @_dialog_action
    async def action_sessions(self) -> None:
        controller = self.controller
        before = controller.session
        self.save_draft()
        id_ = await ask(self.app, SessionScreen(controller))
        if controller.session is not before:  # the shown session was deleted
            self._restore_draft()
        if id_ is not None:
            await self._open_session(id_)

    @_dialog_action
    async def action_export(self, name: str = "") -> None:
        self._last_turn()
        path = await export_session(self.app, self.controller, self.controller.session.id, name)
        if path:
            self.notices.add(f"Wrote {path}")

    @_dialog_action
    async def action_next_session(self) -> None:
        await self._open_session(self.controller.tabs.next().id)

    @_dialog_action
    async def action_open(self, id_: int) -> None:
        await self._open_session(id_)

    async def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        """Opens the session that was clicked in the sidebar."""
        await self.action_open(int(event.option.id or 0))

    def _change_session(self, change: Callable[[], None]) -> None:
        """Calls `change`, which shows another session, and swaps the drafts of the two."""
        self.save_draft()
        change()
        self._restore_draft()
        self._cost = ""
        self.redraw(to_end=True)

    def start_session(self, mode: str | None = None) -> None:
        """Starts a session, by default in the model's own mode, and carries the draft over."""
        draft = self.prompt.value
        self._change_session(partial(self.controller.new_session, mode))
        self.prompt.set_value(draft)

    async def _open_session(self, id_: int) -> None:
        controller = self.controller
        if id_ == controller.session.id:
            return
        if not controller.tabs.get(id_):
            await asyncio.to_thread(controller.take_over_session, id_)
        self._change_session(partial(controller.open_session, id_))
        self.switcher.resume()

    # ---- Models, memory and settings ----

    @_dialog_action
    async def action_models(self, name: str = "") -> None:
        await self.switcher.change(name)

    def action_dial(self) -> None:
        with showing_errors(self.app):
            self.app.push_screen(DialScreen(self.controller))

    @_dialog_action
    async def action_serve(self, port: str = "") -> None:
        await manage_server(self.app, self.controller, port)

    @_dialog_action
    async def action_system(self, name: str = "") -> None:
        controller = self.controller
        if not controller.setup.chat:
            raise UsageError("Only a chat has a system prompt. F8 starts one.")
        if name:
            text: str | None = resolve_system_prompt(name, controller.settings.system_prompts)
        else:
            text = await ask(self.app, SystemPromptScreen(controller))
        if text not in (None, controller.setup.system):
            await self._change_settings({"system": text})
        if text == controller.setup.system:
            self.notices.add(f"System prompt: {one_line(text, 60) or 'none'}")

    @_dialog_action
    async def action_settings(self) -> None:
        await self._change_settings(await ask(self.app, SettingsScreen(self.controller)) or {})

    async def _change_settings(self, changes: dict[str, Any]) -> None:
        """Changes the session's settings. It asks first if the chat must be computed again."""
        controller = self.controller
        prompt_changes = {key: changes.pop(key) for key in ("system", "thinking") if key in changes}
        mode = changes.pop("mode", None)
        if mode:
            self.start_session(mode)
        controller.change_session_settings(**changes)
        if prompt_changes and controller.session.path and controller.setup.chat:
            await self.require_model()
            setup = replace(controller.conversation.setup, **prompt_changes)
            if setup.thinking:
                setup = replace(setup, thinking=resolve_thinking(setup.thinking, controller.model))
            message = (
                "That changes how the prompt begins, so all of this chat must be computed again: "
                f"{reencode_cost(controller.conversation, setup)}. The present branch is kept."
            )
            if not await ask(self.app, ConfirmDialog("A full recompute", message, "Change it")):
                return
            controller.conversation.reencode(setup)
        controller.change_session_settings(**prompt_changes)
