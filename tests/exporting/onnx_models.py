"""Models that put many cases into one graph, since each export takes seconds."""

import onnxruntime
import torch
from torch import nn

import torchsparse_ext as tsx

ROWS, COLS = 21, 72  # no multiple of any block


class SideBySide(nn.Module):
    """Gives what each of its layers makes of the one input that suits it."""

    def __init__(self, layers):
        super().__init__()
        self.layers = nn.ModuleDict(layers)

    def forward(self, x, ids, image):
        def input_of(layer):
            is_conv = isinstance(layer, nn.Conv2d)
            return ids if isinstance(layer, nn.Embedding) else image if is_conv else x

        return {name: layer(input_of(layer)) for name, layer in self.layers.items()}


def every_grid(grids, group_sizes=(32, None)):
    """Return a packed linear layer, embedding and convolution on each grid, some of them pruned."""
    builders = {
        "linear": lambda: nn.Linear(COLS, ROWS, bias=False),
        "embedding": lambda: nn.Embedding(ROWS, COLS),
        "conv": lambda: nn.Conv2d(COLS // 4, ROWS, 2, bias=False),
    }
    layers, rules = {}, [tsx.Prune("_None$", 0.6)]
    for index, (grid, options) in enumerate(grids.items()):
        for place, (kind, build) in enumerate(builders.items()):
            size = group_sizes[(index + place) % len(group_sizes)]
            layers[name := f"{kind}_{grid}_{size}"] = build()
            rules.append(tsx.Quantize(f"{name}$", group_size=size, **options))
    return tsx.compress(SideBySide(layers).eval(), rules).pack()


def example():
    ids = torch.ones(1, 2, dtype=torch.int64)
    return {"x": torch.randn(1, 2, COLS), "ids": ids, "image": torch.randn(1, COLS // 4, 3, 3)}


def unit_inputs():
    """Inputs of other shapes, for which each layer gives its weight with no rounding error."""
    eye = torch.eye(COLS)
    ids = torch.arange(ROWS).view(3, -1)
    return {"x": eye.view(8, -1, COLS), "ids": ids, "image": eye.view(COLS, -1, 2, 2)}


def weight_from(name, output):
    output = torch.as_tensor(output)
    return output.view(ROWS, COLS) if "embedding" in name else output.view(COLS, ROWS).T


def run(path, **inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    outputs = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, map(torch.from_numpy, outputs), strict=True))
