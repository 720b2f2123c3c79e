"""What packed layers compute while they are traced: a placeholder node stands for each weight.

Each layer runs the `forward` of its plain class. So any layer kind can be traced, and so can a
parent that reads its child's weight, and no weight is ever decoded.
"""

import functools
import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...nn.kinds.experts import RoutedExperts, stack_layers
from ...nn.kinds.grouped_linear import GroupedLinearKind
from ...utils.module_attributes import set_child, set_class
from ..base import is_dynamic_int8
from ..weights import Weight
from .rounding import check_input_grids, round_tokens

# The placeholder gives float32 [rows, cols]. Its attributes are `index`, the place of the weight in
# the list; `expert`, if it is only that part of a stack; and `int8_input`, which is 1 if the
# runtime may round what multiplies it.
DOMAIN, PLACEHOLDER = "torchsparse_ext", "PackedWeight"


class _TracedLayer:
    """Mixed into the class of a packed layer."""

    def placeholder(self: Any, rows: int, **attributes: int) -> Tensor:
        return torch.onnx.ops.symbolic(
            f"{DOMAIN}::{PLACEHOLDER}",
            [],
            self.placeholder_attributes | attributes,
            dtype=torch.float32,
            shape=(rows, self.packed_weight.shape[1]),
            version=1,
        )

    def rounded(self: Any, input: Tensor) -> Tensor:
        if (grid := self.activation_quantizer) is None:
            return input
        return self.kind.by_token(functools.partial(round_tokens, grid=grid.params), input)

    @property
    def weight(self: Any) -> Tensor:
        matrix = self.placeholder(self.packed_weight.shape[0])
        return self.kind.from_matrix(matrix, self.weight_shape)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if args:
            args = self.rounded(args[0]), *args[1:]
        else:
            kwargs |= {name: self.rounded(kwargs[name]) for name in list(kwargs)[:1]}
        return self.plain_class.forward(self, *args, **kwargs)


class _TracedExperts:
    """Mixed into a module of experts. Each expert gets nodes of its own, and only its tokens."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Tensor:
        x, *routing = inspect.signature(self.own_class.forward).bind(self, *args, **kwargs).args[1:]
        tokens = x.reshape(-1, x.shape[-1])
        if not routing:  # Llama 4 gives every expert a copy of every token
            copies = tokens.view(self.expert_count, -1, x.shape[-1])
            return torch.cat([self._run(copies[e], e) for e in range(self.expert_count)])
        chosen, shares = sorted(routing, key=Tensor.is_floating_point)
        chosen, shares = (t.reshape(-1, t.shape[-1]) for t in (chosen, shares))
        output = torch.zeros_like(tokens)
        for expert in range(self.expert_count):
            places, slots = (chosen == expert).nonzero().unbind(1)
            y = self._run(tokens[places], expert) * shares[places, slots].unsqueeze(1)
            output = output.index_put((places,), y, accumulate=True)
        return output.view(x.shape)

    def _product(self: Any, name: str, x: Tensor, expert: int) -> Tensor:
        if isinstance(layer := self.stacks[name], _TracedLayer):
            rows = layer.packed_weight.shape[0] // self.expert_count  # type: ignore[attr-defined]
            y = F.linear(layer.rounded(x), layer.placeholder(rows, expert=expert))
        else:
            weight = getattr(self, name)[expert]
            y = F.linear(x, weight.T if layer.is_transposed else weight)
        bias = getattr(self, f"{name}_bias", None)
        return y if bias is None else y + bias[expert]


@functools.cache
def _traced_class(mixin: Any, own: Any) -> Any:
    return type(own.__name__, (mixin, own), {})


def _mix_in_(mixin: Any, module: Any) -> None:
    set_class(module, _traced_class(mixin, module.__class__))


def check_traceable(weight: Weight) -> None:
    if isinstance(weight.layer.kind, GroupedLinearKind):
        raise ValueError(
            f"{weight.layer.plain_class.__name__} takes each expert's count of tokens, which an "
            "ONNX graph cannot follow; save() this model, and run it in PyTorch"
        )
    check_input_grids(weight)


def use_placeholders_(model: nn.Module, weights: list[Weight]) -> None:
    """Make the model fit for tracing, and for nothing else until a snapshot is restored."""
    for module in model.modules():
        if isinstance(module, RoutedExperts):
            stacks: dict[str, Any] = {k: layer for k, (_, layer) in stack_layers(module).items()}
            shapes = [vars(own).get("weight_shape") or own.weight.shape for own in stacks.values()]
            vars(module).update(stacks=stacks, expert_count=shapes[0][0])
            _mix_in_(_TracedExperts, module)
    for index, weight in enumerate(weights):
        for layer in set(weight.layers.values()):
            grid = layer.activation_quantizer
            is_int8 = grid is not None and is_dynamic_int8(grid)
            vars(layer)["placeholder_attributes"] = {"index": index, "int8_input": int(is_int8)}
            vars(layer)["activation_quantizer"] = None if is_int8 else grid
            set_child(layer, "packed_weight", layer.packed_weight, owned=False)
            _mix_in_(_TracedLayer, layer)
