"""The work of the `compress` command: choose rules, apply them, save, and measure the result."""

import gc
import math
import shutil
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..compressor import Compressor
from ..pruning import Pruning
from ..recommendation import training
from ..recommendation.distilling import Lessons
from ..recommendation.options import Goal
from ..recommendation.recipe import Recipe
from ..recommendation.roles import is_causal_lm
from ..recommendation.search import Search, Task, Trial
from ..reporting.table import Table
from ..rules import Rule
from ..utils.errors import located, warn
from ..utils.memory import release_freed_memory
from ..utils.paging import paging
from ..utils.progress import working
from . import losses, trials
from .companion_files import RECIPE_NAME
from .data.inputs import OWN_SAMPLES, Data, Inputs
from .flag_rules import Flags
from .hf_model import Pretrained, quiet_transformers
from .measurements import measure
from .options import default_device
from .output_folder import staged


@dataclass(frozen=True, kw_only=True)
class Request:
    """The command's arguments, checked. docs/cli.md describes them."""

    model: str
    out: Path
    overwrite: bool
    data: Path | None
    columns: list[str]
    samples: int | None
    length: int
    flags: Flags
    recipe: Path | None
    rules: list[Rule] | None  # those of the recipe
    fidelity: float | None
    goal: Goal
    minutes: float
    shape: tuple[int, ...] | None
    plot: Path | None
    dtype: torch.dtype | None
    device: torch.device | None

    @property
    def searches(self) -> bool:
        return self.rules is None and (self.fidelity is not None or self.goal == "size")


class _Saved(NamedTuple):
    """What remains of compression once the model is saved and freed."""

    held_out: list[Any]
    description: str  # of the held-out data
    trials: list[Trial]
    chosen: Trial | None


def run(request: Request) -> tuple[dict[str, Any], Table]:
    """Write the folder, and return the figures and their table. On an error nothing is written."""
    if request.data is not None:
        request.data.stat()  # all that can fail without the model does so before it is loaded
    if request.plot is not None:
        trials.check_plot(request.plot, request.searches, request.out)
    with staged(request.out, request.model, request.overwrite) as staging, quiet_transformers():
        source = Pretrained(request.model)
        device = request.device or default_device(source.is_large)
        # Training takes several times a model's memory, which paging could not hide.
        is_paged = source.is_large and not request.minutes
        with paging(staging.parent) if is_paged else nullcontext():
            saved = _compress_and_save(request, source, device, staging)
            if is_paged:  # its files end only with the model, which has cycles
                gc.collect()
            release_freed_memory()
            # What is measured is what the user will load.
            result = Pretrained(str(staging), may_be_compressed=True)
            original, packed = (each.load(request.dtype, device) for each in (source, result))
            inputs = Inputs(original, source, request.length)
            held_out, description = saved.held_out, saved.description
            # A model must be in memory whole to be timed.
            found = measure(
                inputs, packed, held_out, description, request.shape, is_timed=not is_paged
            )
        found.before["file_nbytes"] = source.file_nbytes
        found.after["file_nbytes"] = result.file_nbytes
        losses.check_kept(found, request.fidelity)
    losses.warn_of_few_answers(found, request.fidelity)
    losses.warn_of_skipped(found.report)
    losses.warn_of_loss(found, has_data=request.data is not None, was_asked=request.fidelity)
    if found.after["file_nbytes"] > (found.before["file_nbytes"] or math.inf):
        warn(f"{request.out} is larger than its source; give --bits, and leave --dtype out.")
    if request.plot is not None:
        trials.plot(request.plot, saved.trials, saved.chosen, request.goal, request.fidelity)
    notes = [
        *["It was never in memory whole, so it was not timed; `compare` does that."] * is_paged,
        "To load the result:",
        "  import transformers, torchsparse_ext.integrations.transformers",
        f"  model = transformers.{source.cls.__name__}.from_pretrained({str(request.out)!r})",
    ]
    data = {"model": request.model, "out": str(request.out), **found.to_json()}
    data["trials"] = [trials.to_json(trial, trial is saved.chosen) for trial in saved.trials]
    return data, found.table(notes)


def _compress_and_save(
    request: Request, source: Pretrained, device: torch.device, staging: Path
) -> _Saved:
    new_copy = partial(source.load, request.dtype, device)
    inputs = Inputs(original := new_copy(), source, request.length)
    rules = request.rules or request.flags.rules(original, calibrated=request.data is not None)
    if request.shape:
        with located("--shape"):
            inputs.check_runs(inputs.of_shape(request.shape), "a batch of that shape")
    data, description = _read_data(request, inputs)
    lessons = Lessons(original, data.training, request.minutes) if request.minutes else None
    in_float32, search = request.dtype is None, None
    if request.searches:
        # By default, a language model is to be fast at writing: on one token at a time.
        served = inputs.of_shape(request.shape or ((1, 1) if is_causal_lm(original) else None))
        options: Any = {
            "choices": request.flags.choices,
            "lessons": lessons,
            "in_float32": in_float32,
            "verification": data.held_out,
        }
        task = Task(
            original, new_copy, data.calibration, data.for_trials, served, request.goal, **options
        )
        search = Search(task, trials.announcer())
        rules, model = search.run(request.fidelity)
    else:
        model = training.build(
            new_copy() if lessons else original,
            rules,
            data.calibration,
            lessons=lessons,
            in_float32=in_float32,
            check=partial(_check_rules, request),
        )
    with working("Saving"):
        source.save(model, staging, request.out)
    if isinstance(rules, Recipe):
        rules.save(staging / RECIPE_NAME)
    elif request.recipe is not None and request.recipe.is_file():
        shutil.copyfile(request.recipe, staging / RECIPE_NAME)
    found = (search.trials, search.best) if search else ([], None)
    return _Saved(data.held_out, description, *found)


def _read_data(request: Request, inputs: Inputs) -> tuple[Data, str]:
    """Return the data, and a description of the part that is held out."""
    must_verify = request.searches or request.fidelity is not None
    flag = "--fidelity" if request.fidelity else "--goal size"
    if request.data is None and not must_verify:
        return Data([], [], lambda: iter(())), ""
    if request.data is None and not is_causal_lm(inputs.model):
        raise ValueError(f"{flag} needs typical input to measure on; add --calibration PATH.")
    if request.data is None:
        with working("Sampling from the model"):
            return inputs.written_by_model(request.samples), OWN_SAMPLES
    with working("Reading the data"):
        data = inputs.read(
            request.data,
            request.columns,
            request.samples,
            thorough=must_verify,
            trains=request.minutes > 0,
            searches=request.searches,
        )
    if (must_verify and not data.held_out) or (request.searches and not data.for_trials):
        raise ValueError(
            f"{request.data}: it has too few different examples to keep some back for {flag}; "
            "give more."
        )
    return data, f"held-out examples of {request.data.name}"


def _check_rules(request: Request, compressor: Compressor) -> None:
    """Raise if the rules need training steps, or data that was not given."""
    with located(str(request.recipe)):
        if compressor.needs_calibration and request.data is None:
            raise ValueError("its rules need calibration data; add --calibration PATH")
        for module in compressor.model.modules():
            if isinstance(module, Pruning) and not module.criterion.has_learned(module):
                raise ValueError(
                    f"the criterion '{module.criterion.name}' learns in training, and this command "
                    "does not train masks; use refit, sparsegpt, wanda or magnitude"
                )
