"""Reads the terminal in place of Textual, for long pastes, input methods and invalid UTF-8."""

import codecs
import io
import os
import re
import select
import signal
import sys
from collections.abc import Iterator

from textual import events
from textual._xterm_parser import BRACKETED_PASTE_END, BRACKETED_PASTE_START, XTermParser
from textual.message import Message

from k3tui.widgets.fields import MAX_PASTE

_IDLE_SECONDS = 0.1  # an escape with nothing after it for this long is the Esc key
_UNFINISHED = re.compile(r"\x1b(\[[0-9:;]*)?\Z")
# The kitty protocol's key with several characters, as an input method sends a phrase.
_PHRASE = re.compile(r"\x1b\[[0-9:]*;[0-9:]*;([0-9]+(?::[0-9]+)+)u")


class InputDecoder:
    """Turns a terminal's bytes into events, wherever the reads happen to cut them.

    Textual's parser gets everything but pastes, which it gathers slowly and without limit, and
    phrases, on which it gives up after 32 bytes.
    """

    def __init__(self) -> None:
        self._parser = XTermParser()
        self._decode = codecs.getincrementaldecoder("utf-8")(errors="replace").decode
        self._held = ""  # may be the start of a sequence
        self._paste: io.StringIO | None = None

    def feed(self, data: bytes) -> Iterator[Message]:
        text = self._held + self._decode(data)
        unfinished = _UNFINISHED.search(text)
        self._held = unfinished[0] if unfinished else ""
        text = text.removesuffix(self._held)
        while text:
            if self._paste is None:
                keys, begun, text = text.partition(BRACKETED_PASTE_START)
                yield from self._keys(keys)
                self._paste = io.StringIO() if begun else None
            else:
                pasted, ended, text = text.partition(BRACKETED_PASTE_END)
                if self._paste.tell() <= MAX_PASTE:  # a longer paste will be refused anyway
                    self._paste.write(pasted)
                if ended:
                    whole = self._paste.getvalue()
                    self._paste = None
                    yield events.Paste(whole.replace("\0", ""))

    def idle(self) -> Iterator[Message]:
        """Yields what was held back as a possible sequence. Call it when input has paused."""
        yield from self._parser.tick()
        if self._paste is None:
            held = self._held
            self._held = ""
            if held == "\x1b":
                yield events.Key("escape", held)
            else:
                yield from self._keys(held)

    def _keys(self, text: str) -> Iterator[Message]:
        if text:  # the parser takes an empty string as the end of input
            yield from self._parser.feed(_PHRASE.sub(_one_key_each, text))


def _one_key_each(phrase: re.Match[str]) -> str:
    return "".join(f"\x1b[0;;{code}u" for code in phrase[1].split(":"))


if sys.platform == "win32":  # a console delivers characters and not bytes
    from textual.drivers.windows_driver import WindowsDriver

    TerminalDriver = WindowsDriver
else:
    from textual.drivers.linux_driver import LinuxDriver

    class TerminalDriver(LinuxDriver):
        """Textual's driver, with its input read through an InputDecoder."""

        def run_input_thread(self) -> None:
            decoder = InputDecoder()
            while not self.exit_event.is_set():
                if not select.select([self.fileno], [], [], _IDLE_SECONDS)[0]:
                    found = decoder.idle()
                elif data := self._read():
                    found = decoder.feed(data)
                else:  # the terminal has closed, and only its controlling process is sent SIGHUP
                    os.kill(os.getpid(), signal.SIGHUP)
                    return
                for event in found:
                    self.process_message(event)

        def _read(self) -> bytes:
            try:
                return os.read(self.fileno, 1 << 16)
            except OSError:
                return b""
