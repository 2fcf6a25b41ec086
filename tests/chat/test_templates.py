"""Models' own chat templates."""

import json
from datetime import datetime

import pytest
from helpers import DATA

from k3tui import Chat, Message, Tokenizer
from k3tui.chat.formats import chat_format
from k3tui.errors import ModelError, UsageError

RECORDED = json.loads((DATA / "text/transformers_ids.json").read_text(encoding="utf-8"))
HI, MORE = Message("user", "Hello"), Message("user", "Why?")
EACH = "{% for m in messages %}<|turn|>BODY<|done|>{% endfor %}"
KEEPS_ALL = (
    EACH.replace("BODY", "{{ m.content }}") + "{% if add_generation_prompt %}<|turn|>{% endif %}"
)
KEEPS_REASONING = KEEPS_ALL.replace(
    "{{ m.content }}",
    "{% if m.reasoning_content %}{{ '<think>\\n' + m.reasoning_content + '\\n</think>\\n\\n' }}"
    "{% endif %}{{ m.content }}",
)
OPENS_THINKING = (
    EACH.replace("BODY", "{{ m.content.split('</think>')[-1] | trim }}")
    + "{% if add_generation_prompt %}{{ '<|turn|><think>\\n' }}{% endif %}"
)


def format_of(name="thinking", template=None, chat=None, **options):
    tokenizer = Tokenizer(DATA / "text" / name)
    if template is not None:
        tokenizer.chat_template = template
    return chat_format(tokenizer, chat or Chat(), **options)


def controls(form, ids):
    return [form.tokenizer.decode([id_]) for id_ in ids if form.tokenizer.is_control(id_)]


def generated(form, text):
    """Ids that a model might generate after a prompt: a token a character."""
    ids = [0]
    for segment in form.tokenizer.split(text):
        form.tokenizer.extend(ids, segment if isinstance(segment, str) else [segment])
    return ids[1:]


def parsed(parser, reply):
    """The answer and the reasoning in a reply's ids."""
    pieces = [*map(parser.push, reply), parser.flush()]
    assert not any(text for text, channel in pieces if channel == "markup")
    return tuple("".join(t for t, c in pieces if c == kind) for kind in ("answer", "reasoning"))


@pytest.mark.parametrize(
    ("name", "case"), [(name, case) for name in RECORDED for case in RECORDED[name]["chats"]]
)
def test_the_ids_of_transformers(name, case):
    case = RECORDED[name]["chats"][case]
    messages = [
        Message(m["role"], m["content"], m.get("reasoning_content", ""), m.get("name", ""))
        for m in case["messages"]
    ]
    form = format_of(name, chat=Chat(case["thinking"]))
    ids = form.encode_chat(messages).ids
    if case["reply"]:
        assert ids == case["ids"]
    else:  # transformers closed the last message, which here is left open as an assistant prefix
        assert ids == case["ids"][: len(ids)]
        assert form.tokenizer.decode(ids).endswith(messages[-1].text)


@pytest.mark.parametrize("name", RECORDED)
def test_markers_in_text_stay_text_unless_allowed(name):
    form = format_of(name)
    allowing = format_of(name, allow_control=True)
    marker_text = "a".join(["", *form.tokenizer.controls, ""])

    def chat(text):
        return [Message(role, text) for role in ("developer", "user", "assistant")]

    ids = form.encode_chat(chat(marker_text)).ids
    assert controls(form, ids) == controls(form, form.encode_chat(chat("a")).ids)
    assert form.tokenizer.decode(ids).count(marker_text) == 3
    end = form.tokenizer.named_tokens["eos_token"]
    counts = [
        controls(f, f.encode_chat([Message("user", end)]).ids).count(end) for f in (form, allowing)
    ]
    assert counts[1] == counts[0] + 1


@pytest.mark.parametrize(
    ("body", "marker_text"),
    [
        ("m.content | lower", "<|DONE|>"),
        ("m.content | replace('x', '')", "<|doxne|>"),
        ("m.content | reverse", ">|enod|<"),
        ("m.content | tojson", "<|done|>"),
        ("m.content.split() | join", "< |done| >"),
        ("'<' + m.content", "|done|>"),
        ("m.content + '|>'", "<|done"),
    ],
)
def test_no_filter_makes_a_marker_of_text(body, marker_text):
    form = format_of(template=EACH.replace("BODY", "{{ " + body + " }}"))
    ids = form.encode_chat([Message("user", marker_text)]).ids
    assert controls(form, ids) == ["<|turn|>", "<|done|>"]
    assert form.tokenizer.decode(ids).count("<|done|>") == 2


def test_a_name_does_not_become_a_marker():
    form = format_of(template="{% for m in messages %}<|{{ m.name }}|>{% endfor %}")
    ids = form.encode_chat([Message("user", "Hello", name="done")]).ids
    assert (form.tokenizer.decode(ids), controls(form, ids)) == ("<|done|>", [])


def test_a_template_sees_the_true_text_and_the_date():
    form = format_of(template="{{ messages[0].content | e }} {{ strftime_now('%Y') }}")
    text = form.tokenizer.decode(form.encode_chat([Message("user", "1 < 2")]).ids)
    assert text == f"1 &lt; 2 {datetime.now().year}"


@pytest.mark.parametrize(
    ("name", "template", "reply", "answer"),
    [
        ("thinking", None, "An answer.", "An answer."),
        ("thinking", KEEPS_REASONING, "<think>\nHm\n</think>\n\nAn answer.", "An answer."),
        ("thinking", KEEPS_ALL.replace("<|done|>", "\n<|done|>"), "An answer.", "An answer."),
        ("headers", None, "An answer.", "An answer."),
        ("pieces", None, " An answer.", "An answer."),
    ],
)
def test_a_follow_up_keeps_the_ids_that_were_generated(name, template, reply, answer):
    form = format_of(name, template)
    history = [HI]
    ids, reply_start, _ = form.encode_chat(history)
    for _ in range(2):
        ids = ids + generated(form, reply)
        texts = parsed(form.parser(ids[:reply_start]), ids[reply_start:])
        assert texts[0] == answer
        history.append(Message("assistant", *texts))
        followed = form.encode_follow_up(ids, reply_start, history, [MORE])
        history.append(MORE)
        anew = form.encode_chat(history)
        assert followed.ids[: len(ids)] == ids and followed.ids != anew.ids
        assert form.tokenizer.decode(followed.ids) == form.tokenizer.decode(anew.ids)
        assert controls(form, followed.ids) == controls(form, anew.ids)
        assert followed.ids[followed.cache_points[-1] :] == anew.ids[anew.cache_points[-1] :]
        ids, reply_start, _ = followed
        assert reply_start == len(ids)


@pytest.mark.parametrize(
    ("name", "reply", "kept"),
    [("thinking", "<think>\nHm\n</think>\n\nAn answer.", ""), ("headers", "An end \n", "An end")],
)
def test_a_template_that_rewrites_a_turn_keeps_what_it_can(name, reply, kept):
    form = format_of(name)
    prompt = form.encode_chat([HI]).ids
    reply = generated(form, reply)
    history = [HI, Message("assistant", *parsed(form.parser(), reply))]
    ids = form.encode_follow_up(prompt + reply, len(prompt), history, [MORE]).ids
    assert form.tokenizer.decode(ids) == form.tokenizer.decode(
        form.encode_chat([*history, MORE]).ids
    )
    assert ids[: len(prompt) + len(kept)] == prompt + generated(form, kept)


def test_generated_letters_do_not_stand_in_for_a_marker():
    form = format_of()
    prompt = form.encode_chat([HI]).ids
    history = [HI, Message("assistant", "")]
    ids = prompt + form.tokenizer.encode("<|done|>")
    assert (
        form.encode_follow_up(ids, len(prompt), history, [MORE]).ids
        == form.encode_chat([*history, MORE]).ids
    )


@pytest.mark.parametrize(
    ("template", "reply", "expected"),
    [
        (None, "<think>\nOne.\n\nTwo.\n</think>\n\nSo.\n<|done|>", ("So.\n", "One.\n\nTwo.")),
        (None, "\n<think>\n\n</think>\n\n模", ("模", "")),
        (None, "<think>\nCut short\n", ("", "Cut short\n")),
        (None, "\nSay <think> or <tool_call>", ("\nSay <think> or <tool_call>", "")),
        (OPENS_THINKING, "Hm\n</think>\n\nSo.", ("So.", "Hm")),
    ],
)
def test_reasoning_goes_to_its_channel(template, reply, expected):
    form = format_of(template=template)
    assert parsed(form.parser(), generated(form, reply)) == expected


@pytest.mark.parametrize("template", [None, OPENS_THINKING, KEEPS_ALL])
@pytest.mark.parametrize("prefix", [("So", ""), ("", "Hm"), ("So", "Hm")])
def test_an_assistant_prefix_parses_back_and_goes_on_in_its_channel(template, prefix):
    form = format_of(template=template)
    ids, reply_start, _ = form.encode_chat([HI, Message("assistant", *prefix)])
    parser = form.parser(ids[:reply_start])
    assert parsed(parser, ids[reply_start:]) == prefix
    assert parser.channel == ("answer" if prefix[0] else "reasoning")


def test_reasoning_is_closed_as_the_template_closes_it():
    form = format_of()
    for thought in ("<think>\nHm", "<think>\nHm\n"):
        reply = generated(form, thought)
        reply += form.close_reasoning(reply)
        assert form.tokenizer.decode(reply) == "<think>\nHm\n</think>\n\n"
        assert form.close_reasoning(reply) == []


def test_cache_points_are_where_other_chats_diverge():
    form = format_of()
    system = Message("system", "Be brief.")
    ids, _, (first, last) = form.encode_chat([system, HI])
    other = form.encode_chat([system, MORE]).ids
    assert ids[:first] == other[:first] and ids[first] != other[first]
    assert form.tokenizer.decode(ids[:last]).endswith("Hello<|done|>\n")
    assert form.tokenizer.decode(ids[last:]) == "<|turn|>assistant\n"


@pytest.mark.parametrize(
    ("options", "messages", "words"),
    [
        ({"chat": Chat(False)}, [HI, Message("assistant", "", "Hm")], "not thinking"),
        ({}, [Message("user", "Hello", "Hm")], "1 has reasoning"),
        ({"template": "{{ messages[0].content }}"}, [HI, Message("assistant", "So")], "continued"),
        ({}, [Message("user", "a\udc80")], "not valid Unicode"),
        ({}, [], "needs a message"),
    ],
)
def test_what_cannot_be_honoured_is_refused(options, messages, words):
    with pytest.raises(UsageError, match=words):
        format_of(**options).encode_chat(messages)


EFFORT = "{{ reasoning_effort }}"
NO_HIGH = EFFORT + "{{ raise_exception('Try xhigh') if reasoning_effort == 'high' }}"


@pytest.mark.parametrize(
    ("template", "asked", "given"),
    [
        *[(EFFORT, *efforts) for efforts in (("minimal", "low"), ("medium",) * 2, ("max", ""))],
        (EFFORT, "xhigh", "high"),
        (NO_HIGH, "high", "xhigh"),
        ("{{ enable_thinking }}", "low", "True"),
    ],
)
def test_a_template_gets_the_nearest_effort_that_it_has(template, asked, given):
    form = format_of(template=template, chat=Chat(effort=asked))
    assert form.tokenizer.decode(form.encode_chat([HI]).ids) == given


def test_a_template_that_always_thinks_takes_its_lowest_effort_for_none():
    notices = []
    form = format_of(template=EFFORT + OPENS_THINKING, chat=Chat(False), on_notice=notices.append)
    assert form.tokenizer.decode(form.encode_chat([HI]).ids).startswith("low")
    assert form.thinking and "cannot turn thinking off" in notices[0]


LOOP = "{% for _ in range(99999) %}BODY{% endfor %}"


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("", "has no chat template"),
        ("{% if %}", "Expected an expression"),
        ("{{ messages[3].content }}", "has no element 3"),
        ("{{ messages.pop() }}", "unsafe"),
        ("{{ range(200000) }}", "Range too big"),
        (LOOP.replace("BODY", LOOP.replace("BODY", "")), "does not come to an end"),
        (LOOP.replace("BODY", "A line of some length."), "far more text"),
        ("{{ 'a' * 99999999 }}", "far more text"),
        ("{{ 'a' | center(99999999) }}", "far more text"),
        ("{{ 9 ** 9999999 }}", "far more text"),
        (
            "{% set n = namespace(s='a') %}" + LOOP.replace("BODY", "{% set n.s = n.s ~ n.s %}"),
            "far",
        ),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "recursion"),
    ],
)
def test_a_template_that_fails_or_runs_away(template, words):
    with pytest.raises(ModelError, match=words):
        format_of(template=template).encode_chat([HI])
