"""Builds grammars for constrained decoding, in llguidance's dialect of Lark."""

import json
from collections.abc import Iterable, Mapping
from itertools import groupby, pairwise

from k3tui.chat.schemas import Schema
from k3tui.chat.tools import json_text
from k3tui.tokenizer import Tokenizer

FunctionSchemas = Mapping[str, Schema]  # the schema of each function's arguments, by its name

ANY_ARGUMENTS: Schema = {"type": "object", "properties": {}, "additionalProperties": True}

ANY_TEXT = "/(?s:.*)/"
CALL_INDEX = "/0|[1-9][0-9]{0,3}/"  # an expression for the number of a tool call

# With one way to space JSON, a model cannot pad it, and the text between values is forced.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def literal(text: str) -> str:
    """An expression for exactly this text."""
    return json_text(text).replace("\x7f", "\\u007f")


def either(choices: Iterable[str]) -> str:
    """An expression for any one of these expressions."""
    return f"({' | '.join(choices)})"


class Grammar:
    """A grammar's named rules. Its methods return expressions, and `lark` the finished text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._rules: dict[str, str] = {}  # their names, by their bodies

    def lark(self, start: str) -> str:
        """The text of the grammar whose start rule is this expression."""
        rules = (f"{name}: {body}" for body, name in self._rules.items())
        return "\n".join([f"start: {start}", *rules])

    def rule(self, body: str) -> str:
        """The name of a rule with this body, which is added if it is new."""
        return self._rules.setdefault(body, f"rule_{len(self._rules)}")

    def terminal(self, body: str) -> str:
        """The name of a terminal with this body, in which `&` and `~` may combine expressions."""
        return self._rules.setdefault(body, f"TERMINAL_{len(self._rules)}")

    def json(self, schema: Schema) -> str:
        """An expression for JSON that fits the schema.

        The schema's own options for llguidance are replaced, since they could loosen it.
        """
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': _SPACING})}")

    def marker(self, text: str) -> str:
        """An expression for the control token with this text, or for the text if there is none."""
        id_ = self._tokenizer.control(text)
        return literal(text) if id_ is None else f"<[{id_}]>"

    def any_text_token(self) -> str:
        """An expression for any one token but a control token, even a part of a character."""
        bounds = [-1, *sorted(self._tokenizer.controls.values()), len(self._tokenizer)]
        ranges = [f"{low + 1}-{high - 1}" for low, high in pairwise(bounds) if high - low > 1]
        return f"<[{','.join(ranges)}]>"

    def ids(self, ids: Iterable[int]) -> str:
        """An expression for these control tokens, and the text between them in any tokens."""
        parts: list[str] = []
        for is_control, run in groupby(ids, self._tokenizer.is_control):
            if is_control:
                parts += [f"<[{id_}]>" for id_ in run]
            else:
                parts.append(literal(self._tokenizer.decode(run)))
        return " ".join(parts)
