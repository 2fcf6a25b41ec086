"""An agent's opening prompt is read once, though its date and folder change from start to start."""

import pytest
from chat_formats import VOCABULARIES, small_model
from helpers import DEMO, positions_in
from serving import Served

from k3tui import Job, Message, Model, Scheduler, StateCache
from k3tui.sequences import common_length

BLOCK = 32
RULES = "Read a file before you change it, and keep to the style that it has. " * 5
NOTES = "The shell is bash, and the network is off. " * 3
TOOLS = [
    {"type": "function", "function": {"name": name, "description": f"To {name} a file. " * 8}}
    for name in ("read", "write")
]
STARTS = [("alder", "2031-03-04"), ("birch", "2031-03-05"), ("cedar", "2031-03-06")]


def codex(folder, date):
    environment = Message("user", f"{NOTES}\n<cwd>/src/{folder}</cwd>\n<date>{date}</date>")
    rules = [Message("developer", RULES), Message("developer", [NOTES, RULES])]
    return [*rules, environment, Message("user", "Fix it.")]


def opencode(folder, date):
    system = f"{RULES * 2}\nFolder: /src/{folder}\nDate: {date}\n{NOTES}"
    return [Message("system", system), Message("user", "Fix it.")]


def claude_code(folder, date):
    return [
        Message("system", [NOTES, f"{RULES}\nYour notes are in /notes/{folder}/.\n{RULES}"]),
        Message("user", ["The tree is clean.", "Fix it."]),
        Message("system", f"{NOTES}\nFolder: /src/{folder}\nDate: {date}"),
    ]


@pytest.fixture(autouse=True)
def loading_is_free(monkeypatch):
    """These models compute a position about as fast as they would load it."""
    monkeypatch.setattr(Model, "predict_loading", lambda *_: 0)


def ask(model, prompt, cache, chunk=None, **options):
    """Runs a job on a Scheduler of its own, and checks what that had estimated."""
    if isinstance(prompt[0], Message):
        options = {"tools": TOOLS, "current_date": "2031-01-01"} | options
    job = Job(model, prompt, max_tokens=1, **options)
    scheduler = Scheduler(model, cache=cache, drafts=0, chunk=chunk)
    estimate = scheduler.estimate([job])
    scheduler.submit(job)
    assert positions_in(scheduler.run()) == estimate.prefill
    assert job.cached_tokens == estimate.reused
    return job


def shared(*jobs):
    return min(common_length(jobs[0].prompt_ids, job.prompt_ids) for job in jobs)


QUICK = {("k3", "qwen3.5"), ("tags", "qwen3.5"), ("harmony", "qwen3"), ("described", "qwen3")}


@pytest.mark.parametrize(
    ("form", "family"),
    [
        pytest.param(form, family, marks=() if (form, family) in QUICK else pytest.mark.slow)
        for form in VOCABULARIES
        for family in ("qwen3.5", "qwen3")  # recurrent, and attention only
    ],
)
def test_the_third_start_reuses_every_block_before_the_first_difference(form, family, tmp_path):
    with small_model(VOCABULARIES[form](tmp_path), tmp_path / "model", family) as model:
        assert model.rewinds == (family == "qwen3")
        for agent in (codex, opencode, claude_code):
            # Each has a new cache, as after a restart.
            jobs = [ask(model, agent(*start), StateCache.for_server(model)) for start in STARTS]
            assert shared(*jobs) - BLOCK < jobs[2].cached_tokens <= shared(*jobs)
        assert jobs[2].logits_hash == ask(model, agent(*STARTS[2]), None).logits_hash


@pytest.mark.slow
def test_through_a_server_that_is_restarted():
    def usage(served, start):
        messages = [{"role": each.role, "content": each.text} for each in opencode(*start)]
        options = {"model": "demo", "tools": TOOLS, "max_tokens": 1}
        return served.client.chat.completions.create(messages=messages, **options).usage

    with Served(DEMO) as served:
        usages = [usage(served, start) for start in STARTS[:2]]
    with Served(DEMO) as served:
        usages.append(usage(served, STARTS[2]))
    with Model(DEMO) as model:
        jobs = [Job(model, opencode(*start), tools=TOOLS) for start in STARTS]
    after_tools = jobs[0].prompt.cache_points[0]
    cached = [each.prompt_tokens_details.cached_tokens for each in usages]
    assert cached == [0, after_tools, shared(*jobs) // BLOCK * BLOCK]


def test_ones_own_runs_branch_at_the_very_token(demo):
    jobs = [
        ask(demo, [Message("user", f"{RULES}\n{question}")], StateCache(demo), tools=())
        for question in ("Who?", "Is it so?", "Tell me.")
    ]
    assert jobs[1].cached_tokens < jobs[2].cached_tokens == shared(*jobs)


IDS = [(7 * n + 3) % 200 for n in range(400)]


@pytest.mark.parametrize("chunk", [None, 350 - BLOCK], ids=["inside a sweep", "at its end"])
def test_a_prompt_that_diverges_a_little_earlier_loses_little(k3, chunk):
    cache = StateCache(k3)
    for place, id_ in ((350, 201), (350, 202), (345, 203)):
        job = ask(k3, [*IDS[:place], id_, *IDS[place + 1 :]], cache, chunk)
    assert job.cached_tokens == 350 - BLOCK


def test_a_branch_point_tells_nothing_of_a_guess_that_is_nearly_right(k3, tmp_path, monkeypatch):
    def learnt(right):
        """All that a client sees, if so many tokens of its guess at another's prompt are right."""
        monkeypatch.setenv("K3TUI_HOME", str(tmp_path / str(right)))
        cache = StateCache.for_server(k3)
        ask(k3, IDS[:120], cache)
        guesses = [[*IDS[:right], *[201] * (100 - right), last] for last in (1, 2)]
        cached = [ask(k3, guess, cache).cached_tokens for guess in guesses]
        return cached, sorted(path.name.split("-")[0] for path in cache.folder.glob("*.state"))

    none_of_the_block = learnt(64)
    assert none_of_the_block == learnt(65) == learnt(95)
    assert none_of_the_block[0] == [0, 64]


def test_the_turns_of_a_long_chat_do_not_evict_its_opening(demo, home):
    def session(start, cache, turns):
        messages = opencode(*start)
        first = ask(demo, messages, cache)
        for _ in range(turns):
            messages += [Message("assistant", "So."), Message("user", NOTES)]
            assert ask(demo, messages, cache).cached_tokens > len(first.prompt) - BLOCK
        return first

    first = session(STARTS[0], StateCache.for_server(demo), turns=6)
    largest = max(path.stat().st_size for path in home.glob("data/states/*/*.state"))
    cache = StateCache.for_server(demo, cap=6 * largest)
    session(STARTS[1], cache, turns=6)
    third = session(STARTS[2], cache, turns=0)
    assert third.cached_tokens == shared(first, third) // BLOCK * BLOCK


def test_an_estimate_rounds_what_waiting_clients_share_as_the_run_does(k3):
    jobs = [Job(k3, [*IDS[:45], last], max_tokens=0) for last in (1, 2)]
    scheduler = Scheduler(k3, cache=StateCache.for_server(k3))
    assert scheduler.estimate(jobs).prefill == 46 + 14
    scheduler.submit(*jobs)
    assert positions_in(scheduler.run()) == 46 + 14
