"""The `weight` of a packed layer: a decoded copy, whose changes reach the layer or raise."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from ..formats import Matrix

READ_ONLY = (
    "A packed weight cannot hold these values, and is left as it was. Call "
    "torchsparse_ext.unpack(model) before you change or train it, or merge an adapter into it."
)

_UNCOUNTED_WRITES = (Tensor.apply_, Tensor.map_, Tensor.map2_)  # they leave `_version` as it is


class Source:
    """Links a decoded weight, and all views of it, to the packed layer that it came from."""

    def __init__(self, layer: Any, whole: Tensor) -> None:
        self.layer, self.whole, self._data = layer, whole, layer.packed_weight.data

    def write_back_(self) -> None:
        """Give the layer what has been written to `whole`, or undo that and raise."""
        packed = getattr(self.layer, "packed_weight", None)
        if packed is None or packed.data is not self._data:
            raise RuntimeError(
                "This copy of a packed weight is out of date, so a write to it would be lost; "
                "read the layer's weight again."
            )
        try:
            self.layer._write_(self.whole)
        finally:  # it may have refused the values, or rounded them
            self.whole.copy_(self.layer._decoded())
        self._data = packed.data

    def holds(self, tensor: Tensor) -> bool:
        try:
            return tensor.untyped_storage() is self.whole.untyped_storage()
        except NotImplementedError:  # a sparse or batched tensor has no storage
            return False


class _ComparableToParameters(type(Tensor)):  # type: ignore[misc]
    """torch's `assert_close` compares tensors only if one is an instance of the other's class."""

    def __instancecheck__(cls, instance: Any) -> bool:
        return type(instance) in (cls, nn.Parameter)


class DecodedWeight(Tensor, metaclass=_ComparableToParameters):
    """Computes as the tensor `plain` does. Only results that share its memory have this class."""

    plain: Tensor
    source: Source | None  # None once it has been made into a parameter of its own

    @staticmethod
    def of(plain: Tensor, source: Source) -> "DecodedWeight":
        tensor = plain.as_subclass(DecodedWeight)
        tensor.plain, tensor.source = plain, source
        return tensor

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "_is_param":
            object.__setattr__(self, name, value)
            return
        vars(self).clear()  # `nn.Parameter(layer.weight)` keeps a subclass, and only marks it
        object.__setattr__(self, "__class__", nn.Parameter)

    def set_(self, source: Any, *place: Any) -> Tensor:
        """Like `data = source`. torch does not send this method through `__torch_function__`."""
        if place or not isinstance(source, Tensor):
            raise RuntimeError(READ_ONLY)
        self.data = source
        return self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        own = [leaf for leaf in tree_leaves((args, kwargs)) if type(leaf) is cls]
        linked = [(tensor, tensor.source) for tensor in own if tensor.source]
        if not linked:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})
        if args and args[0] is linked[0][0] and (special := _SPECIAL.get(func)):
            return special(*args, **kwargs or {})

        versions = [tensor.plain._version for tensor, _ in linked]
        args, kwargs = tree_map(_plain, (args, kwargs or {}))
        result = func(*args, **kwargs)
        for (tensor, source), version in zip(linked, versions, strict=True):
            if tensor.plain._version != version or func in _UNCOUNTED_WRITES:
                source.write_back_()

        def link(output: Tensor) -> Tensor:
            return next((cls.of(output, s) for _, s in linked if s.holds(output)), output)

        is_copy = func in (Tensor.__reduce_ex__, Tensor.__deepcopy__)
        return result if is_copy else tree_map_only(Tensor, link, result)


def _plain(value: Any) -> Any:
    return value.plain if type(value) is DecodedWeight and value.source else value


def _set_data(tensor: Any, value: Tensor) -> None:
    if tensor.plain is tensor.source.whole and value.shape != tensor.shape:
        tensor.source.layer._resize_(value)
    elif value.shape == tensor.shape and value.dtype == tensor.dtype:
        tensor.copy_(value)
    else:
        raise RuntimeError(READ_ONLY)


def _set_requires_grad(tensor: Any, requires_grad: bool = True) -> Tensor:
    """Refuse for the weight itself. `nn.Parameter(layer.weight)` asks it of a detached one."""
    if not requires_grad:
        return tensor
    if tensor.plain is tensor.source.whole:
        raise RuntimeError(
            "A packed weight cannot be trained; add an adapter such as LoRA, or call "
            "torchsparse_ext.unpack(model)."
        )
    tensor.source = None
    return tensor.requires_grad_()


def _read_only(convert: Callable[..., Any]) -> Callable[..., Any]:
    def to_array(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        array = convert(tensor.plain, *args, **kwargs)
        array.flags.writeable = False
        return array

    return to_array


_SPECIAL: dict[Any, Callable[..., Any]] = {
    Tensor.data.__set__: _set_data,  # type: ignore[attr-defined]
    Tensor.requires_grad.__set__: _set_requires_grad,  # type: ignore[attr-defined]
    Tensor.requires_grad_: _set_requires_grad,
    Tensor.numpy: _read_only(Tensor.numpy),
    Tensor.__array__: _read_only(Tensor.__array__),
}


def rewritten(matrix: Matrix, values: Tensor, is_pruned: bool) -> Matrix:
    """Return a matrix that decodes to `values` with the same zeros and codes, or raise.

    Codes stay only if each row has been multiplied by a number.
    """
    old = matrix.decode()
    if not values.isfinite().all() or (is_pruned and values[old == 0].any()):
        raise RuntimeError(READ_ONLY)
    if matrix.scales is None:
        return Matrix.of_floats(values.to(old.dtype, copy=True))
    peaks = old.abs().argmax(1, keepdim=True)
    factors = (values.gather(1, peaks).float() / old.gather(1, peaks).float()).nan_to_num(1, 1, 1)
    rescaled = replace(matrix, scales=(matrix.scales * factors).bfloat16())
    if torch.equal(rescaled.decode().to(values.dtype), values):  # as for any power of two
        return rescaled
    earlier = 1 if matrix.row_factors is None else matrix.row_factors
    rescaled, limits = replace(matrix, row_factors=factors[:, 0] * earlier), torch.finfo(old.dtype)
    if torch.allclose(rescaled.decode().to(values.dtype), values, 4 * limits.eps, limits.tiny):
        return rescaled
    raise RuntimeError(READ_ONLY)
