"""The work of shrinking grows linearly with the number of blocks. Calls are counted, not timed."""

import cProfile
import pstats
from unittest import mock

import pytest
import torch
from torch import fx, nn

import torchsparse_ext as tsx
from tests import models
from torchsparse_ext import Channels, Heads, KeepLayers, Prune, Rows
from torchsparse_ext.shrinking.depth import keep_layers_, reduce_like_, reduced_stacks
from torchsparse_ext.shrinking.tracing import trace_calls


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1)
        self.norm = nn.BatchNorm2d(4)

    def forward(self, x):
        return x + self.second(self.norm(self.first(x)).relu())


def flat(depth):
    layers = [module for _ in range(depth) for module in (nn.Linear(8, 8), nn.ReLU())]
    return nn.Sequential(*layers).append(nn.Sequential(nn.Linear(8, 2)))


def halve(target, pattern):
    return Prune(target, 0.5, pattern=pattern, scope="global")


CASES = {
    "llama": lambda depth: (
        models.llama(num_hidden_layers=depth),
        [halve("gate_proj", Rows()), halve("o_proj", Heads())],
    ),
    "bert": lambda depth: (
        models.bert(num_hidden_layers=2 * depth),
        [
            KeepLayers("layer$", range(0, 2 * depth, 2)),
            halve("intermediate", Rows()),
            halve("attention.output", Heads()),
        ],
    ),
    "resnet": lambda depth: (
        nn.Sequential(*(Residual() for _ in range(depth))),
        [halve("first", Channels())],
    ),
    "flat": lambda depth: (flat(depth), [halve(r"^\d+$", Rows())]),
}


def count_calls(function, *args, **kwargs):
    """Return a function's result, and the number of Python and built-in calls that it made."""
    profile = cProfile.Profile()
    result = profile.runcall(function, *args, **kwargs)
    return result, pstats.Stats(profile).total_calls


def assert_linear(measure):
    """Four times the blocks may take 4.4 times the calls, at each step that `measure` counts."""
    measure(2)  # imports and caches
    few, many = measure(4), measure(16)
    growth = {step: many[step] / few[step] for step in few}
    assert max(growth.values()) < 4.4, growth


@pytest.mark.parametrize("case", CASES)
def test_calls_grow_linearly_with_the_blocks(case):
    def measure(depth):
        calls = {}
        compressor, calls["compress"] = count_calls(tsx.compress, *CASES[case](depth))
        _, calls["report"] = count_calls(tsx.report, compressor.model)
        _, calls["pack"] = count_calls(compressor.pack)
        compressor = tsx.compress(*CASES[case](depth))
        _, calls["finalize"] = count_calls(compressor.finalize, shrink=True)
        return calls

    assert_linear(measure)


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(8))

    def forward(self, x):
        return x * self.gain


def test_tracing_does_not_search_the_model_for_each_parameter():
    def measure(depth):
        model = nn.Sequential(*(Scale() for _ in range(10 * depth)))
        calls, count = count_calls(trace_calls, model)
        assert sum(node.op == "get_attr" for node in calls[None]) == len(model)
        return {"trace": count}

    assert_linear(measure)


@pytest.mark.parametrize(("case", "traces"), [("flat", 1), ("resnet", 5)])
def test_each_module_is_traced_once(case, traces):
    with mock.patch.object(fx.Tracer, "trace", autospec=True, side_effect=fx.Tracer.trace) as trace:
        tsx.compress(*CASES[case](5))
    assert trace.call_count == traces


def test_reducing_a_stack_in_every_block_is_linear():
    def reduce_all(model):
        for index in range(len(model.encoder.block)):
            keep_layers_(model, f"encoder.block.{index}.layer", [0])

    def measure(depth):
        model, fresh, calls = models.t5(num_layers=depth), models.t5(num_layers=depth), {}
        _, calls["reduce"] = count_calls(reduce_all, model)
        _, calls["repeat"] = count_calls(reduce_like_, fresh, reduced_stacks(model))
        assert [len(block.layer) for block in fresh.encoder.block] == [1] * depth
        return calls

    assert_linear(measure)
