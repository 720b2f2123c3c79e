"""Argument checks that several ops share."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..formats import DTYPES, dtype_name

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
