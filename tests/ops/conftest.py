"""Runs each op test on every backend, and on every instruction set that this processor has."""

import pytest

import torchsparse_ext as tsx
from torchsparse_ext.backends.native import extension

NATIVE = tsx.backend_info()["backends"]["native"]
NO_NATIVE = pytest.param("native", marks=pytest.mark.skip(reason=str(NATIVE["reason"])))
NATIVE_BUILDS = [f"native-{isa}" for isa in NATIVE.get("supported_isas", [])] or [NO_NATIVE]


@pytest.fixture(params=["reference", *NATIVE_BUILDS])
def device(request, monkeypatch):
    """The device for the test's tensors, with the backend under test switched on."""
    name, _, isa = request.param.partition("-")
    if isa:
        monkeypatch.setattr(extension, "chosen_isa", lambda: isa)
    with tsx.use_backend(name):
        yield "cpu"
