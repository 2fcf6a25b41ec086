"""The syntaxes of tool call that a chat template may have."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from k3tui.chat.formats.json_calls import JsonCallBody
from k3tui.chat.formats.tagged_calls import (
    CALL,
    CALL_END,
    CallBody,
    SpeltTagParser,
    TaggedCallParser,
    one_call_a_line,
)
from k3tui.chat.formats.template.function_grammar import function_element
from k3tui.chat.formats.template.function_tags import FunctionTagBody
from k3tui.chat.grammar import ANY_TEXT, FunctionSchemas, Grammar, either, literal
from k3tui.chat.messages import Message
from k3tui.chat.parser import Channel, Piece, ReplyParser
from k3tui.chat.tool_use import Json, ToolUse, check_json
from k3tui.chat.tools import CallLog, ToolCall, json_text
from k3tui.errors import UsageError
from k3tui.tokenizer import Tokenizer

CALL_LIST = "<|tool_call|>"
_SPELT_TAGS = (CALL, "<function_call>")  # which Granite 3.1 writes as text, in place of that token


def call_arguments(call: ToolCall) -> Json | str:
    """A call's arguments as the object that templates expect, or as text if they are not one."""
    try:
        value = json.loads(call.arguments.strip() or "{}")
        check_json("arguments", [value])
    except (ValueError, RecursionError, UsageError):
        return call.arguments
    return value if isinstance(value, dict) else call.arguments


def call_list(calls: Sequence[ToolCall], name_first: bool = True) -> str:
    """The JSON list of these calls, with their arguments as they were written."""
    objects = []
    for call in calls:
        name = f'"name": {json_text(call.name)}'
        arguments = f'"arguments": {call.arguments.strip() or "{}"}'
        objects.append(f"{{{name}, {arguments}}}" if name_first else f"{{{arguments}, {name}}}")
    return f"[{', '.join(objects)}]"


class CallSyntax(ABC):
    """How the model of a chat template writes its tool calls."""

    @abstractmethod
    def parser(
        self, tokenizer: Tokenizer, inner: ReplyParser, tool_use: ToolUse, prompt: Sequence[int]
    ) -> ReplyParser:
        """A parser that takes calls out of the answer that the `inner` parser gives."""

    @abstractmethod
    def grammar(self, grammar: Grammar, functions: FunctionSchemas, parallel: bool) -> str:
        """An expression for one call, or with `parallel` for as many as the syntax allows."""

    def opens_call(self, tokenizer: Tokenizer, inner: ReplyParser, reply: Sequence[int]) -> bool:
        """Whether a reply's last id may open a call. `inner` is a new parser, of no calls."""
        return reply[-1] == tokenizer.control(CALL)

    def opened_grammar(self, grammar: Grammar, functions: FunctionSchemas) -> str:
        """An expression for an id that `opens_call`, and for all that may follow it as a call."""
        return self.grammar(grammar, functions, parallel=False)

    def for_template(self, message: Message, generated: str = "") -> Message:
        """An earlier reply that made calls, in the form that the template takes.

        `generated` is text in which the model's own spelling of those calls may be found.
        """
        return message


class TaggedSyntax(CallSyntax):
    """Calls between `<tool_call>` tags. Those are tokens, unless they may be `spelt` out too."""

    def __init__(self, spelt: bool) -> None:
        self._spelt = spelt

    @abstractmethod
    def _new_body(self, calls: CallLog, tool_use: ToolUse) -> CallBody:
        """A parser of what follows an opening tag."""

    @abstractmethod
    def _body_grammar(self, grammar: Grammar, functions: FunctionSchemas) -> str:
        """An expression for all that stands between one pair of tags."""

    def parser(
        self, tokenizer: Tokenizer, inner: ReplyParser, tool_use: ToolUse, prompt: Sequence[int]
    ) -> ReplyParser:
        calls = CallLog(prompt, single=not tool_use.parallel)
        kind = SpeltTagParser if self._spelt else TaggedCallParser
        return kind(tokenizer, inner, calls, partial(self._new_body, tool_use=tool_use))

    def grammar(self, grammar: Grammar, functions: FunctionSchemas, parallel: bool) -> str:
        call = grammar.rule(self._in_tags(grammar, self._body_grammar(grammar, functions)))
        return one_call_a_line(call, parallel)

    def opens_call(self, tokenizer: Tokenizer, inner: ReplyParser, reply: Sequence[int]) -> bool:
        """A tag that is spelt out may begin in any token of the answer that has its bracket."""
        if super().opens_call(tokenizer, inner, reply):
            return True
        last = reply[-1]
        if not self._spelt or tokenizer.is_control(last) or b"<" not in tokenizer.token_bytes(last):
            return False
        for id_ in reply:
            inner.push(id_)
        return inner.channel == "answer"

    def opened_grammar(self, grammar: Grammar, functions: FunctionSchemas) -> str:
        """Where tags are spelt out, the rest of the reply is text with any calls in it."""
        if not self._spelt:
            return super().opened_grammar(grammar, functions)
        up_to_tag = f"{ANY_TEXT} {literal(CALL)}"
        text = _text_without_start(grammar, up_to_tag)
        openings = [grammar.terminal(f"({up_to_tag}) & ~({up_to_tag} /(?s:.+)/)")]
        if grammar.marker(CALL) != literal(CALL):
            openings.append(f"{text}? {grammar.marker(CALL)}")
        body = self._body_grammar(grammar, functions)
        return f"({either(openings)} {body} {self._tag(grammar, CALL_END)})* {text}?"

    def _in_tags(self, grammar: Grammar, body: str) -> str:
        return f"{self._tag(grammar, CALL)} {body} {self._tag(grammar, CALL_END)}"

    def _tag(self, grammar: Grammar, tag: str) -> str:
        return either([grammar.marker(tag), literal(tag)]) if self._spelt else grammar.marker(tag)


class TaggedJsonSyntax(TaggedSyntax):
    """`{"name": ..., "arguments": ...}` between the tags, as in Hermes and Qwen3."""

    def _new_body(self, calls: CallLog, tool_use: ToolUse) -> CallBody:
        return JsonCallBody(calls)

    def _body_grammar(self, grammar: Grammar, functions: FunctionSchemas) -> str:
        return rf'"\n" {_call_object(grammar, functions, "arguments")} "\n"'


class TaggedListSyntax(TaggedJsonSyntax):
    """A list of such objects between one pair of tags, as in SmolLM2-1.7B."""

    def grammar(self, grammar: Grammar, functions: FunctionSchemas, parallel: bool) -> str:
        return self._in_tags(grammar, _list_grammar(grammar, functions, parallel))

    def _body_grammar(self, grammar: Grammar, functions: FunctionSchemas) -> str:
        return _list_grammar(grammar, functions, parallel=True)


class FunctionTagSyntax(TaggedSyntax):
    """A tag for the function and for each parameter, between the tags, as in Qwen3.5."""

    def _new_body(self, calls: CallLog, tool_use: ToolUse) -> CallBody:
        return FunctionTagBody(calls, tool_use.tools)

    def _body_grammar(self, grammar: Grammar, functions: FunctionSchemas) -> str:
        body = either(function_element(grammar, *function) for function in functions.items())
        return rf'"\n" {body} "\n"'

    def for_template(self, message: Message, generated: str = "") -> Message:
        for call in message.tool_calls:
            if isinstance(call_arguments(call), str):
                raise UsageError(
                    f"The arguments of the call of {call.name[:40]!r} are not a JSON object, and "
                    "this model's chat template takes them one by one. Correct them."
                )
        return message


class JsonListSyntax(CallSyntax):
    """A list of `{"name": ..., "arguments": ...}` after `<|tool_call|>`, as Granite 3 asks for.

    The published model spells a tag out instead, which counts only at the start of its reply.
    Its template has no place for calls, so earlier ones go into the content.
    """

    def parser(
        self, tokenizer: Tokenizer, inner: ReplyParser, tool_use: ToolUse, prompt: Sequence[int]
    ) -> ReplyParser:
        calls = CallLog(prompt, single=not tool_use.parallel)
        new_body = partial(JsonCallBody, spelt_tags=_SPELT_TAGS)
        return _CallListParser(tokenizer, inner, calls, new_body)

    def grammar(self, grammar: Grammar, functions: FunctionSchemas, parallel: bool) -> str:
        opening = either([grammar.marker(CALL_LIST), _spelt_tag(grammar)])
        return f"{opening} {_list_grammar(grammar, functions, parallel)}"

    def opens_call(self, tokenizer: Tokenizer, inner: ReplyParser, reply: Sequence[int]) -> bool:
        may_spell_tag = len(reply) == 1 and _may_spell_tag(tokenizer, reply[0])
        return may_spell_tag or reply[-1] == tokenizer.control(CALL_LIST)

    def opened_grammar(self, grammar: Grammar, functions: FunctionSchemas) -> str:
        """The answer is any text, unless it begins with a tag."""
        calls = self.grammar(grammar, functions, parallel=True)
        return either([calls, _text_without_start(grammar, _spelt_tag(grammar))])

    def for_template(self, message: Message, generated: str = "") -> Message:
        """The reply with its calls in its content, after a tag that is spelt out.

        If an earlier turn has the `<|tool_call|>` token, the model leaves its next call unmarked.
        """
        lists = [call_list(message.tool_calls, name_first) for name_first in (True, False)]
        spellings = [tag + calls for tag in _SPELT_TAGS for calls in lists]
        spelling = next((each for each in spellings if each in generated), spellings[0])
        return replace(message, content=message.text + spelling, tool_calls=())


class BareJsonSyntax(CallSyntax):
    """An answer that is one `{"name": ..., "parameters": ...}` and no more, as in Llama 3."""

    def parser(
        self, tokenizer: Tokenizer, inner: ReplyParser, tool_use: ToolUse, prompt: Sequence[int]
    ) -> ReplyParser:
        names = tool_use.allowed or tool_use.names
        return _BareCallParser(tokenizer, inner, CallLog(prompt, single=True), names)

    def grammar(self, grammar: Grammar, functions: FunctionSchemas, parallel: bool) -> str:
        return _call_object(grammar, functions, "parameters")

    def opens_call(self, tokenizer: Tokenizer, inner: ReplyParser, reply: Sequence[int]) -> bool:
        """Whether it has the brace with which the answer begins."""
        if b"{" not in tokenizer.token_bytes(reply[-1]):
            return False
        for count, piece in enumerate(map(inner.push, reply), 1):
            if piece.channel == "answer" and piece.text.strip():
                return count == len(reply) and piece.text.lstrip().startswith("{")
        return False

    def opened_grammar(self, grammar: Grammar, functions: FunctionSchemas) -> str:
        """The answer is any text, until it has named a function and come to its arguments."""
        heads = {name: grammar.terminal(_any_head(name)) for name in functions}
        calls = [
            f'{heads[name]} " "? {grammar.json(each)} "}}"' for name, each in functions.items()
        ]
        return either([*calls, _text_without_start(grammar, either(heads.values()))])


def _list_grammar(grammar: Grammar, functions: FunctionSchemas, parallel: bool) -> str:
    call = grammar.rule(_call_object(grammar, functions, "arguments"))
    others = f'(", " {call})*' if parallel else ""
    return f'"[" {call} {others} "]"'


def _text_without_start(grammar: Grammar, start: str) -> str:
    return grammar.terminal(f"/(?s:.+)/ & ~({start} {ANY_TEXT})")


def _spelt_tag(grammar: Grammar) -> str:
    return grammar.terminal(either(map(literal, _SPELT_TAGS)))


def _may_spell_tag(tokenizer: Tokenizer, id_: int) -> bool:
    return tokenizer.token_bytes(id_).startswith(b"<") and not tokenizer.is_control(id_)


def _any_head(name: str) -> str:
    """An expression for what precedes the arguments of a bare call, however it is spaced."""

    def spaced(*lexemes: str) -> str:
        return " ".join(rf"/\s*/ {literal(lexeme)}" for lexeme in lexemes)

    type_field = spaced('"type"', ":", '"function"', ",")
    name_field = spaced('"name"', ":", json_text(name), ",")
    key = either([spaced('"parameters"'), spaced('"arguments"')])
    return f"{spaced('{')} ({type_field})? {name_field} {key} {spaced(':')}"


def _call_object(grammar: Grammar, functions: FunctionSchemas, arguments_key: str) -> str:
    """An expression for the JSON object of a call of any of the functions."""
    choices = []
    for name, schema in functions.items():
        # One literal for each of JSON's lexemes: a longer one would hide an answer that begins
        # in the same way.
        head = ["{", '"name"', ": ", literal(name), ", ", literal(arguments_key), ": "]
        choices.append(f'{" ".join(map(literal, head))} {grammar.json(schema)} "}}"')
    return either(choices)


class _CallListParser(TaggedCallParser):
    """Takes calls after `<|tool_call|>`, and after a tag that is spelt out at the reply's start."""

    opening_tag = CALL_LIST
    _begun = False

    def push(self, id_: int) -> Piece:
        if not self._begun and self._vocabulary and _may_spell_tag(self._vocabulary, id_):
            self._begin_body(tag="")
        self._begun = True
        return super().push(id_)


class _BareCallParser(ReplyParser):
    """Holds an answer back for as long as it could be the start of a call of one of `names`."""

    def __init__(
        self, tokenizer: Tokenizer, inner: ReplyParser, calls: CallLog, names: Sequence[str]
    ) -> None:
        super().__init__(tokenizer)
        self.calls = calls
        self._inner = inner
        self._body: JsonCallBody | None = JsonCallBody(calls)  # None once no call can follow
        self._held = ""  # the answer so far, until it is known to be a call or not
        self._heads = [
            _without_spaces(f'{{{type_field}"name":{json_text(name)},"{key}":')
            for name in names
            for type_field in ("", '"type":"function",')
            for key in ("parameters", "arguments")
        ]

    @property
    def channel(self) -> Channel:
        return self._inner.channel

    def push(self, id_: int) -> Piece:
        piece = self._inner.push(id_)
        body = self._body
        if not body or piece.channel == "reasoning":
            return piece
        marker = self.marker(id_)
        if body.takes(marker):
            piece = Piece(piece.text or marker, "answer")
        if piece.channel == "markup":
            return self._shown(self._end_body()) if marker and self._held.strip() else piece

        if not body.has_call:
            self._held += piece.text
            if not self._may_be_call(self._held):
                self._body = None
                return Piece(self._held, "answer")
        text = body.add_text(piece.text)
        if not body.in_object and self._held.strip():
            text += self._end_body()
        return self._shown(text)

    def flush(self) -> Piece:
        piece = self._inner.flush()
        if self._body and not self._body.has_call:
            piece = Piece(self._held + piece.text, piece.channel)
        self._body = None
        return piece

    def end(self) -> Piece:
        text = self._end_body()
        piece = self._inner.flush()
        return piece._replace(text=text + piece.text)

    def _end_body(self) -> str:
        body = self._body
        self._body = None
        return body.end(closed=False) if body else ""

    def _may_be_call(self, answer: str) -> bool:
        text = _without_spaces(answer)
        starts = [head + arguments for head in self._heads for arguments in ("{", "null")]
        return any(start.startswith(text) or text.startswith(start) for start in starts)


def _without_spaces(text: str) -> str:
    """The start of some JSON, without the white space between its lexemes."""
    return re.sub(r'("(?:[^"\\]|\\.)*"?)|\s+', r"\1", text)
