"""Turns a description into the struct that the extension runs, checking all that it will trust."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..backends.native import extension
from ..backends.native.cpu.layers import FLOAT_INPUT, is_readable, kernel_grid, layout_struct
from ..backends.native.cpu.packed import native_encoding
from ..backends.native.cpu.quantization import native_grid
from ..formats import Encoding, GridParams
from ..nn import PackedLinear
from .description import Description, Linear, Norm, NotFusable, Part, RmsNorm, Signature

# The activations in csrc/cpu/elementwise.h. A block's own is recognized by its values.
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "silu": F.silu,
}
_PLAIN_LINEAR = (nn.Linear, nn.modules.linear.NonDynamicallyQuantizableLinear)


class NativeBlock(NamedTuple):
    struct: Any
    signature: Signature
    tensors: list[Tensor]  # all that the struct points to
    storages: list[Any]  # their memory, which stays if a tensor is given other data
    modules: set[Any]  # the layers, norms and activation whose work it does
    features: int
    heads: int
    key_heads: int
    head_size: int
    cache_index: int
    dtype: torch.dtype
    interface: str  # equal for blocks that can read their arguments alike


def to_native(description: Description, names: dict[nn.Module, str]) -> NativeBlock:
    """Return the block for the extension, or raise NotFusable. Messages use these `names`."""
    (a, f, norms_first, signature), builder = description, _Builder(names)
    (width, features), key_width, inner = (
        builder.shape(a.query),
        builder.shape(a.key)[0],
        builder.shape(f.up)[0],
    )
    if a.head_size < 1 or key_width % a.head_size or not key_width or width % key_width:
        raise NotFusable(f"its queries and keys are not whole heads of {a.head_size} features")
    if not signature.cache and (width != key_width or a.query_norm or a.key_norm):
        raise NotFusable("only a decoder's heads may share or normalize their keys")
    if not norms_first and (a.output_norm or f.output_norm):
        raise NotFusable("it has two norms in a row")
    attention = extension.module.Attention(
        builder.norm(a.norm, features),
        builder.layer(a.query, width, features),
        builder.layer(a.key, key_width, features),
        builder.layer(a.value, key_width, features),
        builder.layer(a.output, features, width),
        a.head_size,
        a.scale,
        builder.norm(a.query_norm, a.head_size),
        builder.norm(a.key_norm, a.head_size),
        builder.norm(a.output_norm, features),
        a.soft_cap,
    )
    feed_forward = extension.module.FeedForward(
        builder.norm(f.norm, features),
        builder.layer(f.up, inner, features),
        None if f.multiplier is None else builder.layer(f.multiplier, inner, features),
        builder.layer(f.down, features, inner),
        builder.activation(f.activation),
        builder.norm(f.output_norm, features),
    )
    if len(builder.dtypes) > 1:
        raise NotFusable("its parameters have several dtypes")
    heads, (dtype,) = width // a.head_size, builder.dtypes
    return NativeBlock(
        extension.module.Block(attention, feed_forward, norms_first),
        signature,
        builder.tensors,
        [tensor.untyped_storage() for tensor in builder.tensors],
        builder.modules,
        features,
        heads,
        key_width // a.head_size,
        a.head_size,
        a.cache_index,
        dtype,
        sys.intern(f"{signature} {features} {heads} {a.head_size} {dtype}"),
    )


def _as_part(linear: Linear) -> Part:
    return linear if isinstance(linear, Part) else Part(linear)


def _plain_weight(layer: Any) -> Tensor:
    return layer if isinstance(layer, Tensor) else layer.weight


class _Builder:
    """Makes the structs of a block's pieces, and notes the tensors and modules that they use."""

    def __init__(self, names: dict[nn.Module, str]) -> None:
        self.names = names
        self.tensors: list[Tensor] = []
        self.modules: set[Any] = set()
        self.dtypes: set[torch.dtype] = set()

    def shape(self, linear: Linear) -> tuple[int, int]:
        layer, start, stop, whole, *_ = _as_part(linear)
        if isinstance(layer, PackedLinear):
            rows, cols = layer.packed_weight.shape
        elif type(layer) in _PLAIN_LINEAR or isinstance(layer, Tensor):
            rows, cols = _plain_weight(layer).shape
        else:
            raise self._refusal(layer, f"is a {type(layer).__name__}, not a packed or plain Linear")
        if rows % whole:
            raise self._refusal(layer, f"has {rows} outputs, which are not {whole} equal parts")
        return rows // whole * (stop - start), cols

    def layer(self, linear: Linear, rows: int, cols: int) -> Any:
        layer, start, stop, whole, bias, scaled_by = _as_part(linear)
        if self.shape(linear) != (rows, cols) or not rows * cols:
            raise self._refusal(layer, f"is not {rows} x {cols}, as its neighbours need")
        if isinstance(layer, nn.Module):
            self.modules.add(layer)
            if bias is not None and layer.bias is not None:
                raise self._refusal(layer, "has two biases")
            bias = layer.bias if bias is None else bias  # type: ignore[assignment]
        if isinstance(layer, PackedLinear):
            layout, data, grid = self._packed_weight(layer)
        else:
            data, grid = _plain_weight(layer), FLOAT_INPUT
            self._note_dtype(layer, data.dtype)
            layout = native_encoding(Encoding(len(data), cols, data.dtype, None, cols))
        scales = None
        if scaled_by is not None:
            self.modules.add(scaled_by[0])
            scales = getattr(*scaled_by)
        part = rows // (stop - start)
        vectors = [self._vector(layer, vector, whole * part) for vector in (bias, scales)]
        address = self._address(layer, data)
        return extension.module.Layer(
            layout, address, start * part, rows, native_grid(grid), *vectors
        )

    def norm(self, norm: Norm | None, features: int) -> Any:
        if norm is None:
            return None
        if isinstance(norm, RmsNorm):
            module, shift, settings = norm.module, None, (norm.epsilon, norm.gain_offset, False)
        elif type(norm) is nn.LayerNorm and tuple(norm.normalized_shape) == (features,):
            module, shift, settings = norm, norm.bias, (norm.eps, 0, True)
        else:
            raise self._refusal(norm, f"is not a LayerNorm of {features} features")
        self.modules.add(module)
        vectors = (self._vector(module, vector, features) for vector in (module.weight, shift))
        return extension.module.Norm(*vectors, *settings)

    def activation(self, function: Callable[[Tensor], Tensor]) -> Any:
        sizes = torch.logspace(-2, 6, 97, dtype=torch.float32, device="cpu")
        x = torch.cat([sizes, -sizes])
        y = getattr(function, "forward", function)(x.clone())  # `forward` skips the user's hooks
        self.modules.add(function)
        for name, known in _ACTIVATIONS.items():
            if torch.allclose(y, known(x), rtol=1e-5, atol=1e-6):
                return getattr(extension.module.Activation, name)
        raise NotFusable(f"its activation is none of {', '.join(_ACTIVATIONS)}")

    def _packed_weight(self, layer: PackedLinear) -> tuple[Any, Tensor, GridParams]:
        packed, grid = layer.packed_weight, kernel_grid(layer.activation_quantizer)
        self._note_dtype(layer, packed.dtype)
        self.modules.add(packed)
        if not is_readable(packed):
            raise self._refusal(layer, "has a weight in a form that fused blocks cannot read")
        if grid is None:
            raise self._refusal(layer, "quantizes its input on a grid that fused blocks lack")
        return layout_struct(packed), packed.data, grid

    def _vector(self, owner: Any, vector: Any, size: int) -> Any:
        if vector is None:
            return extension.module.Vector(0, 0)
        if vector.shape != (size,):
            raise self._refusal(owner, f"has a parameter of {list(vector.shape)}, not [{size}]")
        self._note_dtype(owner, vector.dtype)
        return extension.module.Vector(
            self._address(owner, vector), extension.dtype_code(vector.dtype)
        )

    def _address(self, owner: Any, tensor: Tensor) -> int:
        is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
        if not (is_plain and tensor.is_cpu and tensor.is_contiguous() and tensor.data_ptr()):
            raise self._refusal(
                owner, "has a tensor that is not a plain, contiguous one on the CPU"
            )
        self.tensors.append(tensor)
        return tensor.data_ptr()

    def _note_dtype(self, owner: Any, dtype: torch.dtype) -> None:
        if dtype not in extension.DTYPE_CODES:
            raise self._refusal(owner, f"is in {dtype}, which no kernel takes")
        self.dtypes.add(dtype)

    def _refusal(self, module: Any, cause: str) -> NotFusable:
        name = self.names.get(module) if isinstance(module, nn.Module) else None
        return NotFusable(f"{name or 'a layer'} {cause}")
