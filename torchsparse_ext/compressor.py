"""Takes a model from its rules, through training, to plain or packed layers."""

import os
import warnings
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, cast
from weakref import WeakSet

from torch import nn

from . import progress
from .attachment import Attachment, unwrap_optimizer
from .errors import located
from .memory import release_freed_memory
from .nn import SparseLayer
from .nn.convert import add_transform, make_packed, make_plain, update_fused_paths
from .nn.packed import pack_weight
from .nn.sparse import check_finite
from .plan import Assignment, plan
from .rules import Rule
from .survey import Tie, survey, unwrap, walk

Rules = Rule | Sequence[Rule | Mapping[str, Any]] | Mapping[str, Any] | str | os.PathLike[str]

# Models and layers that an unfinished compressor governs. A deep copy of one is free.
GOVERNED: WeakSet[nn.Module] = WeakSet()


def compress(model: nn.Module, rules: Rules, *, total_steps: int | None = None) -> "Compressor":
    """Swaps the layers that `rules` select for training layers, in place, and applies step 0.

    `rules` is a list of rules, or a dict or a JSON or YAML file that describes one. A wrong rule
    is a ValueError that leaves the model untouched. Call this before loading a checkpoint, and
    before wrapping the model in DDP.
    """
    return Compressor(model, rules, total_steps=total_steps)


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
                    "compress(), or finalize() the first."
                )
        self._assignments = plan(_read_rules(rules), survey(model))
        self._unwatched = {tie.name: tie for a in self._assignments for tie in a.ties}
        step, total_steps = self.steps, self._agreed_total(total_steps)
        values = self._values(self._assignments, step, total_steps)

        for assignment in self._assignments:
            for tie, transform in zip(assignment.ties, assignment.transforms, strict=True):
                add_transform(tie.layers, assignment.rule.slot, transform)
                GOVERNED.update(tie.layers)
        GOVERNED.add(self._root)
        update_fused_paths(model)
        progress.start_tracking(self._root)
        self._apply(self._assignments, values, step, total_steps)

    @property
    def steps(self) -> int:
        """The optimizer steps finished so far, those before a resumed checkpoint included."""
        return self._progress[0]

    @property
    def total_steps(self) -> int | None:
        return self._progress[1]

    def attach(self, optimizer: Any, *, total_steps: int | None = None) -> Attachment:
        """Advances the schedules after each real step of `optimizer`, until `.remove()`."""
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
            self._move_to(self._assignments, self.steps, total_steps)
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

    def finalize(self, *, shrink: bool = False) -> nn.Module:
        """Writes the effective weights into the parameters, and leaves plain torch layers.

        `shrink` also removes whatever a structured pattern has pruned whole.
        """
        if self._finished_by != "finalize":
            for tie in self._prepare_to_finish("finalize"):
                make_plain(cast(list[SparseLayer], tie.layers))
            self._finish("finalize")
        return self.model

    def pack(self) -> nn.Module:
        """Replaces the dense weights by compressed ones, each in its fastest layout."""
        if self._finished_by != "pack":
            ties = self._prepare_to_finish("pack")
            for tie, packed in [(tie, pack_weight(tie.layers[0])) for tie in ties]:
                make_packed(tie.layers, *packed)
            self._finish("pack")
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

    def _advance(self) -> None:
        step, total_steps = self._progress
        self._check_total_known(total_steps)
        self._watch_for_bypass()
        due = [a for a in self._assignments if a.rule.timeline(total_steps).updates_at(step + 1)]
        self._move_to(due, step + 1, total_steps)

    def _move_to(self, due: list[Assignment], step: int, total_steps: int | None) -> None:
        """All that can fail comes before the first change."""
        values = self._values(due, step, total_steps)
        _check_weights([tie for a in due if a.rule.reads_weights for tie in a.ties])
        self._apply(due, values, step, total_steps)

    def _values(self, due: list[Assignment], step: int, total_steps: int | None) -> list[Any]:
        values = []
        for assignment in due:
            with located(str(assignment.rule)):
                values.append(assignment.rule.value(assignment.rule.timeline(total_steps), step))
        return values

    def _apply(
        self, due: list[Assignment], values: list[Any], step: int, total_steps: int | None
    ) -> None:
        for assignment, value in zip(due, values, strict=True):
            assignment.rule.apply(_owners(assignment), value)
        progress.write(self._root, step, total_steps)

    def _watch_for_bypass(self) -> None:
        """A layer that never ran, yet has gradients under its mask, is read by another module."""
        for name, tie in list(self._unwatched.items()):
            layers = cast(list[SparseLayer], tie.layers)
            pruning, grad = layers[0].pruning, layers[0].weight.grad
            if pruning is None or any(layer.was_called for layer in layers):
                del self._unwatched[name]
            elif pruning.sparsity > 0 and grad is not None:
                del self._unwatched[name]
                if grad.to_dense()[~layers[0].mask].any():
                    layers[0].is_bypassed = True
                    warnings.warn(
                        f"{name}: another module computes with its raw weight, so training does "
                        "not see its mask; call the layer there, or use its effective_weight().",
                        stacklevel=2,
                    )

    def _agreed_total(self, given: int | None) -> int | None:
        if given is not None and (
            isinstance(given, bool) or not isinstance(given, Integral) or given < 1
        ):
            raise ValueError(f"total_steps must be a positive whole number, found {given!r}.")
        return progress.agreed_total(self.total_steps, given and int(given))

    def _check_total_known(self, total_steps: int | None) -> None:
        for rule in (assignment.rule for assignment in self._assignments):
            if total_steps is None and rule.schedule and rule.schedule.needs_total_steps:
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
        ties = [tie for tie in survey(self.model) if isinstance(tie.layers[0], SparseLayer)]
        for tie in ties:
            if tie.obstacle:
                raise ValueError(f"{tie.name}: cannot {action}(), as {tie.obstacle}.")
        _check_weights(ties)
        for assignment in self._assignments:
            if shortfall := assignment.rule.shortfall(_owners(assignment)):
                hint = "" if self.steps else " It was never stepped: see attach()."
                warnings.warn(
                    f"{assignment.rule} has not reached its target: after {self.steps} steps it "
                    f"has {shortfall}.{hint}",
                    stacklevel=3,
                )
        return ties

    def _finish(self, action: str) -> None:
        if self._attachment is not None:
            self._attachment.remove()
        self._finished_by, self._final_progress = action, self._progress
        progress.stop_tracking(self._root)
        update_fused_paths(self.model)
        GOVERNED.difference_update(self.model.modules())
        for assignment in self._assignments:
            assignment.transforms.clear()  # the last references to the masks
        release_freed_memory()


def _read_rules(rules: Rules) -> list[Rule]:
    if isinstance(rules, Rule):
        return [rules]
    if isinstance(rules, list | tuple) and rules and all(isinstance(r, Rule) for r in rules):
        return list(rules)
    from .recipe import read_recipe  # here, to keep YAML out of the time to import the package

    return read_recipe(rules)


def _owners(assignment: Assignment) -> list[SparseLayer]:
    return [cast(SparseLayer, tie.layers[0]) for tie in assignment.ties]


def _check_weights(ties: list[Tie]) -> None:
    for tie in ties:
        with located(tie.name):
            check_finite(cast(SparseLayer, tie.layers[0]).weight)
