"""int64 buffers on a user's model, kept exact though `Module.type` casts every buffer.

A cast leaves the earlier tensor as it was, so holding on to that keeps the count, with whatever was
written straight into it, as by torch.distributed.checkpoint or DDP's broadcast.
"""

import torch
from torch import Tensor, nn

EXACT = "_compression_exact_counters"


def set_counter(model: nn.Module, name: str, counter: Tensor) -> None:
    model.register_buffer(name, counter)
    vars(model).setdefault(EXACT, {})[name] = counter


def restore_counters(model: nn.Module) -> None:
    """Undoes a cast, and takes note of buffers that a move or a load has replaced."""
    held = vars(model).get(EXACT, {})
    for name, earlier in held.items():
        buffer = model.get_buffer(name)
        if buffer.dtype != torch.int64:
            with torch.inference_mode(False):
                is_cast = _is_cast_of(earlier, buffer)
                buffer = earlier.to(buffer.device) if is_cast else buffer.long()
        held[name] = model._buffers[name] = buffer


def _is_cast_of(earlier: Tensor, buffer: Tensor) -> bool:
    """Directly, or by way of a narrower type. If not, the buffer has been written since."""
    ways = (buffer.dtype, torch.bfloat16, torch.float16)
    return not (earlier.is_meta or buffer.is_meta) and any(
        torch.equal(earlier.to(way).to(buffer), buffer) for way in ways
    )
