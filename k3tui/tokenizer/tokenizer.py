"""Text to ids and back, keeping text and control tokens apart."""

import math
import os
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path

from k3tui.errors import ContextError, UsageError
from k3tui.system import trim_heap
from k3tui.tokenizer.folder import (
    AddedToken,
    TokenizerConfig,
    VocabularySummary,
    read_summary,
    vocabulary_file,
)
from k3tui.tokenizer.huggingface import HuggingFaceVocabulary
from k3tui.tokenizer.kimi import KimiVocabulary, converted_ranks, is_conversion, read_ranks
from k3tui.tokenizer.vocabulary import Vocabulary

_SURROGATE = re.compile("[\ud800-\udfff]")


class Tokenizer:
    """The vocabulary in a model's folder. Text never becomes a control token unless asked."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        if not isinstance(folder, str | os.PathLike):
            raise UsageError(f"A Tokenizer takes the path of a folder, not {folder!r}.")
        self.folder = Path(folder)
        config = TokenizerConfig(self.folder)
        vocabulary = _load(self.folder, config)
        trim_heap()
        self._vocabulary = vocabulary
        self.digest = vocabulary.digest
        self.adds_space = vocabulary.adds_space
        self.bos_ids = vocabulary.bos_ids  # what a plain prompt follows at the start of a sequence
        self.controls = {t.content: id_ for id_, t in vocabulary.controls.items() if t.content}
        self.end_ids = frozenset(
            self.controls[token] for token in vocabulary.end_tokens if token in self.controls
        )
        self.is_kimi = isinstance(vocabulary, KimiVocabulary)
        templates = {} if self.is_kimi else config.chat_templates()
        self.chat_template = templates.get("default", "")
        self.tool_template = templates.get("tool_use", "")  # replaces it in a chat with tools
        self.named_tokens = {} if self.is_kimi else config.named_tokens()

    def __len__(self) -> int:
        return self._vocabulary.size

    def encode(
        self, text: str, *, allow_control: bool = False, limit: int | None = None
    ) -> list[int]:
        """The ids of `text`. With `allow_control`, a control token's text becomes its id.

        More ids than `limit` are an error, which comes before much more than that is encoded.
        """
        if not isinstance(text, str):
            raise UsageError(f"Only text can be encoded, not {type(text).__name__}.")
        ids: list[int] = []
        self.extend(ids, self.split(text) if allow_control else [text], limit)
        return ids

    def extend(
        self, ids: list[int], segments: Iterable[int | str], limit: int | None = None
    ) -> None:
        """Appends ids, and ordinary strings each encoded alone. `limit` is on all of `ids`."""
        max_ids = math.inf if limit is None else limit
        for segment in segments:
            runs: Iterable[list[int]]
            if isinstance(segment, int):
                runs = [[segment]]
            else:
                check_unicode(segment)
                runs = self._vocabulary.encode(segment, not ids, max_ids - len(ids))
            for run in runs:
                ids += run
                if len(ids) > max_ids:
                    raise ContextError(
                        f"The prompt is over the {limit:,} tokens that the model's context has "
                        "room for. Shorten it."
                    )

    def split(self, text: str) -> Iterator[int | str]:
        """The ids of the control tokens that occur in `text`, and the text between them."""
        done = 0
        before = AddedToken("")
        for match in self._control_pattern.finditer(text):
            id_ = self.controls[match[0]]
            token = self._vocabulary.controls[id_]
            between = text[done : match.start()]
            if before.rstrip:
                between = between.lstrip()
            if token.lstrip:
                between = between.rstrip()
            yield between
            yield id_
            done = match.end()
            before = token
        yield text[done:].lstrip() if before.rstrip else text[done:]

    @cached_property
    def _control_pattern(self) -> re.Pattern[str]:
        def pattern(text: str) -> str:
            alone = self._vocabulary.controls[self.controls[text]].single_word
            return rf"(?<!\w){re.escape(text)}(?!\w)" if alone else re.escape(text)

        longest_first = sorted(self.controls, key=len, reverse=True)
        return re.compile("|".join(map(pattern, longest_first)) or "(?!)")

    def decode(self, ids: Iterable[int]) -> str:
        """The text that `ids` add to whatever came before them."""
        return b"".join(map(self.token_bytes, ids)).decode(errors="replace")

    def token_bytes(self, id_: int) -> bytes:
        control = self._vocabulary.controls.get(id_)
        if control:
            return control.content.encode(errors="replace")
        return self._vocabulary.token_bytes(id_) if 0 <= id_ < len(self) else "\ufffd".encode()

    def control(self, text: str) -> int | None:
        """The id of the control token with this text, if the vocabulary has one."""
        return self.controls.get(text)

    def is_control(self, id_: int) -> bool:
        """Whether an id is a control token, or past the vocabulary, as in a wider LM head."""
        return id_ in self._vocabulary.controls or id_ >= len(self)

    def is_special(self, id_: int) -> bool:
        """Whether `tokenizer.json` says that a reply's text should not show this token."""
        control = self._vocabulary.controls.get(id_)
        return control.special if control else id_ >= len(self)


def check_unicode(text: str) -> None:
    """Refuses text with a lone surrogate, which UTF-8 cannot encode."""
    surrogate = _SURROGATE.search(text)
    if surrogate:
        raise UsageError(
            f"Character {surrogate.end()} of the text is not valid Unicode. Send it as UTF-8."
        )


def _load(folder: Path, config: TokenizerConfig) -> Vocabulary:
    path = vocabulary_file(folder) or folder / "tokenizer.json"
    added = config.added_tokens()
    if path.suffix != ".json":
        resaved = folder / "tokenizer.json"  # transformers 5 names control tokens only there
        if not added and resaved.exists():
            added = _added_tokens(read_summary(resaved))
        return KimiVocabulary(read_ranks(path), added, path)
    summary = read_summary(path)
    added = _added_tokens(summary) | added
    if is_conversion(summary, added):
        return KimiVocabulary(converted_ranks(summary, path), added, path)
    del summary  # it holds the whole file
    return HuggingFaceVocabulary(path, added, config.named_tokens())


def _added_tokens(summary: VocabularySummary) -> dict[int, AddedToken]:
    return {token.id: token for token in summary.added_tokens or []}
