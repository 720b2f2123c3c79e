"""Builds the report of a model, with one row for each weight."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from .. import backends
from ..distributed import count_nonzero
from ..distributed.fsdp import resharded
from ..formats import parse_layout
from ..formats.stored import uses_bitmask
from ..fusion import describe_fusion
from ..model import step_state
from ..model.modules import unwrap
from ..model.ties import Tie, find_ties, own_matrices
from ..nn import PackedLayer, SparseLayer
from ..nn.convert import why_probe_fails
from ..nn.packed import MOST_KEPT
from ..nn.resizing import original_sizes
from .records import LayerReport, Report
from .timing import Timing, time_packed_layers

# Below this many weights, the call to a packed kernel costs more than a small dense product.
_SMALL_LAYER = 1 << 17

_BYPASSED = "another module computes with its raw weight, uncompressed"


@torch.no_grad()
def report(model: nn.Module, example: Any = None) -> Report:
    """Report each layer's sparsity, bits, bytes and kernel, or why it was skipped, with totals.

    With an `example` of the model's input (a tensor, a tuple of arguments or a dict of keywords),
    each packed layer is also timed beside its dense form.
    """
    timings = {} if example is None else time_packed_layers(model, example)
    with resharded(unwrap(model)):
        ties = find_ties(model)
        layers = tuple(_with_shrinking(_layer_report(tie, timings), tie.layers[0]) for tie in ties)
    nbytes = _nbytes([*model.parameters(), *model.buffers()])
    counters = [b for name, b in model.named_buffers() if name.endswith(step_state.COUNTERS)]
    saved = sum(layer.dense_nbytes - layer.nbytes for layer in layers) - _nbytes(counters)
    reasons = describe_fusion(model).items()
    blocks = {name: f"not fused: {why}" if why else "fused" for name, why in reasons}
    return Report(layers, nbytes, nbytes + saved, blocks)


def _layer_report(tie: Tie, timings: dict[nn.Module, Timing]) -> LayerReport:
    layer = tie.layers[0]
    row = partial(LayerReport, tie.name, tied_to=tuple(tie.members)[1:])
    if isinstance(layer, PackedLayer):
        packed, description = layer.packed_weight, layer.description
        e, weights = description.encoding, layer.weight_shape.numel()
        timed = [timings[member] for member in tie.layers if member in timings]
        return row(
            "packed",
            weights,
            nbytes=_nbytes(packed.buffers()),
            dense_nbytes=weights * e.dtype.itemsize,
            zeros=1 - packed.nonzeros / weights,
            sparsity=description.pruned / weights,
            pattern=description.pattern,
            bits=e.bits,
            group_size=e.group_size if e.bits else None,
            activation_bits=_activation_bits(tie),
            kernel=packed.kernel(layer.kernel_op),
            note=_packed_note(tie, is_timed=bool(timed)),
            latency_us=sum(timing.latency_us for timing in timed) or None,
            dense_latency_us=sum(timing.dense_latency_us for timing in timed) or None,
        )
    if isinstance(layer, SparseLayer):
        weight, mask, bits = layer.weight, layer.mask, layer.current_bits
        state = [t for member in tie.layers for t in _training_state(member)]
        grid = layer.quantization.settings() if layer.quantization and bits else {}
        op = "fake_quantize" if bits else "masked_matmul"
        return row(
            "training",
            weight.numel(),
            nbytes=_nbytes([weight, *state]),
            dense_nbytes=weight.nbytes,
            zeros=_share_of_zeros([layer.effective_weight()]),
            sparsity=_share_of_zeros([mask]),
            pattern=" + ".join(str(pruning.pattern) for pruning in layer.prunings()) or None,
            bits=bits,
            group_size=grid.get("group_size"),
            activation_bits=_activation_bits(tie),
            kernel=backends.backend_for(op, weight.device),
            note=tie.obstacle or _BYPASSED * layer.is_bypassed or None,
        )
    matrices, obstacle = own_matrices(layer), tie.obstacle or why_probe_fails(tie.layers)
    return row(
        "dense",
        sum(matrix.numel() for matrix in matrices),
        nbytes=_nbytes(matrices),
        dense_nbytes=_nbytes(matrices),
        zeros=_share_of_zeros(matrices),
        note=f"skipped: {obstacle}" if obstacle else "not under a rule",
    )


def _training_state(layer: nn.Module) -> list[Tensor]:
    """Return the layer's masks, scores and ranges: all its tensors but the weight and bias."""
    named = (*layer.named_parameters(), *layer.named_buffers())
    return [tensor for name, tensor in named if name.rpartition(".")[2] not in ("weight", "bias")]


def _activation_bits(tie: Tie) -> int | None:
    for layer in tie.layers:
        quantizer = getattr(layer, "activation_quantizer", None)
        if quantizer is not None and getattr(quantizer, "enabled", True) and quantizer.bits:
            return int(quantizer.bits)
    return None


def _with_shrinking(row: LayerReport, layer: nn.Module) -> LayerReport:
    """Note a shrunk layer's original sizes in its row, and count its dense bytes at those sizes."""
    sizes = {name: (first, getattr(layer, name)) for name, first in original_sizes(layer).items()}
    if not sizes:
        return row
    nbytes = row.dense_nbytes
    for first, now in [sizes["groups"]] if "groups" in sizes else sizes.values():
        nbytes = nbytes * first // now
    changes = ", ".join(f"{name} {first} to {now}" for name, (first, now) in sizes.items())
    rest = "" if row.state == "dense" or row.note is None else f"; {row.note}"
    return replace(row, dense_nbytes=nbytes, note=f"shrunk: {changes}{rest}")


def _packed_note(tie: Tie, is_timed: bool) -> str | None:
    """Return remarks on a packed layer's speed and size. docs/performance.md has measurements."""
    layer = min(cast(list[PackedLayer], tie.layers), key=lambda m: m.kind.takes_indices)
    packed, notes = layer.packed_weight, [_speed_note(layer, is_timed)]
    if layer.description.pruned and not uses_bitmask(packed.encoding, packed.nonzeros):
        notes.append("too few zeros for the file to leave them out")
    return "; ".join(filter(None, notes)) or None


def _speed_note(layer: PackedLayer, is_timed: bool) -> str | None:
    packed, weights = layer.packed_weight, layer.weight_shape.numel()
    if (layout := parse_layout(packed.layout).name) == "plain":
        return "too dense for a sparse kernel here: dense speed and memory"
    if layer.kernel_op == "lookup" and layer.kind.spatial_dims and weights <= MOST_KEPT:
        return "torch convolves with a decoded copy: a smaller file, at dense speed"
    has_no_kernel = layer.kernel_op == "lookup" and not layer.kind.takes_indices
    if has_no_kernel or packed.kernel(layer.kernel_op).startswith("reference"):
        return "decoded on every call: smaller, but slower than dense"
    if is_timed or layer.kind.takes_indices or not parse_layout(packed.layout).cpu_kernels:
        return None
    if weights < _SMALL_LAYER:
        return "so small that it is slower than dense on a few tokens"
    is_dense = layout in ("panels", "narrow")
    if is_dense and not (packed.rounds_input and packed.data.is_cpu):
        return "faster than dense on a few tokens; about level on many"
    if not is_dense and packed.nonzeros > 0.35 * weights:
        return "with so few zeros, at best a little faster than dense"
    return None


def _nbytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors if not nn.parameter.is_lazy(tensor))


def _share_of_zeros(tensors: list[Tensor]) -> float:
    tensors = [tensor for tensor in tensors if not tensor.is_meta]
    total = sum(tensor.numel() for tensor in tensors)
    return (total - sum(count_nonzero(tensor) for tensor in tensors)) / max(total, 1)
