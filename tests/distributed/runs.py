"""One small model, trained alone and under each kind of parallelism."""

from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp as fsdp2
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import torchsparse_ext as tsx
from tests.models import training_layers
from tests.numerics import assert_outputs_close

VOCAB, STEPS = 29, 4
RAMP = tsx.Schedule(end=3, initial=0.25)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 48), nn.Linear(48, 16)

    def forward(self, x):
        return x + self.down(torch.tanh(self.up(x)))


class Net(nn.Module):
    """Neither 2 nor 3 ranks divide the vocabulary, and 3 do not divide the width."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.block, self.head = nn.Embedding(VOCAB, 16), Block(), nn.Linear(16, VOCAB)

    def forward(self, ids):
        return self.head(self.block(self.embed(ids)))


def pruned(targets=".", sparsity=0.75, **options):
    return tsx.Prune(targets, sparsity, **{"schedule": RAMP} | options)


def rounded(**options):
    return tsx.Quantize(".", 4, **{"group_size": 8, "schedule": tsx.Schedule(2)} | options)


RECIPES = {
    "magnitude": [pruned(), rounded()],
    "global": [pruned(scope="global", criterion=tsx.Magnitude(regrow=True))],
    "movement": [pruned(criterion="movement", scope="global"), rounded(symmetric=False)],
    "snip": [pruned(criterion="snip_momentum", scope="row")],
    "pst": [pruned("block", criterion=tsx.PST(rank=2, score_rank=3, scale=0.3))],
    "2:4": [pruned(sparsity=None, pattern="2:4"), rounded(rounding="stochastic", blend=1)],
    "blocks": [pruned("block", pattern="4x2", scope="global")],
    "rows": [pruned("up", 0.5, pattern="rows", criterion="movement"), pruned("down", 0.5)],
    "activations": [
        tsx.QuantizeActivations("up|down", static=True, schedule=tsx.Schedule(STEPS)),
        tsx.QuantizeActivations("head"),
    ],
}


def ddp(model, world):
    return nn.parallel.DistributedDataParallel(
        model, process_group=world.group, gradient_as_bucket_view=True
    )


def fully_shard(module, **options):
    """In torch 2.8, gloo sums gradients where FSDP asks it for their average."""
    fsdp2.fully_shard(module, **options).set_force_sum_reduction_for_comms(True)
    return module


def fsdp(model, world, mesh=None):
    fully_shard(model.block, mesh=mesh or world.mesh)
    fully_shard(model.head, mesh=mesh or world.mesh)
    return fully_shard(model, mesh=mesh or world.mesh)


def tp(model, world):
    plan = {
        "embed": RowwiseParallel(input_layouts=Replicate()),
        "block.up": ColwiseParallel(),
        "block.down": RowwiseParallel(),
        "head": ColwiseParallel(output_layouts=Replicate()),
    }
    return parallelize_module(model, world.mesh, plan)


WRAPPERS = {"ddp": ddp, "fsdp": fsdp, "tp": tp}


def tokens(step):
    return torch.randint(VOCAB, (6, 5), generator=torch.Generator().manual_seed(step))


class Run(NamedTuple):
    model: nn.Module
    compressor: tsx.Compressor
    optimizer: torch.optim.Optimizer
    share: object  # from a batch to this rank's part of it

    def train(self, steps=range(STEPS)):
        for step in steps:
            ids = self.share(tokens(step))
            logits = self.model(ids).flatten(0, 1)
            nn.functional.cross_entropy(logits, ids.roll(1, 1).flatten()).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self


def attached(model, compressor, share=lambda batch: batch):
    # Adam would blow a gradient that is rounding noise up to a full step.
    optimizer = torch.optim.SGD(model.parameters(), 0.3, momentum=0.5)
    compressor.attach(optimizer)
    return Run(model, compressor, optimizer, share)


def start(recipe, world=None, kind=None, build=Net):
    model = build()
    compressor = tsx.compress(model, RECIPES[recipe] if isinstance(recipe, str) else recipe)
    if kind is None:
        return attached(model, compressor)
    wrapped = WRAPPERS[kind](model, world)
    return attached(wrapped, compressor, *[world.share] * (kind != "tp"))


def full(tensor):
    """By torch's own gathering, not ours."""
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()


def masks(model):
    layers = training_layers(getattr(model, "module", model))
    return {name: full(layer.mask) for name, layer in layers.items()}


def state(model):
    return {key: full(value) for key, value in getattr(model, "module", model).state_dict().items()}


@torch.no_grad()
def outputs(model):
    return model.eval()(tokens(99))


def assert_same_run(model, alone):
    """The state includes the masks, which any tolerance under 1 holds to equality."""
    torch.testing.assert_close(state(model), state(alone), rtol=1e-4, atol=1e-5)
    assert_outputs_close(outputs(model), outputs(alone))


@contextmanager
def traffic():
    """The name of each collective that we call meanwhile, with the bytes that it delivers."""
    calls = []

    def noting(name, original):
        def call(first, *args, **kwargs):
            calls.append(
                (name, sum(t.nbytes for t in (first if name == "all_gather" else [first])))
            )
            return original(first, *args, **kwargs)

        return call

    names = ("all_reduce", "all_gather", "broadcast")
    with mock.patch.multiple(dist, **{name: noting(name, getattr(dist, name)) for name in names}):
        yield calls
