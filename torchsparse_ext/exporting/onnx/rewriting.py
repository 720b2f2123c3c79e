"""Replaces the placeholders of a traced graph by operators that read the codes.

MatMul or Gemm with a weight    com.microsoft::MatMulNBits
Gather of its rows              com.microsoft::GatherBlockQuantized
any other use, such as Conv     DequantizeLinear
"""

from functools import cache
from typing import Any

from onnxscript import ir

from ..summary import ExportedLayer
from ..weights import Weight, choose_for_each
from .layers import DOMAIN, PLACEHOLDER
from .operators import MICROSOFT, Source, Stored


def _is_placeholder(node: Any) -> bool:
    return node is not None and (node.domain, node.op_type) == (DOMAIN, PLACEHOLDER)


def _placeholder_behind(value: Any) -> tuple[Any, bool]:
    """Return the placeholder that gives `value`, or None, and whether that is its transpose."""
    node = value.producer()
    if node is not None and node.op_type == "Transpose":
        source, is_transposed = _placeholder_behind(node.inputs[0])
        swaps = list(node.attributes.get_ints("perm", (1, 0))) == [1, 0]
        return source, is_transposed != swaps
    return node if _is_placeholder(node) else None, False


def _fast_read(node: Any) -> Any:
    """Return the placeholder whose matrix `node` multiplies by or looks up in, or None."""
    get = node.attributes.get_int
    if node.op_type == "Gather" and get("axis", 0) == 0:
        source, is_transposed = _placeholder_behind(node.inputs[0])
        return None if is_transposed else source
    factors = [node.attributes.get_float(name, 1.0) for name in ("alpha", "beta")]
    if node.op_type in ("MatMul", "Gemm") and not get("transA", 0) and factors == [1, 1]:
        source, is_transposed = _placeholder_behind(node.inputs[1])
        return source if is_transposed != bool(get("transB", 0)) else None
    return None


def _replace(node: Any, tape: Any, result: Any) -> None:
    ir.convenience.replace_nodes_and_values(
        node.graph, node, [node], tape.nodes, node.outputs, [result]
    )


def insert_weights_(model: Any, weights: list[Weight]) -> list[ExportedLayer]:
    """Put the weights into a traced model, or raise if an operator cannot hold one."""
    graph = model.graph

    def weight_of(placeholder: Any) -> Weight:
        return weights[placeholder.attributes.get_int("index")]

    @cache
    def stored_for(weight: Weight, expert: int | None) -> Stored:
        return Stored(graph, sources[weight], expert)

    def stored(placeholder: Any) -> Stored:
        return stored_for(weight_of(placeholder), placeholder.attributes.get_int("expert"))

    reads: dict[Weight, list[tuple[Any, Any]]] = {}
    for node in graph.all_nodes():
        if (placeholder := _fast_read(node)) and weight_of(placeholder).encoding.bits:
            reads.setdefault(weight_of(placeholder), []).append((node, placeholder))
    sources = choose_for_each(weights, lambda weight: Source(weight, weight in reads))
    for weight, uses in reads.items():
        for node, placeholder in uses:
            own, tape = stored(placeholder), ir.tape.Tape()
            if node.op_type == "Gather":
                result = own.look_up(tape, node.inputs[1])
            else:
                int8_input = placeholder.attributes.get_int("int8_input")
                result = own.multiply(tape, node.inputs[0], int8_input)
                for bias in filter(None, node.inputs[2:]):
                    result = tape.op("Add", [result, bias])
            _replace(node, tape, result)
        sources[weight].release()
    ir.passes.common.RemoveUnusedNodesPass()(model)
    for node in list(filter(_is_placeholder, graph.all_nodes())):
        _replace(node, tape := ir.tape.Tape(), stored(node).decode(tape))
        sources[weight_of(node)].release()
    model.opset_imports.pop(DOMAIN, None)
    model.opset_imports[MICROSOFT] = 1
    return [source.record() for source in sources.values()]
