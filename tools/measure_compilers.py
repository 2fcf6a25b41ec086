"""Times the engine as this machine's compiler builds it, and as zig does for the wheels."""

import argparse
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from contextlib import chdir
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from packaging.tags import platform_tags

from building.compiler import has_compiler
from building.platforms import PLATFORM_VARIABLE, ZIG_TARGETS
from k3tui.engine.native import kernel_sets
from tools.runs import ROOT, alternate, ids, run, token_seconds

PROMPT_TOKENS = 256


def build(folder: Path, platform: str) -> Path:
    """A copy of k3tui in `folder`. zig builds its engine if a platform is given."""
    built = ["build_py", "--build-lib", folder, "build_ext", "--force", "--build-lib", folder]
    command = [sys.executable, "-Wignore", "setup.py", *built, "--build-temp", folder / "objects"]
    environment = os.environ | {PLATFORM_VARIABLE: platform}
    subprocess.run(list(map(str, command)), cwd=ROOT, env=environment, check=True,
                   stdout=subprocess.DEVNULL)  # fmt: skip
    shutil.rmtree(folder / "objects")
    return folder


def decode(copy: Path, model: str) -> float:
    with chdir(copy):  # where `python -m k3tui` looks first
        return 1 / token_seconds(run(model, "--ids", ids(4), "--gen", 32))


def prefill(copy: Path, model: str) -> float:
    with chdir(copy):
        sweeps = run(model, "--ids", ids(PROMPT_TOKENS), "--gen", 0)["sweeps"]
    return PROMPT_TOKENS / float(sum(sweep["seconds"] for sweep in sweeps))


def compare(
    trial: Callable[[Path, str], float], copies: dict[str, Path], model: str, rounds: int
) -> None:
    print(f"{Path(model).name}, {os.environ['K3TUI_KERNELS']}: {trial.__name__}, tokens a second")
    rates = alternate({name: partial(trial, copy, model) for name, copy in copies.items()}, rounds)
    print(f"  zig has {rates['zig'] / rates['cc']:.1%} of cc's speed", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models", nargs="+", type=os.path.abspath, help="folders that fit in memory"
    )
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if not has_compiler():
        sys.exit("There is no compiler here to compare zig with.")
    platform = next(name for name in platform_tags() if name in ZIG_TARGETS)
    with TemporaryDirectory() as folder:
        copies = {"cc": build(Path(folder, "cc"), ""), "zig": build(Path(folder, "zig"), platform)}
        for model in args.models:
            for kernels in kernel_sets()[:-1]:
                os.environ["K3TUI_KERNELS"] = kernels
                for trial in (decode, prefill):
                    compare(trial, copies, model, args.rounds)


if __name__ == "__main__":
    main()
