"""Every chat format takes messages in the orders and shapes in which agents send them."""

import re

import pytest
from chat_formats import VOCABULARIES

from k3tui import Chat, Message, Tokenizer
from k3tui.chat.formats import chat_format
from k3tui.chat.tool_use import ToolUse

TOOLS = [{"type": "function", "function": {"name": "read_file"}}]
CHATS = [
    "system developer developer user user",  # as Codex begins
    "system user system",  # as Claude Code begins
    "system user system call tool tool user",
    "system user call tool system call tool assistant developer system user",
    "user assistant assistant user",
]


@pytest.fixture(scope="module", params=VOCABULARIES)
def tokenizer(request, tmp_path_factory):
    return Tokenizer(VOCABULARIES[request.param](tmp_path_factory.mktemp("vocabulary")))


def prompt(tokenizer, messages, tools=TOOLS, **use):
    form = chat_format(tokenizer, Chat(), tool_use=ToolUse(tools, **use))
    return tokenizer.decode(form.encode_chat(messages).ids)


def chat(roles):
    calls = [("read_file", "{}", "a"), ("read_file", "{}", "b")]
    return [
        Message("assistant", f"#{n}#", tool_calls=calls)
        if role == "call"
        else Message(role, f"#{n}#")
        for n, role in enumerate(roles.split())
    ]


@pytest.mark.parametrize("tools", [TOOLS, ()], ids=["tools", "no tools"])
def test_every_message_is_in_the_prompt_once_and_in_order(tokenizer, tools):
    for messages in map(chat, CHATS):
        found = re.findall(r"#\d+#", prompt(tokenizer, messages, tools))
        assert found == [message.text for message in messages]


def test_a_late_system_message_changes_nothing_before_it(tokenizer):
    before, after = (prompt(tokenizer, chat(f"system user{more}")) for more in ("", " system"))
    assert after.partition("#1#")[0] == before.partition("#1#")[0]


def test_a_name_and_earlier_reasoning_are_never_refused(tokenizer):
    reply = Message("assistant", "Hello", reasoning="Hm", name="researcher")
    messages = [Message("user", "Hi", name="Ann"), reply, Message("user", "And?")]
    assert "Hello" in prompt(tokenizer, messages)


def test_parts_are_lines_except_in_kimi_s_formats_which_encode_each_alone(tokenizer):
    def with_content(content):
        roles = ("system", "user", "assistant", "user", "assistant")
        return prompt(tokenizer, [Message(role, content) for role in roles])

    whole = "What isthe best" if tokenizer.is_kimi else "What is\nthe best"
    assert with_content(["What is", "", "the best"]) == with_content(whole) == with_content([whole])
