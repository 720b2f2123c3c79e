"""Takes a model from its rules, through training, to plain or packed layers."""

import os
import warnings
import weakref
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, TypeVar, cast

from torch import Tensor, nn

from . import progress
from .attachment import Attachment, add_parameters, remove_parameters, unwrap_optimizer
from .batches import Forward
from .calibration import calibrate
from .errors import located
from .finishing import check_weights, finalize_ties, pack_ties, training_ties
from .nn import SparseLayer
from .nn.convert import update_fused_paths
from .plan import Assignment, plan
from .pruning import Pruning, count_to_prune
from .quantization import ActivationQuantizer
from .rules import KeepLayers, LayerRule, Rule
from .structure import depth
from .survey import Tie, prefix_of, unwrap, walk
from .undo import undone_on_error
from .watching import FirstStepWatch, GradientWatch

Model = TypeVar("Model", bound=nn.Module)
Rules = Rule | Sequence[Rule | Mapping[str, Any]] | Mapping[str, Any] | str | os.PathLike[str]

# The unfinished compressor of each model and layer. A deep copy of one is free.
GOVERNED: "weakref.WeakKeyDictionary[nn.Module, weakref.ref[Compressor]]" = (
    weakref.WeakKeyDictionary()
)


def compress(model: nn.Module, rules: Rules, *, total_steps: int | None = None) -> "Compressor":
    """Swaps the layers that `rules` select for training layers, in place, and applies step 0.

    `rules` is a list of rules, or a dict or a JSON or YAML file that describes one. A wrong rule
    is a ValueError that leaves the model untouched. Call this before loading a checkpoint, and
    before wrapping the model in DDP.
    """
    return Compressor(model, rules, total_steps=total_steps)


def pack(model: Model) -> Model:
    """Packs, in place, all training layers of a model, however it came by them."""
    for module in model.modules():
        if (compressor := GOVERNED.get(module, lambda: None)()) is not None:
            if compressor._root is not unwrap(model):
                raise ValueError("A compressor governs only part of this; call its pack() first.")
            compressor.pack()
            return model
    if not (ties := training_ties(model, "pack")):
        raise ValueError("The model has no training layers to pack; see compress().")
    pack_ties(model, ties)
    _release(model)
    return model


class Compressor:
    """Advances the schedules of a model's rules. `compress` makes one."""

    def __init__(self, model: nn.Module, rules: Rules, *, total_steps: int | None = None) -> None:
        self.model, self._root = model, unwrap(model)
        self._attachment: Attachment | None = None
        self._stepped_by_hand = False
        self._finished_by: str | None = None
        self._final_progress: tuple[int, int | None] | None = None

        for name, module in walk(model):
            if module in GOVERNED:
                raise ValueError(
                    f"{name or 'the model'}: already has a compressor; give all rules to one "
                    "compress(), finalize() the first, or go on with copy.deepcopy(model)."
                )
        found = _read_rules(rules)
        with undone_on_error(model):
            for rule in found:
                if isinstance(rule, KeepLayers):
                    depth.apply_rule_(self._root, rule)
            self._assignments = plan([r for r in found if isinstance(r, LayerRule)], model)
            step, total_steps = self.steps, self._agreed_total(total_steps)
            values = self._values(self._assignments, step, total_steps)
            _warn_of_lost_zeros(self._assignments, values)

        for assignment in self._assignments:
            assignment.install()
        ties = list({tie.name: tie for a in self._assignments for tie in a.ties}.values())
        for module in (self._root, *(layer for tie in ties for layer in tie.layers)):
            GOVERNED[module] = weakref.ref(self)
        self._first_step_watch = FirstStepWatch(ties)
        self._gradient_watch = GradientWatch(
            dict.fromkeys(m for a in self._assignments if a.rule.reads_weights for m in _owners(a))
        )
        update_fused_paths(model)
        progress.start_tracking(self._root)
        due = [
            (assignment, value)
            for assignment, value in zip(self._assignments, values, strict=True)
            if not step or not assignment.rule.stands_at(_owners(assignment), value)
        ]
        self._apply(due, step, total_steps)

    @property
    def steps(self) -> int:
        """The optimizer steps finished so far, those before a resumed checkpoint included."""
        return self._progress[0]

    @property
    def total_steps(self) -> int | None:
        return self._progress[1]

    @property
    def needs_calibration(self) -> bool:
        """Whether any rule has a use for `calibrate`."""
        has_ranges = any(quantizer.static for quantizer in self._quantizers().values())
        return has_ranges or any(assignment.rule.needs_data for assignment in self._assignments)

    def attach(self, optimizer: Any, *, total_steps: int | None = None) -> Attachment:
        """Advances the schedules after each real step of `optimizer`, until `.remove()`.

        Trainable scores that the optimizer lacks join the parameter group of their weight.
        """
        self._check_unfinished("attach")
        if self._is_attached:
            raise RuntimeError("This compressor is already attached; remove() that handle first.")
        if self._stepped_by_hand:
            raise RuntimeError(
                "This compressor is stepped by hand; use step() or attach(), not both."
            )
        optimizer, total_steps = unwrap_optimizer(optimizer), self._agreed_total(total_steps)
        self._check_total_known(total_steps)
        if total_steps != self.total_steps:
            self._move_to([], self.steps, total_steps, catch_up=True)
        add_parameters(optimizer, self._scores())
        self._attachment = Attachment(optimizer, self._advance)
        return self._attachment

    def step(self) -> None:
        """Counts one finished optimizer step, for loops that do not `attach`."""
        self._check_unfinished("step")
        if self._is_attached:
            raise RuntimeError(
                "The attached optimizer already steps this compressor; use step() or attach(), "
                "not both."
            )
        self._advance()
        self._stepped_by_hand = True

    def calibrate(self, batches: Iterable[Any], forward: Forward | None = None) -> None:
        """Takes the rules that need data to where their schedules stand, and sets static ranges.

        A batch is a tensor, a dict of keywords, or a tuple of the model's inputs and any labels.
        `forward(model, batch)` replaces that call, and returns the model's output. The model runs
        in eval mode. After an error, or an interrupt, it is as it was.
        """
        self._check_unfinished("calibrate")
        step, total_steps = self._progress
        waiting = [a for a in self._assignments if a.rule.needs_data]
        if not self.needs_calibration:
            warnings.warn("None of this compressor's rules needs calibration.", stacklevel=2)
            return
        check_weights([tie for assignment in waiting for tie in assignment.ties])
        due = list(zip(waiting, self._values(waiting, step, total_steps), strict=True))
        calibrate(self.model, due, self._quantizers(), batches, forward, is_untrained=not step)

    def finalize(self, *, shrink: bool = False) -> nn.Module:
        """Writes the effective weights into the parameters, and leaves plain torch layers.

        `shrink` also removes the pruned rows, heads and channels.
        """
        if self._finished_by != "finalize":
            ties, scores, final = (
                self._prepare_to_finish("finalize"),
                self._scores(),
                self._progress,
            )
            finalize_ties(self.model, ties, shrink)
            self._finish("finalize", scores, final)
        return self.model

    def pack(self) -> nn.Module:
        """Shrinks, and replaces dense weights by compressed ones, each in its fastest layout."""
        if self._finished_by != "pack":
            ties, scores, final = self._prepare_to_finish("pack"), self._scores(), self._progress
            pack_ties(self.model, ties)
            self._finish("pack", scores, final)
        return self.model

    def __repr__(self) -> str:
        rules = ", ".join(str(assignment.rule) for assignment in self._assignments)
        state = f"{self._finished_by}() done" if self._finished_by else f"step {self.steps}"
        return f"Compressor([{rules}], {state})"

    @property
    def _progress(self) -> tuple[int, int | None]:
        return self._final_progress or progress.read(self._root)

    @property
    def _is_attached(self) -> bool:
        return self._attachment is not None and self._attachment.active

    def _scores(self) -> list[tuple[str, Tensor, Tensor]]:
        """The name of each of the criteria's parameters, itself, and the weight that it scores."""
        return [
            (name, parameter, layer.weight)
            for a in self._assignments
            for tie, layer in zip(a.ties, _owners(a), strict=True)
            if (transform := getattr(layer, a.rule.slot, None)) is not None
            for name, parameter in transform.named_parameters(prefix_of(tie.name) + a.rule.slot)
        ]

    def _quantizers(self) -> dict[str, ActivationQuantizer]:
        ties = [tie for a in self._assignments if a.rule.acts_on_inputs for tie in a.ties]
        return {t.name: cast(ActivationQuantizer, t.layers[0].activation_quantizer) for t in ties}

    def _advance(self) -> None:
        step, total_steps = self._progress
        self._check_total_known(total_steps)
        self._first_step_watch.check()
        due = [
            a
            for a in self._assignments
            if a.rule.updates_at(a.rule.timeline(total_steps), step + 1)
        ]
        self._move_to(due, step + 1, total_steps, catch_up=progress.was_loaded(self._root))

    def _move_to(
        self, due: list[Assignment], step: int, total_steps: int | None, catch_up: bool
    ) -> None:
        """With `catch_up`, also the rules that a checkpoint has left somewhere else.

        All that can fail comes before the first change.
        """
        asked, is_due = self._assignments if catch_up else due, set(map(id, due))
        updates = [
            (assignment, value)
            for assignment, value in zip(asked, self._values(asked, step, total_steps), strict=True)
            if id(assignment) in is_due or not assignment.rule.stands_at(_owners(assignment), value)
        ]
        check_weights([tie for a, _ in updates if a.rule.reads_weights for tie in a.ties])
        if step != self.steps:
            self._gradient_watch.deliver()
            for quantizer in self._quantizers().values():
                quantizer.commit_()
        self._apply(updates, step, total_steps)

    def _values(self, due: list[Assignment], step: int, total_steps: int | None) -> list[Any]:
        values = []
        for assignment in due:
            with located(str(assignment.rule)):
                values.append(assignment.rule.value(assignment.rule.timeline(total_steps), step))
        return values

    def _apply(self, due: list[tuple[Assignment, Any]], step: int, total_steps: int | None) -> None:
        for assignment, value in due:
            assignment.rule.apply(_owners(assignment), value)
        progress.write(self._root, step, total_steps)

    def _agreed_total(self, given: int | None) -> int | None:
        if given is not None and (
            isinstance(given, bool) or not isinstance(given, Integral) or given < 1
        ):
            raise ValueError(f"total_steps must be a positive whole number, found {given!r}.")
        total = progress.agreed_total(self.total_steps, given and int(given))
        for rule in [assignment.rule for assignment in self._assignments if given]:
            with located(str(rule)):
                end = rule.timeline(total).end
            if total and end > total:
                warnings.warn(
                    f"{rule}: its schedule ends at step {end}, after the last of {total}, so it "
                    "will stop short of its target.",
                    stacklevel=3,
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
        self._check_unfinished(action)
        ties = training_ties(self.model, action)
        present = {layer for tie in ties for layer in tie.layers}
        for assignment in self._assignments:
            if not assignment.rule.has_acted(_owners(assignment)):
                raise ValueError(
                    f"{assignment.rule} has done nothing yet, as it needs data; call "
                    f"calibrate(batches), once its schedule has begun, before {action}()."
                )
        for assignment in self._assignments:
            for doubt in self._doubts(assignment, present):
                warnings.warn(doubt, stacklevel=3)
        return ties

    def _doubts(self, assignment: Assignment, present: set[nn.Module]) -> Iterable[str]:
        rule, layers = assignment.rule, _owners(assignment)
        for tie in assignment.ties:
            if tie.layers[0] not in present:
                yield f"{tie.name} was replaced after compress(), so {rule} has not acted on it."
        if shortfall := rule.shortfall(layers):
            hint = "" if self.steps else " It was never stepped: see attach()."
            if rule.needs_data:
                hint = " It moves only in calibrate(); call that at the end of its schedule."
            yield (
                f"{rule} has not reached its target: after {self.steps} steps it has "
                f"{shortfall}.{hint}"
            )
        prunings = [t for layer in layers if isinstance(t := getattr(layer, rule.slot), Pruning)]
        if self.steps and prunings and not any(p.criterion.has_learned(p) for p in prunings):
            yield (
                f"{rule}: its criterion has learned nothing in {self.steps} steps, so magnitude "
                "chose the masks; attach() the optimizer, and see that gradients reach them."
            )

    def _finish(
        self, action: str, scores: list[tuple[str, Tensor, Tensor]], final: tuple[int, int | None]
    ) -> None:
        if self._attachment is not None:
            self._attachment.remove()
            remove_parameters(self._attachment.optimizer, [score for _, score, _ in scores])
            self._attachment = None
        self._gradient_watch.remove()
        self._finished_by, self._final_progress = action, final
        _release(self.model)


def _release(model: nn.Module) -> None:
    for module in model.modules():
        GOVERNED.pop(module, None)


def _warn_of_lost_zeros(assignments: list[Assignment], values: list[Any]) -> None:
    """For a second round of compression, which would undo the first."""
    for assignment, value in zip(assignments, values, strict=True):
        for tie, transform in zip(assignment.ties, assignment.transforms, strict=True):
            if not isinstance(transform, Pruning) or transform.scope == "global" or value is None:
                break
            if transform.count_pruned() > count_to_prune([transform], value):
                warnings.warn(
                    f"{tie.name}: it has sparsity {transform.sparsity:.3g}, and {assignment.rule} "
                    f"now asks for {value:.3g}, so pruned weights return; give its schedule that "
                    "sparsity as initial.",
                    stacklevel=4,
                )
                return


def _read_rules(rules: Rules) -> list[Rule]:
    if isinstance(rules, Rule):
        return [rules]
    if isinstance(rules, list | tuple) and rules and all(isinstance(r, Rule) for r in rules):
        return list(rules)
    from .recipe import read_recipe  # here, to keep YAML out of the time to import the package

    return read_recipe(rules)


def _owners(assignment: Assignment) -> list[SparseLayer]:
    return [cast(SparseLayer, tie.layers[0]) for tie in assignment.ties]
