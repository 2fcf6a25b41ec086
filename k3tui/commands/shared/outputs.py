"""Checks before a run that its outputs can be written, and that they replace nothing else."""

from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from k3tui.errors import UsageError
from k3tui.evaluation.routing import TRACE
from k3tui.files import (
    check_writable,
    config_dir,
    data_dir,
    is_stream,
    remove_partials,
    set_mode,
    writing,
)
from k3tui.locks import FileLock
from k3tui.model import Model

_OUTPUTS = ("out", "save_state", "dump_logits", "dump_all_logits", "save_logits", "routing")
_READ_BACK = ("--save-state", "--save-logits", "--routing")

# What a model is made of, or would be if it were there.
_MODEL_FILES = (
    *("config.json", "generation_config.json", "k3tui-download.json", "k3tui-links.json"),
    *("*.safetensors", "*.safetensors.index.json", "pack.bin", "trunk.bin", "trunk.json"),
    *("tiktoken.model", "tokenizer.*", "tokenizer_config.json", "special_tokens_map.json"),
    *("added_tokens.json", "chat_template.*", "additional_chat_templates/*.jinja"),
)


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def trace_folder(args: Namespace) -> Path | None:
    """The folder for --dump-cache-trace. The bare flag means that of --routing."""
    if args.dump_cache_trace is not True:
        return args.dump_cache_trace or None
    return Path(args.routing or "routing").parent


def _outputs(args: Namespace) -> Iterator[tuple[str, Path]]:
    """Each file that will be written, after its flag."""
    for name in _OUTPUTS:
        if path := vars(args).get(name):
            yield flag_of(name), path
    folder = trace_folder(args) if "dump_cache_trace" in args else None
    if folder:
        yield "--dump-cache-trace", folder / TRACE if folder.is_dir() else folder


def check_outputs(
    args: Namespace, inputs: Iterable[tuple[str, Path]], *, several_states: bool = False
) -> None:
    """Refuses an output that cannot be written, or that would replace an input or another.

    With `several_states`, --save-state names a folder.
    """
    named = {path.resolve(): flag for flag, path in inputs}
    named[(data_dir() / "sessions.db").resolve()] = "your sessions"
    named[(config_dir() / "config.toml").resolve()] = "your settings"
    for flag, path in _outputs(args):
        other = named.setdefault(path.resolve(), flag)
        updated = (other, flag) == ("--load-state", "--save-state")
        if other != flag and not updated and not path.is_char_device() and str(path) != "-":
            raise UsageError(f"{other} and {flag} both name {path}. Give each a file of its own.")
        if flag == "--save-logits" and is_stream(path):
            raise UsageError(f"{flag} writes its rows out of order, so it needs a file. Name one.")
        if flag in _READ_BACK and str(path) == "-":
            raise UsageError(f"{flag} needs a file, not standard output. Name one.")
        if not (flag == "--save-state" and several_states):
            check_writable(path)


def protect_model(args: Namespace, model: Model) -> None:
    """Refuses an output that would replace one of the model's files, or pass for one."""
    folders = [f for f in (model.checkpoint.folder, model.pack_folder, args.tok) if f]
    files = {p.resolve() for f in folders for pattern in _MODEL_FILES for p in f.glob(pattern)}
    for flag, path in _outputs(args):
        inside = any(path.parent.resolve() == folder.resolve() for folder in folders)
        named = inside and any(path.match(p) for p in _MODEL_FILES if not p.startswith("*"))
        if not is_stream(path) and (named or path.resolve() in files):
            raise UsageError(f"{flag} names {path}, a file of the model. Name another.")


def states_beside(output: Path | None) -> Path | None:
    """The folder for the unfinished work that leads to an output file."""
    return output.with_name(f"{output.name}.states") if output and not is_stream(output) else None


@contextmanager
def holding_folder(folder: Path, mode: int | None) -> Iterator[None]:
    """Makes the folder, keeps other runs out of it, and removes it once it is empty.

    `mode` is that of the outputs whose unfinished work it holds. In the data folder it is private.
    """
    with writing(folder):
        if folder.is_relative_to(data_dir()):
            data_dir().mkdir(0o700, parents=True, exist_ok=True)
            folder.mkdir(0o700, parents=True, exist_ok=True)
        else:
            folder.mkdir(0o777 if mode is None else 0o700, exist_ok=True)
            set_mode(folder, mode)
        check_writable(folder / "trial")
        lock = FileLock.try_acquire(folder / "batch.lock")
        if lock is None:
            raise UsageError(f"Another k3tui is at work in {folder}. Wait for it.")
        remove_partials(folder)
    try:
        yield
    finally:
        lock.release_and_remove(folder / "batch.lock")
