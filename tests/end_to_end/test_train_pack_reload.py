"""Schedule, train, pack, save, reload."""

import subprocess
import sys
from itertools import pairwise
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors import safe_open
from torch import nn

import torchsparse_ext as tsx
from tests import models
from tests.models import TRANSFORMERS, logits, one_shot, start_run, train, training_layers
from tests.numerics import DTYPES, assert_identical, assert_outputs_close

every_model = pytest.mark.parametrize("build", TRANSFORMERS.values(), ids=TRANSFORMERS)
pytestmark = pytest.mark.filterwarnings("error:.*(not reached|raw weight|stays dense)")


@every_model
def test_what_was_trained_is_what_is_packed_and_reloaded(build, tmp_path):
    model, optimizer, compressor = start_run(build)
    losses = train(model, optimizer, [0] * 10)
    assert losses[-1] < losses[0]
    weights = {name: layer.effective_weight() for name, layer in training_layers(model).items()}
    for layer in training_layers(model).values():
        assert models.pruned_count(layer) == round(0.8 * layer.weight.numel())
    expected = logits(model.eval())
    biases = {key: value.clone() for key, value in model.state_dict().items() if "bias" in key}

    assert compressor.pack() is model
    tsx.save(model, tmp_path / "model.safetensors")
    loaded = tsx.load(build().eval(), tmp_path / "model.safetensors")

    for packed in (model, loaded):
        for name, weight in weights.items():
            layer = packed.get_submodule(name)
            assert isinstance(layer, tsx.PackedLinear | tsx.PackedEmbedding)
            assert torch.equal(layer.weight, weight)
        assert all(torch.equal(packed.state_dict()[key], biases[key]) for key in biases)
        assert_outputs_close(logits(packed), expected)
    assert torch.equal(logits(loaded), logits(model))


@pytest.mark.parametrize("bits", [None, 1, 2, 3, 4, 5, 6, 7, 8])
@pytest.mark.parametrize("sparsity", [0.0, 0.4, 0.9])
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_width_and_sparsity_survives_a_file(tmp_path, dtype, sparsity, bits):
    for symmetric, group_size in [(True, 32), (bits == 1, None)]:
        model, rules = models.mlp(50, 27).to(dtype), [tsx.Prune(nn.Linear, sparsity)]
        if bits:
            rules += [tsx.Quantize(nn.Linear, bits, group_size=group_size, symmetric=symmetric)]
        compressor = tsx.compress(model, rules)
        expected = model[0].effective_weight()
        tsx.save(compressor.pack(), tmp_path / "m")
        loaded = tsx.load(models.mlp(50, 27).to(dtype), tmp_path / "m")
        assert_identical(loaded[0].weight, expected)


@pytest.mark.parametrize(("in_features", "group_size"), [(576, 128), (50, 32)])
def test_a_short_last_group_trains_packs_and_reloads(tmp_path, in_features, group_size):
    model, x = models.mlp(in_features), torch.randn(5, in_features)
    compressor = tsx.compress(model, [tsx.Quantize("0", 4, group_size=group_size)])
    model(x).square().sum().backward()
    assert model[0].weight.grad.any(0).all()
    torch.optim.SGD(model.parameters(), 0.1).step()
    expected = model(x)
    tsx.save(compressor.pack(), tmp_path / "m")
    assert_outputs_close(tsx.load(models.mlp(in_features), tmp_path / "m")(x), expected)


def test_convolutions_pack_and_reload(tmp_path):
    model, x = models.convnet().eval(), torch.randn(3, 4, 9, 9)
    rules = [tsx.Prune(nn.Conv2d, pattern="2:4"), tsx.Quantize(nn.Conv2d, 4)]
    compressor = tsx.compress(model, rules)
    expected, weight = model(x), model[0].effective_weight()
    assert (model[0].mask.reshape(-1, 4).sum(1) == 2).all()
    tsx.save(compressor.pack(), tmp_path / "m")
    loaded = tsx.load(models.convnet().eval(), tmp_path / "m")
    assert torch.equal(loaded[0].weight, weight) and torch.equal(loaded(x), expected)
    assert "slower than dense" in tsx.report(loaded)["0"].note


def sizes(tmp_path, sparsity, bits):
    """Bytes a weight, in the file and in memory after loading."""
    model, rules = nn.Linear(1024, 512, bias=False), [tsx.Prune(nn.Linear, sparsity)]
    rules += [tsx.Quantize(nn.Linear, bits)] if bits else []
    tsx.save(tsx.compress(model, rules).pack(), tmp_path / "m")
    loaded = tsx.load(nn.Linear(1024, 512, bias=False), tmp_path / "m")
    tensors = [
        value for m in loaded.modules() for value in vars(m).values() if torch.is_tensor(value)
    ]
    held = sum(
        t.untyped_storage().nbytes() for t in (*tensors, *loaded.parameters(), *loaded.buffers())
    )
    assert held == tsx.report(loaded).nbytes
    return (tmp_path / "m").stat().st_size / 2**19, held / 2**19


@pytest.mark.parametrize(
    ("sparsity", "bits", "file", "memory"),
    [(0.9, 4, 0.195, 0.19), (0.9, None, 0.53, 0.55), (0, 4, 0.52, 0.52), (0, 8, 1.02, 1.02)],
)
def test_file_and_memory_fall_in_line_with_bits_and_sparsity(
    tmp_path, sparsity, bits, file, memory
):
    found = sizes(tmp_path, sparsity, bits)
    assert found[0] <= file and found[1] <= memory


def test_more_sparsity_or_fewer_bits_shrink_the_file(tmp_path):
    by_sparsity = [sizes(tmp_path, sparsity, 4)[0] for sparsity in (0, 0.5, 0.8, 0.9, 0.99)]
    by_bits = [sizes(tmp_path, 0, bits)[0] for bits in range(8, 0, -1)]
    for series in (by_sparsity, by_bits):
        assert all(after < before for before, after in pairwise(series))


def test_a_new_process_loads_it_packed(tmp_path):
    model = one_shot(models.Encoder()).pack()
    tsx.save(model, tmp_path / "m")
    script = (
        "import sys, torch, torchsparse_ext as tsx; from tests import models\n"
        "model = tsx.load(models.Encoder().eval(), sys.argv[1])\n"
        "torch.save((models.logits(model), tsx.report(model)['embed'].kernel), sys.argv[2])"
    )
    command = [sys.executable, "-c", script, tmp_path / "m", tmp_path / "out"]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2])
    output, kernel = torch.load(tmp_path / "out")
    assert_outputs_close(output, logits(model))
    assert kernel == f"{tsx.backend_info()['cpu']} slices"


@every_model
def test_each_sequence_of_a_batch_gives_what_it_gives_alone(build):
    model, ids = one_shot(build()).pack(), models.tokens()
    alone = torch.cat([logits(model, row[None]) for row in ids])
    assert_outputs_close(logits(model, ids), alone)


@every_model
def test_finalize_changes_no_output_and_leaves_nothing_behind(build):
    model, optimizer, compressor = start_run(build)
    train(model, optimizer, range(10))
    expected, parameters = logits(model.eval()), list(model.parameters())
    assert compressor.finalize() is model is compressor.finalize()
    assert_outputs_close(logits(model), expected)
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert not optimizer._optimizer_step_post_hooks

    fresh = build()
    assert list(model.state_dict()) == list(fresh.state_dict())
    for ours, theirs in zip(model.modules(), fresh.modules(), strict=True):
        assert type(ours) is type(theirs) and vars(ours).keys() == vars(theirs).keys()
        for name, value in vars(theirs).items():
            if name.endswith("hooks"):
                assert len(getattr(ours, name)) == len(value)
            elif type(value) in (bool, int) and name != "training":
                assert getattr(ours, name) == value


@pytest.mark.parametrize(
    ("build", "head", "embedding"),
    [
        (models.gpt2, "lm_head", "transformer.wte"),
        (models.bert, "cls.predictions.decoder", "bert.embeddings.word_embeddings"),
    ],
)
def test_a_tied_head_has_one_mask_and_one_grid_and_is_saved_once(tmp_path, build, head, embedding):
    model = build()
    compressor = one_shot(model)
    model.tie_weights()
    first, second = model.get_submodule(embedding), model.get_submodule(head)
    assert first.weight is second.weight and first.mask.data_ptr() == second.mask.data_ptr()
    assert torch.equal(first.effective_weight(), second.effective_weight())

    tsx.save(compressor.pack(), tmp_path / "m")
    with safe_open(tmp_path / "m", "pt") as file:
        assert not [key for key in file.keys() if key.startswith(f"{head}.weight")]  # noqa: SIM118
    for packed in (model, tsx.load(build().eval(), tmp_path / "m")):
        packed.tie_weights()
        layers = packed.get_submodule(embedding), packed.get_submodule(head)
        assert layers[0].packed_weight is layers[1].packed_weight
        assert torch.equal(logits(packed), logits(model))


def test_a_packed_language_model_generates_the_same_text():
    model, prompt = models.gpt2(initializer_range=0.5), models.tokens()[1:, :3]
    compressor = one_shot(model)
    expected = model.generate(prompt, max_new_tokens=6, do_sample=False)
    assert torch.equal(
        compressor.pack().generate(prompt, max_new_tokens=6, do_sample=False), expected
    )


def test_t5_looks_at_a_packed_weight_without_decoding_it():
    model, ids = models.t5().eval(), models.tokens()
    compressor = tsx.compress(model, [tsx.Quantize("DenseReluDense", 4)])
    layer = model.encoder.block[0].layer[1].DenseReluDense.wo
    expected, weight = model(ids, labels=ids).logits, layer.effective_weight()
    compressor.pack()
    with mock.patch.object(layer.packed_weight, "decode", side_effect=AssertionError):
        assert_outputs_close(model(ids, labels=ids).logits, expected)
    assert torch.equal(layer.weight, weight) and layer.weight.tolist() == weight.tolist()
