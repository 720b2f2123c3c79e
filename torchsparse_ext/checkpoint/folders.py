"""Replaces the files of a Transformers model folder with those of a newly written one."""

import os
import re
from pathlib import Path

CONFIG_NAME = "config.json"


def move_in(staging: Path, folder: Path, variant: str | None = None) -> list[str]:
    """Move all of `staging` into `folder`, delete any older weights, and return the moved names.

    The config goes first and the index last, so that a half-moved folder is refused on load.
    """
    names = sorted(os.listdir(staging), key=lambda name: (name != CONFIG_NAME, ".index." in name))
    if ".index." in names[-1]:  # the earlier index would list old shards and new as one model
        (folder / names[-1]).unlink(missing_ok=True)
    for name in names:
        (staging / name).replace(folder / name)
    # Transformers would prefer an earlier model.safetensors to a newer index.
    tag = re.escape(f".{variant}" if variant else "")
    weights = rf"model{tag}(-\d+-of-\d+)?\.safetensors|model\.safetensors\.index{tag}\.json"
    for path in folder.iterdir():
        if path.name not in names and re.fullmatch(weights, path.name):
            path.unlink()
    return names
