import pytest
import torch
from torch import nn

import torchsparse_ext as tsx
from tests.models import pruned_count
from torchsparse_ext import Schedule


def sparsities(schedule, steps, total_steps=None):
    """Weights pruned of 1,000 on the way to 0.8, after 0, 1, 2... steps."""
    layer = nn.Linear(100, 10)
    rules = [tsx.Prune(nn.Linear, 0.8, schedule=schedule)]
    compressor, counts = tsx.compress(layer, rules, total_steps=total_steps), []
    for _ in range(steps):
        counts.append(pruned_count(layer))
        compressor.step()
    return counts


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (None, [800, 800]),
        (Schedule(2), [0, 0, 800, 800]),
        (Schedule(end=4), [0, 462, 700, 788, 800, 800]),
        (Schedule(1, 5, curve="linear", initial=0.4), [0, 400, 500, 600, 700, 800]),
        (Schedule(1, 6, every=2, curve="linear"), [0, 0, 0, 320, 320, 640, 800, 800]),
        (Schedule(end=2, curve="exponential"), [0, 553, 800]),
        (Schedule(end=4, curve=lambda gone: gone**2), [0, 50, 200, 450, 800]),
        (Schedule(0.2, 0.6, every=0.2, curve="linear"), [0, 0, 0, 0, 400, 400, 800]),
        (Schedule(1, 0.3, curve="linear"), [0, 0, 400, 800]),
        (Schedule(2, 2), [0, 0, 800]),
    ],
)
def test_sparsity_follows_the_schedule(schedule, expected):
    assert sparsities(schedule, len(expected), total_steps=10) == expected


def test_bits_are_off_then_fall_rounding_up():
    layer, seen = nn.Linear(16, 4), []
    rules = [tsx.Quantize(nn.Linear, 3, schedule=Schedule(2, 6, curve="linear"))]
    compressor = tsx.compress(layer, rules)
    assert torch.equal(layer.effective_weight(), layer.weight)
    for _ in range(8):
        seen.append(tsx.report(layer)[""].bits)
        compressor.step()
    assert seen == [None, None, 8, 7, 6, 5, 3, 3]
    assert torch.equal(layer.effective_weight(), tsx.ops.fake_quantize(layer.weight, 3, 128))


def test_total_steps_may_wait_for_attach():
    layer = nn.Linear(100, 10)
    compressor = tsx.compress(layer, [tsx.Prune(nn.Linear, 0.5, schedule=Schedule(0.01))])
    optimizer = torch.optim.SGD(layer.parameters())
    for too_early in (compressor.step, lambda: compressor.attach(optimizer)):
        with pytest.raises(ValueError, match="pass total_steps"):
            too_early()
    assert pruned_count(layer) == 0
    compressor.attach(optimizer, total_steps=10)  # by which the start rounds to step 0
    assert pruned_count(layer) == 500 and compressor.total_steps == 10


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Schedule(-1), "start must be"),
        (lambda: Schedule(end=100.0), "float from 0.0 to 1.0"),
        (lambda: Schedule(end="10"), "end must be"),
        (lambda: Schedule(5, 2), r"end \(2\) comes before start \(5\)"),
        (lambda: Schedule(every=0), "above zero"),
        (lambda: Schedule(curve="cosine"), "unknown curve"),
        (lambda: Schedule(initial=0.5), "initial needs an end"),
        (lambda: sparsities(Schedule(8, 0.5), 1, total_steps=10), "comes before start"),
        (lambda: sparsities(Schedule(end=4, curve=lambda _: 2), 1), "must be from 0 to 1"),
        (lambda: sparsities(None, 1, total_steps=0), "positive whole number"),
    ],
)
def test_an_impossible_schedule_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()
