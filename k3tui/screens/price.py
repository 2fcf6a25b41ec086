"""What a long reply may cost, and the offer to have it answered by a given time."""

import time
from collections.abc import Iterable
from typing import Any

from textual.app import App
from textual.content import Content
from textual.widget import Widget
from textual.widgets import OptionList, Static

from k3tui.errors import UsageError
from k3tui.screens.dialogs import Dialog, InputDialog, ask, plain
from k3tui.sessions.costs import WorstCase
from k3tui.sessions.deadline import answer_tokens, format_deadline, parse_deadline
from k3tui.sessions.session import Session
from k3tui.units import format_moment, format_time, plural

_LONG_SECONDS = 3600  # a worst case from which a deadline is offered
_MORNING = "07:00"
_NO_DEADLINE = ("off", "none")


class PriceScreen(Dialog[str]):
    """Shows a reply's worst case. Its result is "send", "morning" or "other"."""

    keys = "Enter choose · Esc do not send"

    def __init__(self, worst: WorstCase) -> None:
        super().__init__()
        self.heading = f"This reply may take {format_time(worst.seconds)}"
        self._worst = worst

    def body(self) -> Iterable[Widget]:
        worst, morning = self._worst, parse_deadline(_MORNING)
        yield Static(
            plain(
                f"Prompt: {worst.prefill}\n"
                f"Reply:  up to {plural(worst.tokens, 'token')}, "
                f"at about {format_time(worst.seconds_per_token)} a token\n"
            )
        )
        yield OptionList(
            _choice("Let it reason", f"at worst it ends at {format_moment(worst.seconds)}"),
            _choice(f"Answer by {format_deadline(morning)}", _outlook(worst, morning)),
            _choice("Answer by another time", "like 18:30, or in 3h"),
        )

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self.dismiss(("send", "morning", "other")[event.option_index])


def _choice(name: str, effect: str) -> Content:
    return plain(name, "bold") + plain(f"\n  {effect}")


def _outlook(worst: WorstCase, deadline: float) -> str:
    answer = answer_tokens(worst.tokens)
    tokens = (deadline - time.time() - worst.prefill.seconds) / worst.seconds_per_token
    reasoning = int(min(tokens, worst.tokens)) - answer
    if reasoning > 0:
        return f"about {plural(reasoning, 'token')} of reasoning, and {answer:,} for the answer"
    end = format_moment(worst.prefill.seconds + answer * worst.seconds_per_token)
    return f"no reasoning, and {plural(answer, 'token')} of answer take until {end}"


def has_price(session: Session, worst: WorstCase) -> bool:
    """Whether a reply may reason for so long that the user should be asked first."""
    return worst.reasons and worst.seconds > _LONG_SECONDS and session.deadline is None


async def agree_price(app: App[Any], session: Session, worst: WorstCase) -> bool:
    """Shows the worst case, and keeps any deadline that is chosen. False if the user cancels."""
    while choice := await ask(app, PriceScreen(worst)):
        if choice == "morning":
            session.keep_deadline(parse_deadline(_MORNING))
        if choice != "other" or await ask_deadline(app, session):
            return True
    return False


async def ask_deadline(app: App[Any], session: Session) -> bool:
    """Asks for the session's deadline until it can be read. False if the user cancels."""
    question = "The reasoning ends in time for an answer by then: 07:00, 3h, or off."
    text: str | None = _MORNING
    while text := await ask(app, InputDialog("Answer by", question, text or "")):
        try:
            set_deadline(session, text)
        except UsageError as error:
            question = str(error)
        else:
            return True
    return False


def set_deadline(session: Session, text: str) -> None:
    session.keep_deadline(None if text.lower() in _NO_DEADLINE else parse_deadline(text))
