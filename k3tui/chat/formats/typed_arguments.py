"""Tool arguments that a model writes as bare text, so that only a schema tells 12 from "12"."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec

from k3tui.chat.formats.keyed_arguments import (
    ArgumentsWriter,
    TypedValues,
    UnkeyableSchemaError,
    unquoted_string,
)
from k3tui.chat.grammar import ANY_TEXT, Grammar
from k3tui.chat.schemas import DEFINITIONS, Schema, unwrapped
from k3tui.chat.string_formats import FORMAT_PATTERNS
from k3tui.chat.tool_use import Json, json_type
from k3tui.chat.tools import CallLog, json_text

_MAX_DEPTH = 8  # of references and alternatives, on the way to an argument's type
_DECODER = msgspec.json.Decoder(float_hook=float)  # so that 1e999 is a number too


class TypedCallWriter:
    """Writes calls to a CallLog, and gives each value the type that its tool's schema declares.

    A string streams, and any other value is held until it ends. `spellings` gives the JSON for
    each constant that the format spells in its own way.
    """

    def __init__(
        self, calls: CallLog, tools: Sequence[Json], spellings: Mapping[str, str] | None = None
    ) -> None:
        self._calls = calls
        self._spellings = spellings or {}
        functions = [tool["function"] for tool in tools]
        self.schemas = {each["name"]: unwrapped(each.get("parameters") or {}) for each in functions}
        self._schema: Json | None = None  # of the current call
        self._arguments = ArgumentsWriter(calls)
        self._types = ValueTypes(None, None)
        self._held = ""

    def begin_call(self, name: str) -> None:
        """Finishes any current call, and begins another."""
        self.end_call()
        self._calls.begin(name)
        self._schema = self.schemas.get(name)
        self._arguments = ArgumentsWriter(self._calls)

    def end_call(self) -> None:
        self._arguments.end_call()

    def begin_value(self, key: str) -> None:
        rules = _look_up(self._schema, ["properties", key])
        if rules is None:
            rules = _look_up(self._schema, ["additionalProperties"])
        self._types = ValueTypes(rules, self._schema)
        if self._types.string_only:
            self._arguments.begin_string(key)
        else:
            self._arguments.begin_value(key)

    def add_to_value(self, text: str) -> None:
        if self._types.string_only:
            self._arguments.add_to_string(text)
        else:
            self._held += text

    def end_value(self) -> None:
        if self._types.string_only:
            self._arguments.end_string()
        else:
            self._arguments.end_value(self._types.as_json(self._held, self._spellings))
            self._held = ""


class ValueTypes:
    """The types and constants that a schema names, itself or by references and alternatives."""

    def __init__(self, schema: Any, root: Any) -> None:
        self._types: set[str] = set()
        self._constants: list[Any] = []
        level = [schema]
        for _ in range(_MAX_DEPTH):
            distinct = {id(each): each for each in level if isinstance(each, dict)}
            level = []
            for each in distinct.values():
                self._add(each)
                level += _subschemas(each, root)
        self._types.update(map(json_type, self._constants))
        self.allow_string = "string" in self._types
        self.string_only = self._types == {"string"}

    def _add(self, schema: Json) -> None:
        for type_ in _as_list(schema, "type"):
            self._types.add(str(type_).replace("integer", "number"))
        self._constants += [schema["const"]] if "const" in schema else _as_list(schema, "enum")

    def as_json(self, text: str, spellings: Mapping[str, str]) -> str:
        """A value's text as JSON: quoted if it is not JSON, or suits the schema as a string."""
        spelt = spellings.get(text.strip(), text)
        try:
            type_ = json_type(_DECODER.decode(spelt))
        except (ValueError, RecursionError):
            return json_text(text)
        reads_as_string = type_ == "string" or type_ not in self._types or text in self._constants
        if reads_as_string and self.allow_string:
            return json_text(text)
        return spelt.strip()


def bare_values(grammar: Grammar, root: Schema, rules: Schema) -> TypedValues:
    """The values of untyped, patterned and combined rules, for a format with no JSON fallback."""
    if not rules:
        return [("string", ANY_TEXT)]
    if rules.get("type") == "string" and rules.keys() & {"pattern", "format", "allOf"}:
        return [("string", grammar.terminal(_patterned_string(rules)))]
    if rules.keys() & {"oneOf", "allOf", "const"} and not ValueTypes(rules, root).allow_string:
        definitions = {key: root[key] for key in DEFINITIONS if key in root}
        return [("object", grammar.json(rules | definitions))]
    return []


def _patterned_string(rules: Schema) -> str:
    from llguidance import regex_to_lark

    others = dict(rules)
    patterns = []
    if "format" in others:
        format_ = others.pop("format")
        if format_ not in FORMAT_PATTERNS:
            raise UnkeyableSchemaError
        patterns.append(FORMAT_PATTERNS[format_])
    members = others.pop("allOf", [])
    if "pattern" in others:
        members = [*members, {"pattern": others.pop("pattern")}]
    for member in members:
        if not isinstance(member, dict) or member.keys() - {"type"} != {"pattern"}:
            raise UnkeyableSchemaError
        pattern = member["pattern"]  # which may match anywhere, unless it is anchored
        before = "" if pattern.startswith("^") else "(?s:.*)"
        after = "" if pattern.endswith("$") else "(?s:.*)"
        patterns.append(before + pattern + after)
    expressions = [f"/{regex_to_lark(pattern, 'dw')}/" for pattern in patterns]
    return " & ".join([unquoted_string(others), *expressions])


def _subschemas(schema: Json, root: Any) -> Iterator[Any]:
    """A schema's alternatives, and what it refers to in `root`."""
    for key in ("anyOf", "oneOf", "allOf"):
        yield from _as_list(schema, key)
    for reference in _as_list(schema, "$ref"):
        yield _look_up(root, str(reference).split("/")[1:])


def _look_up(value: Any, path: Sequence[str]) -> Any:
    """The value at a path of keys in nested objects, or None."""
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _as_list(schema: Json, key: str) -> list[Any]:
    found = schema.get(key, [])
    return found if isinstance(found, list) else [found]
