"""What release 4e25f54 stored opens, is not computed again, and goes on to the same bits.

These tests use only what is documented: the commands, HTTP, the public names and the file formats.
"""

import hashlib
import json
import shutil
import sqlite3
from contextlib import closing

import pytest
from helpers import DATA, DEMO, DSPARK, K3, K31, LINEAR, LING, LLAMA, QWEN3, copy_model, spawn
from safetensors.numpy import load_file
from serving import Served
from vision_models import PLAIN

from k3tui import Image, Job, Model, Sampling, generate

RELEASE = DATA / "4e25f54"
EXPECTED = json.loads((RELEASE / "expected.json").read_text())
STORED_MODEL = "/models/demo"  # the path in the home folder's files


@pytest.fixture
def oracles(vision_k3):
    kimi = {"k3": K3, "k31": K31, "kimi-linear": LINEAR, "demo": DEMO, "k3-vision": vision_k3}
    return kimi | {"ling": LING, "llama": LLAMA, "qwen3": QWEN3}


@pytest.fixture
def released_home(home):
    return shutil.copytree(RELEASE / "home", home)


@pytest.fixture
def altered(tmp_path):
    """Copies a model, and zeroes half the embedding of ids that stored work has already read.

    The fingerprint stays the same, so the answer changes only if that work is computed again.
    """

    def copy(source, *ids):
        folder = copy_model(source, tmp_path / "altered")
        shards = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
        (name,) = [name for name in shards if name.endswith("embed_tokens.weight")]
        with (folder / shards[name]).open("r+b") as file:
            header_bytes = int.from_bytes(file.read(8), "little")
            tensor = json.loads(file.read(header_bytes))[name]
            start, end = tensor["data_offsets"]
            row_bytes = (end - start) // tensor["shape"][0]
            for id_ in ids:
                file.seek(8 + header_bytes + start + id_ * row_bytes)
                file.write(bytes(row_bytes // 2))
        return folder

    return copy


def assert_as_released(found, expected):
    assert found["generated_ids"] == expected["ids"]
    assert found["logits_hash"] == expected["logits_hash"]


def joined(ids):
    return ",".join(map(str, ids))


# ---- Models and States ----


@pytest.mark.parametrize("name", EXPECTED["oracles"])
def test_fingerprints_draws_and_bits(name, oracles):
    expected = EXPECTED["oracles"][name]
    images = [Image.open(PLAIN)] if name == "k3-vision" else []
    with Model(oracles[name]) as model:
        assert model.fingerprint == expected["fingerprint"]
        for run in expected["runs"]:
            options = {"sampling": Sampling(**run["sampling"]), "stop_ids": (), "images": images}
            job = Job(model, expected["prompt"], max_tokens=16, **options)
            list(generate(job))
            assert (job.generated_ids, job.logits_hash) == (run["ids"], run["logits_hash"])


@pytest.mark.parametrize(
    ("name", "oracle", "flags"),
    [
        ("finished", "kimi-linear", []),
        ("dense", "qwen3", []),
        ("indexed", "k31", []),
        ("chat", "demo", []),
        ("image", "k3-vision", []),
        ("drafted", "k3", []),
        ("drafted", "k3", ["--draft", DSPARK]),
    ],
)
def test_a_finished_state_takes_a_follow_up(name, oracle, flags, oracles, result):
    expected, state = EXPECTED["states"][name], RELEASE / f"{name}.state"
    found = result(oracles[oracle], "--load-state", state, *expected["flags"], *flags)
    assert_as_released(found, expected)
    assert found["cached_tokens"] == expected["cached_tokens"]


def test_a_suspended_state_finishes_its_scored_job_from_its_step(altered, result):
    expected = EXPECTED["suspended"]
    model = altered(LINEAR, expected["early_id"])  # of the sweep that is suspended
    found = result(model, "--load-state", RELEASE / "suspended.state")
    assert_as_released(found, expected)
    assert found["prompt_perplexity"] == pytest.approx(expected["perplexity"], rel=1e-6)


def test_an_anonymous_cached_state_is_not_used_since_any_fine_tune_may_have_left_it(
    released_home, result
):
    expected = EXPECTED["cache"]
    found = result(LINEAR, "--ids", joined(expected["prompt"]))
    assert_as_released(found, expected)
    assert found["cached_tokens"] == 0


# ---- The app's work ----


def exported(cli):
    return json.loads(cli("sessions", "export", 1, "--format", "json").out)


def assert_includes(found, expected):
    """Later releases may add keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_includes(found[key], value)
    elif isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            assert_includes(*pair)
    else:
        assert found == expected


def move_model(home, model):
    for path in [home / "config/config.toml", *home.glob("data/work/*.json")]:
        path.write_text(path.read_text().replace(STORED_MODEL, str(model)))
    with closing(sqlite3.connect(home / "data/sessions.db")) as database, database:
        database.execute("UPDATE sessions SET model = ?", [bytes(model)])


def test_a_session_is_exported_as_it_was(released_home, cli):
    assert_includes(exported(cli), json.loads((RELEASE / "export.json").read_text()))


def test_its_replies_are_credited_to_the_session_s_model(released_home, cli):
    session = exported(cli)
    (turn,) = session["turns"]
    usage = {"model": STORED_MODEL, "tokens": len(turn["tokens"]), "seconds_per_token": None}
    assert turn["usage"] == [usage] and turn["model"] == STORED_MODEL


def test_unfinished_work_is_listed_and_can_be_given_up(released_home, cli):
    status = cli("status").out
    assert "Is this a fox?" in status and "1 queued prompt" in status
    tokens = exported(cli)["turns"][0]["tokens"]
    assert cli("stop").status == 0
    session = exported(cli)
    assert session["queued"] == [] and "And now?" in session["draft"]
    assert session["turns"][0]["tokens"] == tokens


def test_the_app_finishes_a_pending_reply_and_the_queue(released_home, altered, vision_demo, cli):
    expected = EXPECTED["session"]
    move_model(released_home, altered(vision_demo, expected["early_id"]))

    def finished():
        return [turn["finish"] for turn in exported(cli)["turns"]] == ["length", "length"]

    pseudo = pytest.importorskip("tools.terminal", reason="it needs a pseudo-terminal")
    with closing(pseudo.Terminal()) as terminal:
        terminal.wait(finished)
    session = exported(cli)
    assert session["queued"] == []
    for turn, released in zip(session["turns"], expected["turns"], strict=True):
        assert (turn["prompt"], turn["prompt_ids"]) == (released["prompt"], released["prompt_ids"])
        assert [token["id"] for token in turn["tokens"]] == released["ids"]
        logprobs = [token["logprob"] for token in turn["tokens"]]
        assert logprobs == pytest.approx(released["logprobs"], abs=1e-9)


# ---- The server ----


def test_the_same_request_goes_on_from_the_servers_checkpoint(released_home, altered):
    expected = EXPECTED["server"]
    with Served(altered(DEMO, expected["early_id"])) as server:
        answer = server.http.post("/v1/chat/completions", json=expected["request"]).json()
    (choice,) = answer["choices"]
    assert_includes(choice["message"], expected["message"])
    logprobs = [token["logprob"] for token in choice["logprobs"]["content"]]
    assert logprobs == pytest.approx(expected["logprobs"], abs=1e-9)
    assert not (released_home / "data/states/shared" / expected["checkpoint"]).exists()


def test_routes():
    bodies = {
        "/v1/chat/completions": EXPECTED["server"]["request"],
        "/v1/completions": {"prompt": "Once"},
        "/tokenize": {"prompt": "Once"},
        "/detokenize": {"tokens": [1]},
    }
    with Served(DEMO) as server:
        for method, path in EXPECTED["routes"]:
            assert server.http.request(method, path, json=bodies.get(path)).status_code == 200, path


# ---- Batches and evaluation ----


def test_an_unfinished_batch_computes_only_the_rest(cli, tmp_path):
    expected = EXPECTED["batch"]
    shutil.copytree(RELEASE / "batch", tmp_path, dirs_exist_ok=True)
    ended = cli("run", LINEAR, "--batch", "jobs.jsonl", "--ignore-eos", "--out", "results.jsonl")
    assert ended.status == 0, ended.err
    lines = (tmp_path / "results.jsonl").read_text().splitlines()
    assert len(lines) == len(expected["results"])
    results = {f"{line['id']} {line.get('sample', 0)}": line for line in map(json.loads, lines)}
    for key, released in expected["results"].items():
        assert_as_released(results[key], released)
    for key, count in expected["cached_tokens"].items():
        assert results[key]["cached_tokens"] == count
    assert set(EXPECTED["batch_fields"]) <= {field for line in results.values() for field in line}
    assert not [*tmp_path.glob("results.partial*"), *tmp_path.glob("results.jsonl.states/*.state")]


def assert_same_evaluation(path):
    found, expected = json.loads(path.read_text()), EXPECTED["perplexity"]["result"]
    released = {key: value for key, value in expected.items() if key != "version"}
    assert {key: found[key] for key in released} == pytest.approx(released, rel=1e-9)


def routing(path):
    arrays = load_file(path)
    return arrays["counts"], arrays["weights"]


def test_an_unfinished_perplexity_run_computes_only_the_rest(altered, cli, tmp_path):
    shutil.copytree(RELEASE / "perplexity", tmp_path, dirs_exist_ok=True)
    model = altered(DEMO, *EXPECTED["perplexity"]["early_ids"])  # a window done, and one suspended
    outputs = ["--out", "whole.json", "--routing", "whole.routing"]
    ended = cli("perplexity", model, "text.txt", "--context", 12, "--chunks", 3, *outputs)
    assert ended.status == 0, ended.err
    assert_same_evaluation(tmp_path / "whole.json")
    pairs = zip(routing("whole.routing"), routing(RELEASE / "finished.routing"), strict=True)
    assert all((found == released).all() for found, released in pairs)


def test_the_parts_of_a_perplexity_run_merge(cli, tmp_path):
    assert cli("merge", *RELEASE.glob("part-*.json"), "--out", "whole.json").status == 0
    assert_same_evaluation(tmp_path / "whole.json")


def test_routing_files_merge(cli):
    parts = [RELEASE / "finished.routing", RELEASE / "perplexity/whole.routing"]
    assert cli("merge", *parts, "--out", "sum.routing").status == 0
    for total, first, second in zip(routing("sum.routing"), *map(routing, parts), strict=True):
        assert (total == first + second).all()


# ---- Mirrors and downloads ----


@pytest.fixture
def mirror(home, tmp_path):
    """The release's two records, and the bytes that they list."""
    drive = tmp_path.resolve() / "drive"
    (contents,) = RELEASE.glob("mirror/*/contents.json")
    folder = shutil.copytree(contents.parent, drive / contents.parent.name)
    for name, ranges in json.loads(contents.read_text())["ranges"].items():
        shard = (LINEAR / name).read_bytes()
        with (folder / name).open("wb") as file:
            for start, end in ranges:
                file.seek(start)
                file.write(shard[start:end])

    (record,) = RELEASE.glob("mirror/mirrors/*/*.json")
    records = home / "data/mirrors" / record.parent.name
    records.mkdir(parents=True)
    name = hashlib.sha256(bytes(drive)).hexdigest()[:16]  # as the release names it
    text = record.read_text().replace("/drive", json.dumps(str(drive))[1:-1])
    (records / f"{name}.json").write_text(text)
    return drive


def test_a_mirror_is_remembered_with_what_it_holds(mirror, cli, result):
    (row,) = [line for line in cli("mirror", LINEAR).out.splitlines() if str(mirror) in line]
    assert row.removeprefix(str(mirror)).split() == EXPECTED["mirror"]
    expected = EXPECTED["oracles"]["kimi-linear"]
    found = result(LINEAR, "--ids", joined(expected["prompt"]), "--gen", 16, "--ignore-eos")
    assert_as_released(found, expected["runs"][0])
    assert cli("mirror", LINEAR, mirror, "--forget").status == 0
    assert str(mirror) not in cli("mirror", LINEAR).out


@pytest.fixture
def downloaded(tmp_path):
    folder = copy_model(LINEAR, tmp_path / "downloaded")
    shutil.copy(RELEASE / "k3tui-download.json", folder)
    return folder


def test_a_finished_download_needs_no_network(downloaded):
    process = spawn("download", "someone/tiny", downloaded, env={"HF_HUB_OFFLINE": "1"})
    _, errors = process.communicate()
    assert process.returncode == 0, errors


def test_the_sums_of_a_download_are_checked(downloaded, cli):
    assert cli("verify", downloaded, "--deep").status == 0
    with (downloaded / "config.json").open("a") as file:
        file.write("\n")
    ended = cli("verify", downloaded, "--deep")
    assert ended.status != 0 and "config.json" in ended.out + ended.err
