"""Reads a saved file into a freshly built model. Everything is checked before anything changes."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch
from torch import Tensor, nn

from ..distributed.fsdp import has_shards
from ..formats import dtype_name
from ..model import step_state
from ..model.load_hooks import start_counting
from ..model.modules import plain_key, prefix_of, unwrap, walk
from ..model.rollback import rolled_back_on_error
from ..model.save_guard import guard_save_pretrained
from ..model.ties import Tie, find_ties
from ..nn import PackedLayer
from ..nn.convert import add_transform, make_packed, make_sparse, update_fused_paths
from ..nn.encoding import Packed, any_in_integers
from ..nn.kind import Kind, kind_of
from ..nn.packed_state import INPUT_KEY, STATE_KEYS, Description, read_weight
from ..nn.projection import Projection
from ..nn.sparse import MASKS, TRANSFORMS
from ..ops._packed_weight import PackedWeight
from ..quantization import InputGrid
from ..shrinking.depth import reduce_like_
from ..shrinking.width import resize_
from ..transform import Transform
from ..utils.errors import and_more, located
from ..utils.memory import release_freed_memory
from ..utils.module_attributes import has_compressor
from .contents import read_contents
from .transforms import build_activation_quantizer, build_pruning, build_weight_quantizer

if TYPE_CHECKING:
    from .manifest import Layer, Manifest

Model = TypeVar("Model", bound=nn.Module)

_REBUILD = "build the model that the file was saved from"


def load(model: Model, path: str | os.PathLike[str]) -> Model:
    """Swaps and resizes a freshly built dense model's layers as the file says, and loads it.

    `path` may also be a folder that `save_pretrained` wrote for a packed or shrunk model.
    """
    contents = read_contents(path)
    with located(os.fspath(path)), contents.open() as tensors:
        if has_shards(unwrap(model)):
            raise ValueError(
                "the model is sharded; load it before fully_shard or parallelize_module"
            )
        manifest = contents.manifest
        with rolled_back_on_error(unwrap(model)):
            reduce_like_(model, {name: vars(stack) for name, stack in manifest.stacks.items()})
            resize_(model, manifest.resized)
            loader = _Loader(model, manifest, tensors)
            loader.prepare()
        loader.run()
    release_freed_memory()
    return model


def read_packed(
    entry: "Layer", saved: Mapping[str, Tensor], shape: tuple[int, ...], like: Tensor
) -> tuple[Packed, dict[str, InputGrid]]:
    """An entry's weight in the dtype and on the device of `like`; and its layers' input grids."""
    description = Description.from_json(entry.packed or {})
    matrix = read_weight(description, shape, saved, prefix_of(entry.name))
    grids = {name: InputGrid.from_json(entry.inputs[name]) for name in _own(entry.inputs, entry)}
    weight = PackedWeight(matrix.convert(like.dtype, like.device), any_in_integers(grids.values()))
    return Packed(weight, description), grids


class _Loader:
    def __init__(self, model: nn.Module, manifest: "Manifest", saved: Mapping[str, Tensor]) -> None:
        self.model, self.manifest, self.saved = unwrap(model), manifest, saved
        self.keys = set(saved)  # less those of the packed weights, as they are read
        # The state dict as it will be after the swaps, less the packed weights.
        self.expected = self._plain_state(self.model)
        self.modules = dict(walk(self.model))
        self.swaps: list[Callable[[], Any]] = []

    def prepare(self) -> None:
        ties = {tie.name: tie for tie in find_ties(self.model)}
        for entry in self.manifest.layers:
            with located(entry.name):
                tie = _matching_tie(entry, ties.pop(entry.name, None))
                (self._prepare_training if entry.packed is None else self._prepare_packed)(
                    entry, tie
                )
        tracked = {
            n: m for n, m in self.modules.items() if prefix_of(n) + step_state.STEP in self.keys
        }
        for name, module in tracked.items():
            if next(module.parameters(), None) is None:
                raise ValueError(f"the file counts the steps of {name}, which has no parameters")
            self.expected |= {
                prefix_of(name) + key: torch.tensor(0, device="cpu") for key in step_state.COUNTERS
            }
            self.swaps.insert(0, partial(start_counting, module))
        self._check_tensors()
        for name, module in tracked.items():
            step_state.check_counters(self.saved, prefix_of(name))
            total = int(self.saved[prefix_of(name) + step_state.TOTAL_STEPS])
            step_state.agreed_total(total, step_state.read(module)[1])

    def run(self) -> None:
        for swap in self.swaps:
            swap()
        update_fused_paths(self.model)
        guard_save_pretrained(self.model)
        # Not strict, as the packed weights are in place already and all else has been checked.
        state = {self._own_key(key): self.saved[key] for key in self.expected}
        self.model.load_state_dict(state, strict=False)

    @staticmethod
    def _plain_state(model: nn.Module) -> dict[str, Any]:
        state = model.state_dict(keep_vars=True)
        return {plain_key(model, key): value for key, value in state.items()}

    def _own_key(self, key: str) -> str:
        """The inverse of `plain_key`."""
        parts, module = [], self.model
        for part in key.split("."):
            parts.append(part)
            if (child := module._modules.get(part)) is not None:
                module = unwrap(child)
                parts += [name for name, m in child.named_modules() if m is module and name]
        return ".".join(parts)

    def _prepare_packed(self, entry: "Layer", tie: Tie) -> None:
        layer, prefix = tie.layers[0], prefix_of(tie.name)
        if has_compressor(layer):
            raise ValueError(
                "it is packed in the file and under a compressor here; load a fresh model"
            )
        if isinstance(layer, PackedLayer):
            shape, dtype = layer.packed_weight.shape, layer.packed_weight.dtype
            device = layer.packed_weight.data.device
        else:
            weight = _matrix(layer)
            shape, dtype, device = (weight.shape[0], weight.shape[1]), weight.dtype, weight.device
        like = torch.empty(0, dtype=dtype, device=device)
        packed, inputs = read_packed(entry, self.saved, shape, like)
        _check_dtype("its weight", packed.description.encoding.dtype, dtype)
        grids = {tie.members[name]: grid for name, grid in inputs.items()}
        self.swaps.append(
            partial(make_packed, tie.layers, packed, list(map(grids.get, tie.layers)))
        )

        self.keys -= {prefix + key for key in STATE_KEYS}
        for name, member in tie.members.items():
            prefix = prefix_of(name)
            owned = [
                f"{t}.{key}"
                for t, transform in member.named_children()
                if t in TRANSFORMS
                for key in transform.state_dict()
            ]
            for key in ("weight", INPUT_KEY, *STATE_KEYS, *owned):
                self.expected.pop(prefix + key, None)
            if isinstance(member, Projection):
                self.expected.pop(f"{name}_weight")

    def _prepare_training(self, entry: "Layer", tie: Tie) -> None:
        if isinstance(tie.layers[0], PackedLayer):
            raise ValueError("it is packed here and not in the file; load a fresh model")
        matrix = _matrix(tie.layers[0])
        self.swaps += [partial(make_sparse, layer) for layer in tie.layers]
        build: Callable[[Any], Transform]
        for slot in MASKS:
            build = partial(build_pruning, slot, matrix=matrix, modules=self.modules)
            self._prepare_transform(tie, tie.layers, slot, getattr(entry, slot), build)
        build = partial(build_weight_quantizer, matrix=matrix)
        self._prepare_transform(tie, tie.layers, "quantization", entry.quantization, build)
        for name in _own(entry.activation_quantizers, entry):
            settings, build = (
                entry.activation_quantizers[name],
                partial(build_activation_quantizer, matrix=matrix),
            )
            self._prepare_transform(
                tie, [tie.members[name]], "activation_quantizer", settings, build
            )

    def _prepare_transform(
        self,
        tie: Tie,
        layers: list[nn.Module],
        slot: str,
        settings: Any,
        build: Callable[[Any], Transform],
    ) -> None:
        if settings is None:
            return
        if (transform := getattr(layers[0], slot, None)) is None:
            if made_by := getattr(settings, "made_by", None):
                raise ValueError(f"it was compressed by {made_by}; call that on this model first")
            transform = build(settings)
            self.swaps.append(partial(add_transform, layers, slot, transform))
        for name, member in tie.members.items():
            if member is layers[0]:
                prefix = f"{prefix_of(name)}{slot}."
                own = transform.state_dict(prefix=prefix, keep_vars=True)
                transform.check_state(
                    {key.removeprefix(prefix): self.saved[key] for key in own if key in self.keys}
                )
                self.expected |= own

    def _check_tensors(self) -> None:
        for problem, keys in {
            "the model has {} and the file does not": self.expected.keys() - self.keys,
            "the file has {} and the model does not": self.keys - self.expected.keys(),
        }.items():
            if keys:
                raise ValueError(f"{problem.format(min(keys) + and_more(keys))}; {_REBUILD}")
        first_keys: dict[int, str] = {}
        for key, own in self.expected.items():
            saved, first = self.saved[key], first_keys.setdefault(id(own), key)
            if key.endswith("_extra_state") or nn.parameter.is_lazy(own):
                continue
            if own.is_meta:
                raise ValueError(f"{key} is on the meta device; build the model on a real one")
            if saved.shape != own.shape:
                raise ValueError(
                    f"{key} is {list(saved.shape)} in the file and {list(own.shape)} in the model; "
                    f"{_REBUILD}"
                )
            _check_dtype(key, saved.dtype, own.dtype)
            if self.saved[first] is not saved and not torch.equal(self.saved[first], saved):
                raise ValueError(f"{key} is tied to {first} here and not in the file; {_REBUILD}")


def _matching_tie(entry: "Layer", tie: Tie | None) -> Tie:
    if tie is None:
        raise ValueError(f"the model has no such layer of its own; {_REBUILD}")
    if tie.kinds != entry.kinds:
        raise ValueError(
            f"its weight belongs to {entry.kinds} in the file and to {tie.kinds} in the model; "
            f"{_REBUILD}"
        )
    if tie.obstacle and not isinstance(tie.layers[0], PackedLayer):
        raise ValueError(f"it is compressed in the file, but here {tie.obstacle}")
    return tie


def _matrix(layer: nn.Module) -> Tensor:
    weight = cast(Tensor, layer.weight).detach()
    if weight.is_meta:
        raise ValueError("it is on the meta device; build the model on a real one")
    return cast(Kind, kind_of(layer)).to_matrix(weight)


def _own(by_name: Mapping[str, Any], entry: "Layer") -> list[str]:
    if strangers := by_name.keys() - entry.kinds.keys():
        raise ValueError(f"its entry in the manifest speaks of another layer, {min(strangers)}")
    return list(by_name)


def _check_dtype(what: str, saved: torch.dtype, own: torch.dtype) -> None:
    if saved != own:
        raise ValueError(
            f"{what} is {dtype_name(saved)} in the file and {dtype_name(own)} in the model; "
            f"convert the model with .to({saved}) before loading, and as you like afterwards"
        )
