"""The ways in which a layer's routed experts are stored, and the tensors that each calls for.

However it is stored, the engine knows an expert as spans of bytes: the values of its gate, up and
down matrices, then their scales, then any biases.
"""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from k3tui.checkpoint.headers import ITEM_BYTES, Tensor
from k3tui.checkpoint.layout import FP8, fp8_scales, moe_prefix
from k3tui.checkpoint.network import Config
from k3tui.checkpoint.tensor_checks import FLOATS, Shape

MXFP4 = "MXFP4"
MXFP4_GROUP = 32  # the columns that share a scale
VALUES, SCALES, BIASES = 0, 3, 6  # the first of three spans: gate, up, down


class Storage(NamedTuple):
    format: str  # a dtype, or MXFP4
    fused: bool = False  # each tensor holds every expert, and has the gate's rows with up's
    vector_dtype: str = "BF16"  # of FP8's scales, and of biases


class Part(NamedTuple):
    """A tensor of one expert, or one expert's slice of a fused tensor."""

    name: str  # after `prefix`
    dtype: str
    shape: Shape
    spans: tuple[int, ...]  # which it fills, with an equal share each


def span_count(c: Config) -> int:
    return BIASES + 3 if c.moe and c.moe.biases else BIASES


def prefix(c: Config, storage: Storage, layer: int, expert: int) -> str:
    """How the names of the tensors that hold an expert begin."""
    return moe_prefix(c, layer) if storage.fused else f"{moe_prefix(c, layer)}experts.{expert}."


def parts(c: Config, storage: Storage) -> list[Part]:
    return list(_fused_parts(c, storage) if storage.fused else _separate_parts(c, storage))


def _separate_parts(c: Config, storage: Storage) -> Iterator[Part]:
    assert c.names.expert_matrices
    inward, outward = c.expert_shape(), c.expert_shape()[::-1]
    for n, (rows, cols) in enumerate([inward, inward, outward]):
        name = f"{c.names.expert_matrices[n]}.weight"
        if storage.format == MXFP4:
            yield Part(f"{name}_packed", "U8", (rows, cols // 2), (VALUES + n,))
            yield Part(f"{name}_scale", "U8", (rows, cols // MXFP4_GROUP), (SCALES + n,))
        else:
            yield Part(name, storage.format, (rows, cols), (VALUES + n,))
        if storage.format == FP8:
            name, shape = fp8_scales(name, (rows, cols))
            yield Part(name, storage.vector_dtype, shape, (SCALES + n,))


def _fused_parts(c: Config, storage: Storage) -> Iterator[Part]:
    assert c.moe
    assert c.names.fused_experts
    width, inputs = c.expert_shape()
    gate_up, down = c.names.fused_experts
    for name, rows, cols, own in (gate_up, 2 * width, inputs, (0, 1)), (down, inputs, width, (2,)):
        values, scales, biases = (tuple(kind + n for n in own) for kind in (VALUES, SCALES, BIASES))
        if storage.format == MXFP4:
            groups = cols // MXFP4_GROUP
            yield Part(f"{name}_blocks", "U8", (rows, groups, MXFP4_GROUP // 2), values)
            yield Part(f"{name}_scales", "U8", (rows, groups), scales)
        else:
            yield Part(name, storage.format, (rows, cols), values)
        if c.moe.biases:
            yield Part(f"{name}_bias", storage.vector_dtype, (rows,), biases)


def tensors(c: Config, storage: Storage, layer: int, count: int) -> Iterator[Part]:
    """The tensors of all `count` experts of a layer, with their whole names and shapes."""
    each = parts(c, storage)
    if storage.fused:
        for name, dtype, shape, spans in each:
            yield Part(prefix(c, storage, layer, 0) + name, dtype, (count, *shape), spans)
        return
    for expert in range(count):
        start = prefix(c, storage, layer, expert)
        for name, dtype, shape, spans in each:
            yield Part(start + name, dtype, shape, spans)


def span_sizes(c: Config, storage: Storage) -> list[int]:
    """The bytes in each of an expert's spans."""
    sizes = [0] * span_count(c)
    for part in parts(c, storage):
        for span in part.spans:
            sizes[span] = math.prod(part.shape) * ITEM_BYTES[part.dtype] // len(part.spans)
    return sizes


def find_storage(c: Config, layer: int, found: Mapping[str, Tensor]) -> Storage:
    """How a layer's experts are stored, by the names and dtypes that are `found`.

    If they are stored in no known way it gives the likeliest, so that a check names what is wrong.
    """
    start = c.prefix + moe_prefix(c, layer)

    def dtype_of(name: str, allowed: tuple[str, ...] = FLOATS) -> str:
        tensor = found.get(start + name)
        return tensor.dtype if tensor and tensor.dtype in allowed else "BF16"

    if c.names.fused_experts:
        name = c.names.fused_experts[0]
        if f"{start}{name}_blocks" in found:
            return Storage(MXFP4, True, dtype_of(f"{name}_bias"))
        if start + name in found or not c.names.expert_matrices:
            return Storage(dtype_of(name), True, dtype_of(f"{name}_bias"))
    assert c.names.expert_matrices
    name = f"experts.0.{c.names.expert_matrices[0]}.weight"
    if f"{start}{name}_packed" in found:
        return Storage(MXFP4)
    dtype = dtype_of(name, (*FLOATS, FP8) if c.block_fp8 else FLOATS)
    return Storage(dtype, False, dtype_of(fp8_scales(name, ())[0]))
