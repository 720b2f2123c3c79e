"""What a saved file or folder holds, read from its headers alone."""

import json
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..errors import located
from ..nn.packed import DESCRIPTION_KEY
from ..text import read_text

if TYPE_CHECKING:
    from .manifest import Manifest

WEIGHTS_NAME, INDEX_NAME = "model.safetensors", "model.safetensors.index.json"

MAX_INDEX_BYTES = 100_000_000  # what safetensors allows a header
MAX_ELEMENTS = 1 << 36


class StoredTensor(NamedTuple):
    dtype: str  # as safetensors names it: "F32", "BF16", "U8"
    shape: tuple[int, ...]
    nbytes: int
    file: Path


@dataclass(frozen=True)
class Contents:
    """`tensors` has what is stored, so not the keys of `manifest.aliases`."""

    manifest: "Manifest"
    tensors: dict[str, StoredTensor]

    def keys(self) -> set[str]:
        return {*self.tensors, *self.manifest.aliases}

    def read(self, keys: Iterable[str]) -> dict[str, Tensor]:
        """An alias gives the very tensor that its key does."""
        stored = {key: self.manifest.aliases.get(key, key) for key in keys}
        found: dict[str, Tensor] = {}
        wanted = {key: self.tensors[key].file for key in stored.values()}
        for path in set(wanted.values()):
            try:
                with _opened(path, "pt") as file:
                    found |= {key: file.get_tensor(key) for key in wanted if wanted[key] == path}
            except (RuntimeError, MemoryError) as error:
                raise ValueError(
                    f"torch cannot map the {path.stat().st_size:,} bytes of {path.name} ({error}); "
                    "check that it is the right file, and that there is memory for it"
                ) from None
        return {key: found[source] for key, source in stored.items()}


def read_contents(path: str | os.PathLike[str]) -> Contents:
    """The manifest and tensor sizes of a file from `save` or a folder from `save_pretrained`."""
    with located(os.fspath(path)):
        return contents_of(_files_at(Path(path)))


def contents_of(files: Sequence[Path]) -> Contents:
    """Of one file, or of all the shards of one."""
    from .manifest import METADATA_KEY, Manifest  # pydantic is slower to import than all of us

    headers = [_header(path) for path in files]
    tensors = {key: tensor for _, held in headers for key, tensor in held.items()}
    if any(key.endswith(DESCRIPTION_KEY) for key in tensors):
        raise ValueError(
            "it is the bare state dict of a packed model; load it with load_state_dict into a "
            "model that is packed already, or write packed models with torchsparse_ext.save"
        )
    manifest = Manifest.from_metadata(headers[0][0])
    for path, (metadata, _) in zip(files, headers, strict=True):
        if metadata.get(METADATA_KEY) != headers[0][0][METADATA_KEY]:
            raise ValueError(
                f"{path.name} and {files[0].name} are shards of different models; save or copy "
                "the folder again"
            )
    for path, (_, held) in zip(files, headers, strict=True):
        if key := next((key for key in held if tensors[key].file != path), None):
            raise ValueError(
                f"{path.name} and {tensors[key].file.name} both hold {key}; save or copy the "
                "folder again"
            )
    for alias, key in manifest.aliases.items():
        if key not in tensors:
            raise ValueError(f"its manifest says that {alias} is {key}, which it does not hold")
        if alias in tensors:
            raise ValueError(f"its manifest says that {alias} is {key}, and yet it holds both")
    return Contents(manifest, tensors)


def check_size(key: str, shape: Sequence[int]) -> None:
    """An empty tensor takes no bytes, and so could claim any other sides."""
    if len(shape) > 64 or math.prod(max(side, 1) for side in shape) > MAX_ELEMENTS:
        raise ValueError(
            f"{key} is {list(shape[:65])}, and a stored tensor may have {MAX_ELEMENTS:,} elements "
            "in 64 dimensions; split it"
        )


def _files_at(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise FileNotFoundError(f"{path}: no such file or folder.")
    if (path / WEIGHTS_NAME).is_file():
        return [path / WEIGHTS_NAME]
    if not (path / INDEX_NAME).is_file():
        raise FileNotFoundError(f"{path}: the folder has no {WEIGHTS_NAME} or {INDEX_NAME}.")
    try:
        names = json.loads(read_text(path / INDEX_NAME, MAX_INDEX_BYTES))["weight_map"].values()
        shards = sorted({path / Path(name).name for name in set(names)})
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        shards = []
    if not shards:
        raise ValueError(f"its {INDEX_NAME} is damaged; save or copy the folder again")
    for shard in shards:
        if not shard.is_file():
            raise FileNotFoundError(f"{shard}: this shard is missing; copy the folder again.")
    return shards


def _header(path: Path) -> tuple[dict[str, str], dict[str, StoredTensor]]:
    # safetensors checks the header, but does not give out the sizes that are in it. For NumPy it
    # maps the file read-only, which commits no memory however large that claims to be.
    with _opened(path, "np"), open(path, "rb") as file:
        entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    metadata, tensors = entries.pop("__metadata__", None) or {}, {}
    for key, entry in entries.items():
        check_size(key, entry["shape"])
        start, end = entry["data_offsets"]
        tensors[key] = StoredTensor(entry["dtype"], tuple(entry["shape"]), end - start, path)
    return metadata, tensors


@contextmanager
def _opened(path: Path, framework: str) -> Iterator[Any]:
    try:
        with safe_open(path, framework) as file:
            yield file
    except SafetensorError as error:
        raise ValueError(
            f"{path.name} is truncated or not a safetensors file ({error}); save or copy it again"
        ) from None
