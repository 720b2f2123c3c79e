"""A layout defined outside the package goes through compress, pack, save and load."""

import copy
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchsparse_ext as tsx
from tests.numerics import assert_outputs_close
from tests.ops.weights import random_matrix
from torchsparse_ext.backends.native.cpu import fast_path
from torchsparse_ext.formats import KernelLayout, Matrix, Slices, choose_layout, parse_layout
from torchsparse_ext.formats.layouts.base import LAYOUTS


class Columns(KernelLayout):
    """Floats column by column. It has only what every layout must have."""

    name = "columns"

    @classmethod
    def cost(cls, workload, to_beat):
        encoding = workload.matrix.encoding
        return 0 if encoding.bits is None and encoding.rows == 24 else math.inf

    def pack(self, matrix):
        return matrix.decode().T.contiguous().view(torch.uint8).flatten()

    def unpack(self, data):
        return Matrix.of_floats(data.view(self.encoding.dtype).view(-1, self.encoding.rows).T)


class FastColumns(Columns):
    """The same with a product of its own, which counts its calls."""

    name = "fast columns"
    calls = 0

    def linear(self, data, x, bias):
        FastColumns.calls += 1
        return F.linear(x, data.view(self.encoding.dtype).view(-1, self.encoding.rows).T, bias)


def forget_keys():
    parse_layout.cache_clear()
    fast_path._prepare.cache_clear()


@pytest.fixture
def register(monkeypatch):
    """Registers layouts until the test ends."""
    before = set(LAYOUTS)
    monkeypatch.delenv("TORCHSPARSE_EXT_BACKEND", raising=False)
    yield LAYOUTS.register
    for name in set(LAYOUTS) - before:
        del LAYOUTS[name]
    forget_keys()


def build():
    return nn.Sequential(nn.Linear(40, 24), nn.ReLU(), nn.Linear(24, 8)).eval()


def packed_and_expected(x, *rules):
    compressor = tsx.compress(build(), [tsx.Prune(nn.Linear, 0.8), *rules])
    expected = compressor.model(x).detach()
    return compressor.pack(), expected


@pytest.mark.parametrize(("kind", "backend"), [(Columns, "reference"), (FastColumns, "native")])
def test_it_is_chosen_and_survives_saving_and_copying(register, tmp_path, kind, backend):
    register(kind)
    x = torch.randn(3, 5, 40)
    packed, expected = packed_and_expected(x)
    tsx.save(packed, tmp_path / "file")
    loaded = tsx.load(build(), tmp_path / "file")
    for model in (packed, loaded, copy.deepcopy(packed), pickle.loads(pickle.dumps(packed))):
        report = tsx.report(model)
        assert report["0"].kernel == f"{backend} {kind.name}"
        assert report["2"].kernel.endswith("slices")
        note = report["0"].note  # nothing is claimed of the speed of a layout's own product
        assert "decoded on every call" in note if kind is Columns else note is None
        assert_outputs_close(model(x), expected)
        with torch.no_grad():
            assert_outputs_close(model(x), expected)


@pytest.mark.parametrize("rules", [[], [tsx.QuantizeActivations("0")]], ids=["float", "quantized"])
def test_its_own_product_runs_on_every_path_but_the_reference(register, monkeypatch, rules):
    register(FastColumns)
    x = torch.randn(3, 40)
    model, expected = packed_and_expected(x, *rules)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    paths = [
        (model, torch.no_grad, 1),  # the fast path
        (model, torch.enable_grad, 1),  # the op
        (compiled, torch.no_grad, 1),
        (model, lambda: tsx.use_backend("reference"), 0),
    ]
    for run, context, calls in paths:
        monkeypatch.setattr(FastColumns, "calls", 0)
        with context():
            assert_outputs_close(run(x), expected)
        assert FastColumns.calls == calls


def test_without_it_a_file_loads_and_an_exported_program_says_what_is_missing(register, tmp_path):
    register(Columns)
    x = torch.randn(3, 40)
    packed, expected = packed_and_expected(x)
    tsx.save(packed, tmp_path / "file")
    program = torch.export.export(packed, (x,)).module()
    assert_outputs_close(program(x), expected)
    del LAYOUTS["columns"]
    forget_keys()
    assert_outputs_close(tsx.load(build(), tmp_path / "file")(x), expected)
    with pytest.raises(ValueError, match=r"unknown layout 'columns'.*import the code that regis"):
        program(x)


def test_an_unregistered_subclass_cannot_pass_for_its_base():
    class Inheriting(Slices):
        pass

    with pytest.raises(ValueError, match="layout Inheriting is not registered"):
        Inheriting(random_matrix(8, 8, None).encoding)


def test_a_subclass_does_not_inherit_kernels_that_would_misread_its_bytes(register):
    @register
    class Reversed(Slices):
        name = "zzz reversed"  # it costs what Slices does, and a tie goes to the last name

        def pack(self, matrix):
            return super().pack(matrix).flip(0)

        def unpack(self, data):
            return super().unpack(data.flip(0))

    x = torch.randn(3, 40)
    model, expected = packed_and_expected(x)
    assert tsx.report(model)["0"].kernel == "reference zzz reversed"
    with torch.no_grad():
        assert_outputs_close(model(x), expected)


def test_a_layout_that_does_not_apply_changes_no_choice(register):
    matrices = [random_matrix(24, 64, (4, 32, True), density=share) for share in (0.05, 0.9)]
    register(Columns)
    assert [choose_layout(m, m.count_nonzero()).name for m in matrices] == ["slices", "panels"]
