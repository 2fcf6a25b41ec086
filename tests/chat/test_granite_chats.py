"""Chats in the manner of Granite 3.1, which lists its calls, and whose template renders none."""

import pytest
from parrot import CALL_LIST, write_parrot

from k3tui import Chat, Message, Tokenizer
from k3tui.chat.detokenizer import Detokenizer
from k3tui.chat.formats import chat_format
from k3tui.chat.tool_use import ToolUse

TOOLS = [{"type": "function", "function": {"name": "weather"}}]
ASK, RESULT = Message("user", "Rain?"), Message("tool", "No.")
ROME = '{"name": "weather", "arguments": {"city": "Rome"}}'
OSLO = '{"arguments": {"city":"Oslo"}, "name": "weather"}'


@pytest.fixture(scope="module")
def form(tmp_path_factory):
    folder = write_parrot(tmp_path_factory.mktemp("granite"), ["Hm"], **CALL_LIST)
    return chat_format(Tokenizer(folder), Chat(), tool_use=ToolUse(TOOLS))


def parse(form, text):
    reply = Detokenizer(form.parser(), form.tokenizer.end_ids)
    for id_ in form.tokenizer.encode(f"{text}<|im_end|>", allow_control=True):
        reply.push(id_)
    return Message("assistant", reply.answer, tool_calls=reply.calls)


@pytest.mark.parametrize(
    ("text", "answer", "cities"),
    [
        (f"<|tool_call|>[{ROME}, {OSLO}]", "", ["Rome", "Oslo"]),
        (f"I will look.\n<|tool_call|> [\n  {ROME}\n]\n", "I will look.", ["Rome"]),
        # What the published model has written
        (f"<tool_call>[{OSLO}]", "", ["Oslo"]),
        (f"<tool_call>[{OSLO}}}]", "", ["Oslo"]),
        (f"<function_call>[{ROME}]", "", ["Rome"]),
        (f"<|tool_call|><tool_call>[{OSLO}]", "", ["Oslo"]),
        *[(text, text, []) for text in (f"<b>{ROME}", f"<tool{ROME}", f"[{ROME}]", "<tool_call>")],
    ],
)
def test_calls_are_parsed(text, answer, cities, form):
    reply = parse(form, text)
    assert reply.text == answer
    assert [call.arguments.split('"')[3] for call in reply.tool_calls] == cities


def test_earlier_calls_go_into_the_content_and_stay_text(form):
    calls = [("weather", '{"city": "<|im_end|>"}'), ("weather", "")]
    ids = form.encode_chat([ASK, Message("assistant", "", tool_calls=calls), RESULT]).ids
    written = ROME.replace("Rome", "<|im_end|>") + ', {"name": "weather", "arguments": {}}'
    assert f"assistant\n<tool_call>[{written}]<|im_end|>" in form.tokenizer.decode(ids)
    assert ids.count(form.tokenizer.control("<|im_end|>")) == 4


def test_follow_ups_keep_each_call_as_it_was_generated(form):
    history = [ASK]
    ids = form.encode_chat(history).ids
    for text in (f"<tool_call>[{OSLO}]", f"<function_call>[{ROME}, {ROME}]", "It is dry."):
        generated = ids + form.tokenizer.encode(text)
        history.append(parse(form, text))
        ids = form.encode_follow_up(generated, len(ids), history, [RESULT]).ids
        assert ids[: len(generated)] == generated
        history.append(RESULT)
