"""A write to a packed layer's `weight` takes effect or raises, and a read is an ordinary tensor."""

import copy
import pickle

import pytest
import torch
import transformers
from torch import nn

import torchsparse_ext as tsx
import torchsparse_ext.integrations.transformers
from tests import models

RULES = {
    "floats": [tsx.Prune("", 0.7)],
    "codes": [tsx.Quantize("", 4, group_size=16, symmetric=False)],
    "both": [tsx.Prune("", 0.8), tsx.Quantize("", 8)],
}


@pytest.fixture(params=RULES)
def layer(request):
    return tsx.compress(nn.Linear(32, 8), RULES[request.param]).pack()


def set_data(layer):
    layer.weight.data = layer.weight * 2


def multiply(layer):
    layer.weight *= -1.7


def add_to_data(layer):
    layer.weight.data += 1


RESCALINGS = [
    lambda layer: layer.weight.div_(4),
    lambda layer: layer.weight.data.mul_(1.3),
    lambda layer: layer.weight.detach().T.mul_(torch.arange(8.0)),
    lambda layer: layer.weight[2].zero_(),
    lambda layer: layer.weight.__setitem__(3, 0),
    lambda layer: torch.mul(layer.weight, 2, out=layer.weight),
    lambda layer: torch._foreach_mul_([layer.weight], 2),
    lambda layer: nn.init.zeros_(layer.weight),
    lambda layer: layer.weight.set_(layer.weight * 2),
    lambda layer: layer.weight.apply_(lambda value: 2 * value),
    set_data,
    multiply,
]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("write", RESCALINGS)
def test_rescaling_rows_takes_effect_and_is_saved(layer, write, mode, tmp_path):
    dense, x = layer.to_dense().requires_grad_(False), torch.randn(5, 32)
    with mode():
        write(layer), write(dense)
        torch.testing.assert_close(layer(x), dense(x))
    tsx.save(layer, tmp_path / "file")
    assert torch.equal(tsx.load(nn.Linear(32, 8), tmp_path / "file").weight, layer.weight)


@pytest.mark.parametrize(
    "write",
    [
        lambda layer: layer.weight.add_(1),
        lambda layer: layer.weight.data.normal_(),
        lambda layer: layer.weight.view(-1)[:40].copy_(torch.randn(40)),
        lambda layer: layer.weight.mul_(torch.nan),
        lambda layer: layer.reset_parameters(),
        lambda layer: layer.weight.requires_grad_(),
        lambda layer: setattr(layer.weight, "requires_grad", True),
        lambda layer: setattr(layer, "weight", nn.Parameter(torch.ones(8, 32))),
        add_to_data,
    ],
)
def test_any_other_write_raises_and_changes_nothing(layer, write):
    before = layer.weight.clone()
    with pytest.raises((RuntimeError, AttributeError), match=r"unpack\(model\)"):
        write(layer)
    assert torch.equal(layer.weight, before)


def test_an_array_of_it_is_read_only(layer):
    with pytest.raises(ValueError, match="read-only"):
        layer.weight.numpy()[0] = 1


def test_a_copy_that_is_out_of_date_cannot_be_written(layer):
    first, second = layer.weight, layer.weight
    first.mul_(2).mul_(2)
    with pytest.raises(RuntimeError, match="out of date"):
        second.mul_(2)


def test_what_is_made_from_it_is_free_of_the_layer(layer):
    before, dense = layer.weight.clone(), nn.Linear(32, 8)
    for made in (before, layer.weight + 0, copy.deepcopy(layer.weight)):
        assert type(made) is torch.Tensor
    assert torch.equal(pickle.loads(pickle.dumps(layer.weight)), before)
    dense.weight.data = layer.weight
    assert torch.equal(dense.weight, before)
    dense.weight = nn.Parameter(layer.weight)
    dense(torch.randn(4, 32)).sum().backward()
    torch.optim.SGD(dense.parameters(), 1).step()
    assert torch.equal(layer.weight, before) and not torch.equal(dense.weight, before)


def test_rwkv_rescales_its_weights_once_however_it_is_saved(tmp_path):
    config = transformers.RwkvConfig(
        vocab_size=models.VOCAB, hidden_size=32, num_hidden_layers=4, rescale_every=1
    )
    model = tsx.compress(transformers.RwkvForCausalLM(config), tsx.Quantize("blocks", 8)).pack()
    unscaled = model.train()(models.tokens()).logits
    torch.testing.assert_close(models.logits(model.eval()), unscaled, atol=0.02, rtol=0)
    model.save_pretrained(tmp_path)
    (used := transformers.RwkvForCausalLM(config).eval())(models.tokens())
    for loaded in (type(model).from_pretrained(tmp_path), tsx.load(used, tmp_path)):
        assert torch.equal(models.logits(loaded), models.logits(model))


@pytest.mark.filterwarnings("ignore:.*was resized")
@pytest.mark.parametrize("change", [3, -3])
@pytest.mark.parametrize(
    "build",
    [models.llama, lambda: models.llama(tie_word_embeddings=True), models.gpt2, models.bert],
)
def test_the_vocabulary_can_be_resized(build, change, tmp_path):
    model = copy.deepcopy(tsx.compress(build().eval(), tsx.Quantize("", 8)).pack())
    ids, size = models.tokens() % 50, models.VOCAB + change
    before = models.logits(model, ids)[..., :size]
    model.resize_token_embeddings(size)
    after = models.logits(model, ids)
    assert after.shape[-1] == size
    torch.testing.assert_close(after[..., : models.VOCAB], before)
    is_tied = model.get_input_embeddings().weight is model.get_output_embeddings().weight
    assert is_tied == model.config.tie_word_embeddings
    model.save_pretrained(tmp_path)
    assert torch.equal(models.logits(type(model).from_pretrained(tmp_path), ids), after)


@pytest.mark.parametrize("freeze", [False, True])
def test_a_parameter_made_from_it_is_a_plain_one(layer, freeze):
    weight = nn.Embedding.from_pretrained(layer.weight, freeze=freeze).weight
    assert type(weight) is nn.Parameter and weight.requires_grad != freeze
    torch.testing.assert_close(layer.weight, weight, rtol=0, atol=0)
