"""Hashes a model's weights while it works, so that the work can go on after its files move."""

import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress

from k3tui.errors import ReadError
from k3tui.model import Model


@contextmanager
def hashing_in_background(model: Model) -> Iterator[None]:
    """Hashes the files whose sums are not known, until the block ends.

    Until they are, a copy or a `chmod` cannot be told from other weights. Each finished file is
    remembered, so a short run waits for nothing, and the next goes on from there.
    """
    over = threading.Event()

    def report(_task: str, _fraction: float) -> None:
        if over.is_set():
            raise CancelledError

    def hash_weights() -> None:
        with suppress(CancelledError, ReadError):  # the engine reports a file that it cannot read
            model.hash_weights(report)

    thread = threading.Thread(target=hash_weights, name="k3tui-hashing")
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()
