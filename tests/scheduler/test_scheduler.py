"""Jobs that join, leave, stop and wait for memory, each held to what it gets alone."""

import gc
import threading
import weakref
from dataclasses import replace
from itertools import islice

import pytest
from helpers import K3, LINEAR, PROMPT, Outcome, cases, positions_in, watch_logits

from k3tui import (
    Budget,
    Finished,
    Job,
    K3Error,
    Message,
    Model,
    Progress,
    Prompted,
    Sampling,
    Scheduler,
    Sweep,
    Token,
    generate,
    machine,
    score,
)
from k3tui.engine.memory import BatchShape
from k3tui.errors import BudgetError, StateError
from k3tui.generation.events import Started
from k3tui.scheduler import batching, queue, speculative
from k3tui.units import MB
from tools.proposals import proposing_from

LONG = cases(K3)[2][0]
PROMPTS = [LONG, PROMPT, [7], [*LONG[:40], 1, 2], LONG[:40], [*LONG[:60], 9], PROMPT]


def jobs_for(model, **options):
    return [
        Job(model, ids, max_tokens=2 * n, sampling=Sampling(n % 2, seed=n), stop_ids=(), **options)
        for n, ids in enumerate(PROMPTS)
    ]


def outcome(job):
    scores = job.prompt_scores, job.generated_scores
    return job.generated_ids, job.logits_hash, scores, job.finish_reason


def alone(jobs):
    for job in jobs:
        list(generate(job, drafts=0))
    return list(map(outcome, jobs))


@pytest.mark.parametrize("capacity", [1, 2, 3, 64])
@pytest.mark.parametrize("chunk", [None, 5])
def test_a_batch_equals_each_job_alone(capacity, chunk, k3, monkeypatch):
    expected = alone(jobs_for(k3, logprobs=2))
    monkeypatch.setattr(queue, "best_capacity", lambda *_: capacity)
    jobs = jobs_for(k3, logprobs=2)
    finished = [event.job for event in generate(jobs, chunk=chunk) if isinstance(event, Finished)]
    assert list(map(outcome, jobs)) == expected
    assert len(finished) == len(jobs) and not any(job.state for job in jobs)


def test_every_logit_byte_is_the_same_in_a_batch(k3):
    jobs, rows = jobs_for(k3), [[] for _ in PROMPTS]
    for job, kept in zip(jobs, rows, strict=True):
        watch_logits(job, kept.extend)
    list(generate(jobs))
    assert [b"".join(kept) for kept in rows] == [Outcome(k3, job=job).bits for job in jobs_for(k3)]


def test_jobs_share_sweeps_and_a_prefix_is_computed_once():
    with Model(K3, budget="ultra") as model:
        jobs = [Job(model, [*LONG, n], max_tokens=5, stop_ids=()) for n in range(8)]
        events = list(generate(jobs))
        trunk_reads = model.engine.status().counters.trunk_bytes / model.engine.trunk.size
    assert positions_in(events) == len(LONG) + 8 * 5
    assert sum(isinstance(event, Sweep) for event in events) == 6 and trunk_reads < 7


def test_a_poor_trial_of_arithmetic_keeps_no_job_waiting(k3):
    k3.cost_model.rates.arithmetic /= 1000
    assert queue.best_capacity(k3, 5, 100) >= 5


def test_drafts_for_jobs_that_share_a_sweep(k3, monkeypatch):
    monkeypatch.setattr(speculative.Speculator, "_cost", lambda *_: 1)

    def three():
        return [Job(k3, [*PROMPT[n:], n], max_tokens=24, stop_ids=()) for n in range(3)]

    expected, jobs = alone(three()), three()
    pairs = zip(jobs, expected, strict=True)
    with proposing_from(*(job.prompt_ids + ids[:12] + [0] + ids[13:] for job, (ids, *_) in pairs)):
        sweeps = [event for event in generate(jobs) if isinstance(event, Sweep)]
    assert list(map(outcome, jobs)) == expected
    assert max(sweep.tokens for sweep in sweeps) > 8 and len(sweeps) < 16


def test_jobs_join_and_are_cancelled_from_another_thread(k3):
    expected, (first, *others) = alone(jobs_for(k3)), jobs_for(k3)
    endless = Job(k3, PROMPT, max_tokens=None, stop_ids=())
    scheduler, stop, ended = Scheduler(k3), threading.Event(), {}

    def pull():
        for event in scheduler.run(stop, wait=True):
            if isinstance(event, Finished):
                ended[event.job] = event.reason
            if len(ended) == len(PROMPTS):
                scheduler.cancel(endless)
            if endless in ended:
                stop.set()

    (thread := threading.Thread(target=pull)).start()
    for job in (endless, first, *others):
        scheduler.submit(job)
    thread.join(60)
    assert list(map(outcome, [first, *others])) == expected and ended[endless] == "interrupted"
    assert endless.generated_ids == Outcome(k3, tokens=len(endless.generated_ids)).ids


def test_a_long_prompt_takes_turns_with_a_reply(k3, lockstep, monkeypatch):
    turn = 1e-6  # seconds: less than any step, and what each sweep is said to have taken
    sweep = Model.sweep

    def brief(*arguments):
        return replace((yield from sweep(*arguments)), seconds=turn)

    monkeypatch.setattr(batching, "TURN_SECONDS", turn)
    monkeypatch.setattr(Model, "sweep", brief)
    monkeypatch.setattr(Model, "predict_seconds", lambda _, count, context=0: count)

    def two():
        return [
            Job(k3, ids, max_tokens=n, stop_ids=()) for ids, n in ((PROMPT, 40), (LONG * 10, 1))
        ]

    expected, (reply, prompt), scheduler = alone(two()), two(), Scheduler(k3, drafts=0)
    scheduler.submit(reply)
    meanwhile, widest = 0, 0
    for event in scheduler.run():
        if isinstance(event, Prompted) and event.job is reply:
            scheduler.submit(prompt)
        meanwhile += isinstance(event, Token) and bool(prompt.state and prompt.state.suspended)
        widest = max(widest, getattr(event, "positions", 0))
    assert [outcome(reply), outcome(prompt)] == expected
    assert meanwhile >= 5 and widest == len(LONG) * 10


def test_a_short_prompt_does_not_wait_for_a_far_longer_one(k3, lockstep, monkeypatch):
    monkeypatch.setattr(batching, "TURN_SECONDS", 1e-6)
    monkeypatch.setattr(Model, "predict_seconds", lambda _, count, context=0: count)

    def two():
        prompts = (LONG * 10, (LONG * 2)[::-1])
        return [Job(k3, ids, max_tokens=1, stop_ids=()) for ids in prompts]

    expected, (long, short), scheduler = alone(two()), two(), Scheduler(k3, drafts=0)
    scheduler.submit(long)
    arriving, meanwhile = [short], 0
    for event in scheduler.run():
        if isinstance(event, Progress) and arriving and event.fraction > 0:
            scheduler.submit(arriving.pop())
        if isinstance(event, Sweep):
            meanwhile += all(job.state and job.state.suspended for job in (long, short))
    assert [outcome(long), outcome(short)] == expected
    assert meanwhile >= 3


def test_closing_at_any_event_loses_none(demo):
    def some():
        asked = [("The king", 3), ("A red fox", 0), ("the king and the king and the king and", 9)]
        jobs = [Job(demo, text, max_tokens=count, logprobs=1) for text, count in asked]
        return [*jobs, Job(demo, "The miller had", max_tokens=9, stop=" deal")]

    def told(events, jobs):
        said = [e for e in events if isinstance(e, Token | Finished | Prompted)]
        return [[(type(e), getattr(e, "text", "")) for e in said if e.job is job] for job in jobs]

    whole = some()
    expected = told(list(generate(whole)), whole)
    for place in range(1, 9):
        jobs, events = some(), []
        while sum(isinstance(event, Finished) for event in events) < len(jobs):
            loop = generate(jobs)
            events += islice((event for event in loop if not isinstance(event, Started)), place)
            loop.close()
        assert list(map(outcome, jobs)) == list(map(outcome, whole))
        assert told(events, jobs) == expected


def test_a_stop_is_heard_while_rows_are_scored_and_costs_only_the_head(k3, tmp_path):
    ids, stop, rows = LONG * 4, threading.Event(), []
    job = Job(k3, ids, max_tokens=0, logprobs=3)
    watch_logits(job, lambda more: (rows.extend(more), len(rows) > 50 and stop.set()))
    list(generate(job, stop=stop))
    assert 50 < len(rows) < 80 and job.finish_reason == "interrupted"
    job.save(tmp_path / "state")
    again = Job.resume(k3, k3.load_state(tmp_path / "state"))
    assert again.state.suspended.step == 2 * k3.config.layers + 1
    assert len(rows) + len(Outcome(k3, job=again).logits) == len(ids)
    assert outcome(again) == outcome(score(k3, ids, 3))


def test_a_job_whose_state_went_to_another_is_refused(k3):
    state = k3.new_state()
    first, second = Job(k3, PROMPT, state=state), Job(k3, [5, 6], state=state, stop_ids=())
    with pytest.raises(StateError, match="another job"):
        list(generate(first))
    with pytest.raises(StateError, match="another job"):
        first.save("state")
    assert Outcome(k3, job=second).ids == Outcome(k3, [*PROMPT, 5, 6], 8).ids


def test_a_hook_that_fails_leaves_a_job_that_can_go_on(k3, baseline, monkeypatch):
    monkeypatch.setattr(speculative.Speculator, "_cost", lambda *_: 1)
    for fatal in range(1, 4):
        job, calls = Job(k3, PROMPT, max_tokens=6, stop_ids=()), iter(range(fatal, -1, -1))
        watch_logits(job, lambda _, left=calls: 1 / (next(left) - 1))
        with proposing_from(PROMPT + baseline.ids[:4]), pytest.raises(ZeroDivisionError):
            list(generate(job))
        watch_logits(job, None)
        list(generate(job))
        assert job.logits_hash == baseline.job.logits_hash


@pytest.fixture
def tight(monkeypatch):
    """Opens a model in which a State takes `size(context)`, with so much room beside the first."""
    monkeypatch.setattr(machine, "rss", lambda: 50 * MB)

    def open_model(size, room):
        monkeypatch.setattr("k3tui.engine.memory.state_bytes", lambda _, context: size(context))
        model = Model(K3)
        model.set_budget(Budget(model.engine.account.min_budget(BatchShape()) + room))
        return model

    return open_model


def test_a_budget_that_holds_one_state(k3, tight):
    expected = alone(jobs_for(k3))
    with tight(lambda context: 100 * MB + context, 20 * MB) as model:
        jobs = jobs_for(model)
        sweeps = [event for event in generate(jobs) if isinstance(event, Sweep)]
    assert list(map(outcome, jobs)) == expected
    assert all(sweep.tokens <= 1 + sweep.drafted for sweep in sweeps)


def test_jobs_that_outgrow_the_budget_are_preempted_and_lose_nothing(k3, tight, monkeypatch):
    def three(model):
        return [Job(model, [n] * 240, max_tokens=30, stop_ids=()) for n in range(3)]

    expected = alone(three(k3))
    monkeypatch.setattr(queue, "best_capacity", lambda *_: 3)
    with tight(lambda context: context + 200 * MB * (context > 256), 250 * MB) as model:
        jobs, events, preempted = three(model), [], set()
        for event in generate(jobs, drafts=0):
            events.append(event)
            preempted |= {job for job in jobs if job.generated and job.unfinished and not job.state}
    assert list(map(outcome, jobs)) == expected
    assert len(preempted) == 2 and positions_in(events) == 3 * (240 + 29)


def test_what_cannot_fit_is_refused_before_any_sweep():
    with Model(LINEAR) as model:
        model.set_budget(Budget(model.sizes().min_budget + 10 * MB))
        job = Job(model, [1] * 100_000, max_tokens=0, logprobs=100)
        with pytest.raises(BudgetError, match="context of 100,000 tokens"):
            next(generate(job))


def test_a_finished_job_is_let_go(k3):
    scheduler, jobs = Scheduler(k3), jobs_for(k3)
    scheduler.submit(*jobs)
    seen = list(map(weakref.ref, jobs))
    del jobs
    gc.disable()
    try:
        assert sum(isinstance(event, Finished) for event in scheduler.run()) == len(seen)
        assert not any(job() for job in seen)
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "call",
    [
        lambda m: Job(m, None),
        lambda m: Job("demo", "a"),
        lambda m: Job(m, [1, Message("user", "a")]),
        lambda m: Job(m, [1], max_tokens="3"),
        lambda m: Job(m, [1], state="file"),
        lambda m: Job(m, [1], sampling=0.7),
        lambda m: Job(m, [1], stop_ids="x"),
        lambda m: Job(m, [1], chat=True),
        lambda m: Job(m, [1], stop=[1]),
        lambda m: Job(m, [1], sampling=Sampling(logit_bias={256: 1})),
        lambda m: Job(m, [1]).samples(0),
        lambda m: Job.resume(m, "file"),
        lambda m: Job(m, [1], state=m.new_state()).save(None),
        lambda m: Sampling("0.7"),
        lambda m: Model(None),
        lambda m: Model(K3, threads="2"),
        lambda m: Model(K3, layers=1.5),
        lambda m: Model(K3, pack=None),
        lambda m: m.load_state(3),
        lambda m: m.save_state("state", "file"),
        lambda m: list(generate("a")),
        lambda m: list(generate(Job(m, [1]), chunk="2")),
        lambda m: list(generate(Job(m, [1]), stop=True)),
        lambda m: list(generate(Job(m, [1]), cache=True)),
    ],
)
def test_an_argument_of_the_wrong_type_is_explained(call, k3):
    with pytest.raises(K3Error):
        call(k3)


def test_any_iterable_of_ids_will_do(k3, baseline):
    job = Job(k3, iter(PROMPT), max_tokens=6, stop_ids=range(0))
    assert Outcome(k3, job=job).ids == baseline.ids
