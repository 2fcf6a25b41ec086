"""Tools in Kimi's formats, on the demo's small vocabulary and, if at hand, the real."""

import json
from collections import defaultdict

import pytest
from chat_helpers import as_linear, without_generation_prompt
from helpers import DATA, DEMO

from k3tui import Chat, Message, Tokenizer
from k3tui.chat.detokenizer import Detokenizer
from k3tui.chat.formats import chat_format
from k3tui.chat.tool_use import ToolUse
from k3tui.errors import UsageError
from k3tui.request.layers import build_request
from k3tui.request.openai import layer_from_json

CASES = json.loads((DATA / "text/tool_cases.json").read_text(encoding="utf-8"))
TOOLS = CASES["cases"][3]["request"]["tools"]
ASK = Message("user", "Paris, time?")
CALLS = ("get_weather", '{"city": "Paris", "days": [1,2]}', "a"), ("get_time", "{}", "b")


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    k3 = Tokenizer(DEMO)
    return {"k3": k3, "linear": as_linear(k3, tmp_path_factory.mktemp("linear"))}


def with_tools(tokenizer, thinking=False, **use):
    return chat_format(tokenizer, Chat(thinking), tool_use=ToolUse(TOOLS, **use))


def encoded(tokenizer, request):
    asked = build_request(layer_from_json(request))
    return chat_format(tokenizer, asked.chat, tool_use=asked.tool_use).encode_chat(asked.prompt)


def parse(form, ids, prompt=()):
    reply = Detokenizer(form.parser(prompt), form.tokenizer.end_ids)
    streamed = defaultdict(list)
    for id_ in ids:
        reply.push(id_)
        for delta in reply.take_deltas():
            streamed[delta.number].append(delta)
    joined = [(d[0].name, "".join(x.arguments for x in d), d[0].id) for d in streamed.values()]
    assert joined[: len(reply.calls)] == reply.calls
    return reply


def check_reply(tokenizer, case, ids):
    reply = parse(with_tools(tokenizer, case.get("thinking", False)), ids)
    assert (reply.answer, reply.reasoning) == (case["content"], case.get("reasoning") or "")
    for call, expected in zip(reply.calls, case["tool_calls"], strict=True):
        assert expected.items() <= call._asdict().items()
    assert len({call.id for call in reply.calls}) == len(reply.calls)


def each(k3, linear):
    cases = [("k3", case) for case in CASES[k3]] + [("linear", case) for case in CASES[linear]]
    return pytest.mark.parametrize(("kind", "case"), cases, ids=[c["name"] for _, c in cases])


def test_the_real_vocabulary(real_vocabulary, tmp_path):
    k3 = Tokenizer(real_vocabulary)
    for tokenizer, prefix in ((k3, ""), (as_linear(k3, tmp_path), "kimi_linear_")):
        for case in CASES[f"{prefix}cases"]:
            assert encoded(tokenizer, case["request"]).ids == case["prompt_ids"], case["name"]
        for case in CASES[f"{prefix}reply_cases"]:
            check_reply(tokenizer, case, case["generated_ids"])


@each("cases", "kimi_linear_cases")
def test_prompts(kind, case, small):
    ids = encoded(small[kind], case["request"]).ids
    assert small[kind].decode(ids) == case["text"]
    markers = sum(id_ >= 163584 for id_ in case["prompt_ids"])
    assert sum(map(small[kind].is_control, ids)) == markers


@each("reply_cases", "kimi_linear_reply_cases")
def test_replies(kind, case, small):
    marker_text = " é <|close|>argument<|sep|>"
    before, found, after = case["text"].partition(marker_text)
    ids = [small[kind].encode(t, allow_control=t != marker_text) for t in (before, found, after)]
    check_reply(small[kind], case, [id_ for run in ids for id_ in run])


def test_cache_points_follow_the_tools_and_precede_the_notices(small):
    messages = [Message("system", "Be brief."), ASK]
    form = with_tools(small["k3"], choice="required", response_format={"type": "json_object"})
    ids, _, cache_points = form.encode_chat(messages)
    plain = [without_generation_prompt(with_tools(small["k3"]), messages[:n]) for n in (1, 2)]
    assert [ids[:at] for at in cache_points[1:]] == plain
    assert cache_points[0] == ids.index(small["k3"].control("<|end_of_msg|>")) + 1


@pytest.mark.parametrize("kind", ["k3", "linear"])
def test_results_follow_a_reply_that_ends_after_any_call(kind, small):
    form = with_tools(small[kind])
    single = with_tools(small[kind], parallel=False)
    prompt = form.encode_chat([ASK]).ids
    whole = without_generation_prompt(form, [ASK, Message("assistant", "So.", tool_calls=CALLS)])
    generated = whole[len(prompt) : -1]
    first = Detokenizer(single.parser(), ())
    cut = next(n for n, id_ in enumerate(generated, 1) if first.push(id_) and first.stopped)
    for reply, count in ((generated, 2), (generated[:cut], 1)):
        calls = parse(form, reply, prompt).calls
        assert [call[:2] for call in calls] == [call[:2] for call in CALLS[:count]]
        history = [ASK, Message("assistant", "So.", tool_calls=calls)]
        results = [Message("tool", call.name, tool_call_id=call.id) for call in reversed(calls)]
        followed = form.encode_follow_up(prompt + reply, len(prompt), history, results)
        assert followed.ids == form.encode_chat(history + results).ids
    assert parse(with_tools(small[kind], choice="none"), generated).calls == []


@pytest.mark.parametrize("kind", ["k3", "linear"])
def test_a_follow_up_needs_the_same_tools(kind, small):
    forms = [chat_format(small[kind], Chat(False), tool_use=ToolUse(TOOLS[:n])) for n in range(3)]
    for first in forms:
        ids = first.encode_chat([ASK]).ids
        for other in set(forms) - {first}:
            with pytest.raises(UsageError, match=r"begun with (no|other) tools"):
                other.encode_follow_up(ids, len(ids), [ASK], [ASK])


def test_kimi_linear_names_a_function_in_its_call_s_id(small):
    rounds = [Message("assistant", "", tool_calls=CALLS), Message("tool", "9", tool_call_id="b")]
    text = small["linear"].decode(
        with_tools(small["linear"]).encode_chat([ASK, *rounds, *rounds]).ids
    )
    assert "Return of functions.get_time:1\n9" in text and "of functions.get_time:3\n9" in text
    assert "<|tool_call_begin|>functions.get_weather:2<|" in text
