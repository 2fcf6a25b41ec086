"""The vision encoder and its projector, whose files are read only when there is an image.

They are no part of a model's fingerprint, so saved States stay valid if they are fetched later.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from k3tui.checkpoint import rotation
from k3tui.checkpoint.checkpoint import Checkpoint, TensorFiles
from k3tui.checkpoint.config import Config, explaining
from k3tui.checkpoint.families.fields import (
    Count,
    Few,
    Fields,
    Positive,
    Size,
    read,
    refuse_unsupported,
)
from k3tui.checkpoint.layout import Weight
from k3tui.checkpoint.links import locate
from k3tui.checkpoint.shards import VISION, read_shards, vision_shards
from k3tui.checkpoint.tensor_checks import check_tensors
from k3tui.errors import ModelError
from k3tui.files import read_model_json
from k3tui.images.preparation import MERGED, Chessboard, Preparation

PREPROCESSOR = "preprocessor_config.json"
PATCH_EMBEDDING = "vision_tower.patch_embed.proj.weight"
POSITION_EMBEDDING = "vision_tower.patch_embed.pos_emb.weight"
EPS = 2**-23  # of its norms: PyTorch's default, which Moonshot's code leaves to it
_THETA = 10_000
_SUPPORTED = "k3tui reads images as Kimi K3 was released"

_Grey = Annotated[int, Meta(ge=0, le=255)]


class _Vision(msgspec.Struct):
    vt_num_hidden_layers: Few
    vt_hidden_size: Size
    vt_intermediate_size: Size
    vt_num_attention_heads: Few
    qkv_hidden_size: Size
    text_hidden_size: Size
    patch_size: Annotated[int, Meta(ge=1, le=64)]
    init_pos_emb_height: Few
    init_pos_emb_width: Few
    projector_ln_eps: Positive


class _Wrapper(msgspec.Struct):
    vision_config: Fields
    media_placeholder_token_id: Count


class _Chessboard(msgspec.Struct):
    pattern: Literal["chessboard"] = "chessboard"
    chessboard_square_size: Size = Chessboard().square
    chessboard_square_on_top_left: bool = True
    chessboard_white_value: _Grey = Chessboard().first
    chessboard_gray_value: _Grey = Chessboard().second


class _Media(msgspec.Struct):
    in_patch_limit: Annotated[int, Meta(ge=1, le=1 << 18)] = Preparation.max_patches
    patch_limit_on_one_side: Few = Preparation.max_patches_per_side
    image_mean: tuple[float, float, float] | None = None
    image_std: tuple[Positive, Positive, Positive] | None = None
    transparent_bg_config: _Chessboard = msgspec.field(default_factory=_Chessboard)


@dataclass(frozen=True)
class VisionConfig:
    placeholder: int  # the id that stands for each of an image's positions
    preparation: Preparation
    layers: int
    hidden: int
    heads: int
    head_dim: int
    width: int  # of the feed-forward
    features: int  # for each position: the text model's hidden size
    position_grid: tuple[int, int]  # the rows and columns of the position embedding
    projector_eps: float

    @property
    def rope_rates(self) -> tuple[float, ...]:
        """The RoPE rates. Each rotates one pair by the column, and the next by the row."""
        return rotation.plain(self.head_dim // 2, _THETA).rates

    def weights(self) -> Iterator[tuple[int, Weight]]:
        """Its weights in order of use, except the embeddings. The projector is one more layer."""
        hidden = self.hidden
        inner = self.heads * self.head_dim
        joined = MERGED**2 * hidden
        for layer in range(self.layers):
            block = f"vision_tower.encoder.blocks.{layer}"
            for weight in (
                _weight("attention_norm", f"{block}.norm0", hidden),
                _weight("qkv_proj", f"{block}.wqkv", 3 * inner, hidden),
                _weight("o_proj", f"{block}.wo", hidden, inner),
                _weight("feed_forward_norm", f"{block}.norm1", hidden),
                _weight("up_proj", f"{block}.mlp.fc0", self.width, hidden),
                _weight("down_proj", f"{block}.mlp.fc1", hidden, self.width),
            ):
                yield layer, weight
        for weight in (
            _weight("norm", "vision_tower.encoder.final_layernorm", hidden),
            _weight("joined_proj", "mm_projector.proj.0", joined, joined),
            _weight("features_proj", "mm_projector.proj.2", self.features, joined),
            _weight("features_norm", "mm_projector.post_norm", self.features),
        ):
            yield self.layers, weight

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of every tensor, by name."""
        return {weight.name: weight.shape for _, weight in self.weights()} | {
            PATCH_EMBEDDING: (self.hidden, 3, self.preparation.patch, self.preparation.patch),
            POSITION_EMBEDDING: (*self.position_grid, self.hidden),
        }


def _weight(field: str, name: str, *shape: int) -> Weight:
    return Weight(field, f"{name}.weight", shape)


def has_vision_encoder(config: Path) -> bool:
    return bool(read_model_json(config).get("vision_config"))


def read_vision_config(path: Path, folder: Path, model: Config) -> VisionConfig:
    with explaining(path, _SUPPORTED):
        wrapper = read(read_model_json(path), _Wrapper)
        _refuse_other_encoders(wrapper.vision_config)
        c = read(wrapper.vision_config, _Vision)
        if c.qkv_hidden_size % (4 * c.vt_num_attention_heads):
            raise msgspec.ValidationError("`qkv_hidden_size` should give each head a multiple of 4")
        if c.text_hidden_size != model.hidden:
            raise msgspec.ValidationError("`text_hidden_size` should be the text's `hidden_size`")
        if wrapper.media_placeholder_token_id >= model.vocabulary:
            raise msgspec.ValidationError("`media_placeholder_token_id` is past `vocab_size`")
    return VisionConfig(
        placeholder=wrapper.media_placeholder_token_id,
        preparation=_read_preparation(folder / PREPROCESSOR, c.patch_size),
        layers=c.vt_num_hidden_layers,
        hidden=c.vt_hidden_size,
        heads=c.vt_num_attention_heads,
        head_dim=c.qkv_hidden_size // c.vt_num_attention_heads,
        width=c.vt_intermediate_size,
        features=c.text_hidden_size,
        position_grid=(c.init_pos_emb_height, c.init_pos_emb_width),
        projector_eps=c.projector_ln_eps,
    )


def _refuse_other_encoders(fields: Fields) -> None:
    refuse_unsupported(
        fields,
        norm_type=(("rmsnorm",), "another norm in the vision encoder"),
        mlp_type=(("mlp2",), "another feed-forward in the vision encoder"),
        activation_func=(("gelu_pytorch_tanh",), "another activation in the vision encoder"),
        mm_projector_type=(("patchmergerv2",), "another projector"),
        projector_hidden_act=(("gelu",), "another activation in the projector"),
        merge_type=(("sd2_tpool",), "another way of joining patches"),
        merge_kernel_size=(([MERGED, MERGED],), "another number of patches to a position"),
        pos_emb_type=(("divided_fixed",), "another position embedding"),
        pos_emb_interpolation_mode=(("bilinear",), "another way of resampling positions"),
        **{
            key: ((False, None), "an encoder with biases")
            for key in fields
            if key.endswith("_bias")
        },
    )


def _read_preparation(path: Path, patch: int) -> Preparation:
    """Reads the preprocessor's config. A missing file or field takes Kimi K3's values."""
    with explaining(path, _SUPPORTED):
        fields: Fields = {}
        if path.exists():
            fields = read(read_model_json(path).get("media_proc_cfg", {}), Fields)
        refuse_unsupported(
            fields,
            patch_size=((patch,), "another patch than that of config.json"),
            merge_kernel_size=((MERGED,), "another number of patches to a position"),
            fixed_output_tokens=((None,), "one length for every image"),
            transparent_bg_fill_stage=(("after_resize",), "another order of resizing and filling"),
        )
        c = read(fields, _Media)
    chessboard = c.transparent_bg_config
    greys = [chessboard.chessboard_white_value, chessboard.chessboard_gray_value]
    if not chessboard.chessboard_square_on_top_left:
        greys.reverse()
    return Preparation(
        patch=patch,
        max_patches=c.in_patch_limit,
        max_patches_per_side=c.patch_limit_on_one_side,
        mean=c.image_mean or Preparation.mean,
        deviation=c.image_std or Preparation.deviation,
        chessboard=Chessboard(chessboard.chessboard_square_size, *greys),
    )


class VisionCheckpoint(TensorFiles):
    def __init__(self, folder: Path, config: VisionConfig, text: Config) -> None:
        self.folder = folder
        self.config = config
        names = vision_shards(folder, text)
        self.paths = [locate(folder, name) for name in names]
        absent = [path.name for path in self.paths if not path.exists()]
        found = {} if absent else read_shards(folder, names)
        if PATCH_EMBEDDING not in found:
            raise ModelError(
                f"Images need the vision encoder, and {folder} lacks "
                f"{' and '.join(absent) or 'its files'}. Add it with `k3tui download --vision`, "
                "naming the model and the folder as you did before. K3's is 0.9 GB."
            )
        own = {name: tensor for name, tensor in found.items() if name.startswith(VISION)}
        self.tensors = check_tensors(own, config.shapes(), self._tensor_error)

    def weights(self) -> Iterator[tuple[int, Weight]]:
        return self.config.weights()

    def _tensor_error(self, name: str, wrong: str) -> ModelError:
        return ModelError(
            f"{name} in {self.folder} {wrong}. "
            "Check that the config and the shards are the released ones of the same model."
        )


def open_vision_encoder(text: Checkpoint) -> VisionCheckpoint:
    config = read_vision_config(text.folder / "config.json", text.folder, text.config)
    return VisionCheckpoint(text.folder, config, text.config)
