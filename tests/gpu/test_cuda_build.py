"""What nvcc made of csrc/cuda, and how that build behaves with no driver."""

import re
import shutil
import subprocess
from contextlib import nullcontext

import pytest
import torch

from tests.gpu.machine import HAS_GPU
from torchsparse_ext.backends.native import cuda, extension

needs_nvcc = pytest.mark.skipif(not cuda.is_built(), reason="the extension was built without nvcc")
pytestmark = [pytest.mark.gpu, needs_nvcc]


def cuobjdump(*options):
    program = shutil.which("cuobjdump") or pytest.importorskip("triton").knobs.nvidia.cuobjdump.path
    command = [program, *options, extension.module.__file__]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_it_holds_code_for_ampere_and_hopper_and_ptx_for_later_cards():
    assert {"sm_80", "sm_90"} <= set(re.findall(r"(sm_\d+)\.cubin", cuobjdump("-lelf")))
    assert "sm_90.ptx" in cuobjdump("-lptx")


def test_no_kernel_spills_and_each_leaves_room_for_five_blocks():
    usage = re.findall(r"REG:(\d+) STACK:(\d+) SHARED:(\d+)", cuobjdump("-res-usage"))
    assert usage
    for registers, stack, shared in usage:
        assert int(stack) == 0 and 5 * 256 * int(registers) <= 65536 and 5 * int(shared) <= 99 << 10


def test_it_needs_no_cuda_library_to_load():
    linked = subprocess.check_output(["ldd", extension.module.__file__], text=True)
    assert "libc.so" in linked and "libcuda" not in linked


@pytest.mark.skipif(HAS_GPU, reason="needs a machine with no GPU")
def test_with_no_driver_a_call_raises_and_the_fallback_says_why(monkeypatch):
    with pytest.raises(RuntimeError, match="CUDA failed to select the device"):
        extension.module.cuda.topk_mask(0, 0, 1, 8, 2, False, 0, 0, 0, 1, 0, 0)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    with pytest.warns(UserWarning, match="fallback: CUDA failed.*a driver as new as"):
        assert cuda.why_unavailable.__wrapped__(torch.device("cuda", 0))
