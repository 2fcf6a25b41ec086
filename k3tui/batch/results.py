"""A batch's results: a file of JSON lines, each on the disk before the next job ends."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from mmap import ACCESS_READ, mmap
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from k3tui.errors import UsageError
from k3tui.evaluation.parts import check_one_model
from k3tui.files import appending, is_stream, read_lines, replacing, writing
from k3tui.generation.job import Job
from k3tui.generation.result import REQUEST_FIELDS, job_result, request_result
from k3tui.json_files import json_line
from k3tui.model import Model, Sameness
from k3tui.request.prompt import Prompt
from k3tui.request.request import Request
from k3tui.scheduler.checkpoints import digest
from k3tui.system import lock_descriptor, sync_descriptor

# What an error calls a field, where that is not its name.
_FIELD_WORDS = {
    "prompt_ids": "prompt",
    "images": "image",
    "fingerprint": "model",
    "tools": "set of tools",
}
_LINE_START = b'{"id": '


class JobName(NamedTuple):
    """The id of a batch's line, and the job's index if that line asks for several samples."""

    id: str | int
    sample: int | None

    def __str__(self) -> str:
        return f"{self.id}" if self.sample is None else f"{self.id} #{self.sample}"

    def as_json(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value is not None}


def name_of(result: object) -> JobName | None:
    """The job that a line of results belongs to, or None if it is no such line."""
    if not isinstance(result, dict) or type(result.get("id")) not in (str, int):
        return None
    sample = result.get("sample")
    return JobName(result["id"], sample if type(sample) is int else None)


# ---- Comparing a request with an earlier result ----


def comparable_request(model: Model, request: Request, prompt: Prompt) -> dict[str, Any]:
    """What `check_same_request` needs of a request: small JSON, however long the prompt is."""
    return _comparable(request_result(model, request, prompt))


def _comparable(result: dict[str, Any]) -> dict[str, Any]:
    """The fields that say what was asked. Each list, and a schema, is replaced by its digest."""
    fields = {name: result[name] for name in REQUEST_FIELDS if result.get(name) is not None}
    for name, value in fields.items():
        if isinstance(value, list | tuple) or name == "response_format":
            fields[name] = digest(value)
    return fields


def _differing_field(request: dict[str, Any], result: dict[str, Any]) -> str | None:
    """The first field in which a result was not asked as this `comparable_request` is."""
    found = _comparable(result)
    if "logprobs" not in result and "prompt_logprobs" in result:  # as c222531 wrote it
        scores = result["prompt_logprobs"] + result["generated_logprobs"]
        counts = (count for count in scores if count is not None)
        found["logprobs"] = next(counts, request.get("logprobs", 0))
    if request["sampling"]["seed"] is None and isinstance(found.get("sampling"), dict):
        found["sampling"] |= {"seed": None}
    return next((name for name in REQUEST_FIELDS if found.get(name) != request.get(name)), None)


def check_same_request(request: dict[str, Any], result: dict[str, Any], where: str) -> None:
    """Raises UsageError unless an earlier result answers this `comparable_request`."""
    name = _differing_field(request, result)
    if name:
        raise UsageError(
            f"{where} has the id {result['id']!r}, but from another "
            f"{_FIELD_WORDS.get(name, name)}. Use a new --out, or delete that line."
        )


def holds_result_of(path: Path, job: Job) -> bool:
    """Whether the --out of a single run answers the same request as this job."""
    if is_stream(path):
        return False
    result = None
    with (
        suppress(OSError, ValueError),
        path.open("rb") as file,
        mmap(file.fileno(), 0, access=ACCESS_READ) as text,
    ):
        # The scores come after this field, and may be too large for the budget.
        result = _parse(text[: max(text.find(b', "format_version": '), 0)] + b"}")
    if not isinstance(result, dict):
        return False
    return not _differing_field(comparable_request(job.model, job.request, job.prompt), result)


def check_same_weights(model: Model, identity: str, where: str) -> None:
    """Raises UsageError unless a result with this identity came from the model's own weights."""
    sameness = model.compare_identity(identity)
    if sameness is Sameness.DIFFERENT:
        raise UsageError(
            f"{where} is from another model, whose weights differ from this one's. "
            "Use a new --out, or delete that line."
        )
    if sameness is Sameness.UNKNOWN:
        raise UsageError(
            f"{where} may be from other weights: the model's files have changed or been copied "
            "since, before their checksums were known. Use a new --out."
        )


# ---- Reading ----


def is_results_file(path: Path) -> bool:
    """Whether a file begins with a result of a batch, even one that was cut short."""
    first = next((line for line in read_lines(path) if line.strip()), "")
    return first.encode().startswith(_LINE_START) or bool(name_of(_parse(first)))


def read_results(path: Path, *, repair: bool) -> Iterator[tuple[JobName, dict[str, Any], str]]:
    """Each result, with its job's name and its place in the file.

    A last line that a kill cut short is skipped, and with `repair` it is also removed.
    """
    if not path.exists():
        return
    with writing(path), path.open("r+b" if repair else "rb") as file:
        for number, line in enumerate(iter(file.readline, b""), 1):
            where = f"Line {number} of {path}"
            complete = line.endswith(b"\n")
            result = _parse(line)
            if name := name_of(result):
                if repair and not complete:
                    file.write(b"\n")
                yield name, result, where
            elif _is_cut_short(line):
                if repair:
                    file.truncate(file.tell() - len(line))
            elif line.strip():
                raise UsageError(
                    f"{where} is not a result in UTF-8. Use a new --out, or delete that line."
                )


def _parse(line: str | bytes) -> Any:
    """The JSON in a line, or None."""
    with suppress(ValueError, TypeError, RecursionError):
        return json.loads(line, object_hook=_without_scores)
    return None


def _is_cut_short(line: bytes) -> bool:
    """Whether a line that is no result is the start of one, which a kill left at the end."""
    start = line.rstrip(b"\0")[: len(_LINE_START)]
    return not line.endswith(b"\n") and _LINE_START.startswith(start)


def _without_scores(found: dict[str, Any]) -> Any:
    """Replaces a token's score with the count of its alternatives, which takes no memory."""
    is_score = "id" in found and isinstance(found.get("logprob"), float)  # and no tool's schema
    return len(found.get("top", ())) if is_score else found


class Merged(NamedTuple):
    cut_short: list[str]  # the places of the lines that were left out
    missing: int  # how many of the batch's jobs have no result


def merge_results(parts: list[Path], target: Path, mode: int | None) -> Merged:
    """Joins the results of a batch's shards in one file."""
    seen: dict[JobName, str] = {}
    models: dict[tuple[str, str | None], str] = {}
    cut_short = []
    batch_jobs = 0
    with replacing(target, mode=mode) as partial, partial.open("wb") as file:
        for where, line in _numbered_lines(parts):
            result = _parse(line)
            name = name_of(result)
            if not name and _is_cut_short(line.encode()):
                cut_short.append(where)
                continue
            if not name or "fingerprint" not in result:
                raise UsageError(
                    f"{where} is not a result of a batch. Leave out that file, or delete that line."
                )
            if name in seen:
                raise UsageError(
                    f"{seen[name]} and {where} both have the id {name}. Leave one out."
                )
            seen[name] = where
            if isinstance(result.get("batch_jobs"), int):
                batch_jobs = max(batch_jobs, result["batch_jobs"])
            identity = result.get("identity")
            models.setdefault((str(result["fingerprint"]), identity and str(identity)), where)
            file.write(f"{line.strip()}\n".encode())
        check_one_model(models)
    return Merged(cut_short, max(batch_jobs - len(seen), 0))


def _numbered_lines(paths: list[Path]) -> Iterator[tuple[str, str]]:
    """Each line that is not blank, after its place in its file."""
    for path in paths:
        for number, line in enumerate(read_lines(path), 1):
            if line.strip():
                yield f"Line {number} of {path}", line


# ---- Writing ----


class ResultWriter:
    """Appends a line for each finished job. `open_results` makes one."""

    def __init__(self, path: Path, file: BinaryIO, batch_jobs: int | None) -> None:
        self._path = path
        self._file = file
        self._batch_jobs = batch_jobs
        self._durable = not is_stream(path)

    def add(self, job: Job, session: int | None, date: datetime) -> None:
        """`date` is the one that chat templates were given."""
        line = job.name.as_json()
        if self._batch_jobs:
            line["batch_jobs"] = self._batch_jobs
        if session:
            line["session"] = session
        if job.prompt.uses_date:
            line["date"] = date.isoformat()
        with writing(self._path):
            self._file.writelines(json_line(line | job_result(job)))
            self._file.flush()
            if self._durable:
                sync_descriptor(self._file.fileno())


@contextmanager
def open_results(path: Path, batch_jobs: int | None) -> Iterator[ResultWriter]:
    """Opens a file or a stream for results. Only one batch at a time may have a file.

    A shard's results record `batch_jobs`, the jobs of all shards, so that `merge` can count them.
    """
    with appending(path) as file:
        if not is_stream(path) and not lock_descriptor(file.fileno(), shared=False, wait=False):
            raise UsageError(f"Another k3tui is running a batch into {path}. Wait for it.")
        yield ResultWriter(path, file, batch_jobs)
