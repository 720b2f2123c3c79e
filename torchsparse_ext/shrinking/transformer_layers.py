"""Recognizes the layers of common transformer blocks by name, as many cannot be traced."""

from typing import NamedTuple

from torch import nn

from ..nn.kind import kind_of
from ..pruning import Member

# The first and second layer of a feed-forward network, by their paths within the block.
_FEED_FORWARD = {
    "intermediate.dense": "output.dense",
    "linear1": "linear2",
    "lin1": "lin2",
    "fc1": "fc2",
    "wi": "wo",
}
_OUTPUT_PROJECTIONS = ("c_proj", "down_proj", "o_proj", "out_proj", "out_lin")

# An attention's output projection, and its query, key and value projections.
_ATTENTION = [
    ("output.dense", ("self.query", "self.key", "self.value")),
    ("output.dense", ("attention.query", "attention.key", "attention.value")),
    ("o_proj", ("q_proj", "k_proj", "v_proj")),
    ("out_proj", ("q_proj", "k_proj", "v_proj")),
    ("out_lin", ("q_lin", "k_lin", "v_lin")),
    ("c_proj", ("q_attn", "c_attn")),
    ("c_proj", ("c_attn",)),
]
_QKV_NAMES = {path.rpartition(".")[2] for _, paths in _ATTENTION for path in paths}

_HEAD_WIDTHS = ("head_dim", "attention_head_size")
_HEAD_COUNTS = ("num_heads", "num_attention_heads", "n_heads", "n_head")

ROWS_ARE_HEADS = "its rows make up attention heads; use Heads() on the output projection"

Modules = dict[str, nn.Module]


class Attention(NamedTuple):
    name: str  # of the module that holds the projections
    projections: list[nn.Module]


def _ends_with(name: str, path: str) -> bool:
    return f".{name}".endswith(f".{path}")


def _sibling(modules: Modules, name: str, own_path: str, path: str) -> nn.Module | None:
    """If `name` ends with `own_path`, return the layer at `path` in the same block, if any."""
    found = modules.get(name.removesuffix(own_path) + path) if _ends_with(name, own_path) else None
    return found if found is not None and kind_of(found) is not None else None


def feed_forward_dependents(modules: Modules, name: str) -> list[Member]:
    """Return the second layer of the feed-forward network that `name` begins, if it is known."""
    for first, second in _FEED_FORWARD.items():
        if (reader := _sibling(modules, name, first, second)) is not None:
            block = name.removesuffix(first)
            if f"{block}ffn_layernorm" not in modules and f"{block}gate" not in modules:
                return [Member(reader, "inputs")]
    return []


def check_rows_are_removable(name: str) -> None:
    """Raise if a transformer's layer of this name cannot lose rows."""
    if any(_ends_with(name, path) for path in (*_OUTPUT_PROJECTIONS, *_FEED_FORWARD.values())):
        raise ValueError(
            "its outputs join the residual stream, which keeps its width; prune the first layer "
            "of the feed-forward block, or pass dependents=[] to mask only"
        ) from None
    if name.rpartition(".")[2] in (*_QKV_NAMES, "in_proj"):
        raise ValueError(ROWS_ARE_HEADS) from None


def find_attention(modules: Modules, name: str) -> Attention | None:
    """Return the attention whose output projection is called `name`, if it is a known one."""
    parent = name.rpartition(".")[0]
    if _ends_with(name, "out_proj") and isinstance(modules[parent], nn.MultiheadAttention):
        return Attention(parent, [modules[parent]])
    for output, paths in _ATTENTION:
        found = [m for path in paths if (m := _sibling(modules, name, output, path)) is not None]
        if len(found) == len(paths):
            return Attention((name.removesuffix(output) + paths[0]).rpartition(".")[0], found)
    return None


def count_heads(attention: nn.Module, width: int) -> int | None:
    """Read the number of heads from the module's attributes. `width` is that of all heads."""
    for attribute in (*_HEAD_WIDTHS, *_HEAD_COUNTS):
        if type(size := getattr(attention, attribute, None)) is int and size > 0:
            return width // size if attribute in _HEAD_WIDTHS else size
    return None
