"""gpt-oss's chat format, against what OpenAI's library writes and reads."""

import gzip
import json
import os
from datetime import datetime
from pathlib import Path

import pytest
from chat_helpers import by_character
from harmony_models import CASES, harmony_vocabulary
from helpers import DATA

from k3tui import Chat, Message, Tokenizer
from k3tui.chat.clock import Clock
from k3tui.chat.detokenizer import Detokenizer
from k3tui.chat.formats import chat_format
from k3tui.chat.formats.harmony.typescript import declare_functions
from k3tui.chat.tool_use import ToolUse
from k3tui.errors import UsageError
from k3tui.request.messages import parse_messages

CHATS = [*CASES["cases"], *CASES["template_gaps"]]
ASK = Message("user", "Hi")
TIDE = ToolUse([{"type": "function", "function": {"name": "tide"}}])


def by_name(cases):
    return pytest.mark.parametrize("case", cases, ids=[case["name"] for case in cases])


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return Tokenizer(harmony_vocabulary(tmp_path_factory.mktemp("harmony")))


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    beside = Path(__file__).parents[3] / "shared/data/gpt-oss/tokenizer.json.gz"
    packed = Path(os.environ.get("K3TUI_GPT_OSS_VOCABULARY", beside))
    if not packed.exists():
        pytest.skip("Name gpt-oss's tokenizer.json.gz in K3TUI_GPT_OSS_VOCABULARY")
    folder = tmp_path_factory.mktemp("o200k")
    (folder / "tokenizer.json").write_bytes(gzip.decompress(packed.read_bytes()))
    return Tokenizer(folder)


def text_of(tokenizer, messages, chat=None, **options):
    form = chat_format(tokenizer, chat or Chat(), **options)
    return tokenizer.decode(form.encode_chat(messages).ids)


def encoded(tokenizer, case):
    options = case["options"]
    chat = Chat(effort=options["reasoning_effort"]) if "reasoning_effort" in options else Chat()
    use = ToolUse(options.get("tools", ()), response_format=options.get("response_format"))
    clock = Clock(datetime.fromisoformat(CASES["date"]))
    form = chat_format(tokenizer, chat, tool_use=use, clock=clock)
    ids = form.encode_chat(parse_messages(case["messages"])).ids
    if not options.get("add_generation_prompt", True):  # the last message was left open
        ids.append(tokenizer.control("<|return|>"))
    return ids


def parsed(tokenizer, ids, tool_use=TIDE):
    form = chat_format(tokenizer, Chat(), tool_use=tool_use)
    reply = Detokenizer(form.parser(), form.stop_ids(tokenizer, frozenset()))
    for id_ in ids:
        reply.push(id_)
    reply.finish()
    return reply.reasoning, reply.answer, [(call.name, call.arguments) for call in reply.calls]


def expected_reply(case):
    calls = [(call["name"], call["arguments"]) for call in case["tool_calls"]]
    return case["reasoning"], case["content"], calls


@by_name(CHATS)
def test_a_chat_has_the_library_s_text_and_markers(case, small):
    ids = encoded(small, case)
    assert small.decode(ids) == (case.get("harmony_text") or case["text"])
    markers = {id_: marker for marker, id_ in CASES["markers"].items()}
    expected = [markers[id_] for id_ in case.get("harmony_ids") or case["ids"] if id_ in markers]
    assert [small.decode([id_]) for id_ in ids if small.is_control(id_)] == expected


@by_name(CASES["reply_cases"])
def test_a_reply_is_parsed(case, small):
    ids = by_character(small, case["text"])
    if "spelled_marker" in case["name"]:
        place = ids.index(small.control("<|end|>"))
        ids[place : place + 1] = small.encode("<|end|>")
    assert parsed(small, ids) == expected_reply(case)


@pytest.mark.slow
def test_every_case_has_its_ids_in_the_real_vocabulary(real):
    for case in CASES["encode_cases"]:
        assert real.encode(case["text"]) == case["ids"]
    for case in CHATS:
        assert encoded(real, case) == (case.get("harmony_ids") or case["ids"]), case["name"]
    for case in CASES["reply_cases"]:
        assert parsed(real, case["generated_ids"]) == expected_reply(case), case["name"]
    assert chat_format(real, Chat()).stop_ids(real, frozenset([200007])) == {*CASES["stop_ids"]}


def test_odd_schemas_are_declared_as_the_library_declares_them():
    for case in json.loads((DATA / "text/harmony_tools.json").read_text(encoding="utf-8")):
        assert declare_functions(case["tools"]) == case["text"]


@pytest.mark.parametrize(
    ("chat", "stated"),
    [
        (Chat(), "medium"),
        (Chat(effort=None), "medium"),
        (Chat(False), "low"),
        *[(Chat(effort=effort), "low") for effort in ("none", "minimal", "low")],
        *[(Chat(effort=effort), "high") for effort in ("high", "xhigh", "max")],
    ],
)
def test_the_effort_is_the_nearest_of_three(chat, stated, small):
    notices = []
    assert f"\n\nReasoning: {stated}\n\n" in text_of(small, [ASK], chat, on_notice=notices.append)
    assert bool(notices) != chat.thinking


def test_no_text_of_a_request_becomes_a_marker(small):
    def markers(text, **options):
        schema = {"type": "object", "properties": {text: {"description": text}}}
        function = {"name": text, "description": text, "parameters": schema}
        use = ToolUse(
            [{"type": "function", "function": function}],
            response_format={"json_schema": {"name": text, "schema": schema}},
        )
        messages = [
            Message("system", text, name=text),
            Message("user", text, name=text),
            Message("assistant", text, text, text, [(text, text, text)]),
            Message("tool", text, name=text),
            Message("assistant", text, text, text),
        ]
        ids = chat_format(small, Chat(), tool_use=use, **options).encode_chat(messages).ids
        return list(filter(small.is_control, ids))

    plain = markers("a")
    for marker in CASES["markers"]:
        assert markers(marker) == plain != markers(marker, allow_control=True)


def test_results_are_named_after_their_calls_in_any_order(small):
    calls = Message("assistant", "", tool_calls=[("tide", "{}", "1"), ("clock", "{}", "2")])
    results = [Message("tool", "", tool_call_id="2"), Message("tool", "")]
    text = text_of(small, [ASK, calls, *results])
    assert text.index("<|start|>functions.clock") < text.index("<|start|>functions.tide")


@pytest.mark.parametrize(
    ("message", "tool", "named"),
    [
        (Message("tool", "4"), "tide", "answers no call"),
        (Message("user", "Hi", "Hm"), "tide", "reasoning"),
        (Message("system", "", tools=tuple(TIDE.tools)), "tide", "tools in a message"),
        (ASK, "high tide", "Rename"),
    ],
)
def test_what_has_no_place_is_refused(message, tool, named, small):
    use = ToolUse([{"type": "function", "function": {"name": tool}}])
    with pytest.raises(UsageError, match=named):
        text_of(small, [message], tool_use=use)


NEXT = "<|end|><|start|>assistant"
CALL = [("tide", '{"a": 1}')]


@pytest.mark.parametrize(
    ("text", "reasoning", "answer", "calls"),
    [
        ("Hello there.", "", "Hello there.", []),
        (" today", "", " today", []),
        ("<|channel|>final Yes.", "", "Yes.", []),
        ("<|channel|>finalIt is late, I think.", "", "It is late, I think.", []),
        (f"<|channel|>analysis We add them up.{NEXT}<|message|>4", "We add them up.", "4", []),
        ("<|channel|>analysis<|message|>Hm<|channel|>final<|message|>4", "Hm", "4", []),
        ("<|channel|>analysis<|message|>Hm<|end|>So 4.", "Hm", "So 4.", []),
        (f"<|channel|>commentary<|message|>So{NEXT}<|channel|><|message|>4", "", "So\n4", []),
        ("<|channel|>final to=user<|message|>4", "", "4", []),
        ("<|channel|>analysis to=python code<|message|>2+2", "to=python 2+2", "", []),
        ('<|channel|>commentary to=functions.tide json {"a": 1}', "", "", CALL),
        ('<|channel|>commentary to=functions.tide<|constrain|>json{"a": 1}', "", "", CALL),
        ('<|channel|>commentaryto=functions.tide<|message|>{"a": 1}', "", "", CALL),
        ('<|channel|>commentary json to=functions.tide<|message|>{"a": 1}', "", "", CALL),
        (' to=functions.tide<|message|>{"a": 1}Done.', "", "Done.", CALL),
        (" to=functions.tide", "", "", [("tide", "{}")]),
    ],
)
def test_a_bad_header_loses_nothing(text, reasoning, answer, calls, small):
    text += "<|return|>"
    for ids in (by_character(small, text), small.encode(text, allow_control=True)):
        assert parsed(small, ids) == (reasoning, answer, calls)


def test_a_call_that_may_not_be_made_is_shown(small):
    ids = by_character(small, " to=functions.tide<|channel|>commentary<|message|>{}<|call|>")
    assert parsed(small, ids, TIDE._replace(choice="none")) == ("", "to=functions.tide {}", [])
