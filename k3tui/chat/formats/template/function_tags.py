"""Parses tool calls in `<function=NAME>` and `<parameter=KEY>` tags, as Qwen3-Coder writes them.

These tags are ordinary text, which may be split anywhere between tokens.
"""

import re
from collections.abc import Sequence

from k3tui.chat.formats.tagged_calls import CALL, CALL_END
from k3tui.chat.formats.typed_arguments import TypedCallWriter
from k3tui.chat.tool_use import Json
from k3tui.chat.tools import CallLog

FUNCTION, FUNCTION_END = "<function=", "</function>"
PARAMETER, PARAMETER_END = "<parameter=", "</parameter>"

PYTHON_SPELLINGS = {"True": "true", "False": "false", "None": "null"}

# A value is not escaped, so a tag ends it only at the start of a line, or next to the tag after it.
VALUE_ENDINGS = (
    f"\n{PARAMETER_END}",
    f"\n{PARAMETER}",
    *(PARAMETER_END + gap + tag for gap in ("", "\n") for tag in (PARAMETER, FUNCTION_END)),
)
_VALUE_ENDING = re.compile("|".join(map(re.escape, VALUE_ENDINGS)))
# `</function>` may be part of a value, such as an XML file, unless the call ends there.
_POSSIBLE_ENDINGS = (*VALUE_ENDINGS, f"\n{FUNCTION_END}\n", f"{FUNCTION_END}\n")
_MAX_ENDING = max(map(len, _POSSIBLE_ENDINGS))

_CLOSING_TAGS = (PARAMETER_END, FUNCTION_END)
_TAG = re.compile(rf"\s*(?:({FUNCTION}|{PARAMETER})([^>\n]+)>|{PARAMETER_END}|{FUNCTION_END})")
_UNFINISHED_TAG = re.compile(rf"({FUNCTION}|{PARAMETER})[^>\n]*")
_WORD = re.compile(r"\s*\S[^<\s]*")


class FunctionTagBody:
    """A CallBody of a function's tag and its parameters, made into JSON.

    Inside a value, every marker is text. So is a `</tool_call>` that follows no closing tag, unless
    the reply ends or another call opens before the value has ended.
    """

    def __init__(self, calls: CallLog, tools: Sequence[Json]) -> None:
        self.has_call = False
        self._writer = TypedCallWriter(calls, tools, PYTHON_SPELLINGS)
        self._held = ""  # text that may be the start of a tag
        self._in_value = False
        self._at_value_start = False
        self._closed_at: int | None = None  # where the held part of a value has `</tool_call>`

    def add_text(self, text: str) -> str:
        self._held += text
        shown = ""
        while not self._in_value or self._read_value():
            tag = _TAG.match(self._held)
            if tag and (self.has_call or tag[1] == FUNCTION):
                self._read_tag(tag)
            elif _may_begin_tag(self._held.lstrip()):
                break
            elif self.has_call:
                word = _WORD.match(self._held)
                assert word
                shown += self._take(word.end())
            else:
                return self._take()
        return shown

    def takes(self, marker: str) -> bool:
        if marker in (CALL, CALL_END) and self._held.strip() in _CLOSING_TAGS:
            return False
        return self._in_value and (marker != CALL or self._closed_at is None)

    def add_marker(self, marker: str) -> str:
        if marker == CALL_END and self._closed_at is None:
            self._closed_at = len(self._held)
        return self.add_text(marker)

    def end(self, closed: bool) -> str:
        if not self.has_call:
            return self._take()
        if self._in_value:
            rest = self._take(self._closed_at)
            self._held = self._held.removeprefix(CALL_END)
            if rest.strip() not in ("", *_CLOSING_TAGS):
                self._add_to_value(rest)
            self._writer.end_value()
        self._writer.end_call()
        return self._take().rstrip()

    def _read_tag(self, tag: re.Match[str]) -> None:
        self._take(tag.end())
        if tag[1] == FUNCTION:
            self.has_call = True
            self._writer.begin_call(tag[2])
        elif tag[1] == PARAMETER:
            self._in_value = True
            self._at_value_start = True
            self._writer.begin_value(tag[2])

    def _read_value(self) -> bool:
        """Passes on the held text that is part of the value, and says whether that has ended."""
        ending = _VALUE_ENDING.search(self._held)
        if ending:
            self._add_to_value(self._take(ending.start()))
            self._writer.end_value()
            self._in_value = False
            self._closed_at = None
        elif self._closed_at is None:
            self._add_to_value(self._take(_before_possible_ending(self._held)))
        return bool(ending)

    def _add_to_value(self, text: str) -> None:
        if text and self._at_value_start:
            self._at_value_start = False
            text = text.removeprefix("\n")
        self._writer.add_to_value(text)

    def _take(self, count: int | None = None) -> str:
        """Takes so many characters of the held text, or all of it."""
        taken = self._held[:count]
        self._held = self._held[len(taken) :]
        return taken


def _may_begin_tag(text: str) -> bool:
    begins = any(tag.startswith(text) for tag in (FUNCTION, PARAMETER, *_CLOSING_TAGS))
    return begins or bool(_UNFINISHED_TAG.fullmatch(text))


def _before_possible_ending(text: str) -> int:
    """The length of a value's text, without any last part that may begin the value's ending."""
    for place in range(max(len(text) - _MAX_ENDING, 0), len(text)):
        if any(ending.startswith(text[place:]) for ending in _POSSIBLE_ENDINGS):
            return place
    return len(text)
