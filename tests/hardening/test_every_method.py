"""Each method with its smallest recipe takes a real step, and ends as a packed model."""

import pytest
import torch
from torch import nn

import torchsparse_ext as tsx
from tests.numerics import assert_outputs_close
from torchsparse_ext.pruning import CRITERIA, SCOPES, STRUCTURED
from torchsparse_ext.quantization import ROUNDINGS
from torchsparse_ext.rules.recipe import RULE_TYPES
from torchsparse_ext.rules.schedule import CURVES

PRUNE = {"type": "prune", "targets": "linear1", "sparsity": 0.5}
QUANTIZE = {"type": "quantize", "targets": "linear1", "bits": 4}
ACTIVATIONS = {"type": "quantize_activations", "targets": "linear1"}
STRUCTURED_LAYERS = {"rows": "linear1", "heads": "out_proj", "channels": r"conv\.0"}
RULES = {
    **{name: PRUNE | {"criterion": name} for name in CRITERIA},
    **{name: PRUNE | {"scope": name} for name in SCOPES},
    **{name: PRUNE | {"pattern": name} for name in ("2:4", "4x1")},
    **{name: PRUNE | {"pattern": name, "targets": STRUCTURED_LAYERS[name]} for name in STRUCTURED},
    **{name: PRUNE | {"schedule": {"end": 2, "curve": name}} for name in CURVES},
    **{name: QUANTIZE | {"rounding": name} for name in ROUNDINGS},
    **{f"{bits} bits": QUANTIZE | {"bits": bits} for bits in (1, 2, 8)},
    "blend": QUANTIZE | {"blend": 2},
    "activations": ACTIVATIONS,
    "static": ACTIVATIONS | {"static": True},
    "keep_layers": {"type": "keep_layers", "targets": "layers", "layers": [1]},
}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Sequential(nn.Conv2d(2, 4, 1), nn.ReLU(), nn.Conv2d(4, 8, 1))
        blocks = (nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True) for _ in range(2))
        self.layers = nn.Sequential(*blocks)

    def forward(self, x):
        return self.layers(self.conv(x).flatten(2).mT)


def test_no_type_of_rule_is_left_out():
    assert {rule["type"] for rule in RULES.values()} == RULE_TYPES.keys()


@pytest.mark.filterwarnings("error:.*(not reached|raw weight|stays dense|learned nothing)")
@pytest.mark.parametrize("method", RULES)
def test_the_smallest_recipe_trains_and_packs(method):
    model, x, target = Model(), torch.randn(8, 2, 4, 4), torch.randn(8, 16, 8)
    dense = model(x)
    compressor = tsx.compress(model, [RULES[method]])
    if compressor.needs_calibration:
        compressor.calibrate([x])
    compressor.attach(optimizer := torch.optim.SGD(model.parameters(), 0.05))
    first = model(x)
    for _ in range(2):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), target).backward()
        optimizer.step()
    trained, report = model.eval()(x), tsx.report(model)
    assert compressor.steps == 2 and not torch.equal(trained, first)
    assert torch.allclose(first, dense, atol=1e-6) == (method in (*CURVES, "blend"))  # they ramp up
    if RULES[method]["type"] == "prune":
        found = max(layer.sparsity for layer in report.layers)
        assert found == pytest.approx(0.5, abs=0.1 * (method == "global"))
    assert_outputs_close(compressor.pack()(x), trained)
