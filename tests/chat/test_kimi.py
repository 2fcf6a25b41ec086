"""Kimi's vocabulary and chat formats, on the demo's small vocabulary and, if at hand, the real."""

import base64
import hashlib
import json
import shutil

import numpy as np
import pytest
from chat_helpers import as_linear, without_generation_prompt
from helpers import DATA, DEMO

from k3tui import Chat, K3Error, Message, Tokenizer
from k3tui.chat.formats import chat_format
from k3tui.chat.parser import ReplyParser
from k3tui.errors import ModelError, UsageError
from k3tui.tokenizer.kimi import PATTERN

TOKENS, CHATS, DEMO_IDS = (
    json.loads((DATA / f"text/{name}.json").read_text(encoding="utf-8"))
    for name in ("tokenizer_cases", "chat_cases", "demo_ids")
)
HI, MORE = Message("user", "Hi"), Message("user", "More.")


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case["name"])


def messages_of(case):
    def parts(content):
        return content if isinstance(content, str) else [part["text"] for part in content]

    return [
        Message(m["role"], parts(m["content"]), m.get("reasoning_content", ""), m.get("name", ""))
        for m in case["messages"]
    ]


def parsed(form, reply):
    """The answer and the reasoning in a reply's ids."""
    pieces = list(map(form.parser().push, reply))
    return ["".join(t for t, c in pieces if c == channel) for channel in ("answer", "reasoning")]


def digest(ids):
    return hashlib.sha256(np.array(ids, "<u4")).hexdigest()


def chat_ids(tokenizer, case):
    options = case.get("options", {})
    chat = Chat(options.get("thinking", True), options.get("thinking_effort", "max"))
    form = chat_format(tokenizer, chat)
    if options.get("add_generation_prompt", True):
        return form.encode_chat(messages_of(case)).ids
    return without_generation_prompt(form, messages_of(case))


@pytest.fixture(scope="module")
def small():
    return Tokenizer(str(DEMO))


@pytest.fixture(scope="module")
def linear(small, tmp_path_factory):
    return as_linear(small, tmp_path_factory.mktemp("linear"))


@pytest.fixture
def form(small):
    return chat_format(small, Chat())


def test_the_pattern():
    assert TOKENS["pattern"] == PATTERN


def test_the_real_vocabulary(real_vocabulary, tmp_path):
    real = Tokenizer(real_vocabulary)
    assert (real.digest, real.end_ids) == ("6e46c370752d5eaa310d682ef3112c42", {163585, 163586})
    for case in TOKENS["cases"]:
        assert real.encode(case["text"]) == case["ids"]
        assert real.decode(case["ids"]) == case["text"]
        expected = case.get("ids_allow_special", case["ids"])
        assert real.encode(case["text"], allow_control=True) == expected
    for case in TOKENS["long_cases"]:
        assert digest(real.encode(case["unit"] * case["repeat"])) == case["sha256_u32le"]
    for case in TOKENS["decode_cases"]:
        assert b"".join(map(real.token_bytes, case["ids"])).hex() == case["bytes_hex"]
    for case in CHATS["cases"]:
        assert chat_ids(real, case) == case["ids"]
    for case in CHATS["reply_cases"]:
        texts = parsed(chat_format(real, Chat(case["thinking"])), case["generated_ids"])
        assert texts == [case["content"], case["reasoning"] or ""]
    linear = as_linear(real, tmp_path)
    for case in CHATS["kimi_linear_cases"]:
        assert chat_ids(linear, case) == case["ids"]


def test_tokenizer_cases(small):
    for case, ids in zip(TOKENS["cases"], DEMO_IDS["cases"], strict=True):
        assert small.encode(case["text"]) == ids
        assert small.decode(ids) == case["text"]


def test_long_cases(small):
    for case, expected in zip(TOKENS["long_cases"], DEMO_IDS["long_cases"], strict=True):
        assert digest(small.encode(case["unit"] * case["repeat"])) == expected


def test_decode_cases(small):
    id_of = {small.token_bytes(id_)[0]: id_ for id_ in range(256)}
    for case in TOKENS["decode_cases"]:
        ids = [id_of[byte] for byte in bytes.fromhex(case["bytes_hex"])]
        parser = ReplyParser(small)
        assert small.decode(ids) == case["text"]
        streamed = "".join(parser.push(id_).text for id_ in [*ids, id_of[ord(".")]])
        assert streamed == case["text"] + "."


@each(CHATS["cases"])
def test_chat_cases(case, small):
    expected = [
        small.encode(text, allow_control=is_control) for text, is_control in case["segments"]
    ]
    assert chat_ids(small, case) == [id_ for ids in expected for id_ in ids]


@each(CHATS["kimi_linear_cases"])
def test_kimi_linear_cases(case, linear):
    assert chat_ids(linear, case) == linear.encode(case["text"], allow_control=True)


@each(CHATS["reply_cases"])
def test_reply_cases(case, small):
    texts = parsed(
        chat_format(small, Chat(case["thinking"])), DEMO_IDS["reply_cases"][case["name"]]
    )
    assert texts == [case["content"], case["reasoning"] or ""]


def test_a_reply_cut_anywhere_is_closed_or_led_to_its_answer(form):
    opening = form.encode_chat([HI]).ids
    whole = without_generation_prompt(
        form, [HI, Message("assistant", "An answer.", "Some thought.")]
    )
    reply = whole[len(opening) : -1]
    for cut in range(len(reply) + 1):
        begun = reply[:cut]
        answer, reasoning = parsed(form, begun)
        followed = form.encode_follow_up(opening + begun, len(opening), [], [MORE])
        assert (
            followed[:2]
            == form.encode_chat([HI, Message("assistant", answer, reasoning), MORE])[:2]
        )
        if not answer:
            with_prefix = form.encode_chat([HI, Message("assistant", "A", reasoning)]).ids
            assert opening + begun + form.close_reasoning(begun) == with_prefix[:-1]
    assert form.encode_follow_up(whole, len(opening), [], [MORE]).ids == followed.ids


def test_an_assistant_prefix_is_left_open(small, linear):
    for tokenizer, chat, prefix, ending in (
        (small, Chat(), ("", "Hm"), "think<|sep|>Hm"),
        (small, Chat(), ("So", "Hm"), "Hm<|close|>think<|sep|><|open|>response<|sep|>So"),
        (small, Chat(False), ("So", ""), '"assistant"<|sep|><|open|>response<|sep|>So'),
        (linear, Chat(), ("So", ""), "assistant<|im_middle|>So"),
    ):
        form = chat_format(tokenizer, chat)
        ids, reply_start, _ = form.encode_chat([HI, Message("assistant", *prefix)])
        assert tokenizer.decode(ids).endswith(ending)
        assert ids[:reply_start] == form.encode_chat([HI]).ids
        assert parsed(form, ids[reply_start:]) == list(prefix)
    with pytest.raises(UsageError, match="reasoning"):
        form.encode_chat([HI, Message("assistant", "So", "Hm")])


def test_cache_points_follow_the_system_message_and_the_last_one(form):
    messages = [Message("developer", "Be brief."), HI]
    assert (
        form.encode_chat(messages).ids == form.encode_chat([Message("system", "Be brief."), HI]).ids
    )
    ends = [len(without_generation_prompt(form, messages[:count])) for count in (1, 2)]
    assert form.encode_chat(messages).cache_points == ends


def test_markers_in_text_are_control_tokens_when_allowed(small, form):
    messages = [Message("user", "a[EOS]b")]
    end = small.control("[EOS]")
    assert end not in form.encode_chat(messages).ids
    assert end in chat_format(small, Chat(), allow_control=True).encode_chat(messages).ids


@pytest.mark.parametrize(
    "make",
    [
        lambda: Message("user", None),
        lambda: Message("user", ["Hi", 1]),
        lambda: Message("user", b"Hi"),
        lambda: Message(["user"], "Hi"),
        lambda: Message("user", "Hi", name=3),
        lambda: Chat("no"),
        lambda: Chat(effort=["low"]),
        lambda: Tokenizer(None),
        lambda: Tokenizer(DEMO).encode(b"Hi"),
    ],
)
def test_wrong_types_are_refused(make):
    with pytest.raises(K3Error, match=r"but should be|not None|not bytes"):
        make()


def conversion(**tokens):
    """The demo's vocabulary as transformers saves it, less the merges, which are not read."""
    unprintable = [*range(33), *range(127, 161), 173]
    alphabet = {byte: 256 + n for n, byte in enumerate(unprintable)}
    words = (DEMO / "tiktoken.model").read_text().split()[::2]
    tokens_text = [base64.b64decode(word).decode("latin-1").translate(alphabet) for word in words]
    return json.dumps(
        {
            "added_tokens": [{"id": id_, "content": name} for name, id_ in tokens.items()],
            "pre_tokenizer": {"type": "Split", "pattern": {"Regex": PATTERN}},
            "model": {"vocab": {token: rank for rank, token in enumerate(tokens_text)}},
        }
    )


@pytest.mark.parametrize("beside_tiktoken_model", [False, True])
def test_a_tokenizer_saved_again_by_transformers(beside_tiktoken_model, small, form, tmp_path):
    named = {name: id_ for name, id_ in small.controls.items() if "reserved" not in name}
    (tmp_path / "tokenizer.json").write_text(conversion(**named))
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "[EOS]"}')
    if beside_tiktoken_model:
        shutil.copy(DEMO / "tiktoken.model", tmp_path)
    other = Tokenizer(tmp_path)
    messages = [Message("user", "Once upon a time, 模型's 🙂\n\n")]
    assert chat_format(other, Chat()).encode_chat(messages).ids == form.encode_chat(messages).ids
    assert (other.digest, other.end_ids) == (small.digest, small.end_ids)


def test_a_conversion_that_names_no_control_tokens_is_still_kimis(small, tmp_path):
    (tmp_path / "tokenizer.json").write_text(conversion())
    assert Tokenizer(tmp_path).digest == small.digest
    with pytest.raises(ModelError, match="Chat needs the control token"):
        chat_format(Tokenizer(tmp_path), Chat())


def test_a_vocabulary_saved_by_windows_or_damaged(small, tmp_path):
    data = (DEMO / "tiktoken.model").read_bytes()
    (tmp_path / "tiktoken.model").write_bytes(b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"))
    assert Tokenizer(tmp_path).digest == small.digest
    for damaged, words in (
        (data[:-3], "Line 3840"),
        (data + b"IQ== 3840\n", "twice"),
        (b"version https://git-lfs", "LFS"),
        (b"", "lacks"),
    ):
        (tmp_path / "tiktoken.model").write_bytes(damaged)
        with pytest.raises(ModelError, match=words):
            Tokenizer(tmp_path)
