"""F6: the model library in the app, with real downloads from the mock of the Hub."""

from pathlib import Path

import pytest
from driving import drive, idle, new_app, on_screen, sees, send, until
from helpers import K3, wait_until
from hub import hub_fixture  # noqa: F401
from pytest_textual_snapshot import SVGImageExtension
from staging import Stage

from k3tui.catalog.download.downloader import download
from k3tui.catalog.find import download_folder
from k3tui.catalog.sums import WORKING_FOLDER
from k3tui.library import predictions
from k3tui.library.entries import list_entries
from k3tui.library.tasks import TaskProcess, Tasks, TaskUpdate
from k3tui.reporter import Reporter
from k3tui.screens.library import LibraryScreen
from k3tui.units import GB
from k3tui.widgets.fields import LineField
from k3tui.widgets.task_line import TaskLine

SHARD = "model-00003-of-000014.safetensors"


@pytest.fixture(autouse=True)
def untimed(monkeypatch, hub):
    monkeypatch.setattr(Tasks, "predict", lambda *_: None)


async def enter_name(pilot, name):
    await pilot.press("f6", "tab")
    pilot.app.screen.query_one(LineField).value = str(name)
    await pilot.press("enter")


async def download_half_a_shard(pilot, hub):
    hub.faults[SHARD] = ["stalls"]
    await enter_name(pilot, hub.name)
    await sees(pilot, "It goes under")
    await pilot.press("enter")
    partial = download_folder(hub.name) / WORKING_FOLDER / f"{hub.head}-{SHARD}"
    await until(pilot, lambda: partial.exists() and partial.stat().st_size)


def test_a_download_goes_on_during_a_chat_and_resumes_after_a_pause(hub):
    async def script(pilot, main):
        await download_half_a_shard(pilot, hub)
        await pilot.press("escape")
        await sees(pilot, "tiny: Downloading")
        await send(pilot, "Once")
        assert main.controller.session.path[0].tokens

        await pilot.press("f6", "space")
        await sees(pilot, "download is paused")
        await pilot.press("enter")
        await sees(pilot, "Enter open")
        await pilot.press("enter")
        await idle(pilot)
        await send(pilot, " upon")
        assert main.controller.model.name == str(download_folder(hub.name))

    drive(script)
    first, second = [start for name, start in hub.transfers if name == SHARD]
    assert first == 0 < second


@pytest.mark.slow
def test_quitting_pauses_a_download_and_the_next_window_resumes_it(hub):
    async def begin(pilot, main):
        await download_half_a_shard(pilot, hub)

    async def resume(pilot, main):
        await pilot.press("f6", "home", "down")
        await sees(pilot, "download is paused")
        await pilot.press("enter", "escape")
        await sees(pilot, "tiny: Downloaded")

    app = new_app()
    drive(begin, app)
    assert app.controller.tasks.farewells == ["The download of tiny is paused. F6 resumes it."]
    drive(resume)
    assert [start > 0 for name, start in hub.transfers if name == SHARD] == [False, True]


@pytest.mark.slow
def test_any_download_but_the_open_one_is_deleted_and_a_path_stays_listed(hub):
    folder = download(hub.name, [], None, None, Reporter())

    async def script(pilot, main):
        await pilot.press("f6", "d")
        await sees(pilot, "Open another model first")
        await pilot.press("escape", "escape")
        await enter_name(pilot, K3)
        await until(pilot, lambda: not main.busy and main.controller.model.name == str(K3))
        await pilot.press("f6", "home", "down", "d")
        await sees(pilot, "This deletes")
        await pilot.press("tab", "enter")
        await sees(pilot, "Deleted")
        assert not folder.exists() and hub.name not in on_screen(pilot.app)

    drive(script, new_app(folder))
    assert [entry.model for entry in list_entries() if entry.local] == ["demo", str(K3)]


def test_library_scenes(snapshot, monkeypatch):
    Stage(monkeypatch)
    speeds = predictions.MachineSpeeds(1, 0, "avx2", 2, False, 1e-4, 20 * GB, 100 * GB)
    monkeypatch.setattr(predictions.MachineSpeeds, "disk_at", lambda *_: 3 * GB)
    made = {}

    def predict(tasks, entries, _memory):
        if not made:
            made["once"] = predictions.predict(entries, speeds, 7 * GB)
        tasks.predictions = made["once"]

    def download_part(process):
        process.update = TaskUpdate("Downloading", 0.43)
        wait_until(lambda: process.stopped, 0.1)

    monkeypatch.setattr(Tasks, "predict", predict)
    monkeypatch.setattr(TaskProcess, "_follow_child", download_part)
    monkeypatch.setattr(TaskProcess, "pace", 0.004)
    monkeypatch.setattr("k3tui.screens.library.free_space", lambda _: 100 * GB)
    monkeypatch.setattr("k3tui.catalog.find.data_dir", lambda: Path("/home/me/.local/share/k3tui"))
    monkeypatch.setattr(LineField, "cursor_blink", False)
    taken = {}

    async def script(pilot, main):
        async def take(name, words, *keys):
            await pilot.press(*keys)
            await sees(pilot, words)
            for screen in pilot.app.screen_stack:  # `sees` draws a dialog with nothing behind it
                screen.refresh()
            await pilot.pause()
            width, height = pilot.app.size
            taken[f"{name}-{width}x{height}"] = pilot.app.export_screenshot(simplify=True)

        engine = main.controller.model.engine
        await until(pilot, lambda: engine.status().idle)
        main.tick()  # so that the panel behind the dialog is always the same
        await take("table", "43 ms", "f6")
        assert isinstance(pilot.app.screen, LibraryScreen)
        await take("offer", "It goes under", "enter")
        await take("downloading", "download 43%", "enter")
        await pilot.press("escape")
        main.query_one(TaskLine).draw()
        await take("main", "granite: Downloading 43%")

    for size in [(80, 24), (140, 45)]:
        drive(script, new_app("demo", preset="laptop"), size)
    stored = snapshot.use_extension(SVGImageExtension)
    assert not [picture for picture, svg in taken.items() if stored(name=picture) != svg]
