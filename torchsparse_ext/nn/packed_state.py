"""A packed weight in a state dict or a file: its keys, its description, and the checks on both."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..formats import DTYPES, Encoding, Matrix, dtype_name
from ..formats.stored import PARTS, from_stored
from ..ops._fake_quantize import check_grid

DESCRIPTION_KEY = "weight_description"
INPUT_KEY = "input_description"
STATE_KEYS = (DESCRIPTION_KEY, *(f"weight_{part}" for part in PARTS))


@dataclass(frozen=True)
class Description:
    """What a file or state dict records about a packed weight, beside its tensors."""

    encoding: Encoding
    pattern: str | None  # None if no rule pruned it
    pruned: int  # by the mask; rounding may have made more zeros

    def to_json(self) -> dict[str, Any]:
        encoding = asdict(self.encoding) | {"dtype": dtype_name(self.encoding.dtype)}
        return encoding | {"pattern": self.pattern, "pruned": self.pruned}

    @staticmethod
    def from_json(fields: Mapping[str, Any]) -> "Description":
        try:
            rest: dict[str, Any] = dict(fields, dtype=DTYPES[fields["dtype"]])
            pattern, pruned = rest.pop("pattern"), rest.pop("pruned")
            e = Encoding(**rest)
        except (KeyError, TypeError) as error:
            raise ValueError(f"its description has a missing or unknown field ({error})") from None
        check_grid("its description", 8 if e.bits is None else e.bits, e.group_size, e.symmetric)
        if (
            any(type(n) is not int for n in (e.rows, e.cols, e.group_size, pruned))
            or not (e.group_size <= e.cols and 0 <= pruned <= e.rows * e.cols)
            or not isinstance(pattern, str | None)
            or (e.bits is None and (e.group_size != e.cols or not e.symmetric))
        ):
            raise ValueError(f"its description contradicts itself: {dict(fields)}")
        return Description(e, pattern, pruned)


def read_weight(
    description: Description, shape: tuple[int, ...], state: Mapping[str, Any], prefix: str
) -> Matrix:
    """Read and check the packed weight of a layer whose matrix has `shape`, from a state dict."""
    found = (description.encoding.rows, description.encoding.cols)
    if found != shape:
        raise ValueError(
            f"the saved weight is {found[0]} x {found[1]} and this layer's "
            f"{shape[0]} x {shape[1]}; build the model with the sizes that it was saved with"
        )
    parts = {p: saved for p in PARTS if (saved := state.get(f"{prefix}weight_{p}")) is not None}
    for part, saved in parts.items():
        if not _has_own_memory(saved):
            raise ValueError(f"its weight_{part} should be a plain tensor with values")
    return from_stored(description.encoding, parts)


def _has_own_memory(saved: Any) -> bool:
    """Return whether `saved` is a plain tensor, whose values a kernel can read at its address."""
    is_plain = type(saved) in (Tensor, nn.Parameter) and saved.layout is torch.strided
    return is_plain and not (saved.is_meta or saved.is_nested or saved.is_neg())
