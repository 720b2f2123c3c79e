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


def make_trainer(folder):
    from modelscope.models.base import TorchModel
    from modelscope.trainers.trainer import EpochBasedTrainer

    class Model(TorchModel):
        def __init__(self):
            super().__init__(str(folder))
            self.mlp = MLP()

        def forward(self, x):
            return {"loss": (self.mlp(x) - x[:, :4]).square().mean()}

    folder.mkdir()
    train = {
        "work_dir": str(folder),
        "dataloader": {"batch_size_per_gpu": 4, "workers_per_gpu": 0, "shuffle": False},
        "optimizer": {
            "type": "AdamW",
            "lr": 0.01,
            "options": {"cumulative_iters": 2, "grad_clip": {"max_norm": 1.0}},
        },
        "lr_scheduler": {"type": "StepLR", "step_size": 1, "gamma": 0.5},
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


def test_the_hooks_train_resume_and_merge_in_the_real_trainer(tmp_path):
    ms.register_with_modelscope(ms.SparsityHook, ms.OptimizerHook)
    trainer = make_trainer(tmp_path / "whole")
    trainer.train()
    assert len(trainer.get_hook(ms.SparsityHook)) == len(trainer.get_hook(ms.OptimizerHook)) == 1
    layer = trainer.model.mlp.fc1
    assert type(layer) is nn.Linear and (layer.weight == 0).sum() == 96
    saved = torch.load(tmp_path / "whole" / "compress_model.pth")["state_dict"]
    assert_identical(saved["mlp.fc1.weight"], layer.weight)

    resumed = make_trainer(tmp_path / "resumed")
    # ModelScope saves numpy's random state, and then loads with weights_only=True.
    numpy_state = [np.empty(0).__reduce__()[0], np.ndarray, np.dtype, np.dtypes.UInt32DType]
    with torch.serialization.safe_globals(numpy_state):
        resumed.train(str(tmp_path / "whole" / "epoch_1.pth"))
    assert_identical(resumed.model.mlp.fc1.weight, layer.weight)
