"""A plain Accelerate loop, which needs only `attach`."""

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState

from tests.integrations import runs
from tests.integrations.runs import STEPS, assert_same_state, compressed


@pytest.fixture(autouse=True)
def fresh_accelerator():
    AcceleratorState._reset_state(reset_partial_state=True)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


class Run:
    def __init__(self, optimizer=torch.optim.SGD, precision="no", **prune_options):
        self.accelerator = Accelerator(
            cpu=True, gradient_accumulation_steps=2, mixed_precision=precision
        )
        self.compressor = compressed(**prune_options)
        model = self.compressor.model
        optimizer = optimizer(model.parameters(), runs.LEARNING_RATE)
        self.model, self.optimizer = self.accelerator.prepare(model, optimizer)
        self.compressor.attach(self.optimizer, total_steps=STEPS)

    def train(self, start=0, stop=STEPS):
        for batch in list(runs.loader(4))[2 * start : 2 * stop]:
            with self.accelerator.accumulate(self.model):
                self.accelerator.backward(self.model(**batch).loss)
                self.optimizer.step()
                self.optimizer.zero_grad()
        return self.model


@pytest.mark.parametrize("criterion", ["magnitude", "snip_momentum"])
def test_accumulated_steps_are_those_of_a_plain_loop(criterion):
    expected = runs.plain_loop(compressed(criterion=criterion))
    assert_same_state(Run(criterion=criterion).train(), expected, exactly=False)


def test_a_run_in_mixed_precision_resumes_exactly(tmp_path):
    whole = Run(torch.optim.AdamW, "bf16", criterion="movement")
    whole.train(stop=5)
    whole.accelerator.save_state(tmp_path)
    whole.train(start=5)

    resumed = Run(torch.optim.AdamW, "bf16", criterion="movement")
    resumed.accelerator.load_state(tmp_path)
    assert resumed.compressor.steps == 5
    assert_same_state(resumed.train(start=5), whole.model)
