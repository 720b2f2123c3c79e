"""`from_pretrained` for the folders that `save_pretrained` writes.

Transformers builds the model on the meta device and loads the dense tensors, by its own rules for
heads and dtypes. Packed weights are hidden from it, so their dense form is never allocated.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.quantizers import HfQuantizer, auto

from ...checkpoint.contents import Contents, Read, contents_of
from ...checkpoint.loading import Loader, Value
from ...checkpoint.manifest import Layer
from ...formats import Encoding
from ...model.modules import first_names, prefix_of
from ...model.ties import Tie, walk_layers
from ...nn.kind import why_unsupported
from ...nn.packed_state import STATE_KEYS, Description
from ...nn.projection import Borrower
from ...nn.weight_norm import fold_
from ...utils.errors import and_more, located
from ...utils.memory import release_freed_memory
from .. import _internals
from ._device_map import DeviceMap, bytes_per_weight, check_device_map, device_of, hook_bare_blocks
from ._quantizer import METHOD, TRIPWIRE, Config, Quantizer, unmark_


def install() -> None:
    if METHOD not in auto.AUTO_QUANTIZER_MAPPING:
        auto.register_quantization_config(METHOD)(Config)
        auto.register_quantizer(METHOD)(_Reader)


class _Reader(Quantizer):
    """The hooks of `from_pretrained`, in the order in which it calls them."""

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        _internals.require(HfQuantizer, "update_attn_implementation", "update_tp_plan")
        if isinstance(device_map, dict):
            check_device_map(device_map)
            if hasattr(self, "_loader"):  # Transformers has just worked it out, as for "auto"
                self._loader.hide_packed_weights(device_map)

    def update_attn_implementation(self, config: Any) -> Any:
        """Remove the tripwire. No other hook sees the config before the weights are looked for."""
        vars(config).pop(TRIPWIRE, None)
        return config

    update_tp_plan = update_attn_implementation  # the hook at that point in Transformers 5.17

    def preprocess_model(
        self, model: Any, checkpoint_files: Sequence[str] = (), device_map: Any = None, **_: Any
    ) -> None:
        if not checkpoint_files:
            raise ValueError("A compressed model loads from its folder, not from a state_dict.")
        self._folder = str(Path(checkpoint_files[0]).parent)
        self.pre_quantized = False  # or Transformers would not cast tensors whose keys it renames
        with located(self._folder), torch.device("cpu"):
            self._loader = _PretrainedLoader(model, contents_of([*map(Path, checkpoint_files)]))
            self._loader.before_dense_tensors()
        if not isinstance(device_map, str):
            self._loader.hide_packed_weights(device_map)

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        """Count a weight at its packed size, while Transformers divides the model among devices."""
        encoding = self._loader.encodings.get(param_name)
        return param.element_size() if encoding is None else bytes_per_weight(encoding, param.dtype)

    def postprocess_model(self, model: Any, **_: Any) -> Any:
        """Pack the layers, and remove the quantizer, or Transformers would refuse `.half()`."""
        with located(self._folder):
            self._loader.after_dense_tensors()
        del self._loader
        for module in model.modules():
            if (config := vars(module).get("config")) is not None and hasattr(config, "to_dict"):
                unmark_(config)
        vars(model).pop("hf_quantizer", None)
        release_freed_memory()
        return model


class _PretrainedLoader(Loader):
    """Allows for a model on the meta device, with another head or dtype, and its config's ties."""

    remedy = "load it with the class that saved it, and the same release of transformers"

    def __init__(self, model: Any, contents: Contents) -> None:
        super().__init__(model, contents)
        # A folder may have been saved with a head and be loaded without, or the other way round.
        prefix = prefix_of(model.base_model_prefix)
        self._strip = prefix * any(key.startswith(prefix) for key in contents.tensors)
        self._add = prefix * (model.base_model is not model)
        packed = [f"{name}.weight" for entry in self.manifest.layers for name in entry.kinds]
        self._dense_keys = set(map(self._rename, [*self.keys, *packed]))  # had it not been packed
        self._config_ties = dict(model.all_tied_weights_keys)
        self._tied_to = defaultdict(list)
        for key, source in self._config_ties.items():
            self._tied_to[source].append(key)

    def _rename(self, saved: str) -> str | None:
        """Return the model's name for a saved module or key, or None for a head that it lacks."""
        if self._strip == self._add:
            return saved
        if not prefix_of(saved).startswith(self._strip):
            return None
        return (self._add + prefix_of(saved)[len(self._strip) :]).rstrip(".")

    def in_model(self, by_name: Mapping[str, Value]) -> dict[str, Value]:
        return {own: v for k, v in by_name.items() if (own := self._rename(k)) in self.modules}

    def find_tie(self, entry: Layer) -> Tie | None:
        """Return an entry's layers, and those that the config ties to them and the folder lacks."""
        if entry.packed is None:
            raise ValueError(
                "it was saved while in training; build the model from its config, and load the "
                "folder with torchsparse_ext.load"
            )
        if not (kinds := self.in_model(entry.kinds)):
            return None
        sources = {self._config_ties.get(f"{name}.weight", f"{name}.weight") for name in kinds}
        tied = {key for source in sources for key in (source, *self._tied_to[source])}
        names = {*kinds, *(key.removesuffix(".weight") for key in tied - self._dense_keys)}
        ordered = sorted(filter(self.modules.__contains__, names), key=self._places.__getitem__)
        tie = Tie({name: self.modules[name] for name in ordered})
        tie.obstacle = next(filter(None, (why_unsupported(self.modules[n]) for n in kinds)), None)
        return self.checked(tie, tie.kinds | kinds)

    def placement(self, tie: Tie, saved: torch.dtype) -> tuple[torch.dtype, torch.device]:
        dtype = getattr(*_holder_of_weight(tie.layers[0])).dtype
        for pattern, planned in _internals.dtype_plan(self.model, dtype).items():
            dtype = planned if re.search(pattern, f"{tie.name}.weight") else dtype
        if self._device_map is None:
            return dtype, self._device
        return dtype, device_of(self._device_map, self._weight_keys(tie))

    def _weight_keys(self, tie: Tie) -> list[str]:
        """Return the names that the tie's weight has among the model's parameters."""
        holders = map(_holder_of_weight, tie.layers)
        return [prefix_of(self._names[holder]) + name for holder, name in holders]

    def before_dense_tensors(self) -> None:
        self.reshape()
        self.modules = dict(walk_layers(self.model))
        self._places = {name: place for place, name in enumerate(self.modules)}
        self.match()
        self._check_nothing_starts_random()
        self._names = first_names(self.model)
        self.encodings: dict[str, Encoding] = {}  # by the names of the weights that are packed
        for entry, tie in self.matches:
            for layer in tie.layers:
                fold_(layer)
            with located(entry.name):
                encoding = Description.from_json(entry.packed or {}).encoding
            self.encodings |= dict.fromkeys(self._weight_keys(tie), encoding)

    def hide_packed_weights(self, device_map: DeviceMap | None) -> None:
        """Keep Transformers from loading them. Until now it may count them, to place the model."""
        self._device_map = device_map
        # As a plain attribute, a weight is not loaded or moved, but a parent can initialize it.
        hidden = {f"{n}.weight": m for _, tie in self.matches for n, m in tie.members.items()}
        self._hidden = set(map(_holder_of_weight, hidden.values()))
        for holder, name in self._hidden:
            vars(holder)[name] = holder._parameters.pop(name)
            _internals.skip_initialization(vars(holder)[name])
        for key, source in self._config_ties.items():
            if key in hidden or source in hidden:
                del self.model.all_tied_weights_keys[key]
        aliases = (key for key in map(self._rename, self.manifest.aliases) if key in self.expected)
        self._to_restore = _internals.ignore_in_report(
            self.model,
            missing=[f"^{re.escape(key)}$" for key in aliases if key],
            unexpected=[rf"\.({'|'.join(STATE_KEYS)})$"],
        )

    def after_dense_tensors(self) -> None:
        vars(self.model).update(self._to_restore)
        self.model.all_tied_weights_keys |= self._config_ties
        state, tensors = self.model.state_dict(keep_vars=True), self.model.parameters()
        self._device = next(chain(tensors, self.model.buffers(), [torch.empty(0)])).device
        for key, own in self.expected.items():  # Transformers 5.17 leaves this to a quantizer
            if state.get(key, own).shape != own.shape:
                raise ValueError(
                    f"{key} is {list(state[key].shape)} in the folder and {list(own.shape)} in the "
                    "model; load it with the config that it was saved with"
                )
        for holder, name in self._hidden:
            holder._parameters[name] = vars(holder).pop(name)
        # Every page read from a mapped file would stay in memory until the file is closed.
        with self.contents.open(backend="pread") as read:
            self._correct_dense_tensors(state, read)
            self.prepare(read)
        self.contents.check_unchanged()  # Transformers opened the files on its own
        self.swap()
        if self._device_map is not None:
            hook_bare_blocks(self.model, self._device_map)

    def _correct_dense_tensors(self, state: Mapping[str, Tensor], read: Read) -> None:
        """Give each tensor its saved value, in memory that is aligned as the saved model's was.

        Transformers knows only the config's ties, renames keys by rules for older checkpoints, and
        lets some models initialize a loaded weight again. Products round differently by alignment.
        """
        for saved in self.keys:
            own = state.get(self._rename(saved) or "")
            if isinstance(own, Tensor) and (value := read([saved])[saved]).shape == own.shape:
                own.data = value.to(own, copy=True)

    def _check_nothing_starts_random(self) -> None:
        """Raise if a weight would keep its initial value, unless it is in another class's head."""
        for key in self.keys:
            name, _, part = key.rpartition(".")
            if part in STATE_KEYS and self._rename(key) not in self.expected:
                raise ValueError(f"its manifest does not list {name}; save or copy it again")
        unused = [entry.name for entry in self.manifest.layers if not self.in_model(entry.kinds)]
        for key in self.expected if unused else ():
            is_in_block = key.startswith(self._add) and re.search(r"\.\d+\.", key)  # not in a head
            if is_in_block and key not in self._dense_keys:
                raise ValueError(
                    f"the model has no {unused[0]}, and the folder no {key}; {self.remedy}"
                )
        if type(self.model).__name__ not in (self.model.config.architectures or ()):
            return
        ties = self._config_ties
        loaded = self._dense_keys | {ties[key] for key in self._dense_keys & ties.keys()}
        optional = _internals.keys_left_unsaved(self.model)
        if missing := [
            k for k in self.expected if not ({k, ties.get(k)} & loaded or k in optional)
        ]:
            raise ValueError(
                f"the folder has no {missing[0]}{and_more(missing)}, which would be left at its "
                f"initial value; {self.remedy}"
            )


def _holder_of_weight(layer: nn.Module) -> tuple[nn.Module, str]:
    """Return the module that has the layer's weight as a parameter, and its name there."""
    return (
        (layer.lender, layer.parameter_name) if isinstance(layer, Borrower) else (layer, "weight")
    )
