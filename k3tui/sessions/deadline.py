"""The time by which a session is to be answered, and when its reasoning must end to meet that."""

import time
from contextlib import suppress

from k3tui.errors import UsageError
from k3tui.units import format_moment, next_moment, parse_duration, parse_time_of_day

ANSWER_TOKENS = 500  # for which time is kept, once the reasoning has ended
_MAX_SECONDS = 365 * 86400


def parse_deadline(text: str) -> float:
    """A Unix time, from a time of day like `07:00` or a length of time like `3h`."""
    now = time.time()
    with suppress(UsageError):
        return next_moment(parse_time_of_day(text), now)
    with suppress(UsageError):
        # A bare 7 could be an hour of the day as well as seconds.
        if text.strip()[-1:].isalpha() and parse_duration(text) <= _MAX_SECONDS:
            return now + parse_duration(text)
    raise UsageError(f"{text[:40]!r} is not a time. Write it like 07:00 or 7am, or like 90m or 3h.")


def format_deadline(deadline: float) -> str:
    return format_moment(deadline - time.time())


def answer_tokens(max_tokens: int) -> int:
    """The tokens of a reply that are kept for its answer."""
    return min(ANSWER_TOKENS, max_tokens // 2)


def seconds_for_reply(deadline: float, elapsed: float, queued: int) -> float:
    """The time that a reply has left, if the prompts behind it are each to get as much in all."""
    return (elapsed + deadline - time.time()) / (1 + queued) - elapsed
