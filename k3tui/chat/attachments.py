"""How attachments stand in a prompt: each is a label, and then its text in a fence."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from k3tui.units import plural

LEFT_OUT = "Left out: "  # begins the last line of a folder's or a PDF's text, if any of it is

_OPENING = re.compile(r"([^\n]+):\n(```+)\n")
_EXTENT = re.compile(r" \((?:lines? [\d-]+|(?P<parts>pages? [\d-]+|[\d,]+ (?:page|file)s?))\)\Z")


class Attachment(NamedTuple):
    """A file, a part of one, or several. The text of several is made of their own blocks."""

    label: str  # "a.py", "a.py (lines 10-20)", "paper.pdf (12 pages)" or "src/ (8 files)"
    text: str

    @property
    def block(self) -> str:
        """The label, then the text in a fence that nothing in the text can close."""
        longest = max((len(run[0]) for run in re.finditer("```+", self.text)), default=2)
        fence = "`" * (longest + 1)
        return f"{self.label}:\n{fence}\n{self.text}\n{fence}"

    @property
    def name(self) -> str:
        """The path or the glob in the label."""
        return _EXTENT.sub("", self.label)

    @property
    def left_out(self) -> str:
        """The files or the pages that are left out, and why."""
        last_line = self.text[self.text.rfind("\n") + 1 :]
        extent = _EXTENT.search(self.label)
        if extent and extent["parts"] and last_line.startswith(LEFT_OUT):
            return last_line.removeprefix(LEFT_OUT)
        return ""

    @property
    def summary(self) -> str:
        """One line that says what is attached, and what is not."""
        if self.left_out:
            return f"{self.label} · left out: {self.left_out}"
        if self.name != self.label:
            return self.label
        lines = self.text.count("\n") + 1 if self.text else 0
        return f"{self.label} ({plural(lines, 'line')})"


def attach(prompt: str, attachments: Iterable[str]) -> str:
    """The attachments and then the prompt, so that another question about them reuses a State."""
    return "\n\n".join(filter(None, [*attachments, prompt]))


def split_attachments(prompt: str) -> list[Attachment]:
    """The attachments that `attach` put at the start of a prompt."""
    found = []
    start = 0
    while opening := _OPENING.match(prompt, start):
        closing = f"\n{opening[2]}"
        end = prompt.find(closing, opening.end())
        attachment = Attachment(opening[1], prompt[opening.end() : end])
        after = end + len(closing)
        if end < 0 or prompt[after : after + 2] not in ("", "\n\n"):
            break
        if len(attachment.block) != after - start:  # someone typed a longer fence
            break
        found.append(attachment)
        start = after + 2
    return found


def omissions(files: str) -> Iterator[str]:
    """Says what each of the attachments in a text leaves out, if anything."""
    for attachment in split_attachments(files):
        if attachment.left_out:
            yield f"leaves out {attachment.left_out}"
