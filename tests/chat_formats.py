"""A small vocabulary for each chat format, and for each kind of template, and a model for it."""

import json
import shutil

from harmony_models import harmony_vocabulary
from helpers import DATA, DEMO, ling_vocabulary
from parrot import CALL_LIST, PARROT, write_parrot

from k3tui import Model, Tokenizer
from k3tui.catalog.synthetic import synthesise

_LINEAR_CONTROLS = (
    "_ _ im_end im_user im_assistant im_system im_middle tool_calls_section_begin "
    "tool_calls_section_end tool_call_begin tool_call_argument_begin tool_call_end"
)


def _k3(folder):
    for path in DEMO.glob("t[io]k*"):
        shutil.copyfile(path, folder / path.name)
    return folder


def _linear(folder):
    names = enumerate(_LINEAR_CONTROLS.split(), Tokenizer(_k3(folder)).control("[BOS]"))
    named = {id_: {"content": f"<|{name}|>"} for id_, name in names if name != "_"}
    (folder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": named}))
    return folder


def _template(template, edit=lambda source: source, **options):
    def write(folder):
        write_parrot(folder, ["Hm"], template=template, **options)
        (folder / "chat_template.jinja").write_text(edit((PARROT / template).read_text()))
        return folder

    return write


def _bare(source):
    untagged = source.replace(r"<tool_call>\n", "").replace(r"\n</tool_call>", "")
    return untagged.replace('"arguments"', '"parameters"')


def _system_first(source):
    """As in Qwen3, the first system message stands before the tools."""
    first = "{% set first = messages[0] if tools and messages[0].role == 'system' else none %}"
    source = source.replace(r"Tools:\n'", r"' + (first.content or '') + '\nTools:\n'")
    return first + source.replace("m in messages", "m in messages[1 if first else 0 :]")


# Each writes its files to a folder, and returns that.
VOCABULARIES = {
    "k3": _k3,
    "linear": _linear,
    "ling": ling_vocabulary,
    "harmony": harmony_vocabulary,
    "tagged": _template("chatml.jinja"),
    "tagged in letters": _template("chatml.jinja", markers=["<think>", "</think>"]),
    "tools after system": _template("chatml.jinja", _system_first),
    "bare": _template("chatml.jinja", _bare),
    "tags": _template("function-tags.jinja"),
    "listed": _template(**CALL_LIST),
    "described": _template("plain.jinja", markers=["<think>", "</think>"]),
    "described with tokens": _template("plain.jinja"),
    "alternating": _template("alternating.jinja", markers=[]),
}


def small_model(vocabulary, folder, family="qwen3", **changes):
    """A model with random weights, whose LM head is wider than its tokenizer's vocabulary."""
    description = json.loads((DATA / "oracle" / family / "config.json").read_text())
    config = description.get("text_config", description)
    config |= {"vocab_size": len(Tokenizer(vocabulary)) + 37, "max_position_embeddings": 4096}
    return Model(synthesise(folder, description | changes), tokenizer=vocabulary)
