import copy

import pytest
import torch
from torch import nn
from torch.ao.pruning import WeightNormSparsifier
from torch.nn.utils import parametrize, prune

import torchsparse_ext as tsx
from tests import models
from tests.models import Snapshot, logits
from tests.numerics import assert_identical, assert_outputs_close
from torchsparse_ext.compat import torch_ao


def test_the_lookups_behave_as_they_always_have():
    model = nn.Sequential(models.mlp())
    layer = model[0][2]
    assert torch_ao.module_to_fqn(model, layer, "top.") == "top.0.2"
    assert torch_ao.fqn_to_module(model, "0.2.bias") is layer.bias
    assert torch_ao.fqn_to_module(model, "0.9.bias") is None
    assert torch_ao.get_arg_info_from_tensor_fqn(model, "0.2.weight")["module"] is layer
    assert not torch_ao.module_contains_param(layer, torch_ao.FakeSparsity)


def test_a_module_with_fake_sparsity_loads_its_own_state_dict():
    source, layer, x = nn.Linear(4, 4), nn.Linear(4, 4), torch.randn(4)
    for module, mask in [(source, torch.eye(4)), (layer, torch.ones(4, 4))]:
        parametrize.register_parametrization(module, "weight", torch_ao.FakeSparsity(mask))
    layer.load_state_dict(source.state_dict())
    assert_identical(layer(x), source(x))
    layer.load_state_dict({k: v for k, v in source.state_dict().items() if "mask" not in k})
    assert torch_ao.module_contains_param(layer, torch_ao.FakeSparsity)


def test_a_search_for_fake_sparsity_finds_the_masks_of_torchs_sparsifiers():
    class Special(torch_ao.FakeSparsity):
        pass

    model = models.mlp()
    WeightNormSparsifier().prepare(model, [{"tensor_fqn": "0.weight"}])
    assert torch_ao.module_contains_param(model[0], torch_ao.FakeSparsity)
    assert not torch_ao.module_contains_param(model[0], Special)


class Copy(nn.Linear):
    @classmethod
    def from_dense(cls, layer):
        new = cls(layer.in_features, layer.out_features)
        new.load_state_dict(layer.state_dict())
        return new


@pytest.mark.parametrize("cls", [Copy, tsx.SparseLinear])
def test_a_swapped_module_keeps_each_hook_once_with_its_options(cls):
    layer, x = nn.Linear(4, 4), torch.randn(4)
    layer.register_forward_pre_hook(
        lambda _, args, kwargs: ((2 * args[0],), kwargs), with_kwargs=True
    )
    layer.register_forward_hook(
        lambda _, args, kwargs, y: y + 1, with_kwargs=True, always_call=True
    )
    swapped = torch_ao.swap_module(layer, {nn.Linear: cls})
    assert type(swapped) is cls and len(swapped._forward_hooks_always_called) == 1
    assert_outputs_close(swapped(x), layer(x))
    assert torch_ao.swap_module(layer, {nn.Conv2d: cls}) is layer
    layer.bias = nn.Parameter(layer.bias.to("meta"))
    with pytest.raises(AssertionError, match="one device"):
        torch_ao.swap_module(layer, {nn.Linear: cls})


WEIGHTS = ["embed.weight", "head.weight", "encoder.layers.0.self_attn.in_proj_weight"]


def with_prune(model):
    for key in WEIGHTS:
        name, _, own = key.rpartition(".")
        for amount in (0.5, 0.6):
            prune.random_unstructured(model.get_submodule(name), own, amount)


def with_sparsifier(model):
    sparsifier = WeightNormSparsifier(0.8, (1, 1), 1)
    sparsifier.prepare(model, [{"tensor_fqn": key} for key in WEIGHTS])
    sparsifier.step()


@pytest.mark.parametrize("mask_it", [with_prune, with_sparsifier])
def test_torchs_masks_are_adopted_trained_under_and_packed(mask_it, tmp_path):
    model = models.Encoder()
    parameters, optimizer = dict(model.named_parameters()), torch.optim.SGD(model.parameters(), 0.1)
    mask_it(model)
    expected, mask = logits(model), model.head.weight != 0
    assert torch_ao.adopt_masks(model) is model
    assert_outputs_close(logits(model), expected)
    assert dict(model.named_parameters()) == parameters
    models.train(model, optimizer, range(2))
    expected = logits(copy.deepcopy(model).eval())
    loaded = models.reloaded(tsx.pack(model), models.Encoder, tmp_path)
    assert_outputs_close(logits(loaded), expected)
    assert torch.equal(loaded.head.weight != 0, mask)
    packed = [row.sparsity for row in tsx.report(loaded).layers if row.state == "packed"]
    assert packed == pytest.approx([0.8] * 3, abs=0.01)


def test_a_transposed_weight_is_adopted_and_a_masked_bias_is_pointed_out():
    model = models.gpt2().eval()
    layer = model.transformer.h[0].mlp.c_fc
    nn.init.normal_(layer.bias)
    for name in ("weight", "bias"):
        prune.random_unstructured(layer, name, 0.5)
    expected = logits(model)
    with pytest.warns(UserWarning, match=r"c_fc\.bias: its mask is multiplied in"):
        torch_ao.adopt_masks(model)
    assert list(dict(layer.named_parameters())) == ["weight", "bias"]
    assert_outputs_close(logits(model), expected)
    assert_outputs_close(logits(tsx.pack(model)), expected)


def test_what_cannot_be_adopted_changes_nothing():
    with pytest.raises(ValueError, match="No layer of the model has a mask"):
        torch_ao.adopt_masks(models.mlp())
    model = models.gpt2().eval()
    prune.l1_unstructured(model.lm_head, "weight", 0.5)
    snapshot, expected = Snapshot(model), logits(model)
    with pytest.raises(ValueError, match=r"shared by transformer\.wte, lm_head"):
        torch_ao.adopt_masks(model)
    snapshot.assert_unchanged()
    assert_identical(logits(model), expected)
