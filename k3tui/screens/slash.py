"""Slash commands: a chat's draft that names one of `COMMANDS` runs it, and is not sent."""

import difflib
import re
from collections.abc import Iterable, Mapping

from k3tui.errors import UsageError
from k3tui.screens.commands import COMMANDS, AppCommand

_BY_NAME = {command.slash: command for command in COMMANDS}
_COMMAND = re.compile(r"/([a-z-]+)(?:\s+(.*))?", re.DOTALL | re.IGNORECASE)
_AS_TEXT = "To send it as text, put a space in front."
_MISSPELT = 0.8  # how alike a word and a command's name are, from 0 to 1


def parse_command(draft: str) -> tuple[AppCommand, str] | None:
    """The command that a draft names and its argument, or None if the draft is a message.

    A message can cost hours, so one that looks like a mistyped command raises UsageError.
    """
    match = _COMMAND.fullmatch(draft)
    if not match:
        return None
    name, argument = match[1].lower(), (match[2] or "").strip()
    command = _BY_NAME.get(name)
    if command and argument and not command.argument:
        raise UsageError(f"/{name} takes nothing after it. {_AS_TEXT}")
    if command:
        return command, argument
    meant = [] if argument else [other for other in _BY_NAME if other.startswith(name)]
    meant = meant or difflib.get_close_matches(name, _BY_NAME, cutoff=_MISSPELT)
    if meant:
        names = " or ".join(f"/{each}" for each in meant)
        raise UsageError(f"There is no command /{name}. Did you mean {names}? {_AS_TEXT}")
    return None


def complete_command(draft: str, choices: Mapping[str, Iterable[str]]) -> list[str]:
    """The drafts that this one could become. `choices` has the arguments of some actions."""
    name, space, typed = draft.removeprefix("/").lower().partition(" ")
    if not space:
        found = [command for command in COMMANDS if command.slash.startswith(name)]
        return [f"/{each.slash} " if each.argument else f"/{each.slash}" for each in found]
    arguments = choices.get(_BY_NAME[name].action, ()) if name in _BY_NAME else ()
    return [f"/{name} {argument}" for argument in arguments if typed in argument.lower()]


def describe_command(draft: str) -> str:
    """What a draft that is only a command's name would do, or else nothing."""
    command = _BY_NAME.get(draft.strip().removeprefix("/"))
    if not command:
        return ""
    return f"{command.meaning} ({command.label})" if command.key else command.meaning
