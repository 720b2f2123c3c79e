"""Divides one sparsity among layers, for a calibrated criterion under global scope."""

import statistics
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..ops._topk_mask import topk_mask, topk_mask_preferring
from ..pruning import Pruning
from ..utils.paging import will_use
from .jobs import Job
from .sensitivity import Sensitivity

SENSITIVITY_EXPONENT = 0.6  # below 1: sensitivity describes small errors, and these are large
_LEAST_SHARE = 1 / 8  # every layer keeps at least this share of the overall density


def global_pools(jobs: Sequence[Job]) -> list[dict[Pruning, Job]]:
    """Return the groups of masks that are ranked together, each mask with its job."""
    pools: dict[int, dict[Pruning, Job]] = {}
    for job in jobs:
        for pruning, sparsity in job.sparsities.items():
            is_free = pruning.scope == "global" and sparsity != pruning.pattern.full_sparsity
            if is_free and pruning in job.owner.prunings():
                pools.setdefault(pruning.pool, {})[pruning] = job
    return list(pools.values())


def allocate_(pool: dict[Pruning, Job], sensitivity: Sensitivity) -> None:
    """Set each layer's sparsity, by ranking all units on the cost of pruning each alone."""
    sparsity = next(job.sparsities[pruning] for pruning, job in pool.items())
    costs = _costs(list(pool.values()), sensitivity)
    scores, kept = [], []
    for pruning, cost in zip(pool, costs, strict=True):
        units, present = pruning.ranked_units(cost)
        assert present is not None
        least = int(units.numel() * (1 - sparsity) * _LEAST_SHARE)
        scores.append(units.masked_fill(topk_mask(units, least), torch.inf).flatten().cpu())
        kept.append(present.flatten().cpu())
    sizes = [len(part) for part in scores]
    count = sum(sizes) - round(sparsity * sum(sizes))
    chosen = topk_mask_preferring(torch.cat(scores), count, None, torch.cat(kept))
    for (pruning, job), share in zip(pool.items(), chosen.split(sizes), strict=True):
        job.sparsities[pruning] = 1 - int(share.count_nonzero()) / len(share)


def _costs(jobs: Sequence[Job], sensitivity: Sensitivity) -> Iterator[Tensor]:
    """Yield each weight's pruning cost. An unmeasured layer gets the median sensitivity."""
    weights = {job: sensitivity.of_layer(job.measured_layer) for job in jobs}
    typical = statistics.median([weight for weight in weights.values() if weight] or [1.0])
    for job in jobs:
        will_use(job.owner)
        layer, cost = job.measured_layer, job.masked_weight().square_()
        if (variance := sensitivity.input_variances.get(layer)) is not None:
            cost *= variance
        if (outputs := sensitivity.of_outputs(layer)) is not None:
            cost *= outputs[:, None]
        yield cost.mul_(((weights[job] or typical) / typical) ** SENSITIVITY_EXPONENT)
