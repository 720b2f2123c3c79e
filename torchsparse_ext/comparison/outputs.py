"""Turns what a model returns into matrices, with a row for each answer, vector or score."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from ..calibration.batch import Batch
from ..model.batches import Forward, Padding, first_tensor, logits_in
from ..model.modules import is_pretrained, unwrap
from ..model.rollback import restoring
from ..nn.kind import kind_of

# Logits are compared by their top answer, vectors by their direction, and scores by their value.
Metric = Literal["agreement", "cosine", "correlation"]


class Outputs(NamedTuple):
    """A model's outputs on one batch, without padding."""

    matrices: list[Tensor]
    metric: Metric
    is_guessed: bool  # the model returned a bare tensor, which may hold logits or vectors


@contextmanager
def evaluating(*models: nn.Module) -> Iterator[None]:
    """Put the models in eval mode and turn gradients off, for the length of the context."""
    modules = [module for model in models for module in model.modules()]
    with restoring(modules, "training"), torch.no_grad():
        for model in models:
            model.eval()
        yield


def outputs_of(model: nn.Module, data: Any, forward: Forward) -> Outputs:
    """Run the model on one batch."""
    model, returned = unwrap(model), []
    batch = Batch(model, {}, data, forward)
    with model.register_forward_hook(lambda _, __, output: returned.append(output)):
        output = batch.run()
    if hasattr(output, "logits") and not isinstance(output, Mapping):
        output = {"logits": output.logits}
    is_named = isinstance(output, Mapping)
    if is_named and "start_logits" in output:  # each row ranks the positions of one sequence
        return Outputs(
            [_masked(logits, batch.padding) for logits in logits_in(output)], "agreement", False
        )
    logits = logits_in(output) if is_named else []
    matrices = [_rows(tensor, batch.padding) for tensor in logits or _other_tensors(output)]
    if (width := matrices[0].shape[1]) == 1:
        return Outputs(matrices[:1], "correlation", False)
    is_logits = bool(logits) if is_named else _ends_in_logits(model, returned, width)
    return Outputs(matrices, "agreement" if is_logits else "cosine", not is_named)


def _other_tensors(output: Any) -> list[Tensor]:
    """Return the embeddings that the output names, as CLIP's does, or else its first tensor."""
    named = output.items() if isinstance(output, Mapping) else ()
    if found := [
        tensor for key, tensor in named if key.endswith(("_embeds", "sentence_embedding"))
    ]:
        return found
    if (first := first_tensor(output)) is None:
        raise ValueError(
            f"the model returns a {type(output).__name__} with no logits, embeddings or scores in "
            "it; pass forward=, a function of the model and a batch that returns them"
        )
    return [first]


def _rows(tensor: Tensor, padding: Padding) -> Tensor:
    if tensor.dim() == 1:
        return tensor[:, None]
    if tensor.dim() == 4:  # a map of classes or features, with its channels first
        return tensor.movedim(1, -1).flatten(0, -2)
    return padding.tokens("logits", tensor)


def _masked(logits: Tensor, padding: Padding) -> Tensor:
    if padding.target is None or padding.target.shape != logits.shape:
        return logits
    return logits.masked_fill(padding.target.to(logits.device) == 0, -torch.inf)


def _ends_in_logits(model: Any, returned: list[Any], width: int) -> bool:
    """Return whether a bare tensor of this width is likely to hold logits, and not vectors."""
    if returned and isinstance(returned[-1], Mapping):  # `forward` took the tensor out of it
        return any(logits.shape[-1] == width for logits in logits_in(returned[-1]))
    if is_pretrained(model) and model.base_model is model:
        return False
    holders = (m for m in reversed(list(model.modules())) if kind_of(m) or m._parameters)
    return (last := next(holders, None)) is not None and kind_of(last) is not None
