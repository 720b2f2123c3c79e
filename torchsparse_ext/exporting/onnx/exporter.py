"""Traces a packed model, puts its codes into the graph, and writes that."""

from pathlib import Path
from typing import Any

from onnxscript import ir
from torch import nn

from ...model.modules import is_pretrained
from ..base import Exporter
from ..pretrained import save_configs
from ..weights import Weight, choose_for_each
from .inputs import example_call
from .layers import check_traceable
from .rewriting import insert_weights_
from .sizes import name_sizes_
from .tracing import trace

# Larger weights go to a file beside the graph, one at a time. Protobuf's own limit is 2 GB, but it
# needs several copies of the whole in memory.
MOST_INLINE_BYTES = 1 << 28


class OnnxExporter(Exporter):
    def __init__(self, model: nn.Module, weights: list[Weight], example: Any) -> None:
        super().__init__(model, weights, example)
        choose_for_each(weights, check_traceable)
        program = trace(model, weights, *example_call(model, example))
        self.traced = program.model
        self.layers = insert_weights_(self.traced, weights)
        for node in self.traced.graph.all_nodes():
            node.metadata_props.clear()  # stack traces, with the paths of this machine
        graph = self.traced.graph
        self.notes += name_sizes_(graph, program.exported_program.range_constraints)
        if (first := graph.inputs[0]).shape and isinstance(first.shape[0], int):
            self.caution(
                f"{first.name}: the model's code fixes its first size, so the graph takes only "
                f"{first.shape[0]}; if that is the batch, try an example with a larger one."
            )
        self.note_float32_products()

    def write(self, path: Path) -> None:
        initializers = self.traced.graph.initializers.values()
        is_large = sum(value.const_value.nbytes for value in initializers) > MOST_INLINE_BYTES
        data = f"{path.name}.data" if is_large else None
        ir.save(self.traced, path, format="protobuf", external_data=data)
        if is_pretrained(self.model):
            save_configs(self.model, path.parent, dtype="float32")
