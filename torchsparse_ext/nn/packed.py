"""The base of packed layers: a packed weight, and its portable form in the state dict."""

import threading
from dataclasses import replace
from typing import Any, ClassVar, TypeVar, cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ..formats.stored import to_stored
from ..ops._packed_linear import packed_linear, try_rounded_linear
from ..ops._packed_weight import PackedWeight
from ..quantization import InputGrid
from ..transform import json_from_tensor, json_to_tensor
from ..utils.errors import located
from ..utils.module_attributes import remove_attributes, set_child, shallow_copy
from .encoding import Packed, any_in_integers, input_grid, pack_weight
from .kind import KINDS, CompressedLayer, Kind, bias_of, kind_of
from .lazy_tensor import LazyTensor
from .packed_state import DESCRIPTION_KEY, INPUT_KEY, STATE_KEYS, Description, read_weight
from .projection import Projection
from .sparse import SparseLayer, check_finite

Self = TypeVar("Self", bound="PackedLayer")


class _Visited(threading.local):
    """Tells a layer that a tied one has saved or loaded their shared weight earlier in this call.

    The weight goes under the first layer reached, which in a part of a model need not be its owner.
    A call is recognized by the entry that it wrote, or by its list of missing keys.
    """

    def __init__(self) -> None:
        self.written: WeakKeyDictionary[PackedWeight, tuple[str, Tensor]] = WeakKeyDictionary()
        self.loaded: WeakKeyDictionary[PackedWeight, list[str]] = WeakKeyDictionary()


_VISITED = _Visited()


class PackedLayer(CompressedLayer):
    """An inference layer: a compressed weight, with the plain layer's bias and attributes.

    Unless a subclass has a kernel to call, the weight is decoded on every call.
    """

    kinds: ClassVar[tuple[Kind, ...]]
    kernel_op: ClassVar[str] = "lookup"  # the op that reads the weight: this, or "linear"
    packed_weight: PackedWeight
    weight_shape: torch.Size
    activation_quantizer: InputGrid | None
    bias: Tensor | None
    is_peeked_at = False  # its parent reads `weight.dtype` in every call
    _description: Description

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        name = type(self).__name__
        raise TypeError(f"Make a {name} with {name}.from_dense(layer), pack() or load().")

    @classmethod
    def from_dense(cls: type[Self], layer: nn.Module) -> Self:
        """Return a packed copy of a training layer, or of a plain one with the zeros it has."""
        cls.check_source(layer, cls.kinds)
        with located(f"{cls.__name__}.from_dense"):
            check_finite(cast(Tensor, layer.weight))
        inputs = input_grid(layer)
        packed = pack_weight(layer, [inputs])
        return cls.convert_(_with_own_bias(layer, trainable=False), packed, inputs)

    @classmethod
    def convert_(
        cls: type[Self],
        layer: nn.Module,
        packed: Packed,
        inputs: InputGrid | None,
        owned: bool = True,
    ) -> Self:
        """Turn `layer` into a packed layer, dropping its dense weight."""
        if isinstance(layer, SparseLayer):
            layer.strip_()
        if isinstance(layer, Projection):
            layer.take_weight_()
        if not isinstance(layer, PackedLayer):
            shape = cast(Tensor, layer.weight).shape
            vars(layer).update(kind=kind_of(layer), plain_class=type(layer), weight_shape=shape)
            remove_attributes(layer, "weight")
            # Hidden by the property. transformers' `tie_weights()` looks for the name in buffers.
            # State dicts leave it out, yet it is persistent: `torch.export` reads any other buffer
            # as an attribute, and would store the decoded weight.
            layer.register_buffer("weight", packed.weight.data.new_empty(0))
            layer.__class__ = cls
        set_child(layer, "packed_weight", packed.weight, owned)
        vars(layer).update(_description=packed.description, activation_quantizer=inputs)
        return cast(Self, layer)

    def forward(self, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        if (grid := self.activation_quantizer) is not None:
            input = self.kind.by_token(grid, input)
        return self.kind.compute(self, self._decoded(), bias_of(self), input, *args, **kwargs)

    def _linear(self, x: Tensor, grid: InputGrid | None) -> Tensor:
        """Return `F.linear` of `x`, quantized on `grid`, straight from the packed weight."""
        # Module.__getattr__ would take as long as all the rest of a small layer's call.
        weight: Any = self._modules.get("packed_weight") or self.packed_weight
        factors = weight._buffers["row_factors"]
        bias = bias_of(self) if factors is None else None
        y = try_rounded_linear(x, weight, bias, grid.params) if grid and grid.params else None
        if y is None:
            y = packed_linear(x if grid is None else grid(x), weight, bias)
        if factors is None:
            return y
        return (y * factors if self.bias is None else y * factors + self.bias).to(y.dtype)

    @property
    def weight(self) -> Tensor:
        """The weight as floats. It is decoded on every read, so writing to it changes nothing."""
        if self.is_peeked_at and not torch.compiler.is_dynamo_compiling():
            packed = self.packed_weight
            return LazyTensor(self._decoded, self.weight_shape, packed.dtype, packed.data.device)
        return self._decoded()

    def _decoded(self) -> Tensor:
        return self.kind.from_matrix(self.packed_weight.decode(), self.weight_shape).contiguous()

    @property
    def description(self) -> Description:
        return replace(self._description, encoding=self.packed_weight.encoding)

    def to_dense(self) -> nn.Module:
        """Return a new plain layer with the decoded weight. It does not quantize its input."""
        plain, weight = _with_own_bias(self, trainable=True), nn.Parameter(self._decoded())
        own = ("kind", "plain_class", "weight_shape", "_description", "packed_weight", "weight")
        remove_attributes(plain, *own, "activation_quantizer", "is_peeked_at")
        plain.__class__ = self.plain_class
        plain._parameters = {"weight": weight, **plain._parameters}
        return plain

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if (factors := getattr(self, "_factors", None)) is not None:  # pickled by version 0.1.0
            self.kind = KINDS[self.kind.name]()
            if factors.bits is not None:
                self.packed_weight.row_factors = factors.bits.view(torch.float32)
            remove_attributes(self, "_factors")

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        elif not (isinstance(value, Tensor) and torch.equal(value, self.weight)):  # else it re-ties
            raise AttributeError(
                f"The weight of a {type(self).__name__} is read-only; call to_dense() to change it."
            )

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        key, written = _VISITED.written.get(self.packed_weight, ("", None))
        if written is None or destination.get(key) is not written:
            key, written = prefix + DESCRIPTION_KEY, json_to_tensor(self.description.to_json())
            destination[key], _VISITED.written[self.packed_weight] = written, (key, written)
            for part, tensor in to_stored(self.packed_weight.matrix()).items():
                destination[f"{prefix}weight_{part}"] = tensor
        if self.activation_quantizer is not None:
            destination[prefix + INPUT_KEY] = json_to_tensor(self.activation_quantizer.to_json())
        super()._save_to_state_dict(destination, prefix, keep_vars)
        del destination[f"{prefix}weight"]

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
        with located(prefix.rstrip(".") or type(self).__name__):
            saved = state_dict.pop(prefix + INPUT_KEY, None)
            inputs = None if saved is None else InputGrid.from_json(json_from_tensor(saved))
            if key in state_dict:
                description = Description.from_json(json_from_tensor(state_dict[key]))
                matrix = read_weight(description, packed.shape, state_dict, prefix)
        if inputs is not None or key in state_dict:
            self.activation_quantizer = inputs
        if key in state_dict:
            packed.rounds_input |= any_in_integers([inputs])
            packed.assign(matrix.convert(packed.dtype, packed.data.device))
            self._description, _VISITED.loaded[packed] = description, missing_keys
            for name in STATE_KEYS:
                state_dict.pop(prefix + name, None)
        elif _VISITED.loaded.get(packed) is not missing_keys:
            missing_keys.append(key)
        placeholder = self._buffers.pop("weight")
        try:
            super()._load_from_state_dict(
                state_dict, prefix, local_metadata, strict, missing_keys, *args
            )
        finally:
            self._buffers["weight"] = placeholder

    def extra_repr(self) -> str:
        e = self.packed_weight.encoding
        grid = f", bits={e.bits}, group_size={e.group_size}" if e.bits else ""
        sparsity = self._description.pruned / (e.rows * e.cols)
        return f"weight={list(self.weight_shape)}, sparsity={sparsity:.3g}{grid}"


def _with_own_bias(layer: nn.Module, trainable: bool) -> nn.Module:
    """Return a shallow copy of `layer` with a copy of its effective bias, ready to convert."""
    twin, bias = shallow_copy(layer), layer._parameters.get("bias")
    if isinstance(twin, SparseLayer):
        bias, twin.frozen_by_criterion = twin.effective_bias(), ()  # type: ignore[assignment]
    if isinstance(twin, Projection):
        vars(twin)["attention"] = shallow_copy(twin.attention)
    if bias is not None:
        twin._parameters["bias"] = nn.Parameter(bias.detach().clone(), trainable)
    return twin
