"""Each token's probability and its best alternatives, from any of which the text can go on."""

import math
from collections.abc import Iterable

from textual.binding import Binding
from textual.content import Content
from textual.widget import Widget
from textual.widgets import OptionList, Static

from k3tui.screens.dialogs import Dialog, plain
from k3tui.sessions.conversation import Conversation
from k3tui.sessions.costs import alternative_cost
from k3tui.sessions.turns import Turn

_TOKENS_BEFORE = 36  # that are shown around the chosen one
_TOKENS_AFTER = 12
_BAR_WIDTH = 24


def _visible(text: str) -> str:
    return text.replace("\n", "↵").replace("\t", "⇥")


class AlternativeScreen(Dialog[tuple[int, int]]):
    """Steps through a reply's tokens. Its result is a token's index, and the id to put there."""

    BINDINGS = [
        Binding("left", "move(-1)", priority=True),
        Binding("right", "move(1)", priority=True),
        Binding("pageup", "move(-20)", priority=True),
        Binding("pagedown", "move(20)", priority=True),
        Binding("home", "move(-1_000_000)", priority=True),
        Binding("end", "move(1_000_000)", priority=True),
    ]
    heading = "Alternatives"
    keys = "←→ token · ↑↓ alternative · Enter continue from it · Esc close"

    def __init__(self, conversation: Conversation, turn: Turn) -> None:
        super().__init__()
        self._conversation = conversation
        self._turn = turn
        self._tokens = turn.tokens
        self._token_text = conversation.composer.token_text
        backwards = reversed(range(len(self._tokens)))
        self._place = next((place for place in backwards if self._tokens[place].text), 0)

    def body(self) -> Iterable[Widget]:
        yield Static(id="context")
        yield Static(id="chosen", classes="columns")
        yield OptionList()
        yield Static(id="detail")

    def on_mount(self) -> None:
        self.action_move(0)

    def action_move(self, places: int) -> None:
        tokens = self._tokens
        place = self._place = min(max(self._place + places, 0), len(tokens) - 1)
        before = "".join(token.text for token in tokens[max(place - _TOKENS_BEFORE, 0) : place])[
            -150:
        ]
        after = "".join(token.text for token in tokens[place + 1 : place + _TOKENS_AFTER])[:50]
        token = tokens[place]
        score = token.score
        here = plain(_visible(token.text or self._token_text(token.id)), "bold reverse")
        context = Content.assemble(plain(_visible(before)), here, plain(_visible(after), "dim"))
        self.query_one("#context", Static).update(context)

        chance = f"probability {score.probability:.1%}" if score else "no probability was kept"
        self.query_one("#chosen", Static).update(
            f"Token {place + 1:,} of {len(tokens):,}: {chance}"
        )
        rows = [self._row(*other, token.id) for other in score.alternatives] if score else []
        self.query_one(OptionList).set_options(rows).highlighted = 0 if rows else None

    def _row(self, id_: int, logprob: float, chosen: int) -> Content:
        chance = math.exp(logprob)
        mark = "▶" if id_ == chosen else " "
        bar = ("■" * round(_BAR_WIDTH * chance)).ljust(_BAR_WIDTH, "·")
        return plain(f"{mark} {chance:6.1%} {bar} “{_visible(self._token_text(id_))[:30]}”")

    def on_option_list_option_highlighted(self) -> None:
        index = self.query_one(OptionList).highlighted
        score = self._tokens[self._place].score
        if score and index is not None:
            reply = [*self._turn.token_ids[: self._place], score.alternatives[index][0]]
            cost = alternative_cost(self._conversation, self._turn, reply)
            self.query_one("#detail", Static).update(f"Going on from it: {cost}")

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        score = self._tokens[self._place].score
        if score:
            self.dismiss((self._place, score.alternatives[event.option_index][0]))
