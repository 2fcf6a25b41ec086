"""A model's use of images: their ids, their cost in time and memory, and their encoding."""

import hashlib
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import astuple
from functools import cached_property
from pathlib import Path

from k3tui.checkpoint.file_sums import short_hash
from k3tui.checkpoint.identity import Identity, with_vision
from k3tui.checkpoint.vision_encoder import (
    VisionCheckpoint,
    VisionConfig,
    has_vision_encoder,
    read_vision_config,
)
from k3tui.engine.engine import Engine
from k3tui.engine.memory import BatchShape
from k3tui.engine.native import lib
from k3tui.engine.perf.cost_model import CostModel
from k3tui.engine.state import State
from k3tui.engine.sweeps import Progress
from k3tui.engine.vision_encoder import EncoderPass, VisionEncoder
from k3tui.engine.zeros import AllowedZeros
from k3tui.errors import BudgetError, ModelError, StateError, UsageError
from k3tui.images.image import Image
from k3tui.images.preparation import Fit
from k3tui.system import trim_heap
from k3tui.units import GB, format_size, plural

_MAX_CHECKED = 256  # digests of images that are known to be undamaged


class Vision:
    """Encodes images for one model.

    No file is read until the first image comes, so the vision encoder may be downloaded later.
    """

    def __init__(
        self,
        engine: Engine,
        cost_model: CostModel,
        config: Path,
        allowed_zeros: Callable[[Identity], AllowedZeros],
    ) -> None:
        self._engine = engine
        self._cost_model = cost_model
        self._config_path = config
        self._allowed_zeros = allowed_zeros
        self._checked: deque[str] = deque(maxlen=_MAX_CHECKED)
        self._rate = 0.0  # operations a second, once a pass has been timed

    @property
    def supported(self) -> bool:
        """Whether the model takes images, even if its vision encoder is yet to be downloaded."""
        return has_vision_encoder(self._config_path)

    @cached_property
    def config(self) -> VisionConfig:
        checkpoint = self._engine.checkpoint
        if not self.supported:
            raise UsageError("This model takes no images: only Kimi K3 and K3.1 do. Take them out.")
        return read_vision_config(self._config_path, checkpoint.folder, checkpoint.config)

    @cached_property
    def _encoder(self) -> VisionEncoder:
        checkpoint = VisionCheckpoint(
            self._engine.checkpoint.folder, self.config, self._engine.config
        )
        return VisionEncoder(checkpoint, self._engine.threads)

    @cached_property
    def identity(self) -> Identity:
        """The identity of the vision encoder: its files, its config and its preprocessing."""
        return Identity(short_hash(astuple(self.config)), self._encoder.checkpoint.paths)

    def summary(self) -> str:
        """Whether images can be sent, or why not. Empty for a model that takes none."""
        try:
            size = self._encoder.tiles.size if has_vision_encoder(self._config_path) else 0
        except ModelError as error:
            return str(error)
        return f"yes: a vision encoder of {format_size(size)}, streamed" if size else ""

    def fit(self, image: Image) -> Fit:
        """The size at which the model takes an image."""
        return self.config.preparation.fit(image.size, image.max_tokens)

    def image_id(self, image: Image) -> int:
        """The id at each of an image's positions: 63 bits of a hash, made negative."""
        width, height = self.fit(image).size
        digest = hashlib.sha256(f"{image.digest} {width}x{height}".encode()).digest()
        return -1 - (int.from_bytes(digest[:8]) >> 1)

    def ids(self, image: Image) -> list[int]:
        """The ids of an image's positions. Any thread may call it.

        It raises an error if the image is damaged, or the model has no vision encoder.
        """
        assert self.identity
        if image.digest not in self._checked:
            with self._room_for(image, image.header.checking_bytes):
                image.check_whole()
            self._checked.append(image.digest)
        return [self.image_id(image)] * self.fit(image).positions

    def operations(self, image: Image) -> int:
        return sum(self._encoder.step_operations(self.fit(image)))

    def predict_seconds(self, image: Image) -> float:
        """The time that the vision encoder would take over an image."""
        rates = self._cost_model.rates
        computing = self.operations(image) / (self._rate or rates.arithmetic)
        return max(computing, self._encoder.tiles.size / rates.disk)

    # ---- Memory ----

    def check_room(self, state: State) -> None:
        """Raises BudgetError unless the budget can encode each image that the State has left."""
        for image_id in state.image_features.unencoded(state.ids[state.begun :]):
            with self._explaining(self._image(state, image_id)):
                size = BatchShape(context=state.begun + 1)
                self._engine.account.check(self._engine.budget, size, self._needs(state, image_id))

    def _needs(self, state: State, image_id: int) -> int:
        image = self._image(state, image_id)
        begun = state.image_features.begun.get(image_id)
        needed = self._encoder.pass_bytes(self.fit(image)) - (begun.values.nbytes if begun else 0)
        return max(needed, self.config.preparation.pixels_bytes(image))

    @staticmethod
    def _image(state: State, image_id: int) -> Image:
        if image_id not in state.image_features.images:
            raise StateError("That state lacks an image that it was begun with. Start afresh.")
        return state.image_features.images[image_id]

    @contextmanager
    def _room_for(self, image: Image, size: int) -> Iterator[None]:
        with self._explaining(image), self._engine.reserving(size):
            try:
                yield
            finally:
                trim_heap()

    @contextmanager
    def _explaining(self, image: Image) -> Iterator[None]:
        try:
            yield
        except BudgetError as error:
            needed = error.min_budget / GB
            tokens = plural(self.fit(image).positions, "token")
            raise BudgetError(
                f"{image.name} needs a budget of {needed:g} GB, as {tokens}. Use --memory "
                f"{needed:g}GB, shrink it with --image-tokens, or save a smaller copy.",
                error.min_budget,
            ) from None

    # ---- Encoding ----

    def encode(
        self, state: State, image_id: int, stopping: Callable[[], bool], pausing: Callable[[], bool]
    ) -> Generator[Progress, None, None]:
        """Computes an image's features. Like a sweep, it can be stopped or paused, and resumed."""
        encoder = self._encoder
        image = self._image(state, image_id)
        fit = self.fit(image)
        operations = encoder.step_operations(fit)
        start = time.perf_counter()

        def progress(step: int) -> Progress:
            layer = min(max(step - 1, 0) // 2, encoder.config.layers)
            fraction = sum(operations[:step]) / sum(operations)
            return Progress(0, layer, fraction, time.perf_counter() - start, image=image_id)

        with self._room_for(image, self._needs(state, image_id)):
            encoded = encoder.begin(fit, state.image_features.begun.get(image_id))
            first = encoded.step or 0
            yield progress(first)
            pixels = None if first else self.config.preparation.pixels(image)
            trim_heap()
            zeros = self._allowed_zeros(self.identity)
            work = EncoderPass(encoder, self.identity, self._engine.kernels, zeros)
            with closing(work), state.in_use():
                state.identity = with_vision(state.identity, self.identity)
                state.image_features.begun[image_id] = encoded
                native = work.handle.pointer
                lib.k3_pause(native, pausing())
                call = work.start(encoded, fit, pixels)
                yield from self._engine.poll(
                    native, call, stopping, pausing, lambda: progress(max(work.step, first))
                )
        if encoded.step is not None:
            yield progress(encoded.step)
            return
        seconds = time.perf_counter() - start
        if seconds > 1:
            self._rate = sum(operations[first:]) / seconds
        yield progress(len(operations))
