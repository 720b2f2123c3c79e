"""Gives the known blocks of a packed model a `forward` that runs natively whenever it can."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ClassVar, cast

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn.modules import module as torch_modules

from ..backends.dispatch import requested
from ..backends.native import extension
from ..backends.native.cpu.fast_path import is_plain_inference
from ..model.blocks import find_blocks
from ..model.modules import unwrap
from ..model.save_guard import has_packed_layers
from ..nn.kinds.conv import PackedConvLayer
from ..utils.module_attributes import set_class
from .conv_plan import ConvPlan, count_folded, is_max_pool
from .description import NotFusable, architecture_of
from .plan import Plan
from .runs import Run
from .snapshot import PLAN_ATTRIBUTE
from .stacks import Deferred, Scope, close_all_scopes, computed, output_of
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
        if is_compiling():
            return plain.forward(self, *args, **kwargs)
        try:
            given = dict(zip(names, args, strict=False), **kwargs)
            # With too many arguments, or one given twice, Python will say what is wrong.
            if len(given) == len(args) + len(kwargs):
                output = _try_natively(self, given.pop(next(iter(names), ""), None), given)
                if output is not None:
                    return output
            keywords = {name: computed(value) for name, value in kwargs.items()}
            return plain.forward(self, *map(computed, args), **keywords)
        except KeyboardInterrupt:
            close_all_scopes()
            raise

    # Other tools, such as torch.fx, treat a module by where its class is from.
    members = {"__module__": plain.__module__, "forward": forward, "plain_class": plain}
    return type(plain.__name__, (FusedBlock, plain), members)


def _current_plan(block: FusedBlock) -> Plan | ConvPlan:
    plan, plain = vars(block).get(PLAN_ATTRIBUTE), block.plain_class
    if plan is None or not plan.snapshot.matches(block):
        describe = architecture_of(plain)
        plan = ConvPlan(block, plain) if describe is None else Plan(block, plain, describe)
        vars(block)[PLAN_ATTRIBUTE] = plan
    return plan


def _try_natively(block: FusedBlock, x: Any, given: dict[str, Any]) -> Any:
    """Return the block's output, or None if this call must take its own `forward`."""
    if type(x) is Deferred:  # the block before it has just passed these checks
        source = x.run
    elif is_enabled() and is_plain_inference(x) and not _has_global_hooks():
        source = x
    else:
        return None
    if block.training or (plan := _current_plan(block)).obstacle():
        return None
    if isinstance(plan, ConvPlan):
        return None if given else plan.run(computed(x))
    try:
        run = Run(plan.native, source, given)
    except NotFusable:
        return None
    output = output_of(block, run)
    return (output,) if plan.native.signature.returns_tuple else output


def _has_global_hooks() -> bool:
    return bool(torch_modules._global_forward_hooks or torch_modules._global_forward_pre_hooks)


def fuse_blocks(model: nn.Module) -> None:
    """Give each known block that has a packed layer its fused class. Nothing is checked yet."""
    modules = dict(model.named_modules())
    stacks = {}
    for name, block in modules.items():
        plain: Any = type(block)
        if (
            not isinstance(block, FusedBlock)
            and architecture_of(plain)
            and has_packed_layers(block)
        ):
            block.__class__, stacks[name.rpartition(".")[0]] = _fused_class(plain), plain.__module__
    for path, home in stacks.items():
        parts = path.split(".")
        for depth in range(len(parts)) if isinstance(modules[path], nn.ModuleList) else ():
            ancestor, is_parent = modules[".".join(parts[:depth])], depth == len(parts) - 1
            # Only the library's own classes are known to keep a block's output to themselves.
            is_known = type(ancestor).__module__ == home
            if is_known and (is_parent or returns_only_logits(type(ancestor))):
                Scope(".".join(parts[depth:]), is_for_last=not is_parent).attach(ancestor)
    _fuse_convolutions(model)


def _fuse_convolutions(module: nn.Module) -> int | None:
    """Fuse each module in which more can be folded into convolutions than in its children alone.

    Return how many steps are folded, or None if the module has no packed convolution. A max pool
    beside convolutions becomes a block of one step, which has a faster way to run.
    """
    if isinstance(module, PackedConvLayer):
        return 0
    inner = [count for count in map(_fuse_convolutions, module.children()) if count is not None]
    if not inner:
        return None
    folded, blocks = count_folded(module), list(filter(is_max_pool, module.children()))
    if folded > sum(inner):
        blocks.append(module)
    for block in blocks:
        if not isinstance(block, FusedBlock):
            set_class(block, _fused_class(cast(Any, type(block))))
    return max(folded, sum(inner))


def unfuse_blocks(model: nn.Module) -> None:
    """Give every fused block its own class again, and remove the hooks around them."""
    for module in model.modules():
        Scope.detach_all(module)
        if isinstance(module, FusedBlock):
            vars(module).pop(PLAN_ATTRIBUTE, None)
            set_class(module, module.plain_class)


@torch.no_grad()
def describe_fusion(model: nn.Module) -> dict[str, str | None]:
    """Return, for each block with a packed layer, why it is not fused, or None if it is."""
    model, found = unwrap(model), {}
    repeated = {unwrap(model.get_submodule(name)) for name in find_blocks(model)}
    covered: set[nn.Module] = set()
    for name, block in model.named_modules():
        if block in covered:
            continue
        if isinstance(block, FusedBlock):
            found[name] = _why_off() or _current_plan(block).obstacle()
            covered.update(block.modules())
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
    return "there is a hook on all modules" if _has_global_hooks() else extension.FAILURE


def _known_base(block: nn.Module) -> type | None:
    return next(filter(architecture_of, type(block).__mro__), None)


def _why_unknown(block: nn.Module) -> str:
    base, name = _known_base(block), type(block).__name__
    if base is type(block):
        return "it was not packed as a whole by this release; save() the model and load() it"
    if base is not None:
        return f"{name} is a subclass of {base.__name__}, and may compute anything"
    return f"{name} is not a known architecture"
