"""Stand-ins for gpt-oss's vocabulary and weights."""

import json

import numpy as np
from helpers import DATA, GPT_OSS, copy_model, edit_config, rewrite_shards
from parrot import write_parrot
from safetensors.numpy import load_file

from k3tui import Tokenizer

CASES = json.loads((DATA / "text/gpt_oss_chat_cases.json").read_text(encoding="utf-8"))
REPLY = ["<|channel|>", "analysis", "<|message|>", "Six", " sevens", " make", " 42.", "<|return|>"]


def harmony_vocabulary(folder):
    """A small one with Harmony's markers."""
    described = json.loads((DATA / "text/thinking/tokenizer.json").read_text(encoding="utf-8"))
    first = described["added_tokens"][0]
    described["added_tokens"] = [
        first | {"id": id_, "content": marker, "special": True}
        for id_, marker in enumerate(CASES["markers"], first["id"])
    ]
    (folder / "tokenizer.json").write_text(json.dumps(described))
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<|return|>"}')
    return folder


def talking_gpt_oss(folder):
    """The oracle's layers between a parrot's embedding and head, so that it writes REPLY.

    With a thinking budget of 2, it reasons "Six sevens", and answers "Six sevens make 42.".
    """
    markers = list(CASES["markers"])
    parrot = write_parrot(folder / "parrot", REPLY, "t", eos=REPLY[-1], markers=[], special=markers)
    tables = load_file(parrot / "model.safetensors")

    def replaced(name, array):
        if name == "model.norm.weight":
            return np.ones(array.shape, np.float32)
        if name not in ("model.embed_tokens.weight", "lm_head.weight"):
            return array
        return 100 * np.pad(tables[name], [(0, 0), (0, array.shape[1] - tables[name].shape[1])])

    model = copy_model(GPT_OSS, folder / "model")
    rewrite_shards(model, replaced)
    (parrot / "tokenizer.json").rename(model / "tokenizer.json")
    (model / "generation_config.json").unlink()
    tokenizer = Tokenizer(model)
    # As in a faulty copy, the config has a stop id too many, and two too few.
    ends = [tokenizer.control("<|return|>"), tokenizer.control("<|end|>")]
    edit_config(model, vocab_size=len(tokenizer), eos_token_id=ends)
    return model
