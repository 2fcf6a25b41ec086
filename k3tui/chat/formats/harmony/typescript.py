"""Declares tools in the TypeScript that gpt-oss was trained with.

The odd spacing is that of OpenAI's library, and so is `any` for `anyOf`, `$ref` and the like.
"""

import json
from collections.abc import Sequence
from typing import Any

from k3tui.chat.tool_use import Json

_PRIMITIVES = {"string": "string", "number": "number", "integer": "number", "boolean": "boolean"}


def declare_functions(tools: Sequence[Json]) -> str:
    """The namespace that declares a request's tools."""
    functions = [_function(tool["function"]) for tool in tools]
    return "\n\n".join(["namespace functions {", *functions, "} // namespace functions"])


def comment(text: str) -> str:
    """A comment for each line of the text, each ending in a line break."""
    lines = text.replace("\r\n", "\n").removesuffix("\n").split("\n") if text else []
    return "".join(f"// {line}\n" for line in lines)


def tight_json(value: Any) -> str:
    """JSON with no spaces, whose keys keep their order."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _function(function: Json) -> str:
    schema = function.get("parameters")
    parameters = "" if schema is None else f"_: {_type(schema, '')}"
    description = comment(function.get("description") or "")
    return f"{description}type {function['name']} = ({parameters}) => any;"


def _get(schema: Any, keyword: str, kind: type) -> Any:
    """A keyword's value, or None if it is not of this kind. A tool's schema may be any JSON."""
    value = schema.get(keyword) if isinstance(schema, dict) else None
    return value if isinstance(value, kind) else None


def _strings(schema: Any, keyword: str) -> list[str]:
    return [item for item in _get(schema, keyword, list) or [] if isinstance(item, str)]


def _type(schema: Any, indent: str) -> str:
    variants = _get(schema, "oneOf", list)
    if variants is not None:
        return "".join(_variant(each, indent, _get(each, "description", str)) for each in variants)
    if names := _strings(schema, "type"):
        return " | ".join(_PRIMITIVES.get(name, name) for name in names)
    name = _get(schema, "type", str)
    if name == "object":
        return _object(schema, indent)
    if name == "array":
        return f"{_type(schema['items'], indent)}[]" if "items" in schema else "Array<any>"
    choices = _strings(schema, "enum")
    if name == "string" and choices:
        return " | ".join(f'"{choice}"' for choice in choices)
    return _PRIMITIVES.get(name, "any")


def _nullable_type(schema: Any, indent: str) -> str:
    text = _type(schema, indent)
    return f"{text} | null" if _get(schema, "nullable", bool) and "null" not in text else text


def _object(schema: Json, indent: str) -> str:
    lines = [*_notes([_get(schema, "description", str)], indent), "{"]
    required = _strings(schema, "required")
    for key, member in (_get(schema, "properties", dict) or {}).items():
        lines += _property(key if key in required else f"{key}?", member, indent)
    return "\n".join([*lines, indent + "}"])


def _property(label: str, schema: Any, indent: str) -> list[str]:
    """The lines that declare one property of an object."""
    lines = []
    title = _get(schema, "title", str)
    if title is not None:
        lines += [f"{indent}// {title}", f"{indent}//"]
    if _get(schema, "oneOf", list) is not None:
        return [*lines, *_notes(_examples(schema), indent), *_union_property(label, schema, indent)]
    lines += _notes([_get(schema, "description", str), *_examples(schema)], indent)
    declaration = f"{indent}{label}: {_nullable_type(schema, indent + '    ')},"
    return [*lines, _with_notes(declaration, [_default(schema)])]


def _union_property(label: str, schema: Json, indent: str) -> list[str]:
    """The lines of a property with `oneOf`. Its description hides that of its first variant."""
    variants = schema["oneOf"]
    own = _get(schema, "description", str)
    descriptions = [_get(variant, "description", str) for variant in variants]
    declaration = f"{indent}{label}:"
    for number, (variant, description) in enumerate(zip(variants, descriptions, strict=True)):
        hidden = own is not None and (number == 0 or description == own)
        declaration += _variant(variant, indent, None if hidden else description)
    if descriptions[:1] == [own]:
        own = None
    return [*_notes([own, _default(schema)], indent), declaration, f"{indent},"]


def _variant(schema: Any, indent: str, description: str | None) -> str:
    declaration = f"\n{indent} | {_nullable_type(schema, indent + '   ')}"
    return _with_notes(declaration, [description, _default(schema)])


def _examples(schema: Any) -> list[str]:
    if not _get(schema, "examples", list):
        return []
    return ["Examples:", *(f'- "{example}"' for example in _strings(schema, "examples"))]


def _default(schema: Any) -> str | None:
    if not isinstance(schema, dict) or "default" not in schema:
        return None
    value = schema["default"]
    if not isinstance(value, str):
        return f"default: {tight_json(value)}"
    return f"default: {value}" if _get(schema, "enum", list) else f'default: "{value}"'


def _notes(notes: Sequence[str | None], indent: str) -> list[str]:
    """A line of comment for each note that is not None."""
    return [f"{indent}// {note}" for note in notes if note is not None]


def _with_notes(declaration: str, notes: Sequence[str | None]) -> str:
    given = [note for note in notes if note is not None]
    return f"{declaration} // {' '.join(given)}" if given else declaration
