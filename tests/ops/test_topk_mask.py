import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.numerics import DTYPES
from torchsparse_ext import ops
from torchsparse_ext.ops._topk_mask import topk_mask_preferring

LONG = 70_001  # past the length at which the CPU kernel starts to sample


def by_sorting(scores, k, dim=None, absolute=False):
    ranked = scores.cpu().double().abs() if absolute else scores.cpu().double()
    if dim is None:
        return by_sorting(ranked.flatten(), k, 0).view(scores.shape)
    order = ranked.argsort(dim=dim, descending=True, stable=True).narrow(dim, 0, k)
    return torch.zeros(scores.shape, dtype=torch.bool).scatter(dim, order, True)


def with_specials(size):
    scores = torch.randn(size)
    specials = torch.tensor([torch.nan, -torch.nan, torch.inf, -torch.inf, 0.0, -0.0, 1e-42])
    scores[torch.randperm(size)[: size // 3]] = specials[torch.arange(size // 3) % len(specials)]
    return scores


DISTRIBUTIONS = {
    "normal": torch.randn,
    "constant": torch.ones,
    "few values": lambda size: torch.randint(-2, 3, (size,)).float(),
    "already pruned": lambda size: torch.randn(size) * (torch.rand(size) < 0.1),
    "ascending": lambda size: torch.arange(size) / size,
    "specials": with_specials,
}


@pytest.mark.parametrize("size", [1, 7, 17, 1000, LONG])
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_whole_tensor_equals_a_stable_sort(device, dtype, distribution, size):
    scores = DISTRIBUTIONS[distribution](size).to(device, dtype)
    for absolute in (False, True):
        for k in {0, 1, size // 10, size // 2, size - 1, size}:
            mask = ops.topk_mask(scores, k, absolute=absolute)
            assert torch.equal(mask.cpu(), by_sorting(scores, k, absolute=absolute))


@pytest.mark.parametrize("shape", [(5, 3), (33, 16), (9, 130), (3, 4, 50), (2, LONG), (0, 8)])
@pytest.mark.parametrize("distribution", ["normal", "few values", "specials"])
def test_along_each_dim(device, distribution, shape):
    scores = DISTRIBUTIONS[distribution](torch.Size(shape).numel()).view(shape).to(device)
    for dim in range(-1, len(shape) - 1):
        k = (shape[dim] + 1) // 3
        assert torch.equal(ops.topk_mask(scores, k, dim=dim).cpu(), by_sorting(scores, k, dim))


def test_ties_follow_the_logical_index_whatever_the_strides(device):
    base = torch.randint(0, 3, (12, 20, 6), device=device).float()
    for scores in (base.permute(2, 0, 1), base[::2, 1:, ::3], base[:1].expand(4, -1, -1)):
        assert torch.equal(ops.topk_mask(scores, 31).cpu(), by_sorting(scores, 31))
        assert torch.equal(ops.topk_mask(scores, 2, dim=1).cpu(), by_sorting(scores, 2, 1))


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_thread_count_changes_nothing(device, set_threads, threads):
    set_threads(threads)
    scores = torch.randn(300_000, device=device).bfloat16()
    assert torch.equal(ops.topk_mask(scores, 99_999).cpu(), by_sorting(scores, 99_999))


@pytest.mark.parametrize("fill", [-9.0, 9.0])
def test_a_sample_that_misleads_still_gives_the_exact_mask(device, fill):
    # Replays the CPU kernel's draws, and puts an extreme value at each of them.
    scores, state = torch.randn(LONG), 0
    draws = int(LONG ** (2 / 3))
    for i in range(draws):
        state = (state * 6364136223846793005 + 1442695040888963407) % 2**64
        scores[i * (LONG // draws) + ((state >> 32) * (LONG // draws) >> 32)] = fill
    mask = ops.topk_mask(scores.to(device), LONG // 2)
    assert torch.equal(mask.cpu(), by_sorting(scores, LONG // 2))


@pytest.mark.parametrize("size", [12, 500, LONG])
def test_preferred_entries_outrank_all_others_even_at_zero(device, size):
    scores = torch.randn(size) * (torch.rand(size) < 0.8)
    prefer = torch.rand(size) < 0.5
    for k in (size // 4, int(prefer.sum()), 3 * size // 4):
        mask = topk_mask_preferring(scores.to(device), k, None, prefer.to(device))
        assert torch.equal(mask.cpu(), by_sorting(scores.double().abs() + 100 * prefer, k))


@settings(
    max_examples=40,
    deadline=None,
    derandomize=True,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(values=st.lists(st.floats(width=32), min_size=1, max_size=150), share=st.floats(0, 1))
def test_any_floats(device, values, share):
    scores, k = torch.tensor(values, device=device), round(share * len(values))
    assert torch.equal(ops.topk_mask(scores, k).cpu(), by_sorting(scores, k))


@pytest.mark.parametrize(("n", "m"), [(2, 4), (1, 2), (4, 8), (2, 3), (5, 16), (7, 32), (4, 4)])
@pytest.mark.parametrize("distribution", ["normal", "few values", "specials"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_nm_mask_keeps_n_of_each_m(device, dtype, distribution, n, m):
    scores = DISTRIBUTIONS[distribution](37 * 29 * m).view(29 * m, 37).to(device, dtype).T
    expected = by_sorting(scores.reshape(-1, m), n, 1, absolute=True).view(scores.shape)
    assert torch.equal(ops.nm_mask(scores, n, m, absolute=True).cpu(), expected)


def test_float64_is_ranked_at_full_precision(monkeypatch):
    monkeypatch.delenv("TORCHSPARSE_EXT_BACKEND", raising=False)
    scores = 1 + torch.arange(5, dtype=torch.float64) * 1e-12
    assert ops.topk_mask(scores, 2).tolist() == [False, False, False, True, True]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ops.topk_mask(torch.ones(4), 5), ValueError, "between 0 and the 4"),
        (lambda: ops.topk_mask(torch.ones(4), -1), ValueError, "found -1"),
        (lambda: ops.topk_mask(torch.ones(4), 1, dim=1), ValueError, "no dim 1"),
        (lambda: ops.topk_mask(torch.arange(4), 1), TypeError, "found int64"),
        (lambda: ops.nm_mask(torch.ones(2, 6), 2, 4), ValueError, "divisible by m=4"),
        (lambda: ops.nm_mask(torch.ones(2, 8), 5, 4), ValueError, "n=5, m=4"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
