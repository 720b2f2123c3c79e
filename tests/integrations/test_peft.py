"""PEFT's LoRA on training layers."""

import copy
import pickle

import peft
import pytest
import torch
from transformers.pytorch_utils import Conv1D

import torchsparse_ext as tsx
from tests import models
from tests.numerics import assert_outputs_close
from torchsparse_ext.integrations.peft import through_masks
from torchsparse_ext.nn.kinds import KINDS, Kind

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

CASES = {
    "llama": (models.llama, ["q_proj", "down_proj", "embed_tokens"]),
    "gpt2": (models.gpt2, ["c_attn", "c_fc"]),
}


def adapted(family, prepare=lambda config: config, bits=None, **options):
    torch.manual_seed(0)
    build, targets = CASES[family]
    rules = [
        tsx.Prune(targets, 0.7),
        *([tsx.Quantize(targets, bits, group_size=16)] if bits else []),
    ]
    compressor = tsx.compress(build(), rules)
    config = prepare(peft.LoraConfig(target_modules=targets, **options))
    return compressor, peft.get_peft_model(compressor.model, config)


def train(compressor, model):
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-2)
    compressor.attach(optimizer)
    losses = models.train(model, optimizer, [0] * 4)
    assert losses[-1] < losses[0] and compressor.steps == 4


@pytest.mark.parametrize("family", CASES)
def test_lora_trains_and_merging_keeps_the_mask(family):
    compressor, model = adapted(family)
    layers = models.training_layers(model).values()
    before = [(layer, layer.mask.clone(), layer.weight.clone()) for layer in layers]
    train(compressor, model)
    assert model.merge_and_unload() is compressor.pack()
    for layer, mask, weight in before:
        assert torch.equal(layer.weight != 0, mask)
        assert not torch.equal(layer.weight, weight * mask)


@pytest.mark.parametrize("bits", [None, 4])
@pytest.mark.parametrize("family", CASES)
def test_through_masks_merging_changes_no_output(family, bits, tmp_path):
    compressor, model = adapted(family, through_masks, bits)
    untrained = models.logits(model)
    train(compressor, model)
    expected = models.logits(model.eval())
    assert not torch.allclose(expected, untrained, atol=1e-2)
    with model.disable_adapter():
        assert_outputs_close(models.logits(model), untrained)

    model.save_pretrained(tmp_path)
    config = through_masks(peft.LoraConfig.from_pretrained(tmp_path))
    loaded = peft.PeftModel.from_pretrained(
        adapted(family, bits=bits)[1].unload(), tmp_path, config=config
    )
    assert torch.equal(models.logits(loaded), expected)

    assert torch.equal(models.logits(model.merge_and_unload()), expected)
    assert_outputs_close(models.logits(compressor.pack()), expected)


def test_through_masks_on_a_convolution():
    model, x = models.convnet().eval(), torch.randn(2, 4, 8, 8)
    tsx.compress(model, [tsx.Prune("0", 0.7)])
    plain = model(x)
    config = through_masks(peft.LoraConfig(target_modules=["0"], init_lora_weights=False))
    expected = (model := peft.get_peft_model(model, config))(x)
    assert not torch.allclose(expected, plain)
    assert torch.equal(model.merge_and_unload()(x), expected)


def test_what_cannot_go_through_a_mask_is_refused():
    with pytest.raises(ValueError, match="lora_dropout cannot go through a mask"):
        adapted("gpt2", through_masks, lora_dropout=0.1)
    with pytest.raises(ValueError, match="adapter_names"):
        adapted("gpt2", through_masks)[1].eval()(models.tokens(), adapter_names=["default"] * 4)
    with pytest.raises(TypeError, match="found IA3Config"):
        through_masks(peft.IA3Config())


def test_a_layer_kind_from_outside_the_package_is_refused_by_name():
    class Conv1dKind(Kind):
        name, module_class = "toy_conv1d", torch.nn.Conv1d

    KINDS.register(Conv1dKind)
    try:
        model = torch.nn.Sequential(torch.nn.Conv1d(4, 8, 3))
        tsx.compress(model, [tsx.Prune("0", 0.5)])
        with pytest.raises(ValueError, match="through_masks: 0 is of the kind 'toy_conv1d'"):
            peft.get_peft_model(model, through_masks(peft.LoraConfig(target_modules=["0"])))
        assert isinstance(model[0], torch.nn.Conv1d)
    finally:
        KINDS.pop(Conv1dKind.name)


def test_a_peft_without_custom_layers_is_refused_by_name(monkeypatch):
    monkeypatch.delattr(peft.LoraConfig, "_register_custom_module")
    with pytest.raises(RuntimeError, match=r"peft has no LoraConfig\._register_custom_module"):
        through_masks(peft.LoraConfig())


@pytest.mark.parametrize("finish", ["pack", "finalize"])
def test_finishing_before_merging_is_reported(finish):
    compressor, model = adapted("gpt2", through_masks)
    with pytest.warns(UserWarning, match=r"c_attn.base_layer: .*merge_and_unload\(\) first"):
        getattr(compressor, finish)()
    with pytest.raises(RuntimeError, match="merge_and_unload"):
        models.logits(model)


def test_a_sparse_conv1d_is_still_one_of_transformers_also_when_copied():
    layer = tsx.SparseConv1D.from_dense(Conv1D(6, 8), sparsity=0.5)
    for twin in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert isinstance(twin, Conv1D) and isinstance(twin, tsx.SparseConv1D)
        assert repr(twin).startswith("SparseConv1D(") and torch.equal(twin.mask, layer.mask)
