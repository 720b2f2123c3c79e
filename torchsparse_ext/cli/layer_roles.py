"""Sorts a Transformers model's layers by their roles, which the default rules go by."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import nn

from ..model.blocks import find_blocks
from ..model.modules import prefix_of
from ..model.ties import find_ties
from ..nn.kind import kind_of, matrix_of

# Outside the blocks, a smaller layer is not worth any loss. Nor is a Conv1d of shorter filters.
_FEWEST_WEIGHTS, _SHORTEST_FILTER = 1 << 14, 32


class LayerRoles:
    """The names of the layers of each role. Routers have none, so they stay floats."""

    def __init__(self, model: Any) -> None:
        self._model, ties = model, find_ties(model)
        self._obstacles = {name: tie.obstacle for tie in ties for name in tie.members}
        self.layers = {n: m for tie in ties for n, m in tie.members.items() if kind_of(m)}
        inside = {m for block in find_blocks(model) for m in model.get_submodule(block).modules()}
        inside_names = {
            name
            for tie in ties
            for name, ancestors in tie.ancestors.items()
            if ancestors
            and ancestors[-1] in inside
            and not isinstance(tie.members[name], nn.Embedding)
        }
        left_out = {*_routers(model), *filter(self._has_short_filters, self.layers)}
        self._in_blocks = [n for n in self.layers if n in inside_names and n not in left_out]
        ends = _embedding_and_head(model)
        self.ends: list[str] = []  # the token embedding, the output head, and what is tied to them
        self.others: list[str] = []  # the other large layers
        for tie in ties:
            names = [*tie.members]
            if tie.obstacle or {*names} & inside_names or {*names} & left_out:
                continue
            if any(layer in ends for layer in tie.layers):
                self.ends += names
            elif matrix_of(tie.layers[0]).numel() >= _FEWEST_WEIGHTS:
                self.others += names

    def in_blocks(self) -> list[str]:
        """Return the linear layers, experts and convolutions of the repeated blocks, or raise."""
        names, model = self._in_blocks, type(self._model).__name__
        if not names:
            raise ValueError(
                f"{model} has no repeated blocks for the flags to select; "
                "name its layers in a --recipe."
            )
        if all(map(self._obstacles.get, names)):
            raise ValueError(
                f"no layer in the blocks of {model} can be compressed: "
                f"{names[0]}: {self._obstacles[names[0]]}."
            )
        return names

    def targets(self, names: list[str]) -> list[str]:
        """Return regular expressions for just these layers; one for all blocks, where that fits."""
        chosen, present = (Counter(map(_in_any_block, each)) for each in (names, self.layers))
        wide = ((name, _in_any_block(name)) for name in names)
        found = (
            regex if chosen[regex] == present[regex] else f"^{re.escape(name)}$"
            for name, regex in wide
        )
        return list(dict.fromkeys(found))

    def _has_short_filters(self, name: str) -> bool:
        layer = self.layers[name]
        return isinstance(layer, nn.Conv1d) and matrix_of(layer).shape[1] < _SHORTEST_FILTER


def _routers(model: nn.Module) -> Iterator[str]:
    """Yield the linear layers beside some experts that have one output for each, or just one."""
    for name, module in model.named_modules():
        if (experts := module._modules.get("experts")) is None:
            continue
        stacks = (len(p) for p in experts.parameters(recurse=False) if p.dim() == 3)
        sizes = (1, next(stacks, len(experts._modules)))
        for path, layer in module.named_modules():
            if (
                isinstance(layer, nn.Linear)
                and layer.out_features in sizes
                and "experts." not in path
            ):
                yield prefix_of(name) + path


def _embedding_and_head(model: Any) -> list[nn.Module]:
    try:
        ends = (model.get_input_embeddings(), model.get_output_embeddings())
    except NotImplementedError:  # a multimodal model, such as CLIP
        return []
    return [layer for layer in ends if isinstance(layer, nn.Embedding | nn.Linear)]


def _in_any_block(name: str) -> str:
    parts = (r"\d+" if part.isdigit() else re.escape(part) for part in name.split("."))
    return "^" + r"\.".join(parts) + "$"
