"""Styles that are drawn over the text: token probabilities, search matches, prefill's progress."""

import re
from array import array
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from textual.content import Content

from k3tui.sessions.turns import Turn
from k3tui.widgets.transcript.passages import TurnPart

MAX_MATCHES = 9999
_TOKENS_AT_ONCE = 256  # a token takes 1 kB with its alternatives, so few are loaded together

# A token gets the first of these that its probability is below.
_TINTS = {
    0.05: "underline on $error 55%",
    0.2: "on $error 32%",
    0.5: "on $warning 28%",
    0.8: "on $warning 12%",
}
TINT_LEGEND = Content.assemble(
    "Probability under ", *((f" {below:.0%} ", style) for below, style in reversed(_TINTS.items()))
)


class Mark(NamedTuple):
    """A style to draw over the text from offset `start` up to `end`."""

    start: int
    end: int
    style: str


class Tints:
    """Tints one reply's tokens by probability, from an index of where each token ends."""

    def __init__(self) -> None:
        self._indexed = 0
        self._ends = {"answer": array("l", [0]), "reasoning": array("l", [0])}
        self._probabilities = {"answer": array("d", [1]), "reasoning": array("d", [1])}

    def _index_new_tokens(self, turn: Turn) -> None:
        while self._indexed < len(turn.tokens):
            for token in turn.tokens[self._indexed : self._indexed + _TOKENS_AT_ONCE]:
                self._indexed += 1
                ends = self._ends.get(token.channel)
                if ends:
                    ends.append(ends[-1] + len(token.text))
                    probability = token.score.probability if token.score else 1
                    self._probabilities[token.channel].append(probability)

    def marks(self, part: TurnPart, start: int, end: int) -> Iterator[Mark]:
        self._index_new_tokens(part.turn)
        ends = self._ends[part.kind]
        probabilities = self._probabilities[part.kind]
        first = max(bisect_right(ends, start - part.offset), 1)
        for n in range(first, min(bisect_left(ends, end - part.offset) + 1, len(ends))):
            style = next((style for below, style in _TINTS.items() if probabilities[n] < below), "")
            if style:
                yield Mark(part.offset + ends[n - 1], part.offset + ends[n], style)


def search_pattern(words: str) -> re.Pattern[str] | None:
    """Returns a pattern for the words that ignores case and emphasis, or None for no words."""
    gap = r"(?:[*_`~]{0,4}\s+[*_`~]{0,4})"
    return re.compile(gap.join(map(re.escape, words.split())), re.I) if words.strip() else None


def matches(parts: Sequence[TurnPart], pattern: re.Pattern[str]) -> list[tuple[int, int]]:
    """Returns the start and end of the last MAX_MATCHES matches."""
    found = (
        (p.offset + m.start(), p.offset + m.end()) for p in parts for m in pattern.finditer(p.text)
    )
    return list(deque(found, MAX_MATCHES))


def prefill_offset(parts: Sequence[TurnPart], positions: float) -> int:
    """Returns the offset that prefill has reached when `positions` tokens remain.

    It is approximate: it takes the tokens of a prompt, or of a reply, to be equally long. It
    crosses an attachment's folded line in the time that the whole attachment takes.
    """
    runs = groupby(reversed(parts), lambda part: (part.turn, part.is_sent))
    for (turn, is_sent), backwards in runs:
        count = len(turn.prompt_ids if is_sent else turn.token_ids)
        if positions >= count:
            positions -= count
            continue
        sized = [(part, len(part.folded or part.text)) for part in backwards]
        left = sum(size for _, size in sized) * positions / count
        for part, size in sized:
            if left < size:
                return part.end - round(len(part.text) * left / size)
            left -= size
        return sized[-1][0].offset
    return 0
