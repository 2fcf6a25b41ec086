"""Tool calls between `<tool_call>` tags, whatever the syntax inside the tags."""

import re
from collections.abc import Callable
from typing import Protocol

from k3tui.chat.parser import MARKUP, Channel, Piece, ReplyParser
from k3tui.chat.tools import CallLog
from k3tui.tokenizer import Tokenizer

CALL, CALL_END = "<tool_call>", "</tool_call>"

_SPELT_TAG = re.compile(f"({CALL}|{CALL_END})")


class CallBody(Protocol):
    """Parses what follows an opening tag, and writes its calls to a CallLog.

    Its methods return the text that has turned out to be no part of a call. If there is such text
    before it `has_call`, the tag was only mentioned, and all that followed it is returned.
    """

    has_call: bool

    def add_text(self, text: str) -> str: ...

    def takes(self, marker: str) -> bool:
        """Whether this control token belongs to the body here. Any other ends the body."""

    def add_marker(self, marker: str) -> str:
        """Adds a control token that it `takes`."""

    def end(self, closed: bool) -> str:
        """Finishes the body and its call. It is `closed` if the closing tag is what ends it."""


class TaggedCallParser(ReplyParser):
    """Takes tagged calls out of a reply, and gives the rest to the `inner` parser.

    The tags are known by their ids, in the reasoning as in the answer. An opening tag that no
    call follows stays text.
    """

    opening_tag = CALL

    def __init__(
        self,
        tokenizer: Tokenizer,
        inner: ReplyParser,
        calls: CallLog,
        new_body: Callable[[CallLog], CallBody],
    ) -> None:
        super().__init__(tokenizer)
        self.calls = calls
        self._inner = inner
        self._new_body = new_body
        self._body: CallBody | None = None
        self._held_tag: str | None = None  # the body's opening tag, until known as markup or text
        self._held = ""  # line breaks that end the answer so far: markup if a call comes next

    @property
    def channel(self) -> Channel:
        return "answer" if self._body else self._inner.channel

    @property
    def in_call(self) -> bool:
        return self._body is not None

    def push(self, id_: int) -> Piece:
        marker = self.marker(id_)
        if not marker:
            return self._take_text(self._decode(id_))
        self._decoder.reset()
        return self._take_marker(marker, id_)

    def push_text(self, text: str) -> Piece:
        return self._hold_line_breaks(self._inner.push_text(text))

    def flush(self) -> Piece:
        super().flush()
        piece = self._inner.flush()
        text = "" if self._body or self.calls.finished else self._held + piece.text
        self._held = ""
        return piece._replace(text=text)

    def end(self) -> Piece:
        return _joined(self._end_body(closed=False), self.flush())

    def _take_text(self, text: str) -> Piece:
        body = self._body
        return self._from_body(body, body.add_text(text)) if body else self.push_text(text)

    def _take_marker(self, marker: str, id_: int | None) -> Piece:
        """Takes a control token, or with no id, a tag that is spelt out."""
        body = self._body
        if not body:
            return self._push_marker(marker, id_)
        if body.takes(marker):
            return self._from_body(body, body.add_marker(marker))
        piece = self._end_body(closed=marker == CALL_END)
        if marker == CALL_END and body.has_call:
            return piece
        return _joined(piece, self._push_marker(marker, id_))

    def _push_marker(self, marker: str, id_: int | None) -> Piece:
        """Takes a marker that stands outside any body."""
        if marker == self.opening_tag:
            self._begin_body(marker)
            return MARKUP
        piece = self._inner.push_text(marker) if id_ is None else self._inner.push(id_)
        if piece.text or self.calls.finished:
            return self._hold_line_breaks(piece)
        line_breaks = self._held  # a stop string may join them to this token
        self._held = ""
        return Piece(line_breaks, "answer") if line_breaks else piece

    def _begin_body(self, tag: str) -> None:
        self._body = self._new_body(self.calls)
        self._held_tag = tag

    def _end_body(self, closed: bool) -> Piece:
        body = self._body
        if not body:
            return MARKUP
        self._body = None
        return self._from_body(body, body.end(closed))

    def _from_body(self, body: CallBody, text: str) -> Piece:
        """Shows the text that the body has returned, after the opening tag if that is text too."""
        if self._held_tag is not None and body.has_call:
            self._held_tag = None
            self._inner.flush()
            self._held = ""
        elif self._held_tag is not None and (text or not self._body):
            text = self._held_tag + text
            self._held_tag = None
            self._body = None
        return self.push_text(text) if text else MARKUP

    def _hold_line_breaks(self, piece: Piece) -> Piece:
        if piece.channel != "answer" or not piece.text:
            return piece
        text = self._held + piece.text
        visible = text.rstrip("\n")
        self._held = text[len(visible) :]
        return Piece(visible, "answer") if visible else MARKUP


class SpeltTagParser(TaggedCallParser):
    """Also takes tags that are ordinary text, but not in reasoning, which may only be planning."""

    _partial_tag = ""  # the end of the text so far, while it may be the start of a tag

    def push(self, id_: int) -> Piece:
        released = self._release() if self.marker(id_) else MARKUP
        return _joined(released, super().push(id_))

    def flush(self) -> Piece:
        released = MARKUP if self._body else self._release()
        return _joined(released, super().flush())

    def end(self) -> Piece:
        if self.calls.current and CALL_END.startswith(self._partial_tag):
            self._partial_tag = ""
        return _joined(self._release(), super().end())

    def _take_text(self, text: str) -> Piece:
        if self.channel == "reasoning":
            return super()._take_text(text)
        text = self._partial_tag + text
        before, bracket, after = text.rpartition("<")
        last = bracket + after
        is_partial = any(tag.startswith(last) and tag != last for tag in (CALL, CALL_END))
        self._partial_tag = last if is_partial else ""
        piece = MARKUP
        for part in filter(None, _SPELT_TAG.split(before if is_partial else text)):
            is_tag = part in (CALL, CALL_END)
            taken = self._take_marker(part, None) if is_tag else super()._take_text(part)
            piece = _joined(piece, taken)
        return piece

    def _release(self) -> Piece:
        text = self._partial_tag
        self._partial_tag = ""
        return super()._take_text(text) if text else MARKUP


def _joined(first: Piece, second: Piece) -> Piece:
    """Two pieces as one. If both have text, they are on the same channel."""
    return Piece(first.text + second.text, first.channel) if first.text else second


def one_call_a_line(call: str, parallel: bool) -> str:
    """A grammar expression for one `call`, or with `parallel` for one on each of many lines."""
    return rf'{call} ("\n" {call})*' if parallel else call
