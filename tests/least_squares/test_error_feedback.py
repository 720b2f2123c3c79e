import torch

from torchsparse_ext.least_squares import error_feedback as ef


def test_later_inputs_take_the_least_squares_correction_for_a_pruned_one():
    x, weight = torch.randn(200, 6) @ torch.randn(6, 6), torch.randn(6, 3)
    best = torch.linalg.lstsq(x[:, 1:].double(), (x @ weight).double()).solution
    moves, _ = ef.compensation_factors(x.T @ x / len(x))
    ef.compensate_range_(weight, moves, range(1), lambda _, column: 0 * column)
    assert not weight[0].any()
    torch.testing.assert_close(weight[1:].double(), best, rtol=1e-3, atol=1e-3)
