"""`CompressionCallback` in Lightning's own `Trainer`."""

import csv
from types import SimpleNamespace
from unittest import mock

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision

import torchsparse_ext as tsx
from tests import models
from tests.integrations import runs
from tests.integrations.runs import STEPS, assert_same_state, compressed, distilling, loader
from torchsparse_ext.integrations.lightning import CompressionCallback

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "error:CompressionCallback")


class Module(lightning.LightningModule):
    def __init__(self, model, optimizer=torch.optim.SGD, loss_of=None):
        super().__init__()
        self.model, self.optimizer, self.loss_of = model, optimizer, loss_of
        self.trained = list(model.parameters())

    def training_step(self, batch):
        return self.loss_of(**batch) if self.loss_of else self.model(**batch).loss

    def configure_optimizers(self):
        return self.optimizer(self.trained, runs.LEARNING_RATE)


def trainer_of(compressor, *callbacks, distillation=None, **options):
    defaults = {"max_epochs": 1, "accelerator": "cpu", "logger": False}
    defaults |= {"enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(
        callbacks=[CompressionCallback(compressor, distillation=distillation), *callbacks],
        enable_checkpointing=any(isinstance(each, ModelCheckpoint) for each in callbacks),
        **defaults | options,
    )


def test_accumulated_steps_are_those_of_a_plain_loop_and_are_logged(tmp_path):
    compressor, logger = compressed(), CSVLogger(tmp_path)
    trainer = trainer_of(compressor, accumulate_grad_batches=2, logger=logger, log_every_n_steps=2)
    trainer.fit(Module(compressor.model), loader(4))
    assert (compressor.steps, compressor.total_steps) == (STEPS, STEPS)
    assert_same_state(compressor.model, runs.plain_loop(compressed()), exactly=False)

    with open(logger.experiment.metrics_file_path) as file:
        rows = list(csv.DictReader(file))
    assert [float(row["bits"]) for row in rows] == [32, 7, 5, 4, 4]
    assert float(rows[0]["sparsity"]) == pytest.approx(0.8 * (1 - (2 / 3) ** 3), abs=1e-3)
    assert float(trainer.callback_metrics["sparsity"]) == pytest.approx(0.8, abs=1e-3)
    compressor.attach(trainer.optimizers[0])  # the callback has detached


def test_a_lightning_that_does_not_say_when_it_logs_gets_metrics_at_every_step():
    callback, module = CompressionCallback(compressed()), mock.Mock()
    trainer = SimpleNamespace(is_last_batch=False, global_step=1, max_steps=STEPS)
    callback.on_train_batch_end(trainer, module)
    trainer._logger_connector = SimpleNamespace(should_update_logs=False)
    callback.on_train_batch_end(trainer, module)
    module.log_dict.assert_called_once_with({"sparsity": 0.0, "bits": 32.0}, batch_size=1)


@pytest.mark.parametrize("criterion", ["magnitude", "movement", "snip_momentum"])
def test_a_run_resumes_exactly(criterion, tmp_path):
    def start():
        """The whole module is compressed, and its optimizer knows nothing of scores."""
        module = Module(runs.fresh(), torch.optim.AdamW)
        return module, tsx.compress(module, models.scheduled_rules(criterion=criterion))

    (whole, first), (resumed, second) = start(), start()
    saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    trainer_of(first, saver, max_epochs=2).fit(whole, loader(8, 40))
    path = tmp_path / "epoch=0.ckpt"
    trainer_of(second, max_epochs=2).fit(resumed, loader(8, 40), ckpt_path=path)
    assert second.steps == STEPS
    assert_same_state(resumed, whole)

    longer, third = start()
    with pytest.raises(ValueError, match=r"has 15 steps .* had 10"):
        trainer_of(third, max_epochs=3).fit(longer, loader(8, 40), ckpt_path=path)


def test_steps_that_the_scaler_skips_are_not_counted():
    def loss_of(**batch):
        return compressor.model(**batch).loss * (torch.inf if trainer.global_step == 1 else 1)

    compressor = compressed()
    precision = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=1.0))
    trainer = trainer_of(compressor, plugins=[precision], max_steps=3)
    trainer.fit(Module(compressor.model, loss_of=loss_of), loader(2))
    assert (trainer.global_step, compressor.steps) == (3, 2)


def test_of_several_optimizers_the_models_own_is_followed():
    class Adversaries(Module):
        def training_step(self, batch):
            critics, own = self.optimizers()
            self.manual_backward(super().training_step(batch))
            for optimizer in (critics, critics, own):
                optimizer.step()

        def configure_optimizers(self):
            return [torch.optim.SGD(self.critic.parameters()), super().configure_optimizers()]

    compressor = compressed()
    module = Adversaries(compressor.model)
    module.critic, module.automatic_optimization = models.mlp(), False
    trainer_of(compressor).fit(module, loader(8, 24))
    assert (compressor.steps, compressor.total_steps) == (3, 3)

    module.trained = list(models.mlp().parameters())
    with pytest.raises(ValueError, match="no optimizer trains the compressor's model"):
        trainer_of(compressor).fit(module, loader(8, 24))


def test_a_run_with_no_known_end_needs_total_steps():
    compressor = compressed()
    with pytest.raises(ValueError, match="total_steps, which is unknown"):
        trainer_of(compressor, max_epochs=-1).fit(Module(compressor.model), loader(8))

    def stop(trainer, *_):
        trainer.should_stop = trainer.global_step == 2

    compressor = compressed(total_steps=2)
    trainer = trainer_of(compressor, LambdaCallback(on_train_batch_end=stop), max_epochs=-1)
    trainer.fit(Module(compressor.model), loader(8))
    assert compressor.steps == 2 and compressor.model.lm_head.current_bits == 4


@pytest.mark.parametrize("calls_it", [False, True])
def test_accumulated_distillation_is_that_of_a_plain_loop(calls_it):
    compressor, distillation = distilling()
    module = Module(compressor.model, loss_of=distillation if calls_it else None)
    trainer = trainer_of(compressor, distillation=distillation, accumulate_grad_batches=2)
    trainer.fit(module, loader(4))
    expected = runs.plain_loop(*distilling())
    assert_same_state(compressor.model, expected, exactly=False)


def test_a_loss_that_passes_over_the_distillation_is_reported_and_an_error_detaches():
    compressor, distillation = distilling()
    module = Module(compressor.model, loss_of=lambda **b: compressor.model(**b).logits.mean())
    with pytest.raises(UserWarning, match="nothing is distilled"):
        trainer_of(compressor, distillation=distillation).fit(module, loader(8))
    assert runs.hook_count(compressor.model) == 0
