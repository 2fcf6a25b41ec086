"""Sessions, branches and saved states, with the positions that each costs counted."""

import pytest
from helpers import DEMO, K3, Outcome, positions_in
from writing import write_reply

from k3tui import Job, Message, Model, Notice, Sampling
from k3tui.errors import K3Error, UsageError
from k3tui.request.request import Request
from k3tui.sessions.conversation import Conversation
from k3tui.sessions.costs import message_cost, reencode_cost
from k3tui.sessions.store import SessionStore
from k3tui.sessions.turns import Setup
from k3tui.units import GB

PLAIN, CHAT = Setup(), Setup(chat=True, thinking="low")
SAMPLING = Sampling(0.6)


class Talk:
    def __init__(self, model, session=None, cap=GB):
        self.store = SessionStore()
        self.session = self.store.open(session) if session else self.store.create(model.name)
        self.model, self.conversation = model, Conversation(self.session, model, cap)

    def reply(self, tokens=6, on_event=lambda *_: None, **asked):
        """The positions that it computed."""
        self.events = write_reply(
            self.conversation, Request((), tokens, SAMPLING, **asked), on_event
        )
        self.notices = " ".join(event.text for event in self.events if isinstance(event, Notice))
        return positions_in(self.events)

    def say(self, text, setup=PLAIN, tokens=6, **options):
        self.conversation.say(text, setup, 1, **options)
        return self.reply(tokens)

    def restart(self, model=None):
        self.session.release()
        self.conversation.cache.warm = None
        return Talk(model or self.model, self.session.id)

    @property
    def ids(self):
        return self.conversation.composer.ids(self.session.path)

    @property
    def typed(self):
        return len(self.session.path[-1].prompt_ids)

    def assert_exact(self):
        """Its logits are those of one uninterrupted run over the same ids."""
        state = self.conversation.cache.warm
        assert state.ids[: state.computed] == self.ids[: state.computed]
        whole = Outcome(self.model, self.ids[: state.computed], 0)
        assert state.logits.tobytes() == whole.logits[-1].tobytes()


@pytest.fixture
def talk(demo):
    talk = Talk(demo)
    assert talk.say("Once upon a time") == talk.typed + 5
    return talk


def states(talk):
    return sorted(talk.session.folder.glob("*.state"), key=lambda p: int(p.name.split("-")[0]))


def test_a_follow_up_costs_what_was_said(talk):
    cost = message_cost(talk.conversation, " The end of", PLAIN)
    assert (cost.new, cost.reused) == (4, len(talk.ids) - 1)
    assert talk.say(" The end of") == cost.new + 5
    talk.assert_exact()


def test_a_restart_recomputes_nothing(talk):
    again = talk.restart()
    assert again.reply() == 6 and not again.notices
    again.assert_exact()


def test_a_preset_switch_recomputes_nothing(talk):
    assert talk.reply(on_event=lambda *_: talk.model.set_budget("ultra")) == 6
    talk.assert_exact()


def test_a_retry_reuses_the_prompt_and_keeps_the_old_branch(talk):
    talk.say(" Then")
    old = talk.session.path[-1]
    talk.conversation.retry(old)
    assert talk.reply() == 5 and not talk.notices
    talk.assert_exact()
    assert talk.session.path[-1].seed != old.seed and talk.session.path[-1].branch == "2/2"
    talk.session.follow(old.id)
    assert talk.session.path[-1].tokens == old.tokens
    assert talk.reply() == 6


def test_an_edit_starts_from_the_turn_before(talk):
    talk.say(" Then")
    talk.say(" And")
    assert talk.say(" But the fox", instead_of=talk.session.path[1]) == 1 + talk.typed + 5
    assert [turn.branch for turn in talk.session.path] == ["", "2/2"]
    talk.assert_exact()


def test_going_on_from_an_earlier_turn_leaves_later_ones_their_context(talk):
    talk.say(" Then")
    before, head = talk.ids, talk.session.path[-1]
    talk.session.go_to(talk.session.path[0].id)
    assert talk.reply() == 6
    talk.session.follow(head.id)
    assert talk.ids == before


def test_continuing_from_an_alternative(talk):
    (turn,) = talk.session.path
    score = turn.tokens[3].score
    assert len(score.alternatives) == 5 and 0 < score.probability <= 1
    other = next(id_ for id_, _ in score.alternatives if id_ != score.id)
    talk.conversation.branch_at_token(turn, 3, other)
    assert talk.reply(2) == 4 + 1
    assert talk.ids[:-2] == [*turn.prompt_ids, *(token.id for token in turn.tokens[:3]), other]
    talk.assert_exact()


def test_a_stop_in_a_prompt_resumes_after_a_restart(demo, lockstep):
    talk = Talk(demo)
    talk.conversation.say("The king had a daughter. " * 60, PLAIN)
    assert talk.reply(on_event=lambda e, stop: getattr(e, "layer", 0) > 2 and stop.set()) == 0
    step, again, layers = talk.conversation.cache.warm.suspended.step, talk.restart(), []
    again.reply(1, lambda event, _: layers.append(getattr(event, "layer", 99)))
    assert step > 4 and min(layers) >= (step - 1) // 2 and not again.notices
    assert len(states(again)) == 1
    again.assert_exact()


@pytest.mark.parametrize("trouble", ["damaged", "missing", "all missing"])
def test_it_replays_from_the_nearest_good_state_and_says_so(trouble, talk):
    first, last = states(talk)
    last.write_bytes(last.read_bytes()[:-1] + b"!")
    for path in {"damaged": [], "missing": [last], "all missing": [first, last]}[trouble]:
        path.unlink()
    again, replayed = talk.restart(), 6 + talk.typed * (trouble == "all missing")
    assert again.reply(1) == replayed
    assert f"Replaying {replayed} positions" in again.notices
    assert ("is damaged" in again.notices) == (trouble == "damaged")
    again.assert_exact()


def test_another_models_states_are_passed_over(talk):
    with Model(DEMO, layers=12) as other:
        again = talk.restart(other)
        assert message_cost(again.conversation, "", PLAIN).reused == 0
        assert again.reply(1) == len(again.ids) - 1
        assert "from the start" in again.notices
        again.assert_exact()


def test_states_have_a_cap_and_text_has_none(demo):
    talk = Talk(demo, cap=700_000)
    for _ in range(4):
        talk.say(" And so")
    assert 0 < sum(path.stat().st_size for path in states(talk)) <= 710_000
    again = talk.restart()
    assert again.ids == talk.ids and again.reply(1) == 1


def test_a_full_disk_keeps_every_token_that_was_shown(talk):
    database = talk.store._database
    database.query(f"PRAGMA max_page_count = {database.query('PRAGMA page_count')[0][0] + 1}")
    with pytest.raises(K3Error, match="disk is full"):
        talk.reply(300)
    shown, stored = talk.session.path[0], SessionStore().read(talk.session.id).path[0]
    assert len(shown.token_ids) > 6 and (stored.token_ids, stored.answer) == (
        shown.token_ids,
        shown.answer,
    )
    database.query("PRAGMA max_page_count = 1000000")
    talk.reply()
    talk.assert_exact()


def test_a_state_that_cannot_be_saved_costs_no_text(talk, monkeypatch):
    monkeypatch.setattr("k3tui.scheduler.state_cache.free_space", lambda _: 0)
    talk.reply()
    assert "The text is safe" in talk.notices and len(talk.session.path[0].tokens) == 12


def test_a_second_instance_gets_a_copy(talk):
    other = Talk(talk.model, talk.session.id)
    assert other.session.id != talk.session.id and other.ids == talk.ids
    assert other.reply(3) == 3 and talk.reply(5) == 5
    assert [summary.tokens for summary in SessionStore().summaries()] == [11, 9]
    with pytest.raises(UsageError, match="open in another"):
        other.store.delete(other.store.read(talk.session.id))


def test_a_chat_has_the_ids_of_the_whole_chat_encoded_at_once(demo):
    talk, setup = Talk(demo), Setup(True, "Be brief.", "low")
    talk.say("Tell me a tale about a fox.", setup, tokens=300)
    first = talk.session.path[0]
    assert first.finish == "stop" and first.reasoning and first.answer
    assert talk.say("<|end_of_msg|>", setup, tokens=1) == talk.typed
    messages = [
        ("system", "Be brief."),
        ("user", first.prompt),
        ("assistant", first.answer, first.reasoning),
        ("user", "<|end_of_msg|>"),
    ]
    expected = Job(demo, [Message(*m) for m in messages], chat=setup.chat_options).ids
    assert demo.tokenizer.decode(talk.ids[:-1]) == demo.tokenizer.decode(expected)
    assert talk.ids.count(demo.tokenizer.control("<|end_of_msg|>")) == 5
    talk.assert_exact()


def test_a_new_setup_is_a_new_branch_with_the_same_words(demo):
    talk, silent = Talk(demo), Setup(True, thinking="off")
    talk.say("Tell me a tale about a fox.", CHAT, tokens=300)
    (old,) = talk.session.path
    assert reencode_cost(talk.conversation, silent).reused == 0
    for setup in (silent, CHAT):
        talk.conversation.reencode(setup)
        (new,) = talk.session.path
        assert (new.answer, new.reasoning) == (old.answer, "")
        assert ("<|open|>think" in demo.tokenizer.decode(talk.ids)) == (setup == CHAT)
    assert new.branch == "3/3"


def test_text_that_may_begin_a_stop_string_is_stored_once_that_is_known(demo):
    def answer(*stop):
        talk = Talk(demo)
        talk.conversation.say("The miller had", PLAIN, 1)
        talk.reply(12, stop=stop)
        turn = SessionStore().read(talk.session.id).path[0]
        assert turn.answer == talk.session.path[0].answer
        return turn.answer, turn.finish

    whole, _ = answer()
    assert answer(whole[9:18]) == (whole[:9], "stop")
    assert answer(whole[9:18] + "!", whole[-6:] + "!") == (whole, "length")


def test_a_stopped_sweep_is_not_counted_as_reused(demo, lockstep):
    talk = Talk(demo)
    talk.conversation.say("The king had a daughter. " * 60, PLAIN)
    talk.reply(on_event=lambda event, stop: getattr(event, "layer", 0) > 2 and stop.set())
    cost = message_cost(talk.restart().conversation, "", PLAIN)
    assert (cost.new, cost.reused) == (talk.typed, 0)


def test_a_model_without_a_tokenizer_takes_ids():
    with Model(K3) as model:
        talk = Talk(model)
        talk.say("1, 2 3", tokens=2)
        assert talk.session.path[0].answer.split() == list(map(str, talk.ids[3:]))
        with pytest.raises(UsageError, match="type token ids"):
            talk.say("hello")
