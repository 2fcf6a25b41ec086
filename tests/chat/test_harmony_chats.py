"""Chats with a tiny gpt-oss, through the engine: what follow-ups cost, and which date they have."""

import json
from datetime import datetime
from pathlib import Path

import pytest
from harmony_models import talking_gpt_oss
from helpers import positions_in
from writing import write_reply

from k3tui import Chat, Job, Message, Model, generate
from k3tui.config import Settings
from k3tui.request.request import Request
from k3tui.sessions.conversation import Conversation
from k3tui.sessions.store import SessionStore
from k3tui.units import GB

REASONING, ANSWER = "Six sevens", "Six sevens make 42."
FIRST = {"role": "user", "content": "What is 6 x 7?"}
LATER = [{"role": "assistant", "content": ANSWER}, {"role": "user", "content": "Sure?"}]
# What a follow-up has to compute, in a vocabulary that has a token for each byte.
NEW = f"final<|message|>{ANSWER}<|end|><|start|>user<|message|>Sure?<|end|><|start|>assistant"
TOOLS = [{"type": "function", "function": {"name": "clock"}}]


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    return talking_gpt_oss(tmp_path_factory.mktemp("talker"))


@pytest.fixture
def model(talker):
    with Model(talker) as opened:
        yield opened


def finished(model, prompt, **options):
    job = Job(model, prompt, **{"max_tokens": 99, "thinking_budget": 2, "chat": Chat()} | options)
    list(generate(job))
    return job


def uncached(model, ids, cached):
    return model.tokenizer.decode(ids[cached:])


def test_a_reply_stops_at_harmony_s_ids_whatever_the_config_says(model):
    job = finished(model, "Hi")
    assert (job.reasoning, job.text, job.finish_reason) == (REASONING, ANSWER, "stop")
    for each in (job, Job(model, "Hi")):
        stops = {model.tokenizer.decode([id_]) for id_ in each.request.stop_ids}
        assert stops == {"<|return|>", "<|call|>", "<|endoftext|>"}


def test_a_model_with_tools_that_reasons_past_its_budget_is_made_to_answer(model):
    job = finished(model, "Hi", tools=TOOLS)
    assert (job.reasoning, job.text) == (REASONING, ANSWER)
    assert model.tokenizer.decode(job.generated_ids).count("analysis") == 2


def test_reasoning_stays_until_its_calls_have_led_to_an_answer(model):
    asked = [Message(**FIRST), Message("assistant", "", "Look.")]
    call = finished(model, asked, tools=TOOLS, tool_choice="required", thinking_budget=0)
    assert [found[:2] for found in call.tool_calls] == [("clock", "{}")]
    answer = finished(model, [Message("tool", "9")], tools=TOOLS, state=call.state)
    assert "Look." in model.tokenizer.decode(answer.ids[: answer.cached_tokens])
    later = finished(model, "Sure?", tools=TOOLS, state=answer.state)
    assert "Look." not in model.tokenizer.decode(later.ids)
    assert later.cached_tokens == call.prompt.reply_start


def test_a_batch_shares_the_earlier_turns_and_keeps_its_date(talker, model, cli, monkeypatch):
    def run(name, day, messages):
        clock = type("Clock", (), {"now": lambda: datetime(2026, 1, day)})
        monkeypatch.setattr("k3tui.batch.input.datetime", clock)
        with Path("jobs").open("a") as jobs:
            print(json.dumps({"id": name, "messages": messages, "thinking_budget": 2}), file=jobs)
        assert cli("run", talker, "--batch", "jobs", "--out", "out").status == 0
        return json.loads(Path("out").read_text().splitlines()[-1])

    monkeypatch.setattr("k3tui.scheduler.state_cache.StateCache._pays", lambda *_: True)
    run("first", 1, [FIRST])
    second = run("second", 2, [FIRST, *LATER])
    assert "Current date: 2026-01-01" in model.tokenizer.decode(second["prompt_ids"])
    assert uncached(model, second["prompt_ids"], second["cached_tokens"]) == NEW


def test_a_session_keeps_its_date_and_pays_only_from_its_last_reply(model):
    store = SessionStore()
    conversation = Conversation(store.create(model.name), model, GB)
    conversation.import_job(finished(model, FIRST["content"], current_date="2020-01-02"))
    new = len(model.tokenizer.encode(NEW, allow_control=True))
    for turn in range(3):
        conversation.say("Sure?", conversation.setup)
        events = write_reply(conversation, Request(max_tokens=99, thinking_budget=2))
        last = conversation.session.path[-1]
        assert (last.reasoning, last.answer) == (REASONING, ANSWER)
        if turn:  # the imported turn had no State
            assert positions_in(events) == new + len(last.tokens) - 1
    path = store.read(conversation.session.id).path
    assert path[-1].setup.date == datetime(2020, 1, 2)
    text = model.tokenizer.decode(conversation.composer.ids(path))
    assert "Current date: 2020-01-02" in text and text.count("analysis<|message|>") == 1


@pytest.mark.parametrize(("setting", "stated"), [("default", "medium"), ("max", "high")])
def test_the_app_has_the_model_s_effort_unless_one_is_set(setting, stated, model):
    conversation = Conversation(SessionStore().create(model.name), model, GB)
    conversation.use_defaults(Settings(thinking=setting))
    conversation.say("Hi", conversation.setup)
    assert f"Reasoning: {stated}" in model.tokenizer.decode(conversation.session.path[0].prompt_ids)
