"""`@path` in a prompt: which files it attaches, and where one that is half typed begins."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import regex

from k3tui.attachments.folders import list_folder
from k3tui.attachments.reading import read_attachment
from k3tui.attachments.sources import MAX_ATTACHMENT_BYTES, AttachmentSource, expand
from k3tui.chat.attachments import attach, split_attachments
from k3tui.errors import UsageError
from k3tui.images.image import SUFFIXES, Image
from k3tui.request.images import check_count
from k3tui.sessions.turns import Queued, Turn
from k3tui.text import one_line
from k3tui.units import format_size

# Scripts that put no space between words, and their punctuation.
_WIDE_PUNCTUATION = r"\u3000-\u303f\uff01-\uff0f\uff1a-\uff20\u2014\u2018-\u201d\u2026"
_UNSPACED = rf"\p{{Han}}\p{{Hiragana}}\p{{Katakana}}\p{{Hangul}}\p{{Thai}}ー{_WIDE_PUNCTUATION}"
# The `@` comes before the look behind it, so that a long paste is searched at the speed of memchr.
_AT = rf"@(?<![^\s(,;{_UNSPACED}]@)"
_RANGE = r"(?P<range>(?::|\#L)\d+(?:-L?\d*)?)?"
_MENTION = regex.compile(
    rf"""{_AT} (?=
        (?: "(?P<quoted>[^"\n]{{1,4096}})(?<!@)" | '(?P<quoted>(?:'\\''|[^'\n]){{1,4096}})'
        | “(?P<quoted>[^”\n]{{1,4096}})” ) {_RANGE}
        | "(?P<quoted>[^"\n]{{0,4096}}?/) (?!\S)  # a folder, as Tab leaves it
        | (?P<bare>(?:\\[ ]|(?!{_AT})\S){{1,4096}})
    )""",
    regex.VERBOSE,
)
_UNFINISHED = regex.compile(
    rf"""{_AT}(?:"([^"\n]*)|'([^'\n]*)|((?:\\[ ]|[^\s"'])*))\Z""", regex.REVERSE
)
_PUNCTUATION = ".,;:!?)]}'\"…"
# Where a name may end although no space follows it.
_ENDING = regex.compile(rf"(?<=.)(?:[,;!?)'{_UNSPACED}]|\\[ ])")
_MAX_ENDINGS = 64
_REST_OF_A_PATH = regex.compile(rf"[^,;@{_WIDE_PUNCTUATION}]*(?:/|\.[A-Za-z])")
_LIKE_A_PATH = regex.compile(rf"[^{_WIDE_PUNCTUATION}]*[./][^{_UNSPACED}]*")


def _spellings(mention: "regex.Match[str]") -> Iterator[str]:
    """The names that a mention may stand for, from the longest to the shortest."""
    if mention["quoted"]:
        yield mention["quoted"].replace("'\\''", "'") + (mention["range"] or "")
        return
    bare = mention["bare"]
    names = [bare, bare.rstrip(_PUNCTUATION)]
    ends = [ending.start() for ending in _ENDING.finditer(bare)][:_MAX_ENDINGS]
    for end in reversed(ends):
        # Not `src/` for a file in it that does not exist.
        if Path(bare[:end]).suffix or not _REST_OF_A_PATH.match(bare, end):
            names.append(bare[:end])
    for name in names:
        yield name
        if os.sep == "/":  # its terminals put backslashes in the path of a file that is dragged in
            yield regex.sub(r"\\(\W)", r"\1", name)


def _exists(source: AttachmentSource) -> bool:
    """Whether there is something to attach. A bare `.`, `/` or `~` is taken for prose."""
    if not source.glob:
        is_prose = regex.fullmatch(r"\.*|[/\\~]*", source.name)
        return source.is_file or (source.is_folder and not is_prose)
    if not source.is_folder or "*" not in source.name or source.name.endswith("?"):
        return False
    try:
        files, left_out = list_folder(source)
    except UsageError:  # it is over a limit, which reading it will say
        return True
    return bool(files) or left_out.has_files


def _resolve(text: str) -> tuple[list[AttachmentSource], list[str]]:
    """What a text's mentions name, and the words of those that name nothing."""
    sources, unknown = [], []
    for mention in {m.groups(): m for m in _MENTION.finditer(text)}.values():
        names = list(dict.fromkeys(_spellings(mention)))
        source = next(filter(_exists, map(AttachmentSource.parse, names)), None)
        if source:
            sources.append(source)
        elif mention["quoted"]:
            unknown.append(names[0])
        else:
            unknown.append(mention["bare"].replace("\\ ", " "))
    return list(dict.fromkeys(sources)), unknown


def mentioned(text: str) -> list[str]:
    """The names of the files, folders and globs that a text mentions. Any other `@word` is text."""
    return list(dict.fromkeys(source.name for source in _resolve(text)[0]))


def first_missing(text: str) -> str:
    """The first mention that looks like a path and names nothing."""
    for words in _resolve(text)[1]:
        path = _LIKE_A_PATH.match(words.rstrip(_PUNCTUATION))
        if path or " " in words:
            return path[0] if path else words
    return ""


def attached(text: str, earlier: str = "") -> str:
    """The attachments that a text names, as they stand in front of it.

    A text that is edited keeps those of its `earlier` ones that it names and that are gone now.
    The first reading of a long PDF takes seconds.
    """
    sources, unknown = _resolve(text)
    blocks = [
        attachment.block
        for attachment in split_attachments(earlier)
        if any(words.startswith(attachment.name.rstrip("/")) for words in unknown)
    ]
    for source in sources:
        if _is_image(source):
            continue
        if source.name == "-":  # a file of that name, and not standard input
            source = source._replace(path=source.path.absolute())
        blocks.append(read_attachment(source).block)
        if len(blocks) > 1 and sum(map(len, blocks)) > MAX_ATTACHMENT_BYTES:
            limit = format_size(MAX_ATTACHMENT_BYTES)
            raise UsageError(f"Together, these files are over the limit of {limit}. Name fewer.")
    return attach("", blocks)


def _is_image(source: AttachmentSource) -> bool:
    return source.is_file and source.path.suffix.lower() in SUFFIXES


def attached_images(
    text: str, max_tokens: int | None, earlier: Turn | Queued | None = None
) -> list[Image]:
    """The images that a text names. One that is edited keeps those that it cannot name again."""
    names = [source.name for source in _resolve(text)[0] if _is_image(source)]
    check_count(names)
    found = [replace(Image.open(expand(n).absolute(), max_tokens), name=one_line(n)) for n in names]
    if not earlier:
        return found
    before = earlier.typed if isinstance(earlier, Turn) else earlier.text
    gone = [image for image in earlier.images if image.name not in names]
    kept = [image for image in gone if image.name in text or image.name not in before]
    return [*(replace(image, max_tokens=max_tokens or image.max_tokens) for image in kept), *found]


def unfinished_mention(before: str) -> tuple[int, str] | None:
    """Where the mention at the end of a text starts, and the path that it has so far."""
    match = _UNFINISHED.search(before, max(len(before) - 4096, 0))
    if not match:
        return None
    return match.start(), match[1] or match[2] or (match[3] or "").replace("\\ ", " ")


def as_mention(path: str) -> str:
    """A path as it is typed. A folder's is left open, so that a name in it can follow."""
    if regex.search(r"[\s']", path):
        return f'@"{path}' if path.endswith("/") else f'@"{path}" '
    return f"@{path}" if path.endswith("/") else f"@{path} "
