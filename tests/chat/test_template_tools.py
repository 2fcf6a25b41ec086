"""Tools through models' own chat templates."""

import json

import pytest
from chat_helpers import by_character
from helpers import DATA

from k3tui import Chat, Message, Tokenizer
from k3tui.chat.detokenizer import Detokenizer
from k3tui.chat.formats import chat_format
from k3tui.chat.tool_use import ToolUse
from k3tui.request.messages import parse_messages

RECORDED = json.loads((DATA / "text/transformers_tool_ids.json").read_text(encoding="utf-8"))
TOOLS, ASK = RECORDED["tools"], Message("user", "Paris?")
TAGGED = (DATA / "text/tagged_calls.jinja").read_text()
BARE = (
    TAGGED.replace(r"\n<tool_call>\n", "")
    .replace(r"\n</tool_call>", "")
    .replace('"arguments"', '"parameters"')
)
ARGUMENTS = r'{"city": "}\"模\\", "on": {"days": [1, 2]}}'
CALL = f'<tool_call>\n{{"name": "weather", "arguments": {ARGUMENTS}}}\n</tool_call>'
WEATHER = ("weather", ARGUMENTS)


@pytest.fixture
def format_of(tmp_path):
    description = (DATA / "text/thinking/tokenizer.json").read_text(encoding="utf-8")
    (tmp_path / "tokenizer.json").write_text(description.replace('"lighthouse"', '"</tool_call>"'))
    tokenizer = Tokenizer(tmp_path)

    def make(template=TAGGED, tools=TOOLS, **use):
        tokenizer.chat_template = template
        return chat_format(tokenizer, Chat(), tool_use=ToolUse(tools, **use))

    return make


def parse(form, ids, stops=()):
    reply = Detokenizer(form.parser(), (), stops)
    deltas = []
    for id_ in ids:
        reply.push(id_)
        deltas += reply.take_deltas()
        if reply.stopped:
            break
    reply.finish()
    for number, call in enumerate(reply.calls):
        own = [delta for delta in deltas if delta.number == number]
        assert (own[0].name, "".join(delta.arguments for delta in own), own[0].id) == call
    return reply, deltas


def test_the_ids_of_transformers(format_of):
    assert format_of().encode_chat(parse_messages(RECORDED["messages"])).ids == RECORDED["ids"]


def test_markers_in_text_stay_text_in_tools_calls_and_results(format_of):
    def markers(text):
        tool = {"type": "function", "function": {"name": text, "parameters": {text: [text]}}}
        escaped = json.dumps({text: text}).replace("<", r"\u003c")
        called = Message("assistant", "", tool_calls=[(text, escaped, text)])
        form = format_of(tools=[tool])
        ids = form.encode_chat(
            [ASK, called, Message("tool", text, name=text, tool_call_id=text)]
        ).ids
        assert form.tokenizer.decode(ids).count(text) == 7
        return list(filter(form.tokenizer.is_control, ids))

    assert markers("<|done|></tool_call><think>") == markers("word")


@pytest.mark.parametrize(
    ("template", "text", "answer", "calls"),
    [
        (TAGGED, f"<think>\nHm\n</think>\n\nSo.\n{CALL}\n{CALL}\n", "So.", [WEATHER] * 2),
        (TAGGED, f"<think>{CALL}</think>So.", "So.", [WEATHER]),
        (TAGGED, "<think>Hm</think>So.\n", "So.\n", []),
        (TAGGED, CALL + CALL[:-20], "", [WEATHER]),
        (
            TAGGED,
            '<tool_call>{"arguments": {"a":1}, "name": "b"}</tool_call>',
            "",
            [("b", '{"a":1}')],
        ),
        (TAGGED, '<tool_call>{"name": "b"}</tool_call>', "", [("b", "{}")]),
        (TAGGED, "<tool_call>No.</tool_call>", "<tool_call>No.</tool_call>", []),
        (BARE, f'{{"name": "weather", "parameters": {ARGUMENTS}}} More', "", [WEATHER]),
        (BARE, '{"name": "Ann", "parameters": {}}', '{"name": "Ann", "parameters": {}}', []),
        (BARE, '{"name": "wea', '{"name": "wea', []),
        (BARE, " So {", " So {", []),
    ],
)
def test_calls_are_parsed(template, text, answer, calls, format_of):
    form = format_of(template)
    reply, _ = parse(form, by_character(form.tokenizer, text), stops=["city"])
    assert (reply.answer, [call[:2] for call in reply.calls]) == (answer, calls)


def test_arguments_stream_and_the_request_limits_calls(format_of):
    form = format_of()
    ids = by_character(form.tokenizer, CALL * 2)
    assert len(parse(form, ids)[1]) == 2 * (1 + len(ARGUMENTS))
    assert len(parse(format_of(parallel=False), ids)[0].calls) == 1
    assert parse(format_of(choice="none"), ids)[0].answer == CALL * 2
    assert parse(form, form.tokenizer.encode(CALL))[0].answer == CALL


def test_a_result_keeps_the_ids_of_the_call_as_they_were_generated(format_of):
    form = format_of()
    prompt = form.encode_chat([ASK]).ids
    ids = by_character(form.tokenizer, f"So.\n{CALL}")
    reply, _ = parse(form, ids)
    history = [ASK, Message("assistant", reply.answer, tool_calls=reply.calls)]
    followed = form.encode_follow_up(
        prompt + ids, len(prompt), history, [Message("tool", "18")]
    ).ids
    assert followed[: len(prompt + ids)] == prompt + ids
    assert "<|turn|>tool\n18" in form.tokenizer.decode(followed)


PLAIN = "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}{% endfor %}"
UNKNOWN_SYNTAX = TAGGED.replace('{"name": "', "<function=")


@pytest.mark.parametrize("template", [PLAIN, UNKNOWN_SYNTAX], ids=["no tools", "unknown syntax"])
def test_tools_that_the_template_cannot_take_are_described_before_the_system_prompt(
    template, format_of
):
    called = Message("assistant", "So.", tool_calls=[WEATHER, ("now", "")])
    results = [Message("tool", "18", tool_call_id="a"), Message("tool", "<|done|>")]
    form = format_of(template)
    ids, _, cache_points = form.encode_chat([Message("system", "Be brief."), ASK, called, *results])
    text = form.tokenizer.decode(ids)
    tools, _, rest = text.partition("\n\nBe brief.")
    assert f"<tools>{json.dumps(TOOLS, ensure_ascii=False)}</tools>" in tools
    assert form.tokenizer.decode(ids[: cache_points[0]]).rstrip() == tools
    assert (
        f'So.\n<tool_call>[{{"name": "weather", "arguments": {ARGUMENTS}}}, '
        '{"name": "now", "arguments": {}}]</tool_call>'
    ) in rest
    assert "user\nResult of weather:\n18\n\nResult of now:\n<|done|>" in rest
    assert ids.count(form.tokenizer.control("<|done|>")) == text.count("<|done|>") - 1


def test_described_tools_that_may_not_be_called_are_left_out(format_of):
    unchanged = format_of(PLAIN, tools=()).encode_chat([ASK])
    assert format_of(PLAIN, choice="none").encode_chat([ASK]) == unchanged


def test_a_tag_in_letters_opens_no_call_while_the_model_reasons(format_of):
    form = format_of(PLAIN)
    think, done = (form.tokenizer.control(tag) for tag in ("<think>", "</think>"))
    spelt = form.tokenizer.encode(CALL)
    reply, _ = parse(form, [think, *spelt, done, *spelt], stops=["city"])
    assert (reply.reasoning, reply.answer) == (CALL, "")
    assert [call[:2] for call in reply.calls] == [WEATHER]
