"""Records the routing of jobs so that each position counts once, however often it is computed."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from k3tui.errors import OutputError, UsageError
from k3tui.evaluation.routing import TRACE, Routing, Trace, is_finished_routing, uses_per_position
from k3tui.evaluation.shards import Shard
from k3tui.generation.hooks import Hooks
from k3tui.generation.job import Job
from k3tui.model import Floats, Model, Sameness

VERSION = 1
_JOURNAL = "routes.db"
_POSITIONS_AT_A_TIME = 64

# `run` has one row: whose journal this is, and the totals of all that is no longer in `routes`.
_SCHEMA = f"""
    CREATE TABLE IF NOT EXISTS run (owner, keeps_trace, traced, positions, counts, weights);
    CREATE TABLE IF NOT EXISTS jobs (name PRIMARY KEY, rank, finished DEFAULT 0, counted DEFAULT 0);
    CREATE TABLE IF NOT EXISTS routes (job, position, data, PRIMARY KEY (job, position));
    PRAGMA user_version = {VERSION};
"""


class RoutingRecorder:
    """Keeps routes in a journal by job and position, where computing one again only replaces it.

    The journal is committed before each checkpoint and each result, so a kill never leaves it
    behind them. Give jobs their `hooks`, and call `open` and `begin` before they run, `finish` as
    each ends, `total` at the end, and `discard` once no later run will go on with this one.
    """

    _database: sqlite3.Connection

    def __init__(
        self, model: Model, path: Path | None, trace_folder: Path | None, shard: Shard
    ) -> None:
        self.trace = Trace(trace_folder / TRACE, path) if trace_folder else None
        self._model = model
        self._path = path
        self._shard = shard
        self._counted = Routing.of(model, shard)  # as in the table `run`
        self._journal: Path | None = None
        self._failure: OutputError | None = None

    # ---- Starting ----

    def open(self, folder: Path | None) -> None:
        """Opens the journal in a folder, or with None, a temporary one."""
        self._journal = folder / _JOURNAL if folder else None
        with self._writing():
            self._database = sqlite3.connect(self._journal or "")
            if self._database.execute("PRAGMA user_version").fetchone()[0] > VERSION:
                raise UsageError(f"{self._journal} is from a newer k3tui. Upgrade.")
            self._database.executescript(_SCHEMA)

    @property
    def begun(self) -> bool:
        """Whether the journal has the work of a run."""
        return self._database.execute("SELECT owner FROM run").fetchone() is not None

    def begin(self, owner: str, positions_done: int) -> int:
        """Starts afresh, or goes on after at most so many positions. Returns how many it has.

        `owner` names the work, so that no other goes on from its journal.
        """
        owner = f"{self._model.fingerprint} {owner}"
        with self._writing():
            if positions_done > 0 and self.begun:
                self._load(owner)
            else:
                self._start(owner, positions_done)
            (pending,) = self._database.execute("SELECT count(*) FROM routes").fetchone()
        return int(self._counted.positions + pending)

    def _load(self, owner: str) -> None:
        statement = "SELECT owner, positions, counts, weights FROM run"
        found, positions, counts, weights = self._database.execute(statement).fetchone()
        if found != owner:
            raise self._not_ours()
        self._counted.positions = positions
        shape = self._counted.counts.shape
        self._counted.counts += np.frombuffer(counts, np.int64).reshape(shape)
        self._counted.weights += np.frombuffer(weights, np.float64).reshape(shape)

    def _start(self, owner: str, positions_done: int) -> None:
        """Work that has no journal and is not new adds to the files that it left."""
        uses = self.trace.uses if self.trace else 0
        traced = 0
        if positions_done > 0 and self._path and self._path.is_file():
            earlier = Routing.load(self._path)
            if earlier.positions > positions_done or not self._has_same_model(earlier):
                raise self._not_ours()
            self._counted.add(earlier)
            traced = min(uses, earlier.uses)
        elif positions_done > 0:
            if uses > positions_done * uses_per_position(self._model):
                raise self._not_ours()
            traced = uses
        keeps_trace = uses > 0 and not traced
        if self._path and not is_finished_routing(self._path):
            keeps_trace = False
        for table in ("run", "jobs", "routes"):
            self._database.execute(f"DELETE FROM {table}")
        row = owner, keeps_trace, traced
        self._database.execute("INSERT INTO run (owner, keeps_trace, traced) VALUES (?, ?, ?)", row)
        self._save_counted()

    def _has_same_model(self, routing: Routing) -> bool:
        different = self._model.compare_identity(routing.identity) is Sameness.DIFFERENT
        return routing.fingerprint == self._model.fingerprint and not different

    def _not_ours(self) -> UsageError:
        path = self._path or (self.trace and self.trace.path)
        return UsageError(
            f"{path} does not hold the routing of just the work that is being resumed. "
            "Name a new file for the rest."
        )

    # ---- Recording ----

    def hooks(self, name: str, rank: int) -> Hooks:
        """For the job of this name. The trace has jobs in order of `rank`."""
        return Hooks(routes=partial(self._record, name, rank), before_checkpoint=self._commit)

    def _record(self, name: str, rank: int, first: int, routes: Floats) -> None:
        rows = ((name, position, row.tobytes()) for position, row in enumerate(routes, first))
        with self._writing():
            self._database.execute("INSERT OR IGNORE INTO jobs (name) VALUES (?)", [name])
            statement = "UPDATE jobs SET rank = ?, finished = 0 WHERE name = ? AND NOT counted"
            if self._database.execute(statement, [rank, name]).rowcount:
                self._database.executemany("INSERT OR REPLACE INTO routes VALUES (?, ?, ?)", rows)

    def _commit(self) -> None:
        with self._writing():
            self._database.commit()

    def finish(self, name: str, job: Job) -> None:
        """Call it at a job's Finished event, before its result is written."""
        assert job.state
        with self._writing():
            # A run that was killed may have drawn a longer reply.
            statement = "DELETE FROM routes WHERE job = ? AND position >= ?"
            self._database.execute(statement, [name, job.state.computed])
            self._database.execute("UPDATE jobs SET finished = 1 WHERE name = ?", [name])
            self._database.commit()

    def compact(self, name: str) -> None:
        """Frees the journal of a job whose result is safe, unless the trace needs its routes."""
        if self.trace:
            return
        with self._writing():
            for routes in self._routes_of(name):
                self._counted.count(routes)
            self._database.execute("DELETE FROM routes WHERE job = ?", [name])
            self._database.execute("UPDATE jobs SET counted = 1 WHERE name = ?", [name])
            self._save_counted()

    def _save_counted(self) -> None:
        counted = self._counted
        row = counted.positions, counted.counts.tobytes(), counted.weights.tobytes()
        self._database.execute("UPDATE run SET positions = ?, counts = ?, weights = ?", row)
        self._database.commit()

    # ---- Ending ----

    def total(self, *, finished: bool) -> Routing:
        """Counts all that has been recorded, and writes the trace.

        The trace of an earlier, finished run is replaced only once this one is `finished`.
        """
        routing = Routing.of(self._model, self._shard)
        routing.finished = finished
        routing.add(self._counted)
        with self._writing():
            self._database.commit()
            statement = "SELECT keeps_trace, traced FROM run"
            keeps_trace, traced = self._database.execute(statement).fetchone()
            trace = None if keeps_trace and not finished else self.trace
            if trace:
                trace.truncate(min(traced, trace.uses))
            # In a finished run, a job that did not finish was taken out of the batch.
            statement = "SELECT name FROM jobs WHERE finished OR NOT ? ORDER BY rank"
            for (name,) in self._database.execute(statement, [finished]):
                for routes in self._routes_of(name):
                    routing.count(routes)
                    if trace:
                        trace.append(routes)
        if trace:
            trace.sync()
        return routing

    def _routes_of(self, name: str) -> Iterator[Floats]:
        statement = "SELECT data FROM routes WHERE job = ? ORDER BY position"
        cursor = self._database.execute(statement, [name])
        while rows := cursor.fetchmany(_POSITIONS_AT_A_TIME):
            routes = np.frombuffer(b"".join(data for (data,) in rows), np.float32)
            yield routes.reshape(len(rows), *self._model.config.routes_shape)

    def close(self) -> None:
        self._database.close()

    def discard(self) -> None:
        """Closes and deletes the journal."""
        self.close()
        if self._journal:
            self._journal.unlink(missing_ok=True)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """After one failure nothing is committed, since the journal may have lost positions."""
        if self._failure:
            raise self._failure
        try:
            yield
        except sqlite3.Error as error:
            self._failure = OutputError(
                f"Cannot record the routing in {self._journal or 'a temporary file'}: {error}. "
                "Check that its drive has room."
            )
            raise self._failure from None
