"""Finds out whether the machine has a C compiler that can build the engine."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from tempfile import TemporaryDirectory

# A compiler may be too old, or lack its linker or the C library's headers.
_TRIAL = """
#include <math.h>
#include <pthread.h>
#if !defined(__clang__) && __GNUC__ < 8
#error too old
#endif
int main(void) { return 0; }
"""


def has_compiler() -> bool:
    """Whether the compiler that setuptools would use works. On Windows that is MSVC, which lacks
    the atomics and attributes that the engine uses."""
    if sys.platform == "win32":
        return False
    command = shlex.split(os.environ.get("CC") or sysconfig.get_config_var("CC") or "cc")
    program = shutil.which(command[0])
    if not program or _is_apple_stub(program):
        return False
    with TemporaryDirectory() as folder:
        trial = [*command, "-x", "c", "-", "-pthread", "-lm", "-o", f"{folder}/trial"]
        return subprocess.run(trial, input=_TRIAL.encode(), capture_output=True).returncode == 0


def _is_apple_stub(program: str) -> bool:
    """Without Apple's developer tools, running /usr/bin/clang opens a window that offers them."""
    if sys.platform != "darwin" or not program.startswith("/usr/bin/"):
        return False
    return subprocess.run(["xcode-select", "--print-path"], capture_output=True).returncode != 0
