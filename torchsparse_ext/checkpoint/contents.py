"""Lists what a saved file or folder holds from its headers, and reads its tensors."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache, partial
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
_MAX_OPEN_FILES = 64

Read = Callable[[Iterable[str]], dict[str, Tensor]]


class StoredTensor(NamedTuple):
    dtype: str  # as safetensors names it: "F32", "BF16", "U8"
    shape: tuple[int, ...]
    nbytes: int
    file: Path


@dataclass(frozen=True)
class Contents:
    """The headers of a file or folder. `tensors` lacks the keys of `manifest.aliases`."""

    manifest: "Manifest"
    tensors: dict[str, StoredTensor]
    manifest_text: str | None = field(repr=False)
    stamps: dict[Path, tuple[int, int]]  # of each file, taken before its header was read

    @contextmanager
    def open(self, **options: Any) -> Iterator[Read]:
        """Yield a function that reads tensors, opening each file once. `options` go to `safe_open`.

        It leaves out keys that are not stored, and gives an alias the same tensor as its source.
        """
        open_file = lru_cache(_MAX_OPEN_FILES)(partial(self._open_file, **options))

        def read(keys: Iterable[str]) -> dict[str, Tensor]:
            sources = {key: self.manifest.aliases.get(key, key) for key in keys}
            tensors = {}
            for source in filter(self.tensors.__contains__, dict.fromkeys(sources.values())):
                with _reading(path := self.tensors[source].file):
                    tensors[source] = open_file(path).get_tensor(source)
            return {key: tensors[source] for key, source in sources.items() if source in tensors}

        try:
            yield read
        finally:
            open_file.cache_clear()

    def _open_file(self, path: Path, **options: Any) -> Any:
        file = safe_open(path, "pt", **options)
        is_alike = (file.metadata() or {}).get(METADATA_KEY) == self.manifest_text
        # A single file cannot blend two saves, so it may be replaced, as when every rank saves it.
        if not is_alike or (len(self.stamps) > 1 and _stamp(path) != self.stamps[path]):
            raise _replaced(path)
        return file

    def check_unchanged(self) -> None:
        """Raise if any file has been replaced since its header was read."""
        for path, stamp in self.stamps.items():
            if _stamp(path) != stamp:
                raise _replaced(path)


def _replaced(path: Path) -> ValueError:
    return ValueError(f"{path.name} was replaced while it was being read; try again")


def read_contents(path: str | os.PathLike[str]) -> Contents:
    """Return the manifest and tensor sizes of a `save` file or a `save_pretrained` folder."""
    with located(os.fspath(path)):
        return contents_of(_files_at(Path(path)))


def contents_of(files: Sequence[Path]) -> Contents:
    """Return the contents of one file, or of all the shards of one model."""
    from .manifest import Manifest  # pydantic is slow to import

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
    """Return a file's size and modification time, which tell two saves apart.

    Headers cannot: two saves of one run have the same. Nor can inodes, which some mounts change.
    """
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _require_index(shard: Path) -> None:
    """Raise if the index is missing, since a save removes it while it replaces the shards."""
    if named := re.fullmatch(r"model(\..+)?-\d+-of-\d+\.safetensors", shard.name):
        ending = f".safetensors.index{named[1] or ''}.json"
        if not any(name.endswith(ending) for name in os.listdir(shard.parent)):
            raise ValueError(
                "its index has gone, as it does while the folder is saved over; try again, or save "
                "the folder again"
            )


def header_text(path: Path) -> str:
    """Return the JSON header of a safetensors file, checked only against the size limits."""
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
    """Return a file's manifest text and the tensors that it lists."""
    text = header_text(path)
    # safetensors checks the header, but does not report the sizes in it. For NumPy it maps the
    # file read-only, which commits no memory however large the file claims to be.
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
