"""Any tokenizer.json, what holds for every vocabulary, and the memory that they take."""

import json
import random
import shutil
import subprocess
import sys

import pytest
from helpers import DATA, DEMO, LINEAR

from k3tui import Budget, Chat, Message, Model, Tokenizer
from k3tui.chat.formats import chat_format
from k3tui.chat.parser import ReplyParser
from k3tui.errors import BudgetError, ModelError, UsageError
from k3tui.units import MB

TEXT = DATA / "text"
RECORDED = json.loads((TEXT / "transformers_ids.json").read_text(encoding="utf-8"))
every_kind = pytest.mark.parametrize(
    "folder", [DEMO, *(TEXT / name for name in RECORDED)], ids=lambda folder: folder.name
)


def in_a_new_process(program, *args):
    """Runs a Python program, and returns the numbers that it prints."""
    imports = (
        "import sys; from pathlib import Path; from k3tui import *; from k3tui.machine import *;"
        "from k3tui.system import peak_rss;"
        "from k3tui.tokenizer import loading_bytes; from k3tui.chat.formats import chat_format\n"
    )
    command = [sys.executable, "-c", imports + program, *map(str, args)]
    return list(map(int, subprocess.check_output(command).split()))


@pytest.mark.parametrize("name", RECORDED)
def test_the_ids_of_transformers(name):
    tokenizer, recorded = Tokenizer(TEXT / name), RECORDED[name]
    assert {text: tokenizer.encode(text) for text in recorded["texts"]} == recorded["texts"]
    for text, ids in recorded["marked"].items():
        assert tokenizer.encode(text, allow_control=True) == ids
    assert (tokenizer.bos_ids, tokenizer.end_ids) == (recorded["opening"], {recorded["end"]})


@every_kind
def test_any_text_streams_back_and_none_becomes_a_control_token(folder, rounds):
    tokenizer = Tokenizer(folder)
    dice = random.Random(0)
    parts = [*list(tokenizer.controls)[:6], " ", "\r\n", "\0", "é", "模", "🙂", "lighthouse", "'s"]
    for _ in range(rounds(200)):
        text = "".join(["1", *dice.choices(parts, k=8)])
        ids = tokenizer.encode(text)
        parser = ReplyParser(tokenizer)
        assert "".join(parser.push(id_).text for id_ in ids) == " " * tokenizer.adds_space + text
        assert not any(map(tokenizer.is_control, ids))
    with pytest.raises(UsageError, match=r"Character 2 .* not valid Unicode"):
        tokenizer.encode("a\udc80")


@every_kind
def test_an_unfinished_last_character_is_left_out(folder):
    tokenizer = Tokenizer(folder)
    parser = ReplyParser(tokenizer)
    pieces = [*map(parser.push, tokenizer.encode("a🙂")[:-1]), parser.flush()]
    assert "".join(piece.text for piece in pieces).strip() == "a"


@every_kind
def test_a_limit_refuses_exactly_what_is_over_it(folder):
    tokenizer = Tokenizer(folder)
    text = "the goose girl " * 4000
    form = chat_format(tokenizer, Chat())
    messages = [Message("user", text)] * 2

    def encode_chat(messages, **limit):
        return form.encode_chat(messages, **limit).ids

    for encode, prompt in ((tokenizer.encode, text), (encode_chat, messages)):
        ids = encode(prompt)
        assert encode(prompt, limit=len(ids)) == ids
        with pytest.raises(UsageError, match=f"over the {len(ids) - 1:,} tokens"):
            encode(prompt, limit=len(ids) - 1)


def test_megabytes_of_text_are_refused_in_little_memory():
    program = """
text = "a b\\n" * 2_000_000
forms = [chat_format(Tokenizer(folder), Chat()) for folder in sys.argv[1:]]
before = peak_rss()
for form in forms:
    messages = [Message("user", text)]
    for encode, prompt in (form.tokenizer.encode, text), (form.encode_chat, messages):
        try:
            encode(prompt, limit=8192)
        except K3Error:
            print(peak_rss() - before)
"""
    growths = in_a_new_process(program, DEMO, TEXT / "thinking", TEXT / "pieces")
    assert len(growths) == 6 and max(growths) < 30 * MB


def test_jinja_and_llguidance_are_imported_only_when_needed():
    program = """
import k3tui.generation.grammar
for folder in sys.argv[1:]:
    chat_format(Tokenizer(folder), Chat()).encode_chat([Message("user", "Hi")])
    print(int("jinja2" in sys.modules), int("llguidance" in sys.modules))
"""
    assert in_a_new_process(program, DEMO, TEXT / "thinking") == [0, 0, 1, 0]


def test_one_endless_word_is_refused_although_its_ids_would_fit():
    with pytest.raises(UsageError, match="500,000 characters in a row"):
        Tokenizer(TEXT / "thinking").encode("a" + "\n" * 500_000, limit=1_000_000)


@pytest.fixture
def large(tmp_path):
    """A tokenizer.json with 40,000 more tokens, and as many more merges."""
    folder = shutil.copytree(TEXT / "headers", tmp_path / "large")
    description = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    vocab, merges = description["model"]["vocab"], description["model"]["merges"]
    words = list(vocab)[-200:]
    for pair in ([left, right] for left in words for right in words):
        vocab.setdefault("".join(pair), len(vocab))
        merges.append(pair)
    (folder / "tokenizer.json").write_text(json.dumps(description))
    return folder


def assert_counted(folder):
    program = (
        "folder = Path(sys.argv[1]); counted, before = loading_bytes(folder), rss();"
        "Tokenizer(folder); print(counted, peak_rss() - before)"
    )
    counted, taken = in_a_new_process(program, folder)
    assert taken <= counted < 2 * taken


def test_loading_takes_no_more_than_was_counted(large):
    assert_counted(large)


def test_loading_the_real_vocabulary_takes_no_more_than_was_counted(real_vocabulary):
    assert_counted(real_vocabulary)


def test_a_budget_too_small_for_the_tokenizer_is_refused_and_the_one_named_holds(large):
    program = """
start = rss()
try:
    Model(sys.argv[1], tokenizer=sys.argv[2], budget=Budget(start + 20_000_000))
except K3Error as error:
    least = error.min_budget
print(peak_rss() - start)
Model(sys.argv[1], tokenizer=sys.argv[2], budget=Budget(least))
print(least - peak_rss())
"""
    refusing, spare = in_a_new_process(program, LINEAR, large)
    assert refusing < 20 * MB and spare > 0
    with pytest.raises(BudgetError, match="and its tokenizer"):
        Model(LINEAR, tokenizer=large, budget=Budget(MB))


def test_the_tokenizers_end_token_stops_a_model():
    with Model(LINEAR, tokenizer=TEXT / "headers") as model:
        assert RECORDED["headers"]["end"] in model.stop_ids


@pytest.mark.parametrize(
    ("name", "old", "new", "words"),
    [
        ("tokenizer.json", '"merges"', '"merges', "not a tokenizer"),
        ("tokenizer.json", '"Metaspace"', '"Unheard"', "not a tokenizer"),
        ("tokenizer.json", '"id":1,', '"id":-1,', "not a tokenizer"),
        ("tokenizer_config.json", '"</s>"', "2", "eos_token in"),
    ],
)
def test_damage_is_named(name, old, new, words, tmp_path):
    path = shutil.copytree(TEXT / "pieces", tmp_path / "copy") / name
    path.write_text(path.read_text(encoding="utf-8").replace(old, new), encoding="utf-8")
    with pytest.raises(ModelError, match=words):
        Tokenizer(path.parent)
