"""Sorts a model's layers by the part that they play, which decides how they are compressed."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from ..model.blocks import find_blocks
from ..model.modules import is_pretrained, unwrap
from ..model.ties import Tie, find_ties
from ..nn.kind import kind_of, matrix_of

SOUND_INPUTS = ("input_values", "input_features")

# Outside the blocks, a smaller layer is not worth any loss. Nor is a filter of fewer weights, such
# as a depthwise one, which is also the most sensitive to rounding.
_FEWEST_WEIGHTS, _SHORTEST_FILTER = 1 << 14, 32


@dataclass(frozen=True)
class Roles:
    """The weights to compress, by their first names. The rest, such as routers, stay floats."""

    ties: dict[str, Tie]  # of all weights, whatever their role
    body: list[str]  # the linear layers, experts and convolutions of the repeated blocks
    ends: list[str]  # the token embedding and the output head
    others: list[str]  # the other large layers
    is_causal_lm: bool
    reads_sound: bool
    obstacle: str | None  # why the body is empty, if it is


def find_roles(model: nn.Module) -> Roles:
    """In a model with no repeated blocks, all layers but the embeddings are the body."""
    model = unwrap(model)
    ties = {tie.name: tie for tie in find_ties(model)}
    blocks = {unwrap(model.get_submodule(name)) for name in find_blocks(model)}
    routers, end_layers = set(_routers(model)), _end_layers(model)
    body, ends, others, blocked = [], [], [], []
    for name, tie in ties.items():
        first = tie.layers[0]
        if kind_of(first) is None or first in routers:
            continue
        is_inside = not blocks or blocks.intersection(tie.ancestors[name])
        is_end = not end_layers.isdisjoint(tie.layers)
        is_body = is_inside and not is_end and not takes_indices(first)
        if tie.obstacle:
            blocked += [f"{name}: {tie.obstacle}"] * bool(is_body)
        elif _has_short_filters(first):
            continue
        elif is_body:
            body.append(name)
        elif is_end:
            ends.append(name)
        elif matrix_of(first).numel() >= _FEWEST_WEIGHTS:
            others.append(name)
    obstacle = f"{type(model).__name__} has no linear layer or convolution to compress"
    if blocked:
        obstacle = (
            f"no layer in the blocks of {type(model).__name__} can be compressed: {blocked[0]}"
        )
    reads_sound = getattr(model, "main_input_name", None) in SOUND_INPUTS
    return Roles(
        ties, body, ends, others, is_causal_lm(model), reads_sound, None if body else obstacle
    )


def is_causal_lm(model: Any) -> bool:
    """Return whether `model` continues a text, as a decoder with no encoder does."""
    reads_text = is_pretrained(model) and model.main_input_name == "input_ids"
    return reads_text and model.can_generate() and not model.config.is_encoder_decoder


def takes_indices(layer: nn.Module) -> bool:
    return (kind := kind_of(layer)) is not None and kind.takes_indices


def _has_short_filters(layer: Any) -> bool:
    is_candidate = isinstance(layer, nn.Conv1d) or getattr(layer, "groups", 1) > 1
    return is_candidate and matrix_of(layer).shape[1] < _SHORTEST_FILTER


def _routers(model: nn.Module) -> Iterator[nn.Module]:
    """Yield the linear layers beside some experts that have one output for each, or just one."""
    for module in model.modules():
        if (experts := module._modules.get("experts")) is None:
            continue
        stacks = (len(p) for p in experts.parameters(recurse=False) if p.dim() == 3)
        sizes = (1, next(stacks, len(experts._modules)))
        for path, layer in module.named_modules():
            is_beside = isinstance(layer, nn.Linear) and "experts." not in path
            if is_beside and layer.out_features in sizes:
                yield layer


def _end_layers(model: Any) -> set[nn.Module]:
    """Return the token embedding and the output head. An image model has neither."""
    if not is_pretrained(model):
        return set(filter(takes_indices, model.modules()))
    try:
        ends = (model.get_input_embeddings(), model.get_output_embeddings())
    except NotImplementedError:  # a multimodal model, such as CLIP
        return set()
    return {layer for layer in ends if isinstance(layer, nn.Embedding | nn.Linear)}
