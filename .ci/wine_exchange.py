"""Shows that two systems give the same bits, and that each goes on with what the other stored.

Each runs `write` into a folder of its own, and then `check` on a copy of the other's.
"""

import json
import os
import shutil
import sys
import time
from contextlib import closing
from pathlib import Path
from typing import Any

from k3tui import cli
from k3tui.catalog.demo import small_demo
from k3tui.config import Settings
from k3tui.screens.controller import Controller
from k3tui.sessions.store import SessionStore

ORACLES = Path(__file__).absolute().parents[1] / "tests/data/oracle"
NO_MODELS = ("dspark", "k3-vision")  # a draft model and a vision encoder
IDS = "129,191,240,8,36,208,240,63,78,219,107,69"
MODEL = "a model 灯"
PROMPT = "Once upon a time, “Bjørn” lived in a great, dark forest."


def run(*arguments: object) -> dict[str, Any]:
    assert cli.main(["run", *map(str, arguments), "--quiet", "--out", "result.json"]) == 0
    return json.loads(Path("result.json").read_bytes())


def oracle_hashes() -> dict[str, str]:
    """The `logits_hash` of a prefill and some decoding on each oracle, streamed from the disk."""
    hashes = {}
    for config in sorted(ORACLES.glob("*/config.json")):
        if config.parent.name not in NO_MODELS:
            flags = "--ids", IDS, "--gen", 4, "--preset", "ultra", "--no-cache"
            result = run(config.parent, *flags)
            assert result["kernels"] != "scalar", "no vector kernels were chosen"
            hashes[config.parent.name] = result["logits_hash"]
    return hashes


def reply(prompt: str, session: int | None = None) -> list[int]:
    """Sends a prompt as the app does, and returns the ids of the reply."""
    with closing(Controller(Settings(max_tokens=8).changed({"seed": 1}))) as controller:
        controller.load(str(Path(MODEL).absolute()), lambda *_: None)
        if session:
            controller.open_session(session)
        assert not controller.wanted_model(), "the session's model was not recognised"
        controller.enqueue(controller.read_prompt(prompt))
        controller.runner.start(controller.shown)
        while controller.busy:
            time.sleep(0.01)
    with closing(SessionStore()) as store:
        turns = store.read(1).path
    assert turns[0].prompt == PROMPT and turns[-1].prompt == prompt and turns[-1].tokens
    return turns[-1].token_ids


def go_on() -> dict[str, object]:
    """What comes of the stored State, pack and session."""
    resumed = run(MODEL, "--load-state", "saved.state", "--gen", 4, "--no-cache")
    assert resumed["packed"] and resumed["cached_tokens"] > 0, "it was computed again"
    return {"State and pack": resumed["logits_hash"], "session": reply(" One day", session=1)}


def write(folder: Path) -> None:
    start = folder / "stored"
    enter(start)
    shutil.copytree(small_demo(), MODEL, copy_function=shutil.copyfile)
    assert cli.main(["pack", MODEL]) == 0
    run(MODEL, "--prompt", PROMPT, "--gen", 4, "--save-state", "saved.state", "--no-cache")
    reply(PROMPT)
    enter(shutil.copytree(start, folder / "own copy"))
    (folder / "expected.json").write_text(json.dumps([oracle_hashes(), go_on()]))


def check(own: Path, other: Path) -> None:
    hashes = json.loads((own / "expected.json").read_bytes())[0]
    their_hashes, expected = json.loads((other / "expected.json").read_bytes())
    assert hashes and hashes == their_hashes, (hashes, their_hashes)
    enter(shutil.copytree(other / "stored", own / "other's copy"))
    assert go_on() == expected
    print(f"\n{sys.platform}: {len(hashes)} oracles agree; a State, a pack and a session go on.")


def enter(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    os.chdir(folder)
    os.environ["K3TUI_HOME"] = str(folder / "home")


if __name__ == "__main__":
    action, *folders = sys.argv[1:]
    {"write": write, "check": check}[action](*(Path(name).absolute() for name in folders))
