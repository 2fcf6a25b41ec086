"""The prefix cache: saved States, shared by every process, and found by the ids that they cover.

They only save time: any of them can be computed again from its ids, to the same bits. An entry is
used only with the very weights that computed it. The server's entries are kept apart from all
others, since how much of a prompt was cached would tell its clients what the owner has written.
So that they cannot learn each other's text a token at a time, they share prefixes in whole blocks.
"""

import hashlib
import os
from array import array
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, NamedTuple, Self
from weakref import WeakKeyDictionary, finalize

import numpy as np

from k3tui.checkpoint.file_sums import short_hash
from k3tui.engine.state import StateHeader
from k3tui.errors import BudgetError, K3Error, OutputError, StateError
from k3tui.files import data_dir, free_space, remove_partials, writing
from k3tui.locks import FileLock
from k3tui.model import Model, OtherWeightsError, State
from k3tui.sampling import Natural
from k3tui.sequences import common_length
from k3tui.units import GB, MB, format_size
from k3tui.validation import checked, wrong

DEFAULT_CAP = 10 * GB
_SHARED = "shared"  # the folder of `run` and the Python API
_SERVER = "server"
_SERVER_BLOCK = 32  # tokens
_MAX_ANONYMOUS = 256  # entries that belong to no session, so that a search stays quick
_MIN_FREE_SPACE = 100 * MB  # left on the disk, for the text of sessions
_MIN_POSITIONS = 32  # an entry must save this many,
_MIN_SECONDS = 1  # or this much time
_BRANCH = "-branch"  # ends the name of an entry that was saved where two prompts diverged
_MIN_GUARDED = 256  # positions that a branch point must save, to have a second State before it
_MAX_REFRESHED = 4  # entries of one prompt's opening
_ENCODER_STEP = 1e-7  # in positions: it only decides between States that have come equally far
_ANY_ID = -1  # after some ids, so that a State of just those matches without having logits


class PrefixMatch(NamedTuple):
    """How much of some ids a cached State covers."""

    progress: float = 0  # in positions, with a suspended sweep's counted by its share of steps
    computed: int = 0
    path: Path | None = None  # None for the State in memory


class _EntryLock(NamedTuple):
    """Keeps every process from evicting the entry that a living State would fall back on."""

    path: Path
    interim: bool  # it was saved on the way, and goes once a further one is saved
    lock: FileLock  # which is released once its State is freed


class _File(NamedTuple):
    """Sorts in order of eviction."""

    of_session: bool
    used_at: float
    size: int
    path: Path


class StateCache:
    """The user's saved States for `model`, which take at most `cap` bytes with all the others.

    What is saved into a session's `folder` is saved whatever it cost, and is evicted last.
    """

    def __init__(self, model: Model, cap: int = DEFAULT_CAP, folder: Path | None = None) -> None:
        if not isinstance(model, Model):
            raise wrong("model", model, "a Model")
        self.model = model
        self.warm: State | None = None  # one that is still in memory, for the next job to take
        self._cap: int = checked("cap", cap, Annotated[Natural, "a number of bytes"])
        self._root = data_dir() / "states"
        self.shared_folder = self._root / _SHARED
        self.folder = folder or self.shared_folder
        self.block = 1  # a State that is used only in part is used for a multiple of so many ids
        self._locks: WeakKeyDictionary[State, _EntryLock] = WeakKeyDictionary()
        # Each with its file's inode. That of other weights is None.
        self._headers: dict[Path, tuple[int, StateHeader | None]] = {}
        self._notices: set[str] = set()
        if folder:
            remove_partials(folder)

    @classmethod
    def for_server(cls, model: Model, cap: int = DEFAULT_CAP) -> Self:
        """A cache that searches only the server's entries, which no other cache searches."""
        cache = cls(model, cap)
        cache.folder = cache._root / _SERVER
        cache.block = _SERVER_BLOCK
        return cache

    # ---- Finding ----

    def match_prefix(self, ids: list[int]) -> PrefixMatch:
        """The longest match, which is empty if there is none. It loads nothing."""
        return next(iter(self._matches(ids)), PrefixMatch())

    def take(self, ids: list[int], beyond: int = 0) -> State | None:
        """The State with the longest match of `ids`, if that is longer than `beyond`."""
        matches = [match for match in self._matches(ids) if match.progress > beyond]
        warm, self.warm = self.warm, None
        for match in matches:
            if match.path:
                warm = None  # first, so that the budget need not hold both
            state = self._load(match.path) if match.path else warm
            if state:
                if not _is_prefix(state.header(), ids):
                    state.rewind(match.computed)
                return state
        return None

    def _matches(self, ids: list[int]) -> list[PrefixMatch]:
        """Longest first, and the one in memory ahead of its equals."""
        warm = self.warm
        matches = [self._match(warm.header(), ids)] if warm else []
        for path, header in self._entries(ids):
            match = self._match(header, ids, path)
            if _is_prefix(header, ids) or self._pays(match.computed, header.begun):
                matches.append(match)
        return sorted((m for m in matches if m.progress), key=lambda match: -match.progress)

    def _match(self, header: StateHeader, ids: list[int], path: Path | None = None) -> PrefixMatch:
        if _is_prefix(header, ids):
            steps = sum(n for image_id, n in header.encoder_steps.items() if image_id in ids)
            return PrefixMatch(header.progress + _ENCODER_STEP * steps, header.computed, path)
        if not self.model.rewinds:
            return PrefixMatch()
        kept = min(common_length(header.ids, ids), header.computed, len(ids) - 1)
        kept -= kept % self.block
        return PrefixMatch(kept, kept, path)

    def _entries(self, ids: list[int] | None) -> Iterator[tuple[Path, StateHeader]]:
        """The files of these weights that may match, going by their names. With None, all of them.

        Version 1 names have no fingerprint, and only those from version 3 on have a hash after it.
        """
        if not self._cap:
            return
        packed = array("q", ids or ())
        paths = [path for path in self._root.glob("*/*.state") if self._searches(path.parent)]
        self._headers = {path: known for path in paths if (known := self._headers.get(path))}
        for path in paths:
            # Work that goes back to a file with no identity serves only the session that did it.
            own_session = path.parent == self.folder and _is_session(self.folder)
            model: list[str] = []
            try:
                covered, _, digest, *model = path.stem.split("-")
                if model[:1] not in ([], [self.model.fingerprint[:16]]):
                    continue
                if len(model) < 2 and not own_session:
                    continue
                count = int(covered)
                any_ids = ids is None or self.model.rewinds
                if any_ids or (count <= len(packed) and digest == _digest(packed[:count])):
                    header = self._header(path)
                    if header and (header.verified or own_session):
                        yield path, header
            except (ValueError, OSError):
                continue
            except StateError as error:
                if model:
                    self._report_unusable(error)

    def _searches(self, folder: Path) -> bool:
        return (folder.name == _SERVER) == (self.folder.name == _SERVER)

    def _header(self, path: Path) -> StateHeader | None:
        """A file's header, or None for other weights. It is read again only if it is replaced."""
        inode = path.stat().st_ino
        known = self._headers.get(path)
        if not known or known[0] != inode:
            try:
                known = inode, self.model.read_state_header(path)
            except OtherWeightsError:
                known = inode, None
            self._headers[path] = known
        return known[1]

    def _load(self, path: Path) -> State | None:
        try:
            state = self.model.load_state(path, recompute=False)
        except (StateError, BudgetError) as error:
            self._report_unusable(error)
            if isinstance(error, StateError):
                with suppress(OSError):
                    path.unlink()
            return None
        with suppress(OSError):
            os.utime(path)  # it is evicted by when it was last used
            midway = bool(state.suspended or state.image_features.begun)
            self._lock(state, path, interim=midway and path.parent == self.folder)
        return state

    def _lock(self, state: State, path: Path, interim: bool) -> None:
        lock = FileLock.acquire(path, shared=True, create=False)
        self._locks[state] = _EntryLock(path, interim, lock)
        finalize(state, lock.release)

    def _report_unusable(self, error: K3Error) -> None:
        self._notify_once(f"A saved state is of no use. {error.problem}")

    def _notify_once(self, notice: str) -> None:
        if notice not in self._notices:
            self._notices.add(notice)
            self.model.notices.append(notice)

    # ---- Saving ----

    def worth_saving(self, ids: list[int], previous: int = 0) -> bool:
        """Whether a State of `ids` is worth a snapshot, if one of `previous` ids will be saved."""
        saved = max(previous, self.match_prefix([*ids, _ANY_ID]).progress)
        return self._cap > 0 and self._pays(len(ids) - saved, len(ids))

    def branch_points(self, ids: list[int], start: int) -> list[int]:
        """Where to save States after `start`, because `ids` diverge there from a saved prompt.

        A third prompt is likely to diverge at the same place. It may do so a little earlier, as
        when the month has changed too, so a point that saves much has another before it.

        The exact place would tell a client how many tokens of its guess were right, so nothing
        here depends on more than the block that it lies in.
        """
        others = (header.ids for _, header in self._entries(None))
        point = max((common_length(other, ids) for other in others), default=0)
        point -= point % self.block
        may_lose = point - start + self.block - 1  # positions, without a State at this point
        if may_lose < _MIN_POSITIONS or point >= len(ids) or not self._pays(point, point):
            return []
        return [point - _MIN_POSITIONS, point] if point - start >= _MIN_GUARDED else [point]

    def _pays(self, gained: float, context: int) -> bool:
        """Whether so many positions take longer to compute than a State of this length to load."""
        count = int(gained)
        if count < 1:
            return False
        seconds = self.model.predict_seconds(count, max(context - count, 0))
        noticeable = count >= _MIN_POSITIONS or seconds >= _MIN_SECONDS
        return noticeable and seconds > self.model.predict_loading(context)

    def save(self, state: State, *, interim: bool = False, branch: bool = False) -> None:
        """Saves a State if that is worth it, as it is at a `branch` point.

        An `interim` entry is replaced by the next. A failure costs only time, so it is a notice.
        """
        header = state.header()
        ids = [*state.ids[: state.begun], _ANY_ID, *header.encoder_steps]
        anonymous = not _is_session(self.folder)
        if anonymous and not state.verified:
            return
        must_pay = anonymous and not header.encoder_steps and not branch
        if not self._cap or (must_pay and not self._pays(header.progress, header.begun)):
            return
        others = [(p, h) for p, h in self._entries(ids) if anonymous or p.parent == self.folder]
        saved = max((self._match(other, ids).progress for _, other in others), default=0)
        if must_pay and not self._pays(header.progress - saved, header.begun):
            return
        earlier = self._locks.get(state)
        if saved >= self._match(header, ids).progress:
            if earlier and not interim:
                self._locks[state] = earlier._replace(interim=False)
            return
        if earlier:
            earlier.lock.release()
        try:
            self._write(state, header, interim, branch)
        except OutputError as error:
            self._notify_once(f"The text is safe, but its state was not saved. {error}")
            return
        for path, other in others:
            if earlier and path == earlier.path:
                superseded = state.rewinds or earlier.interim
            else:  # a State that can be rewound to any position stands for all of its prefixes
                superseded = state.rewinds and self.block == 1
            if superseded and path.parent == self.folder and _is_prefix(other, ids):
                _evict(path)

    def _write(self, state: State, header: StateHeader, interim: bool, branch: bool) -> None:
        step = str(header.step)
        for image_id, steps in header.encoder_steps.items():
            step += f".{image_id % 10**8}.{steps}"
        name = f"{header.begun}-{step[-100:]}-{_digest(header.ids)}-{state.fingerprint[:16]}"
        # The hash keeps fine-tunes that share a fingerprint from replacing each other's entries.
        name += f"-{short_hash(state.identity)[:8]}"
        path = self.folder / f"{name}{_BRANCH if branch else ''}.state"
        self.make_room(state)
        with writing(path):
            self.model.save_state(state, path)
            self._lock(state, path, interim)

    # ---- Evicting ----

    def refresh_opening(self, ids: list[int], cache_points: Collection[int]) -> None:
        """Counts a prompt's entries at its cache points and at branch points as just used.

        Each turn of a chat saves States and loads only the last. Without this, a few turns would
        evict those of its tools and system prompt, from which the next chat is to start.
        """
        if _is_session(self.folder):
            return
        opening = sorted(
            (header.begun, path)
            for path, header in self._entries(ids)
            if _is_prefix(header, ids)
            and (header.begun in cache_points or path.stem.endswith(_BRANCH))
        )
        for _, path in opening[:_MAX_REFRESHED]:
            with suppress(OSError):
                os.utime(path)

    def make_room(self, state: State) -> bool:
        """Evicts until a State fits, or raises OutputError. False if the cache is turned off."""
        if not self._cap:
            return False
        size = sum(values.nbytes for values in state.arrays().values())
        with writing(self.folder):
            data_dir().mkdir(0o700, parents=True, exist_ok=True)
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            if not self._evict_for(size):
                raise OutputError(
                    f"There is no room for it within state_cap, which is {format_size(self._cap)}. "
                    "Raise that in config.toml, or delete sessions."
                )
            if free_space(self.folder) < size + _MIN_FREE_SPACE:
                raise OSError(0, "the disk is nearly full")
        return True

    def _evict_for(self, size: int) -> bool:
        """Evicts the least recently used files, and a session's only for another session's."""
        files = []
        for path in self._root.glob("*/*.state"):
            with suppress(OSError):
                found = path.stat()
                files.append(_File(_is_session(path.parent), found.st_mtime, found.st_size, path))
        used = sum(file.size for file in files)
        surplus = sum(not file.of_session for file in files) - _MAX_ANONYMOUS
        for_session = _is_session(self.folder)
        evictable = sorted(file for file in files if for_session or not file.of_session)
        if used - sum(file.size for file in evictable) + size > self._cap:
            return False
        for count, file in enumerate(evictable, 1):
            disk_full = count < len(files) and free_space(file.path) < size + _MIN_FREE_SPACE
            if used + size <= self._cap and not disk_full and count > surplus + 1:
                break
            if _evict(file.path):
                used -= file.size
        return used + size <= self._cap


def _is_session(folder: Path) -> bool:
    return folder.name not in (_SHARED, _SERVER)


def _is_prefix(header: StateHeader, ids: list[int]) -> bool:
    """Whether all that a State has begun is of use for the logits that follow `ids`."""
    usable = header.computed < len(ids) or header.has_logits
    return usable and header.ids == array("q", ids[: header.begun])


def _evict(path: Path) -> bool:
    """Deletes an entry unless a living State has locked it, and says whether it is gone."""
    with suppress(OSError):
        if lock := FileLock.try_acquire(path, create=False):
            with lock:
                path.unlink()
    return not path.exists()


def _digest(ids: "array[int]") -> str:
    """A hash of the ids' low halves. It only narrows the search: the ids are compared too."""
    return hashlib.sha256(np.asarray(ids).astype(np.int32).data).hexdigest()[:24]
