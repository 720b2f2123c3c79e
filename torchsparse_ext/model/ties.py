"""Finds a model's weight matrices, the layers that share each, and what cannot be compressed."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import Tensor, nn

from ..nn import PackedLayer, SparseLayer
from ..nn.convert import borrowers, why_not_mixable
from ..nn.kind import Kind, kind_of, weight_of, why_not_basic, why_unsupported
from ..nn.kinds.attention import is_attention, why_out_proj_is_bypassed
from ..nn.projection import Borrower
from ..nn.sparse import MASKS
from ..nn.weight_norm import weight_norm_of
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
        """Return the names that select a member. A parent that lends its weight gives it two."""
        if not self.ancestors[name]:
            return [name]
        lender, (parent, _, own) = self.ancestors[name][-1], name.rpartition(".")
        keys = [prefix_of(parent) + k for k, (part, _) in borrowers(lender).items() if part == own]
        return [name, parent, *keys] if keys or is_attention(lender) else [name]


def own_matrices(module: nn.Module) -> list[Tensor]:
    """Return the module's parameters of two dimensions or more, except what it lends."""
    if isinstance(module, Borrower):
        return [module.weight]
    if kind_of(module) and (norm := weight_norm_of(module)):
        return [module.get_parameter(norm.keys[1])]
    lent, parameters = borrowers(module), module.named_parameters(recurse=False)
    own = (p for key, p in parameters if key.removesuffix("_bias") not in lent)
    return [p for p in own if not nn.parameter.is_lazy(p) and p.dim() > 1]


def walk_layers(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yield what `walk` does, and the layers that borrow a parameter of each module."""
    found: dict[nn.Module, dict[str, tuple[str, nn.Module]]] = {}
    for name, module in walk(model):
        yield name, module
        for part, layer in found.setdefault(module, borrowers(module)).values():
            yield prefix_of(name) + part, layer


def find_ties(model: nn.Module, basic_only: bool = False) -> list[Tie]:
    """Group every layer, and every other module with a matrix of its own, by its weight.

    With `basic_only`, whatever `why_not_basic` names is an obstacle too.
    """
    ties: dict[int, Tie] = defaultdict(Tie)
    holders: dict[int, list[tuple[str, str]]] = defaultdict(list)  # of each parameter, by its id
    lineages: dict[str, list[nn.Module]] = {}  # from the model down to each module
    bypassed = {}
    for name, module in walk_layers(model):
        if isinstance(module, Transform):
            continue
        ancestors = lineages[name.rpartition(".")[0]] if name else []
        lineages[name], lent = [*ancestors, module], borrowers(module)
        for key, parameter in module._parameters.items():
            holder = (prefix_of(name) + lent[key][0], "weight") if key in lent else (name, key)
            holders[id(parameter)].append(holder)
        if reason := why_out_proj_is_bypassed(module):
            bypassed[id(module.out_proj)] = reason
        if isinstance(module, PackedLayer):
            identity = id(module.packed_weight)
        elif kind_of(module) is not None:
            identity = id(module if (weight := weight_of(module)) is None else weight)
        elif own_matrices(module) and not (
            is_attention(module) or _is_weight_norm(name, ancestors)
        ):
            identity = id(module)
        else:
            continue
        ties[identity].members[name], ties[identity].ancestors[name] = module, ancestors

    why_refused = why_not_basic if basic_only else why_unsupported
    for identity, tie in ties.items():
        for name, layer in tie.members.items():
            reason = why_refused(layer) or why_not_mixable(layer) or bypassed.get(id(layer))
            if reason:
                tie.obstacle = reason if name == tie.name else f"it is tied to {name}, and {reason}"
                break
        else:
            tie.obstacle = _why_norm_stays(tie, holders) or _why_not_shared(tie, holders[identity])
    return list(ties.values())


def _is_weight_norm(name: str, ancestors: list[nn.Module]) -> bool:
    """Return whether this module only holds the two parts of a layer's weight."""
    is_list = f".{name}".endswith(".parametrizations.weight")
    return is_list and bool(kind_of(ancestors[-2]) and weight_norm_of(ancestors[-2]))


def _why_norm_stays(tie: Tie, holders: dict[int, list[tuple[str, str]]]) -> str | None:
    norm = weight_norm_of(layer := tie.layers[0])
    parts = map(layer.get_parameter, norm.keys if norm else ())
    is_shared = any(len(holders[id(part)]) > len(tie.members) for part in parts)
    return "another module shares a part of its weight norm" if is_shared else None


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
