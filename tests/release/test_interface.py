"""A program written against a release keeps working: its names, arguments and flags stay."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.release import interface
from tests.release.test_files import VERSIONS

POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
VARIADIC = ("VAR_POSITIONAL", "VAR_KEYWORD")


@pytest.fixture(scope="module", params=VERSIONS, ids=lambda folder: folder.name)
def released(request):
    return json.loads((request.param / "interface.json").read_bytes())


def accepts_the_calls_of(old, new):
    """Return whether every call that fits the parameters `old` means the same under `new`."""
    if old is None:
        return True
    positional = [[p for p in side if p[1] in POSITIONAL] for side in (old, new)]
    by_name = {name: (kind, default) for name, kind, default in new}
    for name, kind, default in old:
        if kind in VARIADIC:
            if kind not in (p[1] for p in new):
                return False
        elif name not in by_name or default not in (None, by_name[name][1]):
            return False
    added = [p for p in new if p[1] not in VARIADIC and p[0] not in (q[0] for q in old)]
    return all(default is not None for _, _, default in added) and (
        [p[:2] for p in positional[0]] == [p[:2] for p in positional[1][: len(positional[0])]]
    )


def test_every_released_call_still_fits(released):
    now = interface.signatures()
    broken = {
        name: now.get(name, "gone")
        for name, old in released["signatures"].items()
        if name not in now or not accepts_the_calls_of(old, now[name])
    }
    assert not broken


@pytest.mark.parametrize(
    ("new", "fits"),
    [
        (lambda a, b=1, *, c=2, d=3: 0, True),
        (lambda a, b=1, c=2: 0, True),
        (lambda a, b=5, *, c=2: 0, False),
        (lambda a, *, b=1, c=2: 0, False),
        (lambda a, b=1, *, c=2, d: 0, False),
        (lambda x, b=1, *, c=2: 0, False),
        (lambda a, b=1: 0, False),
    ],
)
def test_a_signature_may_only_gain_optional_parameters(new, fits):
    old = interface.parameters_of(lambda a, b=1, *, c=2: 0)
    assert accepts_the_calls_of(old, interface.parameters_of(new)) == fits


def test_reports_keep_their_fields(released):
    assert set(released["report_fields"]) <= set(interface.report_fields())


def test_every_released_flag_is_taken_as_before(released):
    for verb, old in released["flags"].items():
        now = interface.flags()[verb]
        assert old.items() <= now.items()
        assert not [flag for flag in now.keys() - old.keys() if now[flag]["required"]]


def test_ops_keep_their_schemas(released):
    """Exported programs call them by name."""
    assert interface.op_schemas(released["ops"]) == released["ops"]


def test_every_name_that_a_pickle_holds_is_found_in_a_new_process(released):
    """Each is looked up as pickle does, with nothing imported beforehand."""
    script = (
        "import io, pickle, sys\n"
        "for name in sys.argv[1:]: pickle.Unpickler(io.BytesIO()).find_class(*name.split(':'))"
    )
    command = [sys.executable, "-c", script, *released["pickled_names"][::-1]]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2])
