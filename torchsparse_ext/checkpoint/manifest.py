"""The JSON in a file's metadata that says what its tensors are. See docs/file-format.md."""

import json
from collections import Counter
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

METADATA_KEY = "torchsparse_ext"
FORMAT_VERSION = 1

# A layer takes about 200 bytes and 12 values. Values are counted before any is parsed.
MAX_BYTES, MAX_VALUES = 1 << 25, 1 << 21


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class MadeElsewhere(_Strict):
    """A transform that only the named function of `compat` can put on a layer."""

    made_by: str


class Dependent(_Strict):
    name: str
    side: Literal["outputs", "inputs"]
    parts: Annotated[int, Field(ge=1, le=3)]


class PruningSettings(_Strict):
    criterion: str | dict[str, Any]
    pattern: str
    scope: Literal["layer", "row", "global"]
    pool: int
    units: int | None = None
    dependents: list[Dependent] = []


class QuantizationSettings(_Strict):
    bits: int
    group_size: int | None
    symmetric: bool
    stochastic: bool = False
    blends: bool = False


class ActivationSettings(_Strict):
    bits: int
    symmetric: bool
    static: bool
    grid: str = "default"


class Layer(_Strict):
    """One weight: packed, or in training with any of the transforms."""

    kinds: dict[str, str]  # of every layer that shares the weight, by name; the first holds it
    packed: dict[str, Any] | None = None
    inputs: dict[str, dict[str, Any]] = {}  # how packed layers round theirs, by name
    pruning: PruningSettings | MadeElsewhere | None = None
    output_pruning: PruningSettings | MadeElsewhere | None = None
    input_pruning: PruningSettings | MadeElsewhere | None = None
    quantization: QuantizationSettings | MadeElsewhere | None = None
    activation_quantizers: dict[str, ActivationSettings | MadeElsewhere] = {}

    @property
    def name(self) -> str:
        return next(iter(self.kinds), "")


class Stack(_Strict):
    of: int
    kept: Annotated[list[int], Field(min_length=1)]


class Manifest(_Strict):
    format_version: int
    layers: Annotated[list[Layer], Field(fail_fast=True)]
    aliases: dict[str, str]  # keys whose tensor is stored under another key
    stacks: dict[str, Stack] = {}
    resized: dict[str, dict[str, Annotated[list[int], Field(min_length=2, max_length=2)]]] = {}

    def to_metadata(self) -> dict[str, str]:
        fields = self.model_dump(exclude_defaults=True)
        return {METADATA_KEY: _within_limits(json.dumps(fields, separators=(",", ":")))}

    @staticmethod
    def from_metadata(metadata: dict[str, str] | None) -> "Manifest":
        if not metadata or METADATA_KEY not in metadata:
            raise ValueError(
                "it has no torchsparse_ext manifest; load a plain checkpoint with load_state_dict"
            )
        text = _within_limits(metadata[METADATA_KEY])
        try:
            fields = json.loads(text)
            version = fields["format_version"]
        except (ValueError, TypeError, KeyError, RecursionError):
            raise ValueError("its manifest is damaged; save or copy the file again") from None
        if version != FORMAT_VERSION:
            raise ValueError(
                f"it has format version {version!r}, and this release reads {FORMAT_VERSION}; "
                "upgrade torchsparse-ext"
            )
        try:
            manifest = Manifest.model_validate(fields)
        except ValidationError as error:
            first = error.errors(include_url=False, include_input=False)[0]
            place = ".".join(map(str, first["loc"]))
            raise ValueError(f"its manifest is wrong at {place}: {first['msg']}") from None
        names = Counter(name for layer in manifest.layers for name in layer.kinds)
        if twice := [name for name, count in names.items() if count > 1]:
            raise ValueError(f"its manifest lists {twice[0]} twice; save or copy the file again")
        return manifest


def _within_limits(text: str) -> str:
    if len(text) > MAX_BYTES or sum(map(text.count, ",[{")) > MAX_VALUES:
        raise ValueError(
            f"its manifest is past the limit of {MAX_BYTES:,} bytes and {MAX_VALUES:,} values; "
            "save so large a model in parts"
        )
    return text
