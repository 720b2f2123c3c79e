"""What all packed layers share: a packed weight, and its portable form in the state dict."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar, TypeVar, cast

import torch
from torch import Tensor, nn

from ..errors import located
from ..formats import DTYPES, Encoding, Matrix, dtype_name
from ..formats.stored import PARTS, from_stored, to_stored
from ..ops._fake_quantize import check_grid
from ..ops._packed_weight import PackedWeight
from ..transform import json_from_tensor, json_to_tensor
from .kinds import CompressedLayer, Kind, kind_of, remove_attributes, set_child, shallow_copy
from .sparse import SparseLayer, check_finite

Self = TypeVar("Self", bound="PackedLayer")

DESCRIPTION_KEY = "weight_description"
STATE_KEYS = (DESCRIPTION_KEY, *(f"weight_{part}" for part in PARTS))


@dataclass(frozen=True)
class Description:
    """All that is recorded about a packed weight beside its tensors."""

    encoding: Encoding
    pattern: str | None  # None if no rule pruned it
    pruned: int  # by the mask; rounding may have made more zeros

    def to_json(self) -> dict[str, Any]:
        encoding = asdict(self.encoding) | {"dtype": dtype_name(self.encoding.dtype)}
        return encoding | {"pattern": self.pattern, "pruned": self.pruned}

    @staticmethod
    def from_json(fields: Mapping[str, Any]) -> "Description":
        try:
            rest: dict[str, Any] = dict(fields, dtype=DTYPES[fields["dtype"]])
            pattern, pruned = rest.pop("pattern"), rest.pop("pruned")
            e = Encoding(**rest)
        except (KeyError, TypeError) as error:
            raise ValueError(f"its description has a missing or unknown field ({error})") from None
        check_grid("its description", 8 if e.bits is None else e.bits, e.group_size, e.symmetric)
        if (
            any(type(n) is not int for n in (e.rows, e.cols, e.group_size, pruned))
            or not (e.group_size <= e.cols and 0 <= pruned <= e.rows * e.cols)
            or not isinstance(pattern, str | None)
            or (e.bits is None and (e.group_size != e.cols or not e.symmetric))
        ):
            raise ValueError(f"its description contradicts itself: {dict(fields)}")
        return Description(e, pattern, pruned)


def pack_weight(layer: nn.Module) -> tuple[PackedWeight, Description]:
    """The effective weight of a training layer, or a plain layer's with whatever zeros it has."""
    if isinstance(layer, SparseLayer):
        packed, pruning = PackedWeight(layer.encode()), layer.pruning
        pattern, pruned = (str(pruning.pattern), pruning.count_pruned()) if pruning else (None, 0)
    else:
        matrix = cast(Kind, kind_of(layer)).to_matrix(cast(Tensor, layer.weight).detach())
        packed = PackedWeight(Matrix.of_floats(matrix))
        pattern, pruned = None, matrix.numel() - packed.nonzeros
    return packed, Description(packed.encoding, pattern, pruned)


def read_weight(
    description: Description, shape: tuple[int, ...], state: Mapping[str, Any], prefix: str
) -> Matrix:
    """The checked weight of a layer whose matrix has `shape`, from a state dict."""
    found = (description.encoding.rows, description.encoding.cols)
    if found != shape:
        raise ValueError(
            f"the saved weight is {found[0]} x {found[1]} and this layer's "
            f"{shape[0]} x {shape[1]}; build the model with the sizes that it was saved with"
        )
    keys = {part: f"{prefix}weight_{part}" for part in PARTS}
    parts = {part: state[key] for part, key in keys.items() if key in state}
    return from_stored(description.encoding, parts)


class PackedLayer(CompressedLayer):
    """For inference. It keeps the attributes and the bias of the layer that it was made from."""

    kinds: ClassVar[tuple[Kind, ...]]
    kernel_op: ClassVar[str]
    packed_weight: PackedWeight
    weight_shape: torch.Size
    _description: Description

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        name = type(self).__name__
        raise TypeError(f"Make a {name} with {name}.from_dense(layer), pack() or load().")

    @classmethod
    def from_dense(cls: type[Self], layer: nn.Module) -> Self:
        """A packed copy of a training layer, or of a plain one with whatever zeros it has."""
        cls.check_source(layer, cls.kinds)
        with located(f"{cls.__name__}.from_dense"):
            check_finite(cast(Tensor, layer.weight))
        return cls.convert_(_with_own_bias(layer, trainable=False), *pack_weight(layer))

    @classmethod
    def convert_(
        cls: type[Self],
        layer: nn.Module,
        packed: PackedWeight,
        description: Description,
        owned: bool = True,
    ) -> Self:
        """Turns `layer` into a packed layer, dropping its dense weight."""
        if isinstance(layer, SparseLayer):
            layer.strip_()
        if not isinstance(layer, PackedLayer):
            shape = cast(Tensor, layer.weight).shape
            vars(layer).update(kind=kind_of(layer), plain_class=type(layer), weight_shape=shape)
            remove_attributes(layer, "weight")
            # Hidden by the property. transformers' `tie_weights()` looks for the name in buffers.
            layer.register_buffer("weight", packed.data.new_empty(0), persistent=False)
            layer.__class__ = cls
        set_child(layer, "packed_weight", packed, owned)
        vars(layer)["_description"] = description
        return cast(Self, layer)

    @property
    def weight(self) -> Tensor:
        """Decoded anew on every read; writing to it changes nothing."""
        return self.kind.from_matrix(self.packed_weight.decode(), self.weight_shape).contiguous()

    @property
    def description(self) -> Description:
        return replace(self._description, encoding=self.packed_weight.encoding)

    def to_dense(self) -> nn.Module:
        """A new plain layer with the decoded weight."""
        plain, weight = _with_own_bias(self, trainable=True), nn.Parameter(self.weight)
        own = ("kind", "plain_class", "weight_shape", "_description", "packed_weight", "weight")
        remove_attributes(plain, *own)
        plain._non_persistent_buffers_set.discard("weight")
        plain.__class__ = self.plain_class
        plain._parameters = {"weight": weight, **plain._parameters}
        return plain

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        elif not (isinstance(value, Tensor) and torch.equal(value, self.weight)):  # else a re-tie
            raise AttributeError(
                f"The weight of a {type(self).__name__} is read-only; call to_dense() to change it."
            )

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        if "packed_weight" in self._modules:
            destination[prefix + DESCRIPTION_KEY] = json_to_tensor(self.description.to_json())
            for part, tensor in to_stored(self.packed_weight.matrix()).items():
                destination[f"{prefix}weight_{part}"] = tensor
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        *args: Any,
    ) -> None:
        packed, key = self.packed_weight, prefix + DESCRIPTION_KEY
        if key in state_dict:
            with located(prefix.rstrip(".") or type(self).__name__):
                description = Description.from_json(json_from_tensor(state_dict[key]))
                matrix = read_weight(description, packed.shape, state_dict, prefix)
            packed.assign(matrix.convert(packed.dtype, packed.data.device))
            self._description = description
            for name in STATE_KEYS:
                state_dict.pop(prefix + name, None)
        elif "packed_weight" in self._modules:
            missing_keys.append(key)
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, *args
        )

    def extra_repr(self) -> str:
        e = self.packed_weight.encoding
        grid = f", bits={e.bits}, group_size={e.group_size}" if e.bits else ""
        sparsity = self._description.pruned / (e.rows * e.cols)
        return f"weight={list(self.weight_shape)}, sparsity={sparsity:.3g}{grid}"


def _with_own_bias(layer: nn.Module, trainable: bool) -> nn.Module:
    twin = shallow_copy(layer)
    if (bias := twin._parameters.get("bias")) is not None:
        twin._parameters["bias"] = nn.Parameter(bias.detach().clone(), trainable)
    return twin
