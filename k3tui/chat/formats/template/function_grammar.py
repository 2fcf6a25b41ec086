"""The grammar of tool calls in `<function=NAME>` and `<parameter=KEY>` tags."""

from functools import partial

from k3tui.chat.formats.keyed_arguments import (
    KeySyntax,
    TypedValues,
    UnkeyableSchemaError,
    arguments_grammar,
)
from k3tui.chat.formats.template.function_tags import (
    FUNCTION,
    FUNCTION_END,
    PARAMETER,
    PARAMETER_END,
    VALUE_ENDINGS,
)
from k3tui.chat.formats.typed_arguments import bare_values
from k3tui.chat.grammar import ANY_TEXT, Grammar, either, literal
from k3tui.chat.schemas import Schema
from k3tui.errors import UsageError

_CONSTANTS = {"boolean": "/true|false|True|False/", "null": "/null|None/"}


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
    """The model may spell constants as Python does."""
    if rules.keys() == {"type"} and rules["type"] in tuple(_CONSTANTS):
        return [(rules["type"], _CONSTANTS[rules["type"]])]
    return bare_values(grammar, root, rules)
