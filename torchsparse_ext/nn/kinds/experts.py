"""The experts of a mixture, as Transformers stacks them in parameters of three dimensions.

A stack is one layer. Its matrix has the rows of each expert in turn, and its input has the tokens
of each expert in turn, with their `counts`. Reading those from a GPU waits for it, so there a
packed stack can take each token's expert in their place.
"""

import functools
import inspect
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...backends.native.cpu.experts import try_experts
from ...distributed import is_sharded
from ...ops._checks import KERNEL_DTYPES
from ...ops._expert_linear import expert_linear
from ...ops._library import autocast_dtype
from ...utils.module_attributes import has_own_forward, set_class, shallow_copy
from ..kind import KINDS, Kind
from ..packed import PackedLayer
from ..projection import Borrower, Lender
from ..sparse import SparseLayer

_UP, _DOWN, _SUFFIX = ("gate_up_proj", "up_proj"), "down_proj", "_layer"
# A product by token reads an expert once for each of its tokens, so it is for this many on average.
_FEW_TOKENS_AN_EXPERT = 2


class _Chosen(NamedTuple):
    """Stands in for the counts, for tokens in any order."""

    experts: Tensor  # each token's


class ExpertStack(nn.Module):
    """A weight of [experts, outputs, inputs], or if `is_transposed`, [experts, inputs, outputs]."""

    is_transposed: bool

    def forward(self, input: Tensor, counts: Sequence[int]) -> Tensor:
        return _multiply(input, counts, _matrices(cast(Tensor, self.weight), self.is_transposed))


class BorrowedStack(Borrower, ExpertStack):
    owning_class = ExpertStack

    def __init__(self, lender: nn.Module, parameter_name: str, is_transposed: bool) -> None:
        super().__init__(lender, parameter_name + _SUFFIX)
        self.is_transposed = is_transposed

    @property
    def parameter_name(self) -> str:
        return self.name.removesuffix(_SUFFIX)


@KINDS.register
class ExpertsKind(Kind):
    name, module_class = "experts", ExpertStack
    is_basic, is_stack = False, True
    swaps_sides: ClassVar[bool] = False

    @classmethod
    def matches(cls, base: type, module: Any) -> bool:
        return base is ExpertStack and module.is_transposed == cls.swaps_sides

    def training_class(self, layer: nn.Module) -> Any:
        return SparseTransposedStack if self.swaps_sides else SparseStack

    def packed_class(self) -> Any:
        return PackedStack

    def compute(self, layer: Any, weight: Tensor, bias: Any, *args: Any, **kwargs: Any) -> Any:
        return _multiply(args[0], args[1], _matrices(weight, self.swaps_sides))

    def to_matrix(self, weight: Tensor) -> Tensor:
        if is_sharded(weight):
            raise ValueError("stacked experts cannot be compressed while sharded; exclude them")
        return (weight.mT if self.swaps_sides else weight).flatten(0, 1)

    def from_matrix(self, matrix: Tensor, shape: Sequence[int]) -> Tensor:
        stack = matrix.unflatten(0, (shape[0], -1))
        return stack.mT if self.swaps_sides else stack

    def input_rows(self, layer: Any, input: Tensor) -> Tensor:
        return input


@KINDS.register
class TransposedExpertsKind(ExpertsKind):
    name, swaps_sides = "transposed_experts", True


def _matrices(stack: Tensor, is_transposed: bool) -> Sequence[Tensor]:
    return (stack.mT if is_transposed else stack).unbind()


def _multiply(x: Tensor, counts: Sequence[int], weights: Any) -> Tensor:
    """Multiply each expert's tokens by `weights[expert]`, which only one with tokens reads."""
    tokens = x.split(list(map(int, counts)))
    parts = [F.linear(own, weights[e]) for e, own in enumerate(tokens) if len(own)]
    return torch.cat(parts) if parts else F.linear(x, weights[0])


class SparseStack(SparseLayer, BorrowedStack):
    kind, plain_class = ExpertsKind(), BorrowedStack


class SparseTransposedStack(SparseLayer, BorrowedStack):
    kind, plain_class = TransposedExpertsKind(), BorrowedStack


class PackedStack(PackedLayer, ExpertStack):
    kinds, kernel_op = (SparseStack.kind, SparseTransposedStack.kind), "linear"

    def forward(self, input: Tensor, counts: Sequence[int] | _Chosen) -> Tensor:
        packed, grid = self.packed_weight, self.activation_quantizer
        if isinstance(counts, _Chosen):
            x = input if grid is None else grid(input)
            x = x.to(autocast_dtype(x) or x.dtype)
            return expert_linear(x, packed.data, packed.layout, *counts, self.weight_shape[0])
        counts = list(map(int, counts))
        if (y := try_experts(packed, grid, input, counts)) is not None:
            return y
        rows = torch.arange(packed.shape[0], device=input.device).view(len(counts), -1)
        weights = {e: packed.lookup(rows[e]) for e, count in enumerate(counts) if count or not e}
        return _multiply(input if grid is None else grid(input), counts, weights)


def _is_watched(layer: nn.Module) -> bool:
    """Return whether a hook, such as calibration's, expects it to be called with counts."""
    return bool(layer._forward_pre_hooks or layer._forward_hooks)


def _stack_names(module: nn.Module) -> tuple[str, ...]:
    """Return the names of the two stacked parameters of a module of experts; none for any other."""
    own = module._parameters
    up = next((name for name in _UP if name in own), None)
    if (
        up is None
        or _DOWN not in own
        or not hasattr(module, "act_fn") | hasattr(module, "_apply_gate")
    ):
        return ()
    is_stacked = all(
        name + _SUFFIX in module._modules or _is_stack(own[name]) for name in (up, _DOWN)
    )
    return (up, _DOWN) if is_stacked else ()


def _up_name(module: nn.Module) -> str:
    """Name the first stack. While LoRA adds to it, it is a property and not a parameter."""
    return _UP[not hasattr(module, _UP[0])]


def _is_stack(parameter: Tensor | None) -> bool:
    return parameter is not None and not nn.parameter.is_lazy(parameter) and parameter.dim() == 3


def _shape(module: Any, name: str) -> torch.Size:
    if (layer := module._modules.get(name + _SUFFIX)) is None:
        return getattr(module, name).shape
    return layer.weight_shape if isinstance(layer, PackedLayer) else layer.weight.shape


def _is_transposed(module: Any) -> bool:
    if (declared := vars(module).get("is_transposed")) is not None:
        return declared
    up, down = (_shape(module, name) for name in (_up_name(module), _DOWN))
    return up[2] == 2 * down[1] and up[1] == down[2]


def stack_layers(module: nn.Module) -> dict[str, tuple[str, nn.Module]]:
    """Return, for each stacked parameter of a module of experts, its layer's name and the layer."""
    return {
        name: (
            name + _SUFFIX,
            module._modules.get(name + _SUFFIX)
            or BorrowedStack(module, name, _is_transposed(module)),
        )
        for name in _stack_names(module)
    }


class RoutedExperts(Lender):
    """The base of the class that a module of experts has while a stack of it is compressed."""

    own_class: ClassVar[Any]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_exporting():  # a graph cannot depend on the counts
            return self._own_forward(*args, **kwargs)
        if kwargs:
            args = inspect.signature(self.own_class.forward).bind(self, *args, **kwargs).args[1:]
        x, *routing = args
        if x.is_cuda and routing and self._can_route_by_token(x, routing[0].numel()):
            return self._route_by_token(x, *sorted(routing, key=Tensor.is_floating_point))
        # Transformers' own forward does not wait for the GPU.
        run = self._own_forward if x.is_cuda and self._needs_only_weights() else self._route
        run = torch.compiler.disable(run) if torch.compiler.is_compiling() else run
        return run(*args)

    def _stacks(self) -> list[Any]:
        """Return the layer of each stack, or None for one that is not compressed."""
        return [self._modules.get(name + _SUFFIX) for name in (_up_name(self), _DOWN)]

    def _needs_only_weights(self) -> bool:
        """Return whether its layers are in training, and nothing rounds or watches their calls."""
        layers = [layer for layer in self._stacks() if layer is not None]  # none in a probe
        is_plain = bool(layers and _stack_names(self))  # it has no names while LoRA adds to a stack
        return is_plain and all(
            isinstance(layer, SparseLayer)
            and not (layer.activation_quantizer or _is_watched(layer))
            for layer in layers
        )

    def _can_route_by_token(self, x: Tensor, choices: int) -> bool:
        biases = (bias for bias in self._parameters.values() if bias is not None)
        return (
            choices <= _FEW_TOKENS_AN_EXPERT * _shape(self, _DOWN)[0]
            and not (torch.is_grad_enabled() and any(t.requires_grad for t in (x, *biases)))
            and x.dtype in KERNEL_DTYPES
            and all(
                isinstance(layer, PackedStack)
                and layer.packed_weight.row_factors is None
                and not _is_watched(layer)
                for layer in self._stacks()
            )
        )

    def _route_by_token(self, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        experts, choices = _shape(self, _DOWN)[0], chosen.shape[-1]
        tokens = x.reshape(-1, 1, x.shape[-1]).expand(-1, choices, -1).flatten(0, 1)
        chosen = chosen.flatten().long()
        y = self._run(tokens, _Chosen(chosen.clamp(max=experts - 1))) * shares.reshape(-1, 1)
        y = torch.where(chosen[:, None] < experts, y, 0)  # a higher number chooses no expert
        return y.unflatten(0, (-1, choices)).sum(1).to(x.dtype).view(x.shape)

    def _route(self, x: Tensor, *routing: Tensor) -> Tensor:
        experts, tokens = _shape(self, _DOWN)[0], x.reshape(-1, x.shape[-1])
        if not routing:  # Llama 4 gives every expert a copy of every token
            return self._run(tokens, [len(tokens) // experts] * experts)
        chosen, shares = sorted(routing, key=Tensor.is_floating_point)
        counts = chosen.flatten().bincount(minlength=experts)[:experts].tolist()
        order = chosen.flatten().argsort(stable=True)[: sum(counts)]
        places = order // chosen.shape[-1]
        y = self._run(tokens[places], counts) * shares.flatten()[order, None]
        return y.new_zeros(tokens.shape).index_add_(0, places, y).to(x.dtype).view(x.shape)

    def _run(self, x: Tensor, counts: Any) -> Tensor:
        own: Any = self
        up = _up_name(self)
        inner = self._product(up, x, counts)
        if up == "up_proj":
            inner = own.act_fn(inner)
        elif hasattr(self, "_apply_gate"):
            inner = own._apply_gate(inner)
        else:
            gate, inner = inner.chunk(2, -1)
            inner = own.act_fn(gate) * inner
        return self._product(_DOWN, inner, counts)

    def _product(self, name: str, x: Tensor, counts: Any) -> Tensor:
        if (layer := self._modules.get(name + _SUFFIX)) is not None:
            y = layer(x, counts)
        else:
            weight = getattr(self, name)
            y = _multiply(x, counts, _matrices(weight, _is_transposed(self)))
        if (bias := getattr(self, f"{name}_bias", None)) is None:
            return y
        if isinstance(counts, _Chosen):
            return y + bias[counts.experts].to(y.dtype)
        return y + bias.repeat_interleave(torch.tensor(counts, device=y.device), 0).to(y.dtype)

    def _own_forward(self, *args: Any, **kwargs: Any) -> Any:
        twin: Any = shallow_copy(self)
        twin.__class__ = self.own_class
        for name in _stack_names(self):
            layer: Any = self._modules.get(name + _SUFFIX)
            if layer is not None and layer.activation_quantizer is not None:
                raise RuntimeError(
                    f"{type(self).__name__} quantizes its experts' inputs, which cannot be "
                    "exported; exclude them from QuantizeActivations."
                )
            if isinstance(layer, PackedLayer):
                twin._parameters[name] = layer._decoded()
            elif layer is not None:
                layer._note_call()
                twin._parameters[name] = layer.effective_weight().contiguous()
        return twin.forward(*args, **kwargs)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        for name in _stack_names(self):
            if self._parameters[name] is None and prefix + name in state_dict:  # it was saved dense
                state_dict[f"{prefix}{name}{_SUFFIX}.weight"] = state_dict.pop(prefix + name)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return new_routed_experts, (self.own_class,), self.__getstate__()


def new_routed_experts(own_class: Any) -> nn.Module:
    """Make the empty module that unpickling fills in."""
    return object.__new__(_routed_class(own_class))


@functools.cache
def _routed_class(own: type[nn.Module]) -> type[nn.Module]:
    members = {"__module__": own.__module__, "__qualname__": own.__qualname__, "own_class": own}
    return type(own.__name__, (RoutedExperts, own), members)


def update_experts_(module: nn.Module) -> None:
    """Give a module of experts our `forward` if a stack of it is compressed, or else its own."""
    if names := _stack_names(module):
        own: Any = module.own_class if isinstance(module, RoutedExperts) else type(module)
        if not any(name + _SUFFIX in module._modules for name in names):
            set_class(module, own)
        elif not isinstance(module, RoutedExperts):
            set_class(module, _routed_class(own))


@torch.no_grad()
def why_experts_differ(module: Any) -> str | None:
    """Return how our `forward` fails to do what a module's own does on a few tokens, if it does."""
    weight, name = getattr(module, _DOWN), type(module).__name__
    if isinstance(module, RoutedExperts):
        return None
    if len(getattr(module, _up_name(module))) != len(weight):  # LongCat's extra ones pass tokens on
        return f"the two stacks of its {name} have different numbers of experts"
    if weight.is_meta:
        return None
    if has_own_forward(module):
        return f"the forward of its {name} has been replaced"
    experts, features = len(weight), weight.shape[2 if _is_transposed(module) else 1]
    own, generator = inspect.unwrap(type(module).forward), torch.Generator().manual_seed(0)
    routed, twin = len(inspect.signature(own).parameters) > 2, shallow_copy(module)
    twin.training = False
    # Every second token is large, to meet any clamp, but not so large as to overflow float16.
    tokens = torch.randn(1 if routed else experts, 2, features, generator=generator)
    tokens[:, 1] *= 8 if weight.dtype is torch.float16 else 1024
    args = [tokens.flatten(0, 1).to(weight)]
    if routed:
        chosen = torch.tensor([[0, experts - 1], [experts // 2, 0]], device=weight.device)
        args += [chosen, torch.rand(2, 2, generator=generator).to(weight)]
    try:
        expected = own(twin, *args).cpu().double()  # MPS has no float64
        twin.__class__ = _routed_class(cast(Any, type(module)))
        gaps = (twin.forward(*args).cpu().double() - expected).norm(dim=-1)
    except Exception as error:  # it may take other arguments
        return f"{name}.forward() failed on a probe ({type(error).__name__}: {error})"
    limits = max(1e-4, 8 * torch.finfo(weight.dtype).eps) * expected.norm(dim=-1)
    is_same = ((gaps <= limits) | ~limits.isfinite()).all()
    return None if is_same else f"{name}.forward() computes more than a mixture of its experts"
