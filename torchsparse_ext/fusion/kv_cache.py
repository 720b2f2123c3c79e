"""Adds tokens to Transformers' `DynamicCache` without copying it.

A layer of the cache keeps ordinary `keys` and `values`, but they are views of buffers with room to
spare. If anything else replaces them, as cropping and reordering do, they are copied once more.
Memory that a view has shown is never written again.
"""

import sys
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from .description import NotFusable

Form = tuple[int, int, int, torch.dtype]  # batch, heads, head size, dtype
_SPARE_TOKENS = 64  # at least; a long cache has a quarter of its length to spare


class Room:
    """Buffers for one layer's keys and values, which hold tokens [start, end) of their capacity."""

    __slots__ = ("addresses", "capacity", "end", "form", "keys", "shown", "start", "values")

    def __init__(self, form: Form, capacity: int) -> None:
        batch, heads, size, dtype = self.form = form
        with torch.inference_mode(False):  # or they could not be used outside that mode later
            self.keys = torch.empty(batch, heads, capacity, size, dtype=dtype, device="cpu")
            self.values = torch.empty_like(self.keys)
        self.capacity, self.start, self.end = capacity, 0, 0
        self.shown = self.keys, self.values  # views that begin at `start`
        self.addresses = self.keys.data_ptr(), self.values.data_ptr()  # of those

    def show_(self) -> None:
        """Make the views of tokens [start, end), in a fraction of the time of `narrow`."""
        batch, heads, size, _ = self.form
        view = (batch, heads, self.end - self.start, size), self.keys.stride(), self.start * size
        keys, values = self.shown = self.keys.as_strided(*view), self.values.as_strided(*view)
        self.addresses = keys.data_ptr(), values.data_ptr()

    def is_shown_by(self, layer: Any) -> bool:
        keys, values = self.shown
        is_same = keys is layer.keys and values is layer.values
        return is_same and (keys.data_ptr(), values.data_ptr()) == self.addresses

    def native_fields(self) -> tuple[int, int, int, int]:
        """Return the addresses of the first key and value, the capacity, and the tokens held."""
        return *self.addresses, self.capacity, self.end - self.start


_ROOMS: WeakKeyDictionary[Any, Room] = WeakKeyDictionary()


def cache_classes() -> Any:
    """Return the module that defines Transformers' caches. A decoder has imported it."""
    return sys.modules["transformers.cache_utils"]


def cache_layer(cache: Any, index: int) -> Any:
    """Return a block's layer of the cache, or None if there is no cache."""
    if cache is None:
        return None
    known = cache_classes()
    if type(cache) is not known.DynamicCache or cache.offloading or "update" in vars(cache):
        raise NotFusable("its cache is not a plain DynamicCache")
    while len(cache.layers) <= index and cache.layer_class_to_replicate:
        cache.layers.append(cache.layer_class_to_replicate())
    layer = cache.layers[index] if 0 <= index < len(cache.layers) else None
    is_known = type(layer) in (known.DynamicLayer, known.DynamicSlidingWindowLayer)
    if not is_known or "update" in vars(layer):
        raise NotFusable("its cache has a layer of an unknown kind")
    return layer


def room_for(layer: Any, form: Form, new: int) -> Room:
    """Return buffers with what a layer holds and space for `new` tokens, leaving it as it is."""
    if layer is None:
        return Room(form, new)
    room = _ROOMS.get(layer)
    if room and room.is_shown_by(layer) and room.form == form and room.end + new <= room.capacity:
        return room
    held = _count_held(layer, form)
    room = Room(form, held + new + max(_SPARE_TOKENS, (held + new) // 4))
    if held:
        room.keys[:, :, :held], room.values[:, :, :held] = (
            layer.keys.detach(),
            layer.values.detach(),
        )
    # Saving a view writes its whole buffer, which must not show what the memory held before.
    room.keys[:, :, held + new :] = room.values[:, :, held + new :] = 0
    room.end = held
    _ROOMS[layer] = room
    return room


def extend_layer(layer: Any, room: Room, new: int) -> None:
    """Do what `layer.update` would, for tokens whose keys and values are still to be written."""
    if not layer.is_initialized:
        layer.lazy_initialization(room.keys, room.values)
    room.end += new
    if layer.is_sliding:
        layer.cumulative_length += new
        if not layer.record_past and layer.sliding_window > 1:
            room.start = max(room.start, room.end - layer.sliding_window + 1)
    room.show_()
    layer.keys, layer.values = room.shown


def _count_held(layer: Any, form: Form) -> int:
    if not layer.is_initialized or layer.keys.dim() == 1:
        return 0
    keys, values, (batch, heads, size, dtype) = layer.keys, layer.values, form
    if not (
        type(keys) is type(values) is Tensor
        and keys.dtype is values.dtype is dtype
        and keys.is_cpu
        and keys.dim() == 4
        and keys.shape == values.shape == (batch, heads, keys.shape[2], size)
        and not ((keys.requires_grad or values.requires_grad) and torch.is_grad_enabled())
    ):
        raise NotFusable("its cache holds tensors of another kind")
    return keys.shape[2]
