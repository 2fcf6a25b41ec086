"""The State cache changes the time, and never the answer."""

import json
import shutil
import threading

import pytest
from helpers import DATA, DEMO, K3, LINEAR, positions_in

from k3tui import Job, Model, Notice, Scheduler, StateCache, generate

SYSTEM = "The king had three sons, and the youngest was the wisest of them all. " * 6
IDS = [(7 * n + 3) % 200 for n in range(120)]


def chat(prompt, *more):
    return (DEMO, "--chat", "--system", SYSTEM, "--prompt", prompt, "--gen", 3, "--spec", 0, *more)


def entries(home):
    return sorted(home.glob("data/states/*/*.state"))


def run(model, ids, cache, tokens=2, living=False):
    job = Job(model, ids, max_tokens=tokens, stop_ids=())
    scheduler = Scheduler(model, cache=cache, drafts=0)
    scheduler.submit(job)
    job.events = list(generate(job, cache=cache, drafts=0) if living else scheduler.run())
    return job


def test_a_second_run_pays_only_for_what_differs(result, cli):
    first, second = result(*chat("A fox?")), result(*chat("Who found the ring?"))
    assert first["cached_tokens"] == 0 and len(first["sweeps"]) == 3
    new = len(second["prompt_ids"]) - second["cached_tokens"]
    assert second["sweeps"][0]["positions"] == new < 32
    fresh = result(*chat("Who found the ring?", "--no-cache"))
    assert fresh["cached_tokens"] == 0 and fresh["logits_hash"] == second["logits_hash"]
    assert f"Reusing {second['cached_tokens']} tokens" in cli("run", *chat("And then?")).err


def test_a_batch_and_a_session_share_it_with_run(result, cli, tmp_path):
    result(*chat("A fox?", "--session", "fox"))
    lines = [json.dumps({"prompt": text}) for text in ("One?", "Two?")]
    (tmp_path / "jobs").write_text("\n".join(lines))
    ended = cli("run", DEMO, "--batch", "jobs", "--chat", "--system", SYSTEM, "--gen", 1)
    assert result(*chat("Three?"))["cached_tokens"] > 100
    assert [json.loads(line)["cached_tokens"] > 100 for line in ended.out.splitlines()] == [
        True
    ] * 2


def test_no_cache_and_the_api_leave_nothing(result, k3, home):
    result(*chat("A fox?", "--no-cache"))
    run(k3, IDS, None)
    assert not entries(home)


def test_scores_and_dumps_skip_no_position(result):
    result(*chat("A fox?"))
    for more in (("--logprobs", 0), ("--dump-all-logits", "all.npy")):
        assert result(*chat("A fox?", *more))["cached_tokens"] == 0


def test_a_cached_state_brings_no_seed(k3):
    first, second = (run(k3, IDS, StateCache(k3)) for _ in range(2))
    assert second.cached_tokens == len(IDS) and second.sampling.seed != first.sampling.seed


def test_another_model_s_states_are_not_counted(k3):
    run(k3, IDS, StateCache(k3))
    with Model(LINEAR) as other:
        assert StateCache(other).match_prefix(IDS).computed == 0
    assert StateCache(k3).match_prefix(IDS).computed == len(IDS)


def test_the_first_release_s_states_are_found_by_their_model_and_session_alone(home, k3):
    shutil.copytree(DATA / "c222531/home", home)
    session = home / "data/states/1"
    with Model(LINEAR) as model:
        ids = model.load_state(next(session.glob("13-*"))).ids
        assert StateCache(model).match_prefix(ids).computed == 0
        assert run(model, ids, StateCache(model, folder=session)).cached_tokens == 13
    assert StateCache(k3, folder=session).match_prefix(ids).computed == 0


def test_a_stopped_prompt_goes_on_in_the_next_run_but_is_not_called_reused(k3, home, lockstep):
    ids, stop = IDS * 10, threading.Event()
    for event in generate(Job(k3, ids), stop=stop, cache=StateCache(k3)):
        if getattr(event, "layer", 0) > 3:
            stop.set()
    del event
    match = StateCache(k3).match_prefix(ids)
    assert match.computed == 0 and len(ids) / 5 < match.progress < len(ids)
    assert run(k3, ids, StateCache(k3)).logits_hash == run(k3, ids, None).logits_hash
    assert [path.name.split("-")[:2] for path in entries(home)] == [["1200", "0"]]


def test_a_damaged_entry_costs_only_time_and_only_once(k3, home):
    expected = run(k3, IDS, StateCache(k3)).logits_hash
    (entry,) = entries(home)
    entry.write_bytes(entry.read_bytes()[:200_000] + b"!!!!" + entry.read_bytes()[200_004:])
    again = run(k3, IDS, StateCache(k3))
    assert (again.cached_tokens, again.logits_hash) == (0, expected)
    assert any("is damaged" in event.text for event in again.events if isinstance(event, Notice))
    assert run(k3, IDS, StateCache(k3)).cached_tokens == len(IDS)


def test_a_dense_model_is_cut_back_and_keeps_one_state_a_branch(home):
    with Model(DATA / "oracle/llama") as model:
        cache = StateCache(model)
        for ids, reused, kept in ((IDS[:60], 0, 1), (IDS, 60, 1), (IDS[:70] + [1] * 40, 70, 2)):
            job = run(model, ids, cache, 0)
            assert (job.cached_tokens, positions_in(job.events)) == (reused, len(ids) - reused)
            assert job.logits_hash == run(model, ids, None, 0).logits_hash
            assert len(entries(home)) == kept


def test_a_guess_at_another_clients_prompt_learns_nothing_token_by_token(monkeypatch):
    monkeypatch.setattr(Model, "predict_loading", lambda *_: 0)
    with Model(DATA / "oracle/llama") as model:
        cache = StateCache.for_server(model)
        run(model, IDS, cache, 0)
        for right in (65, 66, 95):
            for guess in (IDS[:right], [*IDS[:right], 1]):
                assert cache.match_prefix(guess).computed == 64
        wrong = run(model, [*IDS[:70], 1], cache)
        assert wrong.cached_tokens == 64
        assert wrong.logits_hash == run(model, [*IDS[:70], 1], None).logits_hash
        assert run(model, [*IDS, 1], cache).cached_tokens == len(IDS)


def test_clients_that_arrive_together_share_whole_blocks_or_whole_prompts(k3):
    jobs = [Job(k3, [*IDS[:45], last], max_tokens=0) for last in (1, 2, 2)]
    scheduler = Scheduler(k3, cache=StateCache.for_server(k3, cap=0))
    scheduler.submit(*jobs)
    assert positions_in(scheduler.run()) == 32 + 14 + 14


def test_one_off_entries_go_first_and_those_of_living_states_never(k3, home):
    def saved(first, folder=None, living=False):
        return run(k3, [first, *IDS], StateCache(k3, 800_000, folder), 0, living)

    def firsts():
        return sorted(k3.load_state(path).ids[0] for path in entries(home))

    session = home / "data/states/1"
    saved(1, session)
    living = saved(2, living=True)
    saved(3)
    saved(4)
    assert firsts() == [1, 2, 4]
    saved(5, session)
    assert firsts() == [1, 2, 5]
    living.events.clear()
    del living
    saved(6, session)
    saved(7)
    assert firsts() == [1, 5, 6]


@pytest.mark.parametrize("session", [("--session", "x"), ()])
def test_a_state_over_the_cap_is_mentioned(session, cli, home):
    (home / "config").mkdir(parents=True)
    (home / "config/config.toml").write_text('state_cap = "1 kB"')
    ended = cli("run", K3, "--ids", ",".join(map(str, IDS)), *session)
    assert ended.status == 0 and ended.err.count("state_cap, which is 1 kB") == 1
