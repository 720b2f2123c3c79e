"""Prunes and quantizes a small model while it trains, then packs, saves and reloads it.

It takes about a minute, and ends by comparing the result with a dense model. The data is
scikit-learn's copy of the UCI handwritten digits (E. Alpaydin and C. Kaynak).
"""

import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from rich.console import Console
from rich.table import Table
from safetensors.torch import save_file
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn

import torchsparse_ext as tsx

STEPS, BATCH_SIZE, WIDTH = 500, 64, 1024

RULES = [
    tsx.Prune("^[24]$", sparsity=0.9, schedule=tsx.Schedule(start=0.1, end=0.6, every=10)),
    tsx.Quantize("^[024]$", bits=4, schedule=tsx.Schedule(start=0.8)),
]


def build_model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(64, WIDTH), nn.ReLU(),
        nn.Linear(WIDTH, WIDTH), nn.ReLU(),
        nn.Linear(WIDTH, WIDTH), nn.ReLU(),
        nn.Linear(WIDTH, 10),
    )  # fmt: skip


def train(model: nn.Module, optimizer: torch.optim.Optimizer, x: Tensor, labels: Tensor) -> None:
    """Run an ordinary training loop, which is the same for the dense and the compressed model."""
    decay = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, STEPS)
    for batch in torch.randint(len(x), (STEPS, BATCH_SIZE)):
        F.cross_entropy(model(x[batch]), labels[batch]).backward()
        optimizer.step()
        optimizer.zero_grad()
        decay.step()


@torch.inference_mode()
def accuracy(model: nn.Module, x: Tensor, labels: Tensor) -> float:
    return (model(x).argmax(1) == labels).float().mean().item()


@torch.inference_mode()
def latencies_us(models: list[nn.Module], x: Tensor) -> list[float]:
    """Return each model's median latency. The models alternate, so noise affects all alike."""
    samples: list[list[float]] = [[] for _ in models]
    for _ in range(50):
        for model, times in zip(models, samples, strict=True):
            start = time.perf_counter()
            model(x)
            times.append(1e6 * (time.perf_counter() - start))
    return [statistics.median(times) for times in samples]


def main() -> None:
    images, digits = load_digits(return_X_y=True)
    parts = train_test_split(images.astype("float32") / 16, digits, test_size=0.25, random_state=0)
    train_x, test_x, train_labels, test_labels = map(torch.from_numpy, parts)

    print("Training the dense model...")
    dense = build_model()
    train(dense, torch.optim.AdamW(dense.parameters(), fused=True), train_x, train_labels)

    print("Training the same model to 90% sparsity and 4 bits...")
    model = build_model()
    compressor = tsx.compress(model, RULES, total_steps=STEPS)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    compressor.attach(optimizer)
    train(model, optimizer, train_x, train_labels)
    compressor.pack()

    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, "dense.safetensors"), Path(folder, "packed.safetensors")]
        save_file(dense.state_dict(), files[0])
        tsx.save(model, files[1])
        nbytes = [file.stat().st_size for file in files]
        packed = tsx.load(build_model(), files[1])
    print(tsx.report(packed))

    models = [dense, packed]
    table = Table("", "Dense", "Packed and reloaded", "Gain")
    table.add_row("Test accuracy", *(f"{accuracy(m, test_x, test_labels):.1%}" for m in models))
    table.add_row("File", *(f"{n:,} bytes" for n in nbytes), f"{nbytes[0] / nbytes[1]:.1f}x")
    for size in (1, 32, len(test_x)):
        times = latencies_us(models, test_x[:size])
        cells = (f"{us:,.0f} us" for us in times)
        table.add_row(f"Latency, batch {size}", *cells, f"{times[0] / times[1]:.1f}x")
    Console().print(table)


if __name__ == "__main__":
    main()
