import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torchsparse_ext as tsx

needs_native = pytest.mark.skipif(
    not tsx.backend_info()["backends"]["native"]["available"], reason="needs the C++ extension"
)


def run_python(script, **variables):
    environment = {k: v for k, v in os.environ.items() if not k.startswith("TORCHSPARSE_EXT")}
    command, root = [sys.executable, "-W", "always", "-c", script], Path(__file__).parents[2]
    return subprocess.run(
        command, env=environment | variables, cwd=root, capture_output=True, text=True, check=True
    )


@needs_native
def test_native_is_the_default_and_a_name_overrides_it(monkeypatch):
    monkeypatch.delenv("TORCHSPARSE_EXT_BACKEND", raising=False)
    packed = tsx.PackedLinear.from_dense(tsx.SparseLinear(8, 8, sparsity=0.9))

    def kernel():
        return tsx.report(packed)[""].kernel

    assert (tsx.backend_info()["requested"], kernel()) == (None, "native slices")
    monkeypatch.setenv("TORCHSPARSE_EXT_BACKEND", "reference")
    with pytest.raises(KeyError), tsx.use_backend("native"):
        assert kernel() == "native slices"
        raise KeyError
    assert (tsx.backend_info()["cpu"], kernel()) == ("reference", "reference slices")


@needs_native
def test_a_backend_asked_for_by_name_runs_or_raises():
    with tsx.use_backend("native"), pytest.raises(RuntimeError, match=r"native backend.*float64"):
        tsx.ops.topk_mask(torch.ones(3, dtype=torch.float64), 1)


def test_an_unknown_backend_is_named(monkeypatch):
    with pytest.raises(ValueError, match="unknown backend 'fast'"), tsx.use_backend("fast"):
        pass
    monkeypatch.setenv("TORCHSPARSE_EXT_BACKEND", "fast")
    with pytest.raises(ValueError, match="TORCHSPARSE_EXT_BACKEND: unknown backend"):
        tsx.ops.topk_mask(torch.ones(3), 1)


@needs_native
def test_the_instruction_set_can_be_capped_and_importing_loads_no_extra():
    script = (
        "import json, sys, torchsparse_ext as tsx\n"
        "extras = {'triton', 'transformers', 'pydantic', 'rich'} & set(sys.modules)\n"
        "print(json.dumps([sorted(extras), tsx.backend_info()['backends']['native']['isa']]))"
    )
    assert json.loads(run_python(script, TORCHSPARSE_EXT_ISA="baseline").stdout) == [[], "baseline"]


def test_without_the_extension_the_reference_runs_and_says_so_once():
    script = (
        "import sys; sys.modules['torchsparse_ext._C'] = None\n"
        "import torch, torchsparse_ext as tsx\n"
        "layer, x = tsx.SparseLinear(64, 8, sparsity=0.9, bits=4), torch.randn(3, 64)\n"
        "packed = tsx.PackedLinear.from_dense(layer)\n"
        "torch.testing.assert_close(packed(x), layer(x))\n"
        "print(tsx.report(packed)[''].kernel, tsx.backend_info()['backends']['native']['reason'])"
    )
    result = run_python(script)
    assert result.stdout.startswith("reference slices the C++ extension was not built")
    assert result.stderr.count("UserWarning: torchsparse_ext is on its slow PyTorch fallback") == 1


def test_backend_requests_may_end_in_any_order(monkeypatch):
    monkeypatch.delenv("TORCHSPARSE_EXT_BACKEND", raising=False)
    first, second = tsx.use_backend("reference"), tsx.use_backend("reference")
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    assert tsx.backend_info()["requested"] == "reference"
    second.__exit__(None, None, None)
    assert tsx.backend_info()["requested"] is None


def test_an_unknown_backend_is_refused_at_the_call():
    with pytest.raises(ValueError, match="unknown backend 'fast'"):
        tsx.use_backend("fast")
