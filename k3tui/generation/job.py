"""A request on its way through a model, as front ends and programs see it."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

from k3tui.chat.messages import Chat
from k3tui.chat.tools import ToolCall
from k3tui.errors import UsageError
from k3tui.generation.events import Token
from k3tui.generation.hooks import NO_HOOKS, Hooks
from k3tui.generation.logprobs import Score
from k3tui.generation.metadata import history_of, saved_job
from k3tui.generation.output import OutputProcessor
from k3tui.generation.slot import Slot, SlotStatus
from k3tui.images.image import Image
from k3tui.model import AnyPath, Model, State, new_seed
from k3tui.request.footprint import reserving_jobs
from k3tui.request.prompt import Prompt, default_stop_ids, encode, restore_prompt
from k3tui.request.request import PromptInput, Request, SampleCount
from k3tui.sampling import Sampling
from k3tui.validation import checked, checked_path, listed, wrong

if TYPE_CHECKING:
    from k3tui.scheduler.state_cache import StateCache


class Job:
    """Text, token ids or chat messages for `model`, how to continue them, and the output so far.

    With `state`, the prompt follows what that State holds, and only new positions are computed.
    With `logprobs`, every token is scored, along with that many alternatives.
    """

    name: Any
    slot: Slot  # for the Scheduler alone

    def __init__(
        self,
        model: Model,
        prompt: PromptInput = (),
        *,
        max_tokens: int | None = 8,
        sampling: Sampling | None = None,
        state: State | None = None,
        chat: Chat | None = None,
        stop_ids: Iterable[int] | None = None,
        logprobs: int | None = None,
        name: Any = None,
        stop: str | Iterable[str] = (),
        thinking_budget: int | None = None,
        allow_control: bool = False,
        score_prompt: bool = True,
        tools: Iterable[dict[str, Any]] = (),
        tool_choice: Any = "auto",
        parallel_tool_calls: bool = True,
        response_format: dict[str, Any] | None = None,
        images: Iterable[Image] = (),
        preserve_thinking: bool | None = None,
        current_date: str | None = None,
    ) -> None:
        _check_handles(model, state)
        request = Request(
            prompt=prompt,
            max_tokens=max_tokens,
            sampling=sampling or Sampling(),
            chat=chat,
            stop_ids=listed(stop_ids),
            logprobs=logprobs,
            stop=listed(stop),
            thinking_budget=thinking_budget,
            allow_control=allow_control,
            score_prompt=score_prompt,
            tools=listed(tools),
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            response_format=response_format,
            images=listed(images),
            preserve_thinking=preserve_thinking,
            current_date=current_date,
        )
        self.name = name
        self.slot = self.from_request(model, request.checked(), state=state).slot

    @classmethod
    def from_request(
        cls,
        model: Model,
        request: Request,
        prompt: Prompt | None = None,
        *,
        state: State | None = None,
        name: Any = None,
        key: str | None = None,
        hooks: Hooks = NO_HOOKS,
        alternatives: int | None = None,
        cache: "StateCache | None" = None,
        cache_reply: bool = True,
        keep_state: bool = False,
    ) -> Self:
        """A job for one sample of a checked Request, whose `prompt` may be encoded already.

        `key` is the name of its file among the Scheduler's Checkpoints.
        `alternatives` gives its Token events scores, even if the request has no `logprobs`.
        `cache` is a session's, in place of the Scheduler's.
        `cache_reply` is False if no later request is likely to continue this one.
        `keep_state` keeps its State once it has finished, as giving it a `state` does.
        """
        if prompt is None:
            prompt = encode(model, request, history_of(state) if state else None)
        stop_ids = request.stop_ids
        if stop_ids is None:
            stop_ids = default_stop_ids(model, prompt.chat)
        request = replace(request, prompt=(), images=(), n=1, chat=prompt.chat, stop_ids=stop_ids)
        seed = request.sampling.seed
        if seed is None:
            seed = state.seed if state else new_seed()
        job = cls.__new__(cls)
        job.name = name
        job.slot = Slot(
            model,
            request,
            prompt,
            OutputProcessor(model, request, prompt, seed, alternatives),
            key=key,
            hooks=hooks,
            cache=cache,
            cache_reply=cache_reply,
            keep_state=keep_state or state is not None,
            scored=hooks.first_logits,
        )
        if state:
            if prompt.start < state.begun:
                state.rewind(prompt.start)
            job.slot.attach(state)
        return job

    @classmethod
    def resume(
        cls,
        model: Model,
        state: State,
        request: Request | None = None,
        *,
        key: str | None = None,
        hooks: Hooks = NO_HOOKS,
        alternatives: int | None = None,
    ) -> Self | None:
        """The unfinished job that was saved with a State, if there was one.

        With `request`, it goes on under that one. The other arguments are `from_request`'s.
        """
        _check_handles(model, state)
        saved = saved_job(state)
        if not saved:
            return None
        request = request or saved.request
        prompt = restore_prompt(model, request, saved.prompt)
        job = cls.from_request(
            model, request, prompt, key=key, hooks=hooks, alternatives=alternatives, keep_state=True
        )
        job.slot.restore(state)
        return job

    def samples(self, n: int) -> list["Job"]:
        """This job and n - 1 more, with seeds that count up. They share one prompt."""
        if self.state or self.generated:
            raise UsageError("Only a job that has no State and has not begun has other samples.")
        request = replace(self.request, n=checked("n", n, SampleCount))
        with reserving_jobs(self.model, request, self.prompt):
            others = [
                Job.from_request(self.model, sample, self.prompt, name=self.name, cache_reply=False)
                for sample in request.samples()[1:]
            ]
        return [self, *others]

    def answer_now(self) -> None:
        """From any thread: closes the reasoning at the next token."""
        self.slot.output.answer_requested = True

    def save(self, path: AnyPath) -> None:
        """Saves the job's State, with all that `resume` needs if the job is unfinished."""
        self.slot.save(checked_path("path", path))

    # ---- What was asked ----

    @property
    def model(self) -> Model:
        return self.slot.model

    @property
    def request(self) -> Request:
        """All that was asked but the prompt, with the stop ids and the chat filled in."""
        return self.slot.request

    @property
    def prompt(self) -> Prompt:
        return self.slot.prompt

    @property
    def sampling(self) -> Sampling:
        """The request's, with the seed that the job draws with."""
        return replace(self.request.sampling, seed=self.slot.output.seed)

    @property
    def prompt_ids(self) -> list[int]:
        """Those that the job added to what its State held."""
        return self.token_ids[self.prompt.start : len(self.prompt)]

    # ---- The output so far ----

    @property
    def ids(self) -> list[int]:
        """The whole sequence, with an image id at each position of an image."""
        return self.slot.ids

    @property
    def token_ids(self) -> list[int]:
        """The whole sequence, with the model's placeholder at each position of an image."""
        return self.slot.output.token_ids

    @property
    def generated_ids(self) -> list[int]:
        return self.ids[len(self.prompt) :]

    @property
    def generated(self) -> int:
        return self.slot.output.generated

    @property
    def tokens_left(self) -> int:
        """Before `max_tokens`, or the end of the model's context."""
        return self.slot.output.tokens_left

    @property
    def text(self) -> str:
        return self.slot.output.text.answer

    @property
    def held_text(self) -> str:
        """The end of the answer that is left out of `text` while it may begin a stop string."""
        return self.slot.output.text.held

    @property
    def stop_string(self) -> str:
        """The string of the request's `stop` that ended the answer, if one did."""
        return self.slot.output.text.stop_string

    @property
    def reasoning(self) -> str:
        return self.slot.output.text.reasoning

    @property
    def tool_calls(self) -> list[ToolCall]:
        """The calls that are complete."""
        return self.slot.output.text.calls

    @property
    def finish_reason(self) -> str:
        """Empty until the job has finished or been interrupted."""
        if self.slot.status is SlotStatus.INTERRUPTED:
            return "interrupted"
        return self.slot.output.finish_reason

    @property
    def unfinished(self) -> bool:
        return self.finish_reason in ("", "interrupted")

    @property
    def logits_hash(self) -> str:
        return self.slot.output.logits_hash

    @property
    def cached_tokens(self) -> int:
        """The positions that were already computed when the job started."""
        return self.slot.cached_tokens

    @property
    def state(self) -> State | None:
        return self.slot.state

    @property
    def scored_positions(self) -> int:
        """How many positions have had their logits scored and passed to hooks."""
        return self.slot.scored

    @property
    def prompt_scores(self) -> list[Score | None]:
        """None stands for a token that nothing came before."""
        return list(self.iter_prompt_scores())

    @property
    def generated_scores(self) -> list[Score | None]:
        """None stands for a token that was not drawn, such as one that closes the reasoning."""
        return list(self.iter_generated_scores())

    def iter_prompt_scores(self) -> Iterable[Score | None]:
        """`prompt_scores` one at a time, since a long list of them is large."""
        return self.slot.output.scores.between(0, self._own_prompt_length)

    def iter_generated_scores(self) -> Iterable[Score | None]:
        """`generated_scores` one at a time."""
        scores = self.slot.output.scores
        return scores.between(self._own_prompt_length, len(scores))

    @property
    def perplexity(self) -> float | None:
        """Of the prompt, if it was scored."""
        return self.slot.output.scores.perplexity(self._own_prompt_length)

    @property
    def _own_prompt_length(self) -> int:
        return len(self.prompt) - self.prompt.start

    def replay_tokens(self) -> Iterator[Token]:
        """An event for each token so far, for a front end that did not see a resumed job begin."""
        return (Token(self, *output) for output in self.slot.output.replay())


def _check_handles(model: Model, state: State | None) -> None:
    if not isinstance(model, Model):
        raise wrong("model", model, "a Model")
    if state is not None and not isinstance(state, State):
        raise wrong("state", state, "a State, from the model's new_state or load_state")
    if state:
        model.check_state(state)
