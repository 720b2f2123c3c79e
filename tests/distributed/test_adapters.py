"""The file that Trainer's callback keeps beside a PEFT adapter, for a sharded model.

Trainer shards only on an accelerator, so the test sends the callback its events.
"""

from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

import torchsparse_ext as tsx
from tests.distributed import runs


class Job:
    def __init__(self, folder, world=None):
        import peft

        from torchsparse_ext.integrations.transformers import CompressionCallback

        self.compressor = tsx.compress(runs.Net(), [runs.pruned("block"), runs.rounded()])
        config = peft.LoraConfig(target_modules=["up", "down"])
        self.model = peft.get_peft_model(self.compressor.model, config)
        if world is not None:
            runs.fsdp(self.model, world)
        self.share = world.share if world else lambda batch: batch
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.3)
        self.callback = CompressionCallback(self.compressor)
        self.args = SimpleNamespace(
            output_dir=folder, resume_from_checkpoint=None, should_save=not (world and world.rank)
        )

    def send(self, event, step):
        state = SimpleNamespace(global_step=step, max_steps=runs.STEPS)
        options = {"model": self.model, "optimizer": self.optimizer}
        getattr(self.callback, event)(self.args, state, None, **options)

    def train_and_save(self, steps):
        self.send("on_train_begin", 0)
        runs.Run(self.model, self.compressor, self.optimizer, self.share).train(range(steps))
        runs.outputs(self.model)  # an evaluation, after which FSDP leaves some weights gathered
        (folder := self.args.output_dir / f"checkpoint-{steps}").mkdir(parents=True, exist_ok=True)
        self.send("on_save", steps)
        torch.distributed.barrier()
        return load_file(folder / "compression_state.safetensors")


@pytest.mark.ranks(2)
def test_sharded_masks_are_saved_whole_and_resume(world):
    first, alone = Job(world.folder / "adapters", world), Job(world.folder / f"alone{world.rank}")
    torch.testing.assert_close(first.train_and_save(2), alone.train_and_save(2), rtol=0, atol=0)

    resumed = Job(world.folder / "adapters", world)
    resumed.send("on_train_begin", 2)
    assert resumed.compressor.steps == 2
    torch.testing.assert_close(runs.masks(resumed.model), runs.masks(alone.model))
