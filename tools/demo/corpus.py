"""The demo's training text: fairy tales, their vocabulary, and chats made from them."""

import base64
import json
import random
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from k3tui.chat.base import ChatFormat
from k3tui.chat.formats import chat_format
from k3tui.chat.messages import Chat, Message
from k3tui.tokenizer import Tokenizer
from k3tui.tokenizer.kimi import CONTROL_TOKENS, PATTERN

VOCABULARY = 4096
FIRST_CONTROL = VOCABULARY - CONTROL_TOKENS
CONTROL_NAMES = ("[BOS]", "[EOS]", "<|end_of_msg|>", "<|open|>", "<|close|>", "<|sep|>")
HELD_OUT = 0.02  # the end of each book
CHAT_SHARE = 0.2

REQUESTS = (
    "Tell me a tale about {}.",
    "Tell me a story about {}.",
    "tell me a story about {}",
    "Write about {}.",
    "Can you tell me about {}?",
    "I would like a tale about {}, please.",
    "What happened to {}?",
    "Now one about {}.",
)
THOUGHTS = (
    "The user wants a tale about the {}.",
    "They ask about the {}. I will tell a short tale.",
    "I need a passage with the {} in it.",
)
SYSTEM_PROMPTS = ("You are a storyteller.", "Be brief.", "You are a helpful assistant.")

_PLAIN_QUOTES = str.maketrans("\u201c\u201d\u2018\u2019", "\"\"''", "_")
_SUBJECT = re.compile(r"\b(?:[Tt]he|an?) (\w{3,})(?=[.,;]| (?:was|had|said|who|and|came|went)\b)")


def read_books(folder: Path) -> tuple[list[str], list[str]]:
    """Paragraphs to train on and paragraphs held out, without titles, contents or footnotes."""
    training, held_out = [], []
    for book in sorted(folder.glob("*.txt")):
        text = book.read_text(encoding="utf-8").translate(_PLAIN_QUOTES)
        paragraphs = [p.strip() for p in text.split("\n\n") if _is_prose(p.strip())]
        split = round(len(paragraphs) * (1 - HELD_OUT))
        training += paragraphs[:split]
        held_out += paragraphs[split:]
    return training, held_out


def _is_prose(paragraph: str) -> bool:
    capitals = sum(map(str.isupper, paragraph))
    return paragraph.endswith(tuple(".!?:;\"'")) and capitals < len(paragraph) / 8


def write_vocabulary(paragraphs: list[str], folder: Path) -> Tokenizer:
    import rustbpe

    chat_words = [*REQUESTS, *THOUGHTS, 'message role="user" assistant system think response']
    trainer = rustbpe.Tokenizer()
    texts = [f"{p}\n\n" for p in paragraphs] + 200 * [*chat_words, *chat_words[-1].split()]
    trainer.train_from_iterator(iter(texts), FIRST_CONTROL, pattern=PATTERN)
    ranks = sorted(trainer.get_mergeable_ranks(), key=lambda pair: pair[1])
    lines = [f"{base64.b64encode(bytes(token)).decode()} {rank}\n" for token, rank in ranks]
    (folder / "tiktoken.model").write_text("".join(lines))
    named = {str(FIRST_CONTROL + n): {"content": name} for n, name in enumerate(CONTROL_NAMES)}
    config = json.dumps({"added_tokens_decoder": named}, indent=1)
    (folder / "tokenizer_config.json").write_text(config + "\n")
    return Tokenizer(folder)


def encode_paragraphs(paragraphs: list[str], tokenizer: Tokenizer) -> list[list[int]]:
    return [tokenizer.encode(f"{paragraph}\n\n") for paragraph in paragraphs]


class Rows:
    """Endless training rows of one length: runs of paragraphs, and a fifth of them chats."""

    def __init__(self, paragraphs: list[str], tokenizer: Tokenizer, length: int, seed: int):
        self._tokenizer, self._length, self._random = tokenizer, length, random.Random(seed)
        self._encoded = encode_paragraphs(paragraphs, tokenizer)
        self._passages = _passages(paragraphs)
        self._prose = self._shuffled_prose()

    def __next__(self) -> list[int]:
        return self._chat() if self._random.random() < CHAT_SHARE else next(self._prose)

    def _shuffled_prose(self) -> Iterator[list[int]]:
        """Each pass covers the books once, cut afresh so that every row opens a paragraph."""
        while True:
            rows, row = [], []
            for ids in self._encoded[self._random.randrange(8) :]:
                row += ids
                if len(row) >= self._length:
                    rows.append(row[: self._length])
                    overran = len(row) - self._length > len(ids) / 2 and len(ids) < self._length
                    row = list(ids) if overran and self._random.random() < 0.7 else []
            self._random.shuffle(rows)
            yield from rows

    def _chat(self) -> list[int]:
        choose = self._random.choice
        thinking = self._random.random() < 0.75
        effort = choose(["low", "high", "max", "max", None])
        chat = chat_format(self._tokenizer, Chat(thinking, effort))
        messages = []
        if self._random.random() < 0.2:
            messages.append(Message("system", choose(SYSTEM_PROMPTS)))
        while len(ids := _without_generation_prompt(chat, messages)) < self._length:
            word, passage = choose(self._passages)
            article = choose(["the", "an" if word[0] in "aeiou" else "a"])
            messages.append(Message("user", choose(REQUESTS).format(f"{article} {word}")))
            messages.append(Message("assistant", passage, choose(THOUGHTS).format(word)))
        return ids[: self._length]


def _without_generation_prompt(form: ChatFormat, messages: list[Message]) -> list[int]:
    """The ids of complete messages, with no reply opened: all that precedes a further question."""
    question = Message("user", "?")
    once = form.encode_chat([*messages, question])
    twice = form.encode_chat([*messages, question, question])
    question_length = twice.cache_points[-1] - once.cache_points[-1]
    return once.ids[: once.cache_points[-1] - question_length]


def _passages(paragraphs: list[str]) -> list[tuple[str, str]]:
    """A few sentences, each with a noun that its first one introduces."""
    counts = Counter(word for paragraph in paragraphs for word in _SUBJECT.findall(paragraph))
    passages = []
    for paragraph in paragraphs:
        sentences = re.split(r"(?<=[.!?]) (?=[A-Z])", paragraph)
        for start, sentence in enumerate(sentences):
            passage = " ".join(sentences[start : start + 3])
            if 120 < len(passage) < 500 and passage.count('"') % 2 == 0 and passage[-1] != ":":
                words = _SUBJECT.findall(sentence[:100])
                passages += [(word.lower(), passage) for word in words[:1] if counts[word] >= 5]
    return passages
