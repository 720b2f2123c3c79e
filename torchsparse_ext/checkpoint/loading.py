"""Loads a saved file into a freshly built model. Any error leaves the model as it was."""

import os
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, nn

from ..distributed.fsdp import has_shards
from ..formats import dtype_name
from ..fusion import fuse_blocks
from ..model import step_state
from ..model.device_marker import mark_device
from ..model.load_hooks import start_counting
from ..model.modules import plain_key, prefix_of, unwrap, walk
from ..model.offload import load_offloaded_
from ..model.rescaling import undo_rescaling_
from ..model.rollback import rolled_back_on_error
from ..model.save_guard import guard_save_pretrained
from ..model.ties import Tie, find_ties
from ..nn import PackedLayer
from ..nn.convert import add_transform, make_packed, make_sparse, update_fused_paths
from ..nn.encoding import Packed, any_in_integers
from ..nn.kind import matrix_of
from ..nn.packed_state import INPUT_KEY, STATE_KEYS, Description, read_weight
from ..nn.projection import Borrower
from ..nn.sparse import MASKS, TRANSFORMS
from ..nn.weight_norm import FOLDED, weight_norm_of
from ..ops._packed_weight import PackedWeight
from ..quantization import InputGrid
from ..shrinking.depth import reduce_like_
from ..shrinking.width import resize_
from ..utils.errors import and_more, located
from ..utils.memory import release_freed_memory
from ..utils.module_attributes import has_compressor
from .contents import Contents, Read, read_contents
from .state_dict import load_state_dict
from .transforms import build_transform

if TYPE_CHECKING:
    from .manifest import Layer

Model = TypeVar("Model", bound=nn.Module)
Value = TypeVar("Value")


def load(model: Model, path: str | os.PathLike[str]) -> Model:
    """Load a file into a freshly built dense model, converting and resizing layers to match it.

    `path` may also be a folder that `save_pretrained` wrote for a packed or shrunk model.
    """
    contents = read_contents(path)
    with located(os.fspath(path)), contents.open() as read:
        loader = Loader(model, contents)
        if has_shards(loader.model):
            raise ValueError(
                "the model is sharded; load it before fully_shard or parallelize_module"
            )
        undo_rescaling_(loader.model)
        with rolled_back_on_error(loader.model):
            load_offloaded_(loader.model)
            loader.reshape()
            for key, own in loader.expected.items():
                if isinstance(own, Tensor) and not nn.parameter.is_lazy(own) and own.is_meta:
                    raise ValueError(f"{key} is on the meta device; build the model on a real one")
            loader.match()
            loader.prepare(read)
            state = loader.read_state(read)
        loader.swap()
        load_state_dict(loader.model, state)
    release_freed_memory()
    return model


class Loader:
    """Applies a manifest to a model, for `load` and for Transformers' `from_pretrained`.

    Call `reshape`, `match`, `prepare` and `swap` in that order; only the first and the last change
    the model. The caller loads the tensors that are not packed. A subclass may override `in_model`,
    `find_tie` and `placement`, for a model that differs from the saved one.
    """

    remedy = "build the model that the file was saved from"

    def __init__(self, model: nn.Module, contents: Contents) -> None:
        self.model: Any = unwrap(model)
        self.contents, self.manifest = contents, contents.manifest
        self.modules = dict(walk(model))
        # Every key in the file, until `match` takes out those of packed weights.
        self.keys = {*contents.tensors, *self.manifest.aliases}
        self.matches: list[tuple[Layer, Tie]] = []
        self._swaps: list[Callable[[], Any]] = []

    def in_model(self, by_name: Mapping[str, Value]) -> Mapping[str, Value]:
        """Return a mapping by the file's module names as one by the model's."""
        return by_name

    def find_tie(self, entry: "Layer") -> Tie | None:
        """Return the layers that share an entry's weight, or None to skip the entry."""
        if entry.name not in self._ties:
            raise ValueError(f"the model has no such layer of its own; {self.remedy}")
        return self.checked(self._ties[entry.name], entry.kinds)

    def placement(self, tie: Tie, saved: torch.dtype) -> tuple[torch.dtype, torch.device]:
        """Return the dtype and device for a packed weight that was saved in the dtype `saved`."""
        layer: Any = tie.layers[0]
        weight = layer.packed_weight if isinstance(layer, PackedLayer) else layer.weight
        _check_dtype("its weight", saved, weight.dtype)
        return weight.dtype, weight.data.device

    @cached_property
    def _ties(self) -> dict[str, Tie]:
        return {tie.name: tie for tie in find_ties(self.model)}

    def checked(self, tie: Tie, kinds: Mapping[str, str]) -> Tie:
        """Return `tie`, or raise unless its layers are just `kinds` and can be compressed."""
        if tie.kinds != kinds:
            raise ValueError(
                f"its weight belongs to {kinds} in the file and to {tie.kinds} in the model; "
                f"{self.remedy}"
            )
        if tie.obstacle and not isinstance(tie.layers[0], PackedLayer):
            raise ValueError(f"it is compressed in the file, but here {tie.obstacle}")
        return tie

    def reshape(self) -> None:
        """Remove the blocks, rows, channels and heads that were removed from the saved model."""
        stacks = self.in_model(self.manifest.stacks)
        reduce_like_(self.model, {name: vars(stack) for name, stack in stacks.items()})
        self.modules = dict(walk(self.model))
        resize_(self.model, self.in_model(self.manifest.resized))
        # Later steps turn this into the state dict after the swaps, less the packed weights.
        state = self.model.state_dict(keep_vars=True)
        self.expected = {plain_key(self.model, key): value for key, value in state.items()}

    def match(self) -> None:
        """Find the layers of each entry in the manifest, without reading any tensor."""
        for entry in self.manifest.layers:
            with located(entry.name):
                if others := {*entry.inputs, *entry.activation_quantizers} - entry.kinds.keys():
                    raise ValueError(f"its manifest entry names another layer, {min(others)}")
                tie = self.find_tie(entry)
            if entry.packed is not None:
                self.keys -= {prefix_of(entry.name) + key for key in STATE_KEYS}
                for name, layer in tie.members.items() if tie else ():
                    for key in _weight_keys(name, layer):
                        self.expected.pop(key, None)
            if tie is not None:
                self.matches.append((entry, tie))

    def prepare(self, read: Read) -> None:
        """Read and check each packed weight, and build the transforms of each training layer."""
        for entry, tie in self.matches:
            with located(entry.name):
                prepare = self._prepare_training if entry.packed is None else self._prepare_packed
                prepare(entry, tie, read)

    def swap(self) -> None:
        """Turn the matched layers into packed or training layers."""
        for swap in self._swaps:
            swap()
        update_fused_paths(self.model)
        mark_device(self.model)
        fuse_blocks(self.model)
        guard_save_pretrained(self.model)

    def _prepare_packed(self, entry: "Layer", tie: Tie, read: Read) -> None:
        if has_compressor(layer := tie.layers[0]):
            raise ValueError(
                "it is packed in the file and under a compressor here; load a fresh model"
            )
        shape = (layer.packed_weight if isinstance(layer, PackedLayer) else matrix_of(layer)).shape
        description, prefix = Description.from_json(entry.packed or {}), prefix_of(entry.name)
        matrix = read_weight(description, shape, read(prefix + key for key in STATE_KEYS), prefix)
        matrix = matrix.convert(*self.placement(tie, description.encoding.dtype))
        inputs = {name: InputGrid.from_json(fields) for name, fields in entry.inputs.items()}
        packed = Packed(PackedWeight(matrix, any_in_integers(inputs.values())), description)
        grids = {tie.members[name]: grid for name, grid in self.in_model(inputs).items()}
        self._swaps.append(partial(make_packed, tie.layers, packed, [*map(grids.get, tie.layers)]))

    def _prepare_training(self, entry: "Layer", tie: Tie, read: Read) -> None:
        if isinstance(tie.layers[0], PackedLayer):
            raise ValueError("it is packed here and not in the file; load a fresh model")
        self._swaps += [partial(make_sparse, layer) for layer in tie.layers]
        slots = [(tie.layers, slot, getattr(entry, slot)) for slot in (*MASKS, "quantization")]
        for name, quantizer in entry.activation_quantizers.items():
            slots.append(([tie.members[name]], "activation_quantizer", quantizer))
        for layers, slot, settings in slots:
            if settings is None:
                continue
            if (transform := getattr(layers[0], slot, None)) is None:
                transform = build_transform(slot, settings, matrix_of(layers[0]), self.modules)
                self._swaps.append(partial(add_transform, layers, slot, transform))
            for name in (name for name, layer in tie.members.items() if layer is layers[0]):
                prefix = f"{prefix_of(name)}{slot}."
                own = transform.state_dict(prefix=prefix, keep_vars=True)
                transform.check_state({k.removeprefix(prefix): v for k, v in read(own).items()})
                self.expected |= own

    def read_state(self, read: Read) -> dict[str, Tensor]:
        """Return the tensors that are not packed weights, or raise if they do not fit the model."""
        counting = [name for name in self.modules if prefix_of(name) + step_state.STEP in self.keys]
        for name in counting:
            if next(self.modules[name].parameters(), None) is None:
                raise ValueError(f"the file counts the steps of {name}, which has no parameters")
            for key in step_state.COUNTERS:
                self.expected[prefix_of(name) + key] = torch.tensor(0, device="cpu")
            self._swaps.insert(0, partial(start_counting, self.modules[name]))
        for problem, keys in {
            "the model has {} and the file does not": self.expected.keys() - self.keys,
            "the file has {} and the model does not": self.keys - self.expected.keys(),
        }.items():
            if keys:
                raise ValueError(f"{problem.format(min(keys) + and_more(keys))}; {self.remedy}")
        self._check_tensors(state := read(self.expected))
        for name in counting:
            step_state.check_counters(state, prefix_of(name))
            total = int(state[prefix_of(name) + step_state.TOTAL_STEPS])
            step_state.agreed_total(total, step_state.read(self.modules[name])[1])
        return state

    def _check_tensors(self, state: Mapping[str, Tensor]) -> None:
        first_keys: dict[int, str] = {}
        for key, own in self.expected.items():
            saved, first = state[key], first_keys.setdefault(id(own), key)
            if key.endswith("_extra_state") or nn.parameter.is_lazy(own):
                continue
            if saved.shape != own.shape:
                raise ValueError(
                    f"{key} is {list(saved.shape)} in the file and {list(own.shape)} in the model; "
                    f"{self.remedy}"
                )
            _check_dtype(key, saved.dtype, own.dtype)
            if state[first] is not saved and not torch.equal(state[first], saved):
                raise ValueError(
                    f"{key} is tied to {first} here and not in the file; {self.remedy}"
                )


def _weight_keys(name: str, layer: nn.Module) -> list[str]:
    """Return the keys of a layer's state dict that a packed weight replaces."""
    keys = ["weight", INPUT_KEY, *STATE_KEYS]
    if norm := weight_norm_of(layer) or vars(layer).get(FOLDED):
        keys += norm.keys
    for slot, child in layer.named_children():
        keys += child.state_dict(prefix=f"{slot}.") if slot in TRANSFORMS else []
    lender = prefix_of(name.rpartition(".")[0])
    borrowed = [lender + layer.parameter_name] if isinstance(layer, Borrower) else []
    return [prefix_of(name) + key for key in keys] + borrowed


def _check_dtype(what: str, saved: torch.dtype, own: torch.dtype) -> None:
    if saved != own:
        raise ValueError(
            f"{what} is {dtype_name(saved)} in the file and {dtype_name(own)} in the model; "
            f"convert the model with .to({saved}) before loading, and as you like afterwards"
        )
