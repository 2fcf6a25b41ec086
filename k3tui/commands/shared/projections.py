"""Prints projections: the predicted times of a model that is not open."""

from k3tui import machine
from k3tui.catalog.projection import Projection, Rates, ReleaseCheckpoint, drafts_for
from k3tui.commands.shared.console import print_table
from k3tui.model import CAPS
from k3tui.units import format_size, format_time, plural

_PREFILL_TOKENS = 1000
PREFILL_HEADING = f"Prefill of {_PREFILL_TOKENS:,} tokens"


def token_time(projection: Projection, budget: float, context: int) -> str:
    """A table's cell for the time to decode one token after `context` others."""
    if not projection.fits(budget, context):
        return "does not fit"
    return format_time(projection.predict_token(budget, context).seconds)


def prefill_time(projection: Projection, budget: float, context: int) -> str:
    """A table's cell under PREFILL_HEADING. It is empty if the prompt does not fit the budget."""
    if projection.min_budget(context + _PREFILL_TOKENS) > budget:
        return ""
    return format_time(projection.prefill_seconds(budget, _PREFILL_TOKENS, context))


def print_projections(
    name: str, checkpoint: ReleaseCheckpoint, rates: Rates, memory: int | None, context: int
) -> None:
    """Prints a release's times in `memory`, and at each preset up to one that holds all of it."""
    packed = Projection(checkpoint, rates, packed=True)
    columns = {"A token": Projection(checkpoint, rates, packed=False), "Packed": packed}
    drafts = drafts_for(name)
    if drafts:
        columns["And speculative"] = Projection(checkpoint, rates, packed=True, drafts=drafts)

    whole = checkpoint.size + packed.min_budget(context)
    max_cap = min((cap for cap in CAPS.values() if cap >= whole), default=CAPS["max"])
    budgets = {preset: cap for preset, cap in CAPS.items() if cap <= max_cap}
    if memory:
        budgets["--memory"] = memory
    else:
        budgets["free now"] = machine.available_memory()

    rows = [("Preset", "Budget", *columns, PREFILL_HEADING)]
    for preset, budget in sorted(budgets.items(), key=lambda item: item[1]):
        times = (token_time(projection, budget, context) for projection in columns.values())
        rows.append((preset, format_size(budget), *times, prefill_time(packed, budget, context)))
    print_table(rows)
    after = f", after {plural(context, 'token')}" if context else ""
    print(f"\nThese are projections from published sizes and this machine's speeds{after}.")
    if drafts:
        print("Speculation uses its draft model, at the acceptance rate published for K3 in chat.")
