"""Models that a release pickled or exported, with record.py, still open and work."""

import copy
import json
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from torch.torch_version import TorchVersion

import torchsparse_ext as tsx
from tests.numerics import assert_outputs_close
from tests.release import record
from tests.release.test_files import VERSIONS
from torchsparse_ext.compat import deepspeed, modelscope

MODELS = [
    *("training", "packed", "by_hand", "modelscope"),
    *(f"deepspeed_{state}" for state in ("training", "snip", "cleaned", "packed")),
]


@pytest.fixture(params=VERSIONS, ids=lambda folder: folder.name)
def folder(request):
    version = json.loads((request.param / "interface.json").read_bytes())["torch"]
    if TorchVersion(version) > torch.__version__.partition("+")[0]:
        pytest.skip(f"needs torch {version} or later, which wrote these files")
    return request.param


def unpickle(folder, name):
    return torch.load(folder / "pickles" / f"{name}.pt", weights_only=False)


def assert_gives(model, folder, name):
    outputs = load_file(folder / "pickles" / "outputs.safetensors")
    with torch.no_grad():
        assert_outputs_close(model(outputs["ids"]), outputs[name])


@pytest.mark.parametrize("name", MODELS)
def test_a_pickled_model_runs_and_can_be_stored_again(folder, name, tmp_path):
    model = unpickle(folder, name)
    torch.save(model, tmp_path / "again.pt")
    for twin in (
        model,
        copy.deepcopy(model),
        torch.load(tmp_path / "again.pt", weights_only=False),
    ):
        twin.load_state_dict(twin.state_dict())
        assert_gives(twin, folder, name)
        assert tsx.report(twin).layers


@pytest.mark.parametrize(
    ("name", "build"),
    [
        ("training", record.network),
        ("packed", record.network),
        ("deepspeed_cleaned", record.small),
        ("deepspeed_packed", record.small),
    ],
)
def test_a_pickled_model_saves_to_a_file(folder, name, build, tmp_path):
    tsx.save(unpickle(folder, name), tmp_path / "model.safetensors")
    assert_gives(tsx.load(build(), tmp_path / "model.safetensors"), folder, name)


@pytest.mark.parametrize("name", ["training", "deepspeed_training"])
def test_a_pickled_training_model_packs(folder, name):
    model = tsx.pack(unpickle(folder, name))
    assert_gives(model, folder, name.replace("training", "packed"))
    assert not [key for key in (*model.state_dict(), *vars(model)) if "compression" in key]
    assert not model._load_state_dict_pre_hooks and not model._state_dict_pre_hooks


def test_a_pickled_run_resumes_with_its_pickled_rules(folder):
    model, rules = unpickle(folder, "training"), unpickle(folder, "values")["rules"]
    assert rules == record.rules()
    compressor = tsx.compress(model, rules)
    assert (compressor.steps, compressor.total_steps) == (2, 8)
    for _ in range(6):
        compressor.step()
    assert_gives(compressor.pack(), folder, "finished")


def test_a_compressor_pickled_with_its_model_goes_on(folder):
    model = unpickle(folder, "with_compressor")
    model.distillation.teacher = record.network()
    assert model.distillation(record.IDS) > 0
    for _ in range(6):
        model.compressor.step()
    assert_gives(model.compressor.pack(), folder, "finished")


def test_a_pickled_run_keeps_its_count_through_a_cast(folder):
    model = unpickle(folder, "training")
    model.compression_step.fill_(1001)
    assert model.type(torch.bfloat16).state_dict()["compression_step"] == 1001


def test_pickled_runs_of_other_libraries_go_on(folder):
    model = unpickle(folder, "deepspeed_training")
    scheduler = deepspeed.compression_scheduler(model, record.DEEPSPEED)
    assert scheduler.training_steps == 2
    assert_gives(deepspeed.redundancy_clean(model, record.DEEPSPEED), folder, "deepspeed_cleaned")

    (pruner,) = (model := unpickle(folder, "deepspeed_snip")).pruners
    assert pruner.global_step == 2

    modelscope.generate_sparse_model(model := unpickle(folder, "modelscope"))
    assert_gives(model, folder, "modelscope")


def test_pickled_callbacks_still_drive_their_compressors(folder):
    callbacks = unpickle(folder, "callbacks")
    state = SimpleNamespace(global_step=0, max_steps=1, estimated_stepping_batches=1)
    for library, callback in callbacks.items():
        model = callback._run.compressor.model
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        if library == "transformers":
            callback.on_train_begin(None, state, None, model=model, optimizer=optimizer)
        else:
            assert callback._optimizer is None
            callback._optimizer = optimizer
            callback.on_train_start(state, model)
        model(record.IDS).sum().backward()
        optimizer.step()
        assert model[1].mask.sum() == 32


def test_a_pickled_report_prints(folder):
    report = unpickle(folder, "values")["report"]
    assert report["mlp.4"].bits == 4 and "mlp.4" in repr(report)


@pytest.mark.parametrize("name", ["training", "packed", "deepspeed_packed"])
def test_an_exported_program_runs(folder, name):
    assert_gives(torch.export.load(folder / "programs" / f"{name}.pt2").module(), folder, name)
