"""What other programs computed from published weights, with the source of each answer."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from k3tui.catalog.find import DEMO
from k3tui.catalog.releases import RELEASES, repository_of
from k3tui.diagnostics.expectations import (
    Expectation,
    GreedyIds,
    GreedyText,
    MeanLogits,
    RoutedExperts,
    TopLogits,
)


class AnswerSource(NamedTuple):
    credit: str
    trust: str  # how far, and why
    binding: bool = True  # whether a difference from it fails the self-test


class KnownAnswer(NamedTuple):
    prompt: tuple[int, ...] | str
    expected: Expectation
    source: AnswerSource
    layers: int | None = None  # it is of the model's first layers, as with --layers


class Outline(NamedTuple):
    """Enough of a config to tell which release a folder of unknown origin may hold."""

    family: str
    layers: int
    hidden: int
    vocabulary: int


class AnswerKey(NamedTuple):
    """The known answers of one set of weights."""

    repository: str
    revision: str | None  # the commit that they are of, or its start; None if that is not known
    outline: Outline
    sums: Mapping[str, str]  # the SHA-256 of some files, by which a copy is recognised
    answers: Sequence[KnownAnswer]

    @property
    def partial_layers(self) -> list[int]:
        """Each number of first layers that has answers of its own, in ascending order."""
        return sorted({answer.layers for answer in self.answers if answer.layers})


def _ids(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split()))


def _rows(text: str) -> list[tuple[int, ...]]:
    return [_ids(line) for line in text.strip().splitlines()]


def _greedy_reply(
    prompt: str, reply: str, logits: dict[int, float], source: AnswerSource
) -> list[KnownAnswer]:
    """The answers from a reference that ran in float32 or better."""
    return [
        KnownAnswer(_ids(prompt), GreedyIds(_ids(reply)), source),
        KnownAnswer(_ids(prompt), TopLogits(logits, 1e-3), source),
    ]


# ---- Kimi K3 ----

_K3_PORT = AnswerSource(
    "the README of undeemed/kimi-k3-in-rust (32474ab), where it and kimi-k3-in-c agree",
    "high. One is a port of the other, whose layers were checked against PyTorch",
)
_K3_TRACE = AnswerSource(
    "tests/fixtures/expert_trace.bin of kimi-k3-in-c (Apache-2.0)",
    "high. The file does not name its prompt, which is inferred from its counts of experts",
)
_K3_ENGINES = AnswerSource(
    "kimi-k3-in-c, deltafin, WARP and plowrt", "certain, but this answer survives gross errors"
)
_K3_GATES = AnswerSource(
    "tests/fixtures/gates/gates.txt of kimi-k3-in-c", "high. The id leads the next by 2.2"
)
_K3_LOGITS = AnswerSource(
    "tests/fixtures/golden/ref_logits.json of kimi-k3-in-c, from its PyTorch reference",
    "low. It has an epsilon of 1e-5 in MLA's norms, where Moonshot's code and k3tui have 1e-6",
    binding=False,
)
_K3_CAPITAL = _ids("1008 10484 318 15383 387")  # The capital of France is
_K3_LAYER_1 = _rows("""
    498 764 545 60 30 613 880 873 389 162 779 650 231 537 232 688
    373 167 585 76 77 452 435 208 325 227 721 500 322 369 351 546
    644 246 676 857 59 141 445 299 80 499 791 90 860 721 349 228
    868 23 791 500 101 511 728 76 660 307 450 667 471 612 235 358
    853 543 695 500 582 473 47 173 59 836 315 64 424 292 725 168
""")
_K3_LAYER_2 = _rows("""
    793 79 496 407 862 43 829 347 582 19 290 195 190 474 596 697
    844 793 672 796 116 567 758 725 557 564 842 468 459 779 676 688
    68 835 508 602 803 179 878 251 505 575 817 634 522 644 485 567
    508 179 422 258 163 375 516 528 552 93 685 574 73 202 532 197
    251 808 313 508 264 578 528 795 250 678 863 796 396 375 574 290
""")
_K3_TOP_LOGITS = {2494: 15.0219, 220: 12.8088, 15: 12.7296, 382: 12.6385, 16: 12.2999}
_KIMI_K3 = AnswerKey(
    RELEASES["kimi-k3"].repository,
    "c5d1dd4c428bd1ce8b88c5044f3b6ccde9e3b721",
    Outline("Kimi K3", 93, 7168, 163840),
    {
        "config.json": "9710e121a58d03ac92c8d6da287a19541994319afbbe6d6202af001ffd379213",
        "model-00001-of-000096.safetensors": (
            "975584c00f85a95fce8ae0f840af8cef69c2ef4db00d34cab3e2cbdfc60f6e51"
        ),
        "model-00094-of-000096.safetensors": (
            "ad66e1cb96b86963e63d6a0a466b6a407b13c9815cb480fe612480cc6bb3b6e1"
        ),
    },
    [
        KnownAnswer(_ids("1 2 3 4 5 6 7 8"), GreedyIds([8736, 152366, 136640]), _K3_PORT, layers=2),
        KnownAnswer(_K3_CAPITAL, RoutedExperts({1: _K3_LAYER_1}), _K3_TRACE, layers=2),
        KnownAnswer(
            _K3_CAPITAL, RoutedExperts({1: _K3_LAYER_1, 2: _K3_LAYER_2}), _K3_TRACE, layers=3
        ),
        KnownAnswer(_K3_CAPITAL, GreedyIds([17374]), _K3_ENGINES),  # engines part at the next id
        KnownAnswer(_ids("3 4 5 6 7"), GreedyIds([2494]), _K3_GATES),
        KnownAnswer(_ids("3 4 5 6 7"), TopLogits(_K3_TOP_LOGITS, 1e-3), _K3_LOGITS),
    ],
)

# ---- Other models that k3tui has not run ----

_KIMI_LINEAR = AnswerKey(
    RELEASES["kimi-linear"].repository,
    None,
    Outline("Kimi-Linear", 27, 2304, 163840),
    {},
    [
        KnownAnswer(
            # A chat: Tell me about the french revolution.
            _ids(
                "163587 2482 163601 69211 1019 1215 276 64782 25317 13 163586 163588 69702 163601"
            ),
            GreedyText("The French Revolution (1789\N{EN DASH}1799) was a", 12),
            AnswerSource(
                "the integration test of kimi_linear in transformers, in BF16 on a GPU",
                "high for these first 12 tokens",
            ),
        )
    ],
)

_LING_TINY = AnswerKey(
    RELEASES["ling-tiny"].repository,
    "9a98e35",
    Outline("Ling-3.0", 24, 1536, 157184),
    {},
    [
        KnownAnswer(
            "The capital of France is",
            GreedyText(" Paris.", 4),
            AnswerSource(
                "me-daniel/ling-3.0-tiny-quant, from llama.cpp on the BF16 weights",
                "medium. This answer survives gross errors",
            ),
        )
    ],
)


def _qwen3_means(repository: str, means: list[float], source: AnswerSource) -> AnswerKey:
    answer = KnownAnswer(_ids("1 306 4658 278 6593 310 2834 338"), MeanLogits(means, 0.1), source)
    return AnswerKey(repository, None, Outline("Qwen3", 28, 1024, 151936), {}, [answer])


_QWEN3 = _qwen3_means(
    RELEASES["qwen3-0.6b"].repository,
    [-0.9166, -0.2534, 0.3173, 1.4262, 0.6352, 0.3361, 0.8639, 0.2072],
    AnswerSource(
        "a test in MindNLP", "low. It loads a local folder of this model's name", binding=False
    ),
)
_QWEN3_BASE = _qwen3_means(
    "Qwen/Qwen3-0.6B-Base",
    [-1.4577, 1.3261, 3.8498, 3.4229, 2.9009, 1.8813, 2.1530, 2.1431],
    AnswerSource(
        "the integration test of qwen3 in transformers", "medium. Its figures are rounded to BF16"
    ),
)

# ---- Models that k3tui has run ----

_TRANSFORMERS = AnswerSource(
    "transformers 5.27.1 in float32, run for k3tui", "high. k3tui has reproduced it"
)

# Each prompt is a chat. System: You answer in one sentence. User: Why is the sky blue?
_SMOLLM2_SKY = (
    "1 9690 198 2683 2988 281 582 6330 30 2 198 1 4093 198 4898 314 260 6376 4461 47 2 198 "
    "1 520 9531 198"
)
_GRANITE_SKY = (
    "49152 2946 49153 4282 7592 328 1591 15430 32 0 203 49152 496 49153 24402 438 322 26718 10087 "
    "49 0 203 49152 17594 49153"
)
_SMOLLM2 = AnswerKey(
    RELEASES["smollm2"].repository,
    "12fd25f77366fa6b3b4b768ec3050bf629380bac",
    Outline("Llama", 30, 576, 49152),
    {
        "config.json": "8eb740e8bbe4cff95ea7b4588d17a2432deb16e8075bc5828ff7ba9be94d982a",
        "model.safetensors": "5af571cbf074e6d21a03528d2330792e532ca608f24ac70a143f6b369968ab8c",
    },
    _greedy_reply(
        _SMOLLM2_SKY,
        "504 6376 4541 4461 975 282 260 970 653 3497 13461 260",
        {504: 33.72136, 1348: 29.91134, 49: 28.81924, 1195: 28.68691, 23390: 28.47279},
        _TRANSFORMERS,
    ),
)
_SMOLLM2_LARGE = AnswerKey(
    RELEASES["smollm2-1.7b"].repository,
    "31b70e2e869a7173562077fd711b654946d38674",
    Outline("Llama", 24, 2048, 49152),
    {
        "config.json": "994f50b16abb4ae00880baefe03c10260b5bd608d2bf586f7056ca05a534feea",
        "model.safetensors": "f55217be716b6a997b97b9d8d7eb6fad02e00858f5010ec24f64603c3a98a0e8",
    },
    _greedy_reply(
        _SMOLLM2_SKY,
        "504 6376 4541 4461 1568 288 260 24484 282 8118 411 260",
        {504: 24.97068, 1589: 23.3834, 1348: 22.89989, 23390: 19.99207, 21553: 19.98773},
        _TRANSFORMERS,
    ),
)
_GRANITE = AnswerKey(
    RELEASES["granite"].repository,
    "0da7a48b0276d500ce5922fd2b33944091fc6c09",
    Outline("Granite MoE", 24, 1024, 49155),
    {
        "config.json": "f1b64813debfabeb9cc20f1a13ed8248da6774fe54e532d19912d4b3f2ab335d",
        "model.safetensors": "ac02591061f1344027a7e7b11dbb4143f75f166c47dc09b742f5de3ab1dde1d1",
    },
    _greedy_reply(
        _GRANITE_SKY,
        "1318 26718 12929 10087 3301 432 312 2164 3823 23480 274 1799",
        {1318: 24.00061, 5560: 17.97838, 30826: 16.72749, 2374: 16.50584, 5786: 16.32296},
        _TRANSFORMERS,
    ),
)
_DEMO = AnswerKey(
    DEMO,
    None,
    Outline("Kimi K3", 13, 192, 4096),
    {},
    _greedy_reply(
        "2206 686 258 515",  # Once upon a time
        "437 307 258 421 383 334 258 715",
        {437: 9.965, 258: 8.36291, 44: 6.75426, 259: 6.66587, 314: 6.39708},
        AnswerSource(
            "tests/reference.py of k3tui, the network in float64 NumPy",
            "high. It shares no arithmetic with the engine",
        ),
    ),
)

ANSWER_KEYS = {
    key.repository: key
    for key in (
        _KIMI_K3,
        _KIMI_LINEAR,
        _LING_TINY,
        _QWEN3,
        _QWEN3_BASE,
        _SMOLLM2,
        _SMOLLM2_LARGE,
        _GRANITE,
        _DEMO,
    )
}


def early_check_layers(name: str) -> int | None:
    """The fewest layers of a named model that have known answers, if fewer than all have any."""
    key = ANSWER_KEYS.get(repository_of(name))
    return min(key.partial_layers, default=None) if key else None
