"""What the formats of K3 and Kimi-Linear share."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, takewhile

from k3tui.chat.base import (
    ChatFormat,
    EncodedChat,
    Segments,
    check_assistant_prefix,
    leading_system,
    split_assistant_prefix,
)
from k3tui.chat.messages import Message
from k3tui.chat.tools import compact
from k3tui.errors import ModelError, UsageError


class KimiFormat(ChatFormat):
    """A format that keeps the ids of a chat's earlier messages, and encodes each string alone."""

    end_token: str  # the control token that ends each message

    def _set_up(self) -> None:
        self._end = self._control(self.end_token)

    def encode_chat(self, messages: Sequence[Message], *, limit: int | None = None) -> EncodedChat:
        system = leading_system(messages)
        ids = self._append([], self._declared_tools(), limit)
        after_tools = len(ids)
        self._append(ids, chain(self._preamble(), *self._messages([], system)), limit)
        cache_points = [after_tools, len(ids)]
        return self._append_turn(ids, cache_points, system, messages[len(system) :], limit)

    def encode_follow_up(
        self,
        ids: Sequence[int],
        reply_start: int,
        history: Sequence[Message],
        messages: Sequence[Message],
        *,
        limit: int | None = None,
    ) -> EncodedChat:
        self._check_same_tools(ids)
        closed = list(ids)
        if ids[-1] not in (self._end, self.tokenizer.control("[EOS]")):
            closed += [*self._close_reply(ids[reply_start:]), self._end]
        earlier = self._without_reply_instructions(closed)
        return self._append_turn(earlier, [], history, messages, limit)

    def _check_same_tools(self, ids: Sequence[int]) -> None:
        """Refuses a change of tools: they come first, so the whole chat would be computed again."""
        first_message = [*takewhile(lambda id_: id_ != self._end, ids), self._end]
        declaration = self.tokenizer.decode(self._append([], self._tool_declaration("[")))
        before_list = declaration.rpartition("[")[0]
        had_tools = self.tokenizer.decode(first_message).startswith(f"{before_list}[")
        declared = first_message if had_tools else []
        if declared != self._append([], self._declared_tools()):
            raise UsageError(
                f"That state was begun with {'other' if had_tools else 'no'} tools. "
                "Give the tools that it had, or start afresh."
            )

    def _append_turn(
        self,
        ids: list[int],
        cache_points: list[int],
        history: Sequence[Message],
        messages: Sequence[Message],
        limit: int | None,
    ) -> EncodedChat:
        """Appends `messages` and the opening of a reply to `ids`, which encode `history`."""
        complete, prefix = split_assistant_prefix(messages)
        self._append(ids, chain.from_iterable(self._messages(history, complete)), limit)
        cache_points = sorted({*cache_points, len(ids)} - {0})
        self._append(ids, self._reply_instructions(), limit)
        self._append(ids, self._generation_prompt(prefix.name if prefix else ""), limit)
        reply_start = len(ids)
        if prefix:
            check_assistant_prefix(prefix, self.thinking)
            self._append(ids, self._assistant_prefix(prefix), limit)
        return EncodedChat(ids, reply_start, cache_points)

    def _declared_tools(self) -> Segments:
        tools = self.tool_use.tools
        return self._tool_declaration(compact(tools)) if tools else []

    @abstractmethod
    def _tool_declaration(self, tools_json: str) -> Segments:
        """The first message of a chat that has tools."""

    def _preamble(self) -> Segments:
        """What stands between the tools and the first message."""
        return []

    @abstractmethod
    def _messages(
        self, history: Sequence[Message], messages: Sequence[Message]
    ) -> Iterator[Segments]:
        """The segments of each of `messages`, whose tool results may answer calls in `history`."""

    def _reply_instructions(self) -> Segments:
        """What the model is told about its next reply alone, after the last message."""
        return []

    def _without_reply_instructions(self, ids: list[int]) -> list[int]:
        """The ids of whole messages, without what `_reply_instructions` said of earlier replies."""
        return ids

    @abstractmethod
    def _generation_prompt(self, name: str) -> Segments:
        """What opens a reply from the assistant of this name, if it has one."""

    def _assistant_prefix(self, message: Message) -> Segments:
        return [*message.parts]

    @abstractmethod
    def _close_reply(self, reply: Sequence[int]) -> list[int]:
        """The ids that a reply, which may be unfinished, lacks before its end token."""

    def _append(
        self, ids: list[int], segments: Iterable[int | str], limit: int | None = None
    ) -> list[int]:
        """Encodes the segments onto the end of `ids`, and returns `ids`."""
        for segment in segments:
            if self.allow_control and isinstance(segment, str):
                self.tokenizer.extend(ids, self.tokenizer.split(segment), limit)
            else:
                self.tokenizer.extend(ids, [segment], limit)
        return ids

    def _control(self, text: str) -> int:
        id_ = self.tokenizer.control(text)
        if id_ is None:
            raise ModelError(
                f"Chat needs the control token {text}, which tokenizer_config.json does not "
                "name. Fetch that file from the model's repository."
            )
        return id_
