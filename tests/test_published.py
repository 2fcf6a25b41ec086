"""Published models, downloaded by k3tui, against transformers in float32."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import DATA, Outcome, positions_in, spawn
from writing import write_reply

from k3tui import Job, Message, Model, Notice, Sampling
from k3tui.request.request import Request
from k3tui.sessions.conversation import Conversation
from k3tui.sessions.store import SessionStore
from k3tui.sessions.turns import Setup
from k3tui.units import GB, MB

NAMES = ["smollm2", pytest.param("granite", marks=pytest.mark.slow)]


def case_of(name, number):
    return json.loads((DATA / "oracle" / name / "expected.json").read_text())["cases"][number]


@pytest.fixture
def model(smollm2):
    with Model(smollm2) as opened:
        yield opened


@pytest.mark.parametrize("number", range(3))
@pytest.mark.parametrize("name", NAMES)
def test_ids_logits_and_text(name, number, request):
    case = case_of(name, number)
    messages = [Message(**message) for message in case["messages"]]
    with Model(request.getfixturevalue(name)) as model:
        job = Job(model, messages, max_tokens=len(case["greedy_ids"]))
        outcome = Outcome(model, job=job, drafts=7)
    assert (job.prompt_ids, job.generated_ids) == (case["prompt_ids"], case["greedy_ids"])
    assert job.text == case["text"]
    last = outcome.logits[len(job.prompt_ids) - 1]
    assert np.abs(last - np.load(DATA / "oracle" / name / case["last_prompt_logits"])).max() < 1e-3


@pytest.mark.slow
def test_granite_has_the_same_bits_in_700_mb_as_with_everything_in_memory(granite):
    case = case_of("granite", 1)
    ids = ",".join(map(str, case["prompt_ids"]))
    flags = "--ids", ids, "--gen", 12, "--spec", 0, "--dump-all-logits", "logits.npy"
    process = spawn("run", granite, *flags, "--memory", "700MB", "--out", "result.json")
    _, err = process.communicate()
    assert process.returncode == 0, err
    result = json.loads(Path("result.json").read_text())
    assert result["peak_rss_bytes"] <= 700 * MB and result["sweeps"][-1]["bytes_read"] > 200 * MB

    with Model(granite) as model:
        outcome = Outcome(model, case["prompt_ids"], 12)
        plan = model.engine.plan
    assert plan.pinned_layers == 24 and plan.cached_experts == 24 * 32
    assert np.load("logits.npy").tobytes() == outcome.bits
    assert result["logits_hash"] == outcome.job.logits_hash


@pytest.mark.slow
@pytest.mark.parametrize("name", ["smollm2", "granite"])
def test_the_self_test_reproduces_its_known_answers(name, request, cli):
    status, out, _ = cli("selftest", request.getfixturevalue(name))
    assert status == 0 and "are of these weights" in out and out.count("\nok ") == 4


def test_each_turn_of_a_chat_computes_only_its_new_tokens(model):
    conversation = Conversation(SessionStore().create(model.name), model, GB)
    said = []
    for text, preset in (("Name a fruit.", "max"), ("Its colour?", "server"), ("Thanks!", "auto")):
        conversation.say(text, Setup(chat=True))
        request = Request((), 12, Sampling())
        events = write_reply(conversation, request, lambda *_, to=preset: model.set_budget(to))
        turn = conversation.session.path[-1]
        assert positions_in(events) <= len(turn.prompt_ids) + len(turn.tokens)
        assert not any(isinstance(event, Notice) for event in events)
        said.append(Message("user", text))
        whole = Outcome(model, job=Job(model, said, max_tokens=12)).job
        assert (whole.text, whole.generated_ids) == (turn.answer, turn.token_ids)
        said.append(Message("assistant", turn.answer))
    assert len(turn.prompt_ids) < 16
