"""Times k3tui against existing binaries of other engines, in alternating runs.

Tokens are random, as llama-bench's are. With --text they are the model's own greedy continuation.
"""

import argparse
import json
import multiprocessing
import re
import statistics
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from k3tui import Budget, Job, Model, Sampling
from k3tui.units import GB
from tools.measure import sweeps_of
from tools.pressure import busy_cores, scarce_memory
from tools.runs import RANDOM_TEMPERATURE, alternate, ids, json_of, prompt

# llama.cpp is fastest with its weights in huge pages, as k3tui's are, and not in a mapped file.
# If they do not fit it must map them, and is killed unless it also leaves them as they are.
HUGE_PAGES = ("env", "GLIBC_TUNABLES=glibc.malloc.hugetlb=1")
IN_MEMORY = ("--load-mode", "none")
MAPPED = ("--load-mode", "mmap")
COLIBRI_EXACT = "K3_BITS=32 K3_MLA_BITS=32 K3_HEAD_BITS=32 K3_IDOT=0"  # by default it quantises


def output_of(*command: object) -> str:
    words = list(map(str, command))
    ended = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if ended.returncode:
        raise SystemExit(f"{' '.join(words)} failed:\n{ended.stderr[-2000:]}")
    return ended.stdout + "\n" + ended.stderr


class Comparison:
    """Trials that return seconds: a token for decode, the whole for prefill, never loading."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.prefill = args.scene == "prefill"

    def k3tui(self, packed: bool) -> float:
        """It runs in a process of its own, whose memory is free again for the next trial."""
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(self._k3tui, packed).result()

    def _k3tui(self, packed: bool) -> float:
        """Wall time, which includes Python and sampling."""
        args = self.args
        budget = Budget(int(args.memory * GB)) if args.memory else "auto"
        with Model(args.model, budget=budget, pack=packed, threads=args.threads) as model:
            assert model.packed == packed, "run `k3tui pack` first"
            # This fills memory, as llama-bench's first repetition does. If the model is to be in
            # memory it is the same job, so that no expert is left to read.
            sweeps_of(self._job(model, 0 if args.available or args.memory else 1))
            job = self._job(model, 1)
            start = time.perf_counter()
            sweeps = sweeps_of(job)
            seconds = time.perf_counter() - start
            if not self.prefill:
                seconds = (seconds - sweeps.pop(0).seconds) / args.tokens
            read = statistics.mean(sweep.bytes_read for sweep in sweeps) / GB
            waited = sum(s.disk_wait_seconds for s in sweeps) / sum(s.seconds for s in sweeps)
            rss = model.engine.status().rss / GB
        print(
            f"    k3tui: RSS {rss:.2f} GB, {read:.2f} GB a sweep, {waited:.0%} disk wait",
            flush=True,
        )
        return seconds

    def _job(self, model: Model, seed: int) -> Job:
        args = self.args
        if self.prefill:
            return Job(model, prompt(args.prompt, seed), max_tokens=0)
        if args.text and seed:
            return Job(model, args.text, max_tokens=args.tokens + 1, stop_ids=())
        sampling = Sampling(RANDOM_TEMPERATURE, seed=seed)
        return Job(model, [1], max_tokens=args.tokens + 1, sampling=sampling, stop_ids=())

    def k3(self, binary: str) -> float:
        """The median of the step times that kimi-k3-in-c prints."""
        args = self.args
        if self.prefill:
            job = ["--ids", ids(args.prompt), "--gen", 1]
        else:
            job = ["--ids", 1, "--gen", args.tokens + 1]
        threads = ("env", f"OMP_NUM_THREADS={args.threads}")
        result = json_of(
            [*threads, binary, args.model, *job, "--incremental", *args.k3_flags.split()]
        )
        steps = re.findall(r"^\d+ +\d+ +([\d.]+) ", result["stdout"], re.MULTILINE)
        print(f"    {binary}:", *re.findall(r"PEAK RSS[^:]*: ([\d.]+ \w+)", result["stdout"]))
        return statistics.median(map(float, steps[-max(args.tokens, 1) :]))

    def colibri(self, settings: str) -> float:
        """Its decode, after a prompt that fills its cache. `settings` are its variables."""
        args = self.args
        command = ["env", f"OMP_NUM_THREADS={args.threads}", *settings.split(), args.colibri]
        job = ("--ids", ids(args.prompt).replace(",", " "), "--ngen", args.tokens)
        out = output_of(*command, args.model, *job)
        print(f"    colibri {settings}:", *re.findall(r"RSS [\d.]+ GB", out))
        return float(re.findall(r"decode: \d+ tokens in ([\d.]+)s", out)[-1]) / int(args.tokens)

    def llama_bench(self) -> float:
        args = self.args
        sizes = ("-p", args.prompt, "-n", 0) if self.prefill else ("-p", 0, "-n", args.tokens)
        loading = (*MAPPED, "--repack", 0) if args.available else IN_MEMORY
        flags = (*sizes, *loading, "-r", 2, "--no-warmup", "-o", "jsonl")
        out = output_of(*HUGE_PAGES, args.llama_bench, "-m", args.gguf, "-t", args.threads, *flags)
        seconds = json.loads(out.splitlines()[0])["samples_ns"][-1] / 1e9  # the first warms it up
        return float(seconds if self.prefill else seconds / args.tokens)

    def llama_completion(self) -> float:
        args = self.args
        binary = Path(args.llama_bench).with_name("llama-completion")
        job = ("-p", args.text, "-n", args.tokens + 1, "--temp", 0, "--ignore-eos", "-no-cnv")
        loading = (*MAPPED, "--no-repack") if args.available else IN_MEMORY
        flags = (*job, *loading, "-c", 1024, "--perf")
        out = output_of(*HUGE_PAGES, binary, "-m", args.gguf, "-t", args.threads, *flags)
        return float(re.findall(r": +eval time.*?([\d.]+) ms per token", out)[-1]) / 1000

    def trials(self) -> dict[str, Callable[[], float]]:
        args = self.args
        trials: dict[str, Callable[[], float]] = {"k3tui": partial(self.k3tui, False)}
        if args.packed:
            trials["k3tui, packed"] = partial(self.k3tui, True)
        trials |= {binary: partial(self.k3, binary) for binary in args.k3}
        if args.colibri:
            trials["colibri"] = partial(self.colibri, "")
            trials["colibri, exact"] = partial(self.colibri, COLIBRI_EXACT)
        if args.llama_bench:
            trials["llama.cpp"] = self.llama_completion if args.text else self.llama_bench
        return trials


def compare_engines(trials: dict[str, Callable[[], float]], rounds: int) -> None:
    found = alternate(trials, rounds)
    for ours in (name for name in found if name.startswith("k3tui")):
        for peer in (name for name in found if not name.startswith("k3tui")):
            print(f"{ours} is {found[peer] / found[ours]:.2f} times as fast as {peer}")


def compare_busy_with_idle(trials: dict[str, Callable[[], float]], rounds: int) -> None:
    busy = {f"{name}, busy": busy_cores()(trial) for name, trial in trials.items()}
    found = alternate(trials | busy, rounds)
    for name in trials:
        print(f"{name} takes {found[f'{name}, busy'] / found[name]:.2f} times as long when busy")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("scene", choices=["decode", "prefill"])
    parser.add_argument("--available", type=float, metavar="GB", help="hold all other memory")
    parser.add_argument("--memory", type=float, metavar="GB", help="k3tui's budget, if not auto")
    parser.add_argument("--busy", action="store_true", help="time each beside busy loops too")
    parser.add_argument("--packed", action="store_true", help="also time k3tui with its pack")
    parser.add_argument("--text", help="a prompt to continue, with llama-completion for llama.cpp")
    parser.add_argument("--llama-bench", metavar="BINARY")
    parser.add_argument("--gguf", help="the same model, converted for llama.cpp")
    parser.add_argument("--colibri", metavar="BINARY", help="its kimi_k3, for decode only")
    parser.add_argument("--k3", action="append", default=[], metavar="BINARY")
    parser.add_argument("--k3-flags", default="--cache-gb 4", help="flags for kimi-k3-in-c")
    for flag, default in (("--threads", 2), ("--tokens", 6), ("--prompt", 64), ("--rounds", 3)):
        parser.add_argument(flag, type=int, default=default)
    args = parser.parse_args()
    compare = compare_busy_with_idle if args.busy else compare_engines
    with scarce_memory(int(args.available * GB)) if args.available else nullcontext():
        compare(Comparison(args).trials(), args.rounds)


if __name__ == "__main__":
    main()
