"""Encodes chats for Ling-3.0. Each run of text between two markers is encoded as one string."""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import groupby

from k3tui.chat.base import (
    ChatFormat,
    EncodedChat,
    Segments,
    check_assistant_prefix,
    check_history,
    refuse_added_tools,
    split_assistant_prefix,
    with_parts_as_lines,
)
from k3tui.chat.formats.ling.calls import (
    KEY,
    KEY_END,
    VALUE,
    VALUE_END,
    LingCallBody,
    keys_and_values,
    ling_call_grammar,
)
from k3tui.chat.formats.tagged_calls import CALL, CALL_END, TaggedCallParser
from k3tui.chat.formats.think import THINK, THINK_END, ThinkParser
from k3tui.chat.grammar import FunctionSchemas, Grammar
from k3tui.chat.messages import Message
from k3tui.chat.parser import ReplyParser
from k3tui.chat.tools import ToolCall, json_text
from k3tui.errors import UsageError
from k3tui.tokenizer import Tokenizer

_ROLE, _ROLE_END, _END = "<role>", "</role>", "<|role_end|>"
_ROLES = {"system": "SYSTEM", "user": "HUMAN", "assistant": "ASSISTANT", "tool": "OBSERVATION"}
_THINKING_SWITCHES = {True: "detailed thinking on", False: "detailed thinking off"}

# The words that the model was trained with.
_BEFORE_TOOLS = """# Tools

You may call one or more functions to assist with the user query.

You are provided with function signatures within <tools></tools> XML tags:
<tools>
"""
_AFTER_TOOLS = """</tools>

If none of the functions can be used, point it out. If the given question lacks the parameters \
required by the function, also point it out.
If you need to use a function, for each function call, output the function name and arguments \
within the following XML format:
<tool_call>{function-name}
<arg_key>{arg-key-1}</arg_key>
<arg_value>{arg-value-1}</arg_value>
<arg_key>{arg-key-2}</arg_key>
<arg_value>{arg-value-2}</arg_value>
...
</tool_call>
"""


class LingFormat(ChatFormat):
    @classmethod
    def matches(cls, tokenizer: Tokenizer) -> bool:
        return tokenizer.controls.keys() >= {_ROLE, _ROLE_END, _END, THINK, THINK_END}

    def _set_up(self) -> None:
        """It has no option to refuse."""

    # ---- Replies ----

    def parser(self, prompt: Sequence[int] = ()) -> ReplyParser:
        in_reasoning = prompt[-1] == self.tokenizer.control(THINK) if prompt else self.thinking
        parser = ThinkParser(self.tokenizer, in_reasoning)
        if not self.tool_use.may_call:
            return parser
        new_body = partial(LingCallBody, tools=self.tool_use.tools)
        return TaggedCallParser(self.tokenizer, parser, self._new_call_log(prompt), new_body)

    def reasoning_start_id(self) -> int | None:
        return self.tokenizer.control(THINK)

    def close_reasoning(self, reply: Sequence[int] = ()) -> list[int]:
        return self._append([], self._reasoning_end((), reply), None)

    def call_grammar(self, grammar: Grammar, functions: FunctionSchemas, parallel: bool) -> str:
        return ling_call_grammar(grammar, functions, parallel)

    def opens_call(self, reply: Sequence[int]) -> bool:
        return reply[-1] == self.tokenizer.control(CALL)

    def _reasoning_end(self, prompt: Sequence[int], reply: Sequence[int]) -> Segments:
        """The marker that closes the reply's reasoning, if that is still open."""
        parser = self.parser(prompt)
        for id_ in reply:
            parser.push(id_)
        return self._markup(THINK_END) if parser.channel == "reasoning" else []

    def _ends_inside_call(self, reply: Sequence[int]) -> bool:
        for id_ in reversed(reply):
            if id_ == self.tokenizer.control(CALL_END):
                return False
            if id_ == self.tokenizer.control(CALL):
                return True
        return False

    # ---- Encoding ----

    def encode_chat(self, messages: Sequence[Message], *, limit: int | None = None) -> EncodedChat:
        system, rest = _split_system(messages)
        ids = self._append([], self._system_message(system), limit)
        return self._append_turn(ids, [len(ids)], rest, limit)

    def encode_follow_up(
        self,
        ids: Sequence[int],
        reply_start: int,
        history: Sequence[Message],
        messages: Sequence[Message],
        *,
        limit: int | None = None,
    ) -> EncodedChat:
        check_history(history)
        system, _ = _split_system(history)
        system_ids = self._append([], self._system_message(system), limit)
        system_changed = ids[: len(system_ids)] != system_ids  # by other tools, for example
        reply = ids[reply_start:]
        reasoning_end = self._reasoning_end(ids[:reply_start], reply)
        called_in_reasoning = reasoning_end and history[-1].tool_calls
        if system_changed or called_in_reasoning or self._ends_inside_call(reply):
            return self.encode_chat([*history, *messages], limit=limit)
        closing = reasoning_end + self._markup(_END)
        return self._append_turn(self._append(list(ids), closing, limit), [], messages, limit)

    def _append_turn(
        self,
        ids: list[int],
        cache_points: list[int],
        messages: Sequence[Message],
        limit: int | None,
    ) -> EncodedChat:
        """Appends `messages` and the opening of a reply to `ids`."""
        complete, prefix = split_assistant_prefix(with_parts_as_lines(messages))
        for are_results, run in groupby(complete, lambda message: message.role == "tool"):
            if are_results:
                self._append(ids, self._tool_results(run), limit)
            else:
                for message in run:
                    self._append(ids, self._message(message), limit)
        cache_points = sorted({*cache_points, len(ids)})
        think = THINK if self.thinking else THINK + THINK_END
        self._append(ids, self._header("assistant") + self._markup(f"\n{think}"), limit)
        reply_start = len(ids)
        if prefix:
            self._append(ids, self._assistant_prefix(prefix), limit)
        return EncodedChat(ids, reply_start, cache_points)

    def _system_message(self, message: Message | None) -> Segments:
        """The first message: any system prompt, the tools, and whether thinking is on."""
        text = ""
        if message:
            _check_fields(message)
            text = message.joined("\n").text
        added = Segments()
        if self.tool_use.tools:
            listed = "".join(f"{json_text(tool)}\n" for tool in self.tool_use.tools)
            added += [_BEFORE_TOOLS, *self._content(listed), *self._markup(_AFTER_TOOLS)]
        if not any(switch in text for switch in _THINKING_SWITCHES.values()):
            added.append(_THINKING_SWITCHES[self.thinking])
        gap = "\n" if message and added else ""
        return [*self._header("system"), *self._content(text), gap, *added, *self._markup(_END)]

    def _message(self, message: Message) -> Segments:
        if message.role == "assistant":
            body = self._assistant_body(message)
        else:
            body = self._content(message.text)
        _check_fields(message)
        return [*self._header(message.speaker), *body, *self._markup(_END)]

    def _assistant_body(self, message: Message) -> Segments:
        reasoning = message.reasoning
        text = message.text
        if not reasoning and THINK_END in text:  # from a client that leaves it in the content
            reasoning = text.partition(THINK_END)[0].rpartition(THINK)[2]
            text = text.rpartition(THINK_END)[2].lstrip("\n")
        body = self._markup(f"\n{THINK}")
        body += self._content(reasoning.strip("\n"))
        body += self._markup(THINK_END)
        body += self._content(text.lstrip("\n") if reasoning else text)
        for number, call in enumerate(message.tool_calls):
            if number or text:
                body.append("\n")
            body += self._call(call)
        return body

    def _call(self, call: ToolCall) -> Segments:
        segments = [*self._markup(CALL), *self._content(call.name), "\n"]
        for key, value in keys_and_values(call):
            segments += self._markup(KEY) + self._content(key)
            segments += self._markup(f"{KEY_END}\n{VALUE}")
            segments += self._content(value) + self._markup(VALUE_END)
        return segments + self._markup(f"\n{CALL_END}")

    def _tool_results(self, messages: Iterable[Message]) -> Segments:
        segments = self._header("tool")
        for message in messages:
            _check_fields(message)
            segments += self._markup("\n<tool_response>\n")
            segments += self._content(message.text)
            segments += self._markup("\n</tool_response>")
        return segments + self._markup(_END)

    def _assistant_prefix(self, message: Message) -> Segments:
        _check_fields(message)
        check_assistant_prefix(message, self.thinking)
        segments = self._content(message.reasoning.lstrip("\n"))
        if self.thinking and message.text:
            segments += self._markup(THINK_END)
        return segments + self._content(message.text)

    def _header(self, speaker: str) -> Segments:
        return self._markup(f"{_ROLE}{_ROLES[speaker]}{_ROLE_END}")

    def _markup(self, text: str) -> Segments:
        """The format's own text, in which markers become control tokens."""
        return list(self.tokenizer.split(text))

    def _content(self, text: str) -> Segments:
        """Text from the request, in which markers stay text unless `allow_control` is set."""
        return self._markup(text) if self.allow_control else [text]

    def _append(self, ids: list[int], segments: Segments, limit: int | None) -> list[int]:
        """Encodes the segments onto the end of `ids`, with neighbouring strings joined."""
        for is_text, run in groupby(segments, lambda segment: isinstance(segment, str)):
            parts = list(run)
            if is_text:
                parts = ["".join(map(str, parts))]
            self.tokenizer.extend(ids, parts, limit)
        return ids


def _split_system(messages: Sequence[Message]) -> tuple[Message | None, Sequence[Message]]:
    """The first message if it is a system message, and the rest."""
    if messages and messages[0].speaker == "system":
        return messages[0], messages[1:]
    return None, messages


def _check_fields(message: Message) -> None:
    """Refuses the fields that Ling's format has no place for. A name is only left out."""
    refuse_added_tools([message])
    if message.reasoning and message.role != "assistant":
        raise UsageError(f"Ling takes no reasoning from the role {message.role!r}. Take it out.")
