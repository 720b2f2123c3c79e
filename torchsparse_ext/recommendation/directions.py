"""Finds the directions in each block's output that move the model's own output.

A classifier reads a few dozen of its hundreds of features. A pruned model cannot imitate them all,
so distillation should spend its weights on those.
"""

from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..calibration.batch import read_batches
from ..calibration.sensitivity import probe_of
from ..least_squares.error_feedback import cholesky, damped
from ..model.batches import first_tensor
from ..model.blocks import find_blocks
from ..nn.kind import kind_of, matrix_of
from ..utils.progress import tracked

_DAMPING = 0.02  # other data may use directions that these batches do not


def sensitive_directions(model: nn.Module, data: Iterable[Any]) -> dict[str, Tensor]:
    """Return a matrix D for each block that returns tokens: an error e there costs |e D|^2.

    D D' is the Gauss-Newton matrix of the block's features, with every example counted alike.
    """
    blocks = {name: model.get_submodule(name) for name in find_blocks(model)}
    widths = {name: _width_of(block) for name, block in blocks.items()}
    generator, grams = torch.Generator().manual_seed(0), dict[str, Tensor]()
    outputs: list[tuple[str, Tensor]] = []

    def record(name: str, block: nn.Module, args: Any, output: Any) -> None:
        tokens = first_tensor(output)
        if tokens is not None and tokens.dim() == 3 and tokens.shape[2] == widths[name]:
            outputs.append((name, tokens.requires_grad_()))

    with ExitStack() as hooks, torch.enable_grad():
        for name, block in blocks.items():
            hooks.enter_context(block.register_forward_hook(partial(record, name)))
        for batch in tracked("Measuring directions", read_batches(model, data, None)):
            outputs.clear()
            if (probe := probe_of(batch.run(), batch.padding, generator)) is None or not outputs:
                continue
            names, tensors = zip(*outputs, strict=True)
            found = torch.autograd.grad(probe.edge, tensors, probe.gradient, allow_unused=True)
            for name, gradient in zip(names, found, strict=True):
                if gradient is not None:
                    examples = F.normalize(gradient.float().flatten(1), eps=1e-30)
                    rows = examples.reshape(-1, gradient.shape[2])
                    grams[name] = rows.T @ rows + grams.get(name, 0)
    usable = {name: gram for name, gram in grams.items() if 0 < gram.trace() < torch.inf}
    return {name: cholesky(damped(gram, _DAMPING)) for name, gram in usable.items()}


def _width_of(block: nn.Module) -> int | None:
    """Return how many features a block's tokens have: as many as its first linear layer reads.

    A block of convolutions has none, as its last dimension may be time.
    """
    for layer in block.modules():
        if (kind := kind_of(layer)) and not (kind.spatial_dims or kind.takes_indices):
            return matrix_of(layer).shape[1]
    return None
