"""Measures `k3tui serve` through the openai client: its speed for several clients, and a soak."""

import argparse
import itertools
import os
import random
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

import httpx2
import openai
import psutil

from k3tui.units import MB
from tools.runs import alternate, prompt, run

_seeds = itertools.count()  # so that no request repeats another
_STREAM_ERRORS = ('data: {"error"', "event: error", "event: response.failed")
_FINISHED_RESPONSE = re.compile(r'"id":"(resp_\w+)".*"total_tokens"')


@contextmanager
def serving(*command: object) -> Iterator[tuple[openai.OpenAI, psutil.Process]]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    quiet = subprocess.DEVNULL
    process = psutil.Popen([*map(str, command), "--port", str(port)], stdout=quiet, stderr=quiet)
    try:
        while process.poll() is None:
            with suppress(httpx2.TransportError):
                if httpx2.get(f"{url}/health").is_success:
                    break
            time.sleep(0.2)
        yield openai.OpenAI(base_url=f"{url}/v1", api_key="any", max_retries=0), process
    finally:
        process.terminate()
        process.wait()


def tokens_per_second(client: openai.OpenAI, clients: int, args: argparse.Namespace) -> float:
    """The throughput of all the clients together, from the first request to the last byte."""

    def ask(seed: int) -> int:
        *_, last = client.completions.create(
            model="any",
            prompt=prompt(args.prompt, seed),
            max_tokens=args.tokens,
            temperature=1,
            seed=seed,
            stream=True,
            stream_options={"include_usage": True},
            extra_body={"ignore_eos": True},
        )
        assert last.usage
        return last.usage.completion_tokens

    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        tokens = sum(pool.map(ask, itertools.islice(_seeds, clients)))
    return tokens / (time.perf_counter() - start)


def speed(client: openai.OpenAI, args: argparse.Namespace, flags: list[str]) -> None:
    def alone() -> float:
        """The decode speed of `k3tui run`, without its start and its first sweep."""
        sampled = ("--gen", args.tokens + 1, "--temperature", 1, "--seed", next(_seeds))
        return float(1 / run(args.model, "--ids", 1, *sampled, *flags)["seconds_per_token"])

    with ExitStack() as stack:
        servers = {"k3tui": client}
        if args.llama_server:
            slots = ("-np", max(args.clients), "-c", 1024 * max(args.clients))
            peer = serving(args.llama_server, "-m", args.gguf, "-t", args.threads, *slots)
            servers["llama-server"] = stack.enter_context(peer)[0]
        trials: dict[str, Callable[[], float]] = {
            f"{name}, {clients} at once": partial(tokens_per_second, server, clients, args)
            for clients in args.clients
            for name, server in servers.items()
        }
        for server in servers.values():
            tokens_per_second(server, 1, args)  # fills its memory
        if args.run:
            trials["k3tui run"] = alone
        alternate(trials, args.rounds)


def soak_request(
    dice: random.Random, text: str, response_ids: Sequence[str]
) -> tuple[str, dict[str, object]]:
    """A route, and a body for it. Responses are padded, so that the server's store overflows."""
    messages = [{"role": "user", "content": text}]
    choices = {"n": dice.choice([1, 1, 2]), "logprobs": dice.choice([None, 2])}
    previous = dice.choice(response_ids) if response_ids and dice.random() < 0.3 else None
    padded = [messages[0] | {"id": "x" * 50_000}]
    bodies: dict[str, dict[str, object]] = {
        "completions": {"prompt": text, **choices},
        "chat/completions": {"messages": messages, **choices},
        "responses": {"input": padded, "previous_response_id": previous},
        "messages": {"messages": messages},
        "messages/count_tokens": {"messages": messages},
    }
    return dice.choice(list(bodies.items()))


def soak(client: openai.OpenAI, process: psutil.Process, requests: int) -> None:
    """Prints the server's memory as it takes requests: a third dropped, and a tenth malformed."""

    def ask(seed: int) -> object:
        dice = random.Random(seed)
        text = f"Tell me tale {dice.randrange(requests // 4)} about a fox."
        route, body = soak_request(dice, text, response_ids)
        dropped = dice.random() < 1 / 3
        body |= {"max_tokens": 500 if dropped else dice.randrange(12), "ignore_eos": True}
        body["stream"] = dice.random() < 0.5
        if dice.random() < 0.1:
            body[dice.choice([*body, "stop", "tools"])] = dice.choice([-1, "x", [[]], {"a": 1}])
        url = f"{client.base_url}{route}"
        try:
            with http.stream(
                "POST", url, json=body, timeout=dice.uniform(0.05, 0.4) if dropped else 600
            ) as reply:
                for count, line in enumerate(reply.iter_lines()):
                    if reply.is_success and line.startswith(_STREAM_ERRORS):
                        return "error in a stream"
                    if finished := _FINISHED_RESPONSE.search(line):
                        response_ids.append(finished[1])
                    if dropped and count > 6:
                        return "dropped"
                return reply.status_code
        except httpx2.TimeoutException:
            return "dropped"

    outcomes = Counter[object]()
    response_ids = deque[str](maxlen=20)
    step = requests // 8
    with httpx2.Client() as http, ThreadPoolExecutor(8) as pool:
        for first in range(0, requests, step):
            outcomes.update(pool.map(ask, range(first, first + step)))
            time.sleep(1)
            held = f"RSS {process.memory_info().rss // MB} MB, {process.num_fds()} files"
            print(f"{first + step}: {held}, {dict(outcomes)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to k3tui.")
    parser.add_argument("model")
    parser.add_argument("scene", choices=["speed", "soak"])
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--run", action="store_true", help="also time `k3tui run`")
    parser.add_argument("--llama-server", metavar="BINARY")
    parser.add_argument("--gguf", help="the same model, converted for llama.cpp")
    defaults = {"--threads": 2, "--tokens": 64, "--prompt": 16, "--rounds": 3, "--requests": 2000}
    for flag, default in defaults.items():
        parser.add_argument(flag, type=int, default=default)
    args, flags = parser.parse_known_args()
    flags += ["--threads", str(args.threads)]
    with (
        tempfile.TemporaryDirectory() as os.environ["K3TUI_HOME"],
        serving(sys.executable, "-m", "k3tui", "serve", args.model, *flags) as (client, process),
    ):
        if args.scene == "speed":
            speed(client, args, flags)
        else:
            soak(client, process, args.requests)


if __name__ == "__main__":
    main()
