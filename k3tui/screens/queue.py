"""The prompts that wait for a reply to end. None of them starts while this is open."""

from collections.abc import Awaitable, Callable, Iterable

from textual import work
from textual.binding import Binding
from textual.content import Content
from textual.widget import Widget
from textual.widgets import OptionList

from k3tui.screens.dialogs import Dialog, ask, plain, showing_errors
from k3tui.screens.turns import EditScreen
from k3tui.sessions.session import Session
from k3tui.sessions.turns import Queued
from k3tui.text import one_line


class QueueScreen(Dialog[None]):
    """Lists a session's refused and queued prompts, to edit or cancel, until none is left."""

    BINDINGS = [Binding("d,delete,backspace", "cancel_prompt")]
    heading = "Queued prompts: they wait until you close this"
    keys = "Enter edit · D cancel it · Esc close"

    def __init__(
        self,
        session: Session,
        cost: Callable[[str], str],
        replace: Callable[[Queued, str], Awaitable[None]],
    ) -> None:
        super().__init__()
        self._session = session
        self._cost = cost
        self._replace = replace

    @property
    def _prompts(self) -> list[Queued]:
        return [*self._session.refused, *self._session.queue]

    def body(self) -> Iterable[Widget]:
        yield OptionList()

    def on_mount(self) -> None:
        self._list(len(self._prompts) - 1)

    def _list(self, highlighted: int) -> None:
        rows = list(map(_row, self._prompts))
        self.query_one(OptionList).set_options(rows).highlighted = highlighted
        if not rows:
            self.dismiss(None)

    @work
    async def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        queued = self._queued_at(event.option_index)
        if not queued:
            self._list(0)
            return
        text = await ask(self.app, EditScreen("Edit a queued prompt", queued.text, self._cost))
        if text:
            with showing_errors(self.app):
                await self._replace(queued, text)
        self._list(event.option_index)

    def action_cancel_prompt(self) -> None:
        index = self.query_one(OptionList).highlighted or 0
        queued = self._queued_at(index)
        with showing_errors(self.app):
            if queued:
                self._session.unqueue(queued)
            self._list(index)

    def _queued_at(self, index: int) -> Queued | None:
        """The prompt in a row, or None if `k3tui stop` has emptied the queue since it was drawn."""
        prompts = self._prompts
        return prompts[index] if index < len(prompts) else None


def _row(queued: Queued) -> Content:
    row = plain(one_line(queued.summary, 68))
    return row + plain(f"\nNot sent. {queued.refusal}", "$text-error") if queued.refusal else row
