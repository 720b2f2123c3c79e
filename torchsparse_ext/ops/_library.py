"""Declares ops in the `torchsparse_ext` namespace, and holds what their wrappers share."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ._checks import KERNEL_DTYPES

# `Library.define` and `impl` cost half as much per call as `torch.library.custom_op`.
_LIBRARY = torch.library.Library("torchsparse_ext", "DEF")


def define(
    schema: str,
    compute: Callable[..., Tensor],
    fake: Callable[..., Any],
    save: Callable[..., None] | None = None,
    backward: Callable[..., Any] | None = None,
) -> Any:
    """Register one op for every device, and return it.

    `compute` checks dtypes, shapes and devices itself, before any pointer reaches a kernel. `fake`
    gives the output's shape to tracers; outputs are always contiguous and never alias an input.
    `save` and `backward` are as `setup_context` and `backward` of an `autograd.Function`.
    """

    def compute_detached(*args: Any) -> Tensor:
        """Detach the output: if it were a view, autograd would forbid `ReLU(True)` on it."""
        return compute(*args).detach()

    def fake_unless_onnx(*args: Any) -> Any:
        if torch.onnx.is_in_onnx_export():
            raise RuntimeError(
                "ONNX cannot hold a compressed layer; export what compressor.finalize() returns, "
                "or replace each packed layer by its to_dense()."
            )
        return fake(*args)

    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    kernel = compute if backward is None else compute_detached
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    op = getattr(torch.ops.torchsparse_ext, name).default
    torch.library.register_fake(op, fake_unless_onnx, lib=_LIBRARY)
    if backward is not None:
        torch.library.register_autograd(op, backward, setup_context=save, lib=_LIBRARY)
    return op


def needs_torch_ops() -> bool:
    """Return whether a `torch.func` transform or forward-mode autograd is active.

    Neither can use a custom op's gradient, and forward mode would silently take it for zero. Each
    op then computes its differentiable part with torch's own ops.
    """
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """Return the dtype that autocast would cast `x` to for `F.linear`, or None if it would not."""
    kind = x.device.type
    if kind != "meta" and torch.is_autocast_enabled(kind) and x.dtype in KERNEL_DTYPES:
        return torch.get_autocast_dtype(kind)
    return None


def as_rows(x: Tensor) -> Tensor:
    """Reshape [..., K] to [M, K]. Unlike `reshape(-1, K)`, this also works when K is 0."""
    # `Size.numel` would specialize a traced M, and each batch size would then recompile.
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
