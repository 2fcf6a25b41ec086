"""Compiles the engine during `pip install`. The public header is also the cffi declaration."""

import os
import shlex
import shutil
import sys
import sysconfig
from pathlib import Path

from cffi import FFI
from setuptools import Extension
from setuptools.command.build_ext import build_ext
from setuptools.errors import PlatformError

SOURCE = Path("k3tui/engine/csrc")

# Nothing here may let the compiler change a rounding: logits are the same bits everywhere.
FLAGS = [
    "-std=c99",
    "-O3",
    "-D_GNU_SOURCE",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-fno-wrapv",
    "-fvisibility=hidden",
    "-pthread",
]


def check_tools() -> None:
    compiler = shlex.split(os.environ.get("CC") or sysconfig.get_config_var("CC") or "cc")[0]
    if not shutil.which(compiler):
        missing = f"the C compiler {compiler!r} was not found"
    elif not Path(sysconfig.get_path("include"), "Python.h").exists():
        missing = "Python's C headers were not found"
    else:
        return
    cure = (
        "xcode-select --install"
        if sys.platform == "darwin"
        else "apt install gcc python3-dev (Debian) or dnf install gcc python3-devel (Fedora)"
    )
    raise PlatformError(f"k3tui compiles its engine, but {missing}. Run {cure}, then try again.")


class BuildEngine(build_ext):
    def build_extension(self, ext: Extension) -> None:
        check_tools()
        lines = (SOURCE / "k3.h").read_text().splitlines()
        ffi = FFI()
        ffi.cdef("\n".join(line for line in lines if not line.startswith("#")))
        ffi.set_source(ext.name, '#include "k3.h"')
        binding = Path(self.build_temp, "_native.c")
        binding.parent.mkdir(parents=True, exist_ok=True)
        ffi.emit_c_code(str(binding))

        ext.sources = [str(binding), *sorted(map(str, SOURCE.rglob("*.c")))]
        ext.depends = sorted(map(str, SOURCE.rglob("*.h")))
        ext.include_dirs = [str(SOURCE)]
        ext.extra_compile_args = FLAGS
        ext.extra_link_args = ["-pthread"]
        ext.libraries = ["m"]
        super().build_extension(ext)
