"""Small versions of the runs in docs/accuracy.md. The examples' tests train the encoder."""

import copy
import json
import re
import sys
from pathlib import Path

import pytest

import torchsparse_ext as tsx
from tests import hub, models
from tests.calibration.helpers import BLOCKS, calibrated, error, text

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("build", [models.gpt2, models.llama])
def test_the_recipe_for_language_models_keeps_their_outputs(build):
    dense = build(initializer_range=0.1)
    model = tsx.pack(calibrated(dense, ROOT / "recipes" / "causal-lm.yaml", text(4)))
    bits = {row.name: row.bits for row in tsx.report(model).layers if row.state == "packed"}
    assert {bits[name] for name in bits if re.search(BLOCKS, name)} == {4}
    assert {bits[name] for name in bits if not re.search(BLOCKS, name)} == {8}
    layers = dict(model.named_modules())
    rounded = {name for name in layers if getattr(layers[name], "activation_quantizer", None)}
    assert rounded == {name for name in bits if re.search(BLOCKS, name)}
    nearest = tsx.compress(copy.deepcopy(dense), tsx.Quantize(BLOCKS, 4)).pack()
    ids = models.tokens(seed=50, batch=32)
    assert error(model, dense, ids) < 0.7 * error(nearest, dense, ids)


def test_the_recipe_for_encoders_rounds_inputs_from_the_start_and_weights_at_the_end():
    model = models.bert().eval()
    compressor = tsx.compress(model, ROOT / "recipes" / "encoder.yaml", total_steps=1)
    layers = [m for name, m in models.training_layers(model).items() if re.search(BLOCKS, name)]
    compressor.calibrate(text(4))
    rounding = [layer.activation_quantizer.frozen() for layer in layers]
    assert {(each.bits, each.grid.symmetric, each.range) for each in rounding} == {(8, False, None)}
    assert {layer.current_bits for layer in layers} == {None}
    compressor.step()
    compressor.calibrate(text(4))
    assert {(m.current_bits, m.quantization.grid.group_size) for m in layers} == {(4, 256)}


def test_the_language_model_benchmark_runs_on_a_tiny_model(tmp_path, monkeypatch):
    script = pytest.importorskip("benchmarks.language_models")
    hub.publish(models.llama(max_position_embeddings=128), tmp_path / "tiny")
    (tmp_path / "text.txt").write_text(hub.TEXT * 20)
    sizes = {"WINDOW": 32, "CALIBRATION_WINDOWS": 4, "TEST_WINDOWS": 2, "PROMPT_TOKENS": 4}
    for name, value in {**sizes, "MODELS": [str(tmp_path / "tiny")]}.items():
        monkeypatch.setattr(script, name, value)
    files = [f"--{role}={tmp_path / 'text.txt'}" for role in ("calibration", "test")]
    for measure in ("quality", "speed"):
        options = [f"--folder={tmp_path / 'runs'}", "-k", "dense|int4 gptq|2:4 refit"]
        monkeypatch.setattr(sys, "argv", ["language_models", measure, *files, *options])
        script.main()
    refit, dense, gptq = (json.loads(p.read_text()) for p in sorted(tmp_path.glob("runs/*.json")))
    for row in (refit, gptq):
        assert row["perplexity"] == pytest.approx(dense["perplexity"], rel=0.05)
        assert row["megabytes"] < dense["megabytes"] and row.keys() >= {"reading", "writing"}
        assert dense["kl"] == 0 < row["kl"] < 0.05
