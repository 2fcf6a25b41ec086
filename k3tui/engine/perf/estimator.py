"""Estimates what any budget would hold, and how fast it would decode."""

from dataclasses import dataclass
from functools import cache, partial

from k3tui.engine.engine import Engine
from k3tui.engine.memory import BatchShape
from k3tui.engine.perf.cost_model import CostModel, Prediction
from k3tui.engine.plan import Plan
from k3tui.engine.presets import Budget
from k3tui.errors import BudgetError


@dataclass(frozen=True)
class PresetEstimate:
    """What a preset would do with this model on this machine."""

    preset: str
    ceiling: int  # the RSS that it allows
    plan: Plan
    prediction: Prediction
    refusal: str  # why it does not fit, if it does not
    too_small: bool = False  # for the model and the context, on any machine


class BudgetEstimator:
    """Estimates budgets for a token that follows `context` others.

    It reads the rates and the process's memory once, so its estimates agree with each other
    however many sweeps run between them.
    """

    def __init__(self, engine: Engine, cost_model: CostModel, context: int) -> None:
        self._engine = engine
        self._account = account = engine.account
        self._size = BatchShape(context=max(context, 1))
        present = -account.held_by_sweeps()  # the States that there are, once their sweeps end
        self._growth = account.in_place_of_states(1, context) if context else present
        self._needs = account.needs(self._size, self._growth)
        self._predict = cache(partial(cost_model.frozen().predict_token, context=context))
        self._estimates: dict[Budget, PresetEstimate] = {}
        planner = engine.planner
        self.min_budget = account.min_budget(self._size, max(self._growth, present))
        # The budget that holds every weight, beyond which nothing is gained.
        self.max_budget = self.min_budget - planner.floor + planner.plan(1 << 60).size

    def estimate(self, budget: Budget | str) -> PresetEstimate:
        """A budget's estimate, which is the same each time, though auto follows free memory."""
        resolved = self._engine.resolve(budget)
        if resolved not in self._estimates:
            self._estimates[resolved] = self._estimate(resolved)
        return self._estimates[resolved]

    def _estimate(self, resolved: Budget) -> PresetEstimate:
        account = self._account
        plan, peak = account.plan_beside(resolved, self._needs)
        refusal = ""
        try:
            account.check(resolved, self._size, self._growth)
            self._engine.check_budget(resolved)
        except BudgetError as error:
            refusal = error.problem
        ceiling = account.ceiling(resolved, peak)
        too_small = bool(refusal) and ceiling < self.min_budget
        return PresetEstimate(resolved.name, ceiling, plan, self._predict(plan), refusal, too_small)
