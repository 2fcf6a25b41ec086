"""The SQLite file that holds every conversation. docs/formats.md explains its tables."""

import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any

from k3tui.errors import OutputError
from k3tui.files import data_dir, writing

_TIMEOUT_SECONDS = 10  # for another process's write

_FIRST_TABLES = (
    """CREATE TABLE sessions (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        title TEXT NOT NULL DEFAULT '',
        model BLOB NOT NULL,
        fingerprint TEXT NOT NULL DEFAULT '',
        head INTEGER,
        draft TEXT NOT NULL DEFAULT '',
        updated REAL NOT NULL
    )""",
    """CREATE TABLE turns (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        session INTEGER NOT NULL REFERENCES sessions ON DELETE CASCADE,
        parent INTEGER,
        prompt TEXT NOT NULL,
        prompt_ids TEXT NOT NULL,
        setup TEXT NOT NULL,
        vocabulary TEXT NOT NULL,
        seed TEXT NOT NULL,
        finish TEXT NOT NULL
    )""",
    "CREATE INDEX turns_by_session ON turns (session)",
    """CREATE TABLE tokens (
        turn INTEGER NOT NULL REFERENCES turns ON DELETE CASCADE,
        place INTEGER NOT NULL,
        id INTEGER NOT NULL,
        text TEXT NOT NULL,
        channel TEXT NOT NULL,
        logprob REAL,
        alternatives TEXT,
        PRIMARY KEY (turn, place)
    ) WITHOUT ROWID""",
)
_WORK_AND_SETTINGS = (
    "ALTER TABLE sessions ADD COLUMN settings TEXT NOT NULL DEFAULT '{}'",
    "ALTER TABLE turns ADD COLUMN samplings TEXT NOT NULL DEFAULT '[]'",
    "ALTER TABLE turns ADD COLUMN attached INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE turns ADD COLUMN due TEXT",
    """CREATE TABLE queue (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        session INTEGER NOT NULL REFERENCES sessions ON DELETE CASCADE,
        text TEXT NOT NULL,
        attached TEXT NOT NULL,
        images TEXT NOT NULL
    )""",
    "ALTER TABLE turns ADD COLUMN images TEXT NOT NULL DEFAULT '[]'",
    """CREATE TABLE images (
        session INTEGER NOT NULL REFERENCES sessions ON DELETE CASCADE,
        sha256 TEXT NOT NULL,
        data BLOB NOT NULL,
        PRIMARY KEY (session, sha256)
    )""",
)
_USAGE_AND_LIMITS = (
    """CREATE TABLE usage (
        turn INTEGER NOT NULL REFERENCES turns ON DELETE CASCADE,
        place INTEGER NOT NULL,
        model BLOB NOT NULL,
        tokens INTEGER NOT NULL,
        timed INTEGER NOT NULL,
        seconds REAL NOT NULL,
        PRIMARY KEY (turn, place)
    ) WITHOUT ROWID""",
    # Only a session's last model was stored. It cannot have generated a reply in another
    # vocabulary than the newest turn's, nor one without scores, which was imported or re-encoded.
    """INSERT INTO usage
        SELECT turns.id, 0, model, count(*), 0, 0
        FROM sessions JOIN turns ON session = sessions.id JOIN tokens ON turn = turns.id
        WHERE vocabulary = (
            SELECT vocabulary FROM turns WHERE session = sessions.id ORDER BY id DESC LIMIT 1)
        GROUP BY turns.id HAVING count(logprob)""",
    "ALTER TABLE turns ADD COLUMN fingerprint TEXT NOT NULL DEFAULT ''",
    """UPDATE turns SET fingerprint = coalesce(
        (SELECT fingerprint FROM sessions WHERE sessions.id = session), '')""",
    "ALTER TABLE turns ADD COLUMN dropped INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE queue ADD COLUMN refusal TEXT NOT NULL DEFAULT ''",
    "ALTER TABLE sessions ADD COLUMN deadline REAL",
)
# What turns each version into the next. A new file is version 0, and takes the same steps.
_MIGRATIONS = (
    _FIRST_TABLES,
    ("ALTER TABLE turns ADD COLUMN kept INTEGER",),
    _WORK_AND_SETTINGS,
    ("ALTER TABLE sessions ADD COLUMN identity TEXT NOT NULL DEFAULT ''",),
    _USAGE_AND_LIMITS,
)
VERSION = len(_MIGRATIONS)


def _decode(data: bytes) -> str:
    """Decodes leniently, so that one damaged byte does not fail a query over every session."""
    return data.decode(errors="replace")


class Database:
    """A connection that any thread may use. Unless it is `persistent`, it is in memory."""

    def __init__(self, *, persistent: bool = True) -> None:
        self.folder = data_dir() if persistent else None
        self.path = self.folder / "sessions.db" if self.folder else Path(":memory:")
        self._lock = threading.RLock()
        self._synced_at = 0.0
        with writing(self.path), self._explained():
            if self.folder:
                self.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            self._connection = sqlite3.connect(
                self.path, timeout=_TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False
            )
            self._connection.text_factory = _decode
            self._connection.create_function("casefold", 1, lambda data: _decode(data).casefold())
            self._prepare()

    def _version(self) -> int:
        version: int = self.query("PRAGMA user_version")[0][0]
        if version > VERSION:
            raise OutputError(
                f"{self.path} has format version {version}. Upgrade k3tui to open it."
            )
        return version

    def _prepare(self) -> None:
        self.query("PRAGMA foreign_keys = ON")
        self.query("PRAGMA secure_delete = ON")
        self.query("PRAGMA fullfsync = ON")  # on macOS a plain sync stops at the drive's cache
        if self._version() < VERSION:
            self._make_private()
            self._use_wal()
            with self.transaction() as connection:
                # Asked again, since another process may have had the lock first.
                for statement in chain(*_MIGRATIONS[self._version() :]):
                    connection.execute(statement)
                connection.execute(f"PRAGMA user_version = {VERSION}")

    def _make_private(self) -> None:
        """Hides the file and its journals from other users. Later journals copy its mode."""
        if not self.folder:
            return
        for ending in ("", "-wal", "-shm"):
            with suppress(OSError):  # not there yet, or a filesystem without modes
                Path(f"{self.path}{ending}").chmod(0o600)

    def _use_wal(self) -> None:
        """Turns on write-ahead logging. SQLite's own timeout does not cover this statement."""
        for retries in reversed(range(20 * _TIMEOUT_SECONDS)):
            try:
                self._connection.execute("PRAGMA journal_mode = WAL")
                return
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or not retries:
                    raise
                time.sleep(0.05)

    def erase_deleted(self) -> None:
        """Removes every copy of deleted rows from the file and from its write-ahead log."""
        # Rows that were moved between pages, or deleted without secure_delete, leave copies.
        try:
            self.query("VACUUM")
        except OutputError:
            raise OutputError(
                f"It is deleted, but {self.path} could not be rewritten, so some of its text may "
                "still be there. Make room for a second copy of that file, and the next deletion "
                "erases it."
            ) from None
        busy, *_ = self.query("PRAGMA wal_checkpoint(TRUNCATE)")[0]
        if busy:
            raise OutputError(
                f"It is deleted, but its text is still in {self.path}-wal, which another program "
                "is reading. Close that program, and the file goes."
            )

    def close(self) -> None:
        with self._lock:
            self._connection.close()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:
            raise OutputError(
                f"Cannot use {self.path}: {error}. What it already holds is safe. "
                "Check that the disk has room and the folder is writable, then try again."
            ) from None
        except sqlite3.DatabaseError as error:
            raise OutputError(
                f"{self.path} is damaged: {error}. Move it aside to start a new one; "
                "sqlite3's .recover may save what it holds."
            ) from None

    def query(self, statement: str, *values: object) -> list[Any]:
        with self._lock, self._explained():
            return self._connection.execute(statement, values).fetchall()

    @contextmanager
    def transaction(self, *, sync_after: float = 0) -> Iterator[sqlite3.Connection]:
        """Transactions inside it are part of it. Once committed, it survives any kill.

        It waits for the disk, and so survives a power cut, unless one did within `sync_after` s.
        """
        with self._lock, self._explained():
            if self._connection.in_transaction:
                yield self._connection
                return
            sync = time.monotonic() >= self._synced_at + sync_after
            self._connection.execute(f"PRAGMA synchronous = {'FULL' if sync else 'NORMAL'}")
            self._connection.execute("BEGIN IMMEDIATE")
            with self._connection:
                yield self._connection
            if sync:
                self._synced_at = time.monotonic()
