"""JSON as k3tui writes it: small versioned records, and documents too large to hold in memory."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from k3tui.errors import K3Error
from k3tui.files import open_to_read, replacing, writing
from k3tui.system import replace_file

Record = TypeVar("Record", bound=msgspec.Struct)


class RecordError(K3Error):
    """A record's file is unreadable, damaged or too new. Its `problem` names the file."""

    exit_status = 2


def read_record(path: Path, kind: type[Record]) -> Record | None:
    """The record in a JSON file, or None if there is no such file. May raise RecordError.

    `kind` has a `version` field, a Literal of the versions that it can read.
    """
    try:
        with open_to_read(path) as file:
            # msgspec's own parser refuses the lone surrogates of a path that is not UTF-8.
            return msgspec.convert(json.load(file), kind)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise RecordError(f"Cannot read {path}: {error.strerror}.", "Check its drive.") from None
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise RecordError(
            f"{path} is damaged, or from a newer k3tui: {error}.", "Delete it or upgrade."
        ) from None


def write_record(
    path: Path,
    record: msgspec.Struct,
    *,
    durable: bool = True,
    enc_hook: Callable[[Any], Any] | None = None,
) -> None:
    """Replaces a JSON file atomically. `enc_hook` converts the types that msgspec does not know.

    With `durable` off it does not wait for the disk. The folder must then exist, and have only
    one writer of this file.
    """
    text = json.dumps(msgspec.to_builtins(record, enc_hook=enc_hook), indent=1).encode()
    if durable:
        with replacing(path, make_folder=True) as partial:
            partial.write_bytes(text)
    else:
        with writing(path):
            partial = path.with_suffix(".new")
            partial.write_bytes(text)
            replace_file(partial, path)


def json_parts(value: Any, *, allow_nan: bool = False, compact: bool = False) -> Iterator[str]:
    """The JSON text of `value`, in pieces. An iterator becomes a list, an item at a time.

    An iterator may be at any depth among objects and other iterators, but not in a list.
    """
    comma, colon = (",", ":") if compact else (", ", ": ")
    if isinstance(value, dict) and _has_iterator(value):
        separator = "{"
        for key, item in value.items():
            yield f"{separator}{json.dumps(key)}{colon}"
            yield from json_parts(item, allow_nan=allow_nan, compact=compact)
            separator = comma
        yield "}"
    elif isinstance(value, Iterator):
        yield "["
        for index, item in enumerate(value):
            if index:
                yield comma
            yield from json_parts(item, allow_nan=allow_nan, compact=compact)
        yield "]"
    else:
        yield json.dumps(value, allow_nan=allow_nan, separators=(comma, colon))


def _has_iterator(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_has_iterator, value.values()))
    return isinstance(value, Iterator)


def json_line(value: Any) -> Iterator[bytes]:
    """The pieces of `json_parts` as bytes, and then a newline."""
    yield from map(str.encode, json_parts(value))
    yield b"\n"
