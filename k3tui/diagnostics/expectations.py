"""The kinds of known answer, and how each is compared with what a model computed."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from k3tui.model import Floats
from k3tui.units import plural


@dataclass
class Observation:
    """What a model computed for one prompt, with greedy decoding."""

    ids: list[int] = field(default_factory=list)  # those that it generated
    text: str = ""
    last_logits: Floats | None = None  # after the prompt
    mean_logits: list[float] = field(default_factory=list)  # at each position of the prompt
    routes: list[Floats] = field(default_factory=list)  # [position][layer][choice](expert, weight)


class Agreement(NamedTuple):
    agrees: bool
    detail: str


class Expectation(ABC):
    """Something that a model should compute for a prompt."""

    @property
    def tokens(self) -> int:
        """How many tokens must be generated to compare it."""
        return 1

    @abstractmethod
    def compare(self, observed: Observation) -> Agreement: ...


@dataclass(frozen=True)
class GreedyIds(Expectation):
    ids: Sequence[int]

    @property
    def tokens(self) -> int:
        return len(self.ids)

    def compare(self, observed: Observation) -> Agreement:
        for number, (found, wanted) in enumerate(zip(observed.ids, self.ids, strict=False), 1):
            if found != wanted:
                return Agreement(False, f"greedy id {number} is {found}, and should be {wanted}")
        return Agreement(True, f"{plural(self.tokens, 'greedy id')} as recorded")


@dataclass(frozen=True)
class GreedyText(Expectation):
    """The start of the reply, where only its text was recorded."""

    text: str
    max_tokens: int

    @property
    def tokens(self) -> int:
        return self.max_tokens

    def compare(self, observed: Observation) -> Agreement:
        if observed.text.startswith(self.text):
            return Agreement(True, f"the reply begins {self.text!r}")
        return Agreement(False, f"the reply is {observed.text!r}, and should begin {self.text!r}")


@dataclass(frozen=True)
class TopLogits(Expectation):
    """The largest logits after the prompt, by token id."""

    logits: Mapping[int, float]
    tolerance: float

    def compare(self, observed: Observation) -> Agreement:
        assert observed.last_logits is not None
        found = observed.last_logits[list(self.logits)].tolist()
        name = f"the top {len(found)} logits"
        return _compare_numbers(name, found, list(self.logits.values()), self.tolerance)


@dataclass(frozen=True)
class MeanLogits(Expectation):
    """The mean over the vocabulary of the logits at each position of the prompt."""

    means: Sequence[float]
    tolerance: float

    def compare(self, observed: Observation) -> Agreement:
        return _compare_numbers("the mean logits", observed.mean_logits, self.means, self.tolerance)


@dataclass(frozen=True)
class RoutedExperts(Expectation):
    """By layer and position, the experts that the router chooses, with its first choice first.

    They are compared as sets. A last choice may differ once, since it can be a near tie.
    """

    layers: Mapping[int, Sequence[Sequence[int]]]

    def compare(self, observed: Observation) -> Agreement:
        near_tie = False
        for layer, positions in self.layers.items():
            for position, wanted in enumerate(positions):
                missing = set(wanted) - set(observed.routes[position][layer, :, 0].tolist())
                if missing == {wanted[-1]} and not near_tie:
                    near_tie = True
                elif missing:
                    lacks = f"{len(missing)} of its {len(wanted)} recorded experts"
                    return Agreement(False, f"layer {layer} lacks {lacks} at position {position}")
        detail = f"the routed experts of layer {' and '.join(map(str, self.layers))} as recorded"
        return Agreement(True, f"{detail}, but for one last choice" if near_tie else detail)


def _compare_numbers(
    name: str, found: Sequence[float], wanted: Sequence[float], tolerance: float
) -> Agreement:
    error = max(abs(a - b) for a, b in zip(found, wanted, strict=True))
    detail = f"{name} differ by up to {error:.2g}, where {tolerance:g} is allowed"
    return Agreement(error <= tolerance, detail)
