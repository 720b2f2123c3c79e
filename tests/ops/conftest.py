"""Runs each op test on every backend, instruction set and device that this machine has."""

import pytest

import torchsparse_ext as tsx
from tests.gpu.machine import INTERPRETED, TRITON_DEVICE, needs_gpu, needs_triton
from torchsparse_ext.backends.native import extension
from torchsparse_ext.formats import Panels, Plain

NATIVE = tsx.backend_info()["backends"]["native"]
NO_NATIVE = pytest.param("native", marks=pytest.mark.skip(reason=str(NATIVE["reason"])))
NATIVE_BUILDS = [f"native-{isa}" for isa in NATIVE.get("supported_isas", [])] or [NO_NATIVE]
# These differ from their base in the integer kernels alone.
DOT_BUILDS = ["native-avxvnni", "native-avx512vnni", "native-amx", "native-neondot"]
# "cuda" is what a user gets there: the CUDA kernels, and Triton or cuBLAS as the table says.
GPU_BACKENDS = [
    pytest.param("triton", marks=[pytest.mark.gpu, needs_triton]),
    pytest.param("cuda", marks=[pytest.mark.gpu, needs_gpu]),
]
TRITON_FILES = {"test_fake_quantize.py", "test_masked_matmul.py", "test_packed_linear.py"}
GPU_FILES = {"triton": TRITON_FILES, "cuda": TRITON_FILES | {"test_topk_mask.py"}}


@pytest.fixture(params=["reference", *NATIVE_BUILDS, *GPU_BACKENDS])
def device(request, monkeypatch):
    """The device for the test's tensors, with the backend under test switched on."""
    name, _, isa = request.param.partition("-")
    if isa:
        monkeypatch.setattr(extension, "chosen_isa", lambda: isa)
    with tsx.use_backend("native" if name == "cuda" else name):
        yield {"triton": TRITON_DEVICE, "cuda": "cuda"}.get(name, "cpu")


def is_left_out(item):
    """Sparse layouts are for the CPU alone, and the interpreter has time only for small weights."""
    params = getattr(getattr(item, "callspec", None), "params", {})
    backend = params.get("device")
    if backend in DOT_BUILDS:
        return item.path.name != "test_rounded_linear.py"
    if backend not in GPU_FILES:
        return False
    layout = params["case"][0] if "case" in params else params.get("kind")
    if layout not in (None, Panels, Plain) or item.path.name not in GPU_FILES[backend]:
        return True
    is_large = params.get("rows", 0) > 100 or item.originalname == "test_every_width_of_token_block"
    return backend == "triton" and INTERPRETED and is_large


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if not is_left_out(item)]
