"""Version 0.1.0 left some layers dense under a broad rule. Its packed state dicts must load."""

import pytest
import torch
from torch import nn

import torchsparse_ext as tsx
from tests.nn.test_experts import mixture
from tests.nn.test_subclasses import Scaled


def with_tied_subclass():
    model = nn.Sequential(Scaled(20, 32), nn.Linear(32, 32), nn.Linear(32, 20, bias=False))
    model[2].weight = model[0].weight
    return model


def with_conv1d():
    normed = nn.utils.parametrizations.weight_norm(nn.Conv1d(8, 8, 1))
    return nn.Sequential(nn.Embedding(20, 32), nn.Conv1d(5, 8, 3), normed)


@pytest.mark.filterwarnings("ignore:.*stays dense")
@pytest.mark.parametrize(
    ("build", "taken"),
    [(with_tied_subclass, "1"), (with_conv1d, "0"), (mixture, "attn|embed|head")],
)
@torch.no_grad()
def test_a_layer_that_was_saved_dense_keeps_its_floats(build, taken):
    saved, ids = tsx.compress(build(), tsx.Quantize(taken, 2)).pack(), torch.randint(20, (2, 5))
    model = tsx.compress(build(), tsx.Quantize("", 2)).pack()
    model.load_state_dict(saved.state_dict())
    found, expected = (getattr(y, "logits", y) for y in (model(ids), saved(ids)))
    torch.testing.assert_close(found, expected)
