"""The rows of sessions.db as typed values. Nothing that is read from it is taken on trust."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any, NamedTuple, TypeVar, overload

import msgspec
from msgspec import Meta

from k3tui.chat.parser import Channel
from k3tui.config import Settings
from k3tui.errors import UsageError
from k3tui.generation.logprobs import Score
from k3tui.images.image import Image
from k3tui.request.request import Request
from k3tui.sampling import Sampling
from k3tui.sessions.database import Database
from k3tui.sessions.turns import ModelUsage, Queued, Setup, StoredToken, Turn

Row = TypeVar("Row")
Natural = Annotated[int, Meta(ge=0, lt=1 << 31)]
Logprob = Annotated[float, Meta(le=0)]

_IDS = msgspec.json.Decoder(list[int])  # an image's are below zero
_IMAGES = msgspec.json.Decoder(list[tuple[str, int | None, str]])
_ALTERNATIVES = msgspec.json.Decoder(tuple[tuple[Natural, Logprob], ...])
_SAMPLINGS = msgspec.json.Decoder(list[tuple[Natural, Sampling]])
_OBJECT = msgspec.json.Decoder(dict[str, Any])
_PAGE = 1000  # tokens in memory at once


class SessionRow(NamedTuple):
    title: str
    model: bytes
    fingerprint: str
    identity: str
    head: int | None
    draft: str
    settings: str
    deadline: Annotated[float, Meta(ge=0, le=1e11)] | None


class _TurnRow(NamedTuple):
    parent: int | None
    prompt: str
    prompt_ids: str
    setup: str
    vocabulary: str
    seed: Annotated[str, Meta(pattern=r"^[0-9]{1,20}$")]
    finish: str
    kept: Natural | None
    samplings: str
    attached: Natural
    images: str
    fingerprint: str
    dropped: Natural


class _UsageRow(NamedTuple):
    model: bytes
    tokens: Natural
    timed: Natural
    seconds: Annotated[float, Meta(ge=0, le=1e11)]


class _QueueRow(NamedTuple):
    id: int
    text: str
    attached: str
    images: str
    refusal: str


class _TokenRow(NamedTuple):
    id: Natural
    text: str
    channel: Channel
    logprob: Logprob | None
    alternatives: str | None

    def as_token(self) -> StoredToken:
        if self.logprob is None or self.alternatives is None:
            return StoredToken(self.id, self.text, self.channel)
        score = Score(self.id, self.logprob, _ALTERNATIVES.decode(self.alternatives))
        return StoredToken(self.id, self.text, self.channel, score)


class Rows:
    """Reads and checks the rows of one session."""

    def __init__(self, database: Database, session: int) -> None:
        self._database = database
        self._session = session

    def damage(self, what: str) -> UsageError:
        return UsageError(
            f"Session {self._session} in {self._database.path} is damaged: {what}. The others "
            f"still work, and `k3tui sessions delete number:{self._session}` removes this one."
        )

    @contextmanager
    def _checking(self, what: str) -> Iterator[None]:
        try:
            yield
        except (msgspec.MsgspecError, UsageError, LookupError, TypeError) as error:
            raise self.damage(f"{what} cannot be read ({error})") from None

    def _select(self, kind: type[Row], source: str, *values: object) -> list[Row]:
        columns = ", ".join(kind.__annotations__)
        found = self._database.query(f"SELECT {columns} FROM {source}", *values)
        return msgspec.convert(found, list[kind], builtin_types=[bytes])  # type: ignore[valid-type]

    def session(self) -> SessionRow:
        with self._checking("its description"):
            found = self._select(SessionRow, "sessions WHERE id = ?", self._session)
        if not found:
            raise UsageError(f"There is no session {self._session}. `k3tui sessions` lists them.")
        return found[0]

    def settings(self, stored: str) -> dict[str, Any]:
        with self._checking("its settings"):
            settings = _OBJECT.decode(stored)
            Settings().changed(settings)
        return settings

    def queue(self) -> list[Queued]:
        with self._checking("a queued prompt"):
            rows = self._select(_QueueRow, "queue WHERE session = ? ORDER BY id", self._session)
            return [Queued(*row[:3], self._images(row.images), row.refusal) for row in rows]

    def _images(self, listed: str) -> list[Image]:
        statement = "SELECT data FROM images WHERE session = ? AND sha256 = ?"
        images = []
        for digest, max_tokens, name in _IMAGES.decode(listed):
            data = self._database.query(statement, self._session, digest)[0][0]
            image = Image(data, max_tokens, name)
            if image.digest != digest:
                raise LookupError(f"{name} does not match its sum")
            images.append(image)
        return images

    def pending_replies(self) -> dict[int, Request]:
        statement = "SELECT id, due FROM turns WHERE session = ? AND due NOT NULL ORDER BY id"
        found = self._database.query(statement, self._session)
        with self._checking("an unfinished reply"):
            return {id_: Request.from_json(_OBJECT.decode(due)) for id_, due in found}

    def parents(self) -> dict[int, int | None]:
        """Each turn's parent, oldest turn first. Parents are older, so there is no cycle."""
        parents: dict[int, int | None] = {}
        statement = "SELECT id, parent FROM turns WHERE session = ? ORDER BY id"
        for id_, parent in self._database.query(statement, self._session):
            if parent is not None and parent not in parents:
                raise self.damage(f"turn {id_} follows no earlier turn")
            parents[id_] = parent
        return parents

    def turn(self, id_: int) -> Turn:
        count = self._database.query("SELECT count(*) FROM tokens WHERE turn = ?", id_)[0][0]
        with self._checking(f"turn {id_}"):
            (row,) = self._select(_TurnRow, "turns WHERE id = ?", id_)
            ids = _IDS.decode(row.prompt_ids)
            setup = msgspec.json.decode(row.setup, type=Setup)
            samplings = _SAMPLINGS.decode(row.samplings)
            images = self._images(row.images)
            usage = self._select(_UsageRow, "usage WHERE turn = ? ORDER BY place", id_)
            if min(ids, default=0) < 0 and not images and row.kept is None:
                raise LookupError("it has an id below zero")
        return Turn(
            parent=row.parent,
            prompt=row.prompt,
            prompt_ids=ids,
            setup=setup,
            vocabulary=row.vocabulary,
            seed=int(row.seed),
            tokens=StoredTokens(self, id_, count),
            finish=row.finish,
            id=id_,
            kept=row.kept,
            samplings=samplings,
            attached=row.attached,
            images=images,
            fingerprint=row.fingerprint,
            dropped=row.dropped,
            usage=[ModelUsage(os.fsdecode(part.model), *part[1:]) for part in usage],
        )

    def tokens(self, turn: int, start: int, end: int) -> list[StoredToken]:
        source = "tokens WHERE turn = ? AND place >= ? AND place < ? ORDER BY place"
        with self._checking(f"a token of turn {turn}"):
            tokens = [row.as_token() for row in self._select(_TokenRow, source, turn, start, end)]
        if len(tokens) != end - start:
            raise self.damage(f"turn {turn} lacks a token")
        return tokens


class StoredTokens(Sequence[StoredToken]):
    """A reply's tokens, read when they are wanted: with its alternatives, each takes 1 kB."""

    def __init__(self, rows: Rows, turn: int, count: int) -> None:
        self._rows = rows
        self._turn = turn
        self._count = count

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[StoredToken]:
        for start in range(0, self._count, _PAGE):
            yield from self[start : start + _PAGE]

    @overload
    def __getitem__(self, place: int) -> StoredToken: ...
    @overload
    def __getitem__(self, place: slice) -> list[StoredToken]: ...
    def __getitem__(self, place: int | slice) -> Any:
        places = range(self._count)[place]
        if isinstance(places, int):
            return self._rows.tokens(self._turn, places, places + 1)[0]
        span = (min(places), max(places) + 1) if places else (0, 0)
        return self._rows.tokens(self._turn, *span)[:: places.step]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)
