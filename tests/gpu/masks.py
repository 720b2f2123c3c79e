"""Masks with a known share of empty tiles."""

import torch

BLOCK = 128


def in_blocks(blocks, device="cpu", side=BLOCK):
    """Empty where `blocks` is 0, and half full elsewhere."""
    whole = torch.as_tensor(blocks).bool().repeat_interleave(side, 0).repeat_interleave(side, 1)
    return (whole & (torch.rand(whole.shape) < 0.5)).to(device)
