"""The JSON in a file's metadata that says what its tensors are. See docs/file-format.md."""

import json
from collections import Counter
from collections.abc import Callable
from itertools import islice
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, WrapValidator, model_validator

from . import limits

FORMAT_VERSION = 1

Item = TypeVar("Item")

# pydantic collects every error, and a million errors take gigabytes. So lists use `fail_fast`,
# mappings are validated this many entries at a time, and a model may have no more fields than this.
_CHUNK_SIZE = 64


def _in_chunks(mapping: Any, validate: Callable[[Any], Any]) -> Any:
    if not isinstance(mapping, dict) or len(mapping) <= _CHUNK_SIZE:
        return validate(mapping)
    entries = iter(mapping.items())
    checked: dict[str, Any] = {}
    while chunk := dict(islice(entries, _CHUNK_SIZE)):
        checked |= validate(chunk)
    return checked


Items = Annotated[list[Item], Field(fail_fast=True)]
Named = Annotated[dict[str, Item], WrapValidator(_in_chunks)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _check_length(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and len(fields) > _CHUNK_SIZE:
            raise ValueError("it has too many fields")
        return fields


class MadeElsewhere(_Strict):
    """A transform that only the named function of `compat` can add to a layer."""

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
    dependents: Items[Dependent] = []


class QuantizationSettings(_Strict):
    bits: int
    group_size: int | None
    symmetric: bool
    grid: str | dict[str, Any] = "default"
    rounding: str | dict[str, Any] = "nearest"
    stochastic: bool = False  # how files record stochastic rounding
    blends: bool = False


class ActivationSettings(_Strict):
    bits: int
    symmetric: bool
    static: bool
    grid: str | dict[str, Any] = "default"


class Layer(_Strict):
    """The entry for one weight, which is either packed or in training with its transforms."""

    kinds: Named[str]  # of every layer that shares the weight, by name; the first holds it
    packed: dict[str, Any] | None = None
    inputs: Named[dict[str, Any]] = {}  # how each packed layer quantizes its input, by name
    pruning: PruningSettings | MadeElsewhere | None = None
    output_pruning: PruningSettings | MadeElsewhere | None = None
    input_pruning: PruningSettings | MadeElsewhere | None = None
    quantization: QuantizationSettings | MadeElsewhere | None = None
    activation_quantizers: Named[ActivationSettings | MadeElsewhere] = {}

    @property
    def name(self) -> str:
        return next(iter(self.kinds), "")


class Stack(_Strict):
    of: int
    kept: Annotated[Items[int], Field(min_length=1)]


class Manifest(_Strict):
    format_version: int
    layers: Items[Layer]
    aliases: Named[str]  # keys whose tensor is stored under another key
    stacks: Named[Stack] = {}
    resized: Named[Named[Annotated[Items[int], Field(min_length=2, max_length=2)]]] = {}

    def to_text(self) -> str:
        text = json.dumps(self.model_dump(exclude_defaults=True), separators=(",", ":"))
        limits.MANIFEST.check("its manifest", text)
        return text

    @staticmethod
    def from_text(text: str | None) -> "Manifest":
        if text is None:
            raise ValueError(
                "it has no torchsparse_ext manifest; load a plain checkpoint with load_state_dict"
            )
        limits.MANIFEST.check("its manifest", text)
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
            cause = first["msg"].removeprefix("Value error, ")
            raise ValueError(f"its manifest is wrong at {place or 'the top'}: {cause}") from None
        names = Counter(name for layer in manifest.layers for name in layer.kinds)
        if twice := [name for name, count in names.items() if count > 1]:
            raise ValueError(f"its manifest lists {twice[0]} twice; save or copy the file again")
        return manifest
