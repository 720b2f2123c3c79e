"""Checks a description against the block's own `forward`, on small random inputs.

It runs on a copy of the block that shares its weights, and differs in three ways. Inputs are not
quantized, and everything is float32, so that the two answers must agree closely. And every bias,
gain and scale is random, so that none can be swapped or left out unseen.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..formats import parse_layout
from ..nn import PackedLayer
from ..ops._packed_weight import PackedWeight
from ..utils.module_attributes import shallow_copy
from .calls import read_call, run_natively
from .description import Describe, NotFusable, Signature
from .native_block import to_native

_BATCH, _LENGTH = 2, 4
_TOLERANCE = 1e-4  # of the size of the output; rounding makes about 1e-6


@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def check_on_probe(block: nn.Module, plain_class: type, describe: Describe) -> None:
    """Raise NotFusable unless the native block gives what `plain_class.forward` gives."""
    generator = torch.Generator().manual_seed(0)  # the user's random numbers stay as they are
    twin = _float_copy(block, generator)
    twin.__class__ = plain_class
    description = describe(twin)
    native, signature = to_native(description, {}), description.signature
    x = _random(generator, _BATCH, _LENGTH, native.features)
    for given in _arguments(signature, _random(generator, _BATCH, native.heads, _LENGTH, _LENGTH)):
        ours = run_natively([native], x, read_call(signature, native, x, given))
        theirs = twin.forward(x.clone() if signature.is_batch_first else x.transpose(0, 1), **given)
        (theirs,) = theirs if signature.returns_tuple else (theirs,)
        theirs = theirs if signature.is_batch_first else theirs.transpose(0, 1)
        if theirs.shape != x.shape or not (ours - theirs).norm() <= _TOLERANCE * theirs.norm():
            raise NotFusable("on a probe, its forward gave another answer than its description")


def _random(generator: torch.Generator, *shape: int) -> Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def _float_copy(module: nn.Module, generator: torch.Generator) -> nn.Module:
    twin = shallow_copy(module)
    twin.training = False
    twin._forward_hooks.clear()
    twin._forward_pre_hooks.clear()
    if isinstance(twin, PackedWeight):
        return _float_weight(twin)
    if isinstance(twin, PackedLayer):
        twin.activation_quantizer = None
        twin._modules["packed_weight"] = vars(twin).pop("packed_weight", None) or twin.packed_weight
    for name, parameter in twin._parameters.items():
        if parameter is not None:
            value = (
                _random(generator, len(parameter)) if parameter.dim() == 1 else parameter.float()
            )
            twin._parameters[name] = nn.Parameter(value, requires_grad=False)
    for name, child in twin._modules.items():
        twin._modules[name] = None if child is None else _float_copy(child, generator)
    return twin


def _float_weight(copy: PackedWeight) -> PackedWeight:
    layout = parse_layout(copy.layout)
    if layout.encoding.bits:  # codes lie the same way in every dtype
        copy.layout = replace(layout, encoding=replace(layout.encoding, dtype=torch.float32)).key
        copy.dtype = torch.float32
    return copy.float()


def _arguments(s: Signature, score_bias: Tensor) -> Iterator[dict[str, Any]]:
    """Yield the keywords of a call with no mask, one with padding, and a causal one."""
    yield {s.mask: None} if s.mask else {}
    if s.mask is None:
        return
    padding = score_bias.new_tensor([[0, 0, 0, -torch.inf], [-torch.inf, 0, 0, 0]])
    causal = score_bias.new_full((_LENGTH, _LENGTH), -torch.inf).triu(1)
    bias = {s.score_bias: score_bias} if s.score_bias else {}
    if s.padding_mask:
        yield {s.padding_mask: padding}
        yield {s.mask: causal}
    elif s.uses_sdpa:
        yield {s.mask: padding[:, None, None] == 0}
        yield {s.mask: None, "is_causal": True}
    else:
        yield {s.mask: padding[:, None, None]} | bias
        yield {s.mask: causal[None, None]} | bias
