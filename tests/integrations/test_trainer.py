"""`CompressionCallback` in transformers' own `Trainer`."""

import copy
import functools
import inspect
from types import SimpleNamespace
from unittest import mock

import peft
import pytest
import torch
import transformers

import torchsparse_ext as tsx
from tests import models
from tests.integrations import runs
from tests.integrations.runs import STEPS, assert_same_state, compressed
from tests.numerics import assert_outputs_close
from torchsparse_ext.integrations import _internals
from torchsparse_ext.integrations._training_run import _move_teacher
from torchsparse_ext.integrations.transformers import CompressionCallback, _callback

pytestmark = pytest.mark.filterwarnings("error:CompressionCallback")

AS_PLAIN_LOOP = {
    "optim": "sgd",
    "learning_rate": runs.LEARNING_RATE,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0,
    "train_sampling_strategy": "sequential",
}


@pytest.fixture
def trainer_of(tmp_path, monkeypatch):
    monkeypatch.setattr("gc.collect", lambda: 0)  # Trainer's would take longer than these runs

    def build(compressor, model=None, distillation=None, examples=None, **options):
        defaults = {"num_train_epochs": 1, "per_device_train_batch_size": 8, "learning_rate": 1e-2}
        defaults |= {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
        return transformers.Trainer(
            model or compressor.model,
            transformers.TrainingArguments(str(tmp_path), **defaults | options),
            train_dataset=examples or runs.examples(),
            eval_dataset=runs.examples(8),
            callbacks=[CompressionCallback(compressor, distillation=distillation)],
        )

    return build


def saving(every=5):
    return {"save_strategy": "steps", "save_steps": every}


def in_halves():
    return {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}


def test_accumulated_steps_are_those_of_a_plain_loop(trainer_of, tmp_path):
    compressor = compressed()
    trainer = trainer_of(compressor, **AS_PLAIN_LOOP, **in_halves())
    trainer.train()
    assert (compressor.steps, compressor.total_steps) == (STEPS, STEPS)
    assert_same_state(compressor.model, runs.plain_loop(compressed()), exactly=False)

    loss = trainer.evaluate()["eval_loss"]
    compressor.pack()
    assert trainer.evaluate()["eval_loss"] == pytest.approx(loss, rel=1e-5)
    trainer.save_model(tmp_path / "packed")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "packed")
    assert_same_state(loaded, compressor.model)


def test_the_loggers_get_sparsity_and_bits(trainer_of, monkeypatch):
    class Logger(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            logged.append(dict(logs))

    logged = []
    monkeypatch.setattr(
        "transformers.trainer.get_reporting_integration_callbacks", lambda _: [Logger]
    )
    trainer = trainer_of(compressed(), logging_steps=2)
    trainer.train()
    for entries in (logged[:-1], trainer.state.log_history[:-1]):
        assert [entry["bits"] for entry in entries] == [32, 7, 5, 4, 4]
        cubic = [0.8 * (1 - (1 - min(step / 6, 1)) ** 3) for step in (2, 4, 6, 8, 10)]
        assert [entry["sparsity"] for entry in entries] == pytest.approx(cubic, abs=1e-3)


def test_without_the_logging_patch_the_history_still_gets_them(trainer_of, monkeypatch):
    wrap_trainer = functools.cache(_internals.wrap_trainer.__wrapped__)
    monkeypatch.setattr(_callback, "wrap_trainer", wrap_trainer)
    monkeypatch.setattr(transformers.Trainer, "train", inspect.unwrap(transformers.Trainer.train))
    handler = transformers.trainer_callback.CallbackHandler
    monkeypatch.setattr(handler, "on_log", inspect.unwrap(handler.on_log))
    monkeypatch.delattr(transformers.trainer_callback, "CallbackHandler")
    trainer = trainer_of(compressed(), logging_steps=2)
    trainer.train()
    assert not hasattr(handler.on_log, "__wrapped__")
    assert [entry["bits"] for entry in trainer.state.log_history[:-1]] == [32, 7, 5, 4, 4]


def test_a_trainer_that_keeps_its_callbacks_elsewhere_raises_its_own_error():
    class Trainer:
        def train(self):
            raise KeyboardInterrupt

    release = mock.Mock(Trainer=Trainer, trainer_callback=None)
    assert not _internals.wrap_trainer(release, CompressionCallback)
    with pytest.raises(KeyboardInterrupt):
        Trainer().train()


@pytest.mark.parametrize("criterion", ["magnitude", "movement", "snip_momentum", "pst"])
def test_a_run_resumes_exactly(criterion, trainer_of, tmp_path):
    def build():
        return models.bert(hidden_dropout_prob=0.1, num_hidden_layers=1)

    whole, resumed = compressed(build, criterion=criterion), compressed(build, criterion=criterion)
    trainer_of(whole, **saving(), **in_halves()).train()
    trainer_of(resumed, **in_halves()).train(str(tmp_path / "checkpoint-5"))
    assert resumed.steps == STEPS
    assert_same_state(resumed.model, whole.model)


def test_a_model_that_transformers_saves_under_old_names_resumes(trainer_of, tmp_path):
    def start():
        rule = tsx.Prune("mlp", 0.8, schedule=tsx.Schedule(end=1.0))
        return tsx.compress(runs.fresh(models.vit), [rule])

    images = [{"pixel_values": torch.randn(3, 8, 8), "labels": i % 2} for i in range(32)]
    whole, resumed = start(), start()
    trainer_of(whole, examples=images, **saving(2)).train()
    trainer_of(resumed, examples=images).train(str(tmp_path / "checkpoint-2"))
    assert_same_state(resumed.model, whole.model)


def test_a_longer_run_keeps_its_schedules_only_when_told_to(trainer_of, tmp_path):
    trainer_of(compressed(), max_steps=4, **saving(4)).train()
    with pytest.raises(ValueError, match=r"has 6 steps .* had 4.*total_steps=4"):
        trainer_of(compressed(), max_steps=6).train(resume_from_checkpoint=True)
    trainer_of(longer := compressed(total_steps=4), max_steps=6).train(resume_from_checkpoint=True)
    assert (longer.steps, longer.total_steps) == (6, 4)
    with pytest.warns(UserWarning, match="set for 4 steps, and this run ends after 1"):
        trainer_of(compressed(total_steps=4), max_steps=1).train()


def test_a_dense_checkpoint_is_not_taken_for_the_middle_of_a_schedule(trainer_of):
    dense = trainer_of(compressed(), runs.fresh(), max_steps=2, **saving(2))
    dense.remove_callback(CompressionCallback)
    dense.train()
    with pytest.raises(ValueError, match=r"resumes at step 2.*total_steps=3"):
        trainer_of(compressed(), max_steps=5).train(resume_from_checkpoint=True)


def test_an_interrupted_run_leaves_nothing_attached_and_another_takes_over(trainer_of):
    class Interrupt(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            raise KeyboardInterrupt

    compressor = compressed()
    distillation = tsx.Distillation(compressor.model, runs.fresh())
    first = trainer_of(compressor, distillation=distillation, max_steps=2)
    first.add_callback(Interrupt)
    with pytest.raises(KeyboardInterrupt):
        first.train()
    assert runs.hook_count(compressor.model) == 0
    compressor.attach(first.optimizer).remove()
    trainer_of(compressor, distillation=distillation, max_steps=2).train()
    assert compressor.steps == 3 and runs.hook_count(compressor.model) == 0


def test_wrong_arguments_are_refused(trainer_of):
    compressor = compressed()
    with pytest.raises(TypeError, match=r"what compress\(\) returns, found GPT2"):
        CompressionCallback(compressor.model)
    with pytest.raises(TypeError, match=r"Distillation\(model, teacher\)"):
        CompressionCallback(compressor, distillation=runs.fresh())
    with pytest.raises(ValueError, match="compressor's model is not the model that this trainer"):
        trainer_of(compressor, copy.deepcopy(compressor.model)).train()
    with pytest.raises(ValueError, match="student is not the model"):
        trainer_of(compressor, distillation=tsx.Distillation(runs.fresh(), runs.fresh())).train()


def test_accumulated_distillation_is_that_of_a_plain_loop(trainer_of):
    compressor, distillation = runs.distilling()
    trainer_of(compressor, distillation=distillation, **AS_PLAIN_LOOP, **in_halves()).train()
    assert_same_state(compressor.model, runs.plain_loop(*runs.distilling()), exactly=False)
    assert runs.hook_count(compressor.model) == 0


def test_hidden_states_are_distilled_under_gradient_checkpointing(trainer_of):
    def start():
        compressor, teacher = compressed(), runs.gpt2(initializer_range=0.05)
        return compressor, tsx.Distillation(compressor.model, teacher, hidden_weight=0.1)

    compressor, distillation = start()
    options = AS_PLAIN_LOOP | {"gradient_checkpointing": True}
    trainer_of(compressor, distillation=distillation, **options).train()
    assert_same_state(compressor.model, runs.plain_loop(*start()), exactly=False)


def test_a_calibrated_model_keeps_its_masks_while_it_recovers(trainer_of):
    compressor = tsx.compress(runs.fresh(), [tsx.Prune("mlp", 0.5, criterion="wanda")])
    compressor.calibrate([models.tokens(batch=16)])
    layer = compressor.model.transformer.h[0].mlp.c_fc
    mask, weight = layer.mask.clone(), layer.weight.clone()
    distillation = tsx.Distillation(compressor.model, runs.fresh())
    trainer_of(compressor, distillation=distillation, max_steps=2).train()
    compressor.pack()
    assert torch.equal(layer.weight != 0, mask) and not torch.equal(layer.weight, weight * mask)


def test_a_loss_that_passes_over_the_distillation_is_reported(trainer_of):
    compressor = compressed()
    distillation = tsx.Distillation(compressor.model, runs.fresh())
    with pytest.warns(UserWarning, match="nothing is distilled"):
        trainer_of(
            compressor, distillation=distillation, label_smoothing_factor=0.1, max_steps=1
        ).train()


def test_a_teacher_on_the_cpu_joins_the_student_and_any_other_stays():
    for student, teacher in (("meta", "cpu"), ("cpu", "meta")):
        pair = SimpleNamespace(student=models.mlp().to(student), teacher=models.mlp().to(teacher))
        _move_teacher(pair)
        assert pair.teacher[0].weight.is_meta


def with_lora():
    compressor = compressed()
    config = peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True)
    return compressor, peft.get_peft_model(compressor.model, config)


def test_a_run_with_adapters_resumes_exactly(trainer_of, tmp_path):
    whole, resumed = with_lora(), with_lora()
    trainer_of(*whole, **saving()).train()
    names = ("compression_state.safetensors", "trainer_state.json")
    assert len({(tmp_path / "checkpoint-5" / name).stat().st_mode for name in names}) == 1
    stale = str(tmp_path / "checkpoint-10")
    trainer_of(*resumed, resume_from_checkpoint=stale).train(str(tmp_path / "checkpoint-5"))
    assert_same_state(resumed[1], whole[1])

    moved = str((tmp_path / "checkpoint-5").rename(tmp_path / "elsewhere"))
    with pytest.raises(FileNotFoundError, match="resume_from_checkpoint="):
        trainer_of(*with_lora()).train(moved)
    trainer_of(*(resumed := with_lora()), resume_from_checkpoint=moved).train(moved)
    assert_same_state(resumed[1], whole[1])

    (tmp_path / "elsewhere" / names[0]).write_bytes(b"cut short")
    with pytest.raises(ValueError, match=f"{names[0]}: it is damaged"):
        trainer_of(*with_lora(), resume_from_checkpoint=moved).train(moved)


def test_with_adapters_the_student_is_the_adapted_model(trainer_of):
    compressor, model = with_lora()
    distillation = tsx.Distillation(model, runs.fresh(), hidden_weight=0)
    loss = trainer_of(compressor, model, distillation, max_steps=1).train().training_loss
    assert loss < 1e-3  # nothing is pruned yet, while the model's own loss is 4


@pytest.mark.parametrize("adapters", [False, True])
def test_the_best_model_comes_with_its_own_masks(adapters, trainer_of):
    compressor, model = with_lora() if adapters else (compressed(), None)
    options = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
    options |= {"metric_for_best_model": "earliness", "label_names": ["labels"]}
    trainer, outputs = trainer_of(compressor, model, max_steps=6, **saving(2), **options), []

    def earliness(_):
        outputs.append(models.logits(compressor.model))
        return {"earliness": -compressor.steps}

    trainer.compute_metrics = earliness
    trainer.train()
    assert compressor.steps == 2
    assert_outputs_close(models.logits(compressor.model.eval()), outputs[0])
    with pytest.warns(UserWarning) as caught:
        compressor.pack()
    assert any("has not reached its target" in str(each.message) for each in caught)
