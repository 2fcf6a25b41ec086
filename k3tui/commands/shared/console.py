"""Standard error for the user's eyes: notes, and a progress bar or timed lines in a log."""

import math
import os
import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Self, TextIO

import rich.console
from rich.table import Table
from rich.text import Text

from k3tui.running import Registration
from k3tui.text import printable
from k3tui.units import format_time

_BAR_SECONDS = 0.2  # between updates of the bar on a terminal
_LOG_SECONDS = 30  # between lines of progress in a log
_BAR_WIDTH = 16

# Draws after the cursor, dimmed and without wrapping, and puts the cursor back.
_AFTER_CURSOR = "\x1b7\x1b[?7l\x1b[2m{}\x1b[K\x1b[0m\x1b[?7h\x1b8"
_ERASE = "\x1b[K"


class Console:
    """Reports to standard error, and keeps that from mixing with a model's text."""

    def __init__(self, *, quiet: bool = False) -> None:
        self._quiet = quiet
        self._live = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._start = time.monotonic()
        self._shown = -math.inf if self._live else self._start
        self._drawn = False
        self._open_line: TextIO | None = None  # the stream that left a line unfinished
        self._task = ""
        self._task_began = 0.0
        self._first_fraction = 0.0  # of the task, which may have been resumed
        self._registration: Registration | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.clear()
        if self._registration:
            self._registration.close()

    def register(self, command: str, model: str) -> None:
        """Has `k3tui status` list this process with its progress, until the console closes."""
        self._registration = Registration(command, model)
        for notice in self._registration.notices:
            self.note(notice)

    @property
    def needs_publishing(self) -> bool:
        """Whether it is time for `publish`."""
        return bool(self._registration and self._registration.needs_update)

    def publish(self, progress: object) -> None:
        """Sets the line that `k3tui status` shows, and prints nothing."""
        if self._registration and self.needs_publishing:
            self._registration.publish(str(progress))

    def _to_stderr(self, text: str) -> None:
        with suppress(OSError):  # the terminal may have gone, and the work must still be saved
            sys.stderr.write(text)
            sys.stderr.flush()

    def _erase(self) -> None:
        if self._drawn:
            self._to_stderr(_ERASE)
            self._drawn = False

    def clear(self) -> None:
        """Takes the bar away, and ends any unfinished line."""
        self._erase()
        stream = self._open_line
        self._open_line = None
        if stream:
            with suppress(OSError):
                print(file=stream, flush=True)

    def write(self, text: str, stream: TextIO) -> None:
        """Prints a model's text: exact in a pipe or a file, and harmless on a terminal."""
        if not text:
            return
        if stream is sys.stderr or stream.isatty():
            if self._open_line is not stream:
                self.clear()
            self._erase()
            self._open_line = None if text.endswith("\n") else stream
            text = printable(text)
        if stream is sys.stderr:
            self._to_stderr(text)
        else:
            stream.write(text)
            stream.flush()

    def note(self, text: object) -> None:
        """Prints an estimate, a summary or the like, unless it is quiet."""
        if not self._quiet:
            self.warn(text)

    def warn(self, text: object) -> None:
        """Prints a notice even if it is quiet, since the result may not be what was meant."""
        self.clear()
        self._to_stderr(f"{printable(text)}\n")

    @property
    def needs_update(self) -> bool:
        """Whether it is time for `show`."""
        return self._needs_drawing or self.needs_publishing

    @property
    def _needs_drawing(self) -> bool:
        pause = _BAR_SECONDS if self._live else _LOG_SECONDS
        return not self._quiet and time.monotonic() > self._shown + pause

    def show(self, line: object, fraction: float) -> None:
        """Draws the progress bar on a terminal, or else prints the line with the time."""
        self.publish(line)
        if not self._needs_drawing:
            return
        self._shown = time.monotonic()
        if not self._live:
            self.note(f"[{time.strftime('%H:%M:%S')}] {line}")
            return
        filled = round(_BAR_WIDTH * fraction)
        bar = f"{'  ' if self._open_line else ''}{'█' * filled}{'░' * (_BAR_WIDTH - filled)}"
        self._to_stderr(_AFTER_CURSOR.format(f"{bar} {printable(line)}"))
        self._drawn = True

    def report(self, task: str, fraction: float) -> None:
        """Shows progress through a task, with the time left at the pace so far."""
        if task != self._task:
            self._task = task
            self._task_began = time.monotonic()
            self._first_fraction = fraction
            if not self._live:
                self.note(f"{task}…")
        if self.needs_update:
            spent = time.monotonic() - self._task_began
            done = fraction - self._first_fraction
            left = f" · {format_time(spent / done * (1 - fraction))} left" if done > 0 else ""
            self.show(f"{task} · {fraction:.0%}{left}", fraction)


def print_next(*commands: str) -> None:
    print("\nNext:", *(f"  {printable(command)}" for command in commands), sep="\n")


def print_table(rows: Iterable[Sequence[object]]) -> None:
    table = Table.grid(padding=(0, 2))
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    for line in rich.console.Console(width=sys.maxsize).render_lines(table, pad=False):
        print("".join(segment.text for segment in line).rstrip())
