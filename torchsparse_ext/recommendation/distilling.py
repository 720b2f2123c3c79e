"""Trains a compressed model to imitate the original, for a given time."""

import itertools
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from ..calibration.batch import read_batches
from ..comparison.outputs import evaluating, outputs_of
from ..distillation import Distillation
from ..model.batches import call_with_batch, to_device_of
from ..nn import SparseLayer
from ..utils.progress import timed
from .master_weights import MasterWeights
from .roles import takes_indices

_WARM_UP = 0.05  # of the time
_FEW_CLASSES = 32  # up to this many, the teacher is so sure that its logits need softening
_BATCHES_FOR_STATISTICS = 4


class Lessons(NamedTuple):
    """What distillation needs."""

    teacher: nn.Module
    batches: Callable[[], Iterator[Mapping[str, Tensor]]]  # an endless stream of keyword arguments
    minutes: float


def distil_(
    student: nn.Module,
    trained: Collection[SparseLayer],
    lessons: Lessons,
    directions: Mapping[str, Tensor],
    rate: float,
) -> None:
    """Train at a rate that rises and falls with the clock. Eval mode keeps dropout off.

    Of the compressed weights, only those in `trained` change. `directions` are the original's, from
    `sensitive_directions`.
    """
    batches, seconds = lessons.batches(), 60 * lessons.minutes
    first = list(itertools.islice(batches, _BATCHES_FOR_STATISTICS))
    loss_of = _loss(student.eval(), lessons.teacher, first[0], directions)
    chosen = set(trained)
    for layer in student.modules():
        if takes_indices(layer) or (isinstance(layer, SparseLayer) and layer not in chosen):
            cast(Tensor, layer.weight).requires_grad_(False)
    masters = MasterWeights(student, trained, read_batches(student, first, None))
    optimizer = torch.optim.Adam(masters.tensors, rate, fused=True)
    for elapsed in timed("Distilling", seconds):
        began = time.monotonic()
        with torch.enable_grad():
            masters.take_gradients_(loss_of(**to_device_of(student, next(batches))))
        if not nn.utils.clip_grad_norm_(masters.tensors, 1.0).isfinite():
            continue
        share = min(1.0, (elapsed + (time.monotonic() - began) / 2) / seconds)
        optimizer.param_groups[0]["lr"] = rate * min(share / _WARM_UP, 1 - share)
        optimizer.step()
        masters.update_model_()


class _DirectedDistillation(Distillation):
    """Counts an error in a block's output as far as its direction moves the model's output."""

    def __init__(
        self, directions: Mapping[str, Tensor], *models: nn.Module, **options: Any
    ) -> None:
        super().__init__(*models, **options)
        self._directions = directions
        if not self.logits_weight:  # the model's own output is then a hidden state too
            self._pairs[""] = ""

    def _hidden_error(self, name: str, student: Tensor, teacher: Tensor, tokens: Any) -> Tensor:
        if (directions := self._directions.get(name)) is None:
            return super()._hidden_error(name, student, teacher, tokens)
        # What all tokens share says nothing of how large an error is. Padding may be zeros here.
        is_token = teacher.any(1, keepdim=True)
        spread = (teacher - teacher.sum(0) / tokens) * is_token
        spread = torch.where(spread.any(), spread, teacher)
        error, size = ((t @ directions).square().sum() for t in (student - teacher, spread))
        return error / size.clamp(min=1e-30)


def _loss(
    student: nn.Module, teacher: nn.Module, batch: Any, directions: Mapping[str, Tensor]
) -> Distillation:
    with evaluating(teacher):
        outputs = outputs_of(teacher, batch, call_with_batch)
    options: dict[str, float] = {"temperature": 1.0}
    if outputs.metric == "cosine":
        options = {"logits_weight": 0}
    elif outputs.matrices[0].shape[1] <= _FEW_CLASSES:  # then the logits hold little to learn from
        options = {"temperature": 8.0, "hidden_weight": 20}
    return _DirectedDistillation(directions, student, teacher, **options)
