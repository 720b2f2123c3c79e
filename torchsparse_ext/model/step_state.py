"""The step count, kept on the model so that its state dict is the whole training state.

The counts are int64 buffers of the model. `StepState` holds all else that goes with them. Nothing
here refers to a compressor, so a copied or pickled model stands on its own.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..backends.scalars import note_present_value, read_scalar, write_scalar_
from ..transform import count_from_tensor
from ..utils.module_attributes import remove_attributes

STEP, TOTAL_STEPS = "compression_step", "compression_total_steps"  # the latter is 0 until known
COUNTERS = (STEP, TOTAL_STEPS)

_ATTRIBUTE = "_compression_state"
# The attribute of the model that held each field, in pickles of version 0.1.0.
_OLD_ATTRIBUTES = {
    "exact": "_compression_exact_counters",
    "meta_counts": "_compression_counts",
    "total_steps": "_compression_total",
    "was_loaded": "_compression_was_loaded",
    "hooks": "_compression_hooks",
    "attributes": "_compression_attributes",
}


@dataclass
class StepState:
    # Each counter as last seen in int64. `Module.type` casts every buffer, but into a new tensor.
    exact: dict[str, Tensor] = field(default_factory=dict)
    # The counts while the model is on the meta device, where buffers have no values.
    meta_counts: tuple[int, int] | None = None
    # As last written: torch.distributed.checkpoint overwrites the buffer before any hook runs.
    total_steps: int | None = None
    was_loaded: bool = False  # whether a checkpoint has been loaded since the last `write`
    # The hooks and attributes of the model that `stop_counting` removes.
    hooks: list[RemovableHandle] = field(default_factory=list)
    attributes: list[str] = field(default_factory=list)


def state_of(model: nn.Module) -> StepState:
    """Return the model's step state, which is added on first use."""
    own = vars(model)
    if _ATTRIBUTE not in own:
        fields = {name: own.pop(old) for name, old in _OLD_ATTRIBUTES.items() if old in own}
        own[_ATTRIBUTE] = StepState(**fields)
    return own[_ATTRIBUTE]


def is_counting(model: nn.Module) -> bool:
    return STEP in model._buffers


def add_counter(model: nn.Module, name: str, value: int | list[int]) -> None:
    """Register an int64 buffer that `restore_counters` keeps exact through casts."""
    with torch.inference_mode(False):
        counter = torch.tensor(value, device=next(model.parameters()).device)
    model.register_buffer(name, counter)
    state_of(model).exact[name] = counter


def restore_counters(model: nn.Module, *_: Any) -> None:
    """Make the counters right again after a cast, or after leaving the meta device."""
    state = state_of(model)
    if state.meta_counts and not any(parameter.is_meta for parameter in model.parameters()):
        for name, count in zip(COUNTERS, state.meta_counts, strict=True):
            add_counter(model, name, count)
        state.meta_counts = None
    for name, exact in state.exact.items():
        buffer = model.get_buffer(name)
        if buffer.dtype != torch.int64:
            with torch.inference_mode(False):
                buffer = exact.to(buffer.device) if _is_cast_of(exact, buffer) else buffer.long()
        state.exact[name] = model._buffers[name] = buffer


def _is_cast_of(exact: Tensor, buffer: Tensor) -> bool:
    """Return whether casts alone made `buffer` from `exact`. If not, it was written since."""
    dtypes = (buffer.dtype, torch.bfloat16, torch.float16)
    return not (exact.is_meta or buffer.is_meta) and any(
        torch.equal(exact.to(dtype).to(buffer), buffer) for dtype in dtypes
    )


def read(model: nn.Module, reader: Callable[[Tensor], int] = int) -> tuple[int, int | None]:
    """Return the number of finished steps, and `total_steps`."""
    if not is_counting(model):
        return 0, None
    restore_counters(model)
    step, total = state_of(model).meta_counts or map(reader, map(model.get_buffer, COUNTERS))
    return step, total or None


def read_in_a_step(model: nn.Module) -> tuple[int, int | None]:
    """Return the same without waiting for a GPU, after `write` or `prepare_for_steps`."""
    return read(model, read_scalar)


def prepare_for_steps(model: nn.Module) -> None:
    """Read the counts and bit widths, which a copy, a move or a loader may have left unknown."""
    for buffer in model.buffers():
        note_present_value(buffer)


def write(model: nn.Module, step: int, total_steps: int | None) -> None:
    restore_counters(model)
    state, counts = state_of(model), (step, total_steps or 0)
    for name, count in zip(COUNTERS, counts, strict=True):
        write_scalar_(model.get_buffer(name), count)
    state.meta_counts = state.meta_counts and counts
    state.total_steps, state.was_loaded = total_steps, False


def on_stop(model: nn.Module, hooks: Sequence[RemovableHandle], names: Sequence[str] = ()) -> None:
    """Have `stop_counting` remove these hooks and attributes of the model too."""
    state = state_of(model)
    state.hooks, state.attributes = [*state.hooks, *hooks], [*state.attributes, *names]


def stop_counting(model: nn.Module) -> None:
    state = state_of(model)
    for handle in state.hooks:
        handle.remove()
    remove_attributes(model, _ATTRIBUTE, *state.attributes, *COUNTERS)


def agreed_total(saved: int | None, given: int | None) -> int | None:
    """Return whichever `total_steps` is known, or raise if both are and they differ."""
    if saved and given and saved != given:
        raise ValueError(
            f"total_steps is {given}, but the run being resumed has {saved}, and its schedules "
            f"would shift; pass total_steps={saved}."
        )
    return saved or given


def check_counters(state_dict: Mapping[str, Any], prefix: str) -> None:
    for key in (prefix + name for name in COUNTERS):
        if key in state_dict:
            count_from_tensor(key, state_dict[key])
