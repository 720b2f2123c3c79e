"""A native routine (chain.cpp) calls the products with its own threads, scratch and activations."""

import os
import shlex
import shutil
import struct
import subprocess
from itertools import pairwise
from pathlib import Path

import pytest
import torch

from tests.ops.weights import random_matrix
from torchsparse_ext.backends.native import extension
from torchsparse_ext.backends.native.cpu import packed
from torchsparse_ext.backends.native.cpu.quantization import native_grid
from torchsparse_ext.formats import BlockSlices, GridParams, PairedSlices, Panels, Slices

CSRC = Path(__file__).parents[2] / "csrc" / "cpu"
SOURCES = ["slices_linear", "panels_linear", "integer_panels", "integer_slices"]
SOURCES += ["integer_slices_token", "epilogue", "fake_quantize", "transpose"]
# As setup.py compiles the baseline build, in all that changes a result.
FLAGS = ["-std=c++17", "-O2", "-ffp-contract=fast", "-fno-strict-aliasing", "-w", "-pthread"]
DEFINES = ["-DTSX_ISA=baseline", "-DTSX_BASE=baseline", "-DTSX_BASELINE"]

# The product, its layout, the weight's grid and the input's grid.
LAYERS = {
    "sparse floats": ("slices", Slices, None, None),
    "sparse codes": ("slices", BlockSlices, (4, 32, False), None),
    "dense codes": ("panels", Panels, (4, 50, False), None),
    "integer 4": ("integer", Panels, (4, 128, True), GridParams(8, False)),
    "integer 8": ("integer", Panels, (8, None, True), GridParams(8, True)),
    "sparse integers": ("pairs", PairedSlices, (4, 256, True), GridParams(8, False)),
}
# For x, the hidden activations and y: whether feature-major, and how much the stride has to spare.
STYLES = {
    "feature-major": [(True, 0)] * 3,
    "feature-major, strided": [(True, 3)] * 3,
    "token-major, strided": [(False, 5)] * 3,
    "feature-major inside": [(False, 0), (True, 0), (False, 0)],
}

pytestmark = pytest.mark.xdist_group("chain")  # so that one worker builds it


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    if not shutil.which(compiler[0]) or extension.FAILURE:
        pytest.skip("needs a C++ compiler, and the extension to compare with")
    path = tmp_path_factory.mktemp("chain") / "chain"
    sources = [Path(__file__).with_name("chain.cpp"), *(CSRC / f"{name}.cpp" for name in SOURCES)]
    subprocess.run([*compiler, *FLAGS, *DEFINES, *sources, "-o", path], check=True)
    return path


def make_layer(name, rows, cols):
    """Return a layer as the blocks that chain.cpp reads, and as the ordinary kernel."""
    product, kind, grid, input_grid = LAYERS[name]
    matrix = random_matrix(rows, cols, grid)
    layout = kind(matrix.encoding)
    data, kernel = layout.pack(matrix), packed.product(layout.key, input_grid, "baseline")
    structs = packed.native_layout(layout.key), native_grid(input_grid or GridParams(8, True))
    blocks = [product.encode(), *map(bytes, structs), data.numpy().tobytes()]
    return blocks, lambda x, bias: kernel(data, x, bias)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(("first", "second"), list(pairwise([*LAYERS, "sparse floats"])))
def test_two_chained_products_equal_the_ordinary_kernels(program, first, second, style):
    up_blocks, up = make_layer(first, 300, 141)
    down_blocks, down = make_layer(second, 52, 300)
    styles, bias = struct.pack("6q", *sum(STYLES[style], ())), torch.randn(300)
    for tokens in (1, 2, 3, 13, 263):
        x = torch.randn(tokens, 141)
        blocks = [*up_blocks, *down_blocks, bias.numpy().tobytes(), styles, x.numpy().tobytes()]
        request = b"".join(struct.pack("q", len(block)) + block for block in blocks)
        result = subprocess.run([program], input=request, capture_output=True)
        assert result.returncode == 0, result.stderr.decode()
        y = torch.frombuffer(bytearray(result.stdout), dtype=torch.float32).view(tokens, 52)
        assert torch.equal(y, down(up(x, bias).relu(), None)), f"with {tokens} tokens"
