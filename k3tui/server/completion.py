"""Builds the Requests and Jobs of a completion, in whichever wire protocol it came."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Self

from k3tui.errors import ContextError, UsageError
from k3tui.generation.job import Job
from k3tui.model import Model
from k3tui.request.footprint import reserving_jobs
from k3tui.request.layers import Layer, build_request, chooses_sampling
from k3tui.request.prompt import Prompt, encode
from k3tui.request.request import Request
from k3tui.scheduler.checkpoints import digest

MAX_SCORES = 200_000  # log-probabilities of a completion's prompts, alternatives included
MAX_PROMPT_TOKENS = 2_000_000  # of all the jobs that are waiting or running


@dataclass(frozen=True)
class CompletionJobs:
    """A job for each choice of a completion: the samples of each prompt in turn."""

    by_key: dict[str, Job]  # equal requests have equal keys, which name their checkpoint files
    samples: int  # of each prompt


@dataclass(frozen=True)
class Usage:
    """The token counts of a completion. A prompt counts once, however many samples it has."""

    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int  # among those

    @classmethod
    def of(cls, jobs: Sequence[Job], samples: int, reasoning_tokens: int) -> Self:
        groups = [jobs[first : first + samples] for first in range(0, len(jobs), samples)]
        return cls(
            prompt_tokens=sum(len(group[0].prompt) for group in groups),
            cached_tokens=sum(min(job.cached_tokens for job in group) for group in groups),
            completion_tokens=sum(job.generated for job in jobs),
            reasoning_tokens=reasoning_tokens,
        )


def build_server_request(model: Model, defaults: Layer, layer: Layer) -> Request:
    """A client's Request. It takes the model's default sampling, unless it chooses its own."""
    sampling = {} if chooses_sampling(layer) else vars(model.default_sampling)
    return build_request(sampling, defaults, layer, model=model)


def make_jobs(model: Model, requests: Sequence[Request], others: Collection[Job]) -> CompletionJobs:
    """Encodes requests that differ only in their prompts, and makes a job for each sample.

    `others` are the jobs that are waiting or running, which the new ones must leave room for.
    """
    prompts = _encode_within_limits(model, requests)
    beside = [(job.request, job.prompt) for job in others]
    jobs: dict[str, Job] = {}
    with reserving_jobs(model, requests[0], *prompts, beside=beside):
        for request, prompt in zip(requests, prompts, strict=True):
            for number, sample in enumerate(request.samples()):
                key = _key(model, sample, prompt, choice=len(jobs))
                jobs[key] = Job.from_request(
                    model, sample, prompt, key=key, cache_reply=number == 0
                )
    return CompletionJobs(jobs, requests[0].n)


def _encode_within_limits(model: Model, requests: Sequence[Request]) -> list[Prompt]:
    prompts = []
    tokens = 0
    for request in requests:
        prompts.append(_encode_within_context(model, request))
        tokens += request.n * len(prompts[-1])
        if request.scores_prompt and tokens * (1 + (request.logprobs or 0)) > MAX_SCORES:
            raise UsageError(f"That echo is over the limit of {MAX_SCORES:,} log-probabilities.")
        if tokens > MAX_PROMPT_TOKENS:
            raise UsageError(
                f"The prompts' tokens times n are over the limit of {MAX_PROMPT_TOKENS:,}. "
                "Ask for fewer at a time."
            )
    return prompts


def _encode_within_context(model: Model, request: Request) -> Prompt:
    """Its ContextError has the phrases on which clients shorten their history."""
    context = model.config.context
    too_long = ContextError(
        f"The prompt is too long. This model's maximum context length is {context} tokens.",
        "Shorten the prompt, or start afresh.",
    )
    try:
        prompt = encode(model, request, omit_date=True)
    except ContextError:
        raise too_long from None
    if request.chat and len(prompt) == context and request.max_tokens != 0:
        raise too_long
    return prompt


def _key(model: Model, sample: Request, prompt: Prompt, choice: int) -> str:
    asked = (model.fingerprint, prompt.ids, prompt.reply_start, sample.as_json(), choice)
    return f"job-{digest(*asked)}.state"
