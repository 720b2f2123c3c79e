"""A folder holds the old model or the new one, whatever stops the move."""

import os
import signal
from pathlib import Path

import pytest

from torchsparse_ext.checkpoint.folders import STAGING_PREFIX, move_in, staging_folder

OLD = {"config.json": "old", "model-1-of-1.safetensors": "old", "more/a": "old", "notes": "mine"}
NEW = {"config.json": "new", "model.safetensors": "new", "more/b": "new"}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)


def read(folder):
    files = filter(Path.is_file, folder.rglob("*"))
    return {str(path.relative_to(folder)): path.read_text() for path in files}


def replace_with_fault(folder, monkeypatch, move, fault):
    plain, moves = Path.replace, []

    def replace(source, target):
        moves.append(source)
        if len(moves) == move:
            fault()
        return plain(source, target)

    write(folder, OLD)
    monkeypatch.setattr(Path, "replace", replace)
    with staging_folder(folder) as staging:
        write(staging, NEW)
        move_in(staging, folder)


@pytest.mark.parametrize("move", range(1, 7))
def test_an_error_leaves_the_old_files(move, tmp_path, monkeypatch):
    with pytest.raises(OSError):
        replace_with_fault(tmp_path, monkeypatch, move, lambda: os.rmdir(tmp_path))
    assert read(tmp_path) == OLD


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_waits_for_the_new_files(number, tmp_path, monkeypatch):
    default = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
    before = signal.signal(number, default)
    with pytest.raises((KeyboardInterrupt, SystemExit)):
        replace_with_fault(tmp_path, monkeypatch, 3, lambda: signal.raise_signal(number))
    assert signal.signal(number, before) is default
    assert read(tmp_path) == NEW | {"notes": "mine"}


def test_what_a_killed_process_left_is_removed_but_not_what_a_live_one_uses(tmp_path):
    (left := tmp_path / f"{STAGING_PREFIX}killed").mkdir()
    write(left, {"lock": "", "new/model.safetensors": "half"})
    with staging_folder(tmp_path) as first, staging_folder(tmp_path) as second:
        assert first.is_dir() and second.is_dir() and not left.exists()
    assert not os.listdir(tmp_path)
