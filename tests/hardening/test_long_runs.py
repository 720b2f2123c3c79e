import gc

import torch
from torch import nn

import torchsparse_ext as tsx
from tests.hardening.children import on_linux, status_bytes
from torchsparse_ext.utils.memory import release_freed_memory


def resident_bytes():
    gc.collect()
    release_freed_memory()
    return status_bytes("RssAnon")


@on_linux
def test_a_thousand_mask_updates_leave_memory_flat(set_threads):
    """The first layer trains on sparse patterns, which each new mask replaces."""
    set_threads(1)
    model, x = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 32)), torch.randn(2, 256)
    schedule = tsx.Schedule(end=1100, initial=0.65, curve="linear")
    rules = [tsx.Prune("0", 0.95, schedule=schedule), tsx.Quantize("1", 4)]
    rules += [tsx.Prune("1", 0.95, criterion="snip_momentum", scope="global", schedule=schedule)]
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    tsx.compress(model, rules).attach(optimizer)
    address, counts = model[0].mask.data_ptr(), set()

    def train(steps):
        for _ in range(steps):
            model(x.requires_grad_()).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            counts.add(int(model[0].mask.count_nonzero()))
        return resident_bytes()

    before = train(100)
    # The smallest thing to leak, a bit for each weight in each step, would come to 8 MB.
    assert train(1000) - before < 2 << 20
    assert len(counts) == 1100 and model[0].mask.data_ptr() == address
