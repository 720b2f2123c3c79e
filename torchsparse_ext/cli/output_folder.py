"""The folder that `compress` writes: never over another unless asked, and never in part."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_STAGING = ".torchsparse-ext-"

# Left by an earlier model, these would be loaded with the new one.
_MODEL_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "model-*-of-*.safetensors",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "preprocessor_config.json",
    "processor_config.json",
)


def _check(out: Path, source: str, overwrite: bool) -> None:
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
    """A hidden folder, whose files reach `out` only once all are written.

    It is made first, so that a place that cannot be written to is found before the long work.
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
        # The config goes first: cut short, the folder is then refused rather than misread.
        names = sorted(os.listdir(staging), key=lambda name: name != "config.json")
        for name in names:
            Path(staging, name).replace(out / name)
        for path in [path for pattern in _MODEL_FILES for path in out.glob(pattern)]:
            if path.name not in names:
                path.unlink()
