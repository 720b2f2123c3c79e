"""The models of the recordings, short ways to write a DeepSpeed config, and a minimal trainer."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn

from torchsparse_ext.compat import deepspeed as ds
from torchsparse_ext.compat import modelscope as ms


class MLP(nn.Module):
    def __init__(self, dims=(8, 16, 12, 4)):
        super().__init__()
        self.fc1, self.fc2, self.fc3 = map(nn.Linear, dims[:-1], dims[1:])

    def forward(self, x):
        return self.fc3(F.gelu(self.fc2(F.gelu(self.fc1(x)))))


class ConvNet(nn.Module):
    def __init__(self, channels=(2, 8, 4), out=4):
        super().__init__()
        first, second, third = channels
        self.conv1, self.bn1 = nn.Conv2d(first, second, 3, padding=1), nn.BatchNorm2d(second)
        self.conv2 = nn.Conv2d(second, third, 3, padding=1, bias=False)
        self.bn2, self.fc = nn.BatchNorm2d(third), nn.Linear(third, out)

    def forward(self, x):
        x = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x)))))
        return self.fc(F.gelu(x).mean((2, 3)))


class Block(nn.Module):
    def __init__(self, dim, head_dim, ff):
        super().__init__()
        self.head_dim = head_dim
        self.query, self.key, self.value, self.proj = (nn.Linear(dim, dim) for _ in range(4))
        self.norm, self.up, self.down = nn.LayerNorm(dim), nn.Linear(dim, ff), nn.Linear(ff, dim)

    def forward(self, x):
        parts = (layer(x) for layer in (self.query, self.key, self.value))
        q, k, v = (part.unflatten(2, (-1, self.head_dim)).transpose(1, 2) for part in parts)
        heads = (q @ k.mT / self.head_dim**0.5).softmax(-1) @ v
        x = self.norm(x + self.proj(heads.transpose(1, 2).flatten(2)))
        return x + self.down(F.gelu(self.up(x)))


class Attention(nn.Module):
    def __init__(self, vocab=11, dim=8, head_dim=2, ff=12, depth=2, out=4):
        super().__init__()
        self.embed = nn.Embedding(vocab, dim)
        self.layers = nn.ModuleList(Block(dim, head_dim, ff) for _ in range(depth))
        self.head = nn.Linear(dim, out)

    def forward(self, ids):
        x = self.embed(ids)
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


def technique(name, modules, params, related=None, **shared):
    """One enabled technique with one group, on from step 0 unless told otherwise."""
    group = {"params": params, "modules": modules, "related_modules": related}
    shared = {"enabled": True, "schedule_offset": 0} | shared
    return {name: {"shared_parameters": shared, "different_groups": {"group": group}}}


def pruning(kind, modules, dense_ratio=0.5, related=None, **shared):
    return technique(f"{kind}_pruning", modules, {"dense_ratio": dense_ratio}, related, **shared)


def weights(modules, bits=4, start_bits=None, period=1, **shared):
    """In the forward pass; or MoQ, given `start_bits`."""
    params = {"start_bits": start_bits or bits, "target_bits": bits, "quantization_period": period}
    shared["quantize_weight_in_forward"] = start_bits is None
    return technique("weight_quantization", modules, params, **shared)


def activations(modules, bits=8, **shared):
    return technique("activation_quantization", modules, {"bits": bits}, **shared)


def snip(**shared):
    shared = {"enabled": True, "method": "snip_momentum", "schedule_offset": 1} | shared
    return {"sparse_pruning": {"shared_parameters": shared}}


def config(*techniques):
    return {"compression_training": {k: v for each in techniques for k, v in each.items()}}


def start(model, whole_config, **options):
    """The scheduler of the prepared model, after its zero check."""
    ds.init_compression(model, whole_config, **options)
    scheduler = ds.compression_scheduler(model, ds.get_compression_config(whole_config))
    scheduler.step(step_zero_check=True)
    return scheduler


def train(model, optimizer, scheduler, batches):
    losses = []
    for x in batches:
        output = model(x)
        loss = getattr(output, "logits", output).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        losses.append(loss.item())
    return losses


class Trainer(SimpleNamespace):
    """Has what ModelScope's hooks use, and calls them as its trainer does."""

    def __init__(self, model, hooks, iters, work_dir, lr=0.1):
        optimizer = torch.optim.SGD(model.parameters(), lr)
        super().__init__(model=model, optimizer=optimizer, hooks=ms.sort_hooks(hooks), iter=0)
        self.iters_per_epoch, self.max_epochs, self.work_dir = iters, 1, work_dir

    def call(self, stage):
        for hook in self.hooks:
            getattr(hook, stage)(self)

    def iterate(self, x, target=0):
        self.call("before_train_iter")
        self.train_outputs = {"loss": (self.model(x) - target).square().mean()}
        self.call("after_train_iter")
        self.iter += 1
        return self.train_outputs["loss"].detach()

    def run(self, batches):
        self.call("before_run")
        losses = [self.iterate(x) for x in batches]
        self.call("after_run")
        return losses
