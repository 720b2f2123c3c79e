"""Each block type, decoded by the `gguf` package."""

import gguf
import pytest
import torch
from torch import nn

import torchsparse_ext as tsx
from torchsparse_ext.exporting.gguf.blocks import BLOCK_TYPES, choose_block_type

from .decoders import GRIDS

# The type for groups of 32 to 128, and for groups of 256 or a row.
TYPES = {
    "int1": ("Q4_0", "TQ2_0"),
    "int2": ("Q4_0", "TQ2_0"),
    "int3": ("Q4_0", "Q3_K"),
    "int4": ("Q4_0", "Q4_0"),
    "int5": ("Q5_0", "Q5_0"),
    "int6": ("Q8_0", "Q6_K"),
    "int7": ("Q8_0", "Q8_0"),
    "int8": ("Q8_0", "Q8_0"),
    "asymmetric2": ("Q4_0", "Q2_K"),
    "asymmetric3": ("Q4_0", "Q4_0"),
    "asymmetric4": ("Q5_0", "Q4_K"),
    "asymmetric5": ("Q8_0", "Q5_K"),
    "asymmetric6": ("Q8_0", "Q8_0"),
    "asymmetric7": ("Q8_0", "Q8_0"),
    "full_range2": ("Q4_0", "Q2_K"),
    "full_range3": ("Q4_0", "Q3_K"),
    "full_range4": ("Q4_0", "Q4_0"),
    "full_range8": ("Q8_0", "Q8_0"),
}


def matrix_of(weight, sparsity=0.0, **options):
    model = nn.Sequential(nn.Linear(*weight.shape[::-1], bias=False))
    model[0].weight.data = weight
    rules = [tsx.Quantize("0", **options), *[tsx.Prune("0", sparsity)] * (sparsity > 0)]
    return tsx.compress(model, rules).pack()[0].packed_weight.matrix().dense()


def assert_exact(matrix):
    block_type = choose_block_type(matrix)
    kind = gguf.GGMLQuantizationType[block_type.name]
    decoded = gguf.quants.dequantize(block_type.pack(matrix).numpy(), kind)
    assert torch.equal(torch.from_numpy(decoded), matrix.decode())
    return block_type.name


@pytest.mark.parametrize("grid", TYPES)
def test_every_grid_decodes_exactly_from_the_smallest_type(grid):
    # From all below zero to all above, for every zero point; and a row of zeros.
    weight = torch.randn(21, 512) + torch.linspace(-4, 4, 21)[:, None]
    weight[3] = 0
    for group_size, sparsity in ((32, 0), (96, 0.6), (256, 0), (None, 0.6)):
        matrix = matrix_of(weight.clone(), sparsity, group_size=group_size, **GRIDS[grid])
        assert assert_exact(matrix) == TYPES[grid][group_size in (256, None)]


def test_the_cases_reach_every_type_and_the_types_are_in_order_of_size():
    assert {name for pair in TYPES.values() for name in pair} == {t.name for t in BLOCK_TYPES}
    sizes = [gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[t.name]] for t in BLOCK_TYPES]
    assert [count for count, _ in sizes] == [t.size for t in BLOCK_TYPES]
    assert (costs := [nbytes / count for count, nbytes in sizes]) == sorted(costs)


@pytest.mark.parametrize(
    ("cols", "factor", "options", "message"),
    [
        (48, 1, {"bits": 4, "group_size": None}, "multiple of 32 columns, found 48; exclude"),
        (64, 1, {"bits": 4, "group_size": 16}, "groups of 16; .*group_size=32, grid='full_range'"),
        (96, 1, {"bits": 4, "group_size": 48}, "groups of 48"),
        (64, 1, {"bits": 8, "symmetric": False}, "no type for asymmetric 8-bit .*symmetric=True"),
        (64, 1e-7, {"bits": 4}, "float16 scales, which cannot hold the scale .* of its row 0"),
        (64, 1e7, {"bits": 4}, "float16 scales"),
    ],
)
def test_what_no_type_holds_is_refused(cols, factor, options, message):
    with pytest.raises(ValueError, match=message):
        choose_block_type(matrix_of(torch.randn(8, cols) * factor, **options))


def test_a_group_of_zeros_may_have_a_scale_that_float16_lacks():
    matrix = matrix_of(torch.randn(8, 64), bits=4, group_size=32)
    matrix.values[2, :32], matrix.scales[2, 0] = 8, 1e30
    assert assert_exact(matrix) == "Q4_0"
