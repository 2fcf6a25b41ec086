"""Finds the prefixes that jobs have in common, so that each is computed once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from k3tui.generation.output import OutputProcessor
from k3tui.generation.slot import Slot
from k3tui.request.request import Request
from k3tui.sequences import common_length

_MIN_SAVED = 8  # positions, for a prefix to be worth a State of its own
_MAX_DEPTH = 8


@dataclass(eq=False)
class CommonPrefix:
    length: int


_Chain = tuple[CommonPrefix, ...]  # shortest first


def find_prefixes(
    slots: Sequence[Slot], block: int = 1, above: _Chain = ()
) -> Iterator[tuple[Slot, _Chain]]:
    """Each slot with the prefixes that it shares. Depth first, so that few are held at a time.

    Prompts that differ share a multiple of `block` ids.
    """
    known = above[-1].length if above else 0
    branches: dict[tuple[object, ...], list[Slot]] = {}
    for slot in slots:
        key = (_prompt_logprobs(slot), *slot.ids[known : known + block])
        branches.setdefault(key, []).append(slot)
    for branch in branches.values():
        prompts = [slot.ids for slot in branch]
        shared = common_length(min(prompts), max(prompts))  # the two that differ soonest
        if shared < len(max(prompts)):
            shared -= shared % block
        saved = (shared - known) * (len(branch) - 1)
        identical = saved > 0 and shared == len(max(prompts))  # as samples of one prompt are
        if len(above) < _MAX_DEPTH and (saved >= _MIN_SAVED or identical):
            yield from find_prefixes(branch, block, (*above, CommonPrefix(shared)))
        else:
            yield from ((slot, above) for slot in branch)


def share_prefixes(slots: Sequence[Slot], block: int) -> list[Slot]:
    """Gives each slot its `prefix`, and returns them in the order in which they should start."""
    made: dict[CommonPrefix, Slot] = {}
    ordered = []
    for slot, chain in find_prefixes(slots, block):
        parent = None
        for common in chain:
            if common not in made:
                made[common] = _prefix_slot(slot, common.length)
                _link(made[common], parent)
            parent = made[common]
        _link(slot, parent)
        ordered.append(slot)
    return ordered


def _prompt_logprobs(slot: Slot) -> int | None:
    return slot.request.logprobs if slot.request.scores_prompt else None


def _prefix_slot(first: Slot, length: int) -> Slot:
    """A slot that only prefills the first ids of another."""
    model, prompt = first.model, first.prompt.prefix(length)
    request = Request(max_tokens=0, logprobs=_prompt_logprobs(first), stop_ids=model.stop_ids)
    output = OutputProcessor(model, request, prompt, seed=0)
    return Slot(model, request, prompt, output, cache=first.cache, keep_state=True, is_prefix=True)


def _link(slot: Slot, prefix: Slot | None) -> None:
    slot.prefix = prefix
    if prefix:
        prefix.refcount += 1
