"""The tensors of Qwen's and OpenAI's releases, and sparse checkpoints of them.

It uses none of k3tui's code, so that it can check k3tui's idea of each layout.
"""

import json
import math

import numpy as np
from platforms import skip_without_holes

ITEM_BYTES = {"U8": 1, "F8_E4M3": 1, "BF16": 2, "F32": 4}
UNREAD = ("mtp.", "model.visual.")
PROMPT_IDS = 64  # the rows of the embedding that are not holes


def size_of(tensors):
    return sum(math.prod(shape) * ITEM_BYTES[dtype] for _, dtype, shape in tensors)


def plain(name, *shape):
    return name, "BF16", shape


def biased(name, rows, *cols):
    return plain(f"{name}.weight", rows, *cols), plain(f"{name}.bias", rows)


class Published:
    """The tensors of a config.json, as (name, dtype, shape), grouped into files."""

    def __init__(self, description):
        self.description = description
        self.c = description.get("text_config", description)
        self.hybrid = "text_config" in description
        self.fp8 = description.get("quantization_config", {}).get("quant_method") == "fp8"
        self.hidden = self.c["hidden_size"]

    def linear(self, name, rows, cols):
        if not self.fp8:
            return [plain(f"{name}.weight", rows, cols)]
        scales = f"{name}.weight_scale_inv", "BF16" if self.hybrid else "F32"
        return [(f"{name}.weight", "F8_E4M3", (rows, cols)), (*scales, (rows // 128, cols // 128))]

    def mlp(self, p, width):
        yield from self.linear(f"{p}gate_proj", width, self.hidden)
        yield from self.linear(f"{p}up_proj", width, self.hidden)
        yield from self.linear(f"{p}down_proj", self.hidden, width)

    def attention(self, p):
        dim = self.c["head_dim"]
        queries, keys = dim * self.c["num_attention_heads"], dim * self.c["num_key_value_heads"]
        yield from self.linear(f"{p}q_proj", 2 * queries if self.hybrid else queries, self.hidden)
        yield from self.linear(f"{p}k_proj", keys, self.hidden)
        yield from self.linear(f"{p}v_proj", keys, self.hidden)
        yield from self.linear(f"{p}o_proj", self.hidden, queries)
        yield from (plain(f"{p}{x}_norm.weight", dim) for x in "qk")

    def delta_net(self, p):
        dim, heads = self.c["linear_key_head_dim"], self.c["linear_num_value_heads"]
        convolved = (2 * self.c["linear_num_key_heads"] + heads) * dim
        yield from self.linear(f"{p}in_proj_qkv", convolved, self.hidden)
        yield from self.linear(f"{p}in_proj_z", heads * dim, self.hidden)
        yield from self.linear(f"{p}out_proj", self.hidden, heads * dim)
        yield from (plain(f"{p}in_proj_{x}.weight", heads, self.hidden) for x in "ab")
        yield from (plain(p + name, heads) for name in ("A_log", "dt_bias"))
        yield plain(f"{p}conv1d.weight", convolved, 1, 4)
        yield plain(f"{p}norm.weight", dim)

    def feed_forward(self, p):
        if "num_experts" not in self.c:
            yield from self.mlp(p, self.c["intermediate_size"])
            return
        count, width = self.c["num_experts"], self.c["moe_intermediate_size"]
        yield plain(f"{p}gate.weight", count, self.hidden)
        if self.hybrid:
            yield plain(f"{p}shared_expert_gate.weight", 1, self.hidden)
            yield from self.mlp(f"{p}shared_expert.", self.c["shared_expert_intermediate_size"])
        if self.hybrid and not self.fp8:
            yield plain(f"{p}experts.gate_up_proj", count, 2 * width, self.hidden)
            yield plain(f"{p}experts.down_proj", count, self.hidden, width)
        else:
            for expert in range(count):
                yield from self.mlp(f"{p}experts.{expert}.", width)

    def gpt_oss_layer(self, p):
        hidden, count = self.hidden, self.c["num_local_experts"]
        yield plain(f"{p}self_attn.sinks", 64)
        for x, rows in ("q", 4096), ("k", 512), ("v", 512):
            yield from biased(f"{p}self_attn.{x}_proj", rows, hidden)
        yield from biased(f"{p}self_attn.o_proj", hidden, 4096)
        yield from biased(f"{p}mlp.router", count, hidden)
        for name, rows in ("gate_up_proj", 5760), ("down_proj", 2880):
            yield f"{p}mlp.experts.{name}_blocks", "U8", (count, rows, 90, 16)
            yield f"{p}mlp.experts.{name}_scales", "U8", (count, rows, 90)
            yield plain(f"{p}mlp.experts.{name}_bias", count, rows)

    def layer(self, p, full):
        yield plain(f"{p}input_layernorm.weight", self.hidden)
        yield plain(f"{p}post_attention_layernorm.weight", self.hidden)
        if self.description["model_type"] == "gpt_oss":
            yield from self.gpt_oss_layer(p)
            return
        yield from self.attention(f"{p}self_attn.") if full else self.delta_net(f"{p}linear_attn.")
        yield from self.feed_forward(f"{p}mlp.")

    def draft_layer(self):
        yield plain("mtp.fc.weight", self.hidden, 2 * self.hidden)
        for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
            yield plain(f"mtp.{norm}.weight", self.hidden)
        yield from self.layer("mtp.layers.0.", full=True)

    def vision_encoder(self, p="model.visual.", width=1152):
        yield from biased(f"{p}patch_embed.proj", width, 3, 2, 16, 16)
        yield plain(f"{p}pos_embed.weight", 2304, width)
        for block in (f"{p}blocks.{n}." for n in range(27)):
            yield from biased(f"{block}norm1", width)
            yield from biased(f"{block}norm2", width)
            yield from biased(f"{block}attn.qkv", 3 * width, width)
            yield from biased(f"{block}attn.proj", width, width)
            yield from biased(f"{block}mlp.linear_fc1", 4304, width)
            yield from biased(f"{block}mlp.linear_fc2", width, 4304)
        yield from biased(f"{p}merger.norm", width)
        yield from biased(f"{p}merger.linear_fc1", 4 * width, 4 * width)
        yield from biased(f"{p}merger.linear_fc2", self.hidden, 4 * width)

    def files(self):
        """A file a layer, as in Qwen3.6's FP8 release."""
        root = "model.language_model." if self.hybrid else "model."
        files = {
            f"layers-{n}": list(self.layer(f"{root}layers.{n}.", not self.hybrid or n % 4 == 3))
            for n in range(self.c["num_hidden_layers"])
        }
        files["outside"] = [
            plain(f"{root}embed_tokens.weight", self.c["vocab_size"], self.hidden),
            plain(f"{root}norm.weight", self.hidden),
            plain("lm_head.weight", self.c["vocab_size"], self.hidden),
        ]
        if self.hybrid:
            files["outside"] += self.vision_encoder()
            files["mtp"] = list(self.draft_layer())
        return files

    def tensors(self):
        return [tensor for tensors in self.files().values() for tensor in tensors]

    def write_sparse(self, folder):
        """Weights are holes, except for those that make each prompt id choose its own experts."""
        folder.mkdir(parents=True)
        (folder / "config.json").write_text(json.dumps(self.description))
        weight_map = {}
        for stem, tensors in self.files().items():
            write_sparse_file(folder / f"{stem}.safetensors", tensors)
            weight_map |= {name: f"{stem}.safetensors" for name, _, _ in tensors}
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
        return folder


def write_sparse_file(path, tensors):
    skip_without_holes(path.parent)
    header = {}
    end = 0
    for name, dtype, shape in tensors:
        size = size_of([(name, dtype, shape)])
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + size]}
        end += size
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    random = np.random.default_rng(list(path.name.encode()))
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
        for name, _, shape in tensors:
            if name.endswith("embed_tokens.weight"):
                shape = PROMPT_IDS, shape[1]
            elif not name.endswith(("layernorm.weight", "mlp.gate.weight", "router.weight")):
                continue
            values = random.standard_normal(shape, np.float32)
            file.seek(8 + len(text) + header[name]["data_offsets"][0])
            file.write((values.view(np.uint32) >> 16).astype(np.uint16).tobytes())
