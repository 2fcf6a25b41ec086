"""What the benchmarks share: prompts, runs of `k3tui run`, and medians of alternating trials."""

import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
RANDOM_TEMPERATURE = 100  # at which all tokens are about as likely


def prompt(length: int, seed: int = 0) -> list[int]:
    """Token ids that every test model has. None repeats in the first 3,833."""
    return [(7919 * n + 104_729 * seed + 1) % 3833 for n in range(length)]


def ids(length: int) -> str:
    """A prompt of that length, as the value of --ids."""
    return ",".join(map(str, prompt(length)))


def json_of(command: list[object]) -> Any:
    """Runs a command that takes --out, and returns that JSON with the command's `stdout` added."""
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "out.json")
        ended = subprocess.run([*map(str, command), "--out", out], capture_output=True, text=True)
        if ended.returncode:
            sys.exit(ended.stderr or ended.stdout)
        return json.loads(out.read_text()) | {"stdout": ended.stdout}


def run(model: object, *flags: object) -> Any:
    """The result of `k3tui run`, with no end token and no cached States."""
    return json_of(
        [sys.executable, "-m", "k3tui", "run", model, "--ignore-eos", "--no-cache", *flags]
    )


def token_seconds(result: Any) -> float:
    """The median seconds a token in a result of `k3tui run`, without its first sweep."""
    return float(statistics.median(s["seconds"] / s["tokens"] for s in result["sweeps"][1:]))


def alternate(trials: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """Prints and returns each trial's median. Trials alternate, so noise affects them alike."""
    found: dict[str, list[float]] = {name: [] for name in trials}
    for _ in range(rounds):
        for name, trial in trials.items():
            found[name].append(trial())
    for name, values in found.items():
        each = " ".join(f"{value:.4g}" for value in values)
        print(f"  {name:34}{statistics.median(values):10.4g}   ({each})", flush=True)
    return {name: statistics.median(values) for name, values in found.items()}
