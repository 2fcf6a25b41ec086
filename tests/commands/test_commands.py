"""doctor, info, verify, bench and completion, and the demo that they default to."""

import json
import re
import subprocess
from pathlib import Path

import pytest
from helpers import DEMO, K3, Outcome, overwrite

import k3tui
from k3tui import Model
from k3tui.catalog import demo as demo_module
from k3tui.catalog import speeds
from k3tui.diagnostics import bench
from k3tui.engine.presets import PRESETS
from k3tui.system import allocated_bytes
from k3tui.units import MB


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(demo_module, "WIDENED_BYTES", 20 * MB)
    monkeypatch.setattr(speeds, "TEST_FILE_BLOCKS", 2)


def test_widening_leaves_the_demo_s_function_unchanged(demo):
    fractions = []
    with Model(report=lambda _, fraction: fractions.append(fraction)) as wide:
        assert wide.engine.trunk.size > 20 * MB > 2 * demo.engine.trunk.size
        assert Outcome(wide).bits == Outcome(demo).bits
        assert all(allocated_bytes(p) >= p.stat().st_size for p in wide.checkpoint.paths)
    assert (fractions[0], fractions[-1]) == (0, 1)
    assert sum(path.stat().st_size for path in DEMO.iterdir()) < 12 * MB


def test_a_damaged_widened_demo_is_made_again():
    with Model() as first:
        first.checkpoint.paths[3].write_bytes(b"")
    with Model() as second:
        assert second.fingerprint == first.fingerprint


@pytest.mark.parametrize("fault", ["no room", "no cache"])
def test_the_demo_runs_unwidened_if_it_must(fault, cli, home, monkeypatch):
    if fault == "no room":
        monkeypatch.setattr(demo_module, "free_space", lambda _: MB)
    else:
        home.write_text("a file in the way")
    status, out, err = cli("run", "--prompt", "Once upon a time")
    assert status == 0 and out and "could not be widened" in err


def test_doctor_with_a_model(cli):
    status, out, _ = cli("doctor", DEMO)
    assert status == 0 and "Ready." in out and out.endswith(f"k3tui {DEMO}\n")
    assert all(re.search(rf"^{preset} .* a token", out, re.MULTILINE) for preset in PRESETS)


def test_doctor_leads_to_the_first_real_model_or_to_the_one_asked_for(cli, monkeypatch):
    monkeypatch.setattr("k3tui.library.entries.free_space", lambda _: 20_000 * MB)
    out = cli("doctor").out
    assert re.findall(r"^  k3tui download (\S+)", out, re.MULTILINE) == ["granite"]
    assert re.search(r"^gpt-oss-20b +13.8 GB +fits", out, re.MULTILINE)
    assert re.search(r"^gpt-oss-120b +65.2 GB +45.2 GB short", out, re.MULTILINE)
    assert "qwen3-4b" not in out
    assert cli("doctor", "qwen3-4b").out.endswith("k3tui download qwen3-4b\n")


def test_doctor_never_calls_a_folder_without_a_whole_model_ready(cli, folder, tmp_path):
    overwrite(folder, "weight_scale", b"\0")
    (tmp_path / "empty").mkdir()
    for arguments, expected in (((), 0), (("empty",), 2), (("nowhere",), 2), ((folder,), 2)):
        status, out, err = cli("doctor", *arguments)
        assert status == expected and "Next:\n  k3tui" in out
        assert not re.search(r"\bready\b", out + err, re.IGNORECASE)


def test_info_and_list_presets(cli):
    out = cli("info", K3).out
    assert "13 layers (9 KDA, 4 MLA)" in out and "12 a layer, 3 chosen, MXFP4" in out
    assert re.search(r"^ultra .* 0 of 13", cli("run", K3, "--list-presets").out, re.MULTILINE)


def test_verify_names_every_bad_file(cli, folder):
    assert "Nothing is wrong" in cli("verify", folder, "--deep").out
    bad = [
        overwrite(folder, "layers.4.block_sparse_moe.experts.7.w2.weight_scale", b"\xff"),
        overwrite(folder, "layers.8.self_attn.k_proj.weight", b"\0"),
    ]
    status, out, _ = cli("verify", folder, "--deep")
    assert status == 2 and re.findall(r"model-\S+safetensors", out) == [path.name for path in bad]
    assert "NaN scale in language_model.model.layers.4.block_sparse_moe.experts.7" in out


def test_bench(cli):
    status, out, _ = cli("bench", K3, "--json", "--gen", 2, "--prompt-tokens", 4)
    found = json.loads(out)
    read = [timing["bytes_read_per_token"] for timing in found["rungs"]]
    assert status == 0 and found["same_logits"] and min(found["limits"].values()) > 0
    assert len(read) == 6 and read[0] > 10 * read[-2]


def test_bench_writes_its_own_model_after_saying_how_big(cli, monkeypatch):
    tiny = json.loads((K3 / "config.json").read_text())["text_config"]
    monkeypatch.setattr(bench, "REAL_WIDTH", tiny)
    monkeypatch.setattr(bench, "free_space", lambda _: 10**10)
    status, out, err = cli("bench", "--synthesise", "own", "--gen", 1, "--prompt-tokens", 2)
    assert status == 0 and err.startswith("Writing 9.4 GB to own") and "same logits" in out


def test_completion_for_bash(cli):
    script = cli("completion", "bash").out
    ask = 'COMP_WORDS=(k3tui run --prompt-f); COMP_CWORD=2; _shtab_k3tui; echo "${COMPREPLY[@]}"'
    assert (
        subprocess.check_output(["bash", "-c", f"{script}\n{ask}"], text=True) == "--prompt-file\n"
    )


def test_a_misspelt_command_and_an_app_with_no_terminal(cli):
    assert "Did you mean download?" in cli("dowload", "kimi-k3").err
    assert "use `k3tui run`" in cli(K3).err


def test_the_examples_in_the_docs_run(capsys):
    page = (Path(__file__).parents[2] / "docs/api.md").read_text(encoding="utf-8")
    examples = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    for example in examples:
        exec(example, {})
        assert capsys.readouterr().out.strip()
    assert len(examples) >= 3
    assert all(getattr(k3tui, name) and f"`{name}" in page for name in k3tui.__all__)
