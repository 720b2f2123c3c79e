"""The product of each token with its own expert of a packed stack, chosen on the device."""

import torch
from torch import Tensor

from .. import backends
from ..formats import parse_layout
from ._checks import KERNEL_DTYPES, check_companion, check_dtype, check_features
from ._library import define
from ._packed_lookup import check_buffer


def _fake(x: Tensor, data: Tensor, layout: str, chosen: Tensor, experts: int) -> Tensor:
    return x.new_empty(x.shape[0], parse_layout(layout).encoding.rows // experts)


def _compute(x: Tensor, data: Tensor, key: str, chosen: Tensor, experts: int) -> Tensor:
    layout = parse_layout(key)
    check_dtype("expert_linear", "x", x, KERNEL_DTYPES)
    check_features("expert_linear", x, layout.encoding.cols)
    check_companion("expert_linear", "chosen", chosen, torch.int64, x.shape[:-1], x)
    check_buffer("expert_linear", data, layout, x)
    if x.dim() != 2 or experts < 1 or layout.encoding.rows % experts:
        raise ValueError(
            f"expert_linear: x must be a matrix, and the weight's {layout.encoding.rows} rows must "
            f"divide among the experts; found shape {list(x.shape)} and {experts} experts."
        )
    chosen = chosen.clamp(0, experts - 1)
    return backends.run(f"{layout.name}.expert_linear", x.device, layout, data, x, chosen, experts)


# Row i of the result is x[i] times the rows of expert chosen[i], or of the nearest that there is.
# It reads an expert once for each of its tokens, so it is for few tokens. It has no gradient.
expert_linear = define(
    "expert_linear(Tensor x, Tensor data, str layout, Tensor chosen, int experts) -> Tensor",
    _compute,
    _fake,
)
