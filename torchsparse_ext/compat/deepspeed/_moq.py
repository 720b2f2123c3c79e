"""MoQ (Mixture of Quantization), which lowers a weight's bit width during training.

The bit width drops by one after each period, and the period then doubles. After each drop, the
float weight can be blended in, with a share that falls from 1 to 0.
"""

import logging
import math
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from ...ops._deepspeed_fake_quantize import round_groups, scheme_for
from .._checks import require

_LOGGER = logging.getLogger(__name__)


class Quantizer:
    """`deepspeed.runtime.quantize.Quantizer`. With `compression_scheduler`, it is not needed.

    It quantizes the weights that have the attributes `start_bits`, `target_bits` and `q_period`.
    """

    def __init__(
        self,
        q_groups: int = 1,
        q_mixed_fp16: bool = False,
        q_change_ratio: float = 0.01,
        q_type: str | int = 0,
        q_rounding: str | int = 0,
        q_verbose: bool = False,
        q_eigenvalue: bool = False,
        use_quantizer_kernel: bool = False,
        layer_num: int = 0,
    ) -> None:
        types, roundings = (0, 1, "symmetric", "asymmetric"), (0, 1, "nearest", "stochastic")
        require(q_type in types, f"Quantizer: unknown q_type {q_type!r}.")
        require(q_rounding in roundings, f"Quantizer: unknown q_rounding {q_rounding!r}.")
        self.q_mixed_fp16, self.q_change_ratio = q_mixed_fp16, q_change_ratio
        self.q_type, self.q_rounding, self.q_verbose = q_type, q_rounding, q_verbose
        self.q_eigenvalue, self.use_quantizer_kernel = q_eigenvalue, use_quantizer_kernel
        self.q_groups, self.layer_num = q_groups, layer_num
        self.qsteps, self.quantize_real_ratio = 0, 1.0

    @torch.no_grad()
    def quantize(
        self,
        parameter_group: Iterable[Iterable[Any]],
        overflow: bool = False,
        eigenvalue_enabled: bool = False,
        block_eigenvalue: Mapping[int, tuple[float | None, int]] | None = None,
    ) -> None:
        """Advance the schedule by one step, and overwrite each weight with its quantized value."""
        if overflow and not eigenvalue_enabled:
            return
        parameters = chain.from_iterable(parameter_group)
        weights = [p for p in parameters if p.dim() > 1 and getattr(p, "start_bits", None)]
        symmetric, nearest = self.q_type in (0, "symmetric"), self.q_rounding in (0, "nearest")
        for weight in weights:
            check_bit_widths("Quantizer", weight.start_bits, weight.target_bits, symmetric, nearest)
            check_groups("Quantizer", weight, self.q_groups)
        self.begin_call()
        for weight in weights:
            eigenvalue = (block_eigenvalue or {}).get(id(weight), (None, 0))[0]
            self.lower_if_due(weight, 1 if eigenvalue is None else 1 + math.floor(4 * eigenvalue))
            bits, scheme = weight.start_bits, scheme_for(weight.start_bits, symmetric)
            noise = None if nearest else torch.randint_like(weight, 256, dtype=torch.uint8)
            quantized, _ = round_groups(weight, scheme, bits, self.q_groups, noise=noise)
            weight.data = quantized.lerp(weight.data, self.float_share)

    @property
    def float_share(self) -> float:
        """The share of the unquantized weight that is blended in."""
        return self.quantize_real_ratio if self.q_mixed_fp16 else 0.0

    def begin_call(self) -> None:
        """Count one step of the schedule, and reduce the blend."""
        self.qsteps += 1
        if self.q_mixed_fp16:
            self.quantize_real_ratio = max(0.0, self.quantize_real_ratio - self.q_change_ratio)

    def lower_if_due(self, width: Any, stretch: int = 1) -> None:
        """Lower `width.start_bits` if its period is over. The next is `2 * stretch` as long."""
        if width.start_bits > width.target_bits and self.qsteps >= width.q_period:
            width.start_bits, width.q_period = width.start_bits - 1, 2 * width.q_period * stretch
            self.quantize_real_ratio = 1.0
            if self.q_verbose:
                _LOGGER.info("Call %d lowers a weight to %d bits.", self.qsteps, width.start_bits)


def check_bit_widths(where: str, start: int, target: int, symmetric: bool, nearest: bool) -> None:
    require(start >= target, f"{where}: start_bits ({start}) is below target_bits ({target}).")
    require(
        target >= 3 or (symmetric and nearest),
        f"{where}: {target}-bit weights need symmetric quantization and nearest rounding.",
    )


def check_groups(where: str, weight: Tensor, groups: int) -> None:
    require(
        groups > 0 and weight.numel() % groups == 0,
        f"{where}: quantize_groups ({groups}) must divide the {weight.numel()} values of a weight "
        f"of shape {list(weight.shape)}.",
    )
