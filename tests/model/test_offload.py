"""Models that carry Accelerate's hooks."""

import copy

import pytest
import torch

import torchsparse_ext as tsx
import torchsparse_ext.integrations.transformers
from tests import models

accelerate = pytest.importorskip("accelerate")

RULES = [tsx.Prune("layers", 0.5), tsx.Quantize("", 4)]


def offloaded(dense, folder, on_disk):
    dense.save_pretrained(folder / "dense")
    parts = ["embed_tokens", "layers.0", "layers.1", "norm", "rotary_emb"]
    names = ["lm_head", *(f"model.{part}" for part in parts)]
    places = {name: "disk" if name.endswith(on_disk) else "cpu" for name in names}
    return type(dense).from_pretrained(folder / "dense", device_map=places, offload_folder=folder)


@pytest.mark.parametrize("on_disk", [("layers.1",), ("lm_head", "embed_tokens", "norm")])
def test_an_offloaded_model_compresses_packs_and_saves(on_disk, tmp_path):
    dense = models.llama(tie_word_embeddings=True).eval()
    model = offloaded(dense, tmp_path, on_disk)
    models.logits(model)
    tsx.compress(model, RULES).pack().save_pretrained(tmp_path / "packed")
    expected = models.logits(tsx.compress(dense, RULES).pack())
    assert model.lm_head.packed_weight is model.model.embed_tokens.packed_weight
    for each in (model, type(dense).from_pretrained(tmp_path / "packed")):
        assert torch.equal(models.logits(each), expected)


def test_a_wrong_rule_leaves_it_offloaded(tmp_path):
    model = offloaded(dense := models.llama().eval(), tmp_path, ("layers.1",))
    with pytest.raises(ValueError, match="matches no layer"):
        tsx.compress(model, tsx.Quantize("nothing", 4))
    assert torch.equal(models.logits(model), models.logits(dense))
    assert model.model.layers[1].mlp.up_proj.weight.is_meta


@pytest.mark.parametrize("is_removed", [False, True])
def test_hooks_that_only_move_inputs_stay_and_call_each_new_class(is_removed):
    model, x = models.mlp(), torch.randn(2, 48)
    twin = tsx.compress(copy.deepcopy(model), tsx.Quantize("", 2, symmetric=False))
    accelerate.hooks.attach_align_device_hook(model, execution_device="cpu")
    if is_removed:
        accelerate.hooks.remove_hook_from_submodules(model)
    compressor = tsx.compress(model, tsx.Quantize("", 2, symmetric=False))
    assert torch.equal(model(x), twin.model(x))
    assert torch.equal(compressor.pack()(x), twin.pack()(x))
    assert torch.equal(tsx.unpack(model)(x), tsx.unpack(twin.model)(x))
    assert hasattr(model[0], "_hf_hook") != is_removed
