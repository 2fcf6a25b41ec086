"""Records a model's routing through a few chats, and replays it against policies for the cache."""

import argparse
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from k3tui import Job, Message, Model, Sampling, generate
from tools.runs import ROOT

TOKENS = 220
FIRST_TOKENS = 20  # of a reply, which show what its prompt did to the cache
SHARES = (0.125, 0.25, 0.5, 0.75)  # of all experts that are cached
QUESTIONS = [
    "Explain how vaccines work.",
    "Write a Python class for a priority queue, with tests.",
    "Summarise this licence:\n" + (ROOT / "LICENSE").read_text()[:4000],
    "Erzähle mir von der Geschichte Berlins.",
    "A train travels 180 km in 2.5 hours, then 120 km at 80 km/h. What is its mean speed?",
    "Review this code:\n" + (ROOT / "k3tui/engine/plan.py").read_text()[:2500],
    "Give me a recipe for lentil soup.",
    "What caused the French Revolution?",
]

Uses = NDArray[np.float64]  # [layer][expert]: the share of a sweep's positions that chose it
Chat = list[tuple[int, Uses]]  # for each sweep, with its count of positions


@dataclass(frozen=True)
class Policy:
    """Evicts by moving averages of use. The defaults are the engine's, in expert_cache.c."""

    recent_decay: float = 0.93
    usage_share: float = 0.3
    max_tokens_a_sweep: int = 16
    by_layer: bool = False  # each layer has an equal share of the cache
    usage_decay: float = 0.998


POLICIES = {
    "the engine's": Policy(),
    "least recently used, by layer": Policy(0.3, 0, 1, by_layer=True),
    "by layer": Policy(by_layer=True),
    "only the short average": Policy(usage_share=0),
    "only the long average": Policy(usage_share=1),
    "a prompt does not count": Policy(max_tokens_a_sweep=0),
    "a prompt counts in full": Policy(max_tokens_a_sweep=10**6),
}


def record(model: Model, question: str) -> Chat:
    experts = max(model.checkpoint.expert_counts)
    layers = np.flatnonzero(model.checkpoint.expert_counts)
    chat: Chat = []

    def receive(_: int, routes: NDArray[np.float32]) -> None:
        ids = routes[..., 0].astype(int)
        counts = [np.bincount(ids[:, layer].ravel(), minlength=experts) for layer in layers]
        chat.append((len(routes), np.array(counts) / len(routes)))

    messages = [Message("system", "You are a helpful assistant."), Message("user", question)]
    job = Job(model, messages, max_tokens=TOKENS, sampling=Sampling(0.7, seed=1))
    job.slot.hooks = replace(job.slot.hooks, routes=receive)
    list(generate(job, drafts=0))
    return chat


def evict(held: NDArray[np.bool_], scores: Uses, slots: int) -> None:
    excess = int(held.sum()) - slots
    if excess > 0:
        held.flat[np.argpartition(np.where(held, scores, np.inf), excess - 1, None)[:excess]] = (
            False
        )


def replay(chats: list[Chat], policy: Policy, share: float) -> tuple[float, float]:
    """The hit rate of all decoding, and of the first tokens of replies."""
    shape = chats[0][0][1].shape
    recent, usage, held = np.zeros(shape), np.zeros(shape), np.zeros(shape, np.bool_)
    hits: list[float] = []
    first_hits: list[float] = []
    for chat in chats:
        for number, (positions, uses) in enumerate(chat):
            tokens = min(positions, policy.max_tokens_a_sweep) if positions > 1 else 1
            for layer, chosen in enumerate(uses):
                if positions == 1:
                    hits.append(float(held[layer, chosen > 0].mean()))
                    if number <= FIRST_TOKENS:
                        first_hits.append(hits[-1])
                recent[layer] += (1 - policy.recent_decay**tokens) * (chosen - recent[layer])
                usage[layer] += (1 - policy.usage_decay**tokens) * (chosen - usage[layer])
                held[layer] |= chosen > 0
                scores = (1 - policy.usage_share) * recent + policy.usage_share * usage
                pool = layer if policy.by_layer else slice(None)
                evict(held[pool], scores[pool], round(share * held[pool].size))
    return float(np.mean(hits)), float(np.mean(first_hits))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    with Model(parser.parse_args().model) as model:
        chats = [record(model, question) for question in QUESTIONS]
    print(f"Hits, and those of a reply's first {FIRST_TOKENS} tokens, by the share that is cached")
    print(" " * 32, *(f"{share:>15.1%}" for share in SHARES))
    for name, policy in POLICIES.items():
        rates = (replay(chats, policy, share) for share in SHARES)
        print(f"{name:32}", *(f"{whole:7.1%} {first:7.1%}" for whole, first in rates), flush=True)
    decoding = np.mean([uses for chat in chats for n, uses in chat if n == 1], axis=0)
    print(f"The most used expert serves {decoding.max():.0%} of tokens, and the trunk all.")


if __name__ == "__main__":
    main()
