"""The compiled engine's binding, and the memory that Python hands to it."""

import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from k3tui.engine._native import ffi, lib
from k3tui.errors import K3Error, UsageError
from k3tui.system import anonymous_pages
from k3tui.units import format_size, suggest

__all__ = [
    "ALIGNMENT",
    "Floats",
    "KeepAlive",
    "choose_kernels",
    "ffi",
    "floats",
    "kernel_sets",
    "lib",
    "softmax",
]

Floats = NDArray[np.float32]
ALIGNMENT: int = lib.K3_READ_ALIGNMENT
_MAX_HEAP_FLOATS = 1 << 19


class KeepAlive:
    """Owns the cffi objects that a C struct points to, which cffi would otherwise free."""

    def __init__(self) -> None:
        self._owned: list[object] = []

    def keep(self, value: Any) -> Any:
        """Returns the value, which now lives as long as this does."""
        self._owned.append(value)
        return value

    def new(self, c_type: str, initial: object = None) -> Any:
        """Allocates C memory, as `ffi.new` does."""
        return self.keep(ffi.new(c_type, initial))

    def pointer(self, item_type: str, array: NDArray[Any]) -> Any:
        """A pointer to an array's own memory, or to a copy if it is not contiguous."""
        return self.keep(ffi.from_buffer(f"{item_type}[]", np.ascontiguousarray(array)))


def kernel_sets() -> list[str]:
    """The instruction sets that this processor runs, fastest first."""
    names: list[str] = []
    while name := lib.k3_kernels(len(names)):
        names.append(ffi.string(name).decode())
    return names


def choose_kernels(name: str | None) -> str:
    """The instruction set to use: `name`, or else K3TUI_KERNELS, or else the fastest."""
    available = kernel_sets()
    name = name or os.environ.get("K3TUI_KERNELS") or available[0]
    if name not in available:
        raise UsageError(
            f"This processor has no {name!r} kernels (K3TUI_KERNELS). {suggest(name, available)}"
        )
    return name


def floats(count: int, *, huge: bool = False) -> Floats:
    """Aligned zeros that become resident as they are touched, and leave RSS when dropped."""
    try:
        pages = anonymous_pages(max(4 * count, 1), huge=huge)
    except (OSError, OverflowError):
        raise out_of_memory(format_size(4 * count)) from None
    return np.frombuffer(pages, np.float32, count)


def softmax(values: Floats) -> None:
    """Softmax in place, with the engine's `exp`, whose bits are the same on every machine."""
    lib.k3_softmax(ffi.from_buffer("float[]", values), len(values))


def temporary_floats(count: int) -> Floats:
    """Zeros that last for one sweep. Small arrays come from the heap, to avoid page faults."""
    if count < _MAX_HEAP_FLOATS:
        return np.zeros(count, np.float32)
    return floats(count, huge=True)


def out_of_memory(what: str = "the memory that the budget allows") -> K3Error:
    return K3Error(f"The system refused {what}. Close other programs, or choose a smaller preset.")
