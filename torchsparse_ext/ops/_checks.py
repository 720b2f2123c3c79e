"""Argument checks that several ops share."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..formats import DTYPES, KernelLayout, dtype_name

KERNEL_DTYPES = tuple(DTYPES.values())
ANY_FLOAT = (*KERNEL_DTYPES, torch.float64)


def check_tensors(op: str, **arguments: object) -> None:
    for name, value in arguments.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{op}: {name} must be a tensor, found {type(value).__name__}.")


def whole_number(op: str, name: str, value: Any) -> Any:
    """Convert any kind of integer, such as NumPy's, to an int. A `SymInt` stays as it is."""
    if isinstance(value, (int, torch.SymInt)):  # torch 2.8 cannot trace a union
        return value
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{op}: {name} must be a whole number, found {value!r}.") from None


def check_dtype(op: str, name: str, tensor: Tensor, dtypes: Sequence[torch.dtype]) -> None:
    if tensor.dtype not in dtypes:
        raise TypeError(
            f"{op}: {name} must be {' or '.join(map(dtype_name, dtypes))}, "
            f"found {dtype_name(tensor.dtype)}; convert it with .to(dtype)."
        )


def check_companion(
    op: str, name: str, tensor: Tensor | None, dtype: torch.dtype, shape: Sequence[int], of: Tensor
) -> None:
    """Raise unless `tensor` is None, or has this dtype and shape and the device of `of`."""
    if tensor is None:
        return
    check_dtype(op, name, tensor, (dtype,))
    if tensor.shape != shape:
        raise ValueError(f"{op}: {name} must have shape {list(shape)}, found {list(tensor.shape)}.")
    check_device(op, name, tensor, of)


def check_device(op: str, name: str, tensor: Tensor, of: Tensor) -> None:
    if tensor.device != of.device:
        raise ValueError(
            f"{op}: {name} is on {tensor.device} and the input on {of.device}; "
            "move them to one device."
        )


def check_features(op: str, x: Tensor, in_features: int) -> None:
    if x.dim() == 0 or x.shape[-1] != in_features:
        raise ValueError(
            f"{op}: the input's last dimension must be in_features = {in_features}, "
            f"found shape {list(x.shape)}."
        )


def check_buffer(op: str, data: Tensor, layout: KernelLayout, x: Tensor) -> None:
    """Raise unless `data` has the device, dtype and size of a packed weight in `layout`.

    Its contents are trusted: only `PackedWeight` makes such a buffer, and no checkpoint has one.
    """
    check_device(op, "the packed weight", data, x)
    if (
        data.dtype != torch.uint8
        or not data.is_contiguous()
        or data.numel() < layout.offsets["end"]
    ):
        raise ValueError(f"{op}: the buffer does not hold a weight laid out as '{layout.key}'.")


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
