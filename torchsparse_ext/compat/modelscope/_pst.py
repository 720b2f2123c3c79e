"""ModelScope's layer and schedule for PST (parameter-efficient sparse training)."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ... import nn as layers
from ...model.modules import walk
from ...model.ties import find_ties
from ...nn.convert import update_fused_paths
from ...nn.kinds.linear import LINEAR
from ...pruning import PST, Pruning
from ...pruning.patterns import Unstructured
from ...utils.errors import check_number, located, warn
from ...utils.module_attributes import remove_attributes, set_child, shallow_copy
from .._base_classes import KeylessTransform, RerankingLayer, binary_topk, prune_exactly_
from .._checks import require, warn_if_ddp_misses_parameters

# For each low-rank factor of the `PST` criterion, the name of that parameter in ModelScope.
FACTORS = {"u": "weight_U", "v": "weight_V"} | {key: f"mask_scores_{key.upper()}" for key in "abrc"}

LAYER_OPTIONS = {
    "weight_rank": 8,
    "weight_beta": 1,
    "mask_rank": 8,
    "mask_alpha1": 1,
    "mask_alpha2": 1,
}


def _count_pruned(total: int, sparsity: float) -> int:
    """Return how many are pruned, rounded down in floats as in ModelScope: 0.29 of 100 is 28."""
    check_number("sparsity", sparsity, 0, 1)
    return int(total * sparsity)


def check_method(pruning_method: str) -> None:
    if pruning_method != "pst":
        raise ValueError(
            f"pruning_method must be 'pst', found {pruning_method!r}; for other criteria, "
            "see torchsparse_ext.Prune."
        )


class SparseBinarizer(torch.autograd.Function):
    """`apply(mask_scores, sparsity)` gives 0 for the lowest share `sparsity`, and else 1."""

    @staticmethod
    def forward(ctx: Any, mask_scores: Tensor, sparsity: float) -> Tensor:
        total = mask_scores.numel()
        return binary_topk(mask_scores, total - _count_pruned(total, float(sparsity)))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class _LayersPST(KeylessTransform, Pruning):
    """A PST mask that is recomputed on every use, from factors that are kept on the layer."""

    made_by = "torchsparse_ext.compat.modelscope.convert_sparse_network"

    def attach_to_(self, layer: "SparseLinear") -> None:
        vars(self)["layer"] = layer
        self.omit_from_state_dict_("mask")
        for own, name in FACTORS.items():
            layer.register_parameter(name, self._parameters.pop(own))

    def __getattr__(self, name: str) -> Any:
        if name in FACTORS and "layer" in vars(self):
            return getattr(self.layer, FACTORS[name])
        return super().__getattr__(name)

    def refresh_mask_(self) -> None:
        layer, total = self.layer, self.mask.numel()
        pruned = _count_pruned(total, layer.cur_sparsity)
        if pruned or self.sparsity:
            with torch.no_grad():
                prune_exactly_(self, layer.updated_matrix(), pruned)

    def restart_(self, matrix: Tensor) -> None:
        """Do nothing: the factors were loaded with the weight, and the mask follows from them."""


class SparseLinear(RerankingLayer, layers.SparseLinear):
    """Wraps the `nn.Linear` `module`, freezes it, and trains PST's low-rank factors instead."""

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

        # As in ModelScope's state dict, the weight is `weight`, and the bias is `module.bias`.
        self._parameters["bias"] = None
        vars(module)["weight"] = module._parameters.pop("weight")
        self.module = module
        self.freeze_()
        pruning = _LayersPST(self.matrix(), criterion, Unstructured(), "layer")
        pruning.attach_to_(self)
        set_child(self, "pruning", pruning)

    @property
    def bias(self) -> Any:  # type: ignore[override]
        return self.module.bias

    def effective_bias(self) -> Tensor | None:
        return self.bias

    def convert(self) -> None:
        """Give `module` the merged and masked weight as a new parameter, and unfreeze its bias."""
        merged = self.effective_weight().detach().clone()
        self._restore_module(nn.Parameter(merged, "weight" in self.frozen_by_criterion))

    @torch.no_grad()
    def merge_(self) -> nn.Linear:
        """Merge into the original parameter and return `module`. This layer is then unusable."""
        self.weight.copy_(self.effective_weight())
        self.weight.requires_grad = "weight" in self.frozen_by_criterion
        self._restore_module(self.weight)
        return self.module

    def strip_(self) -> None:
        bias = self.bias
        super().strip_()
        remove_attributes(self, "module", "pruning_method", "cur_sparsity")
        remove_attributes(self, *LAYER_OPTIONS, *FACTORS.values())
        self._parameters["bias"] = bias

    def _restore_module(self, weight: Any) -> None:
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
    """Wrap each `nn.Linear` that is, or is inside, one of the modules named by `roots`."""
    check_method(options["pruning_method"])
    modules = dict(walk(model))
    chosen = {modules[root] for root in roots}
    if type(model) is nn.Linear:
        raise ValueError("A bare Linear cannot be replaced in place; use SparseLinear(model).")
    wrapped = {layer.module for layer in modules.values() if isinstance(layer, SparseLinear)}
    ties = []
    for tie in find_ties(model, basic_only=True):
        linears = {name: m for name, m in tie.members.items() if type(m) is nn.Linear}
        names = [name for name, m in linears.items() if chosen & {m, *tie.ancestors[name]}]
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
    with warn_if_ddp_misses_parameters(model):
        for tie in ties:
            with located(tie.name):
                layer = SparseLinear(tie.layers[0], **options)  # type: ignore[arg-type]
            for name in tie.members:
                _set_module(modules, name, layer)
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
    """Wrap every submodule whose type is exactly `nn.Linear`, unless its weight is tied."""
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
    """Merge each `SparseLinear` at its current sparsity, and put the `nn.Linear` back."""
    modules = dict(walk(model))
    plain = {layer: layer.merge_() for layer in sparse_layers(model) if layer is not model}
    for name, module in modules.items():
        if module in plain:
            _set_module(modules, name, plain[module])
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
    """Return the sparsity at `step`, on a cubic ramp between the two warm-ups.

    The warm-ups are fractions of `total_step`, and are not rounded to whole steps.
    """
    require(frequency > 0, f"frequency must be above zero, found {frequency!r}.")
    start, end = initial_warmup * total_step, total_step - final_warmup * total_step
    if step <= start or step > end:
        return initial_sparsity if step <= start else final_sparsity
    # Even at `end`, the sparsity is that of the last update, which may be below the target.
    updated_at = (step - start) // frequency * frequency
    length = total_step - (initial_warmup + final_warmup) * total_step
    done = 1 if updated_at >= length else updated_at / length
    # Keep ModelScope's order of operations: counts are rounded down, so the last bit matters.
    return final_sparsity + (initial_sparsity - final_sparsity) * (1 - done) ** 3


def _set_module(modules: dict[str, nn.Module], name: str, layer: nn.Module) -> None:
    parent, _, own = name.rpartition(".")
    setattr(modules[parent], own, layer)
