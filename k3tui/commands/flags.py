"""The table of every command and its flags. It imports nothing slow, so that help comes at once.

A flag of `run` that has the name of a request field sets that field, and needs no other code.
"""

import os
from argparse import Action
from pathlib import Path
from typing import Any, NamedTuple

from k3tui import __version__
from k3tui.errors import UsageError
from k3tui.evaluation.shards import Shard
from k3tui.server.address import DEFAULT_HOST, DEFAULT_PORT
from k3tui.units import parse_duration, parse_integer, parse_number, parse_size, parse_time_of_day

# ---- The kinds of entry ----


class Argument:
    """A flag such as "--gen N", or a positional argument such as "model MODEL".

    `parse` converts its text, and a flag without one is a switch. `options` are argparse's.
    """

    def __init__(self, usage: str, parse: Any, help: str | None, **options: Any) -> None:
        self.name, _, self.metavar = usage.partition(" ")
        self.parse = parse
        self.help = help
        self.options = options


class OneOf:
    """Flags that exclude each other."""

    def __init__(self, *entries: "Entry") -> None:
        self.entries = entries


class Group:
    """Flags that help lists under a title."""

    def __init__(self, title: str, *entries: "Entry") -> None:
        self.title = title
        self.entries = entries


class Command:
    """A command. Its entries may be Subcommands."""

    def __init__(self, help: str, *entries: "Entry") -> None:
        self.help = help
        self.entries = entries


class Subcommands(NamedTuple):
    """A choice of commands, whose name is stored as `dest`."""

    dest: str
    commands: dict[str, Command]


Entry = Argument | OneOf | Group | Subcommands


def _switch(name: str, help: str, **options: Any) -> Argument:
    return Argument(name, None, help, **options)


def _repeated(usage: str, parse: Any, help: str, **options: Any) -> Argument:
    return Argument(usage, parse, help, action="append", **options)


# ---- The kinds of value ----


def _text(argument: str) -> str:
    """An argument as UTF-8, whatever the locale says."""
    return os.fsencode(argument).decode(errors="surrogateescape")


def _ids(text: str) -> list[int]:
    items = text.split(",") if "," in text else text.split()
    return [parse_integer(item) for item in items]


def _size_or_auto(text: str) -> int | None:
    return None if text == "auto" else parse_size(text)


def _bias(text: str) -> tuple[int, float]:
    id_, equals, amount = text.partition("=")
    if not equals:
        raise UsageError(f"{text[:40]!r} is not a bias. Write it like 1234=-5.")
    return parse_integer(id_), parse_number(amount)


class _AddEntry(Action):
    """Collects a repeated flag's keys and values in a dict."""

    def __call__(self, _parser: object, args: object, entry: Any, _flag: object = None) -> None:
        key, value = entry
        earlier = getattr(args, self.dest) or {}
        setattr(args, self.dest, earlier | {key: value})


# ---- Flags that several commands have ----


def _model(default: str | None = "demo") -> list[Entry]:
    what = "a folder, a downloaded model's name, or demo"
    return [
        Argument("model MODEL", str, what, nargs="?", default=default),
        Argument("--layers N", parse_integer, "use only the first N layers"),
        _switch("--allow-zeros", "do not take weights that are all zero for damage"),
    ]


def _shard(whole: str) -> Argument:
    return Argument("--shard K/N", Shard.parse, f"do only part K of N of {whole}")


VERSION = Argument("--version", None, None, action="version", version=f"k3tui {__version__}")

_PRESETS = "ultra, laptop, desktop, workstation, server, max or auto (the default)"
_BUDGET = OneOf(
    Argument("--preset NAME", str, _PRESETS),
    Argument("--memory SIZE", parse_size, "cap the process's RSS, as in 8GB"),
)
_THREADS = Argument("--threads N", parse_integer, "by default, one for each usable core")
_NO_PACK = _switch("--no-pack", "read the shards even if the model has been packed")
_NO_MIRRORS = _switch("--no-mirrors", "leave the remembered mirrors alone")
_NO_CACHE = _switch("--no-cache", "neither use nor save cached States")
_CONTEXT = Argument(
    "--context N", parse_integer, "predict for a conversation of N tokens", default=0
)
_SESSION = Argument("session", _text, "its number or title; or number:N, title:T")

_ENGINE = Group(
    "memory and files",
    _BUDGET,
    Argument("--trunk-gb X", _size_or_auto, "cap the pinned layers"),
    Argument("--cache-gb X", _size_or_auto, "the memory for cached experts"),
    _THREADS,
    Argument("--trunk DIR", Path, "read the trunk from this pack: ours or kimi-k3-in-c's"),
    _NO_PACK,
    OneOf(
        _repeated("--mirror DIR", Path, "also read a copy there, from now on"),
        _NO_MIRRORS,
    ),
    Argument("--draft MODEL", str, "a draft model, such as kimi-k3-draft: the same text sooner"),
    Argument("--tok DIR", Path, "take the tokenizer from this folder"),
    Argument("--config FILE", Path, "use this in place of config.json"),
)
_TIME_LIMIT = OneOf(
    Argument("--max-time TIME", parse_duration, "stop after so long, as in 8h"),
    Argument("--until TIME", parse_time_of_day, "stop at this time, as in 07:00"),
)
_ROUTING = [
    Argument("--routing FILE", Path, "each expert's count and summed weight, as safetensors"),
    Argument(
        "--dump-cache-trace DIR",
        Path,
        "write the experts' order of use to expert_trace.bin, in DIR or beside --routing",
        nargs="?",
        const=True,
    ),
]
_LISTENING: list[Entry] = [
    Argument("--host ADDRESS", str, f"to listen on: {DEFAULT_HOST}", default=DEFAULT_HOST),
    Argument(
        "--port N",
        parse_integer,
        f"{DEFAULT_PORT}, or 0 for any that is free",
        default=DEFAULT_PORT,
    ),
    OneOf(
        Argument("--api-key KEY", str, "that clients must send; or set K3TUI_API_KEY"),
        _switch("--no-api-key", "serve other machines without one"),
    ),
    _repeated("--allow-host NAME", str, "also answer to this name", default=[]),
]

# ---- The commands ----

_APP = Command(
    "open the app (the default command)",
    *_model(default=None),
    _switch("-c/--continue", "open the latest session", dest="resume"),
    Argument("--session NAME", _text, "open the session with this title or number"),
    _switch("--chat", "start in chat mode"),
    Group("serving", _switch("--serve", "also serve the open model over HTTP"), *_LISTENING),
    _ENGINE,
)

_RUN = Command(
    "generate text for a script, or run a batch",
    *_model(),
    VERSION,
    Group(
        "input",
        OneOf(
            Argument("--prompt TEXT", _text, "the text to continue"),
            Argument("--prompt-file PATH", Path, "the same from a file; - is standard input"),
            Argument("--ids 1,2,3", _ids, "token ids, which need no tokenizer"),
            Argument("--messages FILE", Path, "a chat as JSON, in the OpenAI shape"),
            Argument("--batch FILE", Path, "many jobs as JSON lines, which share each sweep"),
        ),
        _shard("a batch"),
        _repeated(
            "--file PATH",
            Path,
            "attach a text file, PDF, folder or glob; PATH:10-20 takes those lines or pages; "
            "may be repeated",
            default=[],
        ),
        _repeated("--image PATH", Path, "attach an image; may be repeated", default=[]),
        Argument("--image-tokens N", parse_integer, "shrink each image to at most N positions"),
    ),
    Group(
        "generation",
        Argument("--gen N", parse_integer, "tokens to generate: 8, or in a chat the whole message"),
        Argument("--n N", parse_integer, "generate N samples of the prompt, with one prefill"),
        _repeated("--stop TEXT", _text, "stop at this text; may be repeated"),
        _repeated("--stop-id N", parse_integer, "also stop at this id", dest="stop_ids"),
        _switch("--ignore-eos", "go on past the model's own end tokens"),
        _switch("--chat", "the prompt is a user's message"),
        Argument("--system TEXT", _text, "a chat's system prompt"),
        _switch("--no-think", "answer without reasoning first"),
        Argument(
            "--thinking-effort EFFORT",
            str,
            "none, minimal, low, medium, high, xhigh or max (default: the model's)",
        ),
        Argument("--thinking-budget N", parse_integer, "close the reasoning after N tokens"),
        Argument("--current-date DATE", str, "a chat's date, like 2026-03-14 (default: today)"),
        Argument("--json-schema FILE", Path, "answer with JSON that fits this schema"),
        _switch("--allow-control", "let text that spells a control token become that token"),
        Argument("--spec N", parse_integer, "speculate up to N tokens: 7; 0 is off", default=7),
        Argument("--chunk N", parse_integer, "cap the positions in a sweep"),
    ),
    Group("time", _switch("--dry-run", "say how long the run would take, and exit"), _TIME_LIMIT),
    Group(
        "sampling",
        Argument("--temperature X", parse_number, "sample at this temperature"),
        Argument("--top-p X", parse_number, "sample from the likeliest tokens that add up to X"),
        Argument("--top-k N", parse_integer, "sample from the N likeliest tokens"),
        Argument("--min-p X", parse_number, "leave out tokens under X of the likeliest's chance"),
        Argument("--seed N", parse_integer, "for sampling; random by default, and given in --out"),
        _switch("--greedy", "take the likeliest token (the default)"),
        Argument("--repetition-penalty X", parse_number, "divide seen tokens' logits; 1 is off"),
        Argument("--presence-penalty X", parse_number, "take this off tokens that the reply used"),
        Argument("--frequency-penalty X", parse_number, "take this off for each time it used them"),
        Argument("--logit-bias ID=X", _bias, "add to a logit; may be repeated", action=_AddEntry),
    ),
    Group(
        "results and state",
        Argument("--out FILE", Path, "the result as JSON, or a batch's lines; no file by default"),
        Argument("--logprobs N", parse_integer, "score every token, with N alternatives"),
        Argument("--dump-logits FILE", Path, "raw float32, after the prompt's last position"),
        Argument("--dump-all-logits FILE", Path, ".npy with a row for each position computed"),
        *_ROUTING,
        Argument("--save-state FILE", Path, "save at the end, when stopped, and every 10 minutes"),
        Argument("--load-state FILE", Path, "go on from there; with no prompt, finish its job"),
        Argument("--session NAME", _text, "store each answer as a conversation for the app"),
        _NO_CACHE,
        _switch("--quiet", "report no estimate, progress or summary"),
        _switch("--list-presets", "show what each preset would do, and exit"),
        _switch("--incremental", "accepted, and always so"),
    ),
    _ENGINE,
)

_SERVE = Command(
    "serve the model over HTTP, with the APIs of OpenAI and Anthropic",
    *_model(),
    *_LISTENING,
    _switch("--allow-control", "read control tokens in the prompts of /v1/completions"),
    _NO_CACHE,
    _ENGINE,
)

_PERPLEXITY = Command(
    "score a text, and save or compare its logits",
    *_model(default=None),
    Argument(
        "text FILE",
        Path,
        "a text; - is standard input. With --against, it may be left out",
        nargs="?",
    ),
    Argument("--context N", parse_integer, "the tokens in a window: 512"),
    Argument("--chunks N", parse_integer, "score only the first N windows"),
    _shard("the windows"),
    _TIME_LIMIT,
    Group(
        "results",
        Argument("--out FILE", Path, "the figures as JSON"),
        Argument("--save-logits FILE", Path, "log-probabilities, as llama-perplexity saves them"),
        Argument("--against FILE", Path, "measure the divergence from such a file"),
        *_ROUTING,
        _switch("--quiet", "report no estimate or progress"),
    ),
    _ENGINE,
)

_MERGE = Command(
    "join the parts of a run that was split with --shard",
    Argument("parts PART", Path, "results, logits or routing: one file from each part", nargs="+"),
    Argument("--out FILE", Path, "what one run of the whole would have written", required=True),
)

_SESSIONS = Command(
    "list, search, rename, export and delete conversations",
    Subcommands(
        "action",
        {
            "list": Command("list them, newest first (the default)"),
            "search": Command(
                "list those that hold some words", Argument("words", _text, None, nargs="+")
            ),
            "rename": Command("give one a new title", _SESSION, Argument("title", _text, None)),
            "export": Command(
                "write one as text, Markdown or JSON",
                _SESSION,
                Argument(
                    "--format", str, "or by --out's suffix", choices=["text", "markdown", "json"]
                ),
                Argument("--out FILE", Path, "by default, standard output"),
            ),
            "delete": Command("delete one, with its branches and states", _SESSION),
        },
    ),
)

_DOCTOR = Command(
    "check this machine, and say what to do next",
    *_model(default=None),
    Argument(
        "folders DIR",
        Path,
        "folders on other drives, to be told where the shards, a pack and mirrors should go",
        nargs="*",
    ),
    _CONTEXT,
)

_MODELS = Command(
    "list the local models and those to download, or delete one",
    Argument("--memory SIZE", parse_size, "predict for this budget, and not the free memory"),
    _CONTEXT,
    Subcommands(
        "action",
        {
            "list": Command("list them, with their speeds on this machine (the default)"),
            "delete": Command(
                "delete a model that k3tui downloaded, with its pack and mirrors",
                Argument("name NAME", str, "its name or folder"),
                _switch("--yes", "do not ask first, even on a terminal"),
            ),
        },
    ),
)

_DOWNLOAD = Command(
    "fetch a model from the Hugging Face Hub",
    Argument("name NAME", str, "granite, gpt-oss-20b, any that models lists, or a repository id"),
    Argument(
        "folders DIR",
        Path,
        "or k3tui's data folder; with several, the shards are spread over them",
        nargs="*",
    ),
    Argument("--layers N", parse_integer, "fetch only enough to run with --layers N"),
    _switch("--vision", "also fetch what images need: 0.9 GB for Kimi K3"),
    Argument(
        "--revision REV",
        str,
        "a branch, tag or commit; by default, a release's pinned commit, or else main",
    ),
)

_VERIFY = Command(
    "check a model's files",
    *_model(),
    _switch("--deep", "also hash the shards, and check every scale and tile, and the pack"),
)

_SELFTEST = Command(
    "check a model's output against known answers, and print a report",
    *_model(),
    _BUDGET,
    _THREADS,
    _NO_PACK,
    _NO_MIRRORS,
)

_PACK = Command(
    "pack a model's trunk losslessly, for more speed",
    *_model(),
    Argument("folder DIR", Path, "or beside the model", nargs="?"),
)

_MIRROR = Command(
    "copy a model's most-read bytes to another drive, for more speed",
    *_model(),
    Argument(
        "folder DIR",
        Path,
        "a folder on another drive; without one, the mirrors are listed",
        nargs="?",
    ),
    OneOf(
        Argument("--size SIZE", parse_size, "take this much, as in 100GB, and not all that fits"),
        _switch("--forget", "stop using the mirror in DIR, and delete nothing"),
    ),
)

_BENCH = Command(
    "measure this machine and the engine on it",
    *_model(default=None),
    Argument(
        "--synthesise DIR",
        Path,
        "first write random weights there: of MODEL's shape, or of K3's width (9.4 GB)",
    ),
    _THREADS,
    Argument("--gen N", parse_integer, "tokens to time at each budget (8)", default=8),
    Argument("--prompt-tokens N", parse_integer, "the length of the prompt (64)", default=64),
    _NO_PACK,
    _switch("--json", "print JSON instead of a table"),
)

# Each is carried out by `main` in the module of its name.
COMMANDS = {
    "app": _APP,
    "run": _RUN,
    "serve": _SERVE,
    "perplexity": _PERPLEXITY,
    "merge": _MERGE,
    "sessions": _SESSIONS,
    "status": Command("say what the app is generating, open or closed, and when it should end"),
    "stop": Command("stop what the app is generating, and keep the text"),
    "doctor": _DOCTOR,
    "models": _MODELS,
    "download": _DOWNLOAD,
    "verify": _VERIFY,
    "selftest": _SELFTEST,
    "info": Command(
        "describe a model, and what each preset does with it", *_model(), _CONTEXT, _ENGINE
    ),
    "pack": _PACK,
    "mirror": _MIRROR,
    "bench": _BENCH,
    "completion": Command(
        "print a shell completion script",
        Argument("shell", str, None, choices=["bash", "zsh", "tcsh"]),
    ),
}

# The values of these flags may start with a dash.
FREE_TEXT_FLAGS = ("--prompt", "--system", "--ids", "--session", "--stop")

# The flags of kimi-k3-in-c that have no counterpart, and what to do instead.
_NO_DRAFT_TRUNK = "Drafts come from n-grams or from --draft MODEL, and need no second trunk."
UNSUPPORTED_FLAGS = {
    "--draft-trunk": _NO_DRAFT_TRUNK,
    "--draft-trunk-gb": _NO_DRAFT_TRUNK,
    "--tf-check": "--gen 0 --logprobs 1 gives the likeliest token at every position of a prompt.",
}
