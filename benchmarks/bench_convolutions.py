"""Times whole packed ResNets against the fastest forms of dense PyTorch, and OpenVINO's int8."""

import copy
import warnings
from functools import cache, partial

import pytest
import torch
from torch import nn

import torchsparse_ext as tsx

from . import engines
from .encoders import RESNETS
from .harness import THREADS, plural, within

INT8_INPUTS = tsx.QuantizeActivations(nn.Conv2d, symmetric=False)
VARIANTS = {
    "unpruned8": ("8 bits", [tsx.Quantize(nn.Conv2d, 8, group_size=None)]),
    "sparse80": (
        "80% sparse int4",
        [tsx.Prune("stages", 0.8), tsx.Quantize(nn.Conv2d, 4, group_size=256)],
    ),
}
OPENVINO = "OpenVINO int8"
# Of the last feature map. Inputs that round the other way move ours from the model before packing.
OUR_TOLERANCE, ENGINE_TOLERANCE = 0.15, 0.6


def frozen(model, images, optimize):
    """Return TorchScript with the norms folded; with `optimize`, in oneDNN's own layouts."""
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        module = torch.jit.trace(engines.HiddenStates(model, ["pixel_values"]), images)
        module = (torch.jit.optimize_for_inference if optimize else torch.jit.freeze)(module)
        for _ in range(3):  # it is tuned in its first calls
            module(images)
    return partial(module, images)


@cache
def peers(resnet, batch, threads):
    dense, images = resnet.load(), resnet.inputs((batch,))["pixel_values"]
    last = copy.deepcopy(dense).to(memory_format=torch.channels_last)
    found = {
        "eager": lambda: dense(images).last_hidden_state,
        "frozen, channels last": frozen(last, images.to(memory_format=torch.channels_last), False),
        "frozen for oneDNN": frozen(dense, images, True),
    }
    if not engines.MISSING:
        arrays = {"pixel_values": images.numpy()}
        found[OPENVINO] = partial(engines.openvino_int8(resnet, threads, arrays), arrays)
    return found


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(("threads", "batch"), [(1, 1), (1, 4), *((n, 1) for n in THREADS[1:])])
@pytest.mark.parametrize("resnet", RESNETS.values(), ids=RESNETS)
def bench_resnet(compare, resnet, threads, batch, variant):
    torch.set_num_threads(threads)
    (title, rules), images = VARIANTS[variant], resnet.inputs((batch,))["pixel_values"]
    calls, compressor = (
        peers(resnet, batch, threads),
        tsx.compress(resnet.load(), [*rules, INT8_INPUTS]),
    )
    with torch.no_grad():
        original, trained = calls["eager"](), compressor.model(images).last_hidden_state
        packed = compressor.pack()

        def check(name, ours, theirs):
            within(OUR_TOLERANCE)("ours", ours, trained)
            within(ENGINE_TOLERANCE if name == OPENVINO else 1e-4)(name, original, theirs)

        compare(
            "ResNets",
            f"{resnet.title}, {title}: {plural(batch, 'image')}, {plural(threads, 'thread')}",
            lambda: packed(images).last_hidden_state,
            calls,
            check=check,
            pause=threads > 1,
            seconds=2,
        )
