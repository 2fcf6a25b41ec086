"""The base class of chat formats, and the checks of messages that several of them share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

from k3tui.chat.clock import Clock
from k3tui.chat.grammar import FunctionSchemas, Grammar
from k3tui.chat.messages import Chat, Message, nearest_effort
from k3tui.chat.parser import ReplyParser
from k3tui.chat.tool_use import ToolUse
from k3tui.chat.tools import CallLog, ToolCall
from k3tui.errors import UsageError
from k3tui.images.image import Image
from k3tui.tokenizer import Tokenizer

Segments = list[int | str]  # ids, and strings that are yet to be encoded
ImageEncoder = Callable[[Image], list[int]]  # gives the ids that stand for an image


class EncodedChat(NamedTuple):
    """A whole conversation as ids."""

    ids: list[int]
    reply_start: int  # where the reply begins: before the end, if there is an assistant prefix
    cache_points: list[int]  # ascending positions where a later prompt is likely to diverge


class ChatFormat(ABC):
    """How one kind of model expects messages to be encoded, and how it writes its replies.

    A control token's text in a message stays ordinary text, unless `allow_control` is set.
    A last message from the assistant is an assistant prefix: it is left open, to be continued.
    Ids past `limit` are a UsageError, raised before much more than that has been encoded.
    """

    supports_images = False
    # `chat` has the nearest of these to the effort that was asked for. One alone means "on".
    efforts: Sequence[str] = ("max",)
    default_effort = "max"
    keeps_reasoning = True  # of earlier turns, in a built-in format
    notice = ""  # for the user, about an option that the model lacks

    def __init__(
        self,
        tokenizer: Tokenizer,
        chat: Chat,
        allow_control: bool,
        tool_use: ToolUse,
        encode_image: ImageEncoder | None,
        clock: Clock | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self.chat = chat.with_default_effort(self.default_effort)
        if self.chat.effort:
            self.chat = replace(self.chat, effort=nearest_effort(self.chat.effort, self.efforts))
        self.allow_control = allow_control
        self.tool_use = tool_use
        self.encode_image = encode_image if self.supports_images else None
        self.clock = clock or Clock()
        self._set_up()

    @classmethod
    def matches(cls, tokenizer: Tokenizer) -> bool:
        """Whether a model with this tokenizer was trained with this built-in format."""
        return False

    @classmethod
    def stop_ids(cls, tokenizer: Tokenizer, given: frozenset[int]) -> frozenset[int]:
        """The ids that end a reply, if the model's files have `given` these."""
        return given

    @abstractmethod
    def _set_up(self) -> None:
        """Finds the format's control tokens, and refuses any option that it cannot honour."""

    @property
    def thinking(self) -> bool:
        """Whether a reply may begin with reasoning."""
        return self.chat.thinking

    # ---- Encoding ----

    @abstractmethod
    def encode_chat(self, messages: Sequence[Message], *, limit: int | None = None) -> EncodedChat:
        """Encodes the messages, and then the generation prompt that opens a reply."""

    @abstractmethod
    def encode_follow_up(
        self,
        ids: Sequence[int],
        reply_start: int,
        history: Sequence[Message],
        messages: Sequence[Message],
        *,
        limit: int | None = None,
    ) -> EncodedChat:
        """Encodes a chat in which `messages` follow a reply, keeping as many `ids` as it can.

        `ids` end with the reply as it was generated, perhaps unfinished, and without its end
        token. `history` is the messages that they stand for, that reply included.
        """

    # ---- Replies ----

    @abstractmethod
    def parser(self, prompt: Sequence[int] = ()) -> ReplyParser:
        """A new parser for the ids from `reply_start` on. `prompt` is those before, if known."""

    def reasoning_start_id(self) -> int | None:
        """The id with which the model opens its reasoning, where the prompt has not done so."""
        return None

    def close_reasoning(self, reply: Sequence[int] = ()) -> list[int]:
        """The ids that close the reasoning of an unfinished reply, and open its answer."""
        return []

    def answer_ending(self) -> list[int]:
        """Ids after which a reply holds only closing markup, which need not be generated."""
        return []

    def _new_call_log(self, prompt: Sequence[int]) -> CallLog:
        return CallLog(prompt, single=not self.tool_use.parallel)

    # ---- Grammars ----

    def answer_grammar(self, grammar: Grammar, content: str) -> str:
        """The expression for a reply, after its reasoning, whose answer matches `content`."""
        return content

    @abstractmethod
    def call_grammar(self, grammar: Grammar, functions: FunctionSchemas, parallel: bool) -> str:
        """The expression for a reply, after its reasoning, that calls one of the functions.

        With `parallel` it may make more calls than one. The schemas are known to compile.
        """

    @abstractmethod
    def opens_call(self, reply: Sequence[int]) -> bool:
        """Whether the last id of a reply, which stands outside any call, may open one."""

    def opened_call_grammar(self, grammar: Grammar, functions: FunctionSchemas) -> str:
        """The expression for an id that `opens_call`, and what follows it until the call ends.

        If that id can also open something other than a call, the expression allows that too.
        """
        return self.call_grammar(grammar, functions, parallel=False)


def split_assistant_prefix(messages: Sequence[Message]) -> tuple[Sequence[Message], Message | None]:
    """The complete messages, and the assistant prefix after them if there is one."""
    if messages and messages[-1].role == "assistant":
        if messages[-1].tool_calls:
            raise UsageError("The last message calls tools. Add a `tool` message for each result.")
        return messages[:-1], messages[-1]
    return messages, None


def check_assistant_prefix(prefix: Message, thinking: bool) -> None:
    if prefix.reasoning and not thinking:
        raise UsageError(
            "The last message has reasoning to go on from, but the model is not thinking. "
            "Take the reasoning out."
        )


def check_history(history: Sequence[Message]) -> None:
    """Refuses a follow-up without the earlier messages, for a format that may re-encode them."""
    if len(history) < 2:
        raise UsageError(
            "That chat was begun from ids, and its format needs the earlier messages. "
            "Give the whole chat, without the state."
        )


def with_parts_as_lines(messages: Sequence[Message]) -> list[Message]:
    """For a format that takes one string a message: each part of the content begins a line."""
    return [message.joined("\n") if len(message.body) > 1 else message for message in messages]


def refuse_added_tools(messages: Sequence[Message]) -> None:
    if any(message.tools for message in messages):
        raise UsageError("Only K3 takes tools in a message. Put them all in the request's tools.")


def leading_system(messages: Sequence[Message]) -> list[Message]:
    """The system messages that come before any other."""
    return list(takewhile(lambda message: message.speaker == "system", messages))


def answered_function(result: Message, unanswered: list[ToolCall]) -> str:
    """The name of the function that gave a result. Its call is taken out of `unanswered`."""
    by_id = [call for call in unanswered if call.id and call.id == result.tool_call_id]
    by_name = [call for call in unanswered if result.name in (call.name, "")]
    calls = by_id or by_name
    if calls:
        unanswered.remove(calls[0])
        return calls[0].name
    if not result.name:
        raise UsageError(
            "A `tool` message answers no call. Put it after the assistant's message with that "
            "call, and give it the call's id as tool_call_id."
        )
    return result.name
