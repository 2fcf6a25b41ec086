"""Prints the text of a PDF's pages as JSON, for `pdf.py`, which runs this module as a program."""

import json
import logging
import re
import sys
import unicodedata
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any, BinaryIO

from pypdf import PageObject, PdfReader

_LIGATURE = re.compile("[\ufb00-\ufb06]")
_NO_LETTER = re.compile("[\0-\x08\x0e-\x1f\ud800-\uf8ff\ufffd]")  # from a font with no map to text


def _read(file: BinaryIO, first: int, last: int, max_pages: int, max_bytes: int) -> dict[str, Any]:
    """The number of pages, and either a `problem` or the text and any fault of each page."""
    reader = PdfReader(file)
    if reader.is_encrypted and not reader.decrypt(""):  # one that only forbids copying has none
        return {"problem": "encrypted"}
    count = len(reader.pages)
    wanted = range(count)[first - 1 : last]
    if len(wanted) > max_pages:
        return {"count": count, "problem": "pages"}
    pages = []
    size = 0
    for index in wanted:
        text, fault = _read_page(reader.pages[index])
        pages.append((text, fault))
        size += len(text.encode())
        if size > max_bytes:
            return {"count": count, "problem": "text"}
    return {"count": count, "pages": pages}


def _read_page(page: PageObject) -> tuple[str, str]:
    """A page's text, and the reason if any of it is missing."""
    # pypdf only logs an object that it cannot find or decompress, and goes on with what it has.
    complaints = BufferingHandler(sys.maxsize)
    logging.getLogger("pypdf").handlers = [complaints]
    try:
        text = "\n".join([page.extract_text(), *_form_fields(page)]).strip()
        has_pictures = not text and bool(page.images.keys())
    except Exception:  # a damaged file can make pypdf raise anything
        return "", "damaged"
    text, unknown = _NO_LETTER.subn("\ufffd", text)
    text = _LIGATURE.sub(lambda match: unicodedata.normalize("NFKC", match[0]), text)
    if 2 * unknown > len(text):
        return "", "unknown letters"
    if any(record.name == "pypdf.filters" or not text for record in complaints.buffer):
        return text, "damaged"
    if not text:
        return "", "only pictures" if has_pictures else "no text"
    return text, ""


def _form_fields(page: PageObject) -> list[str]:
    """What has been filled in, which is no part of a page's own text."""
    lines = []
    for reference in page.annotations or ():
        field = reference.get_object() or {}
        if "/T" not in field and "/Parent" in field:
            field = field["/Parent"]
        if "/T" in field and "/V" in field and isinstance(field["/V"], str) and field["/V"]:
            lines.append(f"{field['/T']}: {field['/V']}")
    return list(dict.fromkeys(lines))


def main(path: str, *limits: str) -> None:
    try:
        with Path(path).open("rb") as file:
            found = _read(file, *map(int, limits))
    except Exception:
        found = {"problem": "damaged"}
    json.dump(found, sys.stdout)


if __name__ == "__main__":
    main(*sys.argv[1:])
