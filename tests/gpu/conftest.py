import pytest

import torchsparse_ext as tsx
from tests.gpu.machine import TRITON_DEVICE


@pytest.fixture(autouse=True)
def automatic_backend(monkeypatch):
    monkeypatch.delenv("TORCHSPARSE_EXT_BACKEND", raising=False)


@pytest.fixture
def device():
    """Where Triton's kernels run, with that backend switched on."""
    with tsx.use_backend("triton"):
        yield TRITON_DEVICE
