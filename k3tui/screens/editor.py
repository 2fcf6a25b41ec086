"""Hands the terminal to the user's own editor, to write a prompt in."""

import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from textual.app import App, SuspendNotSupported

from k3tui.errors import UsageError
from k3tui.files import read_text, writing
from k3tui.request.prompt import MAX_TEXT_LENGTH
from k3tui.system import DEFAULT_EDITOR, split_command


def edit_externally(app: App[Any], text: str) -> str | None:
    """Returns `text` as edited in $VISUAL or $EDITOR, or None if the editor exits with an error."""
    command = os.environ.get("VISUAL") or os.environ.get("EDITOR") or DEFAULT_EDITOR
    with writing("a temporary file"), tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "prompt.txt")
        path.write_text(text, encoding="utf-8", errors="replace")
        if not _run_editor(app, command, path):
            return None
        return read_text(path, MAX_TEXT_LENGTH).removesuffix("\n")


def _run_editor(app: App[Any], command: str, path: Path) -> bool:
    try:
        with app.suspend():
            try:
                return subprocess.call([*split_command(command), path]) == 0
            except (OSError, ValueError) as error:  # the app must resume before it is raised
                cause = getattr(error, "strerror", error)
    except SuspendNotSupported:
        cause = "this terminal cannot be handed over"
    raise UsageError(f"Cannot run {command!r}: {cause}. Set $EDITOR to your editor.")
