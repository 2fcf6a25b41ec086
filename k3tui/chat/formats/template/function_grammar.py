"""The grammar of tool calls in `<function=NAME>` and `<parameter=KEY>` tags."""

from functools import partial

from k3tui.chat.formats.keyed_arguments import (
    KeySyntax,
    TypedValues,
    UnkeyableSchemaError,
    arguments_grammar,
    unquoted_string,
)
from k3tui.chat.formats.template.function_tags import (
    FUNCTION,
    FUNCTION_END,
    PARAMETER,
    PARAMETER_END,
    VALUE_ENDINGS,
)
from k3tui.chat.formats.typed_arguments import ValueTypes
from k3tui.chat.grammar import ANY_TEXT, Grammar, either, literal
from k3tui.chat.schemas import DEFINITIONS, Schema
from k3tui.errors import UsageError

_CONSTANTS = {"boolean": "/true|false|True|False/", "null": "/null|None/"}

# llguidance has formats only for quoted strings. These are the usual forms of the common ones.
_DATE = r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|[12]\d)|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_TIME = r"([01]\d|2[0-3])(:[0-5]\d){2}(\.\d+)?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "email": r"[\w+-]+(\.[\w+-]+)*@[a-zA-Z\d]+([.-][a-zA-Z\d]+)*",
    "uri": r"[a-z][a-z\d+.-]*:([\w.~!$&'()*+,;=:@/?#-]|%[\da-fA-F]{2})+",
    "uuid": r"[\da-fA-F]{8}(-[\da-fA-F]{4}){3}-[\da-fA-F]{12}",
}


def function_element(grammar: Grammar, name: str, schema: Schema) -> str:
    """An expression for a function's tags, around arguments that fit its schema."""
    try:
        opening = literal(f"{FUNCTION}{_checked_name(name)}>\n")
        arguments = arguments_grammar(
            grammar,
            {"properties": {}} | schema,
            KeySyntax(lambda key: literal(_checked_name(key)), any_key=r"/[^>\n]+/"),
            partial(_parameter, grammar),
            partial(_own_values, grammar, schema),
        )
    except UnkeyableSchemaError:
        raise UsageError(
            f"This model writes arguments one by one, and strings bare, so a call of {name[:64]!r} "
            "cannot be held to its schema. Make that an object whose properties each have a type; "
            "or leave tool_choice at auto, without strict or a response_format."
        ) from None
    return f"{opening} {arguments} {literal(FUNCTION_END)}"


def _checked_name(name: str) -> str:
    if not name or ">" in name or "\n" in name:
        raise UnkeyableSchemaError
    return name


def _parameter(grammar: Grammar, key: str, values: TypedValues) -> str:
    closing = literal(f"\n{PARAMETER_END}")
    # A string is one lexeme with its closing tag, or else it would run on through that tag.
    excluded = f"{ANY_TEXT} {either(map(literal, VALUE_ENDINGS))} {ANY_TEXT}"
    if any(type_ in ("array", "object") for type_, _ in values):
        excluded += r" | /\s*[\[{](?s:.*)/"  # it would be read as one of those, and not checked
    choices = []
    for type_, body in values:
        if type_ == "string":
            text = f'("\\n" {body}) & ~{grammar.terminal(excluded)}'
            choices.append(grammar.terminal(f"({text}) {closing}"))
        else:
            choices.append(f'"\\n" {body} {closing}')
    return f'({literal(PARAMETER)} {key} ">" {either(choices)} "\\n")'


def _own_values(grammar: Grammar, root: Schema, rules: Schema) -> TypedValues:
    """Python's constants, and values that other formats cannot hold to their rules."""
    type_ = rules.get("type")
    if not rules:
        return [("string", ANY_TEXT)]
    if rules.keys() == {"type"} and type_ in tuple(_CONSTANTS):
        return [(rules["type"], _CONSTANTS[rules["type"]])]
    if type_ == "string" and rules.keys() & {"pattern", "format"}:
        return [("string", _patterned_string(rules))]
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
        if format_ not in _FORMATS:
            raise UnkeyableSchemaError
        patterns.append(_FORMATS[format_])
    if "pattern" in others:
        pattern = others.pop("pattern")  # which may match anywhere, unless it is anchored
        before = "" if pattern.startswith("^") else "(?s:.*)"
        after = "" if pattern.endswith("$") else "(?s:.*)"
        patterns.append(before + pattern + after)
    expressions = [f"/{regex_to_lark(pattern, 'dw')}/" for pattern in patterns]
    return f"({' & '.join([unquoted_string(others), *expressions])})"
