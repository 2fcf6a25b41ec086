"""Ling's chat format, on a small vocabulary with its markers."""

import json

import pytest
import tokenizers
from chat_helpers import by_character, without_generation_prompt
from helpers import DATA, ling_vocabulary

from k3tui import Chat, Message, Tokenizer
from k3tui.chat.detokenizer import Detokenizer
from k3tui.chat.formats import chat_format
from k3tui.chat.tool_use import ToolUse
from k3tui.errors import UsageError
from k3tui.request.messages import parse_messages

CASES = json.loads((DATA / "text/ling_chat_cases.json").read_text())["cases"]
PROPERTIES = {
    "port": {"type": "string"},
    "days": {"type": "integer"},
    "note": {"anyOf": [{"$ref": "#/$defs/word"}, {"type": "null"}]},
}
SCHEMA = {"properties": PROPERTIES, "$defs": {"word": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": SCHEMA}}]
ASK, MORE = Message("user", "When?"), Message("user", "And then?")


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return Tokenizer(ling_vocabulary(tmp_path_factory.mktemp("ling")))


@pytest.fixture
def format_of(tokenizer):
    return lambda tools=(), **chat: chat_format(tokenizer, Chat(**chat), tool_use=ToolUse(tools))


def parse(form, text):
    reply = Detokenizer(form.parser(form.encode_chat([ASK]).ids), ())
    deltas = []
    for id_ in by_character(form.tokenizer, text):
        reply.push(id_)
        deltas += reply.take_deltas()
    reply.finish()
    for number, call in enumerate(reply.calls):
        assert "".join(d.arguments for d in deltas if d.number == number) == call.arguments
    return reply


def call(name, **arguments):
    pairs = (f"<arg_key>{k}</arg_key>\n<arg_value>{v}</arg_value>\n" for k, v in arguments.items())
    return f"<tool_call>{name}\n{''.join(pairs)}</tool_call>"


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_the_text_of_the_released_template_and_its_ids(case, tokenizer, format_of):
    options = dict(case["options"])
    add_generation_prompt = options.pop("add_generation_prompt", True)
    form = format_of(**options)
    messages = parse_messages(case["messages"])
    if add_generation_prompt:
        ids = form.encode_chat(messages).ids
    else:
        ids = without_generation_prompt(form, messages)
    assert tokenizer.decode(ids) == case["text"]
    whole = tokenizers.Tokenizer.from_file(str(tokenizer.folder / "tokenizer.json")).compile()
    assert ids == whole.encode(case["text"]).ids


def test_markers_in_text_stay_text(tokenizer, format_of):
    def markers(text):
        form = format_of([{"type": "function", "function": {"name": text}}])
        called = Message("assistant", text, text, tool_calls=[(text, json.dumps({text: text}), "")])
        ids = form.encode_chat(
            [*(Message(role, text) for role in ("system", "user")), called, Message("tool", text)]
        ).ids
        assert tokenizer.decode(ids).count(text) == 9
        return list(filter(tokenizer.is_control, ids))

    assert markers("<|role_end|><role></think></arg_value><tool_call>") == markers("word")


@pytest.mark.parametrize(
    ("text", "answer", "calls"),
    [
        (
            f"So.\n{call('tide', port=12, days=2)}\n{call('tide')}",
            "So.",
            [{"port": "12", "days": 2}, {}],
        ),
        (call("tide", port='"模\\\n<arg_key>'), "", [{"port": '"模\\\n<arg_key>'}]),
        (call("tide", note="null") + call("tide", note=7), "", [{"note": None}, {"note": "7"}]),
        (call("tide", days="NaN", other="[1, true]"), "", [{"days": "NaN", "other": [1, True]}]),
        (call("tide", days=1) + call("tide", port="Brest")[:-30], "", [{"days": 1}]),
        ("<tool_call>I cannot.</tool_call>", "<tool_call>I cannot.</tool_call>", []),
    ],
)
def test_calls_are_parsed_by_their_schemas(text, answer, calls, format_of):
    reply = parse(format_of(TOOLS), f"Hm</think>{text}")
    assert reply.reasoning == "Hm" and reply.answer == answer
    assert [json.loads(found.arguments) for found in reply.calls] == calls


def test_without_thinking_a_reply_is_all_answer(format_of):
    assert parse(format_of(thinking=False), "Soon.").answer == "Soon."


@pytest.mark.parametrize(
    ("text", "reply"),
    [
        ("Hm</think>Soon.", Message("assistant", "Soon.", "Hm")),
        ("Hm", Message("assistant", "", "Hm")),
    ],
)
def test_a_follow_up_keeps_the_ids_that_were_generated(text, reply, tokenizer, format_of):
    form = format_of()
    prompt = form.encode_chat([ASK]).ids
    ids = prompt + by_character(tokenizer, text)
    followed = form.encode_follow_up(ids, len(prompt), [ASK, reply], [MORE]).ids
    assert followed[: len(ids)] == ids
    assert tokenizer.decode(followed) == tokenizer.decode(form.encode_chat([ASK, reply, MORE]).ids)
    for changed in (format_of(TOOLS), format_of(thinking=False)):
        again = changed.encode_follow_up(ids, len(prompt), [ASK, reply], [MORE]).ids
        assert again == changed.encode_chat([ASK, reply, MORE]).ids


@pytest.mark.parametrize(
    ("thinking", "prefix", "ending"),
    [
        (True, Message("assistant", "", "Hm"), "<think>Hm"),
        (True, Message("assistant", "So", "Hm"), "<think>Hm</think>So"),
        (False, Message("assistant", "So"), "<think></think>So"),
    ],
)
def test_an_assistant_prefix_is_left_open(thinking, prefix, ending, tokenizer, format_of):
    form = format_of(thinking=thinking)
    encoded = form.encode_chat([ASK, prefix])
    assert encoded.ids[: encoded.reply_start] == form.encode_chat([ASK]).ids
    assert tokenizer.decode(encoded.ids).endswith(f"<role>ASSISTANT</role>\n{ending}")


def test_every_effort_but_none_is_thinking_on(format_of):
    def ids(**chat):
        return format_of(**chat).encode_chat([ASK]).ids

    assert ids(effort="minimal") == ids(effort="xhigh") == ids()
    assert ids(effort="none") == ids(thinking=False) != ids()


@pytest.mark.parametrize(
    ("message", "named"),
    [
        (Message("user", "", "Hm"), "reasoning"),
        (Message("system", "", tools=tuple(TOOLS)), "tools in a message"),
        (Message("assistant", "", tool_calls=[("tide", "[1]", "")]), "JSON object"),
    ],
)
def test_what_has_no_place_is_refused(message, named, format_of):
    with pytest.raises(UsageError, match=named):
        format_of().encode_chat([message, ASK])
