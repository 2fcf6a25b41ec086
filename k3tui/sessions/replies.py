"""A reply that is being generated: storing its tokens, and saying how far it has come."""

import time
from dataclasses import replace

from k3tui.generation.events import Finished, Token
from k3tui.generation.job import Job
from k3tui.scheduler.progress import JobProgress
from k3tui.scheduler.scheduler import Scheduler
from k3tui.sessions.deadline import answer_tokens, seconds_for_reply
from k3tui.sessions.session import Session
from k3tui.sessions.turns import StoredToken, Turn
from k3tui.units import plural

LONG_SECONDS = 20  # after which the user may well have turned to something else
_SHORT_REPLY = 50  # tokens


class Recorder:
    """Stores what a job generates as a turn's reply."""

    def __init__(self, session: Session, turn: Turn, job: Job) -> None:
        self.session = session
        self.turn = turn
        self.job = job
        self._held: list[Token] = []  # their text may be the start of a stop string
        self._seconds: list[float | None] = []  # that each of those took
        self._last_token_at: float | None = None

    def record(self, event: Token | Finished) -> list[Token]:
        """Returns the tokens that are now committed, and so may be shown.

        After Finished, the last of them has the text that was held back.
        """
        job, held = self.job, self._held
        if isinstance(event, Token):
            held.append(event)
            self._time_token()
            return [] if job.held_text or job.finish_reason else self._store("")
        if held:
            held[-1] = replace(held[-1], text=held[-1].text + event.text + job.held_text)
        stored = self._store(event.reason)
        self.session.finish(event.reason, self.turn)
        return stored

    def _time_token(self) -> None:
        """Times it from the token before. The first has none, and its time is the prefill's."""
        earlier, self._last_token_at = self._last_token_at, time.monotonic()
        self._seconds.append(None if earlier is None else self._last_token_at - earlier)

    def _store(self, reason: str) -> list[Token]:
        tokens, times = self._held, self._seconds
        self._held, self._seconds = [], []
        for token, seconds in zip(tokens, times, strict=True):
            # In the same commit as the last token, so that a kill cannot reopen a finished reply.
            finish = "stop" if reason == "stop" and token is tokens[-1] else ""
            stored = StoredToken(token.id, token.text, token.channel, token.score)
            self.session.append(stored, finish, self.turn, seconds)
        return tokens


class Reply(Recorder):
    """A pending reply whose job has been submitted to a Scheduler."""

    def __init__(self, session: Session, turn: Turn, job: Job, scheduler: Scheduler) -> None:
        super().__init__(session, turn, job)
        self._scheduler = scheduler
        self._earlier = len(turn.tokens)  # generated before this job
        self._limit = self._earlier + job.tokens_left
        self._long = False
        self.answer_requested = False

    @property
    def progress(self) -> JobProgress:
        """Its progress towards its token limit."""
        return self._scheduler.progress(self.job)

    @property
    def shown_progress(self) -> JobProgress:
        """The whole reply's progress. It hides a chat's limit, which is seldom reached."""
        progress = self.progress
        limit = None if self.turn.setup.chat or progress.to_decode is None else self._limit
        return replace(progress, decoded=self._earlier + progress.decoded, to_decode=limit)

    @property
    def long(self) -> bool:
        """Whether it has taken long, or is likely to. Once it is true, it stays true."""
        progress = self.progress
        decoding = min(self.job.tokens_left, _SHORT_REPLY) * progress.seconds_per_token
        self._long |= progress.elapsed + progress.prefill_seconds + decoding > LONG_SECONDS
        return self._long

    def answer_now(self) -> None:
        self.answer_requested = True
        self.job.answer_now()

    def meet_deadline(self) -> None:
        """Ends the reasoning once the answer needs the rest of the time, or of the token limit."""
        deadline = self.session.deadline
        if deadline is None or self.answer_requested or self.turn.answer:
            return
        progress, tokens = self.progress, answer_tokens(self._limit)
        left = seconds_for_reply(deadline, progress.elapsed, len(self.session.queue))
        needed = progress.prefill_seconds + tokens * progress.seconds_per_token
        if left <= needed or self.job.tokens_left <= tokens:
            self.answer_now()

    def replay_notice(self) -> str:
        """Once its job has started: a notice, if earlier positions must be computed again."""
        prompt, state = self.job.prompt, self.job.state
        assert state
        earlier = (
            len(prompt) if self.turn.tokens else prompt.reply_start - len(self.turn.prompt_ids)
        )
        if state.begun >= earlier - 1:  # the last token that was drawn has never been computed
            return ""
        replayed = plural(len(prompt) - state.begun, "position")
        source = f"the nearest saved state, at {state.begun:,}" if state.begun else "the start"
        return f"Replaying {replayed} from {source}. The text is all here."

    def __str__(self) -> str:
        """Its progress in a few words."""
        progress, count = self.progress, len(self.turn.tokens)
        if progress.status_before_decode:
            return progress.status_before_decode
        if self.turn.setup.chat:
            return f"{'reasoning' if self.turn.thinking else 'decoding'}, {plural(count, 'token')}"
        return f"{count:,} of {plural(self._limit, 'token')}"
