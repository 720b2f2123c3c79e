"""A graph whose weights are past protobuf's limit. It needs 2.2 GB of disk and 6 GB of memory."""

import copy

import torch
from torch import nn

import torchsparse_ext as tsx
from tests.exporting.onnx_models import run


@torch.no_grad()
def test_a_file_over_2_gb(tmp_path):
    dense = nn.Linear(4096, 4096)
    dense.weight.copy_(torch.eye(4096).roll(1, 0))
    layer = tsx.PackedLinear.from_dense(dense)  # small while packed, and 64 MiB in the file
    model = nn.Sequential(*(copy.deepcopy(layer) for _ in range(33)), nn.Linear(4096, 8))
    model = tsx.compress(model, [tsx.Quantize("33", 4)]).pack()
    assert tsx.export(model, tmp_path, "onnx", example=torch.ones(2, 4096)).nbytes > 2**31
    x = torch.randn(3, 4096)
    torch.testing.assert_close(run(tmp_path / "model.onnx", input=x)["output"], model(x))
    (tmp_path / "model.onnx.data").unlink()
