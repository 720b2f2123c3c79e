"""Traces a packed model in float32 with `torch.onnx`, and leaves the model as it was."""

import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from ...fusion import unfuse_blocks
from ...model.rollback import snapshot
from ..weights import Weight
from .inputs import input_names, named_leaves
from .layers import use_placeholders_


def _in_float32(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", torch.float32 if tensor.is_floating_point() else None)


@contextmanager
def _with_placeholders(model: nn.Module, weights: list[Weight]) -> Iterator[None]:
    with ExitStack() as undo:
        undo.callback(snapshot(model))
        unfuse_blocks(model.eval())
        use_placeholders_(model, weights)
        parameters = {p: nn.Parameter(_in_float32(p), False) for p in model.parameters()}
        for module in model.modules():
            for name, parameter in module._parameters.items():
                module._parameters[name] = parameters.get(parameter)  # type: ignore[arg-type]
            module._buffers.update(tree_map_only(Tensor, _in_float32, dict(module._buffers)))
        yield


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """Hide torch's remarks on its own workings, such as that torchvision is not installed."""
    with ExitStack() as undo, warnings.catch_warnings():
        for logger in map(logging.getLogger, ("torch.onnx", "onnxscript")):
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        warnings.simplefilter("ignore")
        yield


def trace(model: nn.Module, weights: list[Weight], args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Return the `torch.onnx.ONNXProgram`. A size is dynamic unless the model fixes it."""
    leaves, structure = tree_flatten((args, kwargs))
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
    output_names: list[str] = []

    class Flat(nn.Module):
        """Takes and returns only tensors."""

        def forward(self, tensors: list[Tensor]) -> list[Tensor]:
            given = dict(enumerate(leaves)) | dict(zip(places, tensors, strict=True))
            args, kwargs = tree_unflatten(given.values(), structure)
            output = model(*args, **kwargs)
            outputs = named_leaves(output, "" if isinstance(output, Mapping) else "output")
            output_names[:] = outputs
            return list(outputs.values())

    # Copies, since tracing takes a tensor that is passed twice for one input.
    tensors = [_in_float32(leaves[place]).detach().clone() for place in places]
    sizes = [dict.fromkeys(range(tensor.dim()), torch.export.Dim.AUTO) for tensor in tensors]
    names, flat = input_names(model, args, kwargs), Flat()
    with _with_placeholders(model, weights), _quiet_exporter():
        flat.model = model
        try:
            program = torch.onnx.export(
                flat.eval(),
                (tensors,),
                dynamic_shapes=(sizes,),
                input_names=names,
                opset_version=21,  # the first with blocks and 4 bits in DequantizeLinear
                dynamo=True,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).strip().splitlines()[0]
            raise ValueError(
                f"torch.onnx cannot export this {type(model).__name__}: {cause.rstrip('.')}. Check "
                "that the model runs on `example`, and that it exports before compression."
            ) from error
    assert program is not None
    for value, name in zip(program.model.graph.outputs, output_names, strict=True):
        value.name = f"output_{name}" if name in names else name
    return program
