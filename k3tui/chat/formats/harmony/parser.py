"""Parses a Harmony reply: messages whose headers say whether they reason, answer or call."""

import re

from k3tui.chat.formats.harmony.markers import (
    CHANNEL,
    CONSTRAIN,
    END,
    FUNCTIONS,
    MARKERS,
    MESSAGE,
    REPLY_ENDS,
    START,
    TO_FUNCTION,
)
from k3tui.chat.formats.json_arguments import JsonArguments
from k3tui.chat.parser import MARKUP, Channel, Piece, ReplyParser
from k3tui.chat.tools import CallLog
from k3tui.tokenizer import Tokenizer

_RECIPIENT = re.compile(r"to=([^\s{]*)")
_LABEL = re.compile(r"[!-z|]{1,32}")  # the name of a role, channel or type, known or not
_MAX_LABELS = 2  # after one marker, as in `commentary json`
# The start of a field that is surely header, even if no <|message|> follows it.
_KNOWN = re.compile(
    r"\s*(assistant|analysis|commentary|final)?(\s*to=[^\s{]*)?(\s*json(?=\s*(\{|$)))?\s*"
)
_SPEAKERS = ("", "assistant", "user", "all")  # recipients that say nothing about a message


class _Header:
    """A header so far, as the text after each of its markers."""

    def __init__(self, marker: str) -> None:
        self._markers = [marker]
        self._fields = [""]

    def add_marker(self, marker: str) -> None:
        self._markers.append(marker)
        self._fields.append("")

    def add_text(self, text: str) -> bool:
        """Returns False if this is no header's text, so the model has left out `<|message|>`."""
        self._fields[-1] += text
        words = _RECIPIENT.sub(" ", self._fields[-1]).split()
        if words and words[-1] in ("t", "to"):
            words.pop()
        return len(words) <= _MAX_LABELS and all(map(_LABEL.fullmatch, words))

    def take_text(self) -> str:
        """Takes out the text that belongs to the message, for a header with no `<|message|>`."""
        texts = []
        for place, field in enumerate(self._fields):
            known = _KNOWN.match(field)
            assert known
            self._fields[place] = known[0]
            texts.append(field[known.end() :])
        return " ".join(filter(None, texts))

    @property
    def recipient(self) -> str:
        names = (name for field in self._fields for name in _RECIPIENT.findall(field))
        return next((name for name in names if name not in _SPEAKERS), "")

    @property
    def channel(self) -> Channel:
        for marker, field in zip(self._markers, self._fields, strict=True):
            if marker == CHANNEL:
                return "reasoning" if field.lstrip().startswith("analysis") else "answer"
        return "answer"


class HarmonyParser(ReplyParser):
    """Parses what follows `<|start|>assistant`. With no `calls`, a call is shown as text.

    A message to a function is a call, on any channel. Of the others, those on `analysis` are
    reasoning, and the rest are the answer. Messages of one kind are joined by a line break.
    """

    def __init__(self, tokenizer: Tokenizer, calls: CallLog | None) -> None:
        super().__init__(tokenizer)
        self._tokenizer = tokenizer
        self._may_call = calls is not None
        self.calls = calls or CallLog()
        # Between messages it is what has come of TO_FUNCTION, with which a header may begin.
        self._opening: str | None = ""
        self._header: _Header | None = None
        self._arguments: JsonArguments | None = None
        self._channel: Channel = "answer"
        self._has_text: set[Channel] = set()
        self._message_has_text = False

    @property
    def channel(self) -> Channel:
        return self._channel

    @property
    def in_call(self) -> bool:
        return super().in_call or bool(self._header or self._opening)

    def push(self, id_: int) -> Piece:
        marker = self.marker(id_)
        in_string = self._arguments and self._arguments.in_string
        if marker in REPLY_ENDS or (marker == END and not in_string):
            return self.end()
        if in_string or not (marker in MARKERS or self._tokenizer.is_special(id_)):
            return super().push(id_)
        self._decoder.reset()
        if self._header and marker == MESSAGE:
            return self._begin_message(self._header, "")
        if self._header and marker in (START, CHANNEL, CONSTRAIN):
            self._header.add_marker(marker)
        elif marker in (START, CHANNEL):
            piece = self.end()
            self._opening = None
            self._header = _Header(marker)
            return piece
        return MARKUP

    def push_text(self, text: str) -> Piece:
        if self._opening is not None:
            text = self._opening + text
            if len(text) < len(TO_FUNCTION) and TO_FUNCTION.startswith(text):
                self._opening = text
                return MARKUP
            self._opening = None
            if text.startswith(TO_FUNCTION):
                self._header = _Header(START)
        if self._header:
            if self._header.add_text(text):
                return MARKUP
            return self._begin_message(self._header, self._header.take_text())
        if self._arguments:
            text = self._arguments.add(text)
        return self._show(text)

    def flush(self) -> Piece:
        self._decoder.reset()
        return MARKUP

    def end(self) -> Piece:
        """Ends the current message."""
        self._decoder.reset()
        if self._header:
            piece = self._begin_message(self._header, self._header.take_text())
        else:
            piece = self._show(self._opening or "")
        self.calls.end()
        self._opening = ""
        self._arguments = None
        self._channel = "answer"
        self._message_has_text = False
        return piece

    def _begin_message(self, header: _Header, text: str) -> Piece:
        self._header = None
        recipient = header.recipient
        name = recipient.removeprefix(FUNCTIONS)
        if self._may_call and name and name != recipient:
            self.calls.begin(name)
            self._arguments = JsonArguments(self.calls)
            return self.push_text(text)
        self._channel = header.channel
        return self._show(f"to={recipient} {text}" if recipient else text)

    def _show(self, text: str) -> Piece:
        if not text:
            return MARKUP
        if not self._message_has_text and self._channel in self._has_text:
            text = "\n" + text
        self._message_has_text = True
        self._has_text.add(self._channel)
        return Piece(text, self._channel)
