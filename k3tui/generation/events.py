"""The events that the Scheduler yields."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from k3tui.chat.parser import Channel
from k3tui.chat.tools import CallDelta
from k3tui.generation.logprobs import Score
from k3tui.model import Progress, Sweep

if TYPE_CHECKING:
    from k3tui.generation.job import Job

__all__ = [
    "Event",
    "Finished",
    "Notice",
    "Progress",
    "Prompted",
    "Resting",
    "Started",
    "Sweep",
    "Token",
]

# What the finish reason `schema` means.
STUCK = "A reply was cut short: its schema left no way on, or was too intricate to follow."


@dataclass(frozen=True)
class Started:
    """A job has been given a State, in which `job.cached_tokens` positions need no computing."""

    job: Job


@dataclass(frozen=True)
class Prompted:
    """A job's prefill is complete: its State holds the logits that follow the prompt."""

    job: Job


@dataclass(frozen=True, slots=True)
class Token:
    """A generated id. `text` is the whole characters that it completes, and may be empty."""

    job: Job
    id: int
    text: str
    channel: Channel
    score: Score | None
    calls: tuple[CallDelta, ...] = ()  # what it adds to tool calls


@dataclass(frozen=True)
class Finished:
    """A job has ended. `reason` is stop, tool_calls, length, context, schema or interrupted.

    `text` and `calls` are what its last tokens had held back.
    """

    job: Job
    reason: str
    text: str = ""
    calls: tuple[CallDelta, ...] = ()


@dataclass(frozen=True)
class Resting:
    """It is time for a checkpoint: nothing will touch these jobs' States until the next event."""

    jobs: tuple[Job, ...]


@dataclass(frozen=True)
class Notice:
    """Something that the user should hear, though it is no error."""

    text: str


Event = Progress | Sweep | Started | Prompted | Token | Finished | Resting | Notice
