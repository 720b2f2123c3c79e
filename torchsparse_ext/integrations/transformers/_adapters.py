"""Saves masks and the step count beside a PEFT adapter, since Trainer saves only the adapter.

Every rank calls these functions. The file holds whole tensors, so it loads on any number of ranks.
"""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from ...checkpoint.saving import write_atomically
from ...checkpoint.state_dict import load_state_dict
from ...distributed import Sharding, is_sharded, whole
from ...model import step_state
from ...model.modules import plain_key, prefix_of
from ...transform import Transform
from ...utils.errors import located

_STATE_NAME = "compression_state.safetensors"


def has_adapters(model: nn.Module) -> bool:
    return bool(getattr(model, "peft_config", None))


def current_checkpoint(args: Any, state: Any) -> Path:
    return Path(args.output_dir, f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}")


def resumed_checkpoint(args: Any, state: Any) -> Path:
    """Return the folder being resumed from. A callback is not told what `train()` was given."""
    saved = Path(str(args.resume_from_checkpoint), "trainer_state.json")
    if saved.is_file() and json.loads(saved.read_bytes())["global_step"] == state.global_step:
        return saved.parent
    return current_checkpoint(args, state)


def save_state(model: nn.Module, checkpoint: Path, is_writer: bool) -> None:
    # Every rank takes part in gathering each tensor, and only the writer keeps it.
    gathered = ((key, whole(tensor)) for key, tensor in _state_of(model).items())
    tensors = {key: tensor.cpu().contiguous() for key, tensor in gathered if is_writer}
    if is_writer:
        write_atomically(checkpoint / _STATE_NAME, tensors, {"format": "pt"})


def load_state(model: nn.Module, checkpoint: Path) -> None:
    if not (path := checkpoint / _STATE_NAME).is_file():
        raise FileNotFoundError(
            f"{path}: the masks that go with this checkpoint's adapter are not there; name its "
            "folder in TrainingArguments(resume_from_checkpoint=...) too."
        )
    with located(str(path)):
        try:
            saved, own = load_file(path), _state_of(model)
        except SafetensorError as error:
            raise ValueError(f"it is damaged ({error}); resume from another checkpoint") from None
        if unmatched := saved.keys() ^ own.keys():
            raise ValueError(
                f"only one of this file and the model has {min(unmatched)}; compress the model "
                "with the checkpoint's rules"
            )
        for key in (key for key, tensor in own.items() if is_sharded(tensor)):
            if saved[key].shape != own[key].shape:
                raise ValueError(
                    f"{key} is {list(saved[key].shape)} in this file and {list(own[key].shape)} in "
                    "the model; compress the same model with the checkpoint's rules"
                )
            saved[key] = Sharding.of(own[key]).adopt(saved[key])
    load_state_dict(model, {plain_key(model, key): value for key, value in saved.items()})


def _state_of(model: nn.Module) -> dict[str, Tensor]:
    state = {name: model.get_buffer(name) for name in step_state.COUNTERS}
    for name, module in model.named_modules():
        if isinstance(module, Transform):
            state |= module.state_dict(prefix=prefix_of(name))
    return state
