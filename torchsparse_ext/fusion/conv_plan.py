"""Runs a block of convolutions with each one's norm, residual and activation folded into it."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..backends.native.cpu.convolution import NORM_VECTORS, NativeConvolution, try_max_pool
from ..backends.native.cpu.fast_path import is_plain_inference
from ..backends.native.cpu.layers import takes_vector
from ..nn.kinds.conv import PackedConvLayer
from .conv_trace import NORMS, Step, trace
from .description import NotFusable
from .snapshot import Snapshot


@dataclass
class _Chain:
    """A convolution's step, and those after it that it can do too."""

    steps: list[Step]
    norm: Any = None
    residual: Step | None = None
    activation: str = "none"
    # The last input's shape and dtype, and the kernel for those. The snapshot covers all else.
    prepared: tuple[Any, NativeConvolution | None] = None, None


def _find_chains(steps: list[Step], output: Step) -> dict[Step, _Chain]:
    """Return the chains of two steps or more, each under its last."""
    readers = Counter([output, *(source for step in steps for source in step.inputs)])
    chains: dict[Step, _Chain] = {}
    for step in steps:
        is_packed = isinstance(step.module, PackedConvLayer)
        if is_packed and (step.module.kernel_op, step.module.padding_mode) == ("linear", "zeros"):
            chains[step] = _Chain([step])
        for source in (s for s in step.inputs if s in chains and readers[s] == 1):
            chain, is_sum = chains[source], len(step.inputs) == 2
            if chain.activation != "none":
                continue
            if step.activation:
                chain.activation = step.activation
            elif is_sum and chain.residual is None:
                chain.residual = step.inputs[step.inputs[0] is source]
            elif len(chain.steps) == 1 and _is_foldable(step.module, source.module):
                chain.norm = step.module
            else:
                continue
            chain.steps.append(step)
            chains[step] = chains.pop(source)
            break
    return {last: chain for last, chain in chains.items() if len(chain.steps) > 1}


def _is_foldable(norm: Any, convolution: Any) -> bool:
    if type(norm) is not NORMS[convolution.kind.spatial_dims - 1] or norm.running_mean is None:
        return False
    with torch.no_grad():
        return all(
            takes_vector(getattr(norm, name), convolution.out_channels) for name in NORM_VECTORS
        )


def count_folded(block: nn.Module) -> int:
    """Return how many steps of the block would be folded into its convolutions."""
    try:
        return sum(len(chain.steps) - 1 for chain in _find_chains(*trace(block)).values())
    except NotFusable:
        return 0


class ConvPlan:
    """A block's steps, or the reason that it has none. Copies and pickles leave it out."""

    def __init__(self, block: nn.Module, plain_class: type) -> None:
        self.snapshot, self._parameters = Snapshot(block, plain_class), list(block.parameters())
        self.refusal: str | None = None
        try:
            if any(module.training for module in block.modules()):
                raise NotFusable("it is in training mode; call eval()")
            steps, self._output = trace(block)
        except NotFusable as reason:
            self.refusal = str(reason)
            return
        self._chains = _find_chains(steps, self._output)
        inside = {step for chain in self._chains.values() for step in chain.steps[:-1]}
        self._input, *self._steps = (step for step in steps if step not in inside)
        last_readers = {
            source: step
            for step in self._steps
            for each in (self._chains[step].steps if step in self._chains else [step])
            for source in each.inputs
        }
        self._dropped_after: dict[Step, list[Step]] = defaultdict(list)
        for source, step in last_readers.items():
            self._dropped_after[step] += [source] * (source is not self._output)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def obstacle(self) -> str | None:
        if torch.is_grad_enabled() and any(p.requires_grad for p in self._parameters):
            return "its parameters need gradients"
        return self.refusal or ("a module in it has a hook" if self.snapshot.has_hooks else None)

    def run(self, x: Tensor) -> Tensor:
        values = {self._input: x}
        for step in self._steps:
            chain = self._chains.get(step)
            if chain is not None and (y := _run_folded(chain, values)) is not None:
                values[step] = y
            else:
                for each in [step] if chain is None else chain.steps:
                    values[each] = _run_step(each, [values[source] for source in each.inputs])
            for source in self._dropped_after.get(step, ()):
                values.pop(source, None)
        return values[self._output]


def _run_folded(chain: _Chain, values: dict[Step, Tensor]) -> Tensor | None:
    first, residual = chain.steps[0], None if chain.residual is None else values[chain.residual]
    x, (key, native) = values[first.inputs[0]], chain.prepared
    if not is_plain_inference(x) or not (residual is None or is_plain_inference(residual)):
        return None
    if key != (x.shape, x.dtype):
        native = first.module._native(x, chain.norm, chain.activation)
        chain.prepared = (x.shape, x.dtype), native
    fits = native and (
        residual is None or (residual.shape, residual.dtype) == (native.shape, x.dtype)
    )
    return native.run(x, residual) if native and fits else None


def _run_step(step: Step, inputs: list[Tensor]) -> Tensor:
    """Compute a step without changing its inputs, which a convolution may have yet to read."""
    if step.activation:
        return getattr(F, step.activation)(*inputs)
    if step.module is None:
        return inputs[0] + inputs[1]
    if is_max_pool(step.module):
        y = try_max_pool(step.module, inputs[0])
        return nn.MaxPool2d.forward(step.module, inputs[0]) if y is None else y
    return step.module(inputs[0].clone() if getattr(step.module, "inplace", False) else inputs[0])


def is_max_pool(module: nn.Module) -> bool:
    is_torch_own = vars(type(module)).get("plain_class", type(module)) is nn.MaxPool2d
    return is_torch_own and not module.return_indices
