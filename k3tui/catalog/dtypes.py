"""How a release stores its weights, from its config alone: for projections and for stand-ins."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from k3tui.checkpoint.experts import MXFP4, Storage
from k3tui.checkpoint.layout import FP8, Weight, fp8_scales
from k3tui.checkpoint.network import Config, DeltaNet

# The fields of the matrices that an FP8 release leaves in BF16.
_UNQUANTISED = ("head", "moe.router", "moe.shared_gate", "kda.f_proj", "kda.b_proj")


class StoredTensor(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]


def trunk_tensors(config: Config, weights: Iterable[Weight]) -> Iterator[StoredTensor]:
    """The tensors that hold some weights of the trunk or the head, with FP8's scales."""
    for weight in weights:
        if config.block_fp8 and weight.is_matrix and weight.field not in _UNQUANTISED:
            yield StoredTensor(weight.name, FP8, weight.shape)
            name, shape = fp8_scales(weight.name, weight.shape)
            yield StoredTensor(name, _scale_dtype(config), shape)
        else:
            yield StoredTensor(weight.name, "BF16", weight.shape)


def expert_storage(config: Config, mxfp4: bool) -> Storage:
    if not config.moe:
        return Storage("BF16")
    if config.block_fp8:
        return Storage(FP8, vector_dtype=_scale_dtype(config))
    fused = not config.names.expert_matrices or isinstance(config.kda, DeltaNet)
    return Storage(MXFP4 if mxfp4 else "BF16", fused)


def _scale_dtype(config: Config) -> str:
    """Qwen3.5 and 3.6 have BF16 scales, and Qwen3 has F32."""
    return "BF16" if isinstance(config.kda, DeltaNet) else "F32"
