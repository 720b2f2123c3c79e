"""The hooks in ModelScope's own trainer, on local data and with no hub."""

import json

import numpy as np
import pytest
import torch
from torch import nn

from tests.compat.helpers import MLP
from tests.numerics import assert_identical
from torchsparse_ext.compat import modelscope as ms

pytest.importorskip("modelscope.trainers.trainer", reason="needs the extra 'modelscope'")


@pytest.fixture(autouse=True)
def no_hub(monkeypatch):
    """The trainer asks its hub about even a local model, and starts an upload worker."""
    attempts = []

    def refuse(*args, **kwargs):
        attempts.append(args)
        raise OSError("This test uses no network.")

    uploader = "hooks.checkpoint.checkpoint_hook.push_to_hub_in_queue"
    for name in ("trainer.check_local_model_is_latest", uploader):
        monkeypatch.setattr(f"modelscope.trainers.{name}", lambda *args, **kwargs: None)
    monkeypatch.setattr("socket.getaddrinfo", refuse)
    monkeypatch.setattr("socket.socket.connect", refuse)
    yield
    assert not attempts


def make_trainer(folder, cumulative_iters=1, decay=1.0):
    from modelscope.models.base import TorchModel
    from modelscope.trainers.trainer import EpochBasedTrainer

    class Model(TorchModel):
        def __init__(self):
            super().__init__(str(folder))
            self.mlp = MLP()

        def forward(self, x):
            return {"loss": (self.mlp(x) - x[:, :4]).square().mean()}

    ms.register_with_modelscope(ms.SparsityHook, ms.OptimizerHook)
    folder.mkdir()
    train = {
        "work_dir": str(folder),
        "dataloader": {"batch_size_per_gpu": 4, "workers_per_gpu": 0, "shuffle": False},
        "optimizer": {
            "type": "AdamW",
            "lr": 0.01,
            "options": {"cumulative_iters": cumulative_iters, "grad_clip": {"max_norm": 1.0}},
        },
        "lr_scheduler": {"type": "StepLR", "step_size": 1, "gamma": decay},
        "hooks": [
            {"type": "SparsityHook", "pruning_method": "pst", "config": {"final_sparsity": 0.75}}
        ],
    }
    (folder / "configuration.json").write_text(
        json.dumps({"task": "image-classification", "train": train})
    )
    torch.manual_seed(0)
    return EpochBasedTrainer(
        model=Model(),
        cfg_file=str(folder / "configuration.json"),
        train_dataset=torch.utils.data.StackDataset(x=torch.randn(16, 8)),
        max_epochs=3,
        device="cpu",
    )


def test_the_hooks_accumulate_clip_and_merge_in_the_real_trainer(tmp_path):
    trainer = make_trainer(tmp_path / "whole", cumulative_iters=2, decay=0.5)
    trainer.train()
    assert len(trainer.get_hook(ms.SparsityHook)) == len(trainer.get_hook(ms.OptimizerHook)) == 1
    layer = trainer.model.mlp.fc1
    assert type(layer) is nn.Linear and (layer.weight == 0).sum() == 96
    saved = torch.load(tmp_path / "whole" / "compress_model.pth")["state_dict"]
    assert_identical(saved["mlp.fc1.weight"], layer.weight)


def test_a_run_resumes_exactly_in_the_real_trainer(tmp_path):
    """No accumulation or decay: the trainer resumes an iteration and an LR step ahead."""
    trainer = make_trainer(tmp_path / "whole")
    trainer.train()
    resumed = make_trainer(tmp_path / "resumed")
    # ModelScope saves numpy's random state, and then loads with weights_only=True.
    numpy_state = [np.empty(0).__reduce__()[0], np.ndarray, np.dtype, np.dtypes.UInt32DType]
    with torch.serialization.safe_globals(numpy_state):
        resumed.train(str(tmp_path / "whole" / "epoch_1.pth"))
    assert_identical(resumed.model.mlp.fc1.weight, trainer.model.mlp.fc1.weight)
