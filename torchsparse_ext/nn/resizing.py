"""Removes outputs or inputs from a plain module, and keeps its size attributes true."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ..pruning.patterns import Side
from .kind import CONV1D, CONV2D, LINEAR, kind_of
from .projection import PROJECTIONS, Projection

# What was changed, as {attribute: its first value}. It is how `save` knows what `load` must resize.
ORIGINAL_SIZES = "_sizes_before_shrinking"

# The names under which blocks keep a count of heads or a width that shrinking changes.
HEAD_SIZES = (
    *("num_heads", "num_attention_heads", "n_heads", "n_head", "num_key_value_heads"),
    *("all_head_size", "split_size", "inner_dim", "attn_dim"),
)
WIDTH_SIZES = ("intermediate_size", "ffn_dim", "hidden_features")

# Each holds one number for each feature, and treats the features apart.
PER_FEATURE = (nn.modules.batchnorm._NormBase, nn.PReLU)

Axis = tuple[tuple[str, ...], dict[str, int]]  # size attributes; tensors, each with its dimension


def is_depthwise(module: nn.Module) -> bool:
    return (
        isinstance(module, nn.Conv2d)
        and 1 < module.groups == len(module.weight) == module.in_channels
    )


def axes(module: nn.Module) -> dict[Side, Axis]:
    """The sides along which the module can be cut."""
    kind, filters = kind_of(module), {"weight": 0, "bias": 0}
    if isinstance(module, nn.MultiheadAttention):
        tensors = {f"{name}_weight": 0 for name in PROJECTIONS}
        return {
            "outputs": (("num_heads",), tensors | {"in_proj_bias": 0, "bias_k": 2, "bias_v": 2})
        }
    if isinstance(module, PER_FEATURE):
        size = "num_parameters" if isinstance(module, nn.PReLU) else "num_features"
        return {"outputs": ((size,), filters | {"running_mean": 0, "running_var": 0})}
    if is_depthwise(module):
        return {"outputs": (("out_channels", "in_channels", "groups"), filters)}
    if kind == CONV2D and module.groups == 1:
        return {
            "outputs": (("out_channels",), filters),
            "inputs": (("in_channels",), {"weight": 1}),
        }
    if kind == LINEAR:
        return {
            "outputs": (("out_features",), filters),
            "inputs": (("in_features",), {"weight": 1}),
        }
    if kind == CONV1D:
        return {"outputs": (("nf",), {"weight": 1, "bias": 0}), "inputs": (("nx",), {"weight": 0})}
    return {}


def size_of(module: nn.Module, side: Side) -> int | None:
    axis = axes(module).get(side)
    return None if axis is None else getattr(module, axis[0][0])


@torch.no_grad()
def narrow_(module: nn.Module, side: Side, kept: Tensor) -> None:
    """Leaves the units that the bool `kept` marks along `side`, in new parameters."""
    sizes, tensors = axes(module)[side]
    for name, dim in tensors.items():
        container: dict = module._parameters if name in module._parameters else module._buffers
        if (old := container.get(name)) is not None:
            fused = 3 if name.startswith("in_proj") else 1
            marks = kept.repeat_interleave(old.shape[dim] // fused // len(kept)).repeat(fused)
            with torch.inference_mode(False):
                new = old.detach().index_select(dim, marks.nonzero()[:, 0].to(old.device))
                if old.dim() == 4 and not old.is_contiguous():
                    new = new.contiguous(memory_format=torch.channels_last)
                is_parameter = isinstance(old, nn.Parameter)
                container[name] = nn.Parameter(new, old.requires_grad) if is_parameter else new
    set_sizes_(module, scaled(module, sizes, kept))


def scaled(module: nn.Module, names: tuple[str, ...], kept: Tensor) -> dict[str, int]:
    """Those of the attributes `names` that count the units of `kept`, as they are after the cut."""
    sizes = {name: size for name in names if type(size := vars(module).get(name)) is int}
    units, left = len(kept), int(kept.count_nonzero())
    return {name: size // units * left for name, size in sizes.items() if size % units == 0}


def set_sizes_(module: nn.Module, sizes: Mapping[str, int]) -> None:
    before = {name: getattr(module, name) for name in sizes}
    if sizes and not isinstance(module, Projection):  # which takes its sizes from its attention
        vars(module)[ORIGINAL_SIZES] = before | original_sizes(module)
    vars(module).update(sizes)


def original_sizes(module: nn.Module) -> dict[str, int]:
    return vars(module).get(ORIGINAL_SIZES, {})
