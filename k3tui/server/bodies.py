"""JSON bodies of requests and responses. A request's is held to limits before it is parsed."""

import re
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager
from typing import Annotated, Any

import numpy as np
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from k3tui.errors import UsageError
from k3tui.files import decode_text
from k3tui.json_files import json_parts
from k3tui.request.openai import parse_json
from k3tui.units import MB

MAX_BODY_BYTES = 8 * MB
MAX_IN_FLIGHT = 2 * MAX_BODY_BYTES  # of all the bodies that are being read or parsed
SMALL_BODY_BYTES = MB // 10  # no larger, and it never waits for others
MAX_DEPTH = 64
MAX_CONTAINERS = 50_000
MAX_VALUES = 1_100_000

_BODY_COPIES = 5  # that are held at once while it is parsed
_VALUE_BYTES = 72  # for a number, and its place in each list that it passes through

Json = dict[str, Any]
Flag = Annotated[bool | None, "true or false"]

_STRINGS = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)


def json_pieces(value: Any) -> Iterator[bytes]:
    """A value's JSON, a piece at a time. Its long lists may be given as iterators."""
    return map(str.encode, json_parts(value, allow_nan=True, compact=True))


def typed_event(type_: str, /, **fields: Any) -> Iterator[bytes]:
    """A server-sent event that has its type both as its name and in its data."""
    yield f"event: {type_}\ndata: ".encode()
    yield from json_pieces({"type": type_, **fields})
    yield b"\n\n"


def json_response(
    value: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(b"".join(json_pieces(value)), status, headers, "application/json")


class BodyReader:
    """Reads request bodies, within a limit for each and a limit for all of them together."""

    def __init__(self) -> None:
        self._in_flight = 0

    @asynccontextmanager
    async def read(self, request: Request) -> AsyncIterator[bytearray]:
        """A body, which counts as in flight until the block ends."""
        # A web page can post other content types with no CORS preflight.
        kind = request.headers.get("content-type", "").partition(";")[0]
        if kind.strip().lower() != "application/json":
            raise HTTPException(415, "Send the body with Content-Type: application/json.")
        too_large = HTTPException(413, f"The body is over the limit of {MAX_BODY_BYTES // MB} MB.")
        if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
            raise too_large
        body = bytearray()
        try:
            async for chunk in request.stream():
                body += chunk
                self._in_flight += len(chunk)
                if len(body) > MAX_BODY_BYTES:
                    raise too_large
                if self._in_flight > MAX_IN_FLIGHT and len(body) > SMALL_BODY_BYTES:
                    raise HTTPException(429, "Too many large requests are arriving. Try again.")
            yield body
        finally:
            self._in_flight -= len(body)


def parsing_bytes(body: bytearray) -> int:
    """The memory that it takes to parse a body, and to check and encode its prompt."""
    return _BODY_COPIES * len(body) + _VALUE_BYTES * min(body.count(b","), MAX_VALUES)


def parse_body(body: bytearray) -> Json:
    text = decode_text(bytes(body), "The body")
    _check_structure(np.frombuffer(_STRINGS.sub("", text).encode(), np.uint8))
    parsed = parse_json(text)
    if not isinstance(parsed, dict):
        raise UsageError("The body should be a JSON object.")
    return parsed


def _check_structure(outside_strings: np.typing.NDArray[np.uint8]) -> None:
    """Limits the nesting and the count of values. Brackets take 50 times their size once parsed."""
    folded = outside_strings | 0x20  # which makes square brackets curly
    opens = folded == ord("{")
    closes = folded == ord("}")
    values = np.count_nonzero(outside_strings == ord(","))
    if np.count_nonzero(opens | closes) > 2 * MAX_CONTAINERS or values > MAX_VALUES:
        raise UsageError(
            f"The body is over the limit of {MAX_CONTAINERS:,} lists and objects, "
            f"or of {MAX_VALUES:,} values."
        )
    if np.cumsum(np.where(opens[opens | closes], 1, -1)).max(initial=0) > MAX_DEPTH:
        raise UsageError(f"The body is nested over the limit of {MAX_DEPTH} deep.")
