"""Reads an attachment from the name that a user gave."""

import os
from collections.abc import Iterator
from pathlib import Path

from k3tui.attachments.folders import LeftOut, has_private_key, list_folder
from k3tui.attachments.pdf import is_pdf, read_pdf
from k3tui.attachments.sources import MAX_ATTACHMENT_BYTES, AttachmentSource, Range
from k3tui.chat.attachments import LEFT_OUT, Attachment, attach
from k3tui.errors import UsageError
from k3tui.files import read_lines, read_text
from k3tui.images.image import SUFFIXES as IMAGE_SUFFIXES
from k3tui.text import one_line
from k3tui.units import MB, format_size, plural

MAX_PDFS = 20  # that one glob attaches
MAX_RANGE_DEPTH = 100 * MB  # how far into a file a range of lines may lie

_LIMIT = format_size(MAX_ATTACHMENT_BYTES)
_DOCUMENT_SUFFIXES = (".doc", ".docx", ".epub", ".odp", ".odt", ".pages", ".ppt", ".pptx")
_SHEET_SUFFIXES = (".numbers", ".ods", ".xls", ".xlsx")


def read_attachment(source: AttachmentSource) -> Attachment:
    """Reads a text file, a PDF, a folder or a glob. Raises UsageError if it cannot be attached."""
    name = one_line(source.name)
    if source.glob:
        return _read_folder(source, name)
    if source.is_folder:
        if source.range:
            raise UsageError(f"{name} is a folder, which has no lines. Name a file in it.")
        return _read_folder(source, f"{name.rstrip('/')}/")
    if is_pdf(source.path):
        return read_pdf(source.path, name, source.range)
    if source.range:
        return _read_range(source.path, name, source.range)
    try:
        return _read_file(source.path, name)
    except UsageError as error:
        raise UsageError(_explain(source, name, error)) from None


def files_of(source: AttachmentSource) -> list[Path]:
    """The files that `read_attachment` would open."""
    if source.glob or source.is_folder:
        return [source.path / file for file in list_folder(source).files]
    return [source.path]


def _read_file(path: Path, name: str) -> Attachment:
    return Attachment(name, read_text(path, MAX_ATTACHMENT_BYTES).removesuffix("\n"))


def _explain(source: AttachmentSource, name: str, error: UsageError) -> str:
    """Says why a file cannot be attached as text, with the advice that suits its kind."""
    suffix = source.path.suffix.lower() if source.is_file else ""
    if suffix in IMAGE_SUFFIXES:
        return f"{name} is an image. Attach it with --image."
    if suffix in _DOCUMENT_SUFFIXES:
        return f"{name} is neither text nor a PDF. Export it as one of those."
    if suffix in _SHEET_SUFFIXES:
        return f"{name} is a spreadsheet, not text. Export it as CSV."
    return (
        f"{error} An attachment is a text file of up to {_LIMIT}, some of its lines "
        "(log.txt:1-500), or the path of a PDF or a folder."
    )


def _numbered_pieces(path: Path) -> Iterator[tuple[int, str]]:
    """Each line after its number. A very long line comes in pieces."""
    number = 1
    for piece in read_lines(path, max_chars=1 << 16):
        yield number, piece
        if piece.endswith("\n"):
            number += 1


def _read_range(path: Path, name: str, lines: Range) -> Attachment:
    lines.check(name, "line")
    taken = []
    count = skipped = size = 0
    for number, piece in _numbered_pieces(path):
        if lines.last and number > lines.last:
            break
        count = number
        if number < lines.first:
            skipped += len(piece)
        else:
            size += len(piece.encode())
            taken.append(piece)
        if skipped > MAX_RANGE_DEPTH:
            depth = format_size(MAX_RANGE_DEPTH)
            raise UsageError(f"Those lines are over {depth} into {name}. Copy them to a file.")
        if size > MAX_ATTACHMENT_BYTES:
            raise UsageError(f"Those lines of {name} are over the limit of {_LIMIT}. Take fewer.")
    if not taken:
        raise lines.past_the_end(name, "line", count)
    extent = lines.describe("line", count - lines.first + 1)
    return Attachment(f"{name} ({extent})", "".join(taken).removesuffix("\n"))


def _read_folder(source: AttachmentSource, name: str) -> Attachment:
    """Reads the files of a folder or a glob, each in a block of its own."""
    files, left_out = list_folder(source)
    if sum(file.lower().endswith(".pdf") for file in files) > MAX_PDFS:
        raise UsageError(f"{name} matches over {MAX_PDFS} PDFs, which is the limit. Name fewer.")
    blocks = []
    size = 0
    for file in files:
        attachment = _read_member(source, file, left_out)
        if attachment:
            blocks.append(attachment.block)
            size += len(attachment.text.encode())
        if size > MAX_ATTACHMENT_BYTES:
            raise UsageError(f"{name} has more text than the limit of {_LIMIT}. Name a part of it.")
    if not blocks and left_out:
        raise UsageError(
            f"All of {name} is left out: {left_out}. Name a file itself, or a glob such as *.pdf."
        )
    if not blocks:
        raise UsageError(f"{name} {'matches' if source.glob else 'has'} no file. Check the path.")
    note = f"{LEFT_OUT}{left_out}" if left_out else ""
    return Attachment(f"{name} ({plural(len(blocks), 'file')})", attach(note, blocks))


def _read_member(source: AttachmentSource, file: str, left_out: LeftOut) -> Attachment | None:
    """Reads one file of a folder, or adds it to what is left out."""
    path = source.path / file
    name = one_line(path.as_posix())
    reason = "unreadable"
    try:
        size = path.stat().st_size
        if not size:  # not opened, since a kernel's files have no size and may never end
            return Attachment(name, "")
        if is_pdf(path):
            reason = "unreadable PDF"
            attachment = read_pdf(path, name, None)
            if attachment.left_out:
                left_out.add("some pages", file)
            return attachment
        if size > MAX_ATTACHMENT_BYTES:
            reason = f"over {_LIMIT}"
        elif os.access(path, os.R_OK):
            reason = "not UTF-8"
            attachment = _read_file(path.absolute(), name)
            if not has_private_key(attachment.text):
                return attachment
            reason = "secret"
    except (OSError, UsageError):
        pass
    left_out.add(reason, file)
    return None
