"""What a build decides from its machine, and what users are told of their processor."""

import sys

import pytest
from helpers import K3

from building.compiler import has_compiler
from building.platforms import dependencies, zig_target
from k3tui.engine import engine, native
from k3tui.engine.failures import SCALAR

unix = pytest.mark.skipif(sys.platform == "win32", reason="Windows always builds with zig")


def glibc(minor, processor="x86_64"):
    """The platforms that such a machine takes wheels for, best first."""
    return [f"linux_{processor}", *(f"manylinux_2_{n}_{processor}" for n in range(minor, 16, -1))]


@pytest.mark.parametrize(
    ("platforms", "target", "llguidance"),
    [
        (glibc(36), "x86_64-linux-gnu.2.17", True),
        (glibc(31, "aarch64"), "aarch64-linux-gnu.2.17", True),
        (glibc(28), "x86_64-linux-gnu.2.17", False),
        (glibc(36, "ppc64le"), "native", False),
        (["musllinux_1_2_x86_64", "musllinux_1_1_x86_64"], "x86_64-linux-musl", False),
        (["macosx_15_0_arm64", "macosx_11_0_arm64"], "aarch64-macos.11.0", True),
        (["win_amd64"], "x86_64-windows-gnu", True),
    ],
)
def test_llguidance_is_required_wherever_it_has_a_wheel(platforms, target, llguidance):
    required = "\n".join(dependencies(platforms))
    assert ("llguidance" in required) == llguidance
    assert "numpy" in required
    assert zig_target(platforms) == target


def program(folder, name, script):
    path = folder / name
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return str(path)


@unix
def test_only_a_compiler_that_works_counts(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "cc")
    assert has_compiler()
    for broken in ("no-such-compiler", "cc -nostdinc", program(tmp_path, "stub", "exit 1")):
        monkeypatch.setenv("CC", broken)
        assert not has_compiler()


@unix
@pytest.mark.parametrize("has_tools", [False, True])
def test_a_mac_s_compiler_counts_only_with_apple_s_tools(tmp_path, monkeypatch, has_tools):
    program(tmp_path, "xcode-select", "exit 0" if has_tools else "exit 2")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CC", "/usr/bin/true")
    monkeypatch.setattr(sys, "platform", "darwin")
    assert has_compiler() == has_tools


def test_falling_back_to_scalar_is_said_and_choosing_it_is_not(cli, monkeypatch):
    def told():
        ended = cli("run", K3, "--ids", "1", "--gen", 1)
        assert ended.status == 0, ended.err
        return " ".join(ended.err.split()).count(SCALAR)

    monkeypatch.setenv("K3TUI_KERNELS", "scalar")
    assert told() == 0
    monkeypatch.delenv("K3TUI_KERNELS")
    for module in (engine, native):
        monkeypatch.setattr(module, "kernel_sets", lambda: ["scalar"])
    assert told() == 1
