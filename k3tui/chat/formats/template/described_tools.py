"""Tools for a model whose chat template has no place for them, or writes calls in an unknown way.

The system message describes the tools, and calls and results go into the messages' text.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from k3tui.chat.base import answered_function
from k3tui.chat.formats.tagged_calls import CALL, CALL_END
from k3tui.chat.formats.template.calls import call_list
from k3tui.chat.formats.template.turns import merged
from k3tui.chat.messages import Message
from k3tui.chat.tool_use import Json
from k3tui.chat.tools import ToolCall, json_text

# The two tags and the list in each are what SmolLM2-1.7B was tuned on.
_DESCRIPTION = """Answer in plain words when you can. You also have access to these tools:
<tools>{tools}</tools>

Only if the question needs one of them, reply with a list of calls in this format:
<tool_call>[{{"name": "tool_name", "arguments": {{"parameter": "value"}}}}]</tool_call>
Otherwise, or once you have the results, answer the user directly."""
# Without this after several results, SmolLM2 makes the same calls again.
_AFTER_RESULTS = "Use this to answer in plain words, or call another tool if you need more."


def describe_tools(messages: Sequence[Message], tools: Sequence[Json]) -> list[Message]:
    """The same chat with only the system, the user and the assistant in it, and only text."""
    plain = []
    unanswered: list[ToolCall] = []
    for are_results, run in groupby(messages, lambda message: message.role == "tool"):
        if are_results:
            results = [_result_as_text(result, unanswered) for result in run]
            plain.append(merged([*results, Message("user", _AFTER_RESULTS if tools else "")]))
        else:
            for message in run:
                if message.role == "assistant":
                    unanswered = list(message.tool_calls)
                plain.append(_with_calls_as_text(message))
    if not tools:
        return plain
    # The tools come first, so that their State outlasts a change in the system prompt.
    system = [Message("system", _DESCRIPTION.format(tools=json_text(tools)))]
    if plain and plain[0].speaker == "system":
        system.append(plain.pop(0))
    return [merged(system), *plain]


def _result_as_text(result: Message, unanswered: list[ToolCall]) -> Message:
    """It has no tags, since SmolLM2 would echo them or repeat its call."""
    return Message("user", f"Result of {answered_function(result, unanswered)}:\n{result.text}")


def _with_calls_as_text(message: Message) -> Message:
    if not message.tool_calls:
        return message
    calls = CALL + call_list(message.tool_calls) + CALL_END
    text = f"{message.text}\n{calls}" if message.text else calls
    return replace(message, content=text, tool_calls=())
