"""Records the dial being turned, on a real terminal and in real time, for the docs.

The model is Granite, so run `k3tui download granite` first.
"""

import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing

import pyte
from PIL.Image import Image

from k3tui.catalog.find import download_folder, find_folder
from k3tui.config import remember
from tools.frames import cells, draw, save_gif
from tools.runs import ROOT
from tools.terminal import Terminal

DOCS = ROOT / "docs"
_ROWS, _FRAME_SECONDS = 36, 0.15
_F2, _RIGHT = "\x1bOQ", "\x1b[C"
_MODEL = "granite"
_PROMPT = "Tell me a long story about a lighthouse."
_TURN = [*[(_RIGHT, 0.1)] * 10, ("", 3)]
_SCRIPT = [(_PROMPT, 0.8), ("\r", 7), (_F2, 2), *_TURN * 3]  # keys, then seconds


def record(terminal: Terminal) -> Iterator[tuple[float, int]]:
    """Times, and how many bytes had come by each. Drawing now would slow the engine."""
    for keys, seconds in _SCRIPT:
        terminal.type(keys)
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            if not terminal.read(0.01):  # in a lull, no frame is half written
                yield time.monotonic(), len(terminal.received)


def frames(received: bytes, moments: list[tuple[float, int]]) -> Iterator[tuple[float, Image]]:
    screen = pyte.Screen(120, _ROWS)
    fed = 0
    next_frame = moments[0][0] + _FRAME_SECONDS
    parser = pyte.ByteStream(screen)
    for moment, count in moments:
        if moment >= next_frame and count > fed:
            parser.feed(received[fed:count])
            fed = count
            next_frame = moment + _FRAME_SECONDS
            yield moment, draw(cells(screen))


def main() -> None:
    folder = find_folder(_MODEL).absolute()
    with tempfile.TemporaryDirectory() as os.environ["K3TUI_HOME"]:
        download_folder(_MODEL).parent.mkdir(parents=True)
        download_folder(_MODEL).symlink_to(folder)
        remember({"seed": 1, "max_tokens": 1000, "preset": "450MB"})
        terminal = Terminal(_MODEL, "--chat", env={"COLORTERM": "truecolor"}, rows=_ROWS)
        with closing(terminal):
            terminal.wait_for("RSS", 90)
            moments = list(record(terminal))
    drawn = list(frames(terminal.received, moments))
    save_gif(drawn, DOCS / "dial.gif")
    drawn[-1][1].save(DOCS / "dial.png", optimize=True)


if __name__ == "__main__":
    main()
