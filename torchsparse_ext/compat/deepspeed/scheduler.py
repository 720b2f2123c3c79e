"""`deepspeed.compression.scheduler`, which here also runs MoQ and snip_momentum."""

from collections.abc import Mapping
from functools import partialmethod
from typing import Any

from torch import nn

from ...compressor.gradient_hooks import GradientHooks
from ...model import step_state
from ...model.modules import walk
from ...nn import SparseLayer
from ...nn.kind import why_not_basic
from .._checks import require
from ._selection import inner_model, select
from ._snip import Pruner
from ._step_tracker import StepTracker
from ._techniques import ACTIVATIONS, CHANNELS, HEADS, ROWS, SPARSE, WEIGHTS, transform_for
from .config import BLOCK, TECHNIQUES, get_compression_config, is_parsed

__all__ = ["compression_scheduler"]


class compression_scheduler:
    """Enables each technique at its `schedule_offset`.

    Call `step(step_zero_check=True)` before training, and `step()` after each optimizer step. The
    step count is in the model's state dict, so loading a checkpoint resumes the schedule.
    """

    def __init__(self, model: nn.Module, compression_config: Any) -> None:
        config = compression_config
        if not is_parsed(config):
            keys = config.keys() if isinstance(config, Mapping) else set()
            is_block = BLOCK not in keys and not keys.isdisjoint(TECHNIQUES)
            config = get_compression_config({BLOCK: config} if is_block else config)
        self.model, self.compression_config = model, config
        self._root, self._steps, self._has_quantized = inner_model(model), 0, False
        self._layers: dict[str, list[nn.Module]] = {technique: [] for technique in TECHNIQUES}
        modules = dict(walk(self._root))
        for selection in select(self._root, config):
            self._layers[selection.technique] += [modules[name] for name in selection.names]
        selected = [m for found in self._layers.values() for m in found if not why_not_basic(m)]
        require(
            not selected or any(isinstance(m, SparseLayer) for m in modules.values()),
            "The model is not prepared for this config; call init_compression first.",
        )
        for technique in TECHNIQUES:
            for transform in self._transforms(technique):
                transform.options["schedule_offset"] = self._offset(technique)
        self._pruners = [p for p in getattr(self._root, "pruners", ()) if isinstance(p, Pruner)]
        self._watch = GradientHooks(m for p in self._pruners for m in p.modules.values())

    @property
    def training_steps(self) -> int:
        if step_state.is_counting(self._root):
            self._steps = step_state.read(self._root)[0]
        return self._steps

    @training_steps.setter
    def training_steps(self, steps: int) -> None:
        self._steps = steps
        if step_state.is_counting(self._root):
            step_state.write(self._root, steps, None)

    @property
    def weight_quantization_enabled(self) -> bool:
        transforms = self._transforms(WEIGHTS)
        return any(t.enabled for t in transforms) if transforms else self._has_quantized

    def step(self, step_zero_check: bool = False) -> None:
        if not step_zero_check:
            self.training_steps += 1
            self._step_pruners()
        self.check_all_modules()

    def check_all_modules(self) -> None:
        for technique in TECHNIQUES:
            self._check(technique)

    def state_dict(self) -> dict[str, int]:
        return {"training_steps": self.training_steps}

    def load_state_dict(self, state_dict: Mapping[str, int]) -> None:
        self.training_steps = state_dict["training_steps"]
        if tracker := StepTracker.of(self._root):
            tracker.restore_step(self._root, self.training_steps)

    def _offset(self, technique: str) -> int:
        return self.compression_config[technique]["shared_parameters"]["schedule_offset"]

    def _transforms(self, technique: str) -> list[Any]:
        """Return the transforms that run `technique`. There are none once it has been cleaned."""
        found = (transform_for(layer, technique) for layer in self._layers[technique])
        return [transform for transform in found if transform is not None]

    def _check(self, technique: str) -> None:
        if self.training_steps >= self._offset(technique):
            for transform in self._transforms(technique):
                transform.enable_()
            if technique == WEIGHTS:
                shared = self.compression_config[WEIGHTS]["shared_parameters"]
                self._has_quantized = bool(shared["enabled"])
                if tracker := StepTracker.of(self._root):
                    tracker.set_bit_widths(self._root, self.training_steps)

    check_weight_quantization = partialmethod(_check, WEIGHTS)
    check_activation_quantization = partialmethod(_check, ACTIVATIONS)
    check_sparse_pruning = partialmethod(_check, SPARSE)
    check_row_pruning = partialmethod(_check, ROWS)
    check_head_pruning = partialmethod(_check, HEADS)
    check_channel_pruning = partialmethod(_check, CHANNELS)

    def _step_pruners(self) -> None:
        """Step the pruners, unless `rewrite_optimizer_step` does it or the model is cleaned."""
        if any(pruner.is_driven or not pruner.layers for pruner in self._pruners):
            self._watch.remove()
            return
        self._watch.deliver()
        for pruner in self._pruners:
            pruner.on_after_optimizer_step()
