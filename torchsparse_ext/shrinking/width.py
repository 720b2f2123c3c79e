"""Removes pruned rows, heads and channels, and gives a fresh model the same sizes to load into."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn

from ..model.modules import first_names, walk
from ..nn import SparseLayer, resizing
from ..nn.kind import CompressedLayer
from ..nn.projection import Projection
from ..nn.resizing import HEAD_SIZES, WIDTH_SIZES
from ..pruning import Member, StructuredPruning
from ..pruning.patterns import Side
from ..quantization import Submatrix
from ..utils.errors import located


class ShrinkPlan:
    """A plan of what to remove from each module, made while the layers still have their masks."""

    def __init__(
        self, model: nn.Module, structures: Iterable[tuple[nn.Module, StructuredPruning]]
    ) -> None:
        self._sides: dict[nn.Module, dict[Side, Tensor]] = defaultdict(dict)
        self._attributes: dict[nn.Module, dict[str, int]] = defaultdict(dict)
        modules, names = dict(walk(model)), first_names(model)
        for layer, structure in structures:
            if not structure.dependents or not structure.enabled:
                continue
            for module, side, parts in (Member(layer, structure.side), *structure.dependents):
                if module not in names:
                    raise ValueError(
                        f"{names[layer]}: a layer that shrinks with it is no longer in the model; "
                        "use finalize() without shrink."
                    )
                self._plan(module, side, structure.kept(resizing.size_of(module, side) or 0, parts))
                parent = modules[names[module].rpartition(".")[0]]
                if not isinstance(parent, nn.MultiheadAttention):
                    self._attributes[parent] |= _parent_sizes(parent, structure)

    def __bool__(self) -> bool:
        return bool(self._sides)

    def kept(self, layer: SparseLayer) -> Submatrix:
        """Return the rows and columns that stay of the layer's [outputs, inputs] weight."""
        device = layer.weight.device  # the mask may be another layer's, on another GPU
        sides = {side: kept.to(device) for side, kept in self._sides.get(layer, {}).items()}
        if (inputs := sides.get("inputs")) is not None:
            inputs = inputs.repeat_interleave(layer.matrix().shape[1] // len(inputs))
        return Submatrix(sides.get("outputs"), inputs)

    def apply_(self) -> None:
        """Shrink the modules. Call this after the training layers have become plain ones."""
        for module, sides in self._sides.items():
            for side, kept in sides.items():
                resizing.narrow_(module, side, kept)
        for module, sizes in self._attributes.items():
            resizing.set_sizes_(module, sizes)

    def _plan(self, module: nn.Module, side: Side, kept: Tensor) -> None:
        """Record what stays of a module, and of its projections if it is a MultiheadAttention."""
        self._sides[module][side] = kept
        for child in module.children():
            if isinstance(child, Projection):
                parts = 3 if child.name == "in_proj" else 1
                rows = kept.repeat_interleave(child.out_features // parts // len(kept))
                self._sides[child][side] = rows.repeat(parts)


def _parent_sizes(parent: nn.Module, structure: StructuredPruning) -> dict[str, int]:
    """Return the new head counts or widths for the attributes of a shrinking layer's parent."""
    if structure.side == "inputs":
        return resizing.scaled(parent, HEAD_SIZES, structure.mask)
    widths = tuple(name for name in WIDTH_SIZES if vars(parent).get(name) == structure.units)
    return resizing.scaled(parent, widths, structure.mask)


def resized_modules(model: nn.Module) -> dict[str, dict[str, list[int]]]:
    """Map each shrunk module's name to {size attribute: [original value, current value]}."""
    return {
        name: {key: [before, getattr(module, key)] for key, before in sizes.items()}
        for module, name in first_names(model).items()
        if (sizes := resizing.original_sizes(module))
    }


def resize_(model: nn.Module, resized: Mapping[str, Mapping[str, Sequence[int]]]) -> None:
    """Give the model the sizes that `resized_modules` lists, so that shrunk weights can load."""
    modules = dict(walk(model))
    for name, sizes in resized.items():
        with located(name):
            if name not in modules:
                raise ValueError("it is shrunk in the file, and the model has no such module")
            _resize_module(modules[name], sizes)


def _resize_module(module: nn.Module, sizes: Mapping[str, Sequence[int]]) -> None:
    sides = resizing.axes(module)
    own = [name for attributes, _ in sides.values() for name in attributes]
    for name, (before, after) in sizes.items():
        found = vars(module).get(name)
        if name not in (own or (*HEAD_SIZES, *WIDTH_SIZES)) or not 0 < after <= before:
            raise ValueError(
                f"the file shrinks its {name} from {before} to {after}, which cannot be right"
            )
        if found not in (before, after):
            raise ValueError(
                f"the file shrinks its {name} from {before}, and here it is {found}; "
                "build the model as it was before it was compressed"
            )
    for side, (attributes, _) in sides.items():
        size = getattr(module, attributes[0])
        if (after := sizes.get(attributes[0], [size])[-1]) != size:
            if any(isinstance(part, CompressedLayer) for part in module.modules()):
                raise ValueError("it is shrunk in the file and compressed here; load a fresh model")
            resizing.narrow_(module, side, torch.arange(size) < after)
    if not sides:
        resizing.set_sizes_(module, {name: after for name, (_, after) in sizes.items()})
