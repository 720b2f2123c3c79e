"""The transposes around a pointwise convolution."""

import pytest
import torch

from tests.numerics import DTYPES
from torchsparse_ext.backends.dispatch import requested
from torchsparse_ext.backends.native.cpu.fast_path import move_channels

SHAPES = [(3, 2, 5), (2, 32, 4, 4), (3, 37, 7, 9), (2, 70, 16, 33), (0, 3, 2, 2), (2, 1, 3, 3)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_channels_go_last_and_back(device, set_threads, shape, dtype):
    set_threads(3)
    images = torch.randn(shape).to(dtype)
    moved = move_channels(images, to_last=True)
    assert torch.equal(moved, images.movedim(-3, -1))
    assert moved.is_contiguous() or requested() == "reference"
    assert torch.equal(move_channels(moved, to_last=False), images)


def test_other_images_are_left_to_torch():
    images = torch.randn(2, 3, 4, 6)
    for own in (images[..., ::2], images.double(), images.clone().requires_grad_()):
        moved = move_channels(own, to_last=True)
        assert moved.data_ptr() == own.data_ptr() and torch.equal(moved, own.movedim(-3, -1))
        assert moved.requires_grad == own.requires_grad
