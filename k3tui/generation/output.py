"""Turns logits into the tokens of a reply, and keeps that reply's ids, text and scores."""

import hashlib
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, repeat
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from k3tui.chat.detokenizer import Detokenizer
from k3tui.chat.parser import Channel, ReplyParser
from k3tui.chat.tools import CallDelta
from k3tui.errors import UsageError
from k3tui.generation.constraint import constraint_of, earlier_constraint
from k3tui.generation.events import STUCK
from k3tui.generation.logprobs import Score, Scores, score_of
from k3tui.model import Floats, Model, check_ids
from k3tui.request.images import with_placeholders
from k3tui.request.prompt import Prompt
from k3tui.request.request import Request


class TokenOutput(NamedTuple):
    """The fields of a Token event, without its job."""

    id: int
    text: str
    channel: Channel
    score: Score | None
    calls: tuple[CallDelta, ...]


class FinalOutput(NamedTuple):
    """The fields of a Finished event, without its job."""

    reason: str
    text: str
    calls: tuple[CallDelta, ...]


class OutputProcessor:
    """Applies a request's sampling, grammar, thinking budget and stops to each row of logits.

    All but the scores and the hash follow from the ids alone, so a resumed job has the same text.
    `alternatives` scores the generated tokens of a request that has no `logprobs`.
    """

    def __init__(
        self,
        model: Model,
        request: Request,
        prompt: Prompt,
        seed: int,
        alternatives: int | None = None,
    ) -> None:
        if request.stop:
            model.need_tokenizer()
        if request.thinking_budget is not None and not request.chat:
            raise UsageError("A thinking budget is for a chat. Make this one, or leave it out.")
        check_ids(request.sampling.logit_bias or (), model.config)
        self._model, self._request, self._prompt = model, request, prompt
        self._stop_ids = request.stop_ids or frozenset()
        self._alternatives = alternatives if request.logprobs is None else request.logprobs

        self.seed = seed
        self.ids = list(prompt.ids)  # and then the generated ones
        self.scores = Scores(request.logprobs or 0)  # from `prompt.start` on
        self.logits_hash = ""  # a chain over the logits that each token was drawn from
        self.finish_reason = ""
        self.unsent: deque[TokenOutput | FinalOutput] = deque()
        self.answer_requested = False  # set from any thread, to close the reasoning

        self.text = self._new_detokenizer()
        self._constraint = constraint_of(model, request, prompt)
        self._stopped = False
        self._answer_ending: list[int] = []
        if prompt.format and self._stop_ids >= model.stop_ids:
            self._answer_ending = prompt.format.answer_ending()

    def _split_prompt(self) -> tuple[list[int], list[int]]:
        """The prompt's ids before the reply, and those with which the reply has begun."""
        ids = with_placeholders(self._model, self._prompt.ids, self._prompt.images)
        return ids[: self._prompt.reply_start], ids[self._prompt.reply_start :]

    def _new_detokenizer(self) -> Detokenizer:
        before, begun = self._split_prompt()
        form, tokenizer = self._prompt.format, self._model.tokenizer
        if not tokenizer:
            return Detokenizer(ReplyParser(None), hidden=())
        parser = form.parser(before) if form else ReplyParser(tokenizer)
        return Detokenizer(parser, self._stop_ids, self._request.stop, begun)

    # ---- The output so far ----

    @property
    def token_ids(self) -> list[int]:
        """`ids`, with the model's placeholder at each position of an image."""
        return with_placeholders(self._model, self.ids, self._prompt.images)

    @property
    def generated(self) -> int:
        return len(self.ids) - len(self._prompt)

    @property
    def tokens_left(self) -> int:
        """Before `max_tokens`, or the end of the model's context."""
        limit = self._model.config.context - len(self._prompt)
        if self._request.max_tokens is not None:
            limit = min(limit, self._request.max_tokens)
        return limit - self.generated

    @property
    def unsent_tokens(self) -> int:
        return sum(isinstance(output, TokenOutput) for output in self.unsent)

    def forced_ids(self) -> list[int]:
        """The next ids, as far as the grammar leaves no choice."""
        return self._constraint.forced_ids() if self._constraint else []

    # ---- Resuming ----

    def restore(self, generated: Iterable[int], scores: Scores, logits_hash: str) -> None:
        """Takes the output of an earlier run, before it has generated anything itself."""
        self.scores, self.logits_hash = scores, logits_hash
        for id_ in generated:
            self._push(id_, None)
        if self._constraint and self._constraint.failed and not self._stopped:
            self._constraint = earlier_constraint(
                self._model, self._request, self._prompt, self.ids[len(self._prompt) :]
            )

    def replay(self) -> Iterator[TokenOutput]:
        """Every generated token again."""
        text = self._new_detokenizer()
        first = len(self._prompt) - self._prompt.start
        scores = chain(self.scores.between(first, len(self.scores)), repeat(None))
        for id_, score in zip(self.ids[len(self._prompt) :], scores, strict=False):
            yield TokenOutput(id_, *text.push(id_), score, text.take_deltas())

    # ---- Prefill ----

    def score_prompt(self, rows: Iterable[Floats], position: int) -> None:
        """Scores the prompt's tokens that these rows predict, of which the first is at `position`.

        A token that was skipped, or that the request does not want scored, gets None.
        """
        if self._request.logprobs is None:
            return
        start, end = self._prompt.start, len(self._prompt)
        if not self._request.score_prompt:
            position = end
        while start + len(self.scores) < min(position, end):
            self.scores.append(None)
        for at, row in enumerate(rows, position):
            if at == start + len(self.scores) < end:
                id_ = self.ids[at]
                is_image = id_ < 0
                self.scores.append(None if is_image else score_of(row, id_, self._request.logprobs))

    # ---- Decode ----

    def advance(self, logits: Floats) -> list[int]:
        """Generates the token that follows these logits, and any after it that need no draw."""
        before = len(self.ids)
        if not self._must_answer:
            self._draw(logits)
        if self._must_answer and (form := self._prompt.format):
            closing = form.close_reasoning(self.token_ids[self._prompt.reply_start :])
            for id_ in closing[: self.tokens_left]:
                self._generate(id_, None)
        # A token that is to be scored needs its logits, so it waits, and is swept as a draft.
        while self._alternatives is None and not self._over and self._forced_id is not None:
            self._generate(self._forced_id, None)
        self.finish_if_over()
        return self.ids[before:]

    def finish_if_over(self) -> None:
        if not self._over:
            return
        held = self.text.finish()
        max_tokens = self._request.max_tokens
        if self._complete:
            self.finish_reason = "tool_calls" if self.text.calls else "stop"
        elif self._stuck:
            self.finish_reason = "schema"
            self._model.notices.append(STUCK)
        elif max_tokens is not None and self.generated >= max_tokens:
            self.finish_reason = "length"
        else:
            self.finish_reason = "context"
        self._constraint = None  # which frees its matcher
        self.unsent.append(FinalOutput(self.finish_reason, held, self.text.take_deltas()))

    def _draw(self, logits: Floats) -> None:
        if self._answer_closed and not self._over and not self._call_follows(logits):
            self._stopped = True
            return
        if self._forced_id is None:
            self.logits_hash = hashlib.sha256(self.logits_hash.encode() + logits.data).hexdigest()
        if self._over:
            return
        id_ = self._sample(logits)
        score = None if self._alternatives is None else score_of(logits, id_, self._alternatives)
        self._generate(id_, score)

    def _sample(self, logits: Floats) -> int:
        sampling, position = self._request.sampling, len(self.ids)
        adjusted = sampling.adjust(logits, self.token_ids, self._prompt.reply_start)
        allowed = self._allowed
        if allowed is not None:  # as if the vocabulary held only those ids
            return int(allowed[sampling.draw(adjusted[allowed], self.seed, position)])
        return sampling.draw(adjusted, self.seed, position)

    def _call_follows(self, logits: Floats) -> bool:
        """Whether these logits open a tool call, which a model may write with no tools declared."""
        assert self._prompt.format
        reply = [*self.ids[self._prompt.reply_start :], self._sample(logits)]
        return self._prompt.format.opens_call(reply)

    def _generate(self, id_: int, score: Score | None) -> None:
        if self._request.logprobs is not None:
            self.scores.append(score)
        self.unsent.append(self._push(id_, score))

    def _push(self, id_: int, score: Score | None) -> TokenOutput:
        self.ids.append(id_)
        text, channel = self.text.push(id_)
        self._stopped |= id_ in self._stop_ids or self.text.stopped
        if self._constraint and not self._stopped:
            self._constraint.push(id_)
        return TokenOutput(id_, text, channel, score, self.text.take_deltas())

    @property
    def _answer_closed(self) -> bool:
        """Whether it has just generated the ids after which only a call or markup can follow."""
        start = max(len(self.ids) - len(self._answer_ending), self._prompt.reply_start)
        closed = bool(self._answer_ending) and self.ids[start:] == self._answer_ending
        return closed and self.text.has_answer and self.generated > 0

    @property
    def _allowed(self) -> NDArray[np.intp] | None:
        """The ids that may come next, or None if any may."""
        return self._constraint.allowed() if self._constraint else None

    @property
    def _forced_id(self) -> int | None:
        """The next id, if the grammar allows no other."""
        allowed = self._allowed
        return int(allowed[0]) if allowed is not None and len(allowed) == 1 else None

    @property
    def _complete(self) -> bool:
        if self._answer_closed and self.tokens_left <= 0:
            return True
        return self._stopped or bool(self._constraint and self._constraint.complete)

    @property
    def _stuck(self) -> bool:
        allowed = self._allowed
        return allowed is not None and not len(allowed)

    @property
    def _over(self) -> bool:
        return self._complete or self._stuck or self.tokens_left <= 0

    @property
    def _must_answer(self) -> bool:
        """Whether the reasoning has to be closed now. A constrained call in it ends first."""
        if self._constraint and self._constraint.in_call:
            return False
        budget = self._request.thinking_budget
        spent = budget is not None and self.text.reasoning_tokens >= budget
        return (spent or self.answer_requested) and self.text.thinking and not self._over
