"""All of the user's sessions: making, finding, copying and deleting them."""

import os
import shutil
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from k3tui.catalog.names import short_name
from k3tui.errors import K3Error, UsageError
from k3tui.sessions.database import Database
from k3tui.sessions.session import Session
from k3tui.sessions.turns import ModelUsage
from k3tui.units import plural, suggest

_MAX_HISTORY = 500  # prompts
_MAX_HISTORY_LENGTH = 20_000  # characters of one

# The casts let a damaged session be listed with the others.
_SUMMARIES = """
    SELECT id, CAST(title AS TEXT), CAST(model AS BLOB),
        CASE WHEN updated BETWEEN 0 AND 1e11 THEN updated ELSE 0 END AS moment,
        (WITH RECURSIVE path(id) AS (
            SELECT head UNION SELECT parent FROM turns JOIN path USING (id))
            SELECT count(id) FROM path) AS turn_count,
        (SELECT count(*) - count(DISTINCT parent) FROM turns WHERE session = sessions.id),
        (SELECT count(*) FROM turns JOIN tokens ON turn = turns.id WHERE session = sessions.id)
    FROM sessions
    WHERE (turn_count OR draft != '' OR id IN (SELECT session FROM queue)) AND (
        ?1 = ''
        OR instr(casefold(CAST(title || ' ' || draft AS BLOB)), ?1)
        OR EXISTS (SELECT 1 FROM turns WHERE session = sessions.id AND instr(casefold(CAST(
            prompt || coalesce((SELECT group_concat(text, '') FROM tokens WHERE turn = turns.id),
            '') || ' ' AS BLOB)), ?1)))
    ORDER BY moment DESC, id DESC
"""
_USAGE = """
    SELECT session, CAST(model AS BLOB),
        CAST(total(tokens) AS INTEGER), CAST(total(timed) AS INTEGER), total(seconds)
    FROM usage JOIN turns ON turn = turns.id
    GROUP BY 1, 2 ORDER BY min(turn), min(place)
"""
_MATCHING_TEXT = """
    SELECT data FROM (
        SELECT CAST(prompt || char(10) || coalesce(
            (SELECT group_concat(text, '') FROM tokens WHERE turn = turns.id), '') AS BLOB) AS data
        FROM turns WHERE session = ?1
        UNION ALL SELECT CAST(draft || ' ' AS BLOB) FROM sessions WHERE id = ?1)
    WHERE instr(casefold(data), ?2) LIMIT 1
"""


def _folded(search: str) -> str:
    return search.encode(errors="replace").decode().casefold()


class Summary(NamedTuple):
    """A line in a list of sessions."""

    id: int
    title: str
    model: str  # the last that it used
    updated: float
    turns: int  # in the branch that is shown
    branches: int
    tokens: int  # generated, in all its branches
    usage: Sequence[ModelUsage] = ()  # of each model, in order of first use

    @property
    def models(self) -> list[str]:
        return list(dict.fromkeys([*(part.model for part in self.usage), self.model]))

    @property
    def model_names(self) -> str:
        return ", ".join(map(short_name, self.models))

    @property
    def size(self) -> str:
        """Like "1 turn, 5 branches"."""
        turns = plural(self.turns, "turn")
        return f"{turns}, {self.branches:,} branches" if self.branches > 1 else turns

    @property
    def when(self) -> str:
        return time.strftime("%Y-%m-%d %H:%M", time.localtime(self.updated))


class SessionStore:
    def __init__(self, *, persistent: bool = True) -> None:
        self._database = Database(persistent=persistent)

    def close(self) -> None:
        self._database.close()

    def summaries(self, search: str = "") -> list[Summary]:
        """The sessions, newest first, that have these words in a title, a prompt or a reply."""
        rows = self._database.query(_SUMMARIES, _folded(search))
        usage = defaultdict[int, list[ModelUsage]](list)
        for id_, model, *counts in self._database.query(_USAGE):
            usage[id_].append(ModelUsage(os.fsdecode(model), *counts))
        return [
            Summary(id_, title, os.fsdecode(model), *rest)._replace(usage=usage[id_])
            for id_, title, model, *rest in rows
        ]

    def models(self) -> list[str]:
        """Every model that a session has used, those of the newest first."""
        return list(dict.fromkeys(name for each in self.summaries() for name in each.models))

    def matching_line(self, id_: int, search: str) -> str:
        """The first line of a session's prompts, replies or draft that has these words, if any."""
        wanted = _folded(search)
        for (data,) in self._database.query(_MATCHING_TEXT, id_, wanted):
            lines = data.decode(errors="replace").splitlines()
            return next((line for line in lines if wanted in line.casefold()), "")
        return ""

    def history(self) -> list[str]:
        """Recent prompts, oldest first."""
        newest = """SELECT substr(CAST(prompt AS TEXT), attached + 1) FROM turns
            WHERE length(prompt) - attached BETWEEN 1 AND ? ORDER BY id DESC LIMIT ?"""
        rows = self._database.query(newest, _MAX_HISTORY_LENGTH, _MAX_HISTORY)
        return list(dict.fromkeys(prompt for (prompt,) in rows))[::-1]

    def unloaded(self, id_: int) -> Session:
        """An empty Session, by which one can be renamed or deleted however damaged it is."""
        return Session(self._database, id_)

    def read(self, id_: int) -> Session:
        session = self.unloaded(id_)
        session.reload()
        return session

    def find(self, name: str) -> list[Summary]:
        """The session with this number, or those with this title, newest first.

        `number:` or `title:` in front says which is meant.
        """
        summaries = self.summaries()
        numbered = [s for s in summaries if name in (str(s.id), f"number:{s.id}")]
        titled = [s for s in summaries if name == f"title:{s.title}"] or [
            s for s in summaries if name == s.title
        ]
        if numbered and titled not in ([], numbered) and not name.startswith("number:"):
            raise UsageError(
                f"{name!r} is both the number of a session and the title of another. "
                f"Say which you mean: number:{name} or title:{name}."
            )
        if not numbered and not titled:
            titles = [s.title for s in summaries[:5]]
            hint = suggest(name, titles) if titles else "There are none yet."
            raise UsageError(f"There is no session {name!r}. {hint}")
        return numbered or titled

    def create(self, model: str) -> Session:
        with self._database.transaction() as connection:
            values = (os.fsencode(model), time.time())
            cursor = connection.execute(
                "INSERT INTO sessions (model, updated) VALUES (?, ?)", values
            )
            session = self.read(cursor.lastrowid or 0)
            session.claim()
        return session

    def blank(self, model: str) -> Session:
        """A session with no turns. One that was left so is used again, with its unsent draft."""
        unused = """SELECT id FROM sessions
            WHERE id NOT IN (SELECT session FROM turns UNION SELECT session FROM queue)
            ORDER BY draft = '', updated DESC"""
        for (id_,) in self._database.query(unused):
            with suppress(UsageError):
                session = self.claim(id_)
                if session:
                    if not session.path and not session.queue:
                        session.keep_settings(session.settings if session.draft else {})
                        return session
                    session.release()
        return self.create(model)

    def claim(self, id_: int) -> Session | None:
        """The session, to write to, unless another process has it open."""
        session = self.unloaded(id_)
        if not session.claim():
            return None
        try:
            session.reload()
        except K3Error:
            session.release()
            raise
        return session

    def open(self, id_: int) -> Session:
        """The session, to write to; or a copy of it, if another process has it open."""
        return self.claim(id_) or self._copy(self.read(id_))

    def _copy(self, session: Session) -> Session:
        copy = self.create(session.model)
        copy.use_model(session.model, session.fingerprint, session.identity)
        copy.keep_settings(session.settings)
        copy.rename(f"{session.title} (copy)")
        if session.path:
            copy.add(*session.path)
        if session.folder and copy.folder:
            for state in session.folder.glob("*.state"):
                with suppress(OSError):
                    (copy.folder / state.name).hardlink_to(state)
        return copy

    def exists(self, id_: int) -> bool:
        return bool(self._database.query("SELECT 1 FROM sessions WHERE id = ?", id_))

    def delete(self, session: Session) -> None:
        """Erases a session's rows and States. `processes.delete_session` also clears its tasks."""
        if not session.claim():
            raise UsageError(
                f"Session {session.id} is open in another k3tui. Close it there first."
            )
        with self._database.transaction() as connection:
            connection.execute("DELETE FROM sessions WHERE id = ?", (session.id,))
        session.release()
        if session.folder:
            shutil.rmtree(session.folder, ignore_errors=True)
        self._database.erase_deleted()
