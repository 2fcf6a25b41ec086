"""The chat formats, a module or a package each, and the choice of one for a tokenizer.

The modules that run a template are imported on use, so that the built-in formats do not pay for
Jinja's memory.
"""

from collections.abc import Callable
from contextlib import suppress
from weakref import WeakKeyDictionary

from k3tui.chat.base import ChatFormat, ImageEncoder
from k3tui.chat.clock import Clock
from k3tui.chat.formats.harmony.format import HarmonyFormat
from k3tui.chat.formats.k3.format import K3Format
from k3tui.chat.formats.kimi_linear import KimiLinearFormat
from k3tui.chat.formats.ling.format import LingFormat
from k3tui.chat.messages import Chat
from k3tui.chat.tool_use import NO_TOOLS, ToolUse
from k3tui.errors import K3Error, ModelError, UsageError
from k3tui.tokenizer import Tokenizer

# The first that matches a tokenizer is used.
_BUILT_IN: tuple[type[ChatFormat], ...] = (
    KimiLinearFormat,
    K3Format,
    LingFormat,
    HarmonyFormat,
)

_thinks_by_default: WeakKeyDictionary[Tokenizer, bool] = WeakKeyDictionary()


def chat_format(
    tokenizer: Tokenizer,
    chat: Chat,
    *,
    allow_control: bool = False,
    tool_use: ToolUse = NO_TOOLS,
    encode_image: ImageEncoder | None = None,
    clock: Clock | None = None,
    preserve_thinking: bool | None = None,
    on_notice: Callable[[str], None] | None = None,
) -> ChatFormat:
    """The format that the tokenizer's model was trained with: built in, or its own template."""
    built_in = built_in_format(tokenizer)
    if built_in:
        form = built_in(tokenizer, chat, allow_control, tool_use, encode_image, clock)
        if form.thinking and preserve_thinking not in (None, form.keeps_reasoning):
            raise UsageError(
                f"This model's chat format always {'keeps' if form.keeps_reasoning else 'drops'} "
                "the reasoning of earlier turns, so preserve_thinking cannot be honoured. "
                "Take it out."
            )
    elif tokenizer.chat_template or (tool_use.tools and tokenizer.tool_template):
        from k3tui.chat.formats.template.format import TemplateFormat

        clock = clock or Clock()
        form = TemplateFormat(tokenizer, chat, allow_control, tool_use, clock, preserve_thinking)
    else:
        raise ModelError(
            f"{tokenizer.folder} has no chat template, in chat_template.jinja or "
            "tokenizer_config.json. Give a plain prompt, or use a model that was tuned to chat."
        )
    if form.notice and on_notice:
        on_notice(form.notice)
    return form


def built_in_format(tokenizer: Tokenizer) -> type[ChatFormat] | None:
    """None if a chat is left to the model's own template."""
    return next((each for each in _BUILT_IN if each.matches(tokenizer)), None)


def default_effort(tokenizer: Tokenizer) -> str:
    return (built_in_format(tokenizer) or ChatFormat).default_effort


def can_think(tokenizer: Tokenizer) -> bool:
    """Whether the model's chat format has a place for reasoning."""
    try:
        return chat_format(tokenizer, Chat()).thinking
    except K3Error:
        return False


def thinks_by_default(tokenizer: Tokenizer) -> bool:
    """Whether thinking is on in a chat that says nothing about it."""
    if built_in_format(tokenizer) or not tokenizer.chat_template:
        return True
    from k3tui.chat.formats.template.template import ChatTemplate

    if tokenizer not in _thinks_by_default:
        with suppress(K3Error):  # encoding a chat will say what is wrong with the template
            _thinks_by_default[tokenizer] = ChatTemplate(tokenizer, Clock()).thinks_by_default
    return _thinks_by_default.get(tokenizer, True)


def turn_end_ids(tokenizer: Tokenizer) -> list[int]:
    """The control tokens that close an assistant's message. A reply is over at any of them."""
    built_in = built_in_format(tokenizer)
    if built_in is LingFormat:
        return [tokenizer.controls["<|role_end|>"]]
    if built_in:
        return sorted(tokenizer.end_ids)
    from k3tui.chat.formats.template.template import ChatTemplate

    return ChatTemplate(tokenizer, Clock()).turn_end_ids()
