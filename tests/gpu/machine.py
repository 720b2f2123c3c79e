"""Where the GPU kernels can run on this machine, as marks."""

from importlib.metadata import version

import pytest
import torch

import torchsparse_ext as tsx

HAS_GPU = torch.cuda.device_count() > 0
TRITON = tsx.backend_info()["backends"]["triton"]
INTERPRETED = TRITON.get("interpreted", False)
TRITON_DEVICE = "cpu" if INTERPRETED else "cuda"


def release(package):
    return tuple(int(number) for number in version(package).split(".")[:2])


def triton_obstacle():
    if INTERPRETED and release("triton") < (3, 7) and release("numpy") >= (2, 4):
        return "the interpreter of Triton 3.6 needs NumPy below 2.4"
    return TRITON["reason"]


needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
needs_triton = pytest.mark.skipif(bool(triton_obstacle()), reason=str(triton_obstacle()))
