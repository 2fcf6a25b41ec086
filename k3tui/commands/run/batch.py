"""`k3tui run --batch`: many jobs for each read of the trunk, with results kept as they come."""

import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

from k3tui.batch.dates import FirstDate
from k3tui.batch.input import BatchInput
from k3tui.batch.results import ResultWriter, open_results
from k3tui.batch.runner import BatchRunner, Importer
from k3tui.commands import info
from k3tui.commands.run.inputs import read_attachments
from k3tui.commands.run.recording import recording, routing_recorder, write_routing
from k3tui.commands.shared.caching import ReadOnlyStateCache, state_cap
from k3tui.commands.shared.console import Console
from k3tui.commands.shared.hashing import hashing_in_background
from k3tui.commands.shared.opening import open_for_work
from k3tui.commands.shared.outputs import flag_of, holding_folder, protect_model, states_beside
from k3tui.commands.shared.stopping import Stop
from k3tui.errors import INTERRUPTED, K3Error, UsageError
from k3tui.evaluation.routing_recorder import RoutingRecorder
from k3tui.files import data_dir, is_stream, mode_of
from k3tui.generation.events import Notice
from k3tui.model import Model
from k3tui.request.layers import Layer
from k3tui.scheduler.checkpoints import digest
from k3tui.scheduler.state_cache import StateCache
from k3tui.text import printable
from k3tui.units import format_time, plural

_FOR_ONE_JOB = ("load_state", "dump_logits", "dump_all_logits")


def run(args: Namespace, defaults: Layer, console: Console, stop: Stop) -> int:
    for name in _FOR_ONE_JOB:
        if getattr(args, name) is not None:
            raise UsageError(f"{flag_of(name)} is for one job. Leave it out of a batch.")
    with ExitStack() as stack:
        batch = BatchInput(args.batch, defaults, read_attachments(args, console))
        stack.enter_context(closing(batch))
        model = stack.enter_context(open_for_work(args, console))
        protect_model(args, model)
        out = args.out if args.out and not is_stream(args.out) else None
        folder = args.save_state or states_beside(out)
        in_data_folder = not folder and args.session is None
        if in_data_folder:
            folder = _folder_in_data(args, model, console, stack)
        first_date = FirstDate(out, folder)
        _check_lines(args, model, batch, first_date, console)
        batch_jobs = None
        if args.shard:
            batch_jobs = len(batch)
            batch.keep_shard(args.shard)
        if args.shard and args.shard.among > 1 and not args.dry_run:
            model.hash_weights()  # `merge` compares parts from other machines
        cap = state_cap(args, console)
        cache = StateCache if args.session is None else ReadOnlyStateCache
        routing = routing_recorder(args, model)
        runner = BatchRunner(
            model,
            batch,
            out=out,
            folder=folder,
            cache=cache(model, cap),
            limit=stop.limit,
            routing=routing,
            chunk=args.chunk,
            drafts=args.spec,
        )
        show_estimating = partial(_show, console, "Estimating")
        if args.dry_run:
            runner.skip_done(repair=False)
            print(printable(_heading(args, model, runner)))
            if runner.jobs_left:
                print(runner.estimate(show_estimating, check_room=True))
            return 0

        results = stack.enter_context(open_results(args.out or Path("-"), batch_jobs))
        if folder and not in_data_folder:
            # A folder that the user names may be shared, so one that exists keeps its mode.
            mode = None if args.save_state and folder.exists() else mode_of(out)
            stack.enter_context(holding_folder(folder, mode))
        importer = None
        if args.session is not None:
            from k3tui.sessions.importing import BatchImporter

            importer = stack.enter_context(closing(BatchImporter(args.session, cap))).add
        runner.skip_done(repair=True)
        if stop.limit and runner.partials is None:
            console.warn("Unless --out names a file, the answers that are cut short are not shown.")
        console.note(_heading(args, model, runner))
        if routing:
            stack.enter_context(_routed(args, routing, runner, console))
        if runner.jobs_left:
            console.note(runner.estimate(show_estimating, check_room=False))
            stop.patient = True
            if batch.uses_date:
                first_date.save(batch.date)
            stack.enter_context(hashing_in_background(model))
            _follow(runner, results, importer, console, stop)
        if not runner.jobs_left:
            runner.remove_prefixes()
            first_date.remove()
    return _conclude(runner, console, stop)


def _folder_in_data(
    args: Namespace, model: Model, console: Console, stack: ExitStack
) -> Path | None:
    """Holds a folder for the unfinished jobs of a batch that has no file to keep them beside."""
    name = digest(model.fingerprint, str(args.batch.resolve()), args.shard)
    folder = data_dir() / "batches" / name
    if args.dry_run:
        return folder
    try:
        stack.enter_context(holding_folder(folder, None))
    except K3Error as error:
        console.warn(f"Unfinished jobs will not be saved. {error.problem}")
        return None
    return folder


@contextmanager
def _routed(
    args: Namespace, routing: RoutingRecorder, runner: BatchRunner, console: Console
) -> Iterator[None]:
    """Records the routing of what runs inside it, and then writes that of the whole batch."""
    with recording(args, routing, resumable=True):
        if runner.jobs_left or routing.begun:
            runner.begin_routing()
            yield
            write_routing(args, routing, console, finished=not runner.jobs_left)
        else:
            yield
        if not runner.jobs_left:
            routing.discard()


def _check_lines(
    args: Namespace, model: Model, batch: BatchInput, first_date: FirstDate, console: Console
) -> None:
    check = partial(batch.check, model, partial(_show, console, "Checking the lines"))
    if args.session is not None:
        from k3tui.sessions.importing import check_storable  # the database is slow to load

        check = partial(check, check_storable)
    check()
    date = first_date.find() if batch.uses_date else None
    if date:
        batch.date = date
        check()


def _show(console: Console, task: str, fraction: float) -> None:
    if console.needs_update:
        console.show(task, fraction)


def _heading(args: Namespace, model: Model, runner: BatchRunner) -> str:
    line = f"{runner.skipped:,} of {plural(runner.total, 'job')} done already."
    unstored = runner.skipped_without_session
    if args.session is not None and unstored:
        line += f" {unstored:,} ran without --session, and cannot be stored now."
    return f"{info.headline(model)}\n{line}"


def _follow(
    runner: BatchRunner,
    results: ResultWriter,
    importer: Importer | None,
    console: Console,
    stop: Stop,
) -> None:
    jobs = plural(runner.jobs_left, "job")
    reasons = runner.finish_reasons
    start = time.monotonic()
    with closing(runner.run(results, stop, importer)) as events:
        for event in events:
            if isinstance(event, Notice):
                console.warn(event.text)
            elif console.needs_update:
                progress = runner.progress()
                console.show(f"{reasons.total():,} of {jobs} · {progress}", progress.fraction)
    seconds = time.monotonic() - start
    console.note(
        f"{plural(reasons.total(), 'job')} and {plural(runner.tokens, 'token')} in "
        f"{format_time(seconds)}: {runner.tokens / seconds:.3g} tokens a second. "
        f"{reasons['length']:,} reached their limit of tokens."
    )


def _conclude(runner: BatchRunner, console: Console, stop: Stop) -> int:
    if not runner.jobs_left:
        return 0
    console.note(
        f"Stopped by {stop.reason}, with {plural(runner.jobs_left, 'job')} to go. "
        "Run the same command to go on."
    )
    if partials := runner.partials:
        console.note(f"{partials.path} has {plural(len(partials), 'partial answer')}.")
    return INTERRUPTED
