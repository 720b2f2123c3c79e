import os
import resource
import sys
from pathlib import Path

import pytest
import torch

import torchsparse_ext as tsx
from torchsparse_ext.utils import paging
from torchsparse_ext.utils.paging import paged

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's /proc")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.bool])
def test_a_paged_tensor_has_the_same_values_and_strides(tmp_path, dtype):
    tensor = torch.randn(64, 32, 16, 16).to(dtype).permute(2, 0, 3, 1)
    assert paged(tensor) is tensor
    with paging.paging(tmp_path) as pager:
        copy, small = paged(tensor), torch.ones(3)
        assert pager.holds(copy) and paged(copy) is copy and paged(small) is small
    assert torch.equal(copy, tensor) and copy.stride() == tensor.stride()
    assert not os.listdir(tmp_path)


@linux_only
def test_dropping_pages_frees_memory_and_keeps_what_was_written(tmp_path):
    with paging.paging(tmp_path) as pager, paging.resident():
        tensor = pager.page(torch.zeros(1 << 22)).add_(3)
        before = paging._resident_nbytes()
        pager.release_memory()
        assert before - paging._resident_nbytes() > 0.9 * tensor.nbytes
        assert tensor.unique().tolist() == [3]
        del tensor
        assert str(tmp_path) not in Path("/proc/self/maps").read_text()


def test_what_autograd_saves_is_paged_and_gradients_stay(tmp_path):
    x = torch.randn(1 << 17, requires_grad=True)
    with paging.paging(tmp_path) as pager:
        y = (2 * x).sin()
        assert pager.holds(y.grad_fn._saved_self)
        y.sum().backward()
    assert torch.equal(x.grad, 2 * (2 * x.detach()).cos())


@linux_only
def test_a_full_disk_is_an_error_that_names_the_folder(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with paging.paging(tmp_path), pytest.raises(OSError, match="cannot hold the model's temporary"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 18, limits[1]))
        try:
            paged(torch.zeros(1 << 18))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not os.listdir(tmp_path)


def test_a_paged_copy_is_converted_in_pieces_and_is_never_the_tensor_itself(tmp_path, monkeypatch):
    monkeypatch.setattr(paging, "_PIECE_VALUES", 1000)
    tensor = torch.randn(512, 301).bfloat16().T
    with paging.paging(tmp_path) as pager:
        wide = paging.paged_copy(tensor, torch.float32)
        again = paging.paged_copy(wide).zero_()
        assert pager.holds(wide) and pager.holds(again)
    assert torch.equal(wide, tensor.float()) and wide.stride() == tensor.stride()
    assert paging.paged_copy(tensor).data_ptr() != tensor.data_ptr()


def test_a_large_output_of_a_kernel_is_paged_unless_it_is_being_timed(tmp_path):
    weight = torch.ones(1 << 12, 1 << 11)
    with paging.paging(tmp_path) as pager, tsx.use_backend("native"):
        assert pager.holds(tsx.ops.fake_quantize(weight, 8, 32))
        with paging.resident():
            assert not pager.holds(tsx.ops.fake_quantize(weight, 8, 32))
        assert paging.is_paging()
