"""No output of a run costs the user another file, or anything that an earlier run wrote."""

import json
import os
import threading

import numpy as np
import pytest
from helpers import IDS, K3, PROMPT, Outcome, spawn

from k3tui import Job, Token, generate
from k3tui.evaluation.logits_dump import LogitsDump
from k3tui.generation.hooks import Hooks
from k3tui.request.request import Request


@pytest.mark.parametrize("name", ["/dev/stdout", "-", "log"])
def test_a_redirected_stream_is_added_to(name, tmp_path):
    (log := tmp_path / "log").write_text("keep\n")
    with log.open("a") as stream:
        assert spawn("run", K3, "--ids", 1, "--gen", 2, "--out", name, stdout=stream).wait() == 0
    kept, text, result = log.read_text().splitlines()
    assert kept == "keep" and text.split() == list(map(str, json.loads(result)["generated_ids"]))
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["log"]


def test_a_batch_writes_to_a_dash(cli, tmp_path):
    (tmp_path / "jobs").write_text('{"ids": [1]}')
    assert json.loads(cli("run", K3, "--batch", "jobs", "--out", "-").out)["id"] == 1
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["jobs"]


@pytest.mark.parametrize("flag", ["--out", "--save-state", "--dump-logits"])
def test_the_model_s_files_are_no_outputs(flag, cli, folder, tmp_path):
    (tmp_path / "link").symlink_to(folder / "config.json")
    names = (
        "config.json",
        "generation_config.json",
        "model-00002-of-000014.safetensors",
        "../link",
    )
    for name in names:
        assert "a file of the model" in cli("run", folder, "--ids", 1, flag, folder / name).err
    assert cli("run", folder, "--ids", 1, flag, folder / "result.json").status == 0


def test_a_private_file_stays_private(result, tmp_path):
    (tmp_path / "result.json").touch(0o600)
    result(K3, "--ids", 1)
    assert os.stat("result.json").st_mode & 0o777 == 0o600  # noqa: PTH116


@pytest.fixture
def interrupted(k3, tmp_path):
    """Leaves `state` and `all.npy`, three tokens into twelve."""
    dump = LogitsDump(tmp_path / "all.npy")
    request = Request(PROMPT, max_tokens=12, stop_ids=frozenset())
    job = Job.from_request(k3, request, hooks=Hooks(logits=dump.append), keep_state=True)
    stop = threading.Event()
    with dump.open(job):
        for event in generate(job, stop=stop, drafts=0):
            if isinstance(event, Token) and job.generated == 3:
                stop.set()
    job.save(tmp_path / "state")
    return Outcome(k3, tokens=12)


def test_a_resumed_run_adds_to_its_dump(interrupted, result):
    result(K3, "--load-state", "state", "--dump-all-logits", "all.npy")
    assert np.load("all.npy").tobytes() == interrupted.bits


def test_a_resumed_run_leaves_another_dump_be(interrupted, cli, result, tmp_path):
    result(K3, "--ids", f"{IDS},1,2", "--gen", 0, "--dump-all-logits", "all.npy")
    before = (tmp_path / "all.npy").read_bytes()
    assert (
        "would be lost"
        in cli("run", K3, "--load-state", "state", "--dump-all-logits", "all.npy").err
    )
    assert (tmp_path / "all.npy").read_bytes() == before


def test_a_resumed_run_obeys_a_flag_or_refuses_it(interrupted, result, cli):
    stopped = result(K3, "--load-state", "state", "--stop-id", interrupted.ids[5])
    assert stopped["generated_ids"] == interrupted.ids[:6]
    banned = result(K3, "--load-state", "state", "--logit-bias", f"{interrupted.ids[3]}=-100")
    assert banned["generated_ids"][:3] == interrupted.ids[:3]
    assert banned["generated_ids"][3] != interrupted.ids[3]
    for flags in (("--logprobs", 3), ("--dump-logits", "last"), ("--chat", "--no-think")):
        assert cli("run", K3, "--load-state", "state", *flags).status == 2
