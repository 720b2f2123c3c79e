"""The choice between cuBLAS and cuSPARSELt, with the latter and the clock replaced."""

from types import SimpleNamespace

import pytest
import torch

from tests.numerics import assert_product_close
from torchsparse_ext import ops
from torchsparse_ext.backends.native import semi_structured
from torchsparse_ext.formats import Matrix, Plain


@pytest.fixture
def library(monkeypatch):
    """Has cuSPARSELt's demands on its operands, and counts its calls."""
    state = SimpleNamespace(seconds=0.5, factor=1, present=True, may_wait=True, calls=0, copies=0)

    def compress(weight):
        state.copies += 1
        return weight.clone()

    def multiply(compressed, dense, *, bias, transpose_result):
        assert dense.shape[1] % 8 == 0 and dense.T.is_contiguous() and transpose_result
        if state.factor is None:
            raise RuntimeError("operation not supported")
        state.calls += 1
        return state.factor * torch.nn.functional.linear(dense.T, compressed, bias)

    def seconds(call, device):
        before = state.calls
        call()
        return state.seconds if state.calls > before else 1

    monkeypatch.setattr(torch, "_cslt_compress", compress)
    monkeypatch.setattr(torch, "_cslt_sparse_mm", multiply)
    monkeypatch.setattr(semi_structured, "_seconds", seconds)
    monkeypatch.setattr(semi_structured, "_is_present", lambda: state.present)
    monkeypatch.setattr(semi_structured, "_may_synchronize", lambda device: state.may_wait)
    monkeypatch.setattr(semi_structured, "TRIED_FROM", 10 * 32 * 48)
    return state


class Layer:
    def __init__(self, library, kept=2, dtype=torch.bfloat16):
        weight = torch.randn(32, 48).to(dtype)
        self.library, self.weight = library, weight * ops.nm_mask(weight, kept, 4)
        matrix = Matrix.of_floats(self.weight)
        self.layout = Plain(matrix.encoding)
        self.data = self.layout.pack(matrix)

    def goes_sparse(self, tokens):
        """Whether a second call, after any trial, runs in the library. Both must be right."""
        x, bias = (torch.randn(shape).to(self.weight.dtype) for shape in ((1, tokens, 48), (32,)))
        for _ in range(2):
            before = self.library.calls
            y = semi_structured.linear(self.layout, self.data, x, bias)
            assert y.shape == (1, tokens, 32) and y.is_contiguous()
            assert_product_close(y[0], x[0], self.weight.T, bias)
        return self.library.calls == before + 1


def test_each_size_goes_where_it_is_faster_with_one_copy(library):
    layer = Layer(library)
    assert not layer.goes_sparse(9) and library.copies == 0
    assert layer.goes_sparse(61) and layer.goes_sparse(64)
    library.seconds = 0.99
    assert not layer.goes_sparse(20) and layer.goes_sparse(40)
    assert library.copies == 1


@pytest.mark.parametrize(
    "state",
    [{"seconds": 2}, {"factor": 1.1}, {"factor": None}, {"present": False}, {"may_wait": False}],
    ids=["slower", "wrong", "failing", "absent", "in a graph"],
)
def test_otherwise_cublas_runs_and_no_copy_is_kept(library, state):
    vars(library).update(state)
    layer = Layer(library)
    assert not layer.goes_sparse(64)
    trials = semi_structured._TRIALS.get(layer.data)
    assert trials is None or trials.compressed is None


@pytest.mark.parametrize("options", [{"kept": 3}, {"dtype": torch.float32}], ids=str)
def test_other_weights_are_never_compressed(library, options):
    assert not Layer(library, **options).goes_sparse(64) and library.copies == 0


def test_a_deterministic_run_holds_no_race(library, monkeypatch):
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert not Layer(library).goes_sparse(64) and library.copies == 0


@pytest.mark.parametrize("name", ["_cslt_compress", "_cslt_sparse_mm"])
def test_without_a_private_name_of_torch_the_library_counts_as_absent(monkeypatch, name):
    monkeypatch.setattr(torch.backends.cusparselt, "is_available", lambda: True)
    assert semi_structured._is_present.__wrapped__()
    monkeypatch.delattr(torch, name)
    assert not semi_structured._is_present.__wrapped__()
