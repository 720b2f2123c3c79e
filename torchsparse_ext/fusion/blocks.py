"""Gives the known blocks of a packed model a `forward` that runs natively whenever it can."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, cast

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from ..backends.dispatch import requested
from ..backends.native import extension
from ..backends.native.cpu.fast_path import is_plain_inference
from ..model.blocks import find_blocks
from ..model.modules import unwrap
from ..model.save_guard import has_packed_layers
from .calls import read_call
from .description import Describe, NotFusable, architecture_of
from .plan import Plan, is_recorded
from .snapshot import PLAN_ATTRIBUTE
from .stacks import Deferred, Run, Scope, may_defer
from .switch import is_enabled
from .transformers_library import returns_only_logits


class FusedBlock(nn.Module):
    """The base of the class that a fused block has: a subclass of its own, with the same name."""

    plain_class: ClassVar[type[nn.Module]]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return new_fused_block, (self.plain_class,), self.__getstate__()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        vars(self).pop(PLAN_ATTRIBUTE, None)  # it would keep the old tensors alive
        return super()._apply(fn, recurse)


def new_fused_block(plain_class: Any) -> nn.Module:
    """Make the empty block that unpickling fills in."""
    return object.__new__(_fused_class(plain_class))


@functools.cache
def _fused_class(plain: type[nn.Module]) -> type[nn.Module]:
    parameters = list(inspect.signature(plain.forward).parameters.values())[1:]
    names = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]

    @functools.wraps(plain.forward)
    def forward(self: FusedBlock, *args: Any, **kwargs: Any) -> Any:
        if not is_compiling():
            given = dict(zip(names, args, strict=False), **kwargs)
            is_valid = len(given) == len(args) + len(
                kwargs
            )  # or else Python will say what is wrong
            output = _try_natively(self, given.pop(names[0], None), given) if is_valid else None
            if output is not None:
                return output
            args = tuple(map(_computed, args))
            kwargs = {name: _computed(value) for name, value in kwargs.items()}
        return plain.forward(self, *args, **kwargs)

    members = {"__module__": __name__, "forward": forward, "plain_class": plain}
    return type(plain.__name__, (FusedBlock, plain), members)


def _computed(value: Any) -> Any:
    return value.run.output if type(value) is Deferred else value


def _current_plan(block: FusedBlock) -> Plan:
    plan = vars(block).get(PLAN_ATTRIBUTE)
    if plan is None or not plan.snapshot.matches(block):
        describe = cast(Describe, architecture_of(block.plain_class))
        plan = vars(block)[PLAN_ATTRIBUTE] = Plan(block, block.plain_class, describe)
    return plan


def _try_natively(block: FusedBlock, x: Any, given: dict[str, Any]) -> Any:
    """Return the block's output, or None if this call must take its own `forward`."""
    earlier = x.run if type(x) is Deferred else None
    if block.training or not is_enabled() or not is_plain_inference(earlier.x if earlier else x):
        return None
    if (plan := _current_plan(block)).obstacle():
        return None
    native, signature = plan.native, plan.signature
    if earlier and earlier.can_continue_with(native, signature, given):
        run = replace(earlier, blocks=[*earlier.blocks, native])
    else:
        x = _computed(x)
        if x.dim() != 3 or x.shape[2] != native.features or x.dtype is not native.dtype:
            return None
        x = x if signature.is_batch_first else x.transpose(0, 1)
        try:
            run = Run(x, signature, given, read_call(signature, native, x, given), [native])
        except NotFusable:
            return None
    defers = may_defer(block) and not is_recorded(block)
    output = Deferred.of(run) if defers else run.output
    return (output,) if signature.returns_tuple else output


def fuse_blocks(model: nn.Module) -> None:
    """Give each known block that has a packed layer its fused class. Nothing is checked yet."""
    modules = dict(model.named_modules())
    stacks = {}
    for name, block in modules.items():
        if architecture_of(type(block)) and has_packed_layers(block):
            plain: Any = type(block)
            block.__class__, stacks[name.rpartition(".")[0]] = _fused_class(plain), plain.__module__
    for path, home in stacks.items():
        parts = path.split(".")
        for depth in range(len(parts)) if isinstance(modules[path], nn.ModuleList) else ():
            ancestor, is_parent = modules[".".join(parts[:depth])], depth == len(parts) - 1
            # Only the library's own classes are known to keep a block's output to themselves.
            if type(ancestor).__module__ == home and (
                is_parent or returns_only_logits(type(ancestor))
            ):
                Scope(".".join(parts[depth:]), includes_last=not is_parent).attach(ancestor)


@torch.no_grad()
def describe_fusion(model: nn.Module) -> dict[str, str | None]:
    """Return, for each block with a packed layer, why it is not fused, or None if it is."""
    model, found = unwrap(model), {}
    repeated = {unwrap(model.get_submodule(name)) for name in find_blocks(model)}
    for name, block in model.named_modules():
        if isinstance(block, FusedBlock):
            found[name] = _why_off() or _current_plan(block).obstacle()
        elif block in repeated or _known_base(block):
            wraps_one = any(isinstance(inner, FusedBlock) for inner in block.modules())
            if has_packed_layers(block) and not wraps_one:
                found[name] = _why_unknown(block)
    return found


def _why_off() -> str | None:
    if not is_enabled():
        return "fusion is turned off"
    if requested() not in (None, "native"):
        return f"the {requested()} backend was asked for"
    return extension.FAILURE


def _known_base(block: nn.Module) -> type | None:
    return next(filter(architecture_of, type(block).__mro__), None)


def _why_unknown(block: nn.Module) -> str:
    base, name = _known_base(block), type(block).__name__
    if base is type(block):
        return "its layers were packed one by one; call pack() on the model"
    if base is not None:
        return f"{name} is a subclass of {base.__name__}, and may compute anything"
    return f"{name} is not a known architecture"
