"""`k3tui merge`: joins what the parts of a perplexity run or a batch wrote."""

import re
from argparse import Namespace
from pathlib import Path

from k3tui.batch.results import is_results_file, merge_results
from k3tui.commands.shared.console import Console
from k3tui.commands.shared.outputs import check_outputs
from k3tui.errors import INTERRUPTED, UsageError
from k3tui.evaluation.logits_file import MAGIC, merge_logits
from k3tui.evaluation.report import PerplexityReport, Source, figure_lines, read_part
from k3tui.evaluation.routing import merge_routing
from k3tui.files import is_stream, mode_of, replacing, write_file
from k3tui.json_files import json_line
from k3tui.system import expand_wildcards
from k3tui.units import plural


def main(args: Namespace) -> int:
    parts = sorted(expand_wildcards(args.parts), key=_by_numbers)
    check_outputs(args, [("A part", path) for path in parts])
    if len({path.resolve() for path in parts}) < len(parts):
        raise UsageError("A part is named twice. Name each once.")
    starts = {path: _start_of(path) for path in parts}
    start = next(filter(None, starts.values()), None)
    if not start:
        raise UsageError(f"{parts[0]} is empty, so there is nothing to merge. Run its part again.")
    mode = mode_of(args.out) or mode_of(*parts)
    console = Console()
    if start.startswith(MAGIC):
        for path in merge_logits(parts, args.out, mode):
            console.note(
                f"{path} was not checked against the other parts, since it has no "
                f"{Source.path_for(path).name} of its own to say which model and part it is."
            )
    elif start[4:] == bytes(4):  # a safetensors file begins with a 64-bit length
        routing = merge_routing(parts)
        with replacing(args.out, mode=mode) as partial:
            routing.save(partial)
    elif any(map(is_results_file, parts)):
        merged = merge_results(parts, args.out, mode)
        for where in merged.cut_short:
            console.note(f"{where} was cut short, and is left out. Run its batch to finish it.")
        for path in parts:
            if not starts[path]:
                console.note(f"{path} is empty. Run its batch to finish it.")
        if merged.missing:
            console.note(
                f"{args.out} lacks {plural(merged.missing, 'result')}, since a part is missing or "
                "unfinished. Merge again with that part, or run the whole batch with this --out."
            )
            return INTERRUPTED
    else:
        report = PerplexityReport.merged({path: read_part(path) for path in parts})
        write_file(args.out, json_line(report.as_json()), mode=mode)
        if str(args.out) != "-":
            print(*figure_lines(report.figures()), sep="\n")
    return 0


def _by_numbers(path: Path) -> list[str]:
    """A sort key that puts part-2 before part-10, as a shell does not."""
    return [word.zfill(20) for word in re.split(r"([0-9]+)", str(path))]


def _start_of(path: Path) -> bytes:
    if is_stream(path):
        raise UsageError(f"{path} is not a file, and a part is read more than once. Name a file.")
    try:
        with path.open("rb") as file:
            return file.read(len(MAGIC))
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
