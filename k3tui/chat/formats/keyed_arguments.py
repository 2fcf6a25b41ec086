"""Tool arguments that a model writes key by key, with strings unquoted, as K3, Ling and Qwen do.

`ArgumentsWriter` turns them into a JSON object, and `arguments_grammar` holds them to a schema.
"""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from k3tui.chat.grammar import Grammar, either, literal
from k3tui.chat.schemas import ANNOTATIONS, DEFINITIONS, Schema
from k3tui.chat.tool_use import json_type
from k3tui.chat.tools import CallLog, json_text

TypedValues = list[tuple[str, str]]  # each JSON type that a value may have, with its expression
OwnValues = Callable[[Schema], TypedValues]  # those of a schema, or none to have the usual ones

_OTHER_REFERENCE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')
_OBJECT_KEYS = {"type", "properties", "required", "additionalProperties", *DEFINITIONS}
_ANY_VALUE = {"type": ["string", "number", "boolean", "null", "array", "object"]}
_MAX_DEPTH = 4  # of references and alternatives, on the way to an argument's type


class ArgumentsWriter:
    """Streams the arguments of a CallLog's current call as a JSON object, a key at a time."""

    def __init__(self, calls: CallLog) -> None:
        self._calls = calls
        self.empty = True

    def begin_string(self, key: str) -> None:
        """Begins an argument whose text `add_to_string` streams, until `end_string`."""
        self._calls.add(self._next_key(key) + '"')

    def add_to_string(self, text: str) -> None:
        self._calls.add(json_text(text)[1:-1])

    def end_string(self) -> None:
        self._calls.add('"')

    def begin_value(self, key: str) -> None:
        """Begins an argument whose whole JSON is given to `end_value`."""
        self._calls.add(self._next_key(key))

    def end_value(self, value_json: str) -> None:
        self._calls.add(value_json)

    def end_call(self) -> None:
        if not self.empty:
            self._calls.add("}")
        self._calls.end()

    def _next_key(self, key: str) -> str:
        separator = "{" if self.empty else ", "
        self.empty = False
        return f"{separator}{json_text(key)}: "


class UnkeyableSchemaError(Exception):
    """A schema has a rule that arguments written key by key cannot be held to."""


class KeySyntax(NamedTuple):
    """How a format writes the key of an argument."""

    literal: Callable[[str], str]  # gives the expression for one key
    any_key: str  # a regular expression for them all


def arguments_grammar(
    grammar: Grammar,
    schema: Schema,
    keys: KeySyntax,
    argument: Callable[[str, TypedValues], str],
    own_values: OwnValues = lambda rules: [],
) -> str:
    """An expression for the schema's properties in order, and then any others that it asks for.

    `argument` makes the expression for one of them from those for its key and its values.
    `own_values` gives the values that a format writes in its own way.
    """
    properties = schema.get("properties")
    required = schema.get("required", [])
    if properties is None or schema.keys() - ANNOTATIONS - _OBJECT_KEYS:
        raise UnkeyableSchemaError
    if set(required) - set(properties):
        raise UnkeyableSchemaError
    if _OTHER_REFERENCE.search(json.dumps(schema)):  # it would point elsewhere from a property
        raise UnkeyableSchemaError
    definitions = {key: schema[key] for key in DEFINITIONS if key in schema}
    expressions = []
    for key, rules in properties.items():
        values = _typed_values(grammar, rules, definitions, own_values)
        expression = argument(keys.literal(key), values)
        expressions.append(expression if key in required else f"{expression}?")

    others = schema.get("additionalProperties", False)
    if others is not False:
        key = " & ~".join([keys.any_key, *map(keys.literal, properties)])
        rules = _ANY_VALUE if others in (True, {}) else others
        with suppress(UnkeyableSchemaError):  # without others, the arguments still fit
            values = _typed_values(grammar, rules, definitions, own_values)
            expressions.append(f"{argument(grammar.terminal(key), values)}*")
    return " ".join(expressions)


def _typed_values(
    grammar: Grammar, schema: Any, definitions: Schema, own_values: OwnValues, depth: int = 0
) -> TypedValues:
    if schema is True:
        schema = {}
    if not isinstance(schema, dict) or depth > _MAX_DEPTH:
        raise UnkeyableSchemaError
    rules = {key: value for key, value in schema.items() if key not in ANNOTATIONS}
    if own := own_values(rules):
        return own
    keys = rules.keys()
    type_ = rules.get("type")
    if keys == {"$ref"}:
        targets = {
            f"#/{section}/{name}": target
            for section, named in definitions.items()
            for name, target in named.items()
        }
        choices = [targets.get(rules["$ref"])]
    elif keys == {"anyOf"}:
        choices = rules["anyOf"]
    elif isinstance(type_, list):
        if keys & {"enum", "const"}:  # which some of the types may have no value in
            raise UnkeyableSchemaError
        choices = [rules | {"type": each} for each in type_]
    elif keys == {"enum"}:
        choices = [{"type": json_type(value), "enum": [value]} for value in rules["enum"]]
    elif type_ == "string":
        return [("string", unquoted_string(rules))]
    elif "type" in rules:
        name = "number" if type_ == "integer" else rules["type"]
        return [(name, grammar.json(rules | definitions))]
    else:
        raise UnkeyableSchemaError
    values: TypedValues = []
    for choice in choices:
        values += _typed_values(grammar, choice, definitions, own_values, depth + 1)
    return values


def unquoted_string(rules: Schema) -> str:
    """An expression for a string that has limits on its length, or a list of values, alone."""
    if rules.keys() <= {"type", "minLength", "maxLength"}:
        return f"/(?s:.){{{rules.get('minLength', 0)},{rules.get('maxLength', '')}}}/"
    values = [rules["const"]] if "const" in rules else rules.get("enum", [])
    if len(rules) == 2:
        strings = [value for value in values if isinstance(value, str)]
        if strings:
            return either(map(literal, strings))
    raise UnkeyableSchemaError
