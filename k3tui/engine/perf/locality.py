"""How many experts a sweep uses, and how many of those miss the cache.

Neighbouring tokens choose many of the same experts. So n tokens in a row are taken to choose as
many as n ** exponent tokens would at random. One exponent fits the traces of both K3 and Granite.
A cache is taken to hold the choices of as many of the latest tokens as it has room for.
"""

import math
from collections.abc import Callable

_TRAINED = 0.76
_TRAINED_CACHE = 0.7  # the cache does better than to hold the latest
_RANDOM = 1.0
_MIN_EXPONENT = 0.1
_MIN_WEIGHT = 0.03  # of the newest sweep. Single sweeps vary widely
_PRIOR_SWEEPS = 3


class _Exponent:
    def __init__(self, value: float) -> None:
        self.value = value
        self._sweeps = _PRIOR_SWEEPS

    def learn(self, predict: Callable[[float], float], observed: float) -> None:
        """Takes part of a Newton step towards the exponent that predicts what was observed."""
        step = 0.01
        predicted = predict(self.value)
        slope = (predicted - predict(self.value - step)) / step
        if slope < 0.1 * predicted or not slope:  # the observation says little about it
            return
        self._sweeps += 1
        moved = self.value + max(1 / self._sweeps, _MIN_WEIGHT) * (observed - predicted) / slope
        self.value = min(max(moved, _MIN_EXPONENT), _RANDOM)


class Locality:
    """The routing of a model whose tokens each choose `share` of a layer's experts.

    Results are shares of a layer's experts, for a sweep with `each` positions of so many `states`.
    """

    def __init__(self, share: float, trained: bool) -> None:
        self._share = share
        self._within_sweeps = _Exponent(_TRAINED if trained else _RANDOM)
        self._across_sweeps = _Exponent(_TRAINED_CACHE if trained else _RANDOM)

    def used(self, each: float, states: int = 1) -> float:
        return self._chosen(each, states, self._within_sweeps.value)

    def missed(self, cached: float, each: float, states: int = 1) -> float:
        """Those that are read, when the share `cached` of all experts is in memory."""
        return self.used(each, states) * self._miss_rate(
            cached, each, states, self._across_sweeps.value
        )

    def observe_used(self, positions: int, used: float) -> None:
        """Learns from a sweep over consecutive positions."""
        self._within_sweeps.learn(lambda exponent: self._chosen(positions, 1, exponent), used)

    def observe_missed(self, cached: float, miss_rate: float) -> None:
        """Learns from a sweep over one position, with a full cache."""
        self._across_sweeps.learn(
            lambda exponent: self._miss_rate(cached, 1, 1, exponent), miss_rate
        )

    def _chosen(self, each: float, states: int, exponent: float) -> float:
        return float(1 - (1 - self._share) ** (states * each**exponent))

    def _miss_rate(self, cached: float, each: float, states: int, exponent: float) -> float:
        if cached >= 1:
            return 0
        used = self._chosen(each, states, exponent)
        held = max(cached, self._chosen(1, states, exponent))  # at least one token of each State
        if held >= 1:
            return 1 - cached
        tokens = (math.log1p(-held) / math.log1p(-self._share) / states) ** (1 / exponent)
        miss_rate = (self._chosen(tokens + each, states, exponent) - held) / used
        return 1 - (1 - miss_rate) * cached / held
