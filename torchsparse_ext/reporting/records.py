"""The objects that `report` returns, and how they print."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from .table import Table, bit_widths, group_across_blocks

# Timings within this ratio of each other count as equal.
_NOISE = 1.05


@dataclass(frozen=True)
class LayerReport:
    """The report on one weight, and on all the layers that share it.

    `sparsity` is the fraction that masks prune; `zeros` also counts weights quantized to zero.
    """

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
    activation_bits: int | None = None
    kernel: str | None = None
    note: str | None = None  # why it was skipped, or where it is no faster than dense
    tied_to: tuple[str, ...] = ()
    latency_us: float | None = None  # summed over its calls on the example; None if not timed
    dense_latency_us: float | None = None


@dataclass(frozen=True)
class Report:
    """The report on a model; it prints as a table. Byte totals cover all parameters and buffers."""

    layers: tuple[LayerReport, ...]
    nbytes: int
    dense_nbytes: int
    # For each block that has a packed layer: "fused", or "not fused: " and the reason.
    blocks: dict[str, str] = field(default_factory=dict, hash=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"blocks": {}} | state)  # version 0.1.0 pickled none

    @property
    def sparsity(self) -> float:
        """The pruned fraction of all weights in `layers`, unpruned layers included."""
        total = sum(layer.weights for layer in self.layers)
        return sum(layer.sparsity * layer.weights for layer in self.layers) / max(total, 1)

    @property
    def slower(self) -> tuple[str, ...]:
        """The names of the timed layers that took over 5% longer than their dense form."""
        return tuple(n for n, (ours, dense) in self._timings.items() if ours > _NOISE * dense)

    def __getitem__(self, name: str) -> LayerReport:
        for layer in self.layers:
            if name in (layer.name, *layer.tied_to):
                return layer
        raise KeyError(f"The report has no layer named {name!r}; its `layers` lists them all.")

    def __repr__(self) -> str:
        return self._table().to_text()

    def _repr_html_(self) -> str:
        return self._table().to_html()

    @property
    def _timings(self) -> dict[str, tuple[float, float]]:
        return {
            layer.name: (layer.latency_us, layer.dense_latency_us)
            for layer in self.layers
            if layer.latency_us is not None and layer.dense_latency_us is not None
        }

    def _table(self) -> Table:
        notes = list(dict.fromkeys(layer.note for layer in self.layers if layer.note))
        timings = self._timings
        rows = [
            {
                "layer": " = ".join((layer.name or "(model)", *layer.tied_to)),
                "state": layer.state,
                "sparsity": f"{layer.sparsity:.1%}",
                "zeros": f"{layer.zeros:.1%}",
                "bits": bit_widths(layer.bits, layer.activation_bits),
                "bytes": f"{layer.nbytes:,}",
                **(_speed(*timings[layer.name]) if layer.name in timings else {}),
                "kernel": layer.kernel or "-",
                "note": f"[{notes.index(layer.note) + 1}]" if layer.note else "",
            }
            for layer in self.layers
        ]
        total = {"layer": "total", "sparsity": f"{self.sparsity:.1%}", "bytes": f"{self.nbytes:,}"}
        ratio = self.dense_nbytes / max(self.nbytes, 1)
        lines = [f"The dense model takes {self.dense_nbytes:,} bytes, {ratio:.2f}x as many."]
        numeric = ["sparsity", "zeros", "bits", "bytes"]
        if timings:
            speed = _speed(*map(sum, zip(*timings.values(), strict=True)))
            total, numeric = total | speed, [*numeric, *speed]
            lines.append(f"Slower than dense on this input: {self._slower_names() or 'none'}.")
        for status in dict.fromkeys(self.blocks.values()):
            names = group_across_blocks(n for n, own in self.blocks.items() if own == status)
            lines.append(f"{', '.join(names)}: {status}.")
        dense = Counter[str | None]()
        for layer in self.layers:
            dense[layer.note] += layer.nbytes * (layer.state == "dense")
        if dense.total():
            left = uncompressed_nbytes(self)
            lines.append(
                f"{left / self.dense_nbytes:.1%} of the dense model stays dense: {dense.total():,} "
                f"bytes of weights, and {left - dense.total():,} of biases, norms and buffers."
            )
        for number, note in enumerate(notes, 1):
            lines.append(f"[{number}] {note}" + f" ({dense[note]:,} bytes)" * bool(dense[note]))
        headings = ["layer", "state", *numeric, "kernel", "note"]
        cells = [[row.get(heading, "") for heading in headings] for row in (*rows, total)]
        return Table(headings, cells, numeric, lines)

    def _slower_names(self) -> str:
        """Name the slower layers. One that is slower in every block is named once."""
        slower, names = set(self.slower), []
        for label, group in group_across_blocks(self._timings).items():
            losing = [name or "(model)" for name in group if name in slower]
            names += [label] if len(losing) == len(group) > 3 else losing
        return ", ".join(names)


def uncompressed_nbytes(report: Report) -> int:
    """Return the bytes of all parameters and buffers that belong to no compressed weight."""
    return report.nbytes - sum(layer.nbytes for layer in report.layers if layer.state != "dense")


def _speed(ours: float, dense: float) -> dict[str, str]:
    return {"us": f"{ours:,.0f}", "dense us": f"{dense:,.0f}", "speed-up": f"{dense / ours:.2f}x"}
