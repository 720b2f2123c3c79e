"""What an export wrote: each weight's type and size beside the packed one's."""

from dataclasses import dataclass

from ..formats import Encoding, dtype_name
from ..formats.stored import to_stored
from ..reporting.table import Table, group_across_blocks
from .weights import Weight

_NUMERIC = ("packed bytes", "bytes", "cost")


@dataclass(frozen=True)
class ExportedLayer:
    """One packed weight. `packed_nbytes` is what `save` takes for it, and `nbytes` this file."""

    name: str
    packed_as: str
    exported_as: str
    change: str  # how the codes were widened or the groups split; empty if neither
    packed_nbytes: int
    nbytes: int

    @staticmethod
    def of(weight: Weight, type_name: str, written: Encoding, nbytes: int) -> "ExportedLayer":
        e, changes = weight.encoding, []
        if e.bits and not written.bits:
            changes.append("decoded")
        elif e.bits and written.bits:
            changes += [f"widened to {written.bits} bits"] * (written.bits > e.bits)
            changes += [f"split into groups of {written.group_size}"] * (written.groups > e.groups)
        stored = to_stored(weight.layer.packed_weight.matrix())
        changes += ["zeros stored"] * ("bitmask" in stored)
        packed_nbytes = sum(part.nbytes for part in stored.values())
        return ExportedLayer(
            weight.name, _describe(e), type_name, ", ".join(changes), packed_nbytes, nbytes
        )


def _describe(e: Encoding) -> str:
    if e.bits is None:
        return dtype_name(e.dtype)
    groups = "row" if e.groups == 1 else e.group_size
    return f"{'int' if e.symmetric else 'asymmetric int'}{e.bits}/{groups}"


@dataclass(frozen=True, repr=False)
class Summary:
    """The result of `export`. It prints as a table. `nbytes` is the size of all its files."""

    path: str
    format: str
    nbytes: int
    layers: list[ExportedLayer]
    notes: list[str]

    def __repr__(self) -> str:
        return self.table().to_text()

    def _repr_html_(self) -> str:
        return self.table().to_html()

    def table(self) -> Table:
        """Return a row for each weight, or one for those that are alike in every block."""
        alike: dict[tuple[str, str, str], dict[str, ExportedLayer]] = {}
        for layer in self.layers:
            key = layer.packed_as, layer.exported_as, layer.change
            alike.setdefault(key, {})[layer.name] = layer
        rows = [
            [label, packed_as, exported_as, *_sizes([layers[name] for name in names]), change]
            for (packed_as, exported_as, change), layers in alike.items()
            for label, names in group_across_blocks(layers).items()
        ]
        rows.append(["total", "", "", *_sizes(self.layers), ""])
        written = f"Wrote {self.nbytes:,} bytes to {self.path}. No weight was rounded again."
        headings = ("layer", "packed as", "exported as", *_NUMERIC, "change")
        return Table(headings, rows, _NUMERIC, [written, *self.notes])


def _sizes(layers: list[ExportedLayer]) -> list[str]:
    before = sum(layer.packed_nbytes for layer in layers)
    after = sum(layer.nbytes for layer in layers)
    return [f"{before:,}", f"{after:,}", f"{after - before:+,}"]
