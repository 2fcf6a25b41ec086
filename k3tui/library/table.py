"""The table of models, as F6, `k3tui models` and `k3tui doctor` show it."""

from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from k3tui.catalog.find import DEMO
from k3tui.catalog.releases import RECOMMENDED, RELEASES, STARTER_MODEL, release_name
from k3tui.catalog.sums import WORKING_FOLDER
from k3tui.files import free_space
from k3tui.library.entries import LibraryEntry
from k3tui.library.predictions import ModelPrediction, Predictions
from k3tui.locks import is_locked
from k3tui.units import format_size, format_time

HEADINGS = ("Model", "Size", "Disk", "A token", "Verified")
STAR = "★"

_MAX_SECONDS = 0.5  # a token, for a model beyond the starter to be recommended
_MAX_STARTER_SECONDS = 2


class ModelRow(NamedTuple):
    entry: LibraryEntry
    prediction: ModelPrediction | None  # None until the predictions have been made

    @property
    def cells(self) -> tuple[str, str, str, str, str]:
        """The text under each of HEADINGS."""
        size = format_size(self.entry.size) if self.entry.size else "?"
        return self.entry.name, size, self._disk(), self._speed(), self._verified()

    @property
    def problem(self) -> str:
        return self.prediction.problem if self.prediction else ""

    @property
    def worth_packing(self) -> bool:
        prediction = self.prediction
        has_gain = prediction is not None and prediction.pack_size > 0 and not prediction.packed
        return has_gain and self.entry.complete and self.entry.model != DEMO

    def _disk(self) -> str:
        entry = self.entry
        if self.problem:
            return "incomplete" if entry.ours else "cannot open"
        if entry.complete:
            return "here, packed" if self.prediction and self.prediction.packed else "here"
        if shortfall := entry.shortfall():
            return f"{format_size(shortfall)} short"
        if entry.local and entry.size:
            return f"{min(entry.present / entry.size, 0.99):.0%} here"
        return f"{format_size(entry.present)} here" if entry.local else "fits"

    def _speed(self) -> str:
        if not self.prediction:
            return "…"
        if not self.prediction.fits:
            return "no room"
        return format_time(self.prediction.seconds) if self.prediction.seconds else "-"

    def _verified(self) -> str:
        entry = self.entry
        if entry.passed is not None:
            return "self-test ok" if entry.passed else "self-test FAILED"
        if entry.model == DEMO or (entry.release and entry.release.verified):
            return "real weights"
        return "stand-in only" if entry.release else "not tested"


class ModelTable:
    """The local models, then the recommended one if it is not here, then the other releases.

    A release is left out if it is among the local models, unless that copy does not open.
    """

    def __init__(self, entries: Iterable[LibraryEntry], predictions: Predictions | None) -> None:
        self._predictions = predictions
        rows = [self._row(entry) for entry in entries]
        local = [row for row in rows if row.entry.local]
        usable = [row for row in local if row.entry.ours or not row.problem]
        here = {row.entry.repository for row in usable}
        remote = [row for row in rows if not row.entry.local and row.entry.repository not in here]
        self.recommended = _recommend(usable + remote)
        remote.sort(key=lambda row: row is not self.recommended)
        self.rows = local + remote

    def _row(self, entry: LibraryEntry) -> ModelRow:
        prediction = self._predictions.models.get(entry.model) if self._predictions else None
        if prediction and prediction.problem and entry.ours:  # downloading again completes it
            entry = replace(entry, complete=False, size=entry.release.size if entry.release else 0)
        return ModelRow(entry, prediction)

    @property
    def reason(self) -> str:
        """What the recommended model is good for."""
        name = release_name(self.recommended.entry.repository) if self.recommended else None
        return RECOMMENDED[name] if name else ""

    def describe(self, row: ModelRow) -> str:
        """A sentence or two that say more than a row's cells."""
        entry = row.entry
        if entry.model == DEMO:
            return "A tiny model with K3's architecture, which knows only fairy tales."
        if entry.local and not entry.complete:
            if is_locked(entry.folder / WORKING_FOLDER / "lock"):
                return "Another k3tui is downloading it."
            if row.problem:
                return f"Downloading it again fetches only what it lacks. {row.problem}"
            return f"Its download is paused, with {format_size(entry.present)} here."
        sentences = []
        if row is self.recommended:
            sentences.append(f"Recommended for this machine: {self.reason}.")
        if entry.passed is not None:
            sentences.append(f"It {'passed' if entry.passed else 'failed'} the self-test here.")
        elif not entry.release:
            sentences.append("It is not in the catalog. The self-test can check its output.")
        elif entry.release.verified:
            sentences.append("k3tui has been checked on its published weights.")
        else:
            sentences.append("k3tui has run only a stand-in for it, with random weights.")
        return " ".join(sentences)

    @property
    def assumptions(self) -> str:
        """A sentence on what the times mean."""
        if not self._predictions:
            return "Timing this machine…"
        memory = format_size(self._predictions.memory)
        busy = " It was busy when timed." if self._predictions.busy else ""
        return f"Predicted for this machine with {memory} of memory.{busy}"


def _recommend(rows: list[ModelRow]) -> ModelRow | None:
    """The largest of RECOMMENDED that suits this machine.

    Until there is a real model here, that is at most the starter: it is a short download, and has
    been verified on its published weights.
    """
    starter_size = RELEASES[STARTER_MODEL].size
    newcomer = not any(row.entry.complete and row.entry.size > starter_size / 2 for row in rows)
    by_release = {release_name(row.entry.repository): row for row in reversed(rows)}
    for name in reversed(RECOMMENDED):
        row = by_release.get(name)
        if not row or row.entry.shortfall() or (row.prediction and not row.prediction.fits):
            continue
        entry = row.entry
        seconds = row.prediction.seconds if row.prediction else None
        if RELEASES[name].size > starter_size:
            roomy = entry.local or entry.size <= free_space(entry.folder) / 2
            if not newcomer and roomy and seconds and seconds <= _MAX_SECONDS:
                return row
        elif name != STARTER_MODEL or not seconds or seconds <= _MAX_STARTER_SECONDS:
            return row
    return None
