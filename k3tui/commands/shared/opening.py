"""Opens the model that a command line asks for."""

import os
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

from k3tui.commands.shared.console import Console
from k3tui.model import CAPS, Budget, Model, check_preset


def budget_of(args: Namespace) -> Budget | str | None:
    if args.preset is not None:
        check_preset(args.preset)
    if args.trunk_gb is None and args.cache_gb is None:
        return args.preset if args.memory is None else Budget(args.memory)
    budget = Budget(CAPS.get(args.preset, args.memory), args.trunk_gb, args.cache_gb)
    # Someone who caps only the trunk does not expect experts to take the rest of the machine.
    return replace(budget, cache=0) if budget.total is None and budget.cache is None else budget


def _folder_or_name(name: str | None) -> Path | str | None:
    """A folder as a Path, so that work which goes on from another directory still finds it."""
    return Path(name) if name and os.path.isdir(name) else name  # noqa: PTH112 (it never raises)


def model_options(args: Namespace) -> dict[str, Any]:
    """The arguments of Model that were given."""
    options = {
        "budget": budget_of(args),
        "threads": args.threads,
        "pack": False if args.no_pack else args.trunk,
        "mirrors": False if args.no_mirrors else args.mirror,
        "draft": _folder_or_name(args.draft),
        "tokenizer": args.tok,
        "config": args.config,
        "layers": args.layers,
        "allow_zeros": args.allow_zeros or None,
    }
    return {name: value for name, value in options.items() if value is not None}


def open_model(args: Namespace, console: Console, **changes: Any) -> Model:
    model = Model(args.model, report=console.report, **model_options(args) | changes)
    for notice in model.take_notices():
        console.warn(notice)
    return model


def open_for_work(args: Namespace, console: Console) -> Model:
    """Like `open_model`, and lists the process in `k3tui status` unless this is a dry run."""
    model = open_model(args, console)
    if not getattr(args, "dry_run", False):
        console.register(args.command, model.name)
    return model
