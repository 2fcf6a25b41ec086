"""What a command may keep in the State cache."""

from argparse import Namespace

from k3tui.commands.shared.console import Console
from k3tui.config import Settings, load_settings
from k3tui.errors import K3Error
from k3tui.model import State
from k3tui.scheduler.state_cache import StateCache


class ReadOnlyStateCache(StateCache):
    """Finds saved States and adds none, for text that must not outlive its sessions."""

    def worth_saving(self, ids: list[int], previous: int = 0) -> bool:
        return False

    def branch_points(self, ids: list[int], start: int) -> list[int]:
        return []

    def save(self, state: State, *, interim: bool = False, branch: bool = False) -> None:
        pass


def state_cap(args: Namespace, console: Console) -> int:
    """The State cache's cap in bytes. A damaged config gives the default, and a note."""
    try:
        return 0 if args.no_cache else load_settings().state_cap_bytes
    except K3Error as error:
        console.warn(f"Using the default state_cap. {error}")
        return Settings().state_cap_bytes
