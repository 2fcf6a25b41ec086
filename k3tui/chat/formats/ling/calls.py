"""Ling's tool calls: a name, then keys and values between markers. Strings are not quoted."""

import re
from collections.abc import Iterator, Sequence
from functools import partial

import msgspec

from k3tui.chat.formats.keyed_arguments import (
    KeySyntax,
    TypedValues,
    UnkeyableSchemaError,
    arguments_grammar,
)
from k3tui.chat.formats.tagged_calls import CALL, CALL_END, one_call_a_line
from k3tui.chat.formats.typed_arguments import TypedCallWriter, bare_values
from k3tui.chat.grammar import FunctionSchemas, Grammar, either, literal
from k3tui.chat.tool_use import Json, check_json
from k3tui.chat.tools import CallLog, ToolCall, json_text
from k3tui.errors import UsageError

KEY, KEY_END, VALUE, VALUE_END = "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"

_NEXT_MARKER = {"": KEY, KEY: KEY_END, KEY_END: VALUE, VALUE: VALUE_END, VALUE_END: KEY}
_UNDECLARED_NAME = re.compile(r"\n*\w[\w.:/-]*\s*", re.ASCII)  # as opposed to a tag's mention
_KEYS = KeySyntax(literal, any_key=r"/\S(.*\S)?/")


def keys_and_values(call: ToolCall) -> Iterator[tuple[str, str]]:
    """A call's arguments as Ling writes them: strings as they are, and other values as JSON."""
    try:
        arguments = msgspec.json.decode(call.arguments.strip() or "{}", type=Json)
    except (ValueError, RecursionError):
        raise UsageError(
            f"The arguments of the call of {call.name[:40]!r} are not a JSON object, and Ling "
            "takes them one by one. Correct them."
        ) from None
    check_json("A call", arguments)
    for key, value in arguments.items():
        yield key, value if isinstance(value, str) else json_text(value)


def ling_call_grammar(grammar: Grammar, functions: FunctionSchemas, parallel: bool) -> str:
    """An expression for one call, or with `parallel` for one or more."""
    marker = grammar.marker

    def argument(key: str, values: TypedValues) -> str:
        value = f"{marker(VALUE)} {either(body for _, body in values)} {marker(VALUE_END)}"
        # Ling's system prompt has a line break after each value, and its history after the last.
        return rf'({marker(KEY)} {key} {marker(KEY_END)} "\n" {value} "\n"?)'

    choices = []
    for name, schema in functions.items():
        try:
            own_values = partial(bare_values, grammar, schema)
            listed: Json = {"properties": {}} | schema
            arguments = arguments_grammar(grammar, listed, _KEYS, argument, own_values)
        except UnkeyableSchemaError:
            raise UsageError(
                f"Ling writes arguments one by one, and strings bare, so a call of {name[:64]!r} "
                "cannot be held to its schema. Make that an object whose properties each have a "
                "type; or leave tool_choice at auto, without strict or a response_format."
            ) from None
        choices.append(rf'{literal(name)} "\n" {arguments} "\n"?')
    call = grammar.rule(f"{marker(CALL)} {either(choices)} {marker(CALL_END)}")
    return one_call_a_line(call, parallel)


class LingCallBody:
    """A CallBody of a name, keys and values, made into JSON. Only a schema tells 12 from "12".

    Inside a value, every marker but the value's end is text. A `</tool_call>` there is text too,
    unless the reply ends or another call opens before the value has ended.
    """

    def __init__(self, calls: CallLog, tools: Sequence[Json]) -> None:
        self.has_call = False
        self._writer = TypedCallWriter(calls, tools)
        self._key = ""
        self._last_marker = ""
        self._held = ""  # the text since that marker, unless it was streamed or returned
        self._from_closing_tag = ""  # a value's text from a `</tool_call>` on

    def add_text(self, text: str) -> str:
        if self._from_closing_tag:
            self._from_closing_tag += text
        elif self._last_marker == VALUE:
            self._writer.add_to_value(text)
        else:
            self._held += text
            if not self._may_be_markup():
                return self._take_held()
        return ""

    def takes(self, marker: str) -> bool:
        if self._last_marker == VALUE:
            return not (marker == CALL and self._from_closing_tag)
        if not self.has_call:
            return marker == KEY and self._is_name(self._held)
        return marker in _NEXT_MARKER

    def add_marker(self, marker: str) -> str:
        if marker == CALL_END:
            self._from_closing_tag += marker
            return ""
        if marker != _NEXT_MARKER[self._last_marker]:  # a marker that is out of its place is text
            return self.add_text(marker)

        if marker == KEY and (not self.has_call or self._held.strip() in self._writer.schemas):
            self._begin_call()
        elif marker == KEY_END:
            self._key = self._take_held().strip()
        elif marker == VALUE:
            self._writer.begin_value(self._key)
        elif marker == VALUE_END:
            self._writer.add_to_value(self._from_closing_tag)
            self._from_closing_tag = ""
            self._writer.end_value()
        self._last_marker = marker
        return self._take_words()

    def end(self, closed: bool) -> str:
        text = ""
        if not self.has_call:
            declared = self._held.strip() in self._writer.schemas
            if not declared and not (closed and self._is_name(self._held)):
                return self._held
            self._begin_call()
        elif self._last_marker == VALUE:
            self._writer.end_value()
            self._held = self._from_closing_tag.removeprefix(CALL_END)
        elif self._last_marker == KEY_END:  # a key with no value
            text = self._key
        self._writer.end_call()
        return text + self._take_words()

    def _is_name(self, text: str) -> bool:
        return text.strip() in self._writer.schemas or bool(_UNDECLARED_NAME.fullmatch(text))

    def _may_be_markup(self) -> bool:
        """Whether the held text is a key, white space, or perhaps the start of a call's name."""
        if self._last_marker == KEY or (not self.has_call and self._is_name(self._held)):
            return True
        return any(name.startswith(self._held.strip()) for name in self._writer.schemas)

    def _take_held(self) -> str:
        held = self._held
        self._held = ""
        return held

    def _take_words(self) -> str:
        """Takes the held text, and returns it unless it is only white space."""
        held = self._take_held()
        return held if held.strip() else ""

    def _begin_call(self) -> None:
        self.has_call = True
        self._writer.begin_call(self._take_held().strip())
