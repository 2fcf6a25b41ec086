"""Expressions for the parts of a Harmony reply, for constrained decoding."""

from k3tui.chat.formats.harmony.markers import (
    CALL,
    CHANNEL,
    CONSTRAIN,
    END,
    MESSAGE,
    START,
    TO_FUNCTION,
)
from k3tui.chat.grammar import FunctionSchemas, Grammar, either, literal


def optional_reasoning(grammar: Grammar) -> str:
    """A message of any text on `analysis` and the start of the next message, or nothing."""
    opening = _markup(grammar, CHANNEL, "analysis", MESSAGE)
    closing = _markup(grammar, END, START, "assistant")
    return grammar.rule(f"({opening} {grammar.any_text_token()}* {closing})?")


def text_header(grammar: Grammar, *channels: str) -> str:
    """The header of a message that calls nothing, from its `<|channel|>` to its `<|message|>`."""
    channel = f"{grammar.marker(CHANNEL)} {either(map(literal, channels))}"
    return f"{channel} ({_markup(grammar, ' ', CONSTRAIN, 'json')})? {grammar.marker(MESSAGE)}"


def call_message(grammar: Grammar, functions: FunctionSchemas) -> str:
    """A call, after its role. The model may name the function before or after the channel."""
    calls = []
    for name, schema in functions.items():
        before = _markup(grammar, TO_FUNCTION + name, CHANNEL, "commentary ")
        after = _markup(grammar, CHANNEL, f"commentary{TO_FUNCTION}{name} ")
        header = f"{either([before, after])} {_markup(grammar, CONSTRAIN, 'json', MESSAGE)}"
        calls.append(f"{header} {grammar.json(schema)}")
    return f"{either(calls)} {grammar.marker(CALL)}"


def opened_message(grammar: Grammar, functions: FunctionSchemas) -> str:
    """A whole call, or the header of any other message."""
    other = text_header(grammar, "analysis", "commentary", "final")
    role = _markup(grammar, START, "assistant")
    return f"({role})? {either([call_message(grammar, functions), other])}"


def _markup(grammar: Grammar, *parts: str) -> str:
    return " ".join(map(grammar.marker, parts))
