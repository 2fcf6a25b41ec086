"""Qwen3.5's State cannot be rewound, and its template drops earlier reasoning from the prompt."""

import json

import pytest
from helpers import QWEN35, Outcome, copy_model, positions_in
from parrot import write_parrot
from serving import Served
from writing import write_reply

from k3tui import Chat, Job, Message, Model, Sampling, Scheduler, StateCache
from k3tui.request.prompt import default_stop_ids
from k3tui.request.request import Request
from k3tui.sessions.conversation import Conversation
from k3tui.sessions.store import SessionStore
from k3tui.sessions.turns import Setup
from k3tui.units import GB

QUESTIONS = [f"Question {number}: {'when is high tide? ' * 10}" for number in range(3)]
SHORT_REPLY = {"max_tokens": 12, "thinking_budget": 4}
OPENING = "<|im_start|>assistant\n<think>\n"


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """The oracle, with bytes for a vocabulary. Markers take the ids of some that UTF-8 lacks."""
    root = tmp_path_factory.mktemp("hybrid")
    parrot = write_parrot(root / "parrot", ["H"], template="function-tags.jinja")
    described = json.loads((parrot / "tokenizer.json").read_text())
    vocabulary = described["model"]["vocab"]
    described["model"]["vocab"] = {piece: id_ for piece, id_ in vocabulary.items() if id_ < 249}
    end_of_text, start, *others = described["added_tokens"]
    in_order = [start, end_of_text, *others]  # the config's one stop id is 250
    described["added_tokens"] = [each | {"id": id_} for id_, each in enumerate(in_order, 249)]
    folder = copy_model(QWEN35, root / "model")
    (folder / "tokenizer.json").write_text(json.dumps(described))
    (folder / "tokenizer_config.json").write_text((parrot / "tokenizer_config.json").read_text())
    return folder


@pytest.fixture
def model(hybrid):
    with Model(hybrid) as opened:
        assert not opened.rewinds
        yield opened


@pytest.fixture(autouse=True)
def loading_is_free(monkeypatch):
    """A model this small might be quicker to compute than its State is to load."""
    monkeypatch.setattr(Model, "predict_loading", lambda *_: 0)


def before_opening(model, prompt_length):
    return prompt_length - len(model.tokenizer.encode(OPENING, allow_control=True))


def test_both_end_tokens_stop_a_reply(model):
    ends = map(model.tokenizer.control, ["<|im_end|>", "<|endoftext|>"])
    assert default_stop_ids(model, Chat()) == set(ends)


def test_a_session_computes_only_from_its_last_reply_on(model):
    conversation = Conversation(SessionStore().create(model.name), model, GB)
    said = []
    reusable = 0
    for question in QUESTIONS:
        conversation.say(question, Setup(chat=True), 1)
        events = write_reply(conversation, Request(sampling=Sampling(), **SHORT_REPLY))
        turn = conversation.session.path[-1]
        said.append(Message("user", question))
        whole = Outcome(model, job=Job(model, said, **SHORT_REPLY)).job
        assert turn.reasoning and turn.token_ids == whole.generated_ids
        assert positions_in(events) < len(whole.ids) - reusable
        reusable = before_opening(model, len(whole.prompt))
        said.append(Message("assistant", turn.answer, turn.reasoning))


def test_a_loaded_state_goes_on_from_the_cache_with_the_same_bits(hybrid, model, result):
    flags = [hybrid, "--chat", "--gen", 12, "--thinking-budget", 4, "--save-state", "chat.state"]
    loading = []
    said = []
    reusable = 0
    for question in QUESTIONS:
        ran = result(*flags, *loading, "--prompt", question)
        assert ran["cached_tokens"] == reusable
        said.append(Message("user", question))
        whole = Outcome(model, job=Job(model, said, **SHORT_REPLY)).job
        assert (ran["full_ids"], ran["logits_hash"]) == (whole.ids, whole.logits_hash)
        loading = ["--load-state", "chat.state"]
        reusable = before_opening(model, len(whole.prompt))
        said.append(Message("assistant", whole.text, whole.reasoning))


def test_a_chat_that_came_whole_amid_its_calls_is_cached_up_to_its_question(model):
    def finished(messages):
        job = Job(model, messages, max_tokens=1)
        scheduler = Scheduler(model, cache=StateCache(model))
        scheduler.submit(job)
        list(scheduler.run())
        return job

    asked = [Message("user", QUESTIONS[0])]
    called = [Message("assistant", "", "Hm.", tool_calls=[("tide", "{}")]), Message("tool", "9")]
    finished([*asked, *called])
    later = finished([*asked, *called, Message("assistant", "At nine."), Message("user", "So?")])
    assert later.cached_tokens == before_opening(model, len(Job(model, asked).prompt))


@pytest.mark.slow
def test_the_server_computes_only_from_the_last_reply_on(hybrid, model):
    messages = []
    reusable = 0
    with Served(hybrid, prelude="k3tui.Model.predict_loading = lambda *_: 0") as served:
        for question in QUESTIONS:
            messages.append({"role": "user", "content": question})
            answer = served.client.chat.completions.create(
                model="any", messages=messages, temperature=0, extra_body=SHORT_REPLY
            )
            assert answer.usage.prompt_tokens_details.cached_tokens == reusable
            reusable = before_opening(model, answer.usage.prompt_tokens)
            messages.append(answer.choices[0].message.model_dump(exclude_none=True))
            served.wait_until_idle()
