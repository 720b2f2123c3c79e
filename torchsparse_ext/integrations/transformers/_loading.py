"""`from_pretrained` for the folders that `save_pretrained` writes.

transformers builds the model on the meta device and loads the dense tensors, with its own rules for
heads and dtypes. The weights that are packed are kept out of its sight, and so never allocated.
"""

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.quantizers.auto import (
    AUTO_QUANTIZER_MAPPING,
    register_quantization_config,
    register_quantizer,
)

from ...checkpoint.contents import Contents, contents_of
from ...checkpoint.loading import read_packed
from ...model.modules import prefix_of, walk
from ...nn.convert import make_packed, update_fused_paths
from ...nn.kind import Kind, kind_of, why_unsupported
from ...nn.packed_state import STATE_KEYS
from ...shrinking.depth import reduce_like_
from ...shrinking.width import resize_
from ...utils.errors import located
from ...utils.memory import release_freed_memory
from ._quantizer import METHOD, TRIPWIRE, Config, Quantizer, is_marked, unmark_

if TYPE_CHECKING:
    from ...checkpoint.manifest import Layer

Value = TypeVar("Value")

_OTHER_CLASS = "load it with the class that saved it, and the same release of transformers"


def install() -> None:
    if METHOD in AUTO_QUANTIZER_MAPPING:
        return
    register_quantization_config(METHOD)(Config)
    register_quantizer(METHOD)(_Reader)
    plain = PreTrainedConfig.from_dict.__func__

    # No hook of a quantizer sees the config, in every release, before the weights are looked for.
    @functools.wraps(plain)
    def from_dict(cls: type, config_dict: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if is_marked(config_dict):
            config_dict = {key: value for key, value in config_dict.items() if key != TRIPWIRE}
        return plain(cls, config_dict, *args, **kwargs)

    PreTrainedConfig.from_dict = classmethod(from_dict)


class _Reader(Quantizer):
    """The steps of `from_pretrained`, in the order in which it takes them."""

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        places = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
        if len(places) > 1 or "disk" in places:
            raise ValueError(
                f"A compressed model loads onto one device, and device_map asks for "
                f"{', '.join(sorted(places))}; name one, as in device_map='cpu'."
            )

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: Sequence[str] | None = None, **_: Any
    ) -> None:
        if not checkpoint_files:
            raise ValueError("A compressed model loads from its folder, not from a state_dict.")
        self._where = str(Path(checkpoint_files[0]).parent)
        self.pre_quantized = False  # or it would not cast the tensors whose keys it adapts
        with located(self._where), torch.device("cpu"):
            self._loader = _Loader(model, contents_of([Path(f) for f in checkpoint_files]))
            self._loader.prepare()

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        """It leaves a model like one just packed, which transformers lets be cast and moved."""
        with located(self._where):
            self._loader.finish()
        del self._loader
        for module in model.modules():
            if (config := vars(module).get("config")) is not None and hasattr(config, "to_dict"):
                unmark_(config)
                vars(config).pop("_is_quantized", None)
        for name in ("hf_quantizer", "is_quantized", "quantization_method"):
            vars(model).pop(name, None)
        release_freed_memory()
        return model


@dataclass
class _Pending:
    """A packed weight that is yet to be read."""

    entry: "Layer"
    layers: dict[str, nn.Module]  # by their names in the model


class _Loader:
    def __init__(self, model: Any, contents: Contents) -> None:
        self.model, self.contents, self.manifest = model, contents, contents.manifest
        # A folder may have been saved with a head and be loaded without, or the other way round.
        prefix = prefix_of(model.base_model_prefix)
        self._strip = prefix * any(key.startswith(prefix) for key in contents.tensors)
        self._add = prefix * (model.base_model is not model)
        self._saved_keys = contents.keys()

    def prepare(self) -> None:
        model, manifest = self.model, self.manifest
        if training := [entry.name for entry in manifest.layers if entry.packed is None]:
            raise ValueError(
                f"{training[0]} was saved while in training; build the model from its config, and "
                "load the folder with torchsparse_ext.load"
            )
        reduce_like_(model, {n: dict(stack) for n, stack in self._present(manifest.stacks).items()})
        resize_(model, self._present(manifest.resized))
        self.ties, self.modules = dict(model.all_tied_weights_keys), dict(walk(model))
        found = [_Pending(entry, self._layers_of(entry)) for entry in manifest.layers]
        self.pending = [each for each in found if each.layers]
        self._hide_packed_weights()
        self.shapes = {key: tensor.shape for key, tensor in model.state_dict().items()}
        self._check_parts_are_listed()
        if unused := [each.entry.name for each in found if not each.layers]:
            self._check_blocks_are_stored(unused[0])

        self._ignored = {
            name: getattr(model, name)
            for name in ("_keys_to_ignore_on_load_missing", "_keys_to_ignore_on_load_unexpected")
        }
        # The report of the load is not to list what `finish` sees to.
        aliases = [f"^{re.escape(key)}$" for key in self._renamed(manifest.aliases)]
        parts = rf"\.({'|'.join(STATE_KEYS)})$"
        for (name, own), more in zip(self._ignored.items(), (aliases, [parts]), strict=True):
            setattr(model, name, {*(own or ()), *more})

    def finish(self) -> None:
        model = self.model
        vars(model).update(self._ignored)
        state = model.state_dict()
        for key, shape in self.shapes.items():  # transformers 5.17 leaves this to a quantizer
            if state[key].shape != shape:
                raise ValueError(
                    f"{key} is {list(state[key].shape)} in the folder and {list(shape)} in the "
                    "model; load it with the config that it was saved with"
                )
        aliases = {k: v for k, v in self._renamed(self.manifest.aliases).items() if k in state}
        for key, source in aliases.items():  # of ties that the config does not speak of
            twin = state.get(self._name(source) or "")
            if twin is None or twin.data_ptr() != state[key].data_ptr():
                state[key].copy_(self.contents.read([source])[source])
        self.device = model.device
        for each in self.pending:
            with located(each.entry.name):
                self._pack(each)
        model.all_tied_weights_keys |= self._hidden_ties
        update_fused_paths(model)

    def _name(self, saved: str) -> str | None:
        """What the model calls a module or key of the folder; None for a head that it lacks."""
        if self._strip == self._add:
            return saved
        if not prefix_of(saved).startswith(self._strip):
            return None
        return (self._add + prefix_of(saved)[len(self._strip) :]).rstrip(".")

    def _renamed(self, by_name: Mapping[str, Value]) -> dict[str, Value]:
        return {own: v for name, v in by_name.items() if (own := self._name(name)) is not None}

    def _present(self, by_name: Mapping[str, Value]) -> dict[str, Value]:
        modules = dict(walk(self.model))
        return {name: v for name, v in self._renamed(by_name).items() if name in modules}

    def _layers_of(self, entry: "Layer") -> dict[str, nn.Module]:
        """The entry's layers, and those tied to them that the folder has no weight for."""
        kinds = {n: kind for n, kind in self._renamed(entry.kinds).items() if n in self.modules}
        if not kinds:
            return {}
        for name, kind in kinds.items():
            found = kind_of(self.modules[name])
            if found is None or found.name != kind:
                raise ValueError(
                    f"{name} is a packed {kind} layer in the folder, which this model's "
                    f"{type(self.modules[name]).__name__} cannot become; {_OTHER_CLASS}"
                )
            if obstacle := why_unsupported(self.modules[name]):
                raise ValueError(f"{name} is packed in the folder, but in this model {obstacle}")
        sources = {self.ties.get(f"{name}.weight", f"{name}.weight") for name in kinds}
        tied = [*sources, *(key for key, source in self.ties.items() if source in sources)]
        names = {*kinds, *(k.removesuffix(".weight") for k in tied if k not in self._weights)}
        return {name: module for name, module in self.modules.items() if name in names}

    @functools.cached_property
    def _weights(self) -> set[str]:
        """The keys that the folder would have if it were dense."""
        packed = (name for entry in self.manifest.layers for name in self._renamed(entry.kinds))
        return {*self._renamed(dict.fromkeys(self._saved_keys)), *(f"{n}.weight" for n in packed)}

    def _hide_packed_weights(self) -> None:
        """As a plain attribute, a weight is not loaded or moved, but a parent can initialize it."""
        hidden = {f"{n}.weight": layer for each in self.pending for n, layer in each.layers.items()}
        for layer in set(hidden.values()):
            weight = vars(layer)["weight"] = layer._parameters.pop("weight")
            vars(weight)["_is_hf_initialized"] = True
        self._hidden_ties = {k: v for k, v in self.ties.items() if k in hidden or v in hidden}
        for key in self._hidden_ties:
            del self.model.all_tied_weights_keys[key]

    def _check_parts_are_listed(self) -> None:
        """Or their layer would start from random weights."""
        listed = {entry.name for entry in self.manifest.layers}
        for key in self._saved_keys:
            name, _, part = key.rpartition(".")
            if part in STATE_KEYS and name not in listed and self._name(key) not in self.shapes:
                raise ValueError(f"its manifest does not list {name}; save or copy it again")

    def _check_blocks_are_stored(self, unused: str) -> None:
        """A new head starts from random weights, but a block of the model proper must not."""
        for key in self.shapes:
            is_in_block = key.startswith(self._add) and re.search(r"\.\d+\.", key)
            if is_in_block and key not in self._weights:
                raise ValueError(
                    f"the model has no {unused}, and the folder no {key}; {_OTHER_CLASS}"
                )

    def _pack(self, pending: _Pending) -> None:
        entry, layers = pending.entry, list(dict.fromkeys(pending.layers.values()))
        for layer in layers:
            layer._parameters["weight"] = vars(layer).pop("weight")
        matrix = cast(Kind, kind_of(layers[0])).to_matrix(cast(Tensor, layers[0].weight))
        dtype, name = matrix.dtype, f"{next(iter(pending.layers))}.weight"
        for pattern, kept in self.model._get_dtype_plan(dtype).items():  # T5's wo is never float16
            dtype = kept if re.search(pattern, name) else dtype
        like = torch.empty(0, dtype=dtype, device=self.device)
        saved = self.contents.read(
            self._saved_keys & {prefix_of(entry.name) + k for k in STATE_KEYS}
        )
        packed, inputs = read_packed(entry, saved, tuple(matrix.shape), like)
        grids = {self.modules.get(name): grid for name, grid in self._renamed(inputs).items()}
        make_packed(layers, packed, list(map(grids.get, layers)))
