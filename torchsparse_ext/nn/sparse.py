"""What all training layers share: a raw weight, and the transforms between it and the product."""

from collections.abc import Mapping
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from ..distributed import are_finite
from ..formats import Matrix
from ..ops._apply_mask import apply_mask
from ..ops._straight_through import straight_through
from ..pruning import (
    Magnitude,
    Pruning,
    StructuredPruning,
    check_sparsity,
    parse_pattern,
    update_masks,
)
from ..quantization import ActivationQuantizer, DefaultGrid, Encoded, Submatrix, WeightQuantizer
from ..transform import Transform
from ..utils.errors import located
from . import sharded
from .compilations import count_compilation
from .kind import bias_of, remove_attributes, set_child, shallow_copy

Self = TypeVar("Self", bound="SparseLayer")
Slot = TypeVar("Slot", bound=Transform)

MASKS = ("pruning", "output_pruning", "input_pruning")
TRANSFORMS = (*MASKS, "quantization", "activation_quantizer")


def check_finite(weight: Tensor, what: str = "its weight") -> None:
    if not are_finite([weight]):
        raise ValueError(
            f"{what} holds NaN or infinity, which cannot be ranked or quantized; "
            "go back to a checkpoint from before training diverged"
        )


def if_enabled(transform: Slot | None) -> Slot | None:
    return transform if transform is not None and transform.enabled else None


class SparseLayer(sharded.Shardable):
    """The masks and the grid apply on every use of the raw `weight`, and leave it as it is.

    `input_pruning` is either this layer's own heads, or the rows or channels of the layer before.
    """

    weight: Tensor
    pruning: Pruning | None
    output_pruning: StructuredPruning | None
    input_pruning: StructuredPruning | None
    quantization: WeightQuantizer | None
    activation_quantizer: ActivationQuantizer | None

    was_called = False  # outside torch.compile
    is_bypassed = False  # some other module was seen to compute with the raw weight
    was_reranked = False  # by the last load, which brought a weight but no mask
    frozen_by_criterion: tuple[str, ...] = ()
    why_unfinishable: str | None = None  # for a subclass that does more than its plain class

    @classmethod
    def from_dense(cls: type[Self], layer: nn.Module, **options: Any) -> Self:
        """A new layer that shares the parameters of `layer`. `options` are the constructor's."""
        cls.check_source(layer, [cls.kind])
        sparse = cls.convert_(shallow_copy(layer))
        sparse._configure(**options)
        return sparse

    @classmethod
    def convert_(cls: type[Self], layer: nn.Module) -> Self:
        """Turns a plain layer into a training layer with no transforms yet."""
        if not isinstance(layer, SparseLayer):
            vars(layer).update(dict.fromkeys(TRANSFORMS), plain_class=type(layer))
            layer.__class__ = cls
            cast(Self, layer).on_new_weight_(None)
        return cast(Self, layer)

    def _configure(
        self,
        *,
        sparsity: float = 0.0,
        pattern: str = "unstructured",
        bits: int | None = None,
        group_size: int | None = 128,
    ) -> None:
        name, quantization = type(self).__name__, None
        if bits is not None:
            grid = DefaultGrid(group_size, symmetric=True)
            grid.check(name, bits)
            quantization = WeightQuantizer(self.matrix(), grid, bits)
        with located(name):
            pruning = self._new_pruning(pattern)
        for slot in TRANSFORMS:
            set_child(self, slot, {"pruning": pruning, "quantization": quantization}.get(slot))
        self.prune_(sparsity or pruning.pattern.full_sparsity or sparsity)

    def _new_pruning(self, pattern: str) -> Pruning:
        if not isinstance(pattern, str):
            raise ValueError(
                f"pattern must be text, such as '2:4'; give {pattern!r} to a Prune rule"
            )
        matrix = sharded.stand_in(self) if self.is_sharded else self.matrix()
        return Pruning(matrix, Magnitude(), parse_pattern(pattern), "layer")

    @property
    def mask(self) -> Tensor:
        """True where a weight is kept, in the shape of `weight`."""
        if self.is_sharded:
            return sharded.like_weight(self, lambda local_part: local_part.mask)
        if (mask := self.combined_mask()) is None:
            return torch.ones_like(self.weight, dtype=torch.bool)
        # What FSDP has gathered, it frees again.
        return self.kind.from_matrix(mask.clone() if self.is_gathered else mask, self.weight.shape)

    def effective_weight(self) -> Tensor:
        """The weight that the layer computes with: quantized, then masked."""
        if self.is_sharded:
            return sharded.like_weight(self, SparseLayer.effective_weight, self.rounding_period())
        matrix = self._transformed()
        if (source := self._pruned_source) is not None:
            matrix = apply_mask(matrix, source.kept(matrix.shape[1]).expand(matrix.shape))
        return self.kind.from_matrix(matrix, self.weight.shape)

    def effective_bias(self) -> Tensor | None:
        """The bias that the layer computes with: zero for a pruned row or channel."""
        bias, rows = bias_of(self), if_enabled(self.output_pruning)
        if bias is None or rows is None:
            return bias
        return sharded.masked_bias(self) if self.is_sharded else rows.masked_bias(bias)

    def prune_(self: Self, sparsity: float) -> Self:
        """Prunes to a total of `sparsity`. Pruned weights come back only if that is a fall."""
        pruning = self.pruning or self._new_pruning("unstructured")
        with located(type(self).__name__):
            sparsity = check_sparsity("sparsity", sparsity, pruning.pattern)
            check_finite(self.weight)
        if self.is_sharded:
            pruning.match_sharding_(sharded.matrix_sharding(self), from_first_rank=False)
        if self.weight.is_meta:
            pruning.sparsity = sparsity
        else:
            update_masks([(pruning, self.updated_matrix())], sparsity)
        if self.pruning is None:
            set_child(self, "pruning", pruning)
        return self

    def reset_parameters(self) -> None:
        super().reset_parameters()  # type: ignore[misc]
        if not self.weight.is_meta:
            for transform in self.transforms().values():  # none yet while torch's constructor runs
                transform.restart_(self.matrix())
                if isinstance(transform, WeightQuantizer):
                    transform.reset_()

    def matrix(self) -> Tensor:
        """The raw weight as [outputs, inputs]."""
        return sharded.as_matrix(self) if self.is_sharded else self.kind.to_matrix(self.weight)

    def updated_matrix(self) -> Tensor:
        """The same with what criteria add to it: what gets ranked, quantized and masked."""
        if self.is_sharded:
            sharding = sharded.matrix_sharding(self)
            return sharding.wrap(sharded.local_layer(self, sharding).updated_matrix())
        matrix = self.matrix()
        for pruning in self.prunings():
            matrix = pruning.criterion.updated(pruning, matrix)
        return matrix

    def transforms(self) -> dict[str, Transform]:
        """Those that this layer owns; in a tie, the weight's belong to the first layer."""
        return {name: cast(Transform, m) for name, m in self._modules.items() if name in TRANSFORMS}

    def prunings(self) -> list[Pruning]:
        """Those in use that rank this layer's weight."""
        heads = self.input_pruning if self._pruned_source is None else None
        return [
            p for p in (self.pruning, self.output_pruning, heads) if p is not None and p.enabled
        ]

    def combined_mask(self) -> Tensor | None:
        """All masks in one, as [outputs, inputs]."""
        masks = [pruning.spread(pruning.mask) for pruning in self.prunings()]
        if (source := self._pruned_source) is not None:
            shape = self.matrix().shape
            masks.append(source.kept(shape[1]).expand(shape))
        return None if not masks else masks[0] if len(masks) == 1 else torch.stack(masks).all(0)

    @property
    def needs_dense_gradient(self) -> bool:
        """Whether the raw weight, or a criterion's scores, need the gradient at pruned weights."""
        return any(pruning.criterion.needs_dense_gradient for pruning in self.prunings())

    @property
    def only_masks(self) -> bool:
        """Whether the layer computes with just `matrix()`, `pruning.mask` and its raw bias."""
        prunings = self.prunings()
        masks = len(prunings) == 1 and prunings[0] is self.pruning
        return masks and if_enabled(self.quantization) is None and not self.needs_dense_gradient

    @property
    def current_bits(self) -> int | None:
        quantization = if_enabled(self.quantization)
        return None if quantization is None else int(quantization.bits) or None

    @torch.no_grad()
    def encode(self, kept: Submatrix) -> Encoded:
        """The `kept` part of the effective weight as codes and scales, or else as floats."""
        quantization = if_enabled(self.quantization)
        if quantization is not None and not quantization.is_blending:
            cut = self._range_cut
            if cut is None or not cut.dependents or kept.cols is not None:
                return quantization.encode(
                    self.updated_matrix().detach(), self.combined_mask(), kept
                )
        matrix = self.kind.to_matrix(self.effective_weight()).detach()
        return Encoded(Matrix.of_floats(kept.of(matrix)))

    def group_order(self) -> Tensor | None:
        """The order of the columns in the grid's groups, where shrinking will remove some."""
        if (cut := self._range_cut) is None or not cut.dependents:
            return None
        return cut.kept(self.matrix().shape[1]).logical_not().byte().argsort(stable=True)

    def rounding_period(self) -> tuple[int, int]:
        """The size of the tiles of the matrix that are each rounded without the others."""
        if (quantization := if_enabled(self.quantization)) is None:
            return 1, 1
        rows, cols = sharded.matrix_sharding(self).shape
        height, width = quantization.grid.period(rows, cols)
        is_reordered = (cut := self._range_cut) is not None and cut.dependents
        return height, cols if is_reordered else width

    def refresh_(self) -> None:
        for pruning in self.prunings():
            pruning.refresh_()

    def freeze_(self) -> None:
        """Until `strip_`."""
        for name in ("weight", "bias"):
            if (parameter := getattr(self, name, None)) is not None and parameter.requires_grad:
                parameter.requires_grad, parameter.grad = False, None
                self.frozen_by_criterion = (*self.frozen_by_criterion, name)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """In torch 2.8, tensor parallel makes every parameter that it shards trainable."""
        if param is not None and name in self.frozen_by_criterion:
            param.requires_grad = False
        super().register_parameter(name, param)

    def strip_(self) -> None:
        """Turns this back into its plain class, leaving `weight` as it is."""
        for name in self.frozen_by_criterion:
            getattr(self, name).requires_grad = True
        plain_class = self.plain_class
        flags = ("was_called", "is_bypassed", "was_reranked", "frozen_by_criterion")
        remove_attributes(self, "plain_class", *TRANSFORMS, *flags)
        self.leave_shards_()
        self.__class__ = plain_class  # type: ignore[assignment]

    @property
    def _pruned_source(self) -> StructuredPruning | None:
        """The pruned rows or channels of the layer whose output this one reads."""
        cut = if_enabled(self.input_pruning)
        return cut if cut is not None and cut.side == "outputs" else None

    @property
    def _range_cut(self) -> StructuredPruning | None:
        """The structure whose pruned columns the grid leaves out of its groups."""
        sees_mask = self.quantization is not None and self.quantization.grid.sees_mask
        return if_enabled(self.input_pruning) if sees_mask else None

    def _transformed(self) -> Tensor:
        """The effective weight as [outputs, inputs], but for columns whose input is zero anyway."""
        weight, pruning = self.updated_matrix(), if_enabled(self.pruning)
        mask = None if pruning is None else pruning.mask
        quantization = if_enabled(self.quantization)
        if quantization is not None and quantization.grid.sees_mask:
            unmasked, matrix = weight, self._quantize_kept(quantization, weight, mask)
        else:
            unmasked = weight if quantization is None else quantization.quantize(weight, None)
            matrix = apply_mask(unmasked, mask)
        for each in self.prunings():
            if each is not pruning:
                unmasked, matrix = matrix, apply_mask(matrix, each.spread(each.mask))
            matrix = each.criterion.with_gradients(each, matrix, unmasked, weight)
        return matrix

    def _quantize_kept(
        self, quantization: WeightQuantizer, weight: Tensor, mask: Tensor | None
    ) -> Tensor:
        """Groups run over the columns that shrinking will leave, so that it changes no weight."""
        if (cut := self._range_cut) is None:
            return quantization.quantize(weight, mask)
        columns = cut.kept(weight.shape[1])
        kept = columns.expand(weight.shape) if mask is None else mask & columns
        rounded = quantization.quantize(weight, kept, self.group_order())
        return torch.where(columns, rounded, apply_mask(weight, mask))

    def _prepared(self, input: Tensor) -> Tensor:
        """The input, zero where the layer before is pruned, and quantized."""
        self._note_call()
        cut, quantizer = if_enabled(self.input_pruning), if_enabled(self.activation_quantizer)
        if cut is None:
            return input if quantizer is None else self.kind.by_token(quantizer.quantize, input)
        kept, is_own = self.kind.along_features(cut.kept, input), cut.side == "inputs"
        if not is_own:
            # A pruned row is zero, but what BatchNorm or a sigmoid makes of it is not.
            zeroed = torch.where(kept, input, 0)
            input = (
                straight_through(zeroed, input) if cut.criterion.needs_dense_gradient else zeroed
            )
        if quantizer is None:
            return input
        if not is_own or quantizer.grid != "default":
            return self.kind.by_token(quantizer.quantize, input)
        # Pruned heads stay out of the range, but still reach their scores' gradient.
        quantized = self.kind.by_token(quantizer.quantize, torch.where(kept, input, 0))
        return torch.where(kept, quantized, input)

    def _note_call(self) -> None:
        if torch.compiler.is_compiling():
            count_compilation()
        elif not self.was_called:
            self.was_called = True
        if self.pruning is not None and self.pruning.mask.numel() != self.weight.numel():
            raise RuntimeError(
                f"The weight of {self!r} is now {list(self.weight.shape)}, which its mask does not "
                "fit; resize a model's layers before compress()."
            )

    def check_state(self, state_dict: Mapping[str, Any], prefix: str) -> None:
        """Raises, naming the layer, if what `state_dict` holds for it must not be loaded."""
        with located(prefix.rstrip(".") or type(self).__name__):
            for name, transform in self.transforms().items():
                state = _saved_state(state_dict, f"{prefix}{name}.")
                transform.check_state(state)
                if not state and f"{prefix}weight" in state_dict:
                    check_finite(state_dict[f"{prefix}weight"])

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        self.check_state(state_dict, prefix)
        brings_weight = f"{prefix}weight" in state_dict
        if "weight" not in self._parameters:  # borrowed from a parent, which has loaded it
            state_dict.pop(f"{prefix}weight", None)
        super()._load_from_state_dict(state_dict, prefix, *args)
        self.was_reranked = False
        for name, transform in self.transforms().items():
            if not brings_weight or _saved_state(state_dict, f"{prefix}{name}."):
                continue
            # A plain layer's weight. The transform, which torch loads next, is given its own state.
            if not self.weight.is_meta:
                if transform.is_meta:
                    transform.to_empty(device=self.weight.device)
                transform.restart_(self.matrix())
                self.was_reranked = True
            state_dict.update(transform.state_dict(prefix=f"{prefix}{name}.", keep_vars=True))


def _saved_state(state_dict: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """A transform's. `set_model_state_dict` fills what a checkpoint lacks from the model itself,
    but for settings, where it leaves a placeholder."""
    state = entries_under(state_dict, prefix)
    return {} if type(state.get("_extra_state")).__name__ == "_EXTRA_STATE" else state


def entries_under(state_dict: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {key[len(prefix) :]: v for key, v in state_dict.items() if key.startswith(prefix)}
