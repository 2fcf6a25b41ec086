"""The items of `choices` in OpenAI's responses and chunks, made from jobs' events.

Their lists of log-probabilities are iterators, which make each entry as it is written.
"""

import codecs
from abc import ABC, abstractmethod
from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from k3tui.chat.tools import CallDelta
from k3tui.generation.events import STUCK, Finished, Token
from k3tui.generation.logprobs import Score
from k3tui.server.bodies import Json
from k3tui.server.relay import JobStream, OutputEvent


class Choice(ABC):
    def __init__(self, index: int, stream: JobStream) -> None:
        self._index = index
        self._job = stream.job
        self._log = stream.log
        self._wants_logprobs = stream.job.request.logprobs is not None

    @abstractmethod
    def delta(self, places: range) -> Json:
        """The choice in a chunk, with what the events at these places add. There may be none."""

    def whole(self) -> Json:
        """The choice in a response that is not streamed."""
        return self.delta(range(len(self._log)))

    def _item(self, events: Sequence[OutputEvent], logprobs: Json | None, **content: Any) -> Json:
        reason = events[-1].reason if events and isinstance(events[-1], Finished) else None
        item = {"index": self._index, **content, "logprobs": logprobs, "finish_reason": reason}
        if reason in ("context", "schema"):  # clients accept only OpenAI's reasons
            item["finish_reason"] = "length"
        if reason == "schema":
            item["error"] = {"message": STUCK}
        return item

    def _token_bytes(self, id_: int) -> bytes:
        tokenizer = self._job.model.tokenizer
        return tokenizer.token_bytes(id_) if tokenizer else f" {id_}".encode()

    def _token_text(self, id_: int) -> str:
        return self._token_bytes(id_).decode(errors="replace")


class ChatChoice(Choice):
    _role_sent = False

    def delta(self, places: range) -> Json:
        events = self._log.events[places.start : places.stop]
        delta: Json = {}
        if not self._role_sent:
            delta = {"role": "assistant", "content": ""}
            self._role_sent = True
        parts = {
            "content": _text(events, "answer"),
            "reasoning_content": _text(events, "reasoning"),
            "tool_calls": [_call_delta(call) for event in events for call in event.calls],
        }
        delta |= {name: part for name, part in parts.items() if part}
        return self._item(events, self._logprobs(places), delta=delta)

    def whole(self) -> Json:
        job = self._job
        message: Json = {"role": "assistant", "content": job.text}
        if job.reasoning:
            message["reasoning_content"] = job.reasoning
        if job.tool_calls:
            message["content"] = job.text or None
            message["tool_calls"] = [call.as_json() for call in job.tool_calls]
        return self._item(self._log.events, self._logprobs(range(len(self._log))), message=message)

    def _logprobs(self, places: range) -> Json | None:
        if not self._wants_logprobs:
            return None
        scores = self._log.scores.between(places.start, places.stop)
        return {"content": map(self._scored_entry, filter(None, scores))}

    def _scored_entry(self, score: Score) -> Json:
        top = [self._entry(*alternative) for alternative in score.alternatives]
        return self._entry(score.id, score.logprob) | {"top_logprobs": top}

    def _entry(self, id_: int, logprob: float) -> Json:
        token_bytes = list(self._token_bytes(id_))
        return {"token": self._token_text(id_), "logprob": logprob, "bytes": token_bytes}


class TextChoice(Choice):
    """A token's `text_offset` is the place in `text` of the character that it begins in.

    A token that adds nothing to the end of `text`, as after a stop string, has that text's length.
    So a stream holds back the log-probabilities of any token whose text is held back.
    """

    def __init__(self, index: int, stream: JobStream, echo: bool) -> None:
        super().__init__(index, stream)
        self._echo = echo
        self._length = 0  # of the text so far
        self._counter = _CharacterCounter(0)
        self._offsets = array("q")  # of the generated tokens
        self._reported = 0  # how many of those have had their log-probabilities sent

    def delta(self, places: range) -> Json:
        events = self._log.events[places.start : places.stop]
        text = _text(events, "answer")
        echoed: list[int] = []
        if events and places.start == 0:  # by now, the prompt has its scores
            if self._echo:
                echoed = self._job.prompt_ids
            text = self._begin(echoed, text)
        self._length += len(text)
        logprobs = self._logprobs(echoed, events) if self._wants_logprobs else None
        return self._item(events, logprobs, text=text)

    def _begin(self, echoed: list[int], text: str) -> str:
        """Puts the echoed ids' text in front of the reply's first, and counts on from its end."""
        prompt = bytearray()
        for id_ in echoed:
            prompt += self._token_bytes(id_)
        before = prompt.decode(errors="replace")
        self._counter = _CharacterCounter(len(before))
        if not self._job.model.tokenizer:  # a reply's first number has no space in front
            if not echoed:
                self._counter = _CharacterCounter(-1)
            elif text:
                before += " "
        return before + text

    def _logprobs(self, echoed: list[int], events: Sequence[OutputEvent]) -> Json:
        for event in events:
            if isinstance(event, Token):
                shown = self._token_bytes(event.id) if event.channel == "answer" else b""
                self._offsets.append(max(self._counter.place_of(shown), 0))
        start = self._reported
        if events and isinstance(events[-1], Finished):
            end = len(self._offsets)
        else:
            end = bisect_right(self._offsets, self._length)
        self._reported = end

        def scores() -> Iterator[Score | None]:
            if echoed:
                yield from self._job.iter_prompt_scores()
            yield from self._log.scores.between(start, end)

        generated = [each.id for each in self._log.events[start:end] if isinstance(each, Token)]
        offsets = chain(
            map(_CharacterCounter(0).place_of, map(self._token_bytes, echoed)),
            [min(offset, self._length) for offset in self._offsets[start:end]],
        )
        return {
            "tokens": map(self._token_text, chain(echoed, generated)),
            "token_logprobs": (score.logprob if score else None for score in scores()),
            "top_logprobs": (self._top_logprobs(score) if score else None for score in scores()),
            "text_offset": offsets,
        }

    def _top_logprobs(self, score: Score) -> Json:
        """A token and its alternatives by their text. Of several with one, the likeliest stays."""
        entries = [(score.id, score.logprob), *reversed(score.alternatives)]
        return {self._token_text(id_): logprob for id_, logprob in entries}


class _CharacterCounter:
    """Follows tokens through their text, in which a character may take several of them."""

    def __init__(self, start: int) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._complete = start  # characters

    def place_of(self, token: bytes) -> int:
        """Takes the next token, and returns the place of the character that has its first byte."""
        self._complete += len(self._decoder.decode(token[:1]))
        unfinished, _ = self._decoder.getstate()
        place = self._complete - 1 if token and not unfinished else self._complete
        self._complete += len(self._decoder.decode(token[1:]))
        return place


def _text(events: Sequence[OutputEvent], channel: str) -> str:
    """The text that events add to a channel. That of Finished belongs to the answer."""
    return "".join(each.text for each in events if getattr(each, "channel", "answer") == channel)


def _call_delta(call: CallDelta) -> Json:
    if not call.name:
        return {"index": call.number, "function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {"index": call.number, "id": call.id, "type": "function", "function": function}
