"""Launches a kernel on the device of its first tensor, within that GPU's limits."""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from ..errors import Unsupported
from .configs import Config

INTERPRETED: bool = triton.knobs.runtime.interpret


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


def launch(
    kernel: Any, grid: tuple[int, ...], first: Tensor, /, *args: Any, **options: Any
) -> None:
    if 0 in grid:
        return
    options.setdefault("enable_fp_fusion", True)  # Triton's own default ends with 3.9
    try:
        with torch.cuda.device(first.get_device()):  # does nothing for the CPU's -1
            kernel[grid](first, *args, **options)
    except triton.OutOfResources as error:
        raise Unsupported(f"its tiles do not fit this card ({error})") from None


def as_bytes(mask: Tensor) -> Tensor:
    return mask.view(torch.uint8)


def next_power_of_2(number: int) -> int:
    return 1 << (number - 1).bit_length()
