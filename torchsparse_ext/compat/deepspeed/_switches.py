"""The step count on the model, and what it means for each technique."""

from types import SimpleNamespace
from typing import Any

from torch import nn

from ...model import step_state
from ...model.load_hooks import start_counting
from ._moq import Quantizer
from ._snip import COUNTERS
from ._transforms import Masking, Switched, WeightRounding

_CLOCK = "_deepspeed_clock"


class Clock:
    """Keeps the step in the model's state dict, and sets every switch by it after a load."""

    def __init__(self, model: nn.Module) -> None:
        self._is_resuming, self._moq = False, _MoQ()
        # The first hook must see the checkpoint before `progress` fills in a missing count.
        self.hooks = [model.register_load_state_dict_pre_hook(self._before_load)]
        start_counting(model)
        self.hooks.append(model.register_load_state_dict_post_hook(self._after_load))
        step_state.on_stop(model, self.hooks, [_CLOCK, COUNTERS, "pruners"])

    @staticmethod
    def of(model: nn.Module) -> "Clock | None":
        return vars(model).get(_CLOCK)

    @staticmethod
    def start(model: nn.Module) -> "Clock":
        if Clock.of(model) is None:
            vars(model)[_CLOCK] = Clock(model)
        return vars(model)[_CLOCK]

    def set_switches(self, model: nn.Module, step: int) -> None:
        """As a run that had come to `step` would have them."""
        for switch in switches_of(model):
            switch.enabled = step >= switch.offset and (step > 0 or switch.enabled)
        self.set_widths(model, step)

    def set_widths(self, model: nn.Module, step: int) -> None:
        roundings = [s for s in switches_of(model) if isinstance(s, WeightRounding) and s.enabled]
        self._moq.advance([rounding for rounding in roundings if rounding.is_moq], step)
        for index, rounding in enumerate(roundings):
            bits, share = (
                self._moq.width(rounding) if rounding.is_moq else (rounding.target_bits, 0)
            )
            rounding.set_(bits, share, seed=step * len(roundings) + index)

    def _before_load(
        self, model: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any
    ) -> None:
        self._is_resuming = prefix + step_state.STEP in state_dict
        if COUNTERS in model._buffers and not self._is_resuming:
            state_dict.setdefault(prefix + COUNTERS, model.get_buffer(COUNTERS))

    def _after_load(self, model: nn.Module, _: Any) -> None:
        if self._is_resuming:
            self.set_switches(model, step_state.read(model)[0])


def switches_of(model: nn.Module) -> list[Switched]:
    return [m for m in model.modules() if isinstance(m, Switched) and hasattr(m, "technique")]


def switch_on(switch: Switched) -> None:
    if isinstance(switch, Masking) and not switch.enabled and switch.options.get("rank_at_offset"):
        switch.rank_()
    switch.enabled = True


class _MoQ:
    """Replays the calls that DeepSpeed's engine would have made, so the step is all the state."""

    def __init__(self) -> None:
        self._quantizer = Quantizer()
        self._widths: dict[tuple[int, int, int], SimpleNamespace] = {}

    def advance(self, roundings: list[WeightRounding], step: int) -> None:
        if not roundings:
            return
        # The engine calls it at the zero check, and after each update before the scheduler's tick.
        options, offset = roundings[0].options, roundings[0].offset
        calls, keys = step - offset if offset else step + 1, set(map(self._key, roundings))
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
            for width in self._widths.values():
                self._quantizer.lower_if_due(width)

    def width(self, rounding: WeightRounding) -> tuple[int, float]:
        """The bits, which are 0 before the first call, and the share of the float weight."""
        if not self._quantizer.qsteps:
            return 0, 0.0
        return self._widths[self._key(rounding)].start_bits, self._quantizer.float_share

    @staticmethod
    def _key(rounding: WeightRounding) -> tuple[int, int, int]:
        options = rounding.options
        return options["start_bits"], options["target_bits"], options.get("quantization_period", 1)
