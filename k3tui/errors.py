"""Every failure that k3tui explains to its user, each with the exit status of `k3tui run`."""

__all__ = [
    "BudgetError",
    "DraftModelError",
    "K3Error",
    "ModelError",
    "OutputError",
    "ReadError",
    "StateError",
    "UsageError",
]


INTERRUPTED = 5  # the one exit status that is no failure


class K3Error(Exception):
    """A failure whose message says what is wrong, where, and what to do.

    `problem` is the message without its `cure`, for a caller that has other advice to give.
    """

    exit_status = 1

    def __init__(self, problem: str, cure: str = "") -> None:
        super().__init__(f"{problem} {cure}" if cure else problem)
        self.problem = problem


class UsageError(K3Error):
    """An argument, a prompt or a setting cannot be used."""

    exit_status = 2


class ContextError(UsageError):
    """A prompt has more tokens than the model's context holds."""


class ModelError(K3Error):
    """The checkpoint is incomplete, damaged or of an unsupported family."""

    exit_status = 2


class DraftModelError(ModelError):
    """The draft model is missing, damaged, or made for another model."""


class StateError(K3Error):
    """A state file is damaged, too new, or belongs to another model."""

    exit_status = 2


class BudgetError(UsageError):
    """The budget is below `min_budget`, the smallest one in bytes that works."""

    def __init__(self, problem: str, min_budget: int, cure: str = "") -> None:
        super().__init__(problem, cure)
        self.min_budget = min_budget


class OutputError(K3Error):
    """A file could not be written."""

    exit_status = 3


class ReadError(K3Error):
    """A weight could not be read. The State is intact, and the sweep can be tried again."""

    exit_status = 4
