"""The vision encoder in the engine: its tables, its memory, and one image's pass through it."""

import math
from concurrent.futures import Future
from typing import Any

import numpy as np
from numpy.typing import NDArray

from k3tui.checkpoint.floats import widen
from k3tui.checkpoint.identity import Identity
from k3tui.checkpoint.vision_encoder import (
    EPS,
    PATCH_EMBEDDING,
    POSITION_EMBEDDING,
    VisionCheckpoint,
)
from k3tui.engine.drives import Drives
from k3tui.engine.failures import raise_for_status
from k3tui.engine.handle import Handle
from k3tui.engine.image_features import EncodedImage
from k3tui.engine.native import Floats, KeepAlive, ffi, floats, kernel_sets, lib
from k3tui.engine.tables import c_format
from k3tui.engine.trunk import cut_trunk
from k3tui.engine.zeros import AllowedZeros, only_zeros
from k3tui.images.preparation import MERGED, Fit
from k3tui.units import MB

_RING_TILES = 8  # encoding is compute-bound, so little need be read ahead
_LANES = 8
_THREADS_BYTES = 8 * MB  # of stacks, and the tails of huge pages


class VisionEncoder:
    """A vision encoder's tiles and costs. It holds no weights between passes."""

    def __init__(self, checkpoint: VisionCheckpoint, threads: int) -> None:
        self.checkpoint = checkpoint
        self.config = checkpoint.config
        self.threads = threads
        self.tiles = cut_trunk(checkpoint)
        self.ring_bytes = _RING_TILES * int(self.tiles.tile_memory.max())
        self.last_step = 2 * self.config.layers + 1
        self.patch_values = -(-3 * self.config.preparation.patch**2 // _LANES) * _LANES

    def describe(self, kept: KeepAlive) -> Any:
        """A k3_vision_encoder with its shape and matrices, but no vectors. `kept` owns it."""
        c = self.config
        fields = {
            "layers": kept.new("k3_vision_layer[]", c.layers),
            "layer_count": c.layers,
            "hidden": c.hidden,
            "heads": c.heads,
            "head_dim": c.head_dim,
            "eps": EPS,
            "projector_eps": c.projector_eps,
            "patch": c.preparation.patch,
            "patch_values": self.patch_values,
            "position_rows": c.position_grid[0],
            "position_cols": c.position_grid[1],
        }
        native = kept.new("k3_vision_encoder *", fields)
        for layer, weight, dtype, tile_rows, tiles in self.tiles.matrices:
            matrix = (c_format(dtype), *weight.shape, tiles.start, tile_rows)
            setattr(native.layers[layer] if layer < c.layers else native, weight.field, matrix)
        return native

    def workspace_bytes(self, fit: Fit) -> int:
        kept = KeepAlive()
        return int(lib.k3_encode_workspace_bytes(self.describe(kept), self.threads, *_grid(fit)))

    def pass_bytes(self, fit: Fit) -> int:
        """All the memory that a pass takes, including its residuals and features."""
        c = self.config
        embeddings = (
            2 * c.hidden * (math.prod(c.position_grid) + self.patch_values)
        )  # read, then widened
        values = embeddings + fit.patches * c.hidden + fit.positions * c.features
        pixels = 3 * fit.patches * c.preparation.patch**2
        return self.workspace_bytes(fit) + self.ring_bytes + 4 * values + pixels + _THREADS_BYTES

    def step_operations(self, fit: Fit) -> list[int]:
        """The floating-point operations of each step of a pass."""
        c, patches = self.config, fit.patches
        inner, joined = c.heads * c.head_dim, MERGED**2 * c.hidden
        attention = 2 * patches * inner * (4 * c.hidden + 2 * patches)
        feed_forward = 4 * patches * c.hidden * c.width
        projector = 2 * fit.positions * joined * (joined + c.features)
        embedding = 2 * patches * c.hidden * self.patch_values
        return [embedding, *[attention, feed_forward] * c.layers, projector]

    def begin(self, fit: Fit, encoded: EncodedImage | None) -> EncodedImage:
        """The encoding to resume from: the one given if it fits this encoder, or else a new one."""
        size = fit.patches * self.config.hidden
        if encoded and len(encoded.values) == size and 0 < (encoded.step or 0) <= self.last_step:
            return encoded
        return EncodedImage(0, floats(size))


class EncoderPass:
    """Encodes one image on a C engine of its own, which streams the encoder's weights."""

    def __init__(
        self, encoder: VisionEncoder, identity: Identity, kernels: str, zeros: AllowedZeros
    ) -> None:
        identity.check_unchanged()
        self._identity = identity
        self._encoder = encoder
        self._files = encoder.checkpoint
        self._zeros = zeros
        self._kept = KeepAlive()
        tiles = encoder.tiles
        drives = self._kept.keep(Drives(tiles.paths, zeros))
        fields = {
            "shape": {"layers": 1},
            "layers": self._kept.new("k3_layer[]", 1),  # empty, since an engine needs one
            "tiles": self._kept.pointer("k3_span", tiles.spans),
            "packed": self._kept.pointer("bool", tiles.packed),
            "tile_count": len(tiles.spans),
            "files": drives.files,
            "file_count": len(drives.files),
            "drive_count": len(drives.folders),
        }
        model = self._kept.new("k3_model *", fields)
        opened = ffi.new("k3_engine **")
        self._check(lib.k3_open(model, kernel_sets().index(kernels), encoder.threads, opened))
        self.handle = Handle(opened[0], self._kept)

    @property
    def step(self) -> int:
        """The step that is running. Any thread may read it."""
        return int(lib.k3_count(self.handle.pointer).step)

    def start(
        self, encoded: EncodedImage, fit: Fit, pixels: NDArray[np.uint8] | None
    ) -> Future[None]:
        """Starts the pass on its thread. However it ends, `encoded` records how far it came."""
        return self.handle.call(self._run, encoded, fit, pixels)

    def _run(self, encoded: EncodedImage, fit: Fit, pixels: NDArray[np.uint8] | None) -> None:
        encoder = self._encoder
        engine = self.handle.pointer
        none = ffi.new("int[]", 2)
        plan = {"pinned_tiles": none, "ring_bytes": encoder.ring_bytes}
        self._check(lib.k3_set_plan(engine, ffi.new("k3_plan *", plan)))
        features = floats(fit.positions * encoder.config.features)
        image = ffi.new("k3_image *", {"step": encoded.step})
        image.rows, image.cols = _grid(fit)
        image.pixels = ffi.NULL if pixels is None else self._kept.pointer("uint8_t", pixels)
        image.sums = self._kept.pointer("float", encoded.values)
        image.features = self._kept.pointer("float", features)
        workspace = ffi.from_buffer(floats(encoder.workspace_bytes(fit) // 4, huge=True))
        result = lib.k3_encode(engine, self._load(), image, workspace)
        if image.step > encoder.last_step:
            encoded.values = features
            encoded.step = None
        else:
            encoded.step = image.step
        self._check(result)

    def _load(self) -> Any:
        """Reads the encoder's vectors and embeddings, and returns its k3_vision_encoder."""
        c = self._encoder.config
        encoder = self._encoder.describe(self._kept)
        for layer, weight in c.weights():
            if not weight.is_matrix:
                vector = self._kept.pointer("float", self._read(weight.name))
                setattr(
                    encoder.layers[layer] if layer < c.layers else encoder, weight.field, vector
                )
        projection = self._read(PATCH_EMBEDDING).reshape(c.hidden, -1)
        padding = (0, 0), (0, encoder.patch_values - projection.shape[1])
        encoder.patch_proj = self._kept.pointer("float", np.pad(projection, padding))
        encoder.position_table = self._kept.pointer("float", self._read(POSITION_EMBEDDING))
        encoder.levels = self._kept.pointer("float", c.preparation.levels())
        encoder.rope_rates = self._kept.pointer("double", np.array(c.rope_rates))
        self._identity.check_unchanged()
        return encoder

    def _read(self, name: str) -> Floats:
        tensor = self._files.tensors[name]
        values = widen(self._files.read(name), tensor.dtype)
        path = self._files.paths[tensor.file]
        if not (values.any() or self._zeros.cover(path, tensor.offset, tensor.size)):
            raise only_zeros(name, path)
        return values

    def _check(self, result: Any) -> None:
        raise_for_status(result, self._files, self._encoder.tiles)

    def close(self) -> None:
        self.handle.close()
        self._kept = KeepAlive()  # frees the vectors and the pixels


def _grid(fit: Fit) -> tuple[int, int]:
    return MERGED * fit.down, MERGED * fit.across
