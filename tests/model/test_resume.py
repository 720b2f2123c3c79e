"""State dicts and copies of a model in training."""

import copy
import io
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import torchsparse_ext as tsx
from tests import models
from tests.models import TRANSFORMERS, Snapshot, logits, start_run, train, training_layers
from tests.numerics import assert_outputs_close

every_model = pytest.mark.parametrize("build", TRANSFORMERS.values(), ids=TRANSFORMERS)


def through_pickle(value, weights_only=True):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=weights_only)


def resumed_from_a_file(build, rules, steps, folder):
    """Save after `steps`, check that as many more repeat exactly, and return the new compressor."""
    model, optimizer, _ = start_run(build, rules)
    train(model, optimizer, range(steps))
    tsx.save(model, folder / "run")
    saved, later = through_pickle(optimizer.state_dict()), range(steps, 2 * steps)
    expected = train(model, optimizer, later)

    model, optimizer, compressor = start_run(lambda: tsx.load(build(), folder / "run"), rules)
    optimizer.load_state_dict(saved)
    assert train(model, optimizer, later) == expected
    return compressor


@every_model
@pytest.mark.parametrize("scope", ["layer", "global"])
def test_a_resumed_run_equals_an_unbroken_one(build, scope):
    model, optimizer, _ = start_run(build, models.scheduled_rules(scope=scope))
    train(model, optimizer, range(5))
    saved = through_pickle((model.state_dict(), optimizer.state_dict()))
    expected = train(model, optimizer, range(5, 10))

    model, optimizer, compressor = start_run(build, models.scheduled_rules(scope=scope))
    model.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1])
    assert compressor.steps == 5
    assert train(model, optimizer, range(5, 10)) == expected


def test_a_run_resumes_in_a_new_process(tmp_path):
    model, optimizer, _ = start_run(models.Encoder)
    train(model, optimizer, range(5))
    torch.save((model.state_dict(), optimizer.state_dict()), tmp_path / "run.pt")
    script = (
        "import sys, torch; from tests.models import *\n"
        "model, optimizer, _ = start_run(Encoder)\n"
        "for part, state in zip((model, optimizer), torch.load(sys.argv[1])):\n"
        "    part.load_state_dict(state)\n"
        "print(*train(model, optimizer, range(5, 10)))"
    )
    command = [sys.executable, "-c", script, tmp_path / "run.pt"]
    printed = subprocess.check_output(command, cwd=Path(__file__).parents[2])
    expected = train(model, optimizer, range(5, 10))
    assert list(map(float, printed.split())) == pytest.approx(expected, rel=1e-6)


@every_model
@pytest.mark.parametrize("compress_first", [False, True])
def test_save_in_training_leaves_the_model_alone_and_resumes(build, tmp_path, compress_first):
    model, optimizer, _ = start_run(build)
    train(model, optimizer, range(5))
    snapshot = Snapshot(model)
    tsx.save(model, tmp_path / "m")
    snapshot.assert_unchanged()

    loaded = build() if compress_first else tsx.load(build(), tmp_path / "m")
    compressor = tsx.compress(loaded, models.scheduled_rules())
    if compress_first:
        tsx.load(loaded, tmp_path / "m")
    assert (compressor.steps, compressor.total_steps) == (5, 10)
    assert torch.equal(logits(loaded), logits(model))
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("rules", "total_steps", "message"),
    [
        ([tsx.Prune("2", 0.5, pattern="4x1"), tsx.Quantize("2", 4)], 10, "^2: .*pattern='unstr"),
        ([tsx.Prune("2", 0.5), tsx.Quantize("2", 4, group_size=32)], 10, "^2: .*group_size=128"),
        ([tsx.Prune("2", 0.5), tsx.Quantize("2", 8)], 10, "^2: .*bits=4"),
        ([tsx.Prune("2", 0.5), tsx.Quantize("2", 4)], 20, "pass total_steps=10"),
    ],
)
def test_a_checkpoint_of_other_rules_is_refused_whole(tmp_path, rules, total_steps, message):
    source, model = models.mlp(), models.mlp()
    tsx.compress(source, [tsx.Prune("2", 0.5), tsx.Quantize("2", 4)], total_steps=10)
    tsx.save(source, tmp_path / "m")
    tsx.compress(model, rules, total_steps=total_steps)
    snapshot = Snapshot(model)
    with pytest.raises(ValueError, match=message):
        model.load_state_dict(source.state_dict())
    with pytest.raises(ValueError, match=message.lstrip("^")):
        tsx.load(model, tmp_path / "m")
    snapshot.assert_unchanged()


def test_attach_refuses_a_total_other_than_the_resumed_one():
    source, model, rules = models.mlp(), models.mlp(), [tsx.Prune("2", 0.5)]
    tsx.compress(source, rules, total_steps=10)
    compressor = tsx.compress(model, rules)
    model.load_state_dict(source.state_dict())
    with pytest.raises(ValueError, match="pass total_steps=10"):
        compressor.attach(torch.optim.SGD(model.parameters()), total_steps=11)


@pytest.mark.parametrize("scope", ["layer", "row", "global"])
def test_a_dense_checkpoint_loads_and_is_ranked_afresh(scope):
    source, model = models.mlp(), models.mlp()
    rules = [tsx.Prune(nn.Linear, 0.7, scope=scope), tsx.Quantize(nn.Linear, 4)]
    tsx.compress(model, rules)
    model.load_state_dict(source.state_dict())
    tsx.compress(source, rules)
    torch.testing.assert_close(model.state_dict(), source.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("build", [models.bert, models.gpt2])
def test_save_pretrained_holds_the_raw_weights_and_then_the_final_ones(build, tmp_path):
    model, optimizer, compressor = start_run(build)
    train(model, optimizer, range(10))
    model.save_pretrained(tmp_path / "raw")
    raw = type(model).from_pretrained(tmp_path / "raw")
    assert all(
        torch.equal(value, model.get_parameter(key)) for key, value in raw.named_parameters()
    )

    resumed, _, resumed_compressor = start_run(build)
    resumed.load_state_dict(load_file(tmp_path / "raw" / "model.safetensors"), strict=False)
    expected = logits(model.eval())
    assert resumed_compressor.steps == 10 and torch.equal(logits(resumed.eval()), expected)

    compressor.finalize().save_pretrained(tmp_path / "final")
    assert_outputs_close(logits(type(model).from_pretrained(tmp_path / "final")), expected)


@every_model
@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        lambda model: through_pickle(model, weights_only=False),
        lambda model: torch.optim.swa_utils.AveragedModel(model).module,
    ],
    ids=["deepcopy", "pickle", "averaged"],
)
def test_a_copy_runs_and_is_independent(build, duplicate):
    model, optimizer, compressor = start_run(build)
    train(model, optimizer, range(3))
    twin, expected = duplicate(model), logits(model)
    train(model, optimizer, range(3, 10))
    assert torch.equal(logits(twin), expected)
    twin.load_state_dict(model.state_dict())
    assert torch.equal(logits(twin), logits(model))

    compressor.pack()
    assert training_layers(twin) and torch.equal(logits(duplicate(model)), logits(model))


def test_weight_averaging_follows_the_masks():
    model, optimizer, _ = start_run(models.Encoder)
    averaged = torch.optim.swa_utils.AveragedModel(model)
    for step in range(10):
        train(model, optimizer, [step])
        averaged.update_parameters(model)
    assert torch.equal(averaged.module.embed.mask, model.embed.mask)
    assert logits(averaged).isfinite().all()


@pytest.mark.parametrize("sparsity", [0.2, 0.9])
def test_rules_that_a_checkpoint_did_not_have_catch_up_at_the_next_step(sparsity):
    source, model = models.mlp(), models.mlp()
    compressor = tsx.compress(source, [tsx.Prune("0", 0.5)])
    for _ in range(5):
        compressor.step()
    rules = [tsx.Prune("0", sparsity), tsx.Quantize("0", 4, schedule=tsx.Schedule(3))]
    compressor = tsx.compress(model, rules)
    model.load_state_dict(source.state_dict())
    assert tsx.report(model)["0"].sparsity == 0.5
    compressor.step()
    assert (round(tsx.report(model)["0"].sparsity, 3), model[0].current_bits) == (sparsity, 4)


def test_finishing_above_the_target_is_pointed_out():
    source, model = models.mlp(), models.mlp()
    tsx.compress(source, [tsx.Prune("0", 0.5)])
    compressor = tsx.compress(model, [tsx.Prune("0", 0.2)])
    model.load_state_dict(source.state_dict())
    with pytest.warns(UserWarning, match=r"sparsity 0\.5, above 0\.2"):
        compressor.pack()
