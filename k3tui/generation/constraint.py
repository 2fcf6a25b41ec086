"""Constrained decoding: which ids may come next in a reply that must be JSON or a tool call."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import dropwhile

import numpy as np
from numpy.typing import NDArray

from k3tui.chat.base import ChatFormat
from k3tui.chat.grammar import ANY_ARGUMENTS, FunctionSchemas, Grammar, either
from k3tui.chat.schema_rewrites import enforceable, with_finite_integers
from k3tui.chat.schemas import Schema, SchemaError, closed, unwrapped
from k3tui.chat.tool_use import Json, is_strict
from k3tui.errors import UsageError
from k3tui.generation.grammar import CompiledGrammar, Compiler, Matcher, compiler_of
from k3tui.model import Model
from k3tui.request.images import with_placeholders
from k3tui.request.prompt import Prompt, default_stop_ids
from k3tui.request.request import Request
from k3tui.validation import wrong

_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}


class ReplyConstraint:
    """Follows a reply through its grammar, and says which ids may come next.

    Reasoning is any text up to the next control token, and the matcher never sees it. The reply
    either starts `in_reasoning`, or may open its reasoning with `reasoning_start_id`.
    """

    in_call = False  # no call can stand inside its reasoning

    def __init__(
        self,
        grammar: CompiledGrammar,
        is_text: NDArray[np.bool_],
        end_ids: list[int],
        in_reasoning: bool = False,
        reasoning_start_id: int | None = None,
    ) -> None:
        self._grammar = grammar
        self._is_text = is_text
        self._end_ids = end_ids
        self._in_reasoning = in_reasoning
        self._reasoning_start_id = reasoning_start_id
        self._matcher: Matcher | None = None  # a reply that is still waiting needs none
        self._mask: NDArray[np.bool_] | None = None

    @property
    def failed(self) -> bool:
        """Whether the reply does not fit the grammar, or is too intricate to follow."""
        return self._matcher is not None and self._matcher.failed

    def push(self, id_: int) -> None:
        """Takes the reply's next id."""
        if self._in_reasoning and self._is_text[id_]:
            return
        self._in_reasoning = id_ == self._reasoning_start_id
        self._mask = None
        self._need_matcher().push(id_)

    def allowed(self) -> NDArray[np.intp]:
        """The ids that may come next."""
        return np.flatnonzero(self._next_mask()[:-1])

    @property
    def complete(self) -> bool:
        """Whether nothing but the end may follow, which then need not be generated."""
        mask = self._next_mask()
        return bool(mask[-1] and not mask[:-1].any())

    def forced_ids(self) -> list[int]:
        """The next ids, as far as the grammar leaves no choice."""
        return [] if self._in_reasoning else self._need_matcher().forced_ids()

    def _need_matcher(self) -> Matcher:
        self._matcher = self._matcher or Matcher(self._grammar)
        return self._matcher

    def _next_mask(self) -> NDArray[np.bool_]:
        """For each id, and last for the end, whether it may come next."""
        if self._mask is not None:
            return self._mask
        mask = self._matcher.mask() if self._matcher else self._grammar.first_mask.copy()
        if self._in_reasoning and mask.any():
            mask[:-1] |= self._is_text
        elif mask[-1] and mask[:-1].any():
            mask[self._end_ids] = True
        if self._matcher:
            self._mask = mask
        return mask


class CallConstraint:
    """Leaves a reply free, except from each id that opens a tool call to the end of that call."""

    complete = False  # only the model ends such a reply

    def __init__(self, form: ChatFormat, new_call: Callable[[], ReplyConstraint]) -> None:
        self._form = form
        self._new_call = new_call
        self._reply: list[int] = []
        self._call: ReplyConstraint | None = None

    @property
    def in_call(self) -> bool:
        return self._call is not None

    @property
    def failed(self) -> bool:
        return self._call is not None and self._call.failed

    def push(self, id_: int) -> None:
        """Takes the reply's next id."""
        self._reply.append(id_)
        if not self._call and self._form.opens_call(self._reply):
            self._call = self._new_call()
        if self._call:
            self._call.push(id_)
            if self._call.complete:
                self._call = None

    def allowed(self) -> NDArray[np.intp] | None:
        """The ids that may come next, or None if any may."""
        return self._call.allowed() if self._call else None

    def forced_ids(self) -> list[int]:
        """The next ids, as far as the grammar leaves no choice."""
        return self._call.forced_ids() if self._call else []


Constraint = ReplyConstraint | CallConstraint


def constraint_of(
    model: Model, request: Request, prompt: Prompt, generated: Sequence[int] = ()
) -> Constraint | None:
    """The Constraint on a reply, after its assistant prefix and `generated`. None if it is free.

    An object gets only the properties that its schema lists, and an integer has bounds. If that
    cannot be, as when the reply has another property already, the schema is enforced as it was.
    """
    with suppress(SchemaError):
        return _Builder(model, request, prompt, close=True).constraint(generated)
    return _Builder(model, request, prompt, close=False).constraint(generated)


def earlier_constraint(
    model: Model, request: Request, prompt: Prompt, generated: Sequence[int]
) -> Constraint | None:
    """The Constraint under which a saved reply goes on, if it does not fit its request's.

    4e25f54 let an object have any properties, took a schema in a wrapper for any JSON, and ignored
    `strict`.
    """
    with suppress(SchemaError):
        return constraint_of(model, request, prompt, generated)
    if request.response_format is None:
        return None
    any_json = {"type": "json_schema", "json_schema": {}}
    return constraint_of(model, replace(request, response_format=any_json), prompt, generated)


class _Builder:
    """Writes and compiles the grammar of a request. With `close`, its schemas are `closed`."""

    def __init__(self, model: Model, request: Request, prompt: Prompt, close: bool) -> None:
        self._model = model
        self._request = request
        self._prompt = prompt
        self._close = close
        self._ids = with_placeholders(model, prompt.ids, prompt.images)
        self._use = request.tool_use
        added = [tool for message in prompt.messages for tool in message.tools]
        self._tools = [*request.tools, *added] if self._use.may_call else []

    @cached_property
    def _compiler(self) -> Compiler:
        return compiler_of(self._model)

    def constraint(self, generated: Sequence[int]) -> Constraint | None:
        constraint: Constraint
        if self._use.response_format or self._use.must_call:
            constraint = self._whole_reply()
        elif self._use.allowed or any(map(is_strict, self._tools)):
            constraint = self._calls_alone()
        else:
            return None
        for id_ in [*self._ids[self._prompt.reply_start :], *generated]:
            constraint.push(id_)
        if constraint.failed:
            raise SchemaError(
                "The reply so far is no start of the JSON or the call that is asked for. JSON has "
                "one space after each comma and colon, and no other. Change that text, or leave "
                "it out."
            )
        return constraint

    def _whole_reply(self) -> ReplyConstraint:
        use, form = self._use, self._prompt.format
        grammar = Grammar(self._compiler.tokenizer)
        choices = []
        schema = use.schema
        if schema is not None and not use.must_call:
            subject = "The response format's schema"
            answer = grammar.json(self._enforced(schema, subject, use.strict_schema))
            choices.append(form.answer_grammar(grammar, answer) if form else answer)
        if self._tools:
            parallel = use.parallel and not use.names_one_call
            functions = self._functions(only_strict=False)
            choices.append(self._need_format().call_grammar(grammar, functions, parallel))

        in_reasoning = False
        reasoning_start_id = None
        opening = ""
        if form:
            in_reasoning = form.parser(self._ids[: self._prompt.reply_start]).channel == "reasoning"
            if form.thinking and not in_reasoning:
                reasoning_start_id = form.reasoning_start_id()
            opening = _before_answer(grammar, form, in_reasoning, reasoning_start_id)
        new = self._compile(grammar, f"{opening} {either(choices)}")
        return new(in_reasoning, reasoning_start_id)

    def _calls_alone(self) -> CallConstraint:
        form = self._need_format()
        grammar = Grammar(self._compiler.tokenizer)
        call = form.opened_call_grammar(grammar, self._functions(only_strict=True))
        return CallConstraint(form, self._compile(grammar, call))

    def _compile(self, grammar: Grammar, start: str) -> Callable[..., ReplyConstraint]:
        compiled = self._compiler.compile(self._model, grammar.lark(start), "The reply's grammar")
        is_text = self._compiler.is_text
        request = self._request
        stop_ids = default_stop_ids(self._model, request.chat) & (request.stop_ids or set())
        end_ids = [id_ for id_ in stop_ids if id_ < len(is_text)]
        return partial(ReplyConstraint, compiled, is_text, end_ids)

    def _need_format(self) -> ChatFormat:
        if not self._prompt.format:
            raise UsageError("A tool call needs a chat, in a format that has a syntax for calls.")
        return self._prompt.format

    def _functions(self, only_strict: bool) -> FunctionSchemas:
        """The functions that may be called. With `only_strict`, the others take any arguments."""
        allowed = self._use.allowed
        functions = {}
        for tool in self._tools:
            name = tool["function"]["name"]
            if allowed and name not in allowed:
                continue
            if only_strict and not is_strict(tool):
                functions[name] = ANY_ARGUMENTS
            else:
                functions[name] = self._arguments(tool)
        return functions

    def _arguments(self, tool: Json) -> Schema:
        """The schema of a function's arguments. They are an object, by default an empty one."""
        function = tool["function"]
        subject = f"The schema of the tool {function['name'][:64]!r}"
        schema = {"type": "object"} | (unwrapped(function.get("parameters") or {}) or _NO_ARGUMENTS)
        if schema["type"] != "object":
            raise wrong(f"{subject} has a type that", schema["type"], "object")
        return self._enforced(schema, subject, is_strict(tool))

    def _enforced(self, schema: Schema, subject: str, strict: bool) -> Schema:
        schema = enforceable(schema, strict)
        # Before it is closed: that could make choices of a `oneOf` seem apart that are not.
        self._compiler.check(self._model, schema, subject)
        return with_finite_integers(closed(schema)) if self._close else schema


def _before_answer(
    grammar: Grammar, form: ChatFormat, in_reasoning: bool, reasoning_start_id: int | None
) -> str:
    """An expression for what precedes the answer: the markers of any reasoning, not its text."""
    if in_reasoning:
        return f"({grammar.ids(_reasoning_end(form, []))})"
    space = '" "?' if form.tokenizer.adds_space else ""
    if reasoning_start_id is None:
        return space
    markers = [reasoning_start_id, *_reasoning_end(form, [reasoning_start_id])]
    return f"{space} ({grammar.ids(markers)})?"


def _reasoning_end(form: ChatFormat, reply: Sequence[int]) -> list[int]:
    """The ids that close reasoning, from the first control token on: text before it is free."""
    closing = form.close_reasoning(reply)
    return list(dropwhile(lambda id_: not form.tokenizer.is_control(id_), closing))
