"""Shortens the settings of a Hugging Face config that go by layer, after blocks have been dropped.

No list of their names could be complete. So the model is built on the meta device, from the old
config and from each candidate for the new, and the one that builds the kept blocks is taken.
"""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ..model.modules import is_pretrained

Changes = dict[tuple[int, str], Any]  # new values, by the id of a config and the setting's name

# The attributes of a config that count layers.
_DEPTHS = ("encoder_layers", "num_hidden_layers")
_DECODER_DEPTHS = ("decoder_layers", "num_decoder_layers")


class LayerSettings:
    """Finds the `changes` for keeping `layers` of a stack, whose modules above are `ancestors`.

    If they are not `is_exact`, no config builds the reduced model. `attributes` holds, for each
    ancestor, the new values of what it has derived from the config.
    """

    def __init__(
        self, ancestors: Sequence[Any], name: str, depth: int, layers: Sequence[int]
    ) -> None:
        self._depth, self._layers, self._parts = depth, layers, name.split(".")
        configs = (vars(module).get("config") for module in ancestors)
        self._configs = list({id(c): c for c in configs if hasattr(c, "__dict__")}.values())
        # A stack inside another, such as a stage's, can be counted only by a list of such counts.
        self._stages = [int(part) for part in self._parts if part.isdigit()]
        self.changes: Changes = {} if self._stages else dict(self._by_name())
        self.is_exact, self.attributes = True, [dict[str, Any]() for _ in ancestors]
        places = [at for at, module in enumerate(ancestors) if is_pretrained(module)]
        if not places:
            return
        self._root, self._path = ancestors[places[0]], self._parts[places[0] :]
        if not self.changes and next(self._candidates(), None) is None:
            self.is_exact = list(layers) == list(range(depth))
            return
        if (before := self._build({})) is None:
            return
        if len(self._stack_of(before) or ()) != depth:
            self.is_exact = False
            return
        after = self._search(self._facts(before, layers))
        for at in range(places[0], len(ancestors)) if after is not None else ():
            path = ".".join(self._parts[places[0] : at])
            old, new = (_settings(m.get_submodule(path)) for m in (before, after))  # type: ignore[union-attr]
            own = _settings(ancestors[at])
            self.attributes[at] = {k: v for k, v in new.items() if own.get(k) == old.get(k) != v}

    def _by_name(self) -> Iterator[tuple[tuple[int, str], Any]]:
        """Yield the counts of layers, and lists that say so, which may be read only in a call."""
        in_decoder = "decoder" in self._parts
        for config in self._configs:
            for name in _depth_attributes(config, in_decoder, config is self._configs[-1]):
                if getattr(config, name, None) == self._depth:
                    yield (id(config), name), len(self._layers)
            for name, value in vars(config).items():
                is_own = ("encoder" if in_decoder else "decoder") not in name and "layer" in name
                if is_own and _is_list(value) and len(value) == self._depth:
                    yield (id(config), name), type(value)(value[i] for i in self._layers)

    def _candidates(self) -> Iterator[tuple[tuple[int, str], Any]]:
        """Yield each way in which a setting might go by layer, or might not after all."""
        depth, layers = self._depth, self._layers
        for config in self._configs:
            for name, value in vars(config).items():
                key = id(config), name
                if type(value) is int and value == depth and not self._stages:
                    yield key, len(layers)
                for option in self._lists_for(value) if _is_list(value) and value else ():
                    yield key, type(value)(option)
                if key in self.changes and _is_list(value):
                    yield key, value

    def _lists_for(self, value: Sequence[Any]) -> Iterator[list[Any]]:
        depth, layers = self._depth, self._layers
        for stage in (s for s in self._stages if s < len(value) and value[s] == depth):
            yield [*value[:stage], len(layers), *value[stage + 1 :]]
        if not self._stages and len(value) == depth:  # one entry for each layer
            yield [value[i] for i in layers]
        if not self._stages and all(type(i) is int and 0 <= i < depth for i in value):
            yield [new for new, old in enumerate(layers) if old in value]  # the layers of a kind

    def _search(self, wanted: Mapping[Any, Any]) -> nn.Module | None:
        """Take each candidate that brings the model nearer to `wanted`, and return that model."""

        def attempt(changes: Changes) -> tuple[float, nn.Module | None]:
            model = self._build(changes)
            if model is None or (stack := self._stack_of(model)) is None:
                return math.inf, None
            found = self._facts(model, range(len(stack)))
            return sum(found.get(key) != wanted.get(key) for key in {*found, *wanted}), model

        least, best = attempt(self.changes)
        for key, value in list(self._candidates()):
            if least and self.changes.get(key) != value:
                errors, model = attempt(self.changes | {key: value})
                if errors < least:
                    least, best, self.changes[key] = errors, model, value
        self.is_exact = not least
        return best

    def _build(self, changes: Changes) -> nn.Module | None:
        try:
            config = changed_copy(self._root.config, changes)
            with torch.device("meta"), torch.random.fork_rng(devices=[]):
                return type(self._root)(config)
        except Exception:  # a constructor can raise anything, on a config that makes no sense
            return None

    def _stack_of(self, model: Any) -> Any:
        for part in self._path:
            model = model and model._modules.get(part)
        return model

    def _facts(self, model: nn.Module, layers: Sequence[int]) -> dict[Any, Any]:
        """Describe the blocks at `layers`, and the shapes of all parameters outside the stack."""
        prefix, blocks = ".".join(self._path) + ".", list(self._stack_of(model))
        parameters = model.named_parameters()
        facts: dict[Any, Any] = {k: p.shape for k, p in parameters if not k.startswith(prefix)}
        numbering = index_attributes(blocks)
        for place, index in enumerate(layers):
            for path, module in blocks[index].named_modules():
                tensors = (
                    *module.named_parameters(recurse=False),
                    *module.named_buffers("", False),
                )
                own = _settings(module) | {name: tensor.shape for name, tensor in tensors}
                for name, value in (own | {"": type(module).__name__}).items():
                    # Stochastic depth goes by layer too, but has no part in inference.
                    if "drop" not in f"{path}.{name}" and name not in numbering:
                        facts[place, path, name] = value
        return facts


def index_attributes(blocks: Sequence[nn.Module]) -> set[str]:
    """Return the names of the attributes that, inside every block, hold that block's index."""
    found = [
        {k for m in block.modules() for k, v in vars(m).items() if type(v) is int and v == index}
        for index, block in enumerate(blocks)
    ]
    return {"layer_idx"} | (set.intersection(*found) if len(blocks) > 1 else set())


def changed_copy(config: Any, changes: Changes) -> Any:
    """Return a deep copy of a config, with the changes to it and to the configs inside it."""
    copies: dict[int, Any] = {}
    changed = copy.deepcopy(config, copies)
    for (key, name), value in changes.items():
        if key in copies:
            setattr(copies[key], name, value)
    return changed


def _is_list(value: Any) -> bool:
    return type(value) in (list, tuple)


def _is_setting(value: Any) -> bool:
    if _is_list(value):
        return all(map(_is_setting, value))
    return isinstance(value, int | float | str | None)


def _settings(module: nn.Module) -> dict[str, Any]:
    own = vars(module).items()
    return {k: v for k, v in own if not k.startswith("_") and k != "training" and _is_setting(v)}


def _depth_attributes(config: Any, in_decoder: bool, is_innermost: bool) -> tuple[str, ...]:
    """Return the attributes of a config that may count the layers of a stack."""
    has_two_stacks = any(hasattr(config, name) for name in _DECODER_DEPTHS)
    names = _DECODER_DEPTHS if in_decoder and has_two_stacks else _DEPTHS
    if in_decoder and is_innermost and getattr(config, "is_decoder", False):
        return (*names, "num_layers")  # T5's decoder has a config of its own
    return names
