"""Gradient hooks and trainable scores follow their parameter."""

import gc
import weakref

import pytest
import torch

import torchsparse_ext as tsx
from tests import models

SNIP = tsx.Prune("", 0.8, criterion="snip_momentum", schedule=tsx.Schedule(end=5))


def masks_after_training(replace_weights):
    torch.manual_seed(0)
    model, x = models.mlp(), torch.randn(8, 48)
    state, compressor = model.state_dict(), tsx.compress(model, SNIP)
    replace_weights(model, state)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(6):
        model(x).square().mean().backward()
        optimizer.step(), optimizer.zero_grad(), compressor.step()
    return model[0].mask


def assign(model, state):
    model.load_state_dict(state, assign=True)


def swap(model, state):
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        model.load_state_dict({key: value.clone() for key, value in state.items()})
        model.double().float()
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


def set_by_hand(model, state):
    model[0].weight = torch.nn.Parameter(state["0.weight"].clone())


@pytest.mark.parametrize("replace_weights", [assign, swap, set_by_hand])
def test_hooks_follow_a_replaced_weight(replace_weights):
    assert torch.equal(masks_after_training(replace_weights), masks_after_training(lambda *_: 0))


def test_a_model_that_is_dropped_in_mid_step_is_freed():
    compressor = tsx.compress(models.mlp(), SNIP)
    compressor.model(torch.randn(8, 48)).sum().backward()
    weight = weakref.ref(compressor.model[0].weight)
    del compressor
    gc.collect()
    assert weight() is None


def count_in(optimizer, parameter):
    return sum(p is parameter for group in optimizer.param_groups for p in group["params"])


@pytest.mark.parametrize("is_made_later", [False, True])
def test_scores_stay_in_the_one_optimizer_that_has_them(is_made_later):
    model = models.mlp()
    compressor = tsx.compress(model, tsx.Prune("0", 0.5, criterion="movement"))
    rest = [p for p in model.parameters() if p is not model[0].weight]
    first = torch.optim.SGD([model[0].weight], 0.1)
    second = None if is_made_later else torch.optim.Adam(rest)
    compressor.attach(first)
    second = second or torch.optim.Adam(rest)
    first.step()
    assert [count_in(each, model[0].pruning.scores) for each in (first, second)] == [0, 1]


def test_scores_move_on_to_the_next_optimizer():
    model = models.mlp()
    first, second = (torch.optim.SGD(model.parameters(), 0.1) for _ in range(2))
    compressor = tsx.compress(model, tsx.Prune("0", 0.5, criterion="movement"))
    compressor.attach(first).remove()
    compressor.attach(second)
    second.step()
    assert count_in(second, model[0].pruning.scores) == 1
