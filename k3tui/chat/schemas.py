"""JSON schemas as clients send them: inside wrappers, and silent on other properties."""

from collections.abc import Iterable
from typing import Any
from urllib.parse import unquote

from k3tui.errors import UsageError
from k3tui.validation import wrong

Schema = dict[str, Any]

DEFINITIONS = ("$defs", "definitions")
ANNOTATIONS = {  # keywords that any value fits
    *("title", "description", "default", "examples", "deprecated", "$schema", "$comment"),
    *("readOnly", "writeOnly", "contentEncoding", "contentMediaType", "contentSchema"),
}

# The keys under which a response format, a function or a whole request holds a schema.
_WRAPPER_KEYS = (
    "schema",
    "json_schema",
    "response_format",
    "function",
    "parameters",
    "input_schema",
)
_OUTER_KEYS = ("text", "format")  # of the Responses API, which hold another wrapper
_WRAPPER_TYPES = (None, "json_schema", "json_object", "function")
_COMBINATORS = ("allOf", "anyOf", "oneOf")
_KEYWORDS = {"properties", "required", "items", "enum", "const", "$ref", *_COMBINATORS}

_ON_OTHER_PROPERTIES = ("additionalProperties", "unevaluatedProperties", "patternProperties")
_MAX_INLINED = 8  # references inside one another
_MAX_STEPS = 200_000


class SchemaError(UsageError):
    """A schema, or the grammar that is made of it, cannot be enforced."""


def unwrapped(schema: Schema) -> Schema:
    """The schema inside any number of wrappers such as OpenAI's `{"name": ..., "schema": ...}`.

    A wrapper's keys are no keywords of JSON Schema, so any JSON would fit the wrapper itself.
    """
    if schema.get("type") not in _WRAPPER_TYPES or schema.keys() & _KEYWORDS:
        return schema
    for key in _WRAPPER_KEYS:
        if isinstance(schema.get(key), dict):
            return unwrapped(schema[key])
    for key in _OUTER_KEYS:
        inner = schema.get(key)
        if isinstance(inner, dict) and inner.keys() & {"format", "schema"}:
            return unwrapped(inner)
    if "schema" not in schema:
        return schema
    if schema["schema"] is not None:
        raise wrong("schema", schema["schema"], "an object")
    return {}


def referent(schema: Schema, root: Schema) -> Schema | None:
    """What a schema's `$ref` points to, if that is a JSON pointer into the root."""
    anchor, *path = unquote(str(schema.get("$ref"))).split("/")
    found: Any = root if anchor == "#" else None
    for key in path:
        if isinstance(found, list):
            found = {str(index): item for index, item in enumerate(found)}
        if not isinstance(found, dict):
            return None
        found = found.get(key.replace("~1", "/").replace("~0", "~"))
    return found if isinstance(found, dict) else None


def closed(schema: Schema) -> Schema:
    """A copy in which an object that lists `properties`, and says nothing of others, has no others.

    Where several schemas describe one object, as in `allOf`, each allows the properties of all.
    """
    result: Schema = _Closer(schema).close(schema, [], ())
    return result


class _Closer:
    def __init__(self, root: Schema) -> None:
        self._root = root
        self._steps = 0

    def close(self, schema: Any, beside: list[Schema], inlined: tuple[str, ...]) -> Any:
        """Closes a schema and those in it. The schemas `beside` it describe the same value."""
        if not isinstance(schema, dict):
            return schema
        result = self._close_parts(schema, beside, inlined)
        others = beside + self._expand(self._parts(schema))
        self._close_members(result, others, inlined)
        if isinstance(result.get("properties"), dict):
            names = dict.fromkeys(name for each in [schema, *others] for name in _names(each))
            self._count(len(names))
            if not any(_needs_others(each, len(names)) for each in [schema, *others]):
                result["properties"] = dict.fromkeys(names, True) | result["properties"]
                result["additionalProperties"] = False
        return result

    def _close_parts(
        self, schema: Schema, beside: list[Schema], inlined: tuple[str, ...]
    ) -> Schema:
        """A copy of a schema with its combinators closed, and its reference if that needs it."""
        parts = self._parts(schema)

        def beside_all_but(excluded: list[Any]) -> list[Schema]:
            ids = set(map(id, excluded))
            return [*beside, schema, *self._expand(part for part in parts if id(part) not in ids)]

        result = dict(schema)
        for key in _COMBINATORS:
            members = _list(schema, key)
            if members:
                result[key] = [
                    self.close(each, beside_all_but([each] if key == "allOf" else members), inlined)
                    for each in members
                ]

        # A definition is closed for use alone. Here it may have to allow more, so it is copied in.
        target = referent(schema, self._root)
        if target is None or schema["$ref"] in inlined or len(inlined) >= _MAX_INLINED:
            return result
        others = beside_all_but([target])
        if not any(_names(other) or _items(other) or _needs_others(other, 0) for other in others):
            return result
        body = {key: value for key, value in target.items() if key not in DEFINITIONS}
        copy = self.close(body, others, (*inlined, result.pop("$ref")))
        members = [copy, *result.pop("allOf", [])]
        return {"allOf": members} | result

    def _close_members(
        self, schema: Schema, others: list[Schema], inlined: tuple[str, ...]
    ) -> None:
        """Closes, in place, the schemas of a schema's properties, items and definitions."""

        def close(member: Any, beside: Iterable[Any]) -> Any:
            self._count(len(others))
            return self.close(member, self._expand(beside), inlined)

        for key, value in schema.items():
            if key == "properties" and isinstance(value, dict):
                schema[key] = {
                    name: close(member, (_property(other, name) for other in others))
                    for name, member in value.items()
                }
            elif key in (*DEFINITIONS, "patternProperties") and isinstance(value, dict):
                schema[key] = {name: close(member, []) for name, member in value.items()}
            elif key == "additionalProperties":
                listed = [member for other in others for member in _properties(other).values()]
                schema[key] = close(value, [*listed, *(other.get(key) for other in others)])
            elif key in ("items", "prefixItems", "additionalItems"):
                items = [item for other in others for item in _items(other)]
                if isinstance(value, list):
                    schema[key] = [close(member, items) for member in value]
                else:
                    schema[key] = close(value, items)

    def _parts(self, schema: Schema) -> list[Any]:
        """The schemas that a schema combines or refers to."""
        members = [member for key in _COMBINATORS for member in _list(schema, key)]
        return [referent(schema, self._root), *members]

    def _expand(self, schemas: Iterable[Any]) -> list[Schema]:
        """These schemas, their parts, and the parts of those."""
        found: dict[int, Schema] = {}
        pending = list(schemas)
        for schema in pending:
            if isinstance(schema, dict) and id(schema) not in found:
                found[id(schema)] = schema
                pending += self._parts(schema)
        self._count(len(pending))
        return list(found.values())

    def _count(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MAX_STEPS:
            raise SchemaError("A schema combines too many others. Simplify it.")


def _needs_others(schema: Schema, listed: int) -> bool:
    """Whether a schema allows or demands properties beyond the so many that are `listed`."""
    if any(schema.get(key, False) is not False for key in _ON_OTHER_PROPERTIES):
        return True
    constants = [schema.get("const"), *_list(schema, "enum")]
    if any(isinstance(constant, dict) for constant in constants):
        return True
    minimum = schema.get("minProperties")
    return isinstance(minimum, int) and minimum > listed


def _names(schema: Schema) -> list[str]:
    """The properties that a schema lists or requires."""
    required = [name for name in _list(schema, "required") if isinstance(name, str)]
    return [*_properties(schema), *required]


def _properties(schema: Schema) -> Schema:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def _property(schema: Schema, name: str) -> Any:
    """The schema that an object's schema gives to the property of this name, or None."""
    return _properties(schema).get(name, schema.get("additionalProperties"))


def _items(schema: Schema) -> list[Any]:
    """The schemas that an array's schema gives to any of its items."""
    items = schema.get("items", [])
    return [*_list(schema, "prefixItems"), *(items if isinstance(items, list) else [items])]


def _list(schema: Schema, key: str) -> list[Any]:
    value = schema.get(key)
    return value if isinstance(value, list) else []
