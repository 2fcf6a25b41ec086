"""`k3tui perplexity`: the figures go to standard output, and all else to standard error."""

from argparse import Namespace
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from k3tui.commands import info
from k3tui.commands.shared.console import Console
from k3tui.commands.shared.hashing import hashing_in_background
from k3tui.commands.shared.opening import open_for_work
from k3tui.commands.shared.outputs import (
    check_outputs,
    holding_folder,
    protect_model,
    states_beside,
    trace_folder,
)
from k3tui.commands.shared.results import save_json, save_routing
from k3tui.commands.shared.stopping import Stop, stopping, time_limit
from k3tui.errors import INTERRUPTED, UsageError
from k3tui.evaluation.logits_file import LogitsReader, LogitsShape, LogitsWriter
from k3tui.evaluation.perplexity import Evaluation, Extras
from k3tui.evaluation.report import figure_lines, read_finished
from k3tui.evaluation.routing import TRACE, Routing, Trace
from k3tui.evaluation.shards import Shard
from k3tui.evaluation.windows import MIN_CONTEXT, Windows
from k3tui.files import data_dir, mode_of
from k3tui.generation.events import Notice, Progress
from k3tui.model import Model
from k3tui.units import format_size, format_time, plural

_DEFAULT_CONTEXT = 512


def main(args: Namespace) -> int:
    _check(args)
    against = LogitsReader(args.against) if args.against else None
    with ExitStack() as stack:
        console = stack.enter_context(Console(quiet=args.quiet))
        stop = stack.enter_context(stopping(time_limit(args)))
        model = stack.enter_context(open_for_work(args, console))
        protect_model(args, model)
        console.note(info.headline(model))
        windows = stack.enter_context(closing(_windows(args, model, against, console)))
        shard = args.shard or Shard()
        if shard.among > 1:
            model.hash_weights()  # `merge` compares parts from other machines
        extras = _extras(args, model, against, windows, shard)
        evaluation = Evaluation(model, windows, shard, extras)
        if result := evaluation.finished_result(args.out, args.routing):
            return _repeat(args, evaluation, result, console)

        beside = states_beside(args.out) or states_beside(args.save_logits or args.routing)
        folder = beside or data_dir() / "evaluations" / evaluation.name
        mode = mode_of(args.out, args.save_logits, args.routing)
        stack.enter_context(holding_folder(folder, mode))
        evaluation.check_folder(folder)
        if extras.logits:
            console.note(f"{extras.logits.path} will take {format_size(extras.logits.shape.size)}.")
            stack.enter_context(extras.logits.claim(evaluation.report, model))
        evaluation.resume(folder)
        stop.patient = True
        stack.enter_context(hashing_in_background(model))
        _follow(evaluation, console, stop)
        return _conclude(args, evaluation, console, stop)


def _check(args: Namespace) -> None:
    if not args.model or not (args.text or args.against):
        raise UsageError("Name a model and a text: `k3tui perplexity MODEL FILE`.")
    if args.context is not None and args.context < MIN_CONTEXT:
        raise UsageError(f"--context is {args.context}, but should be {MIN_CONTEXT} or more.")
    if args.chunks is not None and args.chunks < 1:
        raise UsageError(f"--chunks is {args.chunks}, but should be 1 or more.")
    inputs = {"FILE": args.text, "--against": args.against, "--config": args.config}
    check_outputs(args, [(flag, path) for flag, path in inputs.items() if path])


def _windows(
    args: Namespace, model: Model, saved: LogitsReader | None, console: Console
) -> Windows:
    context = args.context or (saved.shape.context if saved else _DEFAULT_CONTEXT)
    if context > model.config.context:
        raise UsageError(
            f"A window of {context:,} tokens is more than this model's context. "
            f"Use --context {model.config.context}, or less."
        )
    if not saved:
        return Windows.of_text(model, args.text, context, args.chunks)
    saved.check(context, model.config)
    windows = Windows(saved.windows(), context, args.chunks, model.config)
    if args.text:
        with closing(Windows.of_text(model, args.text, context, len(windows))) as own:
            if own.digest != windows.digest:
                _check_same_text(model, own, windows, args.text, saved.path)
                console.warn(f"Scoring the ids in {saved.path}, which differ from {args.text}'s.")
    return windows


def _check_same_text(model: Model, own: Windows, saved: Windows, text: Path, source: Path) -> None:
    """Refuses saved logits of another text. Two tokenizers may differ a little on the same."""
    ours, theirs = (model.need_tokenizer().decode(windows[0]) for windows in (own, saved))
    if ours[: len(ours) // 2] != theirs[: len(ours) // 2]:
        raise UsageError(f"{source} was not made from {text}. Leave the text out, or name its own.")


def _extras(
    args: Namespace, model: Model, against: LogitsReader | None, windows: Windows, shard: Shard
) -> Extras:
    part = shard.part_of(len(windows), "windows")
    shape = LogitsShape(windows.context, model.config.vocabulary, len(part))
    folder = trace_folder(args)
    return Extras(
        against=against,
        logits=LogitsWriter(args.save_logits, shape) if args.save_logits else None,
        routing=Routing.of(model, shard) if args.routing or folder else None,
        trace=Trace(folder / TRACE, args.routing) if folder else None,
    )


def _repeat(
    args: Namespace, evaluation: Evaluation, result: dict[str, Any], console: Console
) -> int:
    """Gives the result of a run that has finished before."""
    windows = len(evaluation.report.numbers)
    console.note(f"{windows:,} of {plural(windows, 'window')} done already.")
    if args.out and not read_finished(args.out, evaluation.report, evaluation.model):
        save_json(args.out, result, console, overwrite=True)
    if str(args.out) != "-":
        print(*figure_lines(result), sep="\n")
    return 0


def _follow(evaluation: Evaluation, console: Console, stop: Stop) -> None:
    report = evaluation.report
    total = len(report.numbers)
    done_before = report.done
    for notice in evaluation.model.take_notices():
        console.warn(notice)
    console.note(
        f"{done_before:,} of {plural(total, 'window')} of {evaluation.windows.context:,} tokens "
        f"done already. Estimate: about {format_time(evaluation.predict_seconds())}."
    )
    with closing(evaluation.run(stop)) as events:
        for event in events:
            if isinstance(event, Notice):
                console.warn(event.text)
            elif isinstance(event, Progress) and console.needs_update:
                progress = evaluation.progress()
                parts = [
                    f"{report.done:,} of {plural(total, 'window')}",
                    *figure_lines(report.figures())[:1],
                    f"about {format_time(progress.seconds_left)} left",
                ]
                done = done_before + progress.fraction * (total - done_before)
                console.show(" · ".join(parts), done / total)


def _conclude(args: Namespace, evaluation: Evaluation, console: Console, stop: Stop) -> int:
    report = evaluation.report
    routing = evaluation.extras.routing
    console.clear()
    if routing and args.routing:
        routing.finished = not report.left
        save_routing(args.routing, routing, console)
    if args.out:
        save_json(args.out, report.as_json(), console, overwrite=not report.left)
    if report.done and str(args.out) != "-":
        print(*figure_lines(report.figures()), sep="\n")
    if report.left:
        left = plural(report.left, "window")
        console.note(f"Stopped by {stop.reason}, with {left} to go. Run the same command to go on.")
        return INTERRUPTED
    evaluation.finish()
    return 0
