"""The hook that runs PST from the start of training to a saved sparse model."""

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ... import __version__
from ...compressor.attachment import add_parameters, remove_parameters, unwrap_optimizer
from ...model.modules import first_names, unwrap, walk
from ...utils.errors import check_count, check_number, located
from .._checks import warn_of_unknown_keys
from . import _pst
from ._hook import Hook, Priority
from ._pst import FACTORS, LAYER_OPTIONS

_RAMP = {"initial_warmup": 0.1, "final_warmup": 0.3, "initial_sparsity": 0.0, "final_sparsity": 0.0}


class SparsityHook(Hook):
    """Wraps the linear layers, raises their sparsity during the run, then merges and saves them.

    The trainer needs `model`, `optimizer`, `iters_per_epoch`, `max_epochs` and `work_dir`.
    """

    PRIORITY = Priority.HIGHEST
    compress_module: list[str]
    frequency: int
    final_sparsity: float

    def __init__(
        self,
        pruning_method: str,
        config: Mapping[str, Any] | None = None,
        save_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        _pst.check_method(pruning_method)
        defaults = {"compress_module": [], "frequency": 1, **LAYER_OPTIONS, **_RAMP}
        warn_of_unknown_keys("SparsityHook", config or {}, defaults)
        vars(self).update({key: (config or {}).get(key, value) for key, value in defaults.items()})
        with located("SparsityHook"):
            check_count("frequency", self.frequency)
            for key in _RAMP:
                check_number(key, getattr(self, key), 0, 1)
        if isinstance(self.compress_module, str):
            self.compress_module = [self.compress_module]
        self.pruning_method, self.save_dir = pruning_method, save_dir
        self.step, self.total_step = 0, 0

    def before_run(self, trainer: Any) -> None:
        model, optimizer = trainer.model, unwrap_optimizer(trainer.optimizer)
        modules = dict(walk(model))
        given = self.compress_module or [""]
        roots = [name if name in modules else name.removeprefix("module.") for name in given]
        for name in roots:
            if name not in modules:
                raise ValueError(
                    f"SparsityHook: compress_module names {name!r}, which the model lacks."
                )
        epochs = getattr(trainer, "_max_epochs", None) or trainer.max_epochs
        total_step = trainer.iters_per_epoch * epochs
        save_dir = trainer.work_dir if self.save_dir is None else self.save_dir

        options = {key: getattr(self, key) for key in ("pruning_method", *LAYER_OPTIONS)}
        _pst.wrap_layers(model, roots, getattr(trainer, "logger", None), **options)
        self.total_step, self.save_dir = total_step, save_dir
        add_parameters(optimizer, _factors(model))
        remove_parameters(optimizer, [layer.weight for layer in _pst.sparse_layers(model)])

    def before_train_iter(self, trainer: Any) -> None:
        ramp = [getattr(self, key) for key in _RAMP]
        sparsity = _pst.schedule_sparsity_ratio(self.step, self.total_step, self.frequency, *ramp)
        _pst.update_network_sparsity(trainer.model, sparsity)
        if (logger := getattr(trainer, "logger", None)) is not None and _is_first_rank():
            logger.info(f"Step {self.step} of {self.total_step}: sparsity {sparsity:.4g}")
        self.step += 1

    def after_run(self, trainer: Any) -> None:
        model, optimizer = trainer.model, unwrap_optimizer(trainer.optimizer)
        factors = _factors(model)
        _pst.update_network_sparsity(model, self.final_sparsity)
        _pst.generate_sparse_model(model, getattr(trainer, "logger", None))
        names = {id(parameter): name for name, parameter in model.named_parameters()}
        unfrozen = [(names[id(w)], w, factor) for _, factor, w in factors if w.requires_grad]
        add_parameters(optimizer, unfrozen)
        remove_parameters(optimizer, [factor for _, factor, _ in factors])
        if _is_first_rank():
            self._save(model, optimizer)

    def state_dict(self) -> dict[str, Any]:
        return {"step": self.step}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.step = state_dict.get("step", self.step)

    def _save(self, model: Any, optimizer: Any) -> None:
        path = Path(self.save_dir or ".") / "compress_model.pth"
        path.parent.mkdir(parents=True, exist_ok=True)
        state = {key: value.cpu() for key, value in unwrap(model).state_dict().items()}
        meta = {"torchsparse_ext": __version__, "time": time.asctime()}
        checkpoint = {"meta": meta, "optimizer": optimizer.state_dict(), "state_dict": state}
        temporary = path.with_suffix(".tmp")
        try:
            torch.save(checkpoint, temporary)
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)


def _factors(model: Any) -> list[tuple[str, Tensor, Tensor]]:
    """Return (name, factor, its layer's weight) for every low-rank factor in the model."""
    names = first_names(model)
    return [
        (f"{names[layer]}.{name}", getattr(layer, name), layer.weight)
        for layer in _pst.sparse_layers(model)
        for name in FACTORS.values()
    ]


def _is_first_rank() -> bool:
    return not (dist.is_available() and dist.is_initialized() and dist.get_rank())
