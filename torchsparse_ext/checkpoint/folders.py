"""Replaces the files of a Transformers model folder: with all of the new ones, or with none."""

import os
import re
import shutil
import signal
import tempfile
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

CONFIG_NAME = "config.json"
STAGING_PREFIX = ".torchsparse-ext-"

_ENDING_SIGNALS = [getattr(signal, n) for n in ("SIGTERM", "SIGHUP") if hasattr(signal, n)]


@contextmanager
def staging_folder(parent: Path) -> Iterator[Path]:
    """Yield an empty, hidden folder in `parent`, to be filled and then given to `move_in`.

    It is removed however the body ends. One that a killed process has left is removed too.
    """
    from filelock import FileLock  # torch installs it

    for earlier in parent.glob(f"{STAGING_PREFIX}*/lock"):
        # With replaced files in it, it may hold the only copy of a part of the old model.
        with suppress(OSError), FileLock(earlier, timeout=0):
            if (earlier.parent / "new").exists() and not any(earlier.parent.glob("old/*")):
                shutil.rmtree(earlier.parent)
    fatal = [number for number in _ENDING_SIGNALS if signal.getsignal(number) is signal.SIG_DFL]
    with (
        _handling(fatal, _exit),
        tempfile.TemporaryDirectory(prefix=STAGING_PREFIX, dir=parent) as root,
        FileLock(Path(root, "lock")),
    ):
        (staging := Path(root, "new")).mkdir()
        yield staging


def move_in(
    staging: Path, folder: Path, variant: str | None = None, obsolete: Collection[str] = ()
) -> None:
    """Move all of `staging` into `folder`, and remove older weights and the `obsolete` names."""
    # Transformers would prefer an earlier model.safetensors to a newer index.
    tag = re.escape(f".{variant}" if variant else "")
    weights = rf"model{tag}(-\d+-of-\d+)?\.safetensors|model\.safetensors\.index{tag}\.json"
    names = os.listdir(folder) if os.path.lexists(folder) else []
    replace_files(staging, folder, {*obsolete, *(n for n in names if re.fullmatch(weights, n))})


def replace_files(staging: Path, folder: Path, obsolete: Collection[str] = ()) -> None:
    """Move all of `staging` into `folder`, and remove the `obsolete` names.

    An error undoes it, and a signal waits for its end. The files that a loader begins with leave
    first and arrive last, so that after a crash the folder is refused on load.
    """
    if not os.path.lexists(folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
        staging.rename(folder)
        return
    new = sorted(os.listdir(staging), key=_importance)
    old = [n for n in os.listdir(folder) if n in new or n in obsolete]
    if len(new) == 1 and old == new and (staging / new[0]).is_file():  # one step does it
        (staging / new[0]).replace(folder / new[0])
        return
    (replaced := staging.with_name("old")).mkdir()
    moves = [(folder / n, replaced / n) for n in sorted(old, key=_importance, reverse=True)]
    moves += [(staging / name, folder / name) for name in new]
    with _signals_deferred():
        with ExitStack() as undo:
            for source, target in moves:
                source.replace(target)
                undo.callback(target.replace, source)
            undo.pop_all()
        shutil.rmtree(replaced)


def _importance(name: str) -> tuple[bool, bool]:
    """Rank the weights' only file or index above the config, for which a class has defaults."""
    return ".safetensors" in name and "-of-" not in name, name == CONFIG_NAME


def _exit(number: int, _: Any) -> None:
    raise SystemExit(128 + number)


@contextmanager
def _handling(numbers: Collection[int], handler: Callable[[int, Any], None]) -> Iterator[None]:
    with ExitStack() as undo:
        for number in numbers if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) is not None:  # which is a handler that Python did not set
                undo.callback(signal.signal, number, signal.signal(number, handler))
        yield


@contextmanager
def _signals_deferred() -> Iterator[None]:
    received: list[int] = []
    try:
        with _handling([signal.SIGINT, *_ENDING_SIGNALS], lambda n, _: received.append(n)):
            yield
    finally:
        for number in received:
            signal.raise_signal(number)
