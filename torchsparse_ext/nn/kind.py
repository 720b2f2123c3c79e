"""What a layer kind must say, and how the kind of a module is found. The kinds are in `kinds/`."""

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from inspect import isfunction
from itertools import takewhile
from typing import Any, ClassVar, cast

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from ..distributed import is_sharded
from ..formats import DTYPES, MAX_SIDE, dtype_name
from ..pruning.patterns import Side
from ..utils.module_attributes import has_own_forward, is_offloaded
from ..utils.registry import Registry
from .projection import Borrower
from .weight_norm import weight_norm_of

# One side of a layer: the attributes that hold its size, and each tensor's dimension along it.
Axis = tuple[tuple[str, ...], dict[str, int]]

# Methods that a subclass may define and still compute the same as its base.
_HARMLESS_METHODS = {"__init__", "__repr__", "__annotate_func__", "extra_repr", "reset_parameters"}


@dataclass(frozen=True)
class Kind:
    """Describes one class of module whose `weight` can be seen as an [outputs, inputs] matrix.

    `name` and `module_class` are enough to prune, quantize, pack, save and load it. The methods add
    calibration, shrinking and faster layers. Callers must pass its input first, by position.
    """

    name: ClassVar[str]  # as files have it
    module_class: ClassVar[type[nn.Module]]
    transposed: ClassVar[bool] = False  # whether the weight is stored as [inputs, outputs]
    spatial_dims: ClassVar[int] = 0  # how many dimensions follow the features of an input
    takes_indices: ClassVar[bool] = False  # such inputs are neither quantized nor calibrated on
    structured_patterns: ClassVar[tuple[str, ...]] = ()  # those that can prune it, by name
    is_stack: ClassVar[bool] = False  # of experts: it is called with each one's count of tokens
    # Whether `compat` takes it, and a pattern that does not fit it is an error, not a warning.
    is_basic: ClassVar[bool] = True

    @classmethod
    def matches(cls, base: type, module: Any) -> bool:
        """Return whether `base`, one of the classes of `module`, makes it a layer of this kind."""
        return base is cls.module_class

    def training_class(self, layer: nn.Module) -> Any:
        """Return the class for `layer` in training, or None to mix `SparseLayer` into its own."""

    def packed_class(self) -> Any:
        """Return the class of a packed layer, or None to mix `PackedLayer` into its own."""

    def compute(self, layer: Any, weight: Tensor, bias: Any, *args: Any, **kwargs: Any) -> Any:
        """Run the plain class's `forward`, with `weight` and `bias` in place of the layer's own."""
        plain = object.__new__(layer.plain_class)  # a twin, as other threads may run the layer
        before = vars(layer) | {"weight": weight} | ({} if bias is None else {"bias": bias})
        vars(plain).update(before)
        output = layer.plain_class.forward(plain, *args, **kwargs)
        vars(layer).update({k: v for k, v in vars(plain).items() if before.get(k, plain) is not v})
        return output

    def to_matrix(self, weight: Tensor) -> Tensor:
        return weight.T if self.transposed else weight.flatten(1)

    def from_matrix(self, matrix: Tensor, shape: Sequence[int]) -> Tensor:
        return matrix.T if self.transposed else matrix.reshape(shape)

    def sample_input(self, layer: Any) -> Tensor:
        """Return a small input, on which the `forward` of a subclass can be tried."""
        matrix = self.to_matrix(layer.weight)
        if self.takes_indices:
            return torch.arange(min(len(matrix), 2), device=matrix.device)[None]
        return torch.randn(1, 2, matrix.shape[1]).to(matrix)

    def axes(self, layer: nn.Module) -> dict[Side, Axis]:
        """Return the sides of `layer` that shrinking may cut."""
        return {}

    def input_rows(self, layer: Any, input: Tensor) -> Tensor:
        """Return the vectors that the matrix multiplies, as [..., inputs], for calibration."""
        if self.spatial_dims or layer.weight.ndim > 2:
            raise ValueError(f"{self.name} layers cannot be calibrated; exclude them")
        return input

    def output_rows(self, output: Tensor) -> Tensor:
        """Return the output as [..., outputs], in the order of `input_rows`."""
        return output.movedim(-1 - self.spatial_dims, -1)

    def by_token(self, function: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
        """Apply `function` to the input, viewed with a token or image as its last dimension."""
        if not self.spatial_dims:
            return function(input)
        return function(input.flatten(-1 - self.spatial_dims)).view(input.shape)

    def along_features(self, vector_of: Callable[[int], Tensor], input: Tensor) -> Tensor:
        """Return `vector_of(features)`, shaped to broadcast along the input's features."""
        return vector_of(input.shape[-1 - self.spatial_dims]).view(-1, *[1] * self.spatial_dims)


KINDS: Registry[Kind] = Registry("layer kind", Kind)


class CompressedLayer(nn.Module):
    """The base of training and packed layers.

    A layer is converted by changing its class, so that its parent, hooks and mode all stay.
    """

    kind: Kind
    plain_class: type[nn.Module]  # the class that it had before, and turns back into

    @classmethod
    def check_source(cls, layer: nn.Module, kinds: Sequence[Kind]) -> None:
        """Raise unless `from_dense` can convert `layer`, which must be of one of `kinds`."""
        where = f"{cls.__name__}.from_dense"
        if kind_of(layer) not in kinds:
            names = " or ".join(kind.name for kind in kinds)
            raise TypeError(f"{where} takes a {names} layer, found {type(layer).__name__}.")
        if reason := why_not_basic(layer):
            raise ValueError(f"{where}: {reason}.")


def mixed_class(ours: Any, layer: nn.Module) -> Any:
    """Return a subclass of `ours` that is also of the library class of the plain `layer`.

    Other libraries, such as PEFT, recognize a layer by that class.
    """
    base, kind = _base_and_kind(layer)
    base = type(layer) if own_methods(layer) else base
    return ours if issubclass(ours, base) else _mix(ours, base, kind)


@functools.cache
def _mix(ours: type, theirs: type, kind: Kind) -> type:
    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return new_mixed_layer, (ours, theirs, kind), self.__getstate__()  # the class has no name

    members = {"__module__": ours.__module__, "__reduce_ex__": reduce, "plain_class": theirs}
    members["kind"] = kind
    members["__repr__"] = nn.Module.__repr__  # Transformers' Conv1D has one that hides children
    name = re.sub("(Subclass|Conv)?Layer", theirs.__name__, ours.__name__)
    return type(name, (ours, theirs), members)


def new_mixed_layer(ours: type, theirs: type, kind: Kind | None = None) -> Any:
    """Make the empty layer that unpickling fills in."""
    return object.__new__(_mix(ours, theirs, kind or getattr(ours, "kind", None)))


def _base_and_kind(module: nn.Module) -> tuple[type, Kind | None]:
    for base in type(module).__mro__:
        for kind in reversed(KINDS.values()):  # so that a user's kind comes before ours
            if kind.matches(base, module):
                return base, kind()
    return nn.Module, None


def kind_of(module: nn.Module) -> Kind | None:
    """Return the kind of a plain, training or packed layer, or None for any other module."""
    return module.kind if isinstance(module, CompressedLayer) else _base_and_kind(module)[1]


def matrix_of(layer: nn.Module) -> Tensor:
    """Return the weight of a layer as [outputs, inputs], detached."""
    kind, weight = kind_of(layer), layer.weight
    assert kind is not None and isinstance(weight, Tensor)
    return kind.to_matrix(weight.detach())


def weight_of(module: nn.Module) -> Tensor | None:
    """Return the layer's weight parameter, or None if its weight is computed or absent."""
    return module.weight if isinstance(module, Borrower) else module._parameters.get("weight")


def bias_of(module: nn.Module) -> Tensor | None:
    """Return the layer's bias, which is no parameter in a replica or under a parametrization."""
    parameters = module._parameters
    return parameters["bias"] if "bias" in parameters else getattr(module, "bias", None)


def why_not_basic(module: nn.Module) -> str | None:
    """Return what keeps a layer from being shrunk, or taken by `from_dense` or `compat`."""
    name = getattr(module, "plain_class", type(module)).__name__
    if (kind := kind_of(module)) is not None and not kind.is_basic:
        return f"{name} is not a Linear, Embedding, Conv2d or Conv1D"
    if weight_norm_of(module):
        return "its weight is computed by a parametrization or a hook; remove that first"
    if methods := own_methods(module):
        return f"{name} defines its own {next(iter(methods))}()"
    return why_unsupported(module)


def why_unsupported(module: nn.Module) -> str | None:
    """Return why a module with a weight matrix cannot be compressed, or None if it can."""
    if kind_of(module) is None:
        return f"{type(module).__name__} is not a linear layer, a convolution or an embedding"
    if "packed_weight" in vars(module) or "packed_weight" in module._modules:
        return "it is already packed"
    norm = weight_norm_of(module)
    weight = module.get_parameter(norm.keys[1]) if norm else weight_of(module)
    if weight is None:
        return "its weight is computed by a parametrization or a hook; remove that first"
    if isinstance(weight, nn.UninitializedParameter):
        return "its weight is not initialized; run the model once first"
    if type(weight) is not nn.Parameter and not is_sharded(weight):
        return f"its weight is a {type(weight).__name__}, not a plain Parameter"
    if is_sharded(weight) and (norm or cast(Kind, kind_of(module)).is_stack):
        return "it cannot be compressed while it is sharded"
    if weight.numel() == 0:
        return "its weight is empty"
    if max(weight.shape[0], weight.shape[1:].numel()) > MAX_SIDE:
        return f"its weight has more than {MAX_SIDE:,} rows or columns; split the layer"
    if weight.dtype not in DTYPES.values():
        return (
            f"its weight is {dtype_name(weight.dtype)}, not {', '.join(DTYPES)}; convert it first"
        )
    if bias_of(module) is not module._parameters.get("bias"):
        return "its bias is a buffer, or computed by a hook; make it a plain Parameter first"
    if getattr(module, "max_norm", None) is not None:
        return "max_norm rewrites its weight inside forward"
    if "kind" in vars(module) and not isinstance(module, CompressedLayer):
        return "it has an attribute 'kind', which a compressed layer needs; rename that"
    if has_own_forward(module):
        return "its forward has been replaced"
    if is_offloaded(module):
        return "its weight is offloaded; give the whole model to compress()"
    return None


def own_methods(module: Any) -> dict[str, Any]:
    """Return the methods by which a subclass may compute something other than its base does."""
    if isinstance(module, Borrower) or (kind := kind_of(module)) is None:
        return {}
    is_compressed = isinstance(module, CompressedLayer)
    classes = (
        module.plain_class if is_compressed else type_before_parametrizations(module)
    ).__mro__
    return {
        name: member
        for subclass in reversed(list(takewhile(lambda c: not kind.matches(c, module), classes)))
        for name, member in vars(subclass).items()
        if (isfunction(member) or isinstance(member, property)) and name not in _HARMLESS_METHODS
    }
