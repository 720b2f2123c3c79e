"""A model that is split over two GPUs."""

import copy

import pytest
import torch
import transformers
from accelerate import dispatch_model

import torchsparse_ext as tsx
import torchsparse_ext.integrations.transformers
from tests import models
from tests.gpu.machine import needs_two_gpus
from tests.gpu.rules import CALIBRATED, TRAINED
from tests.numerics import assert_identical, assert_outputs_close

pytestmark = [pytest.mark.gpu, needs_two_gpus, pytest.mark.usefixtures("quick_backend")]

IDS = torch.randint(1, models.VOCAB, (8, 10), generator=torch.Generator().manual_seed(0))
PLACES = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0", "lm_head"], 0)
PLACES |= dict.fromkeys(["model.layers.1", "model.norm"], 1)

load = transformers.AutoModelForCausalLM.from_pretrained


def devices_of(model):
    return {buffer.device.index for name, buffer in model.named_buffers() if "packed" in name}


@pytest.mark.parametrize("name", TRAINED | CALIBRATED)
def test_each_kind_of_rule_with_its_layers_on_different_gpus(name):
    def packed(split):
        torch.manual_seed(0)
        model, x = models.mlp().cuda(), torch.randn(80, 48).cuda()
        model = dispatch_model(model, {"0": 0, "1": 0, "2": 1}) if split else model
        compressor = tsx.compress(model, (TRAINED | CALIBRATED)[name])
        if compressor.needs_calibration:
            compressor.calibrate([x])
        compressor.attach(optimizer := torch.optim.SGD(model.parameters(), 0.1))
        for _ in range(6):
            model(x).square().mean().backward()
            optimizer.step()
        output = compressor.pack()(x)
        assert name != "magnitude" or tsx.report(model, example=x)["2"].latency_us > 0
        return output

    assert_outputs_close(packed(split=True), packed(split=False))


def test_a_split_language_model_calibrates_packs_and_saves(tmp_path):
    models.llama(tie_word_embeddings=True).save_pretrained(tmp_path / "dense")
    rules = [
        tsx.Prune("mlp", 0.5, criterion="refit", scope="global"),
        tsx.Quantize(torch.nn.Linear, 4, group_size=16, rounding="refit"),
    ]
    whole, split = (load(tmp_path / "dense", device_map=places) for places in (0, PLACES))
    for model in (whole, split):
        compressor = tsx.compress(model, rules)
        compressor.calibrate([{"input_ids": IDS}])
        compressor.pack()
    expected = whole(IDS.cuda()).logits
    assert devices_of(split) == {0, 1} and tsx.report(split)["lm_head"].bits == 4
    assert_outputs_close(split(IDS.cuda()).logits, expected)
    split.save_pretrained(tmp_path / "packed")
    assert_outputs_close(load(tmp_path / "packed")(IDS).logits, expected.cpu())
    assert_outputs_close(tsx.unpack(split)(IDS.cuda()).logits, expected)


def test_a_split_student_is_distilled():
    student, teacher = models.llama(), models.llama()
    batch = {"input_ids": IDS, "labels": IDS, "num_items_in_batch": torch.tensor(100)}
    expected = tsx.Distillation(student, teacher, task_weight=1)(**batch)
    split = dispatch_model(copy.deepcopy(student), PLACES | {"lm_head": 1})
    batch = {key: value.cuda() for key, value in batch.items()}
    assert_outputs_close(tsx.Distillation(split, teacher, task_weight=1)(**batch).cpu(), expected)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A packed model, its folder, and the bytes that it takes on a GPU."""
    model = models.llama(tie_word_embeddings=True, num_hidden_layers=8, num_key_value_heads=2)
    tsx.compress(model.eval(), [tsx.Quantize(torch.nn.Linear, 4)]).pack()
    model.save_pretrained(folder := tmp_path_factory.mktemp("packed"))
    return model, folder, sum(t.nbytes for t in (*model.parameters(), *model.buffers()))


@pytest.mark.parametrize("strategy", ["auto", "sequential"])
def test_a_packed_folder_is_spread_by_its_packed_size(saved, strategy):
    model, folder, nbytes = saved
    room = dict.fromkeys([0, 1], int(0.8 * nbytes))  # the dense model would fill eight of these
    loaded = load(folder, device_map=strategy, max_memory=room)
    assert devices_of(loaded) == {0, 1}
    assert loaded.lm_head.packed_weight is loaded.model.embed_tokens.packed_weight
    options = {"max_new_tokens": 2, "do_sample": False}
    assert_identical(
        loaded.generate(IDS.to(loaded.device), **options), model.generate(IDS, **options)
    )


def test_a_map_by_hand_may_name_a_list_of_blocks_that_have_only_packed_weights(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    config = transformers.OlmoConfig(vocab_size=models.VOCAB, num_hidden_layers=1, **sizes)
    model = transformers.OlmoForCausalLM(config).eval()
    tsx.compress(model, [tsx.Quantize("layers", 4)]).pack().save_pretrained(tmp_path)
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"], 0)
    loaded = load(tmp_path, device_map=places | {"model.layers": 1})
    assert devices_of(loaded) == {1}
    assert_outputs_close(loaded(IDS.cuda()).logits.cpu(), model(IDS).logits)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device_map": "auto", "max_memory": {0: 9000, "cpu": 1 << 30}}, "cannot be offloaded"),
        ({"device_map": {"model": 0, "lm_head": 1}}, "lm_head.weight, which is tied to it, on"),
        ({"device_map": {"model": 0, "model.norm": 1}}, "no device for lm_head.weight"),
    ],
)
def test_a_map_that_cannot_work_is_refused(saved, options, message):
    with pytest.raises(ValueError, match=message):
        load(saved[1], **options)
