"""Nothing but the weights and the ids may change one bit of the logits."""

import random
import threading
import time

import pytest
from helpers import (
    GPT_OSS,
    K3,
    K31,
    LINEAR,
    LING,
    LLAMA,
    PROMPT,
    QWEN3,
    QWEN3_MOE,
    QWEN35,
    QWEN35_FP8,
    QWEN35_MOE,
    Outcome,
    cases,
    copy_model,
    edit_config,
)

from k3tui import Budget, Job, Model, Resting, Sampling, Sweep, Token, generate
from k3tui.engine import engine
from k3tui.engine.native import kernel_sets
from k3tui.engine.presets import PRESETS
from k3tui.storage.pack import pack

LONG = cases(K3)[2][0]
OTHERS = [K31, LING, LLAMA, QWEN3, GPT_OSS, QWEN3_MOE, QWEN35, QWEN35_MOE, QWEN35_FP8]


@pytest.mark.parametrize("budget", [*PRESETS, Budget(trunk=300_000, cache=500_000)], ids=str)
def test_budgets(budget, baseline):
    with Model(K3, budget=budget) as model:
        assert Outcome(model).bits == baseline.bits


@pytest.mark.parametrize("threads", [1, 2, 3, 4, 17])
def test_threads(threads, baseline):
    with Model(K3, budget="laptop", threads=threads) as model:
        assert Outcome(model).bits == baseline.bits


@pytest.mark.parametrize("chunk", [1, 2, 3, 4, 5, 7, 33])
def test_chunks(chunk, k3):
    run = Outcome(k3, LONG, chunk=chunk)
    assert max(sweep.positions for sweep in run.sweeps) == chunk
    assert run.bits == Outcome(k3, LONG).bits


@pytest.mark.parametrize("folder", [K3, LINEAR, *OTHERS])
def test_instruction_sets(folder, monkeypatch):
    bits = set()
    for name in kernel_sets():
        monkeypatch.setenv("K3TUI_KERNELS", name)
        with Model(folder) as model:
            assert model.engine.kernels == name
            bits.add(Outcome(model).bits)
    assert len(bits) == 1


@pytest.mark.parametrize("folder", OTHERS)
@pytest.mark.slow
def test_other_families_however_they_are_run(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("k3tui.scheduler.speculative.Speculator._cost", lambda *_: 1.0)
    with Model(folder) as model:
        baseline, short = Outcome(model, LONG, 12), Outcome(model)
        pack(model.checkpoint, tmp_path / "pack", lambda *_: None)
        proposed = [n ^ (at % 4 == 3) for at, n in enumerate(baseline.ids)]
        drafted = Outcome(model, LONG, 12, drafts=7, draft_from=LONG + proposed)
        assert drafted.bits == baseline.bits
        assert any(0 < sweep.tokens - 1 < sweep.drafted for sweep in drafted.sweeps)

        jobs = [Job(model, ids, max_tokens=n, stop_ids=()) for ids, n in ((LONG, 12), (PROMPT, 6))]
        list(generate(jobs, chunk=9))
        assert [job.logits_hash for job in jobs] == [
            baseline.job.logits_hash,
            short.job.logits_hash,
        ]
        first = Outcome(model, LONG, 5)
        model.save_state(first.job.state, tmp_path / "state")

    for budget, threads, chunk in zip(
        PRESETS, (1, 2, 3, 4, 17, 2, 2), (1, 2, 3, 4, 7, 9, 33), strict=True
    ):
        packed = chunk % 2 == 1 and tmp_path / "pack"
        with Model(folder, budget=budget, threads=threads, pack=packed) as model:
            assert Outcome(model, LONG, 12, chunk=chunk).bits == baseline.bits
            rest = Outcome(model, [], 7, state=model.load_state(tmp_path / "state"))
            assert first.bits + rest.bits == baseline.bits


@pytest.mark.parametrize("threads", [2, 17])
@pytest.mark.parametrize("folder", [LINEAR, LLAMA, QWEN3, GPT_OSS])
def test_attention_shared_out_by_block_and_column(folder, threads, tmp_path):
    """Past 512 positions, a few at a time take another way through attention than many do."""
    window = {"sliding_window": 520} if folder == GPT_OSS else {}
    folder = copy_model(folder, tmp_path / "model")
    edit_config(folder, max_position_embeddings=1024, **window)
    ids = [n * n % 251 for n in range(541)]
    with Model(folder, threads=1) as model:
        expected = Outcome(model, ids, 0, chunk=len(ids)).bits
    with Model(folder, threads=threads) as model:
        run = Outcome(model, ids[:530], 0)
        bits, state = run.bits, run.job.state
        for more in (ids[530:531], ids[531:534], ids[534:]):
            bits += Outcome(model, more, 0, state=state).bits
    assert bits == expected


def test_presets_change_what_is_read_and_not_what_is_computed(baseline):
    presets = iter(["max", "max", "ultra", "ultra", "desktop", "server"])
    with Model(K3, budget="ultra") as model:
        run = Outcome(
            model, on_event=lambda e: isinstance(e, Token) and model.set_budget(next(presets))
        )
    assert run.bits == baseline.bits
    assert run.positions == baseline.positions
    assert run.sweeps[2].bytes_read < run.sweeps[4].bytes_read / 10


def test_save_then_load(k3, baseline, tmp_path):
    first = Outcome(k3, tokens=3)
    k3.save_state(first.job.state, tmp_path / "state")
    with Model(K3, budget="ultra", threads=3) as other:
        second = Outcome(other, [], 3, state=other.load_state(tmp_path / "state"))
    assert first.bits + second.bits == baseline.bits
    assert second.positions == 3


def test_stopping_saving_and_loading_in_the_middle_of_sweeps(lockstep, k3, tmp_path):
    sampling, dice = Sampling(0.9, seed=4), random.Random(0)
    whole = Outcome(k3, LONG, 12, sampling=sampling)
    with Model(K3, budget="ultra") as model:
        job = Job(model, LONG, max_tokens=12, sampling=sampling, stop_ids=())
        bits, steps, positions = b"", set(), 0
        while job.unfinished:
            stop, target = threading.Event(), dice.randrange(1, 14)

            def stop_there(event, stop=stop, target=target):
                if getattr(event, "layer", None) == target:
                    stop.set()

            run = Outcome(model, job=job, stop=stop, on_event=stop_there)
            bits, positions = bits + run.bits, positions + run.positions
            if job.unfinished:
                steps |= {job.state.suspended.step} if job.state.suspended else set()
                job.save(tmp_path / "state")
                job = Job.resume(model, model.load_state(tmp_path / "state"))
    assert len(steps) > 1
    assert (bits, positions, job.logits_hash) == (
        whole.bits,
        whole.positions,
        whole.job.logits_hash,
    )


def test_closing_the_generator_in_a_sweep_loses_nothing(lockstep, k3):
    job = Job(k3, LONG * 4, stop_ids=())
    events = generate(job)
    next(event for event in events if getattr(event, "layer", 0) > 1)
    events.close()
    assert job.state.suspended
    Outcome(k3, job=job)
    assert job.logits_hash == Outcome(k3, LONG * 4, 8).job.logits_hash


def test_rests_come_in_the_middle_of_a_prompt(lockstep, k3):
    job, steps = Job(k3, LONG * 4, stop_ids=()), []
    for event in generate(job, rest_every=0):
        if isinstance(event, Resting) and not job.generated_ids and job.state.suspended:
            steps.append(job.state.suspended.step)
    assert len(steps) > 1 and steps == sorted(steps)
    assert job.logits_hash == Outcome(k3, LONG * 4, 8).job.logits_hash


def test_random_stops_and_budgets_from_another_thread(k3, monkeypatch):
    """The thread sanitizer runs this, with reads delayed at random."""
    monkeypatch.setattr(engine, "POLL_SECONDS", 0.0005)  # so that stops come in the middle of steps
    prompts = [LONG, PROMPT, PROMPT[:3]]
    expected = [Outcome(k3, prompt, 12).job.logits_hash for prompt in prompts]
    dice, done, stop = random.Random(1), threading.Event(), threading.Event()
    with Model(K3, threads=3) as model:

        def meddle():
            while not done.is_set():
                time.sleep(dice.uniform(0, 0.02))
                model.set_budget(dice.choice(PRESETS))
                model.engine.status()
                if dice.random() < 0.15:
                    stop.set()

        jobs = [Job(model, prompt, max_tokens=12, stop_ids=()) for prompt in prompts]
        (meddler := threading.Thread(target=meddle)).start()
        try:
            while any(job.unfinished for job in jobs):
                stop.clear()
                list(generate(jobs, stop=stop, chunk=9))
        finally:
            done.set()
            meddler.join()
    assert [job.logits_hash for job in jobs] == expected


class TestDrafts:
    @pytest.fixture(autouse=True)
    def cheap(self, monkeypatch):
        """On a model this small, timing would decide whether to draft."""
        monkeypatch.setattr("k3tui.scheduler.speculative.Speculator._cost", lambda *_: 1.0)

    @pytest.mark.parametrize("sampling", [Sampling(), Sampling(1.0, 0.9, seed=3)])
    @pytest.mark.parametrize("wrong_every", [100, 4])
    def test_they_save_sweeps_and_change_nothing(self, k3, sampling, wrong_every):
        plain = Outcome(k3, tokens=30, sampling=sampling)
        proposed = [(n + (at % wrong_every == 3)) % 256 for at, n in enumerate(plain.ids)]
        proposed = plain.ids if wrong_every == 100 else proposed
        run = Outcome(k3, tokens=30, sampling=sampling, drafts=7, draft_from=PROMPT + proposed)
        assert (run.ids, run.bits) == (plain.ids, plain.bits)
        assert len(run.sweeps) < (8 if wrong_every == 100 else 28)
        assert any(0 < s.tokens - 1 < s.drafted for s in run.sweeps) == (wrong_every == 4)
        for name, values in plain.job.state.arrays().items():
            assert run.job.state.arrays()[name].tobytes() == values.tobytes()

    def test_nothing_is_committed_past_a_stop_id_or_the_limit(self, k3):
        plain = Outcome(k3, tokens=12)
        for options in ({"tokens": 12, "stop_ids": [plain.ids[3]]}, {"tokens": 4}):
            run = Outcome(k3, drafts=7, draft_from=PROMPT + plain.ids, **options)
            state = run.job.state
            assert any(sweep.drafted for sweep in run.sweeps)
            assert (state.ids, state.computed) == (PROMPT + plain.ids[:4], len(PROMPT) + 3)
            assert run.bits + Outcome(k3, [], 8, state=state).bits == plain.bits

    def test_a_stop_in_a_sweep_with_drafts(self, lockstep, k3):
        plain = Outcome(k3, tokens=30)
        with Model(K3, budget="ultra") as model:
            job, bits, stops = Job(model, PROMPT, max_tokens=30, stop_ids=()), b"", 0
            while job.unfinished:
                stop, finishing = threading.Event(), job.state and job.state.suspended

                def on_event(event, stop=stop):
                    nonlocal finishing
                    finishing = finishing and not isinstance(event, Sweep)
                    if not finishing and getattr(event, "layer", 0) > 3:
                        stop.set()

                options = {"drafts": 7, "draft_from": PROMPT + plain.ids}
                bits += Outcome(model, job=job, stop=stop, on_event=on_event, **options).bits
                stops += 1
        assert stops > 2 and bits == plain.bits


def test_drafts_that_would_not_pay_are_not_swept(k3, monkeypatch):
    monkeypatch.setattr(
        "k3tui.scheduler.speculative.Speculator._cost", lambda _, positions, *rest: positions
    )
    plain = Outcome(k3, tokens=12)
    run = Outcome(k3, tokens=12, drafts=7, draft_from=PROMPT + plain.ids)
    assert not any(sweep.drafted for sweep in run.sweeps)


def test_sparing_a_core_in_the_middle_of_sweeps(baseline):
    with Model(K3, threads=2) as model:
        run = Outcome(model, on_event=lambda _: model.engine.spare_core(0.002))
    assert run.bits == baseline.bits
