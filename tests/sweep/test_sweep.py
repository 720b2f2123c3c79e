"""The quick part of `make sweep`: one architecture for each way in which a model is unusual."""

import pytest

from tests.sweep.trial import SAME, try_architecture

UNUSUAL = {
    "siglip": "torch's attention, in a head",
    "rwkv": "rescales its weights",
    "wavlm": "reads its children's weights",
    "mamba": "reads a child's weight, and writes to it as it is initialized",
    "t5": "looks at a weight's dtype",
    "bart": "ties three embeddings and a head",
    "olmo": "has no parameter but its matrices",
    "olmoe": "has a router whose product depends on alignment",
    "gpt2": "has transposed layers",
    "mixtral": "renames keys on loading",
    "convnext": "has only convolutions",
}


@pytest.mark.parametrize("kind", UNUSUAL)
def test_an_architecture_keeps_its_outputs_at_every_stage(kind):
    outcome, note = try_architecture(kind)
    assert outcome == SAME, note
