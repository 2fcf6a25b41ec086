"""The list of queued prompts, above the status line."""

from textual.content import Content
from textual.widgets import Static

from k3tui.sessions.session import Session
from k3tui.text import one_line

_MAX_LINES = 3


class QueuedPrompts(Static):
    """Shows any refused prompt, the first few queued ones and some notes. It hides when empty."""

    DEFAULT_CSS = """
    QueuedPrompts {
        display: none;
        padding: 0 1;
        color: $foreground-muted;
        text-wrap: nowrap;
        text-overflow: ellipsis;
    }
    """

    def show(self, session: Session, *notes: str) -> None:
        queue, refused = session.queue, session.refused
        lines = [
            Content.assemble((f"Queued {number} ", "$text-accent"), one_line(queued.summary))
            for number, queued in enumerate(queue[:_MAX_LINES], 1)
        ]
        if len(queue) > _MAX_LINES:
            lines[-1] = Content(f"and {len(queue) - _MAX_LINES + 1} more")
        if refused:
            more = f" and {len(refused) - 1} more" if len(refused) > 1 else ""
            about = f"{one_line(refused[0].summary, 30)}{more} · Ctrl+U edits or cancels it"
            reason = Content(one_line(refused[0].refusal))
            lines[:0] = [Content.assemble(("Not sent ", "$text-error"), about), reason]
        lines += map(Content, filter(None, notes))
        self.display = bool(lines)
        content = Content("\n").join(lines)
        if content != self.content:
            self.update(content)
