"""Calibration runs one block at a time: in linear time, and with the model's own activations."""

import gc
import sys
import weakref
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn

import torchsparse_ext as tsx
from tests import models
from tests.calibration.helpers import (
    BLOCKS,
    Block,
    Stack,
    assert_same_weights,
    calibrated,
    inputs,
    text,
)
from tests.models import pruned_count
from torchsparse_ext import Prune, Quantize, QuantizeActivations
from torchsparse_ext.calibration.block_calls import Stored
from torchsparse_ext.calibration.stages import CallOrder
from torchsparse_ext.least_squares.moments import Moments

QUICK = tsx.Refit(iterations=2)
REFIT, REFIT_ALL = (Prune(targets, 0.5, criterion=QUICK) for targets in (BLOCKS, nn.Linear))
REFIT_ROWS = Prune("^[02]$", 0.5, criterion=QUICK, pattern="rows")


def flat(depth):
    return nn.Sequential(*(m for _ in range(depth) for m in (nn.Linear(48, 48), nn.ReLU(True))))


@pytest.fixture
def assert_as_without_cache(monkeypatch):
    def check(dense, rules, batches, **options):
        cached = calibrated(dense, rules, batches, **options)
        assert all(pruned_count(layer) for layer in models.training_layers(cached).values())
        monkeypatch.setattr(CallOrder, "cache_modes", lambda _: iter([None]))
        assert_same_weights(cached, calibrated(dense, rules, batches, **options))

    return check


def stack_case(wiring):
    return lambda: (Stack(wiring), REFIT_ALL, inputs().split(256))


CASES = {wiring: stack_case(wiring) for wiring in ("chain", "skips", "twice", "in place")} | {
    "flat": lambda: (flat(3), REFIT_ALL, inputs().split(256)),
    "flat rows": lambda: (flat(3), REFIT_ROWS, inputs().split(256)),
    "gpt2": lambda: (models.gpt2(), Prune("c_|lm_head", 0.5, criterion=QUICK), text()),
    "llama": lambda: (models.llama(), REFIT, text()),
    "t5": lambda: (models.t5(), REFIT, [{**b, "labels": b["input_ids"]} for b in text()]),
    "encoder": lambda: (models.Encoder(), REFIT, [models.tokens(batch=16)]),
    "resnet": lambda: (models.resnet(), REFIT, [torch.randn(16, 3, 32, 32)]),
}


@pytest.mark.parametrize("case", CASES)
def test_caching_blocks_changes_nothing(case, assert_as_without_cache):
    dense, rule, batches = CASES[case]()
    assert_as_without_cache(dense, [rule, Quantize(rule.targets, 4)], batches)


class History:
    """Like a key-value cache, it is changed by every block that gets it."""

    def __init__(self):
        self.means = []


class OddBlock(Block):
    gain = 1.0

    def forward(self, x, extra=None):
        if isinstance(extra, History):
            extra.means.append(x.mean(-1, keepdim=True))
            extra = sum(extra.means)
        return super().forward(x if extra is None else x + extra) * self.gain


class OddStack(nn.Module):
    """`quirk` is how it differs from a chain of blocks, for some only where `is_odd`."""

    def __init__(self, quirk):
        super().__init__()
        self.quirk, self.head = quirk, nn.Linear(48, 8)
        self.blocks = nn.ModuleList(OddBlock() for _ in range(4))
        self.sides = nn.ModuleDict({str(i): nn.Linear(48, 48) for i in range(4) if quirk == "side"})
        if quirk == "shared layer":
            self.blocks[3].up = self.blocks[1].up

    def forward(self, x, is_odd=False):
        quirk, first, outputs, history = self.quirk, x, [], History()
        self.blocks[2].gain = 3.0 if is_odd and quirk == "attribute" else 1.0
        orders = {"skipped": [0, 2, 3], "reordered": [0, 2, 1, 3], "repeated": [0, 1, 1, 2, 3]}
        for index in orders.get(quirk, range(4)) if is_odd else range(4):
            extra = None
            if quirk == "history" or (is_odd and quirk == "odd history"):
                extra = history
            elif quirk == "side":
                extra = self.sides[str(index)](first)
            elif index == 3 and (quirk == "skip argument" or (is_odd and quirk == "odd skip")):
                extra = outputs[0]
            elif quirk == "own tensors":
                extra = first * index
            outputs.append(x := self.blocks[index](x, extra))
            if is_odd and quirk == "scaled":
                x = x * 2
        return self.head(x)


@pytest.mark.parametrize(
    "quirk",
    [
        "attribute",
        "skipped",
        "reordered",
        "repeated",
        "scaled",
        "history",
        "odd history",
        "side",
        "skip argument",
        "odd skip",
        "own tensors",
        "shared layer",
    ],
)
def test_unusual_models_get_their_true_activations(quirk, assert_as_without_cache):
    batches = [{"x": inputs(128, seed=seed), "is_odd": seed == 1} for seed in range(3)]
    assert_as_without_cache(OddStack(quirk), REFIT_ALL, batches)


@pytest.mark.parametrize("effect", ["autocast", "state", "state of another shape"])
def test_what_a_custom_forward_sets_up_reaches_the_blocks(effect, assert_as_without_cache):
    def forward(model, x):
        if effect == "state":
            model.blocks[1].gain = 2.0 if len(x) == 96 else 1.0
        elif effect == "state of another shape":
            model.blocks[1].gain = x[:, :1].cos()
        with torch.autocast("cpu", torch.bfloat16) if effect == "autocast" else nullcontext():
            return model(x)

    batches = [inputs(128), inputs(96, seed=1), inputs(128, seed=2)]
    assert_as_without_cache(OddStack(None), REFIT_ALL, batches, forward=forward)


@pytest.mark.parametrize("hook", ["before", "after", "keeping"])
@pytest.mark.parametrize("index", [0, 1])
def test_a_hook_on_a_block_acts_once_on_each_call(hook, index, assert_as_without_cache):
    dense, kept = Stack(), []
    if hook == "before":
        dense.blocks[index].register_forward_pre_hook(lambda _, args: args[0] * 2)
    else:
        after = (lambda y: y * 2) if hook == "after" else kept.append
        dense.blocks[index].register_forward_hook(lambda _, args, output: after(output))
    assert_as_without_cache(dense, REFIT_ALL, inputs().split(256))
    assert all(type(output) is torch.Tensor for output in kept)


def test_an_error_in_a_block_on_a_later_batch_is_raised():
    model = Stack()

    def fail(layer, args):
        if len(args[0]) == 100:
            raise RuntimeError("out of memory")

    compressor = tsx.compress(model, Prune("up", 0.5, criterion="wanda"))
    snapshot = models.Snapshot(model)
    model.blocks[2].up.register_forward_pre_hook(fail)
    with pytest.raises(RuntimeError, match="out of memory"):
        compressor.calibrate([inputs(), inputs(100)])
    snapshot.assert_unchanged()


def test_a_block_keeps_a_forward_of_its_own():
    model = Stack()
    own = model.blocks[1].forward = partial(model.blocks[1].forward)
    tsx.compress(model, REFIT_ALL).calibrate([inputs()])
    assert [vars(block).get("forward") for block in model.blocks] == [None, own, None]


def python_calls(function):
    count, previous = 0, sys.getprofile()

    def on_event(frame, event, argument):
        nonlocal count
        count += event == "call"

    sys.setprofile(on_event)
    try:
        function()
    finally:
        sys.setprofile(previous)
    return count


DEEP = {
    "llama": lambda depth: (models.llama(num_hidden_layers=depth), BLOCKS, text()),
    "bert": lambda depth: (models.bert(num_hidden_layers=depth), BLOCKS, text()),
    "gpt2": lambda depth: (models.gpt2(n_layer=depth), BLOCKS, text()),
    "t5": lambda depth: (models.t5(num_layers=depth), BLOCKS, CASES["t5"]()[2]),
    "flat": lambda depth: (flat(depth), nn.Linear, [inputs(64)]),
}
RULES = {
    "wanda": lambda targets: [Prune(targets, 0.5, criterion="wanda")],
    "sparsegpt": lambda targets: [Prune(targets, 0.5, criterion="sparsegpt")],
    "refit": lambda targets: [Prune(targets, 0.5, criterion=QUICK), Quantize(targets, 4)],
    "global": lambda targets: [Prune(targets, 0.5, criterion=QUICK, scope="global")],
    "gptq": lambda targets: [Quantize(targets, 4, rounding="gptq")],
    "ranges": lambda targets: [QuantizeActivations(targets, static=True)],
}


@pytest.mark.parametrize("family", DEEP)
def test_the_model_runs_as_often_whatever_its_depth(family):
    counts = []
    for depth in (2, 4):
        (model, targets, batches), runs = DEEP[family](depth), []
        compressor = tsx.compress(model, RULES["refit"](targets))
        model.register_forward_pre_hook(lambda *_, runs=runs: runs.append(1))
        compressor.calibrate(batches)
        counts.append(len(runs))
    assert counts[0] == counts[1]


@pytest.mark.parametrize(("family", "rules"), [("llama", "refit"), *(("flat", r) for r in RULES)])
def test_each_further_block_adds_the_same_number_of_python_calls(family, rules):
    counts = []
    for depth in (1, 2, 5, 8):  # the first also imports what calibration needs
        model, targets, batches = DEEP[family](depth)
        compressor = tsx.compress(model, RULES[rules](targets))
        gc.collect()  # or finalizers would be counted
        counts.append(python_calls(partial(compressor.calibrate, batches)))
    assert counts[3] - counts[2] == pytest.approx(counts[2] - counts[1], rel=0.002)


def test_the_outputs_of_layers_that_have_run_are_not_held():
    model, outputs, held = Stack(depth=6), [], []

    def count(layer, args, output):
        held.append(sum(output() is not None for output in outputs))
        outputs.append(weakref.ref(output))

    compressor = tsx.compress(model, Prune("down", 0.5, criterion="wanda"))
    for block in model.blocks:
        block.down.register_forward_hook(count)
    compressor.calibrate([inputs()])
    assert max(held) <= 1


def test_the_work_on_a_block_does_not_grow_with_the_depth():
    counts = []
    for depth in (2, 6):
        model, calls = Stack(depth=depth), []
        compressor = tsx.compress(model, Prune(nn.Linear, 0.5, criterion="refit"))
        model.blocks[0].up.register_forward_hook(lambda *_, calls=calls: calls.append(1))
        compressor.calibrate(inputs().split(256))
        counts.append(len(calls))
    assert counts[0] == counts[1]


def test_one_stages_statistics_and_one_blocks_activations_are_held_at_a_time(monkeypatch):
    held, add = [], Moments.add_

    def counting(self, *args):
        alive = gc.get_objects()
        outputs = [x for x in alive if type(x) is Stored and not x.values.is_meta]
        held.append((sum(type(x) is Moments for x in alive), len(outputs)))
        add(self, *args)

    monkeypatch.setattr(Moments, "add_", counting)
    gc.collect()
    calibrated(Stack(depth=4), Prune("down", 0.5, criterion="refit"), [inputs()])
    assert max(held) == (1, 2)  # an output of the original model, and one of the compressed
