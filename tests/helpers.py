import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from k3tui import Job, Sweep, generate
from k3tui.catalog.demo import small_demo
from k3tui.catalog.shard_writer import write_shard
from k3tui.checkpoint.archive import DTYPES
from k3tui.checkpoint.headers import read_header
from tools.proposals import proposing_from

WINDOWS = sys.platform == "win32"
if WINDOWS:
    import windows

    windows.name_signals()

DATA = Path(__file__).parent / "data"
K3, LINEAR = DATA / "oracle/k3", DATA / "oracle/kimi-linear"
K31 = DATA / "oracle/k31"
LLAMA, QWEN3 = DATA / "oracle/llama", DATA / "oracle/qwen3"
LING = DATA / "oracle/ling"
GPT_OSS, QWEN3_MOE = DATA / "oracle/gpt-oss", DATA / "oracle/qwen3-moe"
QWEN35, QWEN35_MOE = DATA / "oracle/qwen3.5", DATA / "oracle/qwen3.5-moe"
QWEN35_FP8 = DATA / "oracle/qwen3.5-moe-fp8"
DSPARK = DATA / "oracle/dspark"  # a draft model for K3
DEMO = small_demo()
PROMPT = [129, 191, 240, 8, 36, 208, 240, 63, 78, 219, 107, 69]
IDS = ",".join(map(str, PROMPT))
K3TUI = [sys.executable, "-m", "k3tui"]
PATIENCE = 120  # seconds, after which a test that waits for something fails
ALWAYS_SAVING = {"k3tui.scheduler.scheduler.CHECKPOINT_SECONDS": 0}  # patches, for `spawn`
_PATCHING = """for name, value in {}.items():
    module, _, constant = name.rpartition(".")
    setattr(pkgutil.resolve_name(module), constant, value)"""


def cases(folder):
    found = json.loads((folder / "expected.json").read_text())["cases"]
    return [(c["prompt_ids"], c["greedy_ids"], np.load(folder / c["logits"])) for c in found]


def watch_logits(job, receive):
    """Gives a job of the public API a logits hook, or with None, takes that away."""
    hook = receive and (lambda _, rows: receive(rows))
    job.slot.hooks = replace(job.slot.hooks, logits=hook)


class Outcome:
    """A job that has been run, with the logits of every position that it computed."""

    def __init__(self, model, prompt=PROMPT, tokens=6, *, on_event=None, job=None, **options):
        loop = {key: options.pop(key) for key in ("chunk", "drafts", "stop") if key in options}
        draft_from = options.pop("draft_from", ())
        self.job = job or Job(model, prompt, max_tokens=tokens, **{"stop_ids": (), **options})
        rows, self.events = [], []
        watch_logits(self.job, lambda more: rows.extend(more.copy()))
        with proposing_from(draft_from):
            for event in generate(self.job, **{"drafts": 0, **loop}):
                self.events.append(event)
                if on_event:
                    on_event(event)
        self.logits = np.array(rows)
        self.bits = self.logits.tobytes()
        self.ids = self.job.generated_ids
        self.sweeps = [event for event in self.events if isinstance(event, Sweep)]
        self.positions = sum(sweep.positions for sweep in self.sweeps)


def positions_in(events):
    """Those that were computed for good: a draft counts once it is accepted."""
    sweeps = [event for event in events if isinstance(event, Sweep)]
    return sum(s.tokens if s.drafted else s.positions for s in sweeps)


def copy_model(source, target):
    shutil.copytree(source, target, copy_function=shutil.copyfile)
    target.chmod(0o755)
    return target


def edit_config(folder, **changes):
    """A value of ... takes the field out."""
    config = json.loads((folder / "config.json").read_text())
    text = config.get("text_config", config)
    for key, value in changes.items():
        text[key] = value
        if value is ...:
            del text[key]
    (folder / "config.json").write_text(json.dumps(config))


def arrays_of(shard):
    data = shard.read_bytes()
    return {
        name: np.ndarray(t.shape, DTYPES.get(t.dtype, np.float16), data, t.offset)
        for name, t in read_header(shard)[0].items()
    }


def rewrite_shards(folder, change):
    for shard in folder.glob("*.safetensors"):
        arrays = {name: change(name, array) for name, array in arrays_of(shard).items()}
        write_shard(shard, {name: array for name, array in arrays.items() if array is not None})


def overwrite(folder, suffix, fill):
    """Fills each tensor whose name ends so with a pattern of bytes, and returns the last's file."""
    for shard in sorted(folder.glob("*.safetensors")):
        for name, tensor in read_header(shard)[0].items():
            if name.endswith(suffix):
                with shard.open("r+b") as file:
                    file.seek(tensor.offset)
                    file.write(fill * (tensor.size // len(fill)))
                found = shard
    return found


def tune(folder, part, size=1000):
    """Changes the start of each tensor whose name has `part`, and keeps the files' times."""
    for shard in folder.glob("*.safetensors"):
        stat = shard.stat()
        for name, tensor in read_header(shard)[0].items():
            if part in name:
                with shard.open("r+b") as file:
                    file.seek(tensor.offset)
                    file.write(b"\x80\x3e" * (min(size, tensor.size // 4) // 2))
                os.utime(shard, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    return folder


def spawn(*args, env=None, patches=None, prelude="", **options):
    """`patches` sets constants, by their dotted names, and `prelude` is code to run first."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8", **options}
    start = subprocess.Popen
    if WINDOWS:
        start, prelude = windows.Process, f"{windows.PRELUDE}\n{prelude}"
    patching = _PATCHING.format(patches or {})
    program = f"import k3tui.cli, pkgutil\n{prelude}\n{patching}\nexit(k3tui.cli.main())"
    command = [sys.executable, "-c", program] if patches or prelude else K3TUI
    return start([*command, *map(str, args)], env={**os.environ, **(env or {})}, **pipes)


def wait_until(condition, interval=0.01):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(interval)
    return found


def versions(folder, pattern):
    """A set that gains a member whenever a file that matches is written or replaced."""
    found = set()
    for path in folder.glob(pattern):
        with suppress(FileNotFoundError):
            stat = path.stat()
            found.add((stat.st_ino, stat.st_mtime_ns))
    return found


def ling_vocabulary(folder):
    """A small one with Ling's markers, and its way of cutting text into words."""
    described = json.loads((DATA / "text/thinking/tokenizer.json").read_text(encoding="utf-8"))
    markers = json.loads((DATA / "text/ling_chat_cases.json").read_text())["markers"]
    first = described["added_tokens"][0]
    described["added_tokens"] = [
        first | {"id": id_, "content": marker, "special": "role" in marker or "|" in marker}
        for id_, marker in enumerate(markers, first["id"])
    ]
    described["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] = (
        r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]++[\r\n]*"
        r"|\s*[\r\n]|\s+(?!\S)|\s+"
    )
    (folder / "tokenizer.json").write_text(json.dumps(described))
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<|role_end|>"}')
    return folder
