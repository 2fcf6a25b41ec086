"""The platforms that have wheels, and what each depends on. Their names are wheel tags."""

import tomllib
from collections.abc import Iterable
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parent.parent

# The variable that makes a build one for this platform, and not for the machine that it runs on.
PLATFORM_VARIABLE = "K3TUI_WHEEL_PLATFORM"

# glibc has two wheels of the same engine, since only the newer can depend on llguidance.
# Installers take the newest that fits.
ZIG_TARGETS = {
    "manylinux_2_31_x86_64": "x86_64-linux-gnu.2.17",
    "manylinux_2_17_x86_64": "x86_64-linux-gnu.2.17",
    "musllinux_1_2_x86_64": "x86_64-linux-musl",
    "manylinux_2_31_aarch64": "aarch64-linux-gnu.2.17",
    "manylinux_2_17_aarch64": "aarch64-linux-gnu.2.17",
    "musllinux_1_2_aarch64": "aarch64-linux-musl",
    "macosx_11_0_arm64": "aarch64-macos.11.0",
    "macosx_11_0_x86_64": "x86_64-macos.11.0",
    "win_amd64": "x86_64-windows-gnu",
}

# Besides macOS and Windows. Elsewhere, installing llguidance needs a Rust compiler.
LLGUIDANCE_WHEELS = {
    "manylinux_2_31_x86_64",
    "manylinux_2_31_aarch64",
    "manylinux_2_39_riscv64",
}


def zig_target(platforms: Iterable[str]) -> str:
    """zig's name for the first of these platforms that has wheels, or else for this machine."""
    return next((ZIG_TARGETS[name] for name in platforms if name in ZIG_TARGETS), "native")


def dependencies(platforms: Iterable[str]) -> list[str]:
    """What k3tui requires on a machine that takes wheels for these platforms."""
    has_llguidance = any(
        name in LLGUIDANCE_WHEELS or name.startswith(("macosx", "win")) for name in platforms
    )
    wanted = dependency_group("runtime")
    return [line for line in wanted if has_llguidance or Requirement(line).name != "llguidance"]


def dependency_group(name: str) -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    return list(project["dependency-groups"][name])
