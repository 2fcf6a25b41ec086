"""One stored conversation. Every change is committed before anything in memory shows it."""

import json
import math
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import msgspec

from k3tui.files import writing
from k3tui.images.image import Image
from k3tui.locks import FileLock
from k3tui.model import Model, Sameness, compare_identities
from k3tui.request.request import Request
from k3tui.sessions.database import Database
from k3tui.sessions.rows import Rows, StoredTokens
from k3tui.sessions.turns import ModelUsage, Queued, StoredToken, Turn
from k3tui.text import one_line

_TITLE_LENGTH = 60
_SYNC_SECONDS = 2  # the tokens stored within so long may be lost in a power cut


class Session:
    """A tree of stored turns, the path through it that is shown, and the pending work.

    It is empty until `reload`, so that even a damaged one can be renamed or deleted.
    """

    def __init__(self, database: Database, id_: int) -> None:
        self.id = id_
        self._database = database
        self._rows = Rows(database, id_)
        self._lock: FileLock | None = None
        self.title = self.model = self.fingerprint = self.identity = self.draft = ""
        self.path: list[Turn] = []  # from the first turn to the head
        self.settings: dict[str, Any] = {}  # its own, by their keys in config.toml
        # Whoever claims the session can run these. `max_tokens` counts from a reply's start.
        self.pending_replies: dict[Turn, Request] = {}
        self.queue: list[Queued] = []
        self.refused: list[Queued] = []  # prompts that left the queue unsent, for the user to mend
        self._deadline: float | None = None
        self._turns = WeakValueDictionary[int, Turn]()  # one object for each, on any branch

    def reload(self, running: Iterable[Turn] = ()) -> None:
        """Reads it from the database. The `running` turns stay the objects that jobs hold."""
        row = self._rows.session()
        self.title = row.title
        self.model = os.fsdecode(row.model)
        self.fingerprint = row.fingerprint
        self.identity = row.identity
        self.draft = row.draft
        self.settings = self._rows.settings(row.settings)
        self._turns = WeakValueDictionary({turn.id: turn for turn in running})
        self.path = self.path_to(row.head)
        self._deadline = row.deadline
        self._read_queue()
        pending = self._rows.pending_replies()
        self.pending_replies = {self.turn(id_): request for id_, request in pending.items()}

    def _read_queue(self) -> None:
        rows = self._rows.queue()
        self.refused = [queued for queued in rows if queued.refusal]
        self.queue = [queued for queued in rows if not queued.refusal]

    # ---- One writer at a time ----

    @property
    def folder(self) -> Path | None:
        """The folder of its saved States, or None if the database is in memory."""
        return self._database.folder and self._database.folder / "states" / str(self.id)

    def claim(self) -> bool:
        """Locks it for this process to write to. Returns False if another has it open."""
        if self.folder and not self._lock:
            with writing(self.folder):
                self.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
                self._lock = FileLock.try_acquire(self.folder / "lock")
            return self._lock is not None
        return True

    def release(self) -> None:
        if self._lock:
            self._lock.release()
            self._lock = None

    # ---- Reading ----

    def turn(self, id_: int) -> Turn:
        return self._turns.get(id_) or self._turns.setdefault(id_, self._rows.turn(id_))

    def path_to(self, head: int | None) -> list[Turn]:
        """The turns from the first to this one."""
        parents = self._rows.parents()
        if head is not None and head not in parents:
            raise self._rows.damage(f"its last turn, {head}, is missing")
        children: dict[int | None, list[int]] = {}
        for id_, parent in parents.items():
            children.setdefault(parent, []).append(id_)
        path = []
        while head is not None:
            turn = self.turn(head)
            turn.siblings = children[turn.parent]
            path.append(turn)
            head = turn.parent
        return path[::-1]

    @property
    def head_has_children(self) -> bool:
        """Whether some branch goes on past the head."""
        return bool(self.path) and self.path[-1].id in self._rows.parents().values()

    def check_ids(self, vocabulary: int) -> None:
        """Reports an id past the model's vocabulary as damage: it would index other weights."""
        for turn in reversed(self.path):
            if max(chain(turn.prompt_ids, turn.token_ids), default=0) >= vocabulary:
                raise self._rows.damage(f"turn {turn.id} has an id that this model lacks")
            if turn.kept == 0:  # earlier turns may be another model's
                break

    def all_turns(self) -> Iterator[Turn]:
        """The turns of every branch, oldest first."""
        return map(self._rows.turn, self._rows.parents())

    # ---- Writing ----

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """All of the changes made inside it are kept, or none."""
        running = list(self.pending_replies)
        try:
            with self._database.transaction():
                yield
        except Exception:
            self.reload(running)
            raise

    def _update_turn(self, turn: Turn, **columns: object) -> None:
        settings = ", ".join(f"{column} = ?" for column in columns)
        with self._database.transaction() as connection:
            values = (*columns.values(), turn.id)
            connection.execute(f"UPDATE turns SET {settings} WHERE id = ?", values)

    def _update(self, **columns: object) -> None:
        columns["updated"] = time.time()
        settings = ", ".join(f"{column} = ?" for column in columns)
        with self._database.transaction() as connection:
            values = (*columns.values(), self.id)
            connection.execute(f"UPDATE sessions SET {settings} WHERE id = ?", values)

    def rename(self, title: str) -> None:
        self._update(title=one_line(title))
        self.title = one_line(title)

    def keep_draft(self, draft: str) -> None:
        if draft != self.draft:
            with self._database.transaction(sync_after=math.inf):  # the user is typing
                self._update(draft=draft.encode(errors="replace").decode())
            self.draft = draft

    def keep_settings(self, settings: dict[str, Any]) -> None:
        if settings != self.settings:
            self._update(settings=json.dumps(settings))
            self.settings = settings

    def use_model(self, name: str, fingerprint: str, identity: str) -> None:
        if (name, fingerprint, identity) != (self.model, self.fingerprint, self.identity):
            self._update(model=os.fsencode(name), fingerprint=fingerprint, identity=identity)
            self.model = name
            self.fingerprint = fingerprint
            self.identity = identity

    def compare_weights(self, model: Model) -> Sameness:
        """Whether a model has the weights that it was last used with. It hashes no file."""
        if self.fingerprint != model.fingerprint:
            return Sameness.DIFFERENT
        if not self.identity:  # before version 4, only the fingerprint was stored
            return Sameness.SAME
        return compare_identities(self.identity, model.identity())

    def add(self, *turns: Turn) -> None:
        """Adds a turn under its parent, and each further one under the last. That is the head."""
        head = turns[0].parent
        title = self.title or one_line(turns[0].typed[:1000], _TITLE_LENGTH)
        with self._database.transaction():
            for turn in turns:
                head = self._insert(replace(turn, parent=head))
            self._update(head=head)
            if not self.title:
                self._update(title=title)
        self.title = title
        self.path = self.path_to(head)

    def _insert(self, turn: Turn) -> int:
        with self._database.transaction() as connection:
            row = {
                "session": self.id,
                "parent": turn.parent,
                "prompt": turn.prompt,
                "prompt_ids": json.dumps(turn.prompt_ids),
                "setup": json.dumps(turn.setup.as_json()),
                "vocabulary": turn.vocabulary,
                "seed": str(turn.seed),
                "finish": turn.finish,
                "kept": turn.kept,
                "samplings": _encoded(turn.samplings),
                "attached": turn.attached,
                "images": self._store_images(turn.images),
                "fingerprint": turn.fingerprint,
                "dropped": turn.dropped,
            }
            columns, values = ", ".join(row), ", ".join(f":{column}" for column in row)
            statement = f"INSERT INTO turns ({columns}) VALUES ({values})"
            id_ = connection.execute(statement, row).lastrowid or 0
            for place, token in enumerate(turn.tokens):
                self._insert_token(id_, place, token)
            self._store_usage(id_, turn.usage)
        return id_

    def _store_usage(self, turn: int, usage: Sequence[ModelUsage]) -> None:
        with self._database.transaction() as connection:
            for place, part in enumerate(usage):
                values = (turn, place, os.fsencode(part.model), *part[1:])
                connection.execute("INSERT OR REPLACE INTO usage VALUES (?,?,?,?,?,?)", values)

    def _store_images(self, images: Sequence[Image]) -> str:
        """Stores each file once, and returns the list that names them."""
        with self._database.transaction() as connection:
            files = [(self.id, image.digest, image.data) for image in images]
            connection.executemany("INSERT OR IGNORE INTO images VALUES (?,?,?)", files)
        return json.dumps([(image.digest, image.max_tokens, image.name) for image in images])

    def _insert_token(self, turn: int, place: int, token: StoredToken) -> None:
        score = token.score
        scored = (score.logprob, json.dumps(score.alternatives)) if score else (None, None)
        with self._database.transaction() as connection:
            values = (turn, place, *token[:3], *scored)
            connection.execute("INSERT INTO tokens VALUES (?,?,?,?,?,?,?)", values)

    def append(
        self,
        token: StoredToken,
        finish: str,
        turn: Turn | None = None,
        seconds: float | None = None,
    ) -> None:
        """Adds a token by the session's model to a reply: by default, the head's.

        `seconds` is the time that it took to decode, if that is known.
        """
        turn = turn or self.path[-1]
        usage = list(turn.usage)
        last = usage.pop() if turn.model == self.model else ModelUsage(self.model)
        usage.append(last.plus_token(seconds))
        with self._database.transaction(sync_after=_SYNC_SECONDS):
            self._insert_token(turn.id, len(turn.tokens), token)
            self._store_usage(turn.id, usage)
            if finish != turn.finish:
                self._update_turn(turn, finish=finish)
                if finish:
                    self._update_turn(turn, due=None)
        turn.tokens = StoredTokens(self._rows, turn.id, len(turn.tokens) + 1)
        turn.extend_text([token])
        turn.usage = usage
        turn.finish = finish

    def finish(self, reason: str, turn: Turn | None = None) -> None:
        """Records why a reply ended. An interrupted one stays pending, until it is cancelled."""
        turn = turn or self.path[-1]
        done = reason != "interrupted"
        with self._database.transaction():
            self._update_turn(turn, finish=reason)
            if done:
                self._update_turn(turn, due=None)
            self._update()
        turn.finish = reason
        if done:
            self.pending_replies.pop(turn, None)
        if done and not self.pending:
            self.keep_deadline(None)

    def go_to(self, head: int | None) -> None:
        """Makes a turn the head. What followed it stays, as a branch."""
        path = self.path_to(head)  # first, so that a damaged branch never becomes the head
        self._update(head=head)
        self.path = path

    def follow(self, turn: int | None) -> None:
        """Goes to the end of the newest branch below a turn."""
        newest_child = {parent: id_ for id_, parent in self._rows.parents().items()}
        while turn in newest_child:
            turn = newest_child[turn]
        self.go_to(turn)

    # ---- Pending work. The column `due` holds the Request of a pending reply ----

    @property
    def pending(self) -> bool:
        return bool(self.queue or self.pending_replies)  # in this order: one becomes the other

    @property
    def deadline(self) -> float | None:
        """The Unix time by which its present or next work is to be answered."""
        expired = self._deadline is not None and self._deadline < time.time()
        return None if expired and not self.pending else self._deadline

    def keep_deadline(self, deadline: float | None) -> None:
        if deadline != self._deadline:
            self._update(deadline=deadline)
            self._deadline = deadline

    def request_reply(self, turn: Turn, request: Request) -> None:
        """Makes a reply pending, or changes the Request for the rest of it."""
        self.keep_deadline(self.deadline)  # which forgets one that has expired
        place = len(turn.tokens)
        samplings = [(start, sampling) for start, sampling in turn.samplings if start < place]
        if not samplings or samplings[-1][1] != request.sampling:
            samplings.append((place, request.sampling))
        self._update_turn(turn, due=_encoded(request.as_json()), samplings=_encoded(samplings))
        turn.samplings = samplings
        self.pending_replies[turn] = request

    def cancel_reply(self, turn: Turn) -> None:
        self._update_turn(turn, due=None)
        self.pending_replies.pop(turn, None)

    def enqueue(
        self,
        text: str,
        attached: str,
        instead_of: Queued | None = None,
        images: Sequence[Image] = (),
    ) -> None:
        self.keep_deadline(self.deadline)  # which forgets one that has expired
        with self._database.transaction() as connection:
            values = (
                instead_of and instead_of.id,
                self.id,
                text,
                attached,
                self._store_images(images),
            )
            connection.execute("INSERT OR REPLACE INTO queue VALUES (?,?,?,?,?,'')", values)
            self._update()
        self._read_queue()

    def unqueue(self, queued: Queued) -> None:
        with self._database.transaction() as connection:
            connection.execute("DELETE FROM queue WHERE id = ?", (queued.id,))
        self._read_queue()

    def refuse(self, queued: Queued, reason: str) -> None:
        with self._database.transaction() as connection:
            values = (reason.encode(errors="replace").decode(), queued.id)
            connection.execute("UPDATE queue SET refusal = ? WHERE id = ?", values)
        self._read_queue()

    def cancel_all(self) -> None:
        """Cancels every pending reply, and moves the queued prompts back into the draft."""
        if not self.pending:
            return
        draft = "\n".join(filter(None, [*(queued.text for queued in self.queue), self.draft]))
        with self._database.transaction() as connection:
            connection.execute("UPDATE turns SET due = NULL WHERE session = ?", (self.id,))
            connection.execute("DELETE FROM queue WHERE session = ? AND refusal = ''", (self.id,))
            self._update(draft=draft)
        self.draft = draft
        self.queue = []
        self.pending_replies.clear()


def _encoded(value: object) -> str:
    return msgspec.json.encode(value).decode()
