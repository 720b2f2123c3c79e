"""Where the GPU kernels can run on this machine, as marks."""

from importlib.metadata import version

import pytest
import torch

import torchsparse_ext as tsx
from tests.gpu.mock import devices

IS_MOCK = devices.installed == "cuda"
HAS_GPU = torch.cuda.device_count() > 0 and not IS_MOCK
TRITON = tsx.backend_info()["backends"]["triton"]
INTERPRETED = TRITON.get("interpreted", False)
TRITON_DEVICE = "cpu" if INTERPRETED and not IS_MOCK else "cuda"


def release(package):
    return tuple(int(number) for number in version(package).split(".")[:2])


def triton_obstacle():
    if INTERPRETED and release("triton") < (3, 7) and release("numpy") >= (2, 4):
        return "the interpreter of Triton 3.6 needs NumPy below 2.4"
    return TRITON["reason"]


needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
needs_cuda = pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a GPU, or the mock")
needs_two_gpus = pytest.mark.skipif(
    torch.cuda.device_count() < 2, reason="needs two GPUs, or the mock"
)
needs_mps = pytest.mark.skipif(
    devices.installed != "mps" and not torch.backends.mps.is_available(),
    reason="needs one of Apple's GPUs, or the mock",
)
needs_triton = pytest.mark.skipif(bool(triton_obstacle()), reason=str(triton_obstacle()))
