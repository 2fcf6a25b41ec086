"""Gives the tests on Windows what they take from POSIX elsewhere: signals, and a gated disk."""

import os
import signal
import subprocess
import threading
import time
import uuid
from ctypes import byref, wintypes
from pathlib import Path

from k3tui.system import HANGUP, win32
from k3tui.system.windows import _on_console_event

# A prelude, for `spawn`.
PRELUDE = (
    f"import sys\nsys.path.append({str(Path(__file__).parent)!r})\nimport windows\nwindows.set_up()"
)

_RELAYED = (signal.SIGINT, signal.SIGTERM, HANGUP)


def name_signals():
    signal.SIGKILL = 9
    signal.SIGHUP = HANGUP


def _event(name, number):
    return win32.CreateEventW(None, False, False, f"{name}-{number}")


class Process(subprocess.Popen):
    """A process that runs PRELUDE, and so can be sent signals."""

    def __init__(self, command, env, **options):
        name = uuid.uuid4().hex
        self._events = {number: _event(name, number) for number in _RELAYED}
        self._killed = False
        super().__init__(command, env=env | {"SIGNAL_EVENTS": name}, **options)

    def send_signal(self, number):
        if number == signal.SIGKILL:
            self.kill()
        else:
            win32.SetEvent(self._events[number])

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        if self.poll() is None:
            super().terminate()
            self.wait()
            self.returncode = -signal.SIGKILL


def set_up():
    def relay(number):
        event = _event(os.environ["SIGNAL_EVENTS"], number)
        while win32.WaitForSingleObject(event, win32.INFINITE) == 0:
            signal.raise_signal(number)

    for number in _RELAYED:
        threading.Thread(target=relay, args=[number], daemon=True).start()
    if "GATE" in os.environ:
        from k3tui.engine import native

        native.lib = GatedSteps(native.lib, os.environ["GATE"])


class GatedSteps:
    """Stands in for the C library, and holds a sweep between steps as faults.c holds its reads."""

    READS = 15  # that a step counts as

    def __init__(self, lib, path):
        import numpy as np

        self._lib = lib
        self._counts = np.memmap(path, [("allowed", "u4"), ("begun", "u4")], "r+", shape=())
        self._paused = False

    def __getattr__(self, name):
        return getattr(self._lib, name)

    def k3_pause(self, handle, paused):
        self._paused = paused

    def k3_sweep(self, handle, *arguments):
        self._lib.k3_pause(handle, True)
        while True:
            self._counts["begun"] += self.READS
            while self._counts["begun"] > self._counts["allowed"]:
                time.sleep(0.001)
            result = self._lib.k3_sweep(handle, *arguments)
            if result.status != self._lib.K3_PAUSED or self._paused:
                return result


CLOSE = "close the console"


def obey_user():
    """Types each text that appears in the file `keys` into this process's own console."""

    def type_keys(text):
        from textual.drivers.win32 import INPUT_RECORD, KERNEL32, STD_INPUT_HANDLE, GetStdHandle

        for character in text:
            record = INPUT_RECORD(EventType=1)
            key = record.Event.KeyEvent
            key.bKeyDown, key.wRepeatCount, key.uChar.UnicodeChar = True, 1, character
            console = wintypes.HANDLE(GetStdHandle(STD_INPUT_HANDLE))
            KERNEL32.WriteConsoleInputW(console, byref(record), 1, byref(wintypes.DWORD()))

    def follow(keys):
        while True:
            time.sleep(0.05)
            if keys.exists():
                text = keys.read_bytes().decode()
                keys.unlink()
                if text == CLOSE:  # as Windows does, from a thread of its own
                    _on_console_event(win32.CTRL_CLOSE_EVENT)
                type_keys(text)

    threading.Thread(target=follow, args=[Path("keys")], daemon=True).start()


def let_pilots_wait():
    """Textual's pilot waits after a key until the process's CPU time stands still.

    Here that time moves in ticks of 16 ms, so the pilot is given the event loop's busy time.
    """
    import asyncio

    from textual import _wait

    idle = 0.0

    def select(proactor, timeout=None, select=asyncio.IocpProactor.select):
        nonlocal idle
        start = time.perf_counter()
        events = select(proactor, timeout)
        if threading.current_thread() is threading.main_thread():
            idle += time.perf_counter() - start
        return events

    asyncio.IocpProactor.select = select
    _wait.process_time = lambda: time.perf_counter() - idle
