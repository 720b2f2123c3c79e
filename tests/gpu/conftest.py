from contextlib import nullcontext

import pytest
import torch

import torchsparse_ext as tsx
from tests.gpu.machine import IS_MOCK, TRITON_DEVICE
from torchsparse_ext.ops import _gpu_plans


@pytest.fixture(autouse=True)
def automatic_backend(monkeypatch):
    monkeypatch.delenv("TORCHSPARSE_EXT_BACKEND", raising=False)


@pytest.fixture(autouse=True)
def no_earlier_plans():
    """A test may patch the choice of kernels, which a plan would not ask again."""
    _gpu_plans._PLANS.clear()


@pytest.fixture(autouse=True)
def exact_convolutions(monkeypatch):
    """cuDNN would use TF32, and these tests compare float32 results with the CPU's."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture
def device():
    """Where Triton's kernels run, with that backend switched on."""
    with tsx.use_backend("triton"):
        yield TRITON_DEVICE


@pytest.fixture
def quick_backend():
    """A GPU's own kernels; but on the mock the reference, as whole models are slow to interpret."""
    with tsx.use_backend("reference") if IS_MOCK else nullcontext():
        yield
