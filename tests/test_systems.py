"""What differs between systems. WSL's files and macOS's system calls are imitated."""

import ctypes
import json
import mmap
import os
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import wakepy
from helpers import DEMO, K3, WINDOWS, copy_model, spawn, wait_until

from k3tui import Model, awake, files, system
from k3tui.config import remember
from k3tui.engine.native import kernel_sets
from k3tui.engine.perf import probes
from k3tui.errors import OutputError
from k3tui.screens.editor import edit_externally
from k3tui.system import wsl

on_windows = pytest.mark.skipif(not WINDOWS, reason="it is about Windows")
on_posix = pytest.mark.skipif(WINDOWS, reason="it is about Linux and macOS")


# ---- Staying awake ----


@pytest.fixture
def wake_lock(monkeypatch):
    """An event that is set while wakepy is asked to keep the machine running."""
    held = threading.Event()

    @contextmanager
    def running(**options):
        with real(**options) as mode:
            if threading.current_thread() not in earlier:
                assert mode.active
                held.set()
            yield
            held.clear()

    real, earlier = wakepy.keep.running, threading.enumerate()
    monkeypatch.setattr(wakepy.keep, "running", running)
    monkeypatch.setattr(awake, "_keeper", awake._Keeper())
    monkeypatch.setattr(awake, "_POLL_SECONDS", 0.01)
    return held


def test_the_machine_stays_awake_while_it_generates_and_no_longer(wake_lock, cli, monkeypatch):
    def sweep_once_awake(model, *arguments, sweep=Model.sweep):
        wait_until(wake_lock.is_set)
        return sweep(model, *arguments)

    monkeypatch.setattr(Model, "sweep", sweep_once_awake)
    assert cli("run", K3, "--ids", 1, "--gen", 1).status == 0
    wait_until(lambda: not wake_lock.is_set())


def test_the_setting_lets_it_sleep_at_once(wake_lock):
    with awake.keep_awake():
        wait_until(wake_lock.is_set)
        remember({"keep_awake": False})
        wait_until(lambda: not wake_lock.is_set())
        remember({"keep_awake": True})
        wait_until(wake_lock.is_set)


# ---- WSL ----

MOUNTS = r"""/dev/sdc / ext4 rw,relatime 0 0
C:\134 /mnt/c 9p rw,noatime,aname=drvfs;path=C:\;uid=1000 0 0
drvfs /mnt/d 9p rw,noatime,aname=drvfs;path=D:\;uid=1000 0 0
"""
REGISTRY = rb"""
HKEY_CURRENT_USER\Software\Microsoft\Windows\CurrentVersion\Lxss\{1}
    DistributionName    REG_SZ    Ubuntu
    BasePath    REG_SZ    C:\Users\u\AppData\Local\wsl\{1}

HKEY_CURRENT_USER\Software\Microsoft\Windows\CurrentVersion\Lxss\{2}
    DistributionName    REG_SZ    Debian
    BasePath    REG_SZ    \\?\D:\Linux images\Debian
""".replace(b"\n", b"\r\n")
FREE = {"c": 7 * 10**6, "d": 9 * 10**6}


@pytest.fixture
def under_wsl(tmp_path, monkeypatch):
    (tmp_path / "proc/sys/kernel").mkdir(parents=True)
    (tmp_path / "proc/sys/kernel/osrelease").write_text("6.6.87.2-microsoft-standard-WSL2")
    (tmp_path / "proc/mounts").write_text(MOUNTS)
    (tmp_path / "registry").write_bytes(REGISTRY)
    (tmp_path / "reg.exe").write_text(f"#!/bin/sh\nexec cat {tmp_path}/registry")
    (tmp_path / "reg.exe").chmod(0o755)
    (tmp_path / "mnt/d").mkdir(parents=True)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(wsl, "ROOT", tmp_path)
    monkeypatch.setattr(
        shutil, "disk_usage", lambda path: SimpleNamespace(free=FREE.get(path.name, 10**12))
    )
    for cached in ("_windows_drives", "_image_drive"):
        monkeypatch.setattr(wsl, cached, getattr(wsl, cached).__wrapped__)


@on_posix
@pytest.mark.parametrize(("distribution", "drive"), [("Ubuntu", "c"), ("Debian", "d"), ("?", "c")])
def test_under_wsl_free_space_is_the_real_drives(distribution, drive, under_wsl, monkeypatch):
    monkeypatch.setenv("WSL_DISTRO_NAME", distribution)
    assert files.free_space(Path("models/new")) == FREE[drive]
    assert files.free_space(Path("mnt/d/new")) == FREE["d"]


@on_posix
def test_under_wsl_a_model_on_a_drive_of_windows_gets_a_notice(under_wsl, folder, cli):
    assert "WSL" not in cli("run", folder, "--ids", 1, "--gen", 1).err
    assert "WSL reads slowly" in cli("run", folder.rename("mnt/d/m"), "--ids", 1, "--gen", 1).err


# ---- macOS ----


@on_posix
def test_on_macos_compressed_pages_count_as_memory(monkeypatch):
    def proc_pid_rusage(pid, version, usage):
        """ri_phys_footprint and ri_lifetime_max_phys_footprint, at their offsets in the header."""
        assert (pid, version, ctypes.sizeof(usage)) == (os.getpid(), 4, 296)
        usage[72 // 8], usage[240 // 8] = 3 << 40, 5 << 40

    library = SimpleNamespace(proc_pid_rusage=proc_pid_rusage)
    monkeypatch.setattr("k3tui.system.posix.sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr("k3tui.system.posix.Path", lambda _: Path("no proc"))
    monkeypatch.setattr(ctypes, "CDLL", lambda _: library)
    assert (system.rss(), system.peak_rss()) == (3 << 40, 5 << 40)


# ---- Files, pipes and the shell ----

ODD = "a b & 灯塔 (é)"


def test_paths_in_any_script_and_exact_bytes_in_a_pipe(tmp_path, result):
    folder = copy_model(DEMO, tmp_path / ODD)
    prompt = folder / f"{ODD}.txt"
    prompt.write_bytes("“Once”\r\nupon".encode("utf-16"))  # as PowerShell 5 saves it
    run = folder, "--prompt-file", prompt, "--gen", 60, "--temperature", 1, "--seed", 1
    environment = {"K3TUI_HOME": str(folder / "home"), "PYTHONIOENCODING": "cp1252"}
    process = spawn("run", *run, "--out", folder / ODD, env=environment, encoding=None)
    printed, errors = process.communicate()
    assert process.returncode == 0 and ODD.encode() in errors
    expected = result(DEMO, "--prompt", "“Once”\nupon", *run[3:])
    assert json.loads((folder / ODD).read_bytes())["logits_hash"] == expected["logits_hash"]
    assert printed == expected["generated_text"].encode() and b"\r" not in errors


def test_the_null_device_is_not_taken_for_standard_output():
    process = spawn("run", K3, "--ids", 1, "--gen", 1, "--out", os.devnull)
    assert "{" not in process.communicate()[0] and process.returncode == 0


def test_quoted_arguments_reach_a_command_as_they_were():
    arguments = ["plain", f"{ODD}{os.sep}", f"a,b{os.sep}c", "it's", ""]
    Path("echo.py").write_text("import sys; print(ascii(sys.argv[1:]))")
    command = system.quote(sys.executable, "echo.py", *arguments)
    assert subprocess.check_output(command, shell=True, text=True).strip() == ascii(arguments)
    assert system.split_command(system.quote(sys.executable, ODD)) == [sys.executable, ODD]


def test_an_editor_s_command_may_have_paths_with_spaces(monkeypatch):
    editor = Path(f"{ODD}.py").absolute()
    editor.write_text("import sys\nopen(sys.argv[1], 'ab').write(b'\\r\\nmore\\r\\n')")
    monkeypatch.setenv("EDITOR", system.quote(sys.executable, editor))
    assert edit_externally(SimpleNamespace(suspend=nullcontext), "灯\n塔") == "灯\n塔\nmore"


def test_a_stamp_shows_a_write_whose_time_was_set_back():
    path = Path("file")
    path.write_bytes(b"a")
    before, times = system.file_stamp(path), path.stat()

    def changed():
        path.write_bytes(b"b")
        os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
        return system.file_stamp(path) != before

    wait_until(changed)
    assert system.file_stamp(path)[:3] == before[:3]


def test_memory_counts_as_it_is_touched():
    size = 64 << 20
    before = system.rss()
    with system.anonymous_pages(size) as pages:
        assert system.rss() - before < size / 2
        pages[:: mmap.PAGESIZE] = b"1" * (size // mmap.PAGESIZE)
        touched = system.rss()
    assert touched - before > size / 2 and system.rss() < touched - size / 2
    assert system.peak_rss() > before + size / 2


@pytest.mark.parametrize("kernels", kernel_sets())
def test_the_compiler_has_not_deleted_the_trial_of_arithmetic(kernels):
    """No core comes near 2e12 operations a second, however fast or busy the machine is."""
    assert 0 < probes.arithmetic_speed(kernels, 1, 0.001) < 2e12


@on_windows
def test_a_save_waits_for_a_program_that_has_the_file_open(monkeypatch):
    path = Path("file")
    path.write_bytes(b"old")
    with path.open("rb") as scanner:
        monkeypatch.setattr(system.windows, "time", SimpleNamespace(sleep=lambda _: None))
        with pytest.raises(OutputError, match="Cannot write file"):
            files.write_file(path, [b"new"])
        assert scanner.read() == b"old"
        monkeypatch.setattr(system.windows.time, "sleep", lambda _: scanner.close())
        files.write_file(path, [b"new"])
    assert path.read_bytes() == b"new" and list(Path().iterdir()) == [path]


@on_windows
def test_merge_expands_the_wildcards_that_the_shell_leaves(cli):
    for number in (1, 2):
        Path(f"[a]-{number}").write_text(json.dumps({"id": number, "fingerprint": "f"}))
    assert cli("merge", "[a]-*", "--out", "all").status == 0
    assert len(Path("all").read_text().splitlines()) == 2
    assert "Cannot read b-*" in cli("merge", "b-*", "--out", "all").err
