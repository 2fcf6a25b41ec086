"""Keeps the machine from going to sleep by itself while there is work. The screen may go dark."""

import threading
import time
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from k3tui.errors import K3Error
from k3tui.files import config_dir, read_text
from k3tui.units import MB

_POLL_SECONDS = 2.0


class _Keeper:
    """A thread that holds the system's wake lock until a whole poll has passed with no work.

    So a piece of work costs only a counter, and the gaps between sweeps do not count as idle.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._active = 0
        self._recent = False  # some work has ended since the last poll
        self._running = False

    def begin(self) -> None:
        with self._lock:
            self._active += 1
            if not self._running:
                self._running = True
                threading.Thread(target=self._run, name="k3tui-awake", daemon=True).start()

    def end(self) -> None:
        with self._lock:
            self._active -= 1
            self._recent = True

    def _still_working(self) -> bool:
        """Waits for one poll. If it returns False, the thread must end."""
        time.sleep(_POLL_SECONDS)
        with self._lock:
            self._running = bool(self._active or self._recent)
            self._recent = False
            return self._running

    def _run(self) -> None:
        while self._still_working():
            if _is_allowed():
                from wakepy import keep  # short commands end before they would load it

                with keep.running(on_fail="pass"):  # a server has no desktop to ask, nor sleeps
                    while _is_allowed():
                        if not self._still_working():
                            return


def _is_allowed() -> bool:
    """The setting `keep_awake`. It is read here so that it holds for every command, and at once."""
    with suppress(K3Error, ValueError, RecursionError):  # loading the settings reports these
        settings = tomllib.loads(read_text(config_dir() / "config.toml", MB))
        return settings.get("keep_awake") is not False
    return True


_keeper = _Keeper()


@contextmanager
def keep_awake() -> Iterator[None]:
    """The machine stays awake inside this block, or during each call of a function it decorates."""
    _keeper.begin()
    try:
        yield
    finally:
        _keeper.end()
