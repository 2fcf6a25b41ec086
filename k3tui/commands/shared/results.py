"""Writes the results of a run or of perplexity, and says so if one had to go elsewhere."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from k3tui.commands.shared.console import Console
from k3tui.evaluation.routing import Routing, is_finished_routing
from k3tui.files import write_file, write_result
from k3tui.json_files import json_line

_FINISHED = b'"interrupted": false'
_INTERRUPTED = b'"interrupted": true'
_PIECE_BYTES = 1 << 20


def save_json(path: Path, result: dict[str, Any], console: Console, *, overwrite: bool) -> None:
    """For --out. Without `overwrite`, a finished result stays and this one goes beside it."""

    def write(target: Path) -> None:
        write_file(target, json_line(result))

    report_place(path, write_result(path, write, _is_finished_json, finished=overwrite), console)


def save_routing(path: Path, routing: Routing, console: Console) -> None:
    """For --routing."""
    written = write_result(path, routing.save, is_finished_routing, finished=routing.finished)
    report_place(path, written, console)


def report_place(path: Path, written: Path, console: Console) -> None:
    """Says so if an unfinished result for `path` was `written` to another file."""
    if written != path:
        console.warn(f"{path} keeps its earlier result. The unfinished one is in {written}.")


def _is_finished_json(path: Path) -> bool | None:
    """None if the file holds no result. It is searched, since it may be too large to parse."""
    finished = None
    with suppress(OSError):
        if not path.is_file():
            return None
        with path.open("rb") as file:
            text = b""
            while piece := file.read(_PIECE_BYTES):
                text = text[-len(_FINISHED) :] + piece
                if _INTERRUPTED in text:
                    return False
                if _FINISHED in text:
                    finished = True
    return finished
