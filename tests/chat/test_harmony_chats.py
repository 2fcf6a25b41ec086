"""Chats with a tiny gpt-oss, through the engine: what follow-ups cost, and which date they have."""

import json
from datetime import datetime
from pathlib import Path

import pytest
from harmony_models import talking_gpt_oss
from helpers import Outcome, positions_in
from serving import Served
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


def test_a_state_is_cut_back_to_its_reply_and_gives_the_bits_of_a_fresh_run(model):
    first = finished(model, FIRST["content"], current_date="2026-03-14")
    second = Outcome(model, "Sure?", 4, state=first.state, chat=Chat())
    assert uncached(model, second.job.prompt.ids, second.job.cached_tokens) == NEW
    whole = [Message(**message) for message in (FIRST, *LATER)]
    fresh = Outcome(model, whole, 4, current_date="2026-03-14")
    assert second.job.ids == fresh.job.ids
    assert second.bits and fresh.bits.endswith(second.bits)


@pytest.mark.slow
def test_reasoning_stays_until_its_calls_have_led_to_an_answer(model):
    asked = [Message(**FIRST), Message("assistant", "", "Look.")]
    call = finished(model, asked, tools=TOOLS, tool_choice="required", thinking_budget=0)
    assert [found[:2] for found in call.tool_calls] == [("clock", "{}")]
    answer = finished(model, [Message("tool", "9")], tools=TOOLS, state=call.state)
    assert "Look." in model.tokenizer.decode(answer.ids[: answer.cached_tokens])
    later = finished(model, "Sure?", tools=TOOLS, state=answer.state)
    assert "Look." not in model.tokenizer.decode(later.ids)
    assert later.cached_tokens == call.prompt.reply_start


@pytest.mark.slow
def test_run_goes_on_from_a_saved_state_with_its_date_and_effort(talker, model, result):
    flags = [talker, "--chat", "--thinking-budget", 2, "--prompt"]
    first = result(
        *flags, FIRST["content"], "--current-date", "2020-01-02", "--save-state", "first.state"
    )
    found = result(*flags, "Sure?", "--load-state", "first.state")
    assert found["chat"] == {"thinking": True, "effort": "medium"}
    assert model.tokenizer.decode(found["prompt_ids"]) == NEW
    assert found["cached_tokens"] == len(first["prompt_ids"]) + 1


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
def test_the_server_writes_only_a_given_date_and_reuses_earlier_turns(talker, model):
    always = "import k3tui; k3tui.StateCache._pays = lambda *_: True"
    with Served(talker, prelude=always) as served:

        def ask(*messages):
            create = served.client.chat.completions.create
            return create(model="any", messages=messages, extra_body={"thinking_budget": 2})

        def prompt_ids(**fields):
            body = {"messages": [FIRST], **fields}
            return served.http.post("/tokenize", json=body).json()["tokens"]

        first = ask(FIRST)
        assert first.choices[0].message.content == ANSWER
        cached = ask(FIRST, *LATER).usage.prompt_tokens_details.cached_tokens
        assert cached == (first.usage.prompt_tokens + 1) // 32 * 32  # it shares whole blocks
        assert first.usage.prompt_tokens == len(prompt_ids())
        assert "Current date" not in model.tokenizer.decode(prompt_ids())
        dated = prompt_ids(current_date="2026-03-14")
        assert "Current date: 2026-03-14\n" in model.tokenizer.decode(dated)
