"""--save-state with --n: a folder from which the same command resumes every sample."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

from k3tui.batch.dates import FirstDate
from k3tui.commands.shared.outputs import holding_folder
from k3tui.files import mode_of
from k3tui.generation.job import Job
from k3tui.request.layers import Layer
from k3tui.scheduler.checkpoints import Checkpoints, digest


def has_several_samples(layer: Layer) -> bool:
    return layer.get("n") not in (None, 1)


class SavedSamples:
    """Keeps each sample, finished or not, until the results of all of them are written.

    Encode the prompt as of `date`, and then give the jobs to `adopt`.
    """

    def __init__(self, folder: Path) -> None:
        self._first_date = FirstDate(None, folder)
        self.date = self._first_date.find() or datetime.now()
        self.checkpoints = Checkpoints(folder, prefix_name="samples")
        self._jobs: dict[str, Job] = {}

    def adopt(self, jobs: list[Job]) -> None:
        """Names each job's checkpoint after all that decides its answer."""
        for number, job in enumerate(jobs):
            asked = digest(job.model.fingerprint, job.prompt.ids, job.request.as_json(), number)
            key = f"sample-{asked}.state"
            self.checkpoints.assign_key(job, key)
            self._jobs[key] = job

    @contextmanager
    def holding(self, out: Path | None) -> Iterator[None]:
        """Keeps other runs out of the folder. A new one is as private as the file `out`."""
        folder = self.checkpoints.folder
        with holding_folder(folder, None if folder.exists() else mode_of(out)):
            if any(job.prompt.uses_date for job in self._jobs.values()):
                self._first_date.save(self.date)
            yield

    def positions_done(self) -> int:
        model = next(iter(self._jobs.values())).model
        return self.checkpoints.computed_positions(model, self._jobs)

    def discard(self) -> None:
        for job in self._jobs.values():
            self.checkpoints.remove(job)
        self.checkpoints.remove_prefixes()
        self._first_date.remove()
