"""Reads the arguments of a decoder's block as what the extension takes."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..backends.native import extension
from ..backends.native.extension import address
from .description import NotFusable
from .kv_cache import cache_layer, extend_layer, room_for
from .masks import UNKNOWN_MASK, allowed_by_mask, check_tensor, key_spans
from .native_block import NativeBlock


class DecoderCall:
    """A mask, rotary tables and a cache. Blocks that are given the same ones share this."""

    def __init__(self, block: NativeBlock, x: Tensor, given: dict[str, Any]) -> None:
        s, (self.batch, self.length, _) = block.signature, x.shape
        s.check_names(given, s.rotary, s.cache)
        if given.get("is_causal") is False:
            raise NotFusable("it was told not to be causal")
        self.given, self.cache = given, given.get(s.cache or "")
        self._read_mask(block, given.get(s.mask or ""))
        self._read_rotary_tables(block, given.get(s.rotary) if s.rotary else ())
        self._arguments = (*self._rotary, address(self._spans), self._blind_queries_average)

    def inputs_for(self, block: NativeBlock) -> tuple[Any, Any]:
        """Make room in the block's cache. Return its native inputs, and the cache's memory.

        If it raises NotFusable, the cache is as it was.
        """
        layer = cache_layer(self.cache, block.cache_index)
        room = room_for(
            layer, (self.batch, block.key_heads, block.head_size, block.dtype), self.length
        )
        if self._key_count not in (None, room.end - room.start + self.length):
            raise NotFusable(UNKNOWN_MASK)
        inputs = extension.module.DecoderInputs(*room.native_fields(), *self._arguments)
        if layer is not None:
            extend_layer(layer, room, self.length)
        return inputs, room

    def _read_mask(self, block: NativeBlock, mask: Any) -> None:
        self._spans, self._blind_queries_average = None, False
        if mask is None:
            # Only sdpa is causal with no mask, and then only where there is no earlier token.
            if self.length > 1 and not block.signature.uses_sdpa:
                raise NotFusable(UNKNOWN_MASK)
            self._key_count = None if self.length == 1 else self.length
            return
        allowed = allowed_by_mask(mask, block.signature, block.dtype)
        spans = key_spans(allowed, self.batch, self.length)
        self._spans, self._key_count = torch.from_numpy(spans.astype(np.int32, "C")), mask.shape[-1]
        # The lowest float swallows the scores that it is added to, which leaves them all equal.
        self._blind_queries_average = mask.is_floating_point()
        if (
            mask.is_floating_point()
            and (spans[..., 0] == spans[..., 1]).any()
            and mask.isinf().any()
        ):
            raise NotFusable(UNKNOWN_MASK)

    def _read_rotary_tables(self, block: NativeBlock, tables: Any) -> None:
        self._rotary = (0, 0, 0, 0)
        if not block.signature.rotary:
            return
        if type(tables) is not tuple or len(tables) != 2:
            raise NotFusable("its rotary tables are not a cosine and a sine")
        for table in tables:
            check_tensor(table, (block.dtype,))
        cos, sin = self._tables = [table.contiguous() for table in tables]
        fits = cos.dim() == 3 and cos.shape[:2] in ((1, self.length), (self.batch, self.length))
        if not fits or sin.shape != cos.shape or cos.shape[2] % 2 or cos.shape[2] > block.head_size:
            raise NotFusable("its rotary tables have an unknown shape")
        self._rotary = cos.data_ptr(), sin.data_ptr(), cos.shape[2], self.length * (len(cos) > 1)
