"""What `pack` and `finalize` notice, and what they leave when they are interrupted."""

import copy
import itertools
import warnings

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

import torchsparse_ext as tsx
from tests import models
from torchsparse_ext.compressor import finishing

LATE = tsx.Schedule(start=2, end=4)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (tsx.Prune("", 0.8, schedule=LATE), r"0 \(and 1 more\): has sparsity 0, short of .* 0.8"),
        (tsx.Quantize("", 4, schedule=LATE), "0: is not yet at 4 bits"),
    ],
)
def test_a_copy_that_is_short_of_its_target_says_so(rule, message):
    compressor = tsx.compress(models.mlp(), rule)
    average = copy.deepcopy(compressor.model)
    for _ in range(4):
        compressor.step()
    with pytest.warns(UserWarning, match=message):
        tsx.pack(copy.deepcopy(average))
    average.load_state_dict(compressor.model.state_dict())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        tsx.pack(average)


@pytest.mark.parametrize("options", [{"sparsity": 0.8}, {"pattern": "2:4"}])
@pytest.mark.parametrize("is_copy", [False, True])
def test_a_mask_that_was_chosen_for_other_weights_is_noticed(is_copy, options):
    compressor = tsx.compress(models.mlp(), tsx.Prune("", **options))
    model = copy.deepcopy(compressor.model) if is_copy else compressor.model
    model[0].weight.data.normal_()
    with pytest.warns(UserWarning, match="0: its mask is stale"):
        tsx.pack(model)


class Interrupt(TorchFunctionMode):
    def __init__(self, calls):
        self.calls = calls

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch._C._set_grad_enabled:  # `no_grad` itself cannot survive an interrupt here
            return func(*args)
        self.calls -= 1
        if self.calls == 0:
            raise KeyboardInterrupt
        return func(*args, **kwargs or {})


def unfinished():
    torch.manual_seed(0)
    model = nn.Sequential(*models.mlp(), nn.Linear(8, 8))
    rules = [tsx.Prune("0", 0.5, pattern=tsx.Rows()), tsx.Prune("3", 0.5, criterion="pst")]
    compressor = tsx.compress(model, [*rules, tsx.Quantize("2", 4)])
    for factor in model[3].pruning.parameters():
        factor.data.normal_()
    return compressor


@pytest.mark.parametrize("action", ["pack", "finalize"])
def test_an_interrupt_at_any_op_leaves_a_model_that_can_be_finished(action):
    x = torch.randn(2, 48)
    expected = getattr(unfinished(), action)()(x)
    for calls in itertools.count(1, 7):
        compressor = unfinished()
        try:
            with Interrupt(calls):
                getattr(compressor, action)()
            break
        except KeyboardInterrupt:
            torch.testing.assert_close(compressor.model(x), expected)
            torch.testing.assert_close(getattr(compressor, action)()(x), expected)
    assert calls > 50


@pytest.mark.parametrize("action", ["pack", "finalize"])
def test_an_interrupt_at_the_very_end_does_too(action, monkeypatch):
    def interrupt(model):
        raise KeyboardInterrupt

    compressor, x = unfinished(), torch.randn(2, 48)
    expected, trainable = compressor.model(x), compressor.model[3].weight.requires_grad
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(finishing, "fuse_blocks", interrupt)
        getattr(compressor, action)()
    assert compressor.model[3].weight.requires_grad == trainable
    torch.testing.assert_close(getattr(compressor, action)()(x), expected)
