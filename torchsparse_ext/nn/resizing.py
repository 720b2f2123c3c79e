"""Removes outputs or inputs from a plain module, and keeps its size attributes true."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ..pruning.patterns import Side
from .kind import Axis, kind_of
from .kinds.attention import HEADS_AXIS
from .projection import Projection

# An attribute of a shrunk module: {size attribute: its original value}. `save` records these.
ORIGINAL_SIZES = "_sizes_before_shrinking"

# The names under which blocks keep a count of heads or a width that shrinking changes.
HEAD_SIZES = (
    *("num_heads", "num_attention_heads", "n_heads", "n_head", "num_key_value_heads"),
    *("all_head_size", "split_size", "inner_dim", "attn_dim"),
)
WIDTH_SIZES = ("intermediate_size", "ffn_dim", "hidden_features")

# Modules that treat each feature on its own, and so shrink with the layer before them.
PER_FEATURE = (nn.modules.batchnorm._NormBase, nn.PReLU)


def axes(module: nn.Module) -> dict[Side, Axis]:
    """Return the sides along which the module can be cut."""
    if isinstance(module, nn.MultiheadAttention):
        return {"outputs": HEADS_AXIS}
    if isinstance(module, PER_FEATURE):
        size = "num_parameters" if isinstance(module, nn.PReLU) else "num_features"
        tensors = dict.fromkeys(("weight", "bias", "running_mean", "running_var"), 0)
        return {"outputs": ((size,), tensors)}
    return kind.axes(module) if (kind := kind_of(module)) else {}


def size_of(module: nn.Module, side: Side) -> int | None:
    axis = axes(module).get(side)
    return None if axis is None else getattr(module, axis[0][0])


@torch.no_grad()
def narrow_(module: nn.Module, side: Side, kept: Tensor) -> None:
    """Cut `side` down to the units where `kept` is true, making new parameters."""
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
    """Return the new value of each attribute in `names` that is a multiple of the unit count."""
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
