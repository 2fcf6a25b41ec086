"""What release c222531 stored opens, and goes on to the same bits."""

import json
import shutil

import pytest
from helpers import DATA, DEMO, K3, LINEAR, Outcome, positions_in
from writing import write_reply

from k3tui import Job, Model, Notice, Sampling
from k3tui.config import load_settings
from k3tui.request.request import Request
from k3tui.sessions.conversation import Conversation
from k3tui.sessions.store import SessionStore
from k3tui.units import GB

RELEASE = DATA / "c222531"
EXPECTED = json.loads((RELEASE / "expected.json").read_text())
ORACLES = {"k3": K3, "kimi-linear": LINEAR, "demo": DEMO}


@pytest.fixture
def linear():
    with Model(LINEAR) as model:
        yield model


@pytest.fixture
def released_home(home):
    return shutil.copytree(RELEASE / "home", home)


def assert_as_released(job, expected):
    assert (job.generated_ids, job.logits_hash) == (expected["ids"], expected["logits_hash"])


@pytest.mark.parametrize("name", ORACLES)
def test_fingerprints_draws_and_bits(name):
    expected = EXPECTED["oracles"][name]
    with Model(ORACLES[name], layers=2) as model:
        assert model.fingerprint == expected["fingerprint_of_2_layers"]
    with Model(ORACLES[name]) as model:
        assert model.fingerprint == expected["fingerprint"]
        assert (model.tokenizer and model.tokenizer.digest) == expected.get("vocabulary")
        for run in expected["runs"]:
            sampling = Sampling(**run["sampling"])
            assert_as_released(Outcome(model, tokens=24, sampling=sampling, drafts=7).job, run)


def test_a_finished_state_takes_a_follow_up(linear):
    state = linear.load_state(RELEASE / "finished.state")
    outcome = Outcome(linear, [5, 6], sampling=Sampling(0.8), state=state)
    assert_as_released(outcome.job, EXPECTED["finished.state"])
    assert outcome.positions == 1 + 2 + 5


def test_a_suspended_state_goes_on_from_its_step(linear):
    expected, state = EXPECTED["suspended.state"], linear.load_state(RELEASE / "suspended.state")
    assert state.suspended.step == expected["step"]
    state.ids[0] += 1  # would change every bit, if the first steps were computed again
    outcome = Outcome(linear, job=Job.resume(linear, state))
    assert_as_released(outcome.job, expected)
    assert outcome.job.perplexity == pytest.approx(expected["perplexity"], rel=1e-6)


def reply(conversation):
    """The positions that five more tokens cost."""
    events = write_reply(conversation, Request((), 5, Sampling(0.6)))
    assert not [event for event in events if isinstance(event, Notice)]
    return positions_in(events)


def test_both_branches_of_a_session_go_on_from_their_states(released_home, linear):
    session = SessionStore().open(1)
    assert session.draft == "7 7"
    for head, expected in zip((2, 3), EXPECTED["sessions"]["branches"], strict=True):
        session.go_to(head)
        assert reply(Conversation(session, linear, GB)) == 5
        assert [token.id for token in session.path[-1].tokens] == expected


def test_a_chat_session_takes_another_turn(released_home, demo):
    session, expected = SessionStore().open(2), EXPECTED["sessions"]["chat"]
    conversation = Conversation(session, demo, GB)
    conversation.say("More.", session.path[0].setup)
    assert session.path[-1].prompt_ids == expected["prompt_ids"]
    assert reply(conversation) == 1 + len(expected["prompt_ids"]) + 4
    assert [token.id for token in session.path[-1].tokens] == expected["ids"]


def test_settings(released_home):
    settings = load_settings()
    assert (settings.preset_for("demo"), settings.preset_for("other")) == ("laptop", "auto")
    assert (settings.get("temperature"), settings.mode) == (0.7, "chat")
    assert (settings.system, settings.state_cap, settings.bell) == ("Be brief.", "2 GB", False)


def test_a_pack():
    with Model(LINEAR, layers=1, pack=RELEASE / "pack") as model:
        assert_as_released(Outcome(model, tokens=8).job, EXPECTED["pack"])


def test_a_half_finished_batch_computes_only_the_rest(cli, tmp_path):
    shutil.copytree(RELEASE / "batch", tmp_path, dirs_exist_ok=True)
    ended = cli("run", LINEAR, "--batch", "jobs.jsonl", "--ignore-eos", "--out", "results.jsonl")
    assert "2 jobs and 24 tokens" in ended.err
    results = map(json.loads, (tmp_path / "results.jsonl").read_text().splitlines())
    assert EXPECTED["batch"] == {
        str(result["id"]): {"ids": result["generated_ids"], "logits_hash": result["logits_hash"]}
        for result in results
    }
