"""Layers of a subclass with its own `forward`, such as a scaled embedding.

That `forward` is what runs, with another tensor in place of its weight. In training that is the
effective weight. Once packed, it is a tensor that sends products and lookups to the kernels, and is
decoded for any other use.
"""

import copy
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..backends.native.cpu.convolution import Geometry, native_convolution
from .kind import Kind, bias_of, kind_of, own_methods
from .lazy_tensor import LazyTensor
from .packed import PackedLayer
from .sparse import SparseLayer
from .weight_norm import fold_

_INITIALIZERS = ("init", "reset", "create", "make")  # parts of the names of such methods
_PRODUCTS = (torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.mm, Tensor.mm)
_TRANSPOSES = (Tensor.T.__get__, Tensor.mT.__get__, Tensor.t, torch.t)  # type: ignore[attr-defined]
_CONVOLUTIONS = (F.conv1d, F.conv2d, F.conv3d)


class Verdict(NamedTuple):
    obstacle: str | None
    is_like_base: bool = False  # it gave what its library class gives


def why_methods_see_raw_weight(layer: nn.Module) -> str | None:
    """Name a method of the subclass that reads the weight, and that `forward` does not call."""
    codes = {
        name: getattr(inspect.unwrap(getattr(method, "fget", method)), "__code__", None)
        for name, method in own_methods(layer).items()
    }
    called = {name for code in codes.values() if code for name in code.co_names}
    for name, code in codes.items():
        is_inside = name in ("forward", "_conv_forward") or name in called
        is_initializer = any(part in name for part in _INITIALIZERS)
        if name == "weight" or (
            code and "weight" in code.co_names and not is_inside | is_initializer
        ):
            return f"{type(layer).__name__}.{name}() would compute with its raw weight"
    return None


@torch.no_grad()
def probe(layer: Any) -> Verdict:
    """Run a copy of a plain layer on a small input, to see that its weight can be stood in for."""
    if layer.weight.is_meta:
        return Verdict(None)
    kind, name = cast(Kind, kind_of(layer)), type(layer).__name__
    with torch.random.fork_rng(devices=[]):
        try:
            twin, x = copy.deepcopy(layer).eval(), kind.sample_input(layer)
            fold_(twin)
            first, *_ = inspect.signature(twin.forward).parameters.values()
            takes_shape = kind.takes_indices and first.annotation is torch.Size  # as positions may
            given = (lambda: x.shape) if takes_shape else x.clone
            weight = twin.weight.detach().flip(0).add_(1)
            vars(twin)["plain_class"], checksum = type(twin), weight.sum(1)
            found = Kind.compute(kind, twin, weight, bias_of(twin), given())
            twin.weight.copy_(weight)
            expected = type(twin).forward(twin, given())
        except Exception as error:  # it may need other arguments, or a certain shape
            return Verdict(f"{name}.forward() failed on a probe ({type(error).__name__}: {error})")
    if not isinstance(expected, Tensor):
        return Verdict(f"{name}.forward() returns no single tensor, like a router's")
    if not (
        torch.equal(checksum, weight.sum(1))
        and torch.equal(twin.weight, weight)
        and _agree(found, expected)
    ):
        return Verdict(f"{name}.forward() writes to its weight, or keeps another reference to it")
    base = next(cls for cls in type(layer).__mro__ if kind.matches(cls, layer))
    library = cast(Any, object.__new__(base))
    vars(library).update(vars(twin))
    return Verdict(None, _agree(library.forward(x), expected))


def _agree(found: Tensor, expected: Tensor) -> bool:
    if found.shape != expected.shape:
        return False
    exact = expected.cpu().double()  # MPS has no float64
    limit = 16 * torch.finfo(expected.dtype).eps * exact.norm()
    return bool((found.cpu().double() - exact).norm() <= limit)


def _with_input(layer: Any, change: Callable[[Tensor], Tensor], args: Any, kwargs: Any) -> Any:
    """Return a call's arguments, with `change` applied to the first, whatever its name."""
    if args:
        return (change(args[0]), *args[1:]), kwargs
    name = list(inspect.signature(layer.plain_class.forward).parameters)[1]
    return args, kwargs | {name: change(kwargs[name])}


class SparseSubclassLayer(SparseLayer):
    """Mixed into the subclass, in training."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.is_sharded:
            raise RuntimeError(f"{self!r} has its own forward, which cannot take a sharded weight.")
        if self.kind.takes_indices:
            self._note_call()
        else:
            args, kwargs = _with_input(self, self._effective_input, args, kwargs)
        weight = self.kind.from_matrix(self._effective_matrix(), self.weight.shape)
        return Kind.compute(self.kind, self, weight, self.effective_bias(), *args, **kwargs)


class PackedSubclassLayer(PackedLayer):
    """Mixed into the subclass, once packed."""

    @property
    def kernel_op(self) -> str:  # type: ignore[override]
        return "lookup" if self.kind.takes_indices else "linear"

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        is_traced = torch.compiler.is_compiling()
        weight = self._decoded() if is_traced else _RoutedWeight.of(self)

        def round_input(x: Tensor) -> Tensor:
            rounded = self.kind.by_token(cast(Any, self.activation_quantizer), x)
            if isinstance(weight, _RoutedWeight) and x.is_cpu:  # only the CPU has integer kernels
                weight.inputs = x, rounded, rounded.clone()
            return rounded

        if self.activation_quantizer is not None:
            args, kwargs = _with_input(self, round_input, args, kwargs)
        return Kind.compute(self.kind, self, weight, bias_of(self), *args, **kwargs)


class _RoutedWeight(LazyTensor):
    """Stands for a packed weight, or for its transpose, inside the layer's own `forward`."""

    layer: PackedLayer
    is_transposed: bool
    inputs: tuple[Tensor, Tensor, Tensor] | None  # as given, as rounded, and a copy of that

    @staticmethod
    def of(layer: PackedLayer, is_transposed: bool = False, inputs: Any = None) -> Any:
        packed, shape = layer.packed_weight, layer.weight_shape[:: -1 if is_transposed else 1]
        compute = (lambda: layer._linked().T) if is_transposed else layer._linked
        weight: Any = _RoutedWeight(compute, shape, packed.dtype, packed.data.device)
        weight.layer, weight.is_transposed, weight.inputs = layer, is_transposed, inputs
        return weight

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        first, second = (*args, None, None)[:2]
        result = None
        if type(first) is cls:
            result = first._view(func, second)
        elif type(second) is cls and type(first) is Tensor:
            result = second._apply_to(first, func, list(args[2:]), kwargs or {})
        return super().__torch_function__(func, types, args, kwargs) if result is None else result

    def _view(self, func: Any, index: Any) -> Tensor | None:
        if func in _TRANSPOSES and self.dim() == 2:
            return self.of(self.layer, not self.is_transposed, self.inputs)
        is_rows = type(index) is slice or (type(index) is Tensor and index.dtype is torch.int64)
        if func is Tensor.__getitem__ and is_rows and self._is_matrix():
            rows = torch.arange(self.shape[0], device=self.device)[index]
            return self.layer.packed_weight.lookup(rows)
        return None

    def _apply_to(self, x: Tensor, func: Any, rest: list[Any], options: Any) -> Tensor | None:
        layer, grid = self.layer, None
        if func is F.embedding and self._is_matrix() and options.get("max_norm") is None:
            return layer.packed_weight.lookup(x)
        if self.inputs is not None and x is self.inputs[1] and torch.equal(x, self.inputs[2]):
            x, grid = self.inputs[0], layer.activation_quantizer  # to multiply in integers
        if func in _CONVOLUTIONS and not options and len(rest) == 5:
            bias, *steps = rest
            geometry = Geometry.of(layer.weight_shape[2:], *steps)
            native = native_convolution(layer.packed_weight, grid, geometry, x, bias)
            return None if native is None else native.run(x)
        is_product = func in _PRODUCTS and not options and self._is_matrix(flipped=True)
        if is_product or (func is F.linear and self._is_matrix()):
            bias = rest[0] if rest else options.get("bias")
            y = layer._linear(x, grid, with_bias=False)
            return y if bias is None else y + bias.to(y.dtype)
        return None

    def _is_matrix(self, flipped: bool = False) -> bool:
        """Return whether it is [outputs, inputs], or with `flipped`, [inputs, outputs]."""
        return self.dim() == 2 and (self.is_transposed != self.layer.kind.transposed) == flipped
