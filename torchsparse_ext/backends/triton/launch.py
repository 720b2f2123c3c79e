"""Launches kernels, within their GPU's limits.

For each launch, Triton's front end binds the arguments, works out which compiled variant they need,
and looks that up. This takes the host longer than a kernel for one token takes the GPU. A `Launch`
fixes everything that picks the variant, and after its first call runs that variant directly.
"""

from collections.abc import Callable
from functools import cache, partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from ..errors import Unsupported
from .configs import Config

INTERPRETED: bool = triton.knobs.runtime.interpret
ALIGNMENT = 16  # Triton compiles wide loads for the addresses and sizes that this divides
MIN_DEPTH = 16  # of one tensor-core instruction
NARROW_LOADS, NARROW_SUMS = 40, 32  # for each thread; with more, sm_90 spills at sides of 4,104
KEPT_PLANS = 1024  # for each kernel

_KNOBS = triton.knobs.runtime


class Card(NamedTuple):
    multiprocessors: int
    warp_size: int
    shared_bytes: int
    max_stages: int
    max_sums: int  # in one program's tile


@cache
def card(device: torch.device) -> Card:
    if INTERPRETED:
        return Card(
            multiprocessors=2, warp_size=32, shared_bytes=1 << 20, max_stages=1, max_sums=1 << 15
        )
    driver = triton.runtime.driver.active
    found, target = driver.utils.get_device_properties(device.index), driver.get_current_target()
    # AMD's pipeline stages its loads in registers, of which a third stage would take too many.
    max_stages = 2 if target.backend == "hip" else 16
    # Only these tensor cores read operands from shared memory, leaving the registers to the sums.
    max_sums = 1 << 15 if target.backend == "cuda" and 90 <= target.arch < 120 else 1 << 14
    multiprocessors, shared_bytes = found["multiprocessor_count"], found["max_shared_mem"]
    return Card(multiprocessors, target.warp_size, shared_bytes, max_stages, max_sums)


def pipeline(
    config: Config, stage_bytes: int, device: torch.device, indirect: bool = False
) -> dict[str, int]:
    """Return a config's launch options, with only as many stages as fit in shared memory."""
    limits = card(device)
    stages = max(1, min(config.stages, limits.shared_bytes // stage_bytes))
    if indirect:  # Triton divides the stages between the load of an index and the loads that use it
        stages = 2 * stages - 1
    return {"num_warps": config.warps, "num_stages": min(stages, limits.max_stages)}


def narrow_depth(depth: int, width: int, warps: int) -> int:
    """Return how deep a step may be that loads `width` elements across, one by one.

    Without wide loads, each element takes registers for its own address, bound and value.
    """
    while depth > MIN_DEPTH and depth * width > NARROW_LOADS * 32 * warps:
        depth //= 2
    return depth


class Launch:
    """A kernel with its grid, its options and its `fixed` arguments, which follow its tensors.

    Call it with the tensors. Each keeps its dtype from call to call, or stays None. Masks are read
    as bytes. The kernel runs on the current stream of `device`.
    """

    def __init__(
        self, kernel: Any, grid: tuple[int, ...], device: torch.device, *fixed: Any, **options: Any
    ) -> None:
        self._kernel, self._grid, self._fixed = kernel, (*grid, 1, 1)[:3], fixed
        self._options = {"enable_fp_fusion": True} | options  # Triton's own default ends with 3.9
        self._index = device.index if device.type == "cuda" else -1
        self._direct: tuple[Any, ...] | None = None

    def __call__(self, *tensors: Tensor | None) -> None:
        addresses, low_bits = [], 0
        for tensor in tensors:
            addresses.append(address := 0 if tensor is None else tensor.data_ptr())
            low_bits |= address
        # A profiler's hook needs the metadata that only the front end makes.
        hook, is_aligned = _KNOBS.launch_enter_hook, not low_bits % ALIGNMENT
        if self._direct is None or not is_aligned or getattr(hook, "calls", hook):
            return self._through_front_end(tensors, is_aligned)
        run, function, metadata, current_device, current_stream = self._direct
        (x, y, z), index = self._grid, self._index
        if current_device() != index:
            with torch.cuda.device(index):
                return self(*tensors)
        stream = current_stream(index)
        run(x, y, z, stream, function, metadata, None, None, None, *addresses, *self._fixed)

    def _through_front_end(self, tensors: tuple[Tensor | None, ...], is_aligned: bool) -> None:
        if 0 in self._grid:
            return
        operands = (t if t is None or t.dtype != torch.bool else _as_bytes(t) for t in tensors)
        try:
            with torch.cuda.device(self._index):  # does nothing for the CPU's -1
                compiled = self._kernel[self._grid](*operands, *self._fixed, **self._options)
        except triton.OutOfResources as error:
            raise Unsupported(f"its tiles do not fit this card ({error})") from None
        kernel_class: Any = type(compiled)  # the interpreter returns no kernel
        if is_aligned and _runs_directly(kernel_class):
            self._compiled = compiled  # which owns the loaded code
            driver = triton.runtime.driver.active
            handles = compiled.run, compiled.function, compiled.packed_metadata
            self._direct = *handles, driver.get_current_device, driver.get_current_stream


@cache
def _runs_directly(kernel_class: Any) -> bool:
    """Return whether this Triton calls a compiled kernel's private launcher as `Launch` does.

    Its own code for that is run on a stand-in, which records what the launcher would be given.
    """
    calls = []
    stand_in = SimpleNamespace(
        run=lambda *args: calls.append(args),
        function="function",
        packed_metadata="metadata",
        launch_metadata=lambda *_: None,
        _init_handles=lambda: None,
    )
    try:
        kernel_class.__getitem__(stand_in, (1, 2, 3))("argument", stream="stream")
        hooks = _KNOBS.launch_enter_hook, _KNOBS.launch_exit_hook
    except (AttributeError, TypeError):
        return False
    return calls == [(1, 2, 3, "stream", "function", "metadata", None, *hooks, "argument")]


def stream_reader(device: torch.device) -> Callable[[], int]:
    """Return a function that gives the handle of the device's current stream: 0 for the default."""
    if device.type != "cuda":
        return lambda: 0
    return partial(triton.runtime.driver.active.get_current_stream, device.index)


def _as_bytes(mask: Tensor) -> Tensor:
    return mask.view(torch.uint8)


def next_power_of_2(number: int) -> int:
    return 1 << (number - 1).bit_length()
