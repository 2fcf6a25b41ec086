"""`k3tui run`, as a script would use it."""

import json
import os
import random
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from helpers import DEMO, IDS, K3, K3TUI, PROMPT, cases, edit_config, spawn, versions, wait_until
from pacing import REPORT_STOPS

from k3tui import Model, Tokenizer, __version__
from k3tui.errors import UsageError
from k3tui.sessions.store import SessionStore
from k3tui.units import parse_duration, parse_size

OUT_KEYS = """prompt_ids generated_ids full_ids generated_text interrupted wall_seconds
    seconds_per_token peak_rss_bytes trunk_bytes_read expert_bytes_read pinned_layers
    streamed_layers kernels finish_reason version fingerprint sampling seed logits_hash sweeps"""
SEEDED = ("--temperature", 0.9, "--top-p", 0.95, "--seed", 5, "--ignore-eos")


def test_ids_logits_and_json(cli, tmp_path):
    prompt, greedy, logits = cases(K3)[1]
    files = ("--out", "out", "--dump-logits", "last", "--dump-all-logits", "all.npy")
    status, out, err = cli("run", K3, "--ids", IDS, "--gen", 16, "--incremental", *files)
    result, rows = json.loads((tmp_path / "out").read_text()), np.load("all.npy")
    assert (status, out) == (0, " ".join(map(str, greedy)) + "\n")
    assert "Estimate: about" in err and "Reached the limit of --gen 16" in err
    assert result.keys() >= set(OUT_KEYS.split())
    assert (result["full_ids"], result["finish_reason"]) == (prompt + greedy, "length")
    assert rows.shape == logits.shape and np.abs(rows - logits).max() < 2e-4
    assert (tmp_path / "last").read_bytes() == rows[len(prompt) - 1].tobytes()


def test_nothing_is_written_unless_asked(cli, tmp_path):
    assert len(cli("run", K3, "--ids", IDS).out.split()) == 8
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_gen_0_only_reads_the_prompt(result):
    out = result(K3, "--ids", IDS, "--gen", 0, "--logprobs", 0)
    assert (out["generated_ids"], [sweep["positions"] for sweep in out["sweeps"]]) == ([], [12])
    assert out["logits_hash"] and out["seconds_per_token"] == 0


def test_stop_ids_and_the_models_own(result, folder, baseline):
    assert (
        result(K3, "--ids", IDS, "--stop-id", baseline.ids[2])["generated_ids"] == baseline.ids[:3]
    )
    edit_config(folder, eos_token_id=baseline.ids[1])
    assert result(folder, "--ids", IDS)["finish_reason"] == "stop"
    assert len(result(folder, "--ids", IDS, "--ignore-eos")["generated_ids"]) == 8


def test_the_context_limit(result, cli, folder):
    edit_config(folder, max_position_embeddings=14)
    out = result(folder, "--ids", IDS)
    assert (len(out["full_ids"]), out["finish_reason"]) == (14, "context")
    assert "context holds 14" in cli("run", folder, "--ids", f"{IDS},{IDS}").err


def test_the_seed_that_was_used_repeats_the_run(result):
    first = result(K3, "--ids", IDS, "--temperature", 1)
    again = result(K3, "--ids", IDS, "--temperature", 1, "--seed", first["seed"])
    assert again["generated_ids"] == first["generated_ids"]


def test_a_follow_up_pays_only_for_its_own_positions(result):
    first = result(K3, "--ids", IDS, "--gen", 3, "--save-state", "state")
    second = result(K3, "--ids", "5,6", "--load-state", "state", "--dump-logits", "a", "--spec", 0)
    whole = ",".join(map(str, first["full_ids"] + [5, 6]))
    assert second["full_ids"] == result(K3, "--ids", whole, "--dump-logits", "b")["full_ids"]
    assert np.fromfile("a").tobytes() == np.fromfile("b").tobytes()
    assert [sweep["positions"] for sweep in second["sweeps"]] == [3] + [1] * 7


def test_trunk_gb_and_cache_gb(result):
    out = result(K3, "--ids", IDS, "--trunk-gb", 0.001, "--cache-gb", 0)
    assert 0 < out["pinned_layers"] < 13 == out["pinned_layers"] + out["streamed_layers"]
    assert result(K3, "--ids", IDS, "--trunk-gb", "auto")["pinned_layers"] == 13


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("--ids 1,256", 2, "256 is not a token id"),
        ("--ids -1", 2, "-1 is not a token id"),
        ("--ids 4294967297", 2, "4294967297 is not a token id"),
        ("--ids 1,2x,3", 2, "'2x' is not a whole number"),
        ("--ids 1,,3", 2, "'' is not a whole number"),
        ("--ids 1 --stop-id 999", 2, "999 is not a token id"),
        ("--ids 1 --gen 1_0", 2, "'1_0' is not a whole number"),
        ("--ids 1 --gen -1", 2, "0 or more"),
        ("--ids 1 --threads 0", 2, "--threads is 0"),
        ("--ids 1 --chunk 0", 2, "--chunk is 0"),
        ("--ids 1 --layers 14", 2, "has 1 to 13"),
        ("--ids 1 --temperature nan", 2, "'nan' is not a number"),
        ("--ids 1 --top-p 0,9", 2, "with a point"),
        ("--ids 1 --preset labtop", 2, "Did you mean laptop?"),
        ("--ids 1 --treads 2", 2, "Did you mean --threads?"),
        ("--ids 1 --memory lots", 2, "'lots' is not a size"),
        ("--ids 1 --memory 1MB", 2, "the least that works is"),
        ("--ids 1 --load-state nowhere", 2, "nowhere does not exist"),
        ("--ids 1 --no-think", 2, "Add --chat"),
        ("--prompt hi --chat --thinking-effort utmost", 2, "not a thinking effort"),
        ("--prompt hi", 2, "no tiktoken.model"),
        ("--prompt hi --ids 1", 2, "not allowed with"),
        ("--prompt-file nowhere", 2, "Cannot read nowhere"),
        ("--prompt-file /dev/zero", 2, "over the limit of 8 MB"),
        ("--ids 1 --tf-check", 2, "--tf-check is not supported"),
        ("--ids 1 --draft-trunk-gb 4", 2, "--draft-trunk-gb is not supported"),
        ("--ids 1 --logit-bias 5", 2, "like 1234=-5"),
        ("--ids 1 --n 0", 2, "n is 0"),
        ("--ids 1 --n 2 --dump-all-logits a", 2, "for one sample"),
        ("--ids 1 --thinking-budget 5", 2, "Add --chat"),
        ("--gen 1", 2, "Give a prompt"),
        ("--ids 1 --out a --save-state a", 2, "both name a"),
        ("--ids 1 --out no/such", 3, "Cannot write no/such"),
        ("--ids 1 --save-state .", 3, "it is a folder"),
        ("--ids 1 --dump-all-logits no/such", 3, "Cannot write no/such"),
    ],
)
def test_bad_input_is_explained_before_anything_runs(arguments, status, words, cli):
    ended = cli("run", K3, *arguments.split())
    assert (ended.status, ended.out) == (status, "")
    assert words in ended.err and ended.err.count("\n") == 1


def test_an_error_shows_escapes_as_text(cli):
    assert "␛[2J<U+202E>" in cli("run", "\x1b[2J\u202e", "--ids", 1).err


def test_sizes_and_times_as_people_type_them():
    assert [parse_size(text) for text in ("8", "8G", "8 GB", "8000mb")] == [8 * 10**9] * 4
    assert parse_size("7.5gib") == 7.5 * 2**30
    assert [parse_duration(text) for text in ("5400", "90m", "1.5h", "1h 30min")] == [5400] * 4
    for text in ("", "-1", "1e3", "8 GBs", "8,5", "٣"):
        for parse in (parse_size, parse_duration):
            with pytest.raises(UsageError):
                parse(text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_prompt_files_as_people_save_them(encoding, newline, result, tmp_path):
    text = "Il était\nune fois"
    (tmp_path / "prompt").write_bytes(text.replace("\n", newline).encode(encoding))
    out = result(DEMO, "--prompt-file", "prompt", "--gen", 0)
    assert out["prompt_ids"] == Tokenizer(DEMO).encode(text)


@pytest.mark.parametrize("encoding", ["cp1252", "shift_jis"])
def test_an_encoding_that_cannot_be_told_is_named(encoding, cli, tmp_path):
    (tmp_path / "prompt").write_bytes("Il a 20 °C".encode(encoding))
    assert "Save it as UTF-8" in cli("run", DEMO, "--prompt-file", "prompt").err


def test_a_c_locale_and_standard_input(tmp_path):
    env, text = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}, "-é 模"
    for given in (("--prompt", text), ("--prompt-file", "-")):
        process = spawn("run", DEMO, *given, "--out", "out", env=env, stdin=subprocess.PIPE)
        printed, out = process.communicate(text)[0], json.loads((tmp_path / "out").read_text())
        assert out["prompt_ids"] == Tokenizer(DEMO).encode(text)
        assert printed == out["generated_text"]


class TestChat:
    ASK = (
        "--chat",
        "--prompt",
        "Tell me a tale about a fox.",
        "--gen",
        300,
        "--temperature",
        0.6,
        "--seed",
        1,
    )

    def test_the_answer_goes_to_stdout_and_the_reasoning_to_stderr(self, cli, tmp_path):
        _, out, err = cli("run", DEMO, *self.ASK, "--out", "out")
        result = json.loads((tmp_path / "out").read_text())
        assert result["finish_reason"] == "stop"
        assert out == result["generated_text"] != "" and "<|" not in out
        assert result["reasoning_text"] and result["reasoning_text"] in err

    def test_messages_in_the_openai_shape(self, result, tmp_path):
        user = {"role": "user", "content": [{"type": "text", "text": "Hi <|end_of_msg|>"}]}
        messages = {"messages": [{"role": "system", "content": "Be brief."}, user]}
        (tmp_path / "chat.json").write_text(json.dumps(messages), encoding="utf-16")
        flags = ("--chat", "--system", "Be brief.", "--prompt", "Hi <|end_of_msg|>")
        ids = [
            result(DEMO, *given, "--no-think", "--gen", 0)["prompt_ids"]
            for given in (flags, ("--messages", "chat.json"))
        ]
        assert ids[0] == ids[1]
        assert ids[0].count(Tokenizer(DEMO).control("<|end_of_msg|>")) == 2

    @pytest.mark.parametrize("limit", [300, 3])
    def test_a_loaded_state_gains_a_turn(self, limit, result, cli):
        first = result(DEMO, *self.ASK, "--gen", limit, "--save-state", "state")
        second = result(DEMO, "--chat", "--prompt", "More.", "--load-state", "state", "--gen", 1)
        text = Tokenizer(DEMO).decode(second["prompt_ids"])
        assert second["full_ids"][: len(first["full_ids"])] == first["full_ids"]
        assert (
            '<|close|>message<|sep|><|end_of_msg|><|open|>message role="user"<|sep|>More.' in text
        )
        # The last id of a whole answer has been computed already, to see whether a call follows.
        pending = 0 if first["finish_reason"] == "stop" else 1
        assert second["sweeps"][0]["positions"] == len(second["prompt_ids"]) + pending
        assert (
            "begun with another"
            in cli("run", DEMO, *self.ASK, "--no-think", "--load-state", "state").err
        )

    def test_a_reply_that_reached_its_limit_goes_on(self, result):
        whole = result(DEMO, *self.ASK)
        first = result(DEMO, *self.ASK, "--gen", 4, "--save-state", "state")
        rest = result(DEMO, "--chat", "--load-state", "state", "--temperature", 0.6)
        assert rest["full_ids"] == whole["full_ids"]
        assert first["reasoning_text"] + rest["reasoning_text"] == whole["reasoning_text"]

    def test_a_run_stored_as_a_session(self, result):
        out = result(DEMO, *self.ASK, "--session", "fox")
        (turn,) = SessionStore().read(1).path
        assert (turn.prompt, turn.answer) == (self.ASK[2], out["generated_text"])
        assert turn.prompt_ids + [token.id for token in turn.tokens] == out["full_ids"]


LONG_RUN = ("run", K3, "--ids", IDS, "--gen", 120, "--preset", "ultra", *SEEDED)


@pytest.mark.parametrize(
    "how", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, "--max-time"], ids=str
)
@pytest.mark.slow
def test_an_interrupted_run_keeps_its_work_and_can_be_finished(how, result, disk, tmp_path):
    if (
        signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    ):  # under nohup, the run would ignore it too
        signal.signal(signal.SIGHUP, lambda *_: None)
    timed = ("--max-time", "2s") if how == "--max-time" else ()
    flags = (*timed, "--out", "out", "--save-state", "state")
    with (tmp_path / "printed").open("wb") as stdout:
        process = spawn(*LONG_RUN, *flags, env=disk.env, prelude=REPORT_STOPS, stdout=stdout)
    disk.allow_until((tmp_path / "printed").read_bytes)
    if timed:
        wait_until(lambda: disk.stopped or (tmp_path / "out").exists())
    else:
        process.send_signal(how)
    disk.open()
    process.communicate()
    printed = (tmp_path / "printed").read_text()
    kept, whole = json.loads((tmp_path / "out").read_text()), result(*LONG_RUN[1:])
    assert process.wait() == 5 and kept["interrupted"]
    assert printed.split() == list(map(str, kept["generated_ids"]))
    finished = result(K3, "--load-state", "state")
    for key in ("prompt_ids", "generated_ids", "logits_hash", "sampling"):
        assert finished[key] == whole[key]


@pytest.mark.slow
def test_a_run_killed_at_random_moments(result, restless, disk, tmp_path):
    dice, state, kills = random.Random(0), tmp_path / "state", 0
    arguments = [*LONG_RUN, "--logprobs", 1]
    for _ in range(4):
        before = versions(tmp_path, "state")
        process = restless(*arguments, "--save-state", state)
        disk.allow_until(lambda old=before: versions(tmp_path, "state") - old)
        disk.allow(dice.randrange(500))
        time.sleep(dice.uniform(0, 0.02))  # so that the kill may come in a sweep or in a save
        process.kill()
        kills += process.wait() == -signal.SIGKILL
        arguments = ["run", K3, "--load-state", state, "--preset", "ultra"]
    with Model(K3) as model:
        assert kills == 4 and model.load_state(state).begun >= len(PROMPT)
    finished, whole = result(*arguments[1:]), result(*LONG_RUN[1:], "--logprobs", 1)
    for key in ("full_ids", "logits_hash", "prompt_logprobs", "generated_logprobs"):
        assert finished[key] == whole[key]


def test_a_closed_pipe_ends_the_run_quietly(tmp_path):
    process = spawn(*LONG_RUN, "--gen", 100_000, "--quiet", "--out", "out")
    process.stdout.read(4)
    process.stdout.close()
    assert (process.wait(), process.stderr.read()) == (5, "")
    assert json.loads((tmp_path / "out").read_text())["generated_ids"]


@pytest.mark.skipif(not os.access("/dev/full", os.W_OK), reason="needs /dev/full")
def test_a_full_disk_under_stdout_still_saves_the_state(tmp_path):
    with open("/dev/full", "w") as full:  # noqa: PTH123
        process = spawn(*LONG_RUN, "--save-state", "state", stdout=full)
    assert process.wait() == 3 and "No space left" in process.stderr.read()
    assert (tmp_path / "state").exists()


def test_help_and_version_import_nothing_slow():
    for flag, words in (("--help", "doctor"), ("--version", __version__)):
        ended = subprocess.run(
            [sys.executable, "-X", "importtime", *K3TUI[1:], flag], capture_output=True, text=True
        )
        assert words in ended.stdout
        assert not any(slow in ended.stderr for slow in ("numpy", "textual", "huggingface"))
