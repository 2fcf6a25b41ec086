"""Files that hold unfinished jobs, so that a stop or a kill loses little work."""

import hashlib
import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Self

from k3tui.errors import StateError
from k3tui.generation.job import Job
from k3tui.generation.slot import Slot
from k3tui.model import Model, OtherWeightsError, State
from k3tui.scheduler.state_cache import StateCache


def digest(*values: object) -> str:
    """A short hash of JSON values, for a key that names all that decides a job's answer."""
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:24]


class Checkpoints:
    """A folder in which the Scheduler saves each job that has a `key`, under that file name.

    A job whose file is there starts from it, unless `resume` is False. With `prefix_name`, shared
    prefixes are saved too, in files whose names begin with it.
    """

    def __init__(self, folder: Path, *, resume: bool = True, prefix_name: str = "") -> None:
        self.folder = folder
        self._resume = resume
        self._prefix_name = prefix_name
        self._cache: StateCache | None = None

    @classmethod
    def in_cache(cls, cache: StateCache) -> Self:
        """Checkpoints that count towards the cache's cap, and are evicted like its entries."""
        checkpoints = cls(cache.folder)
        checkpoints._cache = cache
        return checkpoints

    def saved_keys(self) -> list[str]:
        """The names of the files that are there."""
        return [path.name for path in self.folder.glob("*.state")]

    def computed_positions(self, model: Model, keys: Iterable[str]) -> int:
        """How many positions the jobs with these keys would start with, in all."""
        positions = 0
        for key in keys:
            with suppress(StateError):
                try:
                    positions += model.read_state_header(self.folder / key).computed
                except OtherWeightsError:  # loading hashes the weights, if that would settle it
                    positions += model.load_state(self.folder / key, recompute=False).computed
        return positions

    def assign_key(self, job: Job, key: str) -> None:
        """Gives a job another key, before it is submitted."""
        job.slot.key = key

    def remove(self, job: Job) -> None:
        """Deletes a job's file. Call it once the job's result is safe."""
        if path := self._path(job.slot):
            path.unlink(missing_ok=True)

    def keep(self, job: Job) -> None:
        """At a job's Finished event: saves it, if its result is not safe yet."""
        self.save(job.slot)

    def remove_prefixes(self) -> None:
        """Deletes the files of shared prefixes. Call it once every job has finished."""
        for path in self.folder.glob(f"{self._prefix_name}-*.state"):
            path.unlink()

    # ---- For the Scheduler ----

    def find(self, slot: Slot) -> Path | None:
        """The file that a slot would start from."""
        path = self._path(slot)
        if not path or not self._resume:
            return None
        if slot.is_prefix and not path.exists():
            path = self.folder / f"job-{_prefix_digest(slot)}.state"  # as c222531 named it
        elif self._cache and not path.exists():
            path = self._cache.shared_folder / path.name  # where 4e25f54's server kept it
        return path if path.exists() else None

    def load(self, slot: Slot) -> State | None:
        found, path = self.find(slot), self._path(slot)
        if not found or not path:
            return None
        state = slot.model.load_state(found, recompute=False)
        with suppress(OSError):
            self.folder.mkdir(0o700, exist_ok=True)
            found.rename(path)  # so that one with an old name or place is removed in its turn
        return state

    def save(self, slot: Slot) -> bool:
        """Whether it was saved. A failure raises OutputError."""
        path = self._path(slot)
        if not path or not (slot.state or slot.swap):
            return False
        if self._cache:
            # Until a job has more to lose than positions, the cache's own entry is enough.
            has_output = slot.output.generated or slot.scored
            if not (has_output and slot.state and self._cache.make_room(slot.state)):
                return False
        slot.checkpoint(path)
        return True

    def _path(self, slot: Slot) -> Path | None:
        if slot.is_prefix and self._prefix_name:
            return self.folder / f"{self._prefix_name}-{_prefix_digest(slot)}.state"
        return self.folder / slot.key if slot.key else None


def _prefix_digest(slot: Slot) -> str:
    return digest(slot.model.fingerprint, None, slot.prompt.ids, slot.request.as_json())
