"""Tools for a model whose chat template has no place for them, or writes calls in an unknown way.

The system message describes the tools, and calls and results go into the messages' text.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from k3tui.chat.formats.tagged_calls import CALL, CALL_END
from k3tui.chat.formats.template.calls import call_list
from k3tui.chat.formats.template.turns import merged
from k3tui.chat.messages import Message
from k3tui.chat.tool_use import Json
from k3tui.chat.tools import json_text

# The two tags and the list in each are what SmolLM2-1.7B was tuned on.
_DESCRIPTION = """You can call these tools:
<tools>{tools}</tools>

To call tools, reply with a JSON list of the calls, in exactly this format:
<tool_call>[{{"name": "tool_name", "arguments": {{"parameter": "value"}}}}]</tool_call>
Their results come back in <tool_response> tags. If you need no tool, answer in plain words."""


def describe_tools(messages: Sequence[Message], tools: Sequence[Json]) -> list[Message]:
    """The same chat with only the system, the user and the assistant in it, and only text."""
    plain = []
    for are_results, run in groupby(messages, lambda message: message.role == "tool"):
        if are_results:
            results = [f"<tool_response>\n{result.text}\n</tool_response>" for result in run]
            plain.append(Message("user", "\n".join(results)))
        else:
            plain += map(_with_calls_as_text, run)
    if not tools:
        return plain
    # The tools come first, so that their State outlasts a change in the system prompt.
    system = [Message("system", _DESCRIPTION.format(tools=json_text(tools)))]
    if plain and plain[0].speaker == "system":
        system.append(plain.pop(0))
    return [merged(system), *plain]


def _with_calls_as_text(message: Message) -> Message:
    if not message.tool_calls:
        return message
    calls = CALL + call_list(message.tool_calls) + CALL_END
    text = f"{message.text}\n{calls}" if message.text else calls
    return replace(message, content=text, tool_calls=())
