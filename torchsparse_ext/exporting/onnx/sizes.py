"""The sizes of a traced graph's inputs: their names, and the values for which the graph holds.

Tracing follows one way through the model's code, and records the range of each size that takes it.
torch leaves those ranges out of the ONNX graph, even one of a single value.
"""

from typing import Any

from onnxscript import ir

_LIKE_THE_TOKENS = ("attention_mask", "token_type_ids")  # in shape
_UNBOUNDED = 2**31


def name_sizes_(graph: Any, ranges: dict[Any, Any]) -> list[str]:
    """Fix each size that has one value, and name the others. Return notes for the summary."""
    bounds = {str(symbol): own for symbol, own in ranges.items()}
    sizes: dict[str, int | str] = {s: int(b.lower) for s, b in bounds.items() if b.lower == b.upper}
    notes = []
    for value in graph.inputs:
        for axis, size in enumerate(value.shape):
            if not isinstance(size, int) and size.value not in sizes:
                name = sizes[size.value] = _name(value, axis, taken=sizes.values())
                if size.value in bounds and (limits := _limits(bounds[size.value])):
                    notes.append(f"The graph is the model for {name} {limits}, and does not check.")
    for value in (*graph.inputs, *(v for node in graph.all_nodes() for v in node.outputs)):
        if value.shape is not None:
            shape = [n if isinstance(n, int) else sizes.get(n.value) for n in value.shape]
            value.shape = ir.Shape(shape)
    inputs, outputs = (", ".join(map(_describe, own)) for own in (graph.inputs, graph.outputs))
    return [f"Inputs: {inputs}.", f"Outputs: {outputs}.", *notes]


def _name(value: Any, axis: int, taken: Any) -> str:
    usual = "batch" if axis == 0 else "length" if len(value.shape) == 2 else None
    is_free = usual not in taken or value.name in _LIKE_THE_TOKENS
    return usual if usual and is_free else f"{value.name}_{axis}"


def _limits(bounds: Any) -> str:
    limits = [f"from {bounds.lower}"] * bool(bounds.lower > 2)  # torch may assume 2 with no cause
    return " ".join(limits + [f"up to {bounds.upper}"] * bool(bounds.upper < _UNBOUNDED))


def _describe(value: Any) -> str:
    sizes = (size if isinstance(size, int) else size.value or "?" for size in value.shape or ())
    return f"{value.name} [{', '.join(map(str, sizes))}]"
