"""A model's modules and their names, with parallel, compile and checkpoint wrappers left out."""

from collections.abc import Iterator

from torch import nn

# Where compile, checkpoint and FSDP wrappers keep the module that they wrap.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def _is_wrapped(parent: nn.Module, name: str) -> bool:
    parallel = isinstance(parent, nn.DataParallel | nn.parallel.DistributedDataParallel)
    return name in _WRAPPED or (parallel and name == "module")


def unwrap(model: nn.Module) -> nn.Module:
    """Return the module inside any parallel, compile or checkpoint wrappers."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected a torch.nn.Module, found {type(model).__name__}.")
    for name in (*_WRAPPED, "module"):
        if (child := model._modules.get(name)) is not None and _is_wrapped(model, name):
            return unwrap(child)
    return model


def plain_key(model: nn.Module, key: str) -> str:
    """Return a state dict's key as it would be with no wrappers in the model."""
    kept, module = [], model
    for part in key.split("."):
        if not _is_wrapped(module, part):
            kept.append(part)
            module = unwrap(module)  # a checkpoint wrapper leaves itself out of the keys
        if (child := module._modules.get(part)) is not None:
            module = child
    return ".".join(kept)


def walk(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield every module under each of its names, with wrappers left out."""
    module = unwrap(module)
    yield name, module
    for part, child in module._modules.items():
        if child is not None:
            yield from walk(child, f"{name}.{part}" if name else part)


def first_names(model: nn.Module) -> dict[nn.Module, str]:
    """Map each module to the first name that `walk` gives it."""
    names: dict[nn.Module, str] = {}
    for name, module in walk(model):
        names.setdefault(module, name)
    return names


def prefix_of(name: str) -> str:
    return f"{name}." if name else ""


def is_pretrained(module: nn.Module) -> bool:
    """Return whether it is a model of Transformers, without importing that library."""
    return any(base.__name__ == "PreTrainedModel" for base in type(module).__mro__)
