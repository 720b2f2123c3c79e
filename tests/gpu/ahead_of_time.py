"""Compiles the Triton kernels for a card that is not there, and reports what came out.

    python -m tests.gpu.ahead_of_time sm_90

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
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from torchsparse_ext.backends.triton.apply_mask import apply_mask
from torchsparse_ext.backends.triton.configs import lookup, table
from torchsparse_ext.backends.triton.fake_quantize import fake_quantize
from torchsparse_ext.backends.triton.masked_matmul import masked_matmul
from torchsparse_ext.backends.triton.masked_outer import masked_outer
from torchsparse_ext.backends.triton.packed_linear import packed_linear
from torchsparse_ext.backends.triton.packed_lookup import packed_lookup
from torchsparse_ext.formats import Encoding, Panels

# Triton's target, the multiprocessors, and the bytes of shared memory that one program may have.
CARDS = {
    "sm_80": (("cuda", 80, 32), 108, 163 << 10),
    "sm_90": (("cuda", 90, 32), 132, 227 << 10),
    "gfx942": (("hip", "gfx942", 64), 304, 64 << 10),
}
SIDE = 4096


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def panels(side=SIDE, dtype=torch.bfloat16, bits=4, group_size=128, symmetric=True):
    layout = Panels(Encoding(side, side, dtype, bits, min(group_size, side), symmetric))
    return layout, meta(layout.offsets["end"], dtype=torch.uint8)


def product(row, dtype=None, side=SIDE, transposed=False, **grid):
    dtype = dtype or {2: torch.bfloat16, 4: torch.float32}[row.itemsize]
    x, weight = meta(row.max_tokens or SIDE, side, dtype=dtype), meta(side, side, dtype=dtype)
    mask, bias = meta(side, side, dtype=torch.bool), meta(side, dtype=dtype)
    if row.kernel == "packed_linear":
        packed_linear(*panels(side, dtype, **grid), x, bias, row)
    elif row.kernel == "masked_outer":
        masked_outer(x, x, mask, row)
    elif transposed:
        masked_matmul(x, weight.T, mask.T, None, row)
    else:
        masked_matmul(x, weight, mask, bias, row)


def quantize(dtype, bits, group_size, symmetric=True, masked=False, cols=4 * SIDE):
    mask = meta(SIDE, cols, dtype=torch.bool) if masked else None
    fake_quantize(meta(SIDE, cols, dtype=dtype), bits, group_size, symmetric, mask)


def first_row(kernel, skipping=False):
    return lookup(kernel, 2, 1, skipping)[0]


def cases(card):
    """Every row of the table and every other kernel; on sm_90, their other branches as well."""
    calls = {f"row {i}": partial(product, row) for i, row in enumerate(table())}
    calls["fake_quantize"] = partial(quantize, torch.bfloat16, 4, 128, masked=True)
    calls["apply_mask"] = lambda: apply_mask(meta(2**32), meta(2**32, dtype=torch.bool))
    calls["decode"] = lambda: packed_lookup(*panels(), None)
    if card != "sm_90":
        return calls
    matmul, packed = first_row("masked_matmul"), first_row("packed_linear")
    indices, scheduled = meta(64, dtype=torch.int64), meta(dtype=torch.int64)
    return calls | {
        "input gradient": partial(product, matmul, torch.float16, transposed=True),
        "int4 asymmetric": partial(product, packed, torch.float16, group_size=32, symmetric=False),
        "int8": partial(product, packed, bits=8, group_size=SIDE),
        "scheduled": partial(quantize, torch.float32, scheduled, 64, symmetric=False),
        "wide groups": partial(quantize, torch.float16, 4, 4 * SIDE, masked=True),
        "lookup": lambda: packed_lookup(*panels(bits=8, symmetric=False), indices),
        "sizes of one": sizes_of_one,
    }


def sizes_of_one():
    """The compiler turns an argument of 1 into a constant, which the interpreter never does."""
    product(first_row("masked_matmul", skipping=True), side=1)
    product(first_row("masked_outer"), side=1)
    product(first_row("packed_linear"), side=1)
    packed_lookup(*panels(side=1), None)
    quantize(torch.float32, 1, 1, cols=1)
    apply_mask(meta(1), meta(1, dtype=torch.bool))


def stand_in_for_the_driver(card):
    """Returns the list to which each launch now adds its compiled kernel, instead of running."""
    target, multiprocessors, shared_bytes = CARDS[card]
    facts = {"multiprocessor_count": multiprocessors, "max_shared_mem": shared_bytes}
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget(*target),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        utils=SimpleNamespace(get_device_properties=lambda device: facts),
    )
    triton.runtime.driver.set_active(driver)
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


def main(card):
    compiled, report = stand_in_for_the_driver(card), {}
    for name, call in cases(card).items():
        compiled.clear()
        call()
        report[name] = [describe(kernel) for kernel in compiled]
    print(json.dumps({"max_shared_bytes": CARDS[card][2], "cases": report}))


if __name__ == "__main__":
    main(sys.argv[1])
