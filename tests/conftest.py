import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

# Textual reads these as it is imported.
for name in ("NO_COLOR", "TEXTUAL_THEME", "K3TUI_KERNELS", "VISUAL"):
    os.environ.pop(name, None)
os.environ["OPENBLAS_NUM_THREADS"] = "1"
os.environ["WAKEPY_FAKE_SUCCESS"] = "1"  # so that no test reaches the desktop
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each process would compile k3tui again

import pytest  # noqa: E402
from helpers import ALWAYS_SAVING, DEMO, K3, K3TUI, WINDOWS, Outcome, copy_model, spawn  # noqa: E402
from pacing import GatedDisk, Lockstep  # noqa: E402
from platforms import POSIX_MODULES, skip_what_cannot_run  # noqa: E402
from vision_models import demo_with_vision, oracle_with_vision  # noqa: E402

from k3tui import Model  # noqa: E402
from k3tui.cli import main  # noqa: E402
from k3tui.locks import FileLock  # noqa: E402

collect_ignore_glob = [f"*{os.sep}{name}" for name in POSIX_MODULES if WINDOWS]


def pytest_collection_modifyitems(items):
    skip_what_cannot_run(items)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("K3TUI_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "home"


@pytest.fixture
def k3():
    with Model(K3) as model:
        yield model


@pytest.fixture
def demo():
    with Model(DEMO) as model:
        yield model


@pytest.fixture
def baseline(k3):
    """The run that others must equal."""
    return Outcome(k3)


@pytest.fixture
def folder(tmp_path):
    """A copy of the K3 oracle, to damage."""
    return copy_model(K3, tmp_path / "model")


class Exit(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys):
    def run(*args):
        capsys.readouterr()
        return Exit(main([str(arg) for arg in args]), *capsys.readouterr())

    return run


@pytest.fixture
def result(cli, tmp_path):
    """The --out of a run that must succeed."""

    def run(*args):
        ended = cli("run", *args, "--out", tmp_path / "result.json")
        assert ended.status == 0, ended.err
        return json.loads((tmp_path / "result.json").read_text())

    return run


@pytest.fixture(scope="session")
def faulty(tmp_path_factory):
    """The environment for a process whose system calls misbehave, as faults.c describes."""
    if sys.platform != "linux":
        pytest.skip("faults.c needs Linux")
    library = tmp_path_factory.mktemp("faults") / "faults.so"
    source = Path(__file__).with_name("faults.c")
    flags = ["-shared", "-fPIC", "-Wall", "-Wextra", "-Werror"]
    subprocess.run(["cc", *flags, source, "-o", library, "-ldl"], check=True)
    preload = f"{os.environ.get('LD_PRELOAD', '')} {library}".strip()
    return lambda fault, amount=0: {"LD_PRELOAD": preload, "FAULT": fault, "AMOUNT": str(amount)}


@pytest.fixture
def disk(request, tmp_path_factory):
    env = {} if WINDOWS else request.getfixturevalue("faulty")("gated")  # see windows.py
    disk = GatedDisk(tmp_path_factory.mktemp("gate") / "counts", env)
    yield disk
    disk.open()


@pytest.fixture
def restless(disk):
    """Starts k3tui on the gated disk, saving after every sweep instead of every ten minutes."""
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    processes = []

    def start(*args, patches=None, **options):
        disk.close()
        patches = ALWAYS_SAVING | (patches or {})
        processes.append(spawn(*args, env=disk.env, patches=patches, **quiet, **options))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.wait()


@pytest.fixture
def lockstep(monkeypatch):
    """Sweeps in this process report every step, and wait for the test to see it."""
    Lockstep(monkeypatch.setattr)


@pytest.fixture(scope="session")
def real_vocabulary():
    beside = Path(__file__).parents[2] / "shared/data/kimi-k3"
    folder = Path(os.environ.get("K3TUI_REAL_VOCABULARY", beside))
    if not (folder / "tiktoken.model").exists():
        pytest.skip("K3's vocabulary is not distributed: name its folder in K3TUI_REAL_VOCABULARY")
    return folder


def download_once(name, pytestconfig, seconds):
    """Kept in pytest's cache. With K3TUI_ONLINE set, as in CI, a failed download is a failure."""
    cache = pytestconfig.cache.mkdir(name)
    command = [*K3TUI, "download", name, cache / "model"]
    env = {**os.environ, "K3TUI_HOME": str(cache / "home")}
    try:
        with FileLock.acquire(cache / "lock"):
            subprocess.run(command, env=env, capture_output=True, check=True, timeout=seconds)
    except subprocess.SubprocessError as error:
        said = (error.stderr or b"no answer").decode().strip().splitlines()[-1]
        give_up = pytest.fail if os.environ.get("K3TUI_ONLINE") else pytest.skip
        give_up(f"{name} could not be downloaded, perhaps for want of a network: {said}")
    return cache / "model"


@pytest.fixture(scope="session")
def smollm2(pytestconfig):
    """The folder of SmolLM2-135M's published weights."""
    return download_once("smollm2", pytestconfig, 120)


@pytest.fixture(scope="session")
def granite(pytestconfig):
    """The folder of Granite's published weights. They take 2.7 GB, so mark its tests slow."""
    return download_once("granite", pytestconfig, 1200)


@pytest.fixture
def rounds():
    """K3TUI_FUZZ=100 makes each property test a hundred times as long."""
    return lambda default: default * int(os.environ.get("K3TUI_FUZZ", 1))


@pytest.fixture(scope="session")
def vision_k3(tmp_path_factory):
    """The folder of the K3 oracle with its vision encoder."""
    return oracle_with_vision(tmp_path_factory.mktemp("vision_k3") / "model")


@pytest.fixture(scope="session")
def vision_demo(tmp_path_factory):
    return demo_with_vision(tmp_path_factory.mktemp("vision_k3") / "model")
