"""The plans that cost least for their estimated error."""

import itertools
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from .settings import Plan, Setting

Table = Mapping[str, Mapping[Setting, float]]  # a figure for each setting of each weight


class _Step(NamedTuple):
    """A move of one weight to a cheaper setting."""

    price: float  # the error that it adds, for each unit of cost that it saves
    error: float
    saving: float
    name: str
    setting: Setting


class Frontier:
    """From the most exact plan, each step makes the one change that saves most for its error."""

    def __init__(self, errors: Table, costs: Table) -> None:
        self._errors, self._costs = errors, costs
        self._start = {
            n: min(own, key=lambda s: (own[s], costs[n][s])) for n, own in errors.items()
        }
        steps = (step for name in errors for step in self._steps_of(name))
        self._steps = sorted(steps, key=lambda step: step.price)
        added = (step.error for step in self._steps)
        self._totals = list(itertools.accumulate(added, initial=self.error_of(self._start)))

    def plan_within(self, error: float) -> Plan:
        """Return the cheapest plan with no more than this error, or else the most exact one."""
        count = max(0, bisect_right(self._totals, error) - 1)
        plan, left = dict(self._start), error - self._totals[count]
        plan |= {step.name: step.setting for step in self._steps[:count]}
        blocked = set()  # one large step, such as an embedding's, must not hold up all the others
        for step in self._steps[count : 2 * count + 1]:
            if step.error > left or step.name in blocked:
                blocked.add(step.name)
            else:
                plan[step.name], left = step.setting, left - step.error
        return plan

    def error_that_saves(self, share: float, beyond: float) -> float:
        """Return the error of the plan that makes this share of the savings left after `beyond`."""
        start = max(0, bisect_right(self._totals, beyond) - 1)
        savings = list(itertools.accumulate((s.saving for s in self._steps[start:]), initial=0.0))
        return self._totals[start + bisect_left(savings, share * savings[-1])]

    def error_of(self, plan: Plan) -> float:
        return sum(self._errors[name][setting] for name, setting in plan.items())

    def cost_of(self, plan: Plan) -> float:
        return sum(self._costs[name][setting] for name, setting in plan.items())

    def _steps_of(self, name: str) -> Iterator[_Step]:
        """Walk the lower convex hull of one weight's settings, so that the price only rises."""
        errors, costs, now, price = self._errors[name], self._costs[name], self._start[name], 0.0
        while cheaper := [setting for setting in errors if costs[setting] < costs[now]]:
            prices = {s: (errors[s] - errors[now]) / (costs[now] - costs[s]) for s in cheaper}
            best = min(prices, key=prices.__getitem__)
            price = max(price, prices[best])
            yield _Step(price, errors[best] - errors[now], costs[now] - costs[best], name, best)
            now = best
