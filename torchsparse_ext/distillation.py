"""Knowledge distillation: a loss that trains a compressed model to imitate the original."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .distributed.data_parallel import is_replica
from .model.batches import Padding, first_tensor, logits_in, to_device_of
from .model.blocks import find_blocks
from .model.modules import prefix_of, unwrap, walk
from .model.rollback import restoring
from .shrinking.depth import reduced_stacks
from .utils.errors import check_number, located, warn

Hidden = dict[str, list[Tensor]]  # a module's outputs, one for each call

_TEACHING = threading.RLock()  # the replicas of a student take turns at their one teacher

_NO_LAYER_RAN = (
    "none of the modules in layers ran in both models; name modules that they call, and if a "
    "compiled model has already run, call torch.compiler.reset()"
)


class Handle(ExitStack):
    """Undoes `Distillation.attach`, on `remove()` or at the end of a `with` statement."""

    def remove(self) -> None:
        self.close()


class _Recording:
    """Each module's outputs in one run, by the device of the replica that made them, if any did."""

    outputs: dict[str, dict[int | None, list[Tensor]]] | None = None
    has_gradients = False


class _RecordingOfThread(_Recording, threading.local):
    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()


class _Recorder:
    """Records the outputs of the named modules between `start` and `stop`.

    The replicas of `nn.DataParallel` share their hooks, and each runs in a thread of its own. One
    that starts and stops the recorder itself needs a `_RecordingOfThread`.
    """

    def __init__(
        self, model: nn.Module, names: Iterable[str], hooks: ExitStack, recording: _Recording
    ) -> None:
        self._recording, modules = recording, dict(walk(model))
        self._wrapper = next((m for m in model.modules() if isinstance(m, nn.DataParallel)), None)
        for name in dict.fromkeys(names):
            hooks.enter_context(modules[name].register_forward_hook(partial(self._record, name)))

    def start(self) -> None:
        self._recording.outputs, self._recording.has_gradients = {}, torch.is_grad_enabled()

    def stop(self) -> Hidden:
        outputs, self._recording.outputs = self._recording.outputs, None
        return {name: self._joined(by_device) for name, by_device in (outputs or {}).items()}

    def _joined(self, by_device: dict[int | None, list[Tensor]]) -> list[Tensor]:
        """Return each call's output for the whole batch, as `nn.DataParallel` would gather it."""
        if len(by_device) == 1 or (wrapper := self._wrapper) is None:
            return next(iter(by_device.values()))
        calls = zip(*(by_device[i] for i in wrapper.device_ids if i in by_device), strict=False)
        return [wrapper.gather(parts, wrapper.output_device) for parts in calls]

    def _record(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        recording = self._recording
        if recording.outputs is None or (tensor := first_tensor(output)) is None:
            return
        if recording.has_gradients and not torch.is_grad_enabled():
            raise ValueError(
                f"Distillation: {name} runs without gradients, as under reentrant checkpointing; "
                "checkpoint with use_reentrant=False, or leave it out of layers."
            )
        device = tensor.get_device() if is_replica(module) else None
        calls = recording.outputs.setdefault(name, {}).setdefault(device, [])
        calls.append(tensor.clone())  # the next op may be in place


class Distillation:
    """A distillation loss. Call it with a batch's arguments to run both models and get the loss.

    The loss is a weighted sum of three terms. Padding tokens are left out of the first two.

    - logits: the KL divergence at `temperature`, multiplied by the squared temperature.
    - hidden: for each of `layers`, the mean squared error of its output, divided by the mean
      square of the teacher's output; summed over the layers.
    - task: the student's own `loss`.

    `layers` is a list of module names, or a dict from the student's names to the teacher's. By
    default, each repeated block is paired with the teacher's block that it was before `KeepLayers`.
    The teacher runs in eval mode without gradients, and may be on another device.
    """

    def __init__(
        self,
        student: nn.Module,
        teacher: nn.Module,
        *,
        layers: Sequence[str] | Mapping[str, str] | None = None,
        temperature: float = 2.0,
        logits_weight: float = 1.0,
        hidden_weight: float = 1.0,
        task_weight: float = 0.0,
    ) -> None:
        self.student, self.teacher, self.temperature = student, teacher, temperature
        self.logits_weight, self.hidden_weight = logits_weight, hidden_weight
        self.task_weight = task_weight
        self._is_attached = self._is_calling = False
        with located("Distillation"):
            check_number("temperature", temperature, 1e-3, 1e3)
            for name in ("logits_weight", "hidden_weight", "task_weight"):
                check_number(name, getattr(self, name), 0, 1e9)
            if unwrap(student) is unwrap(teacher):
                raise ValueError(
                    "the teacher is the student; take copy.deepcopy(model) before compress()"
                )
            self._pairs = _pair_layers(student, teacher, layers) if hidden_weight else {}
            if not logits_weight and not self._pairs:
                raise ValueError(
                    "there is nothing to compare; give layers or a logits_weight above 0"
                )

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        self._is_calling = True
        try:
            output, hidden = _run(self.student, self._pairs, args, kwargs)
        finally:
            self._is_calling = False
        return self._loss(output, hidden, args, kwargs)

    def attach(self) -> Handle:
        """Replace `loss` in the student's training-mode output with this loss, for a trainer."""
        if self._is_attached:
            raise RuntimeError("This distillation is already attached; remove() that handle first.")
        student, hooks = unwrap(self.student), Handle()
        recorder = _Recorder(student, self._pairs, hooks, _RecordingOfThread())

        def begin(module: nn.Module, args: Any) -> None:
            if module.training and not self._is_calling:
                recorder.start()

        def end(module: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
            hidden = recorder.stop()
            if not module.training or self._is_calling:
                return output
            if not isinstance(output, Mapping):
                raise ValueError(
                    f"Distillation: the student returns a {type(output).__name__}, which has no "
                    "place for a loss; call the distillation for its loss in place of attach()."
                )
            return type(output)(**{**output, "loss": self._loss(output, hidden, args, kwargs)})

        hooks.enter_context(student.register_forward_pre_hook(begin))
        hooks.enter_context(student.register_forward_hook(end, with_kwargs=True))
        self._is_attached = True
        hooks.callback(setattr, self, "_is_attached", False)
        return hooks

    def _loss(self, output: Any, hidden: Hidden, args: Any, kwargs: dict[str, Any]) -> Tensor:
        with torch.no_grad(), nullcontext() if torch.compiler.is_compiling() else _TEACHING:
            inputs = to_device_of(self.teacher, (args, kwargs))
            expected, targets = _run(self.teacher.eval(), self._pairs.values(), *inputs)
        padding = Padding.of_call(self.student, args, kwargs)
        with located("Distillation"):
            terms = [self.hidden_weight * e for e in self._hidden_errors(hidden, targets, padding)]
            if self._pairs and not terms:
                if not self.logits_weight:
                    raise ValueError(_NO_LAYER_RAN)
                warn(f"Distillation has no hidden term: {_NO_LAYER_RAN}.")
            if self.logits_weight:
                terms.append(self.logits_weight * self._divergence(output, expected, padding))
            loss = torch.stack([t.to(terms[-1].device) for t in terms]).sum()
            fraction = _batch_fraction(unwrap(self.student), kwargs)
            loss = loss * (fraction.to(loss.device) if isinstance(fraction, Tensor) else fraction)
            if not self.task_weight:
                return loss
            return loss + self.task_weight * _task_loss(output).to(loss.device)

    def _divergence(self, output: Any, expected: Any, padding: Padding) -> Tensor:
        """Return the logits term, averaged over the outputs that are logits."""
        ours, theirs = logits_in(output), logits_in(expected)
        if not ours or len(ours) != len(theirs):
            raise ValueError("the models do not both return logits; pass logits_weight=0")
        if hasattr(output, "start_logits") and padding.target is not None:
            # In question answering the classes are token positions, so padding is masked out.
            is_padding = padding.target == 0
            ours, theirs = (
                [t.masked_fill(is_padding.to(t.device), -torch.inf) for t in logits]
                for logits in (ours, theirs)
            )
        terms = []
        for pair in zip(ours, theirs, strict=True):
            student, teacher, tokens = _aligned("logits", *pair, padding)
            if student.shape[1] == 1:  # a regression, or a binary choice: softmax would give 1
                terms.append(F.mse_loss(student, teacher, reduction="sum") / tokens)
                continue
            student, teacher = ((t / self.temperature).log_softmax(1) for t in (student, teacher))
            # A class whose teacher logit is -inf contributes zero, not NaN.
            gaps = torch.where(teacher.isneginf(), 0, teacher - student)
            terms.append((teacher.exp() * gaps).sum() / tokens * self.temperature**2)
        return torch.stack(terms).mean()

    def _hidden_errors(self, hidden: Hidden, targets: Hidden, padding: Padding) -> list[Tensor]:
        errors = []
        for name, outputs in hidden.items():  # a block skipped by LayerDrop has no outputs
            for pair in zip(outputs, targets.get(self._pairs[name], []), strict=False):
                errors.append(
                    self._hidden_error(self._pairs[name], *_aligned(name, *pair, padding))
                )
        return errors

    def _hidden_error(self, name: str, student: Tensor, teacher: Tensor, tokens: Any) -> Tensor:
        """Return the term for the teacher's module `name`, from the results of `_aligned`."""
        count = tokens * student.shape[1]
        mean_square = (teacher.square().sum() / count).clamp(min=1e-12)
        return F.mse_loss(student, teacher, reduction="sum") / count / mean_square


class LossWatch:
    """Detects whether an attached distillation's loss is back-propagated, until `remove()`."""

    def __init__(self, distillation: Distillation) -> None:
        self._distillation, self.is_used = distillation, False
        self.remove = unwrap(distillation.student).register_forward_hook(self._on_output).remove

    def _on_output(self, student: nn.Module, args: Any, output: Any) -> None:
        if torch.compiler.is_compiling() or self._distillation._is_calling:
            self.is_used = True
        elif student.training and output["loss"].requires_grad:
            output["loss"].register_hook(self._on_gradient)

    def _on_gradient(self, gradient: Tensor) -> None:
        self.is_used = True


def _pair_layers(
    student: nn.Module, teacher: nn.Module, layers: Sequence[str] | Mapping[str, str] | None
) -> dict[str, str]:
    """Return a dict from the student's module names to the teacher's, checked against both."""
    if layers is None:
        pairs, also_reduced = {name: name for name in find_blocks(student)}, reduced_stacks(teacher)
        for stack, record in reduced_stacks(student).items():
            for new, old in enumerate(() if stack in also_reduced else record["kept"]):
                if (name := f"{prefix_of(stack)}{new}") in pairs:
                    pairs[name] = f"{prefix_of(stack)}{old}"
    elif isinstance(layers, Mapping):
        pairs = dict(layers)
    else:
        pairs = {name: name for name in ([layers] if isinstance(layers, str) else layers)}
    for role, model, names in (("student", student, pairs), ("teacher", teacher, pairs.values())):
        modules = dict(walk(model))
        if missing := set(names) - modules.keys():
            raise ValueError(
                f"the {role} has no module {min(missing)!r}; give layers as a dict from the "
                "student's names to the teacher's, or pass hidden_weight=0"
            )
        for name in names:
            if isinstance(modules[name], nn.ModuleList | nn.ModuleDict):
                raise ValueError(
                    f"the {role}'s {name!r} only holds modules, and has no output; name its members"
                )
    return pairs


def _run(model: nn.Module, names: Iterable[str], args: Any, kwargs: Any) -> tuple[Any, Hidden]:
    """Call the model, and return its output and the outputs of the named modules."""
    # In inference, `nn.TransformerEncoder` would run nested tensors, and return zeros at padding.
    nesting = [m for m in model.modules() if vars(m).get("use_nested_tensor")]
    with restoring(nesting, "use_nested_tensor") as hooks:
        for encoder in nesting:
            encoder.use_nested_tensor = False  # type: ignore[assignment]
        recorder = _Recorder(model, names, hooks, _Recording())
        recorder.start()
        return model(*args, **kwargs), recorder.stop()


def _aligned(
    name: str, student: Tensor, teacher: Tensor, padding: Padding
) -> tuple[Tensor, Tensor, Tensor | int]:
    """Return both tensors as float32 [tokens, features] on one device, and how many tokens count.

    The CPU drops the padding. A GPU would have to be waited for, so there it is zero in both.
    """
    if student.shape != teacher.shape:
        raise ValueError(
            f"{name} has the shape {list(student.shape)} in the student and {list(teacher.shape)} "
            "in the teacher; leave it out of layers, or set the weight of its term to 0"
        )
    pair = student, teacher.to(student.device)
    if student.is_cpu:
        ours, theirs = (padding.tokens(name, t).float() for t in pair)
        return ours, theirs, len(ours)
    (ours, tokens), (theirs, _) = (padding.zeroed(name, t) for t in pair)
    return ours.float(), theirs.float(), tokens


def _batch_fraction(student: Any, kwargs: Mapping[str, Any]) -> Tensor | float:
    """Return this batch's fraction of the labels in a gradient accumulation step.

    When it passes `num_items_in_batch`, transformers' Trainer sums the losses without scaling them.
    It counts the labels that get a loss, which in a causal model excludes the first of each row.
    """
    total, labels = kwargs.get("num_items_in_batch"), kwargs.get("labels")
    if total is None or labels is None:
        return 1.0
    is_causal = (
        getattr(student, "loss_type", None) is not None
        and getattr(student.loss_function, "__name__", None) == "ForCausalLMLoss"
        and not getattr(student.config, "is_encoder_decoder", False)
    )
    counted = kwargs.get("shift_labels", labels[..., 1:] if is_causal else labels)
    return (counted != -100).sum().to(getattr(total, "device", None)) / total


def _task_loss(output: Any) -> Tensor:
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if not isinstance(loss, Tensor):
        raise ValueError("task_weight needs a loss in the student's output; pass labels")
    return loss.mean()  # `nn.DataParallel` gathers one from each replica
