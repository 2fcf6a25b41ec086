import errno
import hashlib
import json
import re
import signal
import sys
import time
from email.utils import formatdate
from pathlib import Path

import pytest
from helpers import DATA, DEMO, K31, LLAMA, PATIENCE, arrays_of, spawn, wait_until
from hub import LISTING, PAGE, VISION, shards_fetched, xet_hash
from huggingface_hub import close_session, constants, hf_hub_download
from vision_models import ENCODER_SHARDS, PLAIN

from k3tui import Model
from k3tui.catalog.download import folders
from k3tui.catalog.find import find_folder, known_models
from k3tui.catalog.releases import DRAFT_RELEASES, RELEASES
from k3tui.catalog.shard_writer import write_shard
from k3tui.catalog.sums import RECORD
from k3tui.checkpoint.checkpoint import Checkpoint
from k3tui.checkpoint.file_sums import Stamp, known_sum
from k3tui.checkpoint.links import locate
from k3tui.checkpoint.shards import INDEX
from k3tui.storage import pack

SHARD = "model-00003-of-000014.safetensors"


def starts(hub):
    return [start for name, start in hub.transfers if name == SHARD]


def test_a_model_is_fetched_and_then_opens_by_its_name(hub, cli, demo):
    status, out, _ = cli("download", hub.name)
    assert status == 0 and f"k3tui doctor {hub.name}" in out
    assert not {VISION, "modeling.py"} & {name for name, _ in hub.transfers}
    with Model(hub.name) as model:
        assert model.fingerprint == demo.fingerprint and model.tokenizer
    assert "19 sums" in cli("verify", hub.name, "--deep").out


def test_the_vision_encoder_is_added_on_request(hub, cli, vision_demo):
    assert "takes no images" in cli("download", hub.name, "m", "--vision").err
    hub.commits[hub.head] = {path.name: path.read_bytes() for path in vision_demo.iterdir()}
    run = "run", "m", "--prompt", "Once", "--image", PLAIN
    assert cli("download", hub.name, "m").status == 0 and len(shards_fetched(hub)) == 14
    assert "`k3tui download --vision`" in cli(*run).err
    assert cli("download", hub.name, "m", "--vision").status == 0 and len(shards_fetched(hub)) == 16
    assert "vision encoder" in cli("verify", "m").out and "encoder of" in cli("info", "m").out
    Path("m", ENCODER_SHARDS[0].name).unlink()
    assert cli("verify", "m").status == 2
    assert cli("download", hub.name, "m").status == cli(*run).status == 0


def test_layers_then_the_rest_from_the_same_revision(hub, cli, demo):
    assert cli("download", hub.name, "m", "--layers", 2).status == 0
    assert [name[6:11] for name in shards_fetched(hub)] == ["00001", "00002", "00014"]
    assert cli("run", "m", "--layers", 2, "--prompt", "Once").status == 0
    hub.head = "b" * 40
    hub.commits[hub.head] = {**hub.files, SHARD: b"changed since"}
    assert cli("download", hub.name, "m").status == 0 and len(shards_fetched(hub)) == 14
    with Model("m") as model:
        assert model.fingerprint == demo.fingerprint
    assert "holds revision aaaa" in cli("download", hub.name, "m", "--revision", "main").err


@pytest.mark.parametrize("redirects", [True, False])
def test_one_shard_from_a_mirror_that_lists_only_names(redirects, hub, cli, monkeypatch, tmp_path):
    arrays = {k: v for shard in LLAMA.glob("*.safetensors") for k, v in arrays_of(shard).items()}
    write_shard(tmp_path / "whole", arrays)
    wanted = {path.name: path.read_bytes() for path in LLAMA.glob("*config.json")}
    wanted["model.safetensors"] = (tmp_path / "whole").read_bytes()
    wanted |= dict.fromkeys(["tokenizer_config.json", "special_tokens_map.json"], b"{}")
    wanted |= {"tokenizer.json": b"[]", "chat_template.jinja": b"{{ messages }}"}
    strays = ("onnx/model.onnx", "runs/a.safetensors", "optimizer.safetensors", "merges.txt")
    hub.commits[hub.head] = wanted | dict.fromkeys(strays, b"not needed")
    hub.names_only, hub.redirects = True, redirects
    hub.faults = {"config.json": ["corrupts"], "model.safetensors": ["drops", "corrupts"]}
    monkeypatch.setitem(RELEASES, "smollm2", RELEASES["smollm2"]._replace(repository=hub.name))
    assert "\n  k3tui smollm2\n" in cli("download", "smollm2").out
    ((folder, repository),) = known_models().items()
    assert {p.name: p.read_bytes() for p in folder.iterdir() if p.name != RECORD} == wanted
    assert repository == hub.name and find_folder("SmolLM2") == folder


def test_a_file_of_no_stated_length_is_not_written(hub, cli, tmp_path):
    hub.names_only, hub.redirects, hub.lengths = True, False, False
    status, _, err = cli("download", hub.name, "m")
    assert status == 2 and "no length for config.json" in err and not hub.transfers
    assert not (tmp_path / "m/config.json").exists()


def fetch_with_hf(hub, **where):
    """Leaves the model as `hf download` does, and returns its folder."""
    hub.redirects, hub.commits["c" * 40] = False, hub.files
    paths = [hf_hub_download(hub.name, name, **where) for name in hub.files]
    hub.transfers.clear()
    return Path(paths[0]).parent


@pytest.fixture
def snapshot(hub, tmp_path, monkeypatch):
    """In the cache of a machine that is offline, with the shards in Xet's shared store."""
    folder = fetch_with_hf(hub)
    for blob in [shard.resolve() for shard in folder.glob("*.safetensors")]:
        name = xet_hash(blob.read_bytes())
        (store := tmp_path / "hf/hub/blobs" / name[:2]).mkdir(parents=True, exist_ok=True)
        blob.rename(store / name)
        blob.symlink_to(f"../../blobs/{name[:2]}/{name}")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return folder


def test_a_model_in_the_hugging_face_cache_needs_no_network(hub, snapshot, cli, demo):
    assert f"{snapshot} is complete" in cli("download", hub.name).out
    assert known_models() == {snapshot: hub.name}
    assert cli("download", hub.name, "copy").status == 0
    for name in (hub.name, "copy"):
        with Model(name) as model:
            assert model.fingerprint == demo.fingerprint and model.tokenizer
        assert "Nothing is wrong" in cli("verify", name, "--deep").out


def test_a_part_of_a_model_in_the_cache_is_not_taken_for_all(hub, snapshot, cli, monkeypatch):
    (snapshot / "tiktoken.model").unlink()
    assert "HF_HUB_OFFLINE is set" in cli("download", hub.name).err
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    assert cli("download", hub.name).status == 0
    with Model(hub.name) as model:
        assert model.tokenizer


@pytest.mark.parametrize("place", ["cache", "local dir"])
def test_verify_uses_the_sums_that_hf_leaves(place, hub, cli, request):
    cached = place == "cache"
    folder = request.getfixturevalue("snapshot") if cached else fetch_with_hf(hub, local_dir="m")
    status, out, _ = cli("verify", folder, "--deep")
    assert status == 0 and f"{len(hub.files)} sums" in out
    for name in ("generation_config.json", SHARD):
        (folder / name).write_bytes(hub.files[name][:-1] + b" ")
    status, out, _ = cli("verify", folder, "--deep")
    assert status == 2 and out.count("does not match its sum") == 2
    assert (f"hf download {hub.name} generation_config.json {SHARD} --rev" in out) == cached


def test_a_finished_download_needs_no_network_and_its_record_is_checked(hub, cli, tmp_path):
    cli("download", hub.name, "m")
    hub.faults[LISTING] = [(400,)]
    assert cli("download", hub.name, "m").status == 0
    sums = {SHARD: hashlib.sha256(hub.files[SHARD]).hexdigest()}
    record = {"version": 1, "repository": hub.name, "revision": hub.head, "sha256": sums}
    (tmp_path / "m" / RECORD).write_text(json.dumps(record))
    assert "; 1 sum;" in cli("verify", "m", "--deep").out
    for change, words in (({"version": 3}, "$.version"), ({"sha256": {SHARD: 5}}, "$.sha256")):
        (tmp_path / "m" / RECORD).write_text(json.dumps(record | change))
        status, _, err = cli("download", hub.name, "m")
        assert status == 2 and words in err


@pytest.mark.parametrize(
    ("faults", "resumed", "words"),
    [
        (["drops"], [False, True], ""),
        (["stalls"], [False, True], ""),
        (["corrupts"], [False, False], ""),
        (["drops", (403,)], [False, True, True], "signed address expired"),
        (["drops", PAGE], [False, True, True], "web page"),
        (["drops", (200, {}, b"Blocked")], [False, True, True], "not of the length listed"),
        (["drops", *["restarts and drops"] * 2], [False, True, True, True], "from the start"),
        (["drops", *["ignores ranges"] * 9], [False, True, True], "from the start"),
    ],
)
def test_a_bad_transfer_is_tried_again_and_loses_nothing(
    faults, resumed, words, hub, cli, monkeypatch
):
    if "stalls" in faults:
        monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 3)
    hub.faults[SHARD] = list(faults)
    status, _, err = cli("download", hub.name, "m", "--layers", 3)
    assert status == 0 and words in err and Path("m", SHARD).read_bytes() == hub.files[SHARD]
    assert starts(hub) == [len(hub.files[SHARD]) // 2 * again for again in resumed]


def test_a_rate_limit_is_waited_out_for_as_long_as_it_asks(hub, cli):
    hub.faults[LISTING] = [
        (429, {"RateLimit": '"api";r=0;t=250'}),
        (429, {"RateLimit": '"api";r=7;t=250', "Retry-After": "90"}),
        (429, {"Retry-After": formatdate(time.time() + 5000, usegmt=True)}),
        (429, {"Retry-After": "soon"}),
    ]
    status, _, err = cli("download", hub.name, "m", "--layers", 1)
    assert status == 0 and "rate limit is reached (status 429). Trying again in 4 min" in err
    assert hub.pauses == [251, 90, pytest.approx(5000, abs=100), 8]


@pytest.mark.parametrize("place", [SHARD, LISTING])
def test_an_outage_of_an_hour_is_outlived(place, hub, cli):
    cli("download", hub.name, "m", "--layers", 1)
    hub.faults[place] = ["hangs up"] * 35 + [(503,)] * 35
    status, _, err = cli("download", hub.name, "m", "--layers", 3)
    assert status == 0 and sum(hub.pauses) > 3600
    assert "status 503" in err and 4 < err.count("Trying again") < 12


@pytest.mark.parametrize(
    ("place", "fault", "words", "waited"),
    [
        (SHARD, (503, {"Retry-After": "3600"}), "status 503", 6 * 3600),
        (SHARD, "corrupts", "wrong sum", 0),
        (SHARD, (402, {"X-Error-Message": "Used 2 TB."}), "allowance .* spent.* Used 2 TB", 0),
        (LISTING, PAGE, "web page", 7),
        (LISTING, "hangs up", "Check the connection", 7),
    ],
)
def test_a_lasting_fault_is_explained(place, fault, words, waited, hub, cli):
    hub.faults[place] = [fault] * 99
    status, _, err = cli("download", hub.name, "m", "--layers", 3)
    assert status == 1 and re.search(words, err.splitlines()[-1])
    assert sum(hub.pauses) == waited and not Path("m", SHARD).exists()


@pytest.mark.parametrize(("scheme", "words"), [("socks5", "[socks]"), ("socks", "socks5://")])
def test_a_socks_proxy_is_explained(scheme, words, hub, cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "socksio", None)
    monkeypatch.setenv("all_proxy", hub.url.replace("http", scheme))
    close_session()
    status, _, err = cli("download", hub.name)
    assert status == 2 and words in err


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.slow
def test_an_interrupted_download_resumes_inside_its_file(how, hub, cli, tmp_path):
    hub.faults[SHARD] = ["stalls"]
    process = spawn("download", hub.name, "m", env={"HF_HUB_DOWNLOAD_TIMEOUT": str(PATIENCE)})
    partial = tmp_path / "m/.k3tui-download" / f"{hub.head}-{SHARD}"
    wait_until(lambda: partial.exists() and partial.stat().st_size)
    process.send_signal(how)
    assert process.wait() == (5 if how == signal.SIGINT else -how)
    (tmp_path / "m" / f".{'0' * 32}.partial").mkdir()  # as a kill leaves while saving the sums
    assert f"{SHARD} is missing" in cli("verify", "m").out
    assert cli("download", hub.name, "m").status == 0 and starts(hub)[-1] > 0
    assert cli("verify", "m", "--deep").status == 0 and not list(tmp_path.glob("m/.*"))


def test_verify_names_a_flipped_bit_and_download_mends_it(hub, cli, tmp_path):
    cli("download", hub.name, "m")
    (tmp_path / "m" / SHARD).write_bytes(hub.files[SHARD][:-9] + b"\1" + hub.files[SHARD][-8:])
    hub.transfers.clear()
    status, out, _ = cli("verify", "m", "--deep")
    assert status == 2 and f"{SHARD} does not match" in out and f"download {hub.name} m" in out
    assert not hub.transfers
    (tmp_path / "m" / SHARD).unlink()
    assert cli("download", hub.name, "m").status == 0 and shards_fetched(hub) == [SHARD]


def test_the_config_and_free_space_are_checked_before_any_weights(hub, cli, monkeypatch):
    monkeypatch.setattr(folders, "free_space", lambda _: 10**6)
    status, _, err = cli("download", hub.name, "m")
    assert status == 3 and "1 MB free" in err
    hub.files["config.json"] = hub.files["config.json"].replace(b'"situ"', b'"gelu"')
    assert "hidden_act in someone/tiny's config" in cli("download", hub.name, "n").err
    assert not shards_fetched(hub)


def test_another_models_folder_is_left_alone(hub, cli, folder):
    before = (folder / "config.json").read_bytes()
    assert "already holds another model" in cli("download", hub.name, folder).err
    assert (folder / "config.json").read_bytes() == before


def test_a_gated_repository_and_a_missing_token(hub, cli, monkeypatch):
    hub.token = "hf_secret"
    status, _, err = cli("download", hub.name, "m")
    assert status == 2 and "is gated" in err and "no token is set" in err
    monkeypatch.setenv("HF_TOKEN", hub.token)
    assert cli("download", hub.name, "m").status == 0


def test_names_that_are_wrong(hub, cli):
    assert "does not exist, or is private" in cli("download", "someone/else").err
    assert "no revision v9" in cli("download", hub.name, "--revision", "v9").err
    assert "Did you mean kimi-k3?" in cli("download", "kimi-k2").err


def test_an_index_cannot_write_outside_the_folder(hub, cli, tmp_path):
    hub.files["../x.safetensors"] = b"out"
    hub.files[INDEX] = hub.files[INDEX].replace(SHARD.encode(), b"../x.safetensors")
    assert "not in its folder" in cli("download", hub.name, "m").err
    assert not (tmp_path / "x.safetensors").exists()


@pytest.fixture
def drives(monkeypatch):
    """The folders a, b and c are drives, and the model needs all of them."""
    size = sum(path.stat().st_size for path in DEMO.iterdir())
    rooms = {"a": 0.3 * size, "b": 0.6 * size, "c": 0.4 * size}

    def free_space(folder):
        files = [path for path in folder.rglob("*") if not path.is_symlink()]
        return rooms[folder.name] - sum(path.stat().st_size for path in files)

    monkeypatch.setattr(folders, "drive_of", lambda folder: folder.name)
    monkeypatch.setattr(folders, "free_space", free_space)
    monkeypatch.setattr(pack, "free_space", lambda folder: size * (1 + (folder.name == "b")))


@pytest.mark.parametrize("links", ["as the system allows", "refused"])
def test_a_model_is_spread_over_drives_and_resumes_by_its_first_folder(
    links, hub, cli, drives, demo, monkeypatch
):
    def refuse(*_):
        raise PermissionError(errno.EPERM, "A required privilege is not held by the client")

    if links == "refused":
        monkeypatch.setattr(Path, "symlink_to", refuse)
    assert "name more folders" in cli("download", hub.name, "a", "b").err
    assert json.loads(Path("a", RECORD).read_text()).keys().isdisjoint({"folders"})
    assert json.loads(Path("a", RECORD).read_text())["version"] == 2
    hub.faults[SHARD] = ["drops", (402,)]
    assert cli("download", hub.name, "a", "b", "c").status == 1
    assert "A model opens from" in cli("download", hub.name, "b", "a", "c").err
    assert cli("download", hub.name, "a").status == 0 and starts(hub)[-1] > 0
    homes = "".join(path.resolve().parent.name for path in Checkpoint(Path("a")).paths)
    assert set(homes[:5]) == set(homes[-6:]) == set("abc") and not list(Path().glob("[abc]/.*"))
    assert f"{Path('b/k3tui-pack').absolute()} holds" in cli("pack", "a").out
    assert "19 sums" in (verified := cli("verify", "a", "--deep")).out and verified.status == 0
    with Model("a") as model:
        assert model.fingerprint == demo.fingerprint and model.packed

    shard = min(Path("c").glob("model-*"))
    shard.write_bytes(shard.read_bytes()[:-1] + b"\1")
    named = locate(Path("a"), shard.name)
    assert f"{named} does not match" in cli("verify", "a", "--deep").out
    named.unlink()
    assert (
        cli("download", hub.name, "a").status == 0 and shard.read_bytes() == hub.files[shard.name]
    )
    Path("c").rename("unplugged")
    assert "Mount its drive" in cli("download", hub.name, "a", "b", "c").err


@pytest.mark.parametrize("length", [5, len((DEMO / SHARD).read_bytes())])
def test_a_stranger_s_file_in_another_folder_is_left_alone(length, hub, cli):
    Path("b").mkdir()
    Path("b", SHARD).write_bytes(bytes(length))
    assert "is not this model's" in cli("download", hub.name, "a", "b").err
    assert Path("b", SHARD).read_bytes() == bytes(length)


def test_k31_comes_by_its_short_name_and_opens_by_it(hub, cli):
    hub.name = RELEASES["kimi-k3.1"].repository
    hub.commits[hub.head] = {path.name: path.read_bytes() for path in K31.iterdir()}
    assert cli("download", "kimi-k3.1").status == 0
    assert re.search(r"Kimi K3\.1: 9 layers.*\n.* 8 positions", cli("info", "kimi-k3.1").out)


def test_the_draft_model_comes_at_its_pinned_revision_and_is_no_model(hub, cli):
    release, oracle = DRAFT_RELEASES["kimi-k3-draft"], DATA / "oracle/dspark"
    files = {name: (oracle / name).read_bytes() for name in ("config.json", "model.safetensors")}
    hub.name, hub.commits[release.revision] = release.repository, files
    status, out, err = cli("download", "kimi-k3-draft")
    assert status == 0 and "names no licence" in err
    assert out.endswith("k3tui kimi-k3 --draft kimi-k3-draft\n")
    assert (find_folder("kimi-k3-draft") / "model.safetensors").exists() and not known_models()
    assert "2 sums" in (verified := cli("verify", "kimi-k3-draft", "--deep")).out
    assert verified.status == 0 and "--draft" in cli("run", "kimi-k3-draft", "--ids", 1).err


def test_a_downloaded_shard_need_not_be_hashed_again(hub, cli):
    assert cli("download", hub.name, "m", "--layers", 3).status == 0
    assert known_sum(Stamp.of(Path("m", SHARD)).key) == hashlib.sha256(hub.files[SHARD]).hexdigest()


def llama_files():
    return {path.name: path.read_bytes() for path in LLAMA.iterdir()}


@pytest.mark.parametrize("leftover", [False, True])
def test_a_download_takes_the_weights_that_a_run_would(leftover, hub, cli, tmp_path):
    arrays = {k: v for shard in LLAMA.glob("*.safetensors") for k, v in arrays_of(shard).items()}
    write_shard(tmp_path / "whole", arrays)
    shards = sorted(path.name for path in LLAMA.glob("*.safetensors"))
    tools = "additional_chat_templates/tool_use.jinja"
    files = llama_files() | {"model.safetensors": (tmp_path / "whole").read_bytes()}
    files |= {"adapter_model.safetensors": b"low rank", tools: b"{{ tools }}"}
    hub.commits[hub.head] = {k: v for k, v in files.items() if not (leftover and k in shards)}
    status, _, err = cli("download", hub.name, "m")
    assert status == 0 and "adapter" in err and "model.safetensors is" in err
    assert shards_fetched(hub) == (["model.safetensors"] if leftover else shards)
    assert Path("m", tools).exists() and cli("verify", "m", "--deep").status == 0


def test_an_adapter_is_not_downloaded_as_a_model(hub, cli):
    hub.commits[hub.head] = {"adapter_config.json": b"{}", "adapter_model.safetensors": b"low rank"}
    status, _, err = cli("download", hub.name, "m")
    assert status == 2 and "holds an adapter" in err and not hub.transfers


@pytest.fixture
def pinned(hub):
    """SmolLM2's pinned revision, on a Hub whose main has moved on."""
    release = RELEASES["smollm2"]
    hub.name = release.repository
    hub.commits = {release.revision: llama_files(), hub.head: llama_files()}
    return release.revision


def revision_in(folder):
    return json.loads(Path(folder, RECORD).read_text())["revision"]


def test_a_release_comes_at_its_pinned_revision(hub, pinned, cli):
    hub.commits[hub.head]["config.json"] = b'{"model_type": "llama9"}'
    assert cli("download", "smollm2", "m").status == 0 and revision_in("m") == pinned


def test_a_mirror_without_the_pinned_revision_gives_main(hub, pinned, cli):
    del hub.commits[pinned]
    status, _, err = cli("download", "smollm2", "m")
    assert status == 0 and "main is fetched" in err and revision_in("m") == hub.head


@pytest.mark.parametrize("recorded", [True, False])
def test_a_folder_of_another_revision_resumes_and_verifies(recorded, hub, pinned, cli):
    hub.commits[hub.head]["generation_config.json"] = b'{"eos_token_id": 3}'
    assert cli("download", "smollm2", "m", "--revision", "main").status == 0
    shard = min(Path("m").glob("*.safetensors"))
    shard.unlink()
    if not recorded:
        Path("m", RECORD).unlink()
    hub.transfers.clear()
    assert cli("download", "smollm2", "m").status == 0 and revision_in("m") == hub.head
    assert shards_fetched(hub) == [shard.name] and cli("verify", "m", "--deep").status == 0


def test_another_revision_in_the_hugging_face_cache_is_not_fetched_again(
    hub, snapshot, cli, monkeypatch
):
    release = RELEASES["smollm2"]._replace(repository=hub.name)
    monkeypatch.setitem(RELEASES, "smollm2", release)
    assert f"{snapshot} is complete" in cli("download", "smollm2").out
