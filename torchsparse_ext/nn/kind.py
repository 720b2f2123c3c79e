"""The kinds of layer that can be compressed, and how each weight is seen as [outputs, inputs]."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from inspect import isfunction

from torch import Tensor, nn

from ..distributed import is_sharded
from ..formats import DTYPES, MAX_SIDE, dtype_name
from .projection import Projection


@dataclass(frozen=True)
class Kind:
    name: str
    transposed: bool = False
    spatial_dims: int = 0  # of the input, after its features

    def to_matrix(self, weight: Tensor) -> Tensor:
        return weight.T if self.transposed else weight.flatten(1)

    def from_matrix(self, matrix: Tensor, shape: Sequence[int]) -> Tensor:
        return matrix.T if self.transposed else matrix.reshape(shape)

    def by_token(self, function: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
        """`function` of the input, seen with a token or an image along its last dimension."""
        if not self.spatial_dims:
            return function(input)
        return function(input.flatten(-1 - self.spatial_dims)).view(input.shape)

    def along_features(self, vector_of: Callable[[int], Tensor], input: Tensor) -> Tensor:
        """A vector as long as the input has features, shaped to broadcast against it."""
        return vector_of(input.shape[-1 - self.spatial_dims]).view(-1, *[1] * self.spatial_dims)


LINEAR = Kind("linear")
CONV1D = Kind("transposed_linear", transposed=True)
# A filter is a row: input channel, then height, then width.
CONV2D = Kind("conv2d", spatial_dims=2)
EMBEDDING = Kind("embedding")  # an entry is a row, as it is in a tied output head

_TORCH_KINDS: dict[type, Kind] = {nn.Linear: LINEAR, nn.Conv2d: CONV2D, nn.Embedding: EMBEDDING}

# What a subclass may define, and still compute the same as its base.
_HARMLESS_METHODS = {"__init__", "__repr__", "__annotate_func__", "extra_repr", "reset_parameters"}


class CompressedLayer(nn.Module):
    """A layer is converted by changing its class, so that its parent, hooks and mode all stay."""

    kind: Kind
    plain_class: type[nn.Module]  # what it turns back into

    @classmethod
    def check_source(cls, layer: nn.Module, kinds: Sequence[Kind]) -> None:
        """For `from_dense`."""
        where = f"{cls.__name__}.from_dense"
        if kind_of(layer) not in kinds:
            names = " or ".join(kind.name for kind in kinds)
            raise TypeError(f"{where} takes a {names} layer, found {type(layer).__name__}.")
        if reason := why_unsupported(layer):
            raise ValueError(f"{where}: {reason}.")


def _base_and_kind(module: nn.Module) -> tuple[type, Kind] | None:
    for base in type(module).__mro__:
        if base in _TORCH_KINDS:
            return base, _TORCH_KINDS[base]
        # GPT-2's layer, recognized without importing transformers.
        if base.__name__ == "Conv1D" and hasattr(module, "nf"):
            return base, CONV1D
    return None


def kind_of(module: nn.Module) -> Kind | None:
    if isinstance(module, CompressedLayer):
        return module.kind
    found = _base_and_kind(module)
    return found and found[1]


def weight_of(module: nn.Module) -> Tensor | None:
    """The parameter that is the layer's weight, if one is."""
    return module.weight if isinstance(module, Projection) else module._parameters.get("weight")


def bias_of(module: nn.Module) -> Tensor | None:
    """A parameter when a layer is converted, but not in a replica, or once it is parametrized."""
    parameters = module._parameters
    return parameters["bias"] if "bias" in parameters else getattr(module, "bias", None)


def why_unsupported(module: nn.Module) -> str | None:
    """Why a module that has a weight matrix cannot become a training layer, or None if it can."""
    if kind_of(module) is None:
        return f"{type(module).__name__} is not a Linear, Conv1D, Conv2d or Embedding"
    if "packed_weight" in vars(module) or "packed_weight" in module._modules:
        return "it is already packed"
    weight = weight_of(module)
    if weight is None:
        return "its weight is computed by a parametrization or a hook; remove that first"
    if isinstance(weight, nn.UninitializedParameter):
        return "its weight is not initialized; run the model once first"
    if type(weight) is not nn.Parameter and not is_sharded(weight):
        return f"its weight is a {type(weight).__name__}, not a plain Parameter"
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
    if "forward" in vars(module):
        return "its forward has been replaced"
    if not isinstance(module, CompressedLayer | Projection) and (method := _own_method(module)):
        return f"{type(module).__name__} defines its own {method}()"
    return None


def _own_method(module: nn.Module) -> str | None:
    found, classes = _base_and_kind(module), type(module).__mro__
    assert found is not None
    for subclass in classes[: classes.index(found[0])]:
        for name, member in vars(subclass).items():
            is_method = isfunction(member) or isinstance(member, property)
            if is_method and name not in _HARMLESS_METHODS:
                return name
    return None


def shallow_copy(module: nn.Module) -> nn.Module:
    """A module with the same tensors, children and hooks, in containers of its own."""
    twin = object.__new__(type(module))
    for name, value in vars(module).items():
        vars(twin)[name] = value.copy() if isinstance(value, dict | set) else value
    return twin


def set_child(module: nn.Module, name: str, child: nn.Module | None, owned: bool = True) -> None:
    """Of layers that share a child, only the owner registers it, so that it is saved once."""
    remove_attributes(module, name)
    if owned and child is not None:
        module.add_module(name, child.train(module.training))
    else:
        vars(module)[name] = child


def remove_attributes(module: nn.Module, *names: str) -> None:
    for name in names:
        for container in (vars(module), module._modules, module._parameters, module._buffers):
            container.pop(name, None)
