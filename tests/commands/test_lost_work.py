"""Stops, kills and reruns lose nothing, count nothing twice, and show nothing to other users."""

import errno
import json
import os
import shutil
import threading
import time
from datetime import datetime
from pathlib import Path

import numpy as np
import pytest
from helpers import DEMO, LINEAR, LLAMA, WINDOWS, copy_model, wait_until
from safetensors.numpy import load_file

from k3tui import Model, Scheduler, Sweep
from k3tui.checkpoint import identity
from k3tui.checkpoint.headers import read_header
from k3tui.sessions.store import SessionStore

BLUE = "Once upon a time there was a King, who had three daughters, and all of them were fair."
RED = "Close by the castle lay a great, dark forest, and under a lime-tree there was a deep well."
ROUTED = ("--routing", "routing", "--dump-cache-trace")


def write_jobs(*lines):
    Path("jobs").write_text("".join(f"{json.dumps(line)}\n" for line in lines))


def lines_of(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def check_mode(mode, *paths):
    if not WINDOWS:  # which has none
        assert {Path(path).stat().st_mode & 0o777 for path in paths} == {mode}


def routing():
    arrays = {name: array.tobytes() for name, array in load_file("routing").items()}
    trace = Path("expert_trace.bin")
    return arrays, trace.exists() and trace.read_bytes()


@pytest.fixture
def stopped(cli, monkeypatch):
    """Runs a command that is stopped after so many sweeps."""

    def run_command(sweeps, *args):
        left = [sweeps]

        def run(scheduler, stop, run=Scheduler.run):
            for event in run(scheduler, stop):
                left[0] -= isinstance(event, Sweep)
                if left[0] <= 0:
                    stop.request("the test")
                yield event

        with monkeypatch.context() as patch:
            patch.setattr(Scheduler, "run", run)
            ended = cli(*args)
        assert ended.status == 5, ended.err
        return ended

    return run_command


@pytest.fixture
def kills(cli, monkeypatch, tmp_path):
    """Runs a command, and copies its folder around each durable write, as a kill would leave it.

    Then it moves into some of those copies in turn.
    """

    def run_command(*args, every=1):
        copies = []

        def copying(real):
            def write(*arguments):
                real(*arguments)
                if threading.current_thread() is not threading.main_thread():
                    return  # hashing goes on beside the work, so its copy would be of no one moment
                if "running" in Path(str(arguments[0])).parts:
                    return  # the record for `status` is no part of the work
                copies.append(tmp_path / f"killed-{len(copies)}")
                shutil.copytree(".", copies[-1])

            return write

        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", copying(os.replace))
            patch.setattr("k3tui.batch.results.sync_descriptor", copying(lambda _: None))
            patch.setattr("k3tui.scheduler.scheduler.CHECKPOINT_SECONDS", 0)
            assert cli(*args).status == 0
        return copies[::every]

    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    return run_command


def fine_tune(source, target):
    """A copy with another embedding for id 1, which the fingerprint does not sample."""
    folder = copy_model(source, target)
    for shard in folder.glob("*.safetensors"):
        for name, tensor in read_header(shard)[0].items():
            if name.endswith("embed_tokens.weight"):
                with shard.open("r+b") as file:
                    file.seek(tensor.offset + tensor.size // tensor.shape[0])
                    file.write(b"\x80\x3e" * 8)
    return folder


def test_quiet_hides_no_notice(cli, tmp_path):
    folder = copy_model(LLAMA, tmp_path / "model")
    (folder / "adapter_config.json").write_text("{}")
    err = cli("run", folder, "--ids", 1, "--gen", 1, "--quiet").err
    assert "is not applied" in err and "Estimate" not in err and "peak RSS" not in err


# ---- Routing ----


@pytest.mark.parametrize("flags", [ROUTED, ROUTED[:2]])
def test_a_killed_batch_has_the_routing_of_a_whole_one(flags, cli, kills):
    write_jobs({"ids": [3], "gen": 4}, {"ids": [1, 2], "gen": 2})
    batch = ("run", LINEAR, "--batch", "jobs", "--ignore-eos", "--spec", 0, "--out", "out", *flags)
    copies = kills(*batch)
    whole = routing()
    with_results = [copy for copy in copies if (copy / "out").stat().st_size]
    for copy in [copies[0], *with_results[::2]]:
        os.chdir(copy)
        assert cli(*batch).status == 0
        assert routing() == whole and not Path("routing.states").exists()


def test_a_batchs_trace_is_that_of_its_jobs_in_order(cli):
    traces = []
    for ids in (3, 1):
        cli("run", LINEAR, "--ids", ids, "--gen", ids, "--ignore-eos", *ROUTED)
        traces.append(routing()[1])
    write_jobs({"ids": [3], "gen": 3}, {"ids": [1], "gen": 1})
    cli("run", LINEAR, "--batch", "jobs", "--ignore-eos", *ROUTED)
    assert routing()[1] == b"".join(traces)


def test_a_killed_run_has_the_logits_of_a_whole_one(cli, kills):
    flags = ("--spec", 0, "--save-state", "state", "--dump-all-logits", "all.npy")
    copies = kills("run", LINEAR, "--ids", "1,2", "--gen", 5, "--ignore-eos", *flags)
    whole = Path("all.npy").read_bytes()
    saved = [copy for copy in copies if (copy / "state").exists()]
    assert len(saved) > 3 and (saved[-1] / "all.npy").read_bytes() == whole
    for copy in saved[:3]:
        os.chdir(copy)
        assert cli("run", LINEAR, "--load-state", "state", *flags).status == 0
        assert Path("all.npy").read_bytes() == whole


def test_a_stopped_run_keeps_an_earlier_dump_until_it_has_finished(cli, stopped):
    run = ("run", LINEAR, "--spec", 0, "--dump-all-logits")
    cli(*run, "whole.npy", "--ids", 2, "--gen", 4, "--ignore-eos")
    cli(*run, "all.npy", "--ids", 1)
    Path("all.npy").chmod(0o600)
    earlier = Path("all.npy").read_bytes()
    ended = stopped(2, *run, "all.npy", "--ids", 2, "--gen", 4, "--ignore-eos", "--save-state", "s")
    assert Path("all.npy").read_bytes() == earlier and "all.partial.npy" in ended.err
    assert len(np.load("all.partial.npy")) == 2
    check_mode(0o600, "all.partial.npy")
    assert cli(*run, "all.npy", "--load-state", "s").status == 0
    assert Path("all.npy").read_bytes() == Path("whole.npy").read_bytes()
    check_mode(0o600, "all.npy")
    assert not Path("all.partial.npy").exists()


def test_the_same_command_resumes_every_sample(cli, stopped):
    run = ("run", LINEAR, "--ids", "1,2", "--n", 3, "--temperature", 1, "--seed", 1, "--gen", 6)
    run += ("--spec", 0, "--ignore-eos", "--no-cache", "--out", "out", *ROUTED)

    def outcome(ended):
        samples = lines_of("out")[0]["samples"]
        return ended.out, [(s["full_ids"], s["logits_hash"]) for s in samples], routing()

    cli(*run)
    run += ("--stop-id", lines_of("out")[0]["samples"][1]["generated_ids"][1])
    whole = outcome(cli(*run))
    stopped(3, *run, "--save-state", "saved")
    reasons = [sample["finish_reason"] for sample in lines_of("out.partial")[0]["samples"]]
    assert reasons == ["interrupted", "stop", "interrupted"]
    assert outcome(cli(*run, "--save-state", "saved")) == whole
    assert sum(sweep["tokens"] for sweep in lines_of("out")[0]["sweeps"]) == 2 * 3
    assert not Path("saved").exists()


def test_logits_that_cannot_be_saved_at_a_checkpoint_end_the_run(cli, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("k3tui.scheduler.scheduler.CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr("k3tui.evaluation.logits_dump.sync", full)
    ended = cli("run", LINEAR, "--ids", "1,2", "--ignore-eos", "--dump-all-logits", "all.npy")
    assert ended.status == 3 and "Cannot write all.npy" in ended.err


def test_a_killed_run_has_the_routing_of_a_whole_one(cli, kills):
    flags = ("--spec", 0, "--save-state", "state", *ROUTED)
    copies = kills("run", LINEAR, "--ids", "1,2", "--gen", 4, "--ignore-eos", *flags)
    whole = routing()
    resumable = [copy for copy in copies[:-1] if (copy / "state").exists()]
    assert len(resumable) > 2
    for copy in resumable:
        os.chdir(copy)
        assert cli("run", LINEAR, "--load-state", "state", *flags).status == 0
        assert routing() == whole


def test_resuming_one_state_twice_counts_nothing_twice(cli, stopped):
    run = ("run", LINEAR, "--spec", 0, *ROUTED)
    stopped(2, *run, "--ids", 1, "--ignore-eos", "--save-state", "state")
    stopped(2, *run, "--load-state", "state")
    assert cli(*run, "--load-state", "state").status == 0
    resumed = routing()
    assert "Name a new file" in cli(*run, "--load-state", "state").err and routing() == resumed
    cli(*run, "--ids", 1, "--ignore-eos")
    assert routing() == resumed


# ---- Perplexity ----


@pytest.fixture
def perplexity(monkeypatch):
    """The start of a command that takes a sweep for each of two windows."""
    monkeypatch.setattr("k3tui.evaluation.perplexity.MIN_SWEEP_POSITIONS", 1)
    monkeypatch.setattr("k3tui.evaluation.perplexity.MIN_RELATIVE_SPEED", 0)
    Path("blue").write_text(BLUE)
    Path("red").write_text(RED)
    return "perplexity", "--context", 6, "--chunks", 2


def test_two_runs_never_share_a_file_of_logits(cli, stopped, perplexity, tmp_path):
    tuned = fine_tune(DEMO, tmp_path / "tuned")
    saving = (*perplexity, "--save-logits", "logits")
    stopped(1, *saving, DEMO, "blue")
    assert "unfinished logits of another" in cli(*saving, DEMO, "red").err
    assert "unfinished logits of another" in cli(*saving, tuned, "blue", "--out", "out").err
    assert "from other weights" in cli(*saving, tuned, "blue").err
    Path("logits.partial").unlink()
    stopped(1, *saving, DEMO, "red")
    Path("logits.partial.source").unlink()  # as 4e25f54 left it
    assert cli(*saving, DEMO, "blue").status == 0
    cli(*perplexity, DEMO, "blue", "--save-logits", "alone")
    assert Path("logits").read_bytes() == Path("alone").read_bytes()


def test_a_trace_stays_until_another_perplexity_run_has_finished(cli, stopped, perplexity):
    trace = Path("expert_trace.bin")
    cli(*perplexity, DEMO, "red", "--dump-cache-trace")
    red = trace.read_bytes()
    cli(*perplexity, DEMO, "blue", "--dump-cache-trace")
    blue = trace.read_bytes()
    stopped(1, *perplexity, DEMO, "red", "--dump-cache-trace")
    assert trace.read_bytes() == blue != red
    assert "1 of 2 windows" in cli(*perplexity, DEMO, "red", "--dump-cache-trace").err
    assert trace.read_bytes() == red


def test_two_runs_never_share_a_trace(cli, stopped, perplexity):
    cli(*perplexity, DEMO, "blue", "--dump-cache-trace", "alone")
    for text in ("blue", "red"):
        stopped(1, *perplexity, DEMO, text, "--dump-cache-trace", "both")
    cli(*perplexity, DEMO, "blue", "--dump-cache-trace", "both")
    assert Path("both/expert_trace.bin").read_bytes() == Path("alone/expert_trace.bin").read_bytes()


@pytest.mark.parametrize(
    "flags", [("--out", "out", "--shard", "1/2"), ("--out", "out", *ROUTED), ("--save-logits", "k")]
)
def test_a_finished_perplexity_run_is_done_already(flags, cli, perplexity, monkeypatch):
    first = cli(*perplexity, DEMO, "blue", *flags)
    before = {path: path.read_bytes() for path in Path().glob("*") if path.is_file()}
    monkeypatch.delattr(Scheduler, "run")
    again = cli(*perplexity, DEMO, "blue", *flags)
    assert again[:2] == first[:2] and "done already" in again.err
    assert {path: path.read_bytes() for path in before} == before


def test_an_unfinished_result_goes_beside_a_finished_one(cli, stopped, perplexity, tmp_path):
    tuned = fine_tune(DEMO, tmp_path / "tuned")
    run = ("run", DEMO, "--ids", 1, "--ignore-eos", "--spec", 0, "--logprobs", 2)
    for first, command in (((*perplexity, DEMO, "blue"), (*perplexity, tuned, "blue")), (run, run)):
        outputs = ("--out", "out.json", "--routing", "routing")
        cli(*first, *outputs)
        Path("out.json").chmod(0o600)
        before = Path("out.json").read_bytes(), routing()
        assert "is in out.partial.json" in stopped(1, *command, *outputs).err
        assert (Path("out.json").read_bytes(), routing()) == before
        assert lines_of("out.partial.json")[0]["interrupted"]
        check_mode(0o600, "out.partial.json")
        assert cli(*command, *outputs).status == 0 and not list(Path().glob("*partial*"))
        assert Path("out.json").read_bytes() != before[0]


@pytest.mark.parametrize("other", [("--ids", 2, "--gen", 3), ("--ids", 1, "--gen", 4)])
def test_a_stopped_run_leaves_no_answer_to_another_request_in_its_out(other, cli, stopped):
    run = ("run", DEMO, "--ignore-eos", "--spec", 0, "--out", "out.json")
    cli(*run, "--ids", 1, "--gen", 3)
    stopped(1, *run, *other)
    assert lines_of("out.json")[0]["interrupted"] and not list(Path().glob("*partial*"))


def test_saved_logits_follow_a_link_and_keep_its_mode(cli, stopped, perplexity):
    Path("drive").mkdir()
    Path("drive/logits").touch(0o600)
    Path("link").symlink_to("drive/logits")
    stopped(1, *perplexity, DEMO, "blue", "--save-logits", "link")
    check_mode(0o600, *Path("drive").iterdir())
    check_mode(0o700, "link.states")
    assert cli(*perplexity, DEMO, "blue", "--save-logits", "link").status == 0
    assert Path("link").is_symlink() and Path("drive/logits").stat().st_size > 0
    check_mode(0o600, *Path("drive").iterdir())
    assert "needs a file" in cli(*perplexity, DEMO, "blue", "--save-logits", os.devnull).err


# ---- Merging ----


def test_parts_of_other_weights_or_too_few_do_not_merge(cli, perplexity, tmp_path):
    tuned = fine_tune(DEMO, tmp_path / "tuned")
    for name, model, shard in (("a", DEMO, "1/2"), ("b", DEMO, "2/2"), ("c", tuned, "2/2")):
        files = ("--out", f"{name}.j", "--save-logits", f"{name}.l", "--routing", f"{name}.r")
        cli(*perplexity, model, "blue", "--shard", shard, *files)
    for kind in "jlr":
        assert "different models" in cli("merge", f"a.{kind}", f"c.{kind}", "--out", "all").err
        assert "2/2 is missing" in cli("merge", f"a.{kind}", "--out", "all").err
        assert not Path("all").exists()
    Path("b.l.source").unlink()
    ended = cli("merge", "a.l", "b.l", "--out", "all")
    assert ended.status == 0 and "b.l was not checked" in ended.err


def test_parts_of_large_models_with_no_known_sums_are_told_apart(
    cli, perplexity, tmp_path, monkeypatch
):
    monkeypatch.setattr(identity, "TINY_BYTES", 0)
    monkeypatch.setattr(identity, "SMALL_BYTES", 0)
    write_jobs({"ids": [1], "gen": 1}, {"ids": [2], "gen": 1})
    for kind in "pb":
        copy, tuned = copy_model(DEMO, tmp_path / f"copy-{kind}"), tmp_path / f"tuned-{kind}"
        for name, model, part in (("a", DEMO, 1), ("b", copy, 2), ("c", fine_tune(DEMO, tuned), 2)):
            work = (
                (*perplexity, model, "blue") if kind == "p" else ("run", model, "--batch", "jobs")
            )
            cli(*work, "--shard", f"{part}/2", "--out", f"{name}.{kind}")
        assert cli("merge", f"a.{kind}", f"b.{kind}", "--out", "all").status == 0
        assert "different models" in cli("merge", f"a.{kind}", f"c.{kind}", "--out", "all").err


def test_results_merge_however_an_editor_saved_them(cli):
    write_jobs(*({"ids": [n], "gen": 1} for n in range(4)))
    for part in (1, 2):
        cli("run", LINEAR, "--batch", "jobs", "--shard", f"{part}/2", "--out", part)
    first, second = Path("1").read_text(), Path("2").read_text()
    Path("1").chmod(0o600)
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        Path("1").write_text(f"\n{first.rstrip()}", encoding, newline="\r\n")
        assert cli("merge", 1, 2, "--out", "all") == (0, "", "")
        assert Path("all").read_text() == first + second
        check_mode(0o600, "all")
    Path("1").write_text(first[:-9])
    assert "Line 2 of 1 was cut short" in cli("merge", 1, 2, "--out", "all").err
    assert len(lines_of("all")) == 3
    Path("1").write_text("")
    assert "1 is empty" in cli("merge", 1, 2, "--out", "all").err
    assert cli("merge", 1, "--out", "all").status == 2 and Path("all").read_text() == second


def test_merge_tells_that_a_batch_lacks_a_part(cli):
    write_jobs({"ids": [1], "gen": 1}, {"ids": [2], "gen": 1, "n": 2})
    batch = ("run", LINEAR, "--batch", "jobs", "--out")
    cli(*batch, "first", "--shard", "1/2")
    ended = cli("merge", "first", "--out", "all")
    assert ended.status == 5 and "all lacks 2 results" in ended.err
    assert "1 of 3 jobs done already" in cli(*batch, "all").err
    assert cli("merge", "all", "--out", "again") == (0, "", "")


# ---- Batches ----


def test_a_fine_tunes_results_are_not_done_already(cli, tmp_path):
    write_jobs({"ids": [1], "gen": 1}, {"ids": [2], "gen": 1})
    batch = ("--batch", "jobs", "--out")
    tuned = fine_tune(LINEAR, tmp_path / "tuned")
    cli("run", LINEAR, *batch, "first", "--shard", "1/2")
    ended = cli("run", tuned, *batch, "first")
    assert ended.status == 2 and "from another model" in ended.err
    cli("run", tuned, *batch, "second", "--shard", "2/2")
    assert "different models" in cli("merge", "first", "second", "--out", "all").err


@pytest.mark.parametrize("command", ["run", "perplexity"])
def test_work_on_a_large_model_goes_on_after_a_chmod(
    command, cli, stopped, perplexity, tmp_path, monkeypatch
):
    monkeypatch.setattr(identity, "TINY_BYTES", 0)
    monkeypatch.setattr(identity, "SMALL_BYTES", 0)
    folder = copy_model(DEMO, tmp_path / "model")
    write_jobs({"ids": [1], "gen": 1}, {"ids": [2], "gen": 4})
    if command == "run":
        work = ("run", folder, "--batch", "jobs", "--spec", 0, "--ignore-eos", "--out", "out")
        resumed = "1 job and 3 tokens"
    else:
        work = (*perplexity, folder, "blue", "--out", "out")
        resumed = "1 of 2 windows"

    def slow_sweep(model, *arguments, sweep=Model.sweep):
        wait_until(lambda: model.identity().count("-") == 2)  # it has every shard's sum
        return sweep(model, *arguments)

    monkeypatch.setattr(Model, "sweep", slow_sweep)
    assert "Hashing" not in stopped(1, *work).err
    for shard in folder.glob("*.safetensors"):
        shard.chmod(0o400)
    ended = cli(*work)
    assert ended.status == 0 and resumed in ended.err


def test_a_short_batch_does_not_wait_for_the_weights_to_be_hashed(cli, monkeypatch):
    monkeypatch.setattr(identity, "TINY_BYTES", 0)
    monkeypatch.setattr(identity, "SMALL_BYTES", 0)

    def endless_file(*_, **__):
        while True:
            time.sleep(0.01)
            yield b"0"

    monkeypatch.setattr(identity, "read_blocks", endless_file)
    write_jobs({"ids": [1], "gen": 1})
    assert cli("run", LINEAR, "--batch", "jobs").status == 0


def test_a_batch_keeps_its_first_date(cli, stopped, tmp_path, monkeypatch):
    model = copy_model(LLAMA, tmp_path / "model")
    for file in (LLAMA.parents[1] / "text/thinking").iterdir():
        shutil.copyfile(file, model / file.name)
    template = "{{ strftime_now('%d') }}{% for m in messages %}{{ m.content }}{% endfor %}"
    (model / "chat_template.jinja").write_text(template)
    write_jobs(*({"prompt": "1", "chat": True, "gen": gen} for gen in (3, 6)))
    batch = ("run", model, "--batch", "jobs", "--ignore-eos", "--spec", 0, "--out")

    def set_day(day):
        clock = type("Clock", (), {"now": lambda: datetime(2026, 1, day)})
        monkeypatch.setattr("k3tui.batch.input.datetime", clock)

    set_day(1)
    cli(*batch, "whole")
    stopped(1, *batch, "out")  # with only checkpoints
    set_day(2)
    stopped(3, *batch, "out")  # with a result
    set_day(3)
    assert cli(*batch, "out").status == 0 and not Path("out.states").exists()
    assert [r["full_ids"] for r in lines_of("out")] == [r["full_ids"] for r in lines_of("whole")]

    cli(*batch, "first", "--shard", "1/2")
    set_day(4)
    cli(*batch, "second", "--shard", "2/2")
    assert lines_of("first")[0]["prompt_ids"] != lines_of("second")[0]["prompt_ids"]
    cli("merge", "first", "second", "--out", "all")
    assert "2 of 2 jobs done already" in cli(*batch, "all").err


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_jobs_are_saved_when_a_result_cannot_be_written(cli):
    write_jobs({"ids": [1], "gen": 5}, {"ids": [2], "gen": 8})
    batch = ("run", LINEAR, "--batch", "jobs", "--ignore-eos", "--spec", 0, "--save-state", "st")
    assert cli(*batch, "--out", "/dev/full").status == 3
    resumed, whole = cli(*batch, "--out", "out"), cli(*batch, "--out", "whole")
    assert "2 jobs and 3 tokens" in resumed.err and "2 jobs and 13 tokens" in whole.err
    hashes = [[line["logits_hash"] for line in lines_of(name)] for name in ("out", "whole")]
    assert hashes[0] == hashes[1]


def test_a_batch_with_no_file_of_results_goes_on(cli, stopped, home):
    write_jobs({"ids": [1], "gen": 8})
    batch = ("run", LINEAR, "--batch", "jobs", "--ignore-eos", "--spec", 0, "--no-cache")
    stopped(3, *batch)
    (folder,) = home.glob("data/batches/*")
    check_mode(0o700, folder)
    assert "1 job and 5 tokens" in cli(*batch).err and not folder.exists()


def test_what_is_beside_private_results_is_private(stopped):
    write_jobs({"ids": [1], "gen": 8})
    Path("out.jsonl").touch(0o600)
    Path("routing").touch(0o600)
    flags = ("--ignore-eos", "--spec", 0, "--out", "out.jsonl", *ROUTED)
    stopped(2, "run", LINEAR, "--batch", "jobs", *flags)
    check_mode(0o600, "out.partial.jsonl", "expert_trace.bin")
    check_mode(0o700, "out.jsonl.states", "routing.states")


def test_deleting_a_batchs_sessions_leaves_none_of_its_states(cli, home, monkeypatch):
    monkeypatch.setattr("k3tui.Model.predict_loading", lambda *_: 0)
    Path("file").write_text(BLUE + RED)
    write_jobs({"prompt": "Who?"}, {"prompt": "Where?"})
    assert cli("run", DEMO, "--batch", "jobs", "--file", "file", "--session", "q").status == 0
    for summary in SessionStore().summaries():
        assert cli("sessions", "delete", summary.id).status == 0
    assert not list(home.rglob("*.state"))


def test_samples_that_cannot_fit_are_refused_before_they_are_made(cli, monkeypatch):
    monkeypatch.delattr("k3tui.Job.from_request")
    ids = [1] * 100_000
    write_jobs({"ids": ids, "n": 1000})
    budget = ("--memory", "700MB", "--gen", 1, "--dry-run")
    single = ("--ids", ",".join(map(str, ids)), "--n", 1000)
    for flags in (single, ("--batch", "jobs")):
        ended = cli("run", LINEAR, *flags, *budget)
        assert ended.status == 2 and "budget" in ended.err
