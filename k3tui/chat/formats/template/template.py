"""Renders messages with a model's chat template, and probes what that template supports."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from k3tui.chat.base import Segments
from k3tui.chat.clock import Clock
from k3tui.chat.formats.tagged_calls import CALL, CALL_END
from k3tui.chat.formats.template.calls import (
    CALL_LIST,
    BareJsonSyntax,
    CallSyntax,
    FunctionTagSyntax,
    JsonListSyntax,
    TaggedJsonSyntax,
    call_arguments,
)
from k3tui.chat.formats.template.sandbox import render
from k3tui.chat.formats.think import THINK, THINK_END
from k3tui.chat.messages import Message
from k3tui.chat.tool_use import Json
from k3tui.chat.tools import ToolCall, compact
from k3tui.errors import ModelError, UsageError
from k3tui.sequences import common_length
from k3tui.tokenizer import Tokenizer, check_unicode

# Sentinels that a template passes on as they are, by which to find out what it does with a field.
_QUESTION, _REASONING, _ANSWER, _TOOL, _END = (f"\u2042{n}\u2042" for n in range(5))
PROBE_MESSAGE = Message("user", _QUESTION)
_PROBE_CHAT = [{"role": "user", "content": _QUESTION}]
_PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": _TOOL,
        "description": _TOOL,
        "parameters": {"type": "object", "properties": {}},
    },
}
_PROBE_CALL = ToolCall(_TOOL, compact({_ANSWER: 1}), "a" * 9)

# Valid text holds no surrogates, so they are free to mask other characters. The first masks none.
_EMPTY_MASK = 0xD800

_Mask = dict[int, int]  # a table for `str.translate`


class ChatTemplate:
    """A tokenizer's Jinja chat template, with the tools and the variables of one request."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        clock: Clock,
        allow_control: bool = False,
        tools: Sequence[Json] = (),
        **variables: Any,
    ) -> None:
        self._tokenizer = tokenizer
        self._allow_control = allow_control
        self._tools = tools
        self.source = tokenizer.chat_template
        if tokenizer.tool_template and (tools or not self.source):
            self.source = tokenizer.tool_template
        self._probe_tools = [_PROBE_TOOL] if tools else []  # a template for tools may need some
        self._variables = {
            "documents": None,
            "strftime_now": clock.strftime_now,
            **tokenizer.named_tokens,
            **variables,
        }
        self._roles_taken: dict[tuple[str, ...], bool] = {}
        edges = sorted({ord(token[end]) for token in tokenizer.controls for end in (0, -1)})
        self._mask = {edge: _EMPTY_MASK + n for n, edge in enumerate(edges, 1)}
        self._unmask = {_EMPTY_MASK: None} | {mask: edge for edge, mask in self._mask.items()}

    def segments(self, messages: Sequence[Message], prefix: Message | None = None) -> Segments:
        """The messages and then an open reply, as control tokens and the text between them.

        Only the template's own control tokens are found, and none from a message's text. To tell
        them apart, it runs again on messages in which every character that could begin or end a
        control token is masked. Whatever it does to such text, no control token comes of it.
        The exception is the think tags around an earlier reply's reasoning, which it must see.
        """
        texts = self._request_texts(messages, prefix)
        for text in texts:
            check_unicode(text)
        plain = self._split(self._prompt_text(messages, prefix, {}))
        if self._allow_control:
            return plain
        masked = self._split(self._prompt_text(messages, prefix, self._mask))
        texts_have_controls = any(_control_ids(self._split(text)) for text in texts)
        if not texts_have_controls and _control_ids(masked) == _control_ids(plain):
            return plain  # a template may look at the characters that were masked
        return [s.translate(self._unmask) if isinstance(s, str) else s for s in masked]

    # ---- Probes ----

    def probe_text(self, add_generation_prompt: bool = True) -> str:
        """The text of a chat that has one message from the user."""
        return self._render(_PROBE_CHAT, add_generation_prompt, self._probe_tools)

    def turn_end_ids(self) -> list[int]:
        """The control tokens that close an assistant's message, the special ones first."""
        at_end = self._controls_after_answer([])
        before_question = self._controls_after_answer([PROBE_MESSAGE])
        ids = at_end[: common_length(at_end, before_question)]
        if not ids:  # the next message's marker closes it, or the last has a token of its own
            ids = before_question[:1] + at_end[:1]
        return sorted(ids, key=self._tokenizer.is_special, reverse=True)

    def _controls_after_answer(self, later: Sequence[Message]) -> list[int]:
        """The control tokens between a reply's text and that of any `later` message."""
        messages = [PROBE_MESSAGE, Message("assistant", _ANSWER), *later]
        try:
            text = self._render([_fields(message, {}) for message in messages], False, ())
        except (ModelError, UsageError):
            return []
        between = text.partition(_ANSWER)[2].partition(_QUESTION)[0]
        return _control_ids(self._split(between))

    def efforts(self) -> list[str]:
        """The values of `reasoning_effort` that it takes: the usual ones, less any it refuses."""
        if "reasoning_effort" not in self.source:
            return []
        named = [effort for effort in ("minimal", "xhigh") if effort in self.source]
        taken = []
        for effort in ("low", "medium", "high", *named):
            with suppress(UsageError):
                self._render(_PROBE_CHAT, True, self._probe_tools, reasoning_effort=effort)
                taken.append(effort)
        return taken

    @property
    def thinks_by_default(self) -> bool:
        """False if, with no `enable_thinking`, it opens a reply as it does with thinking off."""
        if "enable_thinking" not in self.source:
            return True
        unstated, on, off = (
            self._render(_PROBE_CHAT, True, self._probe_tools, **switch)
            for switch in ({}, {"enable_thinking": True}, {"enable_thinking": False})
        )
        return unstated == on or unstated != off

    @cached_property
    def keeps_reasoning(self) -> bool:
        """Whether it renders the reasoning of a reply that the user has answered."""
        messages = [PROBE_MESSAGE, Message("assistant", _ANSWER, _REASONING), PROBE_MESSAGE]
        chat = [_fields(message, {}) for message in messages]
        return _REASONING in self._render(chat, True, self._probe_tools)

    def takes_roles(self, *roles: str) -> bool:
        """Whether it renders every message of a chat that has these roles in this order."""
        if roles not in self._roles_taken:
            chat = [{"role": role, "content": f"{_QUESTION}{n}"} for n, role in enumerate(roles)]
            text = ""
            with suppress(ModelError, UsageError):
                text = self._render(chat, True, self._probe_tools)
            self._roles_taken[roles] = all(message["content"] in text for message in chat)
        return self._roles_taken[roles]

    @cached_property
    def call_syntax(self) -> CallSyntax | None:
        """How it writes a tool call. None if it has no place for tools, or no parser knows that."""
        if _TOOL not in self._render(_PROBE_CHAT, True, [_PROBE_TOOL]):
            return None
        controls = self._tokenizer.controls
        before_call, with_call = self._probe_call
        bodies = {
            f'{{"name":"{_TOOL}","arguments":{_PROBE_CALL.arguments}}}': TaggedJsonSyntax,
            f"<function={_TOOL}><parameter={_ANSWER}>1</parameter></function>": FunctionTagSyntax,
        }
        for body, syntax in bodies.items():
            if CALL + body + CALL_END in with_call:
                return syntax(spelt=CALL not in controls or CALL_END not in controls)
        bare = f'{{"name":"{_TOOL}","parameters":{_PROBE_CALL.arguments}}}'
        if with_call.startswith(before_call + bare):
            return BareJsonSyntax()
        if CALL_LIST in controls and CALL_LIST in self.source and _ANSWER not in with_call:
            return JsonListSyntax()
        return None

    @cached_property
    def _probe_call(self) -> tuple[str, str]:
        """The text of a chat before and after a reply that calls a tool, without white space."""
        question = _fields(PROBE_MESSAGE, {})
        reply = _fields(Message("assistant", "", tool_calls=(_PROBE_CALL,)), {})
        try:
            before_call = self._render([question], True, [_PROBE_TOOL])
            with_call = self._render([question, reply], False, [_PROBE_TOOL])
        except (ModelError, UsageError):
            return "", ""
        return "".join(before_call.split()), "".join(with_call.split())

    @cached_property
    def reasoning_end(self) -> str:
        """The text between reasoning and answer: `</think>`, with the template's white space."""
        found = re.search(rf"{_REASONING}(\s*{THINK_END}\s*){_ANSWER}", self._probe_reply)
        return found[1] if found else f"\n{THINK_END}\n\n"

    @property
    def _renders_reasoning(self) -> bool:
        return _REASONING in self._probe_reply

    @cached_property
    def _probe_reply(self) -> str:
        """The text of a chat that ends with a reply that has reasoning."""
        reply = {"role": "assistant", "content": _ANSWER, **_reasoning_fields(_REASONING)}
        return self._render([_fields(PROBE_MESSAGE, {}), reply], False, self._probe_tools)

    # ---- Rendering ----

    def _request_texts(self, messages: Sequence[Message], prefix: Message | None) -> list[str]:
        """Every string from the request that the template could render, and that is masked."""
        texts = [prefix.text, *prefix.texts] if prefix else []
        for message in messages:
            _, reasoning, _, answer = _content_parts(message)
            texts += [reasoning, answer, *replace(message, content="").texts]
        arguments = [call_arguments(call) for message in messages for call in message.tool_calls]
        texts += map(compact, [*self._tools, *arguments])
        return texts

    def _prompt_text(self, messages: Sequence[Message], prefix: Message | None, mask: _Mask) -> str:
        chat = [_fields(message, mask) for message in messages]
        tools = _masked(list(self._tools), mask)
        if not prefix:
            return self._render(chat, add_generation_prompt=True, tools=tools)

        answer = prefix.text.translate(mask)
        reasoning = prefix.reasoning.translate(mask)
        if reasoning and not self._renders_reasoning:  # so write it as the model would
            text = self._render(chat, add_generation_prompt=True, tools=tools)
            if not text.rstrip().endswith(THINK):
                text += f"{THINK}\n"
            text += reasoning
            if answer:
                text += self.reasoning_end + answer
            return text

        # The text is cut at a sentinel after the prefix. The space tells if the template trims.
        last = _fields(prefix, mask) | {"content": answer}
        open_fields = list(_reasoning_fields("")) if reasoning and not answer else ["content"]
        for field in open_fields:
            last[field] += f"{_END} "
        whole = self._render([*chat, last], add_generation_prompt=False, tools=tools)
        text, found, rest = whole.rpartition(_END)
        if not found:
            raise UsageError(
                "The model's chat template leaves out the last message, so it cannot be "
                "continued. End with a message from the user."
            )
        return text if rest.startswith(" ") else text.rstrip()

    def _render(
        self, chat: list[Json], add_generation_prompt: bool, tools: Sequence[Json], **variables: Any
    ) -> str:
        variables |= {"tools": tools or None, "add_generation_prompt": add_generation_prompt}
        return render(self.source, chat, self._variables | variables)

    def _split(self, text: str) -> Segments:
        return list(self._tokenizer.split(text))


def _fields(message: Message, mask: _Mask) -> Json:
    """A message as the dictionary that templates expect."""
    opening, reasoning, closing, answer = _content_parts(message)
    content = opening + reasoning.translate(mask) + closing + answer.translate(mask)
    fields: Json = {"role": message.speaker, "content": content}
    if message.tool_calls:
        fields["tool_calls"] = [_call_fields(call, mask) for call in message.tool_calls]
    if message.tool_call_id:
        fields["tool_call_id"] = message.tool_call_id.translate(mask)
    if message.name:
        fields["name"] = message.name.translate(mask)
        if mask:  # a template might put a name inside a marker, as it does a role
            fields["name"] = chr(_EMPTY_MASK) + fields["name"]
    if message.reasoning:
        fields |= _reasoning_fields(message.reasoning.translate(mask))
    return fields


def _content_parts(message: Message) -> tuple[str, str, str, str]:
    """A message's text as an opening think tag, reasoning, a closing tag and the rest.

    Only a reply with no reasoning of its own has it there. It lacks the opening tag if the prompt
    wrote that, and the closing tag if it was cut short.
    """
    text = message.text
    if message.role != "assistant" or message.reasoning:
        return "", "", "", text
    head, closing, answer = text.partition(THINK_END)
    space, opening, reasoning = head.partition(THINK)
    if not opening or space.strip():
        return "", head, closing, answer
    return space + opening, reasoning, closing, answer


def _call_fields(call: ToolCall, mask: _Mask) -> Json:
    arguments = _masked(call_arguments(call), mask)
    function = {"name": call.name.translate(mask), "arguments": arguments}
    return {"id": call.id.translate(mask), "type": "function", "function": function}


def _masked(value: Any, mask: _Mask) -> Any:
    """A JSON value with every string in it masked."""
    if isinstance(value, dict):
        return {_masked(key, mask): _masked(item, mask) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_masked(item, mask) for item in value]
    return value.translate(mask) if isinstance(value, str) else value


def _reasoning_fields(reasoning: str) -> dict[str, str]:
    """Reasoning under each of the names that templates read it by."""
    return dict.fromkeys(["reasoning_content", "reasoning", "thinking"], reasoning)


def _control_ids(segments: Segments) -> list[int]:
    return [segment for segment in segments if isinstance(segment, int)]
