"""Checks a request's Host, Origin and API key, so that no web page can use the server."""

import hmac
import ipaddress
import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Self
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

_OPEN_PATHS = ("/health",)


@dataclass(frozen=True)
class Access:
    """Which requests the server accepts."""

    key: str | None = None  # without one any is accepted, since clients always send one
    hosts: Collection[str] = ()  # the names that it answers to, besides localhost

    @classmethod
    def from_options(cls, key: str | None = None, *hosts: str) -> Self:
        """The key defaults to `K3TUI_API_KEY`."""
        return cls(key or os.environ.get("K3TUI_API_KEY"), [host.lower() for host in hosts])

    def check(self, headers: Headers, path: str) -> None:
        """Raises HTTPException if a request is not allowed."""
        host = headers.get("host", "")
        if not self._answers_to(host):
            cure = "Use its address, or start it with --allow-host NAME."
            raise HTTPException(403, f"This server does not answer to that Host. {cure}")
        if headers.get("origin") not in (None, f"http://{host}"):
            raise HTTPException(403, "Requests from web pages are refused. Send no Origin.")
        if self.key and path not in _OPEN_PATHS and not self._has_key(headers, self.key):
            raise HTTPException(401, "The API key is wrong. Send it as Authorization: Bearer KEY.")

    def _answers_to(self, host: str) -> bool:
        """Whether a Host is allowed. Any address is, since DNS rebinding needs a name."""
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return name in ("localhost", *self.hosts) or bool(ipaddress.ip_address(name))
        except ValueError:
            return False

    @staticmethod
    def _has_key(headers: Headers, key: str) -> bool:
        given = (headers.get("authorization", "").partition(" ")[2], headers.get("x-api-key", ""))
        return any(hmac.compare_digest(text.encode("latin-1"), key.encode()) for text in given)


@dataclass
class AccessMiddleware:
    app: ASGIApp
    access: Access
    error_response: Callable[[str, Exception], Response]  # for a path

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self.access.check(Headers(scope=scope), scope["path"])
        except HTTPException as error:
            await self.error_response(scope["path"], error)(scope, receive, send)
        else:
            await self.app(scope, receive, send)
