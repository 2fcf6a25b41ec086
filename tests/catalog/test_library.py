"""The table of models, and deleting one, through `k3tui models`."""

import json
import re
import shutil
import time
from pathlib import Path

import pytest
from helpers import DEMO, copy_model, wait_until

from k3tui import Model
from k3tui.catalog.download import folders
from k3tui.catalog.find import download_folder
from k3tui.catalog.known import remember_folder, remember_selftest
from k3tui.catalog.releases import RELEASES
from k3tui.catalog.sums import RECORD
from k3tui.config import load_settings, remember
from k3tui.library import predictions
from k3tui.library.entries import LibraryEntry, list_entries, remote_entry
from k3tui.library.predictions import ModelPrediction, Predictions
from k3tui.library.table import ModelTable
from k3tui.library.tasks import DownloadTask, PackTask, Tasks
from k3tui.model import Budget
from k3tui.units import GB, MB

SHARD = "model-00003-of-000014.safetensors"
pytestmark = pytest.mark.usefixtures("hub")  # which also hides the user's Hugging Face cache


@pytest.fixture(autouse=True)
def trials(monkeypatch):
    """A machine with 100 GB free, and a list that grows with each trial of its processor."""
    made = []

    def measure_processor(*_):
        made.append(time.time())
        return predictions.Rates(0, 1e-4, 20 * GB, 100 * GB)

    monkeypatch.setattr(predictions, "measure_processor", measure_processor)
    monkeypatch.setattr(predictions, "measure_test_file", lambda *_: 2.0 * GB)
    monkeypatch.setattr(predictions, "measure_files", lambda *_: 2.0 * GB)
    monkeypatch.setattr(predictions.psutil, "cpu_percent", lambda *_: 0)
    for module in ("entries", "table"):
        monkeypatch.setattr(f"k3tui.library.{module}.free_space", lambda _: 100 * GB)
    return made


def rows_of(out):
    rows = [re.split(" {2,}", line) for line in out.split("\n\n")[0].splitlines()]
    return {name: cells for name, *cells in rows}


def local_row(model):
    entry = next(entry for entry in list_entries() if entry.folder == Path(model).absolute())
    made = predictions.predict([entry], predictions.recent_speeds(), 8 * GB)
    return ModelTable([entry], made).rows[0].cells


def files_under(*roots):
    return sorted(str(p) for root in roots for p in Path(root).rglob("*") if not p.is_dir())


def test_the_table_has_every_release_and_reuses_its_trials(cli, trials):
    out = cli("models", "--memory", "8GB").out
    rows = rows_of(out)
    assert list(rows)[:3] == ["Model", "demo", "granite"] and rows.keys() >= RELEASES.keys()
    # 0.86 GB a token, at 20 GB/s of memory; and K3's 137 GB, at 2 GB/s of disk.
    assert rows["granite"] == ["2.67 GB", "fits", "43 ms", "real weights", "★"]
    assert rows["kimi-k3"][:2] + rows["kimi-k3"][3:] == [
        "1.56 TB",
        "1.46 TB short",
        "stand-in only",
    ]
    assert 60 < float(rows["kimi-k3"][2].removesuffix(" s")) < 75
    assert out.endswith("Next:\n  k3tui download granite\n")
    predictions.recent_speeds()
    assert len(trials) == 1


def test_doctor_opens_what_is_already_here(cli, hub, monkeypatch):
    monkeypatch.setitem(RELEASES, "smollm2", RELEASES["smollm2"]._replace(repository=hub.name))
    assert cli("download", "smollm2").status == 0
    out = cli("doctor").out
    assert out.endswith("Next:\n  k3tui smollm2\n  k3tui download granite\n")
    assert re.search(r"^smollm2 +10.8 MB +here ", out, re.MULTILINE) and out.count("\n") < 25


@pytest.mark.parametrize(
    ("here", "free", "seconds", "expected"),
    [
        (False, 500 * GB, {}, "granite"),
        (False, 1 * GB, {}, "smollm2"),
        (False, 1 * MB, {}, None),
        (False, 500 * GB, {"granite": 5}, "smollm2"),
        (True, 500 * GB, {}, "gpt-oss-120b"),
        (True, 100 * GB, {}, "gpt-oss-20b"),
        (True, 500 * GB, {"gpt-oss-120b": 1}, "gpt-oss-20b"),
        (True, 500 * GB, {"gpt-oss-120b": 2, "gpt-oss-20b": 1}, "granite"),
    ],
)
def test_the_recommendation_follows_the_machine(here, free, seconds, expected, monkeypatch):
    for module in ("entries", "table"):
        monkeypatch.setattr(f"k3tui.library.{module}.free_space", lambda _: free)
    entries = list(map(remote_entry, RELEASES))
    if here:
        entries.append(LibraryEntry("mine", "/mine", size=3 * GB, complete=True))
    models = {entry.model: ModelPrediction(seconds.get(entry.name, 0.1)) for entry in entries}
    row = ModelTable(entries, Predictions(8 * GB, False, models)).recommended
    assert (row and row.entry.name) == expected


@pytest.mark.slow
def test_a_row_follows_its_model(cli, hub):
    hub.faults[SHARD] = ["drops", (402,)]
    assert cli("download", hub.name, "m").status == 1
    assert re.fullmatch(r"[\d.]+ [kM]B here", local_row("m")[2])
    assert cli("download", hub.name, "m", "--layers", 3).status == 0
    assert local_row("m")[2:] == ("incomplete", "-", "not tested")
    assert cli("download", hub.name, "m").status == cli("pack", "m").status == 0
    remember_selftest(Path("m"), passed=True)
    assert local_row("m")[2::2] == ("here, packed", "self-test ok")
    Path("m", SHARD).write_bytes(Path("m", SHARD).read_bytes())
    assert local_row("m")[4] == "not tested"


def test_a_release_that_is_incomplete_in_the_hub_s_cache_can_still_be_downloaded(tmp_path):
    home = tmp_path / "hf/hub" / f"models--{RELEASES['granite'].repository.replace('/', '--')}"
    snapshot = copy_model(DEMO, home / "snapshots" / ("a" * 40))

    def disks():
        entries = [entry for entry in list_entries() if entry.name == "granite"]
        made = predictions.predict(entries, predictions.recent_speeds(), 8 * GB)
        return [row.cells[2] for row in ModelTable(entries, made).rows]

    assert disks() == ["here"]
    (snapshot / SHARD).unlink()
    assert disks() == ["cannot open", "fits"]


def test_deleting_takes_the_shards_on_other_drives_the_pack_and_the_mirror(
    cli, hub, home, monkeypatch
):
    monkeypatch.setattr(folders, "drive_of", lambda folder: folder.name)
    monkeypatch.setattr(folders, "free_space", lambda _: GB)
    assert cli("download", hub.name, "a", "b").status == 0 and files_under("b")
    Path("usb").mkdir()
    assert cli("pack", "a", "packed").status == cli("mirror", "a", "usb").status == 0
    assert files_under("usb")
    mine = [Path(name, "mine.safetensors.txt") for name in ("a", "b", "packed", "usb")]
    for path in mine:
        path.write_text("mine")
    Path("outside").write_text("mine")
    record = json.loads(Path("a", RECORD).read_text())
    record["sha256"]["../outside"] = "0" * 64
    Path("a", RECORD).write_text(json.dumps(record))
    remember({"model": str(Path("a").absolute())})

    status, out, err = cli("models", "delete", "a")
    assert status == 0 and "Other files" in out and str(Path("packed").absolute()) in err
    assert files_under("a", "b", "packed", "usb") == list(map(str, mine))
    assert Path("outside").exists() and load_settings().model == "demo"
    assert not files_under(*(home / "data" / name for name in ("mirrors", "known")))


def test_deleting_by_name_takes_a_paused_download_whole(cli, hub):
    hub.faults[SHARD] = ["drops", (402,)]
    assert cli("download", hub.name).status == 1
    assert cli("models", "delete", hub.name).status == 0
    assert not download_folder(hub.name).exists()


def test_only_our_own_download_is_deleted_and_not_while_it_is_needed(cli, hub):
    def refusal(name):
        status, _, err = cli("models", "delete", name)
        assert status == 2
        return err

    copy_model(DEMO, Path("theirs"))
    assert cli("download", hub.name, "ours").status == 0
    before = files_under("ours", "theirs")
    assert "did not download" in refusal("theirs") and "part of k3tui" in refusal("demo")
    assert "no local model" in refusal("granite")
    with Model("ours"):
        assert "is using" in refusal("ours")
    shutil.copytree("theirs", "linked", ignore=shutil.ignore_patterns(SHARD))
    Path("linked", SHARD).symlink_to(Path("ours", SHARD).absolute())
    remember_folder(str(Path("linked").absolute()))
    assert "has links" in refusal("ours")
    assert files_under("ours", "theirs") == before


@pytest.mark.slow
def test_a_pack_that_another_copy_reads_is_kept(cli, hub):
    remember_folder(str(copy_model(DEMO, Path("copy")).absolute()))
    assert cli("download", hub.name, "m").status == cli("pack", "m", "packed").status == 0
    assert cli("models", "delete", "m").status == 0 and not Path("m").exists()
    with Model("copy") as model:
        assert model.packed


@pytest.mark.slow
def test_each_kind_of_task_runs_in_its_own_process(hub):
    def finish():
        wait_until(lambda: tasks.outcomes)
        return tasks.outcomes.popitem()[1]

    tasks = Tasks()
    tasks.start(DownloadTask(remote_entry("nobody/nothing")))
    assert "download of nothing failed. nobody/nothing does not exist" in finish()
    entry = remote_entry(hub.name)
    tasks.start(DownloadTask(entry))
    assert "Downloaded" in finish()
    tasks.start(PackTask(entry))
    assert "Packed" in finish()

    with Model(DEMO, budget=Budget(3 * GB)) as model:
        tasks.start_selftest(entry, model)
        wait_until(lambda: model.engine.account.reservations == [1.5 * GB])
        assert "self-test passed" in finish() and not model.engine.account.reservations
    assert "in a budget of 1.5 GB" in tasks.latest[entry.model].update.report

    entries = list_entries()[:2]
    tasks.predict(entries, 8 * GB)
    row = ModelTable(entries, wait_until(lambda: tasks.predictions)).rows[1]
    assert row.cells[2::2] == ("here, packed", "self-test ok") and row.prediction.seconds > 0
    tasks.close()
