"""Parses tool calls that are JSON objects, such as `{"name": "add", "arguments": {"a": 1}}`."""

import re
from collections.abc import Callable, Sequence

import msgspec

from k3tui.chat.formats.json_arguments import JsonScanner
from k3tui.chat.tools import CallLog, json_text

_BEFORE_ARGUMENTS = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?'
    r'"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)'
)
_AFTER_ARGUMENTS = re.compile(r'(\s*,\s*"(type|id)"\s*:\s*"[^"]*")*[\s,]*\}?')

# Takes text, and returns that which is no part of a call, and that which the next state takes.
_State = Callable[[str], tuple[str, str]]


class JsonCallBody:
    """A CallBody of one or more objects. A call's arguments stream if its name stands before them.

    The objects may stand in a list, and after one of the `spelt_tags`, which are ordinary text.
    A call is finished only by what follows its object: usually the closing tag or bracket.
    """

    def __init__(self, calls: CallLog, spelt_tags: Sequence[str] = ()) -> None:
        self.has_call = False
        self._calls = calls
        self._openings = [tag + bracket for tag in ("", *spelt_tags) for bracket in ("", "[")]
        self._in_list = False
        self._state: _State = self._between_objects
        self._scanner = JsonScanner()
        self._gap = ""  # what precedes the current object: markup if that is a call
        self._held = ""  # the current object's text, except for any that was streamed

    @property
    def in_object(self) -> bool:
        return self._state not in (self._between_objects, self._after_list)

    def add_text(self, text: str) -> str:
        shown = ""
        while text and not self._calls.at_limit:
            other, text = self._state(text)
            shown += other
            if shown and not self.has_call:
                return shown + self._take_gap() + text
        return shown

    def takes(self, marker: str) -> bool:
        return self._scanner.in_string

    def add_marker(self, marker: str) -> str:
        return self.add_text(marker)

    def end(self, closed: bool) -> str:
        text = ""
        if self._state == self._in_object:
            text = self._end_object()
        elif self._state == self._after_arguments:
            text = self._end_streamed_object()
        self._calls.end()
        gap = self._take_gap()
        if not self.has_call or (gap.strip() and not self._calls.at_limit):
            text += gap
        return text

    # ---- States ----

    def _between_objects(self, text: str) -> tuple[str, str]:
        if text.strip():
            self._calls.end()
        if self._calls.at_limit:
            return "", ""
        if self._in_list:
            text = text.lstrip("}")  # Granite often closes a call twice
            if text.lstrip().startswith("]"):
                self._gap = ""
                self._enter(self._after_list)
                return "", text.partition("]")[2]
        gap, brace, rest = text.partition("{")
        self._gap += gap
        if brace:
            self._enter(self._in_object)
        if not self._gap_may_be_markup(whole=bool(brace)):
            words = self._gap.rstrip()
            self._gap = self._gap.removeprefix(words)
            return words, brace + rest
        return "", brace + rest

    def _in_object(self, text: str) -> tuple[str, str]:
        inside, rest = self._scanner.split(text)
        self._held += inside
        head = _BEFORE_ARGUMENTS.match(self._held)
        if head:
            arguments = self._held[head.end() :]
            self._begin_call(head[1])
            self._enter(self._in_arguments)
            return "", arguments + rest
        if self._scanner.closed or self._scanner.malformed:
            return self._end_object(), rest
        return "", ""

    def _in_arguments(self, text: str) -> tuple[str, str]:
        inside, rest = self._scanner.split(text)
        self._calls.add(inside)
        if self._scanner.closed:
            self._enter(self._after_arguments)
            self._scanner.split("{")  # the call's own brace is still open
        return "", rest

    def _after_arguments(self, text: str) -> tuple[str, str]:
        tail = self._held + text
        if tail.lstrip()[:1] not in ("", ",", "}"):  # the model has left out the last brace
            self._enter(self._between_objects)
            return "", tail
        inside, rest = self._scanner.split(text)
        self._held += inside
        if self._scanner.closed or self._scanner.malformed:
            return self._end_streamed_object(), rest
        return "", ""

    def _after_list(self, text: str) -> tuple[str, str]:
        return text, ""

    def _gap_may_be_markup(self, whole: bool) -> bool:
        gap = self._gap.strip()
        if self.has_call:
            return gap in ("", ",")
        if gap.endswith("["):
            gap = gap[:-1].rstrip() + "["
        return gap in self._openings if whole else any(x.startswith(gap) for x in self._openings)

    def _enter(self, state: _State) -> None:
        self._state = state
        self._scanner = JsonScanner()
        self._held = ""

    # ---- Objects ----

    def _begin_call(self, name: str) -> None:
        self._calls.begin(name)
        self._in_list |= "[" in self._gap
        self.has_call = True
        self._gap = ""

    def _end_object(self) -> str:
        """Makes a call of an object that was not streamed, and returns what is left of its text."""
        text = self._held
        self._enter(self._between_objects)
        try:
            name, arguments, others = _parse_call(text)
        except (ValueError, RecursionError):
            return self._take_gap() + text
        self._begin_call(name)
        self._calls.add(arguments)
        return others

    def _end_streamed_object(self) -> str:
        """Returns what followed the arguments, unless that is only the usual end of a call."""
        text = self._held
        self._enter(self._between_objects)
        return "" if _AFTER_ARGUMENTS.fullmatch(text) else text

    def _take_gap(self) -> str:
        gap = self._gap
        self._gap = ""
        return gap


def _parse_call(text: str) -> tuple[str, str, str]:
    """An object's name, arguments and unknown members. It is a ValueError if it is no call."""
    decoded = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
    members = {key: bytes(raw).decode() for key, raw in decoded.items()}
    name = msgspec.json.decode(members.pop("name", '""'), type=str)
    arguments = members.pop("arguments", "") or members.pop("parameters", "")
    others = [f"{json_text(k)}: {value}" for k, value in members.items() if k not in ("type", "id")]
    if not name or (others and not arguments):
        raise ValueError
    if arguments.startswith('"'):  # JSON inside a string, as OpenAI's API has it
        arguments = msgspec.json.decode(arguments)
    return name, arguments, ", ".join(others)
