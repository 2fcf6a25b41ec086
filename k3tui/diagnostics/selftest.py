"""The self-test: known answers, the perplexity of a passage, and the same bits at two budgets."""

import math
import statistics
import threading
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple

from k3tui.catalog.find import DEMO, Origin, has_shards, origin_of
from k3tui.catalog.known import remember_selftest
from k3tui.checkpoint.config import Config, read_config
from k3tui.diagnostics.expectations import Observation
from k3tui.diagnostics.known_answers import AnswerSource, KnownAnswer
from k3tui.diagnostics.recognition import Recognition, recognise
from k3tui.diagnostics.trials import Trial, TrialQueue
from k3tui.generation.job import Job
from k3tui.model import Model, model_folder
from k3tui.reporter import Reporter
from k3tui.request.request import Request
from k3tui.units import format_size, plural

# Written for k3tui, so that no model has been trained on it.
PASSAGE = (
    "There was once an old woman who lived in a small house at the edge of a forest. Every morning "
    "she went down to the river to fetch water, and every evening she sat by the fire and thought "
    "of her son, who had gone to sea many years before. One day in the middle of winter, when the "
    "snow lay deep on the ground, she heard a knock at the door. She opened it, and there stood a "
    "tall man with a long beard. At first she did not know who he was, but when he smiled and "
    "called her mother, she threw her arms round his neck and wept for joy."
)
# Unlike perplexity, bits a byte do not depend on the tokenizer. For the passage, SmolLM2-135M
# needs 0.6 and random weights over 3. The limit leaves room for models that know only chats.
MAX_BITS_PER_BYTE = 1.8

BUDGET_PROMPT = (1, 2, 3, 4, 5, 6, 7, 8)  # run at both budgets, for the speed and the hash
BUDGET_TOKENS = 6

_SHARDS_ALONE = {"pack": False, "mirrors": False}  # which fit only one number of layers


class CheckStatus(Enum):
    """How one check came out."""

    PASSED = "ok"
    FAILED = "FAILED"
    DIFFERS = "differs"  # from an answer that this model is not held to
    SKIPPED = "skipped"


class Verdict(Enum):
    PASSED = auto()
    FAILED = auto()
    INCONCLUSIVE = auto()  # nothing failed, but nothing showed that the output is right
    STOPPED = auto()


class Check(NamedTuple):
    name: str
    status: CheckStatus
    detail: str
    source: AnswerSource | None = None


class BudgetRun(NamedTuple):
    """BUDGET_PROMPT under one budget. The figures are measured, as medians over its decode."""

    ceiling: int  # the RSS that the budget allows
    resident_bytes: int  # of pinned weights and cached experts
    bytes_per_token: int  # read from disk
    seconds_per_token: float
    logits_hash: str


@dataclass
class SelfTest:
    """What a self-test found, as far as it got."""

    config: Config  # of the whole model
    origin: Origin | None
    layers: int = 0  # those that were tested
    explanation: str = ""  # of whose answers were used
    engine: str = ""  # its kernels, threads and files
    answers: list[Check] = field(default_factory=list)  # the known ones, and the perplexity
    same_bits: Check | None = None
    runs: list[BudgetRun] = field(default_factory=list)  # the budget given, then all streamed
    finished: bool = False

    @property
    def checks(self) -> list[Check]:
        return [*self.answers, self.same_bits] if self.same_bits else self.answers

    @property
    def verdict(self) -> Verdict:
        if any(check.status is CheckStatus.FAILED for check in self.checks):
            return Verdict.FAILED
        if not self.finished:
            return Verdict.STOPPED
        if any(check.status is CheckStatus.PASSED for check in self.answers):
            return Verdict.PASSED
        return Verdict.INCONCLUSIVE


class _StoppedError(Exception):
    pass


def run_selftest(
    name: str,
    reporter: Reporter,
    stop: threading.Event,
    layers: int | None = None,
    **options: Any,
) -> SelfTest:
    """Tests a model, or its first `layers`. `options` are those of Model.

    If only some shards are there, it tests as many layers as have known answers. Once `stop` is
    set, it returns what it has found so far.
    """

    def report(task: str, fraction: float) -> None:
        if stop.is_set():
            raise _StoppedError
        reporter.progress(task, fraction)

    folder = model_folder(name, reporter)
    config = read_config(folder / "config.json")
    test = SelfTest(config, Origin(DEMO, "") if name == DEMO else origin_of(folder))
    with suppress(_StoppedError):
        recognition = recognise(folder, config, test.origin, report)
        test.explanation = recognition.explanation
        depths = _depths(folder, config, recognition, layers)
        test.layers = depths[-1]
        for depth in depths:
            chosen = options if depth == test.layers else options | _SHARDS_ALONE
            with Model(folder, layers=depth, report=report, **chosen) as model:
                _test_model(test, model, recognition, replace(reporter, progress=report))
        test.finished = True
    conclusive = test.verdict in (Verdict.PASSED, Verdict.FAILED)
    if conclusive and name != DEMO and test.layers == config.layers:
        remember_selftest(folder, test.verdict is Verdict.PASSED)
    return test


def _depths(
    folder: Path, config: Config, recognition: Recognition, layers: int | None
) -> list[int]:
    """The numbers of layers to open the model with, in ascending order."""
    partial = recognition.key.partial_layers if recognition.key else []
    deepest = config.first_layers(layers).layers
    if partial and not layers:
        candidates = [deepest, *reversed(partial)]
        present = (n for n in candidates if has_shards(folder, config.first_layers(n)))
        deepest = next(present, deepest)
    return [*(n for n in partial if n < deepest), deepest]


def _test_model(test: SelfTest, model: Model, recognition: Recognition, reporter: Reporter) -> None:
    """Adds the checks for an open model's depth. The deepest has the passage and the budgets."""
    layers = model.config.layers
    whole = layers == test.config.layers
    test.engine = _describe_engine(model)
    if layers == test.layers:
        for notice in model.take_notices():
            reporter.notice(notice)
    known = recognition.key.answers if recognition.key else []
    answers = [answer for answer in known if (answer.layers or test.config.layers) == layers]

    queue = TrialQueue(model, reporter)
    by_prompt = {}
    for prompt in dict.fromkeys(answer.prompt for answer in answers):
        tokens = max(answer.expected.tokens for answer in answers if answer.prompt == prompt)
        by_prompt[prompt] = queue.add(_greedy(prompt, tokens), observe=True)
    passage = None
    if whole and model.tokenizer:
        passage = queue.add(Request(PASSAGE, max_tokens=0, logprobs=0))
    budget_trials = []
    if layers == test.layers:
        request = _greedy(BUDGET_PROMPT, BUDGET_TOKENS)
        budget_trials = [queue.add(request), queue.add(request, streamed=True)]
    queue.announce("Testing" if whole else f"Testing {plural(layers, 'layer')}")

    for answer in answers:
        observed = queue.run(by_prompt[answer.prompt]).observed
        test.answers.append(_check_answer(answer, observed, recognition.exact))
    if passage:
        test.answers.append(_check_perplexity(queue.run(passage).job))
    elif budget_trials:
        reason = "the model has no tokenizer" if whole else "it needs every layer"
        test.answers.append(Check("Perplexity", CheckStatus.SKIPPED, reason))
    if budget_trials:
        test.runs = [_budget_run(model, queue.run(trial)) for trial in budget_trials]
        test.same_bits = _check_same_bits(*test.runs)


def _greedy(prompt: tuple[int, ...] | str, tokens: int) -> Request:
    return Request(prompt, max_tokens=tokens, stop_ids=frozenset())


def _describe_engine(model: Model) -> str:
    parts = [f"{model.kernels} on {plural(model.threads, 'thread')}"]
    if model.packed:
        parts.append("packed")
    return ", ".join(parts)


def _check_answer(answer: KnownAnswer, observed: Observation, exact: bool) -> Check:
    agrees, detail = answer.expected.compare(observed)
    if agrees:
        status = CheckStatus.PASSED
    elif exact and answer.source.binding:
        status = CheckStatus.FAILED
    else:
        status = CheckStatus.DIFFERS
    name = f"Known answer, {answer.layers} layers" if answer.layers else "Known answer"
    return Check(name, status, detail, answer.source)


def _check_perplexity(job: Job) -> Check:
    scores = [score for score in job.prompt_scores if score]
    scored_text = job.model.need_tokenizer().decode(score.id for score in scores)
    bits = -sum(score.logprob for score in scores) / math.log(2) / len(scored_text.encode())
    detail = (
        f"{job.perplexity:,.2f} on a built-in passage: {bits:.2f} bits a byte, "
        f"where a working model needs under {MAX_BITS_PER_BYTE}"
    )
    status = CheckStatus.PASSED if bits < MAX_BITS_PER_BYTE else CheckStatus.FAILED
    return Check("Perplexity", status, detail)


def _budget_run(model: Model, trial: Trial) -> BudgetRun:
    """Call it while the model still has the trial's budget."""
    status = model.engine.status()
    decode = [sweep for sweep in trial.sweeps if sweep.decoding]
    return BudgetRun(
        ceiling=status.ceiling,
        resident_bytes=status.pinned_bytes + status.cached_bytes,
        bytes_per_token=statistics.median_low(sweep.bytes_read for sweep in decode),
        seconds_per_token=statistics.median(sweep.seconds for sweep in decode),
        logits_hash=trial.job.logits_hash,
    )


def _check_same_bits(given: BudgetRun, streamed: BudgetRun) -> Check:
    if given.logits_hash != streamed.logits_hash:
        status = CheckStatus.FAILED
        detail = f"all streamed, logits_hash is {streamed.logits_hash}"
    elif given.resident_bytes <= streamed.resident_bytes:
        status = CheckStatus.SKIPPED
        detail = "the budget pins nothing, so both runs streamed it all"
    else:
        status = CheckStatus.PASSED
        detail = f"with {format_size(given.resident_bytes)} of weights in memory, and with none"
    return Check("Same bits", status, detail)
