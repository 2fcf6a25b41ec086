"""Builds the source distribution, and from it a wheel for each platform, on any one machine."""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from building.platforms import PLATFORM_VARIABLE, ROOT, ZIG_TARGETS


def build(source: Path, kind: str, out: Path, platform: str = "") -> Path:
    """Builds an sdist or a wheel with the tools of this environment, and moves it to `out`."""
    with TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "build", f"--{kind}", "--no-isolation", "-o", folder]
        done = subprocess.run(
            [*command, source],
            env=os.environ | {PLATFORM_VARIABLE: platform},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        if done.returncode != 0:
            sys.exit(done.stdout.decode(errors="replace"))
        (built,) = Path(folder).iterdir()
        return Path(shutil.move(built, out / built.name))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m building.wheels", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("dist"), help="(default: dist)")
    parser.add_argument(
        "--platform", action="append", choices=ZIG_TARGETS, help="build only for this one"
    )
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    sdist = build(ROOT, "sdist", args.out)
    print(sdist, flush=True)
    with TemporaryDirectory() as folder:  # one for all, since zig's cache goes by path
        shutil.unpack_archive(sdist, folder)
        (source,) = Path(folder).iterdir()
        for platform in args.platform or ZIG_TARGETS:
            print(build(source, "wheel", args.out, platform), flush=True)
            shutil.rmtree(source / "build")


if __name__ == "__main__":
    main()
