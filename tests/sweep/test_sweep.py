"""The quick part of `make sweep`: the common architectures, and the unusual ones."""

import pytest

import torchsparse_ext as tsx
from tests.sweep.table import ARCHITECTURES, PAGE, row
from tests.sweep.trial import SAME, SENSITIVE, try_architecture


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_an_architecture_is_packed_and_keeps_its_outputs_at_every_stage(kind):
    trial = try_architecture(kind)
    assert trial.outcome in (SAME, SENSITIVE) and trial.packed >= 0.95, trial
    if tsx.backend_info()["cpu"] == "native":
        line = " | ".join(row(kind, trial))
        assert line in PAGE.read_text(encoding="utf-8"), "run python -m tests.sweep.table"
