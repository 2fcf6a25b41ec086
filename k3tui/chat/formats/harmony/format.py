"""Encodes chats for gpt-oss: messages with a header each, and the reasoning on its own channel."""

from collections.abc import Iterator, Sequence

from k3tui.chat.base import (
    ChatFormat,
    EncodedChat,
    Segments,
    answered_function,
    check_history,
    refuse_added_tools,
    split_assistant_prefix,
    with_parts_as_lines,
)
from k3tui.chat.formats.harmony.grammar import (
    call_message,
    opened_message,
    optional_reasoning,
    text_header,
)
from k3tui.chat.formats.harmony.markers import (
    CALL,
    CHANNEL,
    CONSTRAIN,
    END,
    FUNCTIONS,
    MARKERS,
    MESSAGE,
    REPLY_ENDS,
    START,
    TO_FUNCTION,
)
from k3tui.chat.formats.harmony.parser import HarmonyParser
from k3tui.chat.formats.harmony.typescript import comment, declare_functions, tight_json
from k3tui.chat.grammar import FunctionSchemas, Grammar
from k3tui.chat.messages import Chat, Message
from k3tui.chat.tools import ToolCall
from k3tui.errors import UsageError
from k3tui.tokenizer import Tokenizer

# The model was trained on these exact words.
_IDENTITY = "You are ChatGPT, a large language model trained by OpenAI.\nKnowledge cutoff: 2024-06"
_CHANNELS = (
    "# Valid channels: analysis, commentary, final. Channel must be included for every message."
)
_CALL_CHANNEL = "\nCalls to these tools must go to the commentary channel: 'functions'."


class HarmonyFormat(ChatFormat):
    efforts = ("low", "medium", "high")
    default_effort = "medium"
    keeps_reasoning = False

    @classmethod
    def matches(cls, tokenizer: Tokenizer) -> bool:
        return tokenizer.controls.keys() >= set(MARKERS)

    @classmethod
    def stop_ids(cls, tokenizer: Tokenizer, given: frozenset[int]) -> frozenset[int]:
        """Early copies of the model lack `<|call|>`. `<|end|>` would stop it before its answer."""
        ends = {tokenizer.controls[marker] for marker in REPLY_ENDS}
        return (given | ends) - {tokenizer.controls[END]}

    def _set_up(self) -> None:
        if not self.chat.thinking:
            self.chat = Chat(effort="low")
            self.notice = "gpt-oss cannot turn thinking off, so it has its lowest effort."
        for name in self.tool_use.names:
            if "{" in name or name.split() != [name]:
                raise UsageError(
                    f"gpt-oss cannot call {name[:40]!r}, since a function's name ends at a space "
                    "or a brace. Rename it."
                )

    # ---- Replies ----

    def parser(self, prompt: Sequence[int] = ()) -> HarmonyParser:
        calls = self._new_call_log(prompt) if self.tool_use.may_call else None
        return HarmonyParser(self.tokenizer, calls)

    def close_reasoning(self, reply: Sequence[int] = ()) -> list[int]:
        """Leaves a model with tools to choose its next message, unless it reasoned again."""
        segments = self._markup(END, START, "assistant")
        again = self._id(END) in reply and reply[-1] == self._id(MESSAGE)
        if again or not self.tool_use.may_call:
            segments += self._markup(CHANNEL, "final", MESSAGE)
        return self._append([], segments)

    # ---- Grammars ----

    def answer_grammar(self, grammar: Grammar, content: str) -> str:
        return f"{optional_reasoning(grammar)} {text_header(grammar, 'final')} {content}"

    def call_grammar(self, grammar: Grammar, functions: FunctionSchemas, parallel: bool) -> str:
        """A call ends the reply, so there is never a second."""
        return f"{optional_reasoning(grammar)} {call_message(grammar, functions)}"

    def opens_call(self, reply: Sequence[int]) -> bool:
        if reply[-1] in (self._id(START), self._id(CHANNEL)):
            return True
        if len(reply) > 1 and reply[-2] != self._id(END):
            return False
        text = self.tokenizer.decode(reply[-1:])
        return TO_FUNCTION.startswith(text) or text.startswith(TO_FUNCTION)

    def opened_call_grammar(self, grammar: Grammar, functions: FunctionSchemas) -> str:
        return opened_message(grammar, functions)

    # ---- Encoding ----

    def encode_chat(self, messages: Sequence[Message], *, limit: int | None = None) -> EncodedChat:
        refuse_added_tools(messages)
        if any(message.reasoning and message.role != "assistant" for message in messages):
            raise UsageError("Only the assistant's messages have reasoning. Take it out.")
        complete, prefix = split_assistant_prefix(with_parts_as_lines(messages))
        system = None
        if complete and complete[0].speaker == "system":
            system, *complete = complete

        ids = self._append([], self._system_message() + self._developer_message(system), limit)
        after_system = len(ids)
        for segments in self._messages(complete):
            self._append(ids, segments, limit)
        after_messages = len(ids)
        self._append(ids, self._start("assistant", prefix.name if prefix else ""), limit)
        reply_start = len(ids)
        if prefix:
            self._append(ids, self._assistant_prefix(prefix), limit)
        return EncodedChat(ids, reply_start, sorted({after_system, after_messages}))

    def encode_follow_up(
        self,
        ids: Sequence[int],
        reply_start: int,
        history: Sequence[Message],
        messages: Sequence[Message],
        *,
        limit: int | None = None,
    ) -> EncodedChat:
        """Encodes the whole chat, which first differs from `ids` where reasoning is dropped."""
        check_history(history)
        return self.encode_chat([*history, *messages], limit=limit)

    def _system_message(self) -> Segments:
        identity = _IDENTITY
        if not self.clock.omit_date:
            identity += f"\nCurrent date: {self.clock.strftime_now('%Y-%m-%d')}"
        effort = self.chat.effort or self.default_effort
        channels = _CHANNELS + _CALL_CHANNEL if self.tool_use.tools else _CHANNELS
        text = f"{identity}\n\nReasoning: {effort}\n\n{channels}"
        return self._start("system") + self._body(text)

    def _developer_message(self, system: Message | None) -> Segments:
        """The chat's own system prompt, its tools and its response format, if it has any."""
        sections = []
        if system and system.text:
            sections.append(f"# Instructions\n\n{system.text}")
        if self.tool_use.tools:
            sections.append(f"# Tools\n\n## functions\n\n{declare_functions(self.tool_use.tools)}")
        if self.tool_use.response_format:
            described = self.tool_use.response_format.get("json_schema", {})
            name = described.get("name") or "response"
            description = comment(str(described.get("description") or ""))
            schema = tight_json(self.tool_use.schema)
            sections.append(f"# Response Formats\n\n## {name}\n\n{description}{schema}")
        if not sections:
            return []
        name = system.name if system else ""
        return self._start("developer", name) + self._body("\n\n".join(sections))

    def _messages(self, messages: Sequence[Message]) -> Iterator[Segments]:
        """The messages, without any reasoning that an answer has followed."""
        answers = (place for place, message in enumerate(messages) if _is_answer(message))
        last_answer = max(answers, default=-1)
        unanswered: list[ToolCall] = []
        for place, message in enumerate(messages):
            if message.role == "assistant":
                unanswered = list(message.tool_calls)
                yield from self._reply(message, with_reasoning=place > last_answer)
            elif message.role == "tool":
                sender = FUNCTIONS + answered_function(message, unanswered)
                header = self._start(f"{sender} to=assistant") + self._markup(CHANNEL, "commentary")
                yield header + self._body(message.text)
            elif message.role == "user":
                yield self._start("user", message.name) + self._body(message.text)
            elif message.text:
                text = f"# Instructions\n\n{message.text}"
                yield self._start("developer", message.name) + self._body(text)

    def _reply(self, message: Message, with_reasoning: bool) -> Iterator[Segments]:
        start = self._start("assistant", message.name)
        if message.reasoning and with_reasoning:
            yield start + self._markup(CHANNEL, "analysis") + self._body(message.reasoning)
        if not message.tool_calls:
            yield start + self._markup(CHANNEL, "final") + self._body(message.text)
        elif message.text:
            yield start + self._markup(CHANNEL, "commentary") + self._body(message.text)
        for call in message.tool_calls:
            header = self._start("assistant", message.name, TO_FUNCTION + call.name)
            header += self._markup(CHANNEL, "commentary ", CONSTRAIN, "json")
            yield header + self._body(call.arguments or "{}", CALL)

    def _assistant_prefix(self, message: Message) -> Segments:
        segments = Segments()
        if message.reasoning:
            segments += self._markup(CHANNEL, "analysis", MESSAGE) + self._text(message.reasoning)
        if message.reasoning and message.text:
            segments += [self._id(END), *self._start("assistant", message.name)]
        if message.text:
            segments += self._markup(CHANNEL, "final", MESSAGE) + self._text(message.text)
        return segments

    def _start(self, role: str, name: str = "", recipient: str = "") -> Segments:
        return [self._id(START), f"{role}:{name}{recipient}" if name else role + recipient]

    def _body(self, text: str, end: str = END) -> Segments:
        return [self._id(MESSAGE), *self._text(text), self._id(end)]

    def _text(self, text: str) -> Segments:
        return list(self.tokenizer.split(text)) if self.allow_control else [text]

    def _markup(self, *parts: str) -> Segments:
        """The format's own markers and words."""
        return [self._id(part) if part in MARKERS else part for part in parts]

    def _id(self, marker: str) -> int:
        return self.tokenizer.controls[marker]

    def _append(self, ids: list[int], segments: Segments, limit: int | None = None) -> list[int]:
        self.tokenizer.extend(ids, segments, limit)
        return ids


def _is_answer(message: Message) -> bool:
    return message.role == "assistant" and not message.tool_calls
