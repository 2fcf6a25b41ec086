"""download, verify, info, the synthetic writer and bench, for each way that weights are stored."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import GPT_OSS, QWEN3_MOE, QWEN35, QWEN35_FP8, QWEN35_MOE, overwrite
from hub import shards_fetched

from k3tui import Job, Model, generate
from k3tui.catalog.releases import RELEASES
from k3tui.generation.hooks import Hooks
from k3tui.request.request import Request

SMALL = {"hidden_size": 128, "intermediate_size": 128, "vocab_size": 256}
ORACLES = {  # with a tensor to damage, and words that `info` must have
    "gpt-oss-20b": (GPT_OSS, "down_proj_blocks", "GQA with a sliding window of 8"),
    "qwen3-coder-30b": (QWEN3_MOE, "experts.1.up_proj.weight", "chosen, BF16"),
    "qwen3.5-27b": (QWEN35, "in_proj_z.weight", "gated delta net"),
    "qwen3.6-35b": (QWEN35_MOE, "experts.gate_up_proj", "chosen, BF16"),
    "qwen3.6-35b-fp8": (QWEN35_FP8, "experts.1.down_proj.weight_scale_inv", "chosen, block FP8"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ORACLES)
def test_a_release_is_fetched_in_part_and_then_whole_and_is_checked(name, hub, cli):
    oracle, tensor, words = ORACLES[name]
    files = {path.name: path.read_bytes() for path in oracle.iterdir()}
    copies = dict.fromkeys(["original/model.safetensors", "metal/model.bin"], b"the same again")
    hub.name = RELEASES[name].repository
    hub.commits[RELEASES[name].revision or hub.head] = files | copies
    assert cli("download", name, "m", "--layers", 1).status == 0
    assert cli("run", "m", "--layers", 1, "--ids", 1).status == 0
    if oracle is QWEN35_FP8:  # in the others, layers share files
        assert shards_fetched(hub) == ["layers-0.safetensors", "outside.safetensors"]

    assert cli("download", name, "m").status == 0
    wanted = [file for file in files if file.endswith(".safetensors") and file[:3] != "mtp"]
    assert shards_fetched(hub) == sorted(wanted)
    assert "Nothing is wrong" in cli("verify", "m", "--deep").out
    assert words in cli("info", "m").out and "Ready" in cli("doctor", "m").out

    Path("m/k3tui-download.json").unlink()  # so that no sum gives the damage away
    overwrite(Path("m"), tensor, b"\0")
    status, out, _ = cli("verify", "m", "--deep")
    assert status == 2 and "has only zeros in" in out and tensor in out


def narrowed(name):
    """A release's shape, with its depth and its kinds of layer but small matrices."""
    shape = RELEASES[name].shape
    small = SMALL | {"num_attention_heads": 8, "linear_num_key_heads": 1}
    small |= {"linear_num_value_heads": 2, "moe_intermediate_size": 128}
    small |= {"shared_expert_intermediate_size": 128, "num_experts": 32}
    if "text_config" in shape:
        return shape | {"text_config": shape["text_config"] | small}
    return shape | small


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["granite", "gpt-oss-20b", "qwen3-30b-fp8", "qwen3.6-35b", "qwen3.6-35b-fp8"]
)
def test_bench_writes_a_stand_in_with_sane_logits_and_varied_routing(name, cli, monkeypatch):
    monkeypatch.setitem(RELEASES, name, RELEASES[name]._replace(shape=narrowed(name)))
    command = "bench", name, "--synthesise", "m", "--layers", 4, "--gen", 1, "--prompt-tokens", 2
    status, out, _ = cli(*command, "--json")
    assert status == 0 and json.loads(out)["same_logits"]

    logits, routes = [], []
    hooks = Hooks(
        logits=lambda _, rows: logits.extend(rows.copy()),
        routes=lambda _, rows: routes.extend(rows.copy()),
    )
    with Model("m", layers=4) as model:
        request = Request(tuple(range(32)), max_tokens=1).checked()
        list(generate(Job.from_request(model, request, hooks=hooks)))
    assert 0.1 < np.std(logits) < 3
    assert len(np.unique(np.array(routes)[:, -1, :, 0])) > 24  # of 32, in the last layer


def test_a_stand_in_needs_a_known_shape_and_a_folder_of_its_own(cli, folder):
    assert "`k3tui models` lists" in cli("bench", folder, "--synthesise", "m").err
    assert "already holds other files" in cli("bench", "granite", "--synthesise", folder).err


@pytest.mark.slow
def test_info_describes_a_release_before_it_is_downloaded(cli, monkeypatch):
    monkeypatch.setattr("k3tui.catalog.speeds.measure_test_file", lambda *_: 7e9)
    out = cli("info", "qwen3.6-35b-fp8").out
    assert "40 layers (30 gated delta net, 10 GQA)" in out and "8 chosen, block FP8" in out
