"""What the compiler makes of each shipped configuration: all that the interpreter cannot show."""

import json
import os
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from tests.gpu.machine import TRITON
from torchsparse_ext.backends.triton.configs import lookup, table

pytestmark = pytest.mark.skipif(not TRITON["available"], reason=str(TRITON["reason"]))

TENSOR_CORES = {"sm_80": r"mma\.sync.*f16", "sm_90": r"wgmma\.mma_async.*f16", "gfx942": "v_mfma"}
# 16 bytes a thread. A product's loads must also be asynchronous, where the card has such.
WIDE_LOADS = r"ld\.global\.(v4\.b32|v2\.b64)|(buffer|global)_load_dwordx4"
PREFETCHES = r"cp\.async\.cg|(buffer|global)_load_dwordx4"


def on(card):
    return pytest.param(card, marks=pytest.mark.xdist_group(card))  # one worker compiles for it


every_card = pytest.mark.parametrize("card", [on(card) for card in TENSOR_CORES])


@cache
def compiled(card):
    result = subprocess.run(
        [sys.executable, "-m", "tests.gpu.ahead_of_time", card],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def kernels(card, name=None):
    cases = compiled(card)["cases"].items()
    return [(case, k) for case, found in cases for k in found if name in (None, k["name"])]


def uses(kernel, pattern):
    return any(re.search(pattern, opcode) for opcode in kernel["opcodes"])


@every_card
def test_every_kernel_fits_the_card_without_spills(card):
    assert len({kernel["name"] for _, kernel in kernels(card)}) == 8
    for case, kernel in kernels(card):
        assert kernel["spilled_bytes"] == 0, (case, kernel["name"])
        assert kernel["shared_bytes"] <= compiled(card)["max_shared_bytes"], (case, kernel["name"])


@every_card
@pytest.mark.parametrize("index", range(len(table())))
def test_each_row_multiplies_as_it_should(card, index):
    row = table()[index]
    kernel = dict(kernels(card, f"_{row.kernel}"))[f"row {index}"]
    if row.itemsize == 2:
        assert uses(kernel, TENSOR_CORES[card]) and uses(kernel, PREFETCHES)
    else:
        assert not uses(kernel, "[tx]f32"), "float32 is cut down to 10 bits"


@pytest.mark.parametrize("card", [on("sm_90")])
@pytest.mark.parametrize("case", ["input gradient", "int4 asymmetric", "int8", "experts"])
def test_the_other_products_use_tensor_cores(card, case):
    assert uses(compiled(card)["cases"][case][0], TENSOR_CORES[card])


@pytest.mark.parametrize("card", [on("sm_90")])
def test_no_product_reads_registers_while_later_code_runs(card):
    """ptxas before 13.3, which Triton brings, may give those registers to that code."""
    from_registers = [(case, k) for case, k in kernels(card) if k["wgmma_reads_registers"]]
    assert from_registers and any(k["wgmma_stays_in_flight"] for _, k in kernels(card))
    assert not [case for case, kernel in from_registers if kernel["wgmma_stays_in_flight"]]


@pytest.mark.parametrize("card", [on("sm_80"), on("sm_90")])
def test_the_parts_of_a_split_sum_are_published_and_read_past_the_cache(card):
    (one_token,) = lookup("packed_linear", 2, 1, skipping=False)
    (kernel,) = compiled(card)["cases"][f"row {table().index(one_token)}"]
    assert uses(kernel, r"atom\.global\.gpu\.acq_rel\.add\.u32") and uses(kernel, r"ld\.global\.cg")
    assert not any(uses(kernel, r"(atom|red)\..*f(16|32)") for _, kernel in kernels(card))


@every_card
def test_passes_over_a_weight_use_wide_loads(card):
    for case in ("fake_quantize", "apply_mask"):
        (kernel,) = compiled(card)["cases"][case]
        assert uses(kernel, WIDE_LOADS), case


@pytest.mark.parametrize("card", [on("sm_80"), on("sm_90")])
def test_quantization_is_exact(card):
    for case, kernel in kernels(card, "_fake_quantize"):
        assert uses(kernel, r"div\.rn\.f32"), case
        assert not uses(kernel, r"div\.full|approx|ftz"), case
        # ptxas may fuse any multiply and add that do not name their rounding.
        assert not uses(kernel, r"^(mul|add|sub)\.f32"), case
