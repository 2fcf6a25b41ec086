"""The date and time that a chat format or template sees."""

from dataclasses import dataclass, field
from datetime import datetime


@dataclass
class Clock:
    """One fixed moment for a whole prompt, and whether the prompt has asked for it.

    With `omit_date`, a format whose date is optional writes none.
    """

    now: datetime = field(default_factory=datetime.now)
    omit_date: bool = False
    was_read: bool = False

    def strftime_now(self, format: str) -> str:
        self.was_read = True
        return self.now.strftime(format)
