"""The main screen's commands: their keys and names, and which of them the footer shows."""

from typing import NamedTuple

from textual.binding import Binding

from k3tui.screens.controller import Controller
from k3tui.widgets.footer import KeyHint
from k3tui.widgets.prompt_box import FREE_WHEN_EMPTY


class AppCommand(NamedTuple):
    """An action of the main screen, for its key, its slash command, the palette and the help."""

    key: str  # empty if it has none
    action: str
    slash: str  # its name after a slash
    name: str  # in the footer and the palette
    meaning: str
    argument: str = ""  # what may follow its slash command, which the action gets as text

    @property
    def label(self) -> str:
        return self.key.title().replace("Escape", "Esc")

    @property
    def usage(self) -> str:
        return f"/{self.slash} {self.argument}".rstrip()

    @property
    def binding(self) -> Binding:
        return Binding(self.key, self.action, self.name, priority=self.key not in FREE_WHEN_EMPTY)

    def hint(self, name: str = "") -> KeyHint:
        return KeyHint(self.label.replace("Ctrl+", "^"), name or self.name, self.action)


_TABLE = [
    ("escape", "stop", "stop", "Stop", "Stop, and keep the text"),
    ("f1", "help", "help", "Help", "The keys, and what the panel means"),
    ("f2", "dial", "dial", "Dial", "Change the memory, even in mid-token"),
    ("f3", "raw", "raw", "Raw", "Show replies as raw text, or as Markdown"),
    ("f4", "sessions", "sessions", "Sessions", "Open, search, rename or delete one"),
    ("f5", "settings", "settings", "Settings", "Length, thinking and sampling"),
    ("f6", "models", "model", "Model", "Change, download or delete a model", "NAME"),
    ("f7", "copy", "copy", "Copy", "Copy the reply, or a block of its code"),
    ("f8", "switch_mode", "mode", "Mode", "A new session in the other mode"),
    ("f9", "answer_now", "answer", "Answer now", "Close the reasoning, and answer"),
    ("f10", "answer_by", "by", "Answer by", "End the reasoning in time, like 07:00", "TIME"),
    ("f12", "panel", "panel", "Panel", "Hide or show the panel"),
    ("ctrl+n", "new_session", "new", "New", "Start a session. Others keep generating"),
    ("shift+tab", "next_session", "next", "Next", "Go to the next session in the sidebar"),
    ("ctrl+r", "retry", "retry", "Retry", "Generate the last reply again"),
    ("", "retry_with", "retry-with", "Retry with", "Have another model answer", "NAME"),
    ("ctrl+x", "variants", "variants", "Retry x4", "Generate four variants, side by side"),
    ("ctrl+e", "edit_reply", "edit", "Edit reply", "Edit the last reply, and go on from there"),
    ("ctrl+u", "queue", "queue", "Queue", "Edit or cancel a queued prompt"),
    ("ctrl+t", "turns", "turns", "Turns", "Edit, retry or branch from a turn"),
    ("ctrl+l", "alternatives", "alternatives", "Alternatives", "Each token's other choices"),
    ("ctrl+o", "fold", "fold", "Reasoning", "Fold or unfold the reasoning"),
    ("ctrl+f", "find", "find", "Find", "Search this conversation"),
    ("ctrl+s", "tint", "tint", "Tint", "Tint each token by its probability"),
    ("ctrl+g", "editor", "editor", "Editor", "Write the prompt in $EDITOR"),
    ("", "system", "system", "System prompt", "Choose, write or name a system prompt", "NAME"),
    ("", "export", "export", "Export", "Write this session to a file", "FILE"),
    ("", "serve", "serve", "Serve", "Serve the model over HTTP, or stop that", "PORT"),
    ("", "app.change_theme", "theme", "Theme", "Change the colours"),
    ("ctrl+q", "app.quit", "quit", "Quit", "Quit. Replies go on in the background"),
    ("", "app.stop_and_quit", "stop-and-quit", "Stop and quit", "Quit, and leave nothing running"),
]
COMMANDS = [AppCommand(*row) for row in _TABLE]
_BY_ACTION = {command.action: command for command in COMMANDS}
HELP_HINT = _BY_ACTION["help"].hint()
SEARCH_HINTS = [KeyHint("↑", "Earlier"), KeyHint("↓", "Later"), KeyHint("Esc", "Close")]


def key_hints(controller: Controller, *, busy: bool, typing: bool) -> list[KeyHint]:
    """Returns the footer's hints, most useful first, since a narrow terminal has room for few."""
    session = controller.session
    chat = controller.setup.chat
    has_turns = bool(session.path)
    finished = has_turns and not busy
    detaches = controller.runner.working and controller.can_detach
    applies = {
        "stop": busy,
        "answer_now": has_turns and session.path[-1].thinking,
        "answer_by": busy and has_turns and session.path[-1].thinking,
        "queue": bool(session.queue or session.refused),
        "variants": len(controller.shown.replies) > 1,
        "next_session": len(controller.tabs) > 1,
        "retry": finished,
        "turns": finished,
        "alternatives": finished,
        "dial": True,
        "switch_mode": not busy,
        "new_session": busy,
        "app.quit": detaches,
        "sessions": True,
        "settings": True,
    }
    actions = [action for action in applies if applies[action]]
    if finished:
        actions += ["variants", "edit_reply", "new_session"]
    if has_turns:
        actions += ["copy", "find", "tint"]
        if chat:
            actions.append("raw")
    else:
        actions.append("models")
    actions.append("app.quit")

    names = {"switch_mode": "Continuation" if chat else "Chat"}
    if busy:
        names["variants"] = "Variants"
    if detaches:
        names["app.quit"] = "Quit and keep working"
    commands = [_BY_ACTION[action] for action in dict.fromkeys(actions)]
    if typing:
        commands = [command for command in commands if command.key not in FREE_WHEN_EMPTY]
    return [command.hint(names.get(command.action, "")) for command in commands]
