"""Rewrites what pydantic and zod put in a schema into keywords that llguidance enforces.

Whatever fits a rewritten schema fits the original, apart from a `format` that is passed over.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from k3tui.chat.schemas import ANNOTATIONS, DEFINITIONS, Schema, referent
from k3tui.chat.string_formats import FORMAT_PATTERNS, QUOTED_FORMATS

_BY_NAME = ("properties", "patternProperties", *DEFINITIONS)
_DIRECT = (
    *("items", "prefixItems", "additionalItems", "additionalProperties"),
    *("allOf", "anyOf", "oneOf"),
)
_BOUND_SIGNS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_MAX_BOUND = 10**18  # llguidance counts in 64 bits


def enforceable(schema: Schema, strict: bool) -> Schema:
    """A rewritten copy. Without `strict`, a `format` that cannot be enforced is only a note."""

    def rewrite(each: Schema) -> Schema:
        each = _with_known_format(each, strict)
        each = _without_property_names(each, schema, strict)
        each = _with_required_tag(each, schema)
        if each.get("uniqueItems") is False:
            each = _without(each, "uniqueItems")
        return _with_reachable_bounds(each)

    result: Schema = _map_schemas(rewrite, schema)
    return result


def with_finite_integers(schema: Schema) -> Schema:
    """A copy in which every integer has bounds.

    A model that may not add the property that it wanted can otherwise add digits without end.
    """

    def bounded(each: Schema) -> Schema:
        if each.get("type") not in ("integer", ["integer", "null"]):
            return each
        return {"minimum": -_MAX_BOUND, "maximum": _MAX_BOUND} | each

    result: Schema = _map_schemas(bounded, schema)
    return result


def patterns_in(schema: Schema) -> list[str]:
    """The regular expressions of a schema and of those in it."""
    patterns: list[object] = []

    def note(each: Schema) -> Schema:
        keyed = each.get("patternProperties")
        patterns.extend([each.get("pattern"), *(keyed if isinstance(keyed, dict) else ())])
        return each

    _map_schemas(note, schema)
    return [pattern for pattern in patterns if isinstance(pattern, str)]


def _map_schemas(change: Callable[[Schema], Schema], schema: Any) -> Any:
    """A copy with `change` applied to a schema, or to a list of them, and first to those inside."""
    inside = partial(_map_schemas, change)
    if isinstance(schema, list):
        return list(map(inside, schema))
    if not isinstance(schema, dict):
        return schema
    copy = dict(schema)
    for key, value in schema.items():
        if key in _BY_NAME and isinstance(value, dict):
            copy[key] = {name: inside(member) for name, member in value.items()}
        elif key in _DIRECT:
            copy[key] = inside(value)
    return change(copy)


def _with_known_format(schema: Schema, strict: bool) -> Schema:
    """Beside a pattern, an unknown format is taken to be that pattern's name, as it is in zod."""
    name = schema.get("format")
    if not isinstance(name, str) or name in QUOTED_FORMATS:
        return schema
    rest = _without(schema, "format")
    if patterns_in(rest):
        return rest
    if name in FORMAT_PATTERNS:
        return rest | {"pattern": f"^({FORMAT_PATTERNS[name]})$"}
    return schema if strict else rest


def _without_property_names(schema: Schema, root: Schema, strict: bool) -> Schema:
    """Says what `propertyNames` does with `properties` or `patternProperties`, if they can."""
    names = schema.get("propertyNames")
    if isinstance(names, dict) and _rules(names).keys() == {"$ref"}:
        names = referent(names, root)
    if names is True:
        names = {}
    if not isinstance(names, dict) or names.get("type", "string") != "string":
        return schema
    rules = _without(_rules(_with_known_format(names, strict)), "type")
    rest = _without(schema, "propertyNames")
    if not rules:
        return rest
    if rest.keys() & {"properties", "patternProperties"}:
        return schema

    values = rest.get("additionalProperties", True)
    keys = [rules["const"]] if "const" in rules else rules.get("enum")
    if len(rules) == 1 and isinstance(keys, list):
        properties = {key: values for key in keys if isinstance(key, str)}
        return rest | {"properties": properties, "additionalProperties": False}
    pattern = _pattern_of(rules)
    if pattern is None:
        return schema
    return rest | {"patternProperties": {pattern: values}, "additionalProperties": False}


def _pattern_of(rules: Schema) -> str | None:
    """One regular expression for the strings that keep these rules, if they are of one kind."""
    if rules.keys() <= {"minLength", "maxLength"}:
        return rf"^[\s\S]{{{rules.get('minLength', 0)},{rules.get('maxLength', '')}}}$"
    if not rules.keys() <= {"pattern", "format"}:
        return None
    if "pattern" in rules:
        return str(rules["pattern"])
    pattern = FORMAT_PATTERNS.get(str(rules["format"]))
    return pattern and f"^({pattern})$"


def _with_required_tag(schema: Schema, root: Schema) -> Schema:
    """Makes each choice of a discriminated `oneOf` write its tag, without which they overlap."""

    def requiring(choice: Any, tag: str) -> Any:
        if not isinstance(choice, dict):
            return choice
        required = (referent(choice, root) or choice).get("required")
        if isinstance(required, list) and tag in required:
            return choice
        own = choice.get("required", [])
        return choice | {"required": [*own, tag]} if isinstance(own, list) else choice

    match schema:
        case {"discriminator": {"propertyName": str(tag)}, "oneOf": list(choices)}:
            return schema | {"oneOf": [requiring(choice, tag) for choice in choices]}
    return schema


def _with_reachable_bounds(schema: Schema) -> Schema:
    """Tightens a bound such as the largest double."""
    return schema | {
        key: sign * _MAX_BOUND
        for key, sign in _BOUND_SIGNS.items()
        if isinstance(schema.get(key), int | float) and sign * schema[key] > _MAX_BOUND
    }


def _rules(schema: Schema) -> Schema:
    return _without(schema, *ANNOTATIONS)


def _without(schema: Schema, *keys: str) -> Schema:
    return {key: value for key, value in schema.items() if key not in keys}
