"""What has become of each layer of a model."""

import io
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from . import backends, progress
from .formats import parse_layout
from .formats.stored import uses_bitmask
from .nn import PackedConv2d, PackedEmbedding, PackedLayer, SparseLayer
from .nn.sparse import TRANSFORMS
from .survey import Tie, own_matrices, survey

# Below this many weights, the call to a packed kernel costs more than a small dense product.
_SMALL_LAYER = 1 << 17


@dataclass(frozen=True)
class LayerReport:
    """One weight. `sparsity` is the share that the mask prunes; `zeros` counts rounding too."""

    name: str
    state: str  # "dense", "training" or "packed"
    weights: int
    nbytes: int  # in memory, with masks, scales and indices
    dense_nbytes: int
    zeros: float
    sparsity: float = 0.0
    pattern: str | None = None
    bits: int | None = None
    group_size: int | None = None
    kernel: str | None = None
    note: str | None = None  # why it was skipped, or where it is no faster than dense
    tied_to: tuple[str, ...] = ()


@dataclass(frozen=True)
class Report:
    """Prints as a table. The byte totals cover every parameter and buffer of the model."""

    layers: tuple[LayerReport, ...]
    nbytes: int
    dense_nbytes: int

    @property
    def sparsity(self) -> float:
        """Over all the layers listed, dense ones included."""
        total = sum(layer.weights for layer in self.layers)
        return sum(layer.sparsity * layer.weights for layer in self.layers) / max(total, 1)

    def __getitem__(self, name: str) -> LayerReport:
        for layer in self.layers:
            if name in (layer.name, *layer.tied_to):
                return layer
        raise KeyError(name)

    def __repr__(self) -> str:
        from rich import box
        from rich.console import Console
        from rich.table import Table

        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for heading in ("layer", "state", "sparsity", "zeros", "bits", "bytes", "kernel", "note"):
            numeric = heading in ("sparsity", "zeros", "bits", "bytes")
            table.add_column(heading, justify="right" if numeric else "left")
        notes = list(dict.fromkeys(layer.note for layer in self.layers if layer.note))
        for layer in self.layers:
            table.add_row(
                " = ".join((layer.name or "(model)", *layer.tied_to)),
                layer.state,
                f"{layer.sparsity:.1%}",
                f"{layer.zeros:.1%}",
                str(layer.bits or "-"),
                f"{layer.nbytes:,}",
                layer.kernel or "-",
                f"[{notes.index(layer.note) + 1}]" if layer.note else "",
            )
        table.add_row("total", "", f"{self.sparsity:.1%}", "", "", f"{self.nbytes:,}", "", "")

        text = io.StringIO()
        Console(
            file=text,
            width=10_000,
            markup=False,
            emoji=False,
            color_system=None,
            force_jupyter=False,
        ).print(table)
        lines = [line.rstrip() for line in text.getvalue().splitlines()]
        ratio = self.dense_nbytes / max(self.nbytes, 1)
        lines.append(f"Dense, the model takes {self.dense_nbytes:,} bytes: {ratio:.2f}x as many.")
        return "\n".join(lines + [f"[{i}] {note}" for i, note in enumerate(notes, 1)])


@torch.no_grad()
def report(model: nn.Module) -> Report:
    """Each layer's sparsity, bits, bytes and kernel, or why it was skipped; and the totals."""
    layers = tuple(_layer_report(tie) for tie in survey(model))
    nbytes = _nbytes([*model.parameters(), *model.buffers()])
    counters = [b for name, b in model.named_buffers() if name.endswith(progress.COUNTERS)]
    saved = sum(layer.dense_nbytes - layer.nbytes for layer in layers) - _nbytes(counters)
    return Report(layers, nbytes, nbytes + saved)


def _layer_report(tie: Tie) -> LayerReport:
    layer, tied_to = tie.layers[0], tuple(tie.members)[1:]
    if isinstance(layer, PackedLayer):
        packed, description = layer.packed_weight, layer.description
        e, weights = description.encoding, layer.weight_shape.numel()
        return LayerReport(
            tie.name,
            "packed",
            weights,
            nbytes=packed.data.nbytes,
            dense_nbytes=weights * e.dtype.itemsize,
            zeros=1 - packed.nonzeros / weights,
            sparsity=description.pruned / weights,
            pattern=description.pattern,
            bits=e.bits,
            group_size=e.group_size if e.bits else None,
            kernel=packed.kernel(layer.kernel_op),
            note=_packed_note(tie),
            tied_to=tied_to,
        )
    if isinstance(layer, SparseLayer):
        weight, pruning, bits = layer.weight, layer.pruning, layer.current_bits
        state = [b for name in TRANSFORMS if (t := getattr(layer, name)) for b in t.buffers()]
        grid = layer.quantization.settings() if layer.quantization and bits else {}
        return LayerReport(
            tie.name,
            "training",
            weight.numel(),
            nbytes=_nbytes([weight, *state]),
            dense_nbytes=weight.nbytes,
            zeros=_share_of_zeros([layer.effective_weight()]),
            sparsity=_share_of_zeros([pruning.mask] if pruning else []),
            pattern=str(pruning.pattern) if pruning else None,
            bits=bits,
            group_size=grid.get("group_size"),
            kernel=backends.backend_for(
                "fake_quantize" if bits else "masked_matmul", weight.device
            ),
            note="another module computes with its raw weight, unmasked"
            if layer.is_bypassed
            else None,
            tied_to=tied_to,
        )
    matrices = own_matrices(layer)
    return LayerReport(
        tie.name,
        "dense",
        sum(matrix.numel() for matrix in matrices),
        nbytes=_nbytes(matrices),
        dense_nbytes=_nbytes(matrices),
        zeros=_share_of_zeros(matrices),
        note=f"skipped: {tie.obstacle}" if tie.obstacle else "not under a rule",
        tied_to=tied_to,
    )


def _packed_note(tie: Tie) -> str | None:
    """What is known without timing it; docs/performance.md has the measurements."""
    layer = next((m for m in tie.layers if not isinstance(m, PackedEmbedding)), tie.layers[0])
    assert isinstance(layer, PackedLayer)
    packed, notes = layer.packed_weight, []
    layout, e, weights = (
        parse_layout(packed.layout).name,
        packed.encoding,
        layer.weight_shape.numel(),
    )
    if layout == "plain":
        notes.append("too dense for a sparse kernel here: dense speed and memory")
    elif isinstance(layer, PackedConv2d) or packed.kernel(layer.kernel_op).startswith("reference"):
        notes.append("decoded on every call: smaller, but slower than dense")
    elif isinstance(layer, PackedEmbedding):
        pass
    elif weights < _SMALL_LAYER:
        notes.append("so small that it is slower than dense on a few tokens")
    elif layout == "panels" or packed.nonzeros > 0.4 * weights:
        notes.append("faster than dense on a few tokens; no faster, or a little slower, on many")
    if layer.description.pruned and not uses_bitmask(e, packed.nonzeros):
        notes.append("too few zeros for the file to leave them out")
    return "; ".join(notes) or None


def _nbytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors if not nn.parameter.is_lazy(tensor))


def _share_of_zeros(tensors: list[Tensor]) -> float:
    tensors = [tensor for tensor in tensors if not tensor.is_meta]
    total = sum(tensor.numel() for tensor in tensors)
    return (total - sum(int(tensor.count_nonzero()) for tensor in tensors)) / max(total, 1)
