"""Replies that break their format's rules lose no text and no call, in every format."""

import json
import random
import re
from collections import defaultdict
from itertools import count
from typing import NamedTuple

import pytest
from chat_formats import VOCABULARIES
from chat_helpers import by_character
from parrot import PARROT

from k3tui import Chat, Message, Tokenizer
from k3tui.chat.detokenizer import Detokenizer
from k3tui.chat.formats import chat_format
from k3tui.chat.tool_use import ToolUse

TOOLS = json.loads((PARROT / "tools.json").read_text())["tools"]
ASK = Message("user", "Note it.")


def opening(tag):
    return ["<|open|>", tag, "<|sep|>"]


def closing(name):
    return ["<|close|>", name, "<|sep|>"]


class Syntax(NamedTuple):
    """The parts of a tidy reply. TEXT stands for the argument of a call of `note`."""

    reasoning: list[str]  # which is "Hm"
    before_calls: list[str]
    call: list[str]
    after_calls: list[str]
    special: str  # a control token that has no place in a reply
    end: str


JSON = ['{"name": "note", ', '"arguments": ', "{", '"text": ', '"', "TEXT", '"', "}", "}"]
THINK = ["<think>", "\n", "Hm", "\n", "</think>", "\n\n"]
NEXT = ["<|end|>", "<|start|>", "assistant", "<|channel|>"]
SYNTAXES = {
    "tagged": Syntax(
        THINK,
        [],
        ["<tool_call>", "\n", *JSON, "\n", "</tool_call>"],
        [],
        "<|im_start|>",
        "<|im_end|>",
    ),
    "bare": Syntax(THINK, [], JSON, [], "<|im_start|>", "<|im_end|>"),
    "tags": Syntax(
        THINK[2:],
        [],
        [
            *["<tool_call>", "\n", "<function=note>", "\n", "<parameter=text>", "\n", "TEXT"],
            *["\n", "</parameter>", "\n", "</function>", "\n", "</tool_call>"],
        ],
        [],
        "<|im_start|>",
        "<|im_end|>",
    ),
    "listed": Syntax([], ["<|tool_call|>", "["], JSON, ["]"], "<|im_start|>", "<|im_end|>"),
    "spelt": Syntax([], ["<tool_", "call>", "["], JSON, ["]"], "<|im_start|>", "<|im_end|>"),
    "described": Syntax(
        THINK, ["<tool_", "call>", "["], JSON, ["]", "</tool_call>"], "<|im_start|>", "<|im_end|>"
    ),
    "ling": Syntax(
        ["Hm", "</think>"],
        [],
        [
            *["<tool_call>", "note", "\n", "<arg_key>", "text", "</arg_key>", "\n"],
            *["<arg_value>", "TEXT", "</arg_value>", "\n", "</tool_call>"],
        ],
        [],
        "<role>",
        "<|role_end|>",
    ),
    "k3": Syntax(
        ["Hm", *closing("think"), *opening("response")],
        [*closing("response"), *opening("tools")],
        [
            *opening('call tool="note" index="1"'),
            *opening('argument key="text" type="string"'),
            *["TEXT", *closing("argument"), *closing("call")],
        ],
        [*closing("tools"), *closing("message")],
        "[BOS]",
        "<|end_of_msg|>",
    ),
    "linear": Syntax(
        [],
        ["<|tool_calls_section_begin|>"],
        [
            *["<|tool_call_begin|>", "functions.note:0", "<|tool_call_argument_begin|>"],
            *[*JSON[2:-1], "<|tool_call_end|>"],
        ],
        ["<|tool_calls_section_end|>"],
        "<|im_user|>",
        "<|im_end|>",
    ),
    "harmony": Syntax(
        ["<|channel|>", "analysis", "<|message|>", "Hm", *NEXT, "final", "<|message|>"],
        [],
        [
            *[*NEXT, "commentary", " to=functions.note ", "<|constrain|>", "json", "<|message|>"],
            *JSON[2:-1],
        ],
        [],
        "<|startoftext|>",
        "<|return|>",
    ),
}
every_format = pytest.mark.parametrize("kind", SYNTAXES)


def call(kind, text="Ferry"):
    return "".join(SYNTAXES[kind].call).replace("TEXT", text)


def answering(kind, text):
    return "".join(SYNTAXES[kind].reasoning) + text


def calling(kind, calls):
    return answering(kind, "".join(SYNTAXES[kind].before_calls) + calls)


def notes(reply):
    """The argument of each call, which must be a call of `note` in valid JSON."""
    assert all(found.name == "note" for found in reply.calls)
    return [json.loads(found.arguments).get("text") for found in reply.calls]


@pytest.fixture(scope="module")
def format_of(tmp_path_factory):
    tokenizers = {
        kind: Tokenizer(write(tmp_path_factory.mktemp("vocabulary")))
        for kind, write in VOCABULARIES.items()
        if kind in SYNTAXES
    }
    tokenizers["spelt"] = tokenizers["listed"]
    formats = {}

    def get(kind, tools=True, **use):
        key = (kind, tools, *use.items())
        if key not in formats:
            tool_use = ToolUse(TOOLS if tools else (), **use)
            formats[key] = chat_format(tokenizers[kind], Chat(), tool_use=tool_use)
        return formats[key]

    return get


@pytest.fixture
def parse(format_of):
    def run(kind, text, stops=(), ended=True, **options):
        form = format_of(kind, **options)
        text += SYNTAXES[kind].end if ended else ""
        return stream(form, by_character(form.tokenizer, text), stops)

    return run


def stream(form, ids, stops=()):
    """Parses a reply as a job does, and checks that what was streamed is the whole result."""
    parser = form.parser()
    reply = Detokenizer(parser, form.tokenizer.end_ids, stops)
    texts = defaultdict(str)
    cut = True
    for id_ in ids:
        text, channel = reply.push(id_)
        texts[channel] += text
        if reply.stopped or id_ in form.tokenizer.end_ids:
            cut = False
            break
    reply.cut_in_call = cut and parser.in_call
    texts["answer"] += reply.finish()
    assert (texts["answer"], texts["reasoning"]) == (reply.answer, reply.reasoning)
    assert not texts["markup"]

    deltas = defaultdict(list)
    for delta in reply.take_deltas():
        deltas[delta.number].append(delta)
    calls = [(d[0].name, "".join(x.arguments for x in d), d[0].id) for d in deltas.values()]
    assert list(deltas) == list(range(len(calls)))
    assert reply.calls == calls or (reply.cut_in_call and reply.calls == calls[:-1])
    return reply


@every_format
@pytest.mark.parametrize("tools", [False, True])
def test_a_stop_string_may_spell_a_special_token(kind, tools, parse):
    special = SYNTAXES[kind].special
    text = answering(kind, f"Yes.\n{special}user\nSure?")
    for stop, answer in ((special, "Yes.\n"), (f"\n{special}user", "Yes.")):
        assert parse(kind, text, [stop], tools=tools).answer == answer
    assert parse(kind, text, [f"{special}tool"], tools=tools).answer.endswith("user\nSure?")


@every_format
def test_the_end_token_finishes_a_call_and_the_token_limit_drops_it(kind, parse):
    parts = SYNTAXES[kind].call
    after_value = parts.index("TEXT") + (1 if kind in ("k3", "ling", "tags") else 3)
    for length in range(after_value, len(parts)):
        text = calling(kind, "".join(parts[:length]))
        reply = parse(kind, text)
        assert (reply.answer, notes(reply)) == ("", ["TEXT"])
        reply = parse(kind, text, ended=False)
        assert (reply.answer, reply.calls) == ("", [])


@pytest.mark.parametrize(
    ("kind", "mention"),
    [
        *[(kind, "<tool_call>") for kind in ("tagged", "tags", "ling")],
        *[(kind, "<tool_call> and </tool_call>") for kind in ("tagged", "tags", "ling")],
        ("tagged", '<tool_call>{"name" comes'),
        ("tagged", '<tool_call>{"name": "note", "args": {"text": "Ferry"}}</tool_call>'),
        ("tags", "<tool_call><function= is how\nit begins"),
        ("tags", "<tool_call><parameter=text>"),
        ("tags", "<function=note>\n</function>"),
        ("listed", "<|tool_call|>"),
        ("listed", "<|tool_call|>[1, 2]"),
        ("spelt", '<tool_call>[{"name": "note", "arguments": {}}]'),
        ("described", "<tool_call> and </tool_call>"),
        ("described", "a < b, <tool and <tool_calls>"),
        ("described", "<tool_call>[1, 2]</tool_call>"),
        ("k3", "<|open|>"),
        ("k3", "<|open|>word or <|close|>"),
        ("k3", '<|open|>argument key="a"<|sep|>1<|close|>argument<|sep|>'),
        ("linear", "<|tool_calls_section_begin|>"),
        ("linear", "<|tool_calls_section_begin|><|tool_call_begin|>"),
        ("linear", "<|tool_call_end|>"),
    ],
)
@pytest.mark.parametrize("ended", [False, True])
def test_a_marker_that_opens_no_call_is_text(kind, mention, ended, parse):
    text = f"Write\n{mention} first, then close it."
    reply = parse(kind, answering(kind, text), ended=ended)
    assert (reply.answer, reply.calls) == (text, [])
    if SYNTAXES[kind].reasoning:
        reply = parse(kind, answering(kind, "So.").replace("Hm", text), ended=ended)
        assert (reply.reasoning, reply.answer) == (text, "So.")


@every_format
def test_a_marker_inside_a_string_is_its_spelling(kind, parse, format_of):
    syntax = SYNTAXES[kind]
    parts = {*syntax.reasoning, *syntax.before_calls, *syntax.call, syntax.special}
    markers = parts & format_of(kind).tokenizer.controls.keys()
    assert syntax.special in markers
    for marker in sorted(markers - {"</arg_value>"}):
        text = f"End with {marker} please"
        reply = parse(kind, calling(kind, call(kind, text)), stops=[syntax.special])
        assert (reply.answer, notes(reply)) == ("", [text])


FERRY, BUS = ('{"name": "note", "arguments": {"text": "' + x + '"}}' for x in ("Ferry", "Bus"))
K3_CALL = '<|open|>call tool="note"<|sep|>'
K3_JSON = K3_CALL + '<|open|>json type="object"<|sep|>'
LINEAR_CALL = "<|tool_call_begin|>functions.note:0<|tool_call_argument_begin|>"
TAGS_OPEN = "<tool_call>\n<function=note>\n<parameter=text>\nFerry\n"
LING_BUS = call("ling", "Bus").removeprefix("<tool_call>")


@pytest.mark.parametrize(
    ("kind", "text", "answer", "calls"),
    [
        # Two calls in the place of one
        ("tagged", f"<tool_call>{FERRY}\n{BUS}</tool_call>", "", ["Ferry", "Bus"]),
        ("tagged", f"<tool_call>{FERRY}, {BUS}</tool_call>", "", ["Ferry", "Bus"]),
        ("tagged", f"<tool_call>{FERRY[:-1]}<tool_call>{BUS}", "", ["Ferry", "Bus"]),
        ("ling", call("ling").replace("</tool_call>", LING_BUS), "", ["Ferry", "Bus"]),
        ("ling", call("ling").replace("</tool_call>", call("ling", "Bus")), "", ["Ferry", "Bus"]),
        ("ling", call("ling").replace("</arg_value>\n", "") * 2, "", ["Ferry", "Ferry"]),
        ("k3", call("k3").replace("<|close|>call<|sep|>", "") * 2, "", ["Ferry", "Ferry"]),
        ("k3", K3_JSON + '{"text": "Ferry"}{"text": "Bus"}', '{"text": "Bus"}', ["Ferry"]),
        ("linear", LINEAR_CALL + '{"text": "Ferry"}{"text": "Bus"}', '{"text": "Bus"}', ["Ferry"]),
        ("linear", call("linear").replace("<|tool_call_end|>", "") * 2, "", ["Ferry", "Ferry"]),
        ("tags", call("tags").replace("</tool_call>", call("tags", "Bus")), "", ["Ferry", "Bus"]),
        ("tags", (call("tags") * 2).replace("</tool_call><tool_call>", ""), "", ["Ferry"] * 2),
        ("tags", f"{TAGS_OPEN}</tool_call>\n" * 2, "", ["Ferry", "Ferry"]),
        ("tagged", f"<tool_call>\n[{FERRY}, {BUS}]\n</tool_call>", "", ["Ferry", "Bus"]),
        # Values that end in other ways
        ("tags", call("tags").replace("\n", ""), "", ["Ferry"]),
        ("tags", call("tags").replace("Ferry\n", "Ferry"), "", ["Ferry"]),
        ("tags", f"{TAGS_OPEN}<parameter=at>\n9\n</function>", "", ["Ferry"]),
        ("tags", call("tags", "<a>\n</function>\n</a>"), "", ["<a>\n</function>\n</a>"]),
        ("tags", call("tags").replace("Ferry\n", ""), "", [""]),
        # Words after a call that is not closed
        ("tags", call("tags").replace("\n</tool_call>", " All done."), " All done.", ["Ferry"]),
        ("spelt", f"{FERRY}] So {BUS}", f" So {BUS}", ["Ferry"]),
        ("described", f"{FERRY}, {BUS}]</tool_call> a <", " a <", ["Ferry", "Bus"]),
        ("described", f"{FERRY}]</tool_call>\n<tool_call>{BUS}</tool_", "", ["Ferry", "Bus"]),
        ("described", FERRY.replace("Ferry", "</tool_call>"), "", ["</tool_call>"]),
        ("tagged", f"<tool_call>{FERRY} Done.", " Done.", ["Ferry"]),
        ("tagged", f"<tool_call>{FERRY[:-1]} Done.", " Done.", ["Ferry"]),
        ("ling", call("ling").replace("\n</tool_call>", "Done."), "Done.", ["Ferry"]),
        ("k3", call("k3") + "All done.", "All done.", ["Ferry"]),
        ("linear", call("linear") + "All done.", "All done.", ["Ferry"]),
        # Members in other places
        ("tagged", '<tool_call>{"parameters": {"text": "Bus"}, "name": "note"}', "", ["Bus"]),
        ("tagged", f'<tool_call>{BUS[:-1]}, "id": "1"}}', "", ["Bus"]),
        ("tagged", f'<tool_call>{BUS[:-1]}, "at": 9}}', ', "at": 9}', ["Bus"]),
        # No arguments
        ("tagged", '<tool_call>{"name": "note", "arguments": null}</tool_call>', "", [None]),
        ("bare", '{"name": "note", "parameters": null}', "", [None]),
        ("tags", "<tool_call><function=note>", "", [None]),
        ("ling", "<tool_call>note\n", "", [None]),
        ("k3", K3_JSON + "null<|close|>json<|sep|>", "", [None]),
        ("linear", LINEAR_CALL + " null<|tool_call_end|>", "", [None]),
        ("linear", "<|tool_call_begin|>functions.note:0<|tool_call_end|>", "", [None]),
    ],
)
def test_untidy_calls(kind, text, answer, calls, parse):
    reply = parse(kind, calling(kind, text))
    assert (reply.answer, notes(reply)) == (answer, calls)


K3_TOOLS = f"<|open|>tools<|sep|>{call('k3')}<|close|>tools<|sep|>"
K3_RESPONSE = "<|open|>response<|sep|>So.<|close|>response<|sep|>"


@pytest.mark.parametrize(
    ("kind", "text", "answer"),
    [
        ("tagged", f"<think>\nHm\n{call('tagged')}", ""),
        ("tagged", f"<think>\nHm\n{call('tagged')}\n</think>\n\nSo.", "So."),
        ("tags", f"Hm\n{call('tags')}\n</think>\n\nSo.", "So."),
        ("ling", f"Hm\n{call('ling')}", ""),
        ("ling", f"Hm\n{call('ling')}</think>So.", "So."),
        ("k3", f"Hm<|close|>think{K3_RESPONSE}{K3_TOOLS}", "So."),
        ("k3", f"Hm{K3_RESPONSE}{K3_TOOLS}", "So."),
        ("k3", f"<|open|>think<|sep|>Hm<|close|>think<|sep|>{K3_RESPONSE}{K3_TOOLS}", "So."),
        ("k3", f"Hm{K3_TOOLS}", ""),
    ],
)
def test_a_call_is_a_call_though_the_reasoning_was_not_closed(kind, text, answer, parse):
    reply = parse(kind, text)
    assert (reply.reasoning, reply.answer, notes(reply)) == ("Hm", answer, ["Ferry"])


def test_a_follow_up_closes_no_reasoning_after_a_call_or_an_answer(format_of, parse):
    def followed(kind, text):
        form = format_of(kind)
        reply = parse(kind, text)
        history = [ASK, Message("assistant", reply.answer, reply.reasoning, "", reply.calls)]
        prompt = form.encode_chat([ASK]).ids
        ids = prompt + by_character(form.tokenizer, text)
        encoded = form.encode_follow_up(ids, len(prompt), history, [ASK])
        return form.tokenizer.decode(encoded.ids[len(prompt) :])

    for text in (f"Hm<|close|>think{K3_RESPONSE}", f"Hm{K3_TOOLS}"):
        assert followed("k3", text).startswith(f"{text}<|close|>message<|sep|><|end_of_msg|>")
    assert followed("ling", f"Hm\n{call('ling')}").startswith("Hm</think><tool_call>note\n")


@pytest.mark.parametrize("kind", ["tagged", "tags", "spelt", "ling", "k3", "linear"])
@pytest.mark.parametrize("options", [{"tools": False}, {"choice": "none"}])
def test_a_call_that_may_not_be_made_is_shown_as_it_was_written(kind, options, parse):
    reply = parse(kind, calling(kind, call(kind)), **options)
    assert reply.answer.endswith(call(kind)) and not reply.calls


def damaged_reply(dice, syntax):
    """A tidy reply with parts dropped, moved and added, and numbered words among them."""
    calls = syntax.call * dice.randint(0, 2)
    parts = [*syntax.reasoning, *syntax.before_calls, *calls, *syntax.after_calls]
    extras = [*parts, *syntax.call, syntax.special, "null", "\\", ", ", *["TEXT", " TEXT "] * 4]
    for _ in range(dice.randint(0, 6)):
        place = dice.randint(0, len(parts))
        parts[place : place + dice.choice([0, 0, 1, 3])] = dice.choices(extras, k=dice.randrange(3))
    numbers = count()
    return re.sub("TEXT|Hm", lambda _: f"W{next(numbers)}模", "".join(parts))


@every_format
def test_any_damaged_reply_streams_as_its_whole_result_and_loses_no_word(kind, format_of, rounds):
    dice = random.Random(0)
    for _ in range(rounds(200)):
        form = format_of(kind, tools=dice.random() < 0.9)
        tokenizer = form.tokenizer
        text = damaged_reply(dice, SYNTAXES[kind])
        ids = dice.choice(
            [by_character(tokenizer, text), tokenizer.encode(text, allow_control=True)]
        )
        if dice.random() < 0.7:
            ids.append(tokenizer.control(SYNTAXES[kind].end))
        else:
            ids = ids[: dice.randint(0, len(ids))]
        reply = stream(form, ids)
        if reply.stopped:  # bare JSON ends the reply with its call
            continue
        written = tokenizer.decode(ids)
        if reply.cut_in_call:  # which began after the last place that was outside any
            parser = form.parser()
            outside = [n for n, id_ in enumerate(ids, 1) if parser.push(id_) and not parser.in_call]
            written = tokenizer.decode(ids[: max(outside, default=0)])
        kept = " ".join([reply.reasoning, reply.answer, *map(" ".join, reply.calls)])
        assert set(re.findall(r"W\d+模", written)) <= set(re.findall(r"W\d+模", kept)), text


@every_format
def test_any_ids_stream_as_their_whole_result(kind, format_of, rounds):
    dice = random.Random(0)
    syntax = SYNTAXES[kind]
    for _ in range(rounds(100)):
        form = format_of(kind, parallel=dice.random() < 0.5)
        tokenizer = form.tokenizer
        ids = tokenizer.encode(damaged_reply(dice, syntax) + syntax.end, allow_control=True)
        for _ in range(dice.randint(0, 4)):
            ids[dice.randrange(len(ids))] = dice.randrange(len(tokenizer) + 2)
        stream(form, ids, dice.sample(["模", "\n", "}", syntax.special], dice.randint(0, 2)))

        # A thinking budget may run out at any place, and must then be able to end the reasoning.
        begun = ids[: dice.randrange(len(ids))]
        parser = form.parser()
        for id_ in begun:
            parser.push(id_)
        if parser.channel == "reasoning":
            for id_ in form.close_reasoning(begun):
                parser.push(id_)
        assert parser.channel == "answer", tokenizer.decode(begun)
