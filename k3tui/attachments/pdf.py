"""Attaches the text of a PDF.

pypdf runs in a process of its own (`pdf_pages.py`). So it takes none of the budget, does not slow
typing, and can be stopped if a damaged file makes it loop.
"""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from typing import Any

from k3tui.attachments.sources import MAX_ATTACHMENT_BYTES, Range
from k3tui.chat.attachments import LEFT_OUT, Attachment
from k3tui.checkpoint.file_sums import Stamp
from k3tui.errors import UsageError
from k3tui.units import MB, format_size, plural

MAX_PDF_BYTES = 200 * MB
MAX_PAGES = 500  # at a time
MAX_SECONDS = 120

_HEADER = b"%PDF-"
_readers: set["subprocess.Popen[bytes]"] = set()


def is_pdf(path: Path) -> bool:
    """Whether a file is named as a PDF, or begins as one. A pipe is not opened."""
    if not os.path.isfile(path):  # noqa: PTH113 (it never raises)
        return False
    with suppress(OSError), path.open("rb") as file:
        return path.suffix.lower() == ".pdf" or file.read(len(_HEADER)) == _HEADER
    return False


def stop_reading() -> None:
    """Stops every PDF that is being read, so that the program need not wait to exit."""
    for reader in list(_readers):
        reader.kill()


def read_pdf(path: Path, name: str, pages: Range | None) -> Attachment:
    """The text of some or all of the pages. Its last line names those whose text cannot be had."""
    wanted = pages or Range()
    wanted.check(name, "page")
    found = _extract(path, name, wanted)
    count, fewer = found.get("count", 0), f"Name some of its pages, as in {name}:1-20."
    max_text = format_size(MAX_ATTACHMENT_BYTES)
    problems = {
        "encrypted": f"{name} needs a password. Open it, and save or print a copy that has none.",
        "damaged": f"{name} is a damaged PDF, or only a part of one. Fetch or export it again.",
        "pages": f"{name} has {count:,} pages, and the limit is {MAX_PAGES} at a time. {fewer}",
        "time": f"{name} was not read within the limit of {MAX_SECONDS} s. {fewer}",
        "text": f"{name} has more text than the limit of {max_text}. {fewer}",
    }
    if "problem" in found:
        raise UsageError(problems[found["problem"]])
    if not found["pages"]:
        raise wanted.past_the_end(name, "page", count)

    texts = []
    faults: dict[str, list[int]] = {}
    for number, (text, fault) in enumerate(found["pages"], wanted.first):
        if text:
            texts.append(f"[Page {number}]\n{text}")
        if fault:
            faults.setdefault(fault, []).append(number)
    extent = pages.describe("page", len(found["pages"])) if pages else plural(count, "page")
    if not texts:
        raise UsageError(_why_no_text(f"{name} ({extent})" if pages else name, faults))
    if faults:
        notes = (f"{_as_ranges(numbers)} ({fault})" for fault, numbers in faults.items())
        texts.append(LEFT_OUT + "; ".join(notes))
    return Attachment(f"{name} ({extent})", "\n\n".join(texts))


def _why_no_text(name: str, faults: dict[str, list[int]]) -> str:
    if "damaged" in faults:
        return f"{name} is a damaged PDF: no page can be read. Fetch or export it again."
    ocr = "Put it through OCR first, with a tool such as ocrmypdf."
    if "only pictures" in faults:
        return f"{name} has pictures and no text, as a scan does. {ocr}"
    if "unknown letters" in faults:
        return f"{name} has fonts that do not say which letter is which. {ocr}"
    return f"{name} has no text: its pages are blank, or its letters are drawn as shapes. {ocr}"


def _as_ranges(numbers: Sequence[int]) -> str:
    """Writes 1, 2, 3, 7 as "pages 1-3, 7"."""
    ranges = []
    for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        first, *rest = (number for _, number in run)
        ranges.append(f"{first}-{rest[-1]}" if rest else str(first))
    return f"{'pages' if len(numbers) > 1 else 'page'} {', '.join(ranges)}"


def _extract(path: Path, name: str, pages: Range) -> dict[str, Any]:
    """What `pdf_pages.py` finds in a file. It runs once for as long as the file is unchanged."""
    try:
        with path.open("rb") as file:
            stamp = Stamp.of(path)
            start = file.read(1024)
    except OSError as error:
        raise UsageError(f"Cannot read {name}: {error.strerror}. Check the path.") from None
    if _HEADER not in start:
        raise UsageError(
            f"{name} is not a PDF, whatever its name says. Fetch it again, or rename it."
        )
    if stamp.size > MAX_PDF_BYTES:
        raise UsageError(f"{name} is over the limit of {format_size(MAX_PDF_BYTES)}. Split it.")
    return _extraction(path.absolute(), pages, stamp).result(name)


class _Extraction:
    """One run of `pdf_pages.py`, which threads share: the app reads a draft's files at each key."""

    def __init__(self, path: Path, pages: Range) -> None:
        limits = [pages.first, pages.last or sys.maxsize, MAX_PAGES, MAX_ATTACHMENT_BYTES]
        # Without -P, a module in the current folder could stand in for one of pypdf's.
        module = [sys.executable, "-P", "-m", "k3tui.attachments.pdf_pages"]
        self._command = [*module, str(path), *map(str, limits)]
        self._lock = threading.Lock()
        self._found: dict[str, Any] = {}

    def result(self, name: str) -> dict[str, Any]:
        with self._lock:
            if not self._found:
                self._found = self._run(name)
            return self._found

    def _run(self, name: str) -> dict[str, Any]:
        quiet = subprocess.DEVNULL
        with subprocess.Popen(
            self._command, stdin=quiet, stdout=subprocess.PIPE, stderr=quiet
        ) as reader:
            _readers.add(reader)
            try:
                output, _ = reader.communicate(timeout=MAX_SECONDS)
            except subprocess.TimeoutExpired:
                return {"problem": "time"}
            finally:
                reader.kill()
                _readers.discard(reader)
        if reader.returncode:
            raise UsageError(f"The reading of {name} was stopped before its end. Try it again.")
        return dict(json.loads(output))


@lru_cache(32)
def _extraction(path: Path, pages: Range, stamp: Stamp) -> _Extraction:
    return _Extraction(path, pages)
