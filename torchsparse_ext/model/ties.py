"""Finds a model's weight matrices, the layers that share each, and what cannot be compressed."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import Tensor, nn

from ..nn import PackedLayer, SparseLayer
from ..nn.convert import why_not_mixable
from ..nn.kind import Kind, kind_of, weight_of, why_unsupported
from ..nn.kinds.attention import is_attention, projection_layers, why_out_proj_is_bypassed
from ..nn.projection import PROJECTIONS
from ..nn.sparse import MASKS
from ..transform import Transform
from ..utils.targets import Targets, as_list, matches
from .modules import prefix_of, walk


@dataclass
class Tie:
    """The modules that share one weight, in the model's order. An untied layer is a tie of one."""

    members: dict[str, nn.Module] = field(default_factory=dict)  # under every name that they have
    obstacle: str | None = None  # why they cannot be compressed
    ancestors: dict[str, list[nn.Module]] = field(default_factory=dict)  # of each member

    @property
    def name(self) -> str:
        return next(iter(self.members))

    @property
    def layers(self) -> list[nn.Module]:
        return list({id(layer): layer for layer in self.members.values()}.values())

    @property
    def kinds(self) -> dict[str, str]:
        kinds = {name: kind_of(layer) or type(layer) for name, layer in self.members.items()}
        return {name: k.name if isinstance(k, Kind) else k.__name__ for name, k in kinds.items()}

    @property
    def is_training(self) -> bool:
        return any(isinstance(layer, SparseLayer) for layer in self.layers)

    def matching(self, targets: Targets) -> list[str]:
        """Return the names of the members that `targets` selects. A class selects all inside it."""
        return [
            name
            for name, layer in self.members.items()
            for target in as_list(targets)
            if any(matches(target, alias, layer) for alias in self._aliases(name))
            or (
                isinstance(target, type)
                and any(isinstance(m, target) for m in self.ancestors[name])
            )
        ]

    def _aliases(self, name: str) -> list[str]:
        """Return the names that select a member: a projection's include its attention's."""
        if not self.ancestors[name] or not is_attention(self.ancestors[name][-1]):
            return [name]
        parent, _, own = name.rpartition(".")
        return [name, parent, *[f"{name}_weight"] * (own in PROJECTIONS)]


def own_matrices(module: nn.Module) -> list[Tensor]:
    parameters = module.parameters(recurse=False)
    return [p for p in parameters if not isinstance(p, nn.UninitializedParameter) and p.dim() > 1]


def walk_layers(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yield what `walk` does, and the input projections of each attention as layers."""
    projections: dict[nn.Module, dict[str, nn.Module]] = {}
    for name, module in walk(model):
        yield name, module
        for part, layer in projections.setdefault(module, projection_layers(module)).items():
            yield prefix_of(name) + part, layer


def find_ties(model: nn.Module) -> list[Tie]:
    """Group every layer, and every other module with a matrix of its own, by its weight."""
    ties: dict[int, Tie] = defaultdict(Tie)
    holders: dict[int, list[tuple[str, str]]] = defaultdict(list)  # of each parameter, by its id
    lineages: dict[str, list[nn.Module]] = {}  # from the model down to each module
    bypassed = {}
    for name, module in walk_layers(model):
        if isinstance(module, Transform):
            continue
        ancestors = lineages[name.rpartition(".")[0]] if name else []
        lineages[name] = [*ancestors, module]
        for attribute, parameter in module._parameters.items():
            if is_attention(module) and attribute.endswith("_weight"):  # a projection borrows it
                holders[id(parameter)].append((prefix_of(name) + attribute[:-7], "weight"))
            else:
                holders[id(parameter)].append((name, attribute))
        if reason := why_out_proj_is_bypassed(module):
            bypassed[id(module.out_proj)] = reason
        if isinstance(module, PackedLayer):
            key = id(module.packed_weight)
        elif kind_of(module) is not None:
            key = id(module if (weight := weight_of(module)) is None else weight)
        elif own_matrices(module) and not is_attention(module):
            key = id(module)
        else:
            continue
        ties[key].members[name], ties[key].ancestors[name] = module, ancestors

    for key, tie in ties.items():
        for name, layer in tie.members.items():
            reason = why_unsupported(layer) or why_not_mixable(layer) or bypassed.get(id(layer))
            if reason:
                tie.obstacle = reason if name == tie.name else f"it is tied to {name}, and {reason}"
                break
        else:
            tie.obstacle = _why_not_shared(tie, holders[key])
    return list(ties.values())


def _why_not_shared(tie: Tie, holders: list[tuple[str, str]]) -> str | None:
    for name, attribute in holders:
        if name not in tie.members or attribute != "weight":
            return f"its weight is also the plain parameter {prefix_of(name)}{attribute}"
    if len({kind.transposed for layer in tie.layers if (kind := kind_of(layer))}) > 1:
        return "it is tied to a layer that reads the weight transposed"
    for name, layer in tie.members.items():
        if _weight_transforms(layer) != _weight_transforms(tie.layers[0]):
            return (
                f"it is tied to {name}, which is not compressed with it; select both with a rule "
                "in one compress() of the whole model"
            )
    return None


def _weight_transforms(layer: nn.Module) -> list[nn.Module | None] | None:
    if not isinstance(layer, SparseLayer):
        return None
    return [getattr(layer, slot) for slot in (*MASKS, "quantization")]
