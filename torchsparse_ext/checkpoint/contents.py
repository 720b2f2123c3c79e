"""What a saved file or folder holds, read from its headers alone."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..nn.packed_state import DESCRIPTION_KEY
from ..utils.errors import located
from ..utils.text import printable, read_text
from . import limits

if TYPE_CHECKING:
    from .manifest import Manifest

WEIGHTS_NAME, INDEX_NAME = "model.safetensors", "model.safetensors.index.json"
METADATA_KEY = "torchsparse_ext"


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
    manifest_text: str | None = field(repr=False)
    stamps: dict[Path, tuple[int, int]]  # of each file, from before its header was read

    def keys(self) -> set[str]:
        return {*self.tensors, *self.manifest.aliases}

    def read(self, keys: Iterable[str]) -> dict[str, Tensor]:
        with ExitStack() as files:
            tensors = _Tensors(self, files, is_whole=False)
            return {key: tensors[key] for key in keys}

    @contextmanager
    def open(self) -> Iterator[Mapping[str, Tensor]]:
        """For all of a model's tensors, of which each is read when first asked for.

        An alias gives the very tensor that its key does.
        """
        with ExitStack() as files:
            yield _Tensors(self, files, is_whole=len(self.stamps) == 1)


class _Tensors(Mapping[str, Tensor]):
    """If one open file gives the whole model, a like one may replace it: all ranks may save it."""

    def __init__(self, contents: Contents, stack: ExitStack, is_whole: bool) -> None:
        self._contents, self._stack, self._is_whole = contents, stack, is_whole
        self._files: dict[Path, Any] = {}
        self._read: dict[str, Tensor] = {}

    def __getitem__(self, key: str) -> Tensor:
        key = self._contents.manifest.aliases.get(key, key)
        if key not in self._read:
            with _reading(path := self._contents.tensors[key].file):
                self._read[key] = self._file(path).get_tensor(key)
        return self._read[key]

    def __iter__(self) -> Iterator[str]:
        return chain(self._contents.tensors, self._contents.manifest.aliases)

    def __len__(self) -> int:
        return len(self._contents.tensors) + len(self._contents.manifest.aliases)

    def _file(self, path: Path) -> Any:
        if path not in self._files:
            file = self._stack.enter_context(safe_open(path, "pt"))
            is_alike = (file.metadata() or {}).get(METADATA_KEY) == self._contents.manifest_text
            if not is_alike or not (self._is_whole or _stamp(path) == self._contents.stamps[path]):
                raise ValueError(f"{path.name} was replaced while it was being read; try again")
            self._files[path] = file
        return self._files[path]


def read_contents(path: str | os.PathLike[str]) -> Contents:
    """The manifest and tensor sizes of a file from `save` or a folder from `save_pretrained`."""
    with located(os.fspath(path)):
        return contents_of(_files_at(Path(path)))


def contents_of(files: Sequence[Path]) -> Contents:
    """Of one file, or of all the shards of one."""
    from .manifest import Manifest  # pydantic is slower to import than all of us

    stamps = {path: _stamp(path) for path in files}
    if len(files) > 1:
        _require_index(files[0])
    text, tensors = _header(files[0])
    for path in files[1:]:  # one at a time, as each carries the whole manifest
        other, held = _header(path)
        if other != text:
            raise ValueError(
                f"{path.name} and {files[0].name} are shards of different models; save or copy "
                "the folder again"
            )
        if key := next((key for key in held if key in tensors), None):
            raise ValueError(
                f"{tensors[key].file.name} and {path.name} both hold {key}; save or copy the "
                "folder again"
            )
        tensors |= held
    if text is None and any(key.endswith(DESCRIPTION_KEY) for key in tensors):
        raise ValueError(
            "it is the bare state dict of a packed model; load it with load_state_dict into a "
            "model that is packed already, or write packed models with torchsparse_ext.save"
        )
    manifest = Manifest.from_text(text)
    for alias, key in manifest.aliases.items():
        if key not in tensors:
            raise ValueError(f"its manifest says that {alias} is {key}, which it does not hold")
        if alias in tensors:
            raise ValueError(f"its manifest says that {alias} is {key}, and yet it holds both")
    return Contents(manifest, tensors, text, stamps)


def _stamp(path: Path) -> tuple[int, int]:
    """Two saves of one run have the same header. Some mounts give a file ever new inodes."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _require_index(shard: Path) -> None:
    """A save takes it away while it replaces the shards, so stamps from then are of two models."""
    if named := re.fullmatch(r"model(\..+)?-\d+-of-\d+\.safetensors", shard.name):
        ending = f".safetensors.index{named[1] or ''}.json"
        if not any(name.endswith(ending) for name in os.listdir(shard.parent)):
            raise ValueError(
                "its index has gone, as it does while the folder is saved over; try again, or save "
                "the folder again"
            )


def header_text(path: Path) -> str:
    """Within the limits, and otherwise unchecked."""
    with open(path, "rb") as file:
        if (nbytes := int.from_bytes(file.read(8), "little")) > limits.HEADER.nbytes:
            raise ValueError(
                f"{path.name} is not a safetensors file, or its header is past the limit of "
                f"{limits.HEADER.nbytes:,} bytes; check that it is the right file"
            )
        text = file.read(nbytes).decode(errors="replace")
    limits.HEADER.check("its header", text)
    return text


def _files_at(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise FileNotFoundError(f"{path}: no such file or folder.")
    if (path / WEIGHTS_NAME).is_file():
        return [path / WEIGHTS_NAME]
    if not (path / INDEX_NAME).is_file():
        raise FileNotFoundError(f"{path}: the folder has no {WEIGHTS_NAME} or {INDEX_NAME}.")
    names = _shard_names(path / INDEX_NAME)
    if missing := names - {entry.name for entry in path.iterdir() if entry.is_file()}:
        raise FileNotFoundError(
            f"{path / printable(min(missing)[:255])}: this shard is missing; copy the folder again."
        )
    return [path / name for name in sorted(names)]


def _shard_names(index: Path) -> set[str]:
    with located(index.name):
        limits.INDEX.check("it", text := read_text(index, limits.INDEX.nbytes))
    try:
        names = set(map(os.path.basename, json.loads(text)["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        names = set()
    if not names:
        raise ValueError(f"its {INDEX_NAME} is damaged; save or copy the folder again")
    return names


def _header(path: Path) -> tuple[str | None, dict[str, StoredTensor]]:
    """The file's manifest, and its tensors."""
    text = header_text(path)
    # safetensors checks the header, but does not give out the sizes that are in it. For NumPy it
    # maps the file read-only, which commits no memory however large that claims to be.
    with _reading(path), safe_open(path, "np"):
        pass
    entries = json.loads(text)
    metadata, tensors = entries.pop("__metadata__", None) or {}, {}
    for key, entry in entries.items():
        limits.check_shape(key, entry["shape"])
        start, end = entry["data_offsets"]
        tensors[key] = StoredTensor(entry["dtype"], tuple(entry["shape"]), end - start, path)
    return metadata.get(METADATA_KEY), tensors


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except SafetensorError as error:
        raise ValueError(
            f"{path.name} is truncated or not a safetensors file ({error}); save or copy it again"
        ) from None
    except (RuntimeError, MemoryError) as error:
        raise ValueError(
            f"torch cannot map the {path.stat().st_size:,} bytes of {path.name} ({error}); "
            "check that it is the right file, and that there is memory for it"
        ) from None
