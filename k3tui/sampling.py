"""Draws tokens from logits. A draw depends only on the seed, the ids before it and the logits."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from k3tui.engine.native import Floats, softmax
from k3tui.errors import K3Error
from k3tui.files import read_model_json
from k3tui.validation import check_fields, checked, wrong

SEEDS = 1 << 64
_ALWAYS_STATED = ("temperature", "top_p", "top_k", "seed")
_FROM_MODEL = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_SEED = "a whole number from 0 to 2^64 - 1"

Natural = Annotated[int, Meta(ge=0)]
_Penalty = Annotated[float, Meta(ge=-2, le=2), "a number from -2 to 2"]
_Biases = Annotated[
    dict[Natural, Annotated[float, Meta(ge=-100, le=100)]],
    "a table of token ids and numbers from -100 to 100",
]


@dataclass(frozen=True)
class Sampling:
    """Temperature 0 is greedy, and `top_k` 0 is no limit. Without `seed`, the State's is used."""

    temperature: Annotated[float, Meta(ge=0, le=100), "a number from 0 to 100"] = 0.0
    top_p: Annotated[float, Meta(gt=0, le=1), "above 0 and at most 1"] = 1.0
    top_k: Annotated[int, Meta(ge=0, lt=1 << 31), "a whole number, 0 for no limit"] = 0
    seed: Annotated[Natural | None, _SEED] = None
    min_p: Annotated[float, Meta(ge=0, le=1), "a number from 0 to 1"] = 0.0
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100), "a number from 0.01 to 100"] = 1.0
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    logit_bias: Mapping[int, float] | None = None

    def __post_init__(self) -> None:
        check_fields(self)
        if (self.seed or 0) >= SEEDS:
            raise wrong("seed", self.seed, _SEED)
        if self.logit_bias is not None:
            biases = checked("logit_bias", self.logit_bias, _Biases)
            object.__setattr__(self, "logit_bias", dict(sorted(biases.items())) or None)

    def stated(self) -> dict[str, object]:
        """The fields for files and their names. One added later appears only when it is set."""
        return {
            field.name: value
            for field in fields(self)
            if (value := getattr(self, field.name)) != field.default or field.name in _ALWAYS_STATED
        }

    def adjust(self, logits: Floats, ids: Sequence[int], reply_start: int) -> Floats:
        """Repetition counts all of `ids`, and presence and frequency only those of the reply."""
        counting = self.presence_penalty or self.frequency_penalty
        if not (counting or self.logit_bias or self.repetition_penalty != 1):
            return logits
        logits = logits.copy()
        if self.logit_bias:
            logits[list(self.logit_bias)] += list(self.logit_bias.values())
        if (penalty := np.float32(self.repetition_penalty)) != 1:
            before = logits[seen := np.array(ids, np.intp)]
            logits[seen] = np.where(before > 0, before / penalty, before * penalty)
        if counting:
            seen, counts = np.unique(np.array(ids[reply_start:], np.intp), return_counts=True)
            logits[seen] -= self.presence_penalty + self.frequency_penalty * counts
        return logits

    def draw(self, logits: Floats, seed: int, position: int) -> int:
        if self.temperature == 0:
            return int(logits.argmax())
        chances = probabilities(logits, self.temperature)
        if not (self.top_k or self.min_p or self.top_p < 1):
            return _pick(_running_sums(chances), seed, position)
        ids = self._candidates(logits, chances)
        running = _running_sums(chances[ids])
        if self.top_p < 1:
            share = self.top_p * (running[-1] if self.top_k else 1)
            running = running[: np.searchsorted(running, share) + 1]
        return int(ids[_pick(running, seed, position)])

    def _candidates(self, logits: Floats, chances: Floats) -> NDArray[np.intp]:
        """Ids that top-p cannot reach are not ranked: together they hold less than it leaves."""
        least = self.min_p * chances.max() if self.min_p else 0
        if not self.top_k and self.top_p == 1:
            return np.flatnonzero(chances >= least)
        reach = self.top_k or int(np.count_nonzero(chances >= (1 - self.top_p) / len(chances)))
        ids = likeliest(logits, max(reach, 1))
        return ids[chances[ids] >= min(least, chances[ids[0]])] if least else ids


DEFAULT_SAMPLING = Sampling(temperature=1.0, top_p=0.95)  # what Moonshot evaluates K3 with


def read_default_sampling(folder: Path, notices: list[str]) -> Sampling:
    """DEFAULT_SAMPLING, with what a model's generation_config.json asks for."""
    path = folder / "generation_config.json"
    if not path.exists():
        return DEFAULT_SAMPLING
    try:
        config = read_model_json(path)
        asked = {name: config[name] for name in _FROM_MODEL if config.get(name) is not None}
        return replace(DEFAULT_SAMPLING, **without_sentinels(asked))
    except K3Error as error:
        notices.append(f"The sampling in {path} is not used: {error}")
        return DEFAULT_SAMPLING


def without_sentinels(values: Mapping[str, Any]) -> dict[str, Any]:
    """Translates the -1 that other programs write for no top-k, and for a random seed."""
    translated = dict(values)
    if values.get("top_k") == -1:
        translated["top_k"] = 0
    if values.get("seed") == -1:
        translated["seed"] = None
    return translated


def probabilities(logits: Floats, temperature: float = 1) -> Floats:
    scaled = np.subtract(logits, logits.max(), dtype=np.float64)
    scaled /= temperature
    chances: Floats = np.maximum(scaled, -100, out=scaled).astype(np.float32)
    softmax(chances)
    return chances


def likeliest(logits: Floats, count: int) -> NDArray[np.intp]:
    """The ids of the largest logits, in order, with the lower id first in a tie."""
    if not (count := min(count, len(logits))):
        return np.empty(0, np.intp)
    ids = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
    # One sort of integers, each a logit's rank above its id, is ten times as fast as a stable one.
    bits = (0 - logits[ids]).view(np.int32).astype(np.int64)
    ranks = np.where(bits < 0, bits ^ 0x7FFFFFFF, bits)
    return np.sort(ranks << 32 | ids)[:count] & 0xFFFFFFFF


def _running_sums(chances: Floats) -> NDArray[np.float64]:
    sums = chances.astype(np.float64)
    return np.cumsum(sums, out=sums)  # in place, since new pages cost more than the sums


def _pick(running: NDArray[np.float64], seed: int, position: int) -> int:
    """Draws an index, given the running sums of the chances."""
    return int(np.searchsorted(running, _uniform(seed, position) * running[-1], "right"))


def _uniform(seed: int, position: int) -> float:
    digest = hashlib.sha256(f"{seed}:{position}".encode()).digest()
    return int.from_bytes(digest[:6], "little") / (1 << 48)
