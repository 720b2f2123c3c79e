"""The base of training layers: a raw weight, and the transforms that mask and quantize it."""

from collections.abc import Mapping
from functools import partial
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from ..distributed import are_finite
from ..distributed.data_parallel import KnowsOriginal, is_replica, move_shared_modules_, original_of
from ..formats import Matrix
from ..formats.stored import from_stored, to_stored
from ..ops._apply_mask import apply_mask
from ..ops._straight_through import straight_through
from ..pruning import Magnitude, Pruning, StructuredPruning, update_masks
from ..pruning.patterns import check_sparsity, parse_pattern
from ..quantization import (
    ActivationQuantizer,
    DefaultGrid,
    FullRangeGrid,
    Submatrix,
    WeightQuantizer,
)
from ..transform import Transform
from ..utils.errors import located
from ..utils.module_attributes import remove_attributes, set_child, set_class, shallow_copy
from . import sharded, weight_norm
from .compilations import count_compilation
from .kind import bias_of, mixed_class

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


class SparseLayer(sharded.Shardable, KnowsOriginal):
    """A layer that masks and quantizes its raw `weight` on every use, and leaves it unchanged.

    Each of `TRANSFORMS` is a slot that holds a transform or None. `input_pruning` is either this
    layer's own pruned heads, or the pruned rows or channels of the layer that feeds it.
    """

    weight: Tensor
    pruning: Pruning | None
    output_pruning: StructuredPruning | None
    input_pruning: StructuredPruning | None
    quantization: WeightQuantizer | None
    activation_quantizer: ActivationQuantizer | None

    was_called = False  # outside torch.compile
    is_bypassed = False  # some other module was seen to compute with the raw weight
    is_opaque = False  # it has its own `forward`, whose inputs may not be what its weight meets
    was_reranked = False  # by the last load, which brought a weight but no mask
    frozen_by_criterion: tuple[str, ...] = ()

    def __init__(
        self,
        *args: Any,
        sparsity: float = 0.0,
        pattern: str = "unstructured",
        bits: int | None = None,
        group_size: int | None = 128,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self._configure(sparsity=sparsity, pattern=pattern, bits=bits, group_size=group_size)

    def forward(self, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self.is_sharded:
            raise RuntimeError(
                f"{self!r} was called with a sharded weight, which only linear layers and "
                "embeddings can be; shard it with fully_shard, and call the wrapped module."
            )
        input = self._effective_input(input)
        weight = self.kind.from_matrix(self._effective_matrix(), self.weight.shape)
        return self.kind.compute(self, weight, self.effective_bias(), input, *args, **kwargs)

    @classmethod
    def from_dense(cls: type[Self], layer: nn.Module, **options: Any) -> Self:
        """Return a layer that shares the parameters of `layer`. `options` are the constructor's."""
        cls.check_source(layer, [cls.kind])
        sparse = cls.convert_(shallow_copy(layer))
        sparse._configure(**options)
        return sparse

    @classmethod
    def convert_(cls: type[Self], layer: nn.Module) -> Self:
        """Turn a plain layer into a training layer with no transforms yet."""
        if not isinstance(layer, SparseLayer):
            vars(layer).update(dict.fromkeys(TRANSFORMS), plain_class=type(layer))
            set_class(layer, mixed_class(cls, layer))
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
        matrix = sharded.placeholder_matrix(self) if self.is_sharded else self.matrix()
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
        """Return the weight that the layer computes with: quantized, then masked."""
        if self.is_sharded:
            period = self.quantization_period()
            return sharded.like_weight(self, SparseLayer.effective_weight, period)
        matrix = self._effective_matrix()
        if (source := self._pruned_source) is not None:
            matrix = apply_mask(
                matrix, self._kept_inputs(source, matrix.shape[1]).expand(matrix.shape)
            )
        return self.kind.from_matrix(matrix, self.weight.shape)

    def effective_bias(self) -> Tensor | None:
        """Return the bias that the layer computes with: zero for a pruned row or channel."""
        bias, rows = bias_of(self), if_enabled(self.output_pruning)
        if bias is None or rows is None:
            return bias
        return sharded.masked_bias(self, rows) if self.is_sharded else rows.masked_bias(bias)

    def prune_(self: Self, sparsity: float) -> Self:
        """Prune to a total of `sparsity`. Pruned weights come back only if that is lower."""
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
        pruning.target = None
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
        """Return the raw weight as [outputs, inputs]."""
        return sharded.as_matrix(self) if self.is_sharded else self.kind.to_matrix(self.weight)

    def updated_matrix(self) -> Tensor:
        """Return the raw matrix plus any update that a criterion trains, such as PST's."""
        if self.is_sharded:
            sharding = sharded.matrix_sharding(self)
            return sharding.wrap(sharded.local_layer(self, sharding).updated_matrix())
        matrix = self.matrix()
        for pruning in self.prunings():
            matrix = pruning.criterion.updated(pruning, matrix)
        return matrix

    def transforms(self) -> dict[str, Transform]:
        """Return the transforms that this layer owns. A tied weight's belong to its first layer."""
        return {name: cast(Transform, m) for name, m in self._modules.items() if name in TRANSFORMS}

    def prunings(self) -> list[Pruning]:
        """Return the enabled masks that are chosen by scoring this layer's own weight."""
        heads = self.input_pruning if self._pruned_source is None else None
        own = (self.pruning, self.output_pruning, heads)
        return [pruning for pruning in own if pruning is not None and pruning.enabled]

    def combined_mask(self) -> Tensor | None:
        """Return all masks in one, as [outputs, inputs]."""
        masks = [pruning.spread(pruning.mask) for pruning in self.prunings()]
        if (source := self._pruned_source) is not None:
            shape = self.matrix().shape
            masks.append(self._kept_inputs(source, shape[1]).expand(shape))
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
    def encode(self, remaining: Submatrix) -> Matrix:
        """Return what shrinking leaves of the effective weight: as codes if exact, else floats."""
        quantizer = if_enabled(self.quantization)
        if quantizer is None or not self.current_bits or quantizer.is_blending:
            return Matrix.of_floats(self._remaining_floats(remaining))
        codes = quantizer.encode(self.updated_matrix().detach(), self.combined_mask(), remaining)
        is_built_in = type(quantizer.grid) in (DefaultGrid, FullRangeGrid)
        if is_built_in and self.group_order() is None:
            return codes  # exact by construction
        floats = self._remaining_floats(remaining)
        is_exact = torch.equal(codes.decode(), floats)
        if is_exact and not is_built_in:
            with located(f"the result of {type(quantizer.grid).__name__}.encode"):
                codes = from_stored(codes.encoding, to_stored(codes))  # checked, as a file's are
            is_exact = torch.equal(codes.decode(), floats)  # not so if a code is past the bit width
        return codes if is_exact else Matrix.of_floats(floats)

    def _remaining_floats(self, remaining: Submatrix) -> Tensor:
        return remaining.of(self.kind.to_matrix(self.effective_weight()).detach())

    def group_order(self) -> Tensor | None:
        """Return the column order in which quantization groups are formed, or None if it is plain.

        Columns that shrinking will remove come last, so that removing them changes no other weight.
        """
        if (cut := if_enabled(self.input_pruning)) is None or not cut.dependents:
            return None
        kept = self._kept_inputs(cut, self.matrix().shape[1])
        return kept.logical_not().byte().argsort(stable=True)

    def quantization_period(self) -> sharded.Period:
        """Return the size of the tiles of the matrix that are quantized independently."""
        if (quantizer := if_enabled(self.quantization)) is None:
            return 1, 1
        is_reordered = (cut := if_enabled(self.input_pruning)) is not None and cut.dependents
        cols = sharded.matrix_sharding(self).shape[1]
        return 1, cols if is_reordered else quantizer.grid.group_size or cols

    def prepare_to_finish_(self, action: str) -> None:
        """Get ready for `action`, "finalize" or "pack", or raise a ValueError to refuse it."""

    def freeze_(self) -> None:
        """Stop the weight and bias from training, until `strip_`."""
        for name in ("weight", "bias"):
            if (parameter := getattr(self, name, None)) is not None and parameter.requires_grad:
                parameter.requires_grad, parameter.grad = False, None
                self.frozen_by_criterion = (*self.frozen_by_criterion, name)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "weight" and is_replica(self):  # only now is the replica's device known
            move_shared_modules_(self, value.device)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """Keep a frozen parameter frozen: in torch 2.8, tensor parallel makes it trainable."""
        if param is not None and name in self.frozen_by_criterion:
            param.requires_grad = False
        super().register_parameter(name, param)

    def strip_(self) -> None:
        """Turn this back into its plain class, leaving `weight` as it is."""
        for name in self.frozen_by_criterion:
            getattr(self, name).requires_grad = True
        plain_class = self.plain_class
        flags = ("was_called", "is_bypassed", "is_opaque", "was_reranked", "frozen_by_criterion")
        remove_attributes(self, "plain_class", *TRANSFORMS, *flags)
        self.forget_sharding_()
        set_class(self, plain_class)

    @property
    def _pruned_source(self) -> StructuredPruning | None:
        """The pruned rows or channels of the layer whose output this one reads."""
        cut = if_enabled(self.input_pruning)
        return cut if cut is not None and cut.side == "outputs" else None

    def _kept_inputs(self, cut: StructuredPruning, size: int) -> Tensor:
        """Return `cut.kept` on this layer's device, which need not be that of the layer before."""
        return cut.kept(size).to(self.weight.device)

    def _effective_matrix(self) -> Tensor:
        """Return the effective weight as a matrix. Columns with a zeroed input are not masked."""
        weight, pruning = self.updated_matrix(), if_enabled(self.pruning)
        mask = None if pruning is None else pruning.mask
        if (quantizer := if_enabled(self.quantization)) is None:
            unmasked, matrix = weight, apply_mask(weight, mask)
        else:
            cut = if_enabled(self.input_pruning)
            columns = None if cut is None else self._kept_inputs(cut, weight.shape[1])
            unmasked, matrix = quantizer.quantize_layer(weight, mask, columns, self.group_order())
        for each in self.prunings():
            if each is not pruning:
                unmasked, matrix = matrix, apply_mask(matrix, each.spread(each.mask))
            matrix = each.criterion.with_gradients(each, matrix, unmasked, weight)
        return matrix

    def _effective_input(self, input: Tensor) -> Tensor:
        """Return the input, zeroed where the layer before is pruned, and quantized."""
        self._note_call()
        cut, quantizer = if_enabled(self.input_pruning), if_enabled(self.activation_quantizer)
        if cut is not None:
            kept = self.kind.along_features(partial(self._kept_inputs, cut), input)
            if cut.side == "inputs":
                return input if quantizer is None else quantizer.quantize_heads(input, kept)
            # A pruned row is zero, but what BatchNorm or a sigmoid makes of it is not.
            zeroed = torch.where(kept, input, 0)
            passes_gradient = cut.criterion.needs_dense_gradient
            input = straight_through(zeroed, input) if passes_gradient else zeroed
        return input if quantizer is None else self.kind.by_token(quantizer.quantize, input)

    def _note_call(self) -> None:
        if torch.compiler.is_compiling():
            count_compilation()
        elif not self.was_called:
            self.was_called = original_of(self).was_called = True
        if self.pruning is not None and self.pruning.mask.numel() != self.weight.numel():
            raise RuntimeError(
                f"The weight of {self!r} is now {list(self.weight.shape)}, which its mask does not "
                "fit; resize a model's layers before compress()."
            )

    def check_state(self, state_dict: Mapping[str, Any], prefix: str) -> None:
        """Raise a ValueError if this layer's entries in `state_dict` cannot be loaded."""
        with located(prefix.rstrip(".") or type(self).__name__):
            for name, transform in self.transforms().items():
                state = transform.saved_state(state_dict, f"{prefix}{name}.")
                transform.check_state(state)
                if not state and f"{prefix}weight" in state_dict:
                    check_finite(state_dict[f"{prefix}weight"])

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, *args: Any) -> None:
        super()._save_to_state_dict(destination, prefix, *args)
        weight_norm.split_in_state(self, destination, prefix)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        weight_norm.join_in_state(self, state_dict, prefix)
        self.check_state(state_dict, prefix)
        brings_weight = f"{prefix}weight" in state_dict
        if "weight" not in self._parameters:  # borrowed from a parent, which has loaded it
            state_dict.pop(f"{prefix}weight", None)
        super()._load_from_state_dict(state_dict, prefix, *args)
        self._tell_compressor()  # a load may swap the weight's contents, and so drop its hooks
        self.was_reranked = False
        for name, transform in self.transforms().items():
            if not brings_weight or transform.saved_state(state_dict, f"{prefix}{name}."):
                continue
            # A dense checkpoint: rank its weight, and give torch the resulting state to load.
            if not self.weight.is_meta:
                if transform.is_meta:
                    transform.to_empty(device=self.weight.device)
                transform.restart_(self.matrix())
                self.was_reranked = True
            state_dict.update(transform.state_dict(prefix=f"{prefix}{name}.", keep_vars=True))
