"""The `torchsparse-ext` command, on tiny models in local folders."""

import json
import math
import os
import re
import shutil
import signal
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

import torchsparse_ext as tsx
from tests import hub, models
from tests.cli.helpers import BRIEFLY, UP, data_for, files, loaded
from tests.numerics import assert_outputs_close
from torchsparse_ext.cli import main

pytest.importorskip("typer", reason="needs the extra 'cli'")


from torchsparse_ext.cli import info_command, measurements
from torchsparse_ext.cli.flag_rules import Flags

WRITTEN = ("compression_recipe.yaml", "config.json", "model.safetensors")

pytestmark = pytest.mark.usefixtures("folder")


def test_the_defaults_give_a_folder_that_generates(run):
    table = run("compress in --out new/out")
    assert "bytes on disk" in table and "ms to generate a token" in table
    exec("\n".join(line.strip() for line in table.splitlines()[-2:]), names := {})
    report = tsx.report(names["model"])
    assert {layer.state for layer in report.layers} == {"packed"}
    assert (report[UP].bits, report["lm_head"].bits, report.sparsity) == (4, 8, 0)

    tokenizer = transformers.AutoTokenizer.from_pretrained("new/out")
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "hi"}], return_tensors="pt")
    ids = names["model"].generate(prompt["input_ids"], min_new_tokens=7)
    assert ids.shape[1] == prompt["input_ids"].shape[1] + 7
    assert sorted(os.listdir()) == ["in", "new", "text"]
    assert {path.stat().st_mode for path in Path("new/out").iterdir()} == {os.stat("text").st_mode}


def described(model, calibrated=True, **given):
    """Return each rule that the flags give, without its targets."""
    flags = Flags(**dict.fromkeys(Flags.__annotations__) | given)
    shown = ("bits", "group_size", "symmetric", "grid", "rounding")
    return [
        tuple(getattr(rule, name) for name in shown if hasattr(rule, name))
        for rule in flags.rules(model, calibrated)
    ]


BLOCKS_4, INPUTS_8 = (4, 32, True, "full_range", "refit"), (8, False, None)
HEAD_8 = (8, 32, True, None, "nearest")
LM_HEAD_8 = (8, 32, True, "full_range", "nearest")


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, [BLOCKS_4, LM_HEAD_8, INPUTS_8]),
        ({"activation_bits": 0}, [BLOCKS_4, LM_HEAD_8]),
        ({"activation_bits": 6}, [BLOCKS_4, LM_HEAD_8, (6, False, None)]),
        ({"bits": 0}, [LM_HEAD_8]),
        ({"bits": 3, "embedding_bits": 0}, [(3, 32, True, "full_range", "refit"), INPUTS_8]),
        ({"bits": 1, "embedding_bits": 0}, [(1, 32, True, None, "refit"), INPUTS_8]),
        ({"bits": 0, "group_size": 16}, [(8, 16, True, "full_range", "nearest")]),
        ({"bits": 0, "embedding_bits": 4}, [(4, 32, True, "full_range", "nearest")]),
    ],
    ids=str,
)
def test_flags_override_the_defaults_of_a_causal_language_model(given, expected):
    assert described(models.llama(), **given) == expected


@pytest.mark.parametrize(
    ("bits", "symmetric", "grid"), [(3, False, None), (4, True, "full_range"), (5, False, None)]
)
def test_without_calibration_only_4_bits_take_the_full_range(bits, symmetric, grid):
    blocks = described(models.llama(), calibrated=False, bits=bits)[0]
    assert blocks == (bits, 32, symmetric, grid, "nearest")


@pytest.mark.parametrize("build", [models.bert, models.t5])
def test_other_models_get_8_bits_by_row_and_are_asymmetric_below_that(build):
    assert described(build()) == [(8, None, True, None, "gptq"), HEAD_8, INPUTS_8]
    assert described(build(), bits=4, activation_bits=0) == [(4, 32, False, None, "gptq"), HEAD_8]


@pytest.mark.parametrize("build", [hub.smollm, lambda: models.gpt2(n_positions=512)])
def test_the_recipe_for_language_models_is_the_default(run, build):
    hub.publish(build(), "lm")
    shutil.copy(Path(__file__).parents[2] / "recipes" / "causal-lm.yaml", "r.yaml")
    run(f"compress lm --out out {BRIEFLY}")
    run(f"compress lm --out again --recipe r.yaml {BRIEFLY}")
    assert torch.equal(models.logits(loaded()), models.logits(loaded("again")))


def test_the_figures_are_those_of_the_two_models(run):
    found = run(f"compress in --out out --sparsity 50% --activation-bits 8 {BRIEFLY} --json")
    held_out = data_for("in").held_out
    ids = torch.cat([batch["input_ids"] for batch in held_out])
    for when, name in (("before", "in"), ("after", "out")):
        model, figures = loaded(name), found[when]
        assert figures["perplexity"] == pytest.approx(math.exp(model(ids, labels=ids).loss.item()))
        assert figures["file_nbytes"] == Path(name, "model.safetensors").stat().st_size
        assert figures["nbytes"] == tsx.report(model).nbytes
    expected = tsx.compare(loaded("in"), model, held_out)
    assert found["fidelity"] == found["agreement"] == expected.agreement
    assert found["kl"] == pytest.approx(expected.kl) and not found["is_made_up"]
    row = tsx.report(model)[UP]
    assert (row.sparsity, row.bits, row.activation_bits) == (0.5, 4, 8)


def test_the_sparsity_that_was_asked_for_is_shown_beside_the_whole_models(run):
    table = " ".join(run("compress in --out out --sparsity 0.75").split())
    whole = tsx.report(loaded()).sparsity
    assert 0 < whole < 0.74  # the embedding is not pruned
    assert f"pruned layers - 75.0% sparsity of the whole model 0.0% {whole:.1%}" in table
    assert "also counts the layers that are not pruned" in table

    after = run("compress in --out again --sparsity 0.75 --json")["after"]
    assert (after["pruned_layers_sparsity"], after["sparsity"]) == (0.75, whole)
    assert "pruned" not in run("compress in --out quantized")


def test_calibration_changes_the_weights_in_the_same_way_however_its_text_was_saved(run):
    run("compress in --out plain")
    run(f"compress in --out out {BRIEFLY}")
    Path("text").write_text(hub.prose(20), "utf-16", newline="\r\n")
    run(f"compress in --out again {BRIEFLY}")
    plain, first, again = (loaded(n).get_submodule(UP).weight for n in ("plain", "out", "again"))
    assert torch.equal(first, again) and not torch.equal(first, plain)


def test_with_text_the_flags_prune_by_refit(run):
    run(f"compress in --out out --sparsity 0.7 --bits 0 --embedding-bits 0 {BRIEFLY}")
    compressor = tsx.compress(loaded("in"), tsx.Prune("layers", 0.7, criterion="refit"))
    compressor.calibrate(data_for("in").calibration)
    assert_outputs_close(models.logits(loaded()), models.logits(compressor.pack()))


def test_a_recipe_does_what_it_does_in_python(run):
    Path("r.yaml").write_text("- {type: prune, targets: mlp, sparsity: 0.8}")
    run("compress in --recipe r.yaml --out out")
    expected = tsx.compress(loaded("in"), "r.yaml").pack()
    assert_outputs_close(models.logits(loaded()), models.logits(expected))


def test_a_model_that_only_loses_layers_is_a_plain_one(run):
    Path("r.yaml").write_text("- {type: keep_layers, targets: layers$, layers: [1]}")
    run("compress in --recipe r.yaml --out out")
    assert torch.equal(
        loaded().model.layers[0].mlp.up_proj.weight, loaded("in").get_submodule(UP).weight
    )
    assert os.stat("out/model.safetensors").st_mode == os.stat("text").st_mode


@pytest.mark.parametrize("build", [models.gpt2, models.bert, models.t5])
def test_other_families_keep_their_class(run, build):
    hub.publish(model := build(), "other")
    run(f"compress other --out out --sparsity 2:4 --bits 0 --dtype BFloat16 {BRIEFLY}")
    packed = type(model).from_pretrained("out")
    patterns = {(layer.pattern, layer.bits) for layer in tsx.report(packed).layers}
    assert patterns == {(None, None), (None, 8), ("2:4", None)} and packed.dtype == torch.bfloat16


def test_a_model_of_images_keeps_its_preprocessor_and_replaces_all_of_an_earlier_model(run):
    models.resnet().save_pretrained("resnet")
    hub.image_processor().save_pretrained("resnet")
    assert "does not read text" in run("compress resnet --out out --calibration text", 1)
    hub.publish(hub.smollm(), "out")
    Path("out/notes.txt").write_text("mine")
    run("compress resnet --out out --overwrite")
    names = [
        "compression_recipe.yaml",
        "config.json",
        "model.safetensors",
        "notes.txt",
        "preprocessor_config.json",
    ]
    assert sorted(os.listdir("out")) == names
    assert {layer["bits"] for layer in run("inspect out --json")["layers"]} == {8}


def test_all_that_lies_beside_the_weights_is_carried_over_unchanged(run):
    carried = ["modules.json", "1_Pooling/config.json", "2_Dense/model.safetensors", "modeling.py"]
    carried += ["additional_chat_templates/tools.jinja", "LICENSE"]
    for name in [*carried, "onnx/model.onnx", "pytorch_model.bin", ".git/HEAD"]:
        Path("in", name).parent.mkdir(exist_ok=True)
        Path("in", name).write_text("{}")
    for out in ("in/first", "in/second", "in/second --overwrite"):
        run(f"compress in --out {out} {BRIEFLY}")
    found = {
        str(p.relative_to("in/second")): p for p in Path("in/second").rglob("*") if p.is_file()
    }
    carried += ["generation_config.json", "tokenizer.json", "tokenizer_config.json"]
    assert found.keys() == {*carried, "chat_template.jinja", *WRITTEN}
    assert all(found[name].read_bytes() == Path("in", name).read_bytes() for name in carried)

    hub.publish(hub.distilgpt2(), "other")
    run("compress other --out in/second --overwrite")
    assert not any(found[name].exists() for name in (*carried[:3], carried[4]))


def test_sigterm_leaves_nothing_behind(monkeypatch):
    before = files()
    monkeypatch.setattr(measurements, "_add_speed_", lambda *_: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        main(["compress", "in", "--out", "out"])
    assert files() == before


def test_a_model_of_text_and_pictures_is_measured_on_both(run):
    tower = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
    tower |= {"num_attention_heads": 2}
    text, vision = tower | {"vocab_size": 9}, tower | {"image_size": 8, "patch_size": 4}
    config = transformers.CLIPConfig(text_config=text, vision_config=vision)
    transformers.CLIPModel(config).save_pretrained("clip")
    after = (found := run("compress clip --out out --json"))["after"]
    assert 0.99 < found["cosine"] < 1 and found["measured_on"] == "random inputs"
    assert tsx.report(transformers.CLIPModel.from_pretrained("out")).nbytes == after["nbytes"]


def test_a_folder_that_fills_up_during_the_work_is_not_overwritten(run, monkeypatch):
    def another_run(*_):
        Path("out/config.json").write_text("theirs")

    os.mkdir("out")
    monkeypatch.setattr(measurements, "_add_speed_", another_run)
    assert "is not empty" in run("compress in --out out", 1)
    assert [path.read_text() for path in Path("out").iterdir()] == ["theirs"]


def edited_config(**fields):
    path = Path("in/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def saved_in_training():
    tsx.compress(loaded("in"), tsx.Prune("mlp", 0.9)).model.save_pretrained("in")


SMALL = {
    "Gemma3": {"head_dim": 8},
    "Qwen2Moe": {
        "num_experts": 4,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 32,
    },
}


def replaced_by(name, **options):
    def save():
        cls = getattr(transformers, name)
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
        config = cls.config_class(vocab_size=models.VOCAB, num_hidden_layers=1, **sizes, **options)
        cls(config).save_pretrained("in")

    return save


def test_what_stays_dense_is_counted_in_bytes_and_the_largest_is_named(capfd):
    replaced_by("MambaForCausalLM", state_size=64)()
    assert main(["compress", "in", "--out", "out", "--json"]) == 0
    out, err = capfd.readouterr()
    left, whole = (
        json.loads(out)["after"]["uncompressed_nbytes"],
        json.loads(out)["before"]["nbytes"],
    )
    assert left == sum(parameter.nbytes for parameter in loaded().parameters())
    assert re.search(rf"{left / whole:.0%} of the model's bytes stay dense.*layers\.0\.mixer,", err)


@pytest.mark.parametrize("options", ["", "--calibration text --samples 8 --length 16"])
@pytest.mark.parametrize("name", ["Mixtral", "Qwen2Moe", "Gemma3", "Falcon"])
def test_a_result_keeps_its_dtype_and_only_routers_stay_dense(run, name, options):
    replaced_by(f"{name}ForCausalLM", num_key_value_heads=2, **SMALL.get(name, {}))()
    loaded("in").bfloat16().save_pretrained("in")
    found = run(f"compress in --out out {options} --json")
    assert found["after"]["nbytes"] < found["before"]["nbytes"]
    assert {parameter.dtype for parameter in loaded().parameters()} == {torch.bfloat16}
    dense = {row.name.split(".")[-1] for row in tsx.report(loaded()).layers if row.state == "dense"}
    assert dense == {"Mixtral": {"gate"}, "Qwen2Moe": {"gate", "shared_expert_gate"}}.get(
        name, set()
    )


def test_given_activation_bits_reach_the_convolutions_that_stay_floats():
    model = transformers.ResNetModel(
        transformers.ResNetConfig(hidden_sizes=[8, 64], depths=[1, 2], embedding_size=8)
    )
    flags = Flags(**dict.fromkeys(Flags.__annotations__) | {"activation_bits": 6})
    rows = tsx.report(tsx.compress(model, flags.rules(model, False)).model).layers
    found = {(row.bits, row.activation_bits) for row in rows if "stages" in row.name}
    assert found == {(None, 6), (8, 6)}


def test_a_speech_model_gets_8_bits_by_row_and_rounded_inputs():
    sizes = {"d_model": 96, "encoder_layers": 1, "decoder_layers": 1, "max_source_positions": 200}
    model = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**sizes))
    assert described(model, False) == [(8, None, True, None, "nearest"), HEAD_8, INPUTS_8]
    rules = Flags(**dict.fromkeys(Flags.__annotations__)).rules(model, False)
    assert {row.state for row in tsx.report(tsx.compress(model, rules).pack()).layers} == {"packed"}


def test_a_result_that_is_larger_than_its_source_is_warned_of(capfd):
    loaded("in").bfloat16().save_pretrained("in")
    assert main(["compress", "in", "--out", "out", "--bits", "0", "--dtype", "float32"]) == 0
    assert "out is larger than its source" in capfd.readouterr().err


def recipe(rule):
    return lambda: Path("r").write_text(f"- {{type: prune, sparsity: 0.5, {rule}}}")


@pytest.mark.parametrize(
    ("command", "prepare", "message"),
    [
        ("nobody/nothing", None, "nobody/nothing: no such folder, and the Hub"),
        ("./a/b/c", None, "./a/b/c: no such folder"),
        ("text", None, "text: it is not a folder with a config.json"),
        ("in", lambda: Path("in/config.json").write_text("{"), "config.json"),
        ("in", lambda: os.truncate("in/model.safetensors", 99), "in: it cannot be loaded"),
        ("in", lambda: edited_config(num_hidden_layers=3), "lack model.layers.2.* random"),
        ("in", lambda: edited_config(architectures=["Mine"]), "transformers has no Mine"),
        ("in", lambda: edited_config(quantization_config={}), "compressed already"),
        ("in", saved_in_training, r"masks would be lost.*pack\(\)"),
        ("in --embedding-bits 4", lambda: models.vit().save_pretrained("in"), "no token embedding"),
        ("in --bits 0", lambda: models.vit().save_pretrained("in"), "give --bits or --sparsity"),
        ("in --calibration text", replaced_by("BertForMultipleChoice"), "not run on text alone"),
        ("in", lambda: Path("out").touch(), "out: is a file"),
        ("in", lambda: Path("out/x").mkdir(parents=True), "out: is not empty.*--overwrite"),
        ("in --out in/. --overwrite", None, "holds the original model"),
        ("in --out text/out", None, "cannot be written"),
        ("in", lambda: os.symlink("nowhere", "out"), "out: cannot be written"),
        ("in --calibration none", None, "none: No such file"),
        ("in --calibration text", lambda: Path("text").write_text("\n"), "text: it is empty"),
        ("in --calibration text", lambda: Path("text").write_text("a"), "text: it is too short"),
        (
            "in --calibration text",
            lambda: Path("text").write_bytes(b"\xe9!"),
            "text: line 1 is not",
        ),
        ("in --sparsity 90", None, "--sparsity: .*share of zeros.*found 90"),
        ("in --sparsity 0,5", None, "--sparsity: write it as 0.5"),
        ("in --sparsity 2:5", None, "model.layers.0.*divisible by 5"),
        ("in --bits 0 --embedding-bits 0", None, "nothing to do"),
        ("in --activation-bits 1", None, "--activation-bits: give 2 to 8, or 0"),
        ("in --fidelity 98", None, "--fidelity: .*at most 1, as in 0.98; found 98"),
        ("in --fidelity high", None, "--fidelity: write it as 0.98 or 98%"),
        ("in --fidelity nan", None, "--fidelity: it must be a number"),
        ("in --fidelity 0.9", lambda: models.bert().save_pretrained("in"), "add --calibration"),
        ("in --fidelity .9 --data text", lambda: Path("text").write_text("a b"), "too few differ"),
        ("in --minutes 1", None, "--minutes needs examples"),
        ("in --minutes inf --data text", None, "--minutes must be a number"),
        ("in --shape 4by48", None, "--shape: write it as 4x48"),
        ("in --shape 0x48", None, "--shape: write it as 4x48"),
        ("in --shape 1x513", None, "--shape: the model takes up to 512 tokens"),
        ("in --shape 1x2x3", None, "--shape: this model's input has 2 sizes"),
        ("in --column text", None, "add --calibration"),
        ("in --data text --column text", None, "text: it is plain text, which has no columns"),
        ("in --plot p.png", None, "--plot shows the trials of a search"),
        ("in --goal size --plot p.doc", None, "--plot: name a .png"),
        ("in --goal size --plot no/p.png", None, "--plot: the folder no does not exist"),
        ("in --goal size --recipe r", None, "--goal and --recipe cannot"),
        ("in --device tpu9", None, "--device: torch cannot compute on 'tpu9'"),
        ("in --recipe r --bits 4", None, "--bits and --recipe cannot"),
        ("in --recipe r", None, "r: No such file"),
        ("in --recipe r", recipe("targets: nowhere"), "matches no layer"),
        ("in --recipe r", recipe("targets: mlp, schedule: {end: 0.5}"), "does not train"),
        ("in --recipe r", recipe("targets: mlp, criterion: movement"), "does not train"),
        ("in --recipe r", recipe("targets: mlp, criterion: wanda"), "add --calibration"),
    ],
)
def test_bad_input_gets_one_line_at_once_and_changes_nothing(
    run, monkeypatch, command, prepare, message
):
    monkeypatch.setattr(
        measurements, "_add_speed_", lambda *_: pytest.fail("a model was timed first")
    )
    if prepare:
        prepare()
    before = files()
    assert re.search(message, run(f"compress --out out {command}", 1))
    assert files() == before


@pytest.mark.parametrize("failure", [OSError(28, "No space left"), KeyboardInterrupt()], ids=repr)
def test_a_save_that_is_cut_short_leaves_the_old_folder_whole(monkeypatch, failure):
    def fail(*_):
        raise failure

    hub.publish(hub.smollm(), "out")
    before = files()
    monkeypatch.setattr(shutil, "copyfile", fail)
    status = main(["compress", "in", "--out", "out", "--overwrite"])
    assert status == (1 if isinstance(failure, OSError) else 130) and files() == before


@pytest.mark.parametrize(
    "command", ["squeeze", "compress in", "info --jsn", "compress in --bits 9"]
)
def test_a_wrong_command_line_points_to_the_help(run, command):
    assert "--help" in run(command, 2)


def test_with_no_arguments_it_lists_the_commands(run):
    assert all(name in run("") for name in ("compress", "compare", "inspect", "info"))


@pytest.mark.parametrize("build", [models.gpt2, models.Encoder])
def test_inspect_agrees_with_the_report_in_training_and_packed(run, build):
    rules = [*models.scheduled_rules(), tsx.QuantizeActivations("c_fc|linear1")]
    model, optimizer, compressor = models.start_run(build, rules)
    for steps, finish in ((range(4), lambda: None), (range(6), compressor.pack)):
        models.train(model, optimizer, steps)
        finish()
        tsx.save(model, "file")
        found, report = run("inspect file --json"), tsx.report(model)
        assert len(found["layers"]) == sum(row.state != "dense" for row in report.layers)
        for layer in found["layers"]:
            expected = vars(report[layer["name"]])
            assert math.prod(layer["shape"]) == expected["weights"]
            assert layer["sparsity"] == pytest.approx(expected["sparsity"])
            for field in ("state", "pattern", "bits", "group_size", "activation_bits"):
                assert layer[field] == expected[field]
        assert ("at step 4 of 10" in run("inspect file")) == (len(steps) == 4)
    header = int.from_bytes(Path("file").read_bytes()[:8], "little")
    assert found["nbytes"] == Path("file").stat().st_size - 8 - header


def test_inspect_shows_shrinking_and_keeps_names_as_text(run):
    model = nn.ModuleDict({"[red]\x1b": models.mlp()})
    rules = [tsx.Prune("0", 0.5, pattern="rows"), tsx.Quantize("2", 4)]
    tsx.save(tsx.compress(model, rules).pack(), "file")
    table = " ".join(run("inspect file").split())
    assert r"[red]\x1b.2 packed 8 x 32" in table and "is shrunk: out_features 64 to 32" in table
    assert run("inspect file --json")["shrunk"]["[red]\x1b.0"] == {"out_features": [64, 32]}


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("none", "no such file"),
        ("text", "not a safetensors"),
        ("in", "no torchsparse_ext manifest"),
    ],
)
def test_inspect_names_what_it_cannot_read(run, path, message):
    assert message in run(f"inspect {path}", 1)


def test_info_lists_every_extra_that_it_runs_without(run):
    text = (Path(__file__).parents[2] / "pyproject.toml").read_text()
    table = text.partition("[project.optional-dependencies]")[2].partition("\n[")[0]
    extras = set(re.findall(r"^(\w+) = ", table, re.M)) - {"cli", "dev"}
    assert set(info_command._EXTRAS.values()) == extras
    assert run("info --json")["packages"].keys() == info_command._EXTRAS.keys()


def test_info_says_what_runs_and_why_the_rest_does_not(run, monkeypatch):
    assert run("info --json")["backends"] == tsx.backend_info()["backends"]
    if isa := tsx.backend_info()["backends"]["native"].get("isa"):
        assert f"instruction set {isa}" in " ".join(run("info").split())
    monkeypatch.setattr("torchsparse_ext.backends.native.extension.FAILURE", "it was not built")
    assert "native backend no: it was not built" in " ".join(run("info").split())
