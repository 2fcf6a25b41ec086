import json
import random
import signal
import time

import pytest
from helpers import DEMO, K3, PROMPT, cases, versions

LONG = cases(K3)[2][0]
PROMPTS = [LONG, PROMPT, [7], [*LONG[:40], 1, 2], LONG[:40], [*LONG[:60], 9], PROMPT]


def write_jobs(path, gen=6):
    lines = [
        {"id": f"job {n}", "ids": ids, "gen": gen * n, "temperature": n % 2, "seed": n}
        for n, ids in enumerate(PROMPTS)
    ]
    path.write_text("".join(f"{json.dumps(line)}\n" for line in lines))


def results_in(path):
    """All but how much each had to compute."""
    results = (json.loads(line) | {"cached_tokens": 0} for line in path.read_text().splitlines())
    return sorted(results, key=lambda result: result["id"])


BATCH = ("run", K3, "--batch", "jobs", "--ignore-eos", "--preset", "ultra", "--no-cache", "--out")


def test_a_result_has_what_a_single_run_has(cli, result, tmp_path):
    lines = [
        {"id": 1, "prompt": "Once upon", "gen": 5},
        {
            "id": "b",
            "messages": [{"role": "user", "content": "Hi"}],
            "gen": 9,
            "top_k": 5,
            "seed": 2,
        },
    ]
    (tmp_path / "jobs").write_bytes("\r\n\r\n".join(map(json.dumps, lines)).encode("utf-16"))
    status, out, _ = cli("run", DEMO, "--batch", "jobs", "--seed", 1)
    found = {line.pop("id"): line for line in map(json.loads, out.splitlines())}
    assert status == 0
    assert (
        found[1].items() <= result(DEMO, "--prompt", "Once upon", "--gen", 5, "--seed", 1).items()
    )
    chat = ("--chat", "--prompt", "Hi", "--gen", 9, "--top-k", 5, "--seed", 2, "--no-cache")
    assert found["b"].items() <= result(DEMO, *chat).items()


def test_every_line_is_checked_before_any_runs(cli, tmp_path):
    lines = {
        '{"id": 1, "ids": [1]}': None,
        '{"id": 1, "ids": [2]}': "also on line 1",
        '{"id": 3, "ids": [1]': "Not valid JSON",
        '{"ids": [1], "system": "Be brief."}': "system shapes a chat",
        '{"id": 5, "ids": [1], "prompt": "x"}': "exactly one of",
        '{"id": 6, "ids": [1], "temprature": 1}': "Did you mean temperature?",
        '{"id": 7, "ids": [1], "gen": "8"}': "gen is '8', but should be a whole number",
        '{"id": 8, "ids": [1.5]}': "[1.5], but should be a list of token ids",
        '{"id": 9, "ids": []}': "empty",
        '{"id": 10, "messages": [{"role": "robot", "content": ""}]}': "not a role",
    }
    (tmp_path / "jobs").write_text("\n".join(lines))
    status, _, err = cli(*BATCH, "results")
    assert status == 2 and not (tmp_path / "results").exists()
    for number, (said, words) in enumerate(zip(err.splitlines(), lines.values(), strict=True), 1):
        assert not words or (said.startswith(f"  line {number}: ") and words in said)


def test_a_restart_skips_what_is_done_and_repairs_a_torn_line(cli, tmp_path):
    write_jobs(tmp_path / "jobs", gen=1)
    cli(*BATCH, "whole")
    (tmp_path / "results").write_bytes((tmp_path / "whole").read_bytes()[:-40])
    assert "6 of 7 jobs done already" in cli(*BATCH, "results").err
    assert results_in(tmp_path / "results") == results_in(tmp_path / "whole")
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert sorted(path.name for path in files) == ["jobs", "results", "whole"]
    assert [path.name for path in tmp_path.iterdir() if path.is_dir()] == ["home"]


def test_other_peoples_files_and_other_prompts_are_not_taken_for_results(cli, tmp_path):
    write_jobs(tmp_path / "jobs", gen=0)
    for text, words in (("my notes", "not a result"), ('{"id": "job 1"}\n', "another prompt")):
        (tmp_path / "results").write_text(text)
        assert words in cli(*BATCH, "results").err
        assert (tmp_path / "results").read_text() == text


@pytest.mark.parametrize(
    "flags",
    [
        "--gen 3",
        "--temperature 1",
        "--seed 2",
        "--logprobs 0",
        "--ignore-eos",
        "--allow-control",
        "--stop fox",
        "--min-p 0.1 --temperature 0",
    ],
)
def test_results_that_other_settings_made_are_not_taken_as_done(flags, cli, tmp_path):
    (tmp_path / "jobs").write_text('{"prompt": "Once"}')
    batch = ("run", DEMO, "--batch", "jobs", "--out", "results", "--gen", 2)
    cli(*batch)
    ended = cli(*batch, *flags.split())
    assert ended.status == 2 and "but from another" in ended.err
    assert "1 of 1 job done already" in cli(*batch).err


def test_a_batch_has_its_results_to_itself_and_leaves_other_batches_states(
    cli, restless, disk, tmp_path
):
    (tmp_path / "endless").write_text('{"ids": [1], "gen": 99999}')
    (tmp_path / "jobs").write_text('{"ids": [2]}')
    endless = restless(*BATCH, "first", "--batch", "endless", "--save-state", "states")
    disk.allow_until(lambda: list(tmp_path.glob("states/*.state")))
    assert "Another k3tui" in cli(*BATCH, "first", "--save-state", "elsewhere").err
    endless.terminate()
    disk.open()
    assert endless.wait() == 5
    saved = list(tmp_path.glob("states/*"))
    assert cli(*BATCH, "second", "--save-state", "states").status == 0
    assert list(tmp_path.glob("states/*")) == saved != []


def test_a_long_batch_is_read_a_group_at_a_time(cli, tmp_path, monkeypatch):
    write_jobs(tmp_path / "jobs", gen=1)
    cli(*BATCH, "whole")
    monkeypatch.setattr("k3tui.batch.runner.MAX_GROUP_JOBS", 2)
    monkeypatch.setattr("k3tui.batch.runner.MAX_JOBS", 1)
    cli(*BATCH, "results")
    assert results_in(tmp_path / "results") == results_in(tmp_path / "whole")


@pytest.mark.slow
def test_a_batch_killed_at_random_moments(cli, restless, disk, tmp_path):
    write_jobs(tmp_path / "jobs", gen=15)
    dice, states = random.Random(0), tmp_path / "results.states"

    def finished():
        return (tmp_path / "results").read_bytes().count(b"\n")

    for how in (signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGKILL):
        before = versions(states, "*.state")
        process = restless(*BATCH, "results")
        disk.allow_until(lambda old=before: versions(states, "*.state") - old and finished() > 1)
        disk.allow(dice.randrange(500))
        time.sleep(dice.uniform(0, 0.02))  # so that the signal may come in a sweep or in a save
        process.send_signal(how)
        disk.open()
        assert process.wait() == (5 if how == signal.SIGTERM else -how)
    assert finished() < len(PROMPTS)
    resumed, whole = cli(*BATCH, "results"), cli(*BATCH, "whole")
    assert results_in(tmp_path / "results") == results_in(tmp_path / "whole")
    tokens = [int(ended.err.split(" tokens in ")[0].split()[-1]) for ended in (resumed, whole)]
    assert tokens[0] < tokens[1] and not states.exists()
