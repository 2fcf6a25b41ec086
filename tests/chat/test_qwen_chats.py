"""Chats in the manner of Qwen3-Coder, Qwen3.5 and Qwen3.6, whose calls are in tags."""

import json
import random

import pytest
from helpers import DATA
from parrot import write_parrot

from k3tui import Chat, Message, Tokenizer
from k3tui.chat.detokenizer import Detokenizer
from k3tui.chat.formats import chat_format
from k3tui.chat.tool_use import ToolUse
from k3tui.errors import UsageError

CASES = json.loads((DATA / "text/qwen_chat_cases.json").read_text())["reply_cases"]
TAGS = "function-tags.jinja"
TIDE = CASES[0]["tools"]
ASK = Message("user", "When is high tide?")
RESULT = Message("tool", "At nine.")
every_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return Tokenizer(write_parrot(tmp_path_factory.mktemp("qwen"), ["Hm"], template=TAGS))


def format_of(tokenizer, tools=TIDE, thinking=True):
    return chat_format(tokenizer, Chat(thinking), tool_use=ToolUse(tools))


def parse(form, ids):
    reply = Detokenizer(form.parser(form.encode_chat([ASK]).ids), form.tokenizer.end_ids)
    for id_ in ids:
        reply.push(id_)
    reply.finish()
    return reply


def cut_at_random(text, dice):
    pieces = []
    while text:
        length = dice.randint(1, 30)
        pieces.append(text[:length])
        text = text[length:]
    return pieces


def check(reply, case):
    assert (reply.reasoning, reply.answer) == (case["reasoning"], case["content"])
    assert [(call.name, json.loads(call.arguments)) for call in reply.calls] == [
        (call["name"], json.loads(call["arguments"])) for call in case["tool_calls"]
    ]


@every_case
def test_a_reply_is_parsed_however_its_text_is_cut_into_tokens(case, tokenizer, tmp_path):
    ids = tokenizer.encode(case["text"], allow_control=True)  # a byte each
    check(parse(format_of(tokenizer, case["tools"], case["thinking"]), ids), case)

    dice = random.Random(0)
    for _ in range(3):
        pieces = []
        for segment in tokenizer.split(case["text"]):
            is_text = isinstance(segment, str)
            pieces += cut_at_random(segment, dice) if is_text else [tokenizer.decode([segment])]
        coarse = Tokenizer(write_parrot(tmp_path, list({*pieces} - {"\n"}), template=TAGS))
        by_text = {coarse.decode([id_]): id_ for id_ in range(len(coarse))}
        form = format_of(coarse, case["tools"], case["thinking"])
        check(parse(form, [by_text[piece] for piece in pieces]), case)


@every_case
def test_a_result_follows_a_reply_as_it_was_generated(case, tokenizer):
    form = format_of(tokenizer, case["tools"], case["thinking"])
    prompt = form.encode_chat([ASK]).ids
    ids = tokenizer.encode(case["text"], allow_control=True)
    reply = parse(form, ids)
    history = [ASK, Message("assistant", reply.answer, reply.reasoning, tool_calls=reply.calls)]
    followed = form.encode_follow_up(prompt + ids[:-1], len(prompt), history, [RESULT]).ids
    is_kept = followed[: len(prompt + ids)] == prompt + ids
    assert is_kept == (case["as_template"] and "Qwen3.6" in case["models"])


def test_a_string_streams_and_only_a_possible_ending_waits(tokenizer):
    text = "<tool_call>\n<function=tide>\n<parameter=port>\nLa <Rochelle\n</par"
    reply = parse(format_of(tokenizer), tokenizer.encode(text, allow_control=True))
    assert "".join(delta.arguments for delta in reply.take_deltas()) == '{"port": "La <Rochelle'


def test_an_unlisted_argument_has_the_type_that_the_schema_gives_to_others(tokenizer):
    schema = {"properties": {"a": {}}, "additionalProperties": {"type": "string"}}
    tools = [{"type": "function", "function": {"name": "set", "parameters": schema}}]
    values = "".join(f"<parameter={key}>\nTrue\n</parameter>\n" for key in "ab")
    text = f"<tool_call>\n<function=set>\n{values}</function>\n</tool_call>"
    reply = parse(format_of(tokenizer, tools), tokenizer.encode(text, allow_control=True))
    assert json.loads(reply.calls[0].arguments) == {"a": True, "b": "True"}


def test_preserve_thinking_keeps_earlier_reasoning_or_is_refused(tmp_path):
    tokenizer = Tokenizer(write_parrot(tmp_path, ["Hm"], template=TAGS))

    def keeps(preserve):
        form = chat_format(tokenizer, Chat(), preserve_thinking=preserve)
        ids = form.encode_chat([ASK, Message("assistant", "At nine.", "Springs."), ASK]).ids
        return "Springs." in tokenizer.decode(ids)

    assert keeps(True) and not keeps(False) and not keeps(None)
    tokenizer.chat_template = tokenizer.chat_template.replace("preserve_thinking or ", "")
    assert not keeps(False)
    with pytest.raises(UsageError, match="always drops"):
        keeps(True)


@pytest.mark.parametrize(
    ("messages", "words"),
    [
        ([Message("system", "Be brief.")], "refuses these messages: Nobody has asked"),
        ([ASK, Message("assistant", "", tool_calls=[("tide", "[1]")]), ASK], "not a JSON object"),
    ],
)
def test_what_the_template_cannot_take_is_a_clear_error(messages, words, tokenizer):
    with pytest.raises(UsageError, match=words):
        format_of(tokenizer).encode_chat(messages)
