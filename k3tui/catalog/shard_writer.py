"""Writes the shards of generated checkpoints: the widened demo, and random test models."""

import math
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from k3tui.checkpoint.archive import write_safetensors

FP8_SPREAD = 100  # of random FP8 values, whose largest is 448
_POOL = 1 << 22


def write_shard(path: Path, arrays: Mapping[str, NDArray[Any]]) -> None:
    """Writes one safetensors file, in which arrays of uint16 become BF16, and int8 FP8."""
    write_safetensors(path, {name: np.ascontiguousarray(a) for name, a in arrays.items()})


def to_bf16(values: NDArray[Any]) -> NDArray[np.uint16]:
    return ((values.astype(np.float32).view(np.uint32) + 0x8000) >> 16).astype(np.uint16)


def to_fp8(values: NDArray[Any]) -> NDArray[np.int8]:
    """The E4M3 codes of values, rounded towards zero."""
    exponent, mantissa = np.divmod(np.arange(0x7F), 8)
    magnitudes = np.where(exponent, (8 + mantissa) * 2.0 ** (exponent - 10), mantissa * 2.0**-9)
    codes: NDArray[np.intp] = np.searchsorted(magnitudes, np.abs(values), side="right") - 1
    return np.where(values < 0, codes - 0x80, codes).astype(np.int8)


class Noise:
    """Seeded normal weights. A large matrix repeats one pool of them, which is far quicker."""

    def __init__(self, seed: int, size: int = _POOL) -> None:
        self.random = np.random.default_rng(seed)
        self._pool = self.random.standard_normal(size + 1, np.float32)

    @cached_property
    def _fp8_pool(self) -> NDArray[np.int8]:
        return to_fp8(self._pool * FP8_SPREAD)

    def _window(self, pool: NDArray[Any], shape: tuple[int, ...]) -> NDArray[Any]:
        """As many of a pool's values as a shape has, or all of them, from a random start."""
        count = math.prod(shape)
        start = len(pool) - self.random.integers(len(pool))
        end = pool[start:][:count]
        return np.concatenate([end, pool[:start][: count - len(end)]])

    def bf16(self, shape: tuple[int, ...], spread: float) -> NDArray[np.uint16]:
        return np.resize(to_bf16(self._window(self._pool, shape) * spread), shape)

    def fp8(self, shape: tuple[int, ...]) -> NDArray[np.int8]:
        """Codes whose values have a spread of about FP8_SPREAD."""
        return np.resize(self._window(self._fp8_pool, shape), shape)
