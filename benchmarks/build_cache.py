"""Keeps what is slow to make in folders under build/. Delete one to have it made again."""

import hashlib
import tempfile
from pathlib import Path

BUILD = Path(__file__).parent.parent / "build"


def digest(*inputs):
    """Return a short name that changes whenever the `repr` of `inputs` does."""
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:8]


def made_once(folder, fill):
    """Return `folder`. If it is not there, it appears once `fill(an empty folder)` has returned."""
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            (unfinished := Path(scratch) / "unfinished").mkdir()
            fill(unfinished)
            unfinished.rename(folder)
    return folder
