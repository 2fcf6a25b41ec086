"""Encodes prompts that are only to be counted, which may be longer than the model's context."""

from k3tui.errors import ContextError, UsageError
from k3tui.model import Model
from k3tui.request.footprint import reserving
from k3tui.request.images import with_placeholders
from k3tui.request.prompt import encode
from k3tui.request.request import Request
from k3tui.server.completion import MAX_PROMPT_TOKENS

_ID_BYTES = 80  # for an id, its place in each list that it passes through, and its JSON
_FIRST_LIMIT = 8192


def prompt_ids(model: Model, request: Request, *, busy: bool) -> list[int]:
    """The ids of a request's prompt. `busy` says that other clients have jobs.

    Their number is not known beforehand, so it reserves memory for more until they fit.
    """
    limit = _FIRST_LIMIT
    while True:
        try:
            with reserving(model, limit * _ID_BYTES, "Counting that prompt", busy=busy):
                prompt = encode(model, request, omit_date=True, limit=limit)
                return with_placeholders(model, prompt.ids, prompt.images)
        except ContextError:
            if limit >= MAX_PROMPT_TOKENS:
                raise UsageError(
                    f"The prompt is over the limit of {MAX_PROMPT_TOKENS:,} tokens. "
                    "Count it in parts."
                ) from None
            limit = min(4 * limit, MAX_PROMPT_TOKENS)
