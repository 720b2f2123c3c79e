"""Turns training layers into plain or packed ones. Every check comes before any change."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import cast

import torch
from torch import Tensor, nn

from ..distributed import are_finite, assign_, count_nonzero, local
from ..distributed.fsdp import make_whole_
from ..fusion import fuse_blocks
from ..model import step_state
from ..model.device_marker import mark_device
from ..model.rollback import restoring
from ..model.save_guard import guard_save_pretrained
from ..model.ties import Tie, find_ties
from ..nn import SparseLayer
from ..nn.convert import make_packed, make_plain, update_fused_paths, write_back_
from ..nn.encoding import input_grid, pack_weight
from ..nn.sharded import gathered
from ..nn.sparse import check_finite
from ..pruning import StructuredPruning
from ..shrinking.width import ShrinkPlan
from ..utils.errors import and_more, located, warn
from ..utils.module_attributes import COMPRESSOR_LINK, remove_attributes
from ..utils.paging import will_use


def training_ties(model: nn.Module, action: str) -> list[Tie]:
    """Return the model's weights in training, or raise if `action` cannot finish one of them."""
    ties = [tie for tie in find_ties(model) if tie.is_training]
    for tie in ties:
        with located(tie.name):
            if tie.obstacle:
                raise ValueError(f"cannot {action}(), as {tie.obstacle}")
            _layers(tie)[0].prepare_to_finish_(action)
    check_weights(ties)
    _warn_of_adapters(ties, action)
    return ties


def _warn_of_adapters(ties: list[Tie], action: str) -> None:
    """Warn of an unmerged PEFT adapter: a later merge would fill in zeros, or be lost."""
    for name, ancestors in (item for tie in ties for item in tie.ancestors.items()):
        if name.endswith(".base_layer") and getattr(ancestors[-1], "merged", None) is False:
            warn(
                f"{name}: its adapter is not merged, and cannot be once {action}() has ended its "
                "mask; call merge_and_unload() first."
            )
            return


def check_weights(ties: list[Tie]) -> None:
    """Raise a ValueError that names the layer if a weight or its scores are not finite."""
    found = []
    for tie in ties:
        layer = _layers(tie)[0]
        found.append((tie.name, layer.weight, "its weight"))
        for pruning in layer.prunings():
            for name in pruning.state_names:
                found.append((tie.name, getattr(pruning, name), f"its criterion's {name}"))
    if not are_finite(tensor for _, tensor, _ in found):
        for name, tensor, what in found:
            with located(name):
                check_finite(tensor, what)


def _plan_shrinking(model: nn.Module, ties: list[Tie]) -> ShrinkPlan:
    owned = [(tie.layers[0], t) for tie in ties for t in _layers(tie)[0].transforms().values()]
    return ShrinkPlan(model, [(layer, t) for layer, t in owned if isinstance(t, StructuredPruning)])


def finalize_ties(model: nn.Module, ties: list[Tie], shrink: bool) -> None:
    shrinking = _plan_shrinking(model, ties if shrink else [])
    for name, layer in (item for tie in ties for item in tie.members.items()):
        if (quantizer := cast(SparseLayer, layer).activation_quantizer) and quantizer.frozen():
            warn(
                f"{name}: a plain layer does not quantize its input, so the outputs will differ a "
                "little from those in training; pack() keeps that."
            )
            break
    with _finishing(ties, written=ties):
        if shrinking:
            make_whole_(model)
        shrinking.apply_()
        _tidy_up(model)


def pack_ties(model: nn.Module, ties: list[Tie]) -> None:
    shrinking, packing = _plan_shrinking(model, ties), []
    as_floats = []
    dense = {tie.name for tie in ties if all(map(_ends_dense, _layers(tie)))}
    for tie in ties:
        if tie.name not in dense:
            will_use((layers := _layers(tie))[0])
            with located(tie.name), torch.no_grad():
                inputs = [input_grid(layer) for layer in layers]
                packed = pack_weight(gathered(layers[0]), inputs, shrinking.kept(layers[0]))
            packing.append((layers, packed, inputs))
            if layers[0].current_bits and not packed.description.encoding.bits:
                as_floats.append(tie.name)
    if as_floats:
        warn(
            f"{as_floats[0] or 'the model'}{and_more(as_floats)}: packed as floats, as no codes "
            "match its weight exactly: it is still blended, or codes cannot hold its grid, such as "
            "DeepSpeed's with several scales to a row, over 8 bits, or trained since cleaning."
        )
    with _finishing(ties, written=[tie for tie in ties if tie.name in dense]):
        make_whole_(model, unneeded={id(layers[0].weight) for layers, _, _ in packing})
        shrinking.apply_()
        for layers, packed, inputs in packing:
            make_packed(layers, packed, inputs)
        _tidy_up(model)


@contextmanager
def _finishing(ties: list[Tie], written: list[Tie]) -> Iterator[None]:
    """Make the layers plain, the `written` ones with their effective weights, and run the body.

    On an error or an interrupt, each layer gets back the values that it needs to compute as before.
    The caller restores how the model is put together.
    """
    names = {tie.name for tie in written}
    with ExitStack() as undo, torch.no_grad():
        for tie in ties:
            layer = _layers(tie)[0]
            undo.enter_context(restoring(layer.parameters(recurse=False), "requires_grad"))
            if tie.name not in names:
                write_back_(_layers(tie), weight=False)
                continue
            raw = [(layer.weight, layer.weight.clone())]
            undo.callback(_restore_, raw)
            write_back_(_layers(tie))
            if torch.equal(local(layer.effective_weight()), local(layer.weight)):
                raw.clear()  # masking and rounding it again change nothing
        for tie in ties:
            make_plain(_layers(tie))
        yield
        undo.pop_all()


@torch.no_grad()
def _restore_(saved: list[tuple[Tensor, Tensor]]) -> None:
    for parameter, values in saved:
        assign_(parameter, values)


def _tidy_up(model: nn.Module) -> None:
    for module in model.modules():
        step_state.stop_counting(module)
        remove_attributes(module, COMPRESSOR_LINK)
    update_fused_paths(model)
    mark_device(model)
    fuse_blocks(model)
    guard_save_pretrained(model)


def _ends_dense(layer: SparseLayer) -> bool:
    """Return whether a layer is only shrunk, and so is fastest as a plain layer."""
    cuts = [cut for cut in (layer.output_pruning, layer.input_pruning) if cut is not None]
    others = (layer.pruning, layer.quantization, layer.activation_quantizer)
    if any(transform is not None for transform in others) or not all(c.dependents for c in cuts):
        return False
    return bool(cuts) or count_nonzero(layer.weight) > 0.9 * layer.weight.numel()


def _layers(tie: Tie) -> list[SparseLayer]:
    return cast(list[SparseLayer], tie.layers)
