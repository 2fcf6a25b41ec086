"""Encodes chats for a model that brings its own chat template."""

from collections.abc import Sequence
from functools import cached_property

from k3tui.chat.base import (
    ChatFormat,
    EncodedChat,
    Segments,
    check_assistant_prefix,
    check_history,
    leading_system,
    refuse_added_tools,
    split_assistant_prefix,
    with_parts_as_lines,
)
from k3tui.chat.clock import Clock
from k3tui.chat.formats.template.calls import CallSyntax, TaggedListSyntax
from k3tui.chat.formats.template.described_tools import describe_tools
from k3tui.chat.formats.template.template import PROBE_MESSAGE, ChatTemplate
from k3tui.chat.formats.template.turns import fit_turns
from k3tui.chat.formats.think import THINK, THINK_END, ThinkParser
from k3tui.chat.grammar import FunctionSchemas, Grammar
from k3tui.chat.messages import EFFORTS, Chat, Message, nearest_effort
from k3tui.chat.parser import ReplyParser
from k3tui.chat.tool_use import Json, ToolUse
from k3tui.chat.tools import compact
from k3tui.errors import UsageError
from k3tui.sequences import common_length
from k3tui.tokenizer import Tokenizer

# A template makes several copies of its text, so the tokens of more than this are counted first.
_MAX_UNCOUNTED_CHARACTERS = 100_000

_DESCRIBED_SYNTAX = TaggedListSyntax(spelt=True)  # for a template with none that is known

_NO_THINKING_SWITCH = (
    "This model's chat template has no switch for thinking, so the prompt is the same as with "
    "thinking on. A model that was tuned to think may still do so."
)
_ALWAYS_THINKS = (
    f"This model cannot turn thinking off, since its chat template opens every reply with {THINK}. "
    "A thinking budget of 0 closes the reasoning at once."
)


class TemplateFormat(ChatFormat):
    efforts = EFFORTS  # the template is given the nearest that it takes

    def __init__(
        self,
        tokenizer: Tokenizer,
        chat: Chat,
        allow_control: bool,
        tool_use: ToolUse,
        clock: Clock,
        preserve_thinking: bool | None = None,
    ) -> None:
        self._clock = clock
        self._preserve_thinking = preserve_thinking
        self.notice = ""  # for the user, about an option that may have no effect
        super().__init__(tokenizer, chat, allow_control, tool_use, encode_image=None)

    def _set_up(self) -> None:
        self._can_think = THINK in self.tokenizer.controls and THINK_END in self.tokenizer.controls
        if not self.chat.thinking:
            self._check_thinking_switch()
        variables: dict[str, object] = {"enable_thinking": self.chat.thinking}
        effort = self.chat.effort
        if self.chat.thinking and effort and effort != self.default_effort:
            efforts = self._new_template().efforts()
            if efforts:
                variables["reasoning_effort"] = nearest_effort(effort, efforts)
        if self._preserve_thinking is not None:
            variables["preserve_thinking"] = self._preserve_thinking
        self._template = self._new_template(**variables)
        self._described: Sequence[Json] = ()  # the tools that the system message is to describe
        if self.tool_use.tools and not self._template.call_syntax:
            self._template = ChatTemplate(
                self.tokenizer, self._clock, self.allow_control, (), **variables
            )
            self._syntax = _DESCRIBED_SYNTAX
            # No word in the prompt would keep a model from calling a tool that it was told of.
            self._described = self.tool_use.tools if self.tool_use.may_call else ()
        if self._preserve_thinking is not None and self._can_think:
            self._check_preserve_thinking()

    def _new_template(self, **variables: object) -> ChatTemplate:
        tools = self.tool_use.tools
        return ChatTemplate(self.tokenizer, self._clock, self.allow_control, tools, **variables)

    def _check_thinking_switch(self) -> None:
        """Without a switch, a template may belong to a model that always thinks or never does."""
        template = self._new_template(enable_thinking=False)
        if THINK not in template.source and THINK_END not in template.source:
            return
        text = template.probe_text()
        if text != self._new_template(enable_thinking=True).probe_text():
            return
        self.notice = _NO_THINKING_SWITCH
        if text.rstrip().endswith(THINK):
            self.notice = _ALWAYS_THINKS
            self.chat = Chat(effort="minimal")

    def _check_preserve_thinking(self) -> None:
        keeps = self._template.keeps_reasoning
        if keeps != self._preserve_thinking:
            raise UsageError(
                f"This model's chat template always {'keeps' if keeps else 'drops'} the reasoning "
                "of earlier turns, so preserve_thinking cannot be honoured. Take it out."
            )

    @property
    def thinking(self) -> bool:
        return self.chat.thinking and self._can_think

    # ---- Replies ----

    def parser(self, prompt: Sequence[int] = ()) -> ReplyParser:
        parser = self._think_parser(prompt)
        if not self.tool_use.may_call:
            return parser
        return self._syntax.parser(self.tokenizer, parser, self.tool_use, prompt)

    def _think_parser(self, prompt: Sequence[int]) -> ThinkParser:
        controls = filter(self.tokenizer.is_control, reversed(prompt or self._generation_prompt))
        in_reasoning = self._can_think and next(controls, None) == self.tokenizer.control(THINK)
        return ThinkParser(self.tokenizer, in_reasoning)

    def reasoning_start_id(self) -> int | None:
        return self.tokenizer.control(THINK)

    def close_reasoning(self, reply: Sequence[int] = ()) -> list[int]:
        parser = self.parser()
        for id_ in reply:
            parser.push(id_)
        if parser.channel != "reasoning":
            return []
        text = self._template.reasoning_end
        if self.tokenizer.decode(reply[-1:]).endswith("\n"):
            text = text.lstrip("\n")
        before = reply[-1:] or self._generation_prompt
        return self._ids_after(before, list(self.tokenizer.split(text)))

    def call_grammar(self, grammar: Grammar, functions: FunctionSchemas, parallel: bool) -> str:
        return self._syntax.grammar(grammar, functions, parallel)

    def opens_call(self, reply: Sequence[int]) -> bool:
        inner = self._think_parser(())
        return self._syntax.opens_call(self.tokenizer, inner, reply)

    def opened_call_grammar(self, grammar: Grammar, functions: FunctionSchemas) -> str:
        return self._syntax.opened_grammar(grammar, functions)

    @cached_property
    def _syntax(self) -> CallSyntax:
        return self._template.call_syntax or _DESCRIBED_SYNTAX

    # ---- Encoding ----

    def encode_chat(self, messages: Sequence[Message], *, limit: int | None = None) -> EncodedChat:
        complete, prefix = split_assistant_prefix(with_parts_as_lines(messages))
        if not complete:
            raise UsageError("This model's chat template needs a message to reply to. Give one.")
        self._check_fields(complete, prefix)
        self._check_length(messages, limit)
        complete = self._for_template(complete)
        prompt = self._ids(self._segments(complete), limit)
        ids = prompt
        if prefix and (prefix.text or prefix.reasoning):
            ids = self._ids(self._segments(complete, prefix), limit)
        reply_start = common_length(ids, prompt)

        beginnings = [
            self._up_to_system_prompt(),
            self._ids(self._segments([*leading_system(complete), PROBE_MESSAGE])),
            self._before_dropped_reasoning(complete),
            prompt[: len(prompt) - len(self._generation_prompt)],
        ]
        points = {min(common_length(ids, each), reply_start) for each in beginnings}
        return EncodedChat(ids, reply_start, sorted(points - {0}))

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
        if any(message.tool_calls for message in history):
            history = self._for_template(history, generated=self.tokenizer.decode(ids))
        new = self.encode_chat([*history, *messages], limit=limit)
        kept, replaced = self._reusable_prefix(ids, new.ids[: new.reply_start])
        shift = len(kept) - replaced
        self.tokenizer.extend(kept, new.ids[replaced:], limit)
        cache_points = [point + shift for point in new.cache_points if point >= replaced]
        return EncodedChat(kept, new.reply_start + shift, cache_points)

    def _segments(self, messages: Sequence[Message], prefix: Message | None = None) -> Segments:
        """Renders the messages, once they are in a form that the template takes."""
        has_tools = self._described or any(message.uses_tools for message in messages)
        if has_tools and self._syntax is _DESCRIBED_SYNTAX:
            messages = describe_tools(messages, self._described)
        return self._template.segments(fit_turns(messages, self._template.takes_roles), prefix)

    def _up_to_system_prompt(self) -> list[int]:
        """The ids that any chat with these tools begins with, if the tools are among them."""
        if not self.tool_use.tools:
            return []
        first, second = (
            self._ids(self._segments([Message("system", text), PROBE_MESSAGE])) for text in "AB"
        )
        ids = first[: common_length(first, second)]
        return ids if self.tool_use.names[-1] in self.tokenizer.decode(ids) else []

    def _before_dropped_reasoning(self, messages: Sequence[Message]) -> list[int]:
        """The ids to the user's last message, if the next will drop the reasoning since then."""
        count = max((n for n, each in enumerate(messages, 1) if each.role == "user"), default=0)
        if count in (0, len(messages)) or not self._can_think or self._template.keeps_reasoning:
            return []
        ids = self._ids(self._segments(messages[:count]))
        return ids[: len(ids) - len(self._generation_prompt)]

    def _for_template(self, messages: Sequence[Message], generated: str = "") -> list[Message]:
        return [
            self._syntax.for_template(each, generated) if each.tool_calls else each
            for each in messages
        ]

    @cached_property
    def _generation_prompt(self) -> list[int]:
        """The ids with which the template opens a reply."""
        with_prompt = self._template.probe_text(add_generation_prompt=True)
        ids = self.tokenizer.encode(with_prompt, allow_control=True)
        without_prompt = self._template.probe_text(add_generation_prompt=False)
        ids_without = self.tokenizer.encode(without_prompt, allow_control=True)
        return ids[common_length(ids, ids_without) :]

    def _check_fields(self, complete: Sequence[Message], prefix: Message | None) -> None:
        """Refuses reasoning that no template could place. It decides on names and earlier turns."""
        refuse_added_tools(complete)
        for number, message in enumerate(complete, 1):
            if message.reasoning and message.role != "assistant":
                raise UsageError(
                    f"Message {number} has reasoning, which only the assistant's can. Take it out."
                )
        if prefix:
            check_assistant_prefix(prefix, self.thinking)

    def _check_length(self, messages: Sequence[Message], limit: int | None) -> None:
        """Refuses long text that is over the limit, before the template has made copies of it."""
        texts = [message.text for message in messages]
        texts += map(compact, self.tool_use.tools)
        texts += [call.arguments for message in messages for call in message.tool_calls]
        if limit is not None and sum(map(len, texts)) > _MAX_UNCOUNTED_CHARACTERS:
            self._ids([*texts], limit)

    def _reusable_prefix(self, old: Sequence[int], new: Sequence[int]) -> tuple[list[int], int]:
        """The longest prefix of `old` with the text of a prefix of `new`, and the latter's length.

        A model may generate other ids for a text than encoding gives, so their bytes are compared.
        """
        token_bytes = self.tokenizer.token_bytes
        old_end = new_end = 0  # the longest prefixes so far that have the same bytes
        taken = 0  # ids of `new`
        ahead = b""  # the bytes of those ids beyond the bytes of the old ones so far
        for count, id_ in enumerate(old, 1):
            wanted = token_bytes(id_)
            while len(ahead) < len(wanted) and taken < len(new):
                if self.tokenizer.is_control(new[taken]) and new[taken] != id_:
                    break
                ahead += token_bytes(new[taken])
                taken += 1
            if not ahead.startswith(wanted):
                return list(old[:old_end]), new_end
            ahead = ahead[len(wanted) :]
            if not ahead:
                old_end = count
                new_end = taken
        # The reply may end inside a token that it shares with the template's next words.
        rest = self._ids_after(old[-1:], [ahead.decode(errors="ignore")])
        if b"".join(map(token_bytes, rest)) == ahead:
            return [*old, *rest], taken
        return list(old[:old_end]), new_end

    def _ids(self, segments: Segments, limit: int | None = None) -> list[int]:
        ids: list[int] = []
        self.tokenizer.extend(ids, segments, limit)
        return ids

    def _ids_after(self, before: Sequence[int], segments: Segments) -> list[int]:
        """The ids of segments that follow `before`: a text's start may be encoded differently."""
        return self._ids([*before, *segments])[len(before) :]
