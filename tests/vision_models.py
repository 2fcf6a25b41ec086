"""Models with a vision encoder, and pictures to show them."""

import base64
import io
import json
import shutil

import numpy as np
import PIL.Image
from helpers import DATA, DEMO, K3, arrays_of

from k3tui.catalog.shard_writer import Noise, write_shard

VISION = DATA / "oracle/k3-vision"
PLAIN, ALPHA = VISION / "plain.png", VISION / "alpha.png"
ENCODER_SHARDS = sorted(VISION.glob("*.safetensors"))
INDEX = "model.safetensors.index.json"
_MEDIA = ["<|media_begin|>", "<|media_content|>", "<|media_end|>", "<|media_pad|>"]


def _with_encoder(text, folder, config):
    folder.mkdir()
    index = json.loads((text / INDEX).read_text())
    index["weight_map"] |= {
        name: shard.name for shard in ENCODER_SHARDS for name in arrays_of(shard)
    }
    (folder / INDEX).write_text(json.dumps(index))
    (folder / "config.json").write_text(json.dumps(config))
    for path in [*text.iterdir(), *ENCODER_SHARDS, VISION / "preprocessor_config.json"]:
        if not (folder / path.name).exists():
            shutil.copyfile(path, folder / path.name)
    return folder


def oracle_with_vision(folder):
    """The K3 oracle with its vision encoder."""
    return _with_encoder(K3, folder, json.loads((VISION / "config.json").read_text()))


def demo_with_vision(folder):
    """The demo, which can chat, with the oracle's vision encoder and a random projector."""
    config = json.loads((DEMO / "config.json").read_text())
    width = config["text_config"]["hidden_size"]
    encoder = json.loads((VISION / "config.json").read_text())["vision_config"]
    config |= {"vision_config": encoder | {"text_hidden_size": width}}
    _with_encoder(DEMO, folder, config | {"media_placeholder_token_id": 3849})

    arrays, noise = arrays_of(ENCODER_SHARDS[0]), Noise(1, 1 << 16)
    arrays["mm_projector.proj.2.weight"] = noise.bf16((width, 4 * encoder["vt_hidden_size"]), 0.1)
    arrays["mm_projector.post_norm.weight"] = np.full(width, 0.1, np.float32)
    settings = json.loads((DEMO / "tokenizer_config.json").read_text())
    settings["added_tokens_decoder"] |= {n: {"content": c} for n, c in enumerate(_MEDIA, 3846)}
    for name in (ENCODER_SHARDS[0].name, "tokenizer_config.json"):
        (folder / name).unlink()
    write_shard(folder / ENCODER_SHARDS[0].name, arrays)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def noise(seed=0, size=(75, 45), mode="RGB"):
    values = np.random.default_rng(seed).bytes(size[0] * size[1] * len(mode))
    return PIL.Image.frombytes(mode, size, values)


def saved(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def image_part(data, **more):
    url = f"data:image/png;base64,{base64.b64encode(data).decode()}"
    return {"type": "image_url", "image_url": {"url": url, **more}}
