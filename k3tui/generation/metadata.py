"""What a State stores beside its ids: the chat that it is in, and any unfinished job."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime
from typing import Any, NamedTuple

import msgspec

from k3tui.chat.messages import Chat, Message
from k3tui.errors import StateError, UsageError
from k3tui.generation.logprobs import Score, Scores
from k3tui.model import State
from k3tui.request.images import without_images
from k3tui.request.prompt import History, Prompt
from k3tui.request.request import Request
from k3tui.sampling import Natural


class _Metadata(msgspec.Struct, omit_defaults=True):
    reply: Natural | None = None  # the position at which the last reply began
    chat: Chat | None = None
    history: tuple[Message, ...] = ()  # the messages before that reply, for templates
    job: dict[str, Any] | None = None  # a Request's JSON, and the fields of a _JobRecord
    date: datetime | None = None  # in the prompt, which follow-ups keep


class _JobRecord(msgspec.Struct, omit_defaults=True):
    start: Natural
    prompt_end: Natural
    logits_hash: str
    seen: Natural = 0
    scores: list[tuple[int, float, tuple[tuple[int, float], ...]] | None] = []  # in version 1


class SavedJob(NamedTuple):
    """An unfinished job. Its generated ids are those of the State that follow the prompt."""

    request: Request  # with the seed that it draws with
    prompt: Prompt
    scores: Scores
    logits_hash: str
    scored: int  # the positions whose logits have been scored and passed to hooks


def history_of(state: State) -> History:
    """What a prompt that is appended to this State continues."""
    if not state.ids:
        return History()
    metadata = _read(state)
    return History(
        state.ids,
        metadata.reply,
        metadata.chat,
        metadata.history,
        state.image_features.images,
        computed=state.begun,
        date=metadata.date,
    )


def write_metadata(state: State, prompt: Prompt) -> None:
    """Records the chat that a State is now in, in place of all earlier metadata."""
    messages = without_images(prompt.messages)
    metadata = _Metadata(prompt.reply_start, prompt.chat, messages, date=prompt.date)
    state.metadata = msgspec.to_builtins(metadata)
    state.attachments = {}


@contextmanager
def holding_job(state: State, job: SavedJob) -> Iterator[None]:
    """Inside it, saving the State also saves the job."""
    before = state.metadata, state.attachments
    record = _JobRecord(job.prompt.start, len(job.prompt), job.logits_hash, job.scored)
    state.metadata = state.metadata | {"job": job.request.as_json() | msgspec.to_builtins(record)}
    state.attachments = {"scores": job.scores.data} if job.scores else {}
    try:
        yield
    finally:
        state.metadata, state.attachments = before


def saved_job(state: State) -> SavedJob | None:
    """The unfinished job that was saved with a State, if there was one."""
    metadata = _read(state)
    if not metadata.job:
        return None
    with _reading():
        request = replace(Request.from_json(metadata.job), chat=metadata.chat)
        record = msgspec.convert(metadata.job, _JobRecord)
    scores = Scores(request.logprobs or 0, state.attachments.get("scores", b""))
    for score in record.scores:
        scores.append(score and Score(*score))
    prompt = Prompt(
        state.ids[: record.prompt_end],
        metadata.reply or record.prompt_end,
        record.start,
        images=state.image_features.images,
        messages=metadata.history,
        date=metadata.date,
    )
    return SavedJob(request, prompt, scores, record.logits_hash, record.seen)


def _read(state: State) -> _Metadata:
    with _reading():
        return msgspec.convert(state.metadata, _Metadata)


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (msgspec.ValidationError, UsageError, KeyError) as error:
        raise StateError(
            f"That state's metadata is damaged ({error}). Use another, or start afresh."
        ) from None
