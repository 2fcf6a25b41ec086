"""Compiles the engine into a Python extension. The public header is also the cffi declaration."""

import os
import re
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

from cffi import FFI
from setuptools import Extension
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

SOURCE = Path("k3tui/engine/csrc")
STABLE_ABI = Path("building/include")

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

# By default zig builds for this machine's processor. The kernels name their own instruction sets.
ZIG_FLAGS = ["-mcpu=baseline", "-DNDEBUG", "-g0", "-fPIC"]


class Engine(Extension):
    """The extension, which zig builds if there is a `zig_target`, and else the C compiler."""

    def __init__(self, zig_target: str | None) -> None:
        super().__init__(
            "k3tui.engine._native",
            sources=sorted(path.as_posix() for path in SOURCE.rglob("*.c")),
            depends=sorted(path.as_posix() for path in SOURCE.rglob("*.h")),
            include_dirs=[str(SOURCE)],
            extra_compile_args=FLAGS,
            extra_link_args=["-pthread"],
            libraries=["m"],
            py_limited_api=True,
        )
        self.zig_target = zig_target


class BuildEngine(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        (engine,) = self.extensions
        suffix = ".pyd" if "windows" in (engine.zig_target or "") else ".abi3.so"
        return str(Path(*fullname.split("."))) + suffix

    def build_extension(self, ext: Engine) -> None:
        work = Path(self.build_temp)
        work.mkdir(parents=True, exist_ok=True)
        ext.sources = [str(_write_binding(ext.name, work)), *ext.sources]
        if ext.zig_target:
            _build_with_zig(ext, ext.zig_target, Path(self.get_ext_fullpath(ext.name)), work)
            return
        if not Path(sysconfig.get_path("include"), "Python.h").exists():
            ext.include_dirs.append(str(STABLE_ABI))
        super().build_extension(ext)


def _write_binding(module: str, folder: Path) -> Path:
    lines = (SOURCE / "k3.h").read_text(encoding="utf-8").splitlines()
    ffi = FFI()
    ffi.cdef("\n".join(line for line in lines if not line.startswith("#")))
    ffi.set_source(module, '#include "k3.h"')
    binding = folder / "_native.c"
    ffi.emit_c_code(str(binding))
    return binding


def _build_with_zig(ext: Extension, target: str, library: Path, work: Path) -> None:
    if "windows" in target:
        linked = [str(_write_import_library(work))]
    elif "macos" in target:
        linked = ["-undefined", "dynamic_lookup"]
    else:
        linked = ["-lm"]
    flags = [*FLAGS, *ZIG_FLAGS, *shlex.split(os.environ.get("CFLAGS", ""))]
    built = work / library.name  # where the linker's other outputs stay out of the wheel
    _zig("cc", "-target", target, *flags, f"-I{SOURCE}", f"-I{STABLE_ABI}", "-shared", "-s",
         *map(str, ext.sources), *linked, "-o", str(built))  # fmt: skip
    library.parent.mkdir(parents=True, exist_ok=True)
    library.write_bytes(built.read_bytes())


def _write_import_library(folder: Path) -> Path:
    """What Windows' linker needs to know of python3.dll: the names that are taken from it."""
    header = (STABLE_ABI / "Python.h").read_text(encoding="utf-8")
    functions = re.findall(r"^IMPORTED .*?(\w+)\(", header, re.MULTILINE)
    data = [f"{name} DATA" for name in re.findall(r"^IMPORTED \w+ (\w+);", header, re.MULTILINE)]
    definition, library = folder / "python3.def", folder / "python3.lib"
    definition.write_text("\n".join(["LIBRARY python3.dll", "EXPORTS", *functions, *data]))
    _zig("dlltool", "-m", "i386:x86-64", "-d", str(definition), "-l", str(library))
    return library


def _zig(*arguments: str) -> None:
    if subprocess.run([sys.executable, "-m", "ziglang", *arguments]).returncode != 0:
        raise CompileError("zig could not build k3tui's engine. Its messages are above.")
