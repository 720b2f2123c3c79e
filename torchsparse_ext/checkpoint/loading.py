"""Reads a saved file into a freshly built model. Everything is checked before anything changes."""

import os
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from .. import progress
from ..compressor import GOVERNED
from ..errors import located
from ..formats import dtype_name
from ..memory import release_freed_memory
from ..nn import PackedLayer
from ..nn.convert import add_transform, make_packed, update_fused_paths
from ..nn.kinds import Kind, kind_of
from ..nn.packed import STATE_KEYS, Description, read_weight
from ..nn.sparse import TRANSFORMS, entries_under
from ..ops._packed_weight import PackedWeight
from ..pruning import Pruning, parse_criterion, parse_pattern
from ..quantization import DefaultGrid, Quantization
from ..survey import Tie, plain_key, survey, unwrap
from ..transform import Transform
from .saving import prefix_of

if TYPE_CHECKING:
    from .manifest import Layer, Manifest

Model = TypeVar("Model", bound=nn.Module)

_REBUILD = "build the model that the file was saved from"


def load(model: Model, path: str | os.PathLike[str]) -> Model:
    """Swaps the layers of a freshly built dense model as the file says, and loads it strictly."""
    with located(os.fspath(path)):
        _Loader(model, *_read(path)).run()
    release_freed_memory()
    return model


def _read(path: str | os.PathLike[str]) -> tuple["Manifest", dict[str, Tensor]]:
    from .manifest import Manifest  # pydantic is slower to import than this whole package

    if not os.path.isfile(path):
        raise FileNotFoundError(f"{os.fspath(path)}: no such file.")
    try:
        with safe_open(path, "pt") as file:
            manifest = Manifest.from_metadata(file.metadata())
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(
            f"it is truncated or not a safetensors file ({error}); save or copy it again"
        ) from None
    for alias, key in manifest.aliases.items():
        if key not in tensors:
            raise ValueError(f"its manifest says that {alias} is {key}, which it does not hold")
        tensors[alias] = tensors[key]
    return manifest, tensors


class _Loader:
    def __init__(self, model: nn.Module, manifest: "Manifest", saved: dict[str, Tensor]) -> None:
        self.model, self.manifest, self.saved = unwrap(model), manifest, saved
        # The state dict as it will be after the swaps, less the packed weights.
        self.expected = self._plain_state(self.model)
        self.swaps: list[Callable[[], None]] = []

    def run(self) -> None:
        ties = {tie.name: tie for tie in survey(self.model)}
        for entry in self.manifest.layers:
            name = next(iter(entry.kinds), "")
            with located(name):
                tie = _matching_tie(entry, ties.pop(name, None))
                (self._prepare_training if entry.packed is None else self._prepare_packed)(
                    entry, tie
                )
        if progress.STEP in self.saved:
            self.expected |= progress.initial_state(torch.device("cpu"))
            self.swaps.append(partial(progress.start_tracking, self.model))
        self._check_tensors()
        if progress.STEP in self.saved:
            progress.agreed_total(
                int(self.saved[progress.TOTAL_STEPS]), progress.read(self.model)[1]
            )

        for swap in self.swaps:
            swap()
        update_fused_paths(self.model)
        # Not strict, as the packed weights are in place already and all else has been checked.
        self.model.load_state_dict(
            {self._own_key(k): v for k, v in self.saved.items()}, strict=False
        )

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
        if layer in GOVERNED:
            raise ValueError(
                "it is packed in the file and under a compressor here; load a fresh model"
            )
        if isinstance(layer, PackedLayer):
            shape, dtype = layer.packed_weight.shape, layer.packed_weight.dtype
            device = layer.packed_weight.data.device
        else:
            weight = _matrix(layer)
            shape, dtype, device = (weight.shape[0], weight.shape[1]), weight.dtype, weight.device
        description = Description.from_json(entry.packed or {})
        matrix = read_weight(description, shape, self.saved, prefix)
        _check_dtype("its weight", description.encoding.dtype, dtype)
        packed = PackedWeight(matrix.convert(dtype, device))
        self.swaps.append(partial(make_packed, tie.layers, packed, description))

        for key in STATE_KEYS:
            self.saved.pop(prefix + key, None)
        for prefix in map(prefix_of, tie.members):
            owned = [
                f"{t}.{key}"
                for t in TRANSFORMS
                for key in entries_under(self.expected, f"{prefix}{t}.")
            ]
            for key in ("weight", *STATE_KEYS, *owned):
                self.expected.pop(prefix + key, None)

    def _prepare_training(self, entry: "Layer", tie: Tie) -> None:
        layer = tie.layers[0]
        if isinstance(layer, PackedLayer):
            raise ValueError("it is packed here and not in the file; load a fresh model")
        for slot, transform in _transforms(entry, _matrix(layer)).items():
            if (existing := getattr(layer, slot, None)) is None:
                self.swaps.append(partial(add_transform, tie.layers, slot, transform))
            for name, member in tie.members.items():
                if member is layer:
                    prefix = f"{prefix_of(name)}{slot}."
                    (existing or transform).check_state(entries_under(self.saved, prefix))
                    self.expected |= transform.state_dict(prefix=prefix)

    def _check_tensors(self) -> None:
        for problem, keys in {
            "the model has {} and the file does not": self.expected.keys() - self.saved.keys(),
            "the file has {} and the model does not": self.saved.keys() - self.expected.keys(),
        }.items():
            if keys:
                more = f" (and {len(keys) - 1} more)" if len(keys) > 1 else ""
                raise ValueError(f"{problem.format(min(keys) + more)}; {_REBUILD}")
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


def _transforms(entry: "Layer", matrix: Tensor) -> dict[str, Transform]:
    transforms: dict[str, Transform] = {}
    if p := entry.pruning:
        pruning = Pruning(matrix, parse_criterion(p.criterion), parse_pattern(p.pattern), p.scope)
        pruning.pool, transforms["pruning"] = p.pool, pruning
    if q := entry.quantization:
        grid = DefaultGrid(q.group_size, q.symmetric)
        grid.check("its settings", q.bits)
        transforms["quantization"] = Quantization(matrix.device, grid, q.bits)
    return transforms


def _check_dtype(what: str, saved: torch.dtype, own: torch.dtype) -> None:
    if saved != own:
        raise ValueError(
            f"{what} is {dtype_name(saved)} in the file and {dtype_name(own)} in the model; "
            f"convert the model with .to({saved}) before loading, and as you like afterwards"
        )
