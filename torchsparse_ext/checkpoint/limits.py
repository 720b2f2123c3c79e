"""How large the parts of a file may be. They bound the time and memory that refusing one takes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

MAX_ELEMENTS, MAX_DIMENSIONS = 1 << 36, 64


class JsonLimit(NamedTuple):
    nbytes: int
    values: int
    objects: int  # which take several times as long as other values

    def check(self, what: str, text: str) -> None:
        """Before any of it is parsed, so a comma or bracket within a string counts too."""
        objects = text.count("{")
        found = len(text), objects + text.count("[") + text.count(","), objects
        for unit, count, limit in zip(("bytes", "values", "objects"), found, self, strict=True):
            if count > limit:
                raise ValueError(
                    f"{what} is past the limit of {limit:,} {unit}; check that it is the right "
                    "file, and save so large a model in parts"
                )


# A packed layer takes about 200 bytes, 12 values and 3 objects, and a mixture of experts with a
# trillion parameters has 70,000 of them.
MANIFEST = JsonLimit(1 << 25, 1 << 21, 1 << 19)

# A tensor takes 8 values and one object, beside the manifest. The bytes are safetensors' own limit.
HEADER = JsonLimit(100_000_000, 1 << 22, 3 << 18)

# A folder's index has one value for each tensor.
INDEX = JsonLimit(100_000_000, 1 << 20, 1 << 19)


def check_shape(key: str, shape: Sequence[int]) -> None:
    """An empty tensor takes no bytes, and so could claim any other sides."""
    if len(shape) > MAX_DIMENSIONS or math.prod(filter(None, shape)) > MAX_ELEMENTS:
        raise ValueError(
            f"{key} is {list(shape)}, and a stored tensor may have {MAX_ELEMENTS:,} elements "
            f"in {MAX_DIMENSIONS} dimensions; split it"
        )
