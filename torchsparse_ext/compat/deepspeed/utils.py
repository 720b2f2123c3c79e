"""`deepspeed.compression.utils`: autograd functions with straight-through gradients."""

import math
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from ...ops._deepspeed_fake_quantize import Scheme, round_groups
from .._base_classes import binary_topk
from .._checks import require

__all__ = ["AsymQuantizer", "BinaryQuantizer", "SymQuantizer", "TernaryQuantizer", "TopKBinarizer"]


def count_kept(ratio: float, total: int) -> int:
    """Return how many units are kept, rounded up in floats as in DeepSpeed: 0.07 of 100 is 8."""
    return math.ceil(ratio * total)


class TopKBinarizer(torch.autograd.Function):
    """`apply(inputs, threshold, sigmoid)` gives 1 for the top share `threshold`, and else 0."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, threshold: Any, sigmoid: bool = False) -> Tensor:
        ratio = float(torch.sigmoid(threshold) if sigmoid else threshold)
        require(0 <= ratio <= 1, f"TopKBinarizer: threshold must be from 0 to 1, found {ratio}.")
        mask = binary_topk(inputs, count_kept(ratio, inputs.numel()))
        ctx.save_for_backward(*((mask, threshold) if sigmoid else ()))
        return mask

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        if not (saved := ctx.saved_tensors):
            return grad, None, None
        return grad, (grad * saved[0]).sum().reshape(saved[1].shape), None


def _quantize(scheme: Scheme, x: Tensor, bits: int, low: Any, high: Any, groups: int) -> Tensor:
    where = f"The {scheme} quantizer"
    if scheme.endswith("symmetric"):
        require(bits >= 1, f"{where} needs 1 bit or more, found {bits}.")
    if low is not None or high is not None:
        require(scheme.endswith("symmetric"), f"{where} takes no range.")
        require(low is not None and high is not None, f"{where} needs both ends of a range.")
        require(groups == 1, f"{where} takes a range for one group only, found {groups}.")
    require(
        groups > 0 and x.numel() % groups == 0,
        f"{where} cannot split {x.numel()} values into {groups} equal groups.",
    )
    if x.numel() == 0:
        return x.clone()
    as_tensor = partial(torch.as_tensor, device=x.device)
    bounds = None if low is None else (as_tensor(low), as_tensor(high))
    return round_groups(x, scheme, bits, groups, bounds)[0].clone()


def _forward_for(scheme: Scheme) -> Any:
    def forward(
        ctx: Any,
        input: Tensor,
        num_bits: int,
        min_value: Tensor | None = None,
        max_value: Tensor | None = None,
        num_groups: int = 1,
    ) -> Tensor:
        return _quantize(scheme, input, num_bits, min_value, max_value, num_groups)

    return staticmethod(forward)


class _Quantizer(torch.autograd.Function):
    """Call it as `apply(input, num_bits, min_value=None, max_value=None, num_groups=1)`."""

    forward: ClassVar[Any]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, None, None, None, None


class SymQuantizer(_Quantizer):
    forward = _forward_for("symmetric")


class AsymQuantizer(_Quantizer):
    forward = _forward_for("asymmetric")


class TernaryQuantizer(_Quantizer):
    forward = _forward_for("ternary")


class BinaryQuantizer(_Quantizer):
    forward = _forward_for("binary")
