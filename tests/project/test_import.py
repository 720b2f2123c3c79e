"""Which modules importing the package loads, and the errors for a missing extra."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import torchsparse_ext as tsx

EXTRAS = {"accelerate", "lightning", "matplotlib", "modelscope", "transformers", "triton", "typer"}
SLOW = {
    "onnx",
    "peft",
    "pydantic",
    "rich",
    "sympy",
    "torch._dynamo",
    "torch.onnx",
    "yaml",
}

SCRIPT = f"""
import contextlib, io, json, sys, torch
before = set(sys.modules)
import torchsparse_ext
registered = hasattr(torch.ops.torchsparse_ext, "packed_lookup")
from torchsparse_ext import *
found = {{"registered": registered, "cuda": torch.cuda.is_initialized()}}
found["modules"] = list(sys.modules.keys() - before)

sys.modules.update(dict.fromkeys({EXTRAS}))  # as if they were not installed
from torchsparse_ext.cli import main
with contextlib.redirect_stderr(io.StringIO()) as said:
    found["cli"] = main(["info"]), said.getvalue()
try:
    from torchsparse_ext import plots
except ImportError as error:
    found["plots"] = str(error)

del sys.modules["typer"], sys.modules["transformers"]
import transformers
transformers.__version__ = "5.0.0"
try:
    import torchsparse_ext.integrations.transformers
except ImportError as error:
    found["old"] = str(error)
with contextlib.redirect_stderr(io.StringIO()) as said:
    found["old cli"] = main(["compress", "model", "--out", "folder"]), said.getvalue()
print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def found():
    root = Path(__file__).parents[2]
    return json.loads(subprocess.check_output([sys.executable, "-c", SCRIPT], cwd=root))


def test_importing_registers_the_ops_and_no_name_brings_an_extra(found):
    assert found["registered"] and "torchsparse_ext.compressor" in found["modules"]
    assert not (EXTRAS | SLOW) & set(found["modules"]) and not found["cuda"]


def test_a_missing_extra_gets_its_remedy(found):
    remedy = "run pip install '.[cli]' in a clone of torchsparse_ext"
    assert found["cli"] == [1, f"torchsparse-ext: error: this command needs typer; {remedy}.\n"]
    assert "pip install '.[plots]' in a clone" in found["plots"]


def test_an_old_transformers_is_refused_by_name(found):
    assert "needs transformers 5.17 or later, found 5.0.0" in found["old"]
    status, line = found["old cli"]
    assert status == 1 and "needs newer transformers; run pip install" in line


def test_every_public_name_is_there_and_listed():
    assert all(getattr(tsx, name).__name__.endswith(name) for name in tsx.__all__)
    assert set(tsx.__all__) <= set(dir(tsx))
    assert not hasattr(tsx, "nothing")
