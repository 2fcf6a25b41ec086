"""The requests that a server is working on, as its owner sees them."""

from collections.abc import Sequence
from typing import NamedTuple

from k3tui.scheduler.progress import JobProgress
from k3tui.text import one_line
from k3tui.units import plural


class Client(NamedTuple):
    """A request that is waiting or running. It holds none of the prompt."""

    user_agent: str
    progress: JobProgress

    @property
    def name(self) -> str:
        return one_line(self.user_agent.partition("/")[0], 24) or "A client"

    @property
    def status(self) -> str:
        """Its progress in a few words."""
        progress = self.progress
        return progress.status_before_decode or f"decoding, {plural(progress.decoded, 'token')}"


def describe_server(url: str, clients: Sequence[Client]) -> str:
    """A line for `k3tui status`."""
    work = "; ".join(f"{client.name}: {client.status}" for client in clients[:5]) or "idle"
    more = f"; and {len(clients) - 5} more" if len(clients) > 5 else ""
    return f"Serving at {url}: {work}{more}"
