"""Writes a tiny Llama that always gives one reply, to test what is done with a model's words.

Each piece of the reply is one token, and the model maps each token to the next. So no piece may
come twice, except as the last. Any other token is followed by the end token.
"""

import json
from pathlib import Path

import numpy as np
from helpers import DATA
from safetensors.numpy import save_file

PARROT = DATA / "parrot"
REPLIES = json.loads((PARROT / "replies.json").read_text(encoding="utf-8"))
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
# The options of `write_parrot` for a model that lists its calls, as Granite does.
CALL_LIST = {"template": "call-list.jinja", "markers": [], "special": [*SPECIAL, "<|tool_call|>"]}

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_ALPHABET = {byte: 256 + n for n, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))}


def parrot(name, **changes):
    """Writes the model of this name in replies.json to a folder of that name, and returns it."""
    return write_parrot(name, **REPLIES[name] | changes)


def write_parrot(
    folder,
    reply,
    after="\n",
    template="chatml.jinja",
    eos="<|im_end|>",
    markers=MARKERS,
    special=SPECIAL,
):
    """Writes a model that gives the pieces of `reply` to a prompt whose last token is `after`.

    `template` is a file in PARROT or an absolute path, or a dict of those by their names.
    """
    folder = Path(folder).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    controls = [*special, *markers]
    vocabulary = {_spell(bytes([byte])): byte for byte in range(256)}
    for piece in reply:
        if piece not in controls:
            vocabulary.setdefault(_spell(piece.encode()), len(vocabulary))
    added = {name: len(vocabulary) + n for n, name in enumerate(controls)}
    chain = [
        added[piece] if piece in added else vocabulary[_spell(piece.encode())]
        for piece in [after, *reply]
    ]
    _write_model(folder, chain, len(vocabulary) + len(added), added[eos])
    _write_tokenizer(folder, vocabulary, added, special)

    if isinstance(template, dict):
        source = [{"name": k, "template": (PARROT / v).read_text()} for k, v in template.items()]
    else:
        source = (PARROT / template).read_text()
    settings = {
        "eos_token": eos,
        "tokenizer_class": "PreTrainedTokenizerFast",
        "chat_template": source,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def _spell(data):
    """Bytes as a byte-level vocabulary writes them."""
    return data.decode("latin-1").translate(_ALPHABET)


def _write_model(folder, chain, size, end):
    """One layer that changes next to nothing, between an embedding and a head that are a table."""
    assert len(set(chain[:-1])) == len(chain) - 1, "a piece comes twice"
    width = 32 * ((len(chain) - 1) // 32 + 1)
    columns = np.zeros(size, int)  # column 0 is for the tokens that are not in the chain
    columns[chain[:-1]] = range(1, len(chain))
    embedding = np.full((size, width), 1e-4, np.float32)
    head = embedding.copy()
    embedding[range(size), columns] = 8
    head[[end, *chain[1:]], range(len(chain))] = 8

    tensors = {"model.embed_tokens": embedding, "lm_head": head}
    projections = [f"self_attn.{x}" for x in "qkvo"] + ["mlp.gate", "mlp.up", "mlp.down"]
    for name in projections:
        tensors[f"model.layers.0.{name}_proj"] = np.full((width, width), 1e-6, np.float32)
    for name in ("norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"):
        tensors[f"model.{name}"] = np.ones(width, np.float32)
    weights = {f"{name}.weight": tensor for name, tensor in tensors.items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})

    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "hidden_act": "silu",
        "vocab_size": size,
        "hidden_size": width,
        "intermediate_size": width,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 2048,
        "eos_token_id": end,
        "tie_word_embeddings": False,
    }
    (folder / "config.json").write_text(json.dumps(config))


def _write_tokenizer(folder, vocabulary, added, special):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    bytes_ = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": False,
        "use_regex": True,
    }
    description = {
        "version": "1.0",
        "pre_tokenizer": bytes_,
        "decoder": bytes_,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
        "added_tokens": [
            {"id": id_, "content": name, "special": name in special, **flags}
            for name, id_ in added.items()
        ],
    }
    (folder / "tokenizer.json").write_text(json.dumps(description))
