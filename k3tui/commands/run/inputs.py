"""Turns the flags of `run`, and the files that they name, into a layer of request fields."""

import os
from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from k3tui.attachments.reading import files_of, read_attachment
from k3tui.attachments.sources import AttachmentSource
from k3tui.batch.input import MAX_PROMPT_FILE_BYTES, with_attachments
from k3tui.commands.shared.console import Console
from k3tui.commands.shared.outputs import flag_of
from k3tui.errors import UsageError
from k3tui.files import read_text
from k3tui.request.image_files import ImageFiles
from k3tui.request.layers import (
    FIELDS,
    Layer,
    build_request,
    chat_only_fields,
    count_prompts,
    is_chat,
    merge,
)
from k3tui.request.messages import parse_messages
from k3tui.request.openai import layer_from_json, parse_json, unwrap
from k3tui.system import stdin_bytes_waiting
from k3tui.validation import checked

_INPUTS = ("prompt_file", "messages", "batch", "json_schema", "config", "load_state")


def input_paths(args: Namespace) -> list[tuple[str, Path]]:
    """Each file that is read, after its flag."""
    paths = [(flag_of(name), getattr(args, name)) for name in _INPUTS if getattr(args, name)]
    paths += [("--file", path) for source in _sources(args) for path in files_of(source)]
    return paths + [("--image", path) for path in args.image]


def _sources(args: Namespace) -> list[AttachmentSource]:
    stdin = AttachmentSource("Standard input", Path("-"))
    return [
        stdin if path == stdin.path else AttachmentSource.parse(path.as_posix())
        for path in args.file
    ]


def read_attachments(args: Namespace, console: Console) -> list[str]:
    """Reads what --file names, and says what it took of anything but a whole text file."""
    blocks = []
    for source in _sources(args):
        attachment = read_attachment(source)
        if attachment.left_out:
            console.warn(f"Attached {attachment.summary}")
        elif attachment.name != attachment.label:
            console.note(f"Attached {attachment.summary}")
        blocks.append(attachment.block)
    return blocks


def layer_from_flags(args: Namespace, console: Console) -> Layer:
    """The request fields that were given, checked as far as they can be without a model."""
    piped = [flag for flag, path in input_paths(args) if str(path) == "-"]
    if len(piped) > 1:
        raise UsageError(f"{' and '.join(piped)} both read standard input. Give one a file.")
    layer = {
        name: value
        for name, value in vars(args).items()
        if name in FIELDS and name not in _INPUTS and value is not False
    }
    if args.image:
        layer["images"] = ImageFiles(args.image)
    if args.json_schema:
        layer["response_format"] = _read_schema(args.json_schema)
    build_request(layer | {"chat": True, "ids": None})  # as a chat, so that no field is left out

    chat_only = chat_only_fields(layer)
    if chat_only and not (is_chat(layer) or args.messages or args.batch):
        raise UsageError(f"{flag_of(chat_only[0])} shapes a chat. Add --chat.")
    if args.prompt_file:
        layer["prompt"] = read_text(args.prompt_file, MAX_PROMPT_FILE_BYTES)
    elif args.messages:
        layer = merge(_read_request(args.messages), layer)
    if args.batch:
        return layer
    return with_attachments(layer, read_attachments(args, console))


def _read_schema(path: Path) -> dict[str, Any]:
    text = read_text(path, MAX_PROMPT_FILE_BYTES)
    try:
        schema = checked("The schema", parse_json(text), Annotated[dict[str, Any], "an object"])
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def _read_request(path: Path) -> Layer:
    """The layer in a file that holds a list of messages, or a whole request with them."""
    text = read_text(path, MAX_PROMPT_FILE_BYTES)
    try:
        found = parse_json(text)
        layer = layer_from_json(unwrap(found) if isinstance(found, dict) else {"messages": found})
        parse_messages(layer.get("messages"))
        if count_prompts(layer) > 1:
            raise UsageError("Give messages alone, with no prompt or ids beside them.")
        build_request(layer)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    return layer


def has_unread_input(args: Namespace) -> bool:
    """Whether text waits on standard input that no flag asks for. None of it is consumed."""
    paths = [path for _, path in input_paths(args)]
    with suppress(OSError):
        named = any(str(p) == "-" or os.path.samestat(p.stat(), os.fstat(0)) for p in paths)
        return not named and not os.isatty(0) and stdin_bytes_waiting() > 0
    return False
