"""The torchrun example, in processes that are running already."""

import io
import re
import runpy
from contextlib import redirect_stdout
from pathlib import Path

import pytest
import torch

EXAMPLE = Path(__file__).parents[2] / "examples" / "sharded.py"


@pytest.mark.ranks(2, 3)
def test_the_example_stops_on_two_ranks_and_finishes_on_three(world):
    train, folder = runpy.run_path(str(EXAMPLE))["train"], world.folder / "example"
    train.__globals__.update(STEPS=10, WIDTH=16)
    with redirect_stdout(io.StringIO()) as printed:
        if not (folder / "checkpoint").exists():
            train(folder, 4, torch.device("cpu"))
        if world.size == 3:
            train(folder, 10, torch.device("cpu"))
    if world.rank == 0:
        wanted = "Steps 0 to 4 on 2" if world.size == 2 else r"Steps 4 to 10 on 3.*packed.*Accuracy"
        assert re.search(wanted, printed.getvalue(), re.S)
