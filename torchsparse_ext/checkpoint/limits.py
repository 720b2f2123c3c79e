"""Size limits on the parts of a file, which bound the time and memory needed to refuse one."""

import math
from collections.abc import Sequence
from typing import NamedTuple

MAX_ELEMENTS, MAX_DIMENSIONS = 1 << 36, 64


class JsonLimit(NamedTuple):
    nbytes: int
    values: int
    objects: int  # which take several times as long to parse as other values

    def check(self, what: str, text: str) -> None:
        """Raise if `text` is too large. It is not parsed, so a comma in a string counts too."""
        objects = text.count("{")
        found = len(text), objects + text.count("[") + text.count(","), objects
        for unit, count, limit in zip(("bytes", "values", "objects"), found, self, strict=True):
            if count > limit:
                raise ValueError(
                    f"{what} is past the limit of {limit:,} {unit}; check that it is the right "
                    "file, and save so large a model in parts"
                )


# A packed layer takes about 200 bytes, 12 values and 3 objects. There is room for 70,000 layers.
MANIFEST = JsonLimit(1 << 25, 1 << 21, 1 << 19)

# A tensor takes 8 values and one object, beside the manifest. The bytes are safetensors' own limit.
HEADER = JsonLimit(100_000_000, 1 << 22, 3 << 18)

# A folder's index has one value for each tensor.
INDEX = JsonLimit(100_000_000, 1 << 20, 1 << 19)


def check_shape(key: str, shape: Sequence[int]) -> None:
    """Raise if a shape is too large. Zeros are ignored, or an empty tensor could claim any size."""
    if len(shape) > MAX_DIMENSIONS or math.prod(filter(None, shape)) > MAX_ELEMENTS:
        raise ValueError(
            f"{key} is {list(shape)}, and a stored tensor may have {MAX_ELEMENTS:,} elements "
            f"in {MAX_DIMENSIONS} dimensions; split it"
        )
