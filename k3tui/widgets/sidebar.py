"""The sessions that are open in this window and the server's clients, each with its progress."""

from typing import TYPE_CHECKING

from textual.content import Content
from textual.widgets import OptionList
from textual.widgets.option_list import Option

from k3tui.sessions.tabs import Tab, Tabs
from k3tui.text import one_line

if TYPE_CHECKING:
    from k3tui.server.embedded import EmbeddedServer

_MAX_CLIENTS = 8


class Sidebar(OptionList, can_focus=False):
    """Shown if there are several sessions, or a server. A session's option has its id."""

    DEFAULT_CSS = """
    Sidebar {
        display: none;
        width: 25;
        height: 1fr;
        max-height: 100%;
        padding: 0;
        border: none;
        border-right: vkey $border-blurred;
        background: $background;
        scrollbar-size-vertical: 1;
        text-wrap: nowrap;
        text-overflow: ellipsis;
        & > .option-list--option-disabled { color: $foreground; }
        & > .option-list--option-highlighted { background: $panel; text-style: none; }
    }
    """

    def __init__(self) -> None:
        super().__init__()
        self._rows: dict[str, Content] = {}

    def show(self, tabs: Tabs, server: "EmbeddedServer | None" = None) -> None:
        self.display = len(tabs) > 1 or server is not None
        rows = {str(tab.id): _row(tab, tab is tabs.shown) for tab in tabs}
        if server:
            rows["server"] = _server_rows(server)
        if list(rows) != list(self._rows):
            self.set_options(Option(row, id_, id_ == "server") for id_, row in rows.items())
        elif self.display:
            for id_, row in rows.items():
                if row != self._rows[id_]:
                    self.replace_option_prompt(id_, row)
        self._rows = rows
        self.highlighted = list(tabs).index(tabs.shown)


def _row(tab: Tab, shown: bool) -> Content:
    title = f"{'▶' if shown else ' '} {one_line(tab.title or 'New session', 40)}"
    state = tab.progress or (f"● {tab.unread}" if tab.unread else "")
    style = "$text-warning" if tab.pending else "$text-success"
    return Content.assemble((title, "bold" if shown else ""), "\n  ", (state, style))


def _server_rows(server: "EmbeddedServer") -> Content:
    clients = server.clients()
    heading = f"Paused: {server.name}" if server.paused else f"Serving {server.name}"
    lines = [
        Content(""),
        Content.styled(one_line(heading), "bold"),
        Content.styled(f"  {server.url.removeprefix('http://')}", "$foreground-muted"),
    ]
    for client in clients[:_MAX_CLIENTS]:
        lines.append(Content(f"  {client.name}"))
        lines.append(Content.styled(f"  {client.status}", "$text-warning"))
    if len(clients) > _MAX_CLIENTS:
        lines.append(Content(f"  and {len(clients) - _MAX_CLIENTS} more"))
    return Content("\n").join(lines)
