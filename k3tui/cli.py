"""The `k3tui` command: parse, hand over to a subcommand, and explain any failure."""

import io
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module

from k3tui.commands.parser import parse
from k3tui.errors import INTERRUPTED, K3Error
from k3tui.system import is_closed_pipe, prepare_terminal
from k3tui.text import printable


def main(argv: Sequence[str] | None = None) -> int:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy's threads would have nothing to do
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="replace", newline="\n")
    prepare_terminal()
    try:
        args = parse(sys.argv[1:] if argv is None else argv)
        status: int = import_module(f"k3tui.commands.{args.command}").main(args)
        sys.stdout.flush()
    except K3Error as error:
        status = _complain(error, error.exit_status)
    except MemoryError:
        status = _complain("Memory ran out. Close other programs, or choose a smaller preset.", 1)
    except KeyboardInterrupt:
        status = INTERRUPTED
    except OSError as error:
        message = f"{error.filename or 'Output'} failed: {error.strerror or error}."
        status = INTERRUPTED if is_closed_pipe(error) else _complain(message, 1)
    _silence_dead_streams()
    return status


def _complain(message: object, status: int) -> int:
    with suppress(OSError):
        print(f"k3tui: {printable(message)}", file=sys.stderr)
    return status


def _silence_dead_streams() -> None:
    """Otherwise Python would try them again on its way out, and report that."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
