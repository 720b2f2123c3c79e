"""Runs an original model and a compressed one on the same batches."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from ..calibration.batch import tensors_in
from ..model.batches import Forward, call_with_batch
from ..model.modules import unwrap
from ..utils.errors import located
from .metrics import Concordance, Mean, closeness, divergences, new_tally, reference_of
from .outputs import Metric, Outputs, evaluating, outputs_of
from .result import Comparison
from .timing import seconds_in_turns


def compare(
    original: nn.Module,
    compressed: nn.Module,
    batches: Iterable[Any],
    forward: Forward | None = None,
) -> Comparison:
    """Measure how near `compressed` stays to `original`, and how much smaller and faster it is.

    `batches` and `forward` are as for `Compressor.calibrate`, but should hold other data than
    calibration saw. Padding is left out. Both models run in eval mode, and are left as they were.
    The speed-up is that on the largest batch.
    """
    check_batches("compare", batches)
    forward, largest = forward or call_with_batch, list[Any]()

    def noting_the_largest(batch: Any) -> Any:
        largest[:] = [max([*largest, batch], key=_size_of)]
        return batch

    with located("compare"):
        found = compare_outputs(original, compressed, map(noting_the_largest, batches), forward)
    return replace(found, speedup=speedup_over(original, compressed, largest[0], forward))


def speedup_over(baseline: nn.Module, model: nn.Module, batch: Any, forward: Forward) -> float:
    """Return the baseline's time on a batch over the model's.

    Models are timed in pairs, since a third would leave the caches cold for only one of the others.
    """
    with evaluating(baseline, model):
        before, after = seconds_in_turns([partial(forward, m, batch) for m in (baseline, model)])
    return before / after


def compare_outputs(
    original: nn.Module, compressed: nn.Module, batches: Iterable[Any], forward: Forward
) -> Comparison:
    """Return what `compare` does, but with no timing."""
    if unwrap(original) is unwrap(compressed):
        raise ValueError(
            "the two models are the same object, as compress() works in place; "
            "take copy.deepcopy(model) before it"
        )
    tallies: dict[str, Any] = defaultdict(Mean, correlation=Concordance())
    with evaluating(original, compressed):
        for batch in batches:
            expected, found = (outputs_of(m, batch, forward) for m in (original, compressed))
            _add_batch_(tallies, expected, found)
            metric = expected.metric
            del expected, found  # before the next are allocated
    values = {name: tally.value for name, tally in tallies.items() if tally.count}
    if not values:
        raise ValueError("there is nothing to compare on; pass a list or a DataLoader of batches")
    return Comparison(
        values[metric],
        metric,
        tallies[metric].standard_error,
        tallies[metric].count,
        **{name: values.get(name) for name in ("agreement", "kl", "cosine", "correlation")},
        speedup=None,
        original_nbytes=nbytes_of(original),
        compressed_nbytes=nbytes_of(compressed),
    )


class Reference:
    """The original's outputs on some batches, kept for measuring many compressed models."""

    def __init__(self, original: nn.Module, batches: Iterable[Any], forward: Forward) -> None:
        self._forward, self._expected = forward, list[tuple[Any, list[Tensor]]]()
        with evaluating(original):
            for batch in batches:
                matrices, self.metric, _ = _checked(outputs_of(original, batch, forward))
                kept = [reference_of(self.metric, matrix).cpu() for matrix in matrices]
                self._expected.append((batch, kept))

    def fidelity_of(self, compressed: nn.Module) -> Mean | Concordance:
        tally = new_tally(self.metric)
        with evaluating(compressed):
            for batch, expected in self._expected:
                found = outputs_of(compressed, batch, self._forward).matrices
                for pair in zip(expected, found, strict=True):
                    tally.add_(closeness(self.metric, *pair))
        return tally


def check_batches(function: str, batches: Any) -> None:
    if isinstance(batches, Tensor | Mapping | str):
        raise TypeError(
            f"{function}() takes several batches, and found one {type(batches).__name__}; "
            "put it in a list."
        )


def nbytes_of(model: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))


def _add_batch_(tallies: Mapping[str, Any], expected: Outputs, found: Outputs) -> None:
    before, after = ([list(m.shape) for m in o.matrices] for o in (_checked(expected), found))
    if before != after:
        raise ValueError(
            f"the original's outputs have the shapes {before} and the compressed model's {after}; "
            "give the model that it was made from"
        )
    metrics: list[Metric] = ["agreement", "cosine"] if expected.is_guessed else [expected.metric]
    for theirs, ours in zip(expected.matrices, found.matrices, strict=True):
        for metric in metrics:
            tallies[metric].add_(closeness(metric, reference_of(metric, theirs), ours))
        if "agreement" in metrics:
            tallies["kl"].add_(divergences(theirs, ours))


def _checked(expected: Outputs) -> Outputs:
    if not all(matrix.amax(1).isfinite().all() for matrix in expected.matrices):
        raise ValueError(
            "the original's own outputs hold NaN or infinity; check the batches, and that the "
            "model runs in this dtype"
        )
    return expected


def _size_of(batch: Any) -> int:
    values = dict(batch) if isinstance(batch, Mapping) else batch
    return sum(tensor.numel() for tensor in tensors_in(values))
