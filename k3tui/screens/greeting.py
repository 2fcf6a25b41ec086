"""The text that an empty session shows."""

from k3tui.catalog.demo import ABOUT
from k3tui.config import is_demo, is_tuned
from k3tui.model import Model

_DIAL = "F2 changes the memory, and so the speed, but never the text."
_LIBRARY = "**F6** downloads a real model, and recommends one for this machine."
_FILES = "`@` attaches a file, a PDF or a folder, and Tab completes its path."


def greeting(model: Model | None, chat: bool) -> str:
    """Returns Markdown that says how to begin with this model, in this mode."""
    if not model:
        paragraphs = ["You can type before a model is open. F6 chooses another."]
    elif not model.tokenizer:
        paragraphs = ["This model has no tokenizer. Type token ids, like **1 2 3**.", _DIAL]
    elif is_demo(model):
        example = "Tell me a tale about a fox." if chat else "Once upon a time"
        paragraphs = [f"Type **{example}** and press Enter.\n{_DIAL}", ABOUT, _LIBRARY]
    elif chat:
        paragraphs = ["Ask anything, and press Enter.", _FILES, _DIAL]
    else:
        tuned = " It is tuned to chat, which F8 begins." if is_tuned(model) else ""
        paragraphs = [
            f"Type the start of a text, and the model continues it.{tuned}",
            _FILES,
            _DIAL,
        ]
    return "\n\n".join(paragraphs)
