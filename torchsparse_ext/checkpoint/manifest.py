"""The JSON in a file's metadata that says what its tensors are. See docs/file-format.md."""

import json
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError

METADATA_KEY = "torchsparse_ext"
FORMAT_VERSION = 1


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class PruningSettings(_Strict):
    criterion: str
    pattern: str
    scope: Literal["layer", "row", "global"]
    pool: int


class QuantizationSettings(_Strict):
    bits: int
    group_size: int | None
    symmetric: bool


class Layer(_Strict):
    """One weight: packed, or in training with either or both transforms."""

    kinds: dict[str, str]  # of every layer that shares the weight, by name; the first holds it
    packed: dict[str, Any] | None = None
    pruning: PruningSettings | None = None
    quantization: QuantizationSettings | None = None


class Manifest(_Strict):
    format_version: int = FORMAT_VERSION
    layers: list[Layer]
    aliases: dict[str, str]  # keys whose tensor is stored under another key

    def to_metadata(self) -> dict[str, str]:
        fields = self.model_dump()
        fields["layers"] = [{k: v for k, v in layer.items() if v} for layer in fields["layers"]]
        return {METADATA_KEY: json.dumps(fields, separators=(",", ":"))}

    @staticmethod
    def from_metadata(metadata: dict[str, str] | None) -> "Manifest":
        if not metadata or METADATA_KEY not in metadata:
            raise ValueError(
                "it has no torchsparse_ext manifest; load a plain checkpoint with load_state_dict"
            )
        try:
            fields = json.loads(metadata[METADATA_KEY])
            version = fields["format_version"]
        except (ValueError, TypeError, KeyError, RecursionError):
            raise ValueError("its manifest is damaged; save or copy the file again") from None
        if version != FORMAT_VERSION:
            raise ValueError(
                f"it has format version {version!r}, and this release reads {FORMAT_VERSION}; "
                "upgrade torchsparse-ext"
            )
        try:
            return Manifest.model_validate(fields)
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"]))
            raise ValueError(f"its manifest is wrong at {place}: {first['msg']}") from None
