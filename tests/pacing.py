"""Holds the engine back, so that a test acts at the point that it chose, on any machine."""

import os
import threading
from pathlib import Path

import numpy as np
from helpers import PATIENCE, wait_until

from k3tui.engine import engine
from k3tui.engine.native import lib

# Preludes, for `spawn`.
_FOLDERS = [str(folder) for folder in Path(__file__).parents[:2]]
_IMPORT = f"import sys\nsys.path += {_FOLDERS}\nimport pacing\n"
REPORT_STOPS = f"{_IMPORT}pacing.engine.lib = pacing.StopReporter()"
LOCKSTEP = f"{_IMPORT}pacing.Lockstep(setattr)"


class GatedDisk:
    """A process that is started with `env` makes only as many reads as the test allows.

    With `--preset ultra` each step of a sweep reads, so the process gets no further than that.
    """

    BATCH = 48  # reads, of the 400 or so in a sweep of the K3 oracle

    def __init__(self, path, env):
        self._counts = np.memmap(path, [("allowed", "u4"), ("begun", "u4")], "w+", shape=())
        self.env = env | {"GATE": str(path)}
        self._stopped = path.with_suffix(".stopped")

    @property
    def stopped(self):
        """Whether a process with the prelude REPORT_STOPS has told its engine to stop."""
        return self._stopped.exists()

    @property
    def blocked(self):
        """Whether a read is waiting."""
        return self._counts["begun"] > self._counts["allowed"]

    def allow(self, reads):
        self._counts["allowed"] += reads

    def allow_until(self, condition):
        """Allows a few reads at a time, and no more once the condition holds."""

        def reached():
            if condition():
                return True
            if self.blocked:
                self.allow(self.BATCH)
            return False

        wait_until(reached, interval=0.001)

    def open(self):
        self._counts["allowed"] = 2**31

    def close(self):
        self._counts["allowed"] = self._counts["begun"]


class StopReporter:
    """Stands in for the C library in a process on a GatedDisk.

    A stopped sweep waits for the reads under way, so until then nothing else shows the stop.
    """

    def __getattr__(self, name):
        return getattr(lib, name)

    def k3_stop(self, handle, stopped):
        lib.k3_stop(handle, stopped)
        if stopped:
            Path(os.environ["GATE"]).with_suffix(".stopped").touch()


class Lockstep:
    """Stands in for the C library in this process, and makes a sweep wait after each step.

    It goes on once its caller has had the Progress of that step, and any stop or pause that the
    caller then asked for has taken effect.
    """

    POLLS = 3  # one to report the step, one to pass on the answer, and one that shows it is done

    def __init__(self, patch):
        self._changed = threading.Condition()
        self._polls = 0
        self._stopped = False
        real = engine.Engine.sweep

        def sweep(model, runs, stopping, pausing):
            def polled():
                with self._changed:
                    self._polls += 1
                    self._changed.notify()
                return stopping()

            return real(model, runs, polled, pausing)

        patch(engine.Engine, "sweep", sweep)
        patch(engine, "lib", self)
        patch(engine, "POLL_SECONDS", 0.0001)

    def __getattr__(self, name):
        return getattr(lib, name)

    def k3_stop(self, handle, stopped):
        lib.k3_stop(handle, stopped)
        with self._changed:
            self._stopped = stopped
            self._changed.notify()

    def k3_sweep(self, handle, *arguments):
        lib.k3_pause(handle, True)
        result = lib.k3_sweep(handle, *arguments)
        if result.status == lib.K3_PAUSED:
            with self._changed:
                enough = self._polls + self.POLLS
                heard = self._changed.wait_for(
                    lambda: self._stopped or self._polls >= enough, PATIENCE
                )
            assert heard, "gave up waiting"
        return result
