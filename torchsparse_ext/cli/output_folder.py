"""Writes the output folder of `compress` all at once, and over another model only if asked."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..checkpoint.folders import move_in

_STAGING = ".torchsparse-ext-"

# Files beside an overwritten model's weights, which would else be loaded with the new model.
_MODEL_FILES = {
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "preprocessor_config.json",
    "processor_config.json",
}


def _check(out: Path, source: str, overwrite: bool) -> None:
    """Raise if writing to `out` would destroy files that the user did not agree to replace."""
    if not out.exists():
        return
    if not out.is_dir():
        raise ValueError(f"{out}: is a file; give --out a folder.")
    if os.path.exists(source) and out.samefile(source):
        raise ValueError(f"{out}: holds the original model; give --out another folder.")
    if not overwrite and not all(path.name.startswith(_STAGING) for path in out.iterdir()):
        raise ValueError(f"{out}: is not empty; name another folder, or add --overwrite.")


@contextmanager
def staged(out: Path, source: str, overwrite: bool) -> Iterator[Path]:
    """Yield a temporary folder, and move its files into `out` if the body succeeds.

    The folder is created at once, so that an unwritable path fails before the slow work starts.
    """
    _check(out, source, overwrite)
    nearest = next(folder for folder in (out, *out.absolute().parents) if os.path.lexists(folder))
    try:
        temporary = tempfile.TemporaryDirectory(prefix=_STAGING, dir=nearest)
    except OSError as error:
        raise OSError(f"{out}: cannot be written: {error.strerror}.") from None
    with temporary as staging:
        yield Path(staging)
        _check(out, source, overwrite)  # another run may have finished meanwhile
        out.mkdir(parents=True, exist_ok=True)
        moved = move_in(Path(staging), out)
        for name in _MODEL_FILES.difference(moved):
            (out / name).unlink(missing_ok=True)
