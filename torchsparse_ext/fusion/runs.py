"""A native call: some blocks, with their input and their other arguments."""

from operator import is_
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import profiler

from ..backends.native import extension
from ..backends.native.cpu.outputs import empty
from .decoder_calls import DecoderCall
from .description import NotFusable
from .encoder_calls import EncoderCall, read_encoder_call
from .native_block import NativeBlock


class Run:
    """A block's output, as the last link of a chain that has not been run yet.

    Making one extends the block's cache, if it has one, and running it fills that in. Running it
    again writes the same values.
    """

    __slots__ = ("before", "block", "call", "given", "inputs", "result", "room", "x")

    def __init__(self, block: NativeBlock, source: "Tensor | Run", given: dict[str, Any]) -> None:
        """Read a call, or raise NotFusable. A `source` that cannot be continued is run first."""
        self.block, self.given = block, given
        self.result: Tensor | None = None
        self.before: Run | None = None
        self.x: Tensor
        if isinstance(source, Run) and source._can_continue_with(block, given):
            self.before, self.x = source, source.x
        else:
            x = source.output() if isinstance(source, Run) else source
            if x.dim() != 3 or x.shape[2] != block.features or x.dtype is not block.dtype:
                raise NotFusable("its input has another shape or dtype")
            self.x = x if block.signature.is_batch_first else x.transpose(0, 1)

        self.call: Any
        self.inputs: Any = None
        self.room: Any = None  # keeps the memory that `inputs` points to
        if self.before and _are_same(given, self.before.given):
            self.call = self.before.call
        else:
            read = DecoderCall if block.signature.cache else read_encoder_call
            self.call = read(block, self.x, given)
        if block.signature.cache:
            self.inputs, self.room = self.call.inputs_for(block)

    @property
    def shape(self) -> tuple[int, ...]:
        batch, length, features = self.x.shape
        return (
            (batch, length, features)
            if self.block.signature.is_batch_first
            else (length, batch, features)
        )

    def output(self) -> Tensor:
        if self.result is None:
            self.result = self.compute()
        return self.result

    def compute(self, needs_padding: bool = True) -> Tensor:
        """Run the chain. Unless it `needs_padding`, an encoder gives zeros after its last key."""
        chain = [self]
        while (before := chain[-1].before) is not None:
            chain.append(before)
        if profiler._is_profiler_enabled:
            with profiler.record_function("torchsparse_ext::fused_blocks"):
                y = run_natively(chain[::-1], needs_padding)
        else:
            y = run_natively(chain[::-1], needs_padding)
        return y if self.block.signature.is_batch_first else y.transpose(0, 1).contiguous()

    def _can_continue_with(self, block: NativeBlock, given: dict[str, Any]) -> bool:
        # An output that exists may have been written to.
        if self.result is not None or block.interface != self.block.interface:
            return False
        return bool(block.signature.cache) or _are_same(given, self.given)


def _are_same(given: dict[str, Any], other: dict[str, Any]) -> bool:
    return list(given) == list(other) and all(map(is_, given.values(), other.values()))


def run_natively(chain: list[Run], needs_padding: bool) -> Tensor:
    x, inputs = chain[0].x.contiguous(), [run.inputs for run in chain if run.inputs is not None]
    call, (batch, length, _), spans = EncoderCall() if inputs else chain[0].call, x.shape, None
    if call.key_spans is not None:
        tokens = np.full(batch, length) if needs_padding else call.key_spans[:, 1]
        spans = torch.from_numpy(np.column_stack([tokens, call.key_spans]).astype(np.int64, "C"))
    y, sequences = empty(x, x.shape), extension.module.Sequences(batch, length, call.is_causal)
    blocks, dtype = [run.block.struct for run in chain], extension.DTYPE_CODES[x.dtype]
    extension.call_kernel(
        "run_blocks", blocks, inputs, sequences, spans, call.score_bias, x, dtype, y
    )
    return y
