"""Finds a layer's *dependents*: the modules that must lose the same rows, heads or channels."""

import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from torch import nn

from ..model.modules import first_names, walk
from ..nn.kind import Kind, kind_of, why_not_basic
from ..nn.kinds.conv import is_depthwise
from ..nn.projection import Projection
from ..nn.resizing import PER_FEATURE, axes, size_of
from ..pruning import Channels, Heads, Member, StructuredPattern
from ..pruning.patterns import Side
from ..utils.errors import located
from ..utils.targets import as_list, describe, matches
from . import transformer_layers
from .tracing import TraceError, trace_calls, trace_dependents


class UnitGroup(NamedTuple):
    """How many rows, heads or channels a layer has, and the modules that share them."""

    units: int
    dependents: tuple[Member, ...]


class DependentFinder:
    """Finds the dependents for a recipe's structured rules, and refuses rules that overlap."""

    def __init__(self, model: nn.Module) -> None:
        self.modules = dict(walk(model))
        self.names = first_names(model)
        self._trace = functools.cache(trace_calls)  # many layers may have the same ancestor
        self._claims: dict[tuple[nn.Module, str], str] = {}  # the layer that each side shrinks with
        self._owner_counts = Counter(id(p) for m in self.names for p in m.parameters(recurse=False))

    def named_dependents(
        self, pattern: StructuredPattern, layers: Sequence[nn.Module]
    ) -> list[list[nn.Module] | None]:
        """Split the modules that `pattern.dependents` matches evenly among `layers`, in order."""
        if pattern.dependents is None:
            return [None] * len(layers)
        shares: list[list[nn.Module]] = [[] for _ in layers]
        for target in as_list(pattern.dependents):
            found = [
                module
                for module, name in self.names.items()
                if matches(target, name, module)
                and (kind_of(module) or isinstance(module, PER_FEATURE))
                and (len(layers) > 1 or module is not layers[0])
            ]
            each, rest = divmod(len(found), len(layers))
            if rest or not each:
                raise ValueError(
                    f"the dependent {describe(target)} matches {len(found)} modules for "
                    f"{len(layers)} layers; it must match as many for each, in the same order"
                )
            for index, share in enumerate(shares):
                share += found[index * each : (index + 1) * each]
        return [list(dict.fromkeys(share)) for share in shares]

    def find(
        self, pattern: StructuredPattern, name: str, layer: nn.Module, named: list[nn.Module] | None
    ) -> UnitGroup:
        """Return the layer's unit count and dependents. `named` are those the user gave, if any.

        Raise a ValueError that names the layer if removing units would change the model's output.
        """
        with located(name):
            self._check_kind(pattern, layer, shrinks=named != [])
            if isinstance(pattern, Heads):
                cut = self._find_for_heads(pattern, name, layer, named)
            else:
                cut = self._find_for_outputs(name, layer, named)
            for module, side, _ in (Member(layer, pattern.side), *cut.dependents):
                self._claim(module, side, name, shrinks=bool(cut.dependents))
        return cut

    def _check_kind(self, pattern: StructuredPattern, layer: nn.Module, shrinks: bool) -> None:
        kind = cast(Kind, kind_of(layer))
        if pattern.name not in kind.structured_patterns:
            needed = "a convolution" if isinstance(pattern, Channels) else "a linear layer"
            other = "".join(kind.structured_patterns[:1]).title()
            remedy = f"use {other}()" if other else "exclude it"
            raise ValueError(f"pattern '{pattern}' needs {needed}; {remedy}")
        if isinstance(layer, Projection):
            raise ValueError(transformer_layers.ROWS_ARE_HEADS)
        if shrinks and getattr(layer, "groups", 1) != 1:
            raise ValueError(
                "its channels are grouped, so they cannot be removed one by one; exclude it, or "
                "pass dependents=[] to mask them only"
            )

    def _find_for_outputs(self, name: str, layer: Any, named: list[nn.Module] | None) -> UnitGroup:
        units = layer.weight.shape[cast(Kind, kind_of(layer)).transposed]
        if named == []:
            return UnitGroup(units, ())
        ancestors = self._ancestors(name)
        try:
            members = trace_dependents(layer, ancestors, self._trace)
        except TraceError as reason:
            if named is None:
                members = transformer_layers.feed_forward_dependents(self.modules, name)
            else:
                members = [Member(module, _guess_side(module, units)) for module in named]
            if not members or any(hasattr(m, "config") for m in ancestors.values()):
                transformer_layers.check_rows_are_removable(name)
            if not members:
                raise ValueError(
                    f"the layers that read it cannot be found, as {reason}; name them in the "
                    "pattern's dependents"
                ) from None
        if named is not None:
            self._check_named(named, [member.module for member in members])
        if not any(member.side == "inputs" for member in members):
            raise ValueError("none of its dependents reads its outputs; add the layer that does")
        for module, side, _ in members:
            size = size_of(module, side)
            flattened = side == "inputs" and _is_spatial(layer) and not _is_spatial(module)
            if size is not None and (size % units if flattened else size != units):
                raise ValueError(
                    f"it has {units} outputs, but its dependent {self.names[module]} "
                    f"has {size} {side}"
                )
        return UnitGroup(units, tuple(members))

    def _find_for_heads(
        self, pattern: Heads, name: str, layer: nn.Module, named: list[nn.Module] | None
    ) -> UnitGroup:
        width = size_of(layer, "inputs") or 0
        attention = transformer_layers.find_attention(self.modules, name)
        if attention is None and named is None:
            raise ValueError(
                "it is not the output projection of a known attention module; target that "
                "projection, or name query, key and value in the pattern's dependents"
            )
        qkv = attention.projections if named is None and attention else named or []
        if attention is not None and named:
            self._check_named(named, attention.projections)
        sibling = self.names[qkv[0]] if qkv else name
        parent = attention.name if attention else sibling.rpartition(".")[0]
        heads = transformer_layers.count_heads(self.modules[parent], width)
        units = pattern.count or heads
        if units is None:
            raise ValueError("its number of heads cannot be found; pass Heads(count=...)")
        if width % units or (qkv and heads and heads % units):
            raise ValueError(
                f"its {heads or width} {'heads' if heads else 'inputs'} do not divide into "
                f"{units}; correct the count"
            )
        members = tuple(self._qkv_member(module, width, heads or units, units) for module in qkv)
        if qkv and heads and attention is not None:
            self._check_no_per_head_parameters(parent, [layer, *qkv], width // heads)
        return UnitGroup(units, members)

    def _qkv_member(self, module: nn.Module, width: int, heads: int, units: int) -> Member:
        """Check a query, key, value or fused projection. `width` is that of all `heads`."""
        if isinstance(module, nn.MultiheadAttention):
            return Member(module, "outputs")
        name, size = self.names[module], size_of(module, "outputs") or 0
        parts, head_width = max(size // width, 1), width // heads
        if name.endswith("query_key_value") or (size > width and size % width) or parts > 3:
            raise ValueError(f"{name} is not query, key and value in equal slices; exclude it")
        shared = size // parts // head_width
        if not shared or size // parts % head_width:
            raise ValueError(f"{name} has {size} outputs, which are not heads of {head_width}")
        if shared % units:
            raise ValueError(
                f"its {heads} heads are grouped, sharing the {shared} heads of {name}, so they "
                f"cannot be removed one by one; pass Heads(count={shared}) to remove whole groups"
            )
        return Member(module, "outputs", parts)

    def _check_no_per_head_parameters(
        self, parent: str, known: list[nn.Module], head_width: int
    ) -> None:
        """Raise if the attention has a parameter, outside `known`, that the heads may not share."""
        own = {id(parameter) for module in known for parameter in module.parameters()}
        for name, parameter in self.modules[parent].named_parameters():
            if id(parameter) not in own and parameter.shape[-1:] != (head_width,):
                raise ValueError(
                    f"{parent}.{name} may belong to particular heads, and cannot be cut with them; "
                    "exclude it, or pass dependents=[] to mask only"
                )

    def _check_named(self, named: list[nn.Module], found: list[nn.Module]) -> None:
        """Raise unless the dependents that the user named are exactly those that were found."""
        if missing := [self.names[module] for module in found if module not in named]:
            raise ValueError(f"{missing[0]} depends on it too; add it to the dependents")
        if extra := [self.names[module] for module in named if module not in found]:
            raise ValueError(f"{extra[0]} does not depend on it; remove it from the dependents")

    def _claim(self, module: nn.Module, side: Side, layer_name: str, shrinks: bool) -> None:
        """Record that this side of `module` is pruned with a layer. Raise if it cannot be."""
        name = self.names[module]
        if (earlier := self._claims.setdefault((module, side), layer_name)) != layer_name:
            raise ValueError(
                f"the {side} of {name} are already cut along with {earlier}; "
                "select only one of the two"
            )
        if any(self._owner_counts[id(p)] > 1 for p in module.parameters(recurse=False)):
            raise ValueError(
                f"{name} is tied to another layer, which would not shrink with it; exclude it"
            )
        if not shrinks:
            return
        if kind_of(module) and (reason := why_not_basic(module)):
            raise ValueError(f"its dependent {name} cannot be cut, as {reason}")
        if side not in axes(module):
            is_grouped = getattr(module, "groups", 1) != 1
            what = "a grouped convolution" if is_grouped else f"a {type(module).__name__}"
            raise ValueError(
                f"its dependent {name} is {what}, whose {side} cannot be cut; exclude it"
            )

    def _ancestors(self, name: str) -> dict[str, nn.Module]:
        """Return the modules above `name`, by name, from its parent up to the model."""
        parts = name.split(".") if name else []
        names = (".".join(parts[:length]) for length in reversed(range(len(parts))))
        return {ancestor: self.modules[ancestor] for ancestor in names}


def _guess_side(module: nn.Module, units: int) -> Side:
    """Tell from its sizes which side of a named dependent shrinks, when tracing has failed.

    A layer with `units` outputs and another number of inputs is the other half of a gated MLP.
    """
    inputs, outputs = size_of(module, "inputs"), size_of(module, "outputs")
    reads = (inputs or 0) == units or (outputs != units and not is_depthwise(module))
    return "inputs" if reads and kind_of(module) else "outputs"


def _is_spatial(module: nn.Module) -> bool:
    return (kind := kind_of(module)) is not None and kind.spatial_dims > 0
