"""Times decode with experts streamed, against the larger of its disk time and its compute time.

Tokens are random. The disk time is that of the bytes that a token needs, at the speed of plain
direct reads. The compute time is that of a token whose weights are all in memory. The cost model's
predictions for the same work are printed too.
"""

import argparse
import itertools
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from functools import cache

from k3tui import Budget, Job, Model, Sampling, Sweep
from k3tui.engine.perf import probes
from k3tui.units import GB
from tools.measure import median_seconds, sweeps_of
from tools.runs import RANDOM_TEMPERATURE, alternate


@cache
def whole_model(name: str, layers: int | None) -> Model:
    return Model(name, layers=layers, pack=False)


def in_memory(name: str, layers: int | None) -> float:
    """A first token always chooses the same experts, so they are soon all in memory."""
    model = whole_model(name, layers)
    return median_seconds([sweeps_of(Job(model, [1], max_tokens=1))[0] for _ in range(7)][2:])


class Streamed:
    def __init__(self, model: Model, tokens: int) -> None:
        self.model = model
        self.tokens = tokens
        self.seeds = itertools.count()
        self.sweeps: list[Sweep] = []

    def decode(self) -> float:
        predicted = self.model.predict_token().seconds
        sampling = Sampling(RANDOM_TEMPERATURE, seed=next(self.seeds))
        job = Job(self.model, [1], max_tokens=self.tokens + 1, sampling=sampling, stop_ids=())
        self.sweeps = sweeps_of(job)[1:]
        seconds = statistics.mean(sweep.seconds for sweep in self.sweeps)
        waited = statistics.mean(sweep.disk_wait_seconds for sweep in self.sweeps)
        print(f"    {seconds:.3g} s, {waited / seconds:.0%} disk wait, predicted {predicted:.3g} s")
        return seconds

    def disk(self) -> float:
        checkpoint = self.model.checkpoint
        misses = statistics.mean(sweep.expert_misses for sweep in self.sweeps)
        needed = misses * max(checkpoint.expert_sizes) + self.model.predict_token().trunk_bytes
        speed = probes.disk_speed(probes.blocks_of(checkpoint.paths), 1)
        print(f"    {needed / GB:.2f} GB needed, and plain reads give {speed / GB:.1f} GB/s")
        return needed / speed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--memory", type=float, metavar="GB", help="or else no expert is cached")
    parser.add_argument("--layers", type=int)
    parser.add_argument("--tokens", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    budget = Budget(int(args.memory * GB)) if args.memory else Budget(cache=0)
    with (
        Model(args.model, budget=budget, layers=args.layers, pack=False) as model,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as other,
    ):
        streamed = Streamed(model, args.tokens)
        streamed.decode()  # fills memory
        trials = {
            "streamed": streamed.decode,
            "disk": streamed.disk,
            "compute": lambda: other.submit(in_memory, args.model, args.layers).result(),
        }
        found = alternate(trials, args.rounds)
    print(f"  ratio {found['streamed'] / max(found['disk'], found['compute']):.2f}")


if __name__ == "__main__":
    main()
