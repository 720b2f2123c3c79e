"""A model's weight matrices: their names, who shares them, and which cannot be compressed."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import Tensor, nn

from .nn import PackedLayer
from .nn.attention import UnfusedAttention
from .nn.kinds import Kind, kind_of, why_unsupported
from .rules import Targets, as_list

# Where compile, checkpoint and FSDP wrappers keep the module that they wrap.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")

_KNOWN_ATTENTION = (nn.MultiheadAttention, UnfusedAttention)


def _is_wrapped(parent: nn.Module, name: str) -> bool:
    parallel = isinstance(parent, nn.DataParallel | nn.parallel.DistributedDataParallel)
    return name in _WRAPPED or (parallel and name == "module")


def unwrap(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected a torch.nn.Module, found {type(model).__name__}.")
    for name, child in model.named_children():
        if _is_wrapped(model, name):
            return unwrap(child)
    return model


def plain_key(model: nn.Module, key: str) -> str:
    """A state dict's key as it would be with no wrappers in the model."""
    kept, module = [], model
    for part in key.split("."):
        if not _is_wrapped(module, part):
            kept.append(part)
            module = unwrap(module)  # a checkpoint wrapper leaves itself out of the keys
        if (child := module._modules.get(part)) is not None:
            module = child
    return ".".join(kept)


def walk(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Every module under each of its names, with wrappers left out."""
    module = unwrap(module)
    yield name, module
    for part, child in module._modules.items():
        if child is not None:
            yield from walk(child, f"{name}.{part}" if name else part)


@dataclass
class Tie:
    """The modules that share one weight, in the model's order; usually there is just one."""

    members: dict[str, nn.Module] = field(default_factory=dict)  # under every name that they have
    obstacle: str | None = None  # why they cannot be compressed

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

    def matching(self, targets: Targets) -> list[str]:
        """The names of the members that `targets` describes."""
        return [
            name
            for name, layer in self.members.items()
            for target in as_list(targets)
            if (_is_a(layer, target) if isinstance(target, type) else re.search(target, name))
        ]


def _is_a(layer: nn.Module, cls: type) -> bool:
    return isinstance(layer, cls) or issubclass(getattr(layer, "plain_class", type(None)), cls)


def own_matrices(module: nn.Module) -> list[Tensor]:
    parameters = module.parameters(recurse=False)
    return [p for p in parameters if not isinstance(p, nn.UninitializedParameter) and p.dim() > 1]


def survey(model: nn.Module) -> list[Tie]:
    """Every layer, and every other module that holds a matrix of its own."""
    ties: dict[int, Tie] = defaultdict(Tie)
    holders: dict[int, list[tuple[str, str]]] = defaultdict(list)
    hidden = {}
    for name, module in walk(model):
        for attribute, parameter in module._parameters.items():
            holders[id(parameter)].append((name, attribute))
        if isinstance(module, nn.MultiheadAttention) and type(module) not in _KNOWN_ATTENTION:
            hidden[id(module.out_proj)] = (
                f"{type(module).__name__} uses its weight without calling it"
            )
        if isinstance(module, PackedLayer):
            ties[id(module.packed_weight)].members[name] = module
        elif kind_of(module) is not None:
            weight = module._parameters.get("weight")
            ties[id(module if weight is None else weight)].members[name] = module
        elif own_matrices(module):
            ties[id(module)].members[name] = module

    for key, tie in ties.items():
        for name, layer in tie.members.items():
            if reason := why_unsupported(layer) or hidden.get(id(layer)):
                tie.obstacle = reason if name == tie.name else f"it is tied to {name}, and {reason}"
                break
        else:
            tie.obstacle = _why_not_shared(tie, holders[key])
    return list(ties.values())


def _why_not_shared(tie: Tie, holders: list[tuple[str, str]]) -> str | None:
    for name, attribute in holders:
        if name not in tie.members or attribute != "weight":
            return f"its weight is also {f'{name}.{attribute}'.lstrip('.')}, which is no layer's"
    if len({kind.transposed for layer in tie.layers if (kind := kind_of(layer))}) > 1:
        return "it is tied to a layer that reads the weight transposed"
    return None
