"""Training layers whose weight FSDP or tensor parallel has sharded.

Neither knows of masks, but both assign their weight to the layer, which then shards its transforms
to match. To compute, it makes a local layer: a shallow copy that holds this rank's part of every
tensor, and so runs the same code as a layer in one process.
"""

from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from ..distributed import Sharding, is_sharded
from ..distributed.torch_internals import is_under_fsdp
from ..pruning import StructuredPruning
from ..transform import Transform
from ..utils.module_attributes import compressor_of, remove_attributes, shallow_copy
from .kind import CompressedLayer, Kind, bias_of, kind_of
from .projection import Borrower

Self = TypeVar("Self", bound="Shardable")
Period = tuple[int, int]  # the rows and columns of a tile that must not be split between ranks


class Shardable(CompressedLayer):
    """A layer that keeps its transforms sharded as its weight is."""

    weight: Tensor
    is_sharded = False  # its weight is a DTensor now
    is_gathered = False  # FSDP has gathered its weight, for a forward or backward pass

    def transforms(self) -> dict[str, Transform]:
        raise NotImplementedError

    def __setattr__(self, name: str, value: Any) -> None:
        """Notice a new weight. FSDP assigns one whenever it gathers or frees the weight."""
        if name == "weight" and name in self._parameters and isinstance(value, nn.Parameter):
            before, self._parameters[name] = self._parameters[name], value
            self.on_new_weight_(before)
        else:
            super().__setattr__(name, value)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """Notice a new weight. Tensor parallel registers shards of the first rank's weight."""
        before = self._parameters.get(name)
        super().register_parameter(name, param)
        if name == "weight" and before is not None and param is not None:
            self.on_new_weight_(before, from_first_rank=True)

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        """Skip the transforms if the caller shards the weight on being given this layer.

        They are sharded by then, and torch's parallel styles would take them for linear layers.
        """
        was_sharded = self.is_sharded
        for item in super().named_modules(*args, **kwargs):
            yield item
            if item[1] is self and self.is_sharded and not was_sharded:
                return

    def on_new_weight_(self, before: Tensor | None, from_first_rank: bool = False) -> None:
        """Shard the transforms to match the weight, which has just replaced `before`."""
        weight = self.weight
        if not (is_sharded(weight) or is_sharded(before)):
            return self._tell_compressor()
        sharding = matrix_sharding(self)
        for transform in self.transforms().values():
            transform.match_sharding_(sharding, from_first_rank)
        is_gathered = before is not None and len(sharding.splits) < len(Sharding.of(before).splits)
        vars(self).update(is_sharded=is_sharded(weight), is_gathered=is_gathered)
        was_sharded_before = before is None and not is_under_fsdp(self)
        if is_sharded(weight) and (from_first_rank or was_sharded_before):  # by tensor parallel
            self._disable_compilation()
        self._tell_compressor()

    def _disable_compilation(self) -> None:
        """Run eagerly: local layers cannot be traced, and parallel hooks fail if compiled alone."""
        if self._compiled_call_impl is None:
            vars(self)["_compiled_call_impl"] = torch.compiler.disable(self._call_impl)

    def forget_sharding_(self) -> None:
        """Remove what sharding added, from a layer that is about to become a plain one."""
        if self.is_sharded:
            remove_attributes(self, "_compiled_call_impl")
        remove_attributes(self, "is_sharded", "is_gathered")

    def _apply(self: Self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._tell_compressor()
        return self

    def _tell_compressor(self) -> None:
        if not self.is_gathered and (compressor := compressor_of(self)) is not None:
            compressor._on_new_weight(self)


def matrix_sharding(layer: nn.Module) -> Sharding:
    """Return the sharding of the layer's weight, seen as [outputs, inputs]."""
    sharding, kind = Sharding.of(layer.weight), cast(Kind, kind_of(layer))
    if kind.is_stack:
        raise ValueError("Compressed experts cannot be sharded; exclude them from the rules.")
    if kind.spatial_dims and any(split.dim for split in sharding.splits):
        raise ValueError(f"{layer!r} can be sharded only along its output channels, dimension 0.")
    sides = sharding.shape[0], sharding.shape[1:].numel()
    return sharding.along((1, 0), sides[::-1]) if kind.transposed else sharding.along((0, 1), sides)


def local_layer(layer: Self, sharding: Sharding) -> Self:
    """Return a shallow copy for this rank's part of the matrix under `sharding`, with no bias."""
    local_part = cast(Self, shallow_copy(layer))
    weight = sharding.operand(layer.weight, (1, 0) if layer.kind.transposed else (0, 1))
    if isinstance(local_part, Borrower):
        vars(local_part)["lender"] = SimpleNamespace(**{local_part.parameter_name: weight})
    else:
        local_part._parameters.update(weight=cast(nn.Parameter, weight), bias=None)
    for holder in (local_part._modules, vars(local_part)):  # `vars` has those of a tied layer
        transforms = {name: t for name, t in holder.items() if isinstance(t, Transform)}
        holder.update({name: t.local_part(sharding) for name, t in transforms.items()})
    vars(local_part)["is_sharded"] = False
    return local_part


def gathered(layer: Self) -> Self:
    """Return the layer as it would be in one process."""
    return local_layer(layer, matrix_sharding(layer).replicated()) if layer.is_sharded else layer


def as_matrix(layer: CompressedLayer) -> Tensor:
    """Return the sharded weight as a sharded [outputs, inputs], with no communication."""
    return matrix_sharding(layer).wrap(layer.kind.to_matrix(cast(Any, layer.weight).to_local()))


def like_weight(layer: Self, compute: Callable[[Self], Tensor], period: Period = (1, 1)) -> Tensor:
    """Run `compute` on the local layer, and return its result sharded like the weight.

    If a shard's edge would split a tile of `period`, it runs on the gathered layer instead.
    """
    sharding, own = matrix_sharding(layer), Sharding.of(layer.weight)
    if sharding.fits(period):
        return own.wrap(compute(local_layer(layer, sharding)))
    return own.adopt(own.replicated().wrap(compute(gathered(layer))))


def masked_bias(layer: Shardable, rows: StructuredPruning) -> Tensor:
    """Return the sharded bias with pruned `rows` zeroed. It is small, so it is gathered."""
    bias, everywhere = cast(Tensor, bias_of(layer)), matrix_sharding(layer).replicated()
    values = rows.local_part(everywhere).masked_bias(everywhere.operand(bias, (0,)))
    return Sharding.of(bias).adopt(everywhere.along((0,), bias.shape).wrap(values))


def placeholder_matrix(layer: nn.Module) -> Tensor:
    """Return zeros in the shape of the whole matrix of a sharded weight, taking no memory."""
    weight = cast(Tensor, layer.weight)
    zero = torch.zeros((), dtype=weight.dtype, device=weight.device)
    return zero.expand(matrix_sharding(layer).shape)
