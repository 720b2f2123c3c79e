"""The command says what was lost, and keeps the fidelity that was asked for."""

import json
import os
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers

import torchsparse_ext as tsx
from tests import hub, models
from tests.cli.helpers import BRIEFLY, UP, data_for, files, loaded
from torchsparse_ext.comparison.comparing import Reference

pytest.importorskip("typer", reason="needs the extra 'cli'")

pytestmark = pytest.mark.usefixtures("folder")

RECIPE = "out/compression_recipe.yaml"
ON_TEXT = "--data text --samples 24 --length 40"


@pytest.fixture
def embedder():
    """Its weights are large enough for the blocks to matter beside the embedding."""
    config = models.bert(
        num_hidden_layers=1, max_position_embeddings=64, initializer_range=0.2
    ).config
    hub.publish(transformers.BertModel(config), "embedder")
    Path("text").write_text(hub.prose(60))


@pytest.fixture
def steps_for_seconds(monkeypatch):
    """Make distillation take a step for each second, however fast the machine is."""
    monkeypatch.setattr(
        "torchsparse_ext.recommendation.distilling.timed", lambda _, seconds: range(int(seconds))
    )


def test_with_no_data_the_figure_is_labelled_as_made_up(run, embedder):
    models.resnet().save_pretrained("resnet")
    hub.image_processor().save_pretrained("resnet")
    for name, heading, data in (
        ("in", "same top answer", "the model's own samples"),
        ("embedder", "cosine to the original", "built-in English sentences"),
        ("resnet", "same top answer", "drawn pictures"),
    ):
        table = run(f"compress {name} --out out --overwrite")
        assert heading in table and f"measured on {data}; your data may differ" in table
        assert "warning" not in run.stderr


def test_a_large_loss_is_a_warning_that_names_the_remedy(run, embedder):
    found = run("compress embedder --out out --sparsity 0.9 --json")
    assert found["fidelity"] == found["cosine"] < 0.9 and found["is_made_up"]
    warning = rf"much was lost: the fidelity is {found['cosine']:.3f}.*--calibration.*--fidelity"
    assert re.search(warning, run.stderr)


def test_a_model_that_runs_on_nothing_made_up_is_compressed_with_a_warning(run):
    transformers.BertForMultipleChoice(hub.minilm().config).save_pretrained("in")
    assert run("compress in --out out --json")["fidelity"] is None
    assert "what was lost could not be measured" in run.stderr


def test_the_recipe_beside_the_model_makes_it_again_and_is_what_recommend_gives(run):
    run(f"compress in --out out {BRIEFLY}")
    run(f"compress in --out again --recipe {RECIPE} {BRIEFLY}")
    assert torch.equal(models.logits(loaded()), models.logits(loaded("again")))
    tsx.recommend(loaded("in"), data_for("in").calibration).save("expected.yaml")
    texts = {
        Path(n).read_text() for n in (RECIPE, "again/compression_recipe.yaml", "expected.yaml")
    }
    assert len(texts) == 1


def test_the_smallest_trial_that_keeps_the_fidelity_is_saved_and_plotted(run, embedder):
    flags = f"{ON_TEXT} --fidelity 97% --goal size --plot out/trials.svg --json"
    found = run(f"compress embedder --out out {flags}")
    default, trials = found["trials"][0], found["trials"]
    (chosen,) = [trial for trial in trials if trial["is_chosen"]]
    passing = [t for t in trials if t["fidelity"] - t["standard_error"] >= 0.97]
    passing = [trial for trial in passing if trial["failed_check"] is None]
    assert chosen["nbytes"] == min(t["nbytes"] for t in passing) < 0.8 * default["nbytes"]
    assert found["fidelity"] >= 0.97 and 0 < abs(found["fidelity"] - chosen["fidelity"]) < 0.01
    assert run.stderr.count("Trial ") == len(trials) and "much was lost" not in run.stderr
    assert "chosen" in Path("out/trials.svg").read_text()

    Path("unseen").write_text(hub.prose(60, seed=1))
    assert 0.965 < run("compare embedder out --data unseen --json")["fidelity"] < 0.99


def test_a_trial_that_misses_on_the_verification_examples_is_given_up(run, embedder, monkeypatch):
    def flattering(self, model):
        """Make the examples that the search chooses by, which it reads first, show no loss."""
        found = real(self, model)
        return perfect if self is first.setdefault("reference", self) else found

    real, first = Reference.fidelity_of, {}
    perfect = SimpleNamespace(value=1.0, standard_error=0.0, count=1000)
    monkeypatch.setattr(Reference, "fidelity_of", flattering)
    found = run(f"compress embedder --out out {ON_TEXT} --fidelity 0.99 --goal size --json")
    failed = [trial for trial in found["trials"] if trial["failed_check"] is not None]
    assert failed and not any(trial["is_chosen"] for trial in failed)
    assert found["fidelity"] >= 0.99 and "on other examples" in run.stderr


def test_too_few_answers_to_show_a_fidelity_get_a_warning(run):
    hub.publish(hub.distilbert(), "classifier")
    Path("r").write_text("- {type: quantize, targets: transformer, bits: 8}")
    run("compress classifier --out out --recipe r --data text --fidelity 0.98")
    assert re.search(r"only \d+ answers, and it takes at least 50 to show 0.98", run.stderr)


def test_goal_size_alone_keeps_the_defaults_fidelity_on_a_language_models_own_samples(run):
    found = run("compress in --out out --goal size --samples 4 --length 24 --json")
    default, chosen = found["trials"][0], next(t for t in found["trials"] if t["is_chosen"])
    assert chosen["fidelity"] >= default["fidelity"] and chosen["nbytes"] <= default["nbytes"]
    assert found["measured_on"] == "the model's own samples" and found["is_made_up"]


def test_the_search_times_the_shape_that_was_given_and_keeps_to_the_flags(
    run, embedder, monkeypatch
):
    shapes = set()
    monkeypatch.setattr(
        "torchsparse_ext.recommendation.costs._seconds", lambda _, x: shapes.add(len(x)) or 1.0
    )
    flags = f"{ON_TEXT} --fidelity 0.9 --shape 3x7 --bits 5 --embedding-bits 0 --json"
    assert run(f"compress embedder --out out {flags}")["shape"] == [3, 7] and shapes == {21}
    assert {layer["bits"] for layer in run("inspect out --json")["layers"]} == {5}


@pytest.mark.parametrize("flags", ["--sparsity 0.9", "--recipe r"])
def test_a_model_that_misses_the_fidelity_is_never_written(run, embedder, flags):
    Path("r").write_text("- {type: prune, targets: encoder, sparsity: 0.9}")
    before = files()
    error = run(f"compress embedder --out out {ON_TEXT} --fidelity 0.99 --goal speed {flags}", 1)
    assert re.search(r"0\.99\b.*[Aa]sk for less", error) and files() == before


def test_distillation_wins_fidelity_back_even_in_16_bits(run, embedder, steps_for_seconds):
    flags = f"{BRIEFLY} --sparsity 0.8 --bits 4 --dtype bfloat16 --overwrite --json"
    before = run(f"compress embedder --out out {flags} --minutes 0.02")["fidelity"]
    after = run(f"compress embedder --out out {flags} --minutes .5")["fidelity"]
    assert 1 - after < 0.9 * (1 - before)
    layers = [layer for layer in run("inspect out --json")["layers"] if "encoder" in layer["name"]]
    assert {(layer["bits"], round(layer["sparsity"], 2)) for layer in layers} == {(4, 0.8)}


def test_a_search_distils_within_its_minutes(run, embedder, steps_for_seconds):
    found = run(
        f"compress embedder --out out {ON_TEXT} --fidelity .9 --goal size --minutes .3 --json"
    )
    assert 0 < sum(trial["minutes"] for trial in found["trials"]) <= 0.3 + 1e-9
    assert found["fidelity"] >= 0.9


def test_the_recipe_for_encoders_runs_with_minutes(run, steps_for_seconds):
    hub.publish(hub.distilbert(), "classifier")
    shutil.copy(Path(__file__).parents[2] / "recipes" / "encoder.yaml", "r.yaml")
    after = run(f"compress classifier --out out --recipe r.yaml {BRIEFLY} --minutes .05 --json")
    assert after["after"]["pruned_layers_sparsity"] == pytest.approx(0.9, abs=1e-3)
    assert {layer["bits"] for layer in run("inspect out --json")["layers"]} == {4}


def test_the_compare_verb_gives_what_the_function_does(run):
    run("compress in --out out")
    Path("a.jsonl").write_text(json.dumps({"title": "not this one", "body": "but this text here"}))
    found = run("compare in out --data a.jsonl --column body --json")
    batch = {"input_ids": hub.tokenizer()("but this text here", return_tensors="pt").input_ids}
    expected = vars(tsx.compare(loaded("in"), loaded(), [batch]))
    del expected["speedup"]
    assert {key: found[key] for key in expected} == pytest.approx(expected) and found["speedup"] > 0
    assert found["after"]["file_nbytes"] == os.path.getsize("out/model.safetensors")
    assert "KL divergence" in run("compare in out") and tsx.report(loaded())[UP].bits == 4


def test_the_compare_verb_names_what_is_wrong(run):
    hub.publish(hub.distilgpt2(), "other")
    hub.publish(models.llama(vocab_size=70), "wider")
    assert "give the model that it was made from" in run("compare in other --data text", 1)
    assert "wider: the original's outputs have the shapes" in run("compare in wider --data text", 1)
    assert "none: No such file" in run("compare in in --data none", 1)
