"""What all training layers share: a raw weight, and the transforms between it and the product."""

from collections.abc import Mapping
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from ..errors import located
from ..formats import Matrix
from ..ops._apply_mask import apply_mask
from ..pruning import Pruning, check_sparsity, parse_criterion, parse_pattern, update_masks
from ..quantization import DefaultGrid, Quantization
from ..transform import Transform
from .kinds import CompressedLayer, remove_attributes, set_child, shallow_copy

Self = TypeVar("Self", bound="SparseLayer")

TRANSFORMS = ("pruning", "quantization")


def check_finite(weight: Tensor) -> None:
    # The extremes are NaN or infinite exactly when something is, and take one fast pass to find.
    if not weight.is_meta and not torch.stack(weight.detach().aminmax()).isfinite().all():
        raise ValueError(
            "its weight holds NaN or infinity, which cannot be ranked or quantized; "
            "go back to a checkpoint from before training diverged"
        )


class SparseLayer(CompressedLayer):
    """The raw `weight` is never changed: the mask and the grid apply on every use of it."""

    weight: Tensor
    pruning: Pruning | None
    quantization: Quantization | None

    was_called = False  # outside torch.compile
    is_bypassed = False  # some other module was seen to compute with the raw weight
    was_reranked = False  # by the last load, which brought a weight but no mask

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
            vars(layer).update(plain_class=type(layer), pruning=None, quantization=None)
            layer.__class__ = cls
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
            quantization = Quantization(self.weight.device, grid, bits)
        with located(name):
            pruning = self._new_pruning(pattern)
        set_child(self, "pruning", pruning)
        set_child(self, "quantization", quantization)
        self.prune_(sparsity or pruning.pattern.full_sparsity or sparsity)

    def _new_pruning(self, pattern: str) -> Pruning:
        return Pruning(self.matrix(), parse_criterion("magnitude"), parse_pattern(pattern), "layer")

    @property
    def mask(self) -> Tensor:
        """True where a weight is kept, in the shape of `weight`."""
        if self.pruning is None:
            return torch.ones_like(self.weight, dtype=torch.bool)
        return self.kind.from_matrix(self.pruning.mask, self.weight.shape)

    def effective_weight(self) -> Tensor:
        """The weight that the layer computes with: quantized, then masked."""
        return self.kind.from_matrix(self._transform(self.matrix(), self._mask), self.weight.shape)

    def prune_(self: Self, sparsity: float) -> Self:
        """Prunes to a total of `sparsity`. Pruned weights come back only if that is a fall."""
        pruning = self.pruning or self._new_pruning("unstructured")
        with located(type(self).__name__):
            sparsity = check_sparsity("sparsity", sparsity, pruning.pattern)
            check_finite(self.weight)
        if self.weight.is_meta:
            pruning.sparsity = sparsity
        else:
            update_masks([(pruning, self.matrix())], sparsity)
        if self.pruning is None:
            set_child(self, "pruning", pruning)
        return self

    def reset_parameters(self) -> None:
        super().reset_parameters()  # type: ignore[misc]
        if self.transforms():  # none yet while torch's constructor runs
            self._rerank()
            if self.quantization is not None:
                self.quantization.bits.fill_(self.quantization.target_bits)

    def matrix(self) -> Tensor:
        """The raw weight as [outputs, inputs]."""
        return self.kind.to_matrix(self.weight)

    def transforms(self) -> dict[str, Transform]:
        """Those that this layer owns; the other layers of a tie own none."""
        return {name: cast(Transform, m) for name, m in self._modules.items() if name in TRANSFORMS}

    @property
    def current_bits(self) -> int | None:
        return None if self.quantization is None else int(self.quantization.bits) or None

    @torch.no_grad()
    def encode(self) -> Matrix:
        """The effective weight as codes and scales, or as floats while it is not quantized."""
        if self.quantization is not None and (bits := self.current_bits):
            return self.quantization.grid.encode(self.matrix(), bits, self._mask)
        return Matrix.of_floats(apply_mask(self.matrix().detach(), self._mask))

    def strip_(self) -> None:
        """Turns this back into its plain class, leaving `weight` as it is."""
        plain_class = self.plain_class
        flags = ("was_called", "is_bypassed", "was_reranked")
        remove_attributes(self, "plain_class", *TRANSFORMS, *flags)
        self.__class__ = plain_class  # type: ignore[assignment]

    @property
    def _mask(self) -> Tensor | None:
        return None if self.pruning is None else self.pruning.mask

    def _transform(self, rows: Tensor, mask: Tensor | None) -> Tensor:
        if self.quantization is None:
            return apply_mask(rows, mask)
        return self.quantization.grid.fake_quantize(rows, self.quantization.bits, mask)

    def _note_call(self) -> None:
        if not torch.compiler.is_compiling() and not self.was_called:
            self.was_called = True

    def _rerank(self) -> None:
        """Chooses the mask afresh, at the same sparsity, for a weight that has been replaced."""
        if self.pruning is not None and not self.weight.is_meta:
            if self.pruning.mask.is_meta:
                self.pruning.to_empty(device=self.weight.device)
            self.pruning.mask.fill_(True)
            update_masks([(self.pruning, self.matrix())], self.pruning.sparsity)

    def check_state(self, state_dict: Mapping[str, Any], prefix: str) -> None:
        """Raises, naming the layer, if what `state_dict` holds for it must not be loaded."""
        with located(prefix.rstrip(".") or type(self).__name__):
            for name, transform in self.transforms().items():
                state = entries_under(state_dict, f"{prefix}{name}.")
                transform.check_state(state)
                if not state and f"{prefix}weight" in state_dict:
                    check_finite(state_dict[f"{prefix}weight"])

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        self.check_state(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)
        self.was_reranked = False
        for name, transform in self.transforms().items():
            if f"{prefix}weight" not in state_dict or entries_under(state_dict, f"{prefix}{name}."):
                continue
            # A plain layer's weight. The transform, which torch loads next, is given its own state.
            if transform is self.pruning:
                self._rerank()
                self.was_reranked = True
            elif isinstance(transform, Quantization) and transform.bits.is_meta:
                transform.bits = torch.tensor(transform.target_bits, device=self.weight.device)
            state_dict.update(transform.state_dict(prefix=f"{prefix}{name}.", keep_vars=True))


def entries_under(state_dict: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {key[len(prefix) :]: v for key, v in state_dict.items() if key.startswith(prefix)}
