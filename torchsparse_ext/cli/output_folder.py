"""Writes the output folder of `compress` all at once, and over another model only if asked."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ..checkpoint.folders import STAGING_PREFIX, move_in, staging_folder
from .companion_files import companions_in


def _check(out: Path, source: str, overwrite: bool) -> None:
    """Raise if writing to `out` would destroy files that the user did not agree to replace."""
    if not out.exists():
        return
    if not out.is_dir():
        raise ValueError(f"{out}: is a file; give --out a folder.")
    if os.path.exists(source) and out.samefile(source):
        raise ValueError(f"{out}: holds the original model; give --out another folder.")
    if not overwrite and not all(path.name.startswith(STAGING_PREFIX) for path in out.iterdir()):
        raise ValueError(f"{out}: is not empty; name another folder, or add --overwrite.")


@contextmanager
def staged(out: Path, source: str, overwrite: bool) -> Iterator[Path]:
    """Yield a temporary folder, and move its files into `out` if the body succeeds.

    The folder is created at once, so that an unwritable path fails before the slow work starts.
    """
    _check(out, source, overwrite)
    nearest = next(folder for folder in (out, *out.absolute().parents) if os.path.lexists(folder))
    with ExitStack() as cleanup:
        try:
            staging = cleanup.enter_context(staging_folder(nearest))
        except OSError as error:
            raise OSError(f"{out}: cannot be written: {error.strerror}.") from None
        yield staging
        _check(out, source, overwrite)  # another run may have finished meanwhile
        move_in(staging, out, obsolete=companions_in(out))
