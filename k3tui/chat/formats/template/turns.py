"""Fits a chat's order of roles to what its template takes.

Agents send several system messages, some in mid-chat, and several user messages in a row. Many
templates refuse those or leave them out.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise

from k3tui.chat.base import leading_system
from k3tui.chat.messages import Message


def fit_turns(messages: Sequence[Message], takes: Callable[..., bool]) -> list[Message]:
    """The messages, changed only as far as the template needs. It `takes` some orders of roles.

    A system message for which it has no place becomes the user's. That stays where it was, since
    moving it to the start would change all of the prompt after it.
    """
    system = leading_system(messages)
    rest = list(messages[len(system) :])
    if len(system) > 1 and not takes("system", "system", "user"):
        system = [merged(system)]
    if system and not takes("system", "user"):
        system = list(map(_as_user, system))
    has_late_system = any(message.speaker == "system" for message in rest)
    if has_late_system and not takes("user", "system", "assistant", "system", "user"):
        rest = list(map(_as_user, rest))

    fitted = system + rest
    if not any(_same_turn(*pair) for pair in pairwise(fitted)) or takes("user", "user"):
        return fitted
    turns = [[fitted[0]]]
    for before, message in pairwise(fitted):
        if not _same_turn(before, message):
            turns.append([])
        turns[-1].append(message)
    return list(map(merged, turns))


def merged(messages: Sequence[Message]) -> Message:
    """The last of these messages, with the text of them all as its paragraphs."""
    return replace(messages[-1], content="\n\n".join(each.text for each in messages if each.text))


def _as_user(message: Message) -> Message:
    return replace(message, role="user") if message.speaker == "system" else message


def _same_turn(first: Message, second: Message) -> bool:
    """Whether a template that needs the user and the assistant to alternate takes these as one."""
    is_plain = first.role in ("user", "assistant") and not first.tool_calls
    return is_plain and first.role == second.role
