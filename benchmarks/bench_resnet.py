"""Times ResNet-50 after removing half of its bottlenecks' inner channels, saving and loading."""

import copy

import pytest
import torch
from transformers import AutoModelForImageClassification

import torchsparse_ext as tsx

from .harness import THREADS, plural, within

INNER_CHANNELS = tsx.Prune(r"\.layer\.[01]\.convolution", 0.5, pattern=tsx.Channels())


def millions(model):
    return sum(parameter.numel() for parameter in model.parameters()) / 1e6


@pytest.fixture(scope="module")
def masked_and_shrunk(tmp_path_factory):
    """Return two models with the same outputs: one masked, at dense speed, and one shrunk."""
    dense = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    file = tmp_path_factory.mktemp("resnet") / "shrunk.safetensors"
    tsx.save(tsx.compress(copy.deepcopy(dense), [INNER_CHANNELS]).pack(), file)
    masked = tsx.compress(copy.deepcopy(dense), [INNER_CHANNELS]).finalize()
    return masked, tsx.load(dense, file)


@pytest.mark.parametrize("batch", [1, 8])
@pytest.mark.parametrize("threads", THREADS)
def bench_shrunk_resnet(compare, threads, batch, masked_and_shrunk):
    torch.set_num_threads(threads)
    (masked, shrunk), images = masked_and_shrunk, torch.randn(batch, 3, 224, 224)
    with torch.inference_mode():
        compare(
            "ResNet-50 with half its inner channels",
            f"{plural(batch, 'image')}, {plural(threads, 'thread')}",
            lambda: shrunk(images).logits,
            {"dense": lambda: masked(images).logits},
            check=within(1e-5),
            facts={"Parameters": f"{millions(shrunk):.1f} of {millions(masked):.1f} M"},
            seconds=3,
        )
