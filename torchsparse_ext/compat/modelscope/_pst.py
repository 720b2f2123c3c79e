"""PST's layer and schedule, under ModelScope's names."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ... import nn as layers
from ...model.modules import walk
from ...model.ties import find_ties
from ...nn.convert import update_fused_paths
from ...nn.kinds.linear import LINEAR
from ...pruning import PST, Pruning, parse_pattern
from ...rules.schedule import Timeline
from ...utils.errors import check_number, located, warn
from ...utils.module_attributes import remove_attributes, set_child, shallow_copy
from .._shared import Refreshing, Unsaved, adding_scores, highest, rank_, require

# The factors of our criterion, by the names that they have on ModelScope's layer.
FACTORS = {"u": "weight_U", "v": "weight_V"} | {
    name: f"mask_scores_{name.upper()}" for name in "abrc"
}

LAYER_OPTIONS = {
    "weight_rank": 8,
    "weight_beta": 1,
    "mask_rank": 8,
    "mask_alpha1": 1,
    "mask_alpha2": 1,
}


def _count_pruned(total: int, sparsity: float) -> int:
    """In floating point, as ModelScope does: 0.29 of 100 is 28."""
    check_number("sparsity", sparsity, 0, 1)
    return int(total * sparsity)


def check_method(pruning_method: str) -> None:
    if pruning_method != "pst":
        raise ValueError(
            f"pruning_method must be 'pst', found {pruning_method!r}; for other criteria, "
            "see torchsparse_ext.Prune."
        )


class SparseBinarizer(torch.autograd.Function):
    """`apply(mask_scores, sparsity)`: 0 for the share `sparsity` of lowest scores, else 1."""

    @staticmethod
    def forward(ctx: Any, mask_scores: Tensor, sparsity: float) -> Tensor:
        total = mask_scores.numel()
        return highest(mask_scores, total - _count_pruned(total, float(sparsity)))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class _LayersPST(Unsaved, Pruning):
    """Its factors are the layer's parameters, and its mask follows them in every call."""

    made_by = "torchsparse_ext.compat.modelscope.convert_sparse_network"

    def join_(self, layer: "SparseLinear") -> None:
        vars(self)["layer"] = layer
        self.unsave_("mask")
        for own, name in FACTORS.items():
            layer.register_parameter(name, self._parameters.pop(own))

    def __getattr__(self, name: str) -> Any:
        return (
            self.layer._parameters[FACTORS[name]]
            if name in FACTORS and "layer" in vars(self)
            else super().__getattr__(name)
        )

    def refresh_(self) -> None:
        layer, total = self.layer, self.mask.numel()
        pruned = _count_pruned(total, layer.cur_sparsity)
        if pruned or self.sparsity:
            with torch.no_grad():
                rank_(self, layer.updated_matrix(), pruned)

    def restart_(self, matrix: Tensor) -> None:
        """The factors have been loaded with the weight."""


class SparseLinear(Refreshing, layers.SparseLinear):
    """Stands in for the `nn.Linear` `module`, which it freezes, and trains PST's factors."""

    module: nn.Linear

    def __init__(
        self,
        module: nn.Linear,
        pruning_method: str = "pst",
        weight_rank: int = 8,
        weight_beta: float = 1.0,
        mask_rank: int = 8,
        mask_alpha1: float = 1.0,
        mask_alpha2: float = 1.0,
    ) -> None:
        check_method(pruning_method)
        self.check_source(module, [LINEAR])
        criterion = PST(
            rank=weight_rank,
            scale=weight_beta,
            score_rank=mask_rank,
            score_scale=mask_alpha1,
            offset_scale=mask_alpha2,
        )
        vars(self).update(vars(layers.SparseLinear.convert_(shallow_copy(module))))
        self.pruning_method, self.cur_sparsity = pruning_method, 0.0
        self.weight_rank, self.weight_beta, self.mask_rank = weight_rank, weight_beta, mask_rank
        self.mask_alpha1, self.mask_alpha2 = mask_alpha1, mask_alpha2

        # Each parameter has one key: `weight` here, and `module.bias`.
        self._parameters["bias"] = None
        vars(module)["weight"] = module._parameters.pop("weight")
        self.module = module
        self.freeze_()
        pruning = _LayersPST(self.matrix(), criterion, parse_pattern("unstructured"), "layer")
        pruning.join_(self)
        set_child(self, "pruning", pruning)

    @property
    def bias(self) -> Any:  # type: ignore[override]
        return self.module.bias

    def effective_bias(self) -> Tensor | None:
        return self.bias

    def convert(self) -> None:
        """Gives `module` the merged and masked weight, as a new parameter, and thaws its bias."""
        merged = self.effective_weight().detach().clone()
        self._give_back(nn.Parameter(merged, "weight" in self.frozen_by_criterion))

    @torch.no_grad()
    def merge_(self) -> nn.Linear:
        """The same into the original parameter, after which this layer is of no more use."""
        self.weight.copy_(self.effective_weight())
        self.weight.requires_grad = "weight" in self.frozen_by_criterion
        self._give_back(self.weight)
        return self.module

    def strip_(self) -> None:
        bias = self.bias
        super().strip_()
        remove_attributes(self, "module", "pruning_method", "cur_sparsity")
        remove_attributes(self, *LAYER_OPTIONS, *FACTORS.values())
        self._parameters["bias"] = bias

    def _give_back(self, weight: Any) -> None:
        remove_attributes(self.module, "weight")
        self.module._parameters = {"weight": weight, **self.module._parameters}
        if "bias" in self.frozen_by_criterion:
            self.bias.requires_grad = True

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}cur_sparsity"] = torch.tensor(self.cur_sparsity, dtype=torch.float64)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        self.cur_sparsity = float(state_dict.pop(f"{prefix}cur_sparsity", self.cur_sparsity))
        super()._load_from_state_dict(state_dict, prefix, *args)


def wrap_layers(model: nn.Module, roots: Iterable[str], logger: Any = None, **options: Any) -> None:
    """Wraps each `nn.Linear` that is, or is under, one of the modules named by `roots`."""
    check_method(options["pruning_method"])
    prefixes, modules = tuple(f"{root}." if root else "" for root in roots), dict(walk(model))
    if type(model) is nn.Linear:
        raise ValueError("A bare Linear cannot be replaced in place; use SparseLinear(model).")
    wrapped = {layer.module for layer in modules.values() if isinstance(layer, SparseLinear)}
    ties = []
    for tie in find_ties(model):
        names = [
            n
            for n, m in tie.members.items()
            if type(m) is nn.Linear and f"{n}.".startswith(prefixes)
        ]
        if not names:
            continue
        if tie.members[names[0]] in wrapped:
            raise ValueError(
                f"{names[0].removesuffix('.module')}: it is already a SparseLinear; convert a "
                "model once, or call generate_sparse_model first."
            )
        if len(tie.layers) > 1 or tie.obstacle:
            reason = tie.obstacle or f"its weight is shared by {', '.join(tie.members)}"
            warn(f"{names[0]} stays dense and trainable: {reason}.")
        else:
            ties.append(tie)
    with adding_scores(model):
        for tie in ties:
            with located(tie.name):
                layer = SparseLinear(tie.layers[0], **options)  # type: ignore[arg-type]
            for name in tie.members:
                _put(modules, name, layer)
            if logger is not None:
                logger.info(f"{tie.name} is now a SparseLinear.")
    update_fused_paths(model)


def convert_sparse_network(
    model: nn.Module,
    pruning_method: str = "pst",
    weight_rank: int = 8,
    weight_beta: float = 1.0,
    mask_rank: int = 8,
    mask_alpha1: float = 1.0,
    mask_alpha2: float = 1.0,
    logger: Any = None,
) -> None:
    """Wraps every descendant whose type is exactly `nn.Linear`, unless its weight is tied."""
    weight = {"weight_rank": weight_rank, "weight_beta": weight_beta}
    mask = {"mask_rank": mask_rank, "mask_alpha1": mask_alpha1, "mask_alpha2": mask_alpha2}
    wrap_layers(model, [""], logger, pruning_method=pruning_method, **weight, **mask)


def sparse_layers(model: nn.Module) -> list[SparseLinear]:
    return [module for module in model.modules() if isinstance(module, SparseLinear)]


def update_network_sparsity(model: nn.Module, sparsity: float) -> None:
    check_number("sparsity", sparsity, 0, 1)
    for layer in sparse_layers(model):
        layer.cur_sparsity = sparsity


def generate_sparse_model(model: nn.Module, logger: Any = None) -> None:
    """Merges each `SparseLinear` at its present sparsity, and puts the plain layer back."""
    modules = dict(walk(model))
    plain = {layer: layer.merge_() for layer in sparse_layers(model) if layer is not model}
    for name, module in modules.items():
        if module in plain:
            _put(modules, name, plain[module])
            if logger is not None:
                logger.info(f"{name} is a Linear again.")
    update_fused_paths(model)


def schedule_sparsity_ratio(
    step: int,
    total_step: int,
    frequency: int,
    initial_warmup: float,
    final_warmup: float,
    initial_sparsity: float,
    final_sparsity: float,
) -> float:
    """A cubic ramp between the two warm-ups, which are shares of `total_step` and not rounded."""
    require(frequency > 0, f"frequency must be above zero, found {frequency!r}.")
    start, end = initial_warmup * total_step, total_step - final_warmup * total_step
    if step <= start or step > end:
        return initial_sparsity if step <= start else final_sparsity
    # On the last step itself, the ramp still stands where its last update left it.
    updated_at = (step - start) // frequency * frequency
    length = total_step - (initial_warmup + final_warmup) * total_step
    gone = Timeline(0, length, frequency, "linear").value(updated_at, 0, 1)  # type: ignore[arg-type]
    # In ModelScope's order of operations: counts are rounded down, so the last bit can move one.
    return final_sparsity + (initial_sparsity - final_sparsity) * (1 - (gone or 0)) ** 3


def _put(modules: dict[str, nn.Module], name: str, layer: nn.Module) -> None:
    parent, _, own = name.rpartition(".")
    setattr(modules[parent], own, layer)
