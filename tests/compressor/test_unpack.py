"""`unpack`, and moving a packed model between processes and devices."""

import copy
import operator

import pytest
import torch
from torch import nn

import torchsparse_ext as tsx
from tests import models


@pytest.mark.parametrize("build", [models.bert, models.gpt2, models.t5, models.Encoder])
def test_unpacking_gives_the_finalized_model(build):
    compressor = tsx.compress(build().eval(), [tsx.Prune("", 0.7), tsx.Quantize("", 4)])
    plain, model = copy.deepcopy(compressor).finalize(), compressor.pack()
    assert tsx.unpack(model) is model
    assert list(map(type, model.modules())) == list(map(type, plain.modules()))
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    trainable = [{k for k, p in m.named_parameters() if p.requires_grad} for m in (model, plain)]
    assert trainable[0] == trainable[1]  # which also shows the ties
    if build is not models.t5:
        assert torch.equal(models.logits(model), models.logits(plain))


def test_unpacking_warns_that_inputs_are_no_longer_rounded():
    model = tsx.compress(models.mlp(), [tsx.Quantize("", 4), tsx.QuantizeActivations("2")]).pack()
    with pytest.warns(UserWarning, match="2: a plain layer does not quantize its input"):
        tsx.unpack(model)


def test_a_packed_model_goes_to_a_spawned_process():
    model = tsx.compress(models.mlp(), [tsx.Prune("", 0.9), tsx.Quantize("", 4)]).pack()
    model, x = model.requires_grad_(False), torch.randn(2, 48)
    with torch.multiprocessing.get_context("spawn").Pool(1, repr, (model,)) as pool:
        found = pool.apply_async(operator.methodcaller("forward", x), (model,)).get(120)
    assert torch.equal(found, model(x))


@pytest.mark.parametrize("rules", [[tsx.Prune("", 0.7)], [tsx.Quantize("", 3, symmetric=False)]])
@pytest.mark.parametrize("assign", [False, True])
def test_a_packed_model_goes_to_the_meta_device_and_back(assign, rules):
    model, x = tsx.compress(models.mlp(), rules).pack(), torch.randn(2, 48)
    expected, state = model(x), copy.deepcopy(model.state_dict())
    model = copy.deepcopy(model.to("meta"))
    assert model[0].weight.is_meta and model(x.to("meta")).shape == expected.shape
    with pytest.raises(ValueError, match="on the meta device"):
        model.state_dict()
    (model if assign else model.to_empty(device="cpu")).load_state_dict(state, assign=assign)
    assert torch.equal(model(x), expected)
    assert not any(buffer.is_meta for buffer in model.buffers())


def test_packed_layers_are_of_the_classes_that_other_libraries_look_for():
    from transformers import Conv1D

    model = models.one_shot(models.gpt2()).pack()
    transposed = copy.deepcopy(model.transformer.h[0].mlp.c_fc)
    assert isinstance(model.lm_head, nn.Linear) and isinstance(model.transformer.wte, nn.Embedding)
    assert isinstance(transposed, Conv1D) and isinstance(transposed, tsx.PackedLinear)
    assert not isinstance(transposed, nn.Linear)
