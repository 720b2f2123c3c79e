"""A stack of experts that is a module of its own, called with each expert's count of tokens.

JetMoE and Aria each define such a class. It is recognized by its form, and checked on a probe.
"""

import inspect
from typing import Any, ClassVar

import torch
from torch import nn

from ..kind import KINDS, Kind
from .experts import ExpertsKind


@KINDS.register
class GroupedLinearKind(ExpertsKind):
    name = "grouped_linear"
    outputs_attribute: ClassVar[str] = "output_size"

    @classmethod
    def matches(cls, base: type, module: Any) -> bool:
        if "Experts" not in base.__name__ or "forward" not in vars(base):
            return False
        has_form = "weight" in module._parameters or "weight" in module._buffers  # if packed
        takes_counts = len(inspect.signature(vars(base)["forward"]).parameters) == 3
        return has_form and takes_counts and cls.outputs_attribute in vars(module)

    def training_class(self, layer: nn.Module) -> Any:
        return None


@KINDS.register
class TransposedGroupedLinearKind(GroupedLinearKind):
    name, swaps_sides, outputs_attribute = "transposed_grouped_linear", True, "out_features"


@torch.no_grad()
def why_grouped_linear_differs(layer: Any, kind: Kind) -> str | None:
    """Return how a plain layer of these kinds differs from its experts' products, if it does."""
    weight, name = layer.weight, type(layer).__name__
    if weight.is_meta:
        return None
    try:
        counts = torch.arange(len(weight), device="cpu").eq(len(weight) - 1) + 1
        shape = (len(weight) + 1, kind.to_matrix(weight).shape[1])
        x = torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu").to(weight)
        given = counts if isinstance(kind, TransposedGroupedLinearKind) else counts.tolist()
        expected = type(layer).forward(layer, x, given).cpu().double()  # MPS has no float64
        gap = (kind.compute(layer, weight, None, x, counts).cpu().double() - expected).norm()
    except Exception as error:  # it may take other arguments
        return f"{name}.forward() failed on a probe ({type(error).__name__}: {error})"
    is_same = gap <= 8 * torch.finfo(weight.dtype).eps * expected.norm()
    return None if is_same else f"{name}.forward() computes more than its experts' products"
