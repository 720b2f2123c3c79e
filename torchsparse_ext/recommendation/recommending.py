"""The public `recommend`."""

import copy
from collections.abc import Iterable
from functools import partial
from typing import Any, cast, get_args

import torch
from torch import nn

from ..comparison.comparing import check_batches
from ..model.batches import Forward, call_with_batch
from ..model.modules import unwrap, walk
from ..nn.kind import CompressedLayer
from ..utils.errors import check_number, located
from .defaults import Choices, default_plan
from .options import Goal
from .recipe import Recipe
from .roles import find_roles
from .search import Search, Task
from .settings import rules_of

_HELD_OUT_EVERY = 3


def recommend(
    model: nn.Module,
    batches: Iterable[Any] | None = None,
    *,
    fidelity: float | None = None,
    goal: str = "speed",
    forward: Forward | None = None,
) -> Recipe:
    """Return a list of rules for `compress`, which has `save(path)`. The model is left as it was.

    With no `fidelity`, they are the safe defaults for this kind of model; with `batches`, those
    that calibrate. With a `fidelity`, as `compare` reports it, they are the fastest on the first
    batch, or for `goal="size"` the smallest, that were found to keep it on every third batch when
    calibrated on the others. `batches` and `forward` are as for `Compressor.calibrate`.
    """
    model = unwrap(model)
    check_batches("recommend", batches)
    with located("recommend"):
        if goal not in get_args(Goal):
            raise ValueError(f"goal must be 'speed' or 'size', found {goal!r}")
        for name, module in walk(model):
            if isinstance(module, CompressedLayer):
                raise ValueError(f"{name} is compressed already; give the original model")
        if fidelity is None:
            roles = find_roles(model)
            return rules_of(default_plan(roles, Choices(), batches is not None), roles)
        check_fidelity("fidelity", fidelity)
        calibration = list(() if batches is None else batches)
        if len(calibration) < 2:
            raise ValueError(
                "a fidelity needs at least two batches, to calibrate on some and measure on the "
                f"rest; found {len(calibration)}"
            )
        held_out = calibration[1::_HELD_OUT_EVERY]
        del calibration[1::_HELD_OUT_EVERY]
        new_copy, served = partial(copy.deepcopy, model), calibration[0]
        task = Task(
            model,
            new_copy,
            calibration,
            held_out,
            served,
            cast(Goal, goal),
            forward or call_with_batch,
        )
        with torch.inference_mode(False), torch.random.fork_rng(devices=[]):
            return Search(task).run(fidelity)[0]


def check_fidelity(name: str, fidelity: Any) -> None:
    check_number(name, fidelity)
    if not 0 < fidelity <= 1:
        raise ValueError(f"{name} must be above 0 and at most 1, as in 0.98; found {fidelity:g}")
