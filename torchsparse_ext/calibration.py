"""Runs a model on sample batches, for whatever needs to see data."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from .quantization import ActivationQuantizer

Forward = Callable[[nn.Module, Any], Any]


def call_with_batch(model: nn.Module, batch: Any) -> Any:
    """A dict gives keyword arguments, and a tuple or a list positional ones."""
    if isinstance(batch, Mapping):
        return model(**batch)
    return model(*batch) if isinstance(batch, tuple | list) else model(batch)


def calibrate_ranges(
    model: nn.Module,
    quantizers: Sequence[ActivationQuantizer],
    batches: Iterable[Any],
    forward: Forward,
) -> None:
    """Sets each static range to the extremes of its inputs, with no input rounded meanwhile."""
    modes = [(module, module.training) for module in model.modules()]
    saved = [{k: v.clone() for k, v in quantizer.state_dict().items()} for quantizer in quantizers]
    try:
        for quantizer in quantizers:
            quantizer.forget_range_()
            quantizer.is_calibrating = True
        model.eval()
        count = 0
        with torch.no_grad():
            for batch in batches:
                forward(model, batch)
                count += 1
        if not count:
            raise ValueError("calibrate() got no batches; pass a list or a DataLoader with some.")
        for quantizer in quantizers:
            quantizer.commit_()
    except BaseException:
        for quantizer, state in zip(quantizers, saved, strict=True):
            quantizer.load_state_dict(state)
        raise
    finally:
        for quantizer in quantizers:
            quantizer.is_calibrating = False
        for module, training in modes:
            module.training = training
