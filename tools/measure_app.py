"""Measures the app on a real terminal: how fast keys echo, and what it costs the engine."""

import argparse
import os
import statistics
import tempfile
import time
from contextlib import closing, nullcontext
from dataclasses import replace

from k3tui import Model
from k3tui.config import remember
from k3tui.sessions.composer import Composer
from k3tui.sessions.store import SessionStore
from k3tui.sessions.turns import Setup, StoredToken
from tools.pressure import busy_cores
from tools.runs import ROOT, alternate, run
from tools.terminal import Terminal

TRANSCRIPT, KEYS, TOKENS = 20_000, 64, 40
PASTE = "A line of a long paste, of forty bytes.\n" * 25_000


def write_long_session(mode: str) -> None:
    """Its one reply is this project's docs, with their lists, tables and code."""
    docs = sorted((ROOT / "docs").glob("*.md"))
    with Model() as model, closing(SessionStore()) as store:
        ids = model.need_tokenizer().encode("\n".join(doc.read_text("utf-8") for doc in docs))
        session, composer = store.create(model.name), Composer(model)
        turn = composer.turn([], "Once", Setup(mode == "chat", thinking="off"), 1)
        tokens = composer.detokenize(
            [turn], (StoredToken(id_, "", "answer") for id_ in ids[:TRANSCRIPT])
        )
        session.add(replace(turn, tokens=tokens))
        session.release()


def echo(terminal: Terminal, when: str) -> None:
    """Keys come ten a second."""
    delays = []
    for number in range(KEYS):
        key, seen = chr(0x410 + number % 64), len(terminal.received)
        start = time.monotonic()
        terminal.type(key)
        while key.encode() not in terminal.received[seen:]:
            terminal.read(1)
        delays.append(1000 * (time.monotonic() - start))
        terminal.type("\x7f" * 16 if number % 16 == 15 else "")
        while time.monotonic() < start + (0.3 if number % 16 == 15 else 0.1):
            terminal.read(0.01)
    median, high = statistics.median(delays), statistics.quantiles(delays, n=20)[-1]
    print(
        f"Echo {when}: median {median:.0f} ms, 95th percentile {high:.0f}, worst {max(delays):.0f}"
    )


def echoes() -> None:
    """In each case the engine is at work on every core."""
    remember({"keep_working": False, "max_tokens": 4000})
    for mode in ("continuation", "chat"):
        write_long_session(mode)
        with closing(Terminal("--continue")) as terminal:
            terminal.wait_for("RSS")
            terminal.type("\r")
            terminal.wait_for("Prefilling 20,")
            echo(terminal, f"with {TRANSCRIPT:,} tokens of {mode}")
            if mode == "chat":
                terminal.type(f"\x1b[200~{PASTE}\x1b[201~")
                terminal.wait_for("[Text 1")
                echo(terminal, "and then after a paste of 1 MB")
            terminal.wait_for("Prefilling 20,", 0)


def app_token_seconds(model: str) -> float:
    """By the clock, between two tokens' arrival in the database."""
    with closing(Terminal(model)) as terminal, closing(SessionStore()) as store:
        terminal.wait_for("RSS")
        terminal.type("1\r")
        terminal.wait_for("Token ")
        times = []
        for count in (TOKENS // 2, TOKENS):
            while store.summaries()[0].tokens < count:
                terminal.read(0.05)
            times.append(time.monotonic())
    return (times[1] - times[0]) / (TOKENS // 2)


def run_token_seconds(model: str) -> float:
    sweeps = run(model, "--ids", 1, "--gen", TOKENS)["sweeps"][-(TOKENS // 2) :]
    return float(sum(s["seconds"] for s in sweeps) / sum(s["tokens"] for s in sweeps))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help="one without a tokenizer, to time the engine on")
    parser.add_argument("--busy", action="store_true", help="time keys beside busy loops")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as os.environ["K3TUI_HOME"]:
        if not args.model:
            with busy_cores() if args.busy else nullcontext():
                echoes()
            return
        remember({"temperature": 0, "max_tokens": TOKENS})
        trials = {
            "app": lambda: app_token_seconds(args.model),
            "run": lambda: run_token_seconds(args.model),
        }
        found = alternate(trials, args.rounds)
        print(f"  the app takes {found['app'] / found['run'] - 1:+.1%}")


if __name__ == "__main__":
    main()
