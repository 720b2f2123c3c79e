"""Compiles the Triton kernels for a card that is not there, and reports what came out.

    python -m tests.gpu.ahead_of_time sm_90 ["row 4" ...]

The kernels' own launchers run, on meta tensors and against a stand-in for the driver, so what is
compiled has exactly the specializations and options of a real launch. It needs a process of its
own, because Triton decides on import whether it interprets.
"""

import json
import re
import subprocess
import sys
import tempfile
from functools import partial

import torch
import triton

from tests.gpu.mock.triton_driver import CARDS, set_driver
from torchsparse_ext.backends.triton.apply_mask import apply_mask
from torchsparse_ext.backends.triton.configs import lookup, table
from torchsparse_ext.backends.triton.fake_quantize import fake_quantize, full_range_fake_quantize
from torchsparse_ext.backends.triton.masked_matmul import masked_matmul
from torchsparse_ext.backends.triton.masked_outer import masked_outer
from torchsparse_ext.backends.triton.packed_linear import packed_linear
from torchsparse_ext.backends.triton.packed_lookup import packed_lookup
from torchsparse_ext.backends.triton.routes import expert_linear
from torchsparse_ext.formats import Encoding, Panels

SIDE = 4096
SQUARE = (SIDE, SIDE)
# Triton compiles the same code for all sizes that 16 does not divide, so 4,104 stands for odd ones.
RAGGED, VOCABULARY = (SIDE + 8, SIDE + 8), (50_257, SIDE)


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def panels(shape=SQUARE, dtype=torch.bfloat16, bits=4, group_size=128, symmetric=True):
    layout = Panels(Encoding(*shape, dtype, bits, min(group_size, shape[1]), symmetric))
    return layout, meta(layout.offsets["end"], dtype=torch.uint8)


def product(row, dtype=None, shape=SQUARE, transposed=False, **grid):
    dtype = dtype or {2: torch.bfloat16, 4: torch.float32}[row.itemsize]
    grad, x = (meta(row.max_tokens or SIDE, side, dtype=dtype) for side in shape)
    weight, mask = meta(*shape, dtype=dtype), meta(*shape, dtype=torch.bool)
    bias = meta(shape[0], dtype=dtype)
    if row.kernel == "packed_linear":
        packed_linear(*panels(shape, dtype, **grid), x, bias, row)
    elif row.kernel == "masked_outer":
        masked_outer(grad, x, mask, row)
    elif transposed:
        masked_matmul(grad, weight.T, mask.T, None, row)
    else:
        masked_matmul(x, weight, mask, bias, row)


def quantize(dtype, bits, group_size, symmetric=True, masked=False, cols=4 * SIDE):
    mask = meta(SIDE, cols, dtype=torch.bool) if masked else None
    fake_quantize(meta(SIDE, cols, dtype=dtype), bits, group_size, symmetric, mask)


def first_row(kernel, skipping=False):
    return lookup(kernel, 2, 1, skipping)[0]


def cases(card):
    """Every row at whole and ragged sizes, and every other kernel; on sm_90, more branches."""
    rows = list(enumerate(table()))
    calls = {f"row {i}": partial(product, row) for i, row in rows}
    if card != "gfx942":  # whose threads have twice the registers
        calls |= {f"ragged row {i}": partial(product, row, shape=RAGGED) for i, row in rows}
    calls["fake_quantize"] = partial(quantize, torch.bfloat16, 4, 128, masked=True)
    calls["apply_mask"] = lambda: apply_mask(meta(2**32), meta(2**32, dtype=torch.bool))
    calls["decode"] = lambda: packed_lookup(*panels(), None)
    if card != "sm_90":
        return calls
    matmul, packed = first_row("masked_matmul"), first_row("packed_linear")
    indices, scheduled = meta(64, dtype=torch.int64), meta(dtype=torch.int64)
    for i, row in rows:
        if row.max_tokens is None and row.automatic:  # the largest tiles
            calls[f"vocabulary row {i}"] = partial(product, row, shape=VOCABULARY)
    return calls | {
        "input gradient": partial(product, matmul, torch.float16, transposed=True),
        "int4 asymmetric": partial(product, packed, torch.float16, group_size=32, symmetric=False),
        "int8": partial(product, packed, bits=8, group_size=SIDE),
        "scheduled": partial(quantize, torch.float32, scheduled, 64, symmetric=False),
        "wide groups": partial(quantize, torch.float16, 4, 4 * SIDE, masked=True),
        "full range": lambda: full_range_fake_quantize(meta(*SQUARE), scheduled, 32, None),
        "ragged groups": partial(quantize, torch.bfloat16, 4, 128, masked=True, cols=RAGGED[1]),
        "ragged decode": lambda: packed_lookup(*panels(RAGGED), None),
        "experts": lambda: expert_linear(*panels(), meta(64, SIDE), indices, 8),
        "lookup": lambda: packed_lookup(*panels(bits=8, symmetric=False), indices),
        "sizes of one": sizes_of_one,
    }


def sizes_of_one():
    """The compiler turns an argument of 1 into a constant, which the interpreter never does."""
    product(first_row("masked_matmul", skipping=True), shape=(1, 1))
    product(first_row("masked_outer"), shape=(1, 1))
    product(first_row("packed_linear"), shape=(1, 1))
    packed_lookup(*panels(shape=(1, 1)), None)
    quantize(torch.float32, 1, 1, cols=1)
    apply_mask(meta(1), meta(1, dtype=torch.bool))


def stand_in_for_the_driver(card):
    """Returns the list to which each launch now adds its compiled kernel, instead of running."""
    set_driver(card)
    compiled, run = [], triton.JITFunction.run

    def only_compile(self, *args, warmup, **options):
        compiled.append(run(self, *args, warmup=True, **options))

    triton.JITFunction.run = only_compile
    return compiled


def cuobjdump(kernel, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def describe(kernel):
    if "amdgcn" in kernel.asm:
        code = kernel.asm["amdgcn"]
        registers = re.search(r"\.vgpr_count:\s+(\d+)", code)[1]
        spilled = re.search(r"\.private_segment_fixed_size:\s+(\d+)", code)[1]
    else:
        code = kernel.asm["ptx"]
        usage = cuobjdump(kernel, "-res-usage")
        registers, spilled = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    return {
        "name": kernel.name,
        "registers": int(registers),
        "spilled_bytes": int(spilled),
        "shared_bytes": kernel.metadata.shared,
        "wgmma_reads_registers": bool(re.search(r"wgmma\.mma_async\S* \{[^}]*\}, \{", code)),
        "wgmma_stays_in_flight": bool(re.search(r"wgmma\.wait_group\S* [1-9]", code)),
        "opcodes": sorted(set(re.findall(r"^\s+(?:@!?%p\d+ )?([a-z][\w.:]+)", code, re.M))),
    }


def main(card, *names):
    compiled, report = stand_in_for_the_driver(card), {}
    for name, call in cases(card).items():
        if names and name not in names:
            continue
        compiled.clear()
        call()
        report[name] = [describe(kernel) for kernel in compiled]
    print(json.dumps({"max_shared_bytes": CARDS[card][2], "cases": report}))


if __name__ == "__main__":
    main(*sys.argv[1:])
