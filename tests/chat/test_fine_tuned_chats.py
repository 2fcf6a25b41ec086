"""Whole chats with models whose templates and stop ids are as fine-tunes leave them."""

import json
from datetime import datetime
from functools import partial

import pytest
from parrot import PARROT, parrot
from writing import write_reply

from k3tui import Chat, Job, Message, Model, Scheduler
from k3tui.chat.clock import Clock
from k3tui.request.messages import parse_messages
from k3tui.request.prompt import default_stop_ids, encode
from k3tui.request.request import Request
from k3tui.sessions.composer import Composer
from k3tui.sessions.conversation import Conversation
from k3tui.sessions.store import SessionStore
from k3tui.sessions.turns import Setup
from k3tui.units import GB

HI = ("--chat", "--prompt", "Hi")
TOOLS = ("--messages", PARROT / "tools.json")
PLAIN = (PARROT / "plain.jinja").read_text()
STRIPS = (PARROT / "strips-reasoning.jinja").read_text()
OPEN, CLOSE = "<|im_start|>", "<|im_end|>"


def with_template(name, template):
    folder = parrot(name)
    (folder / "chat_template.jinja").write_text(template)
    return folder


def finished(job):
    scheduler = Scheduler(job.model)
    scheduler.submit(job)
    list(scheduler.run())
    return job


def chatml(*texts):
    turns = [
        f"{OPEN}{('user', 'assistant')[n % 2]}\n{text}{CLOSE}\n" for n, text in enumerate(texts)
    ]
    return "".join(turns) + f"{OPEN}assistant\n"


# ---- The end of a turn ----


def test_the_templates_end_of_turn_ends_a_reply_in_the_api():
    with Model(parrot("turn-end")) as model:
        job = finished(Job(model, "Hi", chat=Chat()))
        assert (job.text, job.finish_reason) == ("Yes.", "stop")
        own = finished(Job(model, "Hi", chat=Chat(), stop_ids=model.stop_ids))
        assert own.text == "Yes.user\nAre you sure?"
        assert finished(Job(model, "Hi\n")).text == f"Yes.{CLOSE}user\nAre you sure?"


def test_the_end_of_turn_ends_a_run_unless_it_is_ignored(result):
    folder = parrot("turn-end")
    assert result(folder, *HI)["generated_text"] == "Yes."
    result(folder, *HI, "--gen", 1, "--save-state", "begun.state")
    continued = result(folder, "--load-state", "begun.state", "--gen", 8)
    assert (len(continued["generated_ids"]), continued["finish_reason"]) == (1, "stop")
    endless = result(folder, *HI, "--ignore-eos", "--gen", 6)
    assert (endless["stop_ids"], endless["finish_reason"]) == ([], "length")


def test_a_follow_up_on_the_state_has_one_end_of_turn():
    with Model(parrot("turn-end")) as model:
        state = model.new_state()
        finished(Job(model, "Hi", chat=Chat(), state=state))
        job = finished(Job(model, "Sure?", chat=Chat(), state=state))
        assert model.tokenizer.decode(job.ids) == chatml("Hi", "Yes.", "Sure?") + f"Yes.{CLOSE}"


def test_the_end_of_turn_ends_a_sessions_replies():
    with Model(parrot("turn-end")) as model:
        conversation = Conversation(SessionStore().create(model.name), model, GB)
        for text in ("Hi", "Sure?"):
            conversation.say(text, Setup(chat=True), 1)
            write_reply(conversation, Request())
        path = conversation.session.path
        assert [turn.answer for turn in path] == ["Yes.", "Yes."]
        text = model.tokenizer.decode(conversation.composer.ids(path))
        assert text == chatml("Hi", "Yes.", "Sure?") + f"Yes.{CLOSE}"


@pytest.mark.parametrize(
    ("after_text", "after_chat", "added"),
    [
        (f"{CLOSE}\n", "<|endoftext|>", [CLOSE]),
        (f"</think>{CLOSE}", "", [CLOSE]),
        ("\n", "", [OPEN]),
        (f"{CLOSE}<|endoftext|>", "", []),
        ("<|endoftext|>", "", []),
    ],
)
def test_a_stop_id_is_added_only_where_a_turn_has_none(after_text, after_chat, added):
    template = "{% for m in messages %}" + OPEN + "{{ m.content }}" + after_text + "{% endfor %}"
    with Model(with_template("turn-end", template + after_chat)) as model:
        expected = model.stop_ids | set(map(model.tokenizer.control, added))
        assert default_stop_ids(model, Chat()) == expected


# ---- Earlier reasoning ----


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("spelt-think", "own-reply.json"),
        ("strips", "own-reply.json"),
        ("strips", "closing-tag.json"),
    ],
)
def test_a_template_strips_the_reasoning_in_a_replys_content(name, file, result):
    folder = parrot(name)
    ids = result(folder, "--messages", PARROT / file, "--gen", 0)["prompt_ids"]
    with Model(folder) as model:
        assert ids == model.tokenizer.encode(chatml("Hi", "\n\nFour.", "Sure?"), allow_control=True)
    assert len(ids) == 54


@pytest.mark.parametrize(
    ("template", "reply", "shown"),
    [
        (STRIPS, {"reasoning_content": "Hm.", "content": "Four."}, "Four."),
        (PLAIN, {"reasoning_content": "Hm.", "content": "Four."}, "Four."),
        (PLAIN, {"content": "<think>Hm.</think>Four."}, "<think>Hm.</think>Four."),
        (PLAIN, {"content": "Hm.\n</think>\nFour."}, "Hm.\n</think>\nFour."),
    ],
    ids=["stripped", "no field", "both tags", "closing tag"],
)
def test_only_the_template_decides_about_earlier_reasoning(template, reply, shown):
    user = {"role": "user", "content": "Hi"}
    messages = parse_messages([user, {"role": "assistant", **reply}, user])
    with Model(with_template("strips", template)) as model:
        ids = encode(model, Request(messages)).ids
        assert ids == model.tokenizer.encode(chatml("Hi", shown, "Hi"), allow_control=True)


def test_a_session_shows_the_reasoning_in_an_imported_reply_as_reasoning():
    messages = parse_messages(json.loads((PARROT / "own-reply.json").read_text()))
    with Model(parrot("strips")) as model:
        job = Job(model, messages)
        composer = Composer(model)
        turns = composer.import_job(job)
        assert (turns[0].reasoning, turns[0].answer) == ("Two and two.", "Four.")
        assert composer.ids(turns) == job.ids


def test_only_a_replys_own_think_tags_become_tokens():
    tags = f"<think>{CLOSE}</think>{OPEN}</think>"
    messages = [Message("user", tags), Message("assistant", tags), Message("user", "Hi")]
    with Model(with_template("strips", PLAIN)) as model:
        ids = encode(model, Request(messages)).ids
        assert model.tokenizer.decode(ids) == chatml(tags, tags, "Hi")
        controls = model.tokenizer.decode(filter(model.tokenizer.is_control, ids))
        assert controls == f"{OPEN}{CLOSE}{OPEN}<think></think>{CLOSE}{OPEN}{CLOSE}{OPEN}"


@pytest.mark.parametrize("content", ["<think>Hm.</think>Fo", "Hm.\n</think>\n\nFo"])
def test_an_assistant_prefix_keeps_the_reasoning_in_its_content(content):
    asked = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": content}]
    with Model(parrot("strips")) as model:
        text = model.tokenizer.decode(encode(model, Request(parse_messages(asked))).ids)
        assert text == chatml("Hi") + "<think>\nHm.\n</think>\n\nFo"


# ---- Tools and thinking ----


@pytest.mark.parametrize("layout", ["config", "files"])
def test_a_chat_with_tools_takes_the_template_named_tool_use(layout, result):
    folder = parrot("named")
    if layout == "files":
        (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": CLOSE}))
        (folder / "chat_template.jinja").write_text(PLAIN)
        (folder / "additional_chat_templates").mkdir()
        needs_tools = "{% for tool in tools %}{% endfor %}" + (PARROT / "chatml.jinja").read_text()
        (folder / "additional_chat_templates/tool_use.jinja").write_text(needs_tools)
    called = result(folder, *TOOLS)
    assert called["prompt_ids"] == result(parrot("ok"), *TOOLS)["prompt_ids"]
    assert len(called["prompt_ids"]) == 186
    assert [call["function"]["name"] for call in called["tool_calls"]] == ["note"]
    assert result(folder, *HI, "--gen", 0)["prompt_ids"]


@pytest.mark.parametrize("template", ["chatml.jinja", "plain.jinja"])
def test_call_tags_need_not_be_tokens(template, result):
    reply = result(parrot("spelt-call", template=template), *TOOLS)
    [call] = reply["tool_calls"]
    assert call["function"] == {"name": "note", "arguments": '{"text": "Ferry at 9"}'}
    assert (reply["generated_text"], reply["finish_reason"]) == ("", "tool_calls")


def test_a_template_with_no_thinking_switch_runs_with_one_notice(cli):
    ended = cli("run", parrot("strips"), *HI, "--no-think")
    assert (ended.status, ended.out.strip()) == (0, "Four.")
    assert " ".join(ended.err.split()).count("no switch for thinking") == 1


# ---- The date ----

DATED = "{{ strftime_now('%d %b') }}" + PLAIN
EVENING, MORNING = datetime(2031, 3, 4, 23, 59), datetime(2031, 3, 5, 0, 1)


@pytest.mark.parametrize(
    ("template", "date"), [(DATED, "04 Mar"), (PLAIN, "")], ids=["date", "none"]
)
def test_a_prompt_takes_a_moment_and_says_whether_it_used_it(template, date):
    with Model(with_template("strips", template)) as model:
        prompt = encode(model, Request("Hi", chat=Chat()), now=EVENING)
        assert model.tokenizer.decode(prompt.ids) == date + chatml("Hi")
        assert prompt.uses_date == bool(date)


def clock_at(present, now=None, **options):
    return Clock(now or present, **options)


def test_a_session_and_a_state_keep_their_date_after_midnight(result, monkeypatch):
    folder = with_template("strips", DATED)
    with Model(folder) as model:
        conversation = Conversation(SessionStore().create(model.name), model, GB)
        for moment, text, state in ((EVENING, "Hi", "save"), (MORNING, "Sure?", "load")):
            monkeypatch.setattr("k3tui.request.prompt.Clock", partial(clock_at, moment))
            ran = result(folder, "--chat", "--prompt", text, f"--{state}-state", "night.state")
            conversation.say(text, Setup(chat=True), 1)
            write_reply(conversation, Request())
        expected = "04 Mar" + chatml("Hi", "Four.", "Sure?") + "Four."
        assert model.tokenizer.decode(ran["full_ids"]) == expected + CLOSE
        path = conversation.session.path
        assert model.tokenizer.decode(conversation.composer.ids(path)) == expected
        assert ran["cached_tokens"] > len(path[0].prompt_ids)
