"""Several models in one conversation, a full context, and the time by which a reply is due."""

import json
import time
from contextlib import closing
from dataclasses import replace

import pytest
from helpers import DEMO, copy_model, edit_config, positions_in
from parrot import write_parrot
from writing import write_reply

from k3tui import Job, Message, Model, Sampling
from k3tui.catalog.names import short_name
from k3tui.config import Settings
from k3tui.errors import ContextError, UsageError
from k3tui.request.request import Request
from k3tui.scheduler.progress import _Meter
from k3tui.sessions.context import ContextFullError
from k3tui.sessions.conversation import Conversation
from k3tui.sessions.costs import history_cost, message_cost, preview
from k3tui.sessions.deadline import parse_deadline
from k3tui.sessions.store import SessionStore
from k3tui.sessions.turns import Setup
from k3tui.units import GB

PLAIN, CHAT = Setup(), Setup(chat=True, thinking="low")


@pytest.fixture
def session():
    with closing(SessionStore()) as store:
        yield store.create("demo")


@pytest.fixture
def quick():
    with Model(write_parrot("quick", ["Yes", ", a fox.", "<|im_end|>"])) as model:
        yield model


@pytest.fixture
def short(tmp_path):
    """The demo, with a context of 96 tokens."""
    folder = copy_model(DEMO, tmp_path / "short")
    edit_config(folder, max_position_embeddings=96)
    with Model(folder) as model:
        yield model


def reply(conversation, tokens=4):
    """The positions that it computed."""
    return positions_in(write_reply(conversation, Request((), tokens, Sampling(0.6))))


def say(conversation, text, setup=CHAT, tokens=4):
    conversation.say(text, setup, 1)
    return reply(conversation, tokens)


def text_of(conversation):
    return conversation.model.tokenizer.decode(conversation.composer.ids(conversation.session.path))


def test_each_model_reads_the_other_s_turns_and_keeps_its_own_state(session, demo, quick, cli):
    slow, other = Conversation(session, demo, GB), Conversation(session, quick, GB)
    say(other, "Is it a fox?")
    assert history_cost(slow).reused == 0
    say(slow, "Tell me a tale about a fox.", tokens=300)
    first, tale = session.path
    messages = [("user", first.prompt), ("assistant", "Yes, a fox."), ("user", tale.prompt)]
    whole = Job(demo, [Message(*each) for each in messages], chat=CHAT.chat_options)
    assert tale.prompt_ids == whole.ids and tale.reasoning and tale.finish == "stop"
    computed = slow.composer.ids(session.path)

    say(other, "Was it good?")
    assert tale.answer in text_of(other) and tale.reasoning not in text_of(other)
    slow = Conversation(session, demo, GB)  # with only what is on the disk
    cost = message_cost(slow, "More.", CHAT)
    assert cost.reused >= len(computed) - 8 and say(slow, "More.", tokens=1) == cost.new
    assert session.path[-1].prompt_ids[: cost.reused] == computed[: cost.reused]
    assert "Was it good?" in text_of(slow)
    assert [turn.branch for turn in session.path] == [""] * 4

    turns = json.loads(cli("sessions", "export", 1, "--format", "json").out)["turns"]
    assert [turn["model"] for turn in turns] == [quick.name, demo.name] * 2
    assert [turn["usage"][0]["tokens"] for turn in turns] == [3, len(tale.tokens), 3, 1]
    speeds = [turn["usage"][0]["seconds_per_token"] for turn in turns]
    assert speeds[1] > 0 and speeds[3] is None  # a first token comes with the prefill
    assert f"quick, {short_name(demo.name)}" in cli("sessions", "list").out
    for form in ("text", "markdown"):
        assert "quick · 3 tokens · " in cli("sessions", "export", 1, "--format", form).out


def test_a_shared_vocabulary_does_not_carry_another_chat_format_over(session, quick):
    folder = copy_model(quick.checkpoint.folder, quick.checkpoint.folder.with_name("twin"))
    edit_config(folder, rms_norm_eps=1e-5)
    say(Conversation(session, quick, GB), "Is it a fox?")
    with Model(folder) as twin:
        conversation = Conversation(session, twin, GB)
        assert conversation.composer.vocabulary == session.path[0].vocabulary
        assert conversation.compose("Sure?", CHAT).kept == 0


def test_a_reply_that_another_model_goes_on_with_names_both(session, demo, quick):
    say(Conversation(session, demo, GB), "The miller had", PLAIN)
    (begun,) = session.path
    reply(Conversation(session, quick, GB), 1)
    (turn,) = SessionStore().read(session.id).path
    assert turn.answer.startswith(begun.answer) and turn.branch == "2/2"
    assert [(part.model, part.tokens) for part in turn.usage] == [(demo.name, 4), (quick.name, 1)]
    assert turn.byline.endswith(", then quick · 1 token")
    (summary,) = SessionStore().summaries()
    assert summary.size == "1 turn, 2 branches"


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("/data/models/ibm-granite--granite-3.1-1b-a400m-instruct", "granite"),
        ("/hub/models--HuggingFaceTB--SmolLM2-135M-Instruct/snapshots/12fd25f", "smollm2"),
        ("/hub/models--someone--Tuned-7B/snapshots/12fd25f", "Tuned-7B"),
        ("/mnt/k3", "k3"),
    ],
)
def test_short_names(name, shown):
    assert short_name(name) == shown


def test_a_full_context_goes_on_without_the_oldest_turns_only_if_allowed(session, short):
    conversation = Conversation(session, short, GB)
    with pytest.raises(ContextFullError, match=r"about \d+ tokens, of 96 that fit"):
        for number in range(99):
            say(conversation, f" King {number} had a daughter.", PLAIN)
    before = list(session.path)
    session.keep_settings({"drop_oldest": True})
    conversation.use_defaults(Settings())
    say(conversation, " The end of", PLAIN)
    last = session.path[-1]
    assert session.path[:-1] == before and f"without the first {last.dropped} turns" in last.byline
    kept = "".join(turn.prompt + turn.answer for turn in session.path[last.dropped :])
    assert text_of(conversation) == kept and 30 < len(last.prompt_ids) <= 50
    assert say(conversation, " it", PLAIN, 1) == 2  # so the next turn reads nothing again


def test_a_reply_that_fills_the_context_goes_on_without_the_oldest_turns(session, short):
    conversation = Conversation(session, short, GB)
    say(conversation, "The king had a daughter. " * 10, PLAIN)
    say(conversation, " Then", PLAIN, 99)
    full = session.path[-1]
    assert full.finish == "context"
    with pytest.raises(ContextFullError):
        reply(conversation)
    reply(conversation.dropping_oldest())
    assert session.path[-1].token_ids[:-4] == full.token_ids and session.path[-1].dropped == 1


def test_what_can_never_fit_is_refused_with_its_size(session, short):
    conversation = Conversation(session, short, GB).dropping_oldest()
    text = "The king had a daughter. " * 1000
    size = len(short.tokenizer.encode(text))
    with pytest.raises(ContextError, match=f"{size:,} tokens, of 96 that fit in short"):
        preview(conversation, text)


def test_a_state_that_the_budget_cannot_hold_is_refused_too(session, demo, monkeypatch):
    conversation = Conversation(session, demo, GB)
    monkeypatch.setattr("k3tui.engine.memory.state_bytes", lambda _, length: length * GB)
    with pytest.raises(ContextError, match="Too long for the memory: 4 tokens need"):
        conversation.say("Once upon a time", PLAIN)


def test_a_queued_prompt_that_cannot_fit_is_kept_and_the_next_runs(session, short):
    conversation = Conversation(session, short, GB)
    for text in ("fox " * 200, "Once"):
        session.enqueue(text, "")
        conversation.request_queued()
    stored = SessionStore().read(session.id)
    assert [turn.prompt for turn in stored.pending_replies] == ["Once"] and not stored.queue
    stored.cancel_all()
    (refused,) = SessionStore().read(session.id).refused
    assert refused.text == "fox " * 200 and "of 96 that fit" in refused.refusal


@pytest.mark.parametrize(
    ("hours", "queued", "reasoned"),
    [(1, 0, range(1, 5)), (30, 0, range(20, 24)), (30, 1, range(1, 5))],
    ids=["for the time", "for the token limit", "for the next prompt's share"],
)
def test_a_deadline_ends_the_reasoning(hours, queued, reasoned, session, monkeypatch):
    """A token takes an hour, and 20 are kept for the answer."""
    monkeypatch.setattr(_Meter, "seconds_per_token", lambda _: 3600)
    thoughts = [f" thought{number}" for number in range(60)]
    folder = write_parrot("thinker", ["<think>", *thoughts, "</think>", "Yes.", "<|im_end|>"])
    with Model(folder) as model:
        conversation = Conversation(session, model, GB)
        conversation.say("Is it a fox?", replace(CHAT, thinking="max"))
        session.keep_deadline(time.time() + hours * 3600)
        for _ in range(queued):
            session.enqueue("And now?", "")
        session.reload()  # as another process would
        reply(conversation, 40)
        closed = session.path[0].token_ids.index(model.tokenizer.control("</think>"))
    assert closed in reasoned
    assert session.deadline is None or queued


def test_a_deadline_that_has_passed_binds_pending_work_and_no_later_work(session):
    session.enqueue("Once", "")
    session.keep_deadline(1)
    assert SessionStore().read(session.id).deadline == 1
    session.cancel_all()
    session.enqueue("Again", "")
    assert SessionStore().read(session.id).deadline is None


def test_deadlines_as_people_type_them():
    assert time.localtime(parse_deadline("7am"))[3:5] == (7, 0)
    assert 0 < parse_deadline("07:00") - time.time() <= 25 * 3600
    assert parse_deadline("1h30m") == pytest.approx(time.time() + 5400, abs=600)
    for text in ("7", "25:00", "soon", "9999999d"):
        with pytest.raises(UsageError, match="is not a time"):
            parse_deadline(text)
