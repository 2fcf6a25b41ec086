"""The main screen: it draws the open session, and turns keys into calls on the Controller."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Coroutine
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
from k3tui.screens.alternatives import AlternativeScreen
from k3tui.screens.commands import COMMANDS, HELP_HINT, SEARCH_HINTS, key_hints
from k3tui.screens.controller import AWAITING, Controller
from k3tui.screens.dial import DialScreen
from k3tui.screens.dialogs import ChoiceDialog, ConfirmDialog, ErrorDialog, ask, showing_errors
from k3tui.screens.editor import edit_externally
from k3tui.screens.greeting import greeting
from k3tui.screens.help import HelpScreen
from k3tui.screens.models import ModelScreen
from k3tui.screens.queue import QueueScreen
from k3tui.screens.serving import manage_server
from k3tui.screens.sessions import SessionScreen, export_session
from k3tui.screens.settings import SettingsScreen
from k3tui.screens.slash import complete_command, parse_command
from k3tui.screens.system_prompts import SystemPromptScreen, resolve_system_prompt
from k3tui.screens.turns import EditScreen, TurnScreen
from k3tui.screens.variants import VARIANTS, VariantScreen
from k3tui.sessions.conversation import resolve_thinking
from k3tui.sessions.costs import branch_cost, edit_cost, preview, reencode_cost
from k3tui.sessions.mentions import attached
from k3tui.sessions.replies import LONG_SECONDS
from k3tui.sessions.runner import (
    OpenSession,
    ReplyFailed,
    ReplyFinished,
    SessionEvent,
    TokenStored,
    explain,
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
) -> Callable[Concatenate["MainScreen", P], None]:
    """Runs an action in a Textual worker so that it can await dialogs, and shows its errors."""

    @wraps(action)
    def start(screen: "MainScreen", /, *args: P.args, **kwargs: P.kwargs) -> None:
        async def run() -> None:
            with showing_errors(screen.app):
                try:
                    await action(screen, *args, **kwargs)
                except _BusyError:
                    screen.notify("That must wait until the work ends. Esc stops it.")
            screen.redraw()

        screen.run_worker(run())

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
    class LoadFinished(Message):
        """The model called `name` is open, unless `error` says why not."""

        name: str
        error: str = ""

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
        self._loading: tuple[str, float] | None = None  # the task, and the fraction that is done
        self._cost = ""  # of sending the draft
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
            yield self.status
            yield self.prompt
        yield self.footer

    def on_mount(self) -> None:
        self.controller.listener = self._relay_event
        with suppress(K3Error):
            self.prompt.sent_prompts = self.controller.store.history()
        self.prompt.slash_completer = self._complete_command
        self.app.set_class(not self.controller.settings.panel, "-no-panel")
        self._restore_draft()
        self.load(self._first_model)
        self.set_interval(_TICK_SECONDS, self.tick)

    def on_unmount(self) -> None:
        if self._save_scheduled:  # so that even a crash keeps the last keys typed
            self.save_draft()

    @property
    def busy(self) -> bool:
        """Whether a model is loading, or the shown session has work in progress."""
        return self._loading is not None or self.controller.busy

    def _require_idle(self) -> None:
        if self.busy:
            raise _BusyError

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
        self._queued.show(controller.session.queue, self._note_above_status())
        self._draw_footer()
        while controller.notices:
            self.notices.add(controller.notices.pop(0))
        self._explain_quitting()

    def _draw_heading(self) -> None:
        controller = self.controller
        model = short_name(controller.model.name) if controller.model else ""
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
        if self._loading:
            task, fraction = self._loading
            if fraction:
                self.status.show(f"{task} {fraction:.0%}", fraction)
            else:
                self.status.show(f"{task}…")
        elif not reply and controller.awaited:
            self.status.show(AWAITING)
        elif not reply:
            self.status.show("" if self.busy else self._cost)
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
        """Returns Tab's completions, or the cost of queueing the draft."""
        if self.prompt.completions:
            return one_line(f"Tab completes: {' · '.join(self.prompt.completions[:40])}")
        if self.busy and self.prompt.text and self._cost:
            return one_line(f"Enter queues it: {self._cost}")
        return ""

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
        return complete_command(draft, {"system": self.controller.settings.system_prompts})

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
        self.controller.keep_draft(self.prompt.draft)

    def _restore_draft(self) -> None:
        self.prompt.set_value(self.controller.session.draft)

    def cost_of(self, text: str, instead_of: Turn | None = None) -> str:
        """Describes the tokens and time that sending `text` would take, or why it would fail."""
        path = self.controller.session.path
        can_continue = bool(path) and path[-1].can_continue
        if not self.controller.model or not (text or can_continue):
            return ""
        try:
            queued = bool(self.controller.shown.replies)
            return preview(self.controller.conversation, text, instead_of, queued=queued)
        except K3Error as error:
            return str(error)

    def _update_cost(self) -> None:
        if self.prompt.text or not self.busy:
            self._estimate_cost(self.prompt.value)

    @work(thread=True, exclusive=True, group="estimate")
    def _estimate_cost(self, text: str) -> None:
        """Estimates the draft's cost in a thread, since tokenizing a long paste is slow."""
        cost = "" if self._names_command(text) else self.cost_of(text)
        if text == self.prompt.value:
            self._cost = cost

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
            return
        session = self.controller.session
        if not event.text and (session.pending or not session.path):
            return
        try:
            self.controller.send(event.text)
        except K3Error as error:
            self.prompt.set_value("\n".join(filter(None, [event.text, self.prompt.value])))
            self.app.push_screen(ErrorDialog(error))
        self.save_draft()
        self._start_pending()

    def _start_pending(self, opened: OpenSession | None = None) -> None:
        """Starts a session's pending replies, unless a model is loading. Default: the shown one."""
        opened = opened or self.controller.shown
        if opened.pending and not self._loading:
            try:
                self.controller.runner.start(opened)
                self.post_message(self.ActivityChanged("generating"))
            except K3Error as error:
                self._stop(opened)
                self.app.push_screen(ErrorDialog(error))
        self._cost = ""
        self.redraw(to_end=opened is self.controller.shown)

    def _start_all_pending(self) -> None:
        """Starts the pending replies of every open session that is not waiting for its model."""
        awaiting_model = self.controller.shown if self.controller.awaited else None
        for opened in self.controller.runner.sessions:
            if opened.pending and opened is not awaiting_model:
                self._start_pending(opened)
        self.redraw()

    def _generate(self, samples: int | None = None) -> None:
        """Requests a reply to the last turn, and starts it."""
        self.controller.conversation.request_reply(samples=samples)
        self._start_pending()

    def _stop(self, *sessions: OpenSession) -> None:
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
        self._stop(self.controller.shown)

    def action_stop_all(self) -> None:
        if self.controller.runner.working:
            self._stop(*self.controller.runner.sessions)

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
        conversation = self.controller.conversation
        if self.controller.reply and turn.setup.chat and not turn.answer:
            self.controller.runner.answer_now(self.controller.shown)
        elif turn.thinking:  # it was stopped, or reached the token limit
            self._require_idle()
            conversation.ensure_vocabulary()
            conversation.request_reply()
            self.controller.runner.answer_now(self.controller.shown)
            self._start_pending()
        else:
            self.notify("The model is not reasoning.")

    @_dialog_action
    async def action_queue(self) -> None:
        session = self.controller.session
        with self.controller.holding_queue():
            if session.queue:
                await ask(self.app, QueueScreen(session, self.cost_of))
            else:
                self.notify("Nothing is queued. What you send during a reply waits here.")
        self._start_pending()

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
            self._offer_retry(error, retry, partial(self._stop, opened))
        else:  # it was cancelled and released meanwhile, so there is nothing to retry
            self.app.push_screen(ErrorDialog(error))

    def _restart_failed(self, opened: OpenSession) -> None:
        model = self.controller.model
        if model and not self._loading and model.files_changed():
            self.load(model.name)
        else:
            self._start_pending(opened)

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
        if controller.awaited:
            self._resume()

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
        await self._retry(self._prepare_to_branch())

    @_dialog_action
    async def action_variants(self) -> None:
        """Generates several replies side by side, or shows those that are in progress."""
        replies = self.controller.shown.replies
        if len(replies) > 1:
            await self._compare([reply.turn for reply in replies])
        elif await self._retry(self._prepare_to_branch(), VARIANTS):
            await self._compare_branches(self._last_turn())

    @_dialog_action
    async def action_edit_reply(self) -> None:
        await self._edit_reply(self._prepare_to_branch())

    @_dialog_action
    async def action_alternatives(self) -> None:
        await self._branch_at_token(self._last_turn())

    @_dialog_action
    async def action_copy(self) -> None:
        await self._copy(self._last_turn())

    @_dialog_action
    async def action_turns(self) -> None:
        self._prepare_to_branch()
        actions: dict[str, Callable[[Turn], Awaitable[object]]] = {
            "retry": self._retry,
            "edit": self._edit_prompt,
            "branch": self._branch_after,
            "alternatives": self._branch_at_token,
            "compare": self._compare_branches,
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
        """Re-encodes the idle session if another model made it, and returns its last turn."""
        self._require_idle()
        if self.controller.session.path and self.controller.model:
            self.controller.conversation.ensure_vocabulary()
        return self._last_turn()

    async def _retry(self, turn: Turn, samples: int | None = None) -> bool:
        """Generates a turn's reply again. Returns False if the user declines the prefill's cost."""
        conversation = self.controller.conversation
        cost = branch_cost(conversation, turn)
        if cost.new > 1:
            message = f"No State is saved at the end of that prompt, so it costs {cost}."
            if not await ask(self.app, ConfirmDialog("A recompute", message, "Retry")):
                return False
        conversation.retry(turn)
        self._generate(samples)
        return True

    async def _edit_prompt(self, turn: Turn) -> None:
        cost = partial(self.cost_of, instead_of=turn)
        text = await ask(self.app, EditScreen("Edit: this starts a new branch", turn.typed, cost))
        if text:
            self.prompt.sent_prompts.append(text)
            conversation = self.controller.conversation
            files = attached(text, turn.files)
            images = conversation.images_in(text, turn)
            conversation.say(text, turn.setup, turn.seed, turn, files, images)
            self._generate()

    async def _edit_reply(self, turn: Turn) -> None:
        conversation = self.controller.conversation
        reply = turn.answer or turn.reasoning
        if not reply:
            raise UsageError("That reply has no text yet. Press Enter to begin it.")
        heading = "Edit the reply: it goes on from your text, as a new branch"
        cost = partial(edit_cost, conversation, turn)
        text = await ask(self.app, EditScreen(heading, reply, cost))
        if text:
            conversation.edit_reply(turn, text)
            self._generate()

    async def _branch_after(self, turn: Turn) -> None:
        self.controller.session.go_to(turn.id)

    async def _branch_at_token(self, turn: Turn) -> None:
        """Lets the user replace one token of a reply, and generates the rest from there."""
        conversation = self.controller.conversation
        if not turn.tokens or conversation.has_other_vocabulary:
            raise UsageError("This model has generated nothing in that turn. Press Enter to begin.")
        chosen = await ask(self.app, AlternativeScreen(conversation, turn))
        if chosen:
            self._require_idle()
            conversation.branch_at_token(turn, *chosen)
            if conversation.session.path[-1].finish != "stop":
                self._generate()

    async def _compare_branches(self, turn: Turn) -> None:
        """Compares a turn with its later siblings, and with earlier ones if there is room."""
        if len(turn.siblings) < 2:
            raise UsageError("That turn has no other branch. Ctrl+X generates four.")
        end = turn.siblings.index(turn.id) + VARIANTS
        ids = turn.siblings[:end][-VARIANTS:]
        await self._compare([self.controller.session.turn(id_) for id_ in ids])

    async def _compare(self, turns: list[Turn]) -> None:
        """Shows turns side by side. If the user chooses one, follows it and stops the others."""
        controller = self.controller
        shown = controller.shown
        with controller.holding_queue():  # queued prompts are to follow the chosen turn
            chosen = await ask(self.app, VariantScreen(shown, turns))
            if chosen:
                shown.session.follow(chosen.id)
                for reply in shown.replies:
                    if reply.turn is not chosen:
                        controller.runner.cancel_reply(reply)
        self._start_pending()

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
        mode = controller.setup.mode if controller.model else None
        self._change_session(partial(controller.new_session, mode))

    @_dialog_action
    async def action_switch_mode(self) -> None:
        self._switch_mode("continuation" if self.controller.setup.chat else "chat")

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

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        """Opens the session that was clicked in the sidebar."""
        self.action_open(int(event.option.id or 0))

    def _change_session(self, change: Callable[[], None]) -> None:
        """Calls `change`, which shows another session, and swaps the drafts of the two."""
        self.save_draft()
        change()
        self._restore_draft()
        self._cost = ""
        self.redraw(to_end=True)

    def _switch_mode(self, mode: str) -> None:
        """Starts a session in `mode`, and carries the draft over to it."""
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
        self._resume()

    def _resume(self) -> None:
        """Loads the shown session's model if the open one is idle, and starts pending replies."""
        if self._loading:
            return
        name = self.controller.await_model()
        if name:
            self.controller.forget_options()
            self.load(name)
        else:
            self._start_all_pending()

    # ---- Models, memory and settings ----

    @_dialog_action
    async def action_models(self) -> None:
        controller = self.controller
        current = controller.model.name if controller.model else None
        name = await ask(self.app, ModelScreen(current, controller.store.models()))
        if not name or name == current:
            return
        if self._loading or controller.runner.working:
            raise _BusyError
        if controller.model:  # with no model open, the shown session is the one that needs it
            self._change_session(controller.new_session)
        controller.forget_options()
        self.load(name)

    def load(self, name: str) -> None:
        """Opens a model in the background, and then posts `LoadFinished`."""

        def report(task: str, fraction: float) -> None:
            self._loading = (task, fraction)

        def run() -> None:
            try:
                self.controller.load(name, report)
                self._post_from_thread(self.LoadFinished(name))
            except Exception as failure:
                self._post_from_thread(self.LoadFinished(name, explain(failure)))

        report(one_line(f"Opening {name}", 60), 0)
        # On quitting, Textual would wait for one of its own workers before restoring the terminal.
        threading.Thread(target=run, name="k3tui-loader", daemon=True).start()
        self.redraw(to_end=True)

    def on_main_screen_load_finished(self, event: LoadFinished) -> None:
        self._loading = None
        if event.error:
            give_up = partial(self._stop, *self.controller.runner.sessions)
            self._offer_retry(event.error, partial(self.load, event.name), give_up)
        else:
            self._start_all_pending()

    def action_dial(self) -> None:
        def closed(_: None) -> None:
            self.remove_class("-dialling")

        with showing_errors(self.app):
            dial = DialScreen(self.controller)
            self.add_class("-dialling")
            self.app.push_screen(dial, closed)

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
            self._switch_mode(mode)
        controller.change_session_settings(**changes)
        if prompt_changes and controller.session.path and controller.setup.chat:
            self._require_idle()
            setup = replace(controller.setup, **prompt_changes)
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
