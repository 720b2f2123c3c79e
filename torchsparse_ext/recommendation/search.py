"""Looks for the fastest or smallest plan that keeps a fidelity on held-out batches.

Estimates put the plans in order, from exact and costly to lossy and cheap. A few are then really
built and measured, each chosen from the results of those before it.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from ..calibration.batch import read_batches
from ..comparison.comparing import Reference, speedup_over
from ..compressor import compress
from ..model.batches import Forward, call_with_batch
from ..nn.kind import matrix_of
from ..rules import Quantize
from ..utils.paging import is_paging, resident
from . import training
from .costs import size_of, times_of
from .defaults import Choices, default_plan
from .distilling import Lessons
from .errors import estimate_errors
from .frontier import Frontier
from .options import Goal, gains_by_data, options_by_layer
from .recipe import Recipe
from .roles import find_roles
from .settings import Plan, Setting, patterns_for, rules_of

_TRIALS, _TRIALS_BEFORE_DISTILLING = 4, 2  # after the default; more only until one passes
_LONGEST_JUMP = 0.75  # of the savings that are left; a small loss says little about a large one
_LEFT_BY_DISTILLING = 0.85  # the share of the loss that distillation is expected to leave
_TIME_SHARES = (0.8, 0.2)  # for a first distillation, and for one that corrects its aim
# A plan must cost less than this share of the best so far. Closer times may differ by chance.
_WORTHWHILE = {"speed": 0.95, "size": 0.99}
_LEAST_LOSS = 1e-9  # so that ratios of losses exist
_TIMING_NOISE = 0.1
_SIZE_IN_SPEED = 0.05  # for speed, the default's bytes count as this share of its time


@dataclass(frozen=True)
class Task:
    """What a search works on."""

    original: nn.Module  # left as it is
    new_copy: Callable[[], nn.Module]
    calibration: Sequence[Any]
    held_out: Sequence[Any]
    served: Any  # the batch to be fast on
    goal: Goal
    forward: Forward = call_with_batch
    choices: Choices = Choices()  # noqa: RUF009  (it is frozen)
    lessons: Lessons | None = None
    in_float32: bool = False  # whether to calibrate and distil in it, whatever the dtype
    verification: Sequence[Any] = ()  # on which a trial that passes must keep the fidelity too


@dataclass(frozen=True)
class Trial:
    """A plan that was built and measured."""

    plan: Plan
    fidelity: float
    standard_error: float
    nbytes: int  # of its state dict, as in a file
    sparsity: float  # of the layers in the blocks
    speedup: float | None  # None if the original is too large to be timed
    minutes: float  # of distillation
    failed_check: float | None = None  # its fidelity on the verification batches, if too low

    @property
    def assured(self) -> float:
        """The fidelity less one standard error, since the plan is chosen on these very batches."""
        assured = self.fidelity - self.standard_error
        return assured if self.failed_check is None else min(assured, self.failed_check)


class Search:
    """Call `run` once. `trials` then has all that was measured, and `best` the choice."""

    def __init__(
        self, task: Task, on_trial: Callable[[Trial, bool], None] = lambda *_: None
    ) -> None:
        self._task, self._on_trial = task, on_trial
        self._roles = find_roles(task.original)
        self._default = {
            name: replace(setting, is_calibrated=setting.is_calibrated and gains_by_data(setting))
            for name, setting in default_plan(self._roles, task.choices, True).items()
        }
        self.trials: list[Trial] = []
        self.best: Trial | None = None

    def run(self, fidelity: float | None) -> tuple[Recipe, nn.Module]:
        """Return rules and their packed model. With no `fidelity`, the default's is to be kept."""
        task = self._task
        self._reference = Reference(task.original, task.held_out, task.forward)
        self._verification = None
        if task.verification and fidelity is not None:
            self._verification = Reference(task.original, task.verification, task.forward)
        self._frontier, self._teacher = self._measure_layers(), task.original
        self._floor, self.target = fidelity, fidelity
        self._try(self._default)
        allowed = max(1 - (self._floor or 0.0), _LEAST_LOSS)
        if task.lessons is None:
            self._narrow(allowed, _TRIALS)
        else:
            self._narrow(allowed / _LEFT_BY_DISTILLING, _TRIALS_BEFORE_DISTILLING, near=1.15)
            if not self._distil(allowed, task.lessons):
                self._narrow(allowed, 1)
        self._back_off(allowed)
        assert self.best is not None
        return rules_of(self.best.plan, self._roles), self._model

    def _measure_layers(self) -> Frontier:
        task, model = self._task, self._task.new_copy().eval()
        options = options_by_layer(self._roles, task.choices, task.goal)
        options = {n: list(dict.fromkeys([*own, self._default[n]])) for n, own in options.items()}
        names = [member for tie in self._roles.ties.values() for member in tie.members]
        # This makes training layers, and changes no weight, since it is never calibrated.
        compress(model, Quantize(patterns_for(options, names), 8, rounding="gptq"))
        roles = replace(self._roles, ties=find_roles(model).ties)
        with torch.inference_mode(False):
            batches = read_batches(model, task.calibration, task.forward)
            errors = estimate_errors(roles, options, batches)
        costs = {
            name: {setting: size_of(roles.ties[name].layers[0], setting) for setting in settings}
            for name, settings in options.items()
        }
        if task.goal == "speed":
            device = next(model.parameters()).device
            times = times_of(roles, options, partial(task.forward, model, task.served), device)
            times = {name: _without_noise(own, self._default[name]) for name, own in times.items()}
            seconds, size = (sum(t[n][s] for n, s in self._default.items()) for t in (times, costs))
            price = _SIZE_IN_SPEED * (seconds or 1.0) / size
            costs = {n: {s: times[n][s] + price * costs[n][s] for s in costs[n]} for n in costs}
        return Frontier(errors, costs)

    def _narrow(self, loss: float, trials: int, near: float = 1.0) -> None:
        """Try plans that close in on this loss, until none promises a gain or one is `near` it."""
        for _ in range(trials):
            plan = self._frontier.plan_within(self._error_for(loss))
            if not self._is_worth_trying(plan) or any(t.plan == plan for t in self.trials):
                return
            if 1 / near < self._loss(self._try(plan)) / loss < near:
                return

    def _distil(self, allowed: float, lessons: Lessons) -> bool:
        """Distil a plan that needs it, then a gentler or bolder one. Return if either passed."""
        error, tried, has_passed = self._error_for(allowed / _LEFT_BY_DISTILLING), None, False
        for share in _TIME_SHARES:
            plan = self._frontier.plan_within(error)
            if not self._is_worth_trying(plan) or plan == tried:
                break
            own = lessons._replace(teacher=self._teacher, minutes=share * lessons.minutes)
            has_passed |= self._passes(trial := self._try(tried := plan, own))
            # The next has less time, and a small loss says little about a large one.
            error = self._frontier.error_of(plan) * min(self._scaling(trial, 0.85 * allowed), 1.5)
        return has_passed

    def _back_off(self, allowed: float) -> None:
        """Until a plan passes, try ever gentler ones. Raise if the gentlest misses too."""
        error = self._error_for(allowed)
        while self.best is None:
            plan = self._frontier.plan_within(error := error / 2)
            is_gentlest = plan == self._frontier.plan_within(0.0)
            if rules_of(plan, self._roles) and all(t.plan != plan for t in self.trials):
                error *= min(1.0, self._scaling(self._try(plan), allowed))
            elif is_gentlest:
                nearest = max(self.trials, key=lambda trial: trial.assured)
                kept = nearest.fidelity if nearest.failed_check is None else nearest.failed_check
                raise ValueError(
                    f"no compression was found that keeps a fidelity of {self.target:g}; the "
                    f"nearest kept {kept:.4f}, with a standard error of "
                    f"{nearest.standard_error:.4f}. Ask for less, give more data, or fix fewer "
                    "of the settings."
                )

    def _error_for(self, loss: float) -> float:
        """Return the estimated error at which a plan should lose this much, undistilled."""
        trials = {self._frontier.error_of(t.plan): t for t in self.trials if not t.minutes}
        above = min((e for e, t in trials.items() if self._loss(t) > loss), default=math.inf)
        below = max((e for e in trials if e < above), default=0.0)
        if above not in trials:
            farthest = max(below, self._frontier.error_that_saves(_LONGEST_JUMP, below))
            return min(below * self._scaling(trials[below], loss), farthest)
        if below not in trials:
            return above * self._scaling(trials[above], 0.95 * loss)
        low, high = self._loss(trials[below]), self._loss(trials[above])
        if low < loss / 5 or not below:  # too far away to tell the slope
            return max(above * self._scaling(trials[above], 0.95 * loss), 1.5 * below)
        return below * (above / below) ** (0.9 * math.log(loss / low) / math.log(high / low))

    def _scaling(self, trial: Trial, loss: float) -> float:
        """Return the factor on a trial's squared error that would lead to this loss.

        A cosine falls with the squared error. Answers change in step with the error itself.
        """
        return (loss / self._loss(trial)) ** (2 if self._reference.metric == "agreement" else 1)

    def _loss(self, trial: Trial) -> float:
        return max(1 - trial.assured, self._least_loss)

    def _is_worth_trying(self, plan: Plan) -> bool:
        cost_of, share = self._frontier.cost_of, _WORTHWHILE[self._task.goal]
        is_cheaper = self.best is None or cost_of(plan) < share * cost_of(self.best.plan)
        return is_cheaper and bool(rules_of(plan, self._roles))

    def _passes(self, trial: Trial) -> bool:
        return trial.assured >= (self._floor or 0.0) and trial.fidelity >= (self.target or 0.0)

    def _try(self, plan: Plan, lessons: Lessons | None = None) -> Trial:
        task, rules = self._task, rules_of(plan, self._roles)
        options: Any = {"forward": task.forward, "lessons": lessons, "in_float32": task.in_float32}
        model = training.build(task.new_copy(), rules, task.calibration, **options)
        found = self._reference.fidelity_of(model)
        # With no answer changed, the loss is only known to be less than one of them.
        self._least_loss = 1 / found.count if self._reference.metric == "agreement" else _LEAST_LOSS
        nbytes = sum(tensor.nbytes for tensor in model.state_dict().values())
        speedup = None if is_paging() else self._speedup(model, task.original)
        minutes = lessons.minutes if lessons else 0.0
        trial = Trial(
            plan,
            found.value,
            found.standard_error,
            nbytes,
            self._sparsity_of(plan),
            speedup,
            minutes,
        )
        if self.target is None:  # another plan is then held to the default's figure as it is
            self._floor, self.target = trial.assured, trial.fidelity
        if self._verification is not None and self._passes(trial):
            kept = self._verification.fidelity_of(model).value
            trial = trial if kept >= self.target else replace(trial, failed_check=kept)
        self.trials.append(trial)
        if self._passes(trial):
            if self._beats_best(trial, model):
                self.best, self._model = trial, model
            if 1 - trial.fidelity < (1 - self.target) / 5 and len(self.trials) == 1:
                self._teacher = model  # as good as the original for teaching, and far faster
        self._on_trial(trial, self._passes(trial))
        return trial

    def _sparsity_of(self, plan: Plan) -> float:
        sizes = {
            name: matrix_of(self._roles.ties[name].layers[0]).numel() for name in self._roles.body
        }
        return sum(plan[name].sparsity * n for name, n in sizes.items()) / max(
            sum(sizes.values()), 1
        )

    def _beats_best(self, trial: Trial, model: nn.Module) -> bool:
        """Return whether a trial that passes should take the place of the best so far.

        Every plan after the first is expected to be faster. So a tie in speed goes to the new
        trial, unless it keeps clearly less fidelity.
        """
        if self.best is None:
            return True
        if self._task.goal == "size":
            return trial.nbytes < self.best.nbytes
        speedup, margin = self._speedup(model, self._model), _WORTHWHILE["speed"]
        return speedup > (margin if trial.fidelity >= self.best.assured else 1 / margin)

    def _speedup(self, model: nn.Module, baseline: nn.Module) -> float:
        with resident():
            return speedup_over(baseline, model, self._task.served, self._task.forward)


def _without_noise(times: dict[Setting, float], default: Setting) -> dict[Setting, float]:
    """Take a time just under the default's as equal, so that no fidelity is spent on chance."""
    usual = times[default]
    return {s: usual if 0 < usual - t < _TIMING_NOISE * usual else t for s, t in times.items()}
