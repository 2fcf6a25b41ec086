"""Run Kimi K3 exactly, from disk. docs/api.md describes the names below; no others are public."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from k3tui.conversation.chat import Chat, Message
    from k3tui.conversation.events import (
        Finished,
        Notice,
        Progress,
        Prompted,
        Resting,
        Sweep,
        Token,
    )
    from k3tui.conversation.generate import generate, score
    from k3tui.conversation.job import Job
    from k3tui.conversation.sampling import Sampling, Score
    from k3tui.engine.presets import Budget
    from k3tui.engine.state import State
    from k3tui.engine.tokenizer import Tokenizer
    from k3tui.errors import K3Error
    from k3tui.models.model import Model

__version__ = "0.1.0"

__all__ = [
    "Budget",
    "Chat",
    "Finished",
    "Job",
    "K3Error",
    "Message",
    "Model",
    "Notice",
    "Progress",
    "Prompted",
    "Resting",
    "Sampling",
    "Score",
    "State",
    "Sweep",
    "Token",
    "Tokenizer",
    "generate",
    "score",
]

_HOMES = ("conversation.generate", "conversation.events", "conversation.job", "models.model")


def __getattr__(name: str) -> object:
    """Imports on first use, so that `k3tui --help` waits for none of it."""
    if name in __all__:
        for home in ("errors", *_HOMES):
            if hasattr(module := import_module(f"k3tui.{home}"), name):
                return getattr(module, name)
    raise AttributeError(f"module 'k3tui' has no attribute {name!r}")
