"""Which kernel runs, and what is said when none can."""

import gc
import weakref

import pytest
import torch

from tests.backends.test_backends import run_python
from tests.gpu.machine import TRITON_DEVICE, needs_triton
from tests.gpu.masks import in_blocks
from torchsparse_ext.backends.memo import Memo
from torchsparse_ext.backends.triton import configs
from torchsparse_ext.backends.triton.configs import Config

pytest.importorskip("triton")
from torchsparse_ext.backends.triton import live_share, routes

pytestmark = [pytest.mark.gpu, needs_triton]

FEW = Config("masked_matmul", 2, 16, 16, 64, 64, 4, 3)
MANY = Config("masked_matmul", 2, None, 64, 64, 64, 4, 3, automatic=False)
COARSE = Config("masked_matmul", 2, None, 64, 128, 128, 4, 3, max_live=0.6)
FINE = Config("masked_matmul", 2, None, 64, 64, 64, 4, 3, max_live=0.3)
FLOAT32 = Config("masked_matmul", 4, None, 16, 64, 32, 4, 3)


@pytest.fixture
def small_table(monkeypatch):
    monkeypatch.setattr(configs, "table", lambda: (FEW, MANY, COARSE, FINE, FLOAT32))
    monkeypatch.setattr(routes, "lookup", configs.lookup.__wrapped__)


def choice(tokens, mask, dtype=torch.bfloat16):
    return routes.choose("masked_matmul", torch.empty(tokens, 1, dtype=dtype), mask)


def full():
    return in_blocks([[1]], TRITON_DEVICE)


def test_many_tokens_go_to_cublas(small_table):
    assert [choice(tokens, full()) for tokens in (1, 16, 17, 10**6)] == [FEW, FEW, None, None]


def test_by_name_nothing_goes_to_cublas(small_table, device):
    assert choice(10**6, full()) == MANY


def test_tiles_are_skipped_where_enough_are_empty_and_the_product_is_large(small_table):
    half = in_blocks([[1, 0], [0, 1]], TRITON_DEVICE)
    scattered = in_blocks(torch.eye(4)[[0, 2, 1, 3]], TRITON_DEVICE, side=64)
    most = in_blocks([[1, 1], [0, 1]], TRITON_DEVICE)
    assert [choice(10**6, mask) for mask in (half, scattered, most)] == [COARSE, FINE, None]
    assert choice(100, half) is None


def test_tf32_is_left_to_cublas(small_table):
    assert choice(1, full(), torch.float32) == FLOAT32
    torch.set_float32_matmul_precision("high")
    try:
        assert choice(1, full(), torch.float32) is None
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("kernel", ["masked_matmul", "masked_outer", "packed_linear"])
@pytest.mark.parametrize("itemsize", [2, 4])
def test_the_shipped_table_has_one_row_for_any_size(kernel, itemsize):
    for tokens in (0, 1, 16, 17, 64, 129, 10**9):
        assert len(configs.lookup(kernel, itemsize, tokens, skipping=False)) == 1


def test_a_mask_is_read_back_once_until_it_is_written_to(monkeypatch):
    counted, find_live = [], live_share.find_live
    monkeypatch.setattr(
        live_share, "find_live", lambda *args: counted.append(1) or find_live(*args)
    )
    mask = in_blocks([[1, 1], [0, 0]], TRITON_DEVICE, side=64)
    assert (live_share.live_share(mask, (64, 128)), live_share.live_share(mask.T, (64, 128))) == (
        0.5,
        1,
    )
    assert len(counted) == 1

    mask[0:64, 0:64] = False
    as_compiled_graphs_see_it = mask.data  # a view with a count of writes of its own
    for view in (mask, as_compiled_graphs_see_it, mask):
        assert live_share.live_share(view, (64, 64)) == 0.25
    assert len(counted) == 2


def test_a_capture_takes_the_route_of_its_warm_up_though_the_mask_has_changed(monkeypatch):
    mask, unseen = (in_blocks([[1, 0], [0, 0]], TRITON_DEVICE, side=64) for _ in range(2))
    assert live_share.live_share(mask, (64, 64)) == 0.25
    mask[:64, 64:] = True
    with monkeypatch.context() as capture:
        capture.setattr(live_share, "_is_capturing", lambda mask: True)
        capture.setattr(live_share, "find_live", None)
        assert [live_share.live_share(m, (64, 64)) for m in (mask, unseen)] == [0.25, 1]
    assert live_share.live_share(mask, (64, 64)) == 0.5


def test_without_a_version_counter_a_write_only_goes_unnoticed(monkeypatch):
    memo, tensor = Memo(), torch.ones(4)
    memo.set(tensor, "seen")
    assert memo.get(tensor.add_(1)) is None
    monkeypatch.setattr("torchsparse_ext.backends.memo.SEES_WRITES", False)
    monkeypatch.setattr(torch.Tensor, "_version", property(), raising=False)  # unreadable
    assert memo.set(tensor, "seen") == memo.get(tensor.add_(1))


def test_a_fact_is_freed_with_its_tensor():
    memo, tensor = Memo(), torch.ones(4)
    fact = weakref.ref(memo.set(tensor, torch.zeros(1)))
    assert memo.get(tensor.view(4)) is fact() is not None
    del tensor
    gc.collect()
    assert fact() is None


@pytest.mark.parametrize(
    ("prelude", "interpret", "remedy"),
    [
        ("", "0", "TRITON_INTERPRET=1"),
        ("import sys; sys.modules['triton'] = None", "0", "[triton]"),
        ("import triton; triton.__version__ = '3.5.1'", "1", "3.5.1 is older than 3.6; upgrade"),
        ("import sys; sys.modules['triton.runtime'] = None", "1", "Triton failed to load"),
    ],
)
def test_asking_for_triton_where_it_cannot_run_names_the_remedy(prelude, interpret, remedy):
    script = (
        f"{prelude}\nimport torchsparse_ext as tsx\n"
        "try:\n    tsx.use_backend('triton').__enter__()\n"
        "except RuntimeError as error:\n    print(error)"
    )
    assert remedy in run_python(script, TRITON_INTERPRET=interpret, CUDA_VISIBLE_DEVICES="").stdout
