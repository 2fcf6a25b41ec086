"""The self-test, with the demo standing in for Kimi K3 and its answers from tests/reference.py."""

import hashlib
import json
import re
import shutil
import sys
import threading
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from helpers import DEMO, K3, copy_model, overwrite, tune
from hub import shards_fetched
from reference import Reference, sigmoid

from k3tui import Model
from k3tui.catalog import demo as demo_module
from k3tui.catalog.projection import ReleaseCheckpoint
from k3tui.catalog.releases import RELEASES, release_name
from k3tui.catalog.synthetic import synthesise
from k3tui.diagnostics.expectations import (
    GreedyIds,
    GreedyText,
    MeanLogits,
    Observation,
    RoutedExperts,
    TopLogits,
)
from k3tui.diagnostics.known_answers import ANSWER_KEYS, AnswerSource, KnownAnswer
from k3tui.diagnostics.selftest import CheckStatus, Verdict, run_selftest
from k3tui.reporter import Reporter

KIMI_K3 = RELEASES["kimi-k3"]
SOURCE = AnswerSource("the reference", "high")
PROMPT = (2206, 686, 258, 515)


class FirstLayers(Reference):
    """The demo's first layers, which keeps each layer's routed experts."""

    def __init__(self, layers):
        super().__init__(DEMO)
        self.c["num_hidden_layers"] = layers
        self.routes = {}

    def moe(self, p, x):
        scores = sigmoid(self.times(f"{p}gate", x)) + self.w(f"{p}gate.e_score_correction_bias")
        chosen = (-scores).argsort()[:, : self.c["num_experts_per_token"]]
        self.routes[int(p.split(".")[2])] = chosen.tolist()
        return super().moe(p, x)


@cache
def partial_answers():
    two = FirstLayers(2)
    logits = two.logits(list(PROMPT))
    return [
        KnownAnswer(PROMPT, GreedyIds([int(logits[-1].argmax())]), SOURCE, layers=2),
        KnownAnswer(PROMPT, RoutedExperts(two.routes), SOURCE, layers=2),
        KnownAnswer(PROMPT, MeanLogits(logits.mean(-1).tolist(), 1e-4), SOURCE, layers=2),
    ]


@pytest.fixture
def key(monkeypatch):
    """Kimi K3's answer key, with the demo's shape, sums and answers."""
    demo = ANSWER_KEYS["demo"]
    text = KnownAnswer("Once upon a time", GreedyText(" there was", 3), SOURCE)
    names = ["config.json", "model-00002-of-000014.safetensors"]
    stand_in = ANSWER_KEYS[KIMI_K3.repository]._replace(
        outline=demo.outline,
        sums={name: hashlib.sha256((DEMO / name).read_bytes()).hexdigest() for name in names},
        answers=[*partial_answers(), *demo.answers, text],
    )
    monkeypatch.setitem(ANSWER_KEYS, KIMI_K3.repository, stand_in)
    return stand_in


@pytest.fixture
def k3_hub(hub, key):
    hub.name = KIMI_K3.repository
    hub.commits[KIMI_K3.revision] = hub.files
    return hub


@pytest.fixture
def answering(monkeypatch):
    """Makes it seem that there is a terminal, at which a user types a line."""

    def answer(line):
        monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
        monkeypatch.setattr(sys.stdin, "readline", lambda: line)
        monkeypatch.setattr(sys.stderr, "isatty", lambda: True)

    return answer


def marks(report):
    return re.findall(r"^(ok|FAILED|differs|skipped) ", report, re.MULTILINE)


def damaged_shard(tmp_path):
    """The name and bytes of the demo's second layer, with other weights in its router."""
    shard = overwrite(copy_model(DEMO, tmp_path / "x"), "1.block_sparse_moe.gate.weight", b"\0>")
    name = "model-00002-of-000014.safetensors"
    return {name: shard.with_name(name).read_bytes()}


def test_the_demo_passes_and_its_report_can_be_reproduced(cli, result, monkeypatch, tmp_path):
    monkeypatch.setattr(demo_module, "WIDENED_BYTES", 20_000_000)
    status, out, err = cli("selftest")
    assert status == 0 and marks(out) == ["ok"] * 4 and out.endswith("Passed.\n")
    assert "should take about" in err and "Trust: high" in out and str(tmp_path) not in out
    run = result("--ids", "1,2,3,4,5,6,7,8", "--gen", 6, "--ignore-eos")
    assert f"logits_hash  {run['logits_hash']}\n" in out


@pytest.mark.slow
def test_the_demo_s_answers_are_the_reference_s():
    ids, top = ANSWER_KEYS["demo"].answers
    logits = Reference(DEMO).logits([*ids.prompt, *ids.expected.ids[:-1]])[len(ids.prompt) - 1 :]
    assert logits.argmax(-1).tolist() == list(ids.expected.ids)
    assert {id_: round(logits[0, id_], 5) for id_ in top.expected.logits} == top.expected.logits


def test_each_answer_key_has_its_release_s_shape():
    keys = {release_name(repository): key for repository, key in ANSWER_KEYS.items()}
    for name in keys.keys() & RELEASES.keys():
        config = ReleaseCheckpoint(name).config
        assert keys[name].outline == (
            config.family,
            config.layers,
            config.hidden,
            config.vocabulary,
        )
    assert ANSWER_KEYS[KIMI_K3.repository].revision == KIMI_K3.revision


def test_random_weights_fail_the_perplexity(cli, tmp_path):
    description = json.loads((DEMO / "config.json").read_text())
    description["text_config"] |= {"hidden_size": 32}
    folder = synthesise(tmp_path / "random", description)
    for name in ("tiktoken.model", "tokenizer_config.json"):
        shutil.copyfile(DEMO / name, folder / name)
    status, out, _ = cli("selftest", folder)
    assert status == 1 and "No answer is known" in out and marks(out) == ["FAILED", "ok"]


def test_with_nothing_to_go_by_it_does_not_pass(cli):
    status, out, _ = cli("selftest", K3, "--layers", 2)
    assert status == 2 and marks(out) == ["skipped", "ok"] and "Inconclusive" in out


def test_the_budgets_differ_in_what_they_read_and_must_not_in_bits(monkeypatch):
    given, streamed = run_selftest(K3, Reporter(), threading.Event(), 2).runs
    assert streamed.resident_bytes == 0 and streamed.bytes_per_token > 5 * given.bytes_per_token

    def streamed_wrongly(model, runs, *args, sweep=Model.sweep):
        done = yield from sweep(model, runs, *args)
        if not model.engine.plan.pinned_bytes:
            runs[0].logits[-1, 0] = np.nextafter(runs[0].logits[-1, 0], np.inf)
        return done

    monkeypatch.setattr(Model, "sweep", streamed_wrongly)
    test = run_selftest(K3, Reporter(), threading.Event(), 2)
    assert test.same_bits.status is CheckStatus.FAILED and test.verdict is Verdict.FAILED


def test_a_budget_that_pins_nothing_is_no_second_budget(cli):
    assert marks(cli("selftest", K3, "--layers", 2, "--preset", "ultra").out) == ["skipped"] * 2


def test_a_stop_keeps_what_was_found(key):
    stop = threading.Event()
    fractions = []

    def report(task, fraction):
        if task == "Testing":
            stop.set()
        elif task == "Testing 2 layers":
            fractions.append(fraction)

    test = run_selftest(DEMO, Reporter(report), stop)
    assert test.verdict is Verdict.STOPPED and len(test.checks) == 3
    assert fractions == sorted(fractions) and fractions[-1] == pytest.approx(1)


@pytest.mark.slow
def test_k3_is_tested_on_three_shards_and_then_whole(k3_hub, cli):
    assert "download kimi-k3 --layers 2" in cli("selftest", "kimi-k3").err
    assert "k3tui selftest kimi-k3 --layers 2" in cli("download", "kimi-k3", "--layers", 2).out
    status, out, _ = cli("selftest", "kimi-k3")
    assert status == 0 and "2 of 13 layers" in out and marks(out) == [*["ok"] * 3, "skipped", "ok"]
    assert "Only the first 2 layers" in out

    status, out, err = cli("download", "kimi-k3")  # with no terminal
    assert status == 0 and "(24 GB)" in err and "k3tui selftest kimi-k3  " in out
    assert len(shards_fetched(k3_hub)) == 14
    assert cli("pack", "kimi-k3").status == 0
    status, out, err = cli("selftest", "kimi-k3")
    assert status == 0 and "13 of 13 layers" in out and marks(out) == ["ok"] * 8
    assert "packed" in out and "instead of the pack" not in err
    assert "24 GB" not in cli("download", "kimi-k3").err


@pytest.mark.slow
@pytest.mark.parametrize(("typed", "checked"), [("\n", True), ("no\n", False)])
def test_download_offers_the_check_first(typed, checked, k3_hub, answering, cli):
    answering(typed)
    status, out, err = cli("download", "kimi-k3", "m")
    assert status == 0 and "[Y/n]" in err and ("Passed." in out) == checked
    assert len(shards_fetched(k3_hub)) == 14


def test_a_failed_check_stops_the_download(k3_hub, answering, cli, tmp_path):
    k3_hub.files |= damaged_shard(tmp_path)
    answering("y\n")
    status, out, err = cli("download", "kimi-k3")
    assert status == 1 and re.search("FAILED .* layer 1 lacks", out) and "not fetched" in err
    assert len(shards_fetched(k3_hub)) == 3


@pytest.mark.slow
def test_another_revision_is_compared_but_not_held_to_the_answers(k3_hub, cli, tmp_path):
    k3_hub.commits[k3_hub.head] = k3_hub.files | damaged_shard(tmp_path)
    assert cli("download", "kimi-k3", "--layers", 2, "--revision", "main").status == 0
    out = cli("selftest", "kimi-k3").out
    assert "another revision" in out and "differs" in marks(out) and "FAILED" not in out


@pytest.mark.slow
def test_a_copy_is_known_by_its_sums_and_a_fine_tune_is_not_held_to_its_answers(key, cli):
    folder = copy_model(DEMO, Path("copy"))
    assert "whose sums these have" in cli("selftest", folder, "--layers", 2).out
    status, out, _ = cli("selftest", tune(folder, "shared_experts.up_proj", 100))
    assert status == 0 and "may be a fine-tune" in out and "differs" in marks(out)


ROUTES = [np.array([[[id_, 0.5] for id_ in ids]]) for ids in ([1, 2, 3], [4, 5, 6])]


@pytest.mark.parametrize(
    ("expected", "agrees"),
    [
        (RoutedExperts({0: [[3, 2, 1], [4, 5, 6]]}), True),
        (RoutedExperts({0: [[1, 2, 9], [4, 5, 6]]}), True),
        (RoutedExperts({0: [[1, 2, 9], [4, 5, 9]]}), False),
        (RoutedExperts({0: [[9, 2, 3], [4, 5, 6]]}), False),
        (GreedyIds([7, 8]), True),
        (GreedyIds([7, 9]), False),
        (GreedyText("ab", 2), True),
        (GreedyText("b", 2), False),
        (TopLogits({1: 2.05}, 0.1), True),
        (TopLogits({0: 1, 1: 2.2}, 0.1), False),
        (MeanLogits([0.7], 0.1), False),
    ],
)
def test_what_each_kind_of_answer_allows(expected, agrees):
    observed = Observation([7, 8], "abc", np.array([1.0, 2.0]), [0.5], ROUTES)
    assert expected.compare(observed).agrees == agrees
