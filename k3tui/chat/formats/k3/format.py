"""Encodes chats for K3: nested elements, with the model's reasoning in one of its own."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby, pairwise

import msgspec

from k3tui.chat.base import Segments
from k3tui.chat.formats.k3.grammar import closing_tag, opening_tag, tools_element
from k3tui.chat.formats.k3.parser import ElementCallParser, ElementParser
from k3tui.chat.formats.k3.tags import CLOSE, OPEN, SEPARATOR, TagIds, escape_attribute
from k3tui.chat.formats.kimi import KimiFormat
from k3tui.chat.grammar import FunctionSchemas, Grammar, either
from k3tui.chat.messages import Message
from k3tui.chat.tools import ToolCall, compact
from k3tui.errors import UsageError
from k3tui.tokenizer import Tokenizer

# The model was trained on these exact words, although it has no `medium` effort.
_EFFORT_TEXT = (
    "`thinking_effort` guides on how much to think in your thinking channel (not including the "
    "response channel), supported values include `low`, `medium`, `high`, and `max`.\n"
    "Now the system is invoked with `thinking_effort={}`."
)
_TOOLS_TEXT = "# Tools\nHere are the available tools, described in JSONSchema.\n\n```json\n{}\n```"
_MORE_TOOLS_TEXT = (
    "## New Tools Available\nThe system dynamically extends the toolset via lazy-loading.\n"
    "You have access to all existing and extended tools.\n"
    "Here are the specs for the extended tools.\n\n```json\n{}\n```"
)
_CHOICE_TEXT = "The system is invoked with `tool_choice={}`.\nYou MUST {} in the next message."
_CHOICE_RULES = {"required": "call tools", "none": "NOT call any tools"}
_FORMAT_TEXT = (
    "The system is invoked with `response_format={}`.\nYour response must be raw JSON data "
    "without markdown code blocks (```json) or any additional formatting."
)
_SCHEMA_TEXT = "\nThe JSON data must match the following schema:\n```json\n{}\n```"

# A JSON value's type, by its first character. Any other is a number.
_TYPES = {'"': "string", "{": "object", "[": "array", "t": "boolean", "f": "boolean", "n": "null"}
_CHILDREN = {"tools": "call", "call": "argument"}


class K3Format(KimiFormat):
    end_token = "<|end_of_msg|>"
    supports_images = True
    efforts = ("low", "high", "max")

    @classmethod
    def matches(cls, tokenizer: Tokenizer) -> bool:
        return tokenizer.is_kimi

    def _set_up(self) -> None:
        super()._set_up()
        self._tag_ids = TagIds(*map(self._control, (OPEN, CLOSE, SEPARATOR)))
        self._first_element = "think" if self.thinking else "response"

    # ---- Replies ----

    def parser(self, prompt: Sequence[int] = ()) -> ElementParser:
        if not self.tool_use.may_call:
            return ElementParser(self.tokenizer, self._tag_ids, self._first_element)
        calls = self._new_call_log(prompt)
        return ElementCallParser(self.tokenizer, self._tag_ids, self._first_element, calls)

    def close_reasoning(self, reply: Sequence[int] = ()) -> list[int]:
        ids, parser = self._finish_tag(reply)
        if parser.channel == "reasoning" or not parser.answer_begun:
            for name in reversed(parser.open_elements[1:]):
                self._append(ids, self._closing_tag(name))
            self._append(ids, self._opening_tag("response"))
        return ids

    def answer_ending(self) -> list[int]:
        if self.tool_use.may_call:
            return []
        return self._append([], self._closing_tag("response"))

    def _close_reply(self, reply: Sequence[int]) -> list[int]:
        ids, parser = self._finish_tag(reply)
        for depth, name in reversed(list(enumerate(parser.open_elements))):
            if depth == 0 and name == "message" and not parser.answer_begun:
                self._append(ids, self._element("response", []))
            self._append(ids, self._closing_tag(name))
        return ids

    def _finish_tag(self, reply: Sequence[int]) -> tuple[list[int], ElementParser]:
        """The rest of the tag that a reply was cut in, if any, and a parser that has seen both."""
        parser = self.parser()
        for id_ in reply:
            parser.push(id_)
        if parser.tag_start is None:
            return [], parser

        innermost = parser.open_elements[-1] if parser.open_elements else ""
        if parser.tag_start == self._tag_ids.close:
            name = innermost
        elif parser.answer_begun:
            name = _CHILDREN.get(innermost, "tools")
        else:
            name = "response"
        name_ids = self._append([], [name])
        written = len(parser.tag)
        rest = name_ids[written:] if name_ids[:written] == parser.tag else []
        rest.append(self._tag_ids.separator)
        for id_ in rest:
            parser.push(id_)
        return rest, parser

    # ---- Grammars ----

    def answer_grammar(self, grammar: Grammar, content: str) -> str:
        return f"{content} {closing_tag(grammar, 'response')}"

    def call_grammar(self, grammar: Grammar, functions: FunctionSchemas, parallel: bool) -> str:
        """Calls follow the `response` element, which is left empty."""
        return f"{closing_tag(grammar, 'response')} {tools_element(grammar, functions, parallel)}"

    def opens_call(self, reply: Sequence[int]) -> bool:
        return reply[-1] == self._tag_ids.open

    def opened_call_grammar(self, grammar: Grammar, functions: FunctionSchemas) -> str:
        others = [opening_tag(grammar, name) for name in ("think", "response")]
        return either([tools_element(grammar, functions, self.tool_use.parallel), *others])

    # ---- Encoding ----

    def _tool_declaration(self, tools_json: str) -> Segments:
        return self._system_notice("tool-declare", _TOOLS_TEXT.format(tools_json))

    def _preamble(self) -> Segments:
        if not self.thinking or self.chat.effort is None:
            return []
        return self._system_notice("thinking-effort", _EFFORT_TEXT.format(self.chat.effort))

    def _reply_instructions(self) -> Segments:
        notices = Segments()
        choice = self.tool_use.choice
        if isinstance(choice, str) and choice in _CHOICE_RULES:
            text = _CHOICE_TEXT.format(choice, _CHOICE_RULES[choice])
            notices += self._system_notice("tool-choice", text)
        response_format = self.tool_use.response_format
        if response_format:
            text = _FORMAT_TEXT.format(response_format["type"])
            if "json_schema" in response_format:
                text += _SCHEMA_TEXT.format(compact(self.tool_use.schema))
            notices += self._system_notice("response-format", text)
        return notices

    def _without_reply_instructions(self, ids: list[int]) -> list[int]:
        tags = [
            self._append([], self._opening_tag("message", role="system", type=type_))
            for type_ in ("tool-choice", "response-format")
        ]
        ends = [position for position, id_ in enumerate(ids, 1) if id_ == self._end]
        kept = []
        for start, end in pairwise([0, *ends, len(ids)]):
            if not any(ids[start : start + len(tag)] == tag for tag in tags):
                kept += ids[start:end]
        return kept

    def _generation_prompt(self, name: str) -> Segments:
        message_tag = self._opening_tag("message", role="assistant", name=name)
        return message_tag + self._opening_tag(self._first_element)

    def _assistant_prefix(self, message: Message) -> Segments:
        if not message.text:
            return [message.reasoning]
        return [message.reasoning, *self.close_reasoning(), *message.parts]

    def _messages(
        self, history: Sequence[Message], messages: Sequence[Message]
    ) -> Iterator[Segments]:
        calls = history[-1].tool_calls if history else ()
        results = 0  # since those calls
        for are_results, run in groupby(messages, lambda message: message.role == "tool"):
            if are_results:
                for message in _in_call_order(list(run), calls):
                    results += 1
                    yield self._tool_result(message, calls, results)
            else:
                for message in run:
                    if message.role == "assistant":
                        calls = message.tool_calls
                        results = 0
                    yield self._message(message)

    def _message(self, message: Message) -> Segments:
        if message.tools:
            text = _MORE_TOOLS_TEXT.format(compact(message.tools))
            return self._system_notice("tool-declare", text)
        body = self._content(message)
        if message.role == "assistant":
            think = self._element("think", [message.reasoning]) if self.thinking else []
            body = think + self._element("response", body) + self._calls(message.tool_calls)
        return self._message_element(body, role=message.speaker, name=message.name)

    def _content(self, message: Message) -> Segments:
        content = Segments()
        for part in message.body:
            if isinstance(part, str):
                content.append(part)
            elif self.encode_image:
                content += self.encode_image(part)
        return content

    def _calls(self, calls: Sequence[ToolCall]) -> Segments:
        if not calls:
            return []
        body = Segments()
        for index, call in enumerate(calls, 1):
            arguments = self._arguments(call.arguments)
            body += self._element("call", arguments, tool=call.name, index=str(index))
        return self._element("tools", body)

    def _arguments(self, text: str) -> Segments:
        """An element for each argument. Values keep their text, to match what the model wrote."""
        try:
            members = msgspec.json.decode(text.strip() or "{}", type=dict[str, msgspec.Raw])
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            return self._element("json", [text], type="object")
        elements = Segments()
        for key, raw in members.items():
            value = bytes(raw).decode()
            type_ = _TYPES.get(value[0], "number")
            body = json.loads(value) if type_ == "string" else value
            elements += self._element("argument", [body], key=key, type=type_)
        return elements

    def _tool_result(self, message: Message, calls: Sequence[ToolCall], index: int) -> Segments:
        if not message.name and index > len(calls):
            raise UsageError(
                "A `tool` message answers no call. Put it after the assistant's message with "
                "that call, and give it the call's id as tool_call_id."
            )
        name = message.name or calls[index - 1].name
        body = self._content(message)
        return self._message_element(body, role="tool", tool=name, index=str(index))

    def _system_notice(self, type_: str, text: str) -> Segments:
        return self._message_element([text], role="system", type=type_)

    def _message_element(self, body: Segments, /, **attributes: str) -> Segments:
        return [*self._element("message", body, **attributes), self._end]

    def _element(self, tag: str, body: Segments, /, **attributes: str) -> Segments:
        return self._opening_tag(tag, **attributes) + body + self._closing_tag(tag)

    def _opening_tag(self, tag: str, /, **attributes: str) -> Segments:
        strings = [tag]
        for key, value in attributes.items():
            if value:
                strings += [f" {key}", '="', escape_attribute(value), '"']
        return [self._tag_ids.open, *strings, self._tag_ids.separator]

    def _closing_tag(self, tag: str) -> Segments:
        return [self._tag_ids.close, tag, self._tag_ids.separator]


def _in_call_order(results: list[Message], calls: Sequence[ToolCall]) -> list[Message]:
    """Tool results sorted and named by their calls, or unchanged unless each has a call's id."""
    places = {call.id: place for place, call in enumerate(calls) if call.id}
    if not all(result.tool_call_id in places for result in results):
        return results
    ordered = sorted(results, key=lambda result: places[result.tool_call_id])
    return [replace(result, name=calls[places[result.tool_call_id]].name) for result in ordered]
