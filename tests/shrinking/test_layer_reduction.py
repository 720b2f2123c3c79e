import copy

import pytest
import torch
from torch import nn

import torchsparse_ext as tsx
from tests import models
from tests.models import Snapshot, logits, reloaded
from tests.numerics import assert_outputs_close
from torchsparse_ext import KeepLayers

STACKS = {
    "bert": (lambda depth: models.bert(num_hidden_layers=depth), "bert.encoder.layer"),
    "gpt2": (lambda depth: models.gpt2(n_layer=depth), "transformer.h"),
    "llama": (lambda depth: models.llama(num_hidden_layers=depth), "model.layers"),
}


@pytest.mark.parametrize(("build", "stack"), STACKS.values(), ids=STACKS)
def test_a_student_is_a_shallower_model_with_the_chosen_layers(build, stack, tmp_path):
    teacher = build(4).eval()
    student = tsx.compress(copy.deepcopy(teacher), [KeepLayers(stack, [1, 3])]).finalize()
    for place, index in enumerate([1, 3]):
        layers = student.get_submodule(stack)[place], teacher.get_submodule(stack)[index]
        assert_outputs_close(*(layer.state_dict() for layer in layers))
    built_shallow = type(student)(student.config).eval()
    built_shallow.load_state_dict(student.state_dict())
    assert torch.equal(logits(built_shallow), logits(student))
    for depth in (4, 2):
        loaded = reloaded(student, lambda depth=depth: build(depth), tmp_path)
        assert torch.equal(logits(loaded), logits(student))
        assert loaded.config.num_hidden_layers == 2


def test_the_student_generates_with_a_cache_and_leaves_a_shared_config_alone():
    teacher, prompt = models.gpt2(n_layer=4, initializer_range=0.5), models.tokens()[1:, :3]
    student = type(teacher)(teacher.config).eval()
    tsx.compress(student, [KeepLayers(r"\.h$", [0, 3])])
    texts = [student.generate(prompt, max_new_tokens=4, use_cache=cache) for cache in (True, False)]
    assert torch.equal(*texts) and teacher.config.n_layer == 4


def test_each_stack_of_an_encoder_decoder_has_its_own_depth():
    model = models.t5(num_layers=3)
    tsx.compress(model, [KeepLayers("decoder.block", [0, 2])]).finalize()
    assert (model.config.num_layers, model.config.num_decoder_layers) == (3, 2)
    assert model.generate(models.tokens(), max_new_tokens=3, min_new_tokens=3).shape == (4, 4)


def test_other_rules_see_the_student_and_a_run_resumes(tmp_path):
    rules = [tsx.Prune(r"layers\.0\.linear1", 0.5, pattern="rows"), KeepLayers("layers", [1])]
    model = models.Encoder().eval()
    second = model.encoder.layers[1]
    tsx.compress(model, rules).step()
    assert isinstance(second.linear1, tsx.SparseLinear) and model.encoder.num_layers == 1
    compressor = tsx.compress(reloaded(model, models.Encoder, tmp_path), rules)
    assert compressor.steps == 1
    assert_outputs_close(
        logits(reloaded(compressor.pack(), models.Encoder, tmp_path)), logits(model)
    )


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        (lambda: [KeepLayers("blocks", [0])], "matches no ModuleList.*'encoder.block'"),
        (lambda: [KeepLayers("encoder.block", [0, 2])], "encoder.block: it has layers 0 to 1"),
        (lambda: [KeepLayers("encoder.block", [0, 0])], "once at most"),
        (lambda: [KeepLayers("encoder.block", [1])], "keep layer 0 as the first"),
        (lambda: [KeepLayers("encoder.block", [])], "must list the indices"),
        (lambda: [KeepLayers("block", [0]), tsx.Prune(r"block\.1", 0.5)], "matches no layer"),
        (lambda: [KeepLayers(nn.ModuleList, [0]), tsx.Prune("q", 2)], "share of zeros"),
    ],
)
def test_a_wrong_recipe_leaves_the_teacher_whole(rules, message):
    snapshot = Snapshot(models.t5())
    with pytest.raises(ValueError, match=message):
        tsx.compress(snapshot.model, rules())
    snapshot.assert_unchanged()
    assert snapshot.model.config.num_layers == 2
