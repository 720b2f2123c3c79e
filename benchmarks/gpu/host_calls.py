"""Prints, as JSON, how long the host takes over one call of each kind of layer on a GPU.

With no GPU, the layers are on a mock device, and Triton compiles for an H100. All of Triton's
Python then runs, down to the driver's function that would queue the kernel. As that is left out,
the peer is an `nn.Linear` on the CPU that is too small to take any time over its arithmetic.
"""

import json
import os
import statistics
import time

os.environ["TRITON_INTERPRET"] = "0"

import torch

import torchsparse_ext as tsx

HAS_GPU = torch.cuda.device_count() > 0
SIDE, CALLS, ROUNDS = 4096, 100, 101
launches = []


def stand_in_for_the_gpu():
    from triton.backends.nvidia import driver as nvidia

    from tests.gpu.mock import cuda, triton_driver  # noqa: F401

    driver = triton_driver.set_mock_driver()
    driver.launcher_cls = nvidia.CudaLauncher
    driver.utils.launch = lambda *args: launches.append(1)
    driver.utils.load_binary = lambda *args: ("module", "function", 0, 0, 1024)
    driver.utils.build_signature_metadata = list
    nvidia.PyKernelArg = dict
    torch.cuda._lazy_init = _lazy_init


def _lazy_init():
    """Cost what torch's does once CUDA is up: Triton asks for the current device through it."""
    torch.cuda.is_initialized()


def layers():
    """Yield a name, a layer of 4,096 x 4,096, and whether it is called with gradients."""
    options = {"bias": False, "device": "cuda", "dtype": torch.bfloat16}
    sparse = tsx.SparseLinear(SIDE, SIDE, sparsity=0.5, **options)
    with tsx.use_backend("reference"):
        quantized = tsx.SparseLinear(SIDE, SIDE, bits=4, **options)
        packed = tsx.PackedLinear.from_dense(quantized)
    yield "PackedLinear, int4", packed, False
    yield "SparseLinear", sparse, False
    yield "SparseLinear, with gradients", sparse, True


def seconds_a_call(layer, x):
    if HAS_GPU:
        torch.cuda.synchronize()  # so that the queue has room for every launch
    start = time.perf_counter()
    for _ in range(CALLS):
        layer(x)
    return (time.perf_counter() - start) / CALLS


def measure(layer, with_gradients):
    x = torch.randn(1, 1, SIDE).to("cuda", torch.bfloat16)
    dense = torch.nn.Linear(*[SIDE if HAS_GPU else 8] * 2, bias=False)
    dense, dense_x = (dense.to(x), x) if HAS_GPU else (dense, torch.randn(1, 1, 8))
    with torch.enable_grad() if with_gradients else torch.inference_mode():
        seconds_a_call(layer, x)  # which compiles
        launches.clear()
        y, count = layer(x), len(launches)
        if HAS_GPU:
            with tsx.use_backend("reference"):
                assert (y - layer(x)).norm() <= 2**-7 * y.norm()
        rounds = [(seconds_a_call(layer, x), seconds_a_call(dense, dense_x)) for _ in range(ROUNDS)]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    return {"ours": ours, "dense": theirs, "launches": None if HAS_GPU else count}


if __name__ == "__main__":
    torch.set_num_threads(1)
    if not HAS_GPU:
        stand_in_for_the_gpu()
    print(json.dumps({name: measure(*case) for name, *case in layers()}))
