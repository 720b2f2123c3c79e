"""Compresses a small language model under FSDP2, and resumes on any number of ranks.

    torchrun --nproc-per-node 2 examples/sharded.py out --stop-after 40
    torchrun --nproc-per-node 3 examples/sharded.py out

It uses NCCL where there are GPUs, and gloo otherwise. The model learns to continue arithmetic
sequences, so there is nothing to download.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

import torchsparse_ext as tsx

STEPS, BATCH_SIZE, VOCABULARY, WIDTH = 100, 192, 31, 128

RULES = [
    tsx.Prune("blocks", 0.8, scope="global", schedule=tsx.Schedule(start=0.2, end=0.6, every=5)),
    tsx.Quantize("blocks", 4, group_size=32, schedule=tsx.Schedule(start=0.8)),
]


class Model(nn.Module):
    """Predicts the next token from the two before it."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH // 2), nn.Linear(WIDTH, VOCABULARY)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))
            for _ in range(2)
        )

    def forward(self, pairs: Tensor) -> Tensor:
        x = self.embed(pairs).flatten(1)
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)


def batch(step: int) -> tuple[Tensor, Tensor]:
    pairs = torch.randint(VOCABULARY, (BATCH_SIZE, 2), generator=torch.manual_seed(step))
    return pairs, (2 * pairs[:, 1] - pairs[:, 0]) % VOCABULARY


def train(folder: Path, stop_after: int, device: torch.device) -> None:
    rank, ranks, checkpoint = dist.get_rank(), dist.get_world_size(), folder / "checkpoint"
    with torch.device("meta"):  # no rank ever holds the whole dense model
        model = Model()
    compressor = tsx.compress(model, RULES, total_steps=STEPS)
    for module in (*model.blocks, model):
        fully_shard(module)
    model.to_empty(device=device)
    torch.manual_seed(rank if device.type == "cpu" else 0)  # on GPUs, torch varies it by shard
    for name, parameter in model.named_parameters():
        nn.init.normal_(parameter, std=1.0 if name == "embed.weight" else 0.05)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    compressor.attach(optimizer)

    if checkpoint.exists():
        weights, moments = get_state_dict(model, optimizer)
        dcp.load({"model": weights, "optimizer": moments}, checkpoint_id=checkpoint)
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    first = compressor.steps
    for step in range(first, min(stop_after, STEPS)):
        pairs, labels = (x.tensor_split(ranks)[rank].to(device) for x in batch(step))
        F.cross_entropy(model(pairs), labels).backward()
        optimizer.step()
        optimizer.zero_grad()

    sparsity = tsx.report(model).sparsity  # every rank must call this, as with pack()
    if rank == 0:
        print(f"Steps {first} to {compressor.steps} on {ranks} ranks.")
        print(f"Sparsity of the whole model, unpruned layers included: {sparsity:.0%}")
    if compressor.steps < STEPS:
        weights, moments = get_state_dict(model, optimizer)
        dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=checkpoint)
        return

    compressor.pack()
    if rank == 0:
        folder.mkdir(parents=True, exist_ok=True)
        tsx.save(model, folder / "model.safetensors")
        packed, (pairs, labels) = tsx.load(Model(), folder / "model.safetensors"), batch(STEPS)
        print(tsx.report(packed))
        print(f"Accuracy in one process: {(packed(pairs).argmax(1) == labels).float().mean():.0%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="for the checkpoint and the packed model")
    parser.add_argument("--stop-after", type=int, default=STEPS, help="save a checkpoint and stop")
    options = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun --nproc-per-node 2")
    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    train(options.folder, options.stop_after, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
