"""Keeps the scheduler's step on the model, and derives each technique's state from it."""

from types import SimpleNamespace
from typing import Any

from torch import nn

from ...model import step_state
from ...model.load_hooks import start_counting
from ._moq import Quantizer
from ._quantizers import DeepSpeedWeightQuantizer
from ._snip import COUNTERS
from ._techniques import technique_transforms

_ATTRIBUTE = "_deepspeed_clock"


class StepTracker:
    """Puts the step in the model's state dict, and restores every technique to it after a load."""

    def __init__(self, model: nn.Module) -> None:
        self._is_resuming, self._moq = False, _MoQSchedule()
        # This hook must see the checkpoint before those of `start_counting` fill in a missing step.
        self.hooks = [model.register_load_state_dict_pre_hook(self._before_load)]
        start_counting(model)
        self.hooks.append(model.register_load_state_dict_post_hook(self._after_load))
        step_state.on_stop(model, self.hooks, [_ATTRIBUTE, COUNTERS, "pruners"])

    @staticmethod
    def of(model: nn.Module) -> "StepTracker | None":
        return vars(model).get(_ATTRIBUTE)

    @staticmethod
    def start(model: nn.Module) -> None:
        vars(model)[_ATTRIBUTE] = StepTracker.of(model) or StepTracker(model)

    def restore_step(self, model: nn.Module, step: int) -> None:
        """Enable the techniques and set the bit widths as in a run that has reached `step`."""
        for transform in technique_transforms(model):
            transform.enabled = step >= transform.offset and (step > 0 or transform.enabled)
        self.set_bit_widths(model, step)

    def set_bit_widths(self, model: nn.Module, step: int) -> None:
        """Give each enabled weight quantizer its bit width, blend and noise for `step`."""
        weights = (m for m in model.modules() if isinstance(m, DeepSpeedWeightQuantizer))
        enabled = [quantizer for quantizer in weights if quantizer.enabled]
        self._moq.advance([quantizer for quantizer in enabled if quantizer.is_moq], step)
        for index, quantizer in enumerate(enabled):
            quantizer.set_(*self._moq.bits_and_blend(quantizer), seed=step * len(enabled) + index)

    def _before_load(
        self, model: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any
    ) -> None:
        self._is_resuming = prefix + step_state.STEP in state_dict
        if COUNTERS in model._buffers and not self._is_resuming:
            state_dict.setdefault(prefix + COUNTERS, model.get_buffer(COUNTERS))

    def _after_load(self, model: nn.Module, _: Any) -> None:
        if self._is_resuming:
            self.restore_step(model, step_state.read(model)[0])


class _MoQSchedule:
    """Finds MoQ's bit widths from the step alone, by replaying the calls of DeepSpeed's engine."""

    def __init__(self) -> None:
        self._quantizer = Quantizer()
        # The current bit width and period for each (start_bits, target_bits, period) in use.
        self._widths: dict[tuple[int, int, int], SimpleNamespace] = {}

    def advance(self, quantizers: list[DeepSpeedWeightQuantizer], step: int) -> None:
        if not quantizers:
            return
        # DeepSpeed calls MoQ once before training, and after each optimizer step. The latter comes
        # before the scheduler's step, so with an offset the first call is one step late.
        options, offset = quantizers[0].options, quantizers[0].offset
        calls, keys = step - offset if offset else step + 1, set(map(self._key, quantizers))
        if calls < self._quantizer.qsteps or keys != self._widths.keys():
            self._quantizer = Quantizer(
                q_mixed_fp16=options.get("fp16_mixed_quantize", False),
                q_change_ratio=options.get("quantize_change_ratio", 0.001),
                q_verbose=options.get("quantize_verbose", False),
            )
            self._widths = {
                key: SimpleNamespace(start_bits=key[0], target_bits=key[1], q_period=key[2])
                for key in keys
            }
        while self._quantizer.qsteps < calls:
            self._quantizer.begin_call()
            for state in self._widths.values():
                self._quantizer.lower_if_due(state)

    def bits_and_blend(self, quantizer: DeepSpeedWeightQuantizer) -> tuple[int, float]:
        """Return the bit width, 0 before MoQ's first call, and the share of the float weight."""
        if not quantizer.is_moq:
            return quantizer.target_bits, 0
        if not self._quantizer.qsteps:
            return 0, 0.0
        return self._widths[self._key(quantizer)].start_bits, self._quantizer.float_share

    @staticmethod
    def _key(quantizer: DeepSpeedWeightQuantizer) -> tuple[int, int, int]:
        options = quantizer.options
        return options["start_bits"], options["target_bits"], options.get("quantization_period", 1)
