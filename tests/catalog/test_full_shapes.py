"""The catalog's shapes against the published figures, and runs at those shapes."""

import json
from pathlib import Path

import pytest
from full_shapes import PROMPT_IDS, UNREAD, Published, size_of
from helpers import spawn

from k3tui.catalog.projection import Projection, Rates, ReleaseCheckpoint
from k3tui.catalog.releases import RELEASES
from k3tui.checkpoint import layout
from k3tui.checkpoint.config import read_config
from k3tui.units import GB

SHARED = Path(__file__).parents[3] / "shared/data"
CONFIGS = {
    "gpt-oss-20b": "gpt-oss/config-20b.json",
    "gpt-oss-120b": "gpt-oss/config-120b.json",
    "qwen3-30b": "qwen/Qwen3-30B-A3B/config.json",
    "qwen3-30b-fp8": "qwen/Qwen3-30B-A3B-FP8/config.json",
    "qwen3.6-35b": "qwen/Qwen3.6-35B-A3B/config.json",
    "qwen3.6-35b-fp8": "qwen/Qwen3.6-35B-A3B-FP8/config.json",
}
FIGURES = {  # GB on disk, and GB read for a token
    "gpt-oss-20b": ("13.8", "3.71"),
    "gpt-oss-120b": ("65.2", "5.00"),
    "qwen3-30b": ("61.1", "6.1"),
    "qwen3-30b-fp8": ("31.2", "3.4"),
    "qwen3-235b": ("470", "43.1"),
    "qwen3-235b-fp8": ("236", "22.2"),
    "qwen3.6-35b": ("71.9", "5.9"),
    "qwen3.6-35b-fp8": ("37.5", "3.5"),
    "qwen3.5-122b": ("250", "18.0"),
    "qwen3.5-122b-fp8": ("127", "9.8"),
    "qwen3.5-397b": ("807", "32.7"),
    "qwen3.5-397b-fp8": ("406", "17.5"),
    "qwen3.6-27b": ("55.6", "51.2"),
    "qwen3.6-27b-fp8": ("30.9", "26.9"),
}
TENSORS = {
    "gpt-oss-20b": 459,
    "gpt-oss-120b": 687,
    "qwen3-30b": 18_867,
    "qwen3.6-35b": 1_045,
    "qwen3.6-35b-fp8": 64_196,
}


def rounded_like(figure, size):
    return f"{size / GB:.{len(figure.partition('.')[2])}f}"


def token_bytes(checkpoint):
    return Projection(checkpoint, Rates(GB, 0, GB, GB), packed=False).cost_model.token_bytes


@pytest.mark.slow
@pytest.mark.parametrize("name", FIGURES)
def test_projected_bytes_are_the_published_ones(name):
    on_disk, a_token = FIGURES[name]
    tensors = Published(RELEASES[name].shape).tensors()
    checkpoint = ReleaseCheckpoint(name)
    assert checkpoint.size == size_of(t for t in tensors if not t[0].startswith(UNREAD))
    assert rounded_like(on_disk, size_of(tensors)) == on_disk
    assert rounded_like(on_disk, RELEASES[name].size) == on_disk
    assert rounded_like(a_token, token_bytes(checkpoint)) == a_token
    if name in TENSORS:
        assert len(tensors) == TENSORS[name]


def test_granite_s_projected_bytes():
    checkpoint = ReleaseCheckpoint("granite")
    assert rounded_like("2.67", checkpoint.size) == "2.67"
    assert token_bytes(checkpoint) == pytest.approx((0.15 + 0.10 + 0.60) * GB, abs=0.01 * GB)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_shape_is_that_of_the_makers_config(name):
    if not (SHARED / CONFIGS[name]).exists():
        pytest.skip("the makers' configs are not distributed")
    theirs, ours = read_config(SHARED / CONFIGS[name]), ReleaseCheckpoint(name).config
    assert (ours.moe, ours.context, ours.block_fp8) == (
        theirs.moe,
        theirs.context,
        theirs.block_fp8,
    )
    for layer in range(max(ours.layers, theirs.layers)):
        assert [*layout.layer_weights(ours, layer, 8)] == [*layout.layer_weights(theirs, layer, 8)]
    assert [*layout.head_weights(ours)] == [*layout.head_weights(theirs)]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt-oss-120b", "qwen3.6-35b-fp8"])
def test_a_full_shape_runs_in_a_small_budget(name, tmp_path):
    folder = Published(RELEASES[name].shape).write_sparse(tmp_path / "model")
    ids = ",".join(map(str, range(PROMPT_IDS - 4, PROMPT_IDS)))
    flags = "--allow-zeros", "--memory", "1.5GB", "--ids", ids, "--gen", 2, "--spec", 0
    process = spawn("run", folder, *flags, "--out", "result.json")
    _, err = process.communicate()
    assert process.returncode == 0, err
    result = json.loads(Path("result.json").read_text())
    assert len(result["generated_ids"]) == 2 and result["peak_rss_bytes"] <= 1.5 * GB
    assert result["sweeps"][-1]["bytes_read"] > token_bytes(ReleaseCheckpoint(name)) - 1.5 * GB
