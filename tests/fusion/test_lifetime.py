"""A model stays fused through saving, loading and copying, and is otherwise unchanged."""

import copy
import gc
import inspect
import pickle
import weakref

import pytest
import torch
import transformers

import torchsparse_ext as tsx
import torchsparse_ext.integrations.transformers
from tests.fusion.models import DEPTH, SPARSE, check, inputs_for, packed, plain


def through_a_file(model, folder):
    tsx.save(model, folder / "model.safetensors")
    return tsx.load(plain(), folder / "model.safetensors")


def through_a_folder(model, folder):
    model.save_pretrained(folder)
    return transformers.AutoModel.from_pretrained(folder)


@pytest.mark.parametrize(
    "reopen",
    [
        through_a_file,
        through_a_folder,
        lambda model, _: copy.deepcopy(model),
        lambda model, _: pickle.loads(pickle.dumps(model)),
    ],
    ids=["load", "from_pretrained", "deepcopy", "pickle"],
)
def test_a_reopened_model_is_fused_and_independent(reopen, tmp_path):
    model, inputs = packed(), inputs_for(lengths=(9, 4))
    expected = check(model, **inputs)
    reopened = reopen(model, tmp_path)
    model.encoder.layer[0].output.dense.bias.data.normal_()
    assert torch.equal(check(reopened, **inputs)[0], expected[0])


def test_names_and_signatures_stay():
    dense, model = plain(), packed()
    before = set(model.state_dict())
    check(model, **inputs_for())
    block, original = model.encoder.layer[0], dense.encoder.layer[0]
    assert isinstance(block, type(original)) and type(block).__name__ == "BertLayer"
    assert inspect.signature(block.forward) == inspect.signature(original.forward)
    assert set(model.state_dict()) == before
    names = {name for name, _ in model.named_modules() if not name.endswith("packed_weight")}
    assert names == dict(dense.named_modules()).keys()


@torch.no_grad()
def test_a_block_called_by_hand_returns_a_plain_tensor():
    model = packed()
    with pytest.raises(ValueError, match="in_features"):  # it fails inside the stack
        model.encoder(torch.randn(1, 2, 3))
    y = model.encoder.layer[0](torch.randn(2, 5, 48))
    assert type(y) is torch.Tensor and y.is_contiguous()


@torch.no_grad()
def test_the_probe_leaves_the_random_numbers_alone():
    model, inputs = packed(), inputs_for()
    state = torch.get_rng_state()
    model(**inputs)
    assert torch.equal(torch.get_rng_state(), state)


def test_weights_are_freed_with_their_model():
    model = packed()
    check(model, **inputs_for())
    weight = weakref.ref(model.encoder.layer[0].output.dense.packed_weight)
    gc.collect()
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()


def test_packing_in_two_rounds():
    model = tsx.compress(plain(), tsx.Quantize(r"layer\.1\.", 8)).pack()
    check(model, **inputs_for(), calls=[1])
    compressor = tsx.compress(model, [tsx.Prune(r"layer\.[02]\.", 0.8)])
    check(model, **inputs_for(), calls=[1])
    check(compressor.pack(), **inputs_for())


def test_the_report_says_which_blocks_are_fused():
    assert f"encoder.layer.* (x{DEPTH}): fused." in str(tsx.report(packed()))
    config = transformers.DebertaV2Config(
        **plain().config.to_diff_dict() | {"model_type": "deberta-v2"}
    )
    unknown = tsx.compress(transformers.DebertaV2Model(config).eval(), SPARSE).pack()
    assert "not fused: DebertaV2Layer is not a known architecture." in str(tsx.report(unknown))
