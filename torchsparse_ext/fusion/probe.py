"""Checks a description against the block's own `forward`, on small random inputs.

It runs on a copy of the block that shares its weights, and differs in three ways. Inputs are not
quantized, and everything is float32, so that the two answers must agree closely. And every bias,
gain and scale is random, so that none can be swapped or left out unseen.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..formats import parse_layout
from ..nn import PackedLayer
from ..ops._packed_weight import PackedWeight
from ..utils.module_attributes import shallow_copy
from .description import Describe, NotFusable, Signature
from .kv_cache import cache_classes
from .native_block import NativeBlock, to_native
from .runs import Run

_BATCH, _LENGTH = 2, 4
_TOLERANCE = 1e-4  # of the size of the output; rounding makes about 1e-6


@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def check_on_probe(block: nn.Module, plain_class: type, describe: Describe) -> None:
    """Raise NotFusable unless the native block gives what `plain_class.forward` gives."""
    generator = torch.Generator().manual_seed(0)  # the user's random numbers stay as they are
    twin = _float_copy(block, generator)
    twin.__class__ = plain_class
    native = to_native(describe(twin), {})
    check = _check_decoder if native.signature.cache else _check_encoder
    check(twin, native, partial(_random, generator))


def _check_encoder(twin: nn.Module, native: NativeBlock, random: Callable[..., Tensor]) -> None:
    s = native.signature
    x = random(_BATCH, _LENGTH, native.features)
    x = x if s.is_batch_first else x.transpose(0, 1)
    for given in _encoder_arguments(s, random(_BATCH, native.heads, _LENGTH, _LENGTH)):
        theirs = twin.forward(x.clone(), **given)
        _compare([Run(native, x, given).output()], theirs if s.returns_tuple else [theirs])


def _check_decoder(twin: nn.Module, native: NativeBlock, random: Callable[..., Tensor]) -> None:
    """Read a prompt and then one token: left-padded, and again with a sliding window."""
    s, known = native.signature, cache_classes()
    causal = random(_LENGTH, _LENGTH).fill_(1).tril().bool()[None, None]
    padded = torch.cat([causal, causal & ~causal[..., :1, :]])
    window = None if s.uses_sdpa else causal[..., :-1, :-1]
    for make_layer, batch, masks in (
        (known.DynamicLayer, _BATCH, (padded[..., :-1, :-1], padded[..., -1:, :])),
        (partial(known.DynamicSlidingWindowLayer, _LENGTH - 1), 1, (window, None)),
    ):
        caches = known.DynamicCache(), known.DynamicCache()
        for cache in caches:
            cache.layers.extend(make_layer() for _ in range(native.cache_index + 1))
        for length, mask in zip((_LENGTH - 1, 1), masks, strict=True):
            if mask is not None and not s.uses_sdpa:
                mask = (~mask).float() * torch.finfo(torch.float32).min
            x = random(batch, length, native.features)
            given: dict[str, Any] = {str(s.mask): mask}
            if s.rotary:
                given[s.rotary] = tuple(random(2, batch, length, native.head_size))
            ours = Run(native, x, given | {str(s.cache): caches[0]}).output()
            theirs = twin.forward(x.clone(), **given, **{str(s.cache): caches[1]})
            left, right = (vars(cache.layers[-1]) for cache in caches)
            _compare([ours, *map(left.get, right)], [theirs, *right.values()])


def _compare(ours: Sequence[Any], theirs: Sequence[Any]) -> None:
    def agree(a: Any, b: Any) -> bool:
        if not (isinstance(b, Tensor) and b.is_floating_point()):
            return bool(a == b)
        return a.shape == b.shape and bool((a - b).norm() <= _TOLERANCE * b.norm())

    if len(ours) != len(theirs) or not all(map(agree, ours, theirs)):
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


def _encoder_arguments(s: Signature, score_bias: Tensor) -> Iterator[dict[str, Any]]:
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
