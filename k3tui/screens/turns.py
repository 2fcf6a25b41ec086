"""The turns of a conversation, from which to retry, edit, branch and move between branches."""

import asyncio
from collections.abc import Callable, Iterable
from typing import NamedTuple

from textual import work
from textual.binding import Binding
from textual.content import Content
from textual.widget import Widget
from textual.widgets import OptionList, Static

from k3tui.errors import K3Error
from k3tui.screens.dialogs import Dialog, plain, showing_errors
from k3tui.sessions.session import Session
from k3tui.sessions.turns import Turn
from k3tui.text import one_line
from k3tui.widgets.prompt_box import PromptBox

_PAUSE_SECONDS = 0.1


class TurnAction(NamedTuple):
    action: str
    turn: Turn


class TurnScreen(Dialog[TurnAction]):
    """Lists the turns of the shown branch. Its result is a turn, and what to do with it."""

    BINDINGS = [
        Binding("r", "choose('retry')"),
        Binding("w", "choose('retry_with')"),
        Binding("e", "choose('edit')"),
        Binding("b", "choose('branch')"),
        Binding("a", "choose('alternatives')"),
        Binding("v", "choose('compare')"),
        Binding("c", "choose('copy')"),
        Binding("left", "switch(-1)", priority=True),
        Binding("right", "switch(1)", priority=True),
        Binding("f", "forward"),
    ]
    heading = "Turns: whatever you do here, the old branch is kept"
    keys = (
        "R retry · W retry with… · E edit · B branch after it · C copy\n"
        "A alternatives · ←→ branches · V compare · F to the end · Esc close"
    )

    def __init__(self, session: Session) -> None:
        super().__init__(classes="large")
        self._session = session

    def body(self) -> Iterable[Widget]:
        yield OptionList(classes="tall")

    def on_mount(self) -> None:
        self._list(len(self._session.path) - 1)

    def _list(self, highlighted: int) -> None:
        rows = map(self._row, range(1, len(self._session.path) + 1), self._session.path)
        self.query_one(OptionList).set_options(rows).highlighted = highlighted

    def _row(self, number: int, turn: Turn) -> Content:
        branch = plain(f"  ← {turn.branch} →", "$text-accent") if turn.branch else ""
        reply = one_line(turn.answer[:200] or turn.reasoning[:200], 62) or "(no reply yet)"
        prompt = plain(f"{number:>3} {one_line(turn.typed[:200], 52)}", "bold")
        return Content.assemble(prompt, branch, plain(f"\n    {reply}"))

    @property
    def _index(self) -> int:
        return self.query_one(OptionList).highlighted or 0

    def action_choose(self, action: str) -> None:
        self.dismiss(TurnAction(action, self._session.path[self._index]))

    def on_option_list_option_selected(self) -> None:
        self.dismiss(None)

    def action_switch(self, step: int) -> None:
        turn = self._session.path[self._index]
        self._follow(turn.siblings[(turn.siblings.index(turn.id) + step) % len(turn.siblings)])

    def action_forward(self) -> None:
        self._follow(self._session.path[-1].id)

    def _follow(self, turn: int) -> None:
        with showing_errors(self.app):
            self._session.follow(turn)
        self._list(self._index)


class EditScreen(Dialog[str]):
    """Edits a text, and shows what `cost` says of it meanwhile. Its result is the new text."""

    keys = "Enter send · ^J new line · Esc cancel"

    def __init__(self, heading: str, text: str, cost: Callable[[str], object]) -> None:
        super().__init__()
        self.heading = heading
        self._text = text
        self._cost = cost

    def body(self) -> Iterable[Widget]:
        yield PromptBox(self._text)
        yield Static(id="detail")

    def on_text_area_changed(self) -> None:
        self._estimate(self.query_one(PromptBox).value, self.query_one("#detail", Static))

    @work(exclusive=True, group="estimate")
    async def _estimate(self, text: str, detail: Static) -> None:
        """Shows the text's cost. It works in a thread, since tokenizing a long text is slow."""
        await asyncio.sleep(_PAUSE_SECONDS)
        try:
            detail.update(plain(await asyncio.to_thread(self._cost, text)))
        except K3Error as error:
            detail.update(plain(error))

    def on_prompt_box_sent(self, event: PromptBox.Sent) -> None:
        event.stop()
        self.dismiss(event.text or None)
