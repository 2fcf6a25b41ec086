"""The parts of a build that depend on the machine: its compiler, and its C library."""

import os
import sys
from pathlib import Path

from packaging.tags import platform_tags
from setuptools import setup

sys.path.insert(0, str(Path(__file__).parent))

from building.compiler import has_compiler
from building.extension import BuildEngine, Engine
from building.platforms import PLATFORM_VARIABLE, dependencies, dependency_group, zig_target

platform = os.environ.get(PLATFORM_VARIABLE)
platforms = [platform] if platform else list(platform_tags())
needs_zig = bool(platform) or not has_compiler()

setup(
    setup_requires=dependency_group("zig") if needs_zig else [],
    install_requires=dependencies(platforms),
    ext_modules=[Engine(zig_target(platforms) if needs_zig else None)],
    cmdclass={"build_ext": BuildEngine},
    options={"bdist_wheel": {"py_limited_api": "cp311", "plat_name": platform}},
)
