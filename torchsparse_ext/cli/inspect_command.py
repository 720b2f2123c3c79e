"""The `inspect` command: list what a saved file or folder holds."""

import math
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from ..checkpoint import Contents, read_contents
from ..checkpoint.contents import Read
from ..checkpoint.manifest import Layer
from ..model.modules import prefix_of
from ..model.step_state import COUNTERS
from ..nn.kind import KINDS
from ..nn.packed_state import STATE_KEYS, Description
from ..nn.sparse import MASKS, TRANSFORMS
from ..reporting.table import Table, bit_widths
from ..utils.errors import located
from .terminal import AsJson, show

_NUMERIC = ("sparsity", "bits", "group", "bytes")


def inspect(
    path: Annotated[
        Path, Argument(metavar="PATH", help="A file from tsx.save, or a model folder.")
    ],
    as_json: AsJson = False,
) -> None:
    """List the layers of a saved model without building it."""
    # Only the headers are read, plus the masks and bit widths of a model saved during training.
    contents, layers = read_contents(path), []
    manifest, transform_nbytes = contents.manifest, Counter[str]()
    for key, tensor in contents.tensors.items():
        transform_nbytes[key.rpartition(".")[0]] += tensor.nbytes
    with located(str(path)), contents.open() as read:
        counts = read(key for key, tensor in contents.tensors.items() if tensor[:2] == ("I64", ()))
        numbers = {key: int(count) for key, count in counts.items()}
        for entry in manifest.layers:
            with located(entry.name):
                if entry.packed is None:
                    fields = _training(contents, entry, read, numbers, transform_nbytes)
                else:
                    fields = _packed(contents, entry)
            layers.append({"name": entry.name, "tied_to": list(entry.kinds)[1:], **fields})
    step, total_steps = map(numbers.get, COUNTERS)
    data = {
        "path": str(path),
        "format_version": manifest.format_version,
        "nbytes": sum(tensor.nbytes for tensor in contents.tensors.values()),
        "step": step,
        "total_steps": total_steps or None,
        "layers": layers,
        "kept_layers": {name: stack.model_dump() for name, stack in manifest.stacks.items()},
        "shrunk": manifest.resized,
    }
    show(data, _table(data), as_json)


def _packed(contents: Contents, entry: Layer) -> dict[str, Any]:
    description = Description.from_json(entry.packed or {})
    e, keys = description.encoding, (prefix_of(entry.name) + key for key in STATE_KEYS)
    return {
        "state": "packed",
        "shape": [e.rows, e.cols],
        "sparsity": description.pruned / max(e.rows * e.cols, 1),
        "pattern": description.pattern,
        "bits": e.bits,
        "group_size": e.group_size if e.bits else None,
        "activation_bits": next((grid.get("bits") for grid in entry.inputs.values()), None),
        "nbytes": sum(contents.tensors[key].nbytes for key in keys if key in contents.tensors),
    }


def _training(
    contents: Contents, entry: Layer, read: Read, numbers: dict[str, int], nbytes: Counter[str]
) -> dict[str, Any]:
    """Describe a training layer, given the file's int64 scalars and each module's `nbytes`.

    Its sparsity assumes that its masks are independent.
    """
    prefix = prefix_of(entry.name)
    # The projections of nn.MultiheadAttention keep their weights in their parent.
    aliases = contents.manifest.aliases
    keys = (aliases.get(key, key) for key in (f"{prefix}weight", f"{entry.name}_weight"))
    if (weight := next(filter(None, map(contents.tensors.get, keys)), None)) is None:
        raise ValueError("its weight is missing; save or copy the checkpoint again")
    shape = [*weight.shape[:1], math.prod(weight.shape[1:])]
    is_transposed = getattr(KINDS.get(entry.kinds[entry.name]), "transposed", False)
    masks = read(f"{prefix}{slot}.mask" for slot in MASKS).values()
    patterns = [getattr(getattr(entry, slot), "pattern", None) for slot in MASKS]
    bits = numbers.get(f"{prefix}quantization.bits")
    inputs = [f"{prefix_of(name)}activation_quantizer.bits" for name in entry.activation_quantizers]
    return {
        "state": "training",
        "shape": shape[::-1] if is_transposed else shape,
        "sparsity": 1 - math.prod(int(m.count_nonzero()) / max(m.numel(), 1) for m in masks),
        "pattern": " + ".join(filter(None, patterns)) or None,
        "bits": bits or None,
        "group_size": getattr(entry.quantization, "group_size", None) if bits else None,
        "activation_bits": next(filter(None, map(numbers.get, inputs)), None),
        "nbytes": weight.nbytes + sum(nbytes[prefix + slot] for slot in TRANSFORMS),
    }


def _table(data: dict[str, Any]) -> Table:
    rows = [
        [
            " = ".join((layer["name"] or "(model)", *layer["tied_to"])),
            layer["state"],
            " x ".join(map(str, layer["shape"])),
            f"{layer['sparsity']:.1%}",
            layer["pattern"] or "-",
            bit_widths(layer["bits"], layer["activation_bits"]),
            str(layer["group_size"] or "-"),
            f"{layer['nbytes']:,}",
        ]
        for layer in data["layers"]
    ]
    rest = data["nbytes"] - sum(layer["nbytes"] for layer in data["layers"])
    rows += [["other tensors", *[""] * 6, f"{rest:,}"], ["total", *[""] * 6, f"{data['nbytes']:,}"]]
    notes = [f"Format version {data['format_version']}. Sizes are bytes in the file."]
    if data["step"] is not None:
        of_total = f" of {data['total_steps']}" if data["total_steps"] else ""
        notes.append(f"Saved during training, at step {data['step']}{of_total}.")
    for name, stack in data["kept_layers"].items():
        notes.append(f"{name} keeps layers {stack['kept']} of {stack['of']}.")
    for name, sizes in data["shrunk"].items():
        changes = ", ".join(f"{size} {first} to {now}" for size, (first, now) in sizes.items())
        notes.append(f"{name} is shrunk: {changes}.")
    headings = ["layer", "state", "shape", "sparsity", "pattern", "bits", "group", "bytes"]
    return Table(headings, rows, _NUMERIC, notes)
