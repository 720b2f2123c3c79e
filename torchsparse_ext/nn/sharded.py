"""How a training layer keeps up with a weight that FSDP or tensor parallel has sharded.

Neither knows of masks, but both put their weight on the layer, and the transforms follow it then.
On a sharded weight the layer computes through its piece: a copy that has this rank's part of every
tensor, and so runs the same code as a layer in one process.
"""

from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, TypeVar, cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ..distributed import Sharding, is_sharded
from ..distributed.fsdp import is_under_fsdp
from ..transform import Transform
from ..utils.errors import warn
from .kind import CompressedLayer, Kind, bias_of, kind_of, remove_attributes, shallow_copy
from .projection import Projection

if TYPE_CHECKING:
    from .sparse import SparseLayer

Self = TypeVar("Self", bound="Shardable")
Period = tuple[int, int]

# What to call when a layer has a new weight at rest. It is not on the layer, which may be copied.
LISTENERS: WeakKeyDictionary[nn.Module, Callable[[Any], None]] = WeakKeyDictionary()


class Shardable(CompressedLayer):
    weight: Tensor
    is_sharded = False  # its weight is a DTensor now
    is_gathered = False  # by FSDP, for a pass

    def transforms(self) -> dict[str, Transform]:
        raise NotImplementedError

    def __setattr__(self, name: str, value: Any) -> None:
        """FSDP calls this, for a class that defines it, whenever it gathers or frees the weight."""
        if name == "weight" and name in self._parameters and isinstance(value, nn.Parameter):
            before, self._parameters[name] = self._parameters[name], value
            self.on_new_weight_(before)
        else:
            super().__setattr__(name, value)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """Tensor parallel calls this, with shards of the first rank's weight."""
        before = self._parameters.get(name)
        super().register_parameter(name, param)
        if name == "weight" and before is not None and param is not None:
            self.on_new_weight_(before, from_first_rank=True)

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        """A caller that shards the weight on seeing this layer is not shown its transforms.

        They have followed already, and torch's parallel styles would take them for linear layers.
        """
        was_sharded = self.is_sharded
        for item in super().named_modules(*args, **kwargs):
            yield item
            if item[1] is self and self.is_sharded and not was_sharded:
                return

    def on_new_weight_(self, before: Tensor | None, from_first_rank: bool = False) -> None:
        """Lays the transforms out as the weight now is, which was `before`."""
        weight = self.weight
        if not (is_sharded(weight) or is_sharded(before)):
            return
        sharding = matrix_sharding(self)
        for transform in self.transforms().values():
            transform.match_sharding_(sharding, from_first_rank)
        is_gathered = before is not None and len(sharding.splits) < len(Sharding.of(before).splits)
        vars(self).update(is_sharded=is_sharded(weight), is_gathered=is_gathered)
        is_found_so = before is None and not is_under_fsdp(self)
        if is_sharded(weight) and (from_first_rank or is_found_so):  # by tensor parallel
            self._stay_uncompiled()
        self._announce_weight()

    def _stay_uncompiled(self) -> None:
        """Pieces cannot be traced, and torch's parallel hooks fail if compiled without the rest."""
        if self._compiled_call_impl is None:
            vars(self)["_compiled_call_impl"] = torch.compiler.disable(self._call_impl)

    def leave_shards_(self) -> None:
        """For a layer that is about to become a plain one."""
        if self.is_sharded:
            remove_attributes(self, "_compiled_call_impl")
        remove_attributes(self, "is_sharded", "is_gathered")

    def _apply(self: Self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        was_meta = self.weight.is_meta
        super()._apply(fn, recurse)
        if self.is_sharded or was_meta:
            self._announce_weight()
        return self

    def _announce_weight(self) -> None:
        if not self.is_gathered and (listener := LISTENERS.get(self)) is not None:
            listener(self)


def matrix_sharding(layer: nn.Module) -> Sharding:
    """That of the weight as [outputs, inputs]."""
    sharding, kind = Sharding.of(layer.weight), cast(Kind, kind_of(layer))
    if kind.spatial_dims and any(split.dim for split in sharding.splits):
        raise ValueError(f"{layer!r} can be sharded only along its output channels, dimension 0.")
    sides = sharding.shape[0], sharding.shape[1:].numel()
    return sharding.along((1, 0), sides[::-1]) if kind.transposed else sharding.along((0, 1), sides)


def local_layer(layer: "SparseLayer", sharding: Sharding) -> "SparseLayer":
    """The layer as it is for this rank's part of a matrix in `sharding`; its bias is left out."""
    local_part = cast("SparseLayer", shallow_copy(layer))
    weight = sharding.operand(layer.weight, (1, 0) if layer.kind.transposed else (0, 1))
    if isinstance(local_part, Projection):
        vars(local_part)["attention"] = SimpleNamespace(**{f"{local_part.name}_weight": weight})
    else:
        local_part._parameters.update(weight=cast(nn.Parameter, weight), bias=None)
    for holder in (
        local_part._modules,
        vars(local_part),
    ):  # the second for those that it does not own
        holder.update(
            {n: t.local_part(sharding) for n, t in holder.items() if isinstance(t, Transform)}
        )
    vars(local_part)["is_sharded"] = False
    return local_part


def gathered(layer: "SparseLayer") -> "SparseLayer":
    """The layer as it would be in one process."""
    return local_layer(layer, matrix_sharding(layer).replicated()) if layer.is_sharded else layer


def as_matrix(layer: CompressedLayer) -> Tensor:
    """`kind.to_matrix` of the weight, piece by piece."""
    return matrix_sharding(layer).wrap(layer.kind.to_matrix(cast(Any, layer.weight).to_local()))


def like_weight(
    layer: "SparseLayer", compute: Callable[["SparseLayer"], Tensor], period: Period = (1, 1)
) -> Tensor:
    """Sharded like the weight. If the shards' edges cut `period`, the layer is gathered for it."""
    sharding, own = matrix_sharding(layer), Sharding.of(layer.weight)
    if sharding.fits(period):
        return own.wrap(compute(local_layer(layer, sharding)))
    return own.adopt(own.replicated().wrap(compute(gathered(layer))))


def used_weight(layer: "SparseLayer") -> Tensor:
    """What a tensor-parallel layer passes to torch's own function, in the place of its weight."""
    sharding, period = matrix_sharding(layer), layer.rounding_period()
    if not sharding.fits(period) and sharding.fits((1, 1)):
        warn(
            f"{type(layer).__name__}({layer.extra_repr()}): its quantization groups cross the edge "
            "between two shards, so its weight is gathered in every call; choose a group_size "
            "that divides each shard's inputs, and no structured pattern for those."
        )
    return like_weight(
        layer, lambda p: p.kind.from_matrix(p._transformed(), p.weight.shape), period
    )


# As `torch.compiler.disable` does, without importing the compiler: a graph ends at this call.
used_weight._torchdynamo_disable = True  # type: ignore[attr-defined]


def prepared(layer: "SparseLayer", input: Any) -> Tensor:
    """A token's range spans all of its features, so those are gathered where there is work."""
    if not is_sharded(input) or (layer.input_pruning is layer.activation_quantizer is None):
        return layer._prepared(input)
    sharding = Sharding.of(input)
    working = sharding.along(tuple(range(input.dim() - 1)), input.shape)
    values = working.operand(input, tuple(range(input.dim())))
    return sharding.adopt(working.wrap(layer._prepared(values)))


def masked_bias(layer: "SparseLayer") -> Tensor:
    """It is small, and computed whole."""
    bias, everywhere = cast(Tensor, bias_of(layer)), matrix_sharding(layer).replicated()
    assert layer.output_pruning is not None
    values = layer.output_pruning.local_part(everywhere).masked_bias(everywhere.operand(bias, (0,)))
    return Sharding.of(bias).adopt(everywhere.along((0,), bias.shape).wrap(values))


def stand_in(layer: nn.Module) -> Tensor:
    """For a sharded weight, zeros in the shape of its whole matrix that take no memory."""
    weight = cast(Tensor, layer.weight)
    zero = torch.zeros((), dtype=weight.dtype, device=weight.device)
    return zero.expand(matrix_sharding(layer).shape)
