"""The base of packed layers: a packed weight, and its portable form in the state dict."""

import threading
from dataclasses import replace
from typing import Any, ClassVar, TypeVar, cast
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn

from ..backends.native.cpu.fast_path import is_plain_inference
from ..distributed.data_parallel import is_replica, move_shared_modules_
from ..formats import Matrix
from ..formats.stored import to_stored
from ..ops._packed_linear import packed_linear, try_rounded_linear
from ..ops._packed_weight import PackedWeight
from ..quantization import InputGrid
from ..transform import json_from_tensor, json_to_tensor
from ..utils.errors import located, warn
from ..utils.module_attributes import remove_attributes, set_child, set_class, shallow_copy
from ..utils.paging import paged
from .callers import (
    check_trainer,
    is_adding_adapters,
    is_copied_to_be_trained,
    is_read_for_trainable_tokens,
)
from .decoded_weight import READ_ONLY, DecodedWeight, Source, rewritten
from .encoding import Packed, any_in_integers, input_grid, pack_weight
from .kind import KINDS, CompressedLayer, Kind, bias_of, kind_of, mixed_class, own_methods
from .lazy_tensor import LazyTensor
from .packed_state import DESCRIPTION_KEY, INPUT_KEY, STATE_KEYS, Description, read_weight
from .projection import Borrower
from .sparse import SparseLayer, check_finite
from .weight_norm import FOLDED, join_in_state

Self = TypeVar("Self", bound="PackedLayer")

_MARKER = "device_marker"  # see `_add_marker_`; it is in no state dict


class _Visited(threading.local):
    """Tells a layer that a tied one has saved or loaded their shared weight earlier in this call.

    The weight goes under the first layer reached, which in a part of a model need not be its owner.
    A call is recognized by the entry that it wrote, or by its list of missing keys.
    """

    def __init__(self) -> None:
        self.written: WeakKeyDictionary[PackedWeight, tuple[str, Tensor]] = WeakKeyDictionary()
        self.loaded: WeakKeyDictionary[PackedWeight, list[str]] = WeakKeyDictionary()


_VISITED = _Visited()
# Decoding a depthwise convolution would take as long as running it.
_KEPT: WeakKeyDictionary[PackedWeight, tuple[Any, Any, Tensor]] = WeakKeyDictionary()
MOST_KEPT = 1 << 17
_TIED: WeakKeyDictionary[PackedWeight, WeakSet["PackedLayer"]] = WeakKeyDictionary()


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
        if is_adding_adapters():  # LoRA makes its convolutions by calling the class of their base
            bases = type(self).__mro__
            self.__class__ = next(base for base in bases if base.__module__.startswith("torch."))
            type(self).__init__(self, *args, **kwargs)
            return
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
        if isinstance(layer, Borrower):
            layer.take_weight_()
        if not isinstance(layer, PackedLayer):
            shape, kind = cast(Tensor, layer.weight).shape, cast(Kind, kind_of(layer))
            ours = cls if own_methods(layer) else kind.packed_class() or PackedLayer
            packed_class = mixed_class(ours, layer)
            vars(layer).update(kind=kind, plain_class=type(layer), weight_shape=shape)
            remove_attributes(layer, "weight")
            # Hidden by the property. transformers' `tie_weights()` looks for the name in buffers.
            # State dicts leave it out, yet it is persistent: `torch.export` reads any other buffer
            # as an attribute, and would store the decoded weight.
            layer.register_buffer("weight", packed.weight.data.new_empty(0))
            set_class(layer, cls if issubclass(cls, packed_class) else packed_class)
        set_child(layer, "packed_weight", packed.weight, owned)
        _TIED.setdefault(packed.weight, WeakSet()).add(cast(Self, layer))
        vars(layer).update(_description=packed.description, activation_quantizer=inputs)
        return cast(Self, layer)

    def forward(self, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        if (grid := self.activation_quantizer) is not None:
            input = self.kind.by_token(grid, input)
        return self.kind.compute(
            self, self._decoded_to_read(input), bias_of(self), input, *args, **kwargs
        )

    def _linear(self, x: Tensor, grid: InputGrid | None, with_bias: bool = True) -> Tensor:
        """Return `F.linear` of `x`, quantized on `grid`, straight from the packed weight."""
        # Module.__getattr__ would take as long as all the rest of a small layer's call.
        weight: Any = self._modules.get("packed_weight") or self.packed_weight
        factors = weight._buffers["row_factors"]
        own = bias_of(self) if with_bias else None
        bias = own if factors is None else None
        y = try_rounded_linear(x, weight, bias, grid.params) if grid and grid.params else None
        if y is None:
            y = packed_linear(x if grid is None else grid(x), weight, bias)
        if factors is None:
            return y
        return (y * factors if own is None else y * factors + own).to(y.dtype)

    @property
    def weight(self) -> Tensor:
        """The weight as floats, decoded on every read. A write to it takes effect or raises."""
        if torch.compiler.is_dynamo_compiling():
            return self._decoded()
        packed = self.packed_weight
        if len(_TIED.get(packed, ())) > 1 and is_read_for_trainable_tokens():
            warn("A packed embedding and its tied head were unpacked, so that PEFT sees the tie.")
            self._unpack_(nn.Parameter(self._decoded(), requires_grad=False))
            return self.weight
        if self.is_peeked_at or is_adding_adapters():
            return LazyTensor(self._linked, self.weight_shape, packed.dtype, packed.data.device)
        return self._linked()

    def _linked(self) -> Tensor:
        if torch.compiler.is_compiling() or self.packed_weight.data.is_meta:
            return self._decoded()
        with torch.inference_mode(False):  # so that it counts its writes
            whole = self._decoded()
        return DecodedWeight.of(whole, Source(self, whole))

    def _decoded(self) -> Tensor:
        """Return the weight as floats, in a tensor of its own."""
        return self.kind.from_matrix(self.packed_weight.decode(), self.weight_shape).contiguous()

    def _decoded_to_read(self, input: Tensor) -> Tensor:
        """The same, for a caller that only reads it. A small one is kept for the next call."""
        if not is_plain_inference(input) or self.weight_shape.numel() > MOST_KEPT:
            return self._decoded()
        packed = self.packed_weight
        data, dtype, weight = _KEPT.get(packed, (None, None, input))
        if data is not packed.data or dtype != packed.dtype or weight.shape != self.weight_shape:
            with torch.inference_mode(False):
                weight = self._decoded()
            _KEPT[packed] = packed.data, packed.dtype, weight
        return weight

    def _write_(self, weight: Tensor) -> None:
        """Make `weight` the layer's, or raise a RuntimeError if its codes or zeros would change."""
        if weight.shape != self.weight_shape:
            raise RuntimeError(READ_ONLY)
        if not torch.equal(weight, self._decoded()):
            packed, is_pruned = self.packed_weight, self._description.pruned > 0
            with torch.inference_mode(False):
                packed.assign(rewritten(packed.matrix(), self.kind.to_matrix(weight), is_pruned))

    def _resize_(self, weight: Tensor) -> None:
        """Take a weight of another shape, as `resize_token_embeddings` gives, by unpacking."""
        warn(
            f"A {type(self).__name__} of {list(self.weight_shape)} was resized, so it and any tied "
            "layer now hold trainable floats; compress() and pack() them again to make them small."
        )
        self._unpack_(nn.Parameter(weight.detach().clone()))

    def _unpack_(self, weight: nn.Parameter) -> None:
        """Turn this layer, and all that are tied to it, into plain ones that share `weight`."""
        packed = self.packed_weight
        for layer in {self, *_TIED.get(packed, ())}:
            if getattr(layer, "packed_weight", None) is packed:
                _make_plain_(layer, weight)

    def _add_marker_(self) -> None:
        """Add an empty parameter, for a model that finds its device and dtype by its first one."""
        packed = self.packed_weight
        with torch.inference_mode(False):
            empty = packed.data.new_empty(0, dtype=packed.dtype)
        self._parameters[_MARKER] = nn.Parameter(empty, requires_grad=False)

    def train(self: Self, mode: bool = True) -> Self:
        if mode:
            check_trainer()
        return super().train(mode)

    def requires_grad_(self: Self, requires_grad: bool = True) -> Self:
        if requires_grad:
            warn(f"A {type(self).__name__}'s weight cannot be trained; unpack() it for that.")
        return super().requires_grad_(requires_grad)

    @property
    def description(self) -> Description:
        return replace(self._description, encoding=self.packed_weight.encoding)

    def to_dense(self) -> nn.Module:
        """Return a new plain layer with the decoded weight. It does not quantize its input."""
        plain = cast(PackedLayer, _with_own_bias(self, trainable=True))
        _make_plain_(plain, nn.Parameter(self._decoded()))
        remove_attributes(plain, FOLDED)
        return plain

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if (factors := getattr(self, "_factors", None)) is not None:  # pickled by version 0.1.0
            self.kind = KINDS[self.kind.name]()
            if factors.bits is not None:
                self.packed_weight.row_factors = factors.bits.view(torch.float32)
            remove_attributes(self, "_factors")
        if isinstance(self, nn.Linear) and self.kind.transposed:  # likewise
            set_class(self, mixed_class(self.kind.packed_class(), _empty_like(self)))
        _TIED.setdefault(self.packed_weight, WeakSet()).add(self)
        if is_copied_to_be_trained():
            _make_plain_(self, nn.Parameter(self._decoded()))

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        elif is_replica(self):  # it is given a copy of the empty buffer, on its own device
            self._buffers[name] = value
            move_shared_modules_(self, value.device)
        elif not (isinstance(value, Tensor) and torch.equal(value, self.weight)):  # else it re-ties
            raise AttributeError(
                f"The weight of a {type(self).__name__} is read-only; call "
                "torchsparse_ext.unpack(model) first."
            )

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        key, written = _VISITED.written.get(self.packed_weight, ("", None))
        if written is None or destination.get(key) is not written:
            key, written = prefix + DESCRIPTION_KEY, json_to_tensor(self.description.to_json())
            destination[key], _VISITED.written[self.packed_weight] = written, (key, written)
            for part, tensor in to_stored(self.packed_weight.matrix()).items():
                destination[f"{prefix}weight_{part}"] = paged(tensor)
        if self.activation_quantizer is not None:
            destination[prefix + INPUT_KEY] = json_to_tensor(self.activation_quantizer.to_json())
        super()._save_to_state_dict(destination, prefix, keep_vars)
        del destination[f"{prefix}weight"]
        destination.pop(prefix + _MARKER, None)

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
            self._pack_dense_entry(state_dict, prefix)
            saved = state_dict.pop(prefix + INPUT_KEY, None)
            inputs = None if saved is None else InputGrid.from_json(json_from_tensor(saved))
            if key in state_dict:
                description = Description.from_json(json_from_tensor(state_dict[key]))
                matrix = read_weight(description, packed.shape, state_dict, prefix)
        if inputs is not None or key in state_dict:
            self.activation_quantizer = inputs
        if key in state_dict:
            packed.rounds_input |= any_in_integers([inputs])
            # As for a parameter: `assign=True` takes the saved dtype and device.
            if local_metadata.get("assign_to_params_buffers"):
                packed.assign(matrix)
                self._buffers["weight"] = packed.data.new_empty(0)
            elif not packed.data.is_meta:
                packed.assign(matrix.convert(packed.dtype, packed.data.device))
            self._description, _VISITED.loaded[packed] = description, missing_keys
            for name in STATE_KEYS:
                state_dict.pop(prefix + name, None)
        elif _VISITED.loaded.get(packed) is not missing_keys:
            missing_keys.append(key)
        placeholder, marker = self._buffers.pop("weight"), self._parameters.pop(_MARKER, None)
        try:
            super()._load_from_state_dict(
                state_dict, prefix, local_metadata, strict, missing_keys, *args
            )
        finally:
            self._buffers["weight"] = placeholder
            if marker is not None:
                self._add_marker_()

    def _pack_dense_entry(self, state_dict: dict[str, Any], prefix: str) -> None:
        """Read as floats the weight of a layer that version 0.1.0 could only leave dense."""
        tied = _TIED.get(self.packed_weight, [self])
        if all(m.kind.is_basic and FOLDED not in vars(m) and not own_methods(m) for m in tied):
            return
        join_in_state(self, state_dict, prefix)
        if getattr(state_dict.get(f"{prefix}weight"), "shape", None) == self.weight_shape:
            matrix = Matrix.of_floats(
                self.kind.to_matrix(state_dict.pop(f"{prefix}weight").detach())
            )
            description = Description(matrix.encoding, None, 0)
            state_dict[prefix + DESCRIPTION_KEY] = json_to_tensor(description.to_json())
            state_dict.update({f"{prefix}weight_{k}": v for k, v in to_stored(matrix).items()})

    def extra_repr(self) -> str:
        e = self.packed_weight.encoding
        grid = f", bits={e.bits}, group_size={e.group_size}" if e.bits else ""
        sparsity = self._description.pruned / (e.rows * e.cols)
        return f"weight={list(self.weight_shape)}, sparsity={sparsity:.3g}{grid}"


def _make_plain_(layer: PackedLayer, weight: nn.Parameter) -> None:
    plain_class = layer.plain_class
    own = ("kind", "plain_class", "weight_shape", "_description", "packed_weight", "weight")
    remove_attributes(layer, *own, "activation_quantizer", "is_peeked_at", _MARKER)
    set_class(layer, plain_class)
    layer._parameters = {"weight": weight, **layer._parameters}


def _empty_like(layer: PackedLayer) -> nn.Module:
    """Return a module of the layer's plain class, with its attributes."""
    vars(plain := object.__new__(layer.plain_class)).update(vars(layer))
    return plain


def _with_own_bias(layer: nn.Module, trainable: bool) -> nn.Module:
    """Return a shallow copy of `layer` with a copy of its effective bias, ready to convert."""
    twin, bias = shallow_copy(layer), layer._parameters.get("bias")
    if isinstance(twin, SparseLayer):
        bias, twin.frozen_by_criterion = twin.effective_bias(), ()  # type: ignore[assignment]
    if isinstance(twin, Borrower):
        vars(twin)["lender"] = shallow_copy(twin.lender)
    if bias is not None:
        twin._parameters["bias"] = nn.Parameter(bias.detach().clone(), trainable)
    return twin
