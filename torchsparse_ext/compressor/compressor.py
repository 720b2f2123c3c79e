"""Takes a model from its rules, through training, to plain or packed layers."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from numbers import Integral
from typing import Any, TypeVar, cast

from torch import nn

from .._old_paths import set_renamed_state
from ..calibration import calibrate
from ..calibration.jobs import Jobs
from ..distributed.fsdp import reshard_, resharded
from ..model import step_state
from ..model.batches import Forward
from ..model.load_hooks import start_counting
from ..model.modules import prefix_of, unwrap, walk
from ..model.offload import load_offloaded_
from ..model.rollback import rolled_back_on_error
from ..model.ties import Tie
from ..nn import SparseLayer
from ..nn.convert import update_fused_paths
from ..quantization import ActivationQuantizer
from ..rules import KeepLayers, LayerRule, Rule
from ..utils.errors import located, warn
from ..utils.memory import release_freed_memory
from ..utils.module_attributes import COMPRESSOR_LINK, CompressorLink, compressor_of, has_compressor
from .attachment import Attachment, Score, unwrap_optimizer
from .distributed import check_wrappers, commit_ranges_, join_ranks
from .finishing import check_weights, finalize_ties, pack_ties, training_ties
from .gradient_hooks import GradientHooks
from .meta_device import MetaDeviceStart
from .plan import Assignment, plan
from .warnings import (
    FirstStepChecks,
    finishing_warnings,
    stale_masks,
    unmet_targets,
    warn_of_lost_zeros,
)

Model = TypeVar("Model", bound=nn.Module)
Rules = Rule | Sequence[Rule | Mapping[str, Any]] | Mapping[str, Any] | str | os.PathLike[str]


def compress(model: nn.Module, rules: Rules, *, total_steps: int | None = None) -> "Compressor":
    """Turn the layers that `rules` select into training layers, in place, and apply step 0.

    `rules` is a list of rules, or a dict or a JSON or YAML file that describes one. A wrong rule
    is a ValueError that leaves the model untouched. Call this before loading a checkpoint, and
    before wrapping the model in DDP or FSDP. The model may be on the meta device.
    """
    return Compressor(model, rules, total_steps=total_steps)


def pack(model: Model) -> Model:
    """Pack all training layers of a model in place, with or without a compressor."""
    root = unwrap(model)
    for module in model.modules():
        if (compressor := compressor_of(module)) is not None:
            if compressor._root is not root:
                raise ValueError(
                    "A compressor is training only a part of this model; call its pack() first."
                )
            compressor.pack()
            return model
    with resharded(model):
        if not (ties := training_ties(model, "pack")):
            raise ValueError("The model has no training layers to pack; see compress().")
        for message in (*unmet_targets(ties), *stale_masks(ties)):
            warn(message)
        with rolled_back_on_error(model):
            pack_ties(model, ties)
    release_freed_memory()
    return model


class Compressor:
    """Advances the schedules of a model's rules. `compress` makes one."""

    __setstate__ = set_renamed_state

    def __init__(self, model: nn.Module, rules: Rules, *, total_steps: int | None = None) -> None:
        self.model, self._root = model, unwrap(model)
        self._attachment: Attachment | None = None
        self._stepped_by_hand = False
        self._finished_by: str | None = None
        self._final_progress: tuple[int, int | None] | None = None

        for name, module in walk(model):
            if has_compressor(module):
                raise ValueError(
                    f"{name or 'the model'}: already has a compressor; give all rules to one "
                    "compress(), finalize() the first, or go on with copy.deepcopy(model)."
                )
        with resharded(unwrap(model)):
            self._install(_read_rules(rules), total_steps)

    def _install(self, found: list[Rule], total_steps: int | None) -> None:
        model = self.model
        with rolled_back_on_error(model):
            load_offloaded_(self._root)
            for rule in found:
                if isinstance(rule, KeepLayers):
                    rule.apply_(self._root)
            self._assignments = plan([r for r in found if isinstance(r, LayerRule)], model)
            step, total_steps = self.steps, self._checked_total(total_steps)
            values = [a.value(step, total_steps) for a in self._assignments]
            check_wrappers(model, self._assignments)
            warn_of_lost_zeros(self._assignments, values)

        for assignment in self._assignments:
            assignment.install()
        ties = list({tie.name: tie for a in self._assignments for tie in a.ties}.values())
        self._first_step_checks = FirstStepChecks(ties)
        self._gradient_hooks = GradientHooks(
            dict.fromkeys(m for a in self._assignments if a.rule.reads_weights for m in a.owners)
        )
        update_fused_paths(model)
        start_counting(self._root)
        self._meta_start = MetaDeviceStart(self._root, ties, self._catch_up)
        for module in (self._root, *(layer for tie in ties for layer in tie.layers)):
            vars(module)[COMPRESSOR_LINK] = CompressorLink(self)
        due = [
            (assignment, value)
            for assignment, value in zip(self._assignments, values, strict=True)
            if not (self._meta_start.is_waiting and assignment.rule.reads_weights)
            and (not step or not assignment.rule.stands_at(assignment.owners, value))
        ]
        self._apply(due, step, total_steps)
        join_ranks(model, needs_exchange=self.needs_calibration or bool(self._scores()))

    @property
    def steps(self) -> int:
        """The optimizer steps finished so far, those before a resumed checkpoint included."""
        return self._progress[0]

    @property
    def total_steps(self) -> int | None:
        return self._progress[1]

    @property
    def needs_calibration(self) -> bool:
        """Whether any rule needs data from `calibrate`, or has a static range for it to set."""
        has_ranges = any(quantizer.static for quantizer in self._quantizers().values())
        return has_ranges or any(assignment.rule.needs_data for assignment in self._assignments)

    def attach(self, optimizer: Any, *, total_steps: int | None = None) -> Attachment:
        """Advance the schedules after each real step of `optimizer`, until `.remove()`.

        Trainable scores that no optimizer has join the parameter group of their weight.
        """
        self._check_unfinished("attach")
        if self._is_attached:
            raise RuntimeError("This compressor is already attached; remove() that handle first.")
        if self._stepped_by_hand:
            raise RuntimeError(
                "This compressor is stepped by hand; use step() or attach(), not both."
            )
        optimizer, total_steps = unwrap_optimizer(optimizer), self._checked_total(total_steps)
        self._check_total_known(total_steps)
        if self._meta_start.is_waiting:
            step_state.write(self._root, self.steps, total_steps)
        elif total_steps != self.total_steps:
            self._move_to([], self.steps, total_steps, catch_up=True)
        step_state.prepare_for_steps(self._root)
        self._attachment = Attachment(optimizer, self._advance, self._scores())
        return self._attachment

    def step(self) -> None:
        """Count one finished optimizer step, for loops that do not `attach`."""
        self._check_unfinished("step")
        if self._is_attached:
            raise RuntimeError(
                "The attached optimizer already steps this compressor; use step() or attach(), "
                "not both."
            )
        self._advance()
        self._stepped_by_hand = True

    def calibrate(self, batches: Iterable[Any], forward: Forward | None = None) -> None:
        """Apply the rules that need data, at the current step, and set static activation ranges.

        A batch is a tensor, a dict of keywords, or a tuple of the model's inputs and any labels.
        `forward(model, batch)` replaces that call, and returns the model's output. The model runs
        in eval mode. An error or an interrupt leaves it unchanged.

        Once the model is wrapped in DDP or sharded, all ranks call this, each with its own batches.
        """
        self._check_unfinished("calibrate")
        self._make_weights_ready("calibrate")
        step, total_steps = self._progress
        waiting = [a for a in self._assignments if a.rule.needs_data]
        if not self.needs_calibration:
            warn("None of this compressor's rules needs calibration.")
            return
        check_weights([tie for assignment in waiting for tie in assignment.ties])
        jobs, quantizers = Jobs(self.model), self._quantizers()
        for a in waiting:
            value = a.value(step, total_steps)
            for tie in () if a.rule.stands_at(a.owners, value) else a.ties:
                a.rule.add_jobs(jobs, tie.layers, value)
        calibrate(self.model, [*jobs.values()], quantizers, batches, forward, is_untrained=not step)

    def finalize(self, *, shrink: bool = False) -> nn.Module:
        """Write the effective weights into the parameters, and leave plain torch layers.

        `shrink` also removes the pruned rows, heads and channels. A sharded model stays sharded,
        unless it shrinks.
        """
        return self._finish("finalize", partial(finalize_ties, shrink=shrink))

    def pack(self) -> nn.Module:
        """Shrink the model, and replace its dense weights by compressed ones.

        A sharded model ends whole on every rank.
        """
        return self._finish("pack", pack_ties)

    def __repr__(self) -> str:
        rules = ", ".join(str(assignment.rule) for assignment in self._assignments)
        state = f"{self._finished_by}() done" if self._finished_by else f"step {self.steps}"
        return f"Compressor([{rules}], {state})"

    @property
    def _progress(self) -> tuple[int, int | None]:
        return self._final_progress or step_state.read(self._root)

    @property
    def _is_attached(self) -> bool:
        return self._attachment is not None and self._attachment.active

    def _scores(self) -> list[Score]:
        """Return (name, parameter, the weight that it scores) for each parameter of a criterion."""
        return [
            (name, parameter, layer.weight)
            for a in self._assignments
            for tie, layer in zip(a.ties, a.owners, strict=True)
            if (transform := getattr(layer, a.rule.slot, None)) is not None
            for name, parameter in transform.named_parameters(prefix_of(tie.name) + a.rule.slot)
        ]

    def _quantizers(self) -> dict[str, ActivationQuantizer]:
        ties = [tie for a in self._assignments if a.rule.acts_on_inputs for tie in a.ties]
        return {t.name: cast(ActivationQuantizer, t.layers[0].activation_quantizer) for t in ties}

    def _make_weights_ready(self, action: str) -> None:
        """Reshard what FSDP has gathered, and make any masks that waited for a meta model."""
        if any(layer.is_gathered for a in self._assignments for layer in a.owners):
            reshard_(self.model)
        self._meta_start.start_now(action)

    def _on_new_weight(self, layer: SparseLayer) -> None:
        """Move hooks to a weight that a load, a move or sharding has put on `layer`."""
        self._gradient_hooks.move_to_new_weight(layer)
        self._meta_start.keep_hook_first()

    def _catch_up(self) -> None:
        """Bring every rule to its value for the current step."""
        self._move_to([], *self._progress, catch_up=True)

    def _advance(self) -> None:
        self._make_weights_ready("step")
        step, total_steps = step_state.read_in_a_step(self._root)
        self._check_total_known(total_steps)
        self._first_step_checks.check()
        step, was_loaded = step + 1, step_state.state_of(self._root).was_loaded
        due = [
            a for a in self._assignments if a.rule.updates_at(a.rule.timeline(total_steps), step)
        ]
        self._move_to(due, step, total_steps, catch_up=was_loaded, is_new_step=True)

    def _move_to(
        self,
        due: list[Assignment],
        step: int,
        total_steps: int | None,
        catch_up: bool,
        is_new_step: bool = False,
    ) -> None:
        """Apply the `due` rules at `step`; with `catch_up`, also any that are off their schedule.

        Every check comes before the first change.
        """
        is_due = set(due)
        values = [(a, a.value(step, total_steps)) for a in (self._assignments if catch_up else due)]
        updates = [(a, v) for a, v in values if a in is_due or not a.rule.stands_at(a.owners, v)]
        check_weights([tie for a, _ in updates if a.rule.reads_weights for tie in a.ties])
        if is_new_step:
            self._gradient_hooks.deliver()
            commit_ranges_(
                [m for a in self._assignments if a.rule.acts_on_inputs for m in a.owners]
            )
        self._apply(updates, step, total_steps)

    def _apply(self, due: list[tuple[Assignment, Any]], step: int, total_steps: int | None) -> None:
        for assignment, value in due:
            assignment.rule.apply(assignment.owners, value)
        step_state.write(self._root, step, total_steps)

    def _checked_total(self, given: int | None) -> int | None:
        """Return `total_steps`, given or resumed, and warn of schedules that end after it."""
        if given is not None and (
            isinstance(given, bool) or not isinstance(given, Integral) or given < 1
        ):
            raise ValueError(f"total_steps must be a positive whole number, found {given!r}.")
        total = step_state.agreed_total(self.total_steps, given and int(given))
        for rule in [assignment.rule for assignment in self._assignments if given]:
            with located(str(rule)):
                end = rule.timeline(total).end
            if total and end > total:
                warn(
                    f"{rule}: its schedule ends at step {end}, after the last of {total}, so it "
                    "will stop short of its target."
                )
        return total

    def _check_total_known(self, total_steps: int | None) -> None:
        for rule in (assignment.rule for assignment in self._assignments):
            if total_steps is None and rule.needs_total_steps:
                raise ValueError(
                    f"{rule}: its schedule is in shares of total_steps, which is unknown; "
                    "pass total_steps to compress() or attach()."
                )

    def _check_unfinished(self, action: str) -> None:
        if self._finished_by:
            raise RuntimeError(
                f"Cannot {action}() after {self._finished_by}(); call compress() again for that."
            )

    def _prepare_to_finish(self, action: str) -> list[Tie]:
        ties = training_ties(self.model, action)
        present = {layer for tie in ties for layer in tie.layers}
        for assignment in self._assignments:
            if not assignment.rule.has_acted(assignment.owners):
                if assignment.rule.needs_total_steps:
                    self._check_total_known(self.total_steps)
                raise ValueError(
                    f"{assignment.rule} has done nothing yet, as it needs data; call "
                    f"calibrate(batches), once its schedule has begun, before {action}()."
                )
        for assignment in self._assignments:
            for message in finishing_warnings(assignment, present, self.steps):
                warn(message)
        for message in () if self.steps else stale_masks(ties):
            warn(message)
        return ties

    def _finish(self, action: str, convert: Callable[[nn.Module, list[Tie]], None]) -> nn.Module:
        if self._finished_by != action:
            self._check_unfinished(action)
            self._make_weights_ready(action)
            with resharded(self.model):
                ties, final = self._prepare_to_finish(action), self._progress
                if self._attachment is not None:
                    self._attachment.scores = self._scores()
                with rolled_back_on_error(self.model, self):
                    convert(self.model, ties)
                    self._finished_by, self._final_progress = action, final
        if self._attachment is not None:
            self._attachment.remove()
            self._attachment.take_scores_back()
            self._attachment = None
        self._gradient_hooks.remove()
        release_freed_memory()
        return self.model


def _read_rules(rules: Rules) -> list[Rule]:
    if isinstance(rules, Rule):
        return [rules]
    if isinstance(rules, list | tuple) and rules and all(isinstance(r, Rule) for r in rules):
        return list(rules)
    from ..rules.recipe import read_recipe  # only now, as YAML is slow to import

    return read_recipe(rules)
